"""Builds runs event by event, in the format of docs/log.md."""

import itertools
import json

import msgspec

from tracebench.graders.evaluate import grade_replay, grade_unreadable_run
from tracebench.graders.replay import replay_events
from tracebench.grading.amendments import READ_ERRORS
from tracebench.log.events import Event, create_event
from tracebench.log.records import (
    CheckedFiles,
    ComparisonSettings,
    Exit,
    Instrumentation,
    InstrumentedHook,
    InstrumentedServer,
    PhaseEnd,
    RunHeader,
    Seal,
    Stamp,
    Start,
)
from tracebench.suite.bench import Arm
from tracebench.suite.events import create_header_events
from tracebench.suite.scenario import Scenario, Task

PROMPT = "Which bucket?"
BUCKET_SCENARIO = {"expected_facts": [{"id": "bucket", "match_any": ["heron"]}]}


def build_scenario_data(**fields):
    return {"id": "s", "continuation_prompt": PROMPT, **fields}


def grade_events(run_id, events, graders=()):
    try:
        return grade_replay(replay_events(run_id, events), graders)
    except READ_ERRORS as error:
        return grade_unreadable_run(
            run_id, msgspec.json.decode(events[0].data, type=RunHeader), events[-1].kind == "seal", error
        )


class RunBuilder:
    """A chainable builder of one run's events. `watched=False` builds an imported run, which has no taps."""

    def __init__(
        self, scenario=BUCKET_SCENARIO, *, arm=None, name="a", watched=True, hidden=None, terms=None, **header
    ):
        self.clock = itertools.count(1_700_000_000_000_000, 1000)
        self.wiring = Instrumentation() if watched else None
        self.phase = "continuation"
        self.task = Task(scenario=msgspec.convert(build_scenario_data(**scenario), Scenario), hidden=hidden or {})
        defaults = {"batch": "b", "scenario": self.task.scenario.id, "arm": name, "repetition": 1, "client": "claude"}
        header = RunHeader(**{**defaults, "tier": "live" if watched else "imported", **header})
        self.header_events = create_header_events(
            header, self.task, msgspec.convert(arm or {}, Arm), terms or ComparisonSettings()
        )
        self.body = []

    def add_event(self, source, kind, data, origin=""):
        """Append an event. `data` is bytes, text, or a value to write as one JSON line."""
        if not isinstance(data, bytes | str):
            data = json.dumps(data) + "\n"
        if isinstance(data, str):
            data = data.encode()
        self.body.append(Event(next(self.clock), source, kind, data, self.phase, 1, origin))
        return self

    def add_record(self, record, source="harness", origin=""):
        self.body.append(create_event(record, source, phase=self.phase, origin=origin, time=next(self.clock)))
        return self

    def set_phase(self, phase):
        self.phase = phase
        return self

    def add_stamp(self, **fields):
        return self.add_record(Stamp(**fields))

    def add_client_line(self, **fields):
        return self.add_event("client", "stdout", {"session_id": "x", **fields}, "client")

    def add_init(self, **fields):
        return self.add_client_line(type="system", subtype="init", model="m-1", claude_code_version="2.1.0", **fields)

    def add_finished_tool_call(self, name, arguments, result="", *, refused=False):
        call_id = f"call{len(self.body)}"
        block = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        self.add_client_line(type="assistant", message={"id": f"m{call_id}", "role": "assistant", "content": [block]})
        if refused:
            self.add_client_line(type="system", subtype="permission_denied", tool_name=name, tool_use_id=call_id)
        block = {"type": "tool_result", "tool_use_id": call_id, "content": result, "is_error": refused}
        return self.add_client_line(type="user", message={"role": "user", "content": [block]})

    def add_answer(self, text, **fields):
        self.add_client_line(
            type="assistant", message={"id": "last", "role": "assistant", "content": [{"type": "text", "text": text}]}
        )
        return self.add_client_line(
            **{"type": "result", "subtype": "success", "is_error": False, "result": text, **fields}
        )

    def add_process(self, source, start, traffic, **exit_fields):
        origin = f"p{len(self.body)}"
        self.add_record(start, source, origin)
        for kind, data in traffic:
            self.add_event(source, kind, data, origin)
        return self.add_record(Exit(**{"exit_code": 0, "duration_ms": 0.001, **exit_fields}), source, origin)

    def add_command(self, role, stdout="", *, name="", command=(), hidden_digest="", **exit_fields):
        start = Start(role=role, name=name, command=list(command), hidden_digest=hidden_digest)
        return self.add_process("harness", start, [("stdout", stdout)], **exit_fields)

    def declare_hook(self, event, **fields):
        if all(hook.name != event for hook in self.wiring.hooks):
            self.wiring.hooks.append(InstrumentedHook(name=event, event=event, **fields))
        return self

    def update_wiring(self, **fields):
        self.wiring = msgspec.structs.replace(self.wiring, **fields)
        return self

    def add_hook_call(self, event, stdout="", *, stdin="{}", **exit_fields):
        return self.declare_hook(event).add_process(
            "hook", Start(role="hook", name=event), [("stdin", stdin), ("stdout", stdout)], **exit_fields
        )

    def add_server(self, name, tools=("search",), calls=(), **fields):
        """Add an MCP server, which crashes if `tools` is None. `calls` holds (tool, result text or None, is_error)."""
        self.wiring.servers.append(InstrumentedServer(name=name, **fields))
        exchanges = [("initialize", {}, {}), ("tools/list", {}, {"tools": [{"name": tool} for tool in tools or ()]})]
        for tool, text, is_error in calls:
            result = {"content": [{"type": "text", "text": text}], "isError": is_error}
            exchanges.append(("tools/call", {"name": tool}, None if text is None else result))
        if tools is None:
            exchanges = []
        traffic = []
        for request_id, (method, params, result) in enumerate(exchanges):
            traffic.append(("stdin", {"id": request_id, "method": method, "params": params}))
            if result is not None:
                traffic.append(("stdout", {"id": request_id, "result": result}))
        return self.add_process("mcp", Start(role="server", name=name), traffic, exit_code=int(tools is None))

    def add_patch(self, data):
        return self.add_event("workspace", "patch", data, "continuation")

    def add_files(self, contents):
        for path, content in contents.items():
            if content is not None:
                self.add_event("workspace", "file", content, path)
        return self.add_record(CheckedFiles(paths=list(contents)), "workspace")

    def end_phase(self, reason, detail=""):
        return self.add_record(PhaseEnd(ending=reason, detail=detail))

    def build_events(self, reason="finished"):
        """Return the run's events, sealed with the termination `reason`, or unsealed if it is None."""
        events = list(self.header_events)
        if self.wiring:
            events.append(create_event(self.wiring))
        events += self.body
        if reason:
            events.append(create_event(Seal(ending=reason)))
        return events

    def compute_grade(self, reason="finished", graders=()):
        return grade_events("r", self.build_events(reason), graders)

    def compute_checks(self):
        return {check.name: check.passed for check in self.compute_grade().checks}
