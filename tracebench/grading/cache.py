"""The grade cache. Reading a batch updates its grading first, and replays only the runs whose cache key changed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256

import msgspec

from tracebench.errors import CorruptChainError, TracebenchError
from tracebench.graders.calls import CallRows, ProfileRows
from tracebench.graders.grade import Grade, Grader
from tracebench.grading.amendments import READ_ERRORS, Amendments, RunChain, find_replaced_runs
from tracebench.grading.custom import GraderSource, load_graders
from tracebench.grading.stages import attach_stages
from tracebench.log.events import get_timestamp
from tracebench.log.gradings import Column, GradeRow, Grading, GradingStore, Member
from tracebench.log.records import ComparisonSettings, RunHeader, decode_records
from tracebench.log.store import Store
from tracebench.text import format_count
lazy from tracebench.graders.replay import Replay, replay_events
lazy from tracebench.grading.job import GraderSet, JobFactory
lazy from tracebench.grading.pool import grade_jobs
lazy from tracebench.log.projections import ProjectionStore


class GradedBatch(msgspec.Struct):
    """One grading of a batch. Grades are read from `store` on demand, oldest run first, so it must stay open."""

    store: Store
    grading: Grading
    members: list[Member]
    replayed_count: int = 0
    """The number of cache misses."""
    stale_count: int = 0
    """The number of outdated grades that cannot be recomputed without a missing custom grader."""
    notes: list[str] = []
    """Messages for stderr."""

    def iter_grades(self) -> Iterator[Grade]:
        grades = (grade for _, grade in _decode_column(self.store, self.members, "grade", Grade))
        return attach_stages(self.store, self.grading.batch, grades)

    def iter_call_rows(self) -> Iterator[tuple[str, CallRows]]:
        """Yield the id and the call rows of each run."""
        return _decode_column(self.store, self.members, "calls", CallRows)

    def iter_profile_rows(self) -> Iterator[tuple[str, ProfileRows]]:
        return _decode_column(self.store, self.members, "calls", ProfileRows)


def _decode_column[T](
    store: Store, members: Sequence[Member], column: Column, schema: type[T]
) -> Iterator[tuple[str, T]]:
    gradings = GradingStore(store)
    decode = msgspec.json.Decoder(schema).decode
    try:
        for run_id, data in gradings.read_column(members, column):
            yield run_id, decode(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise gradings.create_corruption_error(error) from error


class GradingPass:
    """Grades `batch` with the custom `graders`, and without those named in `drop`.

    If the batch needs a custom grader that is in neither, a `strict` pass raises TracebenchError. Any other pass
    returns the stored grades with a note.
    """

    def __init__(
        self, store: Store, batch: str, graders: Sequence[Grader], *, drop: Iterable[str] = (), strict: bool = False
    ) -> None:
        self.store = store
        self.batch = batch
        self.amendments = Amendments.from_store(store, batch)
        self._strict = strict
        self._gradings = GradingStore(store)
        self.last_grading = self._gradings.get_latest_grading(batch)
        self._graders, self._dropped_names = self._select_graders(graders, set(drop))
        self._grader_digests = {grader.name: grader.digest for grader in self._graders}
        self._missing_names: set[str] = set()
        self._add_missing_graders(grader.name for grader in self._graders if grader.function is None)

    def grade_batch(
        self, *, force: bool = False, cause: str = "", memory_cache: dict[bytes, GradeRow] | None = None
    ) -> GradedBatch:
        """Return the current grading, and store it with `cause` if it is new. `force` regrades from raw events.

        `memory_cache` maps cache keys to the grades that a read-only store cannot save. Reuse it between passes.
        """
        if memory_cache is None:
            memory_cache = {}
        chains = self.store.list_chains(RunHeader, self.batch)
        runs = [run for run in chains if not run.is_recording]
        replaced_ids = find_replaced_runs(self.store, runs)
        keys = self._compute_keys(runs, replaced_ids)
        grading = Grading(
            batch=self.batch,
            time=get_timestamp(),
            fingerprint=sha256(b"".join(keys.values())).hexdigest(),
            runs=len(runs),
            cause=cause or self._describe_cause(len(runs), force),
            graders=self._grader_digests,
            dropped=self._dropped_names,
        )
        result = GradedBatch(self.store, grading, [], notes=list(self.amendments.notes))
        if recording_count := len(chains) - len(runs):
            result.notes.append(f"Excluded {format_count(recording_count, 'run')} still being recorded.")
        if self.last_grading and self.last_grading.fingerprint == grading.fingerprint and not force:
            result.grading = self.last_grading
            result.members = self._gradings.list_members(self.last_grading)
            return result

        members = {} if force else self._gradings.find_cached_grades(keys)
        members |= {run_id: memory_cache[key] for run_id, key in keys.items() if key in memory_cache}
        stale: dict[str, Member] = {}
        if self.last_grading and self._missing_names and not force:
            last_members = self._gradings.map_members(self.last_grading)
            stale = {run_id: row for run_id, row in last_members.items() if run_id in keys and run_id not in members}
            members |= stale
        ungraded_runs = [run for run in runs if run.id not in members]
        members.update(self._grade_and_cache(ungraded_runs, keys, replaced_ids, memory_cache, force=force))
        result.members = [members[run.id] for run in runs]
        result.replayed_count = len(ungraded_runs)
        if self._missing_names and (stale or ungraded_runs):
            result.stale_count = len(stale)
            result.notes.append(self._describe_missing_graders(len(stale)))
        elif runs and self.store.writable:
            self.last_grading = self._gradings.add_grading(grading, result.members, allow_duplicate=force)
            result.grading = self.last_grading
        return result

    def grade_runs(self, runs: Sequence[RunChain]) -> list[Grade]:
        """Return the grades of `runs`, and cache those that were not cached. No grading is added to the history."""
        replaced_ids = find_replaced_runs(self.store, runs)
        keys = self._compute_keys(runs, replaced_ids)
        members = self._gradings.find_cached_grades(keys)
        members.update(self._grade_and_cache([run for run in runs if run.id not in members], keys, replaced_ids, {}))
        return [grade for _, grade in _decode_column(self.store, [members[run.id] for run in runs], "grade", Grade)]

    def grade_run(self, run: RunChain, replay: Replay | None = None) -> tuple[Grade, list[str]]:
        """Return the grade of `run` and notes for stderr. `Grade.replaced` is taken from the last grading.

        A `replay` of the run proves that its chain is intact, so a stored grade with a current key is then reused.
        """
        replaced = False
        if self.last_grading and (member := self._gradings.find_member(self.last_grading, run.id)):
            row_id, stored_key = member
            grade = next(GradedBatch(self.store, self.last_grading, [row_id]).iter_grades())
            replaced = grade.replaced
            is_current = stored_key == self._compute_keys([run], {run.id} if replaced else set())[run.id]
            if is_current and (replay or self._missing_names):
                return grade, []
            if self._missing_names:
                return grade, [self._describe_missing_graders(stale_count=1)]
        factory = JobFactory(self.store, self.amendments, force=replay is None, saves_projections=False)
        job = factory.create_job(run, replaced=replaced)
        result = GraderSet(self._graders, self._dropped_names).grade_job(job, self.store.read_rows, replay)
        _, grade = next(_decode_column(self.store, [result.row], "grade", Grade))
        return grade, self.amendments.notes

    def _select_graders(self, graders: Sequence[Grader], drop: set[str]) -> tuple[list[Grader], list[str]]:
        """Apply `graders` and `drop` to the last grading. Return the graders to run and the dropped names, sorted."""
        last_digests = self.last_grading.graders if self.last_grading else {}
        last_dropped = set(self.last_grading.dropped if self.last_grading else ())
        if conflicting := drop.intersection(grader.name for grader in graders):
            raise TracebenchError(
                f'--drop-grader: cannot drop "{min(conflicting)}", because it is installed or passed with --graders.'
            )
        if unknown := drop - last_digests.keys() - last_dropped:
            _require_graders_in_runs(self.store, self.batch, unknown)
        by_name = {name: Grader(name, None, digest) for name, digest in last_digests.items()}
        by_name |= {grader.name: grader for grader in graders}
        dropped = (last_dropped - by_name.keys()) | drop
        return [by_name[name] for name in sorted(by_name) if name not in dropped], sorted(dropped)

    def _compute_keys(self, runs: Sequence[RunChain], replaced_ids: set[str]) -> dict[str, bytes]:
        return self.amendments.compute_cache_keys(runs, replaced_ids, (self._grader_digests, self._dropped_names))

    def _grade_and_cache(
        self,
        runs: Sequence[RunChain],
        keys: dict[str, bytes],
        replaced_ids: set[str],
        memory_cache: dict[bytes, GradeRow],
        *,
        force: bool = False,
    ) -> Iterator[tuple[str, Member]]:
        """Grade `runs` and yield each id with its member. A grade with a missing custom grader is never cached."""
        if not runs:  # Avoids the import of the parsers.
            return
        projections = ProjectionStore(self.store)
        saves_projections = self.store.writable and projections.exists
        factory = JobFactory(self.store, self.amendments, force=force, saves_projections=saves_projections)
        jobs = (factory.create_job(run, keys[run.id], run.id in replaced_ids) for run in runs)
        for results in grade_jobs(jobs, len(runs), GraderSet(self._graders, self._dropped_names), self.store.read_rows):
            if saves_projections and (updates := [item for result in results for item in result.projection_updates]):
                projections.save_rows(updates)
            self._add_missing_graders(name for result in results for name in result.missing_names)
            rows_to_save = []
            for row, missing_names, _ in results:
                if missing_names:
                    yield row.run, row
                elif self.store.writable:
                    rows_to_save.append(row)
                else:
                    memory_cache[row.key] = row
                    yield row.run, row
            if rows_to_save:
                yield from zip((row.run for row in rows_to_save), self._gradings.save_grades(rows_to_save), strict=True)

    def _describe_cause(self, run_count: int, force: bool) -> str:
        if self.last_grading is None or self.last_grading.runs != run_count:
            return "new runs"
        if self.last_grading.graders != self._grader_digests:
            return "custom graders changed"
        return "forced" if force else "code or merged edits changed"

    def _add_missing_graders(self, names: Iterable[str]) -> None:
        """Register `names` as required but not loaded. A strict pass raises TracebenchError if there are any."""
        self._missing_names.update(names)
        if self._strict and self._missing_names:
            raise TracebenchError(
                f'Batch "{self.batch}" needs custom graders that are not loaded: '
                f"{', '.join(sorted(self._missing_names))}. Without them a failed run could pass. Load them with "
                "--graders FILE.py, or remove one with --drop-grader NAME."
            )

    def _describe_missing_graders(self, stale_count: int) -> str:
        message = f"Grading needs custom graders ({', '.join(sorted(self._missing_names))}): load them with --graders."
        if stale_count:
            return f"Showing the last, outdated grade of {format_count(stale_count, 'run')}. {message}"
        return message


def _require_graders_in_runs(store: Store, batch: str, names: set[str]) -> None:
    """Raise unless each of `names` is recorded in a run of `batch`, as a bench's graders are before any grading."""
    for run in store.list_chains(RunHeader, batch):
        with suppress(*READ_ERRORS):
            for settings in decode_records(store.read_events(run.id), ComparisonSettings):
                names = names.difference(settings.graders)
        if not names:
            return
    raise TracebenchError(f'--drop-grader: batch "{batch}" has no custom grader "{min(names)}".')


