"""Explains why a hook that fired delivered nothing to the model. An explanation contains none of the hook's output."""

import msgspec
from msgspec.structs import replace

from tracebench.graders.replay import Replay
from tracebench.jsonl import Unvalidated, decode_json, get_nested
from tracebench.parsers.base import Parser
from tracebench.parsers.hooks import get_additional_context
from tracebench.parsers.phase import get_parser
from tracebench.trajectory import HookCall, Trajectory


def explain_undelivered_hook(run: Replay, name: str) -> str:
    """Return why the hook `name` delivered nothing in `run`, or "" if it did, never fired, or that is unknown."""
    phases = [phase for phase in run.phases.values() if any(call.name == name for call in phase.hooks or ())]
    calls = [(phase, call) for phase in phases for call in phase.hooks or () if call.name == name]
    origins = {injection.origin for phase in run.phases.values() for injection in phase.injections or ()}
    if not calls or any(call.origin in origins for _, call in calls):
        return ""
    if not all(phase.has_all_injections for phase in phases):
        return ""
    # The call with the most output is the most likely to be meant for the model.
    phase, call = max(calls, key=lambda pair: len(pair[1].output.strip()))
    return _explain_call(get_parser(run.header.client), phase, call)


def _explain_call(parser: Parser, phase: Trajectory, call: HookCall) -> str:
    if call.timed_out:
        return "it timed out"
    if call.exit_code != 0:
        return f"it exited {call.exit_code}" if call.exit_code else "it did not start, or was killed"
    if not call.output.strip():
        return "it printed only to stderr" if call.stderr.strip() else "it printed nothing"
    if _has_context(parser, call):
        request_times = (request.start or 0 for request in phase.model_calls or () if request.is_conversation)
        if call.background or max(request_times, default=0) < (call.start or 0):
            return "no request followed its output"
        return "the client did not add its output to a request"
    valid_reply = {"hookSpecificOutput": {"hookEventName": call.event, "additionalContext": "text"}}
    if not _has_context(parser, replace(call, output=msgspec.json.encode(valid_reply).decode())):
        return f"the client takes no context from this {call.event} call"
    reply = decode_json(call.output, dict[str, Unvalidated])
    if reply is None:
        output_type = "invalid JSON" if call.output.lstrip().startswith("{") else "plain text"
        return f"it printed {output_type}, and {call.event} needs JSON with hookSpecificOutput.additionalContext"
    if not get_additional_context(reply).strip():
        if "additionalContext" in reply:
            return "its additionalContext is not inside hookSpecificOutput"
        return "its JSON has no text in hookSpecificOutput.additionalContext"
    if get_nested(reply, "hookSpecificOutput", "hookEventName") != call.event:
        return f'its hookSpecificOutput.hookEventName is not "{call.event}"'
    return "another key of its JSON made the client stop, or reject the reply"


def _has_context(parser: Parser, call: HookCall) -> bool:
    return any(text.strip() for text in parser.get_hook_context(call))
