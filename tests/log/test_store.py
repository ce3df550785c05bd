import os
import resource
import sqlite3
import stat
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.log.chains import create_line_event, create_run_events
from tests.support import ROOT
from tracebench.errors import ChainTooLargeError, CorruptChainError, StoreError, TracebenchError
from tracebench.log import chain, database, migrations, writer
from tracebench.log.events import Event
from tracebench.log.records import RunHeader, Seal, find_last_record
from tracebench.log.store import Store
from tracebench.log.verify import verify_store
from tracebench.log.writer import ChainWriter

any_event = st.builds(
    Event,
    time=st.integers(0, 2**62),
    source=st.sampled_from(["client", "hook"]),
    kind=st.sampled_from(["stdout", "stderr"]),
    data=st.binary(max_size=200),
    phase=st.sampled_from([None, "setup"]),
    turn=st.sampled_from([None, 1]),
    origin=st.sampled_from(["", "é"]),
    masked=st.booleans(),
)


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "traces.db", create=True) as opened:
        yield opened


@given(st.lists(st.lists(any_event, min_size=1), min_size=1))
def test_events_round_trip_from_every_row_prefix(flushes):
    packer, rows, written = chain.RowPacker("c"), [], []
    for events in flushes:
        rows += packer.pack_events(events)
        written += events
        assert chain.unpack_rows(rows) == written


def test_50_mb_line_round_trips(store):
    events = create_run_events(lines=[b"x" * 50_000_000, b"\xff\x00 not UTF-8\n"])
    assert store.read_events(store.add_chain(events)) == events


def test_store_file_is_private_and_in_wal_mode(store):
    store.add_chain(create_run_events())
    assert {stat.S_IMODE(path.stat().st_mode) for path in store.path.parent.glob("traces.db*")} == {0o600}
    assert store.db.query("pragma journal_mode") == [("wal",)]
    assert len(migrations.MIGRATIONS) == database.FORMAT_VERSION


@pytest.mark.parametrize(
    "sql",
    ["update events set time = 0", "delete from events", "insert or replace into events select * from events"],
)
def test_events_cannot_be_rewritten(store, sql):
    store.add_chain(create_run_events())
    with closing(sqlite3.connect(store.path)) as other, pytest.raises(sqlite3.IntegrityError, match="append-only"):
        other.execute(sql)


def create_foreign_database(path):
    with closing(sqlite3.connect(path)) as other:
        other.execute("create table events (x)")


def create_newer_store(path):
    with Store(path, create=True) as store:
        store.db.query("pragma user_version = 99")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("just some notes, long enough to have a header\n" * 9), "no SQLite database"),
        (lambda path: path.write_text("x"), "no SQLite database"),
        (create_foreign_database, "another program's"),
        (create_newer_store, "newer tracebench"),
    ],
)
def test_foreign_file_is_rejected_unmodified(tmp_path, make, message):
    path = tmp_path / "file"
    make(path)
    before = path.read_bytes(), path.stat().st_mode
    with pytest.raises(StoreError, match=message):
        Store(path, create=True)
    assert (path.read_bytes(), path.stat().st_mode) == before
    assert list(tmp_path.iterdir()) == [path]


def test_reading_does_not_create_store(tmp_path):
    with pytest.raises(StoreError, match="no store here yet"):
        Store(tmp_path / "absent.db")
    assert not list(tmp_path.iterdir())


def test_read_only_store_is_read_unmodified(tmp_path, monkeypatch):
    path, events = tmp_path / "traces.db", create_run_events()
    with Store(path, create=True) as store:
        run = store.add_chain(events)
    monkeypatch.setattr(os, "access", lambda *_: False)  # Mode bits do not bind root.
    with Store(path) as store:
        assert store.read_events(run) == events
        assert list(tmp_path.iterdir()) == [path]
        with pytest.raises(StoreError, match="read-only"):
            store.add_chain(events)


def test_read_only_option_rejects_writes_and_sees_other_commits(store):
    with Store(store.path, read_only=True) as reader:
        version = reader.data_version
        store.add_chain(create_run_events())
        assert reader.data_version != version
        assert not reader.writable
        with pytest.raises(StoreError, match="read-only"):
            reader.add_chain(create_run_events())


