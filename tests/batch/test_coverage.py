"""No gate passes on part of a plan, and a batch can gain an arm."""

from tests.batch.benches import create_agent_arm, read_agent_calls, write_bench
from tests.compare.support import make_grades_with_outcomes, make_report
from tracebench.compare.gates import evaluate_gate, parse_gate

ARMS = {name: create_agent_arm(name, "mauve") for name in ("base", "addon", "late")}


def assert_gates_fail(report):
    assert (report.validity.verdict, report.validity.release_claim) == ("invalid", False)
    for gate in ("invalid", "pass_rate<0.5", "pass_rate worse", "pass_rate<-50%"):
        assert evaluate_gate(parse_gate(gate), report).status != "passed"


def test_scenario_that_an_arm_lacks_fails_gates():
    shared = [make_grades_with_outcomes(arm, "p" * 40) for arm in ("native", "addon")]
    assert make_report(*shared).validity.release_claim
    for arm in ("native", "addon"):
        assert_gates_fail(make_report(*shared, make_grades_with_outcomes(arm, "p", "other")))
    native, addon = make_grades_with_outcomes("native", "p", "other"), make_grades_with_outcomes("addon", "i", "other")
    assert_gates_fail(make_report(*shared, native, addon))


def test_missing_shard_fails_gates_until_its_runs_exist(cli):
    write_bench(cli.directory, arms={"base": ARMS["base"]})
    run = "run", "-y", "--batch", "b", "--fail-if", "pass_rate<1"
    assert "1 of its 2 shards" in " ".join(cli(*run, "--shard", "1/2", exit_code=1).stdout.split())
    cli(*run, "--scenario", "two", "-n", "1", exit_code=1)
    cli(*run)


def test_arm_can_be_added_to_batch(cli):
    write_bench(cli.directory, arms={name: ARMS[name] for name in ("base", "addon")}, repetitions=1)
    cli("run", "-y", "--batch", "b")
    write_bench(cli.directory, arms=ARMS, repetitions=1)
    cli("run", "-y", "--batch", "b", "--fail-if", "invalid")
    assert [arm for arm, _, _ in read_agent_calls(cli.directory)[4:]] == ["late", "late"]
    warnings = cli.json("compare")["validity"]["warnings"]
    (warning,) = [text for text in warnings if "interleaved" in text or "benches" in text]
    assert warning.startswith("late was added to the batch later: its runs were not interleaved with those of addon")
    write_bench(cli.directory, arms=ARMS | {"addon": create_agent_arm("addon", "red"), "new": ARMS["late"]})
    assert 'arm "addon"' in cli("run", "-y", "--batch", "b", exit_code=2).stderr


def test_report_gives_contamination_rate_per_arm():
    grades = make_grades_with_outcomes("addon", "pppi")
    grades[-1].invalid_reason = "contamination"
    assert "addon: contamination in 1 of 4 runs (25%)." in make_report(grades).validity.warnings
