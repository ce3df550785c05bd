"""Format-independent report blocks and table cells. They hold unescaped text, which each renderer escapes."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct

from tracebench.compare.metrics import METRICS, format_percent
from tracebench.compare.result import Comparison, Report, Statistic
from tracebench.compare.validity import join_with_and
from tracebench.compare.verdicts import MAX_REPETITIONS

MAX_ROWS = 30


class Table(Struct):
    headings: list[str]
    rows: list[list[str]]
    numeric_columns: range = range(0)
    """The indexes of the right-aligned columns."""
    title: str = ""
    collapsed: bool = False
    """Whether the table is initially hidden, in formats that support it."""


class Bullets(Struct):
    items: list[str]
    warning: bool = False


Block = str | Table | Bullets


class Section(Struct):
    title: str
    blocks: list[Block]


def truncate_table(table: Table, max_rows: int = MAX_ROWS) -> Iterator[Table]:
    """Yield `table`, unless it is empty, with at most `max_rows` rows: a pull request body has a size limit."""
    if len(table.rows) > max_rows:
        table.title += f" (the first {max_rows} of {len(table.rows)} rows; the JSON report has all)"
        table.rows = table.rows[:max_rows]
    if table.rows:
        yield table


def format_title(report: Report) -> str:
    return f"{', '.join(report.batches)} ({', '.join(report.tiers)})"


def format_pair_title(report: Report, arm: str, baseline: str) -> str:
    """Return "`arm` against `baseline`", each followed by its label in `report` if it has one."""
    names = {result.name: f"{result.name} ({result.label})" if result.label else result.name for result in report.arms}
    return f"{names[arm]} against {names[baseline]}"


def format_statistic(metric: str, statistic: Statistic) -> str:
    if statistic.value is None:
        return "unknown"
    return f"{METRICS[metric].format_value(statistic.value)} (n={statistic.n})"


def format_difference(comparison: Comparison) -> str:
    format_number = METRICS[comparison.metric].format_change
    text = format_interval(format_number, comparison.difference, comparison.low, comparison.high)
    return text.replace(" pts to", " to").replace(" pts)", ")")


def _format_percent_change(comparison: Comparison) -> str:
    return format_interval(format_percent, comparison.percent, comparison.percent_low, comparison.percent_high)


def format_change(comparison: Comparison) -> str:
    """Return the percentage change of `comparison`, or the difference if it is of a rate or has no percentage."""
    if METRICS[comparison.metric].is_rate or comparison.percent is None:
        return format_difference(comparison)
    return _format_percent_change(comparison)


def format_interval(
    format_number: Callable[[float], str], value: float | None, low: float | None, high: float | None
) -> str:
    """Return `value` with its interval, using `format_number` for each signed number."""
    if value is None:
        return ""
    if low is None:
        return format_number(value)
    if high is None:
        return f"{format_number(value)} ({format_number(low)} or more)"
    if format_number(low) == format_number(high):
        # Equal bounds would suggest an interval of zero width.
        half_width = format_number(max(high - value, value - low)).removeprefix("+")
        return f"{format_number(value)} (±{re.sub(r'^0\.0(?!\d)', '0.1', half_width)})"
    return f"{format_number(value)} ({format_number(low)} to {format_number(high)})"


def format_verdict(comparison: Comparison) -> str:
    if comparison.futile:
        return "inconclusive (futile)"
    if count := comparison.more_repetitions:
        return f"inconclusive ({'over ' if count >= MAX_REPETITIONS else '~'}{count:,} more)"
    return comparison.verdict or "no verdict"


def build_statistics_blocks(report: Report, metrics: Sequence[str]) -> Iterator[Block]:
    """Yield a table of each arm's mean of `metrics` over all its scenarios, then a list of metrics without values."""
    known = [name for name in metrics if any(arm.figures[name].n for arm in report.arms)]
    if known:
        rows = [
            [METRICS[name].title, *(format_statistic(name, arm.figures[name]) for arm in report.arms)] for name in known
        ]
        yield Table(["Per run", *(arm.name for arm in report.arms)], rows, range(1, len(report.arms) + 1))
    if unknown_titles := [METRICS[name].title for name in metrics if name not in known]:
        yield f"No values: {'; '.join(unknown_titles)}."


def build_comparison_tables(
    report: Report, comparisons: Iterable[Comparison], *, collapsed: bool = False, narrow: bool = False
) -> Iterator[Table]:
    """Yield one table per pair of arms in `comparisons`. `narrow` merges the difference and percentage columns."""
    comparisons_by_pair: dict[tuple[str, str], list[Comparison]] = {}
    for comparison in comparisons:
        if comparison.value is not None:
            comparisons_by_pair.setdefault((comparison.arm, comparison.baseline), []).append(comparison)
    change_headings = ["Change (95%)"] if narrow else ["Difference (95%)", "Change (95%)"]
    for (arm, baseline), members in comparisons_by_pair.items():
        headings = ["Metric", baseline, arm, "n", *change_headings, "Verdict"]
        rows = [_build_comparison_row(comparison, narrow) for comparison in members]
        title = format_pair_title(report, arm, baseline)
        scope = members[0].scope.replace("_", " ")
        if scope == "overall":
            yield Table(headings, rows, range(1, 4), title, collapsed)
        else:
            rows = [[comparison.group or "", *row] for comparison, row in zip(members, rows, strict=True)]
            yield Table([scope.capitalize(), *headings], rows, range(2, 5), f"{title}, by {scope}", collapsed)


