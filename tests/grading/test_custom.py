import json
from pathlib import Path

import pytest

from tests.graders.runs import BUCKET_SCENARIO, build_scenario_data
from tests.grading.support import EGRET_SCENARIO, SHORT_GRADER_SOURCE, add_runs, list_outcomes
from tests.recording import write_files
from tests.support import ROOT
from tracebench import api
from tracebench.errors import TracebenchError
from tracebench.grading.regrade import regrade_batch
from tracebench.log.records import ComparisonSettings, RunHeader
from tracebench.log.store import Store
from tracebench.log.transfer import export_store, merge_stores


def test_grading_requires_its_custom_graders(store, invoke, write_file):
    run, _ = add_runs(store, "heron, at length", "heron")
    graders = write_file("graders.py", SHORT_GRADER_SOURCE)
    assert [row["outcome"] for row in json.loads(invoke("grade", "--graders", graders, "--json").stdout)] == [
        "fail",
        "pass",
    ]
    graders.write_text("raise SystemExit('never loaded unless given')")
    for options in ([], ["--force"], ["--scenarios", write_file("s.json", EGRET_SCENARIO)]):
        assert "short" in invoke("grade", *options, exit_code=2).stderr
    assert list_outcomes(store) == ["fail", "pass"]
    assert "FAIL" in invoke("show", run).stdout
    add_runs(store, "heron")
    assert list_outcomes(store) == ["fail", "pass", "invalid: scoring"]
    invoke("grade", "--graders", write_file("graders.py", SHORT_GRADER_SOURCE.replace("6", "60")))
    assert list_outcomes(store) == ["pass"] * 3


@pytest.mark.parametrize("transfer", ["merge", "export"])
def test_custom_grader_failure_does_not_pass_in_another_store(store, invoke, write_file, transfer):
    add_runs(store, "heron, at length", "heron")
    invoke("grade", "--graders", write_file("graders.py", SHORT_GRADER_SOURCE))
    if transfer == "export":
        export_store(store, store.list_chains(RunHeader), Path("other.db"))
    with Store("other.db", create=True) as other:
        if transfer == "merge":
            list(merge_stores([store.path] * 2, lambda: other))
        assert list_outcomes(other) == ["invalid: scoring"] * 2
        with pytest.raises(TracebenchError, match="short"):
            regrade_batch(other)
        assert list_outcomes(other, graders=["graders.py"]) == ["fail", "pass"]
        assert api.diff(other).before is None
        list(merge_stores([store.path], lambda: other))
        assert list_outcomes(other) == ["fail", "pass"]


@pytest.mark.parametrize("command", [["runs"], ["compare"], ["report"], ["diff"], ["sql", "from runs"]], ids=str)
def test_stale_grade_is_read_only_with_grading_option(store, invoke, write_file, monkeypatch, command):
    add_runs(store, "heron, at length")
    invoke("grade", "--graders", write_file("graders.py", SHORT_GRADER_SOURCE))
    monkeypatch.setattr("tracebench.grading.amendments.code_digest", lambda _: b"newer")
    assert "--grading 1" in invoke(*command, exit_code=2).stderr
    assert [grade.outcome for grade in api.grades(store, grading=1)] == ["fail"]
    invoke(*command, "--graders", "graders.py")


def test_dropping_unknown_grader_is_rejected(store, invoke):
    add_runs(store, "heron", terms=ComparisonSettings(graders=["short"]))
    assert 'no custom grader "shrot"' in invoke("grade", "--drop-grader", "shrot", exit_code=2).stderr
    for _ in range(2):
        invoke("grade", "--drop-grader", "short")
    assert list_outcomes(store) == ["pass"]


def test_grader_imports_sibling_module(store, cli, tmp_path):
    add_runs(store, "heron")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/graders.py").write_text("from limit import LIMIT\ndef short(run): return len(run.answer) < LIMIT")
    for limit, outcome in ((3, "fail"), (300, "pass")):
        (tmp_path / "mine/limit.py").write_text(f"LIMIT = {limit}")
        assert cli.json("runs", "--graders", "mine/graders.py")[0]["outcome"] == outcome


@pytest.mark.parametrize("name", ["limit.txt", "data/limit.txt"])
def test_edited_data_file_of_grader_regrades(store, tmp_path, name):
    add_runs(store, "heron")
    source = f"def short(run): return len(run.answer) < int(open(__file__.replace('graders.py', {name!r})).read())"
    for limit, outcome in (("3", "fail"), ("300", "pass")):
        directory = write_files(tmp_path / "mine", {"graders.py": source, name: limit})
        assert list_outcomes(store, graders=[directory / "graders.py"]) == [outcome]


