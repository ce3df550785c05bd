"""The `compare` and `report` commands."""

import json
from pathlib import Path

import pytest

from tests.compare.stores import ANSWER, CANARY, PATH, PROMPT, RESULT, add_batch, add_run, invoke_cli
from tracebench.compare.build import build_report
from tracebench.errors import TracebenchError
from tracebench.log.events import create_event
from tracebench.log.records import BatchHeader, PlannedRun, Seal
from tracebench.log.store import Store
from tracebench.report.formats import FORMATS
from tracebench.report.output import get_report_directory, write_reports


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "traces.db"
    with Store(path, create=True) as opened:
        add_batch(opened, "old")
        add_batch(opened, "new", notes_tokens=800)
    return path


def compare_tokens(store, *options):
    comparisons = json.loads(invoke_cli(store, "compare", "--json", *options).stdout)["comparisons"]
    token_comparisons = (item for item in comparisons if item["metric"] == "total_tokens")
    return {(item["arm"], item["baseline"]): (item["difference"], item["verdict"]) for item in token_comparisons}


def test_compare_defaults_to_latest_batch(store):
    assert compare_tokens(store) == {("notes", "native"): (-200, "better")}
    assert compare_tokens(store, "--batch", "old", "--baseline", "notes") == {("native", "notes"): (500, "worse")}
    assert "Batch new (imported)" in invoke_cli(store, "compare", "--by", "scenario", "--all-metrics").stdout


@pytest.mark.parametrize("options", [("--batch", "old", "--batch", "new"), ("--baseline", "old")])
def test_compare_detects_regression_across_batches(store, options):
    assert compare_tokens(store, *options) == {
        ("native@new", "native@old"): (0, "equivalent"),
        ("notes@new", "notes@old"): (300, "worse"),
    }
    assert (
        "notes@new is worse"
        in invoke_cli(store, "compare", *options, "--fail-if", "notes:cost_usd worse", exit_code=1).stderr
    )


def test_report_contains_digest_from_verify(store):
    digest = json.loads(invoke_cli(store, "verify", "--json").stdout)["batches"]["new"]
    assert all(digest in invoke_cli(store, "report", "--format", name).stdout for name in FORMATS)


@pytest.mark.parametrize("format_name", FORMATS)
def test_report_omits_recorded_text_and_is_unchanged_by_regrade(store, format_name):
    first = invoke_cli(store, "report", "--format", format_name).stdout
    assert not [text for text in (PROMPT, ANSWER, PATH, RESULT, CANARY) if text in first]
    invoke_cli(store, "grade", "--force")
    assert invoke_cli(store, "report", "--format", format_name).stdout == first


def test_report_is_independent_of_hash_seed(store, cli):
    subprocess_output = cli("report", "--format", "json", "--store", store, env={"PYTHONHASHSEED": "7"}).stdout
    assert subprocess_output == invoke_cli(store, "report", "--format", "json").stdout


def test_failed_gate_exits_1_after_writing_report(store, tmp_path):
    output = tmp_path / "nested" / "results.xml"
    result = invoke_cli(store, "report", "-o", output, "--fail-if", "total_tokens>800", exit_code=1)
    assert output.read_text().startswith("<?xml") and "total_tokens of notes is 835" in result.stderr
    invoke_cli(store, "compare", "--fail-if", "worse", "--fail-if", "pass_rate<1")
    assert "cannot be evaluated" in invoke_cli(store, "compare", "--fail-if", "api_duration_ms>1", exit_code=1).stderr


def test_malformed_gate_is_rejected_before_opening_store(tmp_path):
    assert "not a gate" in invoke_cli(tmp_path / "none.db", "compare", "--fail-if", "slower", exit_code=2).stderr


def test_summary_contains_path_of_batch_report(store, tmp_path):
    invoke_cli(store, "compare", "--summary", tmp_path / "summary.json")
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["batch"], summary["scenarios_passed"], summary["activation_valid"]) == ("new", 1, True)
    report = Path(summary["report_path"])
    assert report == store.parent / "traces-reports" / "new" / "report.md"
    assert report.read_text() == invoke_cli(store, "report").stdout
    assert sorted(path.name for path in report.parent.iterdir()) == ["report.json", "report.md"]


@pytest.mark.parametrize("option", ["-o", "--summary"])
def test_output_cannot_overwrite_store(store, tmp_path, option):
    (tmp_path / "link").symlink_to(store)
    assert "this is the store" in invoke_cli(store, "report", option, tmp_path / "link", exit_code=2).stderr
    invoke_cli(store, "verify")


def test_batch_name_cannot_escape_reports_directory(store):
    names = ["../../x", "/etc/x", "..", ".", "", "a/b", "a-b", "a\\b", "a\0b", "é" * 300, "x" * 300, "x" * 301, "~"]
    with Store(store) as opened:
        directories = [get_report_directory(opened, name) for name in names]
    assert {directory.resolve().parent for directory in directories} == {(store.parent / "traces-reports").resolve()}
    assert len(set(directories)) == len(names) and max(len(directory.name) for directory in directories) < 255


def test_reports_are_not_written_through_symlink(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "traces-reports").symlink_to(tmp_path / "elsewhere")
    with Store(tmp_path / "traces.db", create=True) as opened:
        add_run(opened, "one", "native", 1)
        with pytest.raises(TracebenchError, match="symbolic link"):
            write_reports(opened, build_report(opened))
    assert not list((tmp_path / "elsewhere").iterdir())


def test_unfinished_batch_produces_warning(tmp_path):
    plan = [PlannedRun("storage", "native", repetition) for repetition in (1, 2, 3)]
    with Store(tmp_path / "traces.db", create=True) as opened:
        opened.add_chain([create_event(BatchHeader(batch="one", tier="imported", plan=plan)), create_event(Seal())])
        add_run(opened, "one", "native", 1)
        assert "one is unfinished: it lacks 2 of its 3 planned runs." in build_report(opened).validity.warnings
