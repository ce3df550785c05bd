"""Grades from recorded traffic: synthetic exchanges first, then the real clients."""

import json
import sys
from base64 import b64decode

import pytest

from tests.graders.runs import RunBuilder
from tests.providers.wire import (
    ANTHROPIC_REQUEST,
    ANTHROPIC_URL,
    EXCHANGES,
    create_anthropic_events,
    encode_sse,
)
from tests.recording import RecordedRun, create_echo_server, record_graded_arm, write_files
from tests.support import get_node_program
from tracebench.graders.models import find_substitution
from tracebench.log.events import Event, create_event
from tracebench.log.price import Price
from tracebench.log.records import RequestStart, ResponseEnd
from tracebench.parsers.mcp import extract_result_text
from tracebench.parsers.metrics import compute_metrics, count_documents
from tracebench.parsers.phase import parse_phase
from tracebench.trajectory import ModelCall, Tokens, Trajectory

PRICE = Price(model="m", table="bench", input=1e6, cache_write=1e6, cache_read=1e6, output=1e6)


def create_exchange(number, exchange=EXCHANGES["anthropic"], *, caller="client", end=None, price=PRICE, **changes):
    url, request, response, _ = exchange._replace(**changes)
    origin = f"request-{number}"
    records = [RequestStart(method="POST", url=url, caller=caller), price, end or ResponseEnd(status=200)]
    return [
        *(create_event(record, "model", origin=origin, time=number) for record in records if record),
        Event(number, "model", "request", json.dumps(request).encode(), origin=origin),
        Event(number, "model", "response", response, origin=origin),
    ]


def parse_generic(*exchanges):
    return parse_phase(
        "generic", [Event(1, "client", "stdout", b"Hello"), *(event for events in exchanges for event in events)]
    )


def test_usage_sums_over_providers_and_separates_the_addon():
    rejected = create_exchange(1, end=ResponseEnd(status=429), response=b"slow down", price=None)
    refused = create_exchange(2, end=ResponseEnd(status=400, forwarded=False))
    count = create_exchange(3, url="https://api.anthropic.com/v1/messages/count_tokens")
    addon = create_exchange(5, EXCHANGES["gemini"], caller="server")
    metrics = compute_metrics(parse_generic(rejected, refused, count, create_exchange(4), addon))
    assert metrics.all_model_tokens == Tokens(30, 20, 140, 18, 208)
    assert (metrics.parent_tokens.total, metrics.addon_tokens.total, metrics.model_requests) == (104, 104, 3)
    assert (metrics.cost_usd, metrics.cost_basis, metrics.token_source) == (208, "price_table", "provider")


def test_cut_off_response_has_null_output_and_cost():
    cut = create_exchange(
        2, response=encode_sse(*create_anthropic_events()[:-2]), end=ResponseEnd(status=200, complete=False)
    )
    metrics = compute_metrics(parse_generic(create_exchange(1), cut))
    assert (metrics.all_model_tokens, metrics.cost_usd, metrics.cost_basis) == (Tokens(10, 40, 140), None, None)
    assert metrics.tool_calls == 1


def test_unknown_endpoint_that_names_a_model_has_unknown_usage():
    other = create_exchange(2, caller="hook", url="http://localhost:11434/api/chat", response=b"{}")
    metrics = compute_metrics(parse_generic(create_exchange(1), other))
    assert (metrics.parent_tokens.total, metrics.addon_tokens.total, metrics.all_model_tokens.total) == (
        104,
        None,
        None,
    )


def test_request_of_an_unidentified_process_makes_only_the_addon_usage_unknown():
    exchange = EXCHANGES["gemini"]
    other = create_exchange(2, exchange, caller="unknown", response=exchange.response.replace(b"Hel", b"Sum"))
    metrics = compute_metrics(parse_generic(create_exchange(1), other))
    assert (metrics.addon_tokens.total, metrics.parent_tokens.total) == (None, 104)
    assert metrics.all_model_tokens.total == 208


