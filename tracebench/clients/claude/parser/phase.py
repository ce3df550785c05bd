"""Builds a trajectory from Claude Code's stream, supplemented by its session files."""

from collections import Counter

from tracebench.clients.claude.parser.hooks import MODEL_HOOK_TYPES
from tracebench.clients.claude.parser.schema import Result, System
from tracebench.clients.claude.parser.session import Session
from tracebench.clients.claude.parser.stream import Stream
from tracebench.clients.claude.parser.usage import add_usage
from tracebench.jsonl import ParseCounts, Unvalidated, as_list, as_string, get_nested, to_json_text
from tracebench.parsers.base import ParserInput, find_last_reply, set_failure
from tracebench.parsers.mcp import normalize_mcp_name, resolve_server_names
from tracebench.tokens import UNKNOWN_TOKENS
from tracebench.trajectory import LoadedComponents, McpServer, Tokens, Trajectory

_CONNECTED_BY_STATUS = {"connected": True, "failed": False, "needs-auth": False, "disabled": False}
# A Stop hook runs after the answer, so its `"continue": false` only prevents further requests.
_COMPLETED_REASONS = ("completed", "stop_hook_prevented")


def parse_phase(phase: ParserInput) -> Trajectory:
    if phase.session_files and not phase.stream:
        return Session(phase.session_files, phase.counts, phase.ancestor_files).to_trajectory()
    stream = Stream(phase.stream, phase.counts)
    trajectory = Trajectory(provider="claude", messages=stream.messages, answering_models=list(stream.answering_models))
    subagent_file_tokens = _merge_session_files(trajectory, stream, phase) if phase.session_files else UNKNOWN_TOKENS
    # `--output-format json` prints only the result, so its tool calls are unknown.
    if stream.requests or stream.inits or not any(result.num_turns for result in stream.results):
        trajectory.tool_calls = list(stream.calls.values())
    for subagent, call_id in stream.call_id_by_subagent.items():
        if call := stream.find_call(call_id):
            call.subagent = subagent
    if stream.tool_use_counts:
        trajectory.unlisted_tool_calls = _count_unlisted_calls(stream)
    if stream.inits:
        _add_session_info(trajectory, stream.inits)
    processes = phase.client_processes
    if processes and all("--include-hook-events" in process.start.command for process in processes):
        trajectory.hooks = list(stream.hooks.values())
        stream.is_resumed = stream.is_resumed or "--resume" in processes[0].start.command
    _add_outcome(trajectory, stream)
    hooks = phase.instrumentation.hooks if phase.instrumentation else []
    has_model_hooks = any(hook.type in MODEL_HOOK_TYPES for hook in hooks)
    add_usage(trajectory, stream, subagent_file_tokens, has_model_hooks=has_model_hooks)
    return trajectory


def _merge_session_files(trajectory: Trajectory, stream: Stream, phase: ParserInput) -> Tokens:
    """Add hook context to `trajectory` and missing subagent calls to `stream`, and return the subagents' usage."""
    counts = ParseCounts()
    session = Session(phase.session_files, counts)
    if counts.lost_count:
        return UNKNOWN_TOKENS
    prompt_count = sum(message.role == "user" and not message.agent for message in session.messages)
    if prompt_count == 1 and not session.has_copied_lines:
        stream.is_resumed = bool(stream.is_resumed)
    subagents = stream.call_id_by_subagent
    for call in session.calls.values():
        if call.agent in subagents and call.id not in stream.calls:
            delegation = stream.calls.get(subagents[call.agent] or "")
            call.order = delegation.order if delegation else stream.last_result_order
            stream.calls[call.id] = call
    # The file of a resumed session also contains the context of earlier processes.
    session_request_ids = {key for key, request in session.requests.items() if request.agent is None}
    stream_request_ids = {key for key, request in stream.requests.items() if request.agent is None}
    if phase.instrumentation or (session_request_ids and session_request_ids == stream_request_ids):
        trajectory.injections = session.injections
    return session.sum_subagent_tokens(set(subagents)) if subagents else UNKNOWN_TOKENS


