"""`run --until-verdict`, batches that are grown by hand, and `power`, through the CLI with the generic client."""

import json

import pytest

from tests.batch.benches import create_agent_arm, create_scenario, read_run_headers, write_bench
from tests.compare.support import make_grades_with_tokens
from tracebench import api
from tracebench.batch.stopping import _get_stopping_verdict
from tracebench.log.records import BatchHeader, LookRecord, decode_records
from tracebench.log.store import Store

ONE_SCENARIO = [create_scenario("one")]


def read_looks(path):
    with Store(path) as store:
        events = [event for chain in store.list_chains(BatchHeader) for event in store.read_events(chain.id)]
    return decode_records(events, LookRecord)


def count_repetitions(path):
    return {header.arm: header.repetition for header in sorted(read_run_headers(path), key=lambda run: run.repetition)}


def test_each_arm_stops_at_its_own_verdict_and_resumes(runner):
    arms = {
        name: create_agent_arm(name, answer)
        for name, answer in (("base", "beige"), ("knows", "mauve"), ("same", "beige"))
    }
    write_bench(runner.directory, arms=arms, repetitions=40, primary=["pass_rate"], margin=0.25)
    stderr = runner("run", "--until-verdict", "-j", "4").stderr
    # 0 of 2n against 0 of 2n has an error of sqrt(2 (2n + 1) / (2n + 2)^3), and z is about 3: n = 8 fits the margin.
    assert count_repetitions(runner.store) == {"base": 8, "knows": 5, "same": 8}
    assert "knows stopped after 5 repetitions: better on pass_rate." in stderr
    assert "same stopped after 8 repetitions: equivalent on pass_rate." in stderr
    assert "Saved 198 of 240 planned runs: about" in stderr
    assert [look.stopped_arms for look in read_looks(runner.store)] == [["knows"]] * 3 + [["base", "knows", "same"]]

    runner("grade", "--force")
    report = runner.json("compare")
    primary = [(item["verdict"], item["baseline_n"], item["n"]) for item in report["comparisons"] if item["primary"]]
    assert primary == [("better", 10, 10), ("equivalent", 16, 16)]
    assert [(pair["looks"], pair["max_repetitions"]) for pair in report["pairs"]] == [(1, 40), (4, 40)]
    assert report["pairs"][0]["level"] == pytest.approx(0.05 * 5 / 40, rel=0.01)
    assert report["validity"]["verdict"] == "valid"
    with api.open_store(runner.store) as store:
        assert [item.low for item in api.compare(api.grades(store))] == [item["low"] for item in report["comparisons"]]

    assert "Saved 198" in runner("run", "--resume").stderr
    assert len(read_run_headers(runner.store)) == 42
    runner("verify")

    (forecast, _) = runner.json("power", "--effect", "30%", "-j", "2")
    assert (forecast["metric"], forecast["runs"], forecast["cost_usd"]) == (
        "pass_rate",
        4 * forecast["repetitions"],
        None,
    )
    assert "80% power at 25 points in pass_rate" in runner("run", "--dry-run").stdout


def test_interrupted_plan_resumes_sequentially_and_stops_when_futile(runner, monkeypatch):
    arms = {name: create_agent_arm(name, "mauve") for name in ("base", "same")}
    write_bench(runner.directory, ONE_SCENARIO, arms=arms, repetitions=8)
    errors = iter([None] * 6 + ["the quota is exhausted."])
    monkeypatch.setattr("tracebench.batch.scheduler.detect_fatal_error", lambda *_: next(errors, None))
    runner("run", "--until-verdict", "--primary", "pass_rate", "--primary", "cost_usd", exit_code=1)
    assert (len(read_run_headers(runner.store)), read_looks(runner.store)) == (7, [])
    assert not runner.json("compare")["validity"]["complete"]

    result = runner("run", "--resume")
    assert "after 5 repetitions: futile on pass_rate, futile on cost_usd" in result.stderr
    assert "inconclusive (futile)" in result.stdout
    assert count_repetitions(runner.store) == {"base": 5, "same": 5}
    assert "started with pass_rate, cost_usd" in runner("run", "--resume", "--primary", "recall", exit_code=2).stderr


@pytest.mark.parametrize(("max_repetitions", "expected"), [(9, "futile"), (10, "inconclusive")])
def test_arm_continues_while_more_runs_can_make_up_for_a_missing_value(max_repetitions, expected):
    grades = make_grades_with_tokens("native", [1000] * 5) + make_grades_with_tokens("notes", [900] * 4 + [None])
    comparison = api.compare(grades, primary=["total_tokens"])[0]
    assert _get_stopping_verdict(comparison, max_repetitions) == expected


def test_batch_grown_by_run_has_a_stricter_level(runner):
    write_bench(runner.directory, ONE_SCENARIO, primary=["pass_rate"])
    for count, looks in ((1, 1), (5, 1), (6, 2)):
        runner("run", "--batch", "b", "-n", count)
        (pair,) = runner.json("compare")["pairs"]
        assert pair["looks"] == looks and (pair["level"] == 0.05) == (looks == 1)
    assert "already has a fixed plan" in runner("run", "--resume", "--until-verdict", exit_code=2).stderr


@pytest.mark.parametrize(("first", "message"), [([], "started with none"), (["recall"], "has changed")])
def test_primary_key_cannot_change_in_a_batch(runner, first, message):
    write_bench(runner.directory, ONE_SCENARIO, primary=first)
    runner("run", "--batch", "b", "-n", "1")
    write_bench(runner.directory, ONE_SCENARIO, primary=["pass_rate"])
    stderr = runner("run", "--batch", "b", exit_code=2).stderr
    assert message in stderr and "primary" in stderr


@pytest.mark.parametrize(("sizes", "looks"), [([10], 1), ([5, 5], 2), ([1] * 6, 1)])
def test_batch_grown_by_import_counts_imports_of_several_runs(runner, sizes, looks):
    (runner.directory / "one.json").write_text(json.dumps(ONE_SCENARIO[0]))
    for index, size in enumerate(sizes):
        for arm in ("native", "notes"):
            directory = runner.directory / f"{arm}{index}"
            directory.mkdir()
            for number in range(size):
                (directory / f"{number}.jsonl").write_text(f"mauve {arm} {index} {number}")
            runner("import", directory, "--scenario", "one.json", "--arm", arm, "--client", "generic")
    assert runner.json("compare")["pairs"][0]["looks"] == looks


@pytest.mark.parametrize(
    ("keys", "arguments", "message"),
    [
        ({}, ["run", "--until-verdict"], "needs a primary metric"),
        ({"primary": ["cost"]}, ["run"], 'bench.toml: primary: "cost" is not a compared metric'),
        ({"primary": ["cost"]}, ["check"], 'bench.toml: primary: "cost" is not a compared metric'),
        ({"primary": ["recall"]}, ["run", "--until-verdict"], "expected 5 to 1,000 repetitions, got 2"),
        ({"primary": ["recall"]}, ["run", "--until-verdict", "--arm", "knows"], "only one arm is selected"),
        ({"primary": ["recall"]}, ["run", "--until-verdict", "--batch", "b", "--shard", "1/2"], "cannot use --shard"),
        ({}, ["power", "--effect", "10"], "such as 10% or 0.1, got 10"),
    ],
)
def test_invalid_design_is_rejected_before_any_run(runner, keys, arguments, message):
    write_bench(runner.directory, **keys)
    assert message in runner(*arguments, exit_code=2).stderr
    assert not runner.store.exists()
