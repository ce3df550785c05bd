"""Client-independent types for one phase, and the metric contract.

`None` means unknown. Times are microseconds since the Unix epoch, as in the log.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct, field, json
from msgspec.structs import replace

from tracebench.text import iter_strings

ToolKind = Literal["read", "edit", "search", "shell", "mcp", "delegate", "other"]
Failure = Literal["limit", "authentication", "quota", "blocked", "error"]

CostBasis = Literal["client", "price_table"]
PartRole = Literal["system", "user", "assistant"]
PartKind = Literal["text", "tool_definition", "tool_call", "tool_result", "reasoning", "parameter", "other"]
Thread = Literal["main", "subagent", "side", "addon", "unknown"]
"""`side` is any other request of the client, such as a summary. `unknown` is from an unidentified process."""


class Tokens(Struct, frozen=True):
    input_tokens: int | None = None
    """Uncached input tokens, for every provider."""
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    output_tokens: int | None = None
    """Includes reasoning tokens."""
    total: int | None = None
    """None unless every component that the provider reports is known."""


class Message(Struct, kw_only=True):
    role: Literal["user", "assistant"]
    text: str
    time: int | None = None
    agent: str | None = None
    """The id of the subagent, or None in the main conversation."""
    order: int = 0
    """The sort key that puts messages, tool calls and injections in conversation order."""


class ToolCall(Struct, kw_only=True, gc=False):
    id: str
    name: str
    """The client's name for the tool."""
    kind: ToolKind
    input: Any = None
    """None if the client does not report it."""
    target: str | None = None
    """The path, query or command in `input`."""
    paths: tuple[str, ...] = ()
    """Every file of a multi-file edit. The first is `target`."""
    server: str | None = None
    tool: str | None = None
    """For an MCP call, the server's name for the tool."""
    result: str | None = None
    """The result text that the model received."""
    failed: bool = False
    refused: bool = False
    agent: str | None = None
    subagent: str | None = None
    """For a delegation, the `agent` of the subagent that it started, if known."""
    start: int | None = None
    end: int | None = None
    order: int = 0
    line_indices: tuple[int, ...] = ()
    """The lines of the client's output that report the call, if `id` does not occur in them."""

    @property
    def input_text(self) -> str:
        """The command of a shell call, or the strings in the input of any other, one per line."""
        if self.kind == "shell" and self.target:
            return self.target
        return "\n".join(dict.fromkeys(iter_strings([self.target, self.input])))

    @property
    def summary(self) -> str:
        """`target` if there is one, else `input` as JSON."""
        if self.target:
            return self.target
        return "" if self.input is None else json.encode(self.input).decode()

    @property
    def duration_ms(self) -> float | None:
        return (self.end - self.start) / 1000 if self.start and self.end else None

    @property
    def error_status(self) -> str | None:
        if self.refused:
            return "refused"
        return "failed" if self.failed else None


class HookCall(Struct, kw_only=True):
    origin: str
    name: str
    """The hook's name in the `wiring` event."""
    event: str
    start: int | None = None
    duration_ms: float | None = None
    exit_code: int | None = None
    timed_out: bool = False
    background: bool = False
    retrieves: bool = False
    """True if it ran at the start of a session or prompt, or injected context. Any other call counts as capture."""
    input: str = ""
    output: str = ""
    stderr: str = ""
    tool_call_id: str | None = None


class McpCall(Struct, kw_only=True):
    """One JSON-RPC request and its response."""

    origin: str
    server: str
    method: str
    tool: str | None = None
    arguments: Any = None
    result: str | None = None
    failed: bool = False
    start: int | None = None
    duration_ms: float | None = None
    tool_call_id: str | None = None


class McpServer(Struct, kw_only=True):
    name: str
    connected: bool | None = None
    tools: list[str] | None = None
    start_ms: float | None = None
    """The time from process start to the end of the handshake, summed over all connections."""
    tapped: bool = False


