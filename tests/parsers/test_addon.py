"""Parsing of hook calls, MCP traffic, injected context and durations from the recorder's events."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.clients.claude.samples import Claude
from tests.clients.codex.samples import Codex
from tests.parsers.streams import TURNS
from tracebench.log.events import Event, create_event
from tracebench.log.records import InstrumentedHook, InstrumentedServer, ManualMetrics, PhaseEnd, Start, TurnEnd
from tracebench.parsers.metrics import compute_metrics
from tracebench.parsers.phase import parse_phase
from tracebench.testing.events import (
    create_client_events,
    create_events,
    create_process_events,
    create_wiring_events,
    encode_jsonl,
)

LONG_TEXT = "".join(f"Fact {number:04} of many.\n" for number in range(1000))


BLOCK_REPLY = {"decision": "block", "reason": "Fact"}


def create_context_reply(event, text, **fields):
    return {"hookSpecificOutput": {"hookEventName": event, "additionalContext": text, **fields}}


def create_permission_reply(decision, **fields):
    return create_context_reply(
        "PreToolUse", "", permissionDecision=decision, permissionDecisionReason="Fact", **fields
    )


def create_hook_events(event, output=b"", *, at=2, end=(0, 5.0), stderr=b"", input_fields=()):
    traffic = [
        (0, "stdin", {"hook_event_name": event, **dict(input_fields)}),
        (1, "stdout", output),
        (1, "stderr", stderr),
    ]
    return create_process_events("hook", f"hook-{at}", Start("hook", event), traffic, at=at, end=end)


def parse_with_taps(*event_groups, client="claude", hooks=(), servers=(), lines=None, command=()):
    stream = create_client_events(TURNS[client]() if lines is None else lines, command=command)
    return parse_phase(
        client, create_wiring_events(hooks, servers) + stream + [event for group in event_groups for event in group]
    )


def create_server_events(*traffic, origin="mcp-1", name="notes"):
    return create_process_events("mcp", origin, Start("server", name), traffic, at=100, end=None)


def create_request(at, request_id, method, **params):
    return at, "stdin", {"id": request_id, "method": method, "params": params}


def create_response(at, request_id, **reply):
    return at, "stdout", {"id": request_id, **reply}


def create_text_result(text):
    return {"content": [{"type": "text", "text": text}]}


def test_metrics_are_zero_with_taps_and_none_without():
    names = "hook_events hook_latency_ms injected_context_bytes retrieved_documents mcp_query_ms context_command_ms"
    stream_event = {"type": "system", "subtype": "hook_response", "hook_event": "SessionStart", "stdout": "- Source: a"}
    for name in names.split():
        assert getattr(compute_metrics(parse_with_taps()), name) == 0
        assert (
            getattr(compute_metrics(parse_phase("claude", create_events([stream_event, *Claude.create_turn()]))), name)
            is None
        )


def test_hook_duration_counts_as_retrieval_or_capture():
    trajectory = parse_with_taps(
        create_hook_events("UserPromptSubmit", end=(0, 7.0)),
        create_hook_events(
            "PostToolUse",
            create_context_reply("PostToolUse", "né"),
            at=20,
            end=(0, 11.0),
            input_fields={"tool_use_id": "c1"},
        ),
        create_hook_events("Stop", at=45, end=(1, 13.0), stderr=b"crashed"),
    )
    assert [(call.exit_code, call.tool_call_id) for call in trajectory.hooks] == [(0, None), (0, "c1"), (1, None)]
    metrics = compute_metrics(trajectory)
    assert (metrics.hook_events, metrics.hook_latency_ms, metrics.injected_context_bytes) == (3, 31, 3)
    assert (metrics.hook_retrieval_ms, metrics.hook_capture_ms) == (18, 13)
    assert trajectory.tool_calls[0].order < trajectory.injections[0].order < trajectory.messages[-1].order


@pytest.mark.parametrize(
    ("timeout", "end", "timed_out"), [(0.5, None, True), (0.5, (-15, 460.0), True), (60, None, False)]
)
def test_killed_hook_timed_out_only_if_timeout_elapsed(timeout, end, timed_out):
    configured_hooks = [InstrumentedHook(name="SessionStart", event="SessionStart", timeout_seconds=timeout)]
    trajectory = parse_with_taps(create_hook_events("SessionStart", b"Half of", end=end), hooks=configured_hooks)
    assert (trajectory.hooks[0].timed_out, trajectory.hooks[0].output, trajectory.injections) == (
        timed_out,
        "Half of",
        [],
    )
    assert compute_metrics(trajectory).hook_latency_ms == (end and end[1])


@pytest.mark.parametrize(
    ("client", "event", "timeout", "seconds"),
    [
        ("claude", "UserPromptSubmit", None, 30),
        ("claude", "SessionEnd", None, 1.5),
        ("claude", "Stop", None, 600),
        ("codex", "SessionEnd", None, 1),
        ("codex", "SessionEnd", 10, 3),
        ("codex", "Stop", None, 600),
    ],
)
def test_hook_times_out_at_client_default_timeout(client, event, timeout, seconds):
    configured_hooks = [InstrumentedHook(name=event, event=event, timeout_seconds=timeout)]
    trajectories = [
        parse_with_taps(
            create_hook_events(event, end=(-15, fraction * seconds * 1000)), hooks=configured_hooks, client=client
        )
        for fraction in (0.7, 0.9999)
    ]
    assert [trajectory.hooks[0].timed_out for trajectory in trajectories] == [False, True]


@pytest.mark.parametrize(
    ("event", "kind", "command", "expected_count"),
    [
        ("Stop", "mcp_tool", ["--include-hook-events"], 2),
        ("Stop", "mcp_tool", [], None),
        ("Stop", "prompt", ["--include-hook-events"], None),
        ("SessionEnd", "mcp_tool", ["--include-hook-events"], None),
    ],
)
def test_untapped_hook_is_counted_from_stream_or_unknown(event, kind, command, expected_count):
    configured_hooks = [
        InstrumentedHook(name="Stop", event="Stop"),
        InstrumentedHook(name="bare", event=event, type=kind, tapped=False),
    ]
    stream_event = [
        {"type": "system", "subtype": "hook_response", "hook_event": "Stop", "hook_id": name} for name in "ab"
    ]
    trajectory = parse_with_taps(
        create_hook_events("Stop"), hooks=configured_hooks, lines=stream_event + Claude.create_turn(), command=command
    )
    assert (compute_metrics(trajectory).hook_events, trajectory.unwatched_hooks) == (
        expected_count,
        [] if expected_count else ["bare"],
    )
    assert compute_metrics(trajectory).injected_context_bytes == (0 if expected_count else None)


def test_undeclared_hook_is_retained():
    stream_event = {"type": "system", "subtype": "hook_response", "hook_event": "Stop", "hook_name": "Stop"}
    assert [call.name for call in parse_with_taps(lines=[stream_event], command=["--include-hook-events"]).hooks] == [
        "Stop"
    ]


@pytest.mark.parametrize(
    ("client", "event", "output", "code", "is_injected"),
    [
        ("claude", "SessionStart", b"Fact\n", 0, True),
        ("claude", "SessionStart", b"Fact\n", 1, False),
        ("claude", "PostToolUse", b"Fact\n", 0, False),
        ("claude", "SessionStart", {"systemMessage": "Fact"}, 0, False),
        ("claude", "SessionStart", create_context_reply("Stop", "Fact"), 0, False),
        ("claude", "Stop", {"decision": "block", "reason": "Fact"}, 0, True),
        ("claude", "Stop", b"", 2, True),
        ("claude", "PostToolUse", create_context_reply("PostToolUse", "Fact"), 1, True),
        ("claude", "PostToolUse", create_context_reply("PostToolUse", "Fact"), 500, False),
        ("claude", "PostToolUse", create_context_reply("PostToolUse", "Fact") | {"decision": "deny"}, 0, False),
        ("claude", "UserPromptSubmit", create_context_reply("UserPromptSubmit", "Fact") | BLOCK_REPLY, 0, False),
        ("claude", "PreToolUse", create_context_reply("PreToolUse", "Fact") | {"continue": False}, 0, False),
        ("claude", "PreToolUse", b"", 2, True),
        ("claude", "PreToolUse", BLOCK_REPLY, 2, True),
        ("claude", "PreToolUse", create_permission_reply("deny"), 0, True),
        ("claude", "PreToolUse", create_permission_reply("ask"), 0, True),
        ("claude", "PreToolUse", create_permission_reply("allow"), 0, False),
        ("codex", "PreToolUse", create_permission_reply("deny"), 0, True),
        ("codex", "PreToolUse", create_permission_reply("ask"), 0, False),
        ("codex", "PreToolUse", create_context_reply("PreToolUse", "Fact", permissionDecision="allow"), 0, False),
        (
            "codex",
            "PreToolUse",
            create_context_reply("PreToolUse", "Fact", permissionDecision="allow", updatedInput={}),
            0,
            True,
        ),
        ("codex", "PostToolUse", create_context_reply("PostToolUse", "Fact"), 1, False),
        ("codex", "PostToolUse", create_context_reply("PostToolUse", "Fact", extra=1), 0, False),
        ("codex", "PostToolUse", create_context_reply("PostToolUse", "Fact") | {"suppressOutput": True}, 0, False),
        (
            "codex",
            "UserPromptSubmit",
            create_context_reply("UserPromptSubmit", "Fact") | {"suppressOutput": True},
            0,
            True,
        ),
        (
            "codex",
            "UserPromptSubmit",
            create_context_reply("UserPromptSubmit", "Fact") | {"decision": "approve"},
            0,
            False,
        ),
        ("codex", "PreToolUse", create_context_reply("PreToolUse", "Fact", permissionDecision="deny"), 0, False),
        ("codex", "PreToolUse", create_context_reply("PreToolUse", "Fact") | {"continue": False}, 0, False),
        ("codex", "PostToolUse", create_context_reply("PostToolUse", "Fact") | {"continue": False}, 0, True),
        ("codex", "PostToolUse", create_context_reply("PostToolUse", "Fact") | {"decision": "block"}, 0, False),
        ("codex", "PostToolUse", create_context_reply("PostToolUse", "Fact") | {"reason": "Why"}, 0, False),
        ("codex", "Stop", BLOCK_REPLY, 0, True),
        ("codex", "Stop", create_context_reply("Stop", "") | BLOCK_REPLY, 0, False),
        ("codex", "SessionStart", create_context_reply("Stop", "Fact"), 0, True),
        ("codex", "SessionStart", create_context_reply(None, "Fact"), 0, False),
        ("codex", "SessionStart", b"{Fact", 0, False),
        ("gemini", "BeforeAgent", create_context_reply(None, "Fact"), 0, True),
        ("gemini", "BeforeAgent", b"Fact", 0, False),
        ("gemini", "BeforeTool", create_context_reply("BeforeTool", "Fact"), 0, False),
        ("gemini", "BeforeTool", b"", 2, True),
        ("gemini", "BeforeAgent", create_context_reply(None, "Fact") | BLOCK_REPLY, 0, False),
        ("gemini", "AfterTool", create_context_reply(None, "Dropped") | BLOCK_REPLY, 0, True),
        ("gemini", "AfterTool", create_context_reply(None, "Fact") | {"continue": False}, 0, False),
        ("gemini", "AfterTool", create_context_reply(None, "Fact"), 2, True),
        ("gemini", "AfterTool", b"Fact", 1, False),
        ("gemini", "AfterTool", b"Fact", 3, True),
        ("agy", "PreInvocation", {"injectSteps": [{"ephemeralMessage": "Fact"}]}, 0, True),
        ("agy", "PreInvocation", create_context_reply("PreInvocation", "Fact"), 0, False),
        ("cursor", "sessionStart", {"additional_context": "Fact"}, 0, True),
        ("cursor", "preToolUse", {"additional_context": "Fact"}, 0, False),
    ],
)
def test_injected_hook_output_depends_on_client(client, event, output, code, is_injected):
    trajectory = parse_with_taps(create_hook_events(event, output, end=(code, 5.0), stderr=b"Fact"), client=client)
    assert [injection.text for injection in trajectory.injections] == (["Fact"] if is_injected else [])


def test_gemini_drops_context_of_failed_tool():
    failed = {"tool_response": {"error": {"message": "No such file."}}}
    assert (
        parse_with_taps(
            create_hook_events("AfterTool", create_context_reply("AfterTool", "Fact"), input_fields=failed),
            client="gemini",
        ).injections
        == []
    )


def test_gemini_truncation_of_long_context_is_unknown():
    metrics = compute_metrics(
        parse_with_taps(
            create_hook_events("AfterTool", create_context_reply("AfterTool", LONG_TEXT * 3)), client="gemini"
        )
    )
    assert (metrics.injected_context_bytes, metrics.truncated_context_bytes) == (57_000, None)


def test_claude_does_not_truncate_long_block_reason():
    metrics = compute_metrics(parse_with_taps(create_hook_events("PostToolUse", BLOCK_REPLY | {"reason": LONG_TEXT})))
    assert (metrics.injected_context_bytes, metrics.truncated_context_bytes) == (19_000, 0)


def test_session_file_shows_context_from_unlisted_event():
    attachment = {"type": "hook_additional_context", "hookEvent": "Novel", "content": ["Fact"]}
    file = [
        Event(
            9,
            "transcript",
            "file",
            encode_jsonl(Claude.to_session_lines([{"type": "attachment", "attachment": attachment}])),
        )
    ]
    hooks = [
        create_hook_events(event, create_context_reply(event, "Fact"), at=at)
        for at, event in ((2, "Novel"), (3, "SessionEnd"))
    ]
    assert [injection.origin for injection in parse_with_taps(*hooks, file).injections] == ["hook-2"]


def test_claude_truncates_long_context_to_first_lines():
    trajectory = parse_with_taps(create_hook_events("SessionStart", create_context_reply("SessionStart", LONG_TEXT)))
    assert trajectory.injections[0].delivered == LONG_TEXT[: 105 * 19 - 1]
    assert (
        compute_metrics(trajectory).injected_context_bytes,
        compute_metrics(trajectory).truncated_context_bytes,
    ) == (
        19_000,
        17_006,
    )


def test_codex_truncation_is_known_only_from_rollout():
    hook_events = create_hook_events("SessionStart", create_context_reply("SessionStart", LONG_TEXT))
    assert compute_metrics(parse_with_taps(hook_events, client="codex")).truncated_context_bytes is None
    preview = [{"text": f"Warning: truncated\n{LONG_TEXT[:300]}…cut…{LONG_TEXT[-200:]}\nSaved to a file."}]
    kinds = {"internal_chat_message_metadata_passthrough": {"content_item_kinds": ["hooks.additional_context"]}}
    rollout = [
        *Codex.create_session(),
        Codex.create_rollout_line("response_item", type="message", content=preview, **kinds),
    ]
    trajectory = parse_with_taps(hook_events, [Event(9, "transcript", "file", encode_jsonl(rollout))], client="codex")
    assert trajectory.injections[0].delivered == f"{LONG_TEXT[:300]}\n{LONG_TEXT[-200:]}"
    assert compute_metrics(trajectory).truncated_context_bytes == len(LONG_TEXT) - 500


def test_injected_bytes_include_context_command_but_not_memory():
    command = create_process_events(
        "harness", "context-1", Start("context"), [(0, "stdout", b"Fact\n")], at=1, end=(0, 4.0)
    )
    memory = [Event(1, "workspace", "memory", b"Known", origin=f"m/{name}") for name in ("MEMORY.md", "topic.md")]
    trajectory = parse_with_taps(command, memory)
    assert [(injection.channel, injection.text) for injection in trajectory.injections] == [
        ("memory", "Known"),
        ("context", "Fact"),
    ]
    assert (compute_metrics(trajectory).injected_context_bytes, compute_metrics(trajectory).context_command_ms) == (
        4,
        4,
    )


@pytest.mark.parametrize(
    ("text", "pattern", "expected_count"),
    [
        ("- Source: a\nsee - Source: b\n- Source: c", None, 2),
        ("1. a\n2. b", None, None),
        ("1. a\n2. b", r"^\d", 2),
        ("Nothing.", r"^\d", 0),
    ],
)
def test_documents_are_counted_in_context_and_mcp_results(text, pattern, expected_count):
    search = create_server_events(
        create_request(1, 1, "tools/call", name="find"), create_response(2, 1, result=create_text_result(text))
    )
    trajectory = parse_with_taps(create_hook_events("SessionStart", text.encode()), search)
    assert compute_metrics(trajectory, pattern).retrieved_documents == (expected_count and 2 * expected_count)


@pytest.mark.parametrize(
    "handshake",
    [
        [
            create_request(1, "p", "server/discover"),
            create_response(2, "p", error={}),
            create_request(3, 0, "initialize"),
            create_response(30, 0, result={}),
        ],
        [
            create_request(1, "p", "server/discover"),
            create_request(3, 0, "initialize"),
            create_response(30, 0, result={}),
        ],
        [
            create_request(1, "p", "server/discover"),
            create_response(30, "p", result={}),
            create_request(31, "s", "subscriptions/listen"),
        ],
    ],
    ids=["discover rejected", "discover ignored", "no initialize"],
)
def test_both_mcp_revisions_connect_without_failure(handshake):
    pages = [create_request(32, 1, "tools/list"), create_response(33, 1, result={"tools": [{"name": "find"}]})]
    pages += [create_request(34, 2, "tools/list"), create_response(35, 2, result={"tools": [{"name": "keep"}]})]
    trajectory = parse_with_taps(
        create_server_events(*handshake, *pages),
        servers=[InstrumentedServer(name="notes"), InstrumentedServer(name="dead")],
    )
    assert [(server.connected, server.tools, server.start_ms) for server in trajectory.servers] == [
        (True, ["find", "keep"], 30),
        (False, None, None),
    ]
    assert not any(call.failed for call in trajectory.mcp_calls)


def test_response_matches_request_by_connection_direction_and_id():
    first = create_server_events(
        create_request(1, 1, "tools/call", name="slow"),
        create_request(2, "1", "tools/call", name="broken"),
        create_request(3, 2, "tools/call", name="unanswered"),
        (4, "stdout", {"id": 1, "method": "roots/list"}),
        (5, "stdin", {"id": 1, "result": {"roots": []}}),
        (6, "stdout", b"a log line\n"),
        create_response(7, "1", result={"isError": True, **create_text_result("No.")}),
        create_response(21, 1, result=create_text_result("Yes.")),
    )
    other = create_server_events(
        create_request(4, 2, "tools/call", name="other"),
        create_response(5, 2, error={"message": "Bad."}),
        origin="mcp-2",
    )
    calls = [
        (call.tool, call.result, call.failed, call.duration_ms) for call in parse_with_taps(first, other).mcp_calls
    ]
    assert calls == [
        ("slow", "Yes.", False, 20),
        ("broken", "No.", True, 5),
        ("unanswered", None, True, None),
        ("other", "Bad.", True, 1),
    ]


@pytest.mark.parametrize(
    "encode_reply",
    [
        lambda reply: f"event: message\ndata: \n\ndata: {json.dumps(reply)}\r\n\n",
        lambda reply: json.dumps(reply, indent=1),
        lambda reply: json.dumps([reply]),
    ],
    ids=["server-sent event", "indented", "batch"],
)
def test_http_response_is_parsed_in_every_framing(encode_reply):
    body = encode_reply({"id": 1, "result": create_text_result("Yes.")}).encode().splitlines(keepends=True)
    trajectory = parse_with_taps(
        create_server_events(create_request(1, 1, "tools/call", name="find"), *((4, "stdout", part) for part in body))
    )
    assert (trajectory.mcp_calls[0].result, compute_metrics(trajectory).mcp_query_ms) == ("Yes.", 3)


def test_mcp_call_links_to_tool_call_by_id_or_arguments():
    lines = [Claude.create_reply("m", Claude.create_tool_use(f"c{q}", "mcp__my_notes__find", q=q)) for q in (1, 2, 3)]
    requests = [create_request(q, q, "tools/call", name="find", arguments={"q": q}) for q in (3, 1)]
    requests.append(create_request(4, 4, "tools/call", name="find", _meta={"claudecode/toolUseId": "c2"}))
    trajectory = parse_with_taps(create_server_events(*requests, name="my.notes"), lines=lines)
    assert [call.tool_call_id for call in trajectory.mcp_calls] == ["c1", "c3", "c2"]


def test_untapped_server_has_unknown_durations():
    metrics = compute_metrics(parse_with_taps(servers=[InstrumentedServer(name="notes", tapped=False)]))
    assert (metrics.mcp_start_ms, metrics.mcp_query_ms) == (None, None)


KEYS = [
    "id",
    "method",
    "params",
    "result",
    "error",
    "name",
    "tools",
    "content",
    "hookSpecificOutput",
    "additionalContext",
    "decision",
    "_meta",
]
SCALARS = st.sampled_from([None, 1, 10**30, "\ud83d", "tools/call", "tools/list", "initialize", "block"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS), inner), max_leaves=8
)


@given(st.lists(VALUES | st.binary(max_size=8), max_size=4), st.sampled_from(sorted(TURNS)))
def test_arbitrary_addon_output_does_not_raise(outputs, client):
    traffic = [(1, kind, output) for output in outputs for kind in ("stdin", "stdout")]
    for index, output in enumerate(outputs):
        if not isinstance(output, bytes):
            method = "tools/list" if index % 2 else "tools/call"
            traffic += [create_request(1, index, method), create_response(2, index, result=output)]
    hooks = [create_hook_events("SessionStart", output, at=at) for at, output in enumerate(outputs, 2)]
    assert compute_metrics(parse_with_taps(create_server_events(*traffic), *hooks, client=client)).hook_events == len(
        outputs
    )


def test_duration_excludes_time_between_turns():
    def create_turn_events(number, start, end):
        end_events = [create_event(TurnEnd(), turn=number, time=end * 1000)] if end else []
        return [Event(start * 1000, "harness", "prompt", b"How many?", turn=number), *end_events]

    second = create_client_events(Claude.create_turn("Nine."), at=5001, origin="client-2")
    phase_end = [create_event(PhaseEnd(addon_peak_memory_bytes=7), time=99_000_000)]
    trajectory = parse_with_taps(create_turn_events(1, 1, 51), create_turn_events(2, 5000, 5070), second, phase_end)
    assert (trajectory.duration_ms, trajectory.first_response_ms, trajectory.addon_peak_memory_bytes) == (120, 20, 7)
    assert [message.text for message in trajectory.messages] == ["How many?", "Seven.", "How many?", "Nine."]
    unanswered = parse_with_taps(create_turn_events(1, 1, 51), create_turn_events(2, 5000, None))
    assert (unanswered.duration_ms, unanswered.completed, unanswered.answer) == (None, False, None)


def test_manual_metrics_leave_other_metrics_unknown():
    metrics = compute_metrics(
        parse_phase("cursor", [create_event(ManualMetrics(duration_ms=5.0, tool_calls=3, total_tokens=70))])
    )
    assert (metrics.duration_ms, metrics.tool_calls, metrics.all_model_tokens.total) == (5, 3, 70)
    assert (metrics.repeated_tool_calls, metrics.all_model_tokens.input_tokens, metrics.hook_events) == (
        None,
        None,
        None,
    )


@pytest.mark.parametrize(
    ("outcome", "code", "expected_status"),
    [("success", 200, (0, False)), ("error", 1, (1, False)), ("cancelled", 1, (1, True))],
)
def test_untapped_hook_duration_and_exit_are_read_from_stream(outcome, code, expected_status):
    stream_event = {"type": "system", "hook_id": "h", "hook_event": "Stop"}
    start_line = stream_event | {"subtype": "hook_started", "written_at": "2027-01-05T10:00:00.100Z"}
    end_line = stream_event | {"subtype": "hook_response", "written_at": "2027-01-05T10:00:00.350Z"}
    lines = [start_line, end_line | {"outcome": outcome, "exit_code": code}, *Claude.create_turn()]
    (call,) = parse_with_taps(lines=lines, command=["--include-hook-events"]).hooks
    assert (call.duration_ms, call.exit_code, call.timed_out) == (250, *expected_status)


@pytest.mark.parametrize(("event", "expected_bytes"), [("SessionStart", 4), ("PostToolUse", 0)])
def test_plain_output_in_session_file_is_injected_only_for_some_events(event, expected_bytes):
    session_line = {"type": "attachment", "attachment": {"type": "hook_success", "hookEvent": event, "content": "Fact"}}
    assert (
        compute_metrics(
            parse_phase("claude", create_events((), [session_line, *Claude.create_session()]))
        ).injected_context_bytes
        == expected_bytes
    )


@pytest.mark.parametrize(("decision", "expected_texts"), [("continue", ["Fact"]), ("stop", [])])
def test_agy_injects_stop_reason_only_on_continue(decision, expected_texts):
    trajectory = parse_with_taps(create_hook_events("Stop", {"decision": decision, "reason": "Fact"}), client="agy")
    assert [injection.text for injection in trajectory.injections] == expected_texts


@pytest.mark.parametrize(("called_server", "is_connected"), [("notes", True), ("other", False)])
def test_server_marked_failed_is_connected_only_if_called(called_server, is_connected):
    lines = [Claude.INIT | {"mcp_servers": [{"name": "notes", "status": "failed"}]}]
    handshake = create_server_events(create_request(1, 1, "initialize"), create_response(2, 1, result={}))
    call = create_server_events(
        create_request(3, 2, "tools/call", name="find"),
        create_response(4, 2, result={}),
        origin="mcp-2",
        name=called_server,
    )
    assert (
        parse_with_taps(handshake, call, lines=lines, servers=[InstrumentedServer(name="notes")]).servers[0].connected
        is is_connected
    )


def test_server_log_line_does_not_hide_next_response():
    connection = create_server_events(
        create_request(1, 1, "tools/call", name="find"), (2, "stdout", b"Ready\n"), (3, "stdout", b'{ "id": 1 }\n')
    )
    assert [call.duration_ms for call in parse_with_taps(connection).mcp_calls] == [2]
