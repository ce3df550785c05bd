"""Verifies that the arm's add-on was active, and that no undeclared component was loaded."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tracebench.graders.addon_traces import iter_inactive_deliveries, iter_missing_trace_problems
from tracebench.graders.grade import CENSORED_REASONS, Activation, HookActivation, ServerActivation
from tracebench.graders.hook_delivery import explain_undelivered_hook
from tracebench.graders.replay import Replay
from tracebench.graders.skills import evaluate_instructions, evaluate_skills, is_skill_invoked
from tracebench.log.processes import group_processes
from tracebench.log.records import HooksChanged, Instrumentation, InstrumentedHook, find_last_record
from tracebench.parsers.phase import get_parser
from tracebench.suite.scenario import Scenario
from tracebench.text import format_count
from tracebench.trajectory import HookCall, ToolCall

SIGNAL_EXIT_CODE_BASE = 128
"""A shell reports a process that was killed by signal N with exit code 128 + N."""

# Every client treats exit code 2 as a hook's decision to block, except on events that cannot be blocked.
_BLOCKING_EXIT_CODE = 2
_SEARCH_KEYWORDS = ("search", "query", "recall", "find", "retrieve")


class _McpToolCall(NamedTuple):
    server: str | None
    tool: str | None
    succeeded: bool


def evaluate_activation(run: Replay) -> Activation:
    """Return the state of each declared hook and MCP server in `run`, and the problems that invalidate the run."""
    instrumentation = run.wiring or Instrumentation()
    hook_calls = [call for phase in run.phases.values() for call in phase.hooks or ()]
    if run.wiring is None:
        server_names = list(dict.fromkeys(server.name for phase in run.phases.values() for server in phase.servers))
    else:
        server_names = [server.name for server in instrumentation.servers if server.declared]
    activation = Activation(
        hooks=[_evaluate_hook(run, hook, hook_calls) for hook in instrumentation.hooks if hook.declared],
        servers=[_evaluate_server(run, name) for name in server_names],
        instructions=evaluate_instructions(run),
        skills=evaluate_skills(run),
        drift=_detect_drift(run) if server_names else None,
    )
    activation.problems = [*find_blocking_problems(run), *_find_undeclared_loads(run), *iter_inactive_deliveries(run)]
    # In an incomplete run, a missing or killed call is not evidence against the add-on.
    if run.completed:
        activation.problems += _find_unloaded_plugins(run)
        activation.problems += _iter_hook_problems(run, activation)
        activation.problems += _iter_server_problems(run, activation)
        activation.problems += _iter_required_call_problems(run)
        activation.problems += iter_missing_trace_problems(run, activation)
        activation.problems += (
            f"The instruction file {file.name} never reached the model."
            for file in activation.instructions
            if file.delivered is False and not run.arm.inactive
        )
    if activation.problems:
        activation.valid = False
    elif run.completed and run.wiring is not None and not find_untapped_required_hooks(run):
        activation.valid = True
    return activation


def iter_activation_warnings(run: Replay, activation: Activation) -> Iterator[str]:
    """Yield the observations about `activation` that do not invalidate `run`."""
    for hook in activation.hooks:
        if hook.fired is None:
            yield f"Hook {hook.name} could not be tapped, so its calls are not counted."
        elif activation.valid and (hook.failed or hook.timed_out):
            yield f"Hook {hook.name} failed or timed out in some calls."
    if activation.valid and activation.hooks and all(hook.fired == 0 for hook in activation.hooks):
        yield "None of the arm's hooks fired. List their events under `require_hooks` to make that invalid."
    if activation.servers and (change := find_last_record(run.records, HooksChanged)):
        yield f"The hooks in {change.names[0]} changed during the run. To measure new ones, set `prime_servers`."
    if run.wiring is None and not activation.problems:
        for server in activation.servers:
            if server.connected is False:
                yield f"MCP server {server.name} did not connect."
    if activation.valid and run.wiring:
        for name in _find_unlisted_names(run.wiring.skills, (phase.loaded.skills for phase in run.phases.values())):
            yield f"The client did not list skill {name}: it could not load it, or the skill is not user-invocable."
    if run.arm.native_memory and run.wiring and run.completed and "setup" in run.phases and not _has_stored_memory(run):
        yield "Native memory stored nothing during setup."


def find_undeclared_components(instrumentation: Instrumentation, scenario: Scenario) -> list[str]:
    """Return a message per hook, MCP server or skill of the repository that `scenario.repository_loads` omits."""
    components = [("hook", hook.event) for hook in instrumentation.hooks if not hook.declared]
    components += [("MCP server", server.name) for server in instrumentation.servers if not server.declared]
    components += [("skill", name) for name in instrumentation.repository_skills]
    return [
        f"The repository's {kind} {name} was loaded, which the arm does not declare: `remove` its file, or list it "
        "under the scenario's `repository_loads`."
        for kind, name in dict.fromkeys(components)
        if name not in scenario.repository_loads
    ]


def find_blocking_problems(run: Replay) -> list[str]:
    """Return the add-on failures that stopped `run` before the model answered. They resemble a provider outage."""
    for process in run.get_commands("context"):
        if failure := process.exit.describe():
            return [f"The context command {failure}."]
    for phase, trajectory in run.phases.items():
        if trajectory.failure == "blocked" and trajectory.hooks:
            return [f"A hook blocked the prompt in the {phase} phase."]
    return [f"MCP server {name} did not connect." for name in _find_crashed_servers(run)]


def find_untapped_required_hooks(run: Replay) -> list[str]:
    """Return the events in the arm's `require_hooks` that cannot be observed, because none of their hooks is tapped."""
    if run.wiring is None:
        return list(run.arm.require_hooks)
    tapped_events = {hook.event for hook in run.wiring.hooks if hook.tapped}
    untapped_events = {hook.event for hook in run.wiring.hooks} - tapped_events
    return [event for event in run.arm.require_hooks if event in untapped_events]


