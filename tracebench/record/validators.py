"""Records the end state of a work tree: the content of its files, and the results of the validators."""

import os
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tracebench.log.events import Event, Sink, create_event, get_timestamp
from tracebench.log.processes import Process
from tracebench.log.records import CheckedFiles, ComparisonSettings, Start
from tracebench.record.environment import RunEnvironment, create_recorder, open_run_environment
from tracebench.record.git import list_patched_paths
from tracebench.record.plan import RunSpec, list_prepare_commands
from tracebench.record.pytest_overrides import read_pytest_configs, revert_pytest_overrides
from tracebench.record.repository import RepositoryRef, resolve_repository
from tracebench.record.shadowing import find_shadowing_paths
from tracebench.runtime.environ import create_base_environ, get_proxy_variables
from tracebench.runtime.process import ProcessLauncher
from tracebench.runtime.recorder import EventRecorder
from tracebench.runtime.tempdir import open_temp_directory, remove_path
from tracebench.suite.bench import Arm, Command, SandboxMode
from tracebench.suite.placeholders import expand_placeholders
from tracebench.suite.scenario import Scenario, Task, Validator

MAX_FILE_BYTES = 64 << 20


def iter_file_events(root: Path, patch: bytes, scenario: Scenario) -> Iterator[Event]:
    """Yield the content of each file under `root` that `patch` changes or `scenario` checks, then `CheckedFiles`.

    A file that is unreadable or larger than `MAX_FILE_BYTES` is not listed as checked.
    """
    root = root.resolve()
    checked_paths = []
    for name in dict.fromkeys([*list_patched_paths(patch), *scenario.list_recorded_paths()]):
        path = Path(os.path.realpath(root / name))
        if os.path.isfile(path) and path.is_relative_to(root):
            content = _read_storable_file(path)
            if content is None:
                continue
            yield Event(get_timestamp(), "workspace", "file", content, "continuation", origin=name)
        checked_paths.append(_escape_path(name))
    yield create_event(CheckedFiles(paths=checked_paths), "workspace", phase="continuation")


def run_environment_validators(environment: RunEnvironment, original_configs: Mapping[str, bytes]) -> list[Process]:
    """Run the task's validators in `environment`. `original_configs` are pytest's files from before the agent ran."""
    return _run_validators(
        environment.spec.task,
        environment.spec.repository,
        original_configs,
        environment.work_tree.root,
        environment.launcher,
        environment.get_environ("validator"),
        environment.placeholders,
        environment.spec.timeout_scale,
    )


def validate_patch(spec: RunSpec, patch: bytes, stop: threading.Event) -> list[Process]:
    """Apply `patch` to a new work tree, run the validators of `spec` there, and return their processes."""
    spec = spec.replace_client()
    with open_run_environment(spec, create_recorder(spec, stop=stop)) as environment:
        original_configs = read_pytest_configs(spec.task, environment.work_tree.root)
        environment.work_tree.apply_patch(patch)
        return run_environment_validators(environment, original_configs)


def validate_directory(task: Task, root: Path, sink: Sink, repository: RepositoryRef | None = None) -> list[Process]:
    """Run the validators of `task` in the existing directory `root`, a copy of `repository`, with an empty home."""
    root = root.resolve()
    recorder = EventRecorder(sink)
    with open_temp_directory() as directory, ProcessLauncher(directory, recorder) as launcher:
        env = create_base_environ(directory) | get_proxy_variables()
        recorder.masker.add_url_secrets(env.values())
        placeholders = {"workspace": str(root), "home": env["HOME"], "scenario": task.scenario.id}
        processes = _run_validators(
            task, repository, read_pytest_configs(task, root), root, launcher, env, placeholders
        )
    recorder.raise_if_aborted()
    return processes


def revalidate_patches(
    task: Task,
    revision: str | None,
    patches: Sequence[bytes],
    sink: Sink,
    prepare: Sequence[Command] = (),
    bench_path: str = "",
    *,
    sandbox: SandboxMode = "auto",
    arm: Arm | None = None,
) -> list[Process]:
    """Rebuild a stored run's work tree from `revision` and `patches`, and record its files and validators again.

    The last patch is the agent's. `prepare` recreates what no patch contains, such as ignored dependencies. `arm`
    provides the variables and the sandbox's keys.
    """
    spec = RunSpec(
        arm_name="",
        arm=arm or Arm(),
        task=task,
        repository=resolve_repository(task, revision),
        bench_path=bench_path or task.file,
        tier="live",
        prepare=list_prepare_commands(task, prepare),
        comparison_settings=ComparisonSettings(),
        sandbox=sandbox,
    ).replace_client()
    with open_run_environment(spec, create_recorder(spec, sink)) as environment:
        work_tree = environment.work_tree
        # The first patch contains the changes of `prepare`, except to ignored files that no check names.
        work_tree.reset_files(list_patched_paths(patches[0]) if len(patches) > 1 else ())
        *install_patches, agent_patch = patches or [b""]
        for patch in install_patches:
            work_tree.apply_patch(patch)
        original_configs = read_pytest_configs(task, work_tree.root)
        work_tree.apply_patch(agent_patch)
        for event in iter_file_events(work_tree.root, agent_patch, task.scenario):
            environment.recorder(event)
        processes = run_environment_validators(environment, original_configs)
    environment.recorder.raise_if_aborted()
    return processes