def _build_comparison_row(comparison: Comparison, narrow: bool) -> list[str]:
    metric = METRICS[comparison.metric]
    if narrow:
        changes = [format_change(comparison)]
    else:
        changes = [format_difference(comparison), _format_percent_change(comparison)]
    return [
        f"{metric.title} (primary)" if comparison.primary else metric.title,
        metric.format_value(comparison.baseline_value),
        metric.format_value(comparison.value),
        f"{comparison.baseline_n}, {comparison.n}",
        *changes,
        format_verdict(comparison),
    ]


def build_verdict_notes(comparisons: Sequence[Comparison]) -> Iterator[Bullets]:
    """Yield a list that explains the missing and inconclusive verdicts of `comparisons`, if there are any."""
    comparisons_by_reason: dict[str | None, list[Comparison]] = {}
    for comparison in comparisons:
        if comparison.verdict is None:
            comparisons_by_reason.setdefault(comparison.reason, []).append(comparison)
    lines = []
    for reason, affected in comparisons_by_reason.items():
        subject = "" if len(affected) == len(comparisons) else f" on {_describe_comparisons(affected)}"
        lines.append(f"No verdict{subject}: {reason}.")
    inconclusive = [comparison for comparison in comparisons if comparison.verdict == "inconclusive"]
    lines += (note for comparison in comparisons for note in _iter_effect_notes(comparison))
    if any(comparison.futile for comparison in inconclusive):
        lines.append('"futile" means that a verdict is unlikely within the planned repetitions.')
    if any(comparison.more_repetitions and not comparison.futile for comparison in inconclusive):
        lines.append('"~N more" is about how many more repetitions of each scenario would settle it.')
    if any((comparison.low or 0) * (comparison.high or 0) > 0 for comparison in inconclusive if not comparison.primary):
        lines.append("An interval can exclude 0 and be inconclusive: verdicts allow for the number of comparisons.")
    if lines:
        yield Bullets(lines)


def _iter_effect_notes(comparison: Comparison) -> Iterator[str]:
    """Yield where the total of `comparison` disagrees with its typical scenario, or depends on one scenario."""
    if comparison.scope != "overall" or not comparison.verdict:
        return
    subject = f"{METRICS[comparison.metric].title} for {comparison.arm}"
    if comparison.verdict == "inconclusive" and not comparison.more_repetitions:
        yield f"{subject}: {comparison.reason}."
    elif comparison.total_disagrees:
        yield f"{subject}: the total points the other way than a typical scenario."
    if comparison.dominant_scenario and comparison.verdict != "equivalent":
        yield f"{subject}: {comparison.dominant_scenario} carries the total. Without it, less than half remains."


def _describe_comparisons(comparisons: Sequence[Comparison]) -> str:
    """Return the distinct metrics, arms and groups of `comparisons` as "METRICS for ARMS in GROUPS"."""
    metrics = list(dict.fromkeys(METRICS[comparison.metric].title.lower() for comparison in comparisons))
    arms = list(dict.fromkeys(comparison.arm for comparison in comparisons))
    text = f"{join_with_and(metrics)} for {join_with_and(arms)}"
    if groups := list(dict.fromkeys(comparison.group for comparison in comparisons if comparison.group)):
        text += f" in {join_with_and(groups)}"
    return text


def describe_tap_overhead(report: Report) -> Iterator[str]:
    """Yield the tap overhead of each arm. It biases time comparisons, as only arms with hooks or servers have it."""
    format_duration = METRICS["duration_ms"].format_value
    for arm in report.arms:
        hook_ms = arm.figures["hook_tap_ms"].value
        hook_count = arm.figures["hook_events"].value
        server_ms = arm.figures["mcp_tap_ms"].value
        parts = []
        if hook_ms is not None and hook_count:
            total = format_duration(hook_ms * hook_count)
            parts.append(f"{format_duration(hook_ms)} to each hook call (at most {total} a run)")
        if server_ms is not None and arm.activation.servers:
            parts.append(f"{format_duration(server_ms)} to each MCP server's start")
        if parts:
            yield f"The time of {arm.name} includes the taps, which add {join_with_and(parts)}."


def build_gate_blocks(report: Report) -> Iterator[Block]:
    if report.gates:
        yield Table(["Gate", "Result", "Detail"], [[gate.gate, gate.status, gate.detail] for gate in report.gates])
