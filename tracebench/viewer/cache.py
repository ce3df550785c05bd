"""Caches the batches and runs that the viewer reads until the store changes. It never writes to the store."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter
from time import monotonic
from typing import NamedTuple

from tracebench.errors import CorruptChainError, TracebenchError, suggest_name
from tracebench.graders.grade import Grade
from tracebench.grading.cache import GradedBatch, GradingPass, replay_run
from tracebench.grading.custom import GraderSource, load_graders
from tracebench.log.gradings import GradeRow
from tracebench.log.records import BatchHeader, RunHeader
from tracebench.log.store import Chain, Store
from tracebench.report.timeline import Timeline
from tracebench.viewer.formatting import SearchHit, search_run
from tracebench.viewer.requests import Request, list_requests
lazy from tracebench.compare.analysis import ComparisonOptions
lazy from tracebench.compare.build import build_report_from_batches
lazy from tracebench.compare.result import Report

FILTER_FIELDS = ("scenario", "arm", "tier", "outcome")
PAGE_TIMEOUT_SECONDS = 0.6
"""How long a request waits for grading or a search before it responds with partial results."""


class GradingView:
    """The grades of one grading of a batch, and data derived from them."""

    def __init__(self, graded_batch: GradedBatch, invocations: list[Chain[BatchHeader]], baseline: str | None) -> None:
        self.graded_batch = graded_batch
        self.invocations = invocations
        self.grades = list(graded_batch.iter_grades())
        self.replaced_count = sum(grade.replaced for grade in self.grades)
        self.distinct_values = {name: sorted(set(map(attrgetter(name), self.grades))) for name in FILTER_FIELDS}
        self.baseline = baseline if baseline in self.distinct_values["arm"] else None
        self.search_hits: dict[str, dict[str, SearchHit | None]] = {}
        """By search text and run id. Only the latest search is retained."""

    @cached_property
    def report(self) -> Report:
        grades_by_batch = {self.graded_batch.grading.batch: self.grades}
        options = ComparisonOptions(baseline=self.baseline)
        return build_report_from_batches(self.graded_batch.store, grades_by_batch, options, [self.graded_batch])


class BatchView(NamedTuple):
    name: str
    grading: GradingView | None
    """None until the first grading pass completes."""
    planned_count: int = 0
    recording_runs: Sequence[Chain[RunHeader]] = ()
    notes: Sequence[str] = ()
    is_recording: bool = False
    is_stale: bool = False
    """Whether newer data is still being computed, so that the page should poll again immediately."""


@dataclass
class RunView:
    chain: Chain[RunHeader]
    timeline: Timeline
    grade: Grade | None
    """None while the run is recording."""
    notes: list[str]

    @cached_property
    def requests(self) -> list[Request]:
        return list_requests(self.timeline.run)


class NoBatchError(TracebenchError):
    """The store has no batch yet."""


def list_batch_names(store: Store) -> list[str]:
    """Return the batches of `store`, the latest last. One that is recording is listed even before its first run."""
    names = store.list_batches()
    started = (chain.header.batch for chain in store.list_chains(BatchHeader) if chain.is_recording)
    return list(dict.fromkeys((*names, *started)))


class ViewerCache:
    def __init__(self, store: Store, graders: Iterable[GraderSource] = (), baseline: str | None = None) -> None:
        self.store = store
        self.default_batch = next(reversed(list_batch_names(store)), None)
        """The batch of a URL that names none. It never changes once it is set, although a newer batch may start."""
        self.grade_rows: dict[bytes, GradeRow] = {}
        """Grades computed by this viewer, by cache key, since the store is read-only."""
        self._graders = load_graders(graders)
        self._baseline = baseline
        self._lock = threading.Lock()
        self._batch_loads: dict[str, tuple[int, Future[BatchView]]] = {}
        """By batch name, the latest load and the store's `data_version` when it started."""
        self._batches: dict[str, BatchView] = {}
        self._load_run_cached = lru_cache(maxsize=2)(self._load_run)

    def resolve_batch(self, name: str | None) -> str:
        """Return `name` if that batch exists, or `default_batch` if `name` is None."""
        name = name or self.default_batch
        if name is not None and name in self._batches:
            return name
        names = list_batch_names(self.store)
        if not names:
            raise NoBatchError(f"{self.store.path}: the store holds no runs yet.")
        if name is None:
            name = self.default_batch = names[-1]
        if name not in names:
            raise TracebenchError(f'{self.store.path}: no batch "{name}". {suggest_name(name, names)}')
        return name

    def get_batch(self, name: str | None) -> BatchView:
        """Return the batch `name`, or the default if None. If loading times out, return its last state as stale."""
        name = self.resolve_batch(name)
        version = self.store.data_version
        with self._lock:
            loaded_version, future = self._batch_loads.get(name, (None, None))
            # A killed recorder ends its batch without changing `data_version`, so a recording batch is always reloaded.
            if future is None or (
                future.done() and (loaded_version != version or future.exception() or future.result().is_recording)
            ):
                loaded_version, future = self._batch_loads[name] = version, Future()
                threading.Thread(target=self._load_batch, args=(name, future), daemon=True).start()
        try:
            batch = future.result(PAGE_TIMEOUT_SECONDS)
        except TimeoutError:
            return self._batches.get(name, BatchView(name, None))._replace(is_stale=True)
        return batch._replace(is_stale=loaded_version != version and not batch.is_recording)

    def get_run(self, prefix: str) -> RunView:
        """Return the run whose id starts with `prefix`."""
        chain = self.store.get_run(prefix)
        return self._load_run_cached(chain.id, chain.is_recording, self.store.data_version)

    def search_runs(
        self, grading: GradingView, run_ids: Iterable[str], search_text: str
    ) -> dict[str, SearchHit | None]:
        """Return the hit or None for each of `run_ids` searched before the timeout. The next call resumes there."""
        hits = grading.search_hits.get(search_text, {})
        grading.search_hits = {search_text: hits}
        deadline = monotonic() + PAGE_TIMEOUT_SECONDS
        for run_id in run_ids:
            if run_id in hits:
                continue
            hit = None
            with suppress(CorruptChainError):
                hit = search_run(Timeline(replay_run(self.store, run_id)), search_text)
            hits[run_id] = hit
            if monotonic() > deadline:
                break
        return hits

    def _load_run(self, run_id: str, is_recording: bool, _data_version: int) -> RunView:
        """Replay and grade `run_id`. `_data_version` is only part of the cache key."""
        chain = self.store.get_run(run_id)
        run = replay_run(self.store, run_id)
        if is_recording:
            return RunView(chain, Timeline(run), None, [])
        grade, notes = GradingPass(self.store, chain.header.batch, self._graders).grade_run(chain, run)
        return RunView(chain, Timeline(run), grade, notes)

    def _load_batch(self, name: str, future: Future[BatchView]) -> None:
        """Grade the batch `name`, and complete `future` with its view or the exception."""
        try:
            # Read the recording state before the grades, so that a run that ends in between causes another reload.
            invocations = self.store.list_chains(BatchHeader, name)
            recording_runs = [run for run in self.store.list_unsealed_chains(RunHeader, name) if run.is_recording]
            is_recording = bool(recording_runs) or any(chain.is_recording for chain in invocations)
            graded_batch = GradingPass(self.store, name, self._graders).grade_batch(memory_cache=self.grade_rows)
            grading = previous = self._batches[name].grading if name in self._batches else None
            members = previous.graded_batch.members if previous else []
            if previous is None or (members, previous.invocations) != (graded_batch.members, invocations):
                grading = GradingView(graded_batch, invocations, self._baseline)
                # A search continues while runs are added, or it might never finish.
                if previous and graded_batch.members[: len(members)] == members:
                    grading.search_hits = previous.search_hits
            planned_count = len({run for chain in invocations for run in chain.header.plan})
            batch = BatchView(name, grading, planned_count, recording_runs, graded_batch.notes, is_recording)
            self._batches[name] = batch
            future.set_result(batch)
        except Exception as error:
            future.set_exception(error)
