"""The content of each report format, and its escaping of user text."""

import json
import random
import re
from xml.etree import ElementTree

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.compare.support import make_grade, make_grades_with_outcomes, make_grades_with_tokens, make_report
from tracebench.compare.gates import evaluate_gate, parse_gate
from tracebench.compare.result import Report
from tracebench.graders.grade import Activation, Check, HookActivation
from tracebench.log.records import ComparisonSettings
from tracebench.report import terminal
from tracebench.report.formats import FORMATS, render_report
from tracebench.report.summary import summarize_report
from tracebench.text import format_one_line

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = "x|y <img src=a> [l](http://e.test) @team #12 **b** `c` \\| $a$ :tada: www.e.test\n# h \x1b[2J \uffff [red]r"


@pytest.fixture(scope="module")
def report():
    hooks = [
        HookActivation(name="inject", event="SessionStart", fired=2, failed=0, timed_out=0),
        HookActivation(name="judge", event="Stop", fired=None, failed=None, timed_out=None),
    ]
    notes = make_grades_with_tokens(
        "notes",
        [500] * 5,
        measured={"hook_events": 2, "duration_ms": 1500, "refused_tool_calls": 1},
        stamp={"tap_overhead_ms": {"hook": 13}},
        activation=Activation(valid=True, hooks=hooks),
        terms=ComparisonSettings(network_policy="offline"),
    )
    failing = {"checks": [Check("fact:x", False, "EVIDENCE")], "detail": "DETAIL", "explanation": "Failed fact:x."}
    return make_report(make_grades_with_outcomes("native", "pffff", tokens=100_000, **failing), notes)


@pytest.fixture(scope="module")
def markup_report():
    fields = {"baseline": None, "label": MARKUP, "category": MARKUP, "explanation": MARKUP, "warnings": [MARKUP]}
    groups = [
        make_grades_with_outcomes(arm, "pf", MARKUP, batch=MARKUP, stamp={"model": arm}, **fields)
        for arm in ("native", MARKUP)
    ]
    return make_report(*groups)


def test_markdown_starts_with_answer_followed_by_sections_in_order(report):
    text = render_report(report, "md")
    assert text.splitlines()[2].startswith(
        "**notes, against native, is better on pass rate (+80 pts) and total tokens (-99.5%)"
    )
    assert re.findall(r"^## (.*)", text, re.MULTILINE) == [
        *("Validity", "Scenario Outcomes", "Activation", "Time", "Cost", "Tokens", "Profile", "Tool Totals"),
        "Reproducibility",
    ]
    for expected in (
        "| task | ✓✗✗✗✗ 1/5 | ✓✓✓✓✓ 5/5 |",
        "| Time | unknown | 1.5 s (n=5) |",
        "| notes | judge | Stop | not tapped | unknown |",
        "13 ms to each hook call (at most 26 ms a run)",
        "tool calls were refused, 1 per run",
        "| Network policy, as declared | not declared | offline |",
        "An internal A/B",
        "d" * 64,
    ):
        assert expected in text


def test_interval_bounds_are_not_rounded_to_same_text(report):
    intervals = re.findall(r"\(([-+\d][^()]*?) to ([^()]*)\)", render_report(report, "md"))
    assert intervals and all(low != high for low, high in intervals)


@pytest.mark.parametrize("format_name", ["md", "json", "junit"])
def test_report_omits_check_evidence(report, format_name):
    assert not re.search("EVIDENCE|DETAIL", render_report(report, format_name))


def test_json_round_trips_report(report, markup_report):
    for item in (report, markup_report):
        assert msgspec.json.decode(render_report(item, "json"), type=Report) == item
    contract = {"arm", "baseline", "metric", "baseline_value", "value", "difference", "low", "high", "verdict"}
    assert all(contract <= set(item) for item in json.loads(render_report(report, "json"))["comparisons"])


def iter_inline_texts(text):
    """Yield the content of each heading, paragraph and cell in `text`. Assert that its only markup is bold or code."""
    for token in MARKDOWN.parse(text):
        assert token.type != "html_block" or re.fullmatch(r"(</?(details|summary)>)+\s*", token.content)
        if token.type == "inline":
            assert {child.type for child in token.children} <= {"text", "code_inline", "strong_open", "strong_close"}
            unformatted = " ".join(child.content for child in token.children if child.type == "text")
            assert not re.search(r"@\w|#\d|://|www\.|:\w+:|\$[a-z]", unformatted)
            yield "".join(child.content for child in token.children)


@pytest.fixture(scope="module")
def original_texts(report):
    return list(iter_inline_texts(render_report(report, "md")))


def test_markdown_escapes_cells(markup_report):
    assert list(iter_inline_texts(render_report(markup_report, "md"))).count(format_one_line(MARKUP)) > 10


