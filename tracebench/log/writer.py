"""Appends a chain while it is recorded. A background thread writes, so that pipe readers never wait for the disk."""

import os
import threading
from types import TracebackType
from typing import Self

from tracebench.errors import ChainTooLargeError, StoreError
from tracebench.log.chain import CHAIN_LIMIT_TEXT, MAX_CHAIN_BYTES, MAX_CHAIN_EVENTS, Row, RowPacker
from tracebench.log.events import Event, create_event
from tracebench.log.records import Seal
from tracebench.log.store import Store, generate_id, get_process_identity

FLUSH_SECONDS = 0.08
_FRAMING_BYTES = 32
_SEAL_RESERVE = 1 << 16


class ChainQuota:
    """Keeps a chain within `MAX_CHAIN_BYTES` and `MAX_CHAIN_EVENTS`, the limits that readers enforce."""

    def __init__(self) -> None:
        self.event_count = self._byte_count = 0

    def reserve_event(self, event: Event) -> None:
        """Count `event` against the quota, or raise `ChainTooLargeError` if it does not fit."""
        size = self._byte_count + len(event.data) + _FRAMING_BYTES
        # The events that record the termination reason may use the reserve.
        reserve = 0 if event.kind in ("exit", "phase.end", "seal") else _SEAL_RESERVE
        if size + reserve > MAX_CHAIN_BYTES or self.event_count + reserve >= MAX_CHAIN_EVENTS:
            raise ChainTooLargeError(f"the run exceeded {CHAIN_LIMIT_TEXT}")
        self._byte_count = size
        self.event_count += 1


class ChainWriter:
    """A thread-safe `Sink`. The first event is a header and the last a seal, which `__exit__` adds if missing."""

    def __init__(self, store: Store, chain: str | None = None, *, header: Event | None = None) -> None:
        """Start the chain `chain` in `store`. `header` is written immediately, inside any open transaction."""
        self.id = chain or generate_id()
        self._store = store
        self._packer = RowPacker(self.id)
        self._writer = get_process_identity(os.getpid())
        self._pending: list[Event] = []
        self._unwritten: list[Row] = []
        self._quota = ChainQuota()
        self._sealed = False
        self._failure: StoreError | None = None
        self._lock = threading.Lock()
        self._closing = threading.Event()
        if header:
            self(header)
            self._flush_events()
        self._flusher = threading.Thread(target=self._flush_until_closed, daemon=True)
        self._flusher.start()

    @property
    def head(self) -> str:
        """The chain's final digest, once it is closed."""
        return self._packer.head.hex()

    def __call__(self, event: Event) -> None:
        """Queue `event`. Raise `StoreError` while writes fail, and `ChainTooLargeError` if it does not fit."""
        with self._lock:
            if self._sealed:
                return
            self._quota.reserve_event(event)
            self._sealed = event.kind == "seal"
            self._pending.append(event)
        if self._failure:
            raise self._failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self._closing.set()
        self._flusher.join()
        self._failure = None
        if self._quota.event_count:
            self(create_event(Seal() if error is None else Seal(ending="interrupted", detail=type(error).__name__)))
        self._flush_events()
        self._store.db.checkpoint()

    def _flush_until_closed(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS):
            try:
                self._flush_events()
                self._failure = None
            except StoreError as failure:
                self._failure = failure

    def _flush_events(self) -> None:
        with self._lock:
            events, self._pending = self._pending, []
        self._unwritten += self._packer.pack_events(events)
        if self._unwritten:
            self._store.append_rows(self._unwritten, self._writer)
            self._unwritten = []
