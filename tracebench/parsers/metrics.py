"""Computes the metrics of a trajectory. docs/metrics.md defines each one."""

import re
from collections import Counter
from posixpath import normpath

import msgspec

from tracebench.tokens import UNKNOWN_TOKENS, sum_if_known
from tracebench.trajectory import Metrics, ToolCall, Trajectory
lazy from tracebench.suite import patterns

_SOURCE_LINE = re.compile(r"^[ \t]*- Source:", re.MULTILINE)
_MAX_NONREDUNDANT_READS = 2
# Codex has no read or search tools, and every client sometimes uses the shell instead.
_SHELL_READ = re.compile(r"(?:cat|nl|head|tail|sed -n \S+)(?: +-\w+| +\d+)* +(['\"]?)([^\s'\"|;&<>*$]+)\1")
_SHELL_SEARCH = re.compile(r"(?:rg|grep|git grep|find) ")
_encode_canonical = msgspec.json.Encoder(order="sorted").encode


def compute_metrics(trajectory: Trajectory, document_pattern: str | None = None) -> Metrics:
    """Return the metrics of `trajectory`. The arm's `document_pattern` matches once per retrieved document."""
    metrics = Metrics(
        provider=trajectory.provider,
        parent_tokens=trajectory.parent_tokens,
        all_model_tokens=trajectory.all_model_tokens,
        subagent_tokens=trajectory.subagent_tokens,
        addon_tokens=trajectory.addon_tokens,
        cost_usd=trajectory.cost_usd,
        cost_basis=None if trajectory.cost_usd is None else trajectory.cost_basis,
        duration_ms=trajectory.duration_ms,
        api_duration_ms=trajectory.api_duration_ms,
        first_response_ms=trajectory.first_response_ms,
        context_command_ms=trajectory.context_command_ms,
        addon_peak_memory_bytes=trajectory.addon_peak_memory_bytes,
        unknown_events=trajectory.unknown_events,
        unparsed_lines=trajectory.unparsed_lines,
    )
    if (calls := trajectory.tool_calls) is not None:
        metrics.tool_calls = len(calls) + trajectory.unlisted_tool_calls
        if not trajectory.unlisted_tool_calls:
            _set_tool_call_metrics(metrics, calls, trajectory.cwd)
        if trajectory.hidden_delegations:
            metrics.delegations = None
    if (model_calls := trajectory.model_calls) is not None:
        metrics.token_source = "provider"
        metrics.model_requests = len(model_calls)
        # A skill can start a subagent with no delegating call, and a workflow can start several with one.
        agents = {call.agent for call in model_calls if call.thread == "subagent"}
        if metrics.delegations is not None:
            metrics.delegations = max(metrics.delegations, len(agents))
    elif trajectory.all_model_tokens != UNKNOWN_TOKENS:
        metrics.token_source = "client"
    if (hooks := trajectory.hooks) is not None and not trajectory.unwatched_hooks:
        metrics.hook_events = len(hooks)
        metrics.hook_latency_ms = sum_if_known(hook.duration_ms for hook in hooks)
        metrics.hook_retrieval_ms = sum_if_known(hook.duration_ms for hook in hooks if hook.retrieves)
        metrics.hook_capture_ms = sum_if_known(hook.duration_ms for hook in hooks if not hook.retrieves)
    if (mcp_calls := trajectory.mcp_calls) is not None and all(server.tapped for server in trajectory.servers):
        metrics.mcp_start_ms = sum_if_known(server.start_ms for server in trajectory.servers)
        metrics.mcp_query_ms = sum_if_known(call.duration_ms for call in mcp_calls if call.method == "tools/call")
    if trajectory.has_all_injections:
        _set_context_metrics(metrics, trajectory, document_pattern)
    return metrics


def count_injected_bytes(trajectory: Trajectory) -> int | None:
    """Return the size of the context that hooks and context commands injected, or None if some is unknown."""
    if not trajectory.has_all_injections:
        return None
    return sum(len(item.text.encode()) for item in trajectory.injections or () if item.channel != "memory")


def count_documents(texts: list[str], pattern: str | None) -> int | None:
    """Return the number of matches of `pattern` in `texts`.

    Without a `pattern`, count `- Source:` lines, and return None if there are texts but no such line: they are more
    likely in another format than free of documents.
    """
    if pattern is not None:
        return sum(patterns.count_matches(pattern, text, "m") for text in texts)
    source_count = sum(len(_SOURCE_LINE.findall(text)) for text in texts)
    return None if texts and not source_count else source_count


