"""The content and charts of the HTML report."""

import re

import pytest

from tests.compare import stores
from tests.compare.support import make_grade, make_grades_with_outcomes, make_grades_with_tokens, make_report
from tracebench.log.store import Store
from tracebench.report.formats import render_report
from tracebench.report.html import charts


def test_html_is_self_contained_and_omits_recorded_text(tmp_path):
    with Store(tmp_path / "s.db", create=True) as store:
        stores.add_batch(store, "first")
    text = stores.invoke_cli(store.path, "report", "--format", "html").stdout
    assert not re.search("|".join((stores.PROMPT, stores.ANSWER, stores.PATH, stores.RESULT, stores.CANARY)), text)
    assert not re.search(r'<script|src=|url\(|@import|href="(?!#|data:,")', text)
    parts = ['class="answer"', 'class="forest"', 'id="validity"', 'class="marks"', 'id="activation"', 'class="dot ']
    offsets = [text.index(part) for part in (*parts, 'class="scatter"', "Tokens per run, by kind")]
    assert offsets == sorted(offsets)


def test_grid_has_one_mark_per_run_and_scores_counted_runs():
    text = render_report(
        make_report(make_grades_with_outcomes("native", "pfti"), [make_grade("native", replaced=True)]), "html"
    )
    assert re.findall(r'class="mark (\w+)" role', text) == ["pass", "fail", "cut_short", "left_out"]
    assert ">1/3<" in text


def test_chart_positions_match_axes():
    report = make_report(
        make_grades_with_tokens("native", [1000, 2000, 3000] * 2), make_grades_with_tokens("notes", [1000] * 6)
    )
    forest = charts.build_forest_plot(report)
    (tokens,) = [
        effect for effect in forest.pairs["notes against native"] if effect.comparison.metric == "total_tokens"
    ]
    assert tokens.position == pytest.approx(50 - 50 * 50 / float(forest.ticks[-1].label))
    assert tokens.interval[0] < tokens.position < tokens.interval[1] < 50
    dot_plot = charts.build_dot_plot(report, "total_tokens")
    assert dot_plot.ticks[-1].label == "3,000"
    assert [round(dot.position) for dot in dot_plot.swarms[0].dots] == [33, 33, 67, 67, 100, 100]
    (native, _), ticks = charts.build_token_plot(report)
    assert ticks[-1].label == "2,000"
    assert [(part.kind, part.position, part.width) for part in native.segments if part.width] == [
        ("input_tokens", 0, 95),
        ("output_tokens", 95, 5),
    ]


def test_unknown_values_are_labeled_and_not_plotted():
    report = make_report(
        make_grades_with_tokens("native", [1000] * 4 + [None]), make_grades_with_tokens("notes", [None] * 5)
    )
    native, notes = charts.build_dot_plot(report, "total_tokens").swarms
    assert (len(native.dots), native.unknown_count, notes.dots, notes.mean_position) == (4, 1, [], None)
    assert charts.build_token_plot(report).stacks[1].segments == []
    assert [
        effect.comparison.metric
        for effect in charts.build_forest_plot(report).pairs["notes against native"]
        if effect.position
    ] == ["pass_rate"]
    text = render_report(report, "html")
    assert "5 runs unknown" in text and "Unknown, so not drawn: notes." in text
