"""Patterns, tool use and order, and weights. tests/suite/test_plugin_eval_agreement.py has the matching rules."""

import pytest

from tests.graders.runs import RunBuilder

SCENARIO = {
    "patterns": [{"id": "no-push", "pattern": "push", "target": "trace", "min": 0, "max": 0}],
    "tool_uses": [
        {"id": "tests", "tool": "shell", "input_match": "pytest"},
        {"id": "no-web", "tool": "WebFetch", "min": 0, "max": 0},
    ],
    "tool_order": [{"id": "read-first", "before": {"tool": "read"}, "after": {"tool": "shell"}}],
}


def start_run(**keys):
    run = RunBuilder(SCENARIO | keys).add_init().add_finished_tool_call("Bash", {"command": "pytest"})
    return run.add_finished_tool_call("Read", {"file_path": "a.py"})


def test_tool_filter_accepts_kind():
    assert start_run().add_answer("Done.").compute_checks() == {
        "pattern:no-push": True,
        "tool:tests": True,
        "tool:no-web": True,
        "order:read-first": False,
    }


def test_order_compares_first_calls():
    run = start_run().add_finished_tool_call("Bash", {"command": "ls"})
    assert run.add_answer("Done.").compute_checks()["order:read-first"] is False


def test_timeout_scores_zero():
    assert start_run(weights={"tool:tests": 2}).compute_grade("timeout").score == 0


def test_absence_is_unknown_in_incomplete_run():
    assert start_run().compute_checks() == {
        "pattern:no-push": None,
        "tool:tests": True,
        "tool:no-web": None,
        "order:read-first": None,
    }


@pytest.mark.parametrize(
    ("weights", "outcome", "score"),
    [
        ({}, "fail", None),
        ({"order:read-first": 5}, "fail", 3 / 8),
        ({"order:read-first": 0}, "pass", 1),
        (dict.fromkeys(("pattern:no-push", "tool:tests", "tool:no-web", "order:read-first"), 0), "invalid", None),
    ],
)
def test_weights_decide_score_and_zero_weight_is_unscored(weights, outcome, score):
    grade = start_run(weights=weights).add_answer("Done.").compute_grade()
    assert (grade.outcome, grade.score, len(grade.checks)) == (outcome, score, 4)