@given(st.text(" \n\\`*_[]()<>|~&@#$:!-+=.1ab/", min_size=1, max_size=12).filter(str.strip))
@example("- a")
@example("1. a")
@example("---")
@example("~1 ~1")
def test_markdown_renders_arbitrary_text_literally(report, original_texts, text):
    changed = msgspec.structs.replace(report, validity=msgspec.structs.replace(report.validity, notes=[text]))
    changed.scenarios = [msgspec.structs.replace(report.scenarios[0], id=text)]
    assert (
        list(iter_inline_texts(render_report(changed, "md"))).count(format_one_line(text))
        == original_texts.count(format_one_line(text)) + 2
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_grades_give_verdict_or_reason_and_render_in_all_formats(seed):
    rng = random.Random(seed)
    choose = rng.choice
    outcomes = ["pass", "fail", "timeout", "infrastructure", "activation"][: rng.randint(1, 5)]
    mixed = make_report(
        make_grade(
            choose(["native", "notes", "rival"]),
            choose("ab"),
            choose(outcomes),
            tokens=choose([None, 100, 100, 5000]),
            replaced=rng.random() < 0.2,
            recall=choose([None, 0.0, 1 / 3]),
            tier=choose(["live"] * 9 + ["manual"]),
            batch=choose(["old"] * 5 + ["new"]),
            baseline=choose([None, "native"]),
            measured={"cost_usd": choose([None, 0, -1, 1e300, 1e-9]), "tool_calls": choose([0, 0, 1])},
        )
        for _ in range(choose([1, 2, 5, 60]))
    )
    assert all(comparison.verdict or comparison.reason for comparison in mixed.comparisons)
    assert all(
        comparison.low is None or comparison.low <= comparison.difference <= comparison.high
        for comparison in mixed.comparisons
    )
    assert mixed.answer in terminal.render_terminal(mixed, scopes=["scenario"])
    assert all("d" * 64 in render_report(mixed, name) for name in FORMATS)


def test_large_report_fits_pull_request_size_limit():
    measured = {"tool_calls": 3, "duration_ms": 20_000, "cost_usd": 0.1}
    groups = [
        make_grades_with_outcomes(
            arm, "ppfpptppfp", f"a-scenario-with-a-long-name-{number}", category=f"c{number % 6}", measured=measured
        )
        for arm in ("native", "hooks", "mcp")
        for number in range(27)
    ]
    assert len(render_report(make_report(*groups), "md")) < 65_536


def test_junit_maps_outcomes_and_gates_to_test_cases():
    report = make_report(
        make_grades_with_outcomes("native", "pfti", explanation="Why."),
        [make_grade("native", outcome="interrupted", replaced=True)],
    )
    report.gates = [evaluate_gate(parse_gate(gate), report) for gate in ("invalid", "worse")]
    root = ElementTree.fromstring(render_report(report, "junit"))
    assert [root.get(total) for total in ("tests", "failures", "errors")] == ["6", "3", "2"]
    assert [
        (case.get("name"), [(child.tag, child.get("type")) for child in case]) for case in root.iter("testcase")
    ] == [
        ("task #1", []),
        ("task #2", [("failure", "fail")]),
        ("task #3", [("failure", "timeout")]),
        ("task #4", [("error", "infrastructure")]),
        ("invalid", [("failure", "failed")]),
        ("worse", [("error", "unevaluated")]),
    ]


def test_junit_is_well_formed_with_markup_in_names(markup_report):
    assert len(ElementTree.fromstring(render_report(markup_report, "junit").encode()).findall(".//testcase")) == 4


def test_terminal_escapes_control_sequences_and_markup(markup_report):
    text = terminal.render_terminal(markup_report, scopes=["scenario", "category"], all_metrics=True)
    assert "\x1b" not in text and "[red]r" in text
    assert "\x1b[2J" not in terminal.render_terminal(markup_report, color=True)


@pytest.mark.parametrize("width", [60, 80, 100, 140])
def test_terminal_output_fits_width_without_truncation(report, width):
    text = terminal.render_terminal(report, width=width)
    assert max(map(len, text.splitlines())) <= width
    assert "…" not in text and "100,000" in text


def test_piped_output_wraps_tables_at_120_columns_but_not_sentences(report):
    lines = terminal.render_terminal(report, scopes=["scenario"], all_metrics=True).splitlines()
    assert max(len(line) for line in lines if "──" in line) <= 120
    assert report.answer in lines


def test_summary_counts_scenarios_of_arms_under_test():
    outcomes = {"passed": "ppi", "failed": "ppf", "timed out": "ppt", "unjudged": "iii"}
    groups = [
        make_grades_with_outcomes("notes", item, name) + make_grades_with_outcomes("native", "fff", name)
        for name, item in outcomes.items()
    ]
    summary = summarize_report(make_report(*groups), "report.md")
    counts = summary.scenarios_total, summary.scenarios_passed, summary.scenarios_failed, summary.scenarios_unjudged
    assert (counts, summary.validity_verdict) == ((4, 1, 2, 1), "invalid")
    assert summary.metrics["notes"]["pass_rate"] == pytest.approx(7 / 9)


def test_calls_by_name_are_unknown_if_only_total_is_known():
    itemized = {"tool_calls": 2, "repeated_tool_calls": 0, "local_calls_by_name": {"Read": 2}}
    runs = [
        *make_grades_with_tokens("native", [1] * 5, measured=itemized),
        *make_grades_with_tokens("typed", [1] * 5, measured={"tool_calls": 7}),
    ]
    assert "| Read | local | 10 | unknown |" in render_report(make_report(runs), "md")
