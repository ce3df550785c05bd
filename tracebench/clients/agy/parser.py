"""The parser of Antigravity CLI's stream.

A result has the cumulative usage of its conversation, and a step has the usage of one request.
"""

import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from tracebench.jsonl import (
    JsonStruct,
    LineDecoder,
    ParseCounts,
    Unvalidated,
    as_list,
    as_string,
    decode_json,
    get_nested,
    limit_depth,
    sanitize_json,
    to_json_text,
)
from tracebench.log.events import Event
from tracebench.parsers.base import (
    CaptureFormat,
    Parser,
    ParserInput,
    ToolTable,
    create_tool_call,
    find_last_reply,
    set_failure,
)
from tracebench.parsers.hooks import decode_hook_reply
from tracebench.tokens import (
    NOT_APPLICABLE,
    UNKNOWN_TOKENS,
    GoogleUsage,
    as_amount,
    create_tokens,
    replace_zero_with_unknown,
    subtract_tokens,
    sum_if_known,
    sum_tokens,
)
from tracebench.trajectory import HookCall, Message, Tokens, ToolCall, Trajectory

_TOOLS: ToolTable = {
    "run_command": ("shell", "CommandLine"),
    "view_file": ("read", "AbsolutePath"),
    "read_file": ("read", "Path"),
    "edit_file": ("edit", "Path"),
    "write_file": ("edit", "Path"),
    "list_dir": ("other", "DirectoryPath"),
    "find_by_name": ("search", "Pattern"),
    "grep_search": ("search", "Query"),
    "write_to_file": ("edit", "TargetFile"),
    "replace_file_content": ("edit", "TargetFile"),
    "multi_replace_file_content": ("edit", "TargetFile"),
    "subagent": ("delegate", ""),
}
# The name of the path parameter differs between versions.
_PATH_KEYS = ("Path", "AbsolutePath", "TargetFile")
# Some versions report success after their own timeout, and print this only on stderr.
_TIMEOUT_PREFIX = b"[agy] print timeout after"
_RESULT_KEYS = {"conversation_id", "status", "response"}
_REFUSED_CALL = re.compile(r"denied|blocked|rejected", re.IGNORECASE)


class _Usage(GoogleUsage, rename=None):
    input_tokens: Unvalidated = None
    cache_read_tokens: Unvalidated = None
    output_tokens: Unvalidated = None

    def to_tokens(self) -> Tokens:
        if self.input_tokens is None:
            return self.convert_google_usage()
        return create_tokens(self.input_tokens, NOT_APPLICABLE, self.cache_read_tokens, self.output_tokens)


class _Step(JsonStruct):
    conversation_id: str | None = None
    step_index: int | None = None
    state: Unvalidated = None
    step_type: str = ""
    text_delta: str = ""
    usage: _Usage | None = None
    tool_name: str = ""
    tool_info: Unvalidated = None
    subagent_info: Unvalidated = None


class _TurnResult(JsonStruct):
    conversation_id: str | None = None
    status: Unvalidated = None
    response: Unvalidated = None
    error: Unvalidated = None
    finished_reason: Unvalidated = None
    denied_actions: Unvalidated = None
    duration_seconds: Unvalidated = None
    num_turns: Unvalidated = None
    usage: _Usage | None = None


class _Event(JsonStruct, tag_field="event"):
    pass


class _Init(_Event, tag="init"):
    conversation_id: str | None = None
    init: Unvalidated = None


class _StepUpdate(_Event, tag="step_update"):
    step_update: _Step


class _Result(_Event, tag="result"):
    result: _TurnResult


_DECODER: LineDecoder[_Init | _StepUpdate | _Result] = LineDecoder(_Init | _StepUpdate | _Result)


class _Conversation(Struct):
    """The part of a conversation that the stream contains."""

    first_step_index: int | None = None
    tokens_by_step: dict[int, Tokens] = {}
    first_result: _TurnResult | None = None
    first_turn_tokens: Tokens = UNKNOWN_TOKENS
    """The sum over the steps before `first_result`."""
    last_result: _TurnResult | None = None
    """None while a turn is in progress."""

    @property
    def starts_in_stream(self) -> bool:
        if self.first_step_index == 0:
            return True
        if self.first_result and self.first_result.num_turns is not None:
            return self.first_result.num_turns in (0, 1)
        return self.first_step_index is None

    def compute_tokens(self) -> Tokens:
        if self.last_result is None or self.first_result is None:
            return UNKNOWN_TOKENS
        cumulative_tokens = _get_cumulative_tokens(self.last_result)
        if self.starts_in_stream:
            return cumulative_tokens
        later_turn_tokens = subtract_tokens(cumulative_tokens, _get_cumulative_tokens(self.first_result))
        return sum_tokens((self.first_turn_tokens, later_turn_tokens))

    def get_duration_ms(self) -> float | None:
        seconds = as_amount(self.last_result.duration_seconds) if self.last_result and self.starts_in_stream else None
        return round(seconds * 1000, 3) if seconds else None


