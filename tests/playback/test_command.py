import json
import sys

import pytest
import tomli_w

from tests.graders.runs import RunBuilder
from tests.recording import write_files
from tests.support import ROOT, Cli
from tests.viewer.conftest import serve_viewer
from tracebench import api
from tracebench.batch.playback import find_recordings
from tracebench.log.store import Store

AGENT = ROOT / "tests/clients/generic/chat_agent.py"
SCENARIO = {"id": "s", "continuation_prompt": "Which bucket?", "expected_facts": [{"id": "a", "match_any": ["heron"]}]}
SCRIPT = {"continuation": [{"shell": "echo made > {workspace}/made.txt"}, {"text": "It is heron."}]}


def write_bench(directory, context="The bucket is heron.", name="notes", **keys):
    arm = {"command": [sys.executable, "-IS", str(AGENT), "gpt-5.5", "{prompt}"], "context": ["echo", context], **keys}
    bench = {"client": "generic", "sandbox": "off", "scenarios": ["s.json"], "arms": {name: arm}}
    write_files(directory, {"bench.toml": tomli_w.dumps(bench), "s.json": SCENARIO, "script.json": SCRIPT})


@pytest.fixture(scope="module")
def recorded_cli(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("playback"))
    write_bench(cli.directory)
    cli("run", "--rehearse", "--script", "script.json", "-n", 2, "--batch", "paid", "--no-preflight")
    return cli


def test_unchanged_addon_passes_gate_without_verdict(recorded_cli):
    write_bench(recorded_cli.directory)
    output = recorded_cli("run", "--playback", "paid", "--batch", "same", "--fail-if", "diverged").stdout
    assert "No verdict (a playback): notes matched its recording in 2 of 2 runs." in output
    report = recorded_cli.json("compare", "--batch", "paid", "--batch", "same")
    assert not any(comparison["verdict"] for comparison in report["comparisons"])
    assert report["arms"][1]["playback"]["same_patch"] == {"count": 2, "known": 2}
    recorded_cli("verify")


def test_changed_addon_fails_gate_and_no_report_has_its_text(recorded_cli):
    write_bench(recorded_cli.directory, "The bucket is egret, now.")
    result = recorded_cli("run", "--playback", "paid", "--batch", "new", "-n", 1, "--fail-if", "diverged", exit_code=1)
    assert "\n-The bucket is heron.\n+The bucket is egret, now." in result.stdout
    report_text = recorded_cli("compare", "--batch", "new", "--json").stdout
    playback = json.loads(report_text)["arms"][0]["playback"]
    (run,) = playback["diverged"]
    assert run["divergence"] == {"phase": "continuation", "request_index": 0, "source": "context", "name": ""}
    assert playback["changes"]["delivered_facts"] == {"recorded": 1, "current": 0}
    assert playback["changes"]["injected_context_bytes"] == {"recorded": 20, "current": 25}
    assert "+The bucket is egret, now." in recorded_cli("show", run["run"]).stdout
    with serve_viewer(recorded_cli.store) as viewer:
        assert "+The bucket is egret, now." in viewer.get_body(f"run?run={run['run']}&tab=answer")
    report_files = (recorded_cli.directory / "traces-reports/new").iterdir()
    assert "egret" not in report_text + "".join(path.read_text() for path in report_files)


@pytest.mark.parametrize("is_merged", [True, False], ids=["merged", "copied"])
def test_batch_from_another_store_needs_confirmation(recorded_cli, cli, is_merged):
    write_bench(cli.directory)
    if is_merged:
        cli("merge", recorded_cli.store)
    else:
        recorded_cli.store.copy(cli.store)
    assert "not recorded at this store's path" in cli("run", "--playback", "paid", exit_code=2).stderr
    cli("run", "--playback", "paid", "-n", 1, "--yes", "--no-preflight", "--fail-if", "diverged")


def test_of_merged_duplicates_the_counted_run_is_played(tmp_path):
    with Store(tmp_path / "traces.db", create=True) as store:
        run_ids = [store.add_chain(RunBuilder().add_answer("heron").build_events()) for _ in range(2)]
        assert [chain.id for chain in find_recordings(store, "b").chains.values()] == run_ids[:1]
        assert [grade.run for grade in api.grades(store) if not grade.replaced] == run_ids[:1]


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ({}, ["--playback", "payd"], 'Did you mean "paid"'),
        ({"name": "renamed"}, ["--playback", "paid"], "Its arms are: notes"),
        ({"record_model": False}, ["--playback", "paid"], "does not pass the model proxy"),
        ({}, ["--rehearse", "--fail-if", "diverged"], "needs --playback"),
    ],
)
def test_invalid_playback_is_rejected(recorded_cli, keys, arguments, message):
    write_bench(recorded_cli.directory, **keys)
    assert message in recorded_cli("run", *arguments, exit_code=2).stderr
