"""Grades jobs in groups, with a process pool for large batches."""

import gc
import os
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple
lazy import signal
lazy from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
lazy from multiprocessing import get_context, parent_process
lazy from multiprocessing.connection import Connection
lazy from multiprocessing.synchronize import Lock

from tracebench.errors import TracebenchError
from tracebench.grading.custom import CallerGrader
from tracebench.grading.job import GraderSet, GradingJob, GradingResult, RowReader
from tracebench.log.chain import Row

_MAX_GROUP_RUNS = 32
_MAX_GROUP_BYTES = 2 << 20
_MIN_RUNS_PER_PROCESS = 64
_MAX_PROCESSES = 4
_POLL_SECONDS = 0.002


class _Worker(NamedTuple):
    """The state that a worker inherits through fork. A custom grader cannot always be pickled."""

    grader_set: GraderSet
    connection: Connection
    lock: Lock

    def read_rows(self, run_id: str) -> list[Row]:
        """Return the rows of `run_id` from the parent, since SQLite must not be used across a fork."""
        with self.lock:
            self.connection.send(run_id)
            rows: list[Row] = self.connection.recv()
        return rows


_worker: _Worker


def grade_jobs(
    jobs: Iterator[GradingJob], job_count: int, grader_set: GraderSet, read_rows: RowReader
) -> Iterator[list[GradingResult]]:
    """Yield the results of `jobs` by group, in order. Few groups are pending at once, so memory use is bounded."""
    cpu_count = (os.process_cpu_count() or 1) if sys.platform == "linux" else 1
    process_count = min(job_count // _MIN_RUNS_PER_PROCESS, _MAX_PROCESSES, cpu_count)
    has_caller_grader = any(isinstance(grader, CallerGrader) for grader in grader_set.graders)
    # Forking is cheap, but safe only on Linux with no other thread.
    if process_count < 2 or has_caller_grader or threading.active_count() > 1:
        yield from ([grader_set.grade_job(job, read_rows) for job in group] for group in _group_jobs(jobs))
        return
    context = get_context("fork")
    connection, worker_connection = context.Pipe()
    worker = _Worker(grader_set, worker_connection, context.Lock())
    pending: deque[Future[list[GradingResult]]] = deque()

    def wait_for_group() -> list[GradingResult]:
        while not pending[0].done():
            if connection.poll(_POLL_SECONDS):
                connection.send(read_rows(connection.recv()))
        return pending.popleft().result()

    pool = ProcessPoolExecutor(process_count, context, _initialize_worker, (worker, connection))
    try:
        # `connection` is closed before the pool joins its workers, so that none waits for rows.
        with pool, connection:
            for group in _group_jobs(jobs):
                pending.append(pool.submit(_grade_group, group))
                worker_connection.close()  # The first submission forks every worker.
                if len(pending) > 2 * process_count:
                    yield wait_for_group()
            while pending:
                yield wait_for_group()
    except (BrokenExecutor, EOFError, ConnectionError) as error:
        raise TracebenchError(
            "A grading process was killed. Completed grades are cached: run the command again."
        ) from error


def _grade_group(jobs: Sequence[GradingJob]) -> list[GradingResult]:
    return [_worker.grader_set.grade_job(job, _worker.read_rows) for job in jobs]


def _initialize_worker(worker: _Worker, parent_connection: Connection) -> None:
    """Make this worker ignore SIGINT, which the parent handles, and exit when the parent exits."""

    def exit_with_parent() -> None:
        if parent := parent_process():
            parent.join()
        os._exit(1)

    global _worker
    _worker = worker
    parent_connection.close()
    gc.freeze()  # Garbage collection would write to, and so copy, every page shared with the parent.
    gc.set_threshold(50_000)  # Parsing creates many objects and few cycles.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _group_jobs(jobs: Iterator[GradingJob]) -> Iterator[list[GradingJob]]:
    group: list[GradingJob] = []
    byte_count = 0
    for job in jobs:
        group.append(job)
        byte_count += sum(len(row.block) for row in job.rows or () if isinstance(row.block, bytes))
        byte_count += len(job.projection.phases) if job.projection else 0
        if len(group) == _MAX_GROUP_RUNS or byte_count > _MAX_GROUP_BYTES:
            yield group
            group = []
            byte_count = 0
    if group:
        yield group
