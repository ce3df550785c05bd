"""Monitors the add-on's processes during a phase: their tapped traffic, memory use and exit."""

import threading
import time

import msgspec

from tracebench.log.events import Event
from tracebench.log.records import Exit, Start
from tracebench.runtime.process_tree import ProcessTree, find_launched_processes, sum_resident_bytes
from tracebench.runtime.recorder import EventRecorder
from tracebench.taps.launcher import TapLauncher
from tracebench.taps.spool import SpoolReader

EXIT_WAIT_SECONDS = 3.0
_DRAIN_INTERVAL_SECONDS = 0.02
_SAMPLE_INTERVAL_SECONDS = 0.25


class AddonMonitor:
    """`client_tree` contains the client with its hooks and servers, and `daemon_tree` what the installers started."""

    def __init__(
        self, taps: TapLauncher, recorder: EventRecorder, client_tree: ProcessTree, daemon_tree: ProcessTree
    ) -> None:
        self.peak_memory_bytes: int | None = None
        self.last_activity_time = 0.0
        self.running_hooks: dict[str, str] = {}
        """Hook names, by origin."""
        self._latest_message = 0, False
        """Its time, and whether it is a request."""
        self._spool_argument = taps.spool_argument
        self._spool_reader = SpoolReader(taps.spool_directory)
        self._recorder = recorder
        self._client_tree = client_tree
        self._daemon_tree = daemon_tree
        self._last_drain_time = self._last_sample_time = time.monotonic()
        self._drain_lock = threading.Lock()

    @property
    def has_pending_request(self) -> bool:
        """Whether the latest message of any tap is a request."""
        return self._latest_message[1]

    def poll_addon(self) -> None:
        """Drain the spool and sample memory use, each if its interval has elapsed."""
        now = time.monotonic()
        if now - self._last_drain_time > _DRAIN_INTERVAL_SECONDS:
            self._last_drain_time = now
            self.drain_spool()
        if now - self._last_sample_time > _SAMPLE_INTERVAL_SECONDS:
            self._last_sample_time = now
            daemons = self._daemon_tree.list_processes()  # It includes the taps that a sandbox's broker started.
            taps, tapped = find_launched_processes(
                self._spool_argument, [*self._client_tree.list_processes(), *daemons]
            )
            self._update_peak_memory(sum_resident_bytes({*tapped, *daemons}.difference(taps)))

    def drain_spool(self, *, final: bool = False) -> None:
        """Record the spool's new events, with `final` also the incomplete ones. Thread-safe."""
        with self._drain_lock:
            read_events = self._spool_reader.read_final_events if final else self._spool_reader.read_new_events
            for event in read_events(self._recorder.phase, self._recorder.turn):
                if self._recorder.overflow_error:  # An add-on can write far faster than its spool is read.
                    return
                self._record_event(event)

    def wait_for_exit(self) -> None:
        """Wait up to `EXIT_WAIT_SECONDS` for background hooks, and servers that are saving their state, to exit."""
        deadline = time.monotonic() + EXIT_WAIT_SECONDS
        while time.monotonic() < deadline:
            tap_processes, _ = find_launched_processes(self._spool_argument, self._client_tree.list_processes())
            if not tap_processes:
                return
            self.sleep_and_drain(0.01)

    def sleep_and_drain(self, seconds: float) -> None:
        time.sleep(seconds)
        self.drain_spool()

    def _record_event(self, event: Event) -> None:
        self._recorder(event)
        self.last_activity_time = time.monotonic()
        if (event.source, event.kind) == ("hook", "start"):
            self.running_hooks[event.origin] = msgspec.json.decode(event.data, type=Start).name
        if event.kind == "exit":
            self.running_hooks.pop(event.origin, None)
            self._update_peak_memory(msgspec.json.decode(event.data, type=Exit).peak_memory_bytes)
        if event.kind != "stderr":
            self._latest_message = max(self._latest_message, (event.time, event.kind in ("start", "stdin")))

    def _update_peak_memory(self, memory_bytes: int | None) -> None:
        if memory_bytes:
            self.peak_memory_bytes = max(memory_bytes, self.peak_memory_bytes or 0)
