"""The main file holds each sealed run, output files are replaced atomically, and durations are monotonic."""

import os
import resource
import shutil
import sqlite3
import stat
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from tests.graders.runs import RunBuilder
from tests.recording import create_shell_arm, record_arm
from tracebench.errors import StoreError
from tracebench.log import database
from tracebench.log.atomic import write_atomically
from tracebench.log.store import Store
from tracebench.log.verify import verify_store
from tracebench.log.writer import ChainWriter


def write_run(store):
    with ChainWriter(store) as writer:
        for event in RunBuilder().add_answer("heron").build_events():
            writer(event)


def count_runs_in_copy(store, name):
    with Store(shutil.copy(store.path, store.path.with_name(name))) as copy:
        assert not verify_store(copy).problems
        return len(copy.list_chain_ids())


def test_main_file_alone_holds_each_sealed_run(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_CHECKPOINT_TIMEOUT_SECONDS", 0)
    with Store(tmp_path / "a.db", create=True) as store, Store(store.path) as reader:
        write_run(store)
        assert count_runs_in_copy(store, "1.db") == 1
        with reader.transaction(write=False):
            reader.list_chain_ids()
            write_run(store)
        store.add_chain(RunBuilder().build_events())
        assert count_runs_in_copy(store, "2.db") == 3


@pytest.mark.parametrize(("file_system", "mode"), [("ext4", "wal"), ("nfs4", "delete"), ("fuse.sshfs", "delete")])
def test_journal_mode_suits_file_system(tmp_path, monkeypatch, file_system, mode):
    with Store(tmp_path / "existing.db", create=True) as store:
        write_run(store)
    mounts = [
        SimpleNamespace(mountpoint=str(tmp_path), fstype=file_system),
        SimpleNamespace(mountpoint="/", fstype="nfs"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    for name, run_count in (("new.db", 1), ("existing.db", 2)):
        with Store(tmp_path / name, create=True) as store:
            write_run(store)
            assert (store.db.query("pragma journal_mode"), len(store.list_chain_ids())) == ([(mode,)], run_count)


def test_wal_store_in_use_on_network_file_system_is_an_error(tmp_path, monkeypatch):
    Store(tmp_path / "a.db", create=True).db.close()
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [SimpleNamespace(mountpoint="/", fstype="cifs")])
    with closing(sqlite3.connect(tmp_path / "a.db")) as other:
        other.execute("select * from chains").fetchall()
        with pytest.raises(StoreError, match="network file system"):
            Store(tmp_path / "a.db")


def test_failed_write_keeps_previous_file(tmp_path):
    path = tmp_path / "report.html"
    path.write_bytes(b"published")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"report\.html"):
            write_atomically(path, bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"published")


def test_replacement_keeps_links_modes_and_pipes(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    write_atomically(tmp_path / "link", b"new")
    assert ((tmp_path / "file").read_bytes(), stat.S_IMODE((tmp_path / "file").stat().st_mode)) == (b"new", 0o600)
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb", 0) as reader, open(write_fd, "wb"):
        write_atomically(tmp_path / f"/dev/fd/{write_fd}", b"new")
        assert reader.read(3) == b"new"


@pytest.mark.parametrize("step_seconds", [3600, -3600])
def test_wall_clock_step_changes_no_duration(tmp_path, monkeypatch, step_seconds):
    get_wall_time_ns = time.time_ns

    def step_clock(event):
        if event.kind == "prompt":
            monkeypatch.setattr(time, "time_ns", lambda: get_wall_time_ns() + step_seconds * 10**9)

    run = record_arm(tmp_path, create_shell_arm("sleep 0.05; echo done"), sink=step_clock)
    monkeypatch.undo()
    assert 50 <= run.continuation.duration_ms < 600_000
    assert abs(run[-1].time / 1e6 - time.time()) < 600
