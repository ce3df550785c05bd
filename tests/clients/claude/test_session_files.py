"""A Claude Code session file gives the true value or None."""

import pytest

from tests.clients.claude.samples import Claude
from tracebench.testing.events import get_counts, measure_lines, parse_lines


def create_prompt(text="How many?", **fields):
    return {"type": "user", "message": {"content": text}, **fields}


def create_reply(message_id, block, input_count, output_count, stop="end_turn", **fields):
    return Claude.create_reply(message_id, block, Claude.create_usage(input_count, 0, 0, output_count), stop, **fields)


def parse_session(*lines):
    return parse_lines("claude", [], Claude.to_session_lines(lines))


@pytest.mark.parametrize(
    "trailing_lines",
    [
        [],
        [create_prompt("<bash-input>ls</bash-input>"), create_prompt("<bash-stdout>a</bash-stdout>")],
        [create_prompt("<user-memory-input>Be brief.</user-memory-input>")],
        [{"type": "assistant", "message": {"model": "<synthetic>", "content": "No response requested."}}],
    ],
)
@pytest.mark.parametrize("stop", ["end_turn", None])
def test_session_that_ends_with_an_answer_is_completed(stop, trailing_lines):
    call = create_reply("m1", Claude.create_tool_use("c1", command="ls"), 100, 40, "tool_use")
    lines = [create_prompt(), call, Claude.create_tool_result("c1"), create_reply("m2", "Seven.", 150, 9, stop)]
    trajectory = parse_session(*lines, *trailing_lines)
    assert (trajectory.completed, trajectory.answer, trajectory.all_model_tokens.total) == (True, "Seven.", 299)


def test_structured_output_is_the_answer():
    call = create_reply("m1", Claude.create_tool_use("c1", "StructuredOutput", count=7), 200, 20, "tool_use")
    trajectory = parse_session(create_prompt(), call, Claude.create_tool_result("c1"))
    assert (trajectory.completed, trajectory.answer, trajectory.parent_tokens.total) == (True, '{"count":7}', 220)
    result = Claude.create_result("", structured_output={"count": 7})
    assert parse_lines("claude", [Claude.INIT, call, result]).answer == '{"count":7}'


@pytest.mark.parametrize(
    ("block", "output_count"),
    [
        ("Seven, because " * 100, 8),
        (Claude.create_tool_use("c1", command="ls"), 25),
        ({"type": "thinking", "thinking": ""}, 500),
    ],
)
def test_placeholder_output_count_is_unknown(block, output_count):
    lines = [create_reply("m1", block, 100, output_count, None), create_reply("m2", "Seven.", 150, 9)]
    assert get_counts(parse_session(create_prompt(), *lines).all_model_tokens) == (250, 0, 0, None, None)


def test_reused_message_and_call_ids_are_separate_requests_and_calls():
    lines = [create_prompt()]
    for input_count in (1000, 2000):
        lines += [
            create_reply("relay", "Looking.", input_count, 50, "tool_use"),
            create_reply("relay", Claude.create_tool_use("call_0", command="ls"), input_count, 50, "tool_use"),
            Claude.create_tool_result("call_0", str(input_count)),
        ]
    trajectory = parse_session(*lines, create_reply("relay", "Seven.", 3000, 20))
    assert trajectory.parent_tokens.total == 6120
    assert [call.result for call in trajectory.tool_calls] == ["1000", "2000"]


def test_advisor_is_counted_only_in_all_model_tokens():
    reply = create_reply("m1", "Seven.", 1000, 100)
    reply["message"]["content"].insert(0, {"type": "server_tool_use", "id": "s1", "name": "advisor", "input": {}})
    assert parse_session(create_prompt(), reply).all_model_tokens.total is None
    half = {"type": "message", "input_tokens": 500, "output_tokens": 50}
    advice = {"type": "advisor_message", "input_tokens": 40000, "output_tokens": 2000}
    reply["message"]["usage"]["iterations"] = [half, advice, half]
    trajectory = parse_session(create_prompt(), reply)
    assert (trajectory.parent_tokens.total, trajectory.all_model_tokens.total) == (1100, 43100)


def test_tool_that_calls_a_model_makes_the_total_unknown():
    call = create_reply("m1", Claude.create_tool_use("c1", "WebSearch", query="q"), 100, 40, "tool_use")
    trajectory = parse_session(call, Claude.create_tool_result("c1"), create_reply("m2", "Seven.", 150, 10))
    assert (trajectory.parent_tokens.total, trajectory.all_model_tokens.total) == (300, None)


def create_delegation(name):
    call = create_reply(f"m-{name}", Claude.create_tool_use(name, "Task", prompt=name), 100, 40, "tool_use")
    return [call, Claude.create_tool_result(name)]


def create_inline_subagent(prompt, input_count):
    return [
        create_prompt(prompt, uuid=prompt, isSidechain=True),
        create_reply(f"s-{prompt}", "Found.", input_count, 10, uuid=f"{prompt}-2", parentUuid=prompt, isSidechain=True),
    ]


def test_interleaved_inline_subagents_are_counted_and_linked():
    first, second = create_inline_subagent("a", 500), create_inline_subagent("b", 700)
    delegations = [*create_delegation("a"), *create_delegation("b")]
    answer = create_reply("m", "Seven.", 150, 10)
    trajectory = parse_session(*delegations, second[0], first[0], second[1], first[1], answer)
    assert (trajectory.all_model_tokens.total, trajectory.subagent_tokens.total) == (1660, 1220)
    assert [call.subagent for call in trajectory.tool_calls] == ["a", "b"]


def test_warmup_agent_does_not_replace_a_missing_subagent():
    lines = [*create_inline_subagent("Warmup", 400), *create_delegation("a"), create_reply("m", "Seven.", 150, 10)]
    assert parse_session(*lines).all_model_tokens.total is None


def test_rejected_delegation_is_not_counted():
    call, result = create_delegation("a")
    result["message"]["content"][0]["is_error"] = True
    metrics = measure_lines("claude", [], Claude.to_session_lines([call, result, create_reply("m", "Seven.", 150, 10)]))
    assert (metrics.delegations, metrics.all_model_tokens.total) == (0, 300)


@pytest.mark.parametrize("copy_fields", [{"forkedFrom": {"sessionId": "parent"}}, {"sessionId": "parent"}])
def test_fork_is_not_charged_for_lines_marked_as_copies(copy_fields):
    copies = [create_prompt(uuid="1"), create_reply("m1", "Noted.", 10000, 1000, uuid="2", parentUuid="1")]
    own_lines = [create_prompt(uuid="3", parentUuid="2"), create_reply("m2", "Seven.", 100, 10, uuid="4")]
    cost_state = {"type": "cost-state", "totalCostUSD": 1, "modelUsage": Claude.create_model_usage(10100, 0, 0, 1010)}
    lines = Claude.to_session_lines(copies, **copy_fields) + Claude.to_session_lines([*own_lines, cost_state])
    trajectory = parse_lines("claude", [], lines)
    assert (trajectory.all_model_tokens.total, trajectory.cost_usd, len(trajectory.messages)) == (110, None, 2)
