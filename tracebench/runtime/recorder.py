"""The path from a run to its sink: events are masked and labelled here."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from tracebench.errors import ChainTooLargeError, StoreError, TracebenchError
from tracebench.log.events import Event, Phase, Sink, Source, create_event, get_timestamp
from tracebench.log.records import Record, TerminationReason
from tracebench.log.request_deltas import DeltaEncoder
from tracebench.runtime.masking import Masker


class RunAbortedError(TracebenchError):
    """The run cannot continue. `reason` and `detail` go into its seal."""

    def __init__(self, reason: TerminationReason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail


class FatalRunError(RunAbortedError):
    """An infrastructure failure that every later run would have too, so that the batch must stop."""

    def __init__(self, detail: str) -> None:
        super().__init__("infrastructure", detail)


class EventRecorder:
    """Masks events and passes them to `sink`, or discards them if it is None. Thread-safe.

    A failed write does not raise, so that it cannot interrupt cleanup. `raise_if_aborted` reports it later.
    """

    def __init__(
        self, sink: Sink | None = None, stop: threading.Event | None = None, masker: Masker | None = None
    ) -> None:
        self.masker = masker or Masker()
        self.phase: Phase | None = None
        self.turn: int | None = None
        self.observers: list[Callable[[Event], object]] = []
        self.store_error: StoreError | None = None
        self.overflow_error: RunAbortedError | None = None
        self._abort_error: RunAbortedError | None = None
        self._sink = sink
        self._deltas = DeltaEncoder()
        self._stop = stop or threading.Event()
        self._queued_events: list[Event] = []
        self._process_counts: Counter[str] = Counter()
        self._lock = threading.RLock()

    def __call__(self, event: Event) -> Event:
        """Write `event`, and return it as it was stored."""
        data = self.masker(event.data)
        origin = self.masker.mask_text(event.origin) if event.kind in ("file", "memory") else event.origin
        if data != event.data or origin != event.origin:
            event = replace(event, data=data, origin=origin, masked=True)
        with self._lock:
            try:
                if self._sink is not None:
                    self._sink(self._deltas.encode_event(event))
            except StoreError as error:
                self.store_error = error
            except ChainTooLargeError as error:
                self.overflow_error = RunAbortedError("limit" if self.phase else "infrastructure", str(error))
                return event
            for observer in self.observers:
                observer(event)
        return event

    def write_event(self, event: Event) -> None:
        """Write `event`. This method is a `Sink`."""
        self(event)

    def write_bytes(self, source: Source, kind: str, data: bytes, origin: str = "", *, masked: bool = False) -> Event:
        """Write `data` as an event of the current phase and turn."""
        return self(Event(get_timestamp(), source, kind, data, self.phase, self.turn, origin, masked))

    def write_record(
        self, record: Record, source: Source = "harness", origin: str = "", time: int | None = None
    ) -> Event:
        """Write `record` as an event of the current phase and turn."""
        return self(create_event(record, source, phase=self.phase, turn=self.turn, origin=origin, time=time))

    def queue_events(self, events: Iterable[Event]) -> None:
        """Buffer `events` until `flush_queue`, because they may contain secrets that the masker does not know yet."""
        self._queued_events += events

    def flush_queue(self) -> None:
        """Write the events that `queue_events` buffered."""
        while self._queued_events:
            self(self._queued_events.pop(0))

    def allocate_origin(self, role: str) -> str:
        """Return a new origin for a process with `role`, such as `install-2`."""
        self._process_counts[role] += 1
        return f"{role}-{self._process_counts[role]}"

    def abort_run(self, error: RunAbortedError) -> None:
        """Make `raise_if_aborted` raise `error`, unless it has an earlier one. Any thread may call this."""
        self._abort_error = self._abort_error or error

    def raise_if_aborted(self) -> None:
        """Raise `RunAbortedError` if a write failed, `abort_run` was called or `stop` is set."""
        self.raise_if_write_failed()
        if self._abort_error:
            raise self._abort_error
        if self._stop.is_set():
            raise RunAbortedError("interrupted", "the batch was stopped")

    def raise_if_write_failed(self) -> None:
        """Raise `RunAbortedError` if the store failed or the chain exceeded its size limit."""
        if self.store_error:
            raise RunAbortedError("infrastructure", str(self.store_error))
        if self.overflow_error:
            raise self.overflow_error
