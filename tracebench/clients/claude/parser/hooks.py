"""Claude Code's hook protocol: its events, its timeouts, and which output reaches the model."""

from collections.abc import Iterable

from tracebench.jsonl import Unvalidated, decode_json, get_nested
from tracebench.log.records import InstrumentedHook
from tracebench.parsers.hooks import get_block_reason, iter_standard_context
from tracebench.trajectory import HookCall

MAX_CONTEXT_LENGTH = 10_000
MODEL_HOOK_TYPES = ("prompt", "agent")
"""The hook types that send a model request."""
TEXT_CONTEXT_EVENTS = ("SessionStart", "UserPromptSubmit")
"""The events on which output that is not JSON becomes context."""
START_EVENTS = (*TEXT_CONTEXT_EVENTS, "SubagentStart")

_PREVIEW_LENGTH = 2_000
_DEFAULT_TIMEOUT_SECONDS = {"UserPromptSubmit": 30, "SessionEnd": 1.5}
_FEEDBACK_EVENTS = ("Stop", "SubagentStop", "PreToolUse", "PostToolUse")
_CONTEXT_EVENTS = (*START_EVENTS, *_FEEDBACK_EVENTS, "PostToolUseFailure", "PostToolBatch")
_EVENTS_NOT_IN_STREAM = ("SessionEnd", "PreCompact", "PostCompact")


def get_hook_context(call: HookCall) -> Iterable[str]:
    reply = _decode_reply(call)
    specific_output = get_nested(reply, "hookSpecificOutput")
    names_wrong_event = specific_output is not None and get_nested(specific_output, "hookEventName") != call.event
    if names_wrong_event or get_nested(reply, "decision") not in (None, "approve", "block"):
        return ()  # The client rejects the entire reply.
    blocks_prompt = call.event == "UserPromptSubmit" and get_block_reason(call, reply) is not None
    if blocks_prompt or get_nested(reply, "continue") is False:
        return ()  # No request follows.
    return iter_standard_context(
        call, reply, context_events=_CONTEXT_EVENTS, text_events=TEXT_CONTEXT_EVENTS, feedback_events=_FEEDBACK_EVENTS
    )


def get_hook_timeout_seconds(event: str, configured_seconds: float | None) -> float:
    return configured_seconds or _DEFAULT_TIMEOUT_SECONDS.get(event, 600)


def truncate_context(call: HookCall, text: str) -> str:
    """Return the part of `text` that the model receives.

    The client writes long context to a file and sends only its first lines. It never truncates a block reason.
    """
    if len(text) <= MAX_CONTEXT_LENGTH or text == get_block_reason(call, _decode_reply(call)):
        return text
    line_end = text.rfind("\n", _PREVIEW_LENGTH // 2 + 1, _PREVIEW_LENGTH)
    return text[: _PREVIEW_LENGTH if line_end < 0 else line_end]


def is_hook_in_stream(hook: InstrumentedHook) -> bool:
    return hook.type not in (*MODEL_HOOK_TYPES, "module") and hook.event not in _EVENTS_NOT_IN_STREAM


def _decode_reply(call: HookCall) -> Unvalidated:
    """Return the JSON output of `call`. The client reads it after any exit code, but not after an HTTP error status."""
    return decode_json(call.output, dict[str, Unvalidated]) if call.exit_code in range(256) else None
