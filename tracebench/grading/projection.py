"""Encodes a parsed run as its projection, from which it is regraded without reading or parsing its events."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from hashlib import sha256
from itertools import chain
from typing import NamedTuple

import msgspec
import zstandard
from msgspec import Struct
from msgspec.structs import force_setattr, replace

from tracebench.graders.edits import Rubric, read_rubric
from tracebench.graders.replay import ParsedRun, parse_events
from tracebench.grading.fingerprint import code_digest
from tracebench.log.events import Event
from tracebench.log.frames import compress_frame, decompress_frame
from tracebench.log.projections import ProjectionRow, ProjectionStore
from tracebench.log.records import RunHeader, Stamp, find_last_record
from tracebench.log.store import Chain
from tracebench.trajectory import ModelCall, Part, ToolCall, Trajectory

_CODEC_ERRORS = (msgspec.MsgspecError, zstandard.ZstdError, ValueError, TypeError, OverflowError, RecursionError)
# A shorter system text is often specific to its request, like the billing header of Claude Code.
_MIN_SHARED_TEXT_LENGTH = 1024


class CachedCalls(NamedTuple):
    """The `calls` column of a run's grade row, and the only scenario key that it depends on."""

    canaries: list[str]
    data: bytes


class _PhasesSection(Struct, array_like=True):
    run: ParsedRun
    """Without the input of its model calls and the results of its tool calls, which repeat each other."""
    calls: CachedCalls
    parts: list[Part]
    """The `new_parts` that are in no shared section, without their text."""
    part_indices: list[list[int]]
    """For each model call, its `new_parts`, as indices into `parts` followed by the parts of the shared sections."""
    texts: bytes
    """The text of each of `parts`, then other tool results. As JSON, it compresses against `HookCall.input`."""
    result_slices: list[tuple[int, int, int] | None]
    """For each tool call, the index of the text that contains its result, and the start and end in it."""


class _PartLoader:
    """Returns the `parts` of a model call, by its index in the run. It parses `load_events()` only once."""

    def __init__(self, load_events: Callable[[], list[Event]]) -> None:
        self._load_events = load_events

    def __call__(self, call_index: int) -> list[Part]:
        return self._model_calls[call_index].parts

    @cached_property
    def _model_calls(self) -> list[ModelCall]:
        return _list_model_calls(parse_events(self._load_events()))


_decode_rubric = msgspec.json.Decoder(tuple[Rubric, str | None]).decode
_decode_phases = msgspec.msgpack.Decoder(_PhasesSection).decode
_decode_parts = msgspec.msgpack.Decoder(list[Part]).decode
_decode_texts = msgspec.json.Decoder(list[str]).decode


def compute_projection_key(run: Chain[RunHeader]) -> bytes:
    return sha256(code_digest(run.header.client) + f"{run.id} {run.head}".encode()).digest()


def read_rubric_section(projections: ProjectionStore, run: Chain[RunHeader]) -> bytes | None:
    """Return `encode_rubric_section` of the events of `run`, or None if it has no valid projection."""
    return projections.read_records(run.id, compute_projection_key(run))


def encode_rubric_section(events: list[Event]) -> bytes:
    """Return what an edit is compared with: the scenario and the commit in `events`. Most runs share them."""
    stamp = find_last_record(events, Stamp) or Stamp()
    return compress_frame(msgspec.json.encode((replace(read_rubric(events), time=0), stamp.revision)))


def decode_rubric_section(frame: bytes) -> tuple[Rubric, str | None]:
    return _decode_rubric(decompress_frame(frame))


def decode_projection(
    row: ProjectionRow, load_events: Callable[[], list[Event]]
) -> tuple[ParsedRun, CachedCalls] | None:
    """Return the content of `row`, or None if it cannot be decoded. `ModelCall.parts` is parsed from `load_events`."""
    try:
        section = _decode_phases(decompress_frame(row.phases))
        texts = _decode_texts(section.texts)
        for part, text in zip(section.parts, texts, strict=False):
            force_setattr(part, "text", text)
        for tool_call, location in zip(_list_tool_calls(section.run), section.result_slices, strict=True):
            if location:
                index, start, end = location
                tool_call.result = texts[index][start:end]
        parts = [*section.parts, *chain.from_iterable(map(_decode_shared_section, row.shared))]
        load_parts = _PartLoader(load_events)
        for call_index, call in enumerate(_list_model_calls(section.run)):
            call.new_parts = [parts[index] for index in section.part_indices[call_index]]
            call.defer_parts(partial(load_parts, call_index))
    except (*_CODEC_ERRORS, IndexError):
        return None
    return section.run, section.calls


