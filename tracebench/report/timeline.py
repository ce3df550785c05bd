"""The timeline of a run as spans, which the viewer draws and `show` lists as steps.

Timestamps are microseconds since the epoch, as in the log. None or 0 means that the time was not recorded.
"""

import shlex
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter
from typing import Literal

from msgspec import Struct, json

from tracebench.graders.activation import SIGNAL_EXIT_CODE_BASE
from tracebench.graders.canaries import redact_canaries
from tracebench.graders.grade import Provenance
from tracebench.graders.matching import find
from tracebench.graders.replay import Replay
from tracebench.log.events import Phase
from tracebench.log.processes import Process, group_processes
from tracebench.log.records import Exit
from tracebench.text import format_one_line
from tracebench.trajectory import HookCall, Injection, McpCall, Message, ModelCall, ToolCall, Trajectory

SpanKind = Literal["prompt", "reply", "request", "wait", "tool", "hook", "mcp", "injected", "command"]
Lane = Literal["startup", "model", "tools", "subagents", "hooks", "mcp"]

_MAX_STEP_TEXT_LENGTH = 200


class Span(Struct, gc=False, eq=False):
    phase: Phase | None
    """None only for a command that ran outside the phases."""
    kind: SpanKind
    index: int
    """Unique among the spans with the same `phase` and `kind`."""
    lane: Lane | None
    """None if the span is not drawn."""
    name: str
    subject: Message | ToolCall | HookCall | McpCall | ModelCall | Injection | Process
    """For a wait, the reply or tool call that ends it."""
    start: int | None
    end: int | None
    error_status: str | None = None
    order: int = 0
    """The sort key within the conversation, for runs without timestamps."""

    @property
    def key(self) -> str:
        return f"{self.phase}-{self.kind}-{self.index}"

    @property
    def duration_ms(self) -> float | None:
        match self.subject:
            # These are measured directly, so the duration can be known when the start is not.
            case HookCall() | McpCall() | ModelCall() as call:
                return call.duration_ms
            case Process() as process:
                return process.exit.duration_ms
        return max(self.end - self.start, 0) / 1000 if self.start and self.end else None

    @property
    def summary(self) -> str:
        match self.subject:
            case ToolCall() as call:
                return f"before {call.name}" if self.kind == "wait" else call.summary
            case Message(text=text) | Injection(text=text):
                return "before a reply" if self.kind == "wait" else text
            case Process(start=start):
                return shlex.join(start.command)
            case McpCall(arguments=arguments):
                return "" if arguments is None else json.encode(arguments).decode()
            case ModelCall(thread=thread, model=model):
                return f"{thread} thread, {model or 'unknown model'}"
            case hook:
                return hook.output or hook.stderr

    def list_searchable_texts(self) -> list[str]:
        """Return the names, inputs and outputs of the subject. A wait or a request has none."""
        if self.kind == "wait":
            return []
        match self.subject:
            case ToolCall() as call:
                arguments = json.encode(call.input).decode() if call.input else ""
                return [call.name, call.summary, arguments, call.result or ""]
            case HookCall(output=output, stderr=stderr):
                return [self.name, output, stderr]
            case McpCall(result=result, tool=tool):
                return [self.name, self.summary, result or ""] if tool else []
            case Process() as process:
                return [process.get_text("stdout"), process.get_text("stderr")]
            case Message(text=text) | Injection(text=text):
                return [text]
            case ModelCall():
                return []


class Step(Struct):
    """The projection of a span that `show` prints. The field names are keys of `show --json`."""

    kind: str
    name: str
    text: str
    status: str | None
    """The error status, or None on success."""
    duration_ms: float | None
    phase: Phase | None
    at_ms: float | None
    """The offset from the start of the run."""


