import _thread
import csv
import io
import json
import re
import sys
import threading

import duckdb
import pytest

from tests.compare.stores import add_batch, add_run, invoke_cli
from tests.support import ROOT
from tracebench.compare import engine
from tracebench.compare.sql import VIEWS, export_parquet, query_batches
from tracebench.grading.cache import GradedBatch, load_batch_gradings
from tracebench.log.store import Store

SQL_DOCS = (ROOT / "docs" / "sql.md").read_text()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("sql") / "traces.db"
    with Store(path, create=True) as opened:
        add_run(opened, "earlier", "native", 1)
        add_batch(opened, "latest")
    return path


def query_rows(store, query, *options):
    return [list(row.values()) for row in json.loads(invoke_cli(store, "sql", query, "--json", *options).stdout)]


def test_documented_queries_return_expected_rows(store):
    assert [query_rows(store, query) for query in re.findall(r"```sql\n(.*?)```", SQL_DOCS, re.DOTALL)] == [
        [["storage", "native", 6, pytest.approx(1 / 3), 1035], ["storage", "notes", 6, 1, 535]],
        [["native", "canary:1", 4], ["native", "fact:engine", 4]],
        [["native", "Read", 18, 0, 0, 180], ["notes", "Read", 6, 0, 0, 60]],
        [["notes", "SessionStart", 6, 12, 12, 0]],
        [["notes", "notes", "search", 6, 2, 0]],
    ]


@pytest.mark.parametrize("view", VIEWS)
def test_every_column_is_documented(store, view):
    common, section = (
        re.search(rf"\n{start}.*?\n\n#", SQL_DOCS, re.DOTALL)[0] for start in ("## Views", f"### `{view}`")
    )
    assert [name for name, *_ in query_rows(store, f"describe {view}") if f"`{name}`" not in common + section] == []


def test_query_defaults_to_latest_batch(store):
    query = "select batch, count(*) from runs group by all order by all"
    assert query_rows(store, query) == [["latest", 12]]
    assert "--all-batches" in invoke_cli(store, "sql", query).stderr
    assert query_rows(store, query, "--batch", "earlier") == [["earlier", 1]]
    assert query_rows(store, query, "--all-batches") == [["earlier", 1], ["latest", 12]]


def test_unknown_stays_null(store):
    assert query_rows(store, "select count(*), count(api_duration_ms), sum(subagent_tokens) from phases") == [
        [12, 0, None]
    ]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ('select count(*) from "TOOL_CALLS"', [[24]]),
        ("select count(*) from query_table('hooks') join runs using (run)", [[6]]),
        ("select (select count(*) from tool_calls) - sum(tool_calls) from runs;", [[0]]),
        ("pivot (select arm, kind from tool_calls) on arm using count(*)", [["read", 18, 6]]),
        ("select count(*) from (show tables)", [[10]]),
        ("select 1 a, 2.5 a, timestamptz '2020-01-01 01:00:00+01:00'", [[1, 2.5, "2020-01-01 00:00:00+00"]]),
    ],
)
def test_views_resolve_in_every_query_form(store, query, expected):
    assert query_rows(store, query) == expected


def test_call_rows_are_not_loaded_for_query_without_call_views(store, monkeypatch):
    monkeypatch.setattr(GradedBatch, "iter_call_rows", lambda _: pytest.fail("the call rows were loaded"))
    with Store(store) as opened:
        result = query_batches(load_batch_gradings(opened), "select sum(tool_calls) as tool_calls from runs")
    assert result.rows == [(24,)]


@pytest.mark.parametrize(
    "query",
    [
        "delete from runs",
        "create table kept as from runs",
        "copy runs to '{directory}/out.csv'",
        "select 1; copy (select 1) to '{directory}/out.csv'",
        "explain analyze copy (select 1) to '{directory}/out.csv'",
        "export database '{directory}/out'",
        "attach '{directory}/out.db'",
        "from enable_logging(storage = 'file', storage_path = '{directory}/out.csv')",
        "from query('copy (select 1) to ''{directory}/out.csv''')",
        "set enable_external_access = true",
        "install '{directory}/secret.csv'",
        "load '{directory}/secret.csv'",
        "from '{directory}/secret.csv'",
        "from read_text('{directory}/secret.csv')",
        "from read_blob('file://{directory}/secret.csv')",
        "from glob('{directory}/*')",
    ],
)
def test_query_cannot_read_or_write_files(store, tmp_path, query):
    (tmp_path / "secret.csv").write_text("word\nswordfish\n")
    assert "swordfish" not in invoke_cli(store, "sql", query.format(directory=tmp_path), exit_code=2).output
    assert [path.name for path in tmp_path.iterdir()] == ["secret.csv"]


def test_extensions_and_external_access_are_disabled_and_locked(store):
    names = [
        "enable_external_access",
        "autoinstall_known_extensions",
        "autoload_known_extensions",
        "lock_configuration",
    ]
    query = "select " + ", ".join(f"current_setting('{name}')" for name in names)
    assert query_rows(store, query) == [[False, False, False, True]]


def test_csv_escapes_formulas_and_control_characters(store):
    query = (
        """select '=1+1' as "@a", ' +1', '-x', -1, 'a,"b"' || chr(10) || 'c', chr(27) || '[2J', null, chr(9) || 'x'"""
    )
    heading, row = csv.reader(io.StringIO(invoke_cli(store, "sql", query, "--format", "csv").stdout))
    assert heading[0] == "'@a"
    assert row == ["'=1+1", "' +1", "'-x", "-1", 'a,"b"\nc', "\\u001b[2J", "", "'\tx"]


@pytest.mark.parametrize("query", ["", "selct 1", "select nothing from runs", "select '\udcff'"])
def test_invalid_query_prints_error(store, query):
    assert "Error:" in invoke_cli(store, "sql", query, exit_code=2).stderr


def test_interrupt_during_query_raises_keyboard_interrupt():
    with pytest.raises(KeyboardInterrupt), engine.open_connection() as connection:
        threading.Timer(0.2, _thread.interrupt_main).start()
        connection.execute("select count(*) from range(100_000_000_000) where random() > 2").fetchall()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can open an unlinked file by path")
def test_temporary_view_uses_unlinked_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with (
        engine.open_connection() as connection,
        engine.create_temporary_view(connection, "rows", {"a": "int"}, [{"a": 1}, {"a": 2}]),
    ):
        assert connection.execute("select sum(a) from rows").fetchall() == [(3,)]
        assert list(tmp_path.iterdir()) == []


def test_parquet_export_is_filtered_by_run_and_deterministic(store, tmp_path):
    with Store(store) as opened:
        batches = load_batch_gradings(opened)
        run_ids = {run.run for run in batches[0].iter_grades() if run.arm == "notes"}
        first, second = (export_parquet(batches, tmp_path / name, run_ids) for name in ("it's", "again"))
    counts = {path.stem: duckdb.read_parquet(str(path)).count("*").fetchall()[0][0] for path in first}
    assert counts == {
        "runs": 6,
        "phases": 6,
        "checks": 12,
        "facts": 6,
        "tool_calls": 6,
        "hooks": 6,
        "mcp_calls": 12,
        "requests": 0,
        "request_parts": 0,
        "cache_breaks": 0,
    }
    assert [path.read_bytes() for path in first] == [path.read_bytes() for path in second]
