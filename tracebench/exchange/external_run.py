"""Records a session that runs outside tracebench, from its live stream or from manually entered metrics."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from tracebench.errors import TracebenchError
from tracebench.exchange.importer import ImportTarget, create_patch_event
from tracebench.log.events import Event, Sink, create_event, get_timestamp
from tracebench.log.records import ManualMetrics, Stamp, Tier
from tracebench.log.writer import ChainWriter
from tracebench.parsers.capture import create_capture, detect_format
from tracebench.parsers.phase import get_parser
from tracebench.record.repository import RepositoryRef, resolve_repository
from tracebench.record.validators import iter_file_events, validate_directory
from tracebench.record.worktree import diff_directory
from tracebench.suite.scenario import Repository, Task

WorkspaceRecorder = Callable[[Sink], None]


def record_stream(
    target: ImportTarget, lines: Iterable[bytes], client: str | None, model: str | None, workspace: Path | None
) -> str:
    """Record the client output `lines` as a run of `target` while they arrive, and return the run id."""
    record_workspace = _create_workspace_recorder(target.task, workspace)
    events = (Event(get_timestamp(), "client", "stdout", line, "continuation") for line in lines)
    first = _read_until_format_detected(events, client)
    capture = create_capture(b"".join(event.data for event in first), "standard input", client)
    if capture.session_files:
        raise TracebenchError("standard input: this is a session file, not a stream. Use `tracebench import` on it.")
    return _record_run(target, "imported", capture.client, model, chain(first, events), record_workspace)


def record_manual_metrics(
    target: ImportTarget, metrics: ManualMetrics, client: str, model: str | None, workspace: Path | None
) -> str:
    """Record `metrics` as a manual run of `target`, and return the run id."""
    get_parser(client)  # Raises for an unknown client.
    events = [create_event(metrics, phase="continuation")]
    return _record_run(target, "manual", client, model, events, _create_workspace_recorder(target.task, workspace))


def _read_until_format_detected(events: Iterator[Event], client: str | None) -> list[Event]:
    """Consume and return `events` up to the first that identifies its client, or only one if `client` is set."""
    first = []
    for event in events:
        first.append(event)
        if client or detect_format([event.data]):
            break
    return first


def _record_run(
    target: ImportTarget,
    tier: Tier,
    client: str,
    model: str | None,
    events: Iterable[Event],
    record_workspace: WorkspaceRecorder | None,
) -> str:
    with target.store.transaction():  # Concurrent recordings must get different repetition numbers.
        target.refresh_runs()
        header = target.create_next_header(tier, client)
        first, *rest = target.create_header_events(header)
        writer = ChainWriter(target.store, header=first)
    with writer as write:
        for event in chain(rest, [create_event(Stamp(model=model))], events):
            write(event)
        if record_workspace:
            record_workspace(write)
    target.register_run(writer.id, header)
    target.record_run_digests([writer.id], tier)
    return writer.id


def _create_workspace_recorder(task: Task, workspace: Path | None) -> WorkspaceRecorder | None:
    """Return a function that records the patch, files and validators of `workspace`, or None without one.

    The base revision is resolved now, so that the agent's later commits are part of its patch.
    """
    if workspace is None:
        return None
    is_checkout = (workspace / ".git").exists()
    source = Path(task.repository) if task.repository else None
    if source and source.is_dir() and (is_checkout or not source.samefile(workspace)):
        base: RepositoryRef | None = resolve_repository(task)
    else:
        # Without git history, a directory that is its own source has no base to diff against.
        workspace_scenario = replace(task.scenario, repository=Repository(path=str(workspace)))
        base = (
            resolve_repository(replace(task, scenario=workspace_scenario, repository=str(workspace.resolve())))
            if is_checkout
            else None
        )

    # An ignored file that a check names may predate the session, so it is in the patch only if it changes from now on.
    initial_times = {name: _get_change_time(workspace / name) for name in task.scenario.list_checked_paths()}

    def record_workspace(sink: Sink) -> None:
        patch = b""
        if base:
            changed_paths = [name for name, time in initial_times.items() if _get_change_time(workspace / name) != time]
            patch = diff_directory(workspace, base, changed_paths)
            sink(create_patch_event(patch))
        for event in iter_file_events(workspace, patch, task.scenario):
            sink(event)
        validate_directory(task, workspace, sink, base)

    return record_workspace


def _get_change_time(path: Path) -> int | None:
    return path.stat().st_ctime_ns if path.exists() else None
