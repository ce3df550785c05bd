"""Applies a bench's `sandbox`, `network`, `host_ports` and `mounts` keys to one run."""

import os
import re
import shutil
import stat
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import msgspec

from tracebench.drivers.config import read_arm_config, read_config
from tracebench.drivers.context import RunContext
from tracebench.errors import ConfigError, TracebenchError
from tracebench.plugins import CLIENT_NAMESPACE, get_client_package, import_client_module
from tracebench.record.plan import RunSpec
from tracebench.record.visibility import Visibility, find_absolute_paths, find_wrapped_programs
from tracebench.runtime.environ import get_inherited_variables, select_environment_variables
from tracebench.runtime.process import ProcessLauncher
from tracebench.runtime.process_tree import MARKER_VARIABLE
from tracebench.runtime.recorder import EventRecorder
from tracebench.runtime.sandbox import SANDBOX_DIRECTORY, Sandbox, SandboxError
from tracebench.runtime.tempdir import open_temp_directory
from tracebench.suite.placeholders import expand_placeholders
from tracebench.text import iter_strings

_LOOPBACK_ADDRESS = re.compile(r"""(?:\blocalhost|\b127\.0\.0\.1|\[::1\])["']?[:,] ?(\d{1,5})\b""")
_PLUGIN_CONFIG_PATTERNS = (".mcp.json", "hooks/hooks.json", ".*-plugin/plugin.json", "gemini-extension.json")
_APPARMOR_SETTING = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
_self_test_lock = threading.Lock()


def find_sandbox_problem(spec: RunSpec) -> str | None:
    """Return why `spec` cannot run in a sandbox on this machine, with the fix, or None if it can."""
    if spec.arm.host_profile:
        return "host_profile = true gives the client your own home. Use an API key instead."
    if problem := find_machine_problem():
        return problem
    # In a sandbox, root has no capability to override the permissions of another user's directory.
    for directory in Path(spec.bench_path).parents if os.getuid() == 0 else ():
        status = directory.stat()
        if status.st_uid != 0 and not status.st_mode & stat.S_IXOTH:
            return f"only its owner can open {directory} in a sandbox. Run tracebench as that user."
    return None


def find_machine_problem() -> str | None:
    """Return why this machine cannot run a sandbox, with the fix, or None if it can."""
    if sys.platform != "linux":
        return "bubblewrap exists only on Linux. Record on a Linux machine or in a Linux virtual machine."
    with _self_test_lock:
        return _run_self_test(shutil.which("bwrap"))


def uses_sandbox(spec: RunSpec) -> bool:
    """Return whether the runs of `spec` are sandboxed. Raise `ConfigError` if that is required and impossible."""
    if spec.sandbox == "off":
        return False
    problem = find_sandbox_problem(spec)
    if problem and spec.sandbox == "required":
        raise ConfigError("sandbox", f'is "required", but {problem}')
    return not problem


@contextmanager
def open_launcher(
    spec: RunSpec, directory: Path, recorder: EventRecorder, executable: str | None = None
) -> Iterator[ProcessLauncher]:
    """Yield the launcher for the run of `spec` in `directory`, in a sandbox if it uses one. The caller enters it.

    `executable` is the client's.
    """
    launcher = ProcessLauncher(directory, recorder)
    if not uses_sandbox(spec):
        yield launcher
        return
    bench_directory = Path(spec.bench_path).parent
    arm = expand_placeholders(spec.arm, {"bench": str(bench_directory)}, _get_variables())
    texts = list_configured_texts(spec)
    programs = [Path(executable)] if executable else []
    named_paths = find_absolute_paths(texts)
    named_paths += find_wrapped_programs([*programs, *named_paths])
    visibility = Visibility(directory)
    visibility.hide_task(spec.task, bench_directory, spec.suite_files, named_paths)
    visibility.expose_environ(get_inherited_variables() | select_environment_variables(*arm.pass_env) | arm.env)
    visibility.expose_programs(programs)
    if not get_client_package(arm.client).startswith(f"{CLIENT_NAMESPACE}."):
        # A client from another package may run programs that it ships.
        visibility.expose_paths([Path(str(import_client_module(arm.client, "driver").__file__))], bench_directory)
    visibility.expose_paths([bench_directory, *named_paths], bench_directory)
    visibility.expose_mounts(map(Path, arm.mounts))
    marker = f"{MARKER_VARIABLE}={launcher.process_tree.marker}"
    mounts = visibility.build_mounts()
    with Sandbox(directory, mounts, shares_network=arm.network == "host", broker_variable=marker) as sandbox:
        # The agent may run a named file, as it does a skill's script.
        later_files = set(visibility.list_later_files(spec.repository)).difference(named_paths)
        addon_files = list(filter(mounts.is_visible, [*visibility.list_credential_files(), *later_files]))
        sandbox.hide_from_agent(filter(mounts.is_visible, visibility.list_suite_histories(spec.suite_files)))
        sandbox.hide_from_agent(addon_files)
        sandbox.needs_broker = bool(spec.task.scenario.setup_messages or addon_files)
        # A named port without a server on the host belongs to a daemon that the run starts itself.
        for port in (*arm.host_ports, *filter(is_listening, find_loopback_ports(texts))):
            sandbox.forward_port(port)
        launcher.sandbox = sandbox
        yield launcher


