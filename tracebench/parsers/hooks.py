"""Parses hook calls from their taps, and the context that hooks, the context command and native memory inject."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator

import msgspec

from tracebench.jsonl import JsonStruct, Unvalidated, as_string, decode_json, get_nested
from tracebench.log.events import Event
from tracebench.log.processes import Process
from tracebench.log.records import Instrumentation, InstrumentedHook
from tracebench.parsers.base import Parser
from tracebench.tokens import sum_if_known
from tracebench.trajectory import HookCall, Injection, Trajectory

# The client starts its timer before the tap does, so a hook that times out is recorded as slightly below its timeout.
_TAP_START_MS = 250
# The length of the prefix or suffix that is searched for in a client's truncated copy of a text.
ANCHOR_LENGTH = 64


class _HookInput(JsonStruct):
    hook_event_name: Unvalidated = None
    tool_use_id: Unvalidated = None


def add_hooks(
    trajectory: Trajectory, parser: Parser, wiring: Instrumentation, processes: list[Process], end_time: int
) -> None:
    """Set the hook calls of `trajectory` from `processes`. `end_time` is the time of the phase's last event."""
    hooks_by_name = {hook.name: hook for hook in wiring.hooks}
    calls = [
        _parse_hook_call(process, parser, hooks_by_name.get(process.start.name), end_time)
        for process in processes
        if process.start_event.source == "hook"
    ]
    untapped_hooks = [hook for hook in wiring.hooks if not hook.tapped]
    reported_hooks = []
    if trajectory.hooks is not None:
        reported_hooks = [hook for hook in untapped_hooks if parser.is_hook_in_stream(hook)]
        calls += _find_untapped_calls(trajectory.hooks, calls, reported_hooks, {hook.event for hook in wiring.hooks})
    trajectory.hooks = sorted(calls, key=lambda call: call.start or 0)
    trajectory.unwatched_hooks = [hook.name for hook in untapped_hooks if hook not in reported_hooks]


def _parse_hook_call(process: Process, parser: Parser, hook: InstrumentedHook | None, end_time: int) -> HookCall:
    stdin = process.get_text("stdin")
    hook_input = decode_json(stdin, _HookInput) or _HookInput()
    event = hook.event if hook else (as_string(hook_input.hook_event_name) or "")
    timeout_ms = parser.get_hook_timeout_seconds(event, hook.timeout_seconds if hook else None) * 1000
    status = process.exit
    was_killed = status.error is None and (status.exit_code is None or status.exit_code < 0)
    elapsed_ms = status.duration_ms
    if elapsed_ms is None:
        elapsed_ms = (end_time - process.start_event.time) / 1000
    return HookCall(
        origin=process.start_event.origin,
        name=process.start.name,
        event=event,
        start=process.start_event.time,
        duration_ms=status.duration_ms,
        exit_code=status.exit_code,
        timed_out=status.timed_out or (was_killed and elapsed_ms + _TAP_START_MS >= timeout_ms),
        background=hook is not None and hook.background,
        input=stdin,
        output=process.get_text("stdout"),
        stderr=process.get_text("stderr") or status.error or "",
        tool_call_id=as_string(hook_input.tool_use_id),
    )


def _find_untapped_calls(
    stream_calls: list[HookCall],
    tapped_calls: list[HookCall],
    hooks: list[InstrumentedHook],
    configured_events: set[str],
) -> list[HookCall]:
    """Return the `stream_calls` that are not in `tapped_calls`: calls of the untapped `hooks` or of undeclared ones.

    The stream does not identify the hook of a call, so calls are matched by event and output.
    """
    surplus_by_event = Counter(call.event for call in stream_calls)
    surplus_by_event.subtract(call.event for call in tapped_calls)
    tapped_outputs = Counter((call.event, call.output.strip()) for call in tapped_calls)
    untapped_calls = []
    for call in stream_calls:
        names = [hook.name for hook in hooks if hook.event == call.event]
        key = call.event, call.output.strip()
        if tapped_outputs[key]:
            tapped_outputs[key] -= 1
        elif surplus_by_event[call.event] > 0 and (names or call.event not in configured_events):
            surplus_by_event[call.event] -= 1
            untapped_calls.append(msgspec.structs.replace(call, name=names[0] if len(names) == 1 else call.name))
    return untapped_calls


def decode_hook_reply(call: HookCall) -> Unvalidated:
    """Return the JSON object that `call` printed, or None if it printed none or did not exit 0."""
    return decode_json(call.output, dict[str, Unvalidated]) if call.exit_code == 0 else None


def get_block_reason(call: HookCall, reply: Unvalidated) -> str | None:
    """Return the reason that a Claude or Codex hook `call` blocked, or None if it did not block."""
    specific_output = get_nested(reply, "hookSpecificOutput")
    # A headless client treats "ask" as "deny".
    if call.event == "PreToolUse" and get_nested(specific_output, "permissionDecision") in ("deny", "ask"):
        return as_string(get_nested(specific_output, "permissionDecisionReason")) or ""
    if get_nested(reply, "decision") == "block":
        return as_string(get_nested(reply, "reason")) or ""
    return call.stderr.strip() if call.exit_code == 2 else None


def get_additional_context(reply: Unvalidated) -> str:
    return as_string(get_nested(reply, "hookSpecificOutput", "additionalContext")) or ""


def get_background_context(reply: Unvalidated) -> list[str]:
    """Return the texts in a background hook's `reply` that the client may add to a later request."""
    return list(filter(None, (as_string(get_nested(reply, "systemMessage")), get_additional_context(reply))))


