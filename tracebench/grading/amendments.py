"""The inputs of a grade other than the run's events: scenario edits, revalidations, judgements and other attempts."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Self

import msgspec

from tracebench.errors import CorruptChainError
from tracebench.graders.edits import Rubric, read_rubric
from tracebench.grading.fingerprint import code_digest
from tracebench.grading.judge_log import JudgeLog
from tracebench.log.events import Event
from tracebench.log.records import EditHeader, RevalidationHeader, RunHeader, Seal, find_last_record
from tracebench.log.store import Chain, Store

RunChain = Chain[RunHeader]

READ_ERRORS = (CorruptChainError, msgspec.DecodeError, UnicodeError, RecursionError)
_PLANNED_TIERS = ("live", "rehearsal", "playback", "simulated")


class Amendments(msgspec.Struct):
    """The judgements, scenario edits and revalidations of a batch, oldest first."""

    judge_log: JudgeLog
    edits: dict[str, list[Rubric]] = {}
    """Keyed by scenario id."""
    revalidations: dict[str, list[Chain[RevalidationHeader]]] = {}
    """Keyed by run id."""
    notes: list[str] = []

    @classmethod
    def from_store(cls, store: Store, batch: str) -> Self:
        amendments = cls(JudgeLog(store, batch))
        for edit in store.list_chains(EditHeader):
            try:
                if edit.header.batch in (None, batch):
                    amendments.edits.setdefault(edit.header.scenario, []).append(
                        read_rubric(store.read_events(edit.id))
                    )
            except READ_ERRORS as error:
                amendments.notes.append(f'Ignored a corrupt edit of scenario "{edit.header.scenario}": {error}.')
        for revalidation in store.list_chains(RevalidationHeader, batch):
            amendments.revalidations.setdefault(revalidation.header.run, []).append(revalidation)
        return amendments

    def read_revalidations(self, store: Store, run_id: str) -> list[list[Event]]:
        """Return the events of each revalidation of `run_id`. Corrupt ones are skipped, so a new one fixes the run."""
        event_lists = []
        for chain in self.revalidations.get(run_id, ()):
            with suppress(CorruptChainError):
                event_lists.append(store.read_events(chain.id))
        return event_lists

    def compute_cache_keys(self, runs: Sequence[RunChain], replaced_ids: set[str], graders: object) -> dict[str, bytes]:
        """Return a digest of every input of the grade of each of `runs`, by run id.

        `graders` is an encodable value that identifies the custom graders.
        """
        encode = msgspec.msgpack.Encoder(order="sorted").encode
        edit_digests = {scenario: sha256(encode(rubrics)).digest() for scenario, rubrics in self.edits.items()}
        if self.judge_log.judge:
            for scenario in {run.header.scenario for run in runs}:
                edit_digests[scenario] = edit_digests.get(scenario, b"") + self.judge_log.compute_digest(scenario)
        encoded_graders = encode(graders)
        keys = {}
        for run in runs:
            grading_inputs = code_digest(run.header.client), encoded_graders, edit_digests.get(run.header.scenario)
            revalidations = [chain.head for chain in self.revalidations.get(run.id, ())]
            keys[run.id] = sha256(encode((run.head, grading_inputs, revalidations, run.id in replaced_ids))).digest()[
                :16
            ]
        return keys


def find_replaced_runs(store: Store, runs: Sequence[RunChain]) -> set[str]:
    """Return the ids of the `runs` that a later attempt replaces, or that duplicate a capture or a planned run.

    Duplicates result from merging stores.
    """
    replaced_ids = {run_id for run in runs for run_id in run.header.replaces}
    runs_by_identity = defaultdict(list)
    for run in runs:
        header = run.header
        identity = header.repetition if header.tier in _PLANNED_TIERS else header.capture_digest
        if identity is not None and run.id not in replaced_ids:
            runs_by_identity[header.tier, header.scenario, header.arm, identity].append(run)
    for duplicates in runs_by_identity.values():
        if len(duplicates) > 1:
            # Keep the first complete run. Selecting by outcome would bias the result in favor of the arm.
            retained = next((run for run in duplicates if _is_complete(store, run)), duplicates[0])
            replaced_ids.update(run.id for run in duplicates if run is not retained)
    return replaced_ids


def _is_complete(store: Store, run: RunChain) -> bool:
    try:
        seal = find_last_record(store.read_events(run.id)[-1:], Seal)
    except READ_ERRORS:
        return False
    return seal is not None and seal.ending not in ("interrupted", "infrastructure")