def _get_cumulative_tokens(result: _TurnResult) -> Tokens:
    # The client reports zeros after an authentication failure, an exhausted quota or a timeout.
    return replace_zero_with_unknown(result.usage.to_tokens()) if result.usage else UNKNOWN_TOKENS


class _Stream:
    def __init__(self, events: list[Event], counts: ParseCounts) -> None:
        self.trajectory = Trajectory(provider="agy")
        self.conversations: dict[str | None, _Conversation] = {}
        self.calls: dict[str, ToolCall] = {}
        self.result: _TurnResult | None = None
        self.turn_start_order = 0
        self._replies: dict[str, Message] = {}
        for order, time, line in _DECODER.decode_stream(events, counts):
            if isinstance(line, _Result):
                self._handle_result(line.result)
                continue
            if self.result:
                self.result = None
                self.turn_start_order = order
            if isinstance(line, _StepUpdate):
                self._handle_step(line.step_update, order, time)
            else:
                self._select_conversation(line.conversation_id).last_result = None
                self.trajectory.cwd = as_string(get_nested(line.init, "cwd"))
                self.trajectory.model = as_string(get_nested(line.init, "model"))

    def _select_conversation(self, conversation_id: str | None) -> _Conversation:
        """Make `conversation_id` current, unless it is None, and return the current conversation."""
        self.trajectory.session_id = conversation_id or self.trajectory.session_id
        return self.conversations.setdefault(self.trajectory.session_id, _Conversation())

    def _handle_result(self, result: _TurnResult) -> None:
        conversation = self._select_conversation(result.conversation_id)
        self.result = conversation.last_result = result
        if conversation.first_result is None:
            conversation.first_result = result
            conversation.first_turn_tokens = sum_tokens(conversation.tokens_by_step.values(), default=UNKNOWN_TOKENS)
        # The step of a denied command has the state DONE and no output.
        if any(get_nested(denial, "action") == "command" for denial in as_list(result.denied_actions)):
            for call in self.calls.values():
                call.refused |= call.kind == "shell" and call.order >= self.turn_start_order and not call.result

    def _handle_step(self, step: _Step, order: int, time: int | None) -> None:
        conversation = self._select_conversation(step.conversation_id)
        index = -order - 1 if step.step_index is None else step.step_index
        step_id = f"{len(self.conversations)}:{index}"
        conversation.last_result = None
        if conversation.first_step_index is None:
            conversation.first_step_index = step.step_index
        if step.usage:
            conversation.tokens_by_step[index] = step.usage.to_tokens()
        if step.step_type == "agent_response" and step.text_delta:
            if step_id not in self._replies:
                self._replies[step_id] = Message(role="assistant", text="", time=time, order=order)
                self.trajectory.messages.append(self._replies[step_id])
            self._replies[step_id].text += step.text_delta
        elif step.step_type in ("tool", "subagent"):
            if step_id not in self.calls:
                self.calls[step_id] = _convert_step(step, step_id, order, time)
            if step.state != "ACTIVE":
                _set_result(self.calls[step_id], step, time)


def _convert_step(step: _Step, call_id: str, order: int, time: int | None) -> ToolCall:
    if step.step_type == "subagent":
        return create_tool_call(_TOOLS, call_id, "subagent", step.subagent_info, order, time)
    name = step.tool_name or as_string(get_nested(step.tool_info, "name")) or ""
    arguments = get_nested(step.tool_info, "parameters")
    call = create_tool_call(_TOOLS, call_id, name, arguments, order, time)
    if call.kind in ("read", "edit") and call.target is None:
        call.target = next(filter(None, (as_string(get_nested(arguments, key)) for key in _PATH_KEYS)), None)
    if name == "call_mcp_tool":
        call.kind = "mcp"
        call.server = as_string(get_nested(arguments, "ServerName"))
        call.tool = as_string(get_nested(arguments, "ToolName"))
        call.input = limit_depth(get_nested(arguments, "Arguments"))
    return call


