"""The JSON schemas of Codex's stream lines and rollout lines, and the conversion of their items to tool calls."""

import re
import shlex

from msgspec import field

from tracebench.jsonl import JsonStruct, LineDecoder, TaggedLine, Unvalidated, as_list, as_string, get_nested
from tracebench.parsers.base import ToolTable, create_tool_call
from tracebench.parsers.mcp import extract_result_text
from tracebench.tokens import NOT_APPLICABLE, create_tokens, subtract_counts
from tracebench.trajectory import Tokens, ToolCall

TOOLS: ToolTable = {
    "exec_command": ("shell", "cmd"),
    "shell_command": ("shell", "command"),
    "shell": ("shell", "command"),
    "apply_patch": ("edit", ""),
    "view_image": ("read", "path"),
    "web_search": ("search", "query"),
    "tool_search": ("other", "query"),
    "spawn_agent": ("delegate", "task_name"),
}
_SHELL_PREFIX = re.compile(r"\S*sh -l?c ")


class Usage(JsonStruct):
    input_tokens: Unvalidated = None
    """Includes cache reads and cache writes."""
    cached_input_tokens: Unvalidated = None
    cache_write_input_tokens: Unvalidated = None
    output_tokens: Unvalidated = None

    def to_tokens(self) -> Tokens:
        cache_write = NOT_APPLICABLE if self.cache_write_input_tokens is None else self.cache_write_input_tokens
        uncached = subtract_counts(self.input_tokens, self.cached_input_tokens, cache_write)
        return create_tokens(uncached, cache_write, self.cached_input_tokens, self.output_tokens)


class Item(JsonStruct):
    """`type` is in snake case in the stream (`command_execution`), and in Pascal case in a rollout."""

    type: str = ""
    id: str = ""
    text: Unvalidated = None
    phase: Unvalidated = None
    status: Unvalidated = None
    command: Unvalidated = None
    aggregated_output: Unvalidated = None
    changes: Unvalidated = None
    server: Unvalidated = None
    tool: Unvalidated = None
    arguments: Unvalidated = None
    result: Unvalidated = None
    error: Unvalidated = None
    query: Unvalidated = None
    message: Unvalidated = None
    path: Unvalidated = None


class ThreadStarted(TaggedLine, tag="thread.started"):
    thread_id: str = ""


class TurnStarted(TaggedLine, tag="turn.started"):
    pass


class TurnCompleted(TaggedLine, tag="turn.completed"):
    usage: Usage = field(default_factory=Usage)


class TurnFailed(TaggedLine, tag="turn.failed"):
    error: Unvalidated = None


class ItemStarted(TaggedLine, tag="item.started"):
    item: Item


class ItemCompleted(ItemStarted, tag="item.completed"):
    pass


class Error(TaggedLine, tag="error"):
    message: Unvalidated = None


_StreamLine = ThreadStarted | TurnStarted | TurnCompleted | TurnFailed | ItemStarted | ItemCompleted | Error
STREAM_DECODER: LineDecoder[_StreamLine] = LineDecoder(_StreamLine, ignored_types="item.updated")


class RolloutLine(TaggedLine):
    timestamp: Unvalidated = None


class SessionMeta(RolloutLine, tag="session_meta"):
    payload: Unvalidated = None


class TurnContext(RolloutLine, tag="turn_context"):
    payload: Unvalidated = None


class Compacted(RolloutLine, tag="compacted"):
    payload: Unvalidated = None


class UsagePayload(JsonStruct):
    thread_id: str | None = None
    response_id: str | None = None
    usage: Usage = field(default_factory=Usage)


class UsageRecord(RolloutLine, tag="token_usage_record"):
    payload: UsagePayload = field(default_factory=UsagePayload)


class TokenCountInfo(JsonStruct):
    total_token_usage: Usage = field(default_factory=Usage)
    last_token_usage: Usage = field(default_factory=Usage)