def load_grading(
    store: Store, batch: str | None = None, grading: int | None = None, graders: Iterable[GraderSource] = ()
) -> GradedBatch:
    """Return the stored grading with the number `grading`, or by default the current grading of `batch`."""
    if grading is not None:
        gradings = GradingStore(store)
        stored = gradings.get_grading(grading)
        if batch not in (None, stored.batch):
            raise TracebenchError(f'{store.path}: grading {grading} is of batch "{stored.batch}", not of "{batch}".')
        return GradedBatch(store, stored, gradings.list_members(stored))
    grading_pass = GradingPass(store, store.resolve_batch(batch), load_graders(graders))
    result = grading_pass.grade_batch()
    if result.stale_count and (last_grading := grading_pass.last_grading):
        raise TracebenchError(
            f'Batch "{grading_pass.batch}" has outdated grades, and regrading needs its custom graders '
            f"({', '.join(last_grading.graders)}). Load them with --graders, or read the last grading with "
            f"--grading {last_grading.number}."
        )
    return result


def load_batch_gradings(
    store: Store,
    batches: Sequence[str] = (),
    grading: int | None = None,
    graders: Sequence[GraderSource] = (),
    on_note: Callable[[str], None] = lambda _: None,
) -> list[GradedBatch]:
    """Return `load_grading` of each of `batches`, by default the latest batch, and pass their notes to `on_note`."""
    names: list[str | None] = list(dict.fromkeys(batches)) or [None]
    results = [load_grading(store, batch, grading, graders) for batch in names]
    for result in results:
        for note in result.notes:
            on_note(note)
    return results