class Timeline:
    """The spans of `run`. `phases` and `spans` include a span of `commands` only if it is a context command."""

    def __init__(self, run: Replay) -> None:
        self.run = run
        self.commands = list(_iter_command_spans(run))
        self.phases = {phase: _build_phase_spans(run, phase, self.commands) for phase in run.phases}
        self.spans = [span for spans in self.phases.values() for span in spans]

    @cached_property
    def phase_bounds(self) -> dict[Phase, tuple[int, int]]:
        """The start and end timestamps of each phase that has any."""
        bounds = {}
        for phase, spans in self.phases.items():
            if starts := [span.start for span in spans if span.start]:
                ends = (span.end or 0 for span in spans)
                times = (event.time for event in self.run.events if event.phase == phase and event.source == "client")
                bounds[phase] = min(starts), max([*starts, *ends, *times])
        return bounds

    @cached_property
    def start_time(self) -> int:
        """The timestamp of the run's header, or of its first span if that is earlier, as in an imported run."""
        starts = (span.start for span in (*self.spans, *self.commands))
        return min(filter(None, (self.run.events[0].time, *starts)), default=0)

    @cached_property
    def first_phase_time(self) -> int:
        """The timestamp at which the first phase started, after checkout and installation."""
        return min((start for start, _ in self.phase_bounds.values()), default=self.start_time)

    @cached_property
    def conversation(self) -> list[Span]:
        """The prompts, replies, tool calls and injections, in conversation order."""
        conversation = []
        for spans in self.phases.values():
            entries = (span for span in spans if span.kind in ("prompt", "reply", "tool", "injected"))
            conversation += sorted(entries, key=attrgetter("order"))
        return conversation

    def get_offset_ms(self, timestamp: int | None) -> float | None:
        """Return the time from `start_time` to `timestamp`, or None if `timestamp` was not recorded."""
        return (timestamp - self.start_time) / 1000 if timestamp else None

    def find_span(self, key: str) -> Span | None:
        return next((span for span in self.spans if span.key == key), None)

    def find_fact_source(self, provenance: Provenance) -> Span | None:
        """Return the span that first delivered the fact of `provenance` to the model, or None."""
        if not provenance.delivered:
            return None
        scenario = self.run.scenario
        facts = scenario.forbidden_facts if provenance.forbidden else scenario.expected_facts
        patterns = [pattern for fact in facts if fact.id == provenance.fact for pattern in fact.match_any]
        for span in self.phases.get("continuation", ()):
            match span.subject:
                case Message(text=text) if span.kind == provenance.channel == "prompt" and find(text, patterns):
                    return span
                case Injection(origin=origin, channel=provenance.channel) if origin == provenance.origin:
                    return span
                case ToolCall(id=provenance.origin) if span.kind == "tool":
                    return span
        return None

    def redact_text(self, text: str) -> str:
        return redact_canaries(text, self.run.scenario.canaries)

    def list_steps(self) -> list[Step]:
        """Return the steps of the main conversation, the tool calls, the hooks and the commands.

        They are sorted by time if all have one, and otherwise in conversation order with the commands last.
        """
        injected_texts = {
            (span.phase, span.subject.origin): span.subject.text
            for span in self.spans
            if isinstance(span.subject, Injection)
        }
        spans = []
        for phase_spans in self.phases.values():
            spans += sorted(filter(_is_conversation_step, phase_spans), key=attrgetter("order"))
        spans += self.commands
        if all(span.start for span in spans):
            spans.sort(key=attrgetter("start", "order"))
        return [self._create_step(span, injected_texts) for span in spans]

    def _create_step(self, span: Span, injected_texts: dict[tuple[Phase | None, str], str]) -> Step:
        step = Step(
            kind=span.kind,
            name=span.name,
            text=span.summary,
            status=span.error_status,
            duration_ms=span.duration_ms,
            phase=span.phase,
            at_ms=self.get_offset_ms(span.start),
        )
        match span.subject:
            case Message():
                step.name = ""
                step.duration_ms = None
            case Injection():
                step = Step("memory", "", step.text, None, None, step.phase, step.at_ms)
            case ToolCall(kind="mcp"):
                step.kind = "mcp"
            case HookCall(origin=origin) if (span.phase, origin) in injected_texts:
                step.text = f"injected: {injected_texts[span.phase, origin]}"
            case HookCall(stderr=stderr):
                step.text = _get_last_line(stderr) if span.error_status else ""
            case Process() as process:
                step.kind = process.start.role
                step.name = process.start.name
                if span.error_status:
                    step.text = _get_last_line(process.get_text("stderr")) or step.text
        step.text = format_one_line(self.redact_text(step.text), _MAX_STEP_TEXT_LENGTH)
        return step