def test_client_that_bypassed_the_proxy_has_null_usage():
    metrics = compute_metrics(parse_generic(create_exchange(1, EXCHANGES["chat-json"], caller="hook", response=b"{}")))
    assert (metrics.all_model_tokens.total, metrics.model_requests, metrics.tool_calls) == (None, None, None)


def test_requests_that_an_addon_relays_belong_to_the_client():
    own_request = {"model": "m", "messages": [{"role": "user", "content": "Summarize"}]}
    own_response = EXCHANGES["anthropic"].response.replace(b"Hel", b"Sum").replace(b"call_2", b"call_3")
    own = create_exchange(2, caller="install", request=own_request, response=own_response)
    trajectory = parse_generic(create_exchange(1, caller="install"), own)
    assert [call.thread for call in trajectory.model_calls] == ["main", "addon"]
    equal_reply = encode_sse(*create_anthropic_events(message_id="msg_2"))
    own = create_exchange(2, caller="install", request=own_request, response=equal_reply)
    trajectory = parse_generic([Event(1, "client", "stdout", b"msg_1")], create_exchange(1, caller="install"), own)
    assert [call.thread for call in trajectory.model_calls] == ["main", "addon"]


@pytest.mark.parametrize(
    ("protocol", "key", "result"),
    [
        ("anthropic", "messages", {"content": [{"type": "tool_result", "tool_use_id": "call_2", "content": "A"}]}),
        ("responses", "input", {"type": "function_call_output", "call_id": "call_2", "output": "A"}),
        ("chat", "messages", {"role": "tool", "tool_call_id": "call_2", "content": "A"}),
        (
            "gemini",
            "contents",
            {"parts": [{"functionResponse": {"id": "x", "name": "read", "response": {"output": "A"}}}]},
        ),
    ],
)
def test_tool_calls_come_from_traffic(protocol, key, result):
    exchange = EXCHANGES[protocol]
    request = exchange.request | {key: [*exchange.request[key], result]}
    trajectory = parse_generic(
        create_exchange(1, exchange), create_exchange(2, exchange, request=request, response=b"")
    )
    assert [(call.name, call.input, call.result) for call in trajectory.tool_calls] == [("read", {"path": "a"}, "A")]


@pytest.mark.parametrize(
    ("requested", "answering", "is_substituted"),
    [
        ("claude-opus-4-1", ["claude-opus-4-1-20250805"], False),
        ("claude-sonnet-4-0", ["claude-sonnet-4-20250514"], False),
        ("claude-sonnet-4-5[1m]", ["claude-sonnet-4-5-20250929"], False),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", ["claude-sonnet-4-5-20250929"], False),
        ("claude-sonnet-4-5@20250929", ["anthropic/claude-sonnet-4.5"], False),
        ("anthropic/claude-sonnet-4.5", ["anthropic/claude-4.5-sonnet-20250929"], False),
        ("claude-3-5-haiku-latest", ["claude-3-5-haiku-20241022"], False),
        ("gpt-5.5", ["gpt-5.5-2026-04-23"], False),
        ("gemini-2.5-pro", ["models/gemini-2.5-pro-preview-06-05"], False),
        ("gemini-3.1-pro-preview-customtools", ["gemini-3.1-pro-preview"], False),
        ("my-deployment", ["gpt-5.5"], False),
        ("my-deployment", ["gpt-5.5", "gpt-5.2"], True),
        ("claude-opus-4-1", ["claude-opus-4-20250514"], True),
        ("claude-opus-4-1", ["glm-4.6"], True),
        ("gpt-5.5", ["gpt-5.5-mini"], True),
        ("gemini-2.5-pro", ["gemini-2.5-pro", "gemini-2.5-flash"], True),
    ],
)
def test_only_another_model_is_a_substitution(requested, answering, is_substituted):
    trajectory = Trajectory(provider="", model=requested, answering_models=answering)
    assert (find_substitution(trajectory, None) is not None) == is_substituted


