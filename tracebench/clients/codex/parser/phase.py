"""Builds a trajectory for Codex: the outcome from the stream, and the calls and requests from the rollouts."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, dropwhile

from tracebench.clients.codex.parser.rollout import Request, Rollout, Turn
from tracebench.clients.codex.parser.schema import Usage
from tracebench.clients.codex.parser.stream import Stream
from tracebench.jsonl import ParseCounts, Unvalidated, as_string, decode_json, get_nested
from tracebench.log.processes import Process
from tracebench.parsers.base import ParserInput, find_last_reply, set_failure, set_no_reply_failure, sort_by_time
from tracebench.tokens import (
    UNKNOWN_TOKENS,
    as_amount,
    drop_zero_or_unknown,
    replace_zero_with_unknown,
    sum_if_known,
    sum_tokens,
)
from tracebench.trajectory import Tokens, ToolCall, Trajectory

_LOG_FIELD = re.compile(r'(?<!\S)([\w.]+)="?([\w.-]+)')
_LOG_COUNT_NAMES = ("input", "cached", "cache_write", "output")

type _Threads = dict[Rollout, list[Turn]]
"""The turns of each thread that belong to the phase."""


def parse_phase(phase: ParserInput) -> Trajectory:
    rollout_counts = ParseCounts() if phase.stream else phase.counts
    rollouts = [Rollout(file.data, rollout_counts) for file in phase.session_files]
    if rollouts and not phase.stream:
        ancestors = [Rollout(file.data, ParseCounts()) for file in phase.ancestor_files]
        return _convert_rollouts(rollouts, ancestors, has_lost_lines=rollout_counts.lost_count > 0)
    stream = Stream(phase.stream, phase.counts)
    trajectory = _convert_stream(stream, has_lost_lines=phase.counts.lost_count > 0)
    if phase.client_processes and "resume" in phase.client_processes[0].start.command:
        # The cumulative usage includes earlier turns, and only the rollout allows subtracting them.
        trajectory.parent_tokens = trajectory.all_model_tokens = UNKNOWN_TOKENS
    if not rollout_counts.lost_count:
        _merge_rollouts(trajectory, stream, rollouts)
    thread_ids = {*stream.totals_by_thread, *(rollout.id for rollout in rollouts)}
    logged_usage = _iter_logged_usage(phase.client_processes, thread_ids)
    trajectory.all_model_tokens = sum_tokens((trajectory.all_model_tokens, *logged_usage))
    return trajectory


def _iter_logged_usage(processes: list[Process], known_thread_ids: set[str | None]) -> Iterator[Tokens]:
    """Yield the usage of each request in a thread that appears only on stderr, such as memory consolidation."""
    for process in processes:
        for line in process.get_text("stderr").split("\n"):
            if "event.kind=response.completed" not in line:
                continue
            fields = dict(_LOG_FIELD.findall(line))
            if "input_token_count" in fields and fields.get("conversation.id") not in known_thread_ids:
                counts = (decode_json(fields.get(f"{name}_token_count", ""), int) for name in _LOG_COUNT_NAMES)
                yield Usage(*counts).to_tokens()


def _convert_stream(stream: Stream, *, has_lost_lines: bool) -> Trajectory:
    trajectory = Trajectory(
        provider="codex",
        completed=stream.is_completed and not has_lost_lines,
        answer=stream.answer,
        session_id=stream.thread_id or None,
        messages=stream.messages,
        tool_calls=stream.calls,
        answering_models=stream.rerouted_models,
        hidden_delegations=stream.has_subagents and all(call.kind != "delegate" for call in stream.calls),
    )
    if not stream.is_completed and stream.error:
        set_failure(trajectory, stream.error)
    if stream.is_completed and not stream.has_model_output:
        set_no_reply_failure(trajectory)
    thread_totals = (totals[-1] or UNKNOWN_TOKENS for totals in stream.totals_by_thread.values())
    tokens = sum_tokens(thread_totals, default=UNKNOWN_TOKENS)
    trajectory.parent_tokens = replace_zero_with_unknown(tokens) if stream.messages or stream.calls else tokens
    trajectory.all_model_tokens = UNKNOWN_TOKENS if stream.has_subagents else trajectory.parent_tokens
    return trajectory


def _merge_rollouts(trajectory: Trajectory, stream: Stream, rollouts: list[Rollout]) -> None:
    """Update `trajectory` from `rollouts`, provided that every thread of `stream` has a rollout that matches it."""
    rollout_by_id = {rollout.id: rollout for rollout in rollouts}
    main_threads: _Threads = {}
    for thread_id, totals in stream.totals_by_thread.items():
        rollout = rollout_by_id.get(thread_id)
        if rollout is None or not (turns := _select_turns(rollout, totals)):
            return
        main_threads[rollout] = turns
    if main_threads:
        _add_threads(trajectory, main_threads, rollouts)
        if stream.unfinished_calls and trajectory.tool_calls is not None:
            _add_unfinished_calls(trajectory.tool_calls, stream)


def _add_unfinished_calls(calls: list[ToolCall], stream: Stream) -> None:
    """Append the unfinished calls of `stream` that `calls` lacks. A rollout gets a script's call only when it ends."""
    missing_counts = Counter(call.name for call in stream.calls)
    missing_counts.subtract(call.name for call in calls if call.agent is None and not call.refused)
    for call in stream.unfinished_calls.values():
        if missing_counts[call.name] > 0:
            missing_counts[call.name] -= 1
            call.order = max((other.order for other in calls), default=call.order) + 1
            calls.append(call)


