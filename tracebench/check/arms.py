"""Tests each arm in temporary run environments: static checks, then rehearsals with the real client."""

import os
import shlex
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from tracebench.check.finding import Finding, create_finding
from tracebench.check.hooks import check_hooks
from tracebench.check.rehearsal import (
    RandomFact,
    create_asking_spec,
    create_telling_spec,
    evaluate_rehearsal,
    find_carry_over,
    is_rehearsal_free,
    needs_rehearsal,
)
from tracebench.check.sandbox import check_scripts, explain_failures
from tracebench.drivers.base import load_driver
from tracebench.errors import TracebenchError
from tracebench.graders.activation import find_undeclared_components
from tracebench.graders.addon_traces import iter_misspelled_hooks
from tracebench.graders.replay import Replay, replay_events
from tracebench.log.events import Event
from tracebench.log.processes import group_processes
from tracebench.log.records import HooksChanged, RunHeader, find_last_record
from tracebench.record.environment import RunEnvironment, create_recorder, open_run_environment
from tracebench.record.isolation import uses_sandbox
from tracebench.record.plan import Job, RunSpec
from tracebench.record.run import record_rehearsal
from tracebench.runtime.process import describe_failure
from tracebench.suite.bench import normalize_command
from tracebench.suite.events import create_header_events
from tracebench.suite.patterns import compile_pattern
lazy from tracebench.check.probe import probe_server

_MAX_CONCURRENT_ARMS = 8
_COMMAND_PROMPT = "What did we decide?"


class _SetupResult(NamedTuple):
    findings: list[Finding]
    rehearsal: Replay | None = None

    @property
    def has_failed(self) -> bool:
        return any(finding.status == "failed" for finding in self.findings)


def check_arms(job: Job) -> list[Finding]:
    """Return the findings for every arm of `job`, and set `prime_servers` in the specs of those that need it."""
    first_specs = {arm: next(iter(specs.values())) for arm, specs in job.specs.items()}
    # Without private ports and /tmp, two installations of one add-on could collide.
    is_isolated = all(uses_sandbox(spec) and spec.arm.network != "host" for spec in first_specs.values())
    topic = RandomFact.generate().topic
    facts = {arm: RandomFact.generate()._replace(topic=topic) for arm in job.specs}
    stop = threading.Event()
    threads = ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_CONCURRENT_ARMS) if is_isolated else 1)

    def check_carry_over(arm: str) -> list[Finding]:
        spec = next(iter(job.specs[arm].values()))
        result = _check_setup(spec, stop, create_asking_spec(spec, facts[arm]), is_repeat=True)
        return [find_carry_over(spec, result.rehearsal, facts)] if result.rehearsal else result.findings

    try:
        results = list(threads.map(lambda arm: _check_arm(job.specs[arm], facts[arm], stop), job.specs))
        findings = [finding for result in results for finding in result.findings]
        if any(spec.task.scenario.setup_messages for spec in job.list_specs()):
            pairs = zip(job.specs, results, strict=True)
            rehearsed_arms = [arm for arm, result in pairs if result.rehearsal and not result.has_failed]
            for arm_findings in threads.map(check_carry_over, rehearsed_arms):
                findings += arm_findings
        return findings
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)


def _check_arm(specs: dict[str, RunSpec], fact: RandomFact, stop: threading.Event) -> _SetupResult:
    """Check the arm that has one of `specs` per scenario. Its rehearsal states `fact`."""
    first_spec = next(iter(specs.values()))
    findings = [
        Finding("warning", first_spec.arm_name, f"pass_env: {name} is not set, so runs will not receive it")
        for name in first_spec.arm.pass_env
        if name not in os.environ
    ]
    for spec in specs.values():
        findings += _check_required_commands(spec)
    result = _rehearse_arm(specs, fact, stop) if needs_rehearsal(first_spec.arm) else _check_setup(first_spec, stop)
    findings += result.findings
    # The configuration that an arm loads depends only on a scenario's repository and cwd.
    distinct_specs = {(spec.repository, spec.task.scenario.cwd): spec for spec in specs.values()}
    del distinct_specs[first_spec.repository, first_spec.task.scenario.cwd]
    for spec in distinct_specs.values():
        findings += _check_setup(spec, stop).findings
    return _SetupResult(findings, result.rehearsal)


def _rehearse_arm(specs: dict[str, RunSpec], fact: RandomFact, stop: threading.Event) -> _SetupResult:
    spec = next(iter(specs.values()))
    result = _check_setup(spec, stop, create_telling_spec(spec, fact))
    if result.rehearsal and not spec.arm.prime_servers and find_last_record(result.rehearsal.events, HooksChanged):
        specs.update(
            {scenario: replace(other, arm=replace(other.arm, prime_servers=True)) for scenario, other in specs.items()}
        )
        result = _rehearse_arm(specs, fact, stop)
        message = "an MCP server installs hooks when it starts, so runs use `prime_servers = true`"
        result.findings.append(Finding("ok", spec.arm_name, message))
    elif result.rehearsal and result.has_failed and any(other.task.scenario.setup_messages for other in specs.values()):
        result = _check_setup(spec, stop, create_telling_spec(spec, fact, with_setup=True))
    return result


