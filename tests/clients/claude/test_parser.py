import pytest

from tests.clients.claude.samples import Claude
from tracebench.testing.events import UNKNOWN_COUNTS, get_counts, measure_lines, parse_lines

ONE_REQUEST = (10, 20, 30, 40, 100)
TWO_REQUESTS = (20, 40, 60, 80, 200)


def create_task_lines(name, started_by, use_count):
    started = {"type": "system", "subtype": "task_started", "task_id": name, "task_type": "local_agent"}
    notification = {
        "type": "system",
        "subtype": "task_notification",
        "task_id": name,
        "usage": {"tool_uses": use_count},
    }
    return [{**started, "tool_use_id": started_by}, notification]


def create_delegating_turn(*extra_lines, use_count=0):
    model_usage = Claude.create_model_usage(15, 25, 35, 45)
    result = Claude.create_result(modelUsage=model_usage, model_usage_since_last_result=model_usage)
    return [
        Claude.INIT,
        Claude.create_reply("m1", Claude.create_tool_use("c1", "Agent")),
        *create_task_lines("a1", "c1", use_count),
        *extra_lines,
        Claude.create_tool_result("c1"),
        result,
    ]


def create_partial_messages(message_id, output=None):
    start = {"type": "message_start", "message": {"id": message_id, "usage": Claude.create_usage(output=1)}}
    text = {"type": "content_block_delta", "delta": {"text": "Se"}}
    end = [{"type": "message_delta", "usage": {"output_tokens": output}}] if output else []
    return [{"type": "stream_event", "event": event} for event in (start, text, *end)]


def test_multi_block_response_counts_once_with_last_usage_and_all_calls():
    blocks = ["Looking.", Claude.create_tool_use("c1", command="ls"), Claude.create_tool_use("c2", command="pwd")]
    lines = [
        Claude.create_reply("m1", block, Claude.create_usage(output=output))
        for block, output in zip(blocks, (1, 1, 40), strict=True)
    ]
    metrics = measure_lines("claude", (), Claude.to_session_lines(lines))
    assert (get_counts(metrics.parent_tokens), metrics.tool_calls) == (ONE_REQUEST, 2)


def test_result_usage_is_not_added_to_response_usage():
    assert (
        get_counts(
            parse_lines(
                "claude",
                [Claude.INIT, Claude.create_reply("m1", "Seven.", Claude.create_usage()), Claude.create_result()],
            ).parent_tokens
        )
        == ONE_REQUEST
    )


def test_subagent_usage_counts_in_all_model_tokens_but_not_parent_tokens():
    metrics = measure_lines("claude", create_delegating_turn())
    assert get_counts(metrics.parent_tokens) == ONE_REQUEST
    assert get_counts(metrics.all_model_tokens) == (15, 25, 35, 45, 120)
    assert (get_counts(metrics.subagent_tokens), metrics.delegations) == ((5, 5, 5, 5, 20), 1)


def test_subagent_tokens_after_compaction_require_its_session_file():
    lines = create_delegating_turn({"type": "system", "subtype": "compact_boundary"})
    assert parse_lines("claude", lines).subagent_tokens is None
    session_lines = Claude.to_session_lines(
        [Claude.create_reply("m9", "Found.", Claude.create_usage(1, 2, 3, 4))], agentId="a1", isSidechain=True
    )
    assert get_counts(parse_lines("claude", lines, session_lines).subagent_tokens) == (1, 2, 3, 4, 10)


def test_unlisted_subagent_calls_get_names_from_session_file():
    stream_metrics = measure_lines("claude", create_delegating_turn(use_count=2))
    assert (stream_metrics.tool_calls, stream_metrics.repeated_tool_calls, stream_metrics.tool_calls_by_name) == (
        3,
        None,
        None,
    )
    session_lines = Claude.to_session_lines(
        [Claude.create_reply("m9", Claude.create_tool_use(call, command="ls")) for call in ("c8", "c9")], agentId="a1"
    )
    session_metrics = measure_lines("claude", create_delegating_turn(use_count=2), session_lines)
    assert (session_metrics.tool_calls, session_metrics.repeated_tool_calls, session_metrics.tool_calls_by_name) == (
        3,
        1,
        {"Agent": 1, "Bash": 2},
    )


