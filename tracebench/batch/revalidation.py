"""Rebuilds the final work trees of stored runs, runs validators on them, and appends the results to the store."""

from collections import Counter
from collections.abc import Callable, Sequence

from tracebench.errors import StoreError, TracebenchError
from tracebench.grading.amendments import Amendments, RunChain
from tracebench.log.events import Event, create_event, get_timestamp
from tracebench.log.processes import group_processes
from tracebench.log.records import RevalidationHeader, RunHeader, Seal, Stamp, decode_records, find_last_record
from tracebench.log.store import Store
from tracebench.record.validators import revalidate_patches
from tracebench.suite.bench import Bench
from tracebench.suite.scenario import Task
from tracebench.text import format_count


def revalidate_runs(
    store: Store,
    runs: Sequence[tuple[RunChain, Task]],
    benches: Sequence[Bench],
    amendments: Amendments,
    progress: Callable[[str], None],
) -> list[str]:
    """Append a revalidation chain to `store` for each of `runs`, using the validators of its task.

    Return one note per reason for which runs were skipped. Only revisions and patches come from the store: commands
    come from the tasks and `benches`. `progress` receives a message before each run.
    """
    selected = [(run, task) for run, task in runs if task.scenario.validators or task.scenario.list_recorded_paths()]
    if not selected:
        raise TracebenchError("Nothing to revalidate: these scenarios have no `validators` and no `files`.")
    skip_counts: Counter[str] = Counter()
    for index, (run, task) in enumerate(selected, 1):
        progress(f"Revalidating {index}/{len(selected)}: {run.id[:10]} {run.header.scenario} {run.header.arm}")
        # The latest revalidation applies, so this one must sort last even if the clock has gone backwards.
        time = max([get_timestamp(), *(earlier.time + 1 for earlier in amendments.revalidations.get(run.id, ()))])
        header = create_event(RevalidationHeader(batch=run.header.batch, run=run.id), time=time)
        try:
            events = _revalidate_run(store.read_events(run.id), task, benches)
        except StoreError:
            raise
        except TracebenchError as error:
            skip_counts[str(error)] += 1
        else:
            store.add_chain([header, *events, create_event(Seal())])
    notes = [f"Not revalidated, {format_count(count, 'run')}: {reason}" for reason, count in skip_counts.items()]
    if skip_counts.total() == len(selected):
        raise TracebenchError("\n".join(notes))
    return notes


def _revalidate_run(run_events: list[Event], task: Task, benches: Sequence[Bench]) -> list[Event]:
    """Apply the patches in `run_events` to a new work tree, run the validators of `task`, and return their events."""
    patches = {event.origin: event.data for event in run_events if (event.source, event.kind) == ("workspace", "patch")}
    if "continuation" not in patches:
        raise TracebenchError("no patch was recorded, so the final work tree is unknown.")
    bench = next((bench for bench in benches if any(task in tasks for tasks in bench.tasks.values())), None)
    prepare_count = sum(process.start.role == "prepare" for process in group_processes(run_events))
    if bench is None and prepare_count > len(task.scenario.prepare):
        raise TracebenchError("no patch contains the output of the bench's `prepare`. Pass the bench as --scenarios.")
    revision = (find_last_record(run_events, Stamp) or Stamp()).revision
    if revision and not task.repository:
        raise TracebenchError(f"{task.file} names no repository. If the bench names it, pass the bench as --scenarios.")
    ordered_patches = [patches[origin] for origin in ("install", "continuation") if origin in patches]
    events: list[Event] = []
    if bench is None:
        revalidate_patches(task, revision, ordered_patches, events.append)
    else:
        file = bench.file
        arm = bench.arms.get(decode_records(run_events, RunHeader)[0].arm)
        revalidate_patches(
            task, revision, ordered_patches, events.append, file.prepare, bench.path, sandbox=file.sandbox, arm=arm
        )
    return events
