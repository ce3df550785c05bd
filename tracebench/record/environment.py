"""Sets up everything that a run's client needs: work tree, home, model endpoint, installed add-on and taps."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from tracebench.drivers.base import Driver, load_driver
from tracebench.drivers.config import read_arm_config, require_table
from tracebench.drivers.context import RunContext
from tracebench.drivers.installed_text import list_added_phrases, read_markdown_files, revert_instructions
from tracebench.drivers.instrumentation import Endpoint, Instrumenter
from tracebench.errors import ConfigError, TracebenchError
from tracebench.log.events import Sink
from tracebench.log.processes import Process
from tracebench.log.records import Instrumentation, Role, RunHeader, Start
from tracebench.model_server.proxy import ModelProxy
from tracebench.model_server.scripted import ScriptedModel
from tracebench.record.client import find_client_executable
from tracebench.record.first_start import HookTables, prime_servers
from tracebench.record.inputs import exclude_answer_key, write_input_files
from tracebench.record.instructions import install_instructions
from tracebench.record.isolation import make_symlinks_relative, open_launcher, uses_sandbox
from tracebench.record.model_endpoint import open_model_endpoint
from tracebench.record.plan import RunSpec
from tracebench.record.reusable_checkout import borrow_checkout
from tracebench.record.sandbox_hints import explain_failure
from tracebench.record.secrets import collect_secrets, expand_and_mask, select_expandable_variables
from tracebench.record.worktree import WorkTree
from tracebench.runtime.credentials import ModelEndpoint
from tracebench.runtime.environ import create_base_environ, select_environment_variables
from tracebench.runtime.masking import Masker
from tracebench.runtime.process import COMMAND_TIMEOUT_SECONDS, ProcessLauncher, describe_failure
from tracebench.runtime.process_tree import MARKER_VARIABLE
from tracebench.runtime.recorder import EventRecorder, RunAbortedError
from tracebench.runtime.tempdir import open_temp_directory, remove_path
from tracebench.runtime.watchdog import start_watchdog
from tracebench.suite.bench import Arm, Command, normalize_command
from tracebench.suite.placeholders import expand_placeholders
from tracebench.taps.launcher import TapLauncher

_ROLES_WITHOUT_CREDENTIALS = ("prepare", "validator")


@dataclass(frozen=True, kw_only=True)
class RunEnvironment:
    """A run that is ready for its client to start. Use `open_run_environment` to create one."""

    spec: RunSpec
    driver: Driver
    context: RunContext
    directory: Path
    """The temporary directory that contains all files of the run."""
    placeholders: Mapping[str, str]
    work_tree: WorkTree
    taps: TapLauncher
    instrumenter: Instrumenter
    hook_tables: HookTables
    model_server: ScriptedModel | None
    model_proxy: ModelProxy | None

    @property
    def launcher(self) -> ProcessLauncher:
        """Starts the bench's commands. Its process tree contains the daemons that they leave running."""
        return self.context.launcher

    @property
    def recorder(self) -> EventRecorder:
        return self.launcher.recorder

    @property
    def masker(self) -> Masker:
        return self.recorder.masker

    @property
    def instrumentation(self) -> Instrumentation:
        return self.instrumenter.wiring

    @property
    def hooks(self) -> list[Endpoint]:
        """The arm's hooks, without their taps."""
        return self.instrumenter.hook_endpoints

    @property
    def servers(self) -> list[Endpoint]:
        """The arm's MCP servers, without their taps."""
        return list(self.instrumenter.server_endpoints.values())

    def run_command(
        self, command: Command, role: Role, *, timeout_seconds: float | None = None, prompt: str | None = None
    ) -> Process:
        """Expand and run a `command` of the bench. `prompt` is its `{prompt}` placeholder and default stdin."""
        placeholders = self.placeholders if prompt is None else {**self.placeholders, "prompt": prompt}
        return _run_bench_command(self.spec, self.context, placeholders, command, role, timeout_seconds)

    def get_environ(self, role: Role) -> dict[str, str]:
        """Return the environment variables of a process with `role`."""
        return _get_environ(self.context, role)


def create_recorder(
    spec: RunSpec, sink: Sink | None = None, stop: threading.Event | None = None, header: RunHeader | None = None
) -> EventRecorder:
    """Return a recorder for a run of `spec`, whose masker protects the values that grading and comparison read."""
    model = expand_placeholders(spec.arm.model, {}, os.environ)
    protected_values = [spec.task.scenario, spec.arm_name, spec.repository.revision, model, header]
    return EventRecorder(sink, stop, Masker(protected_text=msgspec.json.encode(protected_values).decode()))


@contextmanager
def open_run_environment(spec: RunSpec, recorder: EventRecorder | None = None) -> Iterator[RunEnvironment]:
    """Yield the environment for `spec`. On exit, terminate its processes and remove its files.

    The queued events of `recorder` are written as soon as the arm's secrets are known. Error messages are masked.
    """
    recorder = recorder or create_recorder(spec)
    try:
        with ExitStack() as resources:
            yield _create_environment(spec, recorder, resources)
    except RunAbortedError:
        raise
    except TracebenchError as error:
        masked_message = recorder.masker.mask_text(str(error))
        if masked_message == str(error):
            raise
        raise TracebenchError(masked_message) from None


