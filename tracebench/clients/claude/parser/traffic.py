"""How Claude Code marks its requests, and the text that it adds to them."""

import re
from collections.abc import Iterator

from tracebench.parsers.base import Source
from tracebench.parsers.spans import Span, find_spans, iter_match_spans
from tracebench.trajectory import ModelCall, Part, Thread

_SIDE_PROMPT_MARKERS = ("CRITICAL: Respond with TEXT ONLY", "SUGGESTION MODE")
_HOOK_PROMPT_MARKERS = ("You are verifying a stop condition", "You are evaluating a hook")
_SECTION_END = r"(?=\n\n?</system-reminder>|\Z)"
_FILE = re.compile(
    rf"^Contents of (?P<name>\S[^\n]*?) \(([^\n]*)\):\n(?P<text>.*?)(?:(?=^Contents of /)|{_SECTION_END})", re.M | re.S
)
_HOOK_MARKER = r" hook (?:additional context|success): "
# Hook context has no end mark, so it ends at the next section that the client is known to add.
_NEXT_SECTION = rf"\S+{_HOOK_MARKER}|# Environment|# MCP Server|The following (?:skills|deferred)|Today's date"
_HOOK = re.compile(
    rf"^(?P<name>\S+){_HOOK_MARKER}(?P<text>.*?)(?:(?=\n\n?(?:{_NEXT_SECTION}))|{_SECTION_END})", re.M | re.S
)
_SKILL_BODY = re.compile(r"Base directory for this skill: (?:[^\n]*/)?(?P<name>[^\n/]+)\n(?P<text>.*)", re.S)
_SKILL_LISTING = re.compile(r"The following skills are available[^\n]*\n+((?:[^\n]+\n?)*)")

_SKILL_ENTRY = re.compile(r"^- (?P<name>\S+?)(?=:\s|$).*(?:\n(?!- |</system-reminder>).+)*", re.M)
_QUOTED_LINE = re.compile(r"^> ?(.*(?:\n(?=>))?)", re.M)
_HOOK_FEEDBACK = re.compile(
    rf"^(?P<name>\w+)(?::\S+)? hook (?:feedback|error):\s(?P<text>.*?){_SECTION_END}", re.M | re.S
)
_DEFERRED_TOOLS = re.compile(r"^mcp__(?P<name>\S+?)__\S+$(?:\nmcp__(?P=name)__\S+$)*", re.M)
_SERVER_SECTION = re.compile(
    rf"^# MCP Server Instructions\n.*?(?:(?=\n\n(?:{_NEXT_SECTION}|<total_tokens>))|{_SECTION_END})", re.M | re.S
)
# A heading in a server's own instructions usually has a capital or a space, which its name does not.
_SERVER_INSTRUCTIONS = re.compile(r"^## (?P<name>\S+)\n(?P<text>.*?)(?=\n\n## [a-z]\S*\n|\Z)", re.M | re.S)
_REMINDER = re.compile(r"\n{0,2}<system-reminder>.*?</system-reminder>\n*", re.S)
ID_PATTERNS = (r"\b(?:agentId: |agent-|to: '|with ID: |<task[-_]id>|/tasks/|/tool-results/)((?=\w*\d)\w{6,}|b\w{8}\b)",)
VOLATILE_PATTERNS = (r"^x-anthropic-billing-header:(.*)", r"OS Version: (.*)", r"duration_ms(?:: |>)([\d.e-]+)")


def get_thread(call: ModelCall) -> tuple[Thread, str | None]:
    """Return the thread of `call`. A gateway, Bedrock and Vertex get no request class, so the prompt decides there."""
    request_class = call.headers.get("x-claude-code-request-class")
    agent = call.headers.get("x-claude-code-agent-id")
    if request_class is None:
        is_side = _is_side_request(call)
    else:
        # A hook of type `agent` has the class of a subagent, but no id.
        is_side = request_class in ("compaction", "auxiliary") or (request_class != "main" and not agent)
    if is_side:
        return "side", None
    return ("subagent", agent) if agent else ("main", None)


def _is_side_request(call: ModelCall) -> bool:
    tool = call.find_part("tool_definition")
    if tool is None or tool.name == "web_search":
        return True
    last_prompt = next((part.text for part in reversed(call.parts) if part.role == "user" and part.kind == "text"), "")
    if any(marker in last_prompt for marker in _SIDE_PROMPT_MARKERS):
        return True
    for part in call.parts:
        if part.role != "system":
            break
        if part.kind == "text" and part.text.startswith(_HOOK_PROMPT_MARKERS):
            return True
    return False


def iter_sources(part: Part) -> Iterator[Source]:
    if part.kind != "text":
        return
    text = part.text
    if "Contents of " in text:
        for path, description, content in _FILE.findall(text):
            yield Source("memory" if "auto-memory" in description else "instructions", path, content)
    if " hook " in text:
        for event, content in _HOOK.findall(text):
            yield Source("hook", event, content)
    if match := _SKILL_BODY.search(text):
        yield Source("skill", match[1], match[2])
    if match := _SKILL_LISTING.search(text):
        yield Source("skill", "", match[1])


def iter_spans(part: Part) -> Iterator[Span]:
    text = part.text
    # A substring test is much faster than a pattern that starts with `^`.
    if " hook " in text:
        if " hook additional context: " in text or " hook success: " in text:
            yield from find_spans(_HOOK, text, "hook")
        if " hook feedback:" in text or " hook error:" in text:
            yield from find_spans(_HOOK_FEEDBACK, text, "hook")
    reminder_start = text.find("<system-reminder>")
    if part.kind == "text" or reminder_start >= 0:
        yield from _iter_file_spans(text)
    if part.kind == "text":
        yield from find_spans(_SKILL_BODY, text, "skill")
        for listing in _SKILL_LISTING.finditer(text):
            yield from find_spans(_SKILL_ENTRY, text, "skill", within=listing.span(1))
        if "# MCP Server Instructions" in text and (section := _SERVER_SECTION.search(text)):
            yield from find_spans(_SERVER_INSTRUCTIONS, text, "mcp_definition", within=section.span())
        if "deferred tools" in text:
            yield from find_spans(_DEFERRED_TOOLS, text, "mcp_definition")
    if part.kind == "tool_result" and reminder_start >= 0:
        yield from find_spans(_REMINDER, text, "client", within=(max(reminder_start - 2, 0), len(text)))


def _iter_file_spans(text: str) -> Iterator[Span]:
    if "Contents of " not in text:
        return
    for match in _FILE.finditer(text):
        if "auto-memory" not in match[2]:
            yield from iter_match_spans(match, "instructions")
        elif lines := list(_QUOTED_LINE.finditer(text, *match.span("text"))):
            yield from (Span("memory", match["name"], *line.span(1)) for line in lines)
        else:
            yield from iter_match_spans(match, "memory")
