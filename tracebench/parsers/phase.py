"""Converts the events of one phase to a `Trajectory`: the client's parser, then the client-independent steps."""

from collections.abc import Sequence
from functools import cache

from tracebench.log.events import Event
from tracebench.log.processes import Process, group_processes
from tracebench.log.records import Instrumentation, ManualMetrics, PhaseEnd, find_last_record
from tracebench.parsers.base import Parser, ParserInput, set_failure, sort_by_time
from tracebench.parsers.delivery import confirm_injections
from tracebench.parsers.hooks import add_hooks, add_injections
from tracebench.parsers.mcp import add_mcp_calls
from tracebench.parsers.model_calls import add_model_calls
from tracebench.plugins import PluginError, import_client_module
from tracebench.tokens import UNKNOWN_TOKENS, sum_if_known
from tracebench.trajectory import Message, Tokens, Trajectory


@cache
def get_parser(client: str) -> Parser:
    """Import and return the parser of `client`. Raise `TracebenchError` if the client is unknown or has none."""
    module = import_client_module(client, "parser")
    parser = getattr(module, "PARSER", None)
    if not isinstance(parser, Parser):
        raise PluginError(
            f'Cannot load client "{client}": expected {module.__name__}.PARSER to be a tracebench.parsers.base.Parser.'
        )
    return parser


def parse_phase(client: str, events: Sequence[Event]) -> Trajectory:
    """Return the trajectory of one phase. `events` holds all its events, and the run's `wiring` event if it has one."""
    parser = get_parser(client)
    stream = [event for event in events if event.kind == "stdout" and event.source == "client"]
    other_events = []
    if len(stream) < len(events):
        other_events = [event for event in events if event.kind != "stdout" or event.source != "client"]
    if manual_metrics := find_last_record(other_events, ManualMetrics):
        return _convert_manual_metrics(client, manual_metrics)
    processes = group_processes(other_events)
    instrumentation = find_last_record(other_events, Instrumentation)
    phase = ParserInput(
        stream=stream,
        session_files=[event for event in other_events if event.source == "transcript" and event.kind != "ancestor"],
        ancestor_files=[event for event in other_events if event.kind == "ancestor"],
        client_processes=[process for process in processes if process.start_event.source == "client"],
        instrumentation=instrumentation,
    )
    trajectory = parser.parse_phase(phase)
    _discard_unreliable_values(trajectory, phase)
    if any(event.kind == "request.start" for event in other_events):
        add_model_calls(trajectory, parser, phase, other_events)
    if instrumentation is None:
        trajectory.hooks = None
    else:
        trajectory.cwd = trajectory.cwd or instrumentation.workspace or None
        add_hooks(trajectory, parser, instrumentation, processes, max(event.time for event in events))
        add_mcp_calls(trajectory, instrumentation, processes)
        session_injections = trajectory.injections or []
        add_injections(trajectory, parser, processes, other_events)
        if trajectory.has_all_requests:
            confirm_injections(trajectory, parser, session_injections)
    if other_events:
        _apply_recorder_events(trajectory, other_events, stream)
        sort_by_time(trajectory)
    return trajectory


def _convert_manual_metrics(client: str, metrics: ManualMetrics) -> Trajectory:
    return Trajectory(
        provider=client,
        completed=True,
        all_model_tokens=Tokens(total=metrics.total_tokens),
        duration_ms=metrics.duration_ms,
        unlisted_tool_calls=metrics.tool_calls or 0,
        tool_calls=None if metrics.tool_calls is None else [],
    )


def _discard_unreliable_values(trajectory: Trajectory, phase: ParserInput) -> None:
    """Reset the values that are wrong if a line was lost, or if the last client process failed without output."""
    trajectory.unknown_events = phase.counts.unknown_count
    trajectory.unparsed_lines = phase.counts.unparsed_count
    if phase.client_processes:
        process = phase.client_processes[-1]
        has_output = any(event.origin == process.start_event.origin for event in reversed(phase.stream))
        if not has_output and process.exit.exit_code != 0:
            trajectory.completed = False
            if process.exit.error or (process.exit.exit_code or 0) > 0:
                set_failure(trajectory, process.exit.error or _get_stderr_tail(process))
    if phase.counts.lost_count:
        trajectory.parent_tokens = trajectory.all_model_tokens = UNKNOWN_TOKENS
        trajectory.subagent_tokens = trajectory.cost_usd = trajectory.tool_calls = trajectory.injections = None
        trajectory.duration_ms = trajectory.api_duration_ms = None
        if not trajectory.completed and trajectory.failure is None:
            set_failure(trajectory, "A line of the client's output does not match the parser's schema.", "error")
    if not trajectory.completed:
        trajectory.answer = None


def _get_stderr_tail(process: Process) -> str:
    lines = [line for line in process.get_text("stderr").split("\n") if line.strip() and " INFO " not in line]
    return "\n".join(lines[-2:])


def _apply_recorder_events(trajectory: Trajectory, events: list[Event], stream: list[Event]) -> None:
    """Replace the prompts and durations that the client reported with those that the recorder logged in `events`."""
    if phase_end := find_last_record(events, PhaseEnd):
        trajectory.addon_peak_memory_bytes = phase_end.addon_peak_memory_bytes
    prompts = [event for event in events if event.kind == "prompt"]
    if not prompts:
        return
    prompt_messages = [
        Message(role="user", text=prompt.data.decode(errors="replace"), time=prompt.time or None, order=-1)
        for prompt in prompts
    ]
    other_messages = [message for message in trajectory.messages if message.role == "assistant" or message.agent]
    trajectory.messages = prompt_messages + other_messages
    start_time = prompts[0].time
    if not start_time:
        return
    end_times = {event.turn: event.time for event in events if event.kind == "turn.end"}
    trajectory.duration_ms = sum_if_known(
        (end_times[prompt.turn] - prompt.time) / 1000 if prompt.turn in end_times else None for prompt in prompts
    )
    if stream and stream[-1].time < prompts[-1].time:
        # The client printed nothing after the last prompt, so its last answer belongs to an earlier turn.
        trajectory.completed = False
        trajectory.answer = None
    response_times = [message.time for message in other_messages if message.role == "assistant"]
    response_times += [call.start for call in trajectory.tool_calls or ()]
    first_time = min(filter(None, response_times), default=0)
    trajectory.first_response_ms = (first_time - start_time) / 1000 if first_time >= start_time else None
