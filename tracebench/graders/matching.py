"""Fact matching. Ignores case, Markdown marks, white space and Unicode normal form. Never splits a number."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, pairwise
from operator import itemgetter
from unicodedata import combining, normalize

# Marks are emphasis only in pairs, so `*.py`, `2*3*4`, `_private` and `max_retries` keep theirs.
# Each pattern puts its mark before the lookbehind, so the regex engine can scan for a literal prefix.
_STARS = re.compile(r"\*(?!(?<=\d\*)\d)(?=[^\s*])([^*]*+)(?<=\S)\*")
_UNDERSCORES = re.compile(r"_(?<!\w_)(_{0,2})(?=[^\s_])((?:[^_]++|(?<=\w)_++(?=\w))*+)(?<=\S)_\1(?!\w)")
_DUNDER = re.compile(r"__\w+__")
_INSIDE_NUMBER = re.compile(r"(?<=\d)(?=[.,_]?\d)|(?<=\d[.,_])(?=\d)|(?<=(?<!\S)\.)(?=\d)")

_SEPARATOR = re.compile(r" ?([=:]) ?")

_MARKS = "*_`\\"
_ASCII_BYTES = bytes(range(128))
# Lowercases ASCII, and maps the marks that can occur inside a word to `*`, which the prefilter then deletes.
_PREFILTER_TABLE = bytes(range(256)).lower().translate(bytes.maketrans(b"`\\", b"**"))


def find(text: str, patterns: Iterable[str]) -> str | None:
    """Return the first of `patterns` that `text` contains, or None. `patterns` may also be a single string."""
    return SearchableText(text).find_pattern([patterns] if isinstance(patterns, str) else patterns)


def find_span(text: str, pattern: str) -> tuple[int, int] | None:
    """Return the span of `pattern` in the original `text`, or None if it matches only after Unicode normalization."""
    return next(_iter_spans(text, pattern), None)


def iter_mentions(text: str, patterns: Iterable[str]) -> Iterator[tuple[str, int, int]]:
    """Yield a text and a span in it for each match of `patterns`, ignoring spaces around `=` and `:`.

    The text is `text`, or its normalized form for a pattern that matches only that.
    """
    searchable = SearchableText(text)
    for pattern in patterns:
        if not searchable.find_pattern([pattern], ignore_spacing=True):
            continue
        for variant in chain([text], _iter_variants(text)):
            if spans := list(_iter_spans(variant, pattern)):
                yield from ((variant, start, end) for start, end in spans)
                break


def _iter_spans(text: str, pattern: str) -> Iterator[tuple[int, int]]:
    for match in _compile_span_pattern(pattern).finditer(text):
        if match[0] and not _is_inside_number(text, *match.span()):
            yield match.span()


@lru_cache(maxsize=4096)
def _compile_span_pattern(pattern: str) -> re.Pattern[str]:
    marks = re.escape(_MARKS)
    characters = _remove_spacing(_normalize_pattern(pattern))
    characters = "".join(character for character in characters if character not in _MARKS).strip()
    if not characters:
        return re.compile(re.escape(_normalize_pattern(pattern)))
    characters = " ".join(characters.split())
    expression = ""
    for previous, character in pairwise(" " + characters):
        if expression:
            expression += rf"[\s{marks}]*+" if {previous, character} & {"=", ":"} else f"[{marks}]*+"
        expression += r"\s+" if character == " " else re.escape(character)
    return re.compile(expression, re.IGNORECASE)


def _remove_spacing(text: str) -> str:
    return _SEPARATOR.sub(itemgetter(1), text)


class SearchableText:
    """A text with a precomputed prefilter, for many searches that rarely match."""

    __slots__ = ("_prefilter", "_text")

    def __init__(self, text: str) -> None:
        self._text = text
        self._prefilter = _build_prefilter(text)

    def find_pattern(self, patterns: Iterable[str], *, ignore_spacing: bool = False) -> str | None:
        """Return the first of `patterns` in the text, or None. `ignore_spacing` applies around `=` and `:`."""
        for pattern in patterns:
            if not self._has_tokens(pattern):
                continue
            variants, needle = _iter_variants(self._text), _normalize_pattern(pattern)
            if ignore_spacing and _SEPARATOR.search(needle):
                variants, needle = map(_remove_spacing, variants), _remove_spacing(needle)
            if _contains_needle(variants, needle):
                return pattern
        return None

    def _has_tokens(self, pattern: str) -> bool:
        for token in _compile_tokens(pattern):  # noqa: SIM110 (a generator would take longer than the search)
            if not token.search(self._prefilter):
                return False
        return True


def _fold_text(text: str) -> str:
    return normalize("NFKC", normalize("NFKD", text).casefold())


def _build_prefilter(text: str) -> bytes:
    """Return a cheap form of `text` that contains every token of any matching pattern, to reject the rest quickly."""
    data = text.encode(errors="surrogatepass")
    if not text.isascii():
        # Folding is slow, and most text has only a few characters beyond ASCII, such as dashes, which it keeps.
        characters = data.translate(None, _ASCII_BYTES).decode(errors="surrogatepass")
        if _fold_text(characters) != characters or any(map(combining, characters)):
            data = _fold_text(text).encode(errors="surrogatepass")
    return data.translate(_PREFILTER_TABLE).replace(b"*", b"")


@lru_cache(maxsize=4096)
def _compile_tokens(pattern: str) -> list[re.Pattern[bytes]]:
    """Return the words of `pattern`, longest first. `re` finds a short literal faster than `in` does."""
    tokens = map(_build_prefilter, re.findall(r"[^\W_]+", _normalize_pattern(pattern)))
    return [re.compile(re.escape(token)) for token in sorted(tokens, key=len, reverse=True)]


def _iter_variants(text: str) -> Iterator[str]:
    """Yield normalized `text` with its emphasis, then without stars, then also without underscores.

    All three are searched, because `__init__` is both an identifier and a bold word.
    """
    text = " ".join(_fold_text(text).replace("\\*", "*").replace("\\_", "_").replace("`", "").split())
    yield text
    for _ in range(3):  # Each pass removes the innermost pair, and `***this***` has three.
        text = _STARS.sub(itemgetter(1), text)
    yield text
    yield _UNDERSCORES.sub(itemgetter(2), text)


@lru_cache(maxsize=4096)
def _normalize_pattern(pattern: str) -> str:
    _, without_stars, without_emphasis = _iter_variants(pattern)
    return without_stars if _DUNDER.search(without_stars) else without_emphasis


def _contains_needle(variants: Iterable[str], needle: str) -> bool:
    if not needle:
        return False
    for text in variants:
        start = -1
        while (start := text.find(needle, start + 1)) >= 0:
            if not _is_inside_number(text, start, start + len(needle)):
                return True
    return False


def _is_inside_number(text: str, start: int, end: int) -> bool:
    """Return whether `start` or `end` is inside a number in `text`."""
    return bool(_INSIDE_NUMBER.match(text, start) or _INSIDE_NUMBER.match(text, end))
