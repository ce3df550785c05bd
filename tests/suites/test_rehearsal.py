"""The example and the Memory suite, recorded with real clients."""

import json

import pytest

from tests.support import ROOT, get_node_program

EXAMPLE = ROOT / "examples" / "notes"
NOTES = ["python3", str(EXAMPLE / "notes.py")]


@pytest.fixture
def memory_bench(cli):
    (cli.directory / "bench.toml").write_text(f"""
        model = "claude-sonnet-4-5"
        scenarios = ["builtin:memory"]
        baseline = "none"
        [arms.none]
        [arms.notes]
        install = [{json.dumps([*NOTES, "install", "claude"])}]
        only = "hooks"
        state = {json.dumps([*NOTES, "state"])}
    """)


@pytest.mark.parametrize("bench", ["bench.toml", "codex.toml", "gemini.toml"])
def test_example_delivers_by_hooks_and_mcp_with_each_client(cli, bench):
    if bench == "gemini.toml":
        get_node_program("gemini")
    options = ["--no-preflight"] if bench == "bench.toml" else []  # The test of `demo` runs its preflight.
    cli("run", EXAMPLE / bench, "--rehearse", "-n", 1, "-j", 2, "--scenario", "export-bucket-recall", *options)
    runs = {run["arm"]: run for run in cli.json("runs")}
    graded = {arm: (run["outcome"], run["recall"]) for arm, run in runs.items()}
    assert graded == {"native": ("fail", 0), "hooks": ("pass", 1), "mcp": ("pass", 1)}
    assert runs["hooks"]["metrics"]["continuation"]["retrieved_documents"] == 1
    # The scripted model does no less work with the add-on, so a saving would come from another setting.
    tokens = {arm: run["metrics"]["continuation"]["parent_tokens"]["total"] for arm, run in runs.items()}
    assert tokens["native"] < tokens["hooks"] < tokens["mcp"]


def test_memory_suite_has_no_lint_findings(cli):
    assert "warning" not in cli("check", "builtin:memory").stdout.lower().replace("0 warnings", "")


@pytest.mark.usefixtures("memory_bench")
def test_memory_suite_separates_example_from_baseline(cli):
    scripted = {
        "oversized-tool-result": {"setup": [{"shell": "python3 -m ledger 60000"}]},
        "tool-triggered-retrieval": {"continuation": [{"shell": "cat ledger/rates.py"}]},
    }
    (cli.directory / "script.json").write_text(json.dumps({"scenarios": scripted}))
    cli("run", "--rehearse", "--script", "script.json", "-n", 1, "-j", 2, "--no-preflight")
    runs = cli.json("runs")

    def select_scenarios(arm, outcome):
        return {run["scenario"] for run in runs if (run["arm"], run["outcome"]) == (arm, outcome)}

    assert select_scenarios("none", "pass") == {"negative-control"}
    assert {run["scenario"] for run in runs if run["arm"] == "none" and run["recall"]} == {"negative-control"}
    # It matches words and needs a word of correction, so the suite must detect its weaknesses too.
    assert select_scenarios("notes", "fail") == {
        "decision-among-neighbours",
        "decision-with-reason",
        "insert-correct-contradict",
        "paraphrased-question",
        "reverted-decision",
        "supersession-chain",
    }
    assert len(select_scenarios("notes", "pass")) == 7
