"""Records one phase: sends each turn's prompt when the previous turn has ended, and enforces the limits."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from tracebench.drivers.base import Turn
from tracebench.log.events import Event, Phase
from tracebench.log.records import PhaseEnd, PhaseStart, Start, TurnEnd
from tracebench.parsers.model_calls import parse_model_calls
from tracebench.parsers.phase import parse_phase
from tracebench.record.addon_monitor import AddonMonitor
from tracebench.record.environment import RunEnvironment
from tracebench.runtime.process import MAX_TAIL_LENGTH, RecordedProcess, describe_failure
from tracebench.runtime.recorder import RunAbortedError
from tracebench.trajectory import Trajectory

EXIT_GRACE_SECONDS = 10.0
"""How long a client that has answered and has no pending work may stay silent before it is terminated."""
BACKGROUND_HOOK_TIMEOUT_SECONDS = 30.0
_HOOK_START_SECONDS = 0.5


class ClientHome:
    """The session files and native memory files that the client writes in its home."""

    def __init__(self, environment: RunEnvironment) -> None:
        self._driver = environment.driver
        self._context = environment.context
        self._recorder = environment.recorder
        self._root = Path(self._context.env["HOME"])
        self._recorded_sizes = {path: path.stat().st_size for path in self._find_files(self._driver.session_files)}
        self._installed_memory = {path: path.read_bytes() for path in self._find_files(self._driver.memory_files)}

    def record_sessions(self) -> None:
        """Record what was appended to each session file since the last call."""
        for path in self._find_files(self._driver.session_files):
            offset = self._recorded_sizes.get(path, 0)
            if path.stat().st_size != offset:
                content = path.read_bytes()
                self._recorded_sizes[path] = len(content)
                self._recorder.write_bytes("transcript", "file", content[offset:] or content, self._get_origin(path))

    def hide_transcripts(self) -> None:
        """In a sandbox, hide the sessions so far from the agent. Hooks, servers and daemons can still read them."""
        if sandbox := self._context.launcher.sandbox:
            sandbox.hide_from_agent(self._find_files(self._driver.list_transcript_patterns(self._context.arm)))

    def record_memory(self) -> None:
        """Record the memory files, if the arm has `native_memory`."""
        if not self._context.arm.native_memory:
            return
        for path in self._find_files(self._driver.memory_files):
            self._recorder.write_bytes("workspace", "memory", path.read_bytes(), self._get_origin(path))

    def reset_memory(self) -> None:
        """Restore the installed memory files unless the arm has `native_memory`: some clients cannot disable memory.

        A home that does not belong to the run is never modified.
        """
        if self._context.arm.native_memory or self._root != self._context.home:
            return
        for path in self._find_files(self._driver.memory_files):
            path.unlink()
            if path in self._installed_memory:
                path.write_bytes(self._installed_memory[path])

    def _find_files(self, patterns: tuple[str, ...]) -> list[Path]:
        root = self._root.resolve()
        paths = {path for pattern in patterns for path in self._root.glob(pattern)}
        return sorted(path for path in paths if os.path.isfile(path) and path.resolve().is_relative_to(root))

    def _get_origin(self, path: Path) -> str:
        return str(path.relative_to(self._root))


class PhaseRecorder:
    """Runs the turns of `phase`. `run_budget_usd` is the unspent part of `RunPlan.budget_usd`."""

    def __init__(
        self, environment: RunEnvironment, home: ClientHome, phase: Phase, run_budget_usd: float | None
    ) -> None:
        self.cost_usd = 0.0
        self._environment = environment
        self._home = home
        self._phase = phase
        self._run_budget_usd = run_budget_usd
        self._recorder = environment.recorder
        self._driver = environment.driver
        self._scenario = environment.spec.task.scenario
        self._timeout_seconds = self._scenario.limits.timeout_seconds * environment.spec.timeout_scale
        self._idle_seconds = self._scenario.limits.idle_seconds * environment.spec.timeout_scale
        self._launcher = environment.launcher.create_child()
        self._addon_monitor = AddonMonitor(
            environment.taps, self._recorder, self._launcher.process_tree, environment.launcher.process_tree
        )
        self._events: list[Event] = []
        self._client: RecordedProcess | None = None
        self._client_cleanup = ExitStack()
        self._session_id: str | None = None
        self._answer_time: int | None = None
        self._fatal_error: str | None = None
        self._is_retrying = False
        self._has_pending_work = False

    def record_phase(self) -> None:
        """Record the phase, or raise `RunAbortedError`. In both cases, terminate its processes and write `PhaseEnd`."""
        recorder = self._recorder
        recorder.phase = self._phase
        recorder.observers.append(self._events.append)
        if model_server := self._environment.model_server:
            model_server.flush_hook_events = self._addon_monitor.drain_spool
        recorder.write_record(PhaseStart())
        self._deadline = time.monotonic() + self._timeout_seconds
        phase_end = PhaseEnd(ending="interrupted")
        try:
            self._home.record_memory()
            with self._client_cleanup:
                self._run_turns()
            self._addon_monitor.wait_for_exit()
            phase_end = PhaseEnd()
        except RunAbortedError as error:
            phase_end = PhaseEnd(ending=error.reason, detail=error.detail)
            raise
        except Exception:
            phase_end = PhaseEnd(ending="infrastructure")
            raise
        finally:
            self._launcher.process_tree.terminate(self._addon_monitor.sleep_and_drain)
            self._addon_monitor.drain_spool(final=True)
            self._flush_model_log()
            recorder.turn = None
            recorder.observers.remove(self._events.append)
            self._home.record_sessions()
            recorder.write_record(replace(phase_end, addon_peak_memory_bytes=self._addon_monitor.peak_memory_bytes))

    @property
    def _remaining_seconds(self) -> float:
        return self._deadline - time.monotonic()

    def _run_turns(self) -> None:
        prompts = self._scenario.get_prompts(self._phase)
        max_turns = self._scenario.limits.max_turns
        shares_session = self._driver.resumes_sessions and not self._scenario.fresh_session_per_turn
        for turn, prompt in enumerate(prompts, 1):
            if max_turns is not None and turn > max_turns:
                detail = f"the {self._phase} phase has more messages than its max_turns of {max_turns}"
                raise RunAbortedError("limit", detail)
            self._recorder.turn = turn
            first_event_index = len(self._events)
            is_last_turn = turn == len(prompts)
            continues_session = shares_session and not is_last_turn
            self._run_turn(prompt, keep_client=continues_session and self._driver.long_lived)
            # Graders evaluate the last turn of a run, unless the run's budget may have truncated it.
            if not is_last_turn or self._phase == "setup" or self._run_budget_usd is not None:
                self._check_turn(first_event_index, continues_session=continues_session, is_last_turn=is_last_turn)

    def _run_turn(self, prompt: str, *, keep_client: bool) -> None:
        message = self._prepend_context(prompt)
        if self._client is None and self._session_id is None:
            self._home.reset_memory()
        self._answer_time = None
        self._last_output_time = time.monotonic()
        self._recorder.write_bytes("harness", "prompt", prompt.encode())
        if client := self._client:
            client.write_stdin(self._driver.encode_prompt(message))
        else:
            client = self._client = self._start_client(message)
        while client.is_running and self._answer_time is None:
            self._poll_client(client)
        if not keep_client or not client.is_running:
            self._shut_down_client(client)
        if client.process.exit.error:
            raise RunAbortedError("infrastructure", f"the client {describe_failure(client.process)}")
        self._addon_monitor.drain_spool()
        self._flush_model_log()
        self._recorder.raise_if_aborted()
        self._recorder.write_record(TurnEnd(), time=self._answer_time or client.exit_time)

    def _flush_model_log(self) -> None:
        if self._environment.model_proxy:
            self._environment.model_proxy.flush_log()

    def _prepend_context(self, prompt: str) -> str:
        """Return `prompt`, preceded in the continuation by the output of the arm's `context` command."""
        command = self._environment.spec.arm.context
        if self._phase != "continuation" or not command or self._environment.spec.arm.only:
            return prompt
        timeout_seconds = max(self._remaining_seconds, 0.001)
        process = self._environment.run_command(command, "context", timeout_seconds=timeout_seconds, prompt=prompt)
        if process.exit.timed_out:
            detail = f"the context command was still running at the timeout of {self._timeout_seconds:g} s"
            raise RunAbortedError("timeout", detail)
        output = "" if describe_failure(process) else process.get_text("stdout").strip()
        return f"{output}\n\n{prompt}" if output else prompt

    def _start_client(self, prompt: str) -> RecordedProcess:
        budgets_usd = filter(None, (self._scenario.limits.max_budget_usd, self._run_budget_usd))
        turn = Turn(
            prompt=prompt,
            session_id=self._session_id,
            remaining_seconds=self._remaining_seconds,
            remaining_budget_usd=min((budget - self.cost_usd for budget in budgets_usd), default=None),
        )
        context = self._environment.context
        if self._environment.spec.arm.prime_servers:
            self._environment.hook_tables.restore_tables()
        command = self._driver.build_command(context, turn)
        self._is_turn_end = self._driver.create_turn_end_detector()
        self._detect_pending_work = self._driver.create_pending_work_detector()
        start = Start(role="client", name=self._driver.name, command=command.argv)
        client = self._launcher.start_process(start, command.argv, context.cwd, context.env, self._on_output)
        self._client_cleanup.enter_context(client)
        client.write_stdin(command.stdin, close=not self._driver.long_lived)
        return client

    def _on_output(self, event: Event) -> None:
        self._last_output_time = time.monotonic()
        if self._driver.is_retry_line(event.data):
            self._is_retrying = True
        elif event.kind == "stdout":
            self._is_retrying = False
        if event.kind == "stdout":
            self._has_pending_work = self._detect_pending_work(event.data)
            if self._is_turn_end(event.data):
                self._answer_time = event.time
            self._fatal_error = self._fatal_error or self._driver.detect_fatal_error(event.data)

    def _poll_client(self, client: RecordedProcess) -> None:
        """Transfer pending I/O. Until the turn is answered, raise `RunAbortedError` on a fatal error or a timeout."""
        client.poll_pipes()
        self._addon_monitor.poll_addon()
        self._recorder.raise_if_aborted()
        if not client.is_running or self._answer_time is not None:
            return
        if self._fatal_error:
            raise RunAbortedError("infrastructure", self._fatal_error)
        if timeout_error := self._detect_timeout():
            client.timed_out = True
            raise timeout_error

    def _detect_timeout(self) -> RunAbortedError | None:
        """Return the error for an expired phase or idle timeout. Its reason is `timeout` only if the arm caused it."""
        if self._remaining_seconds <= 0:
            if self._is_retrying or self._is_provider_failing():
                detail = f"the provider was still failing at the timeout of {self._timeout_seconds:g} s"
                return RunAbortedError("infrastructure", detail)
            return RunAbortedError("timeout", f"the {self._phase} phase did not end within {self._timeout_seconds:g} s")
        last_activity_time = max(self._last_output_time, self._addon_monitor.last_activity_time)
        if self._driver.streams_output and time.monotonic() - last_activity_time > self._idle_seconds:
            if self._addon_monitor.has_pending_request:
                detail = f"a hook or server of the arm gave no reply in {self._idle_seconds:g} s"
                return RunAbortedError("timeout", detail)
            return RunAbortedError("infrastructure", f"the client was silent for {self._idle_seconds:g} s")
        return None

    def _is_provider_failing(self) -> bool:
        """Return whether the provider rejected the last answered request as overloaded. Some clients retry silently."""
        self._flush_model_log()
        calls = [call for call in parse_model_calls(list(self._events)) if call.caller == "client" and call.status]
        return bool(calls) and (calls[-1].status == 429 or (calls[-1].status or 0) >= 500)

    def _shut_down_client(self, client: RecordedProcess) -> None:
        """Close stdin, wait for `client` to exit, then terminate it.

        The turn is answered, so it times out only if the client resumed it, as after a background command.
        """
        self._wait_for_background_hooks(client)
        client.write_stdin(b"", close=True)
        grace_seconds = EXIT_GRACE_SECONDS * self._environment.spec.timeout_scale
        deadline = max(self._deadline, time.monotonic() + grace_seconds)
        while client.is_running and time.monotonic() < deadline:
            if not self._has_pending_work and time.monotonic() > self._last_output_time + grace_seconds:
                break
            self._poll_client(client)
        is_interrupted = client.is_running and self._has_pending_work
        is_interrupted = is_interrupted and not parse_phase(self._driver.name, self._events).completed
        if is_interrupted and (timeout_error := self._detect_timeout()):
            client.timed_out = True
            raise timeout_error
        self._client_cleanup.close()
        self._client = None

    def _wait_for_background_hooks(self, client: RecordedProcess) -> None:
        """A client kills its background hooks when it exits, whereas an interactive session would stay open."""
        hook_names = {hook.name for hook in self._environment.instrumentation.hooks if hook.background}
        start_time = time.monotonic()
        while hook_names and client.is_running:
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds >= BACKGROUND_HOOK_TIMEOUT_SECONDS:
                return
            running_names = list(self._addon_monitor.running_hooks.values())
            if elapsed_seconds > _HOOK_START_SECONDS and hook_names.isdisjoint(running_names):
                return
            self._poll_client(client)

    def _check_turn(self, first_event_index: int, *, continues_session: bool, is_last_turn: bool) -> None:
        """Update `cost_usd` and the session id after a turn. Raise `RunAbortedError` if the run cannot continue."""
        trajectory = parse_phase(self._driver.name, self._events)
        self.cost_usd = trajectory.cost_usd or self.cost_usd
        has_more_turns = not is_last_turn or self._phase == "setup"
        hit_client_limit = trajectory.failure == "limit"
        hit_phase_budget = self._is_exhausted(self._scenario.limits.max_budget_usd)
        hit_run_budget = self._is_exhausted(self._run_budget_usd)
        if hit_run_budget and not hit_phase_budget and (has_more_turns or hit_client_limit):
            raise RunAbortedError("interrupted", "the batch's budget ran out")
        if not has_more_turns:
            return
        if hit_client_limit or (hit_phase_budget and not is_last_turn):
            raise RunAbortedError("limit", trajectory.failure_detail or f"the {self._phase} phase spent its budget")
        if not trajectory.completed and trajectory.failure != "blocked":
            raise RunAbortedError("infrastructure", self._describe_incomplete_turn(trajectory))
        if self._client is None:
            session_id = parse_phase(self._driver.name, self._events[first_event_index:]).session_id
            # Some clients silently start a new session when asked to resume an unknown id.
            if self._session_id not in (None, session_id) or (continues_session and session_id is None):
                raise RunAbortedError("infrastructure", f"the client lost its session in turn {self._recorder.turn}")
            self._session_id = session_id if continues_session else None

    def _is_exhausted(self, budget_usd: float | None) -> bool:
        return budget_usd is not None and self.cost_usd >= budget_usd

    def _describe_incomplete_turn(self, trajectory: Trajectory) -> str:
        stderr = b"".join(event.data for event in self._events if (event.source, event.kind) == ("client", "stderr"))
        cause = trajectory.failure_detail or " ".join(stderr[-MAX_TAIL_LENGTH:].decode(errors="replace").split())
        message = f"turn {self._recorder.turn} of the {self._phase} phase did not complete"
        return f"{message}: {cause}" if cause else message
