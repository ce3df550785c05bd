"""How Codex marks its requests, and the text that it adds to them."""

import re
from collections.abc import Iterator

from tracebench.jsonl import Unvalidated, as_string, decode_json, get_nested
from tracebench.parsers.base import Source, SourceChannel
from tracebench.parsers.spans import Span, find_spans, strip_span
from tracebench.trajectory import ModelCall, Part, Thread

_METADATA_KEY = "x-codex-turn-metadata"
# A custom provider gets no labels, so a prefix identifies the text there.
_SOURCES: tuple[tuple[str, tuple[str, ...], SourceChannel, str], ...] = (
    ("agents_md.instructions", ("# AGENTS.md", "<user_instructions>"), "instructions", "AGENTS.md"),
    ("host_skills.instructions", ("<skills_instructions>", "<skill>"), "skill", ""),
    ("memories.instructions", (), "memory", "memory_summary.md"),
    ("hooks.additional_context", (), "hook", ""),
)

_INSTRUCTIONS = re.compile(r"\A.*?<(?:user_)?instructions>(?P<text>.*)</(?:user_)?instructions>", re.S | re.I)
_MEMORY = re.compile(r"=+ MEMORY_SUMMARY BEGINS =+\n(?P<text>.*?)=+ MEMORY_SUMMARY ENDS =+", re.S)
_SKILL_ENTRY = re.compile(r"^- (?P<name>\S+?): .*\(file: .*\)$", re.M)
_SKILL_BODY = re.compile(r"\A<skill>\s*<name>(?P<name>[^<]*)</name>(?P<text>.*)</skill>", re.S)
_NAMESPACE_ENTRY = re.compile(r"^- mcp__(?P<name>[^\s:]+).*", re.M)
_NAMESPACE_DEFINITION = re.compile(
    r'\{"type":"namespace","name":"mcp__(?P<name>[^"]+)".*?(?=,\{"type":"namespace"|\]\Z)', re.S
)
_RESULT_HEADER = re.compile(r"\A(?:Chunk ID|Wall time|Script \w+|Exit code)(?:.*\n){1,6}?Output:\n*")
ID_PATTERNS = (r'(?:session ID |cell ID |"session_id": ?)(\d+)', r'"(?:agent_)?nickname": ?"([^"]+)')
VOLATILE_PATTERNS = (
    r"<(?:current_date|timezone)>([^<]*)",
    r'(?:Wall time:? |"wall_time_seconds": ?)([\d.e-]+)',
    r'(?:Chunk ID: |"chunk_id": ?")(\w+)',
    r'(?:Original token count: |"original_token_count": ?)(\d+)',
)


def get_thread(call: ModelCall) -> tuple[Thread, str | None]:
    # A WebSocket's headers describe only its first message, so each message has its own.
    metadata = call.find_part("parameter", "client_metadata")
    headers = call.headers | ((metadata and decode_json(metadata.data, dict[str, Unvalidated])) or {})
    turn_metadata = decode_json(as_string(headers.get(_METADATA_KEY)) or "", Unvalidated)
    subagent_kind = headers.get("x-openai-subagent")
    if get_nested(turn_metadata, "request_kind") not in (None, "turn") or subagent_kind not in (None, "collab_spawn"):
        return "side", None
    return ("subagent", call.headers.get("thread-id")) if subagent_kind else ("main", None)


def iter_sources(part: Part) -> Iterator[Source]:
    for label, prefixes, channel, origin in _SOURCES:
        if part.kind == "text" and (part.label == label or part.text.startswith(prefixes)):
            yield Source(channel, origin, part.text)


def iter_spans(part: Part) -> Iterator[Span]:
    text = part.text
    if part.kind == "tool_result":
        yield from find_spans(_RESULT_HEADER, text, "client")
        if part.name == "tool_search":
            yield from find_spans(_NAMESPACE_DEFINITION, text, "mcp_definition")
        return
    for channel, origin, _ in iter_sources(part):
        if channel == "hook":
            yield strip_span(Span("hook", "", 0, len(text)), text)
        elif channel == "instructions":
            yield from find_spans(_INSTRUCTIONS, text, channel, origin)
        elif channel == "skill":
            yield from find_spans(_SKILL_BODY, text, channel)
            yield from find_spans(_SKILL_ENTRY, text, channel)
    if part.role == "system" and "MEMORY_SUMMARY BEGINS" in text:
        yield from find_spans(_MEMORY, text, "memory", "memory_summary.md")
    if text.startswith("<tools>"):
        yield from find_spans(_NAMESPACE_ENTRY, text, "mcp_definition")