def _set_context_metrics(metrics: Metrics, trajectory: Trajectory, document_pattern: str | None) -> None:
    injections = [injection for injection in trajectory.injections or () if injection.channel != "memory"]
    metrics.injected_context_bytes = count_injected_bytes(trajectory)
    if any(injection.cut_bytes is None for injection in injections):
        return
    # Without hook calls, the session files show the delivered text but not its length before truncation.
    if trajectory.hooks is not None:
        metrics.truncated_context_bytes = sum(injection.cut_bytes or 0 for injection in injections)
    if (results := _get_mcp_results(trajectory)) is not None:
        texts = [injection.delivered_text for injection in injections]
        metrics.retrieved_documents = count_documents(texts + results, document_pattern)


def _get_mcp_results(trajectory: Trajectory) -> list[str] | None:
    """Return the successful MCP tool results, or None if unknown. Taps are preferred, as clients reformat results."""
    if trajectory.mcp_calls is not None and all(server.tapped for server in trajectory.servers):
        if not trajectory.unwatched_hooks:
            return trajectory.tapped_results
        # The result of a call that an `mcp_tool` hook made is already an injection.
        return [call.result for call in trajectory.mcp_calls if call.tool_call_id and call.result and not call.failed]
    if trajectory.tool_calls is None or trajectory.unlisted_tool_calls:
        return None
    return [call.result for call in trajectory.tool_calls if call.kind == "mcp" and call.result and not call.failed]


def _set_tool_call_metrics(metrics: Metrics, calls: list[ToolCall], cwd: str | None) -> None:
    local_names = [call.name for call in calls if call.kind != "mcp"]
    mcp_names = [f"mcp__{call.server}__{call.tool}" for call in calls if call.kind == "mcp"]
    searches = [
        call
        for call in calls
        if call.kind == "search" or (call.kind == "shell" and _SHELL_SEARCH.match(call.target or ""))
    ]
    metrics.local_calls_by_name = _count_names(local_names)
    metrics.mcp_calls_by_name = _count_names(mcp_names)
    metrics.tool_calls_by_name = _count_names([call.name for call in calls])
    metrics.refused_tool_calls = len([call for call in calls if call.refused])
    # A delegation that failed was rejected, unless its subagent left a trace.
    agents = {call.agent for call in calls}
    delegations = [call for call in calls if call.kind == "delegate" and not call.refused]
    metrics.delegations = sum(not call.failed or bool(call.subagent) or call.id in agents for call in delegations)
    metrics.repeated_tool_calls = _count_repeats(calls)
    metrics.duplicate_searches = _count_repeats(searches)
    metrics.redundant_reads = _count_redundant_reads(calls, cwd)


def _count_names(names: list[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items())) if names else {}


def _count_repeats(calls: list[ToolCall]) -> int:
    """Return the number of `calls` with the same tool and input as an earlier one."""
    keys = [
        (call.name, call.server, call.tool, _encode_canonical(call.input)) for call in calls if call.input is not None
    ]
    return len(keys) - len(set(keys))


def _count_redundant_reads(calls: list[ToolCall], cwd: str | None) -> int:
    """Return the number of reads in `calls` beyond `_MAX_NONREDUNDANT_READS` per file since its last edit."""
    cwd_prefix = f"{cwd}/" if cwd else ""
    read_counts: dict[str, int] = {}
    redundant_count = 0
    for call in calls:
        if call.failed or call.refused or not (path := call.target):
            continue
        if call.kind == "edit":
            for edited_path in call.paths or [path]:
                edited_path = normpath(edited_path).removeprefix(cwd_prefix)
                for read_path in read_counts:
                    # If `cwd` is unknown, a relative path can only be matched as a suffix.
                    if edited_path == read_path or (not cwd and edited_path.endswith(f"/{read_path}")):
                        read_counts[read_path] = 0
            continue
        if call.kind == "shell" and (match := _SHELL_READ.fullmatch(path)):
            path = match[2]
        elif call.kind != "read":
            continue
        if "./" in path:
            path = normpath(path)
        path = path.removeprefix(cwd_prefix)
        read_counts[path] = read_counts.get(path, 0) + 1
        if read_counts[path] > _MAX_NONREDUNDANT_READS:
            redundant_count += 1
    return redundant_count
