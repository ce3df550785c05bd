"""Schedules the runs of a batch on an executor until all are recorded or the batch is stopped."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from msgspec import Struct

from tracebench.batch.attempts import Attempt, detect_fatal_error, load_attempts, read_spend
from tracebench.batch.budget import Unit
from tracebench.batch.plan import Batch, raise_if_overlapping
from tracebench.batch.stopping import StoppingRule
from tracebench.batch.worker import record_plan
from tracebench.check.finding import Finding
from tracebench.check.preflight import run_preflight
from tracebench.errors import StoreError
from tracebench.log.events import Sink, create_event
from tracebench.log.records import BatchHeader, LookRecord, PlannedRun, RunHeader, RunSealed, Seal
from tracebench.log.store import Chain, Store
from tracebench.log.writer import ChainWriter
from tracebench.record.plan import Job
from tracebench.suite.selection import get_group_key
lazy from tracebench.batch.cluster import ClusterExecutor
lazy from tracebench.batch.model_judge import JudgeSession, record_earlier_spend, replay_batch, replay_runs

MAX_CONCURRENT_RUNS = 1024
_MAX_INITIAL_ACTIVATION_FAILURES = 3


class ResumableStoreError(StoreError):
    """A store error after the batch header was written, so the batch can be resumed."""


class Executor(Protocol):
    """Records runs on the local machine or on the workers of a cluster."""

    def run_preflight(self, checks: bool) -> list[Finding]:
        """Run the bench's `build` commands on each machine and, with `checks`, test each arm there."""

    def get_slot_counts(self) -> dict[str, int]:
        """Return the maximum number of concurrent runs of each available machine, by machine name."""

    def record_run(
        self, machine: str, header: RunHeader, budgets: dict[Unit, float], sink: Sink, stop: threading.Event
    ) -> None:
        """Record the run `header` on `machine` within `budgets`, and pass all of its events to `sink`."""


class LocalExecutor(Struct):
    job: Job
    slot_count: int
    store_path: str

    def run_preflight(self, checks: bool) -> list[Finding]:
        return run_preflight(self.job, checks=checks)

    def get_slot_counts(self) -> dict[str, int]:
        return {"local": self.slot_count}

    def record_run(
        self, machine: str, header: RunHeader, budgets: dict[Unit, float], sink: Sink, stop: threading.Event
    ) -> None:
        record_plan(self.job.plan_run(header, budgets.get("usd"), budgets.get("tokens"), self.store_path), sink, stop)


class BatchObserver(Protocol):
    def on_run_start(self, run: PlannedRun) -> None: ...

    def on_run_end(self, attempt: Attempt, will_retry: bool) -> None:
        """Handle the end of `attempt`. `will_retry` is whether its run was queued again."""


class BatchResult(NamedTuple):
    stop_reason: str | None = None
    """Why the batch stopped early, or None if it did not."""
    unfinished_count: int = 0
    """The number of attempted runs that `--resume` would retry."""
    last_look: LookRecord | None = None
    skipped_runs: Sequence[PlannedRun] = ()
    """The planned runs that `--until-verdict` did not need."""


@contextmanager
def open_executor(store: Store, job: Job, slot_count: int | None, scheduler: str | None) -> Iterator[Executor]:
    """Yield an executor for the Dask cluster at the address `scheduler`, or a local one if that is None."""
    if scheduler is None:
        yield LocalExecutor(job, slot_count or 1, str(store.path.resolve()))
        return
    with ClusterExecutor(scheduler, job, slot_count, store.path) as executor:
        yield executor