def _run_validators(
    task: Task,
    repository: RepositoryRef | None,
    original_configs: Mapping[str, bytes],
    root: Path,
    run_launcher: ProcessLauncher,
    env: Mapping[str, str],
    placeholders: Mapping[str, str],
    timeout_scale: float = 1,
) -> list[Process]:
    """Run the validators of `task` in `root`. While they run, hidden files are present and shadowing ones absent."""
    results: list[Process] = []
    if not task.scenario.validators:
        return results
    with ExitStack() as cleanup:
        shadowing_paths = find_shadowing_paths(task, root, repository)
        reverted_configs = revert_pytest_overrides(task, root, original_configs)
        shadowing_paths += (root / name for name in reverted_configs)
        cleanup.enter_context(_move_aside(shadowing_paths))
        replacements = {name: content for name, content in reverted_configs.items() if content is not None}
        cleanup.enter_context(_install_hidden_files(root, replacements | task.hidden))
        module_names = [_escape_path(path.relative_to(root)) for path in shadowing_paths if path.name != "__pycache__"]
        launcher = cleanup.enter_context(run_launcher.create_child())
        for validator in task.scenario.validators:
            start = Start(
                role="validator",
                name=validator.name,
                command=validator.command,
                hidden_digest=task.hidden_digest,
                junit=validator.junit,
                shadowing_paths=module_names,
            )
            argv = expand_placeholders(validator.command, placeholders, {})
            timeout_seconds = validator.timeout_seconds * timeout_scale
            # A report that exists beforehand is no evidence of what this command ran.
            with _move_aside(_find_reports(root, validator)):
                process = launcher.run_command(start, argv, root, env, timeout_seconds=timeout_seconds)
                for path in _find_reports(root, validator):
                    report = _read_storable_file(path) or b""
                    origin = process.start_event.origin
                    process.traffic.append(launcher.recorder.write_bytes("harness", "junit", report, origin))
                    path.unlink()
            results.append(process)
    return results


def _find_reports(root: Path, validator: Validator) -> list[Path]:
    paths = root.glob(validator.junit) if validator.junit else ()
    return sorted(path for path in paths if path.is_file() and path.resolve().is_relative_to(root))


def _escape_path(path: Path | str) -> str:
    return str(path).encode(errors="backslashreplace").decode()


def _read_storable_file(path: Path) -> bytes | None:
    with suppress(OSError):
        if path.stat().st_size <= MAX_FILE_BYTES:
            return path.read_bytes()
    return None


@contextmanager
def _move_aside(paths: Sequence[Path]) -> Iterator[None]:
    """Move those of `paths` that exist to a temporary directory, and restore them on exit."""
    with ExitStack() as cleanup:
        if paths:
            backup_directory = cleanup.enter_context(open_temp_directory())
        for index, path in enumerate(filter(os.path.lexists, paths)):
            shutil.move(path, backup_directory / str(index))
            cleanup.callback(_restore_path, backup_directory / str(index), path)
        yield


def _restore_path(backup_path: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_path(path)
    shutil.move(backup_path, path)


@contextmanager
def _install_hidden_files(root: Path, files: Mapping[str, bytes]) -> Iterator[None]:
    """Write `files` under `root` until exit. A conflicting file or symbolic link is moved aside, never followed."""
    top_paths = set()
    for name in files:
        path = root / name
        parents = [parent for parent in reversed(path.parents) if root in parent.parents]
        top_paths.add(next((parent for parent in parents if parent.is_symlink() or not parent.is_dir()), path))
    with _move_aside(sorted(top_paths)), ExitStack() as cleanup:
        for path in top_paths:
            cleanup.callback(remove_path, path)
        for name, content in files.items():
            path = root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            if content.startswith(b"#!"):
                path.chmod(0o755)
        yield
