"""The difference between two model requests: first by part, then by line within the parts that changed."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from tracebench.text import count_common_prefix, find_changed_range, format_count

_CONTEXT_LINE_COUNT = 2


class PartText(NamedTuple):
    title: str
    text: str


class DiffLine(NamedTuple):
    kind: Literal["title", "plain", "context", "added", "removed"]
    text: str
    changed_range: tuple[int, int] = (0, 0)
    """The characters of `text` that differ from the line that it replaces, or that replaces it."""


def diff_requests(old_parts: Sequence[PartText], new_parts: Sequence[PartText]) -> list[DiffLine]:
    """Return the lines that describe the change from `old_parts` to `new_parts`, or [] if they are equal."""
    if old_parts == new_parts:
        return []
    lines = []
    for tag, old, new in _align(old_parts, new_parts):
        if tag == "equal":
            lines.append(DiffLine("plain", format_count(len(new_parts[new]), "unchanged part")))
        else:
            lines += _diff_parts(old_parts[old], new_parts[new])
    return lines


def _align[T](old: Sequence[T], new: Sequence[T]) -> Iterator[tuple[str, slice, slice]]:
    """Yield the opcodes from `old` to `new`. The first change is where a prompt cache would first differ."""
    if start := count_common_prefix(old, new):
        yield "equal", slice(start), slice(start)
    for tag, *bounds in SequenceMatcher(None, old[start:], new[start:]).get_opcodes():
        old_start, old_stop, new_start, new_stop = (start + bound for bound in bounds)
        yield tag, slice(old_start, old_stop), slice(new_start, new_stop)


def _diff_parts(old_parts: Sequence[PartText], new_parts: Sequence[PartText]) -> Iterator[DiffLine]:
    """Pair the parts by title, and yield the lines of each pair and of each part without a counterpart."""
    for tag, old, new in _align([part.title for part in old_parts], [part.title for part in new_parts]):
        if tag == "equal":
            for old_part, new_part in zip(old_parts[old], new_parts[new], strict=True):
                yield DiffLine("title", f"{'Unchanged' if old_part == new_part else 'Changed'}: {new_part.title}")
                yield from _diff_texts(old_part.text, new_part.text)
            continue
        for part in old_parts[old]:
            yield DiffLine("title", f"Removed: {part.title}")
            yield from (DiffLine("removed", line) for line in part.text.split("\n"))
        for part in new_parts[new]:
            yield DiffLine("title", f"Added: {part.title}")
            yield from (DiffLine("added", line) for line in part.text.split("\n"))


def _diff_texts(old_text: str, new_text: str) -> Iterator[DiffLine]:
    old_lines, new_lines = old_text.split("\n"), new_text.split("\n")
    for tag, old, new in _align(old_lines, new_lines):
        removed, added = old_lines[old], new_lines[new]
        if tag == "equal":
            yield from _iter_context(added)
        elif len(removed) == len(added):
            for old_line, new_line in zip(removed, added, strict=True):
                yield DiffLine("removed", old_line, find_changed_range(old_line, new_line))
                yield DiffLine("added", new_line, find_changed_range(new_line, old_line))
        else:
            yield from (DiffLine("removed", line) for line in removed)
            yield from (DiffLine("added", line) for line in added)


def _iter_context(lines: list[str]) -> Iterator[DiffLine]:
    """Yield the first and last of the unchanged `lines`, and the number of those in between."""
    omitted_count = len(lines) - 2 * _CONTEXT_LINE_COUNT
    if omitted_count > 1:
        yield from (DiffLine("context", line) for line in lines[:_CONTEXT_LINE_COUNT])
        yield DiffLine("plain", format_count(omitted_count, "unchanged line"))
        lines = lines[-_CONTEXT_LINE_COUNT:]
    yield from (DiffLine("context", line) for line in lines)
