"""Spans: the ranges of a request's text that a client marks as coming from one source."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

InputSource = Literal[
    "client", "prompt", "instructions", "skill", "mcp_definition", "mcp_result", "hook", "context", "memory",
    "tool_result", "model_output", "unknown",
]  # fmt: skip


class Span(NamedTuple):
    """The range of `Part.text` from `start` to `end`. `name` is the file, skill, server, hook event or tool."""

    source: InputSource
    name: str
    start: int
    end: int


def strip_span(span: Span, text: str) -> Span:
    """Return `span` without the whitespace at its ends in `text`, which clients add and remove."""
    content = text[span.start : span.end]
    start = span.end - len(content.lstrip())
    return span._replace(start=start, end=start + len(content.strip()))


def iter_match_spans(match: re.Match[str], source: InputSource, name: str = "") -> Iterator[Span]:
    """Yield the group `text` of `match` as `source`, named by its group `name` or by `name`. The rest is the client's.

    Without a group `text`, the whole match is `source`.
    """
    groups = match.re.groupindex
    if "name" in groups:
        name = match["name"] or name
    span = strip_span(Span(source, name, *match.span("text" if "text" in groups else 0)), match.string)
    yield span
    yield Span("client", "", match.start(), span.start)
    yield Span("client", "", span.end, match.end())


def find_spans(
    pattern: re.Pattern[str], text: str, source: InputSource, name: str = "", within: tuple[int, int] | None = None
) -> Iterator[Span]:
    """Yield `iter_match_spans` for each match of `pattern` in `text`, or in the range `within` of it."""
    for match in pattern.finditer(text, *within or (0, len(text))):
        yield from iter_match_spans(match, source, name)