def _create_environment(spec: RunSpec, recorder: EventRecorder, resources: ExitStack) -> RunEnvironment:
    driver = load_driver(spec.arm.client)
    masker = recorder.masker
    directory = resources.enter_context(open_temp_directory())
    resources.enter_context(start_watchdog(directory))
    driver_directory = directory / "private"
    driver_directory.mkdir()
    placeholders = {
        "bench": str(Path(spec.bench_path).parent),
        "workspace": str(directory / "work"),
        "home": str(directory / "home"),
        "scenario": spec.task.scenario.id,
    }
    collect_secrets(spec.arm, os.environ, masker, placeholders=placeholders, prepare=spec.prepare)
    arm = expand_placeholders(spec.arm, placeholders, select_expandable_variables(spec.arm, os.environ))
    scenario = spec.task.scenario
    arm = replace(arm, args=[*scenario.client_args, *arm.args], env=scenario.env | arm.env)
    if errors := driver.validate_arm(arm):
        raise TracebenchError("\n".join(map(str, errors)))
    executable = find_client_executable(spec.arm, spec.bench_path)
    index_directory = None
    if uses_sandbox(spec):  # Only the end of a sandbox guarantees that no process of the run can write any more.
        index_directory = resources.enter_context(borrow_checkout(spec.repository, directory / "work"))
    launcher = resources.enter_context(open_launcher(spec, directory, recorder, executable))
    # The checkout overlaps the start of the sandbox.
    work_tree = WorkTree(spec.repository, directory, index_directory)
    model_endpoint, model_server, model_proxy = resources.enter_context(
        open_model_endpoint(spec, arm, launcher, placeholders, driver_directory)
    )
    arm = model_endpoint.apply_replacements(arm)
    if arm.only:
        arm = replace(arm, skills=[], context=None)
    recorder.flush_queue()
    recorder.raise_if_aborted()

    context = _create_context(spec, arm, executable, placeholders, driver_directory, model_endpoint, launcher)
    _add_client_to_path(driver, context)
    resources.enter_context(driver.acquire_host_resources(context))
    taps = resources.enter_context(TapLauncher(directory, launcher.sandbox))
    # Entered last, so that the processes are terminated before the resources that they use are released.
    resources.enter_context(launcher)

    _write_login_files(context)
    driver.configure_home(context)
    write_input_files(spec.task.inputs, context.workspace)
    preinstall_files, preinstall_markdown = _install_arm(spec, driver, context, placeholders)
    answer_key = [*spec.task.answer_key, *spec.suite_files]
    context.arm = exclude_answer_key(context.arm, answer_key, driver_directory / "addons")
    instrumenter = Instrumenter(context, taps, preinstall_files)
    driver.instrument_config(context, instrumenter)
    if spec.arm.prime_servers:
        prime_servers(driver, context, instrumenter, spec.timeout_scale)
    if arm.install:
        if arm.only:
            revert_instructions(context, preinstall_markdown)
        instrumenter.wiring.installed_phrases = list_added_phrases(context, preinstall_markdown)
    instrumenter.wiring.instructions, instruction_paths = install_instructions(driver, context)
    work_tree.set_skip_worktree([*instrumenter.rewrites.paths, *instruction_paths])
    for endpoint in (*instrumenter.hook_endpoints, *instrumenter.server_endpoints.values()):
        masker.add_variable_secrets(endpoint.env | endpoint.headers)
        masker.add_url_secrets([endpoint.url or ""])
        masker.add_argv_secrets(endpoint.argv)
    return RunEnvironment(
        spec=spec,
        driver=driver,
        context=context,
        directory=directory,
        placeholders=placeholders,
        work_tree=work_tree,
        taps=taps,
        instrumenter=instrumenter,
        hook_tables=HookTables(driver, context),
        model_server=model_server,
        model_proxy=model_proxy,
    )


def _create_context(
    spec: RunSpec,
    arm: Arm,
    executable: str,
    placeholders: Mapping[str, str],
    driver_directory: Path,
    model_endpoint: ModelEndpoint,
    launcher: ProcessLauncher,
) -> RunContext:
    """Return the driver's view of the run. `arm` is `spec.arm`, expanded."""
    variables = select_expandable_variables(arm, os.environ)

    def load_config(key: str) -> dict[str, Any]:
        return model_endpoint.apply_replacements(
            expand_placeholders(read_arm_config(arm, key), placeholders, variables)
        )

    mcp_config = load_config("mcp")
    workspace = Path(placeholders["workspace"])
    arm_environ = select_environment_variables(*arm.pass_env) | arm.env
    env = create_base_environ(workspace.parent) | model_endpoint.build_environ(arm_environ)
    # Some drivers list the variables that their client passes on to MCP servers, which need the marker too.
    env[MARKER_VARIABLE] = launcher.process_tree.marker
    return RunContext(
        arm=arm,
        scenario=spec.task.scenario,
        executable=executable,
        workspace=workspace,
        cwd=workspace / spec.task.scenario.cwd,
        home=Path(placeholders["home"]),
        driver_directory=driver_directory,
        model_endpoint=model_endpoint,
        launcher=launcher,
        env=env,
        hooks=load_config("hooks"),
        servers=require_table(mcp_config.get("mcpServers", mcp_config), f"{arm.mcp}: mcpServers"),
        # An inline table was already expanded as part of `arm`.
        settings=load_config("settings") if isinstance(arm.settings, str) else arm.settings,
    )


