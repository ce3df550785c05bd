"""Formatting and comparison of recorded and user text."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from operator import eq

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Escape the control characters, bidirectional overrides and surrogates in `text`. Newlines and tabs are kept."""
    if text.isprintable():
        return text
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def format_one_line(text: str, width: int | None = None) -> str:
    """Return `text` with whitespace collapsed and control characters escaped, truncated to `width` characters."""
    line = escape_controls(" ".join(text.split()))
    if width is None or len(line) <= width:
        return line
    return line[: width - 1] + "…"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, pluralized with "s" unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_items(items: Sequence[str], max_count: int) -> str:
    """Return the first `max_count` of `items` with commas between them, followed by the number of the others."""
    text = ", ".join(items[:max_count])
    return f"{text} and {len(items) - max_count} more" if len(items) > max_count else text


def count_common_prefix[T](first: Sequence[T], second: Sequence[T]) -> int:
    return sum(takewhile(bool, map(eq, first, second, strict=False)))


def find_changed_range(text: str, other: str) -> tuple[int, int]:
    """Return the start and end of `text` without the prefix and the suffix that it shares with `other`."""
    start = count_common_prefix(text, other)
    return start, len(text) - count_common_prefix(text[start:][::-1], other[start:][::-1])


def iter_strings(value: object) -> Iterator[str]:
    """Yield the strings at any depth of the JSON value `value` in order, without the keys of objects."""
    stack = [value]
    while stack:
        match stack.pop():
            case str(text):
                yield text
            case dict(mapping):
                stack += reversed(mapping.values())
            case list(items):
                stack += reversed(items)
