"""Selects the runs of a bench to record, and orders them."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from random import Random

from msgspec import Struct

from tracebench.errors import TracebenchError, suggest_name
from tracebench.log.records import PlannedRun
from tracebench.suite.bench import Bench
from tracebench.suite.scenario import Task
from tracebench.text import format_count

MAX_RUNS = 100_000


class Selection(Struct, kw_only=True):
    """Filters on the runs of a bench. An empty filter selects everything."""

    arms: Sequence[str] = ()
    scenarios: Sequence[str] = ()
    """Scenario ids or glob patterns."""
    repetitions: int | None = None
    smoke: bool = False
    shard: tuple[int, int] | None = None
    """The I and N of `--shard I/N`. I starts at 1."""


def get_group_key(run: PlannedRun) -> tuple[int, str]:
    """Return the group of `run`. Runs of one group differ only in their arm, and run consecutively on one machine."""
    return run.repetition, run.scenario


def select_runs(bench: Bench, selection: Selection) -> set[PlannedRun]:
    """Return the runs of `bench` that match `selection`."""
    pairs = _select_scenario_arm_pairs(bench, selection)
    repetitions = selection.repetitions or (1 if selection.smoke else bench.file.repetitions)
    run_count = len(pairs) * repetitions
    if run_count > MAX_RUNS:
        raise TracebenchError(f"{bench.path}: {run_count:,} runs exceed the limit of {MAX_RUNS:,}.")
    runs = {PlannedRun(*pair, repetition) for pair in pairs for repetition in range(1, repetitions + 1)}
    return _select_shard(runs, *selection.shard) if selection.shard else runs


def select_resumed_runs(bench: Bench, planned: set[PlannedRun], selection: Selection) -> set[PlannedRun]:
    """Return the `planned` runs of a resumed batch that match `selection`, which must not add repetitions."""
    pairs = _select_scenario_arm_pairs(bench, selection)
    max_repetition = max((run.repetition for run in planned), default=0)
    repetitions = selection.repetitions or max_repetition
    runs = {run for run in planned if (run.scenario, run.arm) in pairs and run.repetition <= repetitions}
    if not runs or repetitions > max_repetition:
        raise TracebenchError(
            "--resume only records runs in the batch's plan. To add runs, use --batch without --resume."
        )
    return runs


def interleave_runs(runs: Iterable[PlannedRun], seed: str) -> list[PlannedRun]:
    """Order `runs` by repetition, so that a stopped batch is balanced, and shuffle each group's arms using `seed`."""
    ordered: list[PlannedRun] = []
    for group, members in groupby(sorted(runs, key=lambda run: (get_group_key(run), run.arm)), get_group_key):
        group_runs = list(members)
        Random(f"{seed} {group}").shuffle(group_runs)
        ordered += group_runs
    return ordered


def _select_scenario_arm_pairs(bench: Bench, selection: Selection) -> set[tuple[str, str]]:
    arms = _match_names(bench, "arm", selection.arms, bench.arms)
    ids = _match_names(bench, "scenario", selection.scenarios, {task.scenario.id for task in _list_tasks(bench)})
    if selection.smoke:
        ids &= _select_smoke_ids(bench)
    pairs = {
        (task.scenario.id, arm)
        for arm in arms
        for task in bench.tasks[arm]
        if task.scenario.id in ids and _supports_client(task, bench.arms[arm].client)
    }
    if not pairs:
        raise TracebenchError(
            f"{bench.path}: nothing to run: no selected arm has a selected scenario whose `clients` allow its client."
        )
    return pairs


def _supports_client(task: Task, client: str) -> bool:
    return not task.scenario.clients or client in task.scenario.clients


def _list_tasks(bench: Bench) -> list[Task]:
    return [task for tasks in bench.tasks.values() for task in tasks]


def _match_names(bench: Bench, noun: str, patterns: Sequence[str], names: Collection[str]) -> set[str]:
    """Return the `names` that match `patterns`, or all if there is no pattern. An exact match overrides globbing."""
    if not patterns:
        return set(names)
    selected = set()
    for pattern in patterns:
        matches = {pattern} if pattern in names else {name for name in names if fnmatchcase(name, pattern)}
        if not matches:
            raise TracebenchError(f'{bench.path}: no {noun} "{pattern}". {suggest_name(pattern, names)}')
        selected |= matches
    return selected


def _select_smoke_ids(bench: Bench) -> set[str]:
    """Return the ids in the bench's `smoke` key, else those of scenarios with `smoke`, else the first three."""
    ids = list(dict.fromkeys(task.scenario.id for task in _list_tasks(bench)))
    marked_ids = [task.scenario.id for task in _list_tasks(bench) if task.scenario.smoke]
    return set(bench.file.smoke or marked_ids or ids[:3])


def _select_shard(runs: set[PlannedRun], index: int, shard_count: int) -> set[PlannedRun]:
    groups = sorted(set(map(get_group_key, runs)))
    shard_groups = set(groups[index - 1 :: shard_count])
    if not shard_groups:
        group_count = format_count(len(groups), "scenario repetition")
        raise TracebenchError(f"--shard {index}/{shard_count} is empty: the plan has only {group_count}.")
    return {run for run in runs if get_group_key(run) in shard_groups}
