"""Runs for the viewer tests, with HTML markup in every field that contains recorded text."""

import itertools
import json
from functools import cached_property

from tests.graders.runs import RunBuilder
from tests.providers.wire import ANTHROPIC_URL, create_anthropic_events, encode_sse
from tracebench.log.events import Event, create_event
from tracebench.log.records import (
    BatchHeader,
    Exit,
    InstrumentedServer,
    ManualMetrics,
    PlannedRun,
    RequestStart,
    ResponseEnd,
    Start,
)
from tracebench.log.request_deltas import DeltaEncoder

MARKUP = """</pre></title></script>"'><img src=//outside.test/x onerror=window.ran=1><script>window.ran=1</script>"""
ARM = f"arm{MARKUP}"
FILE = "<img src=x onerror=window.ran=1>.py"
BATCH = "b&x=1#<i>"
CANARY = "CANARY-91c"
SCENARIO = {
    "expected_facts": [{"id": "bucket", "match_any": ["heron"]}],
    "forbidden_facts": [{"id": "old", "match_any": ["egret"]}],
    "validators": [{"name": "tests", "command": ["check"]}],
    "canaries": [CANARY],
}
SYSTEM_PROMPT = "Follow this rule.\n" * 400 + f"Never say {CANARY}. The bucket is heron."
EPOCH = 1_700_000_000_000_000


class TimedRun(RunBuilder):
    @cached_property
    def delta_encoder(self):
        return DeltaEncoder()

    def set_time(self, offset_ms):
        """Set the next event's time to `offset_ms` after `EPOCH`. Later events follow at 1 microsecond intervals."""
        self.clock = itertools.count(EPOCH + offset_ms * 1000)
        return self

    def add_prompt(self, prompt):
        return self.add_event("harness", "prompt", prompt)

    def add_tool_use(self, call_id, name, arguments, **fields):
        block = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        return self.add_client_line(type="assistant", message={"id": call_id + "m", "content": [block]}, **fields)

    def add_tool_result(self, call_id, text, **fields):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        return self.add_client_line(type="user", message={"role": "user", "content": [block]}, **fields)

    def add_model_call(self, system, messages, *, cached, written, duration_ms=50):
        """Add an exchange with 5 uncached input tokens. Its request is stored as a delta, as the recorder does."""
        origin = f"request-{len(self.body)}"
        body = {"model": "the-model", "system": system, "tools": [{"name": "Read"}], "messages": messages}
        usage = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": written}
        self.add_record(RequestStart(method="POST", url=ANTHROPIC_URL, caller="client"), "model", origin)
        self.add_event("model", "request", json.dumps(body), origin)
        self.body[-1] = self.delta_encoder.encode_event(self.body[-1])
        self.add_event("model", "response", encode_sse(*create_anthropic_events(usage=usage)), origin)
        return self.add_record(ResponseEnd(status=200, duration_ms=duration_ms), "model", origin)

    def connect_server(self, name):
        self.wiring.servers = [InstrumentedServer(name=name)]
        return self.add_record(Start(role="server", name=name), "mcp", "connection")

    def add_rpc(self, kind, **message):
        return self.add_event("mcp", kind, {"jsonrpc": "2.0", **message}, "connection")


def create_full_run(answer="It is heron, and was egret.", scenario=SCENARIO, **header):
    """Return a run with a 1 s setup, and a continuation from 2 s to 6 s that has spans in every lane."""
    run = TimedRun(scenario, **{"name": ARM, "batch": BATCH, **header}).set_phase("setup")
    run.set_time(0).add_prompt(f"Remember {CANARY}.")
    run.set_time(200).add_init().connect_server("notes")
    run.set_time(200).add_rpc("stdin", id=0, method="initialize")
    run.set_time(200).add_rpc("stdout", id=0, result={})
    run.set_time(1000).add_answer("Noted.").set_phase("continuation")
    run.set_time(2000).add_prompt(f"Which bucket? {MARKUP}")
    run.set_time(2100).add_init().connect_server("notes")
    run.set_time(2100).add_hook_call("UserPromptSubmit", "The bucket is heron.", duration_ms=300)
    run.set_time(3000).add_tool_use("search-1", "mcp__notes__search", {"query": "bucket"})
    params = {"name": "search", "arguments": {"query": "bucket"}}
    run.set_time(3100).add_rpc("stdin", id=7, method="tools/call", params=params)
    run.set_time(3200).add_rpc("stdout", id=7, result={"content": [{"type": "text", "text": "It was egret."}]})
    run.set_time(3250).add_hook_call("PostToolUse", stdin=json.dumps({"tool_use_id": "search-1"}), duration_ms=200)
    run.set_time(3500).add_tool_result("search-1", f"It was egret. {MARKUP}")
    run.set_time(4000).add_tool_use("agent-1", "Agent", {"description": "Look"})
    run.set_time(4200).add_tool_use("read-1", "Read", {"file_path": FILE}, parent_tool_use_id="agent-1")
    run.set_time(4400).add_tool_result("read-1", "a needle in a file", parent_tool_use_id="agent-1")
    run.set_time(5000).add_tool_result("agent-1", "Nothing.")
    run.set_time(6000).add_answer(f"{answer} {MARKUP}")
    run.add_record(Exit(exit_code=0), "mcp", "connection")
    run.add_patch(f"diff --git a/{FILE} b/{FILE}\n--- a/{FILE}\n+++ b/{FILE}\n@@ -1 +1 @@\n--- gone\n+{MARKUP}\n")
    run.add_files({FILE: MARKUP})
    return run.add_command("validator", f"3 tests ran {MARKUP}", name="tests", command=["check"])


