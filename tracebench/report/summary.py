"""The JSON summary that `--summary` writes for automation."""

from msgspec import Struct

from tracebench.compare.gates import get_arms_under_test
from tracebench.compare.metrics import HEADLINE_METRICS
from tracebench.compare.result import Comparison, GateResult, Report, ValidityVerdict
from tracebench.log.records import Tier


class Summary(Struct, kw_only=True):
    schema_version: int = 1
    batch: str
    tiers: list[Tier]
    answer: str
    scenarios_total: int
    """The number of scenarios that the arms under test ran. The four scenario counts exclude runs of baselines."""
    scenarios_passed: int
    """Scenarios in which every counted run passed, and every arm under test that ran them has a counted run."""
    scenarios_failed: int
    """Scenarios in which a counted run did not pass."""
    scenarios_unjudged: int
    activation_valid: bool | None
    validity_verdict: ValidityVerdict
    report_path: str
    log_digest: str | None
    warnings: list[str]
    metrics: dict[str, dict[str, float | None]]
    """The headline metrics of each arm."""
    comparisons: list[Comparison]
    """The comparisons of the headline metrics."""
    gates: list[GateResult]


def summarize_report(report: Report, report_path: str) -> Summary:
    """Return the summary of `report`, whose Markdown file is at `report_path`."""
    under_test = {arm.name for arm in get_arms_under_test(report)}
    pass_rates: dict[str, list[float | None]] = {}
    for cell in report.cells:
        if cell.arm in under_test:
            pass_rates.setdefault(cell.scenario, []).append(cell.figures["pass_rate"].value)
    passed_count = sum(set(rates) == {1} for rates in pass_rates.values())
    failed_count = sum(bool(set(rates) - {1, None}) for rates in pass_rates.values())
    return Summary(
        batch=report.batches[-1],
        tiers=report.tiers,
        answer=report.answer,
        scenarios_total=len(pass_rates),
        scenarios_passed=passed_count,
        scenarios_failed=failed_count,
        scenarios_unjudged=len(pass_rates) - passed_count - failed_count,
        activation_valid=report.validity.activation_valid,
        validity_verdict=report.validity.verdict,
        report_path=report_path,
        log_digest=report.log_digest,
        warnings=report.validity.warnings,
        metrics={arm.name: {name: arm.figures[name].value for name in HEADLINE_METRICS} for arm in report.arms},
        comparisons=[comparison for comparison in report.comparisons if comparison.headline],
        gates=report.gates,
    )
