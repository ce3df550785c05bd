"""Pairs each request of a playback with a recorded one. The playback server and grading use the same pairing."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from tracebench.jsonl import Unvalidated, decode_json
from tracebench.log.events import Event, Phase
from tracebench.parsers.base import Parser
from tracebench.parsers.model_calls import parse_model_calls
from tracebench.parsers.volatile import Normalizer
from tracebench.trajectory import ModelCall, Part

# The other parameters hold ids, or describe the transport.
_COMPARED_PARAMETERS = (
    "model", "max_tokens", "temperature", "thinking", "output_config", "reasoning", "reasoning_effort", "tool_choice",
    "generationConfig",
)  # fmt: skip
# A client repeats such a request unchanged, so a playback skips it and the wait that follows.
_RETRIED_STATUSES = (401, 408, 409, 429)


class Item(NamedTuple):
    """A part of a request without its volatile values."""

    role: str
    kind: str
    name: str
    text: str


class TimedCall(NamedTuple):
    phase: Phase | None
    turn: int | None
    call: ModelCall


class ItemCache(dict[Part, Item | None]):
    """Maps a part of a request of the run in `workspace` to its item, or to None if it is not compared."""

    def __init__(self, parser: Parser, workspace: str) -> None:
        self.normalizer = Normalizer(parser, workspace)

    def __missing__(self, part: Part) -> Item | None:
        item: Item | None = Item(part.role, part.kind, part.name, self.normalizer.normalize_part(part))
        if part.kind == "parameter":
            value = json.dumps(decode_json(part.data, Unvalidated), sort_keys=True)
            item = Item("", part.kind, part.name, value) if part.name in _COMPARED_PARAMETERS else None
        elif part.kind == "other" and not (part.text or part.label):
            digest = sha256(part.data.partition(b',"cache_control"')[0].rstrip(b"}")).hexdigest()[:12]
            item = Item(part.role, part.kind, "", f"<binary {digest}>")
        self[part] = item
        return item

    def count_items(self, call: ModelCall) -> Counter[Item]:
        """Return the items of `call` as a multiset, because parallel calls and hooks finish in any order."""
        return Counter(filter(None, map(self.__getitem__, call.parts)))


def list_answered_calls(events: Iterable[Event]) -> list[TimedCall]:
    """Return the model requests in the `events` of a run, except those that failed temporarily."""
    events_by_phase: dict[Phase | None, list[Event]] = defaultdict(list)
    turns: dict[str, int | None] = {}
    for event in events:
        if event.source == "model":
            events_by_phase[event.phase].append(event)
            turns.setdefault(event.origin, event.turn)
    return [
        TimedCall(phase, turns[call.origin], call)
        for phase, phase_events in events_by_phase.items()
        for call in parse_model_calls(phase_events)
        if call.status and call.status < 500 and call.status not in _RETRIED_STATUSES
    ]


class RequestPairer:
    """Returns each of the `recorded` calls once. `recorded_items` and `items` normalize the two runs.

    The main thread has a queue per turn. Subagents, side requests and the add-on's requests overlap and get new ids,
    so such a request continues the recorded thread that has the same history.
    """

    def __init__(self, parser: Parser, recorded: Iterable[TimedCall], recorded_items: ItemCache, items: ItemCache):
        self.recorded_items = recorded_items
        self.items = items
        self._parser = parser
        self._queues: dict[tuple[object, ...], list[TimedCall]] = defaultdict(list)
        for timed_call in recorded:
            self._queues[self._get_queue_key(timed_call)].append(timed_call)

    def take_call(self, request: TimedCall) -> ModelCall | None:
        """Remove and return the recorded call for `request`, or None if its thread has none left."""
        key = self._get_queue_key(request)
        queue = self._queues[key]
        if not queue:
            return None
        index = 0 if key[0] == "main" else self._find_closest(queue, request.call)
        return queue.pop(index).call

    def list_remaining_calls(self) -> list[TimedCall]:
        remaining = (timed_call for queue in self._queues.values() for timed_call in queue)
        return sorted(remaining, key=lambda timed_call: timed_call.call.start or 0)

    def _get_queue_key(self, request: TimedCall) -> tuple[object, ...]:
        thread = self._parser.get_thread(request.call)[0] if request.call.caller == "client" else "addon"
        return thread, request.phase, request.turn if thread == "main" else None

    def _find_closest(self, queue: list[TimedCall], call: ModelCall) -> int:
        """Return the index of the first call in `queue` that differs least from `call`, above all in model output."""
        items = self.items.count_items(call)
        distances = []
        for candidate in queue:
            differences = items ^ self.recorded_items.count_items(candidate.call)
            output_count = sum(count for item, count in differences.items() if item.role == "assistant")
            distances.append((output_count, differences.total()))
            if not differences:
                break
        return distances.index(min(distances))