@pytest.mark.parametrize("since_last", [Claude.create_model_usage(), None], ids=["current", "older version"])
def test_cumulative_totals_are_not_summed_over_turns(since_last):
    first = Claude.create_result("One.", model_usage_since_last_result=since_last)
    second = first | {
        "uuid": "2",
        "modelUsage": Claude.create_model_usage(*TWO_REQUESTS[:4], 1.0),
        "total_cost_usd": 1.0,
        "duration_api_ms": 150,
    }
    trajectory = parse_lines("claude", [Claude.INIT, first, Claude.INIT, second])
    assert get_counts(trajectory.parent_tokens) == get_counts(trajectory.all_model_tokens) == TWO_REQUESTS
    assert (trajectory.cost_usd, trajectory.api_duration_ms, trajectory.duration_ms) == (1.0, 150, 200)


def test_totals_of_separate_sessions_are_summed():
    trajectory = parse_lines(
        "claude",
        [Claude.INIT, Claude.create_result("One."), Claude.INIT, Claude.create_result("Two.", session_id="other")],
    )
    assert (get_counts(trajectory.all_model_tokens), trajectory.cost_usd, trajectory.api_duration_ms) == (
        TWO_REQUESTS,
        1.0,
        160,
    )


def test_resumed_process_excludes_usage_of_earlier_processes():
    cumulative_fields = {"modelUsage": Claude.create_model_usage(900, 900, 900, 900, 9.0), "total_cost_usd": 9.0}
    trajectory = parse_lines("claude", [Claude.INIT, Claude.create_result(**cumulative_fields)])
    assert (get_counts(trajectory.all_model_tokens), trajectory.cost_usd, trajectory.api_duration_ms) == (
        ONE_REQUEST,
        0.5,
        None,
    )
    resumed = {"type": "system", "subtype": "hook_started", "hook_name": "SessionStart:resume"}
    older = parse_lines(
        "claude", [resumed, Claude.INIT, Claude.create_result(**cumulative_fields, model_usage_since_last_result=None)]
    )
    assert (get_counts(older.parent_tokens), get_counts(older.all_model_tokens), older.cost_usd) == (
        ONE_REQUEST,
        UNKNOWN_COUNTS,
        None,
    )


def test_request_that_exceeded_budget_is_counted():
    model_usage = Claude.create_model_usage(*TWO_REQUESTS[:4])
    error_fields = {"is_error": True, "subtype": "error_max_budget_usd", "terminal_reason": "budget_exhausted"}
    result = Claude.create_result(**error_fields, modelUsage=model_usage, model_usage_since_last_result=model_usage)
    trajectory = parse_lines(
        "claude", [Claude.INIT, Claude.create_reply("m1", "a"), Claude.create_reply("m2", "b"), result]
    )
    assert (get_counts(trajectory.parent_tokens), trajectory.failure) == (TWO_REQUESTS, "limit")


@pytest.mark.parametrize(
    ("aborted", "expected_counts"),
    [([Claude.create_reply("m2", "Sev", aborted=True)], (20, 40, 60, 41, 161)), ([], UNKNOWN_COUNTS)],
    ids=["in stream", "not in stream"],
)
def test_aborted_request_uses_api_counts_and_never_client_estimate(aborted, expected_counts):
    estimate = Claude.create_model_usage(20, 40, 60, 47)
    error_fields = {"is_error": True, "terminal_reason": "aborted_streaming"}
    result = Claude.create_result(**error_fields, modelUsage=estimate, model_usage_since_last_result=estimate)
    trajectory = parse_lines("claude", [Claude.INIT, Claude.create_reply("m1", "a"), *aborted, result])
    assert get_counts(trajectory.parent_tokens) == get_counts(trajectory.all_model_tokens) == expected_counts


def test_broken_request_only_in_result_usage_counts_in_all_model_tokens():
    trajectory = parse_lines(
        "claude",
        [
            Claude.INIT,
            Claude.create_reply("m1", "Seven."),
            Claude.create_result(usage=Claude.create_usage(*TWO_REQUESTS[:4])),
        ],
    )
    assert get_counts(trajectory.all_model_tokens) == TWO_REQUESTS


