"""The JSON schemas of Claude Code's stream lines and session file lines."""

from msgspec import field

from tracebench.jsonl import JsonStruct, LineDecoder, TaggedLine, Unvalidated
from tracebench.tokens import create_tokens, sum_tokens
from tracebench.trajectory import Tokens


class Usage(JsonStruct):
    input_tokens: Unvalidated = None
    # The API omits the two cache counts, or sends null, if the request used no cache.
    cache_creation_input_tokens: Unvalidated = None
    cache_read_input_tokens: Unvalidated = None
    output_tokens: Unvalidated = None
    iterations: list[Iteration] | None = None

    @property
    def has_side_iterations(self) -> bool:
        """Whether the API also sampled outside the conversation, as for an advisor. Only `iterations` counts that."""
        return any(iteration.type != "message" for iteration in self.iterations or ())

    def to_tokens(self) -> Tokens:
        cache_write = 0 if self.cache_creation_input_tokens is None else self.cache_creation_input_tokens
        cache_read = 0 if self.cache_read_input_tokens is None else self.cache_read_input_tokens
        return create_tokens(self.input_tokens, cache_write, cache_read, self.output_tokens)


class Iteration(Usage):
    type: Unvalidated = "message"


class ModelUsage(Usage, rename="camel"):
    input_tokens: Unvalidated = None
    cache_creation_input_tokens: Unvalidated = None
    cache_read_input_tokens: Unvalidated = None
    output_tokens: Unvalidated = None
    cost_usd: Unvalidated = field(default=None, name="costUSD")
    cost_basis: Unvalidated = None
    """`unknown` if the client has no price for the model, and so applied that of another."""


def sum_model_usage(usage_by_model: dict[str, ModelUsage]) -> Tokens:
    return sum_tokens(usage.to_tokens() for usage in usage_by_model.values())


class ContentBlock(JsonStruct):
    type: str = ""
    text: str = ""
    thinking: Unvalidated = None
    id: str = ""
    name: str = ""
    input: Unvalidated = None
    tool_use_id: str = ""
    content: Unvalidated = None
    is_error: Unvalidated = None


class ApiMessage(JsonStruct):
    id: str | None = None
    model: Unvalidated = None
    content: list[ContentBlock] | str = ""
    stop_reason: Unvalidated = None
    usage: Usage | None = None

    @property
    def blocks(self) -> list[ContentBlock]:
        return [ContentBlock("text", self.content)] if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.blocks)


# Stream lines. Their keys are in snake case.


class MessageLine(TaggedLine):
    message: ApiMessage
    parent_tool_use_id: str | None = None
    agent_id: str | None = None
    timestamp: Unvalidated = None


class Assistant(MessageLine, tag="assistant"):
    aborted: Unvalidated = None
    error: Unvalidated = None


class User(MessageLine, tag="user"):
    tool_result_meta: Unvalidated = None
    is_synthetic: Unvalidated = field(default=None, name="isSynthetic")


class System(TaggedLine, tag="system"):
    subtype: str = ""
    session_id: Unvalidated = None
    cwd: Unvalidated = None
    model: Unvalidated = None
    claude_code_version: Unvalidated = None
    tools: Unvalidated = None
    mcp_servers: Unvalidated = None
    plugins: Unvalidated = None
    skills: Unvalidated = None
    hook_id: Unvalidated = None
    hook_name: Unvalidated = None
    hook_event: Unvalidated = None
    stdout: Unvalidated = None
    stderr: Unvalidated = None
    exit_code: Unvalidated = None
    outcome: Unvalidated = None
    written_at: Unvalidated = None
    task_id: Unvalidated = None
    task_type: Unvalidated = None
    tool_use_id: Unvalidated = None
    usage: Unvalidated = None
    error: Unvalidated = None
    error_status: Unvalidated = None


class Result(TaggedLine, tag="result"):
    uuid: str | None = None
    session_id: str | None = None
    subtype: Unvalidated = None
    is_error: Unvalidated = None
    terminal_reason: Unvalidated = None
    num_turns: Unvalidated = None
    local_command: Unvalidated = None
    result: Unvalidated = None
    structured_output: Unvalidated = None
    subagent_stats: Unvalidated = None
    errors: Unvalidated = None
    permission_denials: Unvalidated = None
    duration_ms: Unvalidated = None
    duration_api_ms: Unvalidated = None
    ttft_ms: Unvalidated = None
    total_cost_usd: Unvalidated = None
    usage: Usage | None = None
    cumulative_usage: dict[str, ModelUsage] | None = field(default=None, name="modelUsage")
    model_usage_since_last_result: dict[str, ModelUsage] | None = None


class ApiEvent(JsonStruct):
    type: str = ""
    message: ApiMessage | None = None
    usage: Usage | None = None


class PartialMessage(TaggedLine, tag="stream_event"):
    event: ApiEvent
    parent_tool_use_id: str | None = None


class PromptSuggestion(TaggedLine, tag="prompt_suggestion"):
    pass


_StreamLine = Assistant | User | System | Result | PartialMessage | PromptSuggestion
STREAM_DECODER: LineDecoder[_StreamLine] = LineDecoder(
    _StreamLine,
    ignored_types="""rate_limit_event control_request control_response tool_progress tool_use_summary auth_status
    keep_alive conversation_reset""",
)


# Session file lines. Their keys are in camel case.


class SessionLine(TaggedLine, rename="camel"):
    session_id: str | None = None
    uuid: str | None = None
    parent_uuid: str | None = None
    forked_from: Unvalidated = None
    """Set on the lines that some versions copy from the parent of a fork."""
    agent_id: str | None = None
    is_sidechain: Unvalidated = None
    timestamp: Unvalidated = None
    cwd: Unvalidated = None
    version: Unvalidated = None


class SessionAssistant(SessionLine, tag="assistant"):
    message: ApiMessage = field(default_factory=ApiMessage)
    error: Unvalidated = None


class ToolUseResult(JsonStruct, rename="camel"):
    agent_id: Unvalidated = None


class SessionUser(SessionLine, tag="user"):
    message: ApiMessage = field(default_factory=ApiMessage)
    is_meta: Unvalidated = None
    is_compact_summary: Unvalidated = None
    tool_denial_kind: Unvalidated = None
    tool_use_result: ToolUseResult | list[Unvalidated] | str | float | bool | None = None


class SessionSystem(SessionLine, tag="system"):
    subtype: Unvalidated = None


class Attachment(JsonStruct, rename="camel"):
    type: Unvalidated = None
    content: Unvalidated = None
    hook_event: Unvalidated = None
    response: Unvalidated = None


class SessionAttachment(SessionLine, tag="attachment"):
    attachment: Attachment = field(default_factory=Attachment)


class CostState(SessionLine, tag="cost-state"):
    cost_usd: Unvalidated = field(default=None, name="totalCostUSD")
    api_duration_ms: Unvalidated = field(default=None, name="totalAPIDuration")
    has_unknown_cost: Unvalidated = field(default=None, name="hasUnknownModelCost")
    model_usage: dict[str, ModelUsage] = {}


AnySessionLine = SessionAssistant | SessionUser | SessionSystem | SessionAttachment | CostState
SESSION_DECODER: LineDecoder[AnySessionLine] = LineDecoder(
    AnySessionLine,
    ignored_types="""api-request api-request-blob api-request-route api-request-shape atis-latch call-started
    last-prompt mode queue-operation tools-used summary progress permission-mode file-history-snapshot ai-title
    custom-title""",
)
