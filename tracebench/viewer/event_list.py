"""The rows of the Events tab. A model request, which is stored as a delta, is listed and searched as it was sent."""

from itertools import islice
from typing import NamedTuple

from tracebench.graders.replay import Replay
from tracebench.log.events import Event
from tracebench.log.request_deltas import is_request_event, restore_requests
from tracebench.trajectory import ModelCall
from tracebench.viewer.requests import format_part_title

_PREVIEW_LENGTH = 200


class EventRow(NamedTuple):
    event_index: int
    event: Event
    byte_count: int
    preview: str


def restore_event(events: list[Event], index: int) -> Event:
    """Return the event at `index` of `events`, with the whole body if it is a model request."""
    return next(islice(restore_requests(events), index, None)) if is_request_event(events[index]) else events[index]


def list_event_rows(run: Replay, phase: str | None, source: str | None, search_text: str) -> list[EventRow]:
    """Return the events of `run` that match `phase`, `source` and `search_text`, each of which may be unset."""
    calls = {call.origin: call for trajectory in run.phases.values() for call in trajectory.model_calls or ()}
    needle = search_text.casefold()
    rows = []
    # Rows keep the stored event, because the whole requests of a long run would take quadratic memory.
    for index, (event, restored_event) in enumerate(zip(run.events, restore_requests(run.events), strict=True)):
        data = restored_event.data
        if phase not in (None, event.phase) or source not in (None, event.source):
            continue
        if needle and needle not in f"{event.kind} {event.origin} {data.decode(errors='replace')}".casefold():
            continue
        preview = _describe_exchange(event.kind, calls.get(event.origin)) if event.source == "model" else ""
        if event.source in ("workspace", "transcript"):
            preview = f"{event.origin} {data[:_PREVIEW_LENGTH].decode(errors='replace')}"
        rows.append(EventRow(index, event, len(data), preview or data[:_PREVIEW_LENGTH].decode(errors="replace")))
    return rows


def _describe_exchange(kind: str, call: ModelCall | None) -> str:
    """Return the last part of the request or response of `call`, since all bodies start alike. Else return ""."""
    if call is None or kind not in ("request", "response"):
        return ""
    parts = [part for part in (call.parts if kind == "request" else call.output) if part.text]
    if not parts:
        return ""
    return f"{call.model or 'unknown model'} … {format_part_title(parts[-1])}: {parts[-1].text[:_PREVIEW_LENGTH]}"
