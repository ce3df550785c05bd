from tests.clients.cursor.samples import Cursor
from tracebench.testing.events import get_counts, measure_lines, parse_lines

TWO_REQUESTS = (20, 40, 60, 80, 200)


def test_usage_is_summed_over_processes_and_call_id_does_not_hide_repeat():
    metrics = measure_lines("cursor", Cursor.create_turn() + Cursor.create_turn(call_id="c2"))
    assert (get_counts(metrics.parent_tokens), metrics.tool_calls, metrics.repeated_tool_calls) == (TWO_REQUESTS, 2, 1)


def test_deltas_and_complete_message_form_one_message():
    *first_lines, complete_message, last_line = Cursor.create_turn()
    trajectory = parse_lines(
        "cursor",
        [
            *first_lines,
            Cursor.create_reply("Sev", timestamp_ms=1),
            Cursor.create_reply("en.", timestamp_ms=2),
            complete_message,
            last_line,
        ],
    )
    assert ([message.text for message in trajectory.messages], trajectory.answer) == (["Looking.", "Seven."], "Seven.")


def test_tool_lookup_is_not_counted_and_rejected_call_is():
    mcp = {"providerIdentifier": "notes", "toolName": "find", "args": {}}
    lines = Cursor.create_tool_call("a", "getMcpToolsToolCall", {}, {"success": {}})
    metrics = measure_lines("cursor", lines + Cursor.create_tool_call("b", "mcpToolCall", mcp, {"rejected": {}}))
    assert (metrics.tool_calls, metrics.refused_tool_calls, metrics.mcp_calls_by_name) == (
        1,
        1,
        {"mcp__notes__find": 1},
    )
