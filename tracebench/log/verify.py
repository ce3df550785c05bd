"""Detects corruption: a modified, removed or reordered event, a truncated chain, or a missing run."""

from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Any

import msgspec

from tracebench.errors import StoreError
from tracebench.log.chain import unpack_rows
from tracebench.log.records import BatchHeader, RunHeader, RunSealed, decode_records
from tracebench.log.store import Chain, Store


class Verification(msgspec.Struct):
    chains: int
    events: int
    unsealed: list[str]
    """The chains that were interrupted or are still recording. They are not corrupt."""
    problems: list[str]
    digest: str
    """The digest of all chains."""
    batches: dict[str, str]
    """The digest of each batch's runs, which its reports cite."""


def compute_chains_digest(chains: Iterable[Chain[Any]]) -> str:
    """Return a digest of every event of `chains`. It is independent of their order and their store."""
    return _hash_heads((chain.id, chain.head) for chain in chains)


def _hash_heads(heads: Iterable[tuple[str, str]]) -> str:
    return sha256("".join(f"{chain} {head}\n" for chain, head in sorted(heads)).encode()).hexdigest()


def verify_store(store: Store) -> Verification:
    """Return the result of checking every chain of `store` against its digests, the index and its batch."""
    with store.db.transaction(write=False):
        problems = [f"SQLite: {line}" for (line,) in store.db.query("pragma quick_check") if line != "ok"]
        index = {
            chain: entry
            for chain, *entry in store.db.query("select id, kind, batch, time, header, sealed, head from chains")
        }
        heads: dict[str, str] = {}
        unsealed: list[str] = []
        event_count = 0
        for chain in sorted({*index, *store.list_chain_ids()}):
            try:
                rows = store.read_rows(chain)
                event_count += len(unpack_rows(rows))
                if chain not in index or not rows or index[chain][-1] != rows[-1].digest:
                    cause = "its last rows are missing" if chain in index else "it is missing from the index"
                    raise StoreError(f"chain {chain}: {cause}")
                if index[chain][:-1] != [*store.get_index_entry(rows[0]), rows[-1].kind == "seal"]:
                    raise StoreError(f"chain {chain}: its entry in the index was changed")
            except StoreError as error:
                problems.append(str(error))
                continue
            heads[chain] = rows[-1].digest.hex()
            if rows[-1].kind != "seal":
                unsealed.append(chain)
        batches = {}
        try:
            problems += _find_missing_runs(store, heads, set(index))
            batches = {
                batch: compute_chains_digest(store.list_chains(RunHeader, batch)) for batch in store.list_batches()
            }
        except StoreError as error:
            problems.append(str(error))
    return Verification(len(heads), event_count, unsealed, problems, _hash_heads(heads.items()), batches)


def _find_missing_runs(store: Store, heads: dict[str, str], indexed: set[str]) -> Iterator[str]:
    """Yield a message for each run that a batch lists and that is not in `indexed` or differs from `heads`."""
    for batch in store.list_chains(BatchHeader):
        if batch.id not in heads:
            continue
        for sealed in decode_records(store.read_events(batch.id), RunSealed):
            if sealed.run not in indexed:
                yield f'run {sealed.run} of batch "{batch.header.batch}" is missing'
            elif heads.get(sealed.run, sealed.digest) != sealed.digest:
                yield f'run {sealed.run} does not end as batch "{batch.header.batch}" recorded: it was cut or rewritten'
