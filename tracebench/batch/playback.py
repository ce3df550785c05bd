"""Selects the stored runs that `run --playback` serves."""

from collections.abc import Collection

from msgspec import Struct

from tracebench.drivers.base import load_driver
from tracebench.errors import TracebenchError
from tracebench.grading.amendments import find_replaced_runs
from tracebench.log.records import ModelRecording, PlannedRun, RunBoundary, RunHeader, Seal, find_last_record
from tracebench.log.store import Chain, Store
from tracebench.suite.bench import Bench
from tracebench.text import format_count


class Recordings(Struct, kw_only=True):
    """The stored runs of `batch` that a playback serves."""

    batch: str
    chains: dict[PlannedRun, Chain[RunHeader]]
    skipped_count: int = 0
    """The number of selected runs in `batch` that did not finish or have no model traffic."""
    is_foreign: bool = False
    """Whether a run was recorded into another store, or into this one when it had another path."""


def find_recordings(store: Store | None, batch: str) -> Recordings:
    """Return the runs of `batch` that comparisons use. Raise an error if its tier has no model traffic."""
    if store is None:
        raise TracebenchError(f'--playback: no batch "{batch}": the store does not exist.')
    chains = store.list_chains(RunHeader, store.resolve_batch(batch))
    if tiers := {chain.header.tier for chain in chains} - {"live", "rehearsal"}:
        raise TracebenchError(f'--playback: batch "{batch}" has tier {min(tiers)}, expected live or rehearsal.')
    replaced_ids = find_replaced_runs(store, chains)
    chains_by_run = {
        PlannedRun(chain.header.scenario, chain.header.arm, chain.header.repetition): chain
        for chain in chains
        if chain.id not in replaced_ids
    }
    return Recordings(batch=batch, chains=chains_by_run)


def select_recordings(store: Store, recordings: Recordings, bench: Bench, runs: Collection[PlannedRun]) -> Recordings:
    """Return the `recordings` of `runs` that can be played back with `bench`. Raise an error if there is none."""
    selected = {run: chain for run, chain in recordings.chains.items() if run in runs}
    if not selected:
        arms = ", ".join(sorted({run.arm for run in recordings.chains}))
        raise TracebenchError(
            f'--playback: batch "{recordings.batch}" has no run with the arm and the scenario of a selected one. '
            f"Its arms are: {arms}."
        )
    for name, client in sorted({(run.arm, chain.header.client) for run, chain in selected.items()}):
        arm = bench.arms[name]
        if arm.client != client:
            raise TracebenchError(f'--playback: arm "{name}" has client = "{arm.client}", but {client} was recorded.')
        driver = load_driver(client)
        if not (driver.records_model(arm) and driver.dialect):
            raise TracebenchError(f'--playback: the model traffic of arm "{name}" does not pass the model proxy.')
    chains = {run: chain for run, chain in selected.items() if _is_playable(store, chain)}
    if not chains:
        raise TracebenchError(
            f'--playback: none of the {format_count(len(selected), "selected run")} of batch "{recordings.batch}" '
            "finished with its model traffic recorded."
        )
    return Recordings(
        batch=recordings.batch,
        chains=chains,
        skipped_count=len(selected) - len(chains),
        is_foreign=any(_is_foreign(store, chain) for chain in chains.values()),
    )


def _is_foreign(store: Store, chain: Chain[RunHeader]) -> bool:
    # Only the process that records a chain sets its `writer`, so a merged one has none.
    boundary = find_last_record(store.read_events(chain.id), RunBoundary) or RunBoundary()
    return chain.writer is None or boundary.store != str(store.path.resolve())


def _is_playable(store: Store, chain: Chain[RunHeader]) -> bool:
    events = store.read_events(chain.id)
    seal = find_last_record(events[-1:], Seal)
    has_traffic = find_last_record(events, ModelRecording) and any(event.kind == "response" for event in events)
    return bool(seal and seal.ending == "finished" and has_traffic)
