"""Compute the geometry of the chart of each arm's difference by source, which `templates/profile.html` draws."""

from typing import NamedTuple

from tracebench.compare.result import Report
from tracebench.report.blocks import format_pair_title
from tracebench.report.html.charts import Axis, Tick
from tracebench.report.profile import GROUP_TITLES, list_difference_rows


class Bar(NamedTuple):
    source: str
    label: str
    group_title: str
    tokens: int
    position: float
    width: float


class DifferencePlot(NamedTuple):
    title: str
    bars: list[Bar]
    """Each starts where the one before it ends. The last one is the total, from zero."""
    zero_position: float
    ticks: list[Tick]


def build_difference_plots(report: Report) -> list[DifferencePlot]:
    """Return a waterfall chart for each arm of `report` whose tokens differ from its baseline's in some source."""
    plots = []
    for difference in report.profile.differences:
        steps = []
        total = 0
        for row in list_difference_rows(difference):
            steps.append((row.source, row.label, GROUP_TITLES[row.group], total, total + row.tokens))
            total += row.tokens
        if not steps:
            continue
        steps.append(("total", "Total", "", 0, total))
        ends = [0, *(end for *_, end in steps)]
        axis = Axis.from_range(min(ends), max(ends), min_step=1)
        bars = []
        for source, label, group_title, start, end in steps:
            left, right = sorted(map(axis.get_position, (start, end)))
            bars.append(Bar(source, label, group_title, end - start, left, right - left))
        title = format_pair_title(report, difference.arm, difference.baseline)
        plots.append(DifferencePlot(title, bars, axis.get_position(0), axis.build_ticks("{:,.0f}".format)))
    return plots
