"""A run's tool, hook, MCP and model calls as flat rows. They are cached with its grade, so SQL needs no replay."""

from collections.abc import Mapping
from itertools import chain, repeat
from typing import Any

from msgspec import Struct

from tracebench.log.events import Phase
from tracebench.trajectory import Thread, ToolKind
lazy from tracebench.graders.canaries import redact_canaries
lazy from tracebench.graders.profile import profile_requests
lazy from tracebench.graders.replay import Replay
lazy from tracebench.graders.settings import summarize_settings

RESULT_WRAPPERS = "result wrappers"
"""The name, in the source `client`, of the text that a client adds to tool results."""

_MAX_TARGET_LENGTH = 500


class ToolRow(Struct, array_like=True, gc=False):
    phase: Phase
    name: str
    kind: ToolKind
    server: str | None
    tool: str | None
    target: str | None
    failed: bool
    refused: bool
    agent: str | None
    start: int | None
    duration_ms: float | None
    result_bytes: int | None


class HookRow(Struct, array_like=True, gc=False):
    phase: Phase
    name: str
    event: str
    exit_code: int | None
    timed_out: bool
    start: int | None
    duration_ms: float | None
    output_bytes: int | None


class McpRow(Struct, array_like=True, gc=False):
    phase: Phase
    server: str
    method: str
    tool: str | None
    failed: bool
    start: int | None
    duration_ms: float | None
    result_bytes: int | None


class RequestRow(Struct, array_like=True, gc=False):
    phase: Phase
    origin: str
    thread: Thread
    agent: str | None
    requested_model: str | None
    model: str | None
    status: int | None
    start: int | None
    first_byte_ms: float | None
    duration_ms: float | None
    request_bytes: int
    referenced_bytes: int
    request_index: int
    input_tokens: int | None
    cache_creation_input_tokens: int | None
    cache_read_input_tokens: int | None
    output_tokens: int | None
    total_tokens: int | None
    cost_usd: float | None


class PartRow(Struct, array_like=True, gc=False):
    phase: Phase
    request_index: int
    thread: Thread
    source: str
    name: str
    bytes: int
    estimated_tokens: int | None


class CacheBreakRow(Struct, array_like=True, gc=False):
    phase: Phase
    request_index: int
    cause: str
    source: str | None
    name: str | None
    rewritten_tokens: int
    extra_cost_usd: float | None


class PackedParts(Struct, array_like=True, gc=False):
    """The `PartRow`s of one request, as lists that are parallel to a prefix of `CallRows.source_keys`."""

    phase: Phase
    request_index: int
    thread: Thread
    bytes: list[int]
    tokens: list[int] | None


class ThreadTotal(Struct, array_like=True, gc=False):
    """The sums over the accepted requests of one thread. The lists are parallel to `ProfileRows.source_keys`."""

    request_count: int
    output_tokens: int
    bytes: list[int]
    tokens: list[int]


class ProfileRows(Struct):
    """The members of `CallRows` that a report needs, which decode much faster than all of them."""

    source_keys: list[tuple[str, str]] = []
    """The distinct sources and names."""
    totals: dict[Thread, ThreadTotal] | None = None
    """Those of the continuation. None unless all its requests were recorded, with their usage."""
    cache_breaks: list[CacheBreakRow] = []
    settings: dict[str, str] | None = None
    """The summary of the arm's settings. None if the run cannot be read."""


class CallRows(ProfileRows):
    tool_calls: list[ToolRow] = []
    hooks: list[HookRow] = []
    mcp_calls: list[McpRow] = []
    requests: list[RequestRow] = []
    packed_parts: list[PackedParts] = []

    @property
    def request_parts(self) -> list[PartRow]:
        return [
            PartRow(request.phase, request.request_index, request.thread, source, name, size, tokens)
            for request in self.packed_parts
            for (source, name), size, tokens in zip(
                self.source_keys, request.bytes, request.tokens or repeat(None), strict=False
            )
            if size or tokens
        ]


def build_call_rows(run: Replay) -> CallRows:
    """Return the calls in all phases of `run`. Tool targets are truncated, and canaries in them are redacted."""
    rows = CallRows(settings=summarize_settings(run.arm))
    for phase, trajectory in run.phases.items():
        rows.tool_calls += (
            ToolRow(
                phase,
                call.name,
                call.kind,
                call.server,
                call.tool,
                call.target and redact_canaries(call.target, run.scenario.canaries)[:_MAX_TARGET_LENGTH],
                call.failed,
                call.refused,
                call.agent,
                call.start,
                call.duration_ms,
                _count_bytes(call.result),
            )
            for call in trajectory.tool_calls or ()
        )
        rows.hooks += (
            HookRow(
                phase,
                call.name,
                call.event,
                call.exit_code,
                call.timed_out,
                call.start,
                call.duration_ms,
                _count_bytes(call.output),
            )
            for call in trajectory.hooks or ()
        )
        rows.mcp_calls += (
            McpRow(
                phase,
                call.server,
                call.method,
                call.tool,
                call.failed,
                call.start,
                call.duration_ms,
                _count_bytes(call.result),
            )
            for call in trajectory.mcp_calls or ()
        )
        rows.requests += (
            RequestRow(
                phase,
                call.origin,
                call.thread,
                call.agent,
                call.requested_model,
                call.model,
                call.status,
                call.start,
                call.first_byte_ms,
                call.duration_ms,
                call.request_bytes,
                call.referenced_bytes,
                index,
                call.tokens.input_tokens,
                call.tokens.cache_creation_input_tokens,
                call.tokens.cache_read_input_tokens,
                call.tokens.output_tokens,
                call.tokens.total,
                call.cost_usd,
            )
            for index, call in enumerate(trajectory.model_calls or ())
        )
        _add_profile_rows(rows, run, phase)
    return rows


def _add_profile_rows(rows: CallRows, run: Replay, phase: Phase) -> None:
    profiles = profile_requests(run, phase)
    keys = rows.source_keys = list(dict.fromkeys(chain(rows.source_keys, *(item.bytes for item in profiles))))
    accepted_requests: dict[Thread, list[tuple[PackedParts, int]]] = {}
    has_all_usage = run.phases[phase].has_all_requests
    for profile in profiles:
        call = profile.call
        tokens = None if profile.tokens is None else _list_counts(profile.tokens, keys)
        parts = PackedParts(phase, profile.index, call.thread, _list_counts(profile.bytes, keys), tokens)
        rows.packed_parts.append(parts)
        if profile.cache_break:
            rows.cache_breaks.append(CacheBreakRow(phase, profile.index, *profile.cache_break))
        if call.tokens.total is None:
            has_all_usage = False
        elif call.is_accepted:
            accepted_requests.setdefault(call.thread, []).append((parts, call.tokens.output_tokens or 0))
    if phase == "continuation" and has_all_usage:
        rows.totals = {
            thread: ThreadTotal(
                len(requests),
                sum(output_tokens for _, output_tokens in requests),
                list(map(sum, zip(*(parts.bytes for parts, _ in requests), strict=True))),
                list(map(sum, zip(*(parts.tokens or [0] * len(keys) for parts, _ in requests), strict=True))),
            )
            for thread, requests in accepted_requests.items()
        }


def _list_counts(counts: Mapping[Any, int], keys: list[tuple[str, str]]) -> list[int]:
    return list(map(counts.get, keys, repeat(0)))


def _count_bytes(text: str | None) -> int | None:
    if text is None:
        return None
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
