"""The scripted model of one run. It follows the run's events, serves the script, and logs a `served` event per reply.

Where the script gives no text, it answers with the context that the add-on and native memory delivered in the request.
"""

import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Self
lazy import asyncio

import msgspec

from tracebench.errors import TracebenchError
from tracebench.log.events import Event, Phase, Sink, create_event
from tracebench.log.records import Instrumentation, ServedResponse, Start
from tracebench.loopback import LoopbackServer
from tracebench.model_server.context_answer import NO_CONTEXT_ANSWER, build_context_answer, extract_hook_context
from tracebench.model_server.dialect import SIDE_REQUEST_STEP, Dialect, RequestInfo, ScriptError
from tracebench.model_server.prefix_cache import PrefixCache
from tracebench.model_server.protocols.base import (
    ModelProtocol,
    Reply,
    Request,
    Response,
    create_error_response,
    to_json,
)
from tracebench.model_server.provider_server import CALLER_HEADER, ProviderServer
from tracebench.suite.bench import McpRequest
from tracebench.suite.patterns import search_pattern
from tracebench.suite.placeholders import expand_placeholders
from tracebench.suite.script import Call, Script, Step
from tracebench.text import format_count, format_one_line
from tracebench.tokens import BYTES_PER_TOKEN

_MIN_OUTPUT_TOKENS = 8
# The only question that the model answers itself, so that a negative control can pass with no context.
_MULTIPLICATION = re.compile(r"What is (\d{1,9}) times (\d{1,9})\?")


