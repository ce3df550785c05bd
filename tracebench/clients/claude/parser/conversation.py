"""Messages, tool calls and model requests, which have the same schema in the stream and in session files."""

import math

from msgspec import Struct
from msgspec.structs import replace

from tracebench.clients.claude.parser.schema import ApiMessage, ContentBlock, Usage
from tracebench.jsonl import as_string, extract_text, to_json_text
from tracebench.parsers.base import ToolTable, create_tool_call
from tracebench.tokens import UNKNOWN_TOKENS, sum_tokens
from tracebench.trajectory import Message, Tokens, ToolCall

SYNTHETIC_MODEL = "<synthetic>"
"""The `model` of a message that the client generated itself, such as an API error."""

TOOLS: ToolTable = {
    "Read": ("read", "file_path"),
    "Edit": ("edit", "file_path"),
    "MultiEdit": ("edit", "file_path"),
    "Write": ("edit", "file_path"),
    "NotebookEdit": ("edit", "notebook_path"),
    "Grep": ("search", "pattern"),
    "Glob": ("search", "pattern"),
    "WebSearch": ("search", "query"),
    "WebFetch": ("other", "url"),
    "ToolSearch": ("other", "query"),
    "Skill": ("other", "skill"),
    "Bash": ("shell", "command"),
    "Agent": ("delegate", "description"),
    "Task": ("delegate", "description"),
    "Workflow": ("delegate", "name"),
}
_TOOLS_WITH_MODEL_REQUESTS = ("WebFetch", "WebSearch")
# Lower bounds for the output tokens of a content block.
_MAX_BYTES_PER_TOKEN = 6
_MIN_TEXT_TOKENS = 1
_MIN_TOOL_USE_TOKENS = 30


class Request(Struct, gc=False):
    usage: Usage | None
    agent: str | None
    order: int
    is_streamed: bool = False
    """Its `message_start` event is in the stream, so `usage` includes every count that the API sent."""
    has_stop_reason: bool = False
    """Without partial messages, the stream has a stop reason only for a non-streaming response."""
    is_aborted: bool = False
    has_updated_output: bool = False
    """A later line replaced the `output_tokens` of the first."""
    blocks: list[ContentBlock] = []
    is_followed_by_input: bool = False
    """A user line of the same agent followed its last line."""

    @property
    def has_placeholder_output(self) -> bool:
        """Whether `output_tokens` is the count from the start of the response, which some versions never update.

        Those versions also omit the stop reason from lines with the final count, so the content has to decide.
        """
        if self.has_stop_reason or self.has_updated_output:
            return False
        return (self.to_tokens().output_tokens or 0) < sum(map(_compute_min_tokens, self.blocks))

    @property
    def has_advisor(self) -> bool:
        return any(block.type == "server_tool_use" and block.name == "advisor" for block in self.blocks)

    @property
    def has_side_usage(self) -> bool:
        return self.has_advisor or bool(self.usage and self.usage.has_side_iterations)

    def to_final_tokens(self) -> Tokens:
        """Return the usage in the conversation, with an unknown output count in place of a placeholder."""
        tokens = self.to_tokens()
        return replace(tokens, output_tokens=None, total=None) if self.has_placeholder_output else tokens

    def to_all_model_tokens(self) -> Tokens:
        """Return the final usage, including that of an advisor or a server-side compaction."""
        if self.usage and self.usage.has_side_iterations:
            return sum_tokens(iteration.to_tokens() for iteration in self.usage.iterations or ())
        return UNKNOWN_TOKENS if self.has_advisor else self.to_final_tokens()

    def to_tokens(self) -> Tokens:
        return self.usage.to_tokens() if self.usage else UNKNOWN_TOKENS


def _compute_min_tokens(block: ContentBlock) -> float:
    """Return a lower bound for the output tokens of `block`, or infinity if its content is hidden."""
    if block.input is not None:
        return _MIN_TOOL_USE_TOKENS + len(to_json_text(block.input).encode()) / _MAX_BYTES_PER_TOKEN
    text = block.text or as_string(block.thinking)
    if not text:
        return math.inf if block.type.endswith("thinking") else 0
    return _MIN_TEXT_TOKENS + len(text.encode()) / _MAX_BYTES_PER_TOKEN


