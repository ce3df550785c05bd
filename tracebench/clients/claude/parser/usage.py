"""Token usage, cost and durations of a Claude Code stream.

Each metric has one source in the `result` lines. The usage of individual responses serves as a cross-check.
"""

from msgspec import Struct

from tracebench.clients.claude.parser.conversation import Request
from tracebench.clients.claude.parser.schema import Result, sum_model_usage
from tracebench.clients.claude.parser.stream import Stream
from tracebench.tokens import (
    UNKNOWN_TOKENS,
    ZERO_TOKENS,
    as_amount,
    drop_zero_or_unknown,
    subtract_tokens,
    sum_if_known,
    sum_tokens,
)
from tracebench.trajectory import Tokens, Trajectory


class _Totals(Struct):
    """Totals over all models. The client accumulates them through a session, also across `--resume`."""

    tokens: Tokens = ZERO_TOKENS
    cost_usd: float | None = 0
    api_duration_ms: float | None = 0


def add_usage(trajectory: Trajectory, stream: Stream, subagent_file_tokens: Tokens, *, has_model_hooks: bool) -> None:
    """Set the token counts, cost and durations of `trajectory` from `stream`.

    `subagent_file_tokens` is the sum over the subagents' session files. `has_model_hooks` is true if a configured
    hook sends its own model requests.
    """
    requests = list(stream.requests.values())
    main_requests = [request for request in requests if request.agent is None]
    totals = _sum_reported_totals(stream)
    is_truncated = (
        not stream.results
        or len(stream.inits) > len(stream.results)
        or bool(requests and requests[-1].order > stream.last_result_order)
    )
    is_aborted = any(result.terminal_reason == "aborted_streaming" for result in stream.results)
    has_subagents = bool(stream.call_id_by_subagent) or len(main_requests) < len(requests)
    has_side_requests = has_model_hooks or stream.last_compaction_order >= 0 or stream.last_suggestion_order >= 0
    has_side_requests |= stream.has_tool_model_requests or any(request.has_side_usage for request in requests)
    has_subagents |= any(call.kind == "delegate" and not call.refused for call in stream.calls.values())

    if is_truncated:
        parent_tokens = _sum_streamed_requests(main_requests)
    else:
        parent_tokens = _compute_parent_tokens(stream, main_requests, totals.tokens, is_aborted=is_aborted)
    trajectory.parent_tokens = parent_tokens

    remainder = subtract_tokens(totals.tokens, parent_tokens)
    if stream.last_suggestion_order > stream.last_result_order:
        trajectory.all_model_tokens = UNKNOWN_TOKENS
    elif is_truncated or is_aborted or _has_broken_request(main_requests, parent_tokens, totals.tokens, remainder):
        # The final totals are missing, include an estimate for an aborted response, or omit a broken request.
        if has_side_requests:
            other_tokens = UNKNOWN_TOKENS
        elif has_subagents:
            other_tokens = UNKNOWN_TOKENS if is_truncated or is_aborted else subagent_file_tokens
        else:
            other_tokens = ZERO_TOKENS
        trajectory.all_model_tokens = sum_tokens((parent_tokens, other_tokens))
        remainder = UNKNOWN_TOKENS
    else:
        trajectory.all_model_tokens = totals.tokens

    if has_subagents and not is_truncated:
        if subagent_file_tokens.total is None:
            is_only_subagents = not has_side_requests
        else:
            is_only_subagents = _get_input_counts(remainder) == _get_input_counts(subagent_file_tokens)
        trajectory.subagent_tokens = drop_zero_or_unknown(remainder if is_only_subagents else subagent_file_tokens)
    if not is_truncated:
        usages = (usage for result in stream.results for usage in (result.cumulative_usage or {}).values())
        trajectory.cost_usd = None if any(usage.cost_basis == "unknown" for usage in usages) else totals.cost_usd
        trajectory.api_duration_ms = totals.api_duration_ms
        trajectory.duration_ms = sum_if_known(as_amount(result.duration_ms) for result in stream.results)
    if requests:
        discard_zero_usage(trajectory)
    if stream.results and len(stream.inits) <= len(stream.results):
        trajectory.first_response_ms = as_amount(stream.results[0].ttft_ms)


def discard_zero_usage(trajectory: Trajectory) -> None:
    """Set the tokens and cost of `trajectory` to unknown if its total is 0. Call it only if the model responded.

    If the provider sends no usage, the client reports zeros and computes a cost from them.
    """
    if trajectory.all_model_tokens.total == 0:
        trajectory.parent_tokens = trajectory.all_model_tokens = UNKNOWN_TOKENS
        trajectory.cost_usd = None


def _has_broken_request(
    main_requests: list[Request], parent_tokens: Tokens, all_model_tokens: Tokens, remainder: Tokens
) -> bool:
    """Return whether a streaming response broke off and the client retried the request without streaming.

    A result's `usage` includes the broken request, and its totals over all models do not.
    """
    if remainder.total is None:
        return None not in (parent_tokens.total, all_model_tokens.total)
    # The usage of other models can make `remainder` non-negative, so compare with the individual responses.
    if not any(request.has_stop_reason and not request.is_streamed for request in main_requests):
        return False
    finished = (request.to_tokens() for request in main_requests if request.has_stop_reason or not request.is_streamed)
    return _get_input_counts(parent_tokens) != _get_input_counts(sum_tokens(finished))


