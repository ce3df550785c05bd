"""Detects that a request lost the prefix which the request before it had cached, and finds the cause."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from tracebench.graders.sources import Content, Segment, SourceKey
from tracebench.log.price import Price
from tracebench.parsers.spans import InputSource
from tracebench.trajectory import ModelCall

BreakCause = Literal["changed", "compaction", "expired", "miss"]

# Providers cache no shorter prompt. With an unchanged prefix, a smaller loss can be a provider's rounding.
_MIN_CACHED_TOKENS = 1024
_INCREMENT_TOKENS = 128
_TTL_SECONDS = 300
_LONG_TTL_SECONDS = 3600
_PREFIX_PARAMETERS = ("thinking", "tool_choice", "reasoning")


class CacheBreak(NamedTuple):
    cause: BreakCause
    source: InputSource | None
    """With `name`, the first content that changed. None if the prefix is unchanged."""
    name: str | None
    rewritten_tokens: int
    """The tokens that the earlier request had cached, and that this one paid for again."""
    extra_cost_usd: float | None
    """Their cost, less the cost of reading them from the cache."""


class Prompt(NamedTuple):
    call: ModelCall
    contents: list[Content]


def count_input_tokens(call: ModelCall) -> int | None:
    """Return the cached and uncached input tokens of `call`, or None if the provider did not report them."""
    tokens = call.tokens
    if tokens.input_tokens is None:
        return None
    return tokens.input_tokens + (tokens.cache_creation_input_tokens or 0) + (tokens.cache_read_input_tokens or 0)


def find_cache_break(
    previous: Prompt, current: Prompt, side_calls: Sequence[ModelCall], price: Price | None
) -> CacheBreak | None:
    """Return the break between two consecutive requests of a conversation, or None if there is none.

    `side_calls` are the client's other requests between them, and `price` is that of `current`.
    """
    lost_tokens = _count_lost_tokens(previous.call, current.call)
    if lost_tokens <= 0:
        return None
    change = _find_change(previous, current)
    was_cached = previous.call.tokens.cache_read_input_tokens or previous.call.tokens.cache_creation_input_tokens
    has_long_ttl = any(b'"ttl":"1h"' in part.data for part in previous.call.parts)
    idle_seconds = ((current.call.start or 0) - (previous.call.start or 0)) / 1e6
    is_expired = idle_seconds >= (_LONG_TTL_SECONDS if has_long_ttl else _TTL_SECONDS)
    cause: BreakCause
    if change is None:
        if lost_tokens < _MIN_CACHED_TOKENS or not (was_cached or is_expired):
            return None
        cause = "expired" if is_expired else "miss"
    elif side_calls and _is_compaction(previous, current, side_calls):
        cause, change = "compaction", ("client", "compaction")
    elif is_expired and not current.call.tokens.cache_read_input_tokens:
        cause, change = "expired", None
    else:
        cause = "changed"
    source, name = change or (None, None)
    return CacheBreak(cause, source, name, lost_tokens, _compute_cost(current.call, lost_tokens, price, has_long_ttl))


def _count_lost_tokens(previous: ModelCall, current: ModelCall) -> int:
    previous_total, total = count_input_tokens(previous), count_input_tokens(current)
    read_tokens = current.tokens.cache_read_input_tokens
    if previous_total is None or total is None or read_tokens is None or previous_total < _MIN_CACHED_TOKENS:
        return 0
    if previous.tokens.cache_creation_input_tokens is None:  # The provider caches every prefix, and reports no writes.
        cached_tokens = previous_total - previous_total % _INCREMENT_TOKENS
    else:
        cached_tokens = previous_total - (previous.tokens.input_tokens or 0)
    return min(cached_tokens, total) - read_tokens


def _compute_cost(call: ModelCall, token_count: int, price: Price | None, has_long_ttl: bool) -> float | None:
    if price is None:
        return None
    rate = price.input
    if call.tokens.cache_creation_input_tokens:
        rate = (has_long_ttl and price.long_cache_write) or price.cache_write
    if rate is None or price.cache_read is None:
        return None
    return round(token_count * (rate - price.cache_read) / 1e6, 10)


def _is_compaction(previous: Prompt, current: Prompt, side_calls: Sequence[ModelCall]) -> bool:
    """Return whether `current` replaces the history of `previous`, or has the output of one of `side_calls`."""
    if len(current.contents) <= len(previous.contents):
        return True
    summaries = [part.text.strip() for call in side_calls for part in call.output if part.text.strip()]
    new_parts = [content.part for content in set(current.contents).difference(previous.contents)]
    return any(
        part.label == "compaction" or (part.role == "user" and any(summary in part.text for summary in summaries))
        for part in new_parts
    )


def _find_change(previous: Prompt, current: Prompt) -> SourceKey | None:
    """Return the source of the first content of `previous` that `current` does not repeat, or None."""
    if previous.call.requested_model != current.call.requested_model:
        return "client", "model"
    old, new = ([content for content in prompt.contents if not content.is_deferred] for prompt in (previous, current))
    index = next((index for index, content in enumerate(old) if new[index : index + 1] != [content]), None)
    if index is None:
        for name in _PREFIX_PARAMETERS:
            if previous.call.find_part("parameter", name) != current.call.find_part("parameter", name):
                return "client", name
        return None
    if index == len(new) or new[index] in old[index:]:
        segments = old[index].segments
    elif old[index] in new[index:]:
        segments = new[index].segments
    else:
        segments = [*_iter_changed_segments(new[index], old[index]), *_iter_changed_segments(old[index], new[index])]
    # A client's wrapper comes before the text that an add-on inserts.
    segment = next((item for item in segments if item.source != "client"), None) or next(iter(segments), None)
    return (segment.source, segment.name) if segment else ("unknown", "")


def _iter_changed_segments(content: Content, other: Content) -> Iterator[Segment]:
    """Yield the segments of `content` from its first difference from `other`, up to the first that `other` has too."""
    text, other_text = content.part.text, other.part.text
    offset = bisect_left(range(1, len(text) + 1), True, key=lambda length: text[:length] != other_text[:length])
    other_texts = {other_text[segment.start : segment.end] for segment in other.segments}
    for segment in content.segments:
        segment_text = text[segment.start : segment.end]
        if segment.end <= offset and (segment_text or (text != other_text and not segment.bytes)):
            continue
        if segment_text and segment.source != "client" and segment_text in other_texts:
            return
        yield segment