def test_router_may_request_several_models():
    calls = [ModelCall(origin="", requested_model=model, model=model) for model in ("gemini-3-pro", "gemini-3-flash")]
    trajectory = Trajectory(
        provider="", model="auto", model_calls=calls, answering_models=["gemini-3-pro", "gemini-3-flash"]
    )
    assert find_substitution(trajectory, None) is None
    trajectory.model = "gemini-3-pro"
    assert find_substitution(trajectory, None) == ("gemini-3-pro", "gemini-3-flash")


def parse_lines(client, *lines):
    return parse_phase(client, [Event(0, "client", "stdout", json.dumps(line).encode()) for line in lines])


def test_import_shows_another_model_and_an_unknown_price():
    usage = {"inputTokens": 1, "outputTokens": 1, "costUSD": 0.5, "costBasis": "unknown"}
    claude = parse_lines(
        "claude",
        {"type": "system", "subtype": "init", "model": "claude-opus-5-6"},
        {"type": "assistant", "message": {"id": "a", "model": "claude-opus-4-8", "content": "Hi"}},
        {"type": "result", "total_cost_usd": 0.5, "modelUsage": {"claude-opus-4-8": usage}},
    )
    assert (find_substitution(claude, None), claude.cost_usd) == (("claude-opus-5-6", "claude-opus-4-8"), None)
    warning = {"type": "error", "message": "model rerouted: gpt-5.5 -> gpt-5.2 (HighRiskCyberActivity)"}
    codex = parse_lines("codex", {"type": "item.completed", "item": warning})
    assert find_substitution(codex, None) == ("gpt-5.5", "gpt-5.2")
    gemini = parse_lines(
        "gemini",
        {"type": "init", "model": "gemini-2.5-pro"},
        {"type": "result", "status": "success", "stats": {"models": {"gemini-2.5-flash": {}}}},
    )
    assert find_substitution(gemini, None) == ("gemini-2.5-pro", "gemini-2.5-flash")


_DOCUMENT = "- Source: note 1\n  é"


@pytest.mark.parametrize(
    "result",
    [
        {"content": [{"type": "resource", "resource": {"uri": "note://1", "text": _DOCUMENT}}]},
        {"content": [{"type": "text", "text": "1 note"}], "structuredContent": {"notes": [_DOCUMENT]}},
        {"content": [{"type": "text", "text": _DOCUMENT}], "structuredContent": {"result": _DOCUMENT}},
        {"content": [{"type": "text", "text": json.dumps([_DOCUMENT])}], "structuredContent": {"notes": [_DOCUMENT]}},
        {"content": [], "structuredContent": {"notes": [_DOCUMENT]}},
    ],
)
def test_document_counts_once_in_any_form_of_mcp_result(result):
    assert count_documents([extract_result_text(result)], "- Source:") == 1


def add_request(run, number, body, model="m", *, caller="client", price=PRICE):
    origin = f"request-{number}"
    run.add_record(RequestStart(method="POST", url=ANTHROPIC_URL, caller=caller), "model", origin)
    run.add_event("model", "request", body, origin)
    run.add_event("model", "response", encode_sse(*create_anthropic_events(model)), origin)
    if price:
        run.add_record(price, "model", origin)
    return run.add_record(ResponseEnd(status=200), "model", origin)


def test_hook_text_that_no_request_held_was_not_delivered():
    run = add_request(RunBuilder().add_hook_call("SessionStart", "heron"), 1, ANTHROPIC_REQUEST)
    grade = run.add_answer("no").compute_grade()
    assert (grade.provenance[0].delivered, grade.metrics["continuation"].injected_context_bytes) == (False, 0)


def test_hook_call_after_the_last_request_was_not_delivered():
    run = RunBuilder().add_hook_call("SessionStart", "heron")
    add_request(run, 1, ANTHROPIC_REQUEST | {"system": "heron"}).add_hook_call("SessionStart", "heron")
    assert run.add_answer("heron").compute_grade().metrics["continuation"].injected_context_bytes == len("heron")


