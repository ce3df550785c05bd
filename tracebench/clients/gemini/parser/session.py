"""The reader of Gemini CLI's session files, each of which holds one main conversation or one subagent."""

import re
from itertools import zip_longest

from msgspec import field

from tracebench.jsonl import (
    JsonStruct,
    LineDecoder,
    ParseCounts,
    Unvalidated,
    as_list,
    as_string,
    decode_json,
    get_nested,
    parse_timestamp,
    to_json_text,
)
from tracebench.parsers.base import ToolTable, create_hook_injection, create_tool_call
from tracebench.tokens import NOT_APPLICABLE, UNKNOWN_TOKENS, create_tokens, subtract_counts
from tracebench.trajectory import Injection, Message, Tokens, ToolCall

TOOLS: ToolTable = {
    "read_file": ("read", "file_path"),
    "write_file": ("edit", "file_path"),
    "replace": ("edit", "file_path"),
    "glob": ("search", "pattern"),
    "grep_search": ("search", "pattern"),
    "search_file_content": ("search", "pattern"),
    "google_web_search": ("search", "query"),
    "list_directory": ("other", "dir_path"),
    "run_shell_command": ("shell", "command"),
    "invoke_agent": ("delegate", "agent_name"),
}
# Older versions write one indented JSON document instead of JSON lines.
_INDENTED_DOCUMENT = re.compile(rb"[^{]*\{\s*\n")
_HOOK_CONTEXT_TAG = "<hook_context>"
_HOOK_CONTEXT = re.compile(rf"(?:\n\n)?{_HOOK_CONTEXT_TAG}([^<]*)</hook_context>(?:\n\n)?")
_REFUSED_CALL = re.compile(r"Tool execution (?:blocked|denied)|Tool \"[^\"]*\" not found")


class _Usage(JsonStruct):
    input: Unvalidated = None
    """Includes `cached`."""
    cached: Unvalidated = 0
    tool: Unvalidated = 0
    total: Unvalidated = None

    def to_tokens(self) -> Tokens:
        # The `output` key omits reasoning tokens, so derive the output from `total`.
        output = subtract_counts(self.total, self.input, self.tool)
        return create_tokens(subtract_counts(self.total, output, self.cached), NOT_APPLICABLE, self.cached, output)


class _CallRecord(JsonStruct):
    id: str = ""
    name: str = ""
    args: Unvalidated = None
    status: Unvalidated = None
    result: Unvalidated = None
    agent_id: Unvalidated = field(default=None, name="agentId")
    timestamp: Unvalidated = None


class Entry(JsonStruct, rename="camel"):
    """A line of a session file: the header, a message, or an update of the header."""

    session_id: str | None = None
    kind: Unvalidated = None
    id: str | None = None
    type: str | None = None
    timestamp: Unvalidated = None
    content: Unvalidated = None
    model: Unvalidated = None
    tokens: _Usage | None = None
    tool_calls: list[_CallRecord] = []
    messages: list[Entry] = []
    update: Entry | None = field(default=None, name="$set")

    @property
    def is_copy(self) -> bool:
        """Whether this is a reply without a request. A compression rewrites the retained history under new ids."""
        return self.type == "gemini" and self.model is None and self.tokens is None and type(self.content) is list

    @property
    def text(self) -> str:
        parts = (part for part in as_list(self.content) if not get_nested(part, "thought"))
        return as_string(self.content) or "".join(as_string(get_nested(part, "text")) or "" for part in parts)


_ENTRY_DECODER: LineDecoder[Entry] = LineDecoder(Entry)


class Session:
    def __init__(self, data: bytes, counts: ParseCounts) -> None:
        self.id: str | None = None
        self.is_subagent = False
        # The client appends a message again, under the same id, each time that it changes.
        entry_by_id: dict[str, Entry] = {}
        document = decode_json(data, Entry) if _INDENTED_DOCUMENT.match(data) else None
        lines = [document] if document else _ENTRY_DECODER.decode_file(data, counts)
        for line in lines:
            self.id = self.id or line.session_id
            self.is_subagent |= line.kind == "subagent"
            updated_entries = line.update.messages if line.update else []
            for entry in (line, *line.messages, *updated_entries):
                if entry.id and entry.type:
                    if entry.tokens is None and entry.id in entry_by_id:
                        entry.tokens = entry_by_id[entry.id].tokens
                    entry_by_id[entry.id] = entry
        self.entries = list(entry_by_id.values())

    @property
    def is_compressed(self) -> bool:
        """Whether the history was summarised. The file does not contain the requests that did it."""
        return any(entry.is_copy for entry in self.entries)

    def filter_by_time(self, start_time: int, end_time: int | None) -> None:
        """Drop the entries outside the interval. A resumed session's file also has the turns of other processes."""
        timed_entries = ((parse_timestamp(entry.timestamp) or start_time, entry) for entry in self.entries)
        self.entries = [entry for time, entry in timed_entries if start_time <= time <= (end_time or time)]

    def list_replies(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.type == "gemini" and not entry.is_copy]

    def list_usage(self) -> list[Tokens]:
        return [entry.tokens.to_tokens() if entry.tokens else UNKNOWN_TOKENS for entry in self.list_replies()]

    def convert_entries(self) -> tuple[list[Message], list[ToolCall], list[Injection]]:
        agent = self.id if self.is_subagent else None
        messages, calls, injections = [], [], []
        for order, (entry, next_entry) in enumerate(zip_longest(self.entries, self.entries[1:])):
            if entry.is_copy or (entry.type == "user" and next_entry and next_entry.is_copy):
                continue
            time = parse_timestamp(entry.timestamp)
            text = entry.text
            if entry.type == "gemini" and text:
                messages.append(Message(role="assistant", text=text, time=time, agent=agent, order=order))
            elif entry.type == "user" and not text.startswith("<session_context>"):
                injections += _extract_hook_context(text, time)
                if text := strip_hook_context(text):
                    messages.append(Message(role="user", text=text, time=time, agent=agent, order=order))
            for record in entry.tool_calls:
                call = create_tool_call(TOOLS, record.id, record.name, record.args, order, time, agent)
                call.subagent = as_string(record.agent_id)
                injections += _set_result(call, record)
                calls.append(call)
        return messages, calls, injections


def strip_hook_context(text: str) -> str:
    return _HOOK_CONTEXT.sub("", text) if _HOOK_CONTEXT_TAG in text else text


def _extract_hook_context(text: str, time: int | None) -> list[Injection]:
    if _HOOK_CONTEXT_TAG not in text:
        return []
    contexts = (escaped.replace("&lt;", "<").replace("&gt;", ">") for escaped in _HOOK_CONTEXT.findall(text))
    return [create_hook_injection(context, "", time) for context in contexts]


def _set_result(call: ToolCall, record: _CallRecord) -> list[Injection]:
    """Set the result of `call` from `record`, and return the hook context that the client appended to it."""
    texts = []
    for part in as_list(record.result):
        if response := get_nested(part, "functionResponse", "response"):
            texts.append(to_json_text(get_nested(response, "output") or get_nested(response, "error") or ""))
    if not texts:
        return []
    text = "\n".join(texts)
    call.result = strip_hook_context(text)
    call.end = parse_timestamp(record.timestamp) or call.start
    call.failed = record.status in ("error", "cancelled")
    call.refused = call.failed and bool(_REFUSED_CALL.match(text))
    return _extract_hook_context(text, call.end)
