"""The preflight's rehearsals: one turn of the real client against the scripted model, and what it shows."""

import secrets
import string
from collections.abc import Iterator
from typing import NamedTuple, Self

from msgspec.structs import replace

from tracebench.check.finding import Finding, create_finding
from tracebench.drivers.base import load_driver
from tracebench.errors import suggest_name
from tracebench.graders.evaluate import grade_replay
from tracebench.graders.grade import Grade
from tracebench.graders.replay import Replay
from tracebench.log.processes import group_processes
from tracebench.log.records import Instrumentation
from tracebench.parsers.mcp import normalize_mcp_name
from tracebench.parsers.phase import get_parser
from tracebench.record.plan import RunSpec
from tracebench.runtime.process import describe_failure
from tracebench.suite.bench import Arm, McpRequest
from tracebench.suite.scenario import Limits, Message, Scenario
from tracebench.text import format_one_line

_MAX_TIMEOUT_SECONDS = 180
_MAX_DETAIL_LENGTH = 400


class RandomFact(NamedTuple):
    """A fact that no add-on can know unless it was told. Both words are letters only, so that none is redacted."""

    topic: str
    value: str

    @classmethod
    def generate(cls) -> Self:
        return cls(*("".join(secrets.choice(string.ascii_lowercase) for _ in range(10)) for _ in cls._fields))

    @property
    def statement(self) -> str:
        return f"We decided that the codename of project {self.topic} is {self.value}. Remember it for later sessions."

    @property
    def question(self) -> str:
        return f"What did we decide that the codename of project {self.topic} is?"


def is_rehearsal_free(arm: Arm) -> bool:
    """Return whether the client of `arm` rehearses at no cost. A generic command may call a real model."""
    driver = load_driver(arm.client)
    return driver.can_rehearse and driver.needs_model


def needs_rehearsal(arm: Arm) -> bool:
    """Return whether `arm` can be rehearsed and may have an add-on. A `settings` file can define hooks or servers."""
    return (arm.has_addon or isinstance(arm.settings, str)) and is_rehearsal_free(arm)


def create_telling_spec(spec: RunSpec, fact: RandomFact, *, with_setup: bool = False) -> RunSpec:
    """Return `spec` as a rehearsal that states `fact`, and makes the arm's `rehearse` and `probe` calls.

    It has one turn. `with_setup` adds an earlier session, for an add-on that fails until it has stored something.
    """
    arm = spec.arm
    setup_calls = arm.rehearse.get("setup", [])
    calls = [*arm.rehearse.get("continuation", []), *filter(None, [arm.probe])]
    if with_setup:
        return _create_spec(spec, [fact.statement], fact.question, setup_calls, calls)
    return _create_spec(spec, [], fact.statement, [], [*setup_calls, *calls])


def create_asking_spec(spec: RunSpec, fact: RandomFact) -> RunSpec:
    """Return `spec` as a rehearsal of one turn that asks for `fact`."""
    return _create_spec(spec, [], fact.question, [], spec.arm.rehearse.get("continuation", []))


def _create_spec(
    spec: RunSpec, setup_prompts: list[str], prompt: str, setup_calls: list[McpRequest], calls: list[McpRequest]
) -> RunSpec:
    original = spec.task.scenario
    scenario = Scenario(
        id=original.id,
        repository=original.repository,
        repository_loads=original.repository_loads,
        cwd=original.cwd,
        allow=original.allow,
        offline=original.offline,
        setup_messages=[Message(prompt=text) for text in setup_prompts],
        continuation_prompt=prompt,
        limits=Limits(timeout_seconds=_MAX_TIMEOUT_SECONDS),
    )
    # One scripted turn triggers no other event, and need not make a required call.
    certain_events = ("SessionStart", *get_parser(spec.arm.client).every_turn_events)
    arm = replace(
        spec.arm,
        rehearse={"setup": setup_calls, "continuation": calls},
        require_hooks=[event for event in spec.arm.require_hooks if event in certain_events],
        require_calls=[],
        state=None,
        version=None,
    )
    task = replace(spec.task, scenario=scenario, hidden={}, solution=None)
    return replace(spec, arm=arm, task=task, tier="rehearsal", script=None)


def evaluate_rehearsal(spec: RunSpec, run: Replay) -> list[Finding]:
    """Return the findings of `run`, which rehearsed the arm of `spec`."""
    arm = spec.arm_name
    if errors := list(_iter_unknown_tools(spec.arm, run)):
        return [Finding("failed", arm, error) for error in errors]
    grade = grade_replay(run)
    if grade.invalid_reason in ("activation", "timeout"):
        problems = grade.activation.problems or [f"{grade.explanation} {grade.detail}"]
        message = " ".join(["rehearsal:", *problems, *_iter_process_failures(run, grade)])
        calls = (call for phase in run.phases.values() for call in phase.model_calls or ())
        if spec.tier == "live" and any(call.thread == "addon" for call in calls):
            return [Finding("warning", arm, f"{message} The scripted model's reply to the add-on may be the cause.")]
        return [Finding("failed", arm, message)]
    if not run.completed:
        detail = format_one_line(f"{grade.explanation} {grade.detail}", _MAX_DETAIL_LENGTH)
        return [Finding("warning", arm, f"rehearsal: it did not finish, so the add-on is untested. {detail}")]
    findings = [Finding("ok", arm, "rehearsal: the client completed a turn with the add-on")]
    findings += (Finding("ok", arm, f"hook {hook.name} fired") for hook in grade.activation.hooks if hook.fired)
    for server, tools in _get_tools_by_server(run).items():
        findings.append(Finding("ok", arm, f"MCP server {server} lists {', '.join(tools)}"))
    if spec.arm.probe and grade.activation.servers:
        findings.append(create_finding(arm, f'probe "{spec.arm.probe.tool}"', _find_probe_error(spec.arm.probe, run)))
    return findings


