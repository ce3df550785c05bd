"""The parser of Codex's stream and rollout files."""

import re

from tracebench.clients.codex.parser import hooks, traffic
from tracebench.clients.codex.parser.phase import parse_phase
from tracebench.clients.codex.parser.schema import TOOLS, get_parent_thread_id
from tracebench.jsonl import Unvalidated, as_string, get_nested
from tracebench.parsers.base import CaptureFormat, Parser

_HOOK_EVENTS = (
    "SessionStart", "SessionEnd", "UserPromptSubmit", "PreToolUse", "PostToolUse", "PermissionRequest", "PreCompact",
    "PostCompact", "SubagentStart", "SubagentStop", "Stop", "Interrupt",
)  # fmt: skip

_PROMPT_LOGS = ("history.jsonl", "state_*.sqlite*", "thread_history*", "logs_*.sqlite*")
_STREAM_TYPES = ("thread.started", "turn.started", "turn.completed", "turn.failed", "item.started", "item.completed")
_ROLLOUT_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "token_usage_record")


def _detect_format(line: dict[str, Unvalidated]) -> CaptureFormat | None:
    line_type = line.get("type")
    if line_type in _ROLLOUT_TYPES and "payload" in line:
        metadata = line["payload"] if line_type == "session_meta" else None
        parent_id = get_parent_thread_id(metadata)
        return CaptureFormat(
            client="codex",
            is_session_file=True,
            session_id=as_string(get_nested(metadata, "id")),
            is_subagent=bool(parent_id) or _is_internal_thread(metadata),
            parent_session_id=parent_id,
            forked_from_id=as_string(get_nested(metadata, "forked_from_id")),
        )
    if line_type in _STREAM_TYPES:
        return CaptureFormat(client="codex", session_id=as_string(line.get("thread_id")))
    return None


def _is_internal_thread(metadata: Unvalidated) -> bool:
    """Return whether Codex started the thread itself, as for an approval review. It may name no parent."""
    sources = (get_nested(metadata, "source", key) for key in ("subagent", "internal"))
    return any(sources) or get_nested(metadata, "thread_source") in ("subagent", "memory_consolidation")


PARSER = Parser(
    parse_phase=parse_phase,
    detect=_detect_format,
    has_cumulative_usage=True,
    unrecorded_session_files=tuple(f".codex/{glob}" for glob in _PROMPT_LOGS),
    get_hook_context=hooks.get_hook_context,
    get_hook_timeout_seconds=hooks.get_hook_timeout_seconds,
    hook_events=_HOOK_EVENTS,
    start_events=hooks.START_EVENTS,
    max_context_bytes=10_000,
    load_memory=lambda filename, text: text if filename == "memory_summary.md" else None,
    tool_search_name="tool_search",
    subagent_report=re.compile(r'<subagent_notification>|Message Type: \w+\nTask name: |\{"(previous_)?status":\{"'),
    tools=TOOLS,
    session_header="session-id",
    id_patterns=traffic.ID_PATTERNS,
    volatile_patterns=traffic.VOLATILE_PATTERNS,
    get_thread=traffic.get_thread,
    iter_sources=traffic.iter_sources,
    iter_spans=traffic.iter_spans,
)
