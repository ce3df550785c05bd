"""The Python API: open a store, replay a run, grade a batch, compare its arms. docs/regrading.md shows it in use."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from warnings import warn

from tracebench.compare.diff import Diff, diff
from tracebench.errors import TracebenchError
from tracebench.graders.grade import Check, Grade
from tracebench.graders.matching import find
from tracebench.graders.replay import Replay
from tracebench.grading.cache import GradedBatch, load_grading, replay_run
from tracebench.grading.custom import GraderSource
from tracebench.grading.regrade import regrade_batch
from tracebench.log.store import Store
lazy from tracebench.compare.analysis import compare_grades
lazy from tracebench.compare.result import Comparison

__all__ = [
    "Check",
    "Diff",
    "Grade",
    "Replay",
    "Store",
    "TracebenchError",
    "compare",
    "diff",
    "find",
    "grade",
    "grades",
    "open_store",
    "replay",
]


def open_store(path: str | Path | None = None) -> Store:
    """Open the existing store at `path`, as a context manager. Default: $TRACEBENCH_STORE, else store/traces.db."""
    return Store(path)


def replay(store: Store, run: str) -> Replay:
    """Return the run whose id starts with `run`, as a grader receives it."""
    return replay_run(store, run)


def grade(
    store: Store,
    batch: str | None = None,
    *,
    scenarios: Sequence[str | Path] = (),
    graders: Iterable[GraderSource] = (),
    drop: Sequence[str] = (),
    force: bool = False,
) -> list[Grade]:
    """Grade `batch` as `tracebench grade` does, and return its grades. `graders` are functions or file paths."""
    scenarios, graders, drop = _to_list(scenarios), _to_list(graders), _to_list(drop)
    return _list_grades(regrade_batch(store, batch, scenarios=scenarios, graders=graders, drop=drop, force=force))


def grades(
    store: Store, batch: str | None = None, grading: int | None = None, graders: Iterable[GraderSource] = ()
) -> list[Grade]:
    """Return the grades of `batch`, or of the numbered `grading`, as `tracebench runs --json` does."""
    return _list_grades(load_grading(store, batch, grading, _to_list(graders)))


def _to_list(value: Any) -> list[Any]:
    """Return `value` as a list. A single string, path or function becomes a list of one."""
    return [value] if isinstance(value, str | Path) or callable(value) else list(value)


def _list_grades(result: GradedBatch) -> list[Grade]:
    """Return the grades of `result`, and emit each of its notes as a `UserWarning`."""
    for note in result.notes:
        warn(note, stacklevel=3)
    return list(result.iter_grades())


def compare(
    grades: Iterable[Grade],
    baseline: str | None = None,
    *,
    primary: Sequence[str] = (),
    max_repetitions: int | None = None,
) -> list[Comparison]:
    """Compare each arm in `grades` with its baseline, or with `baseline`, as `tracebench compare --json` does.

    `primary` overrides the bench's primary metrics. With `max_repetitions`, the verdicts and intervals are valid when
    the grades are compared after every repetition up to that number.
    """
    return compare_grades(grades, baseline, _to_list(primary), max_repetitions)
