"""Arithmetic on the counts that clients report. An unknown or invalid operand makes the result unknown."""

from collections.abc import Iterable

from msgspec.structs import astuple

from tracebench.jsonl import JsonStruct, Unvalidated
from tracebench.trajectory import Tokens

MAX_VALUE = 10**12
BYTES_PER_TOKEN = 4
"""For estimates, and for the usage of the scripted model."""
UNKNOWN_TOKENS = Tokens()
ZERO_TOKENS = Tokens(0, 0, 0, 0, 0)
NOT_APPLICABLE = object()
"""The cache write count of a provider that does not report cache writes."""


def as_count(value: Unvalidated) -> int | None:
    """Return `value` if it is an integer from 0 to `MAX_VALUE`, else None."""
    return value if type(value) is int and 0 <= value <= MAX_VALUE else None


def as_amount(value: Unvalidated) -> float | None:
    """Return `value` if it is a number from 0 to `MAX_VALUE`, else None."""
    return value if type(value) in (int, float) and 0 <= value <= MAX_VALUE else None


def sum_if_known[T: (int, float)](values: Iterable[T | None]) -> T | None:
    """Return the sum of `values`, or None if any is None. It is rounded to be equal in every Python version."""
    total: T = 0
    for value in values:
        if value is None:
            return None
        total += value
    return round(total, 10)


def subtract_counts(total: Unvalidated, *parts: Unvalidated) -> int | None:
    """Return `total` minus `parts`, or None if an operand or the result is not a valid count."""
    remainder = as_count(total)
    for part in parts:
        if part is NOT_APPLICABLE:
            continue
        if remainder is None or as_count(part) is None:
            return None
        remainder = as_count(remainder - part)
    return remainder


def create_tokens(
    uncached: Unvalidated, cache_write: Unvalidated, cache_read: Unvalidated, output: Unvalidated
) -> Tokens:
    """Return the validated counts, with a total if all are known. `cache_write` may be `NOT_APPLICABLE`."""
    counts = as_count(uncached), as_count(cache_write), as_count(cache_read), as_count(output)
    expected_none_count = 1 if cache_write is NOT_APPLICABLE else 0
    total = sum(filter(None, counts)) if counts.count(None) == expected_none_count else None
    return Tokens(*counts, total)


def sum_tokens(usages: Iterable[Tokens], default: Tokens = ZERO_TOKENS) -> Tokens:
    """Return the field-wise sum of `usages`, or `default` if there are none."""
    addends = list(usages)
    if not addends:
        return default
    if len(addends) == 1:
        return addends[0]
    columns = zip(*map(astuple, addends), strict=True)
    return _create_consistent_tokens([None if None in column else sum(column) for column in columns])


def subtract_tokens(total: Tokens, part: Tokens) -> Tokens:
    """Return `total` minus `part`, or `UNKNOWN_TOKENS` if a field is negative, as after a cumulative count is reset."""
    pairs = zip(astuple(total), astuple(part), strict=True)
    differences = [None if left is None or right is None else left - right for left, right in pairs]
    if any(difference < 0 for difference in filter(None, differences)):
        return UNKNOWN_TOKENS
    return _create_consistent_tokens(differences)


def _create_consistent_tokens(values: list[int | None]) -> Tokens:
    """Return `Tokens(*values)`, with no total unless it equals the sum of the other fields."""
    if values[-1] != sum(filter(None, values[:-1])):
        values[-1] = None
    return Tokens(*values)


def replace_zero_with_unknown(usage: Tokens) -> Tokens:
    """Return `UNKNOWN_TOKENS` if `usage` totals 0: clients print zeros when a response has no usage."""
    return UNKNOWN_TOKENS if usage.total == 0 else usage


def drop_zero_or_unknown(usage: Tokens) -> Tokens | None:
    """Return `usage`, or None if its total is 0 or unknown, as `Trajectory.subagent_tokens` requires."""
    return usage if usage.total else None


class GoogleUsage(JsonStruct, rename="camel"):
    """The Gemini API's `usageMetadata`, which some clients print unchanged. The API omits a count that is zero."""

    prompt_token_count: Unvalidated = None
    cached_content_token_count: Unvalidated = 0
    candidates_token_count: Unvalidated = None
    thoughts_token_count: Unvalidated = 0
    total_token_count: Unvalidated = None

    def convert_google_usage(self) -> Tokens:
        prompt, cached = self.prompt_token_count, self.cached_content_token_count
        if self.total_token_count is None:
            output = sum_if_known(map(as_count, (self.candidates_token_count, self.thoughts_token_count)))
        else:
            output = subtract_counts(self.total_token_count, prompt)
        return create_tokens(subtract_counts(prompt, cached), NOT_APPLICABLE, cached, output)