def make_symlinks_relative(context: RunContext) -> None:
    """Rewrite the links into the run's directories that installers created, so that they also resolve on the host."""
    config_directories = (path for directory in context.project_directories for path in directory.glob(".*/"))
    for root in (context.home, *config_directories):
        for parent, directories, files in root.walk():
            directories[:] = set(directories) - {".git", "node_modules", "site-packages", ".cache", ".npm"}
            for link in filter(Path.is_symlink, (parent / name for name in files)):
                if (target := link.readlink()).is_relative_to(SANDBOX_DIRECTORY) and parent == parent.resolve():
                    link.unlink()
                    link.symlink_to(context.launcher.get_host_path(target).relative_to(parent, walk_up=True))


def list_configured_texts(spec: RunSpec) -> list[str]:
    """Return each string in the commands, variables and configuration files that the run of `spec` uses."""
    placeholders = {"bench": str(Path(spec.bench_path).parent)}
    variables = _get_variables()
    arm = expand_placeholders(spec.arm, placeholders, variables)
    values: list[object] = [
        arm.list_command_lines(expand_placeholders(spec.prepare, placeholders, variables)),
        [arm.env, arm.plugins, arm.skills, select_environment_variables(*arm.pass_env)],
        [validator.command for validator in spec.task.scenario.validators],
    ]
    # A file that is missing or invalid is reported when the client is configured.
    for key in ("hooks", "mcp", "settings"):
        with suppress(TracebenchError):
            values.append(read_arm_config(arm, key))
    for path in (
        path for plugin in arm.plugins for name in _PLUGIN_CONFIG_PATTERNS for path in Path(plugin).glob(name)
    ):
        with suppress(TracebenchError):
            values.append(read_config(path))
    return [expand_placeholders(text, placeholders, variables) for text in iter_strings(msgspec.to_builtins(values))]


def find_loopback_ports(texts: list[str]) -> list[int]:
    """Return the port of each loopback address in `texts`."""
    ports = {int(port) for text in texts for port in _LOOPBACK_ADDRESS.findall(text)}
    return sorted(port for port in ports if 0 < port < 1 << 16)


def is_listening(port: int) -> bool:
    """Return whether a server listens on `port` of the host, without connecting to it."""
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):
            if re.search(rf":{port:04X} 0+:0000 0A ", Path("/proc/self/net", table).read_text()):
                return True
    return False


def _get_variables() -> Mapping[str, str]:
    """Return the user's variables without HOME: in a bench, `${HOME}` is the run's home."""
    return {name: value for name, value in os.environ.items() if name != "HOME"}


@cache
def _run_self_test(executable: str | None) -> str | None:
    """Run a command as the agent in a sandbox of the bubblewrap `executable`. Return the failure and its fix."""
    install_hint = "Install bubblewrap 0.11 or later, such as with `apt install bubblewrap` or from conda-forge."
    if executable is None:
        return f"bwrap is not on PATH. {install_hint}"
    with open_temp_directory() as directory, open_temp_directory() as overlay, open(os.devnull, "wb") as stdout:
        visibility = Visibility(directory)
        visibility.expose_mounts([overlay])
        visibility.expose_environ(get_inherited_variables())  # Not every file system supports an overlay.
        try:
            with Sandbox(directory, visibility.build_mounts(), shares_network=False, broker_variable="") as sandbox:
                sandbox.hide_from_agent([directory / "home"])
                process = sandbox.start_process(["/bin/sh", "-c", ": > file"], overlay, {}, stdout, is_agent=True)
                with process.stdin, process.stderr:
                    if process.wait():
                        raise SandboxError(process.stderr.read().decode(errors="replace").strip())
        except (SandboxError, OSError) as error:
            cause = error.cause if isinstance(error, SandboxError) else str(error)
        else:
            return None
    if "Unknown option" in cause:
        return f"{cause}. {install_hint}"
    if _APPARMOR_SETTING.is_file() and _APPARMOR_SETTING.read_text().strip() == "1":
        return f"{cause}. Allow user namespaces with `sudo sysctl -w kernel.{_APPARMOR_SETTING.name}=0`."
    return (
        f"{cause}. It needs Linux 5.11 or later with unprivileged user namespaces. For a container, pass "
        "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
    )