class Injection(Struct, kw_only=True):
    """Text added to the model's input by something other than the user or a tool call."""

    channel: Literal["hook", "context", "memory"]
    origin: str
    """The hook invocation, context command or memory file."""
    text: str
    delivered: str | None = None
    """The fragments of `text` that remained if the client truncated it, joined by newlines."""
    cut_bytes: int | None = 0
    """The bytes lost to truncation. None if `text` exceeded the client's limit and no record shows what remained."""
    time: int | None = None
    order: int = 0

    @property
    def delivered_text(self) -> str:
        return self.text if self.delivered is None else self.delivered


class Part(Struct, frozen=True, cache_hash=True, gc=False):
    """One block, tool definition or parameter of a model request or response. Requests that repeat a part share it."""

    role: PartRole
    kind: PartKind
    data: bytes
    """Its JSON, exactly as the request had it. Empty if it was assembled from the fragments of a response."""
    text: str = ""
    """For a tool call, its arguments."""
    name: str = ""
    """The name of the tool or parameter."""
    call_id: str = ""
    label: str = ""
    """The client's own name for the content, which only Codex sends."""
    is_error: bool = False


class ModelCall(Struct, kw_only=True, dict=True):
    """One request to a model and its response, as the proxy recorded them."""

    origin: str
    thread: Thread = "main"
    agent: str | None = None
    """The id of the subagent."""
    caller: str = "client"
    headers: dict[str, str] = {}
    requested_model: str | None = None
    model: str | None = None
    """The model that the response names, else `requested_model`."""
    status: int | None = None
    start: int | None = None
    first_byte_ms: float | None = None
    duration_ms: float | None = None
    tokens: Tokens = Tokens()
    cost_usd: float | None = None
    request_bytes: int = 0
    """The size of the body as sent. On a WebSocket, that omits the earlier items in `parts`."""
    referenced_bytes: int = 0
    """The size of the earlier items that `previous_response_id` stands for."""
    is_decoded: bool = False
    """Whether the request is in the log and in a known format. If not, it has no `parts`."""
    new_parts: list[Part] = []
    """The input that it was the first to deliver to a conversation, without `Part.data` or the model's own output."""
    response_id: str | None = None
    output: list[Part] = []

    @cached_property
    def parts(self) -> list[Part]:
        """The parameters, then the whole input in reading order. A regrade parses the raw log for it on first use."""
        return self._load_parts() if self.is_decoded else []

    def defer_parts(self, load_parts: Callable[[], list[Part]]) -> None:
        """Make the first use of `parts` call `load_parts`."""
        self._load_parts = load_parts

    # A Struct copies and pickles only its fields, and `parts` is not one.
    def __copy__(self) -> ModelCall:
        call = replace(self)
        call.defer_parts(lambda: self.parts)
        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"parts": self.parts}

    @property
    def is_accepted(self) -> bool:
        """Whether the provider accepted the request, so that the model received its input."""
        return self.status is not None and 200 <= self.status < 300

    @property
    def has_input(self) -> bool:
        """Whether the request was decoded into a prompt, unlike one for an embedding."""
        return any(part.kind != "parameter" for part in self.parts)

    @property
    def is_conversation(self) -> bool:
        return self.thread in ("main", "subagent")

    @property
    def end(self) -> int | None:
        return self.start and self.start + round((self.duration_ms or 0) * 1000)

    def find_part(self, kind: PartKind, name: str | None = None) -> Part | None:
        """Return the first part of `kind` in the request, with `name` if that is given."""
        return next((part for part in self.parts if part.kind == kind and name in (None, part.name)), None)


class LoadedComponents(Struct, kw_only=True):
    """The components that the client reported as loaded."""

    servers: list[str] | None = None
    plugins: list[str] | None = None
    skills: list[str] | None = None


