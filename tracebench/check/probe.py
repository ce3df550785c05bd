"""Tests an MCP server directly, without an agent."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tracebench.check.build import run_build
from tracebench.check.mcp_client import Handshake, SessionResult, run_mcp_session
from tracebench.drivers.base import load_driver
from tracebench.drivers.instrumentation import Endpoint
from tracebench.errors import TracebenchError, suggest_name
from tracebench.log.events import Event
from tracebench.log.processes import group_processes
from tracebench.log.records import ComparisonSettings, PlannedRun, ProbeHeader, Seal, Tier
from tracebench.log.store import Store
from tracebench.parsers.probe import Probe, read_probe
from tracebench.record.environment import open_run_environment
from tracebench.record.plan import Job
from tracebench.runtime.masking import Masker
from tracebench.runtime.process import ProcessLauncher, describe_failure
from tracebench.runtime.recorder import EventRecorder
from tracebench.runtime.tempdir import open_temp_directory
from tracebench.suite.bench import McpRequest
from tracebench.suite.bench_loader import load_bench, require_variables
from tracebench.suite.patterns import compile_pattern
from tracebench.taps.launcher import TapLauncher
from tracebench.taps.spool import SpoolReader
from tracebench.text import format_one_line


def probe_server(
    server: Endpoint,
    call: McpRequest | None = None,
    *,
    env: Mapping[str, str] = os.environ,
    cwd: Path = Path(),
    timeout: float = 30,
    repeats: int = 0,
    handshake: Handshake = "auto",
    document_pattern: str | None = None,
    launcher: ProcessLauncher | None = None,
    store: Store | None = None,
) -> Probe:
    """Connect to `server`, list its tools, and make `call` once plus `repeats` times.

    A server failure is returned as `Probe.problem`, not raised. `timeout` applies to each step, in seconds. With
    `store`, the events are appended to it. With `launcher`, a stdio server starts as a process of that run.
    """
    if document_pattern is not None:
        compile_pattern(document_pattern)  # Reject an invalid pattern before starting the server.
    server = replace(server, env={**env, **server.env}, cwd=str(cwd / (server.cwd or "")))
    masker = launcher.recorder.masker if launcher else Masker()
    _add_server_secrets(masker, server)
    events: list[Event] = []
    recorder = EventRecorder(events.append, masker=masker)
    recorder.write_record(ProbeHeader(server=server.name, document_pattern=document_pattern))
    result = _record_session(recorder, launcher, server, call, repeats, handshake, timeout)
    error = _describe_session_error(result, events)
    if handshake == "auto" and not (result.connected or result.timed_out):
        # An older stdio server may exit on an unknown request, and an older HTTP server supports only SSE.
        fallback: Handshake = "initialize" if server.argv else "sse"
        retry = _record_session(recorder, launcher, server, call, repeats, fallback, timeout)
        if retry.connected:
            result = retry
            error = _describe_session_error(retry, events)
    detail = format_one_line(masker.mask_text(error), 600)
    recorder.write_record(Seal(ending="timeout" if result.timed_out else "finished", detail=detail))
    return read_probe(events, store.add_chain(events) if store else None)


def probe_arm(
    bench_path: str,
    arm_name: str,
    server_name: str | None,
    call: McpRequest | None,
    *,
    document_pattern: str | None,
    **options: Any,
) -> Probe:
    """Install the arm in a run environment for its first scenario, and probe one of its servers there.

    `server_name`, `call` and `document_pattern` default to the arm's keys. `options` are passed to `probe_server`.
    """
    bench = load_bench(bench_path)
    if arm_name not in bench.arms:
        raise TracebenchError(f'{bench_path}: no arm "{arm_name}". {suggest_name(arm_name, bench.arms)}')
    require_variables(bench, [arm_name])
    for finding in run_build(bench):
        if finding.status == "failed":
            raise TracebenchError(f"{bench_path}: {finding.message}")
    arm = bench.arms[arm_name]
    # No model is called, so use the user's credentials only for a client that has no scripted model.
    tier: Tier = "rehearsal" if load_driver(arm.client).dialect else "live"
    run = PlannedRun(bench.tasks[arm_name][0].scenario.id, arm_name, 1)
    (spec,) = Job.from_bench(bench, [run], tier=tier, comparison_settings=ComparisonSettings()).list_specs()
    with open_run_environment(spec) as environment:
        arm_call = environment.context.arm.probe
        if arm_call and not server_name:
            server_name = arm_call.server
        server = _select_server(environment.servers, server_name or None, f"{bench_path}: arms.{arm_name}")
        if call is None and arm_call and arm_call.server in (None, server.name):
            call = arm_call
        return probe_server(
            server,
            call,
            env=environment.context.env,
            cwd=environment.context.cwd,
            launcher=environment.launcher,
            document_pattern=document_pattern or arm.document_pattern,
            **options,
        )


def load_probe(store: Store, prefix: str) -> Probe:
    """Return the only probe in `store` whose id starts with `prefix`."""
    ids = [chain.id for chain in store.list_chains(ProbeHeader) if chain.id.startswith(prefix.lower())]
    if len(ids) != 1:
        raise TracebenchError(f'{store.path}: {len(ids) or "no"} probes have an id that starts with "{prefix}".')
    return read_probe(store.read_events(ids[0]), ids[0])


def _record_session(
    recorder: EventRecorder,
    run_launcher: ProcessLauncher | None,
    server: Endpoint,
    call: McpRequest | None,
    repeats: int,
    handshake: Handshake,
    timeout: float,
) -> SessionResult:
    """Run one MCP session with `server` through a tap, and pass the tap's events to `recorder`."""
    sandbox = run_launcher.sandbox if run_launcher else None
    parent_directory = sandbox.run_directory if sandbox else None
    with open_temp_directory(parent_directory) as directory, TapLauncher(directory, sandbox) as taps:
        launcher = run_launcher.create_child(recorder) if run_launcher else ProcessLauncher(directory, recorder)
        if server.url is None:
            # The SDK spawns the server itself.
            argv = taps.wrap_stdio_server(server.name, server.argv)
            command = launcher.prepare_command(argv, Path(server.cwd or "").absolute(), server.env)
            tapped_server = replace(server, argv=command.argv, cwd=str(command.cwd), env=command.env)
        else:
            tapped_server = replace(server, url=taps.wrap_http_server(server.name, server.url))
        with launcher:
            result = run_mcp_session(tapped_server, call, repeats, handshake, timeout)
        taps.close()
        for event in SpoolReader(taps.spool_directory).read_final_events():
            recorder(event)
    return result


