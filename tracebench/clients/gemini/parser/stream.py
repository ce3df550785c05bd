"""The schemas and the reader of Gemini CLI's stream."""

from msgspec import field

from tracebench.clients.gemini.parser.session import TOOLS, strip_hook_context
from tracebench.jsonl import (
    JsonStruct,
    LineDecoder,
    ParseCounts,
    TaggedLine,
    Unvalidated,
    as_string,
    get_nested,
    parse_timestamp,
)
from tracebench.log.events import Event
from tracebench.parsers.base import create_tool_call
from tracebench.tokens import NOT_APPLICABLE, create_tokens, subtract_counts
from tracebench.trajectory import Message, Tokens, ToolCall

_REFUSED_ERROR_TYPES = ("policy_violation", "tool_not_registered")


class _TimedLine(TaggedLine):
    timestamp: Unvalidated = None


class _Init(_TimedLine, tag="init"):
    session_id: Unvalidated = None
    model: Unvalidated = None


class _Message(_TimedLine, tag="message"):
    role: str = ""
    content: str = ""


class _ToolUse(_TimedLine, tag="tool_use"):
    tool_id: str = ""
    tool_name: str = ""
    parameters: Unvalidated = None


class _ToolResult(_TimedLine, tag="tool_result"):
    tool_id: str = ""
    status: Unvalidated = None
    output: Unvalidated = None
    error: Unvalidated = None


class _Error(_TimedLine, tag="error"):
    message: Unvalidated = None


class Stats(JsonStruct):
    """The totals of one process. They restart at zero on `--resume`."""

    total_tokens: Unvalidated = None
    input_tokens: Unvalidated = None
    """Includes `cached`."""
    cached: Unvalidated = None
    duration_ms: Unvalidated = None
    tool_calls: Unvalidated = None
    models: dict[str, Unvalidated] = {}

    def to_tokens(self) -> Tokens:
        # The `output_tokens` key omits reasoning tokens, so derive the output from `total_tokens`.
        output = subtract_counts(self.total_tokens, self.input_tokens)
        return create_tokens(subtract_counts(self.input_tokens, self.cached), NOT_APPLICABLE, self.cached, output)


class Result(_TimedLine, tag="result"):
    status: Unvalidated = None
    error: Unvalidated = None
    stats: Stats = field(default_factory=Stats)


_Line = _Init | _Message | _ToolUse | _ToolResult | _Error | Result
_DECODER: LineDecoder[_Line] = LineDecoder(_Line)


class Stream:
    def __init__(self, events: list[Event], counts: ParseCounts) -> None:
        self.inits: list[_Init] = []
        self.results: list[Result | None] = []
        """One per process, or None for a process that printed no result."""
        self.messages: list[Message] = []
        self.calls: dict[str, ToolCall] = {}
        self._reply: Message | None = None
        """The assistant text since the last tool call or error, which further deltas extend."""
        self.last_init_order = -1
        for order, event_time, line in _DECODER.decode_stream(events, counts):
            time = event_time or parse_timestamp(line.timestamp)
            if isinstance(line, _Message) and line.role == "assistant":
                if self._reply is None:
                    self._reply = Message(role="assistant", text="", time=time, order=order)
                    self.messages.append(self._reply)
                self._reply.text += line.content
            elif isinstance(line, Result):
                self.results[-1:] = [line]
            else:
                self._reply = None
                self._handle_other_line(line, order, time)

    def _handle_other_line(self, line: _Line, order: int, time: int | None) -> None:
        if isinstance(line, _Init):
            is_duplicate = self.results and self.results[-1] is None and line == self.inits[-1]
            if not is_duplicate:
                self.inits.append(line)
                self.last_init_order = order
                self.results.append(None)
        elif isinstance(line, _Message):
            self.messages.append(Message(role="user", text=strip_hook_context(line.content), time=time, order=order))
        elif isinstance(line, _ToolUse):
            call_id = line.tool_id or f"line-{order}"
            self.calls.setdefault(
                call_id, create_tool_call(TOOLS, call_id, line.tool_name, line.parameters, order, time)
            )
        elif isinstance(line, _ToolResult) and (call := self.calls.get(line.tool_id)):
            # `output` is the display text, which is empty for a file read.
            call.result = as_string(line.output) or as_string(get_nested(line.error, "message"))
            call.failed = line.status == "error"
            call.refused = get_nested(line.error, "type") in _REFUSED_ERROR_TYPES
            call.end = time
