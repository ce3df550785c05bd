"""The parser of Gemini CLI's stream and session files."""

from tracebench.clients.gemini.parser import traffic
from tracebench.clients.gemini.parser.document import is_document
from tracebench.clients.gemini.parser.phase import parse_phase
from tracebench.clients.gemini.parser.session import TOOLS
from tracebench.jsonl import Unvalidated, as_string, decode_json, get_nested
from tracebench.parsers.base import CaptureFormat, Parser
from tracebench.parsers.hooks import get_additional_context
from tracebench.trajectory import HookCall

_HOOK_EVENTS = (
    "SessionStart", "SessionEnd", "BeforeAgent", "AfterAgent", "BeforeModel", "AfterModel", "BeforeToolSelection",
    "BeforeTool", "AfterTool", "PreCompress", "Notification",
)  # fmt: skip

_FEEDBACK_EVENTS = ("BeforeTool", "AfterTool", "AfterAgent")
# The client keeps this much of the end of a long tool result, which is where it appends hook context.
_RESULT_TAIL_BYTES = 31_000


def _detect_format(line: dict[str, Unvalidated]) -> CaptureFormat | None:
    line_type = line.get("type")
    if "projectHash" in line or line_type == "gemini":
        session_id = as_string(line.get("sessionId"))
        is_subagent = line.get("kind") == "subagent"
        return CaptureFormat(client="gemini", is_session_file=True, session_id=session_id, is_subagent=is_subagent)
    if line_type == "init" or "tool_id" in line or (line_type == "result" and "stats" in line) or is_document(line):
        return CaptureFormat(client="gemini", session_id=as_string(line.get("session_id")))
    return None


def _get_hook_context(call: HookCall) -> list[str]:
    # The client reads the reply after any exit code, from stderr if stdout is empty.
    output = call.output.strip() or call.stderr.strip()
    reply = decode_json(output, dict[str, Unvalidated])
    if reply is None and (call.exit_code or 0) > 1:
        reply = {"decision": "deny", "reason": output}
    if call.event == "SessionStart":
        return [get_additional_context(reply)]
    if get_nested(reply, "continue") is False:
        return []
    if get_nested(reply, "decision") in ("block", "deny"):
        return [as_string(get_nested(reply, "reason")) or ""] if call.event in _FEEDBACK_EVENTS else []
    if call.event == "BeforeModel":
        return list(traffic.iter_request_edits(call, reply))
    if call.event == "AfterTool":
        # Context is appended to the tool's output, and the model receives a failed tool's error instead of its output.
        error = get_nested(decode_json(call.input, dict[str, Unvalidated]), "tool_response", "error")
        return [] if error else [get_additional_context(reply)]
    return [get_additional_context(reply)] if call.event == "BeforeAgent" else []


PARSER = Parser(
    parse_phase=parse_phase,
    detect=_detect_format,
    unrecorded_session_files=(".gemini/tmp/*/logs.json",),
    get_hook_context=_get_hook_context,
    hook_events=_HOOK_EVENTS,
    start_events=("SessionStart", "BeforeAgent"),
    max_context_bytes=_RESULT_TAIL_BYTES,
    load_memory=lambda filename, text: text if filename in ("MEMORY.md", "GEMINI.md") else None,
    tools=TOOLS,
    id_patterns=traffic.ID_PATTERNS,
    get_thread=traffic.get_thread,
    iter_sources=traffic.iter_sources,
    iter_spans=traffic.iter_spans,
)
