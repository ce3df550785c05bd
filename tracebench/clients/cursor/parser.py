"""The parser of Cursor CLI's stream.

It resembles Claude Code's, but tool calls have their own line type, and only the result has usage.
"""

from collections.abc import Iterator

from msgspec import field

from tracebench.jsonl import (
    LineDecoder,
    TaggedLine,
    Unvalidated,
    as_list,
    as_string,
    extract_text,
    get_nested,
    limit_depth,
    to_json_text,
)
from tracebench.parsers.base import CaptureFormat, Parser, ParserInput, ToolTable, create_tool_call, set_failure
from tracebench.parsers.hooks import decode_hook_reply, get_additional_context
from tracebench.tokens import (
    UNKNOWN_TOKENS,
    GoogleUsage,
    as_amount,
    create_tokens,
    replace_zero_with_unknown,
    sum_if_known,
    sum_tokens,
)
from tracebench.trajectory import HookCall, Message, Tokens, ToolCall, Trajectory

_TOOLS: ToolTable = {
    "shellToolCall": ("shell", "command"),
    "readToolCall": ("read", "path"),
    "editToolCall": ("edit", "path"),
    "writeToolCall": ("edit", "path"),
    "deleteToolCall": ("edit", "path"),
    "globToolCall": ("search", "globPattern"),
    "grepToolCall": ("search", "pattern"),
    "taskToolCall": ("delegate", "description"),
}
_TOOL_LOOKUP_NAME = "getMcpToolsToolCall"


class _Usage(GoogleUsage):
    input_tokens: Unvalidated = None
    cache_write_tokens: Unvalidated = None
    cache_read_tokens: Unvalidated = None
    output_tokens: Unvalidated = None

    def to_tokens(self) -> Tokens:
        if self.input_tokens is None:
            return self.convert_google_usage()
        return create_tokens(self.input_tokens, self.cache_write_tokens, self.cache_read_tokens, self.output_tokens)


class _System(TaggedLine, tag="system"):
    subtype: Unvalidated = None
    session_id: Unvalidated = None
    cwd: Unvalidated = None
    model: Unvalidated = None


class _User(TaggedLine, tag="user"):
    message: dict[str, Unvalidated] = {}


class _Assistant(TaggedLine, tag="assistant"):
    message: dict[str, Unvalidated] = {}
    timestamp_ms: Unvalidated = None
    model_call_id: Unvalidated = None


class _ToolEvent(TaggedLine, tag="tool_call"):
    subtype: str = ""
    call_id: str = ""
    calls: dict[str, Unvalidated] = field(default_factory=dict, name="tool_call")


class _Result(TaggedLine, tag="result"):
    subtype: Unvalidated = None
    is_error: Unvalidated = None
    result: Unvalidated = None
    duration_ms: Unvalidated = None
    usage: _Usage | None = None
    """The usage of this process only."""


_Line = _System | _User | _Assistant | _ToolEvent | _Result
_DECODER: LineDecoder[_Line] = LineDecoder(_Line, ignored_types="thinking connection retry")


def _parse_phase(phase: ParserInput) -> Trajectory:
    trajectory = Trajectory(provider="cursor")
    calls: dict[str, ToolCall] = {}
    results: list[_Result | None] = []  # One per process, or None for a process that printed no result.
    reply: Message | None = None  # The message that further deltas extend.
    for order, time, line in _DECODER.decode_stream(phase.stream, phase.counts):
        if isinstance(line, _Assistant):
            if reply is None:
                reply = Message(role="assistant", text="", time=time, order=order)
                trajectory.messages.append(reply)
            text = extract_text(line.message.get("content"))
            # With partial output, the client prints deltas and then the complete message.
            is_delta = line.timestamp_ms and not line.model_call_id
            reply.text = reply.text + text if is_delta else text
            # `result` is not the answer: it concatenates every message, narration included, with no separator.
            trajectory.answer = reply.text if reply.text.strip() else trajectory.answer
            if not is_delta:
                reply = None
        elif isinstance(line, _ToolEvent):
            reply = None
            _handle_tool_event(calls, line, order, time)
        elif isinstance(line, _Result):
            results[-1:] = [line]
        elif isinstance(line, _User):
            text = extract_text(line.message.get("content"))
            trajectory.messages.append(Message(role="user", text=text, time=time, order=order))
        elif line.subtype == "init":
            results.append(None)
            trajectory.session_id = as_string(line.session_id)
            trajectory.cwd = as_string(line.cwd)
            trajectory.model = as_string(line.model)
            trajectory.answer = reply = None
    trajectory.tool_calls = list(calls.values())
    _add_results(trajectory, results, has_lost_lines=phase.counts.lost_count > 0)
    if results and not (trajectory.session_id or trajectory.messages or calls):
        trajectory.tool_calls = None  # `--output-format json` prints only the result.
    return trajectory