def test_concurrent_processes_share_new_store(tmp_path):
    program = (
        "import sys; from tests.log.chains import create_run_events; from tracebench.log.store import Store\n"
        "with Store(sys.argv[1], create=True) as store: [store.add_chain(create_run_events()) for _ in range(10)]"
    )
    path = tmp_path / "traces.db"
    writers = [subprocess.Popen([sys.executable, "-c", program, path], cwd=ROOT) for _ in range(4)]
    assert [process.wait() for process in writers] == [0] * 4
    with Store(path) as store:
        assert (len(store.list_chains(RunHeader)), verify_store(store).problems) == (40, [])


def test_get_run_accepts_unique_prefix(store):
    for name in ("abc1", "abd2"):
        store.add_chain(create_run_events(), name)
    assert store.get_run("ABC").id == "abc1"
    with pytest.raises(TracebenchError, match="2 run ids start"):
        store.get_run("ab")
    with pytest.raises(TracebenchError, match="no run id"):
        store.get_run("%")


def test_default_batch_is_most_recently_written(store):
    for batch in ("nightly", "older", "nightly"):
        store.add_chain(create_run_events(batch=batch))
    assert store.resolve_batch() == "nightly"
    with pytest.raises(TracebenchError, match='Did you mean "older"'):
        store.resolve_batch("oldr")


def test_writer_is_thread_safe_and_seals_as_interrupted_on_exception(store):
    with pytest.raises(KeyboardInterrupt), ChainWriter(store) as write:
        write(create_run_events()[0])
        threads = [
            threading.Thread(target=lambda: [write(create_line_event(b"x\n")) for _ in range(500)]) for _ in range(4)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        raise KeyboardInterrupt
    events = store.read_events(write.id)
    assert (len(events), find_last_record(events, Seal).ending) == (2002, "interrupted")
    assert store.get_run(write.id).head == write.head


def test_full_disk_is_reported_and_store_stays_valid(store):
    earlier_run = store.add_chain(create_run_events())
    store.db.query("pragma max_page_count = 40")
    with pytest.raises(StoreError, match="disk is full"), ChainWriter(store) as write:
        for event in create_run_events(lines=[os.urandom(2_000_000)]):
            write(event)
    assert verify_store(store).problems == []
    assert store.read_events(earlier_run)


def test_oversized_event_is_rejected_and_chain_can_be_sealed(store, monkeypatch):
    monkeypatch.setattr(writer, "MAX_CHAIN_BYTES", 200_000)
    header, *_, seal = create_run_events()
    with ChainWriter(store) as write:
        write(header)
        with pytest.raises(ChainTooLargeError):
            write(create_line_event(b"x" * 190_000))
        write(seal)
    assert store.read_events(write.id) == [header, seal]


def test_oversized_chain_is_not_added(store, monkeypatch):
    monkeypatch.setattr(chain, "MAX_CHAIN_EVENTS", 2)
    with pytest.raises(ChainTooLargeError):
        store.add_chain(create_run_events())
    assert store.list_chain_ids() == []


@pytest.mark.parametrize("declared", [100, 2 << 30])
def test_decompression_is_bounded_by_declared_size(declared):
    stream = zstandard.ZstdCompressor().compressobj()
    bomb = b"".join(stream.compress(bytes(1 << 20)) for _ in range(2048)) + stream.flush()
    row = chain.Row("c", 0, 0, "client", "stdout", None, None, "", 0, 1, declared, bomb, b"")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(CorruptChainError, match="cannot be read"):
        chain.unpack_rows([replace(row, digest=row.compute_digest(b""))])
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * peak


@pytest.mark.skipif(not psutil.LINUX, reason="elsewhere a process's start is not counted from the boot")
def test_run_is_still_recording_after_clock_step(store, monkeypatch):
    with ChainWriter(store, header=create_run_events()[0]) as write:
        moved = psutil.boot_time() + 5
        monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: moved)
        assert store.get_run(write.id).is_recording