def record_batch(
    store: Store, batch: Batch, executor: Executor, observer: BatchObserver, stop: threading.Event
) -> BatchResult:
    """Record the remaining runs of `batch` in `store`. Setting `stop` interrupts the active runs."""
    judge = None
    if batch.uses_judge:
        judge = JudgeSession(store, batch.header.batch, batch.bench, batch.budgets, stop)
        record_earlier_spend(store, batch.header.batch, batch.budgets)
    with store.transaction():
        # Another invocation may have started during this one's preflight.
        known_ids = {chain.id for chain in batch.earlier_invocations}
        chains = store.list_chains(BatchHeader, batch.header.batch)
        raise_if_overlapping(batch.header, [chain for chain in chains if chain.id not in known_ids])
        writer = ChainWriter(store, header=create_event(batch.header))
    try:
        with writer:
            if judge:
                judge.run_trial(batch.list_scenarios())
                judge.judge_runs(replay_batch(store, batch.header.batch))
            result = Scheduler(store, batch, executor, observer, stop, judge).run_queue(writer)
            if result.stop_reason:
                writer(create_event(Seal(ending="interrupted", detail=result.stop_reason)))
    except StoreError as error:
        raise ResumableStoreError(str(error)) from error
    return result


class Scheduler:
    """Starts runs in plan order, within the executor's slots and the batch's budgets."""

    def __init__(
        self,
        store: Store,
        batch: Batch,
        executor: Executor,
        observer: BatchObserver,
        stop: threading.Event,
        judge: JudgeSession | None = None,
    ) -> None:
        self._judge = judge
        self._store = store
        self._batch = batch
        self._executor = executor
        self._observer = observer
        self._stop = stop
        self._stopping_rule = StoppingRule(store, batch) if batch.header.until_verdict else None
        self._queue = self._stopping_rule.release_first_runs() if self._stopping_rule else list(batch.remaining_runs)
        self._attempt_ids: defaultdict[PlannedRun, list[str]] = defaultdict(list)
        for attempt in batch.attempts:
            self._attempt_ids[attempt.run].append(attempt.grade.run)
        self._machines_by_future: dict[Future[Chain[RunHeader]], str] = {}
        self._machines_by_group: dict[tuple[int, str], str] = {}
        self._retried_runs: set[PlannedRun] = set()
        self._unfinished_runs: list[PlannedRun] = []
        self._fatal_error: str | None = None
        self._activation_failure_counts: Counter[str] = Counter()
        self._activated_arms = {attempt.run.arm for attempt in batch.attempts if attempt.grade.activation.valid}

    def run_queue(self, sink: Sink) -> BatchResult:
        """Record the queued runs, and pass a `RunSealed` event for each to `sink`, the batch's chain."""
        with ThreadPoolExecutor(MAX_CONCURRENT_RUNS) as threads:
            try:
                while True:
                    self._fill_slots(threads)
                    if not self._machines_by_future and (result := self._finish_queue(sink)):
                        return result
                    for future in wait(self._machines_by_future, return_when=FIRST_COMPLETED).done:
                        self._finish_attempt(future.result(), self._machines_by_future.pop(future), sink)
            except BaseException:
                self._stop.set()
                raise

    def _finish_queue(self, sink: Sink) -> BatchResult | None:
        """Return the result of the batch now that no run can start, or None if a look has queued further runs."""
        result = BatchResult(self._get_stop_reason(), len(self._unfinished_runs))
        rule = self._stopping_rule
        if rule is None or result.stop_reason:
            return result
        self._queue = rule.release_next_runs(sink)
        return None if self._queue else result._replace(last_look=rule.last_look, skipped_runs=rule.withheld_runs)

    def _fill_slots(self, threads: ThreadPoolExecutor) -> None:
        while not (self._stop.is_set() or self._fatal_error):
            if not self._start_next_run(threads):
                return

    def _start_next_run(self, threads: ThreadPoolExecutor) -> bool:
        """Start the first queued run whose machine has a free slot. Return whether a run started."""
        slots = self._executor.get_slot_counts()
        free_slots = Counter(slots) - Counter(self._machines_by_future.values())
        if not free_slots:
            return False
        for run in self._queue:
            machine = self._machines_by_group.get(get_group_key(run))
            if machine not in slots:
                machine = free_slots.most_common(1)[0][0]
            if machine in free_slots:
                return self._start_run(run, machine, free_slots.total(), threads)
        return False

    def _start_run(self, run: PlannedRun, machine: str, free_slot_count: int, threads: ThreadPoolExecutor) -> bool:
        """Start `run` on `machine` if every budget allows it. Return whether it started."""
        reservations = {}
        for budget in self._batch.budgets:
            amount = budget.compute_reservation(run, free_slot_count)
            if amount is None:
                return False
            reservations[budget.unit] = amount
        for budget in self._batch.budgets:
            budget.reserve_amount(run, reservations[budget.unit])
        self._queue.remove(run)
        self._machines_by_group[get_group_key(run)] = machine
        header = self._batch.create_run_header(run, self._attempt_ids[run])
        self._observer.on_run_start(run)
        future = threads.submit(self._record_attempt, machine, header, reservations)
        self._machines_by_future[future] = machine
        return True

    def _record_attempt(self, machine: str, header: RunHeader, budgets: dict[Unit, float]) -> Chain[RunHeader]:
        with ChainWriter(self._store) as writer:
            self._executor.record_run(machine, header, budgets, writer, self._stop)
        return self._store.get_run(writer.id)

    def _finish_attempt(self, chain: Chain[RunHeader], machine: str, sink: Sink) -> None:
        sink(create_event(RunSealed(run=chain.id, digest=chain.head)))
        # Grade in the scheduler's thread: custom graders run with sys.stdout redirected, which is not thread-safe.
        (attempt,) = load_attempts(self._store, self._batch.header.batch, [chain], self._batch.graders)
        run = attempt.run
        if self._batch.budgets:
            spend = read_spend(self._store, attempt)
            for budget in self._batch.budgets:
                budget.record_spend(run, spend[budget.unit])
        if self._judge and not attempt.is_unfinished:
            self._judge.judge_runs(replay_runs(self._store, self._batch.header.batch, [chain]))
            (attempt,) = load_attempts(self._store, self._batch.header.batch, [chain], self._batch.graders)
        # Retry a run on a lost worker only once, because the run itself may have crashed the worker.
        is_machine_lost = machine not in self._executor.get_slot_counts()
        will_retry = attempt.is_unfinished and is_machine_lost and run not in self._retried_runs
        if will_retry:
            self._retried_runs.add(run)
            self._attempt_ids[run].append(attempt.grade.run)
            self._queue.insert(0, run)
        elif attempt.is_unfinished:
            self._unfinished_runs.append(run)
        # A fatal error does not interrupt active runs: they are already paid for, and may use another client.
        self._fatal_error = self._fatal_error or detect_fatal_error(self._store, attempt)
        self._fatal_error = self._fatal_error or self._detect_broken_addon(attempt)
        self._observer.on_run_end(attempt, will_retry)

    def _detect_broken_addon(self, attempt: Attempt) -> str | None:
        """Count `attempt`. Return a message if its arm has queued runs, and its first runs all failed activation."""
        arm = attempt.run.arm
        if attempt.grade.activation.valid:
            self._activated_arms.add(arm)
        if attempt.grade.invalid_reason != "activation" or arm in self._activated_arms:
            return None
        self._activation_failure_counts[arm] += 1
        count = self._activation_failure_counts[arm]
        if count < _MAX_INITIAL_ACTIVATION_FAILURES or all(run.arm != arm for run in self._queue):
            return None
        return f'the first {count} runs of arm "{arm}" all failed activation. {attempt.grade.explanation}'

    def _get_stop_reason(self) -> str | None:
        if self._fatal_error:
            return self._fatal_error
        if self._stop.is_set():
            return "interrupted."
        if pending_runs := self._queue or self._unfinished_runs:
            for budget in self._batch.budgets:
                if budget.compute_reservation(pending_runs[0], 1) is None:
                    return budget.describe_exhaustion()
        if self._queue:
            return "all workers were lost."
        return self._judge.describe_pending() if self._judge else None