class _Thread:
    """The progress of one conversation through its steps."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.steps = deque(steps)
        self.previous_step = Step()

    def take_step(self) -> Step:
        """Remove and return the next step, or return an empty step if there is none."""
        if not self.steps:
            return Step()
        # Clients retry, so a failing step is never removed.
        return self.steps[0] if self.steps[0].error or self.steps[0].hang else self.steps.popleft()


class ScriptedModel:
    """Inside `with`, serves requests to `url`, with `key` if one is set. It never sees the scenario's expected facts.

    Pass every event of the run to `on_event`. `flush_hook_events` must do so for hook events that are still in the
    spool. `mcp_calls` are made at the start of each turn that has no script step left. `turn_counts` has the number of
    turns of each phase.
    """

    def __init__(
        self,
        dialect: Dialect,
        sink: Sink,
        *,
        key: str = "",
        script: Script | None = None,
        scenario_id: str = "",
        mcp_calls: Mapping[Phase, list[McpRequest]] | None = None,
        turn_counts: Mapping[Phase, int] | None = None,
        placeholders: Mapping[str, str] | None = None,
        flush_hook_events: Callable[[], object] = lambda: None,
    ) -> None:
        self.key = key
        self.flush_hook_events = flush_hook_events
        self._dialect = dialect
        self._sink = sink
        script = script or Script()
        self._script = script.scenarios.get(scenario_id, script)
        self._mcp_calls = mcp_calls or {}
        self._turn_counts = turn_counts or {}
        self._placeholders = placeholders or {}
        self._server_names: list[str] = []
        self._cache = PrefixCache()
        self._context_answers: set[str] = set()
        self._has_client_request = False
        self._addon_thread = _Thread(self._script.addon)
        self._turn: int | None = None
        self._lock = threading.Lock()
        self._start_phase("continuation")

    def __enter__(self) -> Self:
        self._server = LoopbackServer(ProviderServer(self.key, self._respond).handle_request).__enter__()
        self.url = self._server.url
        return self

    def __exit__(self, *_: object) -> None:
        self._server.__exit__()

    def on_event(self, event: Event) -> None:
        """Update the phase, turn, MCP servers and hook output from `event`. Safe to call from any thread."""
        with self._lock:
            match event.source, event.kind:
                case "harness", "wiring":
                    servers = msgspec.json.decode(event.data, type=Instrumentation).servers
                    self._server_names = [server.name for server in servers if server.declared]
                case "harness", "phase.start" if event.phase:
                    self._start_phase(event.phase)
                case "harness", "prompt":
                    self._turn = event.turn
                    self._prompts.append(event.data.decode())
                    if self._server_names and not self._main_thread.steps:
                        self._main_thread.steps.extend(Step(mcp=call) for call in self._mcp_calls.get(self._phase, ()))
                case "harness" | "hook", "start":
                    if msgspec.json.decode(event.data, type=Start).role in ("hook", "context"):
                        self._stdout_by_process[event.source, event.origin] = bytearray()
                case source, "stdout" if (source, event.origin) in self._stdout_by_process:
                    self._stdout_by_process[source, event.origin] += event.data

    def _start_phase(self, phase: Phase) -> None:
        self._phase = phase
        self._turn = None
        self._answered_turn: int | None = None
        self._prompts: list[str] = []
        self._captures: dict[str, str] = {}
        self._stdout_by_process: dict[tuple[str, str], bytearray] = {}
        self._main_thread = _Thread(getattr(self._script, phase))
        self._subagent_threads: dict[str, _Thread] = {}

    async def _respond(self, protocol: ModelProtocol, request: Request, headers: Mapping[str, str]) -> Response:
        if self._is_addon_request(protocol, request, headers.get(CALLER_HEADER, "client")):
            info = RequestInfo(thread="addon")
            if not self._get_thread(info).steps:
                info.forced_step = SIDE_REQUEST_STEP
        else:
            info = self._dialect.inspect_request(request, headers)
        phase, turn = self._phase, self._turn
        with self._lock:
            thread = self._get_thread(info)
            step = info.forced_step or thread.take_step()
        if step.hang:
            await asyncio.Event().wait()
        if step.delay_seconds:
            await asyncio.sleep(step.delay_seconds)
        try:
            if not info.forced_step:
                previous_step, thread.previous_step = thread.previous_step, step
                self._capture_values(previous_step, request, info)
            reply = None if step.error else self._create_reply(protocol, request, info, step)
        except TracebenchError as error:
            reply = None
            step = Step(error=400, text=str(error))
            thread.steps.appendleft(step)
            thread.previous_step = step
        if reply is None:
            served = ServedResponse(thread=info.thread, status=step.error or 400)
            response = create_error_response(served.status, step.text or f"The script step has error = {step.error}.")
        else:
            content = msgspec.to_builtins({"text": reply.text, "calls": reply.calls})
            served = ServedResponse(thread=info.thread, reply=content, **msgspec.structs.asdict(reply.usage))
            if info.thread == "main" and not reply.calls:
                self._answered_turn = turn
            elif info.thread == "subagent" and not reply.calls:
                self._subagent_threads.pop(info.agent_id, None)  # A later subagent may have the same id.
                reply = self._dialect.adapt_subagent_answer(reply)
            response = protocol.encode_reply(request, reply)
        self._sink(create_event(served, "model", phase=phase, turn=turn))
        return response

    def _is_addon_request(self, protocol: ModelProtocol, request: Request, caller: str) -> bool:
        """Return whether `request`, which the process `caller` sent, is outside the client's conversations."""
        if self._dialect.protocol not in (None, protocol):
            return True
        if caller == "client":
            self._has_client_request = True
            return False
        # If the client never connects, an add-on that is itself a proxy relays its requests, which have the prompt.
        has_prompt = any(prompt.strip() in request.text for prompt in self._prompts)
        return self._has_client_request or caller in ("hook", "context", "tool") or not has_prompt

    def _get_thread(self, info: RequestInfo) -> _Thread:
        if info.thread == "subagent":
            return self._subagent_threads.setdefault(info.agent_id, _Thread(self._script.subagent))
        # Without steps of its own, the add-on gets those that the phase's last answer left over.
        is_phase_answered = self._answered_turn == self._turn_counts.get(self._phase, 1)
        if info.thread == "addon" and (self._addon_thread.steps or not is_phase_answered):
            return self._addon_thread
        return self._main_thread

    def _capture_values(self, step: Step, request: Request, info: RequestInfo) -> None:
        """Apply the `capture` patterns of `step` to the results of its calls, which end `request`."""
        call_count = len(step.calls) + sum(map(bool, (step.shell, step.mcp, step.delegate)))
        last_results = "\n".join(result.text for result in request.tool_results[-call_count:])
        sources = [(step.capture, last_results)]
        if step.mcp and step.mcp.capture:
            sources.append((step.mcp.capture, info.mcp_results[-1] if info.mcp_results else last_results))
        for patterns, text in sources:
            for name, pattern in patterns.items():
                match = search_pattern(pattern, text, "m")
                if match is None:
                    raise ScriptError(
                        f'capture.{name}: "{pattern}" does not match the tool result "{format_one_line(text, 200)}".'
                    )
                self._captures[name] = match[1 if match.re.groups else 0] or ""

    def _create_reply(self, protocol: ModelProtocol, request: Request, info: RequestInfo, step: Step) -> Reply:
        step = self._expand_step(step)
        calls = self._create_tool_calls(request, step)
        text = counted_text = step.text or ""
        if step.text is None and not calls:
            text = build_context_answer(request.text, info, self._collect_injected_texts(), self._prompts)
            if factors := _MULTIPLICATION.search(self._prompts[-1] if self._prompts else ""):
                text = f"{int(factors[1]) * int(factors[2])}\n\n{text}"
            # No real model repeats its context, so this answer has a constant size, also when it is sent back.
            counted_text = NO_CONTEXT_ANSWER
            self._context_answers.add(text)
        for block in request.blocks:
            if block.role == "assistant" and block.text in self._context_answers:
                block.text = NO_CONTEXT_ANSWER
        usage = self._cache.process_prompt(request.model, request.blocks, request.cache_policy)
        usage.output_tokens = _MIN_OUTPUT_TOKENS + len(to_json([counted_text, calls]).encode()) // BYTES_PER_TOKEN
        usage = step.usage or usage
        if not protocol.HAS_CACHE_WRITES:
            uncached_tokens = usage.input_tokens + usage.cache_creation_input_tokens
            usage = msgspec.structs.replace(usage, input_tokens=uncached_tokens, cache_creation_input_tokens=0)
        return Reply(text=text, calls=calls, usage=usage)

    def _expand_step(self, step: Step) -> Step:
        """Return `step` with its placeholders expanded. A whole string `{NAME:json}` becomes the captured value."""
        placeholders = {**self._placeholders, "prompt": self._prompts[-1] if self._prompts else "", **self._captures}
        encoded_step = to_json(expand_placeholders(step, placeholders, {}))
        for name, value in self._captures.items():
            encoded_step = encoded_step.replace(f'"{{{name}:json}}"', value)
        try:
            return msgspec.json.decode(encoded_step, type=Step)
        except ValueError as error:
            raise ScriptError(f"A value that the script uses as {{NAME:json}} is not valid there: {error}") from error

    def _create_tool_calls(self, request: Request, step: Step) -> list[Call]:
        calls = []
        if step.shell:
            calls.append(self._dialect.create_shell_call(request, step.shell))
        if step.mcp:
            if not step.mcp.server and len(self._server_names) != 1:
                server_count = format_count(len(self._server_names), "server")
                raise ScriptError(
                    f'The rehearsed call to "{step.mcp.tool}" must name its `server`: the arm has {server_count}.'
                )
            server = step.mcp.server or self._server_names[0]
            calls.append(self._dialect.create_mcp_call(request, server, step.mcp.tool, step.mcp.arguments))
        if step.delegate:
            calls.append(self._dialect.create_delegate_call(request, step.delegate))
        return calls + step.calls

    def _collect_injected_texts(self) -> list[str]:
        """Return the texts that hooks and the context command have printed for the model in this phase."""
        self.flush_hook_events()
        with self._lock:
            return [
                extract_hook_context(bytes(stdout)) if source == "hook" else stdout.decode(errors="replace")
                for (source, _), stdout in self._stdout_by_process.items()
            ]