@pytest.mark.parametrize("broken", [[], create_partial_messages("m2")], ids=["no partial messages", "partial messages"])
def test_subagent_tokens_do_not_hide_broken_request(broken):
    # Three requests of the parent, one of which is missing from `modelUsage`, and three of the subagent.
    reported = Claude.create_model_usage(50, 100, 150, 200)
    result = Claude.create_result(
        usage=Claude.create_usage(30, 60, 90, 81), modelUsage=reported, model_usage_since_last_result=reported
    )
    lines = [
        *create_delegating_turn()[:-1],
        *broken,
        Claude.create_reply("m3", "Seven.", Claude.create_usage(), "end_turn"),
        result,
    ]
    without_file = parse_lines("claude", lines)
    assert (without_file.parent_tokens.total, without_file.all_model_tokens.total, without_file.subagent_tokens) == (
        261,
        None,
        None,
    )
    trajectory = parse_lines(
        "claude",
        lines,
        Claude.to_session_lines(
            [Claude.create_reply("m9", "Found.", Claude.create_usage(30, 60, 90, 120))], agentId="a1"
        ),
    )
    assert (trajectory.all_model_tokens.total, trajectory.subagent_tokens.total) == (561, 300)


def test_non_streaming_gateway_is_not_treated_as_broken_request():
    lines = create_delegating_turn()
    lines[1] = Claude.create_reply("m1", Claude.create_tool_use("c1", "Agent"), Claude.create_usage(), "tool_use")
    assert parse_lines("claude", lines).all_model_tokens.total == 120


def test_result_totals_apply_when_stream_lacks_streamed_request():
    # Three requests of the parent, two of which are in the stream, and 20 tokens of the subagent.
    reported = Claude.create_model_usage(35, 65, 95, 125)
    result = Claude.create_result(
        usage=Claude.create_usage(30, 60, 90, 120), modelUsage=reported, model_usage_since_last_result=reported
    )
    assert (
        parse_lines(
            "claude", [*create_delegating_turn()[:-1], *create_partial_messages("m3", 40), result]
        ).all_model_tokens.total
        == 320
    )


def test_zero_usage_with_reply_gives_unknown_tokens_and_cost():
    zero_usage, reply = (
        Claude.create_model_usage(0, 0, 0, 0, 0),
        Claude.create_reply("m1", "Seven.", Claude.create_usage(0, 0, 0, 0), "end_turn"),
    )
    result = Claude.create_result(
        usage=Claude.create_usage(0, 0, 0, 0),
        modelUsage=zero_usage,
        model_usage_since_last_result=zero_usage,
        total_cost_usd=0,
    )
    cost_state = {"type": "cost-state", "totalCostUSD": 0, "modelUsage": zero_usage}
    for trajectory in (
        parse_lines("claude", [Claude.INIT, reply, result]),
        parse_lines("claude", (), Claude.to_session_lines([reply, cost_state])),
    ):
        assert (get_counts(trajectory.parent_tokens), get_counts(trajectory.all_model_tokens), trajectory.cost_usd) == (
            UNKNOWN_COUNTS,
            UNKNOWN_COUNTS,
            None,
        )
    assert parse_lines("claude", [Claude.INIT, result]).all_model_tokens.total == 0


def test_session_file_with_pending_subagent_has_unknown_all_model_tokens():
    waiting = Claude.to_session_lines(
        [Claude.create_reply("m1", Claude.create_tool_use("c1", "Agent"), Claude.create_usage(), "tool_use")]
    )
    trajectory = parse_lines(
        "claude",
        (),
        waiting,
        Claude.to_session_lines(
            [Claude.create_reply("m9", Claude.create_tool_use("c9"), Claude.create_usage())], agentId="a1"
        ),
    )
    assert (
        get_counts(trajectory.parent_tokens),
        get_counts(trajectory.all_model_tokens),
        trajectory.subagent_tokens,
    ) == (ONE_REQUEST, UNKNOWN_COUNTS, None)


def test_partial_messages_give_usage_of_killed_run():
    trajectory = parse_lines(
        "claude",
        [
            Claude.INIT,
            *create_partial_messages("m1", 40),
            Claude.create_reply("m1", "a"),
            *create_partial_messages("m2"),
        ],
    )
    assert get_counts(trajectory.all_model_tokens) == (20, 40, 60, 41, 161)
    assert (trajectory.completed, trajectory.cost_usd) == (False, None)


def test_request_after_last_result_makes_all_model_tokens_unknown():
    trajectory = parse_lines("claude", [*Claude.create_turn(), {"type": "prompt_suggestion"}])
    assert (trajectory.completed, get_counts(trajectory.parent_tokens), get_counts(trajectory.all_model_tokens)) == (
        True,
        ONE_REQUEST,
        UNKNOWN_COUNTS,
    )


def test_result_only_stream_has_unknown_tool_calls():
    metrics = measure_lines("claude", [Claude.create_result()])
    assert (metrics.tool_calls, get_counts(metrics.parent_tokens)) == (None, ONE_REQUEST)


