"""Reads from the recorded requests which injected text reached the model."""

import html
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from msgspec.structs import replace

from tracebench.jsonl import Unvalidated, decode_json
from tracebench.parsers.base import Parser
from tracebench.parsers.hooks import (
    ANCHOR_LENGTH,
    find_delivered_fragments,
    get_additional_context,
    get_background_context,
    set_delivered,
)
from tracebench.trajectory import Injection, ModelCall, Part, Trajectory

# A shorter text could occur in a request by chance.
_MIN_UNEXPECTED_LENGTH = 16


def confirm_injections(trajectory: Trajectory, parser: Parser, session_injections: list[Injection]) -> None:
    """Keep the injections of `trajectory` that a request contained, and add those of hooks that no tap recorded.

    `session_injections` is the hook context in the client's session files.
    """
    calls = trajectory.model_calls or []
    times_by_text: dict[str, int] = {}
    for part, call in _iter_new_texts(calls):
        for text in (part.text, html.unescape(part.text)):  # Clients escape hook output that looks like markup.
            times_by_text.setdefault(text, call.start or 0)
    texts, times = list(times_by_text), list(times_by_text.values())
    last_request_time = max((call.start or 0 for call in calls if call.is_conversation), default=0)
    hooks = {hook.origin: hook for hook in trajectory.hooks or ()}
    recorded = [*(trajectory.injections or ()), *_iter_unexpected_context(trajectory, parser)]
    fragments_by_text: dict[str, list[str]] = {}
    injections = []
    for injection in recorded:
        hook = hooks.get(injection.origin)
        if hook and (hook.start or 0) > last_request_time:
            continue
        if injection.text not in fragments_by_text:
            # Search the next request first, so that the time does not grow with the conversation.
            index = bisect_left(times, hook.start or 0) if hook else 0
            fragments_by_text[injection.text] = _find_fragments(injection, texts[index:] + texts[:index])
        if fragments := fragments_by_text[injection.text]:
            injection.delivered, injection.cut_bytes = None, 0
            set_delivered(injection, fragments)
            injections.append(injection)
            if hook:
                hook.retrieves = True
    marked_injections = _list_marked_context(calls, parser) if trajectory.unwatched_hooks else []
    for candidates in (session_injections, marked_injections):
        untapped = _subtract_injections(candidates, injections, counts_repeats=bool(trajectory.unwatched_hooks))
        injections += [injection for injection in untapped if _find_fragments(injection, texts)]
    trajectory.injections = injections


def _subtract_injections(
    candidates: list[Injection], known: list[Injection], *, counts_repeats: bool
) -> list[Injection]:
    """Return the `candidates` that are not a copy of one of `known`. With `counts_repeats`, each has only one copy."""
    anchors = Counter(injection.text.strip()[:ANCHOR_LENGTH] for injection in known if injection.channel == "hook")
    remainder = []
    for candidate in candidates:
        forms = candidate.text, html.unescape(candidate.text)
        anchor = next((anchor for anchor in +anchors if any(anchor in form for form in forms)), None)
        if anchor is None:
            remainder.append(candidate)
        elif counts_repeats:
            anchors[anchor] -= 1
    return remainder


def _iter_unexpected_context(trajectory: Trajectory, parser: Parser) -> Iterator[Injection]:
    """Yield the distinct context of the hook calls that have no injection yet, as it may be in a request after all."""
    injections = trajectory.injections or ()
    origins = {injection.origin for injection in injections}
    seen_texts = {injection.text for injection in injections}
    for call in trajectory.hooks or ():
        if call.origin in origins or call.timed_out:
            continue
        reply = decode_json(call.output, dict[str, Unvalidated])
        if call.background:
            texts = get_background_context(reply) or parser.get_hook_context(call)
        else:
            context = get_additional_context(reply)
            texts = [context] if len(context.strip()) >= _MIN_UNEXPECTED_LENGTH else []
        for text in texts:
            if text.strip() and text not in seen_texts:
                seen_texts.add(text)
                yield Injection(channel="hook", origin=call.origin, text=text, time=call.start)


def _iter_new_texts(calls: list[ModelCall]) -> Iterator[tuple[Part, ModelCall]]:
    return ((part, call) for call in calls for part in call.new_parts if part.text and part.role != "assistant")


def _list_marked_context(calls: list[ModelCall], parser: Parser) -> list[Injection]:
    """Return each text that the client marked as hook context, as often as one of `calls` has it."""
    injections_by_text: dict[str, list[Injection]] = {}
    for part, call in _iter_new_texts(calls):
        sources = (source for source in parser.iter_sources(part) if source.channel == "hook" and source.text.strip())
        if marked := [
            Injection(channel="hook", origin=origin, text=text, time=call.start) for _, origin, text in sources
        ]:
            injections_by_text.setdefault(part.text, marked)
    if not injections_by_text:
        return []
    injections: list[Injection] = []
    max_counts: Counter[str] = Counter()
    for call in calls:
        counts: Counter[str] = Counter()
        texts = (part.text for part in call.parts if part.role != "assistant")
        for injection in chain.from_iterable(filter(None, map(injections_by_text.get, texts))):
            counts[injection.text] += 1
            if counts[injection.text] > max_counts[injection.text]:
                max_counts[injection.text] += 1
                injections.append(replace(injection))
    return injections


def _find_fragments(injection: Injection, texts: list[str]) -> list[str]:
    """Return the fragments of `injection` that occur in `texts`: all of it, some of its lines, or its two ends."""
    text = injection.text
    if any(text.strip() in other for other in texts):
        return [text]
    # A client may quote or indent each line, or drop the last ones.
    lines = text.split("\n")
    anchor = next((line.strip()[:ANCHOR_LENGTH] for line in lines if line.strip()), "")
    candidates = [other for other in texts if anchor in other]
    line_count = max((_count_leading_lines(lines, request_text) for request_text in candidates), default=0)
    if line_count == len(lines):
        return [text]
    leading_text = "\n".join(lines[:line_count])
    ends = find_delivered_fragments(text, candidates)
    if len(leading_text) >= sum(map(len, ends)):
        return [leading_text] if len(leading_text.strip()) >= ANCHOR_LENGTH else []
    return ends


def _count_leading_lines(lines: list[str], request_text: str) -> int:
    """Return how many of the first `lines` occur in `request_text`, in order."""
    offset = 0
    for index, line in enumerate(map(str.strip, lines)):
        if (offset := request_text.find(line, offset)) < 0:
            return index
        offset += len(line)
    return len(lines)
