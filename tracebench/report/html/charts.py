"""Compute the geometry of the charts that `templates/charts.html` draws. Unknown values are not plotted.

Positions are percentages of the chart's width or height, so a chart can stretch without scaling its text.
"""

from collections import Counter
from collections.abc import Callable
from math import ceil, floor, inf, log10
from typing import NamedTuple, Self

from tracebench.compare.metrics import METRICS, Metric
from tracebench.compare.result import ArmResult, Comparison, ParetoPoint, Report, RunResult
from tracebench.report.html.grid import get_mark_kind
lazy from tracebench.report import blocks  # Imports DuckDB, which the viewer's timeline does not need for `Axis`.

TOKEN_KINDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
MAX_DOTS = 250

_MAX_CHANGE_PERCENT = 200
_SWARM_ROWS = (0, 1, -1, 2, -2, 3, -3)
_SWARM_COLUMN_WIDTH = 1.5
_LABEL_WIDTH = 18
_LABEL_HEIGHT = 7


class Tick(NamedTuple):
    at: float
    label: str


class Axis(NamedTuple):
    """A linear axis with a tick at each multiple of `step`."""

    low: float
    high: float
    step: float

    @classmethod
    def from_range(cls, low: float, high: float, *, min_step: float = 0, step_count: int = 4) -> Self:
        """Return an axis with round bounds that covers `low` to `high` in about `step_count` steps."""
        exact_step = max((high - low) / step_count, min_step) or 1
        power = 10.0 ** floor(log10(exact_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= exact_step)
        first = floor(low / step)
        return cls(first * step, max(ceil(high / step), first + 1) * step, step)

    def get_position(self, value: float) -> float:
        """Return the position of `value`, clamped to the range 0 to 100."""
        return min(max((value - self.low) / (self.high - self.low), 0), 1) * 100

    def build_ticks(self, format_label: Callable[[float], str]) -> list[Tick]:
        indexes = range(round(self.low / self.step), round(self.high / self.step) + 1)
        return [Tick(self.get_position(index * self.step), format_label(index * self.step)) for index in indexes]


class Effect(NamedTuple):
    """One row of a forest plot."""

    comparison: Comparison
    change: str
    verdict: str
    position: float | None
    interval: tuple[float, float] | None
    clipped_left: bool
    clipped_right: bool
    margin: tuple[float, float]


class ForestPlot(NamedTuple):
    pairs: dict[str, list[Effect]]
    """By the title of the pair."""
    ticks: list[Tick]


def build_forest_plot(report: Report) -> ForestPlot:
    """Plot the headline comparisons of `report` on one axis that is symmetric around zero."""
    comparisons = [comparison for comparison in report.comparisons if comparison.headline]
    extent = 0.0
    for comparison in comparisons:
        # The axis extends to at least 1.5 times the margin, which is a fraction.
        extent = max(extent, comparison.margin * 150, *(abs(value or 0) for value in _get_change(comparison)))
    positive_axis = Axis.from_range(0, min(extent, _MAX_CHANGE_PERCENT), step_count=2)
    axis = positive_axis._replace(low=-positive_axis.high)
    pairs: dict[str, list[Effect]] = {}
    for comparison in comparisons:
        title = blocks.format_pair_title(report, comparison.arm, comparison.baseline)
        pairs.setdefault(title, []).append(_build_effect(comparison, axis))
    return ForestPlot(pairs, axis.build_ticks(lambda value: f"{value:+g}" if value else "0"))


def _get_change(comparison: Comparison) -> tuple[float | None, ...]:
    """Return the change and its bounds: in percentage points for a rate, otherwise in percent of the baseline."""
    if METRICS[comparison.metric].is_rate:
        values = (comparison.difference, comparison.low, comparison.high)
        return tuple(None if value is None else value * 100 for value in values)
    return comparison.percent, comparison.percent_low, comparison.percent_high


def _build_effect(comparison: Comparison, axis: Axis) -> Effect:
    change, low, high = _get_change(comparison)
    interval = None
    if low is not None:
        if high is None:
            high = inf
        interval = (axis.get_position(low), axis.get_position(high))
    values = [value for value in (change, low, high) if value is not None]
    return Effect(
        comparison=comparison,
        change=blocks.format_change(comparison),
        verdict=blocks.format_verdict(comparison),
        position=None if change is None else axis.get_position(change),
        interval=interval,
        clipped_left=any(value < axis.low for value in values),
        clipped_right=any(value > axis.high for value in values),
        margin=(axis.get_position(-comparison.margin * 100), axis.get_position(comparison.margin * 100)),
    )


class Dot(NamedTuple):
    position: float
    row: int
    kind: str
    value: float
    run: RunResult


class Swarm(NamedTuple):
    """The dots of one arm, offset vertically where they would overlap."""

    arm: ArmResult
    dots: list[Dot]
    mean_position: float | None
    known_count: int
    unknown_count: int


class DotPlot(NamedTuple):
    metric: Metric
    swarms: list[Swarm]
    ticks: list[Tick]


def build_dot_plot(report: Report, metric_name: str) -> DotPlot:
    """Plot the value of `metric_name` in each counted run of `report`."""
    metric = METRICS[metric_name]
    runs_by_arm: dict[str, list[RunResult]] = {arm.name: [] for arm in report.arms}
    for cell in report.cells:
        runs_by_arm[cell.arm] += (run for run in cell.runs if run.standing in ("counted", "cut_short"))
    max_value = max((run.values[metric_name] or 0 for runs in runs_by_arm.values() for run in runs), default=0)
    axis = Axis.from_range(0, max_value, min_step=metric.resolution)
    swarms = [_build_swarm(arm, runs_by_arm[arm.name], metric_name, axis) for arm in report.arms]
    return DotPlot(metric, swarms, axis.build_ticks(metric.format_value))


def _build_swarm(arm: ArmResult, runs: list[RunResult], metric_name: str, axis: Axis) -> Swarm:
    known = [(value, run) for run in runs if (value := run.values[metric_name]) is not None]
    known.sort(key=lambda pair: pair[0])
    plotted = known
    if len(known) > MAX_DOTS:
        # Sampling evenly by rank preserves the distribution and both extremes.
        plotted = [known[index * (len(known) - 1) // (MAX_DOTS - 1)] for index in range(MAX_DOTS)]
    dots = []
    column_counts: Counter[int] = Counter()
    for value, run in plotted:
        position = axis.get_position(value)
        column = round(position / _SWARM_COLUMN_WIDTH)
        row = _SWARM_ROWS[column_counts[column] % len(_SWARM_ROWS)]
        dots.append(Dot(position, row, get_mark_kind(run, run.standing), value, run))
        column_counts[column] += 1
    mean = arm.figures[metric_name].value
    return Swarm(arm, dots, None if mean is None else axis.get_position(mean), len(known), len(runs) - len(known))


class Segment(NamedTuple):
    kind: str
    value: float
    position: float
    width: float


class Stack(NamedTuple):
    arm: ArmResult
    segments: list[Segment]
    unknown_kinds: list[str]


class TokenPlot(NamedTuple):
    stacks: list[Stack]
    ticks: list[Tick]


def build_token_plot(report: Report) -> TokenPlot:
    """Plot one stacked bar per arm of `report`, with its mean token count of each kind."""
    tokens_by_arm = [_get_tokens_by_kind(arm) for arm in report.arms]
    axis = Axis.from_range(0, max(sum(tokens.values()) for tokens in tokens_by_arm), min_step=1)
    stacks = []
    for arm, tokens in zip(report.arms, tokens_by_arm, strict=True):
        segments = []
        position = 0.0
        for kind, value in tokens.items():
            width = axis.get_position(value)
            segments.append(Segment(kind, value, position, width))
            position += width
        stacks.append(Stack(arm, segments, [kind for kind in TOKEN_KINDS if kind not in tokens]))
    return TokenPlot(stacks, axis.build_ticks(METRICS["total_tokens"].format_value))


def _get_tokens_by_kind(arm: ArmResult) -> dict[str, float]:
    """Return the known token means of `arm`, or its total if no kind is known, as in manually entered runs."""
    kinds = TOKEN_KINDS if any(arm.figures[kind].n for kind in TOKEN_KINDS) else ("total_tokens",)
    return {kind: value for kind in kinds if (value := arm.figures[kind].value) is not None}


class Marker(NamedTuple):
    point: ParetoPoint
    x: float
    y: float
    overlap_count: int
    """The number of earlier markers whose label would overlap this one's."""


class ParetoPlot(NamedTuple):
    cost: Metric
    markers: list[Marker]
    front: list[Marker]
    """The markers to connect with a line, from left to right."""
    unknown_arms: list[str]
    ticks: list[Tick]


def build_pareto_plot(report: Report) -> ParetoPlot:
    """Plot the pass rate of each arm of `report` against its cost."""
    cost = METRICS[report.pareto.cost_metric]
    max_cost = max((point.cost or 0 for point in report.pareto.points), default=0)
    axis = Axis.from_range(0, max_cost * 1.05, min_step=cost.resolution)
    markers: list[Marker] = []
    unknown_arms = []
    for point in report.pareto.points:
        if point.cost is None or point.pass_rate is None:
            unknown_arms.append(point.arm)
            continue
        x = axis.get_position(point.cost)
        y = 100 - point.pass_rate * 100
        overlap_count = sum(abs(x - other.x) < _LABEL_WIDTH and abs(y - other.y) < _LABEL_HEIGHT for other in markers)
        markers.append(Marker(point, x, y, overlap_count))
    front = []
    if len(report.tiers) == 1:  # Each tier has a separate front, and one line must not connect them.
        front = sorted((marker for marker in markers if marker.point.on_front), key=lambda marker: marker.x)
    return ParetoPlot(cost, markers, front, unknown_arms, axis.build_ticks(cost.format_value))
