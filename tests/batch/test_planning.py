import json
import os
import pty
import re
from collections import Counter
from itertools import groupby

import pytest

from tests.batch.benches import (
    build_expected_cells,
    count_cells,
    create_agent_arm,
    create_scenario,
    read_agent_calls,
    read_run_headers,
    write_bench,
)


def list_planned_runs(runner, *options):
    lines = runner("run", "--dry-run", *options).stdout.splitlines()
    rows = [line.split() for line in lines]
    return [tuple(row) for row in rows[rows.index(["scenario", "repetition", "arm"]) + 1 :]]


def test_batch_records_each_cell_once_and_writes_reports(runner):
    write_bench(runner.directory)
    result = runner("run", "-j", "3", "--batch", "first", "--summary", "out/summary.json")
    assert count_cells(runner.json("runs")) == build_expected_cells(2)
    outcomes = Counter(re.findall(r"(PASS|FAIL|INVALID) scenario=\w+ arm=(\w+)", result.stderr))
    assert outcomes == {("PASS", "knows"): 4, ("FAIL", "guesses"): 4}
    assert "knows against guesses" in result.stdout
    summary = json.loads((runner.directory / "out/summary.json").read_text())
    assert (summary["batch"], summary["scenarios_passed"]) == ("first", 2)
    assert summary["report_path"] == str(runner.directory / "traces-reports/first/report.md")
    assert json.loads((runner.directory / "traces-reports/first/report.json").read_text())["batches"] == ["first"]
    runner("verify")


def test_arms_are_shuffled_per_group_and_run_in_dry_run_order(runner):
    write_bench(runner.directory)
    order = list_planned_runs(runner, "-n", "40")
    assert order == list_planned_runs(runner, "-n", "40")
    groups = [[arm for *_, arm in rows] for _, rows in groupby(order, lambda row: row[:2])]
    assert len(groups) == 80
    assert all(sorted(group) == ["guesses", "knows"] for group in groups)
    assert 25 < sum(group[0] == "knows" for group in groups) < 55
    runner("run", "-n", "3")
    assert [call[:2] for call in read_agent_calls(runner.directory)] == [
        (arm, scenario) for scenario, _, arm in order[:12]
    ]


def test_dry_run_prints_max_cost_and_writes_nothing(runner):
    both_phases = create_scenario("one", setup_messages=[{"prompt": "Hi."}], limits={"max_budget_usd": 0.75})
    scenarios = [both_phases, create_scenario("two", limits={"max_budget_usd": 2})]
    write_bench(runner.directory, scenarios, client="claude", arms={"a": {}, "b": {}}, build=[["touch", "built"]])
    output = runner("run", "--dry-run", "-n", "3").stdout
    assert "12 runs planned" in output
    assert "at most $21.00" in output  # (2 x 0.75 + 2) x 2 arms x 3
    assert not runner.store.exists()
    assert not (runner.directory / "built").exists()
    write_bench(runner.directory, [create_scenario("two")], client="claude", arms={"a": {}})
    assert "maximum cost is unknown" in runner("run", "--dry-run").stdout


def test_rehearsal_is_reported_free_only_if_every_model_is_scripted(runner):
    write_bench(runner.directory, arms={"own": create_agent_arm("own", "x"), "scripted": {"client": "claude"}})
    assert "It costs nothing" in runner("run", "--dry-run", "--rehearse", "--arm", "scripted").stdout
    output = runner("run", "--dry-run", "--rehearse").stdout
    assert ("costs nothing" in output, "does not apply to own:" in output) == (False, True)


@pytest.mark.parametrize("store", ["store/traces.db", "logs/mine.db"])
def test_work_tree_excludes_store_and_reports(runner, store):
    listing_arm = {
        "command": ["sh", "-c", f"find . -name '*.db*' -o -name 'report.*' >> {runner.directory}/home/seen.log"]
    }
    write_bench(runner.directory / "repo", [create_scenario("one")], arms={"lists": listing_arm}, repository=".")
    for repetitions in (1, 2):
        runner("run", "repo", "--batch", "b", "-n", repetitions, "--store", f"repo/{store}")
    assert (runner.directory / "home/seen.log").read_text() == ""


def test_selection_by_client_pattern_arm_and_smoke(runner):
    scenarios = [
        create_scenario("db-a", smoke=True),
        create_scenario("db-b"),
        create_scenario("web"),
        create_scenario("other", clients=["codex"]),
    ]
    write_bench(runner.directory, scenarios)
    assert {row[0] for row in list_planned_runs(runner)} == {"db-a", "db-b", "web"}
    assert {row[0] for row in list_planned_runs(runner, "--scenario", "db-*")} == {"db-a", "db-b"}
    assert list_planned_runs(runner, "--smoke", "--arm", "knows") == [("db-a", "1", "knows")]
    write_bench(runner.directory, scenarios, smoke=["web"])
    assert {row[:2] for row in list_planned_runs(runner, "--smoke", "-n", "2")} == {("web", "1"), ("web", "2")}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--arm", "nows"], 'no arm "nows". Did you mean "knows"?'),
        (["--scenario", "three"], 'no scenario "three"'),
        (["--shard", "1/2"], "--shard needs --batch"),
        (["--shard", "0/2", "--batch", "b"], "from 1 to N"),
        (["--shard", "5/5", "--batch", "b"], "is empty"),
        (["--rehearse", "--simulate"], "Choose one"),
        (["--script", "agent.sh"], "add --rehearse"),
        (["--rehearse", "--script", "agent.sh"], "agent.sh: line 1"),
        (["--rehearse", "--script", "script.json"], 'unknown id "onne". Did you mean "one"?'),
        (["--budget-usd", "nan"], "above 0"),
        (["--timeout-scale", "0"], "above 0"),
        (["--budget-usd", "5"], "does not report cost_usd"),
        (["--budget-tokens", "5"], "does not report tokens"),
        (["--batch", "a\x1b[2Jb"], "invalid name"),
        (["--fail-if", "nows:pass_rate<1"], 'no arm "nows"'),
        (["-n", "99999999999"], "exceed the limit"),
        (["--resume"], "no batch to resume"),
        (["--summary", "agent.sh/summary.json"], "agent.sh"),
    ],
)
def test_invalid_option_exits_before_any_run(runner, options, cause):
    write_bench(runner.directory, record_model=False)
    (runner.directory / "script.json").write_text('{"scenarios": {"onne": {}}}')
    assert cause in runner("run", *options, exit_code=2).stderr
    assert not read_agent_calls(runner.directory)


