"""Converts the taps' spool files to events while the taps are still appending to them."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from tracebench.log.chain import MAX_LINE_BYTES
from tracebench.log.events import Event, Phase, Source, convert_monotonic_time, create_event
from tracebench.log.records import Exit, Start
from tracebench.taps.tap import EXIT, FAILURE, HEADER_BYTES, START, STDERR, STDIN, STDOUT

_STREAM_NAMES = {STDIN: "stdin", STDOUT: "stdout", STDERR: "stderr"}


class SpoolReader:
    """Reads the spool files in `directory`. It is not thread-safe.

    Each event has the time that its tap recorded, and lines of different streams may be yielded out of order.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._readers: dict[str, _FileReader] = {}

    def read_new_events(self, phase: Phase | None = None, turn: int | None = None) -> Iterator[Event]:
        """Yield the starts, complete lines and exits written since the last call, labelled `phase` and `turn`."""
        return self._read_files(phase, turn, is_final=False)

    def read_final_events(self, phase: Phase | None = None, turn: int | None = None) -> Iterator[Event]:
        """Yield all remaining events, including incomplete lines, and delete the files.

        Call it after the client and its descendants have exited.
        """
        return self._read_files(phase, turn, is_final=True)

    def _read_files(self, phase: Phase | None, turn: int | None, *, is_final: bool) -> Iterator[Event]:
        for name in os.listdir(self._directory):
            if name not in self._readers:
                self._readers[name] = _FileReader(self._directory / name)
        for name, reader in list(self._readers.items()):
            for event in reader.read_events(is_final):
                yield replace(event, phase=phase, turn=turn)
            if is_final or reader.is_complete:
                reader.path.unlink()
                del self._readers[name]


class _FileReader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0
        self._last_size = 0
        self._source: Source | None = None
        self._pending_kinds = {*_STREAM_NAMES, EXIT}
        self._line_buffers = {kind: bytearray() for kind in _STREAM_NAMES}
        self._line_times = dict.fromkeys(_STREAM_NAMES, 0)

    @property
    def is_complete(self) -> bool:
        """Whether the exit and the end of all three streams have been read."""
        return not self._pending_kinds

    def read_events(self, is_final: bool) -> Iterator[Event]:
        for kind, time, payload in self._read_frames(is_final):
            if kind == START:
                yield self._parse_start(time, payload)
            elif kind in _STREAM_NAMES:
                yield from self._split_lines(kind, time, payload)
            elif self._source:
                self._pending_kinds.discard(EXIT)
                yield create_event(_parse_exit(kind, payload), self._source, origin=self.path.name, time=time)
        if is_final:
            for kind in _STREAM_NAMES:
                yield from self._flush_line(kind)

    def _read_frames(self, is_final: bool) -> Iterator[tuple[int, int, bytes]]:
        """Yield the kind, time and payload of each new frame.

        Reading stops at the current file size, so that a server that writes continuously cannot block the caller.
        """
        size = self.path.stat().st_size
        if size == self._last_size and not is_final:
            return
        with self.path.open("rb") as file:
            file.seek(self._offset)
            while self._offset + HEADER_BYTES <= size:
                header = file.read(HEADER_BYTES)
                kind = header[0]
                time = convert_monotonic_time(int.from_bytes(header[1:9]))
                length = int.from_bytes(header[9:])
                available_bytes = size - self._offset - HEADER_BYTES
                # The last frame of a killed tap may be truncated. Its stream data is kept in the final read.
                if kind > FAILURE or (length > available_bytes and not (is_final and kind in _STREAM_NAMES)):
                    break
                self._offset += HEADER_BYTES + length
                yield kind, time, file.read(min(length, available_bytes))
        self._last_size = size

    def _parse_start(self, time: int, payload: bytes) -> Event:
        role, name, *command = payload.decode(errors="replace").split("\0")
        self._source = "hook" if role == "hook" else "mcp"
        start = Start(role="hook" if role == "hook" else "server", name=name, command=command)
        return create_event(start, self._source, origin=self.path.name, time=time)

    def _split_lines(self, kind: int, time: int, payload: bytes) -> Iterator[Event]:
        """Yield the lines that `payload` completes, each with the time of its last byte."""
        if not payload:
            self._pending_kinds.discard(kind)
            yield from self._flush_line(kind)
        for fragment in io.BytesIO(payload):
            self._line_buffers[kind] += fragment
            self._line_times[kind] = time
            if fragment.endswith(b"\n") or len(self._line_buffers[kind]) > MAX_LINE_BYTES:
                yield from self._flush_line(kind)

    def _flush_line(self, kind: int) -> Iterator[Event]:
        line = bytes(self._line_buffers[kind])
        self._line_buffers[kind] = bytearray()
        if line and self._source:
            yield Event(self._line_times[kind], self._source, _STREAM_NAMES[kind], line, origin=self.path.name)


def _parse_exit(kind: int, payload: bytes) -> Exit:
    if kind == FAILURE:
        return Exit(error=payload.decode(errors="replace"))
    exit_code, duration_ns, peak_memory_bytes = map(int, payload.split())
    return Exit(
        exit_code=exit_code, duration_ms=round(duration_ns / 1e6, 3), peak_memory_bytes=peak_memory_bytes or None
    )