def _have_different_inputs(first: Usage | None, second: Usage | None) -> bool:
    """Return whether `first` and `second` both count input tokens, and their counts differ."""
    if first is None or second is None:
        return False
    counts = [
        (usage.input_tokens, usage.cache_creation_input_tokens or 0, usage.cache_read_input_tokens or 0)
        for usage in (first, second)
    ]
    return counts[0] != counts[1] and all(map(any, counts))


class Conversation:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.calls: dict[str, ToolCall] = {}
        self.requests: dict[str | int, Request] = {}
        """By response id or, for a missing or reused id, by the order of the first line."""
        self._last_request_by_agent: dict[str | None, tuple[str | None, Request]] = {}
        self._last_call_by_id: dict[str, tuple[Request, ToolCall]] = {}
        self._seen_texts: set[tuple[int, str]] = set()

    @property
    def has_tool_model_requests(self) -> bool:
        """Whether a tool ran that sends its own model requests, which no line records."""
        return any(call.name in _TOOLS_WITH_MODEL_REQUESTS and not call.refused for call in self.calls.values())

    def add_assistant_message(self, message: ApiMessage, agent: str | None, order: int, time: int | None) -> Request:
        """Add the text and tool calls of `message`, and return its request.

        The client writes one line per content block of a response, each with the response's id and usage.
        """
        request = self.find_request(message, agent)
        if request is None:
            request = self.add_request(message.id, Request(message.usage, agent, order))
        elif message.usage and not request.is_streamed:
            if request.usage and request.usage.output_tokens != message.usage.output_tokens:
                request.has_updated_output = True
            request.usage = message.usage
        request.is_followed_by_input = False
        if message.stop_reason is not None:
            request.has_stop_reason = True
        for block in message.blocks:
            if block.type == "tool_use":
                if not self._add_call(block, request, order, time):
                    continue
            elif block.text:
                if (request.order, block.text) in self._seen_texts:
                    continue
                self._seen_texts.add((request.order, block.text))
                self.messages.append(Message(role="assistant", text=block.text, time=time, agent=agent, order=order))
            request.blocks.append(block)
        return request

    def find_request(self, message: ApiMessage, agent: str | None) -> Request | None:
        """Return the request that `message` continues or repeats, or None if it starts one.

        The id alone does not decide it, because some gateways give every response the same one.
        """
        if not message.id:
            return None
        last_id, request = self._last_request_by_agent.get(agent, (None, None))
        if request and last_id == message.id:
            is_new = request.is_followed_by_input and _have_different_inputs(request.usage, message.usage)
            return None if is_new else request
        request = self.requests.get(message.id)
        return None if request and _have_different_inputs(request.usage, message.usage) else request

    def add_request(self, message_id: str | None, request: Request) -> Request:
        self.requests[message_id if message_id and message_id not in self.requests else request.order] = request
        self._last_request_by_agent[request.agent] = message_id, request
        return request

    def _add_call(self, block: ContentBlock, request: Request, order: int, time: int | None) -> bool:
        """Add the tool call `block` of `request`. Return False if it repeats one, which a reused id alone does not."""
        previous_request, previous_call = self._last_call_by_id.get(block.id, (None, None))
        if block.id and previous_call and (previous_request is request or previous_call.result is None):
            return False
        call_id = block.id if block.id and not previous_call else f"line-{order}-{len(self.calls)}"
        call = create_tool_call(TOOLS, call_id, block.name, block.input, order, time, request.agent)
        self.calls[call_id] = call
        self._last_call_by_id[block.id or call_id] = request, call
        return True

    def find_call(self, call_id: object) -> ToolCall | None:
        """Return the last tool call to which the client gave `call_id`."""
        return self._last_call_by_id.get(call_id, (None, None))[1] if isinstance(call_id, str) else None

    def add_user_message(
        self, message: ApiMessage, agent: str | None, order: int, time: int | None, *, is_synthetic: bool
    ) -> None:
        """Add the tool results of `message`, and also its text unless the client generated it (`is_synthetic`)."""
        if agent in self._last_request_by_agent:
            self._last_request_by_agent[agent][1].is_followed_by_input = True
        for block in message.blocks:
            if call := self.find_call(block.tool_use_id):
                call.result = extract_text(block.content)
                call.failed = block.is_error is True
                call.end = time
            elif block.text and not is_synthetic:
                self.messages.append(Message(role="user", text=block.text, time=time, agent=agent, order=order))

    def mark_refused(self, call_id: object) -> None:
        if call := self.find_call(call_id):
            call.refused = True
