"""Regrades a batch, after appending scenario edits and new evidence to the store."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tracebench.errors import TracebenchError
from tracebench.graders.edits import Rubric, apply_edit, find_edit_conflict, get_effective_rubric, read_rubric
from tracebench.graders.grade import Grader
from tracebench.grading.amendments import READ_ERRORS, Amendments, RunChain
from tracebench.grading.cache import GradedBatch, GradingPass
from tracebench.grading.custom import GraderSource, load_graders
from tracebench.log.events import create_event, get_timestamp
from tracebench.log.projections import ProjectionStore
from tracebench.log.records import EditHeader, RunHeader, Seal
from tracebench.log.store import Store
from tracebench.suite.bench import Bench, is_bench_path
from tracebench.suite.events import create_task_event
from tracebench.suite.scenario import Task
from tracebench.text import format_count
lazy from tracebench.grading.projection import decode_rubric_section, encode_rubric_section, read_rubric_section
lazy from tracebench.suite.bench_loader import load_bench
lazy from tracebench.suite.scenario_loader import load_tasks

type Revalidator = Callable[[Store, Sequence[tuple[RunChain, Task]], Sequence[Bench], Amendments], list[str]]
"""Appends new evidence to the store for each run under its edited task, and returns notes for stderr."""
type JudgeStep = Callable[[Store, str, Sequence[Grader]], None]
"""Appends judge chains to the store for a batch, whose custom graders it receives."""


class _EditPlan(NamedTuple):
    accepted_runs: list[tuple[RunChain, Task]]
    """Each run with the edited task that applies to it."""
    changed_tasks: list[Task]
    """The tasks that differ from the effective scenario of at least one accepted run."""
    notes: list[str]


def regrade_batch(
    store: Store,
    batch: str | None = None,
    *,
    scenarios: Sequence[str | Path] = (),
    graders: Iterable[GraderSource] = (),
    drop: Sequence[str] = (),
    force: bool = False,
    revalidate: Revalidator | None = None,
    judge: JudgeStep | None = None,
) -> GradedBatch:
    """Return the grading of `batch` with the custom `graders`, and without those named in `drop`.

    `scenarios` are scenario files, directories or benches. Those that changed are stored as edits of this batch only.
    `revalidate` and `judge` are called after the edits are stored and before grading. `force` ignores the cache.
    """
    batch = store.resolve_batch(batch)
    if revalidate and not scenarios:
        raise TracebenchError("--revalidate needs --scenarios: commands are never taken from a store.")
    if revalidate and not store.writable:
        raise TracebenchError(f"{store.path}: the store is read-only, and --revalidate appends to it.")
    if judge and not store.writable:
        raise TracebenchError(f"{store.path}: the store is read-only, and a judge's chains are appended to it.")
    tasks, benches = _load_scenarios(scenarios)
    custom_graders = load_graders([*graders, *(file for bench in benches for file in bench.file.graders)])
    grading_pass = GradingPass(store, batch, custom_graders, drop=drop, strict=True)
    if not (tasks or judge):
        return grading_pass.grade_batch(force=force)

    runs = [run for run in store.list_chains(RunHeader, batch) if not run.is_recording]
    plan = _plan_edits(store, grading_pass.amendments, tasks, runs)
    if tasks and not plan.accepted_runs:
        raise TracebenchError("\n".join(plan.notes))
    has_ungraded_runs = grading_pass.last_grading is None or grading_pass.last_grading.runs != len(runs)
    if (plan.changed_tasks or revalidate or judge) and store.writable and has_ungraded_runs:
        grading_pass.grade_batch()  # `diff` needs the grades from before the edit.
    causes = []
    if plan.changed_tasks:
        for task in plan.changed_tasks:
            _append_edit(store, batch, task, grading_pass.amendments)
        causes.append(f"edited {', '.join(task.scenario.id for task in plan.changed_tasks)}")
    if revalidate:
        plan.notes.extend(revalidate(store, plan.accepted_runs, benches, grading_pass.amendments))
        grading_pass.amendments = Amendments.from_store(store, batch)
        causes.append("revalidated")
    if judge:
        judge(store, batch, custom_graders)
        grading_pass.amendments = Amendments.from_store(store, batch)
        causes.append("judge")
    result = grading_pass.grade_batch(force=force, cause="; ".join(causes))
    result.notes += plan.notes
    return result


def _load_scenarios(specs: Sequence[str | Path]) -> tuple[dict[str, Task], list[Bench]]:
    """Return the tasks of `specs` by scenario id, and the benches among `specs`. A bench's overrides are applied."""
    if not specs:  # Avoids the import of the loaders.
        return {}, []
    benches = [load_bench(spec) for spec in specs if is_bench_path(spec)]
    tasks = [task for bench in benches for arm_tasks in bench.tasks.values() for task in arm_tasks]
    tasks += load_tasks(spec for spec in specs if not is_bench_path(spec))
    return {task.scenario.id: task for task in tasks}, benches


def _plan_edits(store: Store, amendments: Amendments, tasks: dict[str, Task], runs: Sequence[RunChain]) -> _EditPlan:
    """Determine which of `runs` each of `tasks` can grade, and which tasks would change a run's scenario."""
    accepted_runs: list[tuple[RunChain, Task]] = []
    changed_tasks: dict[str, Task] = {}
    rejection_counts: Counter[tuple[str, str]] = Counter()
    projections = ProjectionStore(store)

    @cache
    def evaluate_edit(scenario_id: str, rubric_section: bytes) -> tuple[str | None, bool]:
        """Return why the task cannot grade a run with `rubric_section`, if so, and whether it changes its scenario."""
        task = tasks[scenario_id]
        recorded, commit = decode_rubric_section(rubric_section)
        effective, _ = get_effective_rubric(recorded, amendments.edits.get(scenario_id, ()), commit)
        edited = apply_edit(recorded, Rubric(task.scenario, task.hidden_digest))
        return find_edit_conflict(recorded.scenario, task.scenario, commit), edited.digest != effective.digest

    for run in runs:
        scenario_id = run.header.scenario
        if (task := tasks.get(scenario_id)) is None:
            continue
        try:
            section = read_rubric_section(projections, run) or encode_rubric_section(store.read_events(run.id))
            conflict, is_change = evaluate_edit(scenario_id, section)
        except READ_ERRORS:
            rejection_counts[scenario_id, "the run cannot be read"] += 1
            continue
        if conflict:
            rejection_counts[scenario_id, conflict] += 1
            continue
        accepted_runs.append((run, task))
        if is_change:
            changed_tasks[scenario_id] = task
    notes = [
        f"{tasks[scenario_id].file}: {scenario_id} is rejected for {format_count(run_count, 'run')}: {reason}."
        for (scenario_id, reason), run_count in rejection_counts.items()
    ]
    if unused_ids := sorted(tasks.keys() - {run.header.scenario for run in runs}):
        notes.append(f"The batch has no run of: {', '.join(unused_ids)}.")
    return _EditPlan(accepted_runs, list(changed_tasks.values()), notes)


def _append_edit(store: Store, batch: str, task: Task, amendments: Amendments) -> None:
    """Add `task` to `amendments` as an edit of `batch`, and to `store` if it is writable."""
    edits = amendments.edits.setdefault(task.scenario.id, [])
    # Edits are ordered by time, and a merged edit may have a timestamp in the future.
    time = max([get_timestamp(), *(edit.time + 1 for edit in edits)])
    events = [create_event(EditHeader(batch=batch, scenario=task.scenario.id), time=time), create_task_event(task)]
    if store.writable:
        store.add_chain([*events, create_event(Seal())])
    edits.append(read_rubric(events))