def _describe_session_error(result: SessionResult, events: list[Event]) -> str:
    """Return the error of `result`, or "". The SDK sees only a closed connection, so add the cause from `events`."""
    if not result.error:
        return ""
    processes = group_processes(events)
    if not (result.step and processes):
        return result.error
    server = processes[-1]
    if server.exit.error or (server.exit.exit_code and not result.timed_out):
        return f"the server {describe_failure(server)}"
    if stderr_tail := " ".join(server.get_text("stderr").split())[-300:]:
        return f"{result.error} ({stderr_tail})"
    return result.error


def _add_server_secrets(masker: Masker, server: Endpoint) -> None:
    masker.add_config_secrets(server.env)
    masker.add_config_secrets(server.headers, from_environ=True)
    masker.add_url_secrets([server.url or ""])
    masker.add_argv_secrets(server.argv)


def _select_server(servers: list[Endpoint], name: str | None, location: str) -> Endpoint:
    """Return the server `name`, or the only one if `name` is None. `location` prefixes error messages."""
    servers_by_name = {server.name: server for server in servers}
    if not servers:
        raise TracebenchError(f"{location}: the arm has no MCP server.")
    if name is None and len(servers) > 1:
        names = ", ".join(servers_by_name)
        raise TracebenchError(f"{location}: the arm has the servers {names}. Choose one with --server.")
    if name is not None and name not in servers_by_name:
        raise TracebenchError(f'{location}: no server "{name}". {suggest_name(name, servers_by_name)}')
    return servers_by_name[name or servers[0].name]