def _set_result(call: ToolCall, step: _Step, time: int | None) -> None:
    error = get_nested(step.tool_info, "error")
    output = get_nested(step.tool_info, "output")
    call.result = as_string(get_nested(error, "message")) or (None if output is None else to_json_text(output))
    call.failed = step.state == "ERROR" or bool(error)
    call.refused = call.failed and bool(_REFUSED_CALL.search(to_json_text(error)))
    call.end = time


def _wrap_bare_result(event: Event) -> Event:
    """Return `event`, as a `result` line if it is that line's payload alone, as `--output-format json` prints it."""
    if event.data.startswith(b'{"event"'):
        return event
    line = decode_json(event.data, dict[str, Unvalidated]) or {}
    if "event" in line or not line.keys() >= _RESULT_KEYS:
        return event
    return replace(event, data=b'{"event":"result","result":%b}' % sanitize_json(event.data))


def _parse_phase(phase: ParserInput) -> Trajectory:
    events = list(map(_wrap_bare_result, phase.stream))
    stream = _Stream(events, phase.counts)
    trajectory = stream.trajectory
    if events == phase.stream:  # A result alone says nothing about tool calls.
        trajectory.tool_calls = list(stream.calls.values())
    conversations = stream.conversations.values()
    tokens = sum_tokens((conversation.compute_tokens() for conversation in conversations), default=UNKNOWN_TOKENS)
    step_usage = (usage for conversation in conversations for usage in conversation.tokens_by_step.values())
    if not any(call.kind == "delegate" for call in stream.calls.values()):
        trajectory.parent_tokens = trajectory.all_model_tokens = tokens
    elif tokens == sum_tokens(step_usage):
        # Whether results include subagent usage is undocumented, but here they equal the parent's steps.
        trajectory.parent_tokens = tokens
    if conversations:
        trajectory.duration_ms = sum_if_known(conversation.get_duration_ms() for conversation in conversations)
    if stream.result:
        # An imported capture can have stderr merged into its stream.
        events = (
            phase.client_processes[-1].traffic if phase.client_processes else phase.stream[stream.turn_start_order :]
        )
        timed_out = any(event.data.startswith(_TIMEOUT_PREFIX) for event in events)
        _add_outcome(stream, stream.result, timed_out=timed_out)
    return trajectory


def _is_recovered_tool_error(stream: _Stream, result: _TurnResult) -> bool:
    """Return whether the error of `result` is that of a tool call, after which the model went on to answer."""
    error = as_string(result.error)
    calls = [call for call in stream.calls.values() if call.order >= stream.turn_start_order]
    is_tool_error = error and any(call.failed and call.result and call.result in error for call in calls)
    return bool(is_tool_error and find_last_reply(stream.trajectory.messages, calls[-1].order))


def _add_outcome(stream: _Stream, result: _TurnResult, *, timed_out: bool) -> None:
    trajectory = stream.trajectory
    if timed_out or result.finished_reason == "print_timeout":
        set_failure(trajectory, "agy reached its own print timeout.", "limit")
    elif not result.finished_reason and (result.status == "SUCCESS" or _is_recovered_tool_error(stream, result)):
        trajectory.completed = True
        trajectory.answer = as_string(result.response)
        if not (trajectory.answer or "").strip():
            trajectory.answer = find_last_reply(trajectory.messages, stream.turn_start_order - 1) or trajectory.answer
    else:
        detail = as_string(result.error) or as_string(result.finished_reason) or to_json_text(result.status)
        is_blocked = result.status == "CANCELED" and not result.finished_reason
        set_failure(trajectory, detail, "blocked" if is_blocked else None)


def _detect_format(line: dict[str, Unvalidated]) -> CaptureFormat | None:
    is_match = line.get("event") in ("init", "step_update", "result") or line.keys() >= _RESULT_KEYS
    return CaptureFormat(client="agy") if is_match else None


def _get_hook_context(call: HookCall) -> Iterator[str]:
    reply = decode_hook_reply(call)
    if call.event in ("PreInvocation", "PostInvocation", "SessionStart"):
        for step in as_list(get_nested(reply, "injectSteps")):
            yield as_string(get_nested(step, "ephemeralMessage")) or ""
            yield as_string(get_nested(step, "userMessage")) or ""
            yield as_string(get_nested(step, "systemMessage", "systemMessage")) or ""
    elif call.event == "Stop" and get_nested(reply, "decision") == "continue":
        yield as_string(get_nested(reply, "reason")) or ""


PARSER = Parser(
    parse_phase=_parse_phase, detect=_detect_format, get_hook_context=_get_hook_context, start_events=("PreInvocation",)
)