@pytest.mark.parametrize(("input_tokens", "expected_cost"), [(95, 0.5), (94, None)])
def test_client_cost_applies_without_a_price_only_if_it_counted_the_same_tokens(input_tokens, expected_cost):
    usage = {"inputTokens": input_tokens, "outputTokens": 9, "cacheReadInputTokens": 0, "cacheCreationInputTokens": 0}
    run = add_request(RunBuilder().add_init(), 1, ANTHROPIC_REQUEST, price=None)
    grade = run.add_answer("heron", total_cost_usd=0.5, modelUsage={"m": usage}).compute_grade()
    assert grade.metrics["continuation"].cost_usd == expected_cost


def test_request_that_cannot_be_decoded_leaves_delivery_unknown():
    run = add_request(add_request(RunBuilder(), 1, ANTHROPIC_REQUEST), 2, b"\x00compressed")
    assert run.add_answer("heron").compute_grade().provenance[0].delivered is None


def test_run_usage_includes_install_and_a_mismatch_is_shown():
    run = RunBuilder()
    run.phase = None
    for number, caller in enumerate(("install", "prepare", "validator"), 3):
        add_request(run, number, ANTHROPIC_REQUEST, caller=caller)
    run.phase = "continuation"
    usage = {"inputTokens": 1, "outputTokens": 2, "cacheReadInputTokens": 0, "cacheCreationInputTokens": 0}
    result = {"type": "result", "is_error": False, "terminal_reason": "completed", "modelUsage": {"m": usage}}
    grade = add_request(run, 2, ANTHROPIC_REQUEST).add_event("client", "stdout", result).compute_grade()
    assert (grade.metrics["continuation"].cost_usd, grade.run_total_tokens, grade.run_cost_usd) == (104, 208, 208)
    assert any("reported 3 tokens, but the provider counted 104" in warning for warning in grade.warnings)


def test_other_model_invalidates_the_run():
    request = ANTHROPIC_REQUEST | {"model": "claude-opus-5-6"}
    grade = add_request(RunBuilder(), 1, request, "claude-opus-4-8").add_answer("heron").compute_grade()
    assert grade.outcome_label == "invalid: infrastructure"
    assert "claude-opus-4-8 answered instead of the requested model claude-opus-5-6" in grade.explanation


def create_facts(*names):
    return {"expected_facts": [{"id": name, "match_any": [f"{name}-value"]} for name in names]}


def get_deliveries(run):
    return {fact.fact: (fact.delivered, fact.channel, fact.truncated) for fact in run.grade.provenance}


def test_claude_delivery_and_subagents_are_read_from_requests(tmp_path):
    register = "on('prompt.submit', async ($, e, next) => next({ ...e, context: ['It is module-value.'] }))"
    memory = "".join(f"- Line {index} {'x' * 200}\n" for index in range(150))
    write_files(
        tmp_path,
        {
            "repo/CLAUDE.md": "It is file-value.\n",
            "plugin/.claude-plugin/plugin.json": {"name": "plugin"},
            "plugin/hooks/hooks.json": {"modules": ["./register.ts"]},
            "plugin/hooks/register.ts": f"export function register(on) {{ {register} }}",
            "skills/look/SKILL.md": "---\nname: look\ndescription: Finds skill-value.\ncontext: fork\n---\nLook.\n",
            "MEMORY.md": f"- early-value\n{memory}- late-value\n",
        },
    )
    directory = '"$HOME/.claude/projects/$(pwd -P | sed "s/[^A-Za-z0-9]/-/g")/memory"'
    arm = {
        "plugins": ["plugin"],
        "skills": ["skills/look"],
        "native_memory": True,
        "install": [["sh", "-c", f'mkdir -p {directory} && cp "$0" {directory}', "{bench}/MEMORY.md"]],
        "args": ["--append-system-prompt", "It is system-value.", "--allowedTools", "Skill"],
    }
    script = {
        "continuation": [{"calls": [{"tool": "Skill", "input": {"skill": "look"}}]}, {"text": "Done."}],
        "subagent": [{"shell": "ls"}, {"text": "Nothing."}],
    }
    facts = create_facts("file", "system", "module", "skill", "early", "late", "absent")
    run = record_graded_arm(tmp_path, arm, facts, script=script)
    assert get_deliveries(run) == {
        "file": (True, "instructions", False),
        "system": (True, "instructions", False),
        "module": (True, "hook", False),
        "skill": (True, "skill", False),
        "early": (True, "memory", False),
        "late": (False, None, True),
        "absent": (False, None, False),
    }
    assert [fact.origin for fact in run.grade.provenance[:2]] == ["CLAUDE.md", "system prompt"]
    metrics = run.grade.metrics["continuation"]
    assert (metrics.injected_context_bytes, metrics.hook_events) == (len("It is module-value."), None)
    assert (metrics.tool_calls, metrics.delegations) == (2, 1)
    without_traffic = RecordedRun(event for event in run if event.source != "model")
    assert without_traffic.continuation.injections[0].cut_bytes == run.continuation.injections[0].cut_bytes > 5000
    assert get_deliveries(without_traffic)["file"] == (None, None, False)
    assert without_traffic.grade.metrics["continuation"].injected_context_bytes is None
    assert run.get_tokens("subagent_tokens") == run.sum_ledger_tokens(threads=["subagent"])