class Trajectory(Struct, kw_only=True):
    provider: str
    completed: bool = False
    answer: str | None = None
    """None unless the last turn completed."""
    failure: Failure | None = None
    """The failure that the client reported. Some clients report a turn as complete although it was `blocked`."""
    failure_detail: str = ""
    session_id: str | None = None
    model: str | None = None
    client_version: str | None = None
    cwd: str | None = None
    parent_tokens: Tokens = Tokens()
    all_model_tokens: Tokens = Tokens()
    subagent_tokens: Tokens | None = None
    addon_tokens: Tokens | None = None
    client_tokens: Tokens | None = None
    """The client's own report, if the other token counts come from `model_calls`."""
    cost_usd: float | None = None
    cost_basis: CostBasis = "client"
    model_calls: list[ModelCall] | None = None
    """None unless the proxy recorded the client's requests."""
    answering_models: list[str] = []
    """The models that answered the main conversation, in order."""
    duration_ms: float | None = None
    api_duration_ms: float | None = None
    first_response_ms: float | None = None
    context_command_ms: float | None = None
    addon_peak_memory_bytes: int | None = None
    messages: list[Message] = []
    tool_calls: list[ToolCall] | None = None
    """None if the recorded output has no information about tool calls."""
    unlisted_tool_calls: int = 0
    """The number of calls that the client counted but that are not in `tool_calls`."""
    hidden_delegations: bool = False
    """True if subagents ran whose starting tool call the client did not report."""
    hooks: list[HookCall] | None = None
    """None if hooks were not recorded."""
    unwatched_hooks: list[str] = []
    """Configured hooks that may have run unrecorded, so `hooks` and `injections` may be incomplete."""
    mcp_calls: list[McpCall] | None = None
    servers: list[McpServer] = []
    injections: list[Injection] | None = None
    loaded: LoadedComponents = field(default_factory=LoadedComponents)
    unknown_events: int = 0
    unparsed_lines: int = 0

    @property
    def has_all_requests(self) -> bool:
        """Whether the client's requests were all recorded and decoded, so that they show what was delivered."""
        calls = self.model_calls
        return calls is not None and all(call.is_decoded for call in calls if call.thread != "addon")

    @property
    def has_all_tool_calls(self) -> bool:
        return self.tool_calls is not None and not self.unlisted_tool_calls

    @property
    def has_all_injections(self) -> bool:
        """Whether `injections` is complete: the requests were recorded, or every hook was."""
        return self.injections is not None and (self.has_all_requests or not self.unwatched_hooks)

    @property
    def tapped_results(self) -> list[str]:
        """The results of successful MCP tool calls as the taps recorded them, before any change by the client."""
        return [call.result for call in self.mcp_calls or () if call.tool and call.result and not call.failed]


class Metrics(Struct, kw_only=True):
    """The metric contract: numbers and tool names, never a prompt, answer, path or tool text."""

    schema_version: int = 1
    provider: str
    parent_tokens: Tokens = Tokens()
    all_model_tokens: Tokens = Tokens()
    subagent_tokens: Tokens | None = None
    addon_tokens: Tokens | None = None
    """The add-on's own model requests. `all_model_tokens` and `cost_usd` include them."""
    token_source: Literal["provider", "client"] | None = None
    model_requests: int | None = None
    tool_calls: int | None = None
    repeated_tool_calls: int | None = None
    retrieved_documents: int | None = None
    hook_events: int | None = None
    hook_latency_ms: float | None = None
    cost_usd: float | None = None
    cost_basis: CostBasis | None = None
    tool_calls_by_name: dict[str, int] | None = None
    local_calls_by_name: dict[str, int] | None = None
    mcp_calls_by_name: dict[str, int] | None = None
    refused_tool_calls: int | None = None
    delegations: int | None = None
    redundant_reads: int | None = None
    duplicate_searches: int | None = None
    injected_context_bytes: int | None = None
    truncated_context_bytes: int | None = None
    """The bytes of injected context that the client truncated."""
    duration_ms: float | None = None
    api_duration_ms: float | None = None
    first_response_ms: float | None = None
    hook_retrieval_ms: float | None = None
    hook_capture_ms: float | None = None
    mcp_start_ms: float | None = None
    mcp_query_ms: float | None = None
    context_command_ms: float | None = None
    addon_peak_memory_bytes: int | None = None
    unknown_events: int | None = None
    unparsed_lines: int | None = None
