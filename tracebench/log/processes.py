"""Groups events by process or connection: a client, a hook, a server or a command."""

from collections.abc import Iterable

import msgspec

from tracebench.log.events import Event
from tracebench.log.records import Exit, Start


class Process(msgspec.Struct):
    start_event: Event
    start: Start
    traffic: list[Event] = []
    exit: Exit = msgspec.field(default_factory=Exit)

    def get_text(self, stream: str) -> str:
        """Return the decoded content of `stream`: "stdin", "stdout" or "stderr"."""
        return b"".join(event.data for event in self.traffic if event.kind == stream).decode(errors="replace")


def group_processes(events: Iterable[Event]) -> list[Process]:
    """Return the processes in `events`, ordered by start time."""
    processes: dict[tuple[str, str], Process] = {}
    for event in events:
        key = event.source, event.origin
        if event.kind == "start":
            processes[key] = Process(event, msgspec.json.decode(event.data, type=Start))
        elif process := processes.get(key):
            if event.kind == "exit":
                process.exit = msgspec.json.decode(event.data, type=Exit)
            else:
                process.traffic.append(event)
    return sorted(processes.values(), key=lambda process: process.start_event.time)
