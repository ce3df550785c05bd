import pytest

from tests.compare.support import make_grade, make_grades_with_outcomes, make_grades_with_tokens, make_report
from tracebench.compare.gates import evaluate_gate, parse_gate, validate_gate_arms
from tracebench.errors import TracebenchError


def make_arms(**fields):
    """Return the grades of native, which passes 2 of 5, and notes, which passes 4 of 5 with 20% more tokens."""
    return make_grades_with_outcomes("native", "ppfff", tokens=1000, **fields), make_grades_with_outcomes(
        "notes", "ppppf", tokens=1200, **fields
    )


@pytest.fixture(scope="module")
def report():
    return make_report(*make_arms())


def get_gate_status(gate, report):
    return evaluate_gate(parse_gate(gate), report).status


@pytest.mark.parametrize(
    "gate",
    [
        *("worse", "total_tokens worse", "total_tokens:worse", "Total_Tokens is WORSE", "notes:total_tokens=worse"),
        *("pass_rate<0.9", "pass_rate <= 80%", "native:pass_rate<.5", "pass_rate<+50%", "pass_rate>+0.3"),
        *("total_tokens>1100", "total_tokens>+10%", "total_tokens>10%", "total_tokens>=+20%", "total_tokens>=+200"),
    ],
)
def test_violated_gate_fails(report, gate):
    assert get_gate_status(gate, report) == "failed"


@pytest.mark.parametrize(
    "gate",
    ["pass_rate worse", "pass_rate<0.8", "pass_rate<-5%", "total_tokens>+20%", "total_tokens>+1100", "invalid"],
)
def test_satisfied_gate_passes(report, gate):
    assert get_gate_status(gate, report) == "passed"


@pytest.mark.parametrize("gate", ["cost_usd worse", "cost_usd>1", "cost_usd>+5%", "native:pass_rate worse", "recall<1"])
def test_gate_on_unknown_value_is_unevaluated(report, gate):
    assert get_gate_status(gate, report) == "unevaluated"


@pytest.mark.parametrize(
    "groups",
    [
        make_arms(tier="rehearsal"),
        (make_grades_with_outcomes("native", "pp"), make_grades_with_outcomes("notes", "pp")),
        (make_grades_with_outcomes("notes", "ppppp"),),
        (make_grades_with_outcomes("native", "iiiii"), make_grades_with_outcomes("notes", "iiiii")),
        (make_grades_with_outcomes("native", "ppppp"), make_grades_with_outcomes("notes", "ppppp", tokens=None)),
    ],
    ids=["rehearsal", "smoke", "alone", "outage", "tokens lost"],
)
def test_worse_gate_is_unevaluated_without_verdicts(groups):
    assert get_gate_status("worse", make_report(*groups)) == "unevaluated"


def test_worse_gate_ignores_metric_that_neither_arm_has():
    assert (
        get_gate_status(
            "worse",
            make_report(
                make_grades_with_tokens("native", range(900, 905)), make_grades_with_tokens("notes", range(500, 505))
            ),
        )
        == "passed"
    )


@pytest.mark.parametrize("failure", [{"outcome": "activation"}, {"outcome": "infrastructure"}])
def test_bound_is_unevaluated_after_activation_failure_or_outage(failure):
    report = make_report(*make_arms(), [make_grade("notes", **failure)])
    statuses = [get_gate_status(gate, report) for gate in ("pass_rate<0.1", "total_tokens>+90%", "invalid")]
    assert statuses == ["unevaluated", "unevaluated", "failed"]


def test_bound_applies_to_rehearsal():
    assert get_gate_status("pass_rate<1", make_report(*make_arms(tier="rehearsal"))) == "failed"


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ("", "not a gate"),
        ("pass_rate", "not a gate"),
        ("pass_rate<", "not a gate"),
        ("pass_rate<nan", "not a gate"),
        ("total_tokens>1,000", "not a gate"),
        ("passrate<0.8", 'Did you mean "pass_rate"'),
        ("pass_rate<80", "between 0 and 1"),
        ("mcp_start_ms worse", "not compared"),
    ],
)
def test_malformed_gate_raises(gate, message):
    with pytest.raises(TracebenchError, match=message):
        parse_gate(gate)


def test_gate_on_unknown_arm_raises():
    with pytest.raises(TracebenchError, match='Did you mean "notes"'):
        validate_gate_arms([parse_gate("note:recall<1")], ["native", "notes"])