def iter_standard_context(
    call: HookCall,
    reply: Unvalidated,
    *,
    context_events: Collection[str],
    text_events: Collection[str],
    feedback_events: Collection[str],
) -> Iterator[str]:
    """Yield the texts that `call` injects under the hook protocol of Claude and Codex.

    These are `additionalContext` for `context_events`, non-JSON output for `text_events`, and the block reason for
    `feedback_events`.
    """
    if call.event in context_events:
        yield get_additional_context(reply)
    if call.event in text_events and call.exit_code == 0 and reply is None:
        yield call.output.strip()
    if call.event in feedback_events:
        yield get_block_reason(call, reply) or ""


def add_injections(trajectory: Trajectory, parser: Parser, processes: list[Process], events: list[Event]) -> None:
    """Replace the injections that `parser` read from session files with those recorded in `processes` and `events`."""
    context_commands = [process for process in processes if process.start.role == "context"]
    trajectory.context_command_ms = sum_if_known(process.exit.duration_ms for process in context_commands)
    trajectory.injections = [
        *_parse_memory_injections(parser, events),
        *_parse_command_injections(context_commands),
        *_parse_hook_injections(trajectory, parser),
    ]


def _parse_memory_injections(parser: Parser, events: list[Event]) -> Iterator[Injection]:
    for event in events:
        if event.source == "workspace" and event.kind == "memory":
            text = event.data.decode(errors="replace")
            if loaded_text := parser.load_memory(event.origin.rpartition("/")[2], text):
                injection = Injection(channel="memory", origin=event.origin, text=text, time=event.time)
                set_delivered(injection, [loaded_text])
                yield injection


def _parse_command_injections(commands: list[Process]) -> Iterator[Injection]:
    for process in commands:
        if process.exit.exit_code == 0 and (text := process.get_text("stdout").strip()):
            yield Injection(
                channel="context", origin=process.start_event.origin, text=text, time=process.start_event.time
            )


def _parse_hook_injections(trajectory: Trajectory, parser: Parser) -> Iterator[Injection]:
    """Yield the injections of `trajectory.hooks`, setting each call's `retrieves` and extending `unwatched_hooks`."""
    session_injections = trajectory.injections or []
    session_entries = {(injection.origin, injection.text) for injection in session_injections}
    session_texts = sorted(text for _, text in session_entries)
    unmatched_texts = Counter(injection.text for injection in session_injections)
    max_bytes = parser.max_context_bytes
    for call in trajectory.hooks or ():
        texts = [] if call.timed_out else [text for text in parser.get_hook_context(call) if text.strip()]
        if call.background:
            candidates = get_background_context(decode_hook_reply(call)) or texts
            texts = _match_background_texts(candidates, unmatched_texts, max_bytes)
            if candidates and trajectory.injections is None:
                trajectory.unwatched_hooks.append(call.name)
        elif not texts and session_entries:
            # The session files take precedence over the parser's list of events that accept context.
            context = get_additional_context(decode_hook_reply(call))
            if context and (call.event, context) in session_entries:
                texts = [context]
        call.retrieves = bool(texts) or call.event in parser.start_events
        end_time = call.start and call.start + round((call.duration_ms or 0) * 1000)
        for text in texts:
            injection = Injection(channel="hook", origin=call.origin, text=text, time=end_time)
            if max_bytes and len(text.encode()) > max_bytes:
                fragments = find_delivered_fragments(text, session_texts)
                if not fragments and (truncated_text := parser.truncate_context(call, text)):
                    fragments = [truncated_text]
                set_delivered(injection, fragments)
            yield injection


def _match_background_texts(candidates: list[str], unmatched_texts: Counter[str], max_bytes: int | None) -> list[str]:
    """Return the `candidates` that are in `unmatched_texts`, whole or truncated, and remove each match from it.

    A background hook's text is delivered only if a request follows its exit, which only the session files show.
    """
    delivered_texts = []
    for text in candidates:
        may_be_truncated = max_bytes is not None and len(text.encode()) > max_bytes
        for session_text in +unmatched_texts:
            if session_text == text or (may_be_truncated and find_delivered_fragments(text, [session_text])):
                unmatched_texts[session_text] -= 1
                delivered_texts.append(text)
                break
    return delivered_texts


def set_delivered(injection: Injection, fragments: list[str]) -> None:
    """Set `delivered` and `cut_bytes` of `injection` from its delivered `fragments`. An empty list means unknown."""
    if not fragments:
        injection.cut_bytes = None
    elif fragments != [injection.text]:
        injection.delivered = "\n".join(fragments)
        injection.cut_bytes = len(injection.text.encode()) - len("".join(fragments).encode())


def find_delivered_fragments(text: str, session_texts: list[str]) -> list[str]:
    """Return the longest match of `text` in `session_texts`: all of it, or a prefix and an optional suffix."""
    if any(text.strip() in session_text for session_text in session_texts):
        return [text]
    matches = (_find_prefix_and_suffix(text, session_text) for session_text in session_texts)
    return max(matches, key=lambda fragments: sum(map(len, fragments)), default=[])


def _find_prefix_and_suffix(text: str, preview: str) -> list[str]:
    if not (prefix := _find_longest_prefix(text, preview).removesuffix("\n")):
        return []
    suffix = _find_longest_prefix(text[len(prefix) :][::-1], preview.partition(prefix)[2][::-1])[::-1]
    return [prefix, suffix] if suffix else [prefix]


def _find_longest_prefix(text: str, preview: str) -> str:
    """Return the longest prefix of `text` at the first occurrence of its anchor in `preview`, or "" if none."""
    if (offset := preview.find(text[:ANCHOR_LENGTH])) < 0:
        return ""
    length = bisect_left(range(len(text)), True, key=lambda index: not preview.startswith(text[: index + 1], offset))
    return text[:length]
