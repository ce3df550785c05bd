import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.graders.runs import BUCKET_SCENARIO, RunBuilder, grade_events
from tracebench.log.records import ManualMetrics

CLIENT_MESSAGE = "client error text"
ERROR = {"is_error": True, "subtype": "error_during_execution"}


@pytest.mark.parametrize("phase", ["setup", "continuation"])
@pytest.mark.parametrize(
    ("reason", "success", "recall"),
    [("timeout", False, 0), ("limit", False, 0), ("infrastructure", None, None), ("interrupted", None, None)],
)
def test_only_timeout_and_limit_count_as_failure(phase, reason, success, recall):
    run = (
        RunBuilder(arm={"require_hooks": ["Stop"]})
        .declare_hook("Stop")
        .set_phase(phase)
        .add_init()
        .end_phase(reason, CLIENT_MESSAGE)
    )
    grade = run.compute_grade(reason)
    assert (grade.outcome, grade.invalid_reason, grade.success, grade.recall) == ("invalid", reason, success, recall)
    assert phase in grade.explanation
    assert (CLIENT_MESSAGE in grade.explanation, grade.detail) == (False, CLIENT_MESSAGE)
    assert grade.activation.valid is None
    assert [check.passed for check in grade.checks] == [None]


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (RunBuilder().add_init().add_answer(CLIENT_MESSAGE, **ERROR), "infrastructure"),
        (RunBuilder().add_init().add_answer(CLIENT_MESSAGE, is_error=True, subtype="error_max_budget_usd"), "limit"),
        (
            RunBuilder()
            .set_phase("setup")
            .add_answer(CLIENT_MESSAGE, **ERROR)
            .set_phase("continuation")
            .add_answer("no idea"),
            "infrastructure",
        ),
        (RunBuilder().set_phase("setup").add_answer("heron"), "infrastructure"),
        (RunBuilder().add_init(), "infrastructure"),
        (RunBuilder(watched=False).add_init(), "interrupted"),
        (RunBuilder().add_event("client", "stdout", b"\xff heron\n"), "parsing"),
        (RunBuilder(client="unheard-of").add_answer("heron"), "parsing"),
        (RunBuilder().add_event("harness", "stamp", b'{"model": "\xff"}').add_answer("heron"), "parsing"),
        (RunBuilder().add_event("harness", "stamp", b"[" * 100_000).add_answer("heron"), "parsing"),
        (RunBuilder({}).add_answer("heron"), "missing_evidence"),
    ],
)
def test_invalid_reason(run, reason):
    grade = run.compute_grade()
    assert grade.outcome_label == f"invalid: {reason}"
    assert CLIENT_MESSAGE not in grade.explanation


@given(st.data())
def test_truncated_chain_is_interrupted(data):
    events = (
        RunBuilder()
        .add_hook_call("SessionStart", "heron")
        .add_server("notes")
        .add_init()
        .add_answer("heron")
        .build_events(None)
    )
    grade = grade_events("r", events[: data.draw(st.integers(1, len(events)))])
    assert (grade.invalid_reason, grade.success) == ("interrupted", None)


def test_stamp_has_model_reported_by_client():
    stamp = RunBuilder().add_stamp(model="alias").add_init().add_answer("heron").compute_grade().stamp
    assert (stamp.model, stamp.client_version) == ("m-1", "2.1.0")
    assert RunBuilder().add_stamp(model="alias").add_answer("heron").compute_grade().stamp.model == "alias"
    assert RunBuilder().add_stamp(model="alias").end_phase("timeout").compute_grade("timeout").stamp.model is None


def test_answer_with_lone_surrogate_is_graded():
    grade = RunBuilder().add_answer("heron \ud83d").compute_grade()
    assert msgspec.json.decode(msgspec.json.encode(grade))["outcome"] == "pass"


@pytest.mark.parametrize(
    ("manual_success", "exit_code", "expected_label"),
    [(True, 0, "pass"), (False, 0, "fail"), (True, 1, "fail"), (None, 0, "invalid: missing_evidence")],
)
def test_manual_outcome_does_not_override_checks_with_evidence(manual_success, exit_code, expected_label):
    run = RunBuilder(BUCKET_SCENARIO | {"validators": [{"name": "v", "command": ["v"]}]}, watched=False, tier="manual")
    run.add_record(ManualMetrics(success=manual_success, tool_calls=7, total_tokens=900))
    grade = run.add_command("validator", command=["v"], exit_code=exit_code).compute_grade()
    metrics = grade.metrics["continuation"]
    assert (grade.outcome_label, grade.recall) == (expected_label, None)
    assert (metrics.tool_calls, metrics.all_model_tokens.total, metrics.duration_ms) == (7, 900, None)