def _select_turns(rollout: Rollout, totals: list[Tokens | None]) -> list[Turn]:
    """Return the turns of `rollout` that correspond to the stream's cumulative `totals`, or [] if none do.

    The rollout can also contain earlier and later turns.
    """
    start_index = len(rollout.turns) - len(totals)
    if finished_turns := [(index, tokens) for index, tokens in enumerate(totals) if tokens]:
        stream_index, stream_tokens = finished_turns[-1]
        turn_totals = (sum(request.tokens.total or 0 for request in turn.requests) for turn in rollout.turns)
        candidates = (
            index - stream_index
            for index, cumulative_total in enumerate(accumulate(turn_totals))
            if cumulative_total == stream_tokens.total and index >= stream_index
        )
        start_index = next(candidates, start_index if rollout.has_copied_history else -1)
    if start_index < 0:
        return []
    return rollout.turns[start_index : start_index + len(totals)]


def _convert_rollouts(rollouts: list[Rollout], ancestors: list[Rollout], *, has_lost_lines: bool) -> Trajectory:
    thread_ids = {rollout.id for rollout in rollouts}
    roots = (
        [rollout for rollout in rollouts if rollout.parent_id is None]
        or [rollout for rollout in rollouts if rollout.parent_id not in thread_ids]
        or rollouts
    )
    trajectory = Trajectory(provider="codex", session_id=roots[-1].id)
    main_threads = {root: _list_original_turns(root, ancestors) for root in roots}
    last_turn = main_threads[roots[-1]][-1]
    end_event = last_turn.end_event
    if end_event and end_event.error:
        set_failure(trajectory, as_string(get_nested(end_event.error, "message")) or "The turn failed.")
    elif end_event and end_event.type == "task_complete":
        trajectory.completed = not has_lost_lines
        trajectory.answer = as_string(end_event.last_agent_message)
    _add_threads(trajectory, main_threads, rollouts + ancestors)
    if trajectory.completed and not trajectory.answer:
        trajectory.answer = find_last_reply(last_turn.messages) or trajectory.answer
    return trajectory


def _list_original_turns(rollout: Rollout, ancestors: list[Rollout]) -> list[Turn]:
    """Return the turns of `rollout` without those that a fork copied, or that only ran a user's `!` command."""
    copied_ids = {turn.id for ancestor in ancestors for turn in ancestor.turns} - {None}
    turns = [turn for turn in rollout.turns if turn.id not in copied_ids and (turn.usage_records or not turn.is_copy)]
    return [turn for turn in turns if not turn.is_shell_command] or [Turn()]


