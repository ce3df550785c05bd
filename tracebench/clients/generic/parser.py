"""The parser for any command that takes a prompt and prints an answer. Tokens and tool calls are unknown."""

from tracebench.parsers.base import Parser, ParserInput, set_failure
from tracebench.trajectory import Message, Trajectory


def _parse_phase(phase: ParserInput) -> Trajectory:
    trajectory = Trajectory(provider="generic")
    origins = [process.start_event.origin for process in phase.client_processes]
    outputs = [[event for event in phase.stream if event.origin == origin] for origin in origins] or [phase.stream]
    for order, events in enumerate(outputs):
        text = b"".join(event.data for event in events).decode("utf-8-sig", errors="replace")
        trajectory.answer = text
        if events:
            trajectory.messages.append(Message(role="assistant", text=text, time=events[0].time or None, order=order))
    if not phase.client_processes:
        trajectory.completed = bool(phase.stream)  # An imported capture has no exit code.
    elif (exit_code := phase.client_processes[-1].exit.exit_code) == 0:
        trajectory.completed = True
    elif exit_code is not None and exit_code > 0:
        set_failure(trajectory, f"The command exited with code {exit_code}.", "error")
    return trajectory


PARSER = Parser(parse_phase=_parse_phase)