def _evaluate_hook(run: Replay, hook: InstrumentedHook, all_calls: list[HookCall]) -> HookActivation:
    if not hook.tapped:
        return HookActivation(name=hook.name, event=hook.event, fired=None, failed=None, timed_out=None)
    calls = [call for call in all_calls if call.name == hook.name]
    success_codes = [None, 0]
    # Without calls there may be no parser: a run of a client that is not installed must still grade.
    if calls and hook.event not in get_parser(run.header.client).non_blocking_events:
        success_codes.append(_BLOCKING_EXIT_CODE)
    return HookActivation(
        name=hook.name,
        event=hook.event,
        fired=len(calls),
        failed=sum(call.exit_code not in success_codes and not call.timed_out for call in calls),
        timed_out=sum(call.timed_out for call in calls),
        undelivered_reason=explain_undelivered_hook(run, hook.name),
    )


def _iter_hook_problems(run: Replay, activation: Activation) -> Iterator[str]:
    fired_hooks = [hook for hook in activation.hooks if hook.fired]
    for hook in activation.hooks:
        if hook.fired and hook.failed == hook.fired:
            yield f"Hook {hook.name} failed every time that it fired ({format_count(hook.fired, 'call')})."
    untapped_events = find_untapped_required_hooks(run)
    for event in run.arm.require_hooks:
        if event in untapped_events:
            continue
        hooks = [hook for hook in fired_hooks if event in (hook.event, hook.name)]
        never_succeeded = all((hook.failed or 0) + (hook.timed_out or 0) == hook.fired for hook in hooks)
        if not hooks:
            yield f"The required hook {event} never fired."
        elif never_succeeded and any(hook.timed_out for hook in hooks):
            yield f"The required hook {event} timed out or failed in every call."
    # Clients allow little time at the end of a session, so a timeout there does not show that the others were off.
    has_success = any(hook.fired != (hook.failed or 0) + (hook.timed_out or 0) for hook in fired_hooks)
    for hook in fired_hooks:
        is_exempt = (
            run.arm.inactive or hook.event in run.arm.require_hooks or (hook.event == "SessionEnd" and has_success)
        )
        if hook.timed_out and (hook.failed or 0) + hook.timed_out == hook.fired and not is_exempt:
            yield f"Hook {hook.name} timed out or failed in every call."
    every_turn_events = get_parser(run.header.client).every_turn_events
    per_turn_hooks = [hook.name for hook in activation.hooks if hook.event in every_turn_events and hook.fired == 0]
    if per_turn_hooks and not run.arm.inactive and not fired_hooks:
        yield f"None of the arm's hooks fired, but {per_turn_hooks[0]} is expected in every turn."


def _evaluate_server(run: Replay, name: str) -> ServerActivation:
    is_tapped = run.wiring is not None and any(server.name == name and server.tapped for server in run.wiring.servers)
    state_if_absent = False if is_tapped else None
    states = [
        next((server.connected for server in phase.servers if server.name == name), state_if_absent)
        for phase in run.phases.values()
    ]
    known_states = [state for state in states if state is not None]
    calls = [call for call in _list_mcp_tool_calls(run) if call.server == name]
    is_observed = is_tapped or any(phase.tool_calls is not None for phase in run.phases.values())
    searched = any(_is_search_tool(call.tool or "", run.arm.search_tools) for call in calls)
    return ServerActivation(
        name=name,
        connected=all(known_states) if known_states else None,
        called=bool(calls) if is_observed else None,
        searched=searched if is_observed else None,
        functional=any(call.succeeded for call in calls) if calls else None,
    )


def _is_search_tool(tool: str, search_tools: list[str]) -> bool:
    if search_tools:
        return tool in search_tools
    return any(keyword in tool.lower() for keyword in _SEARCH_KEYWORDS)


