import json

import pytest

from tests.clients.gemini.samples import Gemini
from tracebench.log.records import InstrumentedServer
from tracebench.parsers.phase import parse_phase
from tracebench.testing.events import (
    UNKNOWN_COUNTS,
    create_client_events,
    create_wiring_events,
    get_counts,
    measure_lines,
    parse_lines,
)

ONE_REQUEST_NO_WRITES = (10, None, 30, 40, 80)
TWO_REQUESTS_NO_WRITES = (20, None, 60, 80, 160)


def test_stats_are_summed_over_resumed_processes():
    trajectory = parse_lines("gemini", Gemini.create_turn() + Gemini.create_turn("Nine.", second=1))
    assert (get_counts(trajectory.parent_tokens), trajectory.answer) == (TWO_REQUESTS_NO_WRITES, "Nine.")


def test_parent_tokens_with_router_require_session_file():
    stream = Gemini.create_turn(model="auto", second=1, total_tokens=160, input_tokens=80, cached=60)
    assert get_counts(parse_lines("gemini", stream).parent_tokens) == UNKNOWN_COUNTS
    chat = Gemini.create_session() + Gemini.create_session_turn(second=1) + Gemini.create_session_turn(second=2)
    trajectory = parse_lines("gemini", stream, chat)
    assert (get_counts(trajectory.parent_tokens), get_counts(trajectory.all_model_tokens)) == (
        ONE_REQUEST_NO_WRITES,
        TWO_REQUESTS_NO_WRITES,
    )
    assert len(trajectory.tool_calls) == 1


def test_subagent_tokens_and_calls_require_its_session_file():
    stream = Gemini.create_turn(tool="invoke_agent", total_tokens=160, input_tokens=80, cached=60, tool_calls=2)
    stream_metrics = measure_lines("gemini", stream)
    assert (get_counts(stream_metrics.parent_tokens), stream_metrics.subagent_tokens, stream_metrics.tool_calls) == (
        UNKNOWN_COUNTS,
        None,
        2,
    )
    metrics = measure_lines(
        "gemini", stream, Gemini.create_session(tool="invoke_agent"), Gemini.create_session("a", "subagent", id="x")
    )
    assert get_counts(metrics.parent_tokens) == get_counts(metrics.subagent_tokens) == ONE_REQUEST_NO_WRITES
    assert metrics.tool_calls_by_name == {"invoke_agent": 1, "run_shell_command": 1}


@pytest.mark.parametrize(("status", "total"), [("error", 80), ("success", None)])
def test_failed_delegation_requires_no_session_file(status, total):
    assert (
        parse_lines("gemini", (), Gemini.create_session(tool="invoke_agent", status=status)).all_model_tokens.total
        == total
    )


def test_session_file_gives_usage_of_killed_process():
    assert (
        get_counts(parse_lines("gemini", Gemini.create_turn()[:-1], Gemini.create_session()).all_model_tokens)
        == ONE_REQUEST_NO_WRITES
    )


def test_kill_after_side_requests_makes_all_model_tokens_unknown():
    stream = Gemini.create_turn(models={"pro": {}, "lite": {}}) + Gemini.create_turn(second=1)[:-1]
    trajectory = parse_lines("gemini", stream, Gemini.create_session() + Gemini.create_session_turn(second=1))
    assert (get_counts(trajectory.parent_tokens), get_counts(trajectory.all_model_tokens)) == (
        TWO_REQUESTS_NO_WRITES,
        UNKNOWN_COUNTS,
    )


def test_compression_counts_in_all_model_tokens_and_copied_history_is_skipped():
    prompt = {"type": "user", "content": [{"text": "<hook_context>Fact</hook_context>How many?"}]}
    header, *turn = Gemini.create_session()
    copy = [prompt | {"id": "again"}, {"id": "copy", "type": "gemini", "content": [{"text": "Got it."}]}]
    chat = [header, prompt | {"id": "asked"}, *turn[:-1], *copy, turn[-1]]
    trajectory = parse_lines("gemini", Gemini.create_turn(total_tokens=160, input_tokens=80, cached=60), chat)
    assert (trajectory.parent_tokens.total, trajectory.all_model_tokens.total) == (80, 160)
    for trajectory in (parse_lines("gemini", (), chat), parse_lines("gemini", Gemini.create_turn()[:-1], chat)):
        assert (trajectory.parent_tokens.total, trajectory.all_model_tokens.total, len(trajectory.injections)) == (
            80,
            None,
            1,
        )


def test_reported_calls_missing_from_stream_imply_subagent():
    metrics = measure_lines("gemini", Gemini.create_turn(tool="codebase_investigator", tool_calls=4))
    assert (metrics.parent_tokens.total, metrics.all_model_tokens.total, metrics.tool_calls) == (None, 80, 4)


def test_session_file_separates_abandoned_reply_from_retry():
    assert parse_lines("gemini", Gemini.create_turn("Three.Seven."), Gemini.create_session()).answer == "Seven."


def test_older_session_file_is_one_json_document():
    header, *messages = Gemini.create_session()
    document = json.dumps({**header, "messages": messages[2:]}, indent=2).encode()
    assert get_counts(parse_lines("gemini", (), [document]).parent_tokens) == ONE_REQUEST_NO_WRITES


def test_zero_usage_with_reply_is_unknown():
    assert (
        get_counts(parse_lines("gemini", Gemini.create_turn(total_tokens=0, input_tokens=0, cached=0)).all_model_tokens)
        == UNKNOWN_COUNTS
    )


def test_blocked_prompt_and_authentication_failure_are_classified():
    init, *_, last_line = Gemini.create_turn(total_tokens=0, input_tokens=0, cached=0)
    assert parse_lines("gemini", [init, last_line]).failure == "blocked"
    failed = [init, last_line | {"status": "error", "error": {"message": "[API Error: No.]"}}]
    failures = [parse_phase("gemini", create_client_events(failed, code=code)).failure for code in (145, 144)]
    assert failures == ["authentication", "error"]


def test_mcp_tool_name_is_split_at_longest_instrumented_server_name():
    servers = [InstrumentedServer(name="my"), InstrumentedServer(name="my_notes")]
    (call,) = parse_phase(
        "gemini",
        create_wiring_events(servers=servers) + create_client_events(Gemini.create_turn(tool="mcp_my_notes_find_all")),
    ).tool_calls
    assert (call.kind, call.server, call.tool) == ("mcp", "my_notes", "find_all")


def test_document_counts_tool_use_tokens_as_input_and_thoughts_as_output():
    tokens = {"prompt": 100, "cached": 30, "tool": 7, "candidates": 10, "thoughts": 5, "total": 122}
    trajectory = parse_lines("gemini", [{"response": "Seven.", "stats": {"models": {"m": {"tokens": tokens}}}}])
    assert get_counts(trajectory.all_model_tokens) == (77, None, 30, 15, 122)
