"""Reads and writes server-sent events (the `text/event-stream` format)."""

from typing import NamedTuple

MEDIA_TYPE = "text/event-stream"
DEFAULT_EVENT_TYPE = b"message"


class ServerSentEvent(NamedTuple):
    type: bytes
    data: bytes


class EventStreamReader:
    """An incremental parser for one stream, whose chunks may be split at any byte."""

    def __init__(self) -> None:
        self._line_fragments: list[bytes] = []
        self._data_lines: list[bytes] = []
        self._event_type = b""
        self._ended_with_cr = False

    def feed_chunk(self, chunk: bytes) -> list[ServerSentEvent]:
        """Return the events that `chunk` completes. An event with no `data` field is dropped."""
        if not chunk:
            return []
        is_split_crlf = self._ended_with_cr and chunk.startswith(b"\n")
        self._ended_with_cr = chunk.endswith(b"\r")
        if is_split_crlf:
            chunk = chunk[1:]
        events = []
        for fragment in chunk.splitlines(keepends=True):
            self._line_fragments.append(fragment)
            if not fragment.endswith((b"\r", b"\n")):
                break
            line = b"".join(self._line_fragments).rstrip(b"\r\n")
            self._line_fragments = []
            if event := self._parse_line(line):
                events.append(event)
        return events

    def _parse_line(self, line: bytes) -> ServerSentEvent | None:
        """Add the field in `line` to the current event, or return that event if `line` is empty."""
        if line:
            name, _, value = line.partition(b":")
            if name == b"data":
                self._data_lines.append(value.removeprefix(b" "))
            elif name == b"event":
                self._event_type = value.strip()
            return None
        event = None
        if self._data_lines:
            event = ServerSentEvent(self._event_type or DEFAULT_EVENT_TYPE, b"\n".join(self._data_lines))
        self._data_lines = []
        self._event_type = b""
        return event


def strip_data_field(line: bytes) -> bytes:
    """Return the value of `line` if it is a `data` field, else `line` unchanged."""
    return line.removeprefix(b"data:").removeprefix(b" ") if line.startswith(b"data:") else line


def encode_event(data: bytes, event_type: bytes = b"") -> bytes:
    """Return one event with a `data` field for each line of `data`, and an `event` field if `event_type` is set."""
    lines = [b"event: " + event_type] if event_type else []
    lines += [b"data: " + line for line in (data + b"\r\n").splitlines()]
    return b"\n".join(lines) + b"\n\n"
