import pytest

from tests.clients.agy.samples import Agy
from tracebench.parsers.phase import parse_phase
from tracebench.testing.events import UNKNOWN_COUNTS, create_client_events, get_counts, measure_lines, parse_lines

ONE_REQUEST_NO_WRITES = (10, None, 30, 40, 80)
TWO_REQUESTS_NO_WRITES = (20, None, 60, 80, 160)
TIMEOUT = b"[agy] print timeout after 5m0s\n"


def test_result_usage_is_cumulative():
    trajectory = parse_lines("agy", Agy.create_turn() + Agy.create_turn(number=2))
    assert (get_counts(trajectory.parent_tokens), trajectory.duration_ms, len(trajectory.tool_calls)) == (
        TWO_REQUESTS_NO_WRITES,
        4000,
        2,
    )


def test_resumed_turn_has_usage_of_its_steps_and_unknown_duration():
    trajectory = parse_lines("agy", Agy.create_turn(number=5))
    assert (get_counts(trajectory.parent_tokens), trajectory.duration_ms) == (ONE_REQUEST_NO_WRITES, None)


def test_success_after_print_timeout_is_not_completed():
    *first_lines, last_line = Agy.create_turn("Sev")
    for trajectory in (
        parse_phase("agy", create_client_events(Agy.create_turn("Sev"), stderr=TIMEOUT)),
        parse_lines("agy", [*first_lines, TIMEOUT, last_line]),
        parse_lines("agy", Agy.create_turn("Sev", finished_reason="print_timeout")),
    ):
        assert (trajectory.completed, trajectory.answer, trajectory.failure) == (False, None, "limit")


def test_timeout_of_earlier_turn_does_not_fail_last_turn():
    first = create_client_events(Agy.create_turn(), stderr=TIMEOUT)
    assert parse_phase(
        "agy", first + create_client_events(Agy.create_turn(number=2), at=2000, origin="client-2")
    ).completed


def test_zero_usage_after_quota_error_is_unknown():
    trajectory = parse_lines(
        "agy", Agy.create_turn(status="ERROR", error="Individual quota reached.", usage=Agy.create_usage(0))
    )
    assert (trajectory.failure, get_counts(trajectory.parent_tokens)) == ("quota", UNKNOWN_COUNTS)


@pytest.mark.parametrize(("reason", "failure"), [(None, "blocked"), ("interrupted", "error")])
def test_cancelled_turn_without_reason_is_blocked(reason, failure):
    assert parse_lines("agy", Agy.create_turn(status="CANCELED", finished_reason=reason)).failure == failure


def test_gemini_api_usage_keys_are_accepted():
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 20, "totalTokenCount": 125}
    assert get_counts(parse_lines("agy", Agy.create_turn(usage=usage)).parent_tokens) == (100, None, 0, 25, 125)


def test_mcp_call_has_server_and_tool():
    info = {"parameters": {"ServerName": "notes", "ToolName": "find", "Arguments": {"q": 1}}}
    metrics = measure_lines("agy", [Agy.create_step(1, "tool", tool_name="call_mcp_tool", tool_info=info)])
    assert (metrics.tool_calls_by_name, metrics.mcp_calls_by_name) == ({"call_mcp_tool": 1}, {"mcp__notes__find": 1})


@pytest.mark.parametrize(("action", "refused"), [("command", [False, True]), ("mcp", [False, False])])
def test_denied_command_is_the_call_without_output(action, refused):
    *first_lines, last_line = Agy.create_turn(denied_actions=[{"action": action}])
    trajectory = parse_lines("agy", [*first_lines, Agy.create_step(3, "tool", tool_name="run_command"), last_line])
    assert [call.refused for call in trajectory.tool_calls] == refused


def test_delegation_makes_all_model_tokens_unknown():
    *first_lines, last_line = Agy.create_turn()
    trajectory = parse_lines("agy", [*first_lines, Agy.create_step(3, "subagent"), last_line])
    assert (get_counts(trajectory.parent_tokens), get_counts(trajectory.all_model_tokens)) == (
        ONE_REQUEST_NO_WRITES,
        UNKNOWN_COUNTS,
    )
