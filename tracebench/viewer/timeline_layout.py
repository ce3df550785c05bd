"""The layout of a timeline's spans in lanes. Positions and widths are percentages of the chart width.

Axis values and windows are milliseconds since the start of the run's first phase, which aligns runs that are displayed
side by side. Tick labels are offsets from the start of the run, like every other time in the viewer and in `show`.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import ceil, floor, log10
from typing import NamedTuple

from tracebench.log.events import Phase
from tracebench.report.html.charts import Axis, Tick
from tracebench.report.timeline import Lane, Span, Timeline

type Window = tuple[float, float]

MAX_BARS = 120
_MAX_ROWS = 4
_LANE_TITLES: dict[Lane, str] = {
    "startup": "Start-up",
    "model": "Model",
    "tools": "Tools",
    "subagents": "Subagents",
    "hooks": "Hooks",
    "mcp": "MCP",
}
# A lane's total is unknown if this Trajectory field is None. Without traffic, model time comes from tool calls too.
_REQUIRED_FIELDS = dict.fromkeys(_LANE_TITLES, "tool_calls") | {"hooks": "hooks", "mcp": "mcp_calls"}


class Bar(NamedTuple):
    spans: list[Span]
    """More than one if they are too close to draw separately."""
    position: float
    width: float
    row: int
    window: Window
    """From the first start to the last end of `spans`."""
    busy_fraction: float
    """The fraction of `window` that `spans` cover."""


class LaneTotal(NamedTuple):
    """The time during which at least one span of a lane was active."""

    duration_ms: float | None
    is_lower_bound: bool


class Track(NamedTuple):
    lane: Lane
    title: str
    bars: list[Bar]
    row_count: int
    totals: dict[Phase, LaneTotal]


class PhaseBand(NamedTuple):
    phase: Phase
    position: float
    width: float
    window: Window


class TimelineLayout(NamedTuple):
    tracks: list[Track]
    bands: list[PhaseBand]
    ticks: list[Tick]


def create_time_axis(timelines: Iterable[Timeline], window: Window | None = None) -> Axis:
    """Return an axis that covers `window`, or the longest of `timelines` if it is None."""
    if window is None:
        ends = (
            _get_window(timeline, *bounds)[1] for timeline in timelines for bounds in timeline.phase_bounds.values()
        )
        window = 0, max(ends, default=0)
    return Axis.from_range(*window, min_step=1, step_count=12)


def select_visible_spans(timeline: Timeline, spans: Iterable[Span], axis: Axis) -> list[Span]:
    """Return the `spans` that overlap the range of `axis`."""
    low = timeline.first_phase_time + axis.low * 1000
    high = timeline.first_phase_time + axis.high * 1000
    return [span for span in spans if span.start and span.start <= high and (span.end or span.start) >= low]


def compute_layout(timeline: Timeline, axis: Axis) -> TimelineLayout:
    spans_by_lane: dict[Lane | None, list[Span]] = {lane: [] for lane in (*_LANE_TITLES, None)}
    for span in timeline.spans:
        spans_by_lane[span.lane].append(span)
    tracks = []
    for lane, title in _LANE_TITLES.items():
        spans = spans_by_lane[lane]
        bars = list(_iter_bars(timeline, sorted(select_visible_spans(timeline, spans, axis), key=_get_start), axis))
        row_count = max((bar.row for bar in bars), default=0) + 1
        totals = {phase: _compute_total(timeline, phase, lane, spans) for phase in timeline.phase_bounds}
        tracks.append(Track(lane, title, bars, row_count, totals))
    bands = []
    for phase, bounds in timeline.phase_bounds.items():
        window = _get_window(timeline, *bounds)
        position, width = _get_extent(axis, window)
        if width:
            bands.append(PhaseBand(phase, position, width, window))
    return TimelineLayout(tracks, bands, _build_ticks(timeline, axis))


def _build_ticks(timeline: Timeline, axis: Axis) -> list[Tick]:
    """Return the ticks of `axis` at round offsets from the start of the run."""
    origin_ms = timeline.get_offset_ms(timeline.first_phase_time) or 0
    decimals = max(3 - floor(log10(axis.step)), 0)
    indices = range(ceil((axis.low + origin_ms) / axis.step), ceil((axis.high + origin_ms) / axis.step))
    offsets_ms = (index * axis.step for index in indices)
    return [Tick(axis.get_position(offset - origin_ms), f"{offset / 1000:,.{decimals}f} s") for offset in offsets_ms]


def _get_start(span: Span) -> int:
    return span.start or 0


def _get_window(timeline: Timeline, start: int, end: int) -> Window:
    return (start - timeline.first_phase_time) / 1000, (end - timeline.first_phase_time) / 1000


def _get_extent(axis: Axis, window: Window) -> tuple[float, float]:
    """Return the position and width of `window` on `axis`."""
    position = axis.get_position(window[0])
    return position, axis.get_position(window[1]) - position


def _iter_bars(timeline: Timeline, spans: list[Span], axis: Axis) -> Iterator[Bar]:
    """Yield a bar for each of the sorted `spans`, or for each column of the chart if they exceed `MAX_BARS`."""
    groups: Iterable[list[Span]] = ([span] for span in spans)
    if len(spans) > MAX_BARS:
        column_duration = (axis.high - axis.low) * 1000 / MAX_BARS
        columns = groupby(spans, lambda span: (_get_start(span) - timeline.first_phase_time) // column_duration)
        groups = (list(group) for _, group in columns)
    row_ends = [0] * _MAX_ROWS
    for group in groups:
        start = _get_start(group[0])
        end = max(max(span.end or 0, _get_start(span)) for span in group)
        row = next((row for row, row_end in enumerate(row_ends) if row_end <= start), _MAX_ROWS - 1)
        row_ends[row] = max(row_ends[row], end)
        window = _get_window(timeline, start, end)
        busy_fraction = _compute_busy_time(group) / (end - start) if end > start else 1
        yield Bar(group, *_get_extent(axis, window), row, window, busy_fraction)


def _compute_total(timeline: Timeline, phase: Phase, lane: Lane, spans: Sequence[Span]) -> LaneTotal:
    trajectory = timeline.run.phases[phase]
    phase_spans = [span for span in spans if span.phase == phase]
    timed_spans = sorted((span for span in phase_spans if span.start and span.end), key=_get_start)
    required_field = "model_calls" if lane == "model" and trajectory.model_calls else _REQUIRED_FIELDS[lane]
    if (phase_spans and not timed_spans) or getattr(trajectory, required_field) is None:
        return LaneTotal(None, False)
    has_unobserved = {
        "hooks": bool(trajectory.unwatched_hooks),
        "mcp": any(not server.tapped for server in trajectory.servers),
        "subagents": bool(trajectory.unlisted_tool_calls),
    }.get(lane, False)
    if has_unobserved and not phase_spans:
        return LaneTotal(None, True)
    return LaneTotal(_compute_busy_time(timed_spans) / 1000, has_unobserved or len(timed_spans) < len(phase_spans))


def _compute_busy_time(spans: Iterable[Span]) -> int:
    """Return the length, in microseconds, of the union of `spans`, which must be sorted by start."""
    busy_time = 0
    latest_end = 0
    for span in spans:
        if span.start and span.end and span.end > latest_end:
            busy_time += max(span.end - max(span.start, latest_end), 0)
            latest_end = span.end
    return busy_time