def load_grade(
    store: Store, run_id: str, grading: int | None = None, graders: Iterable[GraderSource] = ()
) -> tuple[Grade, list[str]]:
    """Return the grade of the run with the id or prefix `run_id`, and notes for stderr.

    `grading` selects a stored grading. No other run is read, and nothing is written.
    """
    run = store.get_run(run_id)
    if grading is None:
        return GradingPass(store, run.header.batch, load_graders(graders)).grade_run(run)
    gradings = GradingStore(store)
    stored = gradings.get_grading(grading)
    member = gradings.find_member(stored, run.id)
    if member is None:
        raise TracebenchError(f"{store.path}: run {run.id} is not in grading {grading}.")
    row_id, _ = member
    return next(GradedBatch(store, stored, [row_id]).iter_grades()), []


def replay_run(store: Store, run_id: str) -> Replay:
    """Return the replay of the run with the id or prefix `run_id`, with its scenario edits and revalidations."""
    run = store.get_run(run_id)
    amendments = Amendments.from_store(store, run.header.batch)
    edits = amendments.edits.get(run.header.scenario, ())
    try:
        replay = replay_events(run.id, store.read_events(run.id), edits, amendments.read_revalidations(store, run.id))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise CorruptChainError(f"run {run.id}: cannot decode its harness records: {error}") from error
    replay.judgements = amendments.judge_log.get_judgements(run.header.scenario)
    return replay
