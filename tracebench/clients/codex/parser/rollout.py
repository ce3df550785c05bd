"""The reader of a rollout: Codex's session file for one thread. It has calls and requests that the stream omits."""

import re

from msgspec import Struct

from tracebench.clients.codex.parser.schema import (
    ROLLOUT_DECODER,
    TOOLS,
    Compacted,
    EventMessage,
    EventPayload,
    Item,
    ResponseItem,
    ResponsePayload,
    SessionMeta,
    TokenCountInfo,
    UsagePayload,
    UsageRecord,
    convert_item,
    get_parent_thread_id,
    set_paths,
    set_result,
    unwrap_shell_command,
)
from tracebench.jsonl import (
    ParseCounts,
    Unvalidated,
    as_list,
    as_string,
    decode_json,
    extract_text,
    get_nested,
    parse_timestamp,
)
from tracebench.parsers.base import create_hook_injection, create_tool_call
from tracebench.trajectory import Injection, Message, Tokens, ToolCall

_CALL_TYPES = ("function_call", "custom_tool_call", "tool_search_call", "web_search_call", "local_shell_call")
_OUTPUT_TYPES = ("function_call_output", "custom_tool_call_output")
# In code mode the model runs a script and waits for it. Only the calls that the script makes are counted.
_SCRIPT_TOOLS = ("exec", "wait")
_PATCH_PATH = re.compile(r"^\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$", re.MULTILINE)
_REFUSED_CALL = re.compile(r"[^\n]{0,80}(?:blocked by \w+ hook|rejected by|approval policy is)", re.IGNORECASE)
_REJECTED_SPAWN = re.compile(r"\w[^\s{]* ")
_SCRIPT_ERROR_MARKER = "\nScript error:\n"
_BLOCKED_CALL = re.compile(r"[\w ]+ blocked by PreToolUse hook: .*?\. (?:Command: (.*)|Tool: (\S+))", re.DOTALL)
_INVALID_PATCH_PREFIX = "apply_patch verification failed"
_HOOK_PROMPT = re.compile(r"<hook_prompt[^>]*>(.*)</hook_prompt>", re.DOTALL)
_SYNTHETIC_PREFIXES = ("<environment_context>", "# AGENTS.md", "<user_instructions>")


class Request(Struct):
    key: str | Tokens | None
    """The response id or, in older versions that have none, the thread's cumulative usage."""
    tokens: Tokens
    is_compaction: bool = False


class Turn(Struct):
    id: str | None = None
    root_turn_id: str | None = None
    """For a subagent's turn, the main thread's turn that it belongs to."""
    messages: list[Message] = []
    calls: list[ToolCall] = []
    injections: list[Injection] = []
    usage_records: list[Request] = []
    token_counts: list[Request] = []
    """The requests from `token_count` events. Older versions write these and no `token_usage_record`."""
    end_event: EventPayload | None = None
    has_unrecorded_compaction: bool = False
    is_copy: bool = False
    """Its usage records name another thread."""

    @property
    def requests(self) -> list[Request]:
        return self.usage_records or self.token_counts

    @property
    def is_shell_command(self) -> bool:
        is_command = [message.text.startswith("<user_shell_command>") for message in self.messages]
        return bool(is_command) and all(is_command) and not self.requests


