"""Decodes JSON lines into structs. An invalid line is counted and does not affect the next one."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import msgspec
from msgspec import Struct

from tracebench.log.events import Event

Unvalidated = Any
"""A field that is validated where it is used, so that an unexpected value loses one metric and not the whole line."""

MAX_DEPTH = 100
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

# Matches every JSON escape. Group 1 is set only for a lone surrogate.
_ESCAPE = re.compile(rb"\\(?:ud[89ab]..\\ud[c-f]..|(ud[89a-f]..)|.)", re.IGNORECASE)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class JsonStruct(Struct, gc=False):
    """Base class for the schema of a JSON object that a client writes. It declares only the fields that are read."""


class TaggedLine(JsonStruct, tag_field="type"):
    """Base class for the schema of a line that is identified by its `type` key."""


class ParseCounts(Struct):
    unknown_count: int = 0
    unparsed_count: int = 0
    lost_count: int = 0
    """Unparsed lines that contained data. If nonzero, any sum over the other lines may be too low."""


def sanitize_json(data: bytes) -> bytes:
    """Return `data` with a BOM and outer NULs removed, and invalid UTF-8 and lone surrogates replaced by U+FFFD."""
    data = data.decode(errors="replace").strip("\ufeff\0 \t\r\n").encode()
    return _ESCAPE.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)


def decode_json[T](data: bytes | str, schema: type[T]) -> T | None:
    """Return the JSON value in `data`, or None if it is invalid or does not match `schema`."""
    if not data:
        return None
    if isinstance(data, str):
        data = data.encode()
    try:
        return msgspec.json.decode(data, type=schema)
    except DECODE_ERRORS:
        try:
            return msgspec.json.decode(sanitize_json(data), type=schema)
        except DECODE_ERRORS:
            return None


class LineDecoder[T]:
    """Decodes lines as `schema`, a struct or a tagged union of structs.

    `ignored_types` is a whitespace-separated list of known tags to skip without counting them.
    """

    def __init__(self, schema: Any, ignored_types: str = "") -> None:
        configs = [struct.__struct_config__ for struct in get_args(schema) or [schema]]
        self._decode = msgspec.json.Decoder(schema).decode
        self._tags = {config.tag for config in configs}
        self._tag_field = configs[0].tag_field or "type"
        self._ignored_types = set(ignored_types.split())

    def decode_stream(self, events: Iterable[Event], counts: ParseCounts) -> Iterator[tuple[int, int | None, T]]:
        """Yield the index, time and decoded line of each valid event in `events`, and add the rest to `counts`."""
        decode = self._decode
        for index, event in enumerate(events):
            try:
                line = decode(event.data)
            except DECODE_ERRORS:
                if (line := self._recover_line(event.data, counts)) is None:
                    continue
            yield index, event.time or None, line

    def decode_file(self, data: bytes, counts: ParseCounts) -> Iterator[T]:
        """Yield each valid line of the session file `data`, and add the rest to `counts`."""
        raw_lines = data.rstrip().split(b"\n")
        for line_number, raw_line in enumerate(raw_lines, 1):
            try:
                yield self._decode(raw_line)
            except DECODE_ERRORS:
                previous_count = counts.unparsed_count
                if (line := self._recover_line(raw_line, counts)) is not None:
                    yield line
                    continue
                is_unparsed = counts.unparsed_count > previous_count
                if is_unparsed and line_number < len(raw_lines) and raw_line.startswith((b'{"', b"\0")):
                    # Unlike a stream, a session file has no final total that includes a truncated record.
                    counts.lost_count += 1

    def _recover_line(self, data: bytes, counts: ParseCounts) -> T | None:
        """Decode `data` again after sanitizing it. On failure, update `counts` and return None."""
        fields = decode_json(data, dict[str, msgspec.Raw])
        tag = None
        if fields and self._tag_field in fields:
            tag = decode_json(bytes(fields[self._tag_field]), str)
        if tag in self._ignored_types:
            return None
        if fields is not None and tag not in self._tags and None not in self._tags:
            counts.unknown_count += 1
            return None
        if not (data := sanitize_json(data)):
            return None
        try:
            line: T = self._decode(data)
        except DECODE_ERRORS as error:
            counts.unparsed_count += 1
            is_too_deep = isinstance(error, RecursionError) and any(f'"{tag}"'.encode() in data for tag in self._tags)
            if fields is not None or is_too_deep:
                counts.lost_count += 1
            return None
        return line


def as_string(value: Unvalidated) -> str | None:
    """Return `value` if it is a string, else None."""
    return value if type(value) is str else None


def as_list(value: Unvalidated) -> list[Unvalidated]:
    """Return `value` if it is a list, else an empty list."""
    return value if type(value) is list else []


def get_nested(value: Unvalidated, *keys: str) -> Unvalidated:
    """Return the value at the key path `keys` in `value`, or None if the path does not exist."""
    for key in keys:
        value = value.get(key) if type(value) is dict else None
    return value


def extract_text(content: Unvalidated) -> str:
    """Return the text of `content`, which is a string or a list of content blocks."""
    if type(content) is str:
        return content
    return "\n".join(text for block in as_list(content) if (text := as_string(get_nested(block, "text"))))


def to_json_text(value: Unvalidated) -> str:
    """Return `value` unchanged if it is a string, else encoded as JSON."""
    return value if type(value) is str else msgspec.json.encode(limit_depth(value)).decode()


def limit_depth(value: Unvalidated, max_depth: int = MAX_DEPTH) -> Unvalidated:
    """Return `value` with containers nested beyond `max_depth` replaced by "…", so that recursing over it is safe."""
    if type(value) is dict:
        for child in value.values():
            if type(child) is dict or type(child) is list:
                return {key: limit_depth(child, max_depth - 1) for key, child in value.items()} if max_depth else "…"
    elif type(value) is list:
        return [limit_depth(child, max_depth - 1) for child in value] if max_depth else "…"
    return value


def parse_timestamp(timestamp: Unvalidated) -> int | None:
    """Return `timestamp` in microseconds since the epoch, or None unless it is ISO 8601 with a time zone."""
    try:
        return (datetime.fromisoformat(timestamp) - _EPOCH) // timedelta.resolution
    except TypeError, ValueError:
        return None
