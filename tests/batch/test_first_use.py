"""Tests of `init`, `check`, `demo` and a first rehearsal, with the real Claude Code and no credentials."""

import json

import pytest

from tracebench.cli.commands import demo
from tracebench.clients.claude.driver import ClaudeDriver
from tracebench.log.records import RunHeader, ServedResponse, decode_records
from tracebench.log.store import Store


def test_init_bench_passes_check_and_rehearsal_but_live_run_needs_credentials(runner):
    runner("init", "my bench")
    output = runner("check", "my bench").stdout
    assert "login: claude has no credentials" in output
    assert "0 failures, 1 warning" in output
    assert "claude setup-token" in runner("run", "my bench", exit_code=2).stderr
    output = runner("run", "my bench", "--rehearse", "-n", "1", "-j", "2").stdout
    assert {run["arm"]: run["outcome"] for run in runner.json("runs")} == {"native": "fail", "addon": "pass"}

    # The arms differ only in the hook, so its text and the client's wrapper around it are the whole difference.
    assert "in these settings: hooks (set against unset), require_hooks (set against unset)." in output
    assert "UserPromptSubmit hook" in output.partition("Profile of")[2]
    (difference,) = runner.json("profile")["differences"]
    totals = {run["arm"]: run["metrics"]["continuation"]["all_model_tokens"]["total"] for run in runner.json("runs")}
    assert 0 < difference["tokens"] == totals["addon"] - totals["native"] < totals["native"] / 100
    assert 'class="source-hook"' in runner("report", "--format", "html").stdout


def test_init_schema_references_resolve(runner):
    runner("init")
    hint = (runner.directory / "bench.toml").read_text().splitlines()[0].removeprefix("#:schema ")
    scenario = json.loads((runner.directory / "scenarios/first.json").read_text())
    assert "repetitions" in (runner.directory / hint).read_text()
    assert "expected_facts" in (runner.directory / "scenarios" / scenario["$schema"]).read_text()


@pytest.mark.parametrize("name", ["bench.toml", "hooks.json", "scenarios"])
def test_init_overwrites_nothing(runner, name):
    (runner.directory / "new").mkdir()
    (runner.directory / "new" / name).write_text("mine")
    assert name in runner("init", "new", exit_code=2).stderr
    assert [(path.name, path.read_text()) for path in (runner.directory / "new").iterdir()] == [(name, "mine")]


def test_demo_compares_arms_and_matches_served_usage(runner, monkeypatch):
    failing_client = runner.directory / "bin/claude"
    failing_client.parent.mkdir()
    failing_client.write_text("#!/bin/sh\nexit 1\n")
    failing_client.chmod(0o755)
    monkeypatch.setenv("PATH", str(failing_client.parent), prepend=":")
    monkeypatch.setattr(demo, "_REPETITIONS", 1)

    comparison, diff = runner("demo").stdout.split("$ tracebench diff")
    assert "proves delivery, not that an add-on beats native memory" in comparison
    assert "hooks passed 100% against 0% for native; mcp passed 100% against 0% for native" in comparison
    assert "tool definitions of notes" in comparison.partition("Profile of")[2]
    assert {row["source"] for row in runner.json("profile")["sources"]}.isdisjoint({"unknown"})
    assert "export-bucket-recall  hooks  #1  pass -> fail" in diff
    runs = {run["run"]: run for run in runner.json("runs")}
    assert {(run["arm"], run["recall"]) for run in runs.values()} == {("native", 0), ("hooks", 1), ("mcp", 1)}
    with Store(runner.store) as store:
        events_by_run = {chain.id: store.read_events(chain.id) for chain in store.list_chains(RunHeader)}
    assert {event.source for events in events_by_run.values() for event in events} >= {
        "client",
        "transcript",
        "hook",
        "mcp",
    }
    for run_id, events in events_by_run.items():
        for phase in ("setup", "continuation"):
            served = decode_records((event for event in events if event.phase == phase), ServedResponse)
            tokens = runs[run_id]["metrics"][phase]["all_model_tokens"]
            for field in ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens"):
                assert tokens[field] == sum(getattr(request, field) for request in served)

    # The demo's scenario edit applies only to the demo's batch.
    failing_client.unlink()
    runner("run", demo.EXAMPLE, "--rehearse", "-n", "1", "--arm", "hooks", "--scenario", demo.EDITED_SCENARIO.stem)
    assert [run["outcome"] for run in runner.json("runs")] == ["pass"]


def test_demo_without_claude_extra_prints_install_command(runner, monkeypatch):
    monkeypatch.setattr(ClaudeDriver, "find_bundled_executable", lambda self: None)
    assert "pip install '.[claude]'" in runner("demo", exit_code=2).stderr


@pytest.mark.parametrize(("steps", "outcome"), [([{"shell": "git apply {solution}"}], "pass"), ([], "fail")])
def test_coding_smoke_tasks_pass_only_with_solution(runner, steps, outcome):
    (runner.directory / "bench.toml").write_text(
        'scenarios = ["builtin:coding"]\n[arms.agent]\nallow = ["git apply"]\n'
    )
    (runner.directory / "script.json").write_text(json.dumps({"continuation": [*steps, {"text": "Done."}]}))
    runner("run", "--smoke", "--rehearse", "--script", "script.json", "-j", "2")
    assert [run["outcome"] for run in runner.json("runs")] == [outcome] * 3
