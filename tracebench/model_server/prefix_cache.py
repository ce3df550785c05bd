"""Simulates a provider's prompt cache, to compute the input usage of a request from the requests before it."""

import time
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import accumulate

from msgspec import Struct

from tracebench.suite.script import Usage
from tracebench.tokens import BYTES_PER_TOKEN

_LOOKBACK_BLOCKS = 20
_INCREMENT_TOKENS = 128


class PromptBlock(Struct):
    """One tool definition, content part or item of a prompt."""

    role: str
    text: str
    ttl_seconds: float | None = None
    """Set if the client put a cache breakpoint after this block."""


class CachePolicy(Struct, kw_only=True):
    """How a provider caches the prompt of one request."""

    min_tokens: int
    """A shorter prefix is not cached."""
    automatic_ttl_seconds: float | None = None
    """Set if every prefix is cached, in increments of 128 tokens. If None, only those that end at a breakpoint are."""
    reports_writes: bool
    """If False, tokens written to the cache count as uncached input."""


class _Prefix(Struct):
    digest: bytes
    token_count: int
    ttl_seconds: float | None


class PrefixCache:
    """The cache of one run, which starts empty. `clock` returns seconds."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._entries: dict[bytes, tuple[float, float]] = {}
        """The last use and the lifetime of each prefix, by digest."""

    def process_prompt(self, model: str, blocks: Sequence[PromptBlock], policy: CachePolicy) -> Usage:
        """Read the longest cached prefix of `blocks`, write the new prefixes, and return the input usage."""
        segments = [(f"{block.role}\n{block.text}\n".encode(), block.ttl_seconds) for block in blocks]
        total_tokens = sum(len(data) for data, _ in segments) // BYTES_PER_TOKEN
        if policy.automatic_ttl_seconds is not None:
            prompt = b"".join(data for data, _ in segments)
            size = _INCREMENT_TOKENS * BYTES_PER_TOKEN
            starts = range(0, len(prompt) - size + 1, size)
            segments = [(prompt[start : start + size], policy.automatic_ttl_seconds) for start in starts]
        prefixes = [prefix for prefix in _list_prefixes(model, segments) if prefix.token_count >= policy.min_tokens]

        now = self._clock()
        breakpoints = [index for index, prefix in enumerate(prefixes) if prefix.ttl_seconds is not None]
        candidates = {index - offset for index in breakpoints for offset in range(min(_LOOKBACK_BLOCKS, index + 1))}
        read_tokens = 0
        for index in sorted(candidates):
            prefix = prefixes[index]
            last_use, ttl_seconds = self._entries.get(prefix.digest, (now, 0))
            if now - last_use < ttl_seconds:
                read_tokens = prefix.token_count
                self._entries[prefix.digest] = now, ttl_seconds
            elif prefix.ttl_seconds is not None:
                self._entries[prefix.digest] = now, prefix.ttl_seconds
        written_tokens = 0
        if breakpoints and policy.reports_writes:
            written_tokens = prefixes[breakpoints[-1]].token_count - read_tokens
        return Usage(
            input_tokens=total_tokens - read_tokens - written_tokens,
            cache_creation_input_tokens=written_tokens,
            cache_read_input_tokens=read_tokens,
        )


def _list_prefixes(model: str, segments: Sequence[tuple[bytes, float | None]]) -> Iterable[_Prefix]:
    """Yield the prefix that ends with each of `segments`, which are pairs of content and breakpoint lifetime."""
    state = sha256(model.encode() + b"\n")
    sizes = accumulate(len(data) for data, _ in segments)
    for (data, ttl_seconds), size in zip(segments, sizes, strict=True):
        state.update(data)
        yield _Prefix(state.digest(), size // BYTES_PER_TOKEN, ttl_seconds)
