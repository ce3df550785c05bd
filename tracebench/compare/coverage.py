"""Compares the runs of a batch with its plan: what is missing, and which arms were recorded together."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from tracebench.graders.grade import Grade
from tracebench.log.records import BatchHeader, LookRecord, find_last_record
from tracebench.log.store import Chain, Store
from tracebench.text import format_count


class Coverage(Struct):
    """What the stored plans of the compared batches say about their runs."""

    gaps: list[str] = []
    """One sentence for each missing part of a plan."""
    warnings: list[str] = []
    first_invocations: dict[tuple[str, str], int] = {}
    """By batch and arm: the index of the first invocation that planned the arm."""

    def add_batch(self, store: Store, batch: str, grades: Sequence[Grade]) -> None:
        """Add `batch` of `store`, whose runs have `grades`."""
        chains = store.list_chains(BatchHeader, batch)
        headers = [chain.header for chain in chains]
        self.gaps += _iter_gaps(batch, headers, grades, _read_stopped_arms(store, chains))
        if (bench_count := _count_benches(headers)) > 1:
            self.warnings.append(
                f"{batch} pools the runs of {bench_count} different benches, which were merged under one name."
            )
        for index, header in enumerate(headers):
            for arm in {run.arm for run in header.plan}:
                self.first_invocations.setdefault((batch, arm), index)


def _read_stopped_arms(store: Store, chains: Sequence[Chain[BatchHeader]]) -> set[str]:
    """Return the arms that `--until-verdict` stopped early."""
    events = (event for chain in chains if chain.header.until_verdict for event in store.read_events(chain.id))
    look = find_last_record(events, LookRecord)
    return set(look.stopped_arms if look else ())


def _iter_gaps(
    batch: str, headers: Sequence[BatchHeader], grades: Sequence[Grade], stopped_arms: set[str]
) -> Iterator[str]:
    planned = {
        (run.scenario, run.arm, run.repetition)
        for header in headers
        for run in header.plan
        if not (header.until_verdict and run.arm in stopped_arms)
    }
    if missing_shards := _find_missing_shards(headers):
        yield f"{batch} is unfinished: it holds {missing_shards[0]} of its {missing_shards[1]} shards."
    if missing := planned - {(run.scenario, run.arm, run.repetition) for run in grades}:
        yield f"{batch} is unfinished: it lacks {len(missing):,} of its {format_count(len(planned), 'planned run')}."


def _find_missing_shards(headers: Sequence[BatchHeader]) -> tuple[int, int] | None:
    """Return the number of present shards and the shard count of a sharded selection that is incomplete, or None."""
    indices_by_selection: dict[tuple[int, int | None], set[int]] = {}
    for header in headers:
        if header.shard:
            # A resumed shard has no count of its own.
            key = header.shard[1], header.selected_run_count
            if key[1] is None:
                key = next((other for other in indices_by_selection if other[0] == key[0]), key)
            indices_by_selection.setdefault(key, set()).add(header.shard[0])
    planned = {run for header in headers for run in header.plan}
    planned_by_shards = {run for header in headers if header.shard for run in header.plan}
    for (shard_count, run_count), indices in indices_by_selection.items():
        # Another invocation may have planned the runs of the missing shards. A format 1 header has no `run_count`.
        is_covered = len(planned) >= run_count if run_count else planned != planned_by_shards
        if len(indices) < shard_count and not is_covered:
            return len(indices), shard_count
    return None


def _count_benches(headers: Sequence[BatchHeader]) -> int:
    """Return the number of benches in `headers`, without those that another one extends by further arms."""
    benches = {header.bench_digest: header for header in headers if header.bench_digest}.values()
    return sum(not any(other.adds_arms_to(header) for other in benches) for header in benches)
