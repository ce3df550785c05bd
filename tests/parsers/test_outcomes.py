"""A turn that the client finished is completed, with its answer, for every client."""

import pytest

from tests.clients.agy.samples import Agy
from tests.clients.claude.samples import Claude
from tests.clients.codex.samples import Codex
from tests.clients.cursor.samples import Cursor
from tests.clients.gemini.samples import Gemini
from tracebench.parsers.base import set_failure
from tracebench.parsers.phase import get_parser
from tracebench.testing.events import measure_lines, parse_lines
from tracebench.trajectory import HookCall, Trajectory


def insert_before_last(lines, *extra_lines):
    return [*lines[:-1], *extra_lines, lines[-1]]


LARGER_USAGE = Claude.create_model_usage(5000)
EMPTY_ENDINGS = {
    "claude": [*Claude.create_turn()[:-1], Claude.create_result("")],
    "codex": insert_before_last(Codex.create_turn(), Codex.create_item(2, "agent_message", text="")),
    "gemini": insert_before_last(Gemini.create_turn(), {"type": "tool_use", "tool_id": "x", "tool_name": "glob"}),
    "agy": Agy.create_turn(response=""),
    "cursor": insert_before_last(Cursor.create_turn(), {"type": "assistant", "message": {"content": ""}}),
}


@pytest.mark.parametrize("client", EMPTY_ENDINGS)
def test_answer_of_empty_ending_is_last_reply(client):
    trajectory = parse_lines(client, EMPTY_ENDINGS[client])
    assert (trajectory.completed, trajectory.answer) == (True, "Seven.")


def test_empty_turn_does_not_take_the_answer_of_an_earlier_one():
    assert parse_lines("claude", [*Claude.create_turn(), Claude.INIT, Claude.create_result("")]).answer == ""
    second_turn = Gemini.create_turn(second=1)
    assert parse_lines("gemini", [*Gemini.create_turn(), second_turn[0], second_turn[-1]]).answer is None


def test_claude_result_of_no_turn_is_ignored_unless_a_turn_started():
    error = Claude.create_result("", subtype="error_during_execution", is_error=True, num_turns=0)
    trajectory = parse_lines("claude", [*Claude.create_turn(), error])
    assert (trajectory.answer, trajectory.all_model_tokens.total, trajectory.cost_usd) == ("Seven.", 100, 0.5)
    assert not parse_lines("claude", [*Claude.create_turn(), Claude.INIT, error]).completed


@pytest.mark.parametrize(
    ("fields", "prompt_count", "expected"),
    [
        ({}, 0, (100, 100, 0.5)),
        ({"modelUsage": LARGER_USAGE}, 0, (100, None, None)),
        ({"modelUsage": LARGER_USAGE, "subagent_stats": {"spawned": 1}}, 0, (100, None, None)),
        ({"modelUsage": LARGER_USAGE, "is_error": True}, 0, (100, None, None)),
        ({"modelUsage": Claude.create_model_usage() | {"other": LARGER_USAGE["model"]}}, 0, (100, None, None)),
        ({"modelUsage": LARGER_USAGE, "subagent_stats": {"spawned": 1}}, 1, (100, 5090, 0.5)),
        ({"modelUsage": LARGER_USAGE, "subagent_stats": {"spawned": 1}}, 2, (100, None, None)),
    ],
)
def test_claude_json_result_is_not_charged_for_earlier_turns(fields, prompt_count, expected):
    result = Claude.create_result(model_usage_since_last_result=None, subagent_stats={"spawned": 0}) | fields
    session_files = [Claude.create_session() * prompt_count] if prompt_count else []
    trajectory = parse_lines("claude", [result], *session_files)
    assert (trajectory.parent_tokens.total, trajectory.all_model_tokens.total, trajectory.cost_usd) == expected


def test_claude_turn_ended_by_a_stop_hook_is_completed():
    result = Claude.create_result(terminal_reason="stop_hook_prevented")
    assert parse_lines("claude", [*Claude.create_turn()[:-1], result]).answer == "Seven."


@pytest.mark.parametrize(("error", "is_completed"), [("no such directory", True), ("the model is overloaded", False)])
def test_agy_turn_is_completed_if_its_error_is_that_of_a_tool(error, is_completed):
    lines = Agy.create_turn(status="ERROR", error=error)
    lines[2] = Agy.create_step(1, "tool", tool_name="list_dir", tool_info={"error": {"message": "no such directory"}})
    assert parse_lines("agy", lines).completed == is_completed


@pytest.mark.parametrize(("name", "key"), [("read_file", "Path"), ("view_file", "AbsolutePath"), ("view_file", "Path")])
def test_agy_reads_are_recognised_in_every_version(name, key):
    steps = [
        Agy.create_step(index, "tool", tool_name=name, tool_info={"parameters": {key: "/a"}}) for index in range(5)
    ]
    assert measure_lines("agy", [*steps, Agy.create_turn()[-1]]).redundant_reads == 3