def _add_threads(trajectory: Trajectory, main_threads: _Threads, rollouts: list[Rollout]) -> None:
    """Replace the messages, calls and usage of `trajectory` with those of `main_threads` and their subagents."""
    last_rollout = list(main_threads)[-1]
    trajectory.model = last_rollout.model
    trajectory.cwd = as_string(get_nested(last_rollout.metadata, "cwd"))
    trajectory.client_version = as_string(get_nested(last_rollout.metadata, "cli_version"))
    trajectory.messages, trajectory.tool_calls, trajectory.injections = [], [], []
    trajectory.hidden_delegations = False
    subagent_threads = _find_subagent_threads(main_threads, rollouts)
    for rollout, turns in (main_threads | subagent_threads).items():
        agent = None if rollout in main_threads else rollout.id
        for turn in turns:
            for message in turn.messages:
                message.agent = agent
            for call in turn.calls:
                call.agent = agent
            trajectory.messages += turn.messages
            trajectory.tool_calls += turn.calls
            trajectory.injections += turn.injections
    sort_by_time(trajectory)
    _link_subagents(trajectory.tool_calls, list(subagent_threads))

    main_requests = _collect_requests(main_threads, rollouts)
    subagent_usage = [request.tokens for request in _collect_requests(subagent_threads, rollouts)]
    if len(subagent_threads) < sum(call.kind == "delegate" and not call.failed for call in trajectory.tool_calls):
        subagent_usage.append(UNKNOWN_TOKENS)  # A subagent's rollout is missing.
    if _has_unrecorded_compaction(subagent_threads):
        subagent_usage.append(UNKNOWN_TOKENS)
    if main_requests:
        parent_usage = [request.tokens for request in main_requests if not request.is_compaction]
        all_usage = [request.tokens for request in main_requests] + subagent_usage
        if _has_unrecorded_compaction(main_threads):
            all_usage.append(UNKNOWN_TOKENS)
        trajectory.parent_tokens = replace_zero_with_unknown(sum_tokens(parent_usage))
        trajectory.all_model_tokens = replace_zero_with_unknown(sum_tokens(all_usage))
        trajectory.subagent_tokens = drop_zero_or_unknown(sum_tokens(subagent_usage))
    end_events = [turn.end_event for turns in main_threads.values() for turn in turns]
    trajectory.duration_ms = sum_if_known(as_amount(event.duration_ms) if event else None for event in end_events)
    trajectory.first_response_ms = as_amount(end_events[0].time_to_first_token_ms) if end_events[0] else None


def _has_unrecorded_compaction(threads: _Threads) -> bool:
    return any(turn.has_unrecorded_compaction for turns in threads.values() for turn in turns)


def _link_subagents(calls: list[ToolCall], subagents: list[Rollout]) -> None:
    """Set the subagent of each delegation in `calls`. Its result has the thread id or, in newer versions, a path."""
    thread_ids = {rollout.id: rollout.id for rollout in subagents}
    for rollout in subagents:
        path = get_nested(rollout.metadata, "source", "subagent", "thread_spawn", "agent_path")
        thread_ids[as_string(path)] = rollout.id
    for call in calls:
        if call.kind == "delegate":
            result = decode_json(call.result or "", dict[str, Unvalidated])
            if key := as_string(get_nested(result, "agent_id") or get_nested(result, "task_name")):
                call.subagent = thread_ids.get(key)


def _find_subagent_threads(main_threads: _Threads, rollouts: list[Rollout]) -> _Threads:
    """Return the descendants of `main_threads`, without the turns that they copied from their parents."""
    subagent_threads: _Threads = {}
    queue = list(main_threads)
    for parent in queue:
        parent_turn_ids = {turn.id for turn in parent.turns} - {None}
        for child in rollouts:
            if not parent.id or child.parent_id != parent.id or any(child.id == queued.id for queued in queue):
                continue
            turns = [turn for turn in child.turns if turn.id not in parent_turn_ids]
            if parent in main_threads and main_threads[parent] != parent.turns:
                root_turn_ids = {turn.id for turn in main_threads[parent]}
                turns = [turn for turn in turns if turn.root_turn_id in root_turn_ids]
            if turns:
                subagent_threads[child] = turns
                queue.append(child)
    return subagent_threads


def _collect_requests(threads: _Threads, rollouts: list[Rollout]) -> list[Request]:
    return [request for rollout, turns in threads.items() for request in _get_thread_requests(rollout, turns, rollouts)]


def _get_thread_requests(rollout: Rollout, turns: list[Turn], rollouts: list[Rollout]) -> list[Request]:
    """Return the requests that `rollout` itself made in `turns`.

    The `token_count` events of a fork or subagent can start with a copy of its parent's, with new timestamps.
    """
    requests = [request for turn in turns for request in turn.requests]
    if any(turn.usage_records for turn in turns):
        return requests
    source_id = rollout.parent_id or as_string(get_nested(rollout.metadata, "forked_from_id"))
    if source := next((other for other in rollouts if source_id and other.id == source_id), None):
        copied_keys = {request.key for turn in source.turns for request in turn.token_counts}
        return list(dropwhile(lambda request: request.key in copied_keys, requests))
    if source_id or rollout.has_copied_history:
        return [Request(None, UNKNOWN_TOKENS)]
    return requests