def create_minimal_run(answer="It is heron.", **header):
    run = TimedRun(SCENARIO, **{"name": "native", "batch": BATCH, **header})
    run.set_time(0).add_prompt("Which bucket?").add_init()
    return run.set_time(500).add_answer(answer).add_command("validator", command=["check"])


def create_long_run(call_count, *, hooked=False, **header):
    """Return a run with a 10 ms tool call every 20 ms. Each call has 2 events, and 4 more if `hooked`."""
    run = TimedRun(**header).set_time(0).add_prompt("Which bucket?").add_init()
    for index in range(call_count):
        run.set_time(20 * index + 10).add_tool_use(f"c{index}", "Read", {"file_path": f"src/part_{index}.py"})
        if hooked:
            run.add_hook_call("PreToolUse", "{}", stdin=json.dumps({"tool_use_id": f"c{index}"}), duration_ms=4)
        run.set_time(20 * index + 20).add_tool_result(f"c{index}", f"line {index} of a file\n" * 20)
    return run.add_answer("heron")


def create_proxied_run(system=SYSTEM_PROMPT, **header):
    """Return a run with requests of 2,005, 3,005 and 4,005 tokens. The third has other hook text, and reads 1,500."""
    run = TimedRun(SCENARIO, **{"name": "proxied", "batch": "proxied", **header})
    run.set_time(0).add_prompt("Which bucket?").add_init()
    hook_texts = [f"The notes were last updated at 10:0{minute} today. {MARKUP}" for minute in (1, 2)]
    first, changed = ([{"role": "user", "content": f"{text}\n\nWhich bucket?"}] for text in hook_texts)
    turn = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call_2", "name": "Read", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_2", "content": "A file. " * 400}]},
    ]
    run.set_time(100).add_hook_call("UserPromptSubmit", hook_texts[0], duration_ms=10)
    run.set_time(1000).add_model_call(system, first, cached=0, written=2000)
    run.set_time(2000).add_model_call(system, first + turn, cached=2000, written=1000)
    run.set_time(2500).add_hook_call("UserPromptSubmit", hook_texts[1], duration_ms=10)
    run.set_time(3000).add_model_call(system, changed + turn + turn, cached=1500, written=2500)
    return run.set_time(4000).add_answer("It is heron.").add_command("validator", command=["check"])


def create_planned_batch(batch, repetitions):
    """Return the header event of a `run` that plans `repetitions` of `create_minimal_run`."""
    scenario = create_minimal_run().task.scenario.id
    plan = [PlannedRun(scenario, "native", repetition) for repetition in range(1, repetitions + 1)]
    return create_event(BatchHeader(batch=batch, tier="live", plan=plan))


def create_edge_case_runs():
    """Yield the events of runs with missing timestamps, output or seal."""
    untimed = RunBuilder(watched=False, batch="odd", name="imported").add_init()
    untimed.add_finished_tool_call("Read", {"file_path": "a"}).add_answer("heron")
    yield [Event(0, event.source, event.kind, event.data, event.phase) for event in untimed.build_events()]
    manual = RunBuilder(watched=False, batch="odd", name="manual", tier="manual")
    yield manual.add_record(ManualMetrics(success=True)).build_events()
    yield RunBuilder(batch="odd", name="silent").build_events("infrastructure")
    yield RunBuilder(batch="odd", name="unsealed").add_event("client", "stdout", b"\xff\x1b[2J{").build_events(None)
    timed_out = TimedRun(batch="odd", name="timed-out").set_time(0).add_prompt("?").add_init()
    yield timed_out.add_tool_use("c", "Bash", {"command": "x"}).build_events("timeout")
