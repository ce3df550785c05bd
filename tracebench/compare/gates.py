"""Parse and evaluate `--fail-if` gates: conditions on a report under which a command exits 1."""

import operator
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tracebench.compare.metrics import COMPARED_METRICS, METRICS, Metric, format_percent
from tracebench.compare.result import ArmResult, Comparison, GateResult, Report
from tracebench.compare.series import is_too_incomplete
from tracebench.errors import TracebenchError, suggest_name

_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_VERDICT_PATTERN = re.compile(r"(?:(?P<subject>.+?)(?:\s+is\s+|\s*[:=]\s*|\s+))?worse", re.IGNORECASE)
_BOUND_PATTERN = re.compile(r"(?P<subject>.+?)\s*(?P<operator>[<>]=?)\s*(?P<number>[+-]?\d*\.?\d+)\s*(?P<percent>%?)")
_EXAMPLES = '"worse", "pass_rate worse", "pass_rate<0.8", "notes:total_tokens>+10%", "invalid" or "diverged"'


class Bound(NamedTuple):
    operator: str
    threshold: float
    on_change: bool
    """Whether `threshold` applies to the difference from the baseline instead of the arm's value."""
    in_percent: bool

    def is_violated_by(self, value: float) -> bool:
        return bool(_OPERATORS[self.operator](value, self.threshold))


class Gate(NamedTuple):
    text: str
    arm: str | None = None
    metric: str | None = None
    bound: Bound | None = None
    """If None, the gate fails on a verdict of `worse`."""

    @property
    def on_validity(self) -> bool:
        return self.text.lower() == "invalid"

    @property
    def on_divergence(self) -> bool:
        return self.text.lower() == "diverged"


class _Finding(NamedTuple):
    failed: bool | None
    """None if the condition could not be evaluated."""
    detail: str


def parse_gate(text: str) -> Gate:
    """Parse `text`, the value of one `--fail-if` option."""
    gate = Gate(text.strip())
    if gate.on_validity or gate.on_divergence:
        return gate
    match = _BOUND_PATTERN.fullmatch(gate.text) or _VERDICT_PATTERN.fullmatch(gate.text)
    if not match:
        raise TracebenchError(f'--fail-if "{text}": not a gate. Expected an expression such as {_EXAMPLES}.')
    if not match["subject"]:
        return gate
    arm, _, name = (part.strip() for part in match["subject"].rpartition(":"))
    name = name.lower()
    if name not in METRICS:
        raise TracebenchError(f'--fail-if "{text}": unknown metric "{name}". {suggest_name(name, METRICS)}')
    bound = _parse_bound(match, METRICS[name]) if match.re is _BOUND_PATTERN else None
    if name not in COMPARED_METRICS and (bound is None or bound.on_change):
        raise TracebenchError(
            f'--fail-if "{text}": {name} is not compared between arms. '
            f'Expected a bound on its value, such as "{name}>100".'
        )
    if bound and METRICS[name].is_rate and abs(bound.threshold) > 1:
        raise TracebenchError(f'--fail-if "{text}": {name} is a rate between 0 and 1. Write 0.8 or 80%.')
    return Gate(gate.text, arm or None, name, bound)


def _parse_bound(match: re.Match[str], metric: Metric) -> Bound:
    number = match["number"]
    has_sign = number[0] in "+-"
    has_percent = bool(match["percent"])
    if metric.is_rate and has_percent:
        # Parsing an exponent avoids the rounding error of a division by 100.
        return Bound(match["operator"], float(f"{number}e-2"), on_change=has_sign, in_percent=False)
    return Bound(match["operator"], float(number), on_change=has_sign or has_percent, in_percent=has_percent)


def validate_gate_arms(gates: Iterable[Gate], arms: Iterable[str]) -> None:
    """Raise TracebenchError if one of `gates` names an arm that is not in `arms`."""
    names = set(arms)
    for gate in gates:
        if gate.arm is not None and gate.arm not in names:
            raise TracebenchError(f'--fail-if "{gate.text}": no arm "{gate.arm}". {suggest_name(gate.arm, names)}')


