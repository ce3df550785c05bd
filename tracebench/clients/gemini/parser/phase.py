"""Builds a trajectory for Gemini CLI. The stream has the total usage, and the session files attribute it to agents."""

from tracebench.clients.gemini.parser.document import convert_documents
from tracebench.clients.gemini.parser.session import Session
from tracebench.clients.gemini.parser.stream import Result, Stats, Stream
from tracebench.jsonl import ParseCounts, as_string, get_nested, parse_timestamp
from tracebench.parsers.base import ParserInput, find_last_reply, set_failure, set_no_reply_failure, sort_by_time
from tracebench.tokens import (
    UNKNOWN_TOKENS,
    as_amount,
    as_count,
    drop_zero_or_unknown,
    replace_zero_with_unknown,
    sum_if_known,
    sum_tokens,
)
from tracebench.trajectory import Failure, Tokens, ToolCall, Trajectory

_ZERO_TOKENS = Tokens(0, None, 0, 0, 0)  # The Gemini API does not count cache writes.


def parse_phase(phase: ParserInput) -> Trajectory:
    session_counts = ParseCounts() if phase.stream else phase.counts
    sessions = [Session(file.data, session_counts) for file in phase.session_files]
    if sessions and not phase.stream:
        trajectory = _convert_sessions(sessions)
    elif document_trajectory := convert_documents(phase.stream):
        trajectory = document_trajectory
    else:
        trajectory = _convert_stream(phase, [] if session_counts.lost_count else sessions)
    if phase.counts.lost_count:
        trajectory.completed = False
    server_names = [server.name for server in phase.instrumentation.servers] if phase.instrumentation else []
    for call in trajectory.tool_calls or ():
        if call.name.startswith("mcp_"):
            _split_mcp_name(call, server_names)
    return trajectory


def _split_mcp_name(call: ToolCall, server_names: list[str]) -> None:
    """Set the server and tool of `call` from its name, `mcp_SERVER_TOOL`.

    SERVER can contain underscores, so the longest match in `server_names` takes precedence.
    """
    name = call.name.removeprefix("mcp_")
    candidates = (server for server in server_names if name.startswith(f"{server}_"))
    server = max(candidates, key=len, default=name.partition("_")[0])
    call.kind, call.server, call.tool = "mcp", server, name[len(server) + 1 :]


def _convert_stream(phase: ParserInput, sessions: list[Session]) -> Trajectory:
    stream = Stream(phase.stream, phase.counts)
    trajectory = Trajectory(provider="gemini", messages=stream.messages, tool_calls=list(stream.calls.values()))
    if stream.inits:
        trajectory.session_id = as_string(stream.inits[-1].session_id)
        trajectory.model = as_string(stream.inits[-1].model)
    _add_outcome(trajectory, stream, phase)

    process_stats = [result.stats if result else Stats() for result in stream.results]
    tokens = sum_tokens((stats.to_tokens() for stats in process_stats), default=UNKNOWN_TOKENS)
    has_model_output = stream.calls or any(message.role == "assistant" for message in stream.messages)
    trajectory.all_model_tokens = replace_zero_with_unknown(tokens) if has_model_output else tokens
    if process_stats:
        # An error result reports a duration of 0.
        trajectory.duration_ms = sum_if_known(as_amount(stats.duration_ms) or None for stats in process_stats)
    # Without an explicit model, a router model is called first. Its request is in the totals but in no session file.
    uses_router = any(str(init.model).startswith("auto") for init in stream.inits)
    # The count includes the calls of subagents, which some versions start through a tool named after the agent.
    reported_call_count = sum(as_count(stats.tool_calls) or 0 for stats in process_stats)
    has_subagents = reported_call_count > len(stream.calls)
    has_subagents |= any(call.kind == "delegate" and not call.refused for call in stream.calls.values())
    is_parent_only = not has_subagents and not uses_router and all(len(stats.models) <= 1 for stats in process_stats)

    if is_parent_only:
        trajectory.answering_models = list(dict.fromkeys(model for stats in process_stats for model in stats.models))

    if sessions := _select_sessions(stream, sessions):
        replies = (reply for session in sessions if not session.is_subagent for reply in session.list_replies())
        trajectory.answering_models = list(dict.fromkeys(filter(None, (as_string(reply.model) for reply in replies))))
        parent_tokens, subagent_tokens = _merge_sessions(trajectory, sessions)
        is_compressed = any(session.is_compressed for session in sessions)
        session_models = {as_string(reply.model) for session in sessions for reply in session.list_replies()}
        has_side_requests = is_compressed or any(stats.models.keys() - session_models for stats in process_stats)
        if is_compressed or any(session.is_subagent for session in sessions):
            is_parent_only = False
        if None in stream.results and not uses_router and not has_side_requests:
            trajectory.all_model_tokens = sum_tokens((parent_tokens, subagent_tokens))
        _trim_abandoned_reply(trajectory, sessions)
    if is_parent_only or tokens.total == 0:
        trajectory.parent_tokens = trajectory.all_model_tokens
    trajectory.unlisted_tool_calls = max(reported_call_count - len(trajectory.tool_calls or ()), 0)
    return trajectory


