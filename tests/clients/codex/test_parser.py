import pytest

from tests.clients.codex.samples import Codex
from tracebench.parsers.metrics import compute_metrics
from tracebench.parsers.phase import parse_phase
from tracebench.testing.events import UNKNOWN_COUNTS, create_client_events, get_counts, measure_lines, parse_lines

ONE_REQUEST = (10, 20, 30, 40, 100)
TWO_REQUESTS = (20, 40, 60, 80, 200)
ONE_REQUEST_NO_WRITES = (10, None, 30, 40, 80)


def test_usage_is_cumulative_within_thread_and_summed_across_threads():
    resumed = measure_lines("codex", Codex.create_turn() + Codex.create_turn(turn_count=2))
    assert (get_counts(resumed.all_model_tokens), resumed.tool_calls, resumed.repeated_tool_calls) == (
        TWO_REQUESTS,
        2,
        1,
    )
    assert (
        get_counts(parse_lines("codex", Codex.create_turn() + Codex.create_turn(thread="u")).all_model_tokens)
        == TWO_REQUESTS
    )


@pytest.mark.parametrize("turn_count", [1, 2, 3])
def test_rollout_excludes_other_turns_from_resumed_turn(turn_count):
    rollout = Codex.create_session() + Codex.create_rollout_turn(2) + Codex.create_rollout_turn(3)
    trajectory = parse_lines("codex", Codex.create_turn(turn_count=turn_count), rollout)
    assert get_counts(trajectory.all_model_tokens) == ONE_REQUEST
    assert [call.id for call in trajectory.tool_calls] == [f"t-call-{turn_count}"]


def test_resumed_turn_without_rollout_has_unknown_tokens():
    events = create_client_events(
        Codex.create_turn(turn_count=9), command=["codex", "exec", "resume", "--json", "t", "-"]
    )
    assert get_counts(parse_phase("codex", events).all_model_tokens) == UNKNOWN_COUNTS


def test_rollout_gives_usage_of_killed_turn():
    trajectory = parse_lines("codex", Codex.create_turn()[:3], Codex.create_session()[:-1])
    assert (trajectory.completed, get_counts(trajectory.all_model_tokens)) == (False, ONE_REQUEST)


def test_subagent_tokens_require_its_rollout():
    stream = [
        *Codex.create_turn()[:2],
        Codex.create_item(5, "collab_tool_call", tool="spawn_agent"),
        *Codex.create_turn()[-2:],
    ]
    parent, child = Codex.create_session(name="spawn_agent"), Codex.create_session("child", parent_thread_id="t")
    for files in ([], [parent]):
        trajectory = parse_lines("codex", stream, *files)
        assert (get_counts(trajectory.parent_tokens), get_counts(trajectory.all_model_tokens)) == (
            ONE_REQUEST,
            UNKNOWN_COUNTS,
        )
    trajectory = parse_lines("codex", stream, child, parent)
    assert (get_counts(trajectory.all_model_tokens), get_counts(trajectory.subagent_tokens)) == (
        TWO_REQUESTS,
        ONE_REQUEST,
    )
    assert {call.agent for call in trajectory.tool_calls} == {None, "child"}


def test_wait_call_implies_subagent():
    trajectory = parse_lines(
        "codex",
        [*Codex.create_turn()[:2], Codex.create_item(5, "collab_tool_call", tool="wait"), *Codex.create_turn()[-2:]],
    )
    assert (get_counts(trajectory.parent_tokens), get_counts(trajectory.all_model_tokens)) == (
        ONE_REQUEST,
        UNKNOWN_COUNTS,
    )
    assert compute_metrics(trajectory).delegations is None


def test_blocked_prompt_preserves_usage_of_earlier_turns():
    blocked = Codex.create_turn(turn_count=0)
    assert (
        get_counts(parse_lines("codex", [*Codex.create_turn(), *blocked[:2], blocked[-1]]).all_model_tokens)
        == ONE_REQUEST
    )


def test_call_in_progress_at_kill_is_counted_once():
    rollout = Codex.create_session()[:-3]
    script_rollout = [line for line in rollout if line["type"] != "response_item"]
    for rollout_lines in (rollout, script_rollout):
        assert [call.target for call in parse_lines("codex", Codex.create_turn()[:3], rollout_lines).tool_calls] == [
            "ls"
        ]


@pytest.mark.parametrize(
    ("error", "calls"),
    [
        ("Command blocked by PreToolUse hook: No. Never. Command: ls", [("exec_command", "ls", True)]),
        ("Tool call blocked by PreToolUse hook: No. Tool: mcp__notes__find", [("mcp__notes__find", None, True)]),
        (
            "Command blocked by PreToolUse hook: No. Command: *** Begin Patch\n*** Add File: b.py\n",
            [("apply_patch", "b.py", True)],
        ),
        ("apply_patch verification failed: no such file", [("apply_patch", None, False)]),
        ("ReferenceError: x is not defined", []),
    ],
)
def test_script_error_identifies_failed_call(error, calls):
    output = [{"text": "Script failed\nWall time 0.2 seconds\nOutput:\n"}, {"text": f"Script error:\n{error}"}]
    rollout = [
        Codex.create_rollout_line("response_item", type="custom_tool_call", call_id="c1", name="exec", input="script"),
        Codex.create_rollout_line("response_item", type="custom_tool_call_output", call_id="c1", output=output),
    ]
    trajectory = parse_lines("codex", (), rollout).tool_calls
    assert [(call.name, call.target, call.refused) for call in trajectory if call.failed] == calls


