"""Render a report as one self-contained HTML file, with no script and no external resource."""

from tracebench.compare.result import Report
from tracebench.report import blocks, effects, sections
from tracebench.report.html import charts
from tracebench.report.html.grid import build_grid
from tracebench.report.html.profile import build_difference_plots
from tracebench.report.html.templating import REPORT_POLICY, render_template
from tracebench.report.judges import describe_judge
from tracebench.report.playback import build_playback_tables

_DOT_PLOT_METRICS = {"Time": "duration_ms", "Cost": "cost_usd", "Tokens": "total_tokens", "Tool Totals": "tool_calls"}
"""The metric to plot in each section, by section title."""


def render_html(report: Report) -> str:
    return render_template("report", policy=REPORT_POLICY, **build_contents_context(report)) + "\n"


def build_answer_context(report: Report) -> dict[str, object]:
    """Return the template variables of `answer.html`."""
    forest = charts.build_forest_plot(report)
    if forest.pairs:
        headline = [comparison for comparison in report.comparisons if comparison.headline]
        answer_blocks = [
            *effects.build_primary_tables(report),
            *effects.build_generalization_tables(report),
            *blocks.build_verdict_notes(headline),
            *map(describe_judge, report.judges),
            *build_playback_tables(report),
            *blocks.build_gate_blocks(report),
        ]
    else:
        answer_blocks = list(sections.build_headline_blocks(report))
    return {"report": report, "forest": forest, "answer_blocks": answer_blocks}


def build_contents_context(report: Report) -> dict[str, object]:
    """Return the template variables of `contents.html`."""
    runs = ((cell.scenario, cell.arm, run.standing, run) for cell in report.cells for run in cell.runs)
    negative_controls = {scenario.id for scenario in report.scenarios if scenario.negative_control}
    return build_answer_context(report) | {
        "title": blocks.format_title(report),
        "sections": sections.build_sections(report, with_outcome_table=False),
        "grid": build_grid([arm.name for arm in report.arms], runs, negative_controls),
        "dot_plots": {title: charts.build_dot_plot(report, metric) for title, metric in _DOT_PLOT_METRICS.items()},
        "tokens": charts.build_token_plot(report),
        "token_kinds": charts.TOKEN_KINDS,
        "difference_plots": build_difference_plots(report),
        "pareto": charts.build_pareto_plot(report),
    }