@pytest.mark.parametrize(
    ("client", "event", "output"),
    [
        ("agy", "PreInvocation", '{"injectSteps": [{"userMessage": "fact"}]}'),
        ("agy", "PreInvocation", '{"injectSteps": [{"systemMessage": {"systemMessage": "fact"}}]}'),
        ("agy", "PostInvocation", '{"injectSteps": [{"ephemeralMessage": "fact"}]}'),
        ("cursor", "SessionStart", '{"hookSpecificOutput": {"additionalContext": "fact"}}'),
        ("cursor", "SessionStart", '{"additional_context":"fact","hookSpecificOutput":{"additionalContext":"fact"}}'),
    ],
)
def test_hook_text_is_counted_once_in_every_reply_format(client, event, output):
    call = HookCall(origin="hook-1", name="hook", event=event, exit_code=0, output=output)
    assert "".join(get_parser(client).get_hook_context(call)) == "fact"


@pytest.mark.parametrize(
    ("message", "expected_failure"),
    [
        ("rate_limit: You're out of usage credits · resets 2:08pm (UTC)", "quota"),
        ("Your API project has reached its spend limit.", "quota"),
        ("Your API key has reached its spend limit.", "quota"),
        ("Your workspace is out of credits.", "quota"),
        ("Your prepayment credits are depleted.", "quota"),
        ("Insufficient Balance", "quota"),
        ("Rate limit reached. Try again in 2s.", "error"),
        ("Invalid API key", "authentication"),
    ],
)
def test_spent_credit_is_a_quota_failure(message, expected_failure):
    trajectory = Trajectory(provider="claude")
    set_failure(trajectory, message)
    assert trajectory.failure == expected_failure


@pytest.mark.parametrize(("client", "lines"), [("claude", Claude.create_turn()), ("gemini", Gemini.create_turn())])
def test_imported_stream_has_the_times_of_its_lines(client, lines):
    timed_lines = [{**line, "timestamp": f"1970-01-01T00:00:0{index + 1}Z"} for index, line in enumerate(lines)]
    trajectory = parse_lines(client, timed_lines)
    assert [call.duration_ms for call in trajectory.tool_calls] == [1000]
    assert trajectory.messages[-1].time == trajectory.tool_calls[0].end + 1_000_000


def create_codex_spawn(output):
    lines = Codex.create_session(name="spawn_agent")
    lines[4]["payload"]["output"] = output
    return lines


def test_codex_spawn_that_was_rejected_is_no_delegation():
    metrics = measure_lines("codex", [], create_codex_spawn("A forked agent cannot choose its own model."))
    assert (metrics.delegations, metrics.all_model_tokens.total) == (0, 100)


def test_codex_compaction_without_usage_makes_the_total_unknown():
    lines = insert_before_last(Codex.create_session(), Codex.create_rollout_line("compacted", message=""))
    metrics = measure_lines("codex", [], lines)
    assert (metrics.parent_tokens.total, metrics.all_model_tokens.total) == (100, None)


def test_codex_requests_with_one_response_id_are_all_counted():
    record = Codex.create_rollout_line("token_usage_record", response_id="r-t-1", usage=Codex.create_usage(2))
    assert measure_lines("codex", [], insert_before_last(Codex.create_session(), record)).parent_tokens.total == 300


def test_codex_shell_command_after_the_answer_is_no_turn():
    command = [
        Codex.create_rollout_line("event_msg", type="task_started", turn_id="shell"),
        Codex.create_rollout_line("response_item", type="message", role="user", content="<user_shell_command>ls"),
        Codex.create_rollout_line("event_msg", type="task_complete"),
    ]
    trajectory = parse_lines("codex", [], Codex.create_session() + command)
    assert (trajectory.answer, trajectory.duration_ms) == ("Seven.", 100)


def test_answer_of_gemini_session_with_empty_ending_is_last_reply():
    lines = Gemini.create_session()
    assert parse_lines("gemini", [], [*lines, lines[-1] | {"id": "empty", "content": ""}]).answer == "Seven."


def test_delegation_names_its_subagent():
    child = Codex.create_session("child", parent_thread_id="t")
    codex = parse_lines("codex", [], create_codex_spawn('{"agent_id":"child"}'), child)
    main = Gemini.create_session(tool="invoke_agent", agentId="child")
    gemini = parse_lines("gemini", [], main, Gemini.create_session("child", "subagent", second=1))
    task = {"type": "system", "subtype": "task_started", "task_id": "child", "task_type": "local_agent"}
    call = Claude.create_reply("m1", Claude.create_tool_use("c1", "Agent"))
    claude = parse_lines("claude", [call, {**task, "tool_use_id": "c1"}])
    for trajectory in (codex, gemini, claude):
        assert [call.subagent for call in trajectory.tool_calls if call.kind == "delegate"] == ["child"]