def encode_projection(parsed: ParsedRun, calls: CachedCalls, stored: ProjectionRow | None) -> ProjectionRow | None:
    """Return the projection of `parsed`, which is `stored` if that has the same content.

    Return None if a value would not be decoded exactly, such as an integer of over 64 bits in a tool's input.
    """
    own_parts, *shared_groups = _group_parts(parsed)
    with suppress(*_CODEC_ERRORS):
        section = _create_section(parsed, calls, own_parts, shared_groups)
        rubric, phases = encode_rubric_section(parsed.records), msgspec.msgpack.encode(section)
        shared = tuple(_encode_shared_section(tuple(group)) for group in shared_groups if group)
        if stored and (stored.records, stored.shared) == (rubric, shared) and decompress_frame(stored.phases) == phases:
            return stored
        # Equality misses an int that is decoded as a float, and the encoding misses a tuple decoded as a list.
        decoded = _decode_phases(phases)
        if decoded == section and msgspec.msgpack.encode(decoded) == phases:
            return ProjectionRow(rubric, compress_frame(phases), shared)
    return None


def _group_parts(parsed: ParsedRun) -> tuple[list[Part], list[Part], list[Part]]:
    """Return the distinct input parts of `parsed`: its own, then the tool definitions and the long system texts."""
    own_parts, definitions, system_texts = [], [], []
    for part in dict.fromkeys(chain.from_iterable(call.new_parts for call in _list_model_calls(parsed))):
        if part.kind == "tool_definition":
            definitions.append(part)
        elif part.role == "system" and len(part.text) >= _MIN_SHARED_TEXT_LENGTH:
            system_texts.append(part)
        else:
            own_parts.append(part)
    return own_parts, definitions, system_texts


def _create_section(
    parsed: ParsedRun, calls: CachedCalls, own_parts: list[Part], shared_groups: list[list[Part]]
) -> _PhasesSection:
    get_index = {part: index for index, part in enumerate(chain(own_parts, *shared_groups))}.__getitem__
    texts = [part.text for part in own_parts]
    indices_by_call_id = {part.call_id: index for index, part in enumerate(own_parts) if part.kind == "tool_result"}

    def locate_result(call: ToolCall) -> tuple[int, int, int] | None:
        if call.result is None:
            return None
        index = indices_by_call_id.get(call.id)
        if index is None or (start := texts[index].find(call.result)) < 0:
            index, start = len(texts), 0
            texts.append(call.result)
        return index, start, start + len(call.result)

    result_slices = list(map(locate_result, _list_tool_calls(parsed)))
    return _PhasesSection(
        replace(parsed, phases={phase: _remove_bulk(trajectory) for phase, trajectory in parsed.phases.items()}),
        calls,
        [replace(part, text="") for part in own_parts],
        [list(map(get_index, call.new_parts)) for call in _list_model_calls(parsed)],
        msgspec.json.encode(texts),
        result_slices,
    )


@lru_cache(maxsize=16)
def _encode_shared_section(parts: tuple[Part, ...]) -> bytes:
    return compress_frame(msgspec.msgpack.encode(parts))


@lru_cache(maxsize=16)
def _decode_shared_section(frame: bytes) -> list[Part]:
    return _decode_parts(decompress_frame(frame))


def _list_model_calls(parsed: ParsedRun) -> list[ModelCall]:
    return [call for trajectory in parsed.phases.values() for call in trajectory.model_calls or ()]


def _list_tool_calls(parsed: ParsedRun) -> list[ToolCall]:
    return [call for trajectory in parsed.phases.values() for call in trajectory.tool_calls or ()]


def _remove_bulk(trajectory: Trajectory) -> Trajectory:
    model_calls, tool_calls = trajectory.model_calls, trajectory.tool_calls
    return replace(
        trajectory,
        model_calls=model_calls and [replace(call, new_parts=[]) for call in model_calls],
        tool_calls=tool_calls and [replace(call, result=None) for call in tool_calls],
    )