def test_data_files_that_exchange_their_contents_regrade(store, tmp_path):
    add_runs(store, "heron")
    source = """
from pathlib import Path
def fits(run):
    low, high = (int(Path(__file__).with_name(name).read_text()) for name in ("low.txt", "high.txt"))
    return low < len(run.answer) < high
"""
    for low, high, outcome in (("3", "300", "pass"), ("300", "3", "fail")):
        directory = write_files(tmp_path / "mine", {"graders.py": source, "low.txt": low, "high.txt": high})
        assert list_outcomes(store, graders=[directory / "graders.py"]) == [outcome]


def test_api_accepts_string_in_place_of_list(store, write_file):
    add_runs(store, "heron, at length")
    assert (api.find("four attempts", "zebra"), api.find("four attempts", "four")) == (None, "four")
    edited, graders = (
        write_file("s.json", build_scenario_data(**BUCKET_SCENARIO)),
        write_file("graders.py", SHORT_GRADER_SOURCE),
    )
    assert api.grade(store, scenarios=str(edited), graders=str(graders))[0].outcome == "fail"
    assert api.grade(store, drop="short")[0].outcome == "pass"


def test_graders_recorded_in_run_are_required(store, invoke):
    add_runs(store, "heron", terms=ComparisonSettings(graders=["short"]))
    with pytest.warns(UserWarning, match="needs custom graders"):
        assert [grade.outcome_label for grade in api.grades(store)] == ["invalid: scoring"]
    assert "short" in invoke("grade", exit_code=2).stderr
    invoke("grade", "--drop-grader", "short")
    invoke("grade", "--force")
    assert list_outcomes(store) == ["pass"]


@pytest.mark.parametrize("expression", ["1 / 0", "exit()", "None", "'no'", "[True]", "Check('c', 'no')"])
def test_grader_error_invalidates_only_that_run(store, write_file, expression):
    add_runs(store, "heron", "heron!")
    source = (
        f"from tracebench.api import Check\ndef odd(run):\n    return {expression} if '!' in run.answer else True\n"
    )
    assert list_outcomes(store, graders=[write_file("g.py", source)]) == ["pass", "invalid: scoring"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "defines no grader"),
        ("def a(:", "SyntaxError"),
        ("\nimport no_such_module", "line 2: ModuleNotFoundError"),
        ("def a(run, more): ...", "a: missing a required argument"),
        ("def a(text: str): ...", "text is not a Replay"),
        ("async def a(run): ...", "not an async one"),
    ],
)
def test_graders_are_validated_on_load(store, invoke, write_file, source, message):
    add_runs(store, "heron")
    assert message in invoke("grade", "--graders", write_file("g.py", source), exit_code=2).stderr


def test_grader_annotation_need_not_be_imported(store, write_file):
    add_runs(store, "heron")
    assert list_outcomes(store, graders=[write_file("g.py", "def short(run: Replay) -> bool:\n    return False")]) == [
        "fail"
    ]


@pytest.mark.parametrize(
    "start",
    [
        "from limit import LIMIT\ndef short(run):",
        "lazy from limit import LIMIT\ndef short(run):",
        "def short(run):\n    from limit import LIMIT",
    ],
)
def test_installed_grader_and_its_imports_are_fingerprinted(store, cli, write_file, tmp_path, start):
    add_runs(store, "heron")
    (tmp_path / "mine-1.dist-info").mkdir()
    write_file("mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    write_file("mine-1.dist-info/entry_points.txt", "[tracebench.graders]\nbrief = mine:short\n")
    write_file("mine.py", f"{start}\n    return len(run.answer) < LIMIT\n")
    for limit, outcome in ((3, "fail"), (300, "pass")):
        write_file("limit.py", f"LIMIT = {limit}")
        assert cli.json("runs", env={"PYTHONPATH": str(tmp_path)})[0]["outcome"] == outcome


def test_documented_examples_run(store, write_file, monkeypatch, capsys):
    add_runs(store, "heron")
    monkeypatch.setenv("TRACEBENCH_STORE", str(store.path))
    blocks = (ROOT / "docs/regrading.md").read_text().split("```python\n")[1:]
    graders, script = (block.partition("```")[0] for block in blocks)
    write_file("graders.py", graders)
    exec(script, {})
    assert "pass" in capsys.readouterr().out
    assert [check.name for check in api.grades(store)[0].checks] == ["fact:bucket", "concise", "no_rereading"]


def test_grader_function_is_never_cached(store):
    add_runs(store, "heron")
    for verdict, outcome in ((True, "pass"), (False, "fail")):

        def return_verdict(run, verdict=verdict):
            return verdict

        assert api.grade(store, graders=[return_verdict])[0].outcome == outcome
