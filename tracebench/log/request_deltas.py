"""Stores each model request as its difference from earlier ones, since a request repeats its conversation's history.

A JSON body is split into members, and an array member into its elements. A value that an earlier request of the phase
had becomes a reference to it. The others stay literal and have no length prefix, so they can still be masked and
scrubbed. docs/log.md describes the format.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from tracebench.log.events import Event, Phase

# Neither separator can occur in JSON.
_MEMBER_SEPARATOR = b"\x1e"
_VALUE_SEPARATOR = b"\x1f"
_REFERENCE_PREFIX = b"@"
_PROBE_BYTES = 4
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD]")
_WRAPPER_KEY = "request"  # Gemini's Code Assist API nests the request in this member.

_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_elements = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_reference = msgspec.json.Decoder(tuple[str, int, int]).decode


class Member(NamedTuple):
    """One key of a JSON body. The prefixes and values of all members, concatenated, are the body."""

    key: str
    prefix: bytes
    """The punctuation before the first value, with the key."""
    values: list[bytes]
    """The JSON value or, for an array, its elements, each with the comma before it."""


def split_body(body: bytes) -> list[Member]:
    """Return the members of `body`. The last one has no value, and is the only one unless `body` is a JSON object."""
    # The JSON decoder rejects a lone surrogate, so offsets come from a copy of the same length that has none.
    valid_body = _SURROGATE_ESCAPE.sub(rb"\\u0", body)
    members = []
    keys = set()
    offset = 0
    try:
        for key, elements in _iter_members(valid_body):
            if key in keys:  # Also in the wrapper. References need unique keys, so it joins the next prefix.
                continue
            keys.add(key)
            prefix_end = end = _find_value(valid_body, elements[0], offset)
            values = []
            for element in elements:
                start, end = end, _find_value(valid_body, element, end) + len(element)
                values.append(body[start:end])
            members.append(Member(key, body[offset:prefix_end], values))
            offset = end
    except ValueError, RecursionError:
        return [Member("", body, [])]
    return [*members, Member("", body[offset:], [])]


def _find_value(body: bytes, value: bytes, offset: int) -> int:
    """Return `body.index(value, offset)`, which first analyzes all of a long `value`, although it is usually next."""
    start = body.index(value[:_PROBE_BYTES], offset)
    return start if body.startswith(value, start) else body.index(value, start)


def _iter_members(body: bytes, *, is_nested: bool = False) -> Iterator[tuple[str, list[bytes]]]:
    for key, raw in _decode_members(body).items():
        value = bytes(raw)
        if key == _WRAPPER_KEY and value.startswith(b"{") and not is_nested:
            yield from _iter_members(value, is_nested=True)
        elif not value.startswith(b"["):
            yield key, [value]
        elif elements := _decode_elements(value):
            yield key, list(map(bytes, elements))


def join_members(members: list[Member]) -> bytes:
    return b"".join(piece for member in members for piece in (member.prefix, *member.values))


def is_request_event(event: Event) -> bool:
    return event.kind == "request" and event.source == "model"


class _Location(NamedTuple):
    origin: str
    values: list[bytes]
    position: int


class DeltaEncoder:
    """Encodes the `request` events of one run, in the order in which they are stored."""

    def __init__(self) -> None:
        self._locations: dict[tuple[Phase | None, str], dict[bytes, _Location]] = {}

    def encode_event(self, event: Event) -> Event:
        """Return `event`, whose data is a whole body, with that body as a delta. Any other event is unchanged."""
        if not is_request_event(event):
            return event
        body = event.data
        members = [] if _MEMBER_SEPARATOR in body or _VALUE_SEPARATOR in body else split_body(body)
        if len(members) > 1:
            body = b"".join(_MEMBER_SEPARATOR + self._encode_member(event, member) for member in members)
        elif body.startswith(_MEMBER_SEPARATOR):
            body = _MEMBER_SEPARATOR + body
        return msgspec.structs.replace(event, data=body)

    def _encode_member(self, event: Event, member: Member) -> bytes:
        locations = self._locations.setdefault((event.phase, member.key), {})
        tokens = [msgspec.json.encode(member.key), member.prefix]
        values = member.values
        index = 0
        while index < len(values):
            if (location := locations.get(values[index])) is None:
                tokens.append(values[index])
                index += 1
                continue
            stop = location.position
            while index < len(values) and stop < len(location.values) and values[index] == location.values[stop]:
                values[index] = location.values[stop]  # Keep one copy in memory.
                index += 1
                stop += 1
            tokens.append(_REFERENCE_PREFIX + msgspec.json.encode((location.origin, location.position, stop)))
        # Of equal values, the first starts the longest match.
        for position in reversed(range(len(values))):
            locations[values[position]] = _Location(event.origin, values, position)
        return _VALUE_SEPARATOR.join(tokens)


class DeltaDecoder:
    """Decodes the `request` events of a run or a phase, in order. A repeated value is the same object each time."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, str], list[bytes]] = {}

    def decode_event(self, event: Event) -> list[Member]:
        """Return the members of the body in `event`, or [] if it refers to a request that is not in the log."""
        data = event.data
        if not data.startswith(_MEMBER_SEPARATOR + b'"'):
            return split_body(data.removeprefix(_MEMBER_SEPARATOR))
        try:
            return [self._decode_member(event.origin, member) for member in data.split(_MEMBER_SEPARATOR)[1:]]
        except KeyError, ValueError:
            return []

    def _decode_member(self, origin: str, data: bytes) -> Member:
        encoded_key, prefix, *tokens = data.split(_VALUE_SEPARATOR)
        key = msgspec.json.decode(encoded_key, type=str)
        values: list[bytes] = []
        for token in tokens:
            if token.startswith(_REFERENCE_PREFIX):
                source, start, stop = _decode_reference(token[1:])
                values += self._values[source, key][start:stop]
            else:
                values.append(token)
        if values:
            self._values[origin, key] = values
        return Member(key, prefix, values)


def restore_requests(events: Iterable[Event]) -> Iterator[Event]:
    """Yield `events`, those of a whole run or phase, with the whole body in each `request` event."""
    decoder = DeltaDecoder()
    for event in events:
        if is_request_event(event):
            event = msgspec.structs.replace(event, data=join_members(decoder.decode_event(event)))
        yield event