def _count_unlisted_calls(stream: Stream) -> int:
    """Return the number of subagent tool calls that the client counted but that are not in `stream.calls`."""
    listed_counts = Counter(call.agent for call in stream.calls.values())
    unlisted_count = 0
    for subagent, call_id in stream.call_id_by_subagent.items():
        listed_count = listed_counts[subagent] + (listed_counts[call_id] if call_id else 0)
        unlisted_count += max(stream.tool_use_counts.get(subagent, 0) - listed_count, 0)
    return unlisted_count


def _extract_names(entries: Unvalidated) -> list[str] | None:
    """Return the names in `entries`, a list of strings or of objects with a `name`, or None if it is not a list."""
    if not isinstance(entries, list):
        return None
    return [name for entry in entries if (name := as_string(entry) or as_string(get_nested(entry, "name")))]


def _add_session_info(trajectory: Trajectory, inits: list[System]) -> None:
    init = inits[-1]
    trajectory.session_id = as_string(init.session_id)
    trajectory.cwd = as_string(inits[0].cwd)
    trajectory.model = as_string(init.model)
    trajectory.client_version = as_string(init.claude_code_version)
    plugins = init.plugins and [plugin for plugin in as_list(init.plugins) if get_nested(plugin, "path") != "builtin"]
    trajectory.loaded = LoadedComponents(
        servers=_extract_names(init.mcp_servers), plugins=_extract_names(plugins), skills=_extract_names(init.skills)
    )
    for entry in as_list(init.mcp_servers):
        if name := as_string(get_nested(entry, "name")):
            status = as_string(get_nested(entry, "status")) or ""
            server = McpServer(name=name, connected=_CONNECTED_BY_STATUS.get(status))
            prefix = normalize_mcp_name(f"mcp__{name}__")
            if server.connected and (tools := _extract_names(init.tools)) is not None:
                server.tools = [tool[len(prefix) :] for tool in tools if normalize_mcp_name(tool).startswith(prefix)]
            trajectory.servers.append(server)
    if trajectory.servers:
        resolve_server_names(trajectory)


def _add_outcome(trajectory: Trajectory, stream: Stream) -> None:
    main_orders = (request.order for request in reversed(stream.requests.values()) if request.agent is None)
    if stream.last_result_order <= max(stream.last_init_order, next(main_orders, -1)):  # The last turn has no result.
        if stream.error:
            set_failure(trajectory, stream.error)
        return
    result = stream.results[-1]
    trajectory.session_id = trajectory.session_id or result.session_id
    if _is_completed(result):
        trajectory.completed = True
        trajectory.answer = _get_answer(stream, result)
        return
    detail = as_string(result.result) or "; ".join(filter(None, map(as_string, as_list(result.errors))))
    if str(result.subtype).startswith("error_max_"):
        set_failure(trajectory, detail or result.subtype, "limit")
    elif result.is_error is False and result.local_command is None:
        set_failure(trajectory, detail, "blocked")
    else:
        set_failure(trajectory, f"{stream.error}: {detail}" if stream.error else detail)


def _get_answer(stream: Stream, result: Result) -> str | None:
    """Return the text of `result` or, if it is empty, the structured output or the last reply of its turn."""
    text = as_string(result.result)
    if text and not text.isspace():
        return text
    if result.structured_output is not None:
        return to_json_text(result.structured_output)
    return find_last_reply(stream.messages, stream.previous_result_order) or text


def _is_completed(result: Result) -> bool:
    """Return whether the turn of `result` completed.

    No single key decides it: `subtype` is "success" after an API error, and `is_error` is false after a blocked prompt.
    """
    if result.is_error is not False:
        return False
    if result.terminal_reason is None:  # Absent in older versions, and after a command such as /compact.
        return result.subtype == "success" and (result.num_turns != 0 or bool(result.local_command))
    return result.terminal_reason in _COMPLETED_REASONS
