import json
import os
import sqlite3
import subprocess
import sys
import tracemalloc

import msgspec
import pytest

from tests.graders.runs import RunBuilder
from tests.grading.support import EGRET_SCENARIO, add_runs, list_outcomes
from tracebench import api
from tracebench.grading.cache import load_grading
from tracebench.grading.regrade import regrade_batch
from tracebench.log.chain import RowPacker
from tracebench.log.store import Store, get_process_identity
from tracebench.log.transfer import copy_chains


def test_output_is_identical_for_copy_of_store(store, invoke, cli):
    add_runs(store, "heron", "é no")
    with Store(cli.directory / "copy.db", create=True) as copy:
        copy_chains(store, copy, store.list_chain_ids())
    for options in ([], ["--json"]):
        assert invoke("grade", *options).stdout == cli("grade", "--force", "--store", "copy.db", *options).stdout


def test_replaced_attempts_and_merged_copies(store):
    first = store.add_chain(RunBuilder().add_init().build_events("infrastructure"))
    assert [grade.replaced for grade in api.grades(store)] == [False]
    store.add_chain(RunBuilder(replaces=[first]).add_answer("no").build_events())
    store.add_chain(RunBuilder().add_answer("heron").build_events())
    store.add_chain(RunBuilder(repetition=2).add_init().build_events("interrupted"))
    store.add_chain(RunBuilder(repetition=2).add_answer("heron").build_events())
    add_runs(store, "heron", "heron", capture_digest="same")
    add_runs(store, "heron", "heron")
    replaced = [grade.replaced for grade in api.grades(store)]
    assert replaced == [True, False, True, True, False, False, True, False, False]


def test_recording_run_is_excluded_and_abandoned_run_is_interrupted(store):
    for chain, writer in (("live", get_process_identity(os.getpid())), ("dead", "1@0")):
        store.append_rows(list(RowPacker(chain).pack_events(RunBuilder().add_init().build_events(None))), writer)
    result = load_grading(store)
    assert [(grade.run, grade.invalid_reason) for grade in result.iter_grades()] == [("dead", "interrupted")]
    assert result.notes == ["Excluded 1 run still being recorded."]


@pytest.mark.parametrize(
    "corrupting_sql",
    [
        "update events set block = x'00' where chain = ? and seq = 4",
        "update events set block = null where chain = ? and seq = 1",
        "delete from events where chain = ? and kind = 'seal'",
        "delete from events where chain = ?",
    ],
)
def test_corrupt_chain_invalidates_only_that_run(store, invoke, corrupting_sql):
    corrupt_id, _ = add_runs(store, "heron", "heron")
    with sqlite3.connect(store.path) as connection:
        connection.executescript("drop trigger events_no_update; drop trigger events_no_delete")
        connection.execute(corrupting_sql, [corrupt_id])
    assert list_outcomes(store) == ["invalid: infrastructure", "pass"]
    assert "corrupt" in invoke("show", corrupt_id).stdout


def test_force_rebuilds_corrupt_cache(store, invoke):
    add_runs(store, "heron")
    invoke("grade")
    store.db.query("update grades set grade = x'00'")
    assert "grade --force" in invoke("runs", exit_code=2).stderr
    invoke("grade", "--force")
    assert list_outcomes(store) == ["pass"]


def test_read_only_store_grades_in_memory(store, write_file, monkeypatch):
    add_runs(store, "heron", "egret")
    monkeypatch.setattr(os, "access", lambda *_: False)
    with Store(store.path) as read_only_store:
        assert list_outcomes(read_only_store) == ["pass", "fail"]
        assert [
            grade.outcome for grade in api.grade(read_only_store, scenarios=[write_file("s.json", EGRET_SCENARIO)])
        ] == ["fail", "pass"]
    assert store.db.query("select count(*) from grades") == [(0,)]


def test_pool_matches_single_process_and_memory_is_bounded(store, cli):
    peaks = []
    for _ in range(2):
        with store.db.transaction():
            for index in range(200):
                run = RunBuilder(watched=False).add_finished_tool_call(
                    "Read", {"file_path": "a"}, os.urandom(20_000).hex()
                )
                store.add_chain(run.add_answer("heron" if index % 2 else "").build_events())
        tracemalloc.start()
        result = regrade_batch(store, force=True, graders=[yield_no_checks])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 200 * 5_000
    forked = cli.json("grade", "--drop-grader", "yield_no_checks")
    assert forked == json.loads(msgspec.json.encode(list(result.iter_grades())))


def yield_no_checks(run):
    """A grader that is passed as a function keeps grading in one process. This one adds no check."""
    return []


def test_cached_grades_are_listed_without_heavy_imports(store):
    add_runs(store, "heron")
    load_grading(store)
    command = [sys.executable, "-X", "importtime", "-m", "tracebench", "runs", "--store", store.path]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert not {"tracebench.parsers", "regex", "duckdb", "jsonschema", "sqlite_utils", "importlib.metadata"} & {
        *imported
    }