def test_parent_history_copied_into_subagent_rollout_is_skipped():
    parent = Codex.create_session(name="spawn_agent")
    child = [
        Codex.create_rollout_line("session_meta", id="child", parent_thread_id="t"),
        *parent,
        *Codex.create_rollout_turn(2, "child"),
    ]
    metrics = measure_lines("codex", (), parent, child)
    assert (get_counts(metrics.subagent_tokens), metrics.tool_calls) == (ONE_REQUEST, 2)


def test_older_rollouts_skip_copied_history_and_count_siblings_with_equal_totals():
    parent = [
        Codex.create_rollout_line("session_meta", id="t"),
        Codex.create_token_count(1),
        Codex.create_token_count(1),
        Codex.create_token_count(2),
    ]
    source = {"subagent": {"thread_spawn": {"parent_thread_id": "t"}}}
    children = [
        [Codex.create_rollout_line("session_meta", id=name, source=source), *parent, Codex.create_token_count(3)]
        for name in "ab"
    ]
    trajectory = parse_lines("codex", (), parent, *children)
    assert get_counts(trajectory.parent_tokens) == get_counts(trajectory.subagent_tokens) == TWO_REQUESTS
    assert get_counts(parse_lines("codex", (), children[0]).parent_tokens) == UNKNOWN_COUNTS


def test_compaction_counts_in_all_model_tokens_but_not_parent_tokens():
    summary = Codex.create_rollout_line("token_usage_record", response_id="summary", usage=Codex.create_usage())
    rollout = [
        *Codex.create_session(),
        summary,
        Codex.create_rollout_line("compacted", compaction_response_id="summary"),
    ]
    trajectory = parse_lines("codex", Codex.create_turn(turn_count=2), rollout)
    assert (get_counts(trajectory.parent_tokens), get_counts(trajectory.all_model_tokens)) == (
        ONE_REQUEST,
        TWO_REQUESTS,
    )


def test_rollout_gives_refused_calls_and_calls_inside_script():
    command_item = {"type": "CommandExecution", "id": "exec-1", "command": ["/bin/bash", "-lc", "cat 'a b'"]}
    patch = "*** Begin Patch\n*** Update File: a.py\n*** Add File: b.py\n"
    rollout = [
        Codex.create_rollout_line("response_item", type="custom_tool_call", call_id="c1", name="exec", input="script"),
        Codex.create_rollout_line("event_msg", type="item_completed", item=command_item),
        Codex.create_rollout_line(
            "response_item", type="custom_tool_call", call_id="c2", name="apply_patch", input=patch
        ),
        Codex.create_rollout_line(
            "response_item", type="custom_tool_call_output", call_id="c2", output="patch rejected by user"
        ),
    ]
    calls = [
        (call.name, call.target, call.paths, call.refused) for call in parse_lines("codex", (), rollout).tool_calls
    ]
    assert calls == [("exec_command", "cat 'a b'", (), False), ("apply_patch", "a.py", ("a.py", "b.py"), True)]


def test_answer_is_last_non_commentary_message():
    *first_lines, last_line = Codex.create_turn("Abandoned.")
    messages = [
        Codex.create_item(2, "agent_message", text="Seven."),
        Codex.create_item(3, "agent_message", text="So.", phase="commentary"),
    ]
    trajectory = parse_lines(
        "codex", [*first_lines, {"type": "error", "message": "Reconnecting... 1/5"}, *messages, last_line]
    )
    assert (trajectory.answer, trajectory.failure) == ("Seven.", None)


def test_synthetic_user_messages_in_rollout_are_skipped():
    messages = [("developer", "Be brief."), ("user", "<environment_context>"), ("user", "How many?")]
    rollout = [
        Codex.create_rollout_line("response_item", type="message", role=role, content=text) for role, text in messages
    ]
    assert [message.text for message in parse_lines("codex", (), rollout).messages] == ["How many?"]


def test_zero_usage_is_unknown_with_reply_and_blocked_prompt_without():
    lines = Codex.create_turn(turn_count=0)
    assert get_counts(parse_lines("codex", lines).parent_tokens) == UNKNOWN_COUNTS
    blocked = parse_lines("codex", [*lines[:2], lines[-1]])
    assert (blocked.failure, blocked.answer, blocked.parent_tokens.total) == ("blocked", None, 0)


def test_thread_only_on_stderr_counts_in_all_model_tokens():
    counts = "input_token_count=60 output_token_count=40 cached_token_count=30 cache_write_token_count=20"
    log = "".join(f"0 INFO event.kind=response.completed {counts} conversation.id={name}\n" for name in ("t", "m"))
    trajectory = parse_phase("codex", create_client_events(Codex.create_turn(), stderr=log.encode()))
    assert (
        get_counts(trajectory.parent_tokens),
        get_counts(trajectory.all_model_tokens),
        trajectory.subagent_tokens,
    ) == (ONE_REQUEST, TWO_REQUESTS, None)


def test_usage_without_cache_writes_has_total():
    usage = {"input_tokens": 40, "cached_input_tokens": 30, "output_tokens": 40}
    trajectory = parse_lines("codex", [*Codex.create_turn()[:-1], {"type": "turn.completed", "usage": usage}])
    assert get_counts(trajectory.parent_tokens) == ONE_REQUEST_NO_WRITES


@pytest.mark.parametrize(
    ("message", "failure"),
    [
        ("unexpected status 401 Unauthorized", "authentication"),
        ("You've hit your usage limit.", "quota"),
        ("required MCP servers failed to initialize: 401 Unauthorized", "error"),
    ],
)
def test_failed_turn_is_classified_from_message(message, failure):
    trajectory = parse_lines(
        "codex", [*Codex.create_turn()[:2], {"type": "turn.failed", "error": {"message": message}}]
    )
    assert (trajectory.failure, trajectory.failure_detail) == (failure, message)