def _get_input_counts(tokens: Tokens) -> tuple[int | None, ...]:
    return tokens.input_tokens, tokens.cache_creation_input_tokens, tokens.cache_read_input_tokens


def _compute_parent_tokens(
    stream: Stream, main_requests: list[Request], all_model_tokens: Tokens, *, is_aborted: bool
) -> Tokens:
    """Return the usage of the main conversation.

    The source is the `usage` of each result, which covers one turn. An `assistant` line has only a placeholder
    for `output_tokens`.
    """
    result_tokens = sum_tokens(
        result.usage.to_tokens() if result.usage else UNKNOWN_TOKENS for result in stream.results
    )
    if not is_aborted and all(result.is_error is False for result in stream.results):
        return result_tokens
    # `usage` omits an aborted request, and the request that exceeded the budget.
    result_inputs = _get_input_counts(result_tokens)
    aborted_tokens = [request.to_tokens() for request in main_requests if request.is_aborted]
    if aborted_tokens or (is_aborted and result_inputs == _get_input_counts(all_model_tokens)):
        return sum_tokens((result_tokens, *aborted_tokens))
    if not is_aborted:
        request_inputs = _get_input_counts(sum_tokens(request.to_tokens() for request in main_requests))
        pairs = zip(request_inputs, result_inputs, strict=True)
        if all((request_count or 0) <= (result_count or 0) for request_count, result_count in pairs):
            return result_tokens
        if request_inputs == _get_input_counts(all_model_tokens):
            return all_model_tokens
    return _sum_streamed_requests(main_requests)


def _sum_streamed_requests(requests: list[Request]) -> Tokens:
    """Return the usage of `requests`. It is unknown without partial messages, which alone have the API's counts."""
    usages = (request.to_tokens() if request.is_streamed else UNKNOWN_TOKENS for request in requests)
    return sum_tokens(usages, default=UNKNOWN_TOKENS)


def _sum_reported_totals(stream: Stream) -> _Totals:
    """Return the part of the client's cumulative totals that belongs to the results in `stream`."""
    increments = []
    totals_by_session: dict[str | None, _Totals] = {}
    for result in stream.results:
        current = _Totals(
            UNKNOWN_TOKENS if result.cumulative_usage is None else sum_model_usage(result.cumulative_usage),
            as_amount(result.total_cost_usd),
            as_amount(result.duration_api_ms),
        )
        previous = totals_by_session.get(result.session_id)
        increments.append(_compute_increment(result, current, previous, is_resumed=stream.is_resumed))
        # A turn without a main request, such as `/compact`, reports no API duration instead of the cumulative one.
        api_duration_ms = current.api_duration_ms or (previous.api_duration_ms if previous else 0)
        totals_by_session[result.session_id] = _Totals(current.tokens, current.cost_usd, api_duration_ms)
    return _Totals(
        sum_tokens(increment.tokens for increment in increments),
        sum_if_known(increment.cost_usd for increment in increments),
        sum_if_known(increment.api_duration_ms for increment in increments),
    )


def _compute_increment(
    result: Result, current: _Totals, previous: _Totals | None, *, is_resumed: bool | None
) -> _Totals:
    """Return what `result` added to the cumulative totals, which were `previous` and are now `current`."""
    turn_usage = result.model_usage_since_last_result  # Older versions report only cumulative totals.
    if turn_usage is not None:
        starts_at_zero = sum_model_usage(turn_usage) == current.tokens
    elif previous is None:
        starts_at_zero = not (_has_unexplained_usage(result) if is_resumed is None else is_resumed)
    else:
        # Totals that decreased were reset by a new process.
        difference = subtract_tokens(current.tokens, previous.tokens)
        starts_at_zero = difference == UNKNOWN_TOKENS and current.tokens != UNKNOWN_TOKENS
    if starts_at_zero:
        previous = _Totals()
    elif previous is None:
        previous = _Totals(UNKNOWN_TOKENS, None, None)

    api_duration_ms = current.api_duration_ms and _subtract_amounts(current.api_duration_ms, previous.api_duration_ms)
    if turn_usage is None:
        tokens = subtract_tokens(current.tokens, previous.tokens)
        return _Totals(tokens, _subtract_amounts(current.cost_usd, previous.cost_usd), api_duration_ms)
    turn_cost_usd = sum_if_known(as_amount(usage.cost_usd) for usage in turn_usage.values())
    return _Totals(sum_model_usage(turn_usage), current.cost_usd if starts_at_zero else turn_cost_usd, api_duration_ms)


def _has_unexplained_usage(result: Result) -> bool:
    """Return whether the totals of `result` differ from its turn's usage, so that they may include earlier turns.

    `--output-format json` omits the usage since the last result, and a subagent's usage looks like an earlier turn's.
    """
    if result.subagent_stats is None or result.usage is None:  # Older versions have no `subagent_stats`.
        return False
    return sum_model_usage(result.cumulative_usage or {}) != result.usage.to_tokens()


def _subtract_amounts(current: float | None, previous: float | None) -> float | None:
    return None if current is None or previous is None else as_amount(current - previous)