def _add_outcome(trajectory: Trajectory, stream: Stream, phase: ParserInput) -> None:
    result = stream.results[-1] if stream.results else None
    if result is None:
        return
    if result.status != "success":
        detail = as_string(get_nested(result.error, "message")) or "The turn failed."
        set_failure(trajectory, detail, _classify_failure(result, phase))
        return
    trajectory.completed = True
    if answer := find_last_reply(stream.messages, stream.last_init_order):
        trajectory.answer = answer
    elif result.stats.total_tokens == 0:
        set_no_reply_failure(trajectory)


def _classify_failure(result: Result, phase: ParserInput) -> Failure | None:
    if get_nested(result.error, "type") == "FatalTurnLimitedError":
        return "limit"
    # The message is the provider's text. The HTTP status appears only in the exit code, modulo 256.
    if phase.client_processes and phase.client_processes[-1].exit.exit_code == 401 % 256:
        return "authentication"
    return None


def _trim_abandoned_reply(trajectory: Trajectory, sessions: list[Session]) -> None:
    """Reduce the answer to the last reply in `sessions`. The stream concatenates an abandoned reply and its retry."""
    replies = [reply for session in sessions if not session.is_subagent for reply in session.list_replies()]
    text = replies[-1].text if replies else ""
    if text and trajectory.answer and trajectory.answer.endswith(text):
        trajectory.answer = text


def _select_sessions(stream: Stream, sessions: list[Session]) -> list[Session]:
    """Return the `sessions` of `stream` and its subagents, limited to its time span, or [] if a session is missing."""
    session_ids = {as_string(init.session_id) for init in stream.inits}
    sessions = [session for session in sessions if session.is_subagent or session.id in session_ids]
    if not session_ids or not session_ids <= {session.id for session in sessions}:
        return []
    if start_time := parse_timestamp(stream.inits[0].timestamp):
        end_time = parse_timestamp(stream.results[-1].timestamp) if stream.results[-1] else None
        for session in sessions:
            session.filter_by_time(start_time, end_time)
    return [session for session in sessions if session.entries]


def _convert_sessions(sessions: list[Session]) -> Trajectory:
    if all(session.is_subagent for session in sessions):
        sessions[0].is_subagent = False
    main_session = [session for session in sessions if not session.is_subagent][-1]
    trajectory = Trajectory(provider="gemini", session_id=main_session.id, tool_calls=[])
    parent_tokens, subagent_tokens = _merge_sessions(trajectory, sessions)
    if not any(session.is_compressed for session in sessions):
        trajectory.all_model_tokens = sum_tokens((parent_tokens, subagent_tokens))
    if entries := [entry for entry in main_session.entries if entry.type in ("user", "gemini", "error")]:
        last_entry = entries[-1]
        if last_entry.type == "error":
            set_failure(trajectory, last_entry.text)
        elif last_entry.type == "gemini" and not last_entry.tool_calls:
            trajectory.answer = last_entry.text or find_last_reply(trajectory.messages)
            trajectory.completed = trajectory.answer is not None
    if replies := main_session.list_replies():
        trajectory.model = as_string(replies[-1].model)
    return trajectory


def _merge_sessions(trajectory: Trajectory, sessions: list[Session]) -> tuple[Tokens, Tokens]:
    """Add the messages, calls, hook context and usage of `sessions` to `trajectory`.

    Return the usage of the main conversation and that of the subagents.
    """
    call_by_id = {call.id: call for call in trajectory.tool_calls or ()}
    has_stream_messages = bool(trajectory.messages)
    trajectory.injections = []
    for session in sessions:
        messages, calls, injections = session.convert_entries()
        if session.is_subagent or not has_stream_messages:
            trajectory.messages += messages
        trajectory.injections += injections
        for call in calls:
            merged_call = call_by_id.setdefault(call.id or f"{session.id}-{len(call_by_id)}", call)
            merged_call.subagent = call.subagent
            if call.result is not None:  # This is what the model received. The stream has only the display text.
                merged_call.result = call.result
    trajectory.tool_calls = list(call_by_id.values())
    sort_by_time(trajectory)

    parent_usage = (tokens for session in sessions if not session.is_subagent for tokens in session.list_usage())
    trajectory.parent_tokens = replace_zero_with_unknown(sum_tokens(parent_usage, default=UNKNOWN_TOKENS))
    subagents = [session for session in sessions if session.is_subagent]
    if len(subagents) < sum(call.kind == "delegate" and not call.failed for call in call_by_id.values()):
        subagent_tokens = UNKNOWN_TOKENS
    else:
        subagent_usage = (tokens for session in subagents for tokens in session.list_usage())
        subagent_tokens = sum_tokens(subagent_usage, default=_ZERO_TOKENS)
    trajectory.subagent_tokens = drop_zero_or_unknown(subagent_tokens)
    return trajectory.parent_tokens, subagent_tokens
