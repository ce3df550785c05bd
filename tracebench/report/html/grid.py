"""The grid of scenarios by arms, with one mark per run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tracebench.compare.result import InclusionStatus, RunResult
from tracebench.graders.grade import Grade

MAX_MARKS = 40


class Mark(NamedTuple):
    kind: str
    """`pass`, `fail`, `cut_short` or `left_out`."""
    run: Grade | RunResult


class Cell(list[Mark]):
    @property
    def counts(self) -> Counter[str]:
        return Counter(mark.kind for mark in self)

    @property
    def is_bar(self) -> bool:
        """Whether the cell has too many marks and is drawn as one stacked bar."""
        return len(self) > MAX_MARKS


class Grid(NamedTuple):
    arms: Sequence[str]
    rows: dict[str, dict[str, Cell]]
    """By scenario, then arm."""
    negative_controls: set[str]


def get_mark_kind(run: Grade | RunResult, status: InclusionStatus) -> str:
    return run.outcome if status == "counted" else status


def build_grid(
    arms: Sequence[str],
    runs: Iterable[tuple[str, str, InclusionStatus, Grade | RunResult]],
    negative_controls: set[str],
) -> Grid:
    """Return the grid of `runs`, each a tuple of scenario, arm, inclusion status and run. Replaced runs are omitted."""
    rows: dict[str, dict[str, Cell]] = {}
    for scenario, arm, status, run in runs:
        if status != "replaced":
            rows.setdefault(scenario, {}).setdefault(arm, Cell()).append(Mark(get_mark_kind(run, status), run))
    return Grid(arms, dict(sorted(rows.items())), negative_controls)