@pytest.mark.parametrize("command", ["run", "check"])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"arms": {"a": create_agent_arm("a", "x"), "b": {"command": ["no-such-agent"]}}}, "arms.b.command"),
        ({"client": "cursor", "arms": {"a": {"env": {"CURSOR_API_KEY": "x"}}}}, "arms.a.client"),
        ({"native_memory": True}, "arms.guesses.native_memory"),
        ({"env": {"KEY": "${NOT_SET}"}}, "NOT_SET"),
        ({"repository": {"path": "scenarios", "revision": "v9"}}, "repository.revision"),
        ({"graders": ["agent.sh"]}, "agent.sh"),
    ],
)
def test_invalid_bench_exits_before_any_run(runner, command, keys, cause):
    write_bench(runner.directory, **keys)
    assert cause in runner(command, exit_code=2).stderr
    assert not read_agent_calls(runner.directory)


def test_shards_partition_plan_by_group_and_merge_to_unsharded_report(runner):
    for name in ("unsharded", "1", "2", "3"):
        bench = write_bench(runner.directory / name)
        shard = [] if name == "unsharded" else ["--shard", f"{name}/3"]
        runner("run", bench, "--batch", "ci", "--store", f"{name}.db", *shard)
        assert set(Counter((h.scenario, h.repetition) for h in read_run_headers(f"{name}.db")).values()) == {2}
    runner("merge", "1.db", "2.db")
    assert "holds 2 of its 3 shards" in runner("compare").stdout
    runner("merge", "3.db")
    assert "unfinished" not in runner("compare").stdout
    assert count_cells(runner.json("runs")) == build_expected_cells(2)
    merged, unsharded = (runner.json("compare", *store)["comparisons"] for store in ([], ["--store", "unsharded.db"]))
    assert [c for c in merged if "_ms" not in c["metric"]] == [c for c in unsharded if "_ms" not in c["metric"]]
    assert "all 8 runs are recorded" in runner("run", "unsharded", "--resume").stderr
    assert "all 2 runs are recorded" in runner("run", "unsharded", "--resume", "--batch", "ci", "--shard", "3/3").stderr

    runner(
        "run",
        write_bench(runner.directory / "other", env={"A": "1"}),
        "--batch",
        "ci",
        "-n",
        "1",
        "--store",
        "other.db",
    )
    runner("merge", "other.db")
    assert "2 different benches" in runner("compare").stdout
    assert count_cells(runner.json("runs")) == build_expected_cells(2)


def test_build_runs_once_and_custom_graders_apply_to_every_run(runner):
    (runner.directory / "mine.py").write_text("def polite(run):\n    return 'please' in run.answer\n")
    write_bench(runner.directory, build=[["sh", "-c", "echo built >> build.log"]], graders=["mine.py"])
    assert "Failed polite" in runner("run", "-j", "2", "-n", "1").stderr
    assert (runner.directory / "build.log").read_text() == "built\n"
    assert [(run["outcome"], run["terms"]["graders"]) for run in runner.json("runs")] == [("fail", ["polite"])] * 4


def test_gate_sets_exit_code(runner):
    write_bench(runner.directory, repetitions=1)
    runner("run", "--fail-if", "knows:pass_rate<1")
    assert "failed" in runner("run", "--fail-if", "guesses:pass_rate<1", exit_code=1).stderr


def test_timeout_scale_multiplies_timeouts(runner):
    write_bench(runner.directory, [create_scenario("one", limits={"timeout_seconds": 1000})], repetitions=1)
    (runner.directory / "hold-1").touch()
    runner("run", "--timeout-scale", "0.0002", "--arm", "knows")
    assert [run["invalid_reason"] for run in runner.json("runs")] == ["timeout"]


def test_simulation_needs_no_client(runner):
    write_bench(runner.directory, client="cursor", arms={"a": {}, "b": {}}, repetitions=1)
    runner("run", "--simulate")
    assert [run["tier"] for run in runner.json("runs")] == ["simulated"] * 4


@pytest.mark.parametrize(("reply", "exit_code", "call_count"), [(b"n\n", 1, 0), (b"y\n", 0, 2)])
def test_live_batch_on_terminal_prompts_and_shows_progress(cli, reply, exit_code, call_count):
    write_bench(cli.directory, [create_scenario("[bold]one")], repetitions=1)
    master_fd, slave_fd = pty.openpty()
    with cli.start("run", stdin=slave_fd, stderr=slave_fd, env={"TERM": "xterm"}) as process:
        os.close(slave_fd)
        os.write(master_fd, reply)
        output = b""
        with open(master_fd, "rb", buffering=0) as terminal:
            try:
                while chunk := terminal.read(4096):
                    output += chunk
            except OSError:  # Linux raises EIO once the slave side is closed.
                pass
    assert (process.returncode, len(read_agent_calls(cli.directory))) == (exit_code, call_count)
    assert b"Start?" in output
    assert (b"2/2 runs" in output and b"scenario=[bold]one" in output) == bool(call_count)
