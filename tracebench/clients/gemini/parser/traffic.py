"""How to tell Gemini CLI's requests apart, which no header does, and the text that it adds to them."""

import re
from collections.abc import Iterator
from typing import Literal

from tracebench.jsonl import Unvalidated, as_list, as_string, decode_json, get_nested
from tracebench.parsers.base import Source
from tracebench.parsers.spans import Span, find_spans, iter_match_spans
from tracebench.text import find_changed_range
from tracebench.trajectory import HookCall, ModelCall, Part, Thread

_FILE = re.compile(r"--- Context from: (?P<name>[^\n]*) ---\n(?P<text>.*?)--- End of Context from", re.DOTALL)
_SKILL = re.compile(r"<skill>\s*<name>(?P<name>[^<]*)</name>(.*?)</skill>", re.DOTALL)
_SKILL_BODY = re.compile(r'\A<activated_skill name="(?P<name>[^"]*)">(?P<text>.*)</activated_skill>', re.DOTALL)
_HOOK = re.compile(r"\n{0,2}<hook_context>(?P<text>.*?)</hook_context>", re.DOTALL)
_SERVER_INSTRUCTIONS = re.compile(
    r"tool server '(?P<name>[^\n]*)':\n---\[start of server instructions\]---(?P<text>.*?)---\[end of server", re.DOTALL
)
# One alternation of the two would have no literal prefix to search for.
_RESULT_START = re.compile(r"\A<untrusted_context>\n")
_RESULT_END = re.compile(r"\n</untrusted_context>\n*")
# The client names a saved output after its call id.
ID_PATTERNS = (r"(?:PGID|Background PIDs): (\d+)", r"\b[a-z_]+_(\d{13}_\d+(?:_\w+)?)\b")


def get_thread(call: ModelCall) -> tuple[Thread, str | None]:
    tool = call.find_part("tool_definition")
    if tool is None or not tool.name:  # The web tools send requests with one unnamed tool that the provider runs.
        return "side", None
    if call.find_part("tool_definition", "complete_task"):
        return "subagent", None
    return "main", None


def iter_sources(part: Part) -> Iterator[Source]:
    if part.kind == "text":
        for path, content in _FILE.findall(part.text):
            yield Source(_get_file_channel(path), path, content)
        for name, content in _SKILL.findall(part.text):
            yield Source("skill", name, content)


def _get_file_channel(path: str) -> Literal["memory", "instructions"]:
    return "memory" if "/memory/" in path else "instructions"


def iter_spans(part: Part) -> Iterator[Span]:
    text = part.text
    if "<hook_context>" in text and part.role == "user":  # The system prompt explains the tag.
        yield from find_spans(_HOOK, text, "hook")
    for match in _FILE.finditer(text):
        yield from iter_match_spans(match, _get_file_channel(match["name"]))
    if part.kind == "text":
        yield from find_spans(_SERVER_INSTRUCTIONS, text, "mcp_definition")
        yield from find_spans(_SKILL, text, "skill")
    else:
        yield from find_spans(_SKILL_BODY, text, "skill")
        yield from find_spans(_RESULT_START, text, "client")
        yield from find_spans(_RESULT_END, text, "client")


def iter_request_edits(call: HookCall, reply: Unvalidated) -> Iterator[str]:
    """Yield the text that the `BeforeModel` hook `call` added to each message of the request, by its `reply`."""
    originals = _list_contents(decode_json(call.input, dict[str, Unvalidated]))
    edits = _list_contents(get_nested(reply, "hookSpecificOutput"))
    unchanged = set(originals).intersection(edits)
    replaced = [content for content in originals if content not in unchanged]
    for content in edits:
        if content not in unchanged:
            yield min((_subtract_text(content, original) for original in replaced), key=len, default=content).strip()


def _list_contents(value: Unvalidated) -> list[str]:
    messages = as_list(get_nested(value, "llm_request", "messages"))
    return [as_string(get_nested(message, "content")) or "" for message in messages]


def _subtract_text(text: str, original: str) -> str:
    """Return `text` without the prefix and the suffix that it shares with `original`."""
    return text[slice(*find_changed_range(text, original))]