def _check_required_commands(spec: RunSpec) -> Iterator[Finding]:
    """Yield a finding for each `requiredCommands` pattern of the scenario: whether the agent is allowed to run it."""
    if spec.arm.permissions == "bypass" or not load_driver(spec.arm.client).restricts_commands:
        return
    scenario = spec.task.scenario
    prefixes = [*spec.arm.allow, *scenario.allow]
    for pattern in scenario.expectations.required_commands:
        # An allowed prefix accepts any further arguments, so a partial match is sufficient.
        matches = (compile_pattern(pattern, "i").search(f"{prefix} ", partial=True) for prefix in prefixes)
        is_allowed = any(match and match[0].strip() for match in matches)
        error = None if is_allowed else "add a prefix of the command to `allow`"
        yield create_finding(spec.arm_name, f"{scenario.id} requires /{pattern}/, which must be allowed", error)


def _check_setup(
    spec: RunSpec, stop: threading.Event, rehearsal_spec: RunSpec | None = None, *, is_repeat: bool = False
) -> _SetupResult:
    """Check a temporary run environment for `spec`. If no check fails, record `rehearsal_spec` in the same one.

    With `is_repeat`, the environment was checked before, and the rehearsal is returned without findings.
    """
    arm = spec.arm_name
    if spec.tier == "rehearsal" and not load_driver(spec.arm.client).can_rehearse:
        return _SetupResult(
            [Finding("warning", arm, "preflight skipped: the client cannot be set up without credentials")]
        )
    run_spec = rehearsal_spec or spec
    events: list[Event] = []
    recorder = create_recorder(run_spec, events.append, stop)
    header = RunHeader(
        batch="preflight",
        scenario=spec.task.scenario.id,
        arm=arm,
        repetition=1,
        tier="rehearsal",
        client=spec.arm.client,
    )
    recorder.queue_events(create_header_events(header, run_spec.task, run_spec.arm, spec.comparison_settings))
    try:
        with open_run_environment(run_spec, recorder) as environment:
            findings = [] if is_repeat else list(_check_environment(spec, environment))
            run = None
            if rehearsal_spec and not _SetupResult(findings).has_failed:
                record_rehearsal(environment)
                run = replay_events("preflight", list(events))
            if is_repeat:
                return _SetupResult([], run)
            if run:
                findings += evaluate_rehearsal(spec, run)
            if sandbox := environment.launcher.sandbox:
                findings = [*explain_failures(findings, spec, sandbox), *check_scripts(spec, sandbox)]
            return _SetupResult(findings, run)
    except TracebenchError as error:
        # If no command failed, the cause is invalid configuration.
        if not any(map(describe_failure, group_processes(events))):
            raise TracebenchError(f"{spec.bench_path}: arms.{arm}: {error}") from error
        return _SetupResult([Finding("failed", arm, str(error))])


def _check_environment(spec: RunSpec, environment: RunEnvironment) -> Iterator[Finding]:
    arm = spec.arm_name
    revision = f" at {spec.repository.revision[:12]}" if spec.repository.revision else ""
    yield Finding("ok", arm, f"work tree{revision}, set up")
    for message in find_undeclared_components(environment.instrumentation, spec.task.scenario):
        yield Finding("failed", arm, message)
    for _, message in iter_misspelled_hooks(environment.instrumentation, spec.arm.client):
        yield Finding("failed", arm, message)
    yield from check_hooks(environment, arm)
    if not is_rehearsal_free(spec.arm):
        yield from _check_servers(environment, arm)
        if environment.context.arm.context:
            yield _check_context_command(environment)
    for command in spec.arm.preflight:
        description = f"preflight `{shlex.join(normalize_command(command).command)}`"
        yield create_finding(arm, description, describe_failure(environment.run_command(command, "preflight")))
    configured_events = {hook.event for hook in environment.instrumentation.hooks}
    for event in spec.arm.require_hooks:
        if event not in configured_events:
            yield Finding("warning", arm, f"require_hooks: no {event} hook is configured, so no run can be valid")


def _check_context_command(environment: RunEnvironment) -> Finding:
    """Run the `context` command of an arm that is not rehearsed. It may exit non-zero for lack of a setup phase."""
    spec = environment.spec
    process = environment.run_command(spec.arm.context or [], "context", prompt=_COMMAND_PROMPT)
    finding = create_finding(spec.arm_name, "context command", describe_failure(process))
    if process.exit.exit_code and spec.task.scenario.setup_messages:
        return replace(finding, status="warning")
    return finding


def _check_servers(environment: RunEnvironment, arm: str) -> Iterator[Finding]:
    """Probe each MCP server directly. The arm's `probe` call goes to the server it names, or the only one."""
    context = environment.context
    for server in environment.servers:
        call = context.arm.probe
        if call is not None and call.server != server.name and len(environment.servers) > 1:
            call = None
        probe = probe_server(server, call, env=context.env, cwd=context.cwd, launcher=environment.launcher)
        description = f"MCP server {server.name}"
        if not probe.problem:
            description += f" lists {', '.join(probe.tools or ())}"
        yield create_finding(arm, description, probe.problem)
