"""OpenCode's stream gives the answer and the failure. Without traffic, usage and tool calls are unknown."""

import pytest

from tracebench.parsers.capture import create_capture
from tracebench.parsers.phase import parse_phase
from tracebench.testing.events import create_client_events, encode_jsonl, parse_lines


def create_step(text, reason="stop"):
    parts = {"step_start": {}, "text": {"text": text}, "step_finish": {"reason": reason}}
    return [{"type": line_type, "sessionID": "ses_1", "part": part} for line_type, part in parts.items()]


TURN = [*create_step("Looking.", "tool-calls"), *create_step("Seven.")]


def test_answer_is_text_of_last_step():
    trajectory = parse_lines("opencode", [*TURN, {"type": "novel"}])
    assert (trajectory.completed, trajectory.answer, trajectory.session_id) == (True, "Seven.", "ses_1")
    assert (trajectory.tool_calls, trajectory.all_model_tokens.total, trajectory.unknown_events) == (None, None, 1)
    assert create_capture(encode_jsonl(TURN), "file").client == "opencode"


@pytest.mark.parametrize("line_count", range(len(TURN)))
def test_unfinished_turn_has_no_answer(line_count):
    for earlier_lines in ([], [*TURN, TURN[0]]):
        trajectory = parse_lines("opencode", earlier_lines + TURN[:line_count])
        assert (trajectory.completed, trajectory.answer) == (False, None)


def test_process_killed_after_compaction_has_no_answer():
    assert parse_phase("opencode", create_client_events(create_step("A summary."), code=-9)).answer is None


def test_error_is_classified_unless_later_step_recovers():
    error = {"type": "error", "error": {"name": "APIError", "data": {"message": "Rejected.", "statusCode": 401}}}
    trajectory = parse_lines("opencode", [*TURN, error])
    assert (trajectory.answer, trajectory.failure, trajectory.failure_detail) == (
        None,
        "authentication",
        "401 Rejected.",
    )
    assert parse_lines("opencode", [error, *TURN]).failure is None


def test_cause_of_internal_error_is_read_from_log():
    error = {"type": "error", "error": {"data": {"message": "Unexpected server error.", "ref": "err_1"}}}
    log = b'level=ERROR message=failed ref=err_1 error="Model not found: anthropic/nope." cause="..."\n'
    trajectory = parse_phase("opencode", create_client_events([error], stderr=log, code=1))
    assert trajectory.failure_detail == "Model not found: anthropic/nope."
