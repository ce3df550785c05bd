"""Builders of the events that a parser reads, for tests. A line is a JSON value, or bytes that are used verbatim."""

import json
from collections.abc import Iterable
from typing import Any

from msgspec.structs import astuple

from tracebench.log.events import Event, Source, create_event
from tracebench.log.records import Exit, Instrumentation, InstrumentedHook, InstrumentedServer, Start
from tracebench.parsers.metrics import compute_metrics
from tracebench.parsers.phase import parse_phase
from tracebench.trajectory import Metrics, Tokens, Trajectory

UNKNOWN_COUNTS = (None,) * 5


def encode_line(line: Any) -> bytes:
    return line if isinstance(line, bytes) else json.dumps(line, separators=(",", ":")).encode() + b"\n"


def encode_jsonl(lines: Iterable[Any]) -> bytes:
    return b"".join(map(encode_line, lines))


def create_events(lines: Iterable[Any] = (), *session_files: Iterable[Any]) -> list[Event]:
    """Return the events of an imported capture with the stream `lines` and the lines of each of `session_files`."""
    events = [Event(0, "client", "stdout", encode_line(line)) for line in lines]
    for index, file_lines in enumerate(session_files):
        events.append(Event(0, "transcript", "file", encode_jsonl(file_lines), origin=f"{index}.jsonl"))
    return events


def parse_lines(client: str, lines: Iterable[Any] = (), *session_files: Iterable[Any]) -> Trajectory:
    return parse_phase(client, create_events(lines, *session_files))


def measure_lines(client: str, lines: Iterable[Any] = (), *session_files: Iterable[Any]) -> Metrics:
    return compute_metrics(parse_lines(client, lines, *session_files))


def get_counts(tokens: Tokens | None) -> tuple[int | None, ...] | None:
    """Return `tokens` as (uncached input, cache writes, cache reads, output, total)."""
    return None if tokens is None else astuple(tokens)


def create_process_events(
    source: Source,
    origin: str,
    start: Start,
    traffic: Iterable[tuple[int, str, Any]] = (),
    *,
    at: int = 0,
    end: tuple[int | None, float] | None = (0, 1.0),
) -> list[Event]:
    """Return the events of a process that starts `at` milliseconds into the run.

    `traffic` holds (milliseconds after the start, event kind, line). `end` is (exit code, duration in milliseconds),
    or None for a process without an `exit` event.
    """
    events = [create_event(start, source, origin=origin, time=at * 1000)]
    for offset_ms, kind, line in traffic:
        events.append(Event((at + offset_ms) * 1000, source, kind, encode_line(line), origin=origin))
    if end:
        events.append(create_event(Exit(*end), source, origin=origin, time=at * 1000 + int(end[1] * 1000)))
    return events


def create_client_events(
    lines: Iterable[Any],
    *,
    at: int = 1,
    origin: str = "client-1",
    command: Iterable[str] = (),
    stderr: bytes = b"",
    code: int = 0,
) -> list[Event]:
    """Return the events of a client process that prints one of `lines` every 10 ms and exits with `code`."""
    traffic = [(10 * number, "stdout", line) for number, line in enumerate(lines, 1)]
    if stderr:
        traffic.append((1, "stderr", stderr))
    start = Start("client", command=list(command))
    return create_process_events("client", origin, start, traffic, at=at, end=(code, 999.0))


def create_wiring_events(
    hooks: Iterable[InstrumentedHook] = (), servers: Iterable[InstrumentedServer] = ()
) -> list[Event]:
    return [create_event(Instrumentation(hooks=list(hooks), servers=list(servers)), time=1)]