def _iter_server_problems(run: Replay, activation: Activation) -> Iterator[str]:
    # A capture does not identify the add-on's server, so it is invalid only if no server connected.
    if run.arm.inactive or (run.wiring is None and any(server.connected for server in activation.servers)):
        return
    for server in activation.servers:
        states = [state for phase in run.phases.values() for state in phase.servers if state.name == server.name]
        if server.connected is False:
            yield f"MCP server {server.name} did not connect."
        elif any(state.tools == [] for state in states):
            yield f"MCP server {server.name} offered no tools."


def _find_crashed_servers(run: Replay) -> list[str]:
    """Return the MCP servers of an incomplete `run` that exited or hung with no output, and so stopped the client."""
    failures = {phase.failure for phase in run.phases.values()}
    has_other_cause = failures & {"authentication", "quota", "limit"}
    is_censored = run.seal and run.seal.ending in CENSORED_REASONS
    if run.completed or run.arm.inactive or has_other_cause or is_censored:
        return []
    names = []
    mcp_errors = " ".join(phase.failure_detail for phase in run.phases.values() if "MCP" in phase.failure_detail)
    for server in group_processes(event for event in run.records if event.source == "mcp"):
        ended_without_signal = server.exit.error or server.exit.exit_code in range(SIGNAL_EXIT_CODE_BASE)
        if (ended_without_signal or server.start.name in mcp_errors) and not server.get_text("stdout"):
            names.append(server.start.name)
    return list(dict.fromkeys(names))


def _list_tool_calls(run: Replay) -> list[ToolCall]:
    return [call for phase in run.phases.values() for call in phase.tool_calls or ()]


def _list_mcp_tool_calls(run: Replay) -> list[_McpToolCall]:
    """Return the MCP tool calls that the taps recorded, and the client's reported calls to any other server."""
    calls = [
        _McpToolCall(call.server, call.tool, not call.failed)
        for phase in run.phases.values()
        for call in phase.mcp_calls or ()
        if call.method == "tools/call"
    ]
    tapped_servers = {server.name for phase in run.phases.values() for server in phase.servers if server.tapped}
    for call in _list_tool_calls(run):
        if call.kind == "mcp" and not call.refused and call.server not in tapped_servers:
            calls.append(_McpToolCall(call.server, call.tool, not call.failed))
    return calls


def _iter_required_call_problems(run: Replay) -> Iterator[str]:
    for name in run.arm.require_calls:
        successes = [call.succeeded for call in _list_mcp_tool_calls(run) if name in (call.server, call.tool)]
        successes += [not call.failed for call in _list_tool_calls(run) if call.name == name and not call.refused]
        if is_skill_invoked(run, name, run.phases.values()):
            continue
        if not successes:
            yield f"The required call to {name} was never made."
        elif not any(successes):
            yield f"The required call to {name} failed every time."


def _find_unloaded_plugins(run: Replay) -> list[str]:
    if run.wiring is None or run.arm.inactive:
        return []
    names = _find_unlisted_names(run.wiring.plugins, (phase.loaded.plugins for phase in run.phases.values()))
    return [f"The client did not load plugin {name}." for name in names]


def _find_unlisted_names(names: Iterable[str], listings: Iterable[list[str] | None]) -> list[str]:
    """Return the `names` that any of `listings` omits. A listing is None if the client reported none in that phase."""
    reported_listings = [listing for listing in listings if listing is not None]
    return [name for name in names if any(name not in listing for listing in reported_listings)]


def _find_undeclared_loads(run: Replay) -> list[str]:
    """Return a message per component that was loaded, from the repository or elsewhere, and is not declared."""
    if run.wiring is None:
        return []
    configured_names = {
        "hook": {hook.event for hook in run.wiring.hooks},
        "MCP server": {server.name for server in run.wiring.servers},
        "plugin": set(run.wiring.plugins),
    }
    components: list[tuple[str, str]] = []
    for phase in run.phases.values():
        components += (("hook", call.event) for call in phase.hooks or ())
        components += (("MCP server", name) for name in phase.loaded.servers or ())
        components += (("plugin", name) for name in phase.loaded.plugins or ())
    return find_undeclared_components(run.wiring, run.scenario) + [
        f"The client loaded {kind} {name}, which the arm does not declare."
        for kind, name in dict.fromkeys(components)
        if name not in configured_names[kind] and name not in run.scenario.repository_loads
    ]


def _has_stored_memory(run: Replay) -> bool:
    return any(event.kind == "memory" and event.phase == "continuation" and event.data.strip() for event in run.records)


def _detect_drift(run: Replay) -> bool | None:
    """Return whether a tool search precedes the continuation's first MCP call, or None if its calls are unknown."""
    if run.continuation is None or run.continuation.tool_calls is None:
        return None
    for call in run.continuation.tool_calls:
        if call.kind == "mcp":
            return False
        if call.name == get_parser(run.header.client).tool_search_name:
            return True
    return False
