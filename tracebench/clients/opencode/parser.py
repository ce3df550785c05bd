"""The parser of `opencode run --format json`. It reads the answer; tokens, cost and tool calls come from traffic."""

import re
from collections.abc import Iterator

from msgspec import field

from tracebench.jsonl import JsonStruct, LineDecoder, Unvalidated, as_string, get_nested, to_json_text
from tracebench.parsers.base import CaptureFormat, Parser, ParserInput, Source, ToolTable, set_failure
from tracebench.parsers.spans import Span, find_spans
from tracebench.trajectory import Message, ModelCall, Part, Thread, Trajectory

_TOOLS: ToolTable = {
    "bash": ("shell", "command"),
    "read": ("read", "filePath"),
    "edit": ("edit", "filePath"),
    "write": ("edit", "filePath"),
    "apply_patch": ("edit", ""),
    "glob": ("search", "pattern"),
    "grep": ("search", "pattern"),
    "task": ("delegate", "description"),
}
_LINE_TYPES = ("step_start", "step_finish", "text", "reasoning", "tool_use", "error")
# No mark ends an instruction file, so it extends to the next section of the system prompt.
_FILE = re.compile(
    r"^Instructions from: (?P<name>[^\n]*)\n(?P<text>.*?)"
    r"(?=^Instructions from: |^<mcp_instructions>|^Skills provide specialized|\Z)",
    re.DOTALL | re.MULTILINE,
)
_SKILL = re.compile(r"<skill>\s*<name>(?P<name>[^<]*)</name>(.*?)</skill>", re.DOTALL)
_SKILL_BODY = re.compile(r'\A<skill_content name="(?P<name>[^"]*)">(?P<text>.*)</skill_content>', re.DOTALL)
_SERVER_INSTRUCTIONS = re.compile(r'<server name="(?P<name>[^"]*)">(?P<text>.*?)</server>', re.DOTALL)


class _Line(JsonStruct):
    type: Unvalidated = None
    session_id: Unvalidated = field(default=None, name="sessionID")
    part: Unvalidated = None
    error: Unvalidated = None


_DECODER: LineDecoder[_Line] = LineDecoder(_Line)


def _parse_phase(phase: ParserInput) -> Trajectory:
    trajectory = Trajectory(provider="opencode")
    for order, time, line in _DECODER.decode_stream(phase.stream, phase.counts):
        trajectory.session_id = as_string(line.session_id) or trajectory.session_id
        if line.type == "step_start":
            trajectory.completed = False
            trajectory.answer = trajectory.failure = None
            trajectory.failure_detail = ""
        elif line.type == "text" and not get_nested(line.part, "synthetic"):
            text = as_string(get_nested(line.part, "text")) or ""
            trajectory.messages.append(Message(role="assistant", text=text, time=time, order=order))
            trajectory.answer = f"{trajectory.answer}\n{text}" if trajectory.answer else text
        elif line.type == "step_finish":
            trajectory.completed = get_nested(line.part, "reason") in ("stop", "length")
        elif line.type == "error":
            trajectory.completed = False
            set_failure(trajectory, _describe_error(line.error, phase))
        elif line.type not in _LINE_TYPES:
            phase.counts.unknown_count += 1
    # A compaction's summary looks like an answer, so only the exit code shows that the turn ended.
    if phase.client_processes and phase.client_processes[-1].exit.exit_code != 0:
        trajectory.completed = False
    return trajectory


def _describe_error(error: Unvalidated, phase: ParserInput) -> str:
    """Return the message of `error`. That of an internal error, such as an unknown model, is only in the log."""
    if reference := as_string(get_nested(error, "data", "ref")):
        log = "".join(process.get_text("stderr") for process in phase.client_processes)
        if match := re.search(rf'ref={re.escape(reference)} error="(.*?)(?<!\\)"', log):
            return match[1]
    status = get_nested(error, "data", "statusCode")
    message = as_string(get_nested(error, "data", "message")) or to_json_text(error)
    return f"{status} {message}" if status else message


def _detect_format(line: dict[str, Unvalidated]) -> CaptureFormat | None:
    session_id = as_string(line.get("sessionID"))
    if session_id and line.get("type") in _LINE_TYPES:
        return CaptureFormat(client="opencode", session_id=session_id)
    return None


def _get_thread(call: ModelCall) -> tuple[Thread, str | None]:
    if call.find_part("tool_definition") is None:
        return "side", None
    if "x-parent-session-id" in call.headers:
        return "subagent", call.headers.get("x-session-id")
    return "main", None


def _iter_sources(part: Part) -> Iterator[Source]:
    if part.role == "system":
        yield from (Source("instructions", path, content) for path, content in _FILE.findall(part.text))
        yield from (Source("skill", name, content) for name, content in _SKILL.findall(part.text))


def _iter_spans(part: Part) -> Iterator[Span]:
    if part.role == "system":
        yield from find_spans(_FILE, part.text, "instructions")
        yield from find_spans(_SERVER_INSTRUCTIONS, part.text, "mcp_definition")
        yield from find_spans(_SKILL, part.text, "skill")
    elif part.kind == "tool_result":
        yield from find_spans(_SKILL_BODY, part.text, "skill")


PARSER = Parser(
    parse_phase=_parse_phase,
    detect=_detect_format,
    unrecorded_session_files=(".local/share/opencode/opencode.db*", ".local/share/opencode/tool-output/*"),
    tools=_TOOLS,
    refusal_prefixes=("The user rejected permission to use", "The user has specified a rule which prevents"),
    session_header="x-opencode-session-id",
    id_patterns=(r"\b(ses_\w{20,}|tool_[0-9a-f]{12}\w+)",),
    get_thread=_get_thread,
    iter_sources=_iter_sources,
    iter_spans=_iter_spans,
)
