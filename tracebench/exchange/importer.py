"""Imports captures that were recorded elsewhere, each as one run."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import islice
from pathlib import Path

from msgspec import Struct

from tracebench.errors import TracebenchError
from tracebench.log.events import Event, create_event, get_timestamp
from tracebench.log.records import BatchHeader, ComparisonSettings, PlannedRun, RunHeader, RunSealed, Seal, Tier
from tracebench.log.store import Store
from tracebench.parsers.capture import Capture, read_capture, validate_separate_captures
from tracebench.parsers.discovery import read_captures
from tracebench.suite.bench import Arm
from tracebench.suite.events import create_header_events
from tracebench.suite.files import read_bytes
from tracebench.suite.scenario import Task

# Short transactions, so that a batch that records into the same store does not wait long for the write lock.
_CAPTURES_PER_TRANSACTION = 40
_BYTES_PER_TRANSACTION = 8 << 20


class ImportTarget:
    """The scenario and arm of a batch that runs are imported into, with the runs that it already has."""

    def __init__(self, store: Store, batch: str, task: Task, arm: str) -> None:
        if not batch.strip() or not arm.strip():
            raise TracebenchError("--batch and --arm must not be empty.")
        self.store, self.batch, self.task, self.arm = store, batch, task, arm
        self.runs: dict[str, RunHeader] = {}
        """The header of each run that no later run replaces, by run id."""
        self.captures: dict[str, str] = {}
        """The id of the run that holds each capture, by the first part of its digest."""
        self._last_repetition = 0
        self._seen_version: object = None
        self.refresh_runs()

    def refresh_runs(self) -> None:
        """Load the runs that other connections have added since the last call."""
        version = self.store.data_version
        if version == self._seen_version:
            return
        self._seen_version = version
        for run in self.store.list_chains(RunHeader, self.batch):
            if run.header.tier not in ("imported", "manual"):
                raise TracebenchError(f'The batch "{self.batch}" was recorded by `run`. Name another with --batch.')
            if (run.header.scenario, run.header.arm) == (self.task.scenario.id, self.arm):
                self.register_run(run.id, run.header)

    def register_run(self, run: str, header: RunHeader) -> None:
        for replaced in header.replaces:
            self.runs.pop(replaced, None)
        self.runs[run] = header
        self._last_repetition = max(self._last_repetition, header.repetition)
        if header.capture_digest:
            self.captures[header.capture_digest.split()[0]] = run

    def create_next_header(self, tier: Tier, client: str) -> RunHeader:
        scenario, repetition = self.task.scenario.id, self._last_repetition + 1
        return RunHeader(
            batch=self.batch, scenario=scenario, arm=self.arm, repetition=repetition, tier=tier, client=client
        )

    def create_header_events(self, header: RunHeader) -> list[Event]:
        return create_header_events(header, self.task, Arm(client=header.client), ComparisonSettings())

    def record_run_digests(self, runs: list[str], tier: Tier, earlier_runs: Sequence[str] = ()) -> None:
        """Append a batch chain with the final digests of `runs`, so that `verify` detects truncation or removal.

        `earlier_runs` are those that the same import has already recorded.
        """
        sealed = [RunSealed(run, self.store.get_run(run).head) for run in runs]
        header = BatchHeader(batch=self.batch, tier=tier)
        if len(earlier_runs) + len(runs) > 1:  # Runs that arrive one by one are not separate looks at the batch.
            first = self.store.get_run((earlier_runs or runs)[0]).header
            header.first_imported_run = PlannedRun(first.scenario, first.arm, first.repetition)
            header.repetitions = self._last_repetition
        self.store.add_chain(map(create_event, [header, *sealed, Seal()]))


class ImportedRun(Struct):
    """A capture, with the setup capture and the patch that were supplied for its run."""

    capture: Capture
    setup: Capture | None = None
    patch: bytes | None = None

    @property
    def parts(self) -> list[bytes]:
        """The content of each input file, starting with the continuation's capture."""
        captures = [self.capture, *filter(None, [self.setup])]
        parts = [
            data
            for capture in captures
            for data in (capture.stream, *(file for _, file in capture.session_files + capture.ancestor_files))
            if data
        ]
        return (parts or [b""]) + ([] if self.patch is None else [self.patch])

    def compute_digest(self) -> str:
        """Return one digest per part, joined by spaces. A BOM, CRLF and surrounding whitespace are ignored."""
        normalized = (part.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").strip() for part in self.parts)
        return " ".join(sha256(part).hexdigest()[:32] for part in normalized)

    def to_events(self) -> list[Event]:
        events = (self.setup.to_events("setup") if self.setup else []) + self.capture.to_events("continuation")
        return events if self.patch is None else [*events, create_patch_event(self.patch)]


def create_patch_event(patch: bytes) -> Event:
    return Event(get_timestamp(), "workspace", "patch", patch, "continuation", origin="continuation")


def read_imported_runs(
    paths: Iterable[Path],
    client: str | None,
    setup: Path | None,
    patch: Path | None,
    skipped: dict[Path, str] | None = None,
) -> Iterator[ImportedRun]:
    """Yield one run per capture in `paths`. Add each file that is part of none to `skipped`, with the reason."""
    captures = read_captures(paths, client, skipped)
    if setup is None and patch is None:
        yield from map(ImportedRun, captures)
        return
    capture, *others = islice(captures, 2)
    if others:
        raise TracebenchError("--setup and --patch belong to one run. Import each capture by itself, with its own.")
    setup_capture = read_capture(setup, capture.client) if setup else None
    if setup_capture:
        validate_separate_captures(setup_capture, capture)
    yield ImportedRun(capture, setup_capture, _read_patch(patch) if patch else None)


def import_captures(target: ImportTarget, imported_runs: Iterable[ImportedRun]) -> tuple[list[str], int]:
    """Add `imported_runs` to `target`. Return the ids of the new runs, and the number of duplicates."""
    added: list[str] = []
    duplicate_count = 0
    for group in _group_by_transaction(imported_runs):
        with target.store.transaction():
            target.refresh_runs()
            if new := [run for imported_run, digest in group if (run := _add_run(target, imported_run, digest))]:
                target.record_run_digests(new, "imported", added)
        added += new
        duplicate_count += len(group) - len(new)
    return added, duplicate_count


def _add_run(target: ImportTarget, imported_run: ImportedRun, digest: str) -> str | None:
    """Add `imported_run` to `target` and return its id, or return None if `digest` shows that it is a duplicate."""
    header = target.create_next_header("imported", imported_run.capture.client)
    header.capture_digest = digest
    if earlier := target.captures.get(digest.split()[0]):
        if set(digest.split()) <= set(str(target.runs[earlier].capture_digest).split()):
            return None
        # The same capture with additional evidence replaces the earlier run.
        header.replaces, header.repetition = [earlier], target.runs[earlier].repetition
    run = target.store.add_chain(
        [*target.create_header_events(header), *imported_run.to_events(), create_event(Seal())]
    )
    target.register_run(run, header)
    return run


def _group_by_transaction(imported_runs: Iterable[ImportedRun]) -> Iterator[list[tuple[ImportedRun, str]]]:
    group, size = [], 0
    for imported_run in imported_runs:
        group.append((imported_run, imported_run.compute_digest()))
        size += sum(map(len, imported_run.parts))
        if len(group) == _CAPTURES_PER_TRANSACTION or size > _BYTES_PER_TRANSACTION:
            yield group
            group, size = [], 0
    if group:
        yield group


def _read_patch(path: Path) -> bytes:
    patch = read_bytes(path).removeprefix(codecs.BOM_UTF8)
    headers = [line for line in patch.splitlines(keepends=True) if line.startswith(b"diff --git ")]
    if patch.strip() and not headers:
        raise TracebenchError(f'{path}: not a git patch in UTF-8: no line starts with "diff --git".')
    # Git never ends a header with CRLF, so such a file had all of its line endings converted.
    return patch.replace(b"\r\n", b"\n") if headers and headers[0].endswith(b"\r\n") else patch