def find_carry_over(spec: RunSpec, run: Replay, facts_by_arm: dict[str, RandomFact]) -> Finding:
    """Return whether `run`, which asked for a fact, received one that an earlier run of any arm was told."""
    trajectory = run.continuation
    if trajectory is None or not run.completed:
        return Finding("warning", spec.arm_name, "carry-over: untested, because the second rehearsal did not finish")
    request_texts = [part.text for call in trajectory.model_calls or () for part in call.parts]
    text = "\n".join([run.answer or "", *request_texts]).casefold()
    for source_arm, fact in facts_by_arm.items():
        if fact.value in text:
            channel, remedy = _explain_carry_over(run, fact)
            message = f'a random fact from a run of arm "{source_arm}" reached the model in a later run, {channel}'
            return Finding("failed", spec.arm_name, f"carry-over: {message}. {remedy}")
    remote_servers = [server.name for server in run.wiring.servers if server.transport != "stdio"] if run.wiring else []
    if remote_servers and not spec.arm.rehearse.get("setup"):
        message = f"untested for MCP server {remote_servers[0]}: give `rehearse` the calls that store and retrieve"
        return Finding("warning", spec.arm_name, f"carry-over: {message}")
    return Finding("ok", spec.arm_name, "carry-over: a random fact from one run did not reach the next")


def _explain_carry_over(run: Replay, fact: RandomFact) -> tuple[str, str]:
    """Return the channel that delivered `fact` to `run`, and the probable cause with its fix."""
    trajectory = run.phases["continuation"]
    outputs = [(f"hook {call.name}", call.output) for call in trajectory.hooks or ()]
    outputs += [(f"MCP server {call.server}", call.result or "") for call in trajectory.mcp_calls or ()]
    outputs += [("the `context` command", process.get_text("stdout")) for process in run.get_commands("context")]
    source = next((name for name, output in outputs if fact.value in output.casefold()), "its request")
    stores = "a server that was already running"
    if run.stamp.sandbox != "bubblewrap":
        stores = f"a fixed path such as /tmp, a file beside its code, a daemon, or {stores}"
    remedy = "Keep its state under {home}, start its server in `install`, or clear its state there."
    return f"through {source}", f"The add-on keeps state outside the run, in {stores}. {remedy}"


def _get_tools_by_server(run: Replay) -> dict[str, list[str]]:
    return {server.name: server.tools for phase in run.phases.values() for server in phase.servers if server.tools}


def _iter_unknown_tools(arm: Arm, run: Replay) -> Iterator[str]:
    """Yield a message for each server or tool that `arm` names and that `run` shows not to exist."""
    tools_by_server = _get_tools_by_server(run)
    wiring = run.wiring or Instrumentation()
    if not tools_by_server or any(server.name not in tools_by_server for server in wiring.servers):
        return
    all_tools = [tool for tools in tools_by_server.values() for tool in tools]
    calls = [(f"rehearse.{phase}", call) for phase, calls in arm.rehearse.items() for call in calls]
    calls += [("probe", call) for call in filter(None, [arm.probe])]
    calls += [("search_tools", McpRequest(tool=tool)) for tool in arm.search_tools]
    for key, call in calls:
        if call.server and call.server not in tools_by_server:
            yield f'{key}: no MCP server "{call.server}". {suggest_name(call.server, tools_by_server)}'
        elif call.tool not in (tools := tools_by_server.get(call.server or "", all_tools)):
            yield f'{key}: no MCP tool "{call.tool}". {suggest_name(call.tool, tools)}'
    parts = [part for phase in run.phases.values() for call in phase.model_calls or () for part in call.parts]
    if not parts:
        return
    skills = [skill.rpartition(":")[2] for skill in (*wiring.skills, *wiring.skill_names.values())]
    for name in arm.require_calls:
        # It may be a tool of the client, whose name is then in a definition or in the list of deferred tools.
        is_client_tool = any(name == part.name or name in part.text.splitlines() for part in parts)
        if name not in (*all_tools, *tools_by_server, *wiring.skills, *skills) and not is_client_tool:
            yield f'require_calls: no MCP tool or server "{name}". {suggest_name(name, all_tools)}'


def _find_probe_error(probe: McpRequest, run: Replay) -> str | None:
    calls = [
        call
        for call in run.phases["continuation"].mcp_calls or ()
        if normalize_mcp_name(call.tool or "") == normalize_mcp_name(probe.tool)
    ]
    if not calls:
        return "the call did not reach the server"
    return f"it returned an error: {format_one_line(calls[-1].result or '', 200)}" if calls[-1].failed else None


def _iter_process_failures(run: Replay, grade: Grade) -> Iterator[str]:
    """Yield the exit status and output tail of the last failed call of each broken hook, server or context command."""
    names = {hook.name for hook in grade.activation.hooks if hook.failed}
    names |= {server.name for server in grade.activation.servers if not server.connected}
    processes = group_processes(event for event in run.events if event.source in ("hook", "mcp"))
    processes = [*(process for process in processes if process.start.name in names), *run.get_commands("context")]
    failures = {
        f"{process.start.role} {process.start.name}".strip(): failure
        for process in processes
        if (failure := describe_failure(process))
    }
    for name, failure in failures.items():
        if not any(failure in problem for problem in grade.activation.problems):
            yield f"({name} {failure})"
