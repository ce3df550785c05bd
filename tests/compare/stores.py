"""Helpers that add Claude runs with known metrics to a store, and invoke the CLI in-process."""

import json

from click.testing import CliRunner

from tracebench.cli.main import main
from tracebench.log.events import Event, create_event
from tracebench.log.records import (
    ComparisonSettings,
    Exit,
    Instrumentation,
    InstrumentedHook,
    InstrumentedServer,
    RunHeader,
    Seal,
    Start,
)
from tracebench.suite.bench import Arm
from tracebench.suite.events import create_header_events
from tracebench.suite.scenario import Fact, Scenario, Task

# Markers in recorded text, which tests search for in reports.
PROMPT, ANSWER, PATH, RESULT, CANARY = "PROMPT-7f1", "ANSWER-7f2", "PATH-7f3", "RESULT-7f4", "CANARY-7f5"


def _iter_stream_messages(answer, tokens, read_count):
    def make_message(role, block, **fields):
        return {"type": role, "message": {"role": role, "content": [block], **fields}, "session_id": "s"}

    yield {"type": "system", "subtype": "init", "session_id": "s", "model": "sonnet", "claude_code_version": "2.1.0"}
    for index in range(read_count):
        call = {"type": "tool_use", "id": f"t{index}", "name": "Read", "input": {"file_path": f"{PATH}/{index}"}}
        yield make_message("assistant", call, id=f"m{index}")
        yield make_message("user", {"type": "tool_result", "tool_use_id": f"t{index}", "content": RESULT})
    yield make_message("assistant", {"type": "text", "text": answer}, id="last")
    usage = {"inputTokens": tokens - 10, "outputTokens": 10, "cacheReadInputTokens": 0, "cacheCreationInputTokens": 0}
    yield {
        "type": "result",
        "subtype": "success",
        "is_error": False,
        "result": answer,
        "session_id": "s",
        "duration_ms": 2 * tokens,
        "total_cost_usd": tokens / 1e5,
        "modelUsage": {"sonnet": usage},
    }


def _iter_process_events(source, start, duration_ms, *traffic):
    fields = {"phase": "continuation", "origin": source}
    yield create_event(start, source, time=1_000_000, **fields)
    for offset, (kind, message) in enumerate(traffic, 1):
        yield Event(1_000_000 + offset * 2000, source, kind, json.dumps(message).encode() + b"\n", **fields)
    yield create_event(Exit(exit_code=0, duration_ms=duration_ms), source, **fields)


def _iter_tap_events():
    """Yield the events of a 12 ms hook call and a 2 ms MCP search."""
    yield create_event(
        Instrumentation(
            hooks=[InstrumentedHook(name="inject", event="SessionStart")], servers=[InstrumentedServer(name="notes")]
        )
    )
    yield from _iter_process_events(
        "hook", Start(role="hook", name="inject"), 12, ("stdin", {"hook_event_name": "SessionStart"})
    )
    yield from _iter_process_events(
        "mcp",
        Start(role="server", name="notes"),
        50,
        ("stdin", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}),
        ("stdout", {"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": "search"}]}}),
        ("stdin", {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "search"}}),
        ("stdout", {"jsonrpc": "2.0", "id": 2, "result": {"content": [{"type": "text", "text": RESULT}]}}),
    )


def add_run(store, batch, arm, repetition, *, scenario="storage", tokens=1000, reads=2, passes=True, tapped=False):
    header = RunHeader(batch=batch, scenario=scenario, arm=arm, repetition=repetition, tier="imported", client="claude")
    facts = [Fact(id="engine", match_any=["write-ahead log"])]
    task = Task(scenario=Scenario(id=scenario, continuation_prompt=PROMPT, expected_facts=facts, canaries=[CANARY]))
    answer = f"{ANSWER} the write-ahead log" if passes else f"{ANSWER} {CANARY}"
    lines = (json.dumps(event).encode() + b"\n" for event in _iter_stream_messages(answer, tokens, reads))
    stream = [Event(0, "client", "stdout", line, "continuation") for line in lines]
    return store.add_chain(
        [
            *create_header_events(header, task, Arm(), ComparisonSettings()),
            *(_iter_tap_events() if tapped else [create_event(Instrumentation())]),
            *stream,
            create_event(Seal()),
        ]
    )


def add_batch(store, batch, *, notes_tokens=500):
    """Add 6 runs per arm. `native` passes 2, with a mean of 1,035 tokens; `notes` all, with `notes_tokens` + 35."""
    for repetition in range(1, 7):
        add_run(store, batch, "native", repetition, tokens=1000 + 10 * repetition, reads=3, passes=repetition < 3)
        add_run(store, batch, "notes", repetition, tokens=notes_tokens + 10 * repetition, reads=1, tapped=True)


def invoke_cli(store_path, *arguments, exit_code=0):
    result = CliRunner().invoke(main, [*map(str, arguments), "--store", str(store_path)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result
