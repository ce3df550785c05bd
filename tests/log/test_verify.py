import sqlite3
from contextlib import closing

import pytest

from tests.log.chains import add_batch
from tracebench.errors import CorruptChainError, StoreError
from tracebench.log.store import Store
from tracebench.log.transfer import export_store
from tracebench.log.verify import verify_store

R1 = "where chain = 'r1'"
TRUNCATE = f"delete from events {R1} and seq >= 3;"
CORRUPTIONS = {
    "changed bytes": (f"update events set block = cast(block || x'00' as blob) {R1} and seq = 2", "row 2 was changed"),
    "changed label": (f"update events set phase = 'setup' {R1} and seq = 1", "row 1 was changed"),
    "removed event": (f"delete from events {R1} and seq = 1", "row 1 is missing"),
    "reordered events": (
        f"update events set seq = -seq {R1} and seq in (1, 2); update events set seq = 3 + seq {R1} and seq < 0",
        "row 1 was changed or moved",
    ),
    "truncated chain": (TRUNCATE, "last rows are missing"),
    "truncated chain with updated index": (
        f"{TRUNCATE} update chains set sealed = 0, head = (select digest from events {R1} and seq = 2) where id = 'r1'",
        "cut or rewritten",
    ),
    "missing run": (f"delete from events {R1}; delete from chains where id = 'r1'", 'run r1 of batch "b" is missing'),
    "run hidden from the index": ("delete from chains where id = 'r1'", "missing from the index"),
    "run moved to another batch": ("update chains set batch = 'other' where id = 'r1'", "index was changed"),
}


def corrupt_store(path, sql):
    with closing(sqlite3.connect(path)) as other:
        other.executescript(f"drop trigger events_no_update; drop trigger events_no_delete; {sql}")


@pytest.fixture
def store(cli):
    with Store(cli.store, create=True) as opened:
        add_batch(opened, ["r1", "r2"])
        yield opened


@pytest.mark.parametrize(("sql", "message"), CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_each_kind_of_corruption_is_detected(store, sql, message):
    assert verify_store(store).problems == []
    corrupt_store(store.path, sql)
    assert message in "\n".join(verify_store(store).problems)


def test_corrupt_run_is_not_read_merged_or_verified(store, cli, tmp_path):
    assert cli("verify").stdout.startswith("OK: 14 events in 3 chains.")
    corrupt_store(store.path, CORRUPTIONS["changed bytes"][0])
    with pytest.raises(CorruptChainError):
        store.read_events("r1")
    assert "FAILED" in cli("verify", exit_code=1).stdout
    assert "nothing was merged" in cli("merge", store.path, "--store", tmp_path / "new.db", exit_code=2).stderr
    assert not (tmp_path / "new.db").exists()


def test_merge_preserves_digests_and_is_idempotent(store, cli, tmp_path):
    merged = tmp_path / "merged.db"
    assert "added 3 chains" in cli("merge", store.path, "--store", merged).stdout
    assert "added 0 chains" in cli("merge", store.path, "--store", merged).stdout
    assert cli.json("verify", "--store", merged) == cli.json("verify")


def test_export_store_omits_unselected_runs(store, tmp_path):
    export_store(store, [store.get_run("r2")], tmp_path / "smaller.db")
    with Store(tmp_path / "smaller.db") as smaller:
        assert (smaller.list_chain_ids(), smaller.read_events("r2")) == (["r2"], store.read_events("r2"))
        assert verify_store(smaller).problems == []
        assert verify_store(smaller).batches["b"] != verify_store(store).batches["b"]
    with pytest.raises(StoreError, match="already exists"):
        export_store(store, [store.get_run("r2")], store.path)