def _is_conversation_step(span: Span) -> bool:
    """Return whether `show` lists `span`. It omits spans that would repeat another step, and subagents' messages."""
    match span.subject:
        case Message(agent=agent):
            return agent is None and span.kind != "wait"
        case Injection(channel=channel):
            return channel == "memory"
    return span.kind in ("tool", "hook")


def _get_last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _iter_command_spans(run: Replay) -> Iterator[Span]:
    """Yield the context, validator and state commands of `run`, and any other command or MCP server that failed."""
    servers = group_processes(event for event in run.events if event.source == "mcp")
    for index, process in enumerate((*run.commands, *servers)):
        role, result = process.start.role, process.exit
        # Clients stop their servers with a signal, which is not a failure.
        if role == "server" and not result.error and not 0 < (result.exit_code or 0) < SIGNAL_EXIT_CODE_BASE:
            continue
        status = result.describe()
        if status or role in ("context", "validator", "state"):
            lane: Lane | None = "startup" if role == "context" else None
            phase, start = process.start_event.phase, process.start_event.time
            end = _compute_end(start, result.duration_ms)
            yield Span(phase, "command", index, lane, f"{role.capitalize()} command", process, start, end, status)


def _build_phase_spans(run: Replay, phase: Phase, commands: list[Span]) -> list[Span]:
    """Return the spans of `phase`, sorted by start if all have one, else in conversation order."""
    trajectory = run.phases[phase]
    stdout_times = [
        event.time
        for event in run.events
        if event.kind == "stdout" and event.source == "client" and event.phase == phase and event.time
    ]
    spans = [
        *_iter_message_spans(phase, trajectory, stdout_times),
        *_iter_tool_spans(phase, trajectory),
        *_iter_addon_spans(phase, trajectory),
        *(span for span in commands if span.lane and span.phase == phase),
    ]
    if trajectory.model_calls is None:
        spans += _build_wait_spans(phase, spans)
    else:
        spans += _iter_request_spans(phase, trajectory.model_calls)
    return sorted(spans, key=attrgetter("start" if all(span.start for span in spans) else "order"))


def _iter_message_spans(phase: Phase, trajectory: Trajectory, stdout_times: list[int]) -> Iterator[Span]:
    prompts = [message for message in trajectory.messages if message.role == "user"]
    replies = [message for message in trajectory.messages if message.role == "assistant"]
    for index, prompt in enumerate(prompts):
        if prompt.agent:
            yield Span(
                phase, "prompt", index, None, "Subagent's task", prompt, prompt.time, prompt.time, order=prompt.order
            )
            continue
        end = prompt.time
        # Start-up lasts until the client's next output line, unless the client prints only its answer.
        if prompt.time and stdout_times and trajectory.tool_calls is not None:
            end = next((time for time in stdout_times if time >= prompt.time), None)
        yield Span(phase, "prompt", index, "startup", "Prompt", prompt, prompt.time, end, order=prompt.order)
    for index, reply in enumerate(replies):
        name = "Subagent's reply" if reply.agent else "Reply"
        yield Span(phase, "reply", index, None, name, reply, reply.time, reply.time, order=reply.order)


def _iter_tool_spans(phase: Phase, trajectory: Trajectory) -> Iterator[Span]:
    for index, call in enumerate(trajectory.tool_calls or ()):
        lane: Lane = "subagents" if call.agent or call.kind == "delegate" else "tools"
        yield Span(phase, "tool", index, lane, call.name, call, call.start, call.end, call.error_status, call.order)


