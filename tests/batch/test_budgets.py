import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batch.benches import create_scenario, read_run_headers, write_bench
from tracebench.batch.attempts import load_attempts, read_spend
from tracebench.batch.budget import Budget
from tracebench.log.records import PlannedRun, RunHeader
from tracebench.log.store import Store

RUNS = [PlannedRun("s", arm, repetition) for repetition in range(15) for arm in "ab"]


def run_until_exhausted(budget, get_cost, jobs):
    """Start every run that `budget` allows, `jobs` at a time, and return the runs that ended."""
    queue, in_flight, ended = list(RUNS), [], []
    while True:
        while (
            queue and len(in_flight) < jobs and (amount := budget.compute_reservation(queue[0], jobs - len(in_flight)))
        ):
            budget.reserve_amount(queue[0], amount)
            in_flight.append(queue.pop(0))
        if not in_flight:
            return ended
        ended.append(in_flight.pop(0))
        budget.record_spend(ended[-1], get_cost(ended[-1]))


@given(
    a=st.integers(1, 20),
    b=st.integers(1, 20),
    cap=st.integers(40, 300),
    jobs=st.integers(1, 8),
    has_limits=st.booleans(),
)
def test_cap_is_never_exceeded_and_is_fully_used_at_any_parallelism(a, b, cap, jobs, has_limits):
    cost = {"a": a, "b": b}
    budget = Budget("usd", cap, dict.fromkeys(RUNS, 20) if has_limits else {})
    ended = run_until_exhausted(budget, lambda run: cost[run.arm], jobs)
    total_spend = sum(cost[run.arm] for run in ended)
    assert total_spend <= cap
    assert len(ended) == len(RUNS) or total_spend + max(a, b) > cap


@pytest.mark.parametrize(
    ("spend_limits", "known_count", "run_count"),
    [({}, 0, 1), ({}, 2, 5), (dict.fromkeys(RUNS, 5), 0, 2)],
    ids=["no estimate", "maximum known spend", "spend limit"],
)
def test_unknown_spend_is_never_counted_as_zero(spend_limits, known_count, run_count):
    assert (
        len(
            run_until_exhausted(
                Budget("usd", 10, spend_limits), lambda run: 2 if run in RUNS[:known_count] else None, 4
            )
        )
        == run_count
    )


@pytest.fixture
def rehearse(runner):
    write_bench(
        runner.directory,
        [create_scenario("one")],
        client="claude",
        model="claude-sonnet-4-5",
        arms={"a": {}},
        repetitions=4,
    )

    def run_script(step, *options, **keywords):
        (runner.directory / "script.json").write_text(json.dumps({"continuation": [step]}))
        return runner("run", "--rehearse", "--script", "script.json", *options, **keywords)

    return run_script


# At $3 and $15 for a million tokens, a run get_cost $0.045.
ANSWER = {"text": "mauve", "usage": {"input_tokens": 10_000, "output_tokens": 1_000}}


@pytest.mark.parametrize(
    ("option", "cap", "higher_cap"), [("--budget-usd", 0.1, 0.15), ("--budget-tokens", 25_000, 34_000)]
)
def test_cap_applies_across_resumed_invocations(runner, rehearse, option, cap, higher_cap):
    assert f"Raise {option}" in rehearse(ANSWER, option, cap, "-j", "4", exit_code=1).stderr
    assert len(read_run_headers(runner.store)) == 2
    rehearse(ANSWER, "--resume", exit_code=1)
    assert len(read_run_headers(runner.store)) == 2
    rehearse(ANSWER, "--resume", option, higher_cap, "-j", "4", exit_code=1)
    assert [run["outcome"] for run in runner.json("runs")] == ["pass"] * 3


def test_run_aborted_by_cap_is_interrupted_not_failed(runner, rehearse):
    result = rehearse({"shell": "ls", "usage": ANSWER["usage"]}, "--budget-usd", 0.01, "-n", "1", exit_code=1)
    assert "Raise --budget-usd" in result.stderr
    assert [run["invalid_reason"] for run in runner.json("runs")] == ["interrupted"]


@pytest.mark.parametrize(
    ("status", "cause"), [(401, "authentication of claude failed"), (402, "quota of claude is exhausted")]
)
def test_authentication_or_quota_error_stops_batch(runner, rehearse, status, cause):
    assert cause in rehearse({"error": status}, "-n", "2", exit_code=1).stderr
    assert [run["invalid_reason"] for run in runner.json("runs")] == ["infrastructure"]
    assert "pass --script again" in runner("run", "--resume", exit_code=2).stderr
    rehearse(ANSWER, "--resume")
    assert [run["outcome"] for run in runner.json("runs") if not run["replaced"]] == ["pass"] * 2


@pytest.mark.parametrize(
    ("script", "max_usd", "outcome", "phase_count"),
    [
        ({"setup": [ANSWER], "continuation": [ANSWER]}, 1, "pass", 2),
        ({"setup": [ANSWER | {"shell": "ls"}]}, 0.01, "invalid", 1),
    ],
    ids=["both phases", "continuation never started"],
)
def test_spend_is_summed_over_started_phases(runner, script, max_usd, outcome, phase_count):
    scenario = create_scenario("one", setup_messages=[{"prompt": "Hi."}], limits={"max_budget_usd": max_usd})
    write_bench(runner.directory, [scenario], client="claude", model="claude-sonnet-4-5", arms={"a": {}}, repetitions=1)
    (runner.directory / "script.json").write_text(json.dumps(script))
    runner("run", "--rehearse", "--script", "script.json")
    with Store(runner.store) as store:
        (chain,) = store.list_chains(RunHeader)
        (attempt,) = load_attempts(store, chain.header.batch, [chain], [])
        spend = read_spend(store, attempt)
    assert attempt.grade.outcome == outcome
    assert spend == {"usd": pytest.approx(0.045 * phase_count), "tokens": 11_000 * phase_count}
