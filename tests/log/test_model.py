"""A stateful test of two stores against a dictionary each, under appends, crashes, reopening and merges."""

import sqlite3
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.log.chains import create_line_event, create_run_events
from tracebench.errors import StoreError
from tracebench.log.chain import RowPacker
from tracebench.log.records import RunHeader
from tracebench.log.store import Store
from tracebench.log.transfer import copy_chains
from tracebench.log.verify import verify_store

store_indexes = st.integers(0, 1)


class Stores(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.stores = [Store(Path(self.directory.name, f"{index}.db"), create=True) for index in (0, 1)]
        self.models = [{}, {}]
        self.open_chains = []
        self.chain_count = 0

    def _append_events(self, index, packer, events):
        self.stores[index].append_rows(list(packer.pack_events(events)))
        self.models[index][packer.chain_id] = self.models[index].get(packer.chain_id, []) + events

    @rule(index=store_indexes)
    def begin_chain(self, index):
        self.chain_count += 1
        self.open_chains.append((index, RowPacker(f"run-{self.chain_count}")))
        self._append_events(*self.open_chains[-1], create_run_events()[:1])

    @precondition(lambda self: self.open_chains)
    @rule(data=st.data(), lines=st.lists(st.binary(), min_size=1))
    def append_lines(self, data, lines):
        self._append_events(*data.draw(st.sampled_from(self.open_chains)), list(map(create_line_event, lines)))

    @precondition(lambda self: self.open_chains)
    @rule()
    def seal_chain(self):
        self._append_events(*self.open_chains.pop(0), create_run_events()[-1:])

    @precondition(lambda self: self.open_chains)
    @rule()
    def abort_transaction(self):
        index, packer = self.open_chains.pop()
        with pytest.raises(StoreError), self.stores[index].transaction():
            self.stores[index].append_rows(list(packer.pack_events([create_line_event(b"lost\n")])))
            raise sqlite3.OperationalError
        self.reopen_store(index)

    @rule(index=store_indexes)
    def reopen_store(self, index):
        self.stores[index].db.close()
        self.stores[index] = Store(self.stores[index].path)

    @rule(index=store_indexes)
    def merge_store(self, index):
        source, model = self.stores[1 - index], self.models[index]
        longer = {
            run: events for run, events in self.models[1 - index].items() if len(events) > len(model.get(run, []))
        }
        assert copy_chains(source, self.stores[index], source.list_chain_ids()) == len(longer)
        model |= longer

    @invariant()
    def assert_stores_match_models(self):
        for store, model in zip(self.stores, self.models, strict=True):
            assert {run.id: store.read_events(run.id) for run in store.list_chains(RunHeader)} == model
            verification = verify_store(store)
            assert verification.problems == []
            assert set(verification.unsealed) == {run for run, events in model.items() if events[-1].kind != "seal"}

    def teardown(self):
        for store in self.stores:
            store.db.close()
        self.directory.cleanup()


TestStores = Stores.TestCase
TestStores.settings = settings(settings.get_profile("seeded"), max_examples=20, stateful_step_count=25)