def test_codex_delivery_and_image_views_are_counted(tmp_path):
    server = create_echo_server("It is tool-value.")
    hooks = [{"type": "mcp_tool", "server": "echo", "tool": "say", "input": {}}]
    write_files(
        tmp_path,
        {
            "repo/AGENTS.md": "It is file-value.\n",
            "hooks.json": {"hooks": {"UserPromptSubmit": [{"hooks": hooks}]}},
            "mcp.json": {"mcpServers": {"echo": server}},
        },
    )
    pixel = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
    (tmp_path / "repo/a.png").write_bytes(b64decode(pixel))
    view = {"tool": "exec", "input": 'await tools.view_image({path: "a.png"})'}
    arm = {"client": "codex", "hooks": "hooks.json", "mcp": "mcp.json", "document_pattern": "tool-value"}
    script = {"continuation": [{"calls": [view]}, {"text": "Done."}]}
    run = record_graded_arm(tmp_path, arm, create_facts("file", "tool"), script=script)
    assert get_deliveries(run) == {"file": (True, "instructions", False), "tool": (True, "hook", False)}
    metrics = run.grade.metrics["continuation"]
    assert (metrics.injected_context_bytes, metrics.retrieved_documents) == (len("It is tool-value."), 1)
    assert metrics.tool_calls_by_name == {"view_image": 1}


def test_gemini_delivery_includes_an_edited_request(tmp_path):
    edit = """import json, sys
messages = json.load(sys.stdin)["llm_request"]["messages"]
messages[-1]["content"] += " It is edit-value."
print(json.dumps({"hookSpecificOutput": {"hookEventName": "BeforeModel", "llm_request": {"messages": messages}}}))"""
    context = {"hookSpecificOutput": {"hookEventName": "BeforeAgent", "additionalContext": "<b>markup-value</b>"}}
    commands = {"BeforeModel": f"{sys.executable} {{bench}}/edit.py", "BeforeAgent": "cat {bench}/context.json"}
    hooks = {event: [{"hooks": [{"type": "command", "command": command}]}] for event, command in commands.items()}
    files = {"repo/GEMINI.md": "It is file-value.\n", "edit.py": edit, "context.json": context}
    write_files(tmp_path, files | {"hooks.json": {"hooks": hooks}})
    arm = {
        "client": "gemini",
        "executable": str(get_node_program("gemini")),
        "model": "gemini-2.5-pro",
        "hooks": "hooks.json",
    }
    run = record_graded_arm(
        tmp_path, arm, create_facts("file", "edit", "markup"), script={"continuation": [{"text": "Done."}]}
    )
    assert get_deliveries(run) == {
        "file": (True, "instructions", False),
        "edit": (True, "hook", False),
        "markup": (True, "hook", False),
    }
    assert run.grade.metrics["continuation"].injected_context_bytes == len("It is edit-value.<b>markup-value</b>")