def _write_login_files(context: RunContext) -> None:
    endpoint = context.model_endpoint
    for name, content in endpoint.credentials.files.items():
        (context.home / name).parent.mkdir(parents=True, exist_ok=True)
        (context.home / name).write_text(endpoint.apply_replacements(content), "utf-8")


def _add_client_to_path(driver: Driver, context: RunContext) -> None:
    """Link the client into PATH: installers call it by name, and a bundled executable is not on the user's PATH."""
    if not driver.executable_names:
        return
    bin_directory = context.driver_directory / "bin"
    bin_directory.mkdir()
    (bin_directory / driver.executable_names[0]).symlink_to(context.executable)
    context.env["PATH"] += f"{os.pathsep}{bin_directory}"


def _install_arm(
    spec: RunSpec, driver: Driver, context: RunContext, placeholders: Mapping[str, str]
) -> tuple[dict[Path, bytes], dict[Path, bytes]]:
    """Apply `prepare`, `install` and `remove`.

    Return the repository's client configuration, and the Markdown files, from before `install`.
    """
    for command in spec.prepare:
        _require_success(_run_bench_command(spec, context, placeholders, command, "prepare"), spec, context)
    if not context.cwd.is_dir():
        raise ConfigError("cwd", f'the work tree has no directory "{spec.task.scenario.cwd}".')
    preinstall_files = {
        path: path.read_bytes()
        for directory in context.project_directories
        for pattern in (*driver.repository_config, ".*/skills/*/SKILL.md")
        for path in directory.glob(pattern)
        if path.is_file()
    }
    preinstall_markdown = read_markdown_files(context) if spec.arm.install else {}
    for command in spec.arm.install:
        _require_success(_run_bench_command(spec, context, placeholders, command, "install"), spec, context)
    for name in context.arm.remove:
        _remove_installed_path(context, name)
    if context.launcher.sandbox and (spec.prepare or spec.arm.install):
        make_symlinks_relative(context)
        # The commands may have built them in a directory whose changes only the sandbox has.
        keys = "plugins", "skills", "instructions"
        paths = {key: map(context.launcher.get_host_path, getattr(context.arm, key)) for key in keys}
        context.arm = replace(context.arm, **{key: list(map(str, value)) for key, value in paths.items()})
    return preinstall_files, preinstall_markdown


def _require_success(process: Process, spec: RunSpec, context: RunContext) -> None:
    """Raise `TracebenchError`, naming the role and the command, if `process` failed."""
    if failure := describe_failure(process):
        message = f"{process.start.role}: `{' '.join(process.start.command)}` {failure}"
        sandbox = context.launcher.sandbox
        raise TracebenchError(explain_failure(message, spec, sandbox) if sandbox else message)


def _remove_installed_path(context: RunContext, name: str) -> None:
    """Remove `name`, which is relative to the work tree or starts with `~/`."""
    path = context.home / name[2:] if name.startswith("~/") else context.workspace / name
    path = Path(os.path.normpath(path.parent.resolve() / path.name))
    if context.workspace not in path.parents and context.home not in path.parents:
        raise ConfigError("remove", f'"{name}" is not inside the work tree or the home of the run.')
    if os.path.lexists(path):
        remove_path(path)


def _run_bench_command(
    spec: RunSpec,
    context: RunContext,
    placeholders: Mapping[str, str],
    command: Command,
    role: Role,
    timeout_seconds: float | None = None,
) -> Process:
    variables = select_expandable_variables(spec.arm, os.environ)
    expanded = normalize_command(expand_and_mask(command, placeholders, variables, context.launcher.recorder.masker))
    expanded = context.model_endpoint.apply_replacements(expanded)
    return context.launcher.run_command(
        Start(role=role, command=expanded.command),
        expanded.command,
        context.workspace if role == "prepare" else context.cwd,
        _get_environ(context, role),
        stdin=expanded.stdin or placeholders.get("prompt", ""),
        timeout_seconds=timeout_seconds or COMMAND_TIMEOUT_SECONDS * spec.timeout_scale,
    )


def _get_environ(context: RunContext, role: Role) -> dict[str, str]:
    if role not in _ROLES_WITHOUT_CREDENTIALS:
        return dict(context.env)
    credential_values = context.model_endpoint.credentials.env.values()
    return {name: value for name, value in context.env.items() if value not in credential_values}
