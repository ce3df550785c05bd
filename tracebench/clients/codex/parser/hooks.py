"""Codex's hook protocol: its events, its timeouts, and which output reaches the model."""

from collections.abc import Iterable

from tracebench.jsonl import Unvalidated
from tracebench.parsers.hooks import decode_hook_reply, iter_standard_context
from tracebench.trajectory import HookCall

START_EVENTS = ("SessionStart", "UserPromptSubmit", "SubagentStart")
_TOOL_EVENTS = ("PreToolUse", "PostToolUse")
_CONTEXT_EVENTS = (*START_EVENTS, *_TOOL_EVENTS)
_FEEDBACK_EVENTS = ("Stop", "SubagentStop", *_TOOL_EVENTS)
_REPLY_KEYS = {"continue", "stopReason", "suppressOutput", "systemMessage", "decision", "reason", "hookSpecificOutput"}


def get_hook_context(call: HookCall) -> Iterable[str]:
    reply = decode_hook_reply(call)
    if reply is not None and not _is_valid_reply(reply, call.event):
        return ()
    text_events = () if call.output.lstrip().startswith(("{", "[")) else START_EVENTS
    return iter_standard_context(
        call, reply, context_events=_CONTEXT_EVENTS, text_events=text_events, feedback_events=_FEEDBACK_EVENTS
    )


def get_hook_timeout_seconds(event: str, configured_seconds: float | None) -> float:
    if event == "SessionEnd":
        return min(configured_seconds or 1, 3)
    return configured_seconds or 600


def _is_valid_reply(reply: dict[str, Unvalidated], event: str) -> bool:
    """Return whether Codex supports every key and value of `reply` on `event`. Otherwise it discards all of it."""
    decision = reply.get("decision")
    reason = reply.get("reason")
    if reply.keys() - _REPLY_KEYS or decision not in (None, "block") or (decision and not reason):
        return False
    if event in _TOOL_EVENTS and (reply.get("suppressOutput") or (reason and not decision)):
        return False
    if event == "PreToolUse" and (reply.get("continue") is False or reply.get("stopReason")):
        return False
    output = reply.get("hookSpecificOutput")
    return output is None or (type(output) is dict and _is_valid_specific_output(output, event))


def _is_valid_specific_output(output: dict[str, Unvalidated], event: str) -> bool:
    # `hookEventName` is required, but need not equal `event`.
    if event not in _CONTEXT_EVENTS or output.get("hookEventName") is None:
        return False
    other_keys = {key for key, value in output.items() if value is not None} - {"hookEventName", "additionalContext"}
    if not other_keys:
        return True
    if event != "PreToolUse":
        return False
    decision = output.get("permissionDecision")
    if decision == "allow":
        return other_keys - {"permissionDecisionReason"} == {"permissionDecision", "updatedInput"}
    return decision == "deny" and other_keys == {"permissionDecision", "permissionDecisionReason"}
