"""An executor that records runs on the workers of an existing Dask cluster."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from tracebench import __version__
from tracebench.batch import worker
from tracebench.batch.budget import Unit
from tracebench.check.finding import Finding
from tracebench.errors import TracebenchError
from tracebench.log.events import Event, Sink, create_event
from tracebench.log.records import RunHeader, Seal
from tracebench.log.store import generate_id
from tracebench.record.plan import Job
from tracebench.suite.events import create_header_events

_CONNECT_TIMEOUT_SECONDS = 10
_FETCH_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.25


class _WorkerLostError(Exception):
    """A worker disconnected or restarted before it returned a result."""


class ClusterExecutor:
    """Uses the workers that are connected at the start. Each gets one slot per thread, up to `max_slot_count`."""

    def __init__(self, address: str, job: Job, max_slot_count: int | None, store_path: Path) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            hint = "In a clone of the repository: pip install '.[cluster]'"
            raise TracebenchError(f"--scheduler needs the `cluster` extra. {hint}") from error
        self._address = address
        self._job = job
        self._token = generate_id()
        self._bundle, self._omitted_paths = worker.pack_job(job, store_path)
        try:
            self._client: Any = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise TracebenchError(f"--scheduler {address}: cannot connect: {error}") from error
        self._slot_counts = {
            name: min(count, max_slot_count or count) for name, count in self._get_thread_counts().items()
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._notify_workers(worker.release_job, *self.get_slot_counts())
        self._client.close()

    def run_preflight(self, checks: bool) -> list[Finding]:
        if not self._slot_counts:
            raise TracebenchError(f"--scheduler {self._address}: the cluster has no worker.")
        versions = self._client.run(_create_version_getter(), workers=list(self._slot_counts))
        for name, version in versions.items():
            if version != __version__:
                raise TracebenchError(f"worker {name}: expected tracebench {__version__}, found {version or 'none'}.")
        findings = [
            Finding("warning", "bench", f"{path} is not sent to workers: it contains a credential")
            for path in self._omitted_paths
        ]
        futures = {}
        for name in self._slot_counts:
            (bundle,) = self._client.scatter([self._bundle], workers=[name], hash=False)
            futures[name] = self._submit_task(name, worker.receive_job, bundle, checks)
        for name, future in futures.items():
            try:
                data = self._wait_for_result(name, future, threading.Event())
                for finding in msgspec.msgpack.decode(data, type=list[Finding]):
                    findings.append(replace(finding, subject=f"{finding.subject} on {name}"))
            except _WorkerLostError:
                findings.append(Finding("warning", f"worker {name}", "the worker was lost during the preflight"))
            except TracebenchError as error:
                raise TracebenchError(f"worker {name}: {error}") from error
        return findings

    def get_slot_counts(self) -> dict[str, int]:
        return self._slot_counts

    def record_run(
        self, machine: str, header: RunHeader, budgets: dict[Unit, float], sink: Sink, stop: threading.Event
    ) -> None:
        spec = self._job.specs[header.arm][header.scenario]
        # Write the header before submitting, so that the attempt is logged even if either machine fails.
        header_events = create_header_events(header, spec.task, spec.arm, spec.comparison_settings)
        for event in header_events:
            sink(event)
        try:
            future = self._submit_task(machine, worker.record_remote_run, msgspec.json.encode(header), budgets)
            data = self._wait_for_result(machine, future, stop)
            events = msgspec.msgpack.decode(data, type=list[Event])[len(header_events) :]
        except _WorkerLostError:
            events = [create_event(Seal(ending="infrastructure", detail="its worker was lost"))]
        for event in events:
            sink(event)

    def _submit_task(self, name: str, function: Callable[..., bytes], *arguments: object) -> Any:
        try:
            return self._client.submit(function, self._token, *arguments, workers=[name], pure=False)
        except RuntimeError as error:  # The Dask client is disconnected from the scheduler.
            raise self._remove_worker(name) from error

    def _wait_for_result(self, name: str, future: Any, stop: threading.Event) -> bytes:
        """Return the result of `future` on worker `name`. Interrupt the worker's runs once `stop` is set."""
        from distributed import KilledWorker

        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        # A task that is pinned to a lost worker never completes, so poll the worker list too.
        while name in self._get_thread_counts():
            try:
                if done.wait(_POLL_INTERVAL_SECONDS):
                    return bytes(future.result(timeout=_FETCH_TIMEOUT_SECONDS))
                if stop.is_set():
                    self._notify_workers(worker.interrupt_job, name)
            except TimeoutError:
                continue
            except CancelledError, KilledWorker, worker.WorkerRestartedError:
                break
        raise self._remove_worker(name)

    def _remove_worker(self, name: str) -> _WorkerLostError:
        """Stop scheduling on worker `name`, and return the error to raise."""
        # Replace the dict, because the scheduler thread may be iterating over it.
        self._slot_counts = {other: count for other, count in self._slot_counts.items() if other != name}
        return _WorkerLostError()

    def _get_thread_counts(self) -> dict[str, int]:
        with suppress(OSError, RuntimeError, AttributeError):
            return dict(self._client.nthreads())
        return {}

    def _notify_workers(self, function: Callable[[str], None], *names: str) -> None:
        if connected_names := list(self._get_thread_counts().keys() & names):
            with suppress(OSError):
                self._client.run(function, self._token, workers=connected_names, on_error="ignore")


def _create_version_getter() -> Callable[[], str | None]:
    """Return a nested function, which is pickled by value, so that a worker without tracebench can run it."""

    def get_version() -> str | None:
        try:
            from tracebench import __version__
        except ImportError:
            return None
        return __version__

    return get_version
