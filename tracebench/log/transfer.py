"""Merges and exports stores. Chains are copied row for row, so that their digests stay valid."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path

from tracebench.errors import CorruptChainError, StoreError
from tracebench.log.atomic import replace_atomically
from tracebench.log.chain import unpack_rows
from tracebench.log.gradings import GradingStore
from tracebench.log.records import BatchHeader, EditHeader, RevalidationHeader, RunHeader, RunSealed, decode_records
from tracebench.log.store import Chain, Store
from tracebench.log.verify import verify_store

_CHAINS_PER_TRANSACTION = 50


def copy_chains(source: Store, target: Store, chains: Iterable[str]) -> int:
    """Copy `chains` from `source` to `target`, and return how many were added or extended. It is idempotent."""
    changed_count = 0
    for group in batched(chains, _CHAINS_PER_TRANSACTION, strict=False):
        with target.db.transaction():
            changed_count += sum(_copy_chain(source, target, chain) for chain in group)
    return changed_count


def _copy_chain(source: Store, target: Store, chain: str) -> bool:
    source_rows, target_rows = source.read_rows(chain), target.read_rows(chain)
    common_count = min(len(source_rows), len(target_rows))
    if source_rows[:common_count] != target_rows[:common_count]:
        raise StoreError(f"{source.path}: chain {chain} differs from the one of that id in {target.path}.")
    if len(source_rows) == common_count:
        return False
    try:
        unpack_rows(source_rows)
    except CorruptChainError as error:
        raise CorruptChainError(f"{source.path}: {error}") from error
    target.append_rows(source_rows[common_count:])
    return True


def merge_stores(paths: Sequence[str | Path], open_target: Callable[[], Store]) -> Iterator[tuple[str | Path, int]]:
    """Copy the stores at `paths` into `open_target()`, and yield each path with its count of added chains.

    Every source is verified before the target is opened.
    """
    for path in paths:
        with Store(path) as source:
            if problems := verify_store(source).problems:
                raise StoreError(
                    f"{path}: damaged, so nothing was merged: {problems[0]}. Export its intact runs first."
                )
    target = open_target()
    for path in paths:
        with Store(path) as source:
            GradingStore(target).inherit_graders(GradingStore(source), source.list_batches())
            yield path, copy_chains(source, target, source.list_chain_ids())


def export_store(store: Store, runs: Sequence[Chain[RunHeader]], path: Path, other_chains: Sequence[str] = ()) -> None:
    """Write `runs` to a new store at `path`, with their edits and revalidations, and with the ids `other_chains`."""
    if path.exists():
        raise StoreError(f"{path}: already exists. Choose a new file, and combine the two with `tracebench merge`.")
    ids = {run.id for run in runs}
    batches = {run.header.batch for run in runs}
    edited = {(batch, run.header.scenario) for run in runs for batch in (None, run.header.batch)}
    chains = [*(run.id for run in runs), *other_chains]
    chains += [edit.id for edit in store.list_chains(EditHeader) if (edit.header.batch, edit.header.scenario) in edited]
    chains += [
        revalidation.id for revalidation in store.list_chains(RevalidationHeader) if revalidation.header.run in ids
    ]
    # A batch's chain lists all of its runs, so in a partial export `verify` would report the others as missing.
    chains += [
        batch.id
        for batch in store.list_chains(BatchHeader)
        if batch.header.batch in batches
        and all(sealed.run in ids for sealed in decode_records(store.read_events(batch.id), RunSealed))
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary_path, Store(temporary_path, create=True) as target:
        GradingStore(target).inherit_graders(GradingStore(store), sorted(batches))
        copy_chains(store, target, chains)
