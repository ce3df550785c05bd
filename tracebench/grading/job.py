"""Grades one run from its projection or its rows. A job holds no store, so it can be sent to another process."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import NamedTuple

from tracebench.errors import CorruptChainError, StoreError
from tracebench.graders.calls import CallRows, build_call_rows
from tracebench.graders.edits import Rubric
from tracebench.graders.evaluate import grade_replay, grade_unreadable_run
from tracebench.graders.grade import Grade, Grader
from tracebench.graders.judgements import Judgements
from tracebench.graders.provenance import find_fact_sources
from tracebench.graders.replay import Replay, build_replay, parse_events
from tracebench.grading.amendments import Amendments, RunChain
from tracebench.grading.projection import CachedCalls, compute_projection_key, decode_projection, encode_projection
from tracebench.log.chain import Row, unpack_rows
from tracebench.log.events import Event
from tracebench.log.gradings import GradeRow, encode_column
from tracebench.log.projections import ProjectionRow, ProjectionStore
from tracebench.log.store import Store

type RowReader = Callable[[str], list[Row]]
"""Returns the rows of the chain with the given id."""


class GradingJob(NamedTuple):
    run: RunChain
    key: bytes
    replaced: bool
    rows: list[Row] | None
    """None to grade from `projection`."""
    projection: ProjectionRow | None
    saves_projection: bool
    edits: Sequence[Rubric]
    revalidations: list[list[Event]]
    judgements: Judgements | None


class GradingResult(NamedTuple):
    row: GradeRow
    missing_names: list[str]
    """The custom graders that the run needs and that are not loaded."""
    projection_updates: list[tuple[str, bytes, ProjectionRow | None]]
    """The argument of `ProjectionStore.save_rows`: empty if the stored projection is current."""


class JobFactory:
    """Creates the jobs of a batch with `amendments`. With `force`, each is graded from its rows.

    `saves_projections` is whether the caller saves the `projection_updates` of their results.
    """

    def __init__(self, store: Store, amendments: Amendments, *, force: bool, saves_projections: bool) -> None:
        self._store = store
        self._amendments = amendments
        self._force = force
        self._saves_projections = saves_projections
        self._projections = ProjectionStore(store)

    def create_job(self, run: RunChain, key: bytes = b"", replaced: bool = False) -> GradingJob:
        projection = self._projections.read_row(run.id, compute_projection_key(run))
        rows = self._store.read_rows(run.id) if self._force or projection is None else None
        edits = self._amendments.edits.get(run.header.scenario, ())
        revalidations = self._amendments.read_revalidations(self._store, run.id)
        judgements = self._amendments.judge_log.get_judgements(run.header.scenario)
        return GradingJob(
            run, key, replaced, rows, projection, self._saves_projections, edits, revalidations, judgements
        )


class _EventLoader:
    """Returns the verified events of the run of `job`, which it reads on the first call."""

    def __init__(self, job: GradingJob, read_rows: RowReader) -> None:
        self._job = job
        self._read_rows = read_rows
        self._events: list[Event] | None = None
        self.error: Exception | None = None
        """Kept, since the grader that triggered it may catch it."""

    def __call__(self) -> list[Event]:
        if self._events is None:
            run = self._job.run
            try:
                rows = self._job.rows or self._read_rows(run.id)
                if not rows or rows[-1].digest != bytes.fromhex(run.head):
                    raise CorruptChainError(f"chain {run.id}: its last rows are missing")
                self._events = unpack_rows(rows)
            except Exception as error:
                self.error = error
                raise
        return self._events

    def __reduce__(self) -> tuple[object, ...]:
        """Let a grader copy or pickle its Replay: the copy has the events instead of the store."""
        return partial, (list, self())


class GraderSet(NamedTuple):
    """The custom graders of one grading pass, and the names of those that were dropped."""

    graders: Sequence[Grader]
    dropped: Sequence[str]

    def grade_job(self, job: GradingJob, read_rows: RowReader, replay: Replay | None = None) -> GradingResult:
        """Return the result of `job`. `read_rows` is called only if a grader needs events that `job` lacks.

        With the run's `replay`, only the grade is computed.
        """
        load_events = _EventLoader(job, read_rows)
        missing_names = self._list_missing_names(None)
        try:
            run, calls, projection = (replay, b"", job.projection) if replay else _replay_job(job, load_events)
            missing_names = self._list_missing_names(run)
            grade = self._grade_replay(run)
            if load_events.error:
                raise load_events.error
        except Exception as error:  # A failure invalidates only this run, unless the store itself failed.
            if isinstance(error, StoreError) and not isinstance(error, CorruptChainError):
                raise
            grade = grade_unreadable_run(job.run.id, job.run.header, job.run.sealed, error)
            calls, projection = encode_column(CallRows()), None
        grade.replaced = job.replaced
        updates = [] if projection is job.projection else [(job.run.id, compute_projection_key(job.run), projection)]
        return GradingResult(GradeRow(job.run.id, job.key, encode_column(grade), calls), missing_names, updates)

    def _grade_replay(self, run: Replay) -> Grade:
        graders = self._list_graders(run)
        if not graders:
            return grade_replay(run)
        with redirect_stdout(sys.stderr):  # stdout is reserved for the command's results.
            return grade_replay(run, graders)

    def _list_graders(self, run: Replay | None) -> list[Grader]:
        """Return the graders of this pass, and a placeholder for each other one that `run` was recorded with."""
        known_names = {*(grader.name for grader in self.graders), *self.dropped}
        recorded_names = run.terms.graders if run else ()
        return [*self.graders, *(Grader(name, None) for name in recorded_names if name not in known_names)]

    def _list_missing_names(self, run: Replay | None) -> list[str]:
        return [grader.name for grader in self._list_graders(run) if grader.function is None]


def _replay_job(job: GradingJob, load_events: _EventLoader) -> tuple[Replay, bytes, ProjectionRow | None]:
    """Return the replay of `job`, the `calls` column of its grade row, and its current projection."""
    decoded = decode_projection(job.projection, load_events) if job.projection and job.rows is None else None
    parsed, calls = decoded or (parse_events(load_events()), None)
    run = build_replay(job.run.id, parsed, load_events, job.edits, job.revalidations)
    run.judgements = job.judgements
    if calls and calls.canaries == run.scenario.canaries:
        return run, calls.data, job.projection
    calls = CachedCalls(run.scenario.canaries, encode_column(build_call_rows(run)))
    # An import is parsed about as fast as a projection is decoded, and a projection would double its size.
    if not job.saves_projection or run.wiring is None:
        return run, calls.data, None
    find_fact_sources(run, run.scenario.expected_facts)  # The projection keeps the results.
    return run, calls.data, encode_projection(parsed, calls, job.projection)
