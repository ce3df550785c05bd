"""User-supplied regular expressions, with limits on expanded size and match time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from math import prod

lazy import regex
lazy from regex import Match, Pattern

from tracebench.errors import ConfigError, TracebenchError
from tracebench.text import format_one_line

MATCH_TIMEOUT_SECONDS = 2.0
MAX_EXPANDED_LENGTH = 1_000_000

_BUILTIN_PLACEHOLDERS = ("bench", "workspace", "home", "scenario", "prompt", "solution")


class PatternError(TracebenchError):
    """A pattern is malformed, too large or too slow."""


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str, flags: str = "") -> Pattern[str]:
    """Compile `pattern`, or raise `PatternError`. `flags` may contain `i` (ignore case) and `m` (multiline)."""
    # The engine expands counted repeats, so nested ones could exhaust memory before the match timeout applies.
    group_repeats = regex.findall(r"\)\s*\{(\d{1,18})", pattern)
    atom_repeats = regex.findall(r"[^)]\{(\d{1,18})", pattern)
    expanded_length = prod(max(int(count), 1) for count in group_repeats) * (len(pattern) + sum(map(int, atom_repeats)))
    if expanded_length > MAX_EXPANDED_LENGTH:
        raise PatternError(
            f'the pattern "{format_one_line(pattern, 60)}" is too large after expanding its counted repeats.'
        )
    try:
        return regex.compile(pattern, sum(getattr(regex, flag.upper()) for flag in flags))
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        raise PatternError(f'"{format_one_line(pattern, 60)}" is not a regular expression: {error}.') from error


def search_pattern(pattern: str, text: str, flags: str = "") -> Match[str] | None:
    """Return the first match of `pattern` in `text`, or None. Raise `PatternError` on timeout."""
    with _translate_timeout(pattern):
        return compile_pattern(pattern, flags).search(text, timeout=MATCH_TIMEOUT_SECONDS)


def count_matches(pattern: str, text: str, flags: str = "") -> int:
    """Return the number of matches of `pattern` in `text`. Raise `PatternError` on timeout."""
    with _translate_timeout(pattern):
        return sum(1 for _ in compile_pattern(pattern, flags).finditer(text, timeout=MATCH_TIMEOUT_SECONDS))


def validate_pattern(key: str, pattern: str) -> Iterator[ConfigError]:
    """Yield an error for `key` if `pattern` does not compile."""
    try:
        compile_pattern(pattern)
    except PatternError as error:
        yield ConfigError(key, str(error))


def validate_captures(patterns: Mapping[str, str]) -> None:
    """Raise ValueError, which msgspec reports with its key path, if `patterns` is not a valid `capture` table."""
    for name, pattern in patterns.items():
        if not regex.fullmatch(r"[a-z]+", name) or name in _BUILTIN_PLACEHOLDERS:
            raise ValueError(f'capture: "{name}" must be lower-case letters, and not a built-in placeholder')
        for error in validate_pattern(f"capture.{name}", pattern):
            raise ValueError(str(error))


@contextmanager
def _translate_timeout(pattern: str) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, MemoryError) as error:
        raise PatternError(
            f'the pattern "{format_one_line(pattern, 60)}" took over {MATCH_TIMEOUT_SECONDS:g} s to match.'
        ) from error