class EventPayload(JsonStruct):
    type: str = ""
    turn_id: str | None = None
    root_turn_id: str | None = None
    info: TokenCountInfo | None = None
    item: Item | None = None
    error: Unvalidated = None
    last_agent_message: Unvalidated = None
    duration_ms: Unvalidated = None
    time_to_first_token_ms: Unvalidated = None


class EventMessage(RolloutLine, tag="event_msg"):
    payload: EventPayload = field(default_factory=EventPayload)


class ResponsePayload(JsonStruct):
    """An item of the conversation, as sent to or received from the model."""

    type: str = ""
    role: Unvalidated = None
    content: Unvalidated = None
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: Unvalidated = None
    input: Unvalidated = None
    action: Unvalidated = None
    output: Unvalidated = None
    internal_chat_message_metadata_passthrough: Unvalidated = None


class ResponseItem(RolloutLine, tag="response_item"):
    payload: ResponsePayload = field(default_factory=ResponsePayload)
    metadata: Unvalidated = None


_RolloutLine = SessionMeta | TurnContext | Compacted | UsageRecord | EventMessage | ResponseItem
ROLLOUT_DECODER: LineDecoder[_RolloutLine] = LineDecoder(
    _RolloutLine, ignored_types="world_state inter_agent_communication_metadata"
)


def get_parent_thread_id(metadata: Unvalidated) -> str | None:
    """Return the id of the thread that spawned the one described by `metadata`, a `session_meta` payload."""
    spawn = get_nested(metadata, "source", "subagent", "thread_spawn")
    return as_string(get_nested(metadata, "parent_thread_id")) or as_string(get_nested(spawn, "parent_thread_id"))


def unwrap_shell_command(command: Unvalidated) -> str | None:
    """Return `command`, a string or an argument list, without the `bash -lc` wrapper that Codex adds."""
    if isinstance(command, list):
        command = shlex.join(filter(None, map(as_string, command)))
    if not isinstance(command, str) or not (prefix := _SHELL_PREFIX.match(command)):
        return as_string(command)
    script = command[prefix.end() :]
    if script.count("'") == 2 and script[0] == script[-1] == "'":
        return script[1:-1]
    try:
        return " ".join(shlex.split(script))
    except ValueError:
        return command


def convert_item(item: Item, order: int, time: int | None) -> ToolCall | None:
    """Return `item` as a tool call, under the tool name that the model uses, or None if it is not a call."""
    arguments: Unvalidated = None
    match item.type:
        case "command_execution" | "CommandExecution":
            name = "exec_command"
            arguments = {"cmd": unwrap_shell_command(item.command)}
        case "file_change" | "FileChange":
            name = "apply_patch"
            # The stream lists only paths. As input, they would make two different edits of a file count as a repeat.
            arguments = item.changes if isinstance(item.changes, dict) else None
        case "mcp_tool_call" | "McpToolCall":
            name = f"mcp__{as_string(item.server)}__{as_string(item.tool)}"
            arguments = item.arguments or {}
        case "collab_tool_call" | "CollabAgentToolCall":
            name = "wait_agent" if item.tool == "wait" else as_string(item.tool) or item.type
        case "web_search" | "WebSearch":
            name = "web_search"
            arguments = {"query": item.query}
        case "ImageView":
            name = "view_image"
            arguments = {"path": (as_string(item.path) or "").removeprefix("file://")}
        case _:
            return None
    call = create_tool_call(TOOLS, item.id, name, arguments, order, time)
    if call.kind == "edit":
        paths = (as_string(get_nested(change, "path")) for change in as_list(item.changes))
        set_paths(call, list(arguments or filter(None, paths)))
    return call


def set_paths(call: ToolCall, paths: list[str]) -> None:
    call.paths = tuple(paths)
    call.target = paths[0] if paths else None


def set_result(call: ToolCall, item: Item, time: int | None) -> None:
    """Set the result, status and end time of `call` from the completed `item`."""
    error = as_string(get_nested(item.error, "message"))
    call.result = error or (extract_result_text(item.result) if item.result else as_string(item.aggregated_output))
    call.failed = item.status in ("failed", "declined")
    call.refused = item.status == "declined" or "requires approval" in (error or "")
    call.end = time