def evaluate_gate(gate: Gate, report: Report) -> GateResult:
    """Evaluate `gate` on `report`. It passes only if it could be evaluated for every arm that it applies to."""
    findings = list(_iter_findings(gate, report))
    if not findings:
        findings = [_Finding(None, "no arm has this metric and a baseline to compare with")]
    if failures := [finding.detail for finding in findings if finding.failed]:
        return GateResult(gate=gate.text, status="failed", detail="; ".join(failures))
    if unevaluated := [finding.detail for finding in findings if finding.failed is None]:
        return GateResult(gate=gate.text, status="unevaluated", detail="; ".join(dict.fromkeys(unevaluated)))
    return GateResult(gate=gate.text, status="passed", detail="; ".join(finding.detail for finding in findings))


def get_arms_under_test(report: Report) -> list[ArmResult]:
    """Return the arms of `report`, except those that are only baselines."""
    baselines = {pair.baseline for pair in report.pairs}
    return [arm for arm in report.arms if arm.baseline or arm.name not in baselines]


def _iter_findings(gate: Gate, report: Report) -> Iterator[_Finding]:
    if gate.on_validity:
        yield _Finding(report.validity.verdict == "invalid", f"the validity verdict is {report.validity.verdict}")
        return
    if not report.validity.complete:
        yield _Finding(None, "part of the plan is missing")
    if gate.on_divergence:
        yield from _check_divergence(report)
        return
    arms = get_arms_under_test(report)
    if gate.arm:
        # With several batches, an arm name without @BATCH selects the compared batches, not the reference.
        named_arms = [arm for arm in report.arms if gate.arm in (arm.name, arm.arm)]
        arms = [arm for arm in named_arms if arm in arms] or named_arms
    for arm in arms:
        if gate.metric and gate.bound and not gate.bound.on_change:
            yield _check_value(arm, METRICS[gate.metric], gate.bound)
            continue
        if arm.baseline is None:
            yield _Finding(None, f"{arm.name} has no baseline")
        for comparison in report.comparisons:
            if comparison.arm == arm.name and _is_metric_gated(gate, comparison, report):
                yield _check_change(comparison, gate.bound) if gate.bound else _check_verdict(comparison)


def _check_divergence(report: Report) -> Iterator[_Finding]:
    if "playback" not in report.tiers:
        yield _Finding(None, "no run is a playback")
    for arm in report.arms:
        if total := arm.playback:
            is_known = total.diverged or total.matched == arm.runs
            yield _Finding(bool(total.diverged) if is_known else None, f"{arm.name} {total.describe(arm.runs)}")


def _is_metric_gated(gate: Gate, comparison: Comparison, report: Report) -> bool:
    """Return whether `gate` applies to the metric of `comparison`."""
    if gate.metric:
        return comparison.metric == gate.metric
    if comparison.metric == "pass_rate":
        return True
    # Skip a headline metric that neither arm has, such as the cost under a client that does not report it.
    arms = [arm for arm in report.arms if arm.name in (comparison.arm, comparison.baseline)]
    return comparison.headline and any(arm.figures[comparison.metric].n for arm in arms)


def _check_value(arm: ArmResult, metric: Metric, bound: Bound) -> _Finding:
    statistic = arm.figures[metric.name]
    if arm.activation.failures:
        return _Finding(None, f"activation failed in {arm.name}")
    if statistic.value is None:
        return _Finding(None, f"{arm.name} has no {metric.name}")
    if is_too_incomplete(statistic):
        detail = f"{statistic.incomplete} of {statistic.runs} values of {arm.name} are missing or cut short"
        return _Finding(None, detail)
    detail = f"{metric.name} of {arm.name} is {metric.format_value(statistic.value)}"
    return _Finding(bound.is_violated_by(statistic.value), detail)


def _check_change(comparison: Comparison, bound: Bound) -> _Finding:
    if not comparison.sound:
        return _Finding(None, f"{comparison.arm} and {comparison.baseline} are not comparable, activated and complete")
    change = comparison.percent if bound.in_percent else comparison.difference
    if change is None:
        return _Finding(None, f"{comparison.metric} of {comparison.baseline} is 0, so there is no percentage")
    change_text = format_percent(change) if bound.in_percent else METRICS[comparison.metric].format_change(change)
    detail = f"{comparison.metric} of {comparison.arm} is {change_text} against {comparison.baseline}"
    return _Finding(bound.is_violated_by(change), detail)


def _check_verdict(comparison: Comparison) -> _Finding:
    if comparison.verdict is None:
        return _Finding(None, f"{comparison.arm} has no verdict ({comparison.reason})")
    return _Finding(comparison.verdict == "worse", f"{comparison.metric} of {comparison.arm} is {comparison.verdict}")
