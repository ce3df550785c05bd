"""Embeds the run that a playback serves in the playback's own chain, so that it is graded from its events alone."""

from collections.abc import Iterable, Iterator
from typing import cast

from msgspec.structs import replace

from tracebench.log.events import Event, Source


def embed_recording(events: Iterable[Event]) -> Iterator[Event]:
    """Yield each of `events` with the source `playback` and the kind `SOURCE.KIND`."""
    return (replace(event, source="playback", kind=f"{event.source}.{event.kind}") for event in events)


def extract_recording(events: Iterable[Event]) -> Iterator[Event]:
    """Yield the events that `embed_recording` put among `events`, as they were."""
    for event in events:
        source, _, kind = event.kind.partition(".")
        if event.source == "playback" and source != "playback":
            yield replace(event, source=cast(Source, source), kind=kind)
