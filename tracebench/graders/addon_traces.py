"""Finds the traces that an arm's add-on left in the client and in its requests."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from tracebench.graders.grade import Activation
from tracebench.graders.replay import Replay
from tracebench.log.records import Instrumentation, InstrumentedHook
from tracebench.parsers.phase import get_parser

_HOOK_TYPES = ("command", "http", "prompt", "agent", "mcp_tool", "module")
# Above the similarity of two real events, such as SubagentStart and SubagentStop.
_TYPO_SIMILARITY = 0.87
# A shorter phrase could occur in a request by chance.
_MIN_DELIVERED_LENGTH = 24


def iter_misspelled_hooks(instrumentation: Instrumentation, client: str) -> Iterator[tuple[str, str]]:
    """Yield the name of each declared hook whose type or event is misspelled, and a message."""
    for hook in instrumentation.hooks:
        if not hook.declared:
            continue
        keys = ("type", hook.type, _HOOK_TYPES), ("event", hook.event, get_parser(client).hook_events)
        for key, value, known_values in keys:
            if correction := _correct_typo(value, known_values):
                yield hook.name, f'The client will not run hook {hook.name}: its {key} "{value}" is not "{correction}".'


def iter_missing_trace_problems(run: Replay, activation: Activation) -> Iterator[str]:
    """Yield a message if the arm of the completed `run` has an add-on, and the run shows that it left no trace."""
    arm, wiring = run.arm, run.wiring
    # A generic command reports nothing that it loads.
    if wiring is None or not arm.has_addon or arm.inactive or arm.passive or arm.command:
        return
    fired_names = {hook.name for hook in activation.hooks if hook.fired}
    hooks = [hook for hook in wiring.hooks if hook.declared]
    if hooks:
        yield from (text for name, text in iter_misspelled_hooks(wiring, run.header.client) if name not in fired_names)
    has_component = (
        fired_names
        or any(_can_fire_later(hook, run.header.client) for hook in hooks)
        or activation.servers
        or wiring.plugins
        or wiring.instructions
        or _list_arm_skills(wiring)
        or run.get_commands("context")
    )
    if has_component or _has_request_trace(run, wiring) is not False:
        return
    if hooks:
        yield f"The add-on left no trace: the client did not run hook {hooks[0].name}."
    else:
        yield (
            "The add-on left no trace: the client loaded no hook, server, plugin, skill or instructions of the arm. "
            "If it acts only through files or PATH, set `passive = true`."
        )


def iter_inactive_deliveries(run: Replay) -> Iterator[str]:
    """Yield a message for each channel through which an inactive arm delivered something.

    Native memory and the repository's components are exempt.
    """
    if not run.arm.inactive:
        return
    wiring = run.wiring or Instrumentation()
    repository_hooks = {hook.name for hook in wiring.hooks if not hook.declared}
    arm_servers = {server.name for server in wiring.servers if server.declared}
    for phase, trajectory in run.phases.items():
        repository_origins = {call.origin for call in trajectory.hooks or () if call.name in repository_hooks}
        if any(
            injection.channel != "memory" and injection.origin not in repository_origins and injection.text.strip()
            for injection in trajectory.injections or ()
        ):
            yield f"The arm is inactive, but it injected context in the {phase} phase."
        results = [(call.server, call.result) for call in trajectory.tool_calls or () if not call.error_status]
        results += [(call.server, call.result) for call in trajectory.mcp_calls or () if call.tool and not call.failed]
        for server in dict.fromkeys(
            server for server, text in results if server in arm_servers and (text or "").strip()
        ):
            yield f"The arm is inactive, but its MCP server {server} returned a result in the {phase} phase."
    listed_skills = {name for phase in run.phases.values() for name in phase.loaded.skills or ()}
    for name in _list_arm_skills(wiring):
        if name in listed_skills or _requests_contain(run, [f"- {name}:", f"<name>{name}</name>"]):
            yield f"The arm is inactive, but the client loaded its skill {name}."
    phrases = [phrase for phrase in wiring.installed_phrases or () if len(phrase) >= _MIN_DELIVERED_LENGTH]
    if _requests_contain(run, [*phrases, *(file.text.strip() for file in wiring.instructions)]):
        yield "The arm is inactive, but text that it installed reached the model."


def _correct_typo(value: str, known_values: tuple[str, ...]) -> str | None:
    """Return the member of `known_values` that `value` misspells, or None."""
    if value in known_values:
        return None
    values_by_casefold = {known.casefold(): known for known in known_values}
    matches = get_close_matches(value.casefold(), values_by_casefold, n=1, cutoff=_TYPO_SIMILARITY)
    return values_by_casefold[matches[0]] if matches else None


def _can_fire_later(hook: InstrumentedHook, client: str) -> bool:
    """Return whether `hook`, which was not seen to fire, may be untapped or waiting for its event."""
    if not hook.tapped:
        return True
    if hook.event == "SessionStart" and hook.matcher in ("", "*"):
        return False
    known_events = get_parser(client).hook_events
    return not known_events or hook.event in known_events


def _list_arm_skills(wiring: Instrumentation) -> list[str]:
    return [name for name in wiring.skills if name not in wiring.repository_skills]


def _has_request_trace(run: Replay, wiring: Instrumentation) -> bool | None:
    """Return whether the add-on made or changed a request, or None if that was not recorded."""
    first_phase = next(iter(run.phases.values()))
    calls = [call for phase in run.phases.values() for call in phase.model_calls or ()]
    if first_phase.injections or any(call.caller not in ("client", "tool") for call in calls):
        return True
    if not run.arm.install or wiring.installed_phrases == []:
        return False
    if wiring.installed_phrases is None or not first_phase.has_all_requests:
        return None
    return _requests_contain(run, wiring.installed_phrases)


def _requests_contain(run: Replay, phrases: Iterable[str]) -> bool:
    """Return whether the client put one of `phrases` in a request. What the agent read with a tool does not count."""
    phrases = list(filter(None, phrases))
    if not phrases:
        return False
    parts = (part for phase in run.phases.values() for call in phase.model_calls or () for part in call.new_parts)
    text = "\n".join(part.text for part in parts if part.kind in ("text", "tool_definition"))
    return any(phrase in text for phrase in phrases)
