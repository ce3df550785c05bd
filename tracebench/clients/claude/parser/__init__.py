"""The parser of Claude Code's stream and session files."""

import re

from tracebench.clients.claude.parser import hooks, traffic
from tracebench.clients.claude.parser.conversation import TOOLS
from tracebench.clients.claude.parser.history import read_history
from tracebench.clients.claude.parser.phase import parse_phase
from tracebench.jsonl import Unvalidated, as_string, get_nested
from tracebench.parsers.base import CaptureFormat, Parser

_HOOK_EVENTS = (
    "SessionStart", "SessionEnd", "Setup", "UserPromptSubmit", "UserPromptExpansion", "PreToolUse", "PostToolUse",
    "PostToolUseFailure", "PostToolBatch", "PermissionRequest", "PermissionDenied", "Notification", "Stop",
    "StopFailure", "SubagentStart", "SubagentStop", "PreCompact", "PostCompact", "TeammateIdle", "TaskCreated",
    "TaskCompleted", "Elicitation", "ElicitationResult", "ConfigChange", "WorktreeCreate", "WorktreeRemove",
    "InstructionsLoaded", "CwdChanged", "FileChanged", "DirectoryAdded", "MessageDisplay", "PreModelSwitch",
    "PostModelSwitch",
)  # fmt: skip

_MAX_MEMORY_LINES = 200
_MAX_MEMORY_LENGTH = 25_000
_SESSION_KEYS = {"sessionId", "parentUuid", "isSidechain"}
_STREAM_TYPES = ("system", "user", "assistant", "result", "stream_event")
# Cursor's stream has the same line types, but none of these keys.
_STREAM_KEYS = {"claude_code_version", "mcp_servers", "parent_tool_use_id", "hook_event", "num_turns", "total_cost_usd"}


def _detect_format(line: dict[str, Unvalidated]) -> CaptureFormat | None:
    line_type = line.get("type")
    # Gemini CLI's prompt log has the same keys, but its `message` is a string.
    if line_type in ("user", "assistant") and not _SESSION_KEYS.isdisjoint(line) and not as_string(line.get("message")):
        session_id = as_string(line.get("sessionId"))
        if line.get("isSidechain") is True:
            return CaptureFormat(client="claude", is_session_file=True, is_subagent=True, parent_session_id=session_id)
        return CaptureFormat(client="claude", is_session_file=True, session_id=session_id)
    has_stream_key = not _STREAM_KEYS.isdisjoint(line) or get_nested(line, "usage", "input_tokens") is not None
    if line_type in _STREAM_TYPES and has_stream_key:
        return CaptureFormat(client="claude", session_id=as_string(line.get("session_id")))
    return None


def _load_memory(filename: str, text: str) -> str | None:
    # The other files in the memory directory reach the model only if it reads them.
    if filename != "MEMORY.md":
        return None
    text = "\n".join(text.split("\n")[:_MAX_MEMORY_LINES])
    if len(text) <= _MAX_MEMORY_LENGTH:
        return text
    line_end = text.rfind("\n", 1, _MAX_MEMORY_LENGTH + 1)
    return text[: _MAX_MEMORY_LENGTH if line_end < 0 else line_end]


PARSER = Parser(
    parse_phase=parse_phase,
    detect=_detect_format,
    read_history=read_history,
    unrecorded_session_files=(".claude/history.jsonl",),
    get_hook_context=hooks.get_hook_context,
    get_hook_timeout_seconds=hooks.get_hook_timeout_seconds,
    hook_events=_HOOK_EVENTS,
    start_events=hooks.START_EVENTS,
    max_context_bytes=hooks.MAX_CONTEXT_LENGTH,
    truncate_context=hooks.truncate_context,
    is_hook_in_stream=hooks.is_hook_in_stream,
    load_memory=_load_memory,
    tool_search_name="ToolSearch",
    subagent_report=re.compile(r'(<system-reminder>[^<]*+)?<task-notification>.*?<summary>Agent "', re.DOTALL),
    tools=TOOLS,
    has_provider_call_ids=True,
    session_header="x-claude-code-session-id",
    id_patterns=traffic.ID_PATTERNS,
    volatile_patterns=traffic.VOLATILE_PATTERNS,
    get_thread=traffic.get_thread,
    iter_sources=traffic.iter_sources,
    iter_spans=traffic.iter_spans,
)
