"""The event: one item of evidence. docs/log.md lists the kinds of each source."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec

Source = Literal["harness", "client", "transcript", "hook", "mcp", "model", "workspace", "playback"]
Phase = Literal["setup", "continuation"]
PHASES: tuple[Phase, ...] = ("setup", "continuation")


class Event(msgspec.Struct, frozen=True, gc=False, array_like=True):
    time: int
    """Microseconds since the epoch, or 0 if the evidence has no timestamp."""
    source: Source
    kind: str
    data: bytes
    """Raw bytes. For `stdin`, `stdout` and `stderr`, one line with its newline."""
    phase: Phase | None = None
    turn: int | None = None
    """The 1-based turn number within the phase."""
    origin: str = ""
    """The process, connection or file that it came from."""
    masked: bool = False
    """Whether a credential in `data` was replaced."""


Sink = Callable[[Event], None]


# Durations are differences of timestamps, so these advance with the monotonic clock, from one wall clock reading.
_offset_ns = time.time_ns() - time.monotonic_ns()
_active_run_count = 0
_lock = threading.Lock()


def get_timestamp() -> int:
    """Return the current time in microseconds since the epoch."""
    return convert_monotonic_time(time.monotonic_ns() // 1000)


def convert_monotonic_time(microseconds: int) -> int:
    """Return the timestamp of a reading of the monotonic clock, which all processes of a machine share."""
    return microseconds + _offset_ns // 1000


@contextmanager
def synchronize_clock() -> Iterator[None]:
    """Follow the wall clock, which session files use, unless another thread is inside this block."""
    global _offset_ns, _active_run_count
    with _lock:
        if not _active_run_count:
            _offset_ns = time.time_ns() - time.monotonic_ns()
        _active_run_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_run_count -= 1


def create_event(
    record: msgspec.Struct,
    source: Source = "harness",
    *,
    phase: Phase | None = None,
    turn: int | None = None,
    origin: str = "",
    time: int | None = None,
) -> Event:
    """Return an event that holds `record` as JSON. Its kind is the record's tag, and `time` defaults to now."""
    kind = str(record.__struct_config__.tag)
    return Event(
        get_timestamp() if time is None else time, source, kind, msgspec.json.encode(record), phase, turn, origin
    )
