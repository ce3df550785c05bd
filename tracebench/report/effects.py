"""The report blocks that say how far an effect generalizes: to a typical scenario, and to tasks like these."""

from collections.abc import Iterator, Sequence

from tracebench.compare.metrics import METRICS, format_percent
from tracebench.compare.result import Comparison, Report
from tracebench.report import blocks
from tracebench.report.blocks import Table


def build_primary_tables(report: Report) -> Iterator[Table]:
    """Yield a table of the primary metrics of each pair, with their verdicts."""
    comparisons = [comparison for comparison in report.comparisons if comparison.primary]
    for title, members in _group_by_pair(report, comparisons):
        table = _build_effect_table(members, f"Primary metrics of {title}")
        table.headings.append("Verdict")
        for row, comparison in zip(table.rows, members, strict=True):
            row.append(blocks.format_verdict(comparison))
        yield table


def build_generalization_tables(report: Report) -> Iterator[Table]:
    """Yield a table of the other headline metrics of each pair that has enough scenarios to generalize."""
    comparisons = [
        comparison
        for comparison in report.comparisons
        if comparison.headline and not comparison.primary and comparison.population_low is not None
    ]
    for title, members in _group_by_pair(report, comparisons):
        table = _build_effect_table(members, f"Generalization of {title}")
        table.collapsed = True
        yield table


def _group_by_pair(report: Report, comparisons: Sequence[Comparison]) -> Iterator[tuple[str, list[Comparison]]]:
    for pair in report.pairs:
        if members := [member for member in comparisons if member.arm == pair.arm and member.value is not None]:
            yield blocks.format_pair_title(report, pair.arm, pair.baseline), members


def _build_effect_table(comparisons: Sequence[Comparison], title: str) -> Table:
    """Return the effects of `comparisons`, without the columns that none of them has."""
    columns = {
        "Metric": [METRICS[comparison.metric].title for comparison in comparisons],
        "Typical scenario (95%)": list(map(_format_ratio, comparisons)),
        "Per run, these tasks": list(map(blocks.format_difference, comparisons)),
        "Tasks like these": list(map(_format_population, comparisons)),
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    return Table(list(columns), list(map(list, zip(*columns.values(), strict=True))), title=title)


def _format_ratio(comparison: Comparison) -> str:
    ratios = comparison.ratio, comparison.ratio_low, comparison.ratio_high
    return blocks.format_interval(format_percent, *(None if ratio is None else (ratio - 1) * 100 for ratio in ratios))


def _format_population(comparison: Comparison) -> str:
    if comparison.population_low is None or comparison.population_high is None:
        return ""
    low, high = map(METRICS[comparison.metric].format_change, (comparison.population_low, comparison.population_high))
    return f"{low.removesuffix(' pts')} to {high}"