def _iter_addon_spans(phase: Phase, trajectory: Trajectory) -> Iterator[Span]:
    for index, hook in enumerate(trajectory.hooks or ()):
        end = _compute_end(hook.start, hook.duration_ms)
        status = Exit(exit_code=hook.exit_code, timed_out=hook.timed_out).describe()
        yield Span(phase, "hook", index, "hooks", hook.name, hook, hook.start, end, status)
    for index, call in enumerate(trajectory.mcp_calls or ()):
        name = f"{call.server} {call.tool or call.method}"
        end = _compute_end(call.start, call.duration_ms)
        yield Span(phase, "mcp", index, "mcp", name, call, call.start, end, "failed" if call.failed else None)
    hook_names = {hook.origin: hook.name for hook in trajectory.hooks or ()}
    for index, injection in enumerate(trajectory.injections or ()):
        name, time = _describe_injection(injection, hook_names), injection.time
        status = None if injection.cut_bytes == 0 else "truncated by the client"
        yield Span(phase, "injected", index, None, name, injection, time, time, status, injection.order)


def _describe_injection(injection: Injection, hook_names: dict[str, str]) -> str:
    """Return the source of `injection`. Without a recorded call in `hook_names`, its origin is the event, if known."""
    if injection.channel == "context":
        return "From the context command"
    if injection.channel == "memory":
        return f"From native memory, {injection.origin.rpartition('/')[2]}"
    name = hook_names.get(injection.origin, injection.origin)
    return f"From hook {name}" if name else "From a hook"


def _compute_end(start: int | None, duration_ms: float | None) -> int | None:
    return None if start is None or duration_ms is None else start + round(duration_ms * 1000)


def _iter_request_spans(phase: Phase, calls: list[ModelCall]) -> Iterator[Span]:
    for index, call in enumerate(calls):
        end = _compute_end(call.start, call.duration_ms)
        status = None if call.is_accepted else f"status {call.status or 'unknown'}"
        yield Span(phase, "request", index, "model", f"Request {index + 1}", call, call.start, end, status)


def _build_wait_spans(phase: Phase, spans: list[Span]) -> list[Span]:
    """Return one span of the model lane per output of the main agent in `spans`: a reply or a tool call.

    A request's start is unknown without traffic, so a wait starts at the latest end or output before its output.
    """
    outputs = [span for span in spans if span.kind in ("reply", "tool") and not getattr(span.subject, "agent", None)]
    # Outputs with the same timestamp share one wait, whose subject is the first of them.
    outputs_by_time = {span.start: span for span in reversed(outputs) if span.start}
    drawn_spans = [(span.start, span) for span in spans if span.start and span.lane]
    ends = sorted(span.end for start, span in drawn_spans if span.end and (span.end > start or span.kind == "prompt"))
    # An MCP request that may go unanswered does not block the client.
    unfinished_starts = sorted(
        start for start, span in drawn_spans if span.end is None and (span.kind != "mcp" or span.error_status)
    )
    waits: list[Span] = []
    previous_time = 0
    for time, output in sorted(outputs_by_time.items()):
        end_count = bisect_right(ends, time)
        start = max(previous_time, ends[end_count - 1]) if end_count else previous_time
        # A span with no end, such as a killed hook, took an unknown part of this interval.
        has_unfinished = bisect_left(unfinished_starts, previous_time) != bisect_left(unfinished_starts, time)
        if start and not has_unfinished:
            waits.append(Span(phase, "wait", len(waits), "model", "Model", output.subject, start, time))
        else:
            waits.append(Span(phase, "wait", len(waits), "model", "Model", output.subject, time, None))
        previous_time = time
    for output in outputs:
        if output.kind == "reply" and not output.start:  # Makes the lane's total unknown or a lower bound.
            waits.append(Span(phase, "wait", len(waits), "model", "Model", output.subject, None, None))
    return waits