def _add_results(trajectory: Trajectory, results: list[_Result | None], *, has_lost_lines: bool) -> None:
    if results and (last_result := results[-1]):
        if last_result.subtype == "success" and last_result.is_error is not True:
            trajectory.completed = not has_lost_lines
            if trajectory.answer is None:
                trajectory.answer = as_string(last_result.result)
        else:
            set_failure(trajectory, as_string(last_result.result) or "The turn failed.")
        trajectory.duration_ms = sum_if_known(as_amount(result.duration_ms) if result else None for result in results)
    # Whether `usage` includes subagents is undocumented, so tokens are unknown after a delegation.
    if not any(call.kind == "delegate" for call in trajectory.tool_calls or ()):
        usages = (result.usage.to_tokens() if result and result.usage else UNKNOWN_TOKENS for result in results)
        tokens = replace_zero_with_unknown(sum_tokens(usages, default=UNKNOWN_TOKENS))
        trajectory.parent_tokens = trajectory.all_model_tokens = tokens


def _handle_tool_event(calls: dict[str, ToolCall], line: _ToolEvent, order: int, time: int | None) -> None:
    name = next((key for key in line.calls if key.endswith("ToolCall")), next(iter(line.calls), ""))
    if name == _TOOL_LOOKUP_NAME:
        return
    call_id = line.call_id or f"line-{order}"
    if call_id not in calls:
        arguments = get_nested(line.calls, name, "args")
        if isinstance(arguments, dict):
            arguments.pop("toolCallId", None)  # It is unique, so it would hide repeated calls.
        call = calls[call_id] = create_tool_call(_TOOLS, call_id, name, arguments, order, time)
        if name == "mcpToolCall":
            provider = as_string(get_nested(arguments, "providerIdentifier"))
            call.kind = "mcp"
            call.server = provider or as_string(get_nested(arguments, "serverIdentifier"))
            call.tool = as_string(get_nested(arguments, "toolName"))
            call.input = limit_depth(get_nested(arguments, "args"))
    if line.subtype == "completed" and isinstance(result := get_nested(line.calls, name, "result"), dict):
        call = calls[call_id]
        call.result = _extract_result_text(result.get("success", result))
        call.failed = "success" not in result
        call.refused = "rejected" in result
        call.end = time


def _extract_result_text(result: Unvalidated) -> str:
    texts = [as_string(get_nested(result, key)) for key in ("content", "stdout", "stderr")]
    for block in as_list(get_nested(result, "content")):
        texts.append(as_string(get_nested(block, "text", "text")) or as_string(get_nested(block, "text")))
    return "\n".join(filter(None, texts)) or to_json_text(result)


def _detect_format(line: dict[str, Unvalidated]) -> CaptureFormat | None:
    session_id = as_string(line.get("session_id"))
    if line.get("type") in ("tool_call", "thinking") or get_nested(line, "usage", "inputTokens") is not None:
        return CaptureFormat(client="cursor", session_id=session_id)
    if line.get("subtype") == "init" and "apiKeySource" in line:  # Claude Code's init line also has these keys.
        return CaptureFormat(client="cursor", session_id=session_id, is_tentative=True)
    return None


def _get_hook_context(call: HookCall) -> Iterator[str]:
    # Cursor also runs the hooks of Claude Code's settings, under their event names and with either reply format.
    if call.event in ("sessionStart", "postToolUse", "SessionStart", "PostToolUse"):
        reply = decode_hook_reply(call)
        yield as_string(get_nested(reply, "additional_context")) or get_additional_context(reply)


PARSER = Parser(
    parse_phase=_parse_phase,
    detect=_detect_format,
    get_hook_context=_get_hook_context,
    start_events=("sessionStart", "beforeSubmitPrompt", "SessionStart", "UserPromptSubmit"),
    non_blocking_events=("sessionStart", "sessionEnd", "SessionStart", "SessionEnd"),
)
