"""Factories for grades and reports, and lookups in a report."""

from itertools import count

from tracebench.compare.analysis import ComparisonOptions
from tracebench.compare.build import build_report_from_grades
from tracebench.graders.grade import Activation, Grade
from tracebench.log.records import Stamp
from tracebench.trajectory import Metrics, Tokens

STAMP = {
    "client_version": "2.1.0",
    "model": "sonnet",
    "revision": "abc123",
    "os": "Linux",
    "permissions": "safe",
    "limits": {"timeout_seconds": 900},
}
_OUTCOMES = {"p": "pass", "f": "fail", "t": "timeout", "l": "limit", "i": "infrastructure", "a": "activation"}
_ids = count()


def make_grade(arm, scenario="task", outcome="pass", *, tokens=1000, measured=None, stamp=None, setup=None, **fields):
    """Return a grade. `outcome` is pass, fail or an invalid reason, and `measured` has continuation metrics."""
    invalid = outcome not in ("pass", "fail")
    number = next(_ids)
    usage = Tokens() if tokens is None else Tokens(tokens - 100, None, 0, 100, tokens)
    metrics = {"continuation": Metrics(provider="claude", all_model_tokens=usage, **(measured or {}))}
    defaults = {
        "run": f"{number:024x}",
        "batch": "first",
        "repetition": 1,
        "tier": "live",
        "client": "claude",
        "success": None if invalid and outcome not in ("timeout", "limit") else outcome == "pass",
        "baseline": "native",
        "scenario_digest": f"digest of {scenario}",
        "activation": Activation(valid=outcome != "activation"),
    }
    if invalid and "recall" in fields:
        fields["recall"] = 0.0 if outcome in ("timeout", "limit") else None
    return Grade(
        arm=arm,
        scenario=scenario,
        outcome="invalid" if invalid else outcome,
        invalid_reason=outcome if invalid else None,
        metrics=metrics | ({"setup": Metrics(provider="claude", **setup)} if setup else {}),
        stamp=Stamp(**STAMP | (stamp or {})),
        **defaults | fields,
    )


def make_grades_with_tokens(arm, tokens, scenario="task", **fields):
    """Return one passing grade for each count in `tokens`."""
    return [
        make_grade(arm, scenario, tokens=total, repetition=number, **fields) for number, total in enumerate(tokens, 1)
    ]


def make_grades_with_outcomes(arm, outcomes, scenario="task", **fields):
    """Return one grade for each letter of `outcomes`, a key of `_OUTCOMES`."""
    return [
        make_grade(arm, scenario, _OUTCOMES[letter], repetition=number, **fields)
        for number, letter in enumerate(outcomes, 1)
    ]


def make_report(*groups, **options):
    return build_report_from_grades(
        [run for group in groups for run in group], ComparisonOptions(**options), log_digest="d" * 64
    )


def get_comparison(report, metric, arm=None):
    (comparison,) = [item for item in report.comparisons if item.metric == metric and arm in (None, item.arm)]
    return comparison


def get_arm(report, name):
    (arm,) = [item for item in report.arms if item.name == name]
    return arm