@pytest.mark.parametrize(
    ("result_fields", "failure"),
    [
        ({"result": "Invalid API key · Fix external API key"}, "authentication"),
        ({"result": "Not logged in · Please run /login"}, "authentication"),
        ({"result": "You've hit your limit · resets 3pm"}, "quota"),
        ({"result": "Credit balance is too low"}, "quota"),
        ({"result": "API Error: 529 Overloaded"}, "error"),
        ({"subtype": "error_max_turns", "terminal_reason": "max_turns", "result": None}, "limit"),
        ({"is_error": False, "terminal_reason": None, "num_turns": 0, "result": "Blocked: no API key"}, "blocked"),
    ],
)
def test_unsuccessful_result_is_classified_regardless_of_subtype(result_fields, failure):
    trajectory = parse_lines(
        "claude",
        [Claude.INIT, Claude.create_result(**{"is_error": True, "terminal_reason": "api_error", **result_fields})],
    )
    assert (trajectory.completed, trajectory.answer, trajectory.failure) == (False, None, failure)


def test_authentication_failure_is_reported_during_retries():
    retry = {"type": "system", "subtype": "api_retry", "error_status": 401, "error": "authentication_failed"}
    assert parse_lines("claude", [Claude.INIT, retry]).failure == "authentication"
    assert parse_lines("claude", [Claude.INIT, retry, Claude.create_reply("m1", "Back.")]).failure is None


def test_refused_call_is_counted_and_marked():
    denial = Claude.create_tool_result("c1", "Denied.", tool_result_meta=[{"id": "c1", "refused_by": "hook"}])
    metrics = measure_lines(
        "claude",
        [
            Claude.INIT,
            Claude.create_reply("m1", Claude.create_tool_use("c1")),
            denial,
            Claude.create_reply("m1", Claude.create_tool_use("c2")),
            Claude.create_result(),
        ],
    )
    assert (metrics.tool_calls, metrics.refused_tool_calls) == (2, 1)


def test_init_gives_loaded_components_and_plugin_server_name():
    servers = [{"name": "plugin:p:s", "status": "connected"}, {"name": "dead", "status": "failed"}]
    plugins = [{"name": "own", "path": "builtin"}, {"name": "p", "path": "/p"}]
    init = Claude.INIT | {"mcp_servers": servers, "plugins": plugins, "tools": ["Read", "mcp__plugin_p_s__find"]}
    trajectory = parse_lines(
        "claude", [init, Claude.create_reply("m1", Claude.create_tool_use("c1", "mcp__plugin_p_s__find"))]
    )
    assert (trajectory.loaded.plugins, trajectory.loaded.servers) == (["p"], ["plugin:p:s", "dead"])
    assert [(server.connected, server.tools) for server in trajectory.servers] == [(True, ["find"]), (False, None)]
    assert (trajectory.tool_calls[0].server, trajectory.tool_calls[0].tool) == ("plugin:p:s", "find")


def test_session_file_cost_and_side_requests_require_cost_state():
    compacted = [
        *Claude.to_session_lines([{"type": "system", "subtype": "compact_boundary"}]),
        *Claude.create_session(),
    ]
    assert get_counts(parse_lines("claude", (), compacted).all_model_tokens) == UNKNOWN_COUNTS
    cost_state = Claude.to_session_lines(
        [{"type": "cost-state", "totalCostUSD": 0.25, "modelUsage": Claude.create_model_usage(*TWO_REQUESTS[:4])}]
    )
    trajectory = parse_lines("claude", (), compacted + cost_state)
    assert (get_counts(trajectory.parent_tokens), get_counts(trajectory.all_model_tokens), trajectory.cost_usd) == (
        ONE_REQUEST,
        TWO_REQUESTS,
        0.25,
    )


def test_session_file_with_pending_request_has_no_answer_or_tokens():
    trajectory = parse_lines("claude", (), Claude.create_session()[:-1])
    assert (trajectory.completed, get_counts(trajectory.parent_tokens), len(trajectory.tool_calls)) == (
        False,
        UNKNOWN_COUNTS,
        1,
    )


@pytest.mark.parametrize(("use_count", "calls"), [(3, 4), (10**9, 1)])
def test_reported_subagent_call_count_is_used_unless_implausible(use_count, calls):
    assert measure_lines("claude", create_delegating_turn(use_count=use_count)).tool_calls == calls