class Rollout:
    def __init__(self, data: bytes, counts: ParseCounts) -> None:
        self.metadata: Unvalidated = None
        self.model: str | None = None
        self.turns = [Turn()]
        self.has_copied_history = False
        """The file starts with a copy of another thread's history."""
        self._calls: dict[str, ToolCall] = {}
        self._request_by_response_id: dict[str | None, Request] = {}
        self._usage_record_keys: set[tuple[str | None, Tokens]] = set()
        self._cumulative_tokens: Tokens | None = None
        for order, line in enumerate(ROLLOUT_DECODER.decode_file(data, counts)):
            time = parse_timestamp(line.timestamp)
            if isinstance(line, ResponseItem):
                if not get_nested(line.metadata, "compaction_output"):
                    self._handle_response_item(line.payload, order, time)
            elif isinstance(line, EventMessage):
                self._handle_event(line.payload, order, time)
            elif isinstance(line, UsageRecord):
                self._handle_usage_record(line.payload)
            elif isinstance(line, SessionMeta):
                self.metadata = self.metadata or line.payload
                if get_nested(self.metadata, "forked_from_id") or get_nested(line.payload, "id") != self.id:
                    self.has_copied_history = True
            elif isinstance(line, Compacted):
                response_id = as_string(get_nested(line.payload, "compaction_response_id")) or ""
                if request := self._request_by_response_id.get(response_id):
                    request.is_compaction = True
                else:
                    self.turns[-1].has_unrecorded_compaction = True
            else:
                self.model = as_string(get_nested(line.payload, "model")) or self.model

    @property
    def id(self) -> str | None:
        return as_string(get_nested(self.metadata, "id"))

    @property
    def parent_id(self) -> str | None:
        return get_parent_thread_id(self.metadata)

    def _handle_usage_record(self, record: UsagePayload) -> None:
        request = Request(record.response_id, record.usage.to_tokens())
        key = record.response_id, request.tokens  # Some gateways give every response the same id.
        if record.response_id is not None and key in self._usage_record_keys:
            return
        self._request_by_response_id[record.response_id] = request
        self._usage_record_keys.add(key)
        if record.thread_id is None or self.id in (None, record.thread_id):
            self.turns[-1].usage_records.append(request)
        elif not self.turns[-1].usage_records:
            self.turns[-1].is_copy = True

    def _handle_token_count(self, info: TokenCountInfo) -> None:
        cumulative_tokens = info.total_token_usage.to_tokens()
        # Codex repeats the event with the same usage when only the rate limits change.
        if cumulative_tokens != self._cumulative_tokens and not self._request_by_response_id:
            self._cumulative_tokens = cumulative_tokens
            self.turns[-1].token_counts.append(Request(cumulative_tokens, info.last_token_usage.to_tokens()))

    def _handle_event(self, event: EventPayload, order: int, time: int | None) -> None:
        turn = self.turns[-1]
        if event.type == "task_started":
            if turn.id is None and turn.end_event is None and not turn.requests:
                turn.id = event.turn_id
                turn.root_turn_id = event.root_turn_id
            elif event.turn_id is None or event.turn_id != turn.id:
                self.turns.append(Turn(event.turn_id, event.root_turn_id))
        elif event.type in ("task_complete", "turn_aborted"):
            turn.end_event = event
        elif event.type == "token_count" and event.info:
            self._handle_token_count(event.info)
        elif event.type == "item_completed" and event.item:
            self._handle_completed_item(event.item, order, time)

    def _handle_completed_item(self, item: Item, order: int, time: int | None) -> None:
        call = self._calls.get(item.id)
        if call is None and item.type != "WebSearch" and (call := convert_item(item, order, time)):
            self._add_call(call)
        if call:
            model_visible_result = call.result
            set_result(call, item, time)
            call.result = model_visible_result or call.result

    def _add_call(self, call: ToolCall) -> None:
        self._calls[call.id] = call
        self.turns[-1].calls.append(call)

    def _handle_response_item(self, item: ResponsePayload, order: int, time: int | None) -> None:
        if item.type == "message":
            self._handle_message(item, order, time)
        elif item.type in _CALL_TYPES:
            if item.call_id not in self._calls and (item.namespace or item.name not in _SCRIPT_TOOLS):
                self._add_call(_convert_response_item(item, order, time))
        elif item.type in _OUTPUT_TYPES:
            self._handle_call_output(item, order, time)

    def _handle_call_output(self, item: ResponsePayload, order: int, time: int | None) -> None:
        call = self._calls.get(item.call_id or "")
        text = extract_text(item.output)
        if call is None:
            if not text.startswith("Script failed"):
                return
            text = text.rpartition(_SCRIPT_ERROR_MARKER)[2]
            failed_item = _parse_script_error(text, item.call_id)
            if failed_item is None:
                return
            call = _convert_response_item(failed_item, order, time)
            self._add_call(call)
        if call.end is None:  # The call has no `item_completed` event, so it did not run.
            call.refused |= bool(_REFUSED_CALL.match(text))
            call.failed |= call.refused or text.startswith(_INVALID_PATCH_PREFIX)
            # A spawn that succeeds returns JSON, and one that is rejected returns a sentence.
            call.failed |= call.kind == "delegate" and _REJECTED_SPAWN.match(text) is not None
        call.result = text
        call.end = time

    def _handle_message(self, item: ResponsePayload, order: int, time: int | None) -> None:
        text = extract_text(item.content)
        turn = self.turns[-1]
        kinds = as_list(get_nested(item.internal_chat_message_metadata_passthrough, "content_item_kinds"))
        if "hooks.additional_context" in kinds:
            turn.injections.append(create_hook_injection(text, "", time))
        elif item.role == "assistant":
            turn.messages.append(Message(role="assistant", text=text, time=time, order=order))
        elif item.role == "user" and (feedback := _HOOK_PROMPT.match(text)):
            turn.injections.append(create_hook_injection(feedback[1], "Stop", time))
        elif item.role == "user" and not text.startswith(_SYNTHETIC_PREFIXES):
            turn.messages.append(Message(role="user", text=text, time=time, order=order))


def _parse_script_error(error: str, call_id: str | None) -> ResponsePayload | None:
    """Return the call that a script's `error` describes, or None.

    The error is the only record of an invalid patch, or of a call that a hook blocked.
    """
    if error.startswith(_INVALID_PATCH_PREFIX):
        return ResponsePayload(name="apply_patch", call_id=call_id)
    if not (match := _BLOCKED_CALL.match(error)):
        return None
    command, tool = match.groups()
    if tool:
        return ResponsePayload(name=tool, call_id=call_id)
    if command.startswith("*** Begin Patch"):
        return ResponsePayload(name="apply_patch", call_id=call_id, input=command)
    return ResponsePayload(name="exec_command", call_id=call_id, input={"cmd": command})


def _convert_response_item(item: ResponsePayload, order: int, time: int | None) -> ToolCall:
    name = item.name or item.type.removesuffix("_call").removeprefix("local_")
    if item.namespace and item.namespace.startswith("mcp__"):
        name = f"{item.namespace.removesuffix('__')}__{name}"
    arguments = decode_json(item.arguments, dict[str, Unvalidated]) if isinstance(item.arguments, str) else None
    if arguments is None:
        arguments = next((value for value in (item.arguments, item.input, item.action) if value is not None), None)
    call = create_tool_call(TOOLS, item.call_id or f"line-{order}", name, arguments, order, time)
    if call.kind == "edit":
        patch = as_string(arguments) or as_string(get_nested(arguments, "input")) or ""
        set_paths(call, _PATCH_PATH.findall(patch))
    elif call.kind == "shell" and call.target is None:
        call.target = unwrap_shell_command(get_nested(arguments, "command"))
    return call
