"""Reads the judge of a batch and its replies from the store."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from hashlib import sha256

import msgspec

from tracebench.errors import CorruptChainError
from tracebench.log.judge_records import JudgeHeader, JudgementHeader, JudgeReply
from tracebench.log.records import find_last_record
from tracebench.log.store import Chain, Store
lazy from tracebench.graders.judgements import Judgements, Trial, compute_text_digest, evaluate_trial


class JudgeLog:
    """The judge chains of `batch`. A reply is read only when a run of its scenario is graded."""

    def __init__(self, store: Store, batch: str) -> None:
        self._store = store
        selections = store.list_chains(JudgeHeader, batch)
        self.chains = store.list_chains(JudgementHeader, batch) if selections else []
        latest = selections[-1].header if selections else None
        self.judge = latest if latest and latest.digest else None
        self._chains_by_scenario: defaultdict[str | None, list[Chain[JudgementHeader]]] = defaultdict(list)
        for chain in self.chains:
            self._chains_by_scenario[chain.header.scenario].append(chain)
        self._judgements: dict[str, Judgements] = {}

    def compute_digest(self, scenario_id: str) -> bytes:
        """Return a digest of all that `get_judgements(scenario_id)` depends on."""
        heads = [chain.head for key in (None, scenario_id) for chain in self._chains_by_scenario[key]]
        return sha256(msgspec.json.encode([self.judge, heads])).digest()

    def get_judgements(self, scenario_id: str) -> Judgements | None:
        """Return the judgements of the answers to `scenario_id`, or None if the batch has no judge."""
        if self.judge is None or self.trial is None:
            return None
        if scenario_id not in self._judgements:
            self._judgements[scenario_id] = Judgements(self.judge, self.trial, self.read_replies(scenario_id))
        return self._judgements[scenario_id]

    @cached_property
    def trial(self) -> Trial | None:
        return evaluate_trial(self.judge, self.read_replies(None)) if self.judge else None

    def read_replies(self, scenario_id: str | None) -> dict[tuple[str, int], str]:
        """Return the replies for `scenario_id`, or for the planted answers if it is None, by key and vote.

        Merged stores may hold one judgement twice. The earliest applies, whatever it says.
        """
        replies: dict[tuple[str, int], str] = {}
        for chain in self._chains_by_scenario[scenario_id]:
            if (text := self._read_reply(chain).text) is not None:
                replies.setdefault((chain.header.key, chain.header.vote), text)
        return replies

    def select_chains(self, answers: Iterable[tuple[str, str]]) -> list[str]:
        """Return the ids of the chains that grade `answers`, which are pairs of a scenario id and an answer."""
        if self.judge is None:
            return []
        digests = {(scenario_id, compute_text_digest(answer)) for scenario_id, answer in answers}
        return [self._store.list_chains(JudgeHeader, self.judge.batch)[-1].id] + [
            chain.id
            for chain in self.chains
            if chain.header.scenario is None or (chain.header.scenario, chain.header.answer_digest) in digests
        ]

    def iter_replies(self) -> Iterator[JudgeReply]:
        """Yield the reply to every request for the batch, including failed requests and those of earlier judges."""
        return map(self._read_reply, self.chains)

    def _read_reply(self, chain: Chain[JudgementHeader]) -> JudgeReply:
        reply = None
        with suppress(CorruptChainError, msgspec.DecodeError):
            reply = find_last_record(self._store.read_events(chain.id), JudgeReply)
        return reply or JudgeReply(error="the chain is corrupt or was interrupted")
