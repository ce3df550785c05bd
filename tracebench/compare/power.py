"""Forecast from a pilot batch the repetitions, cost and time that a verdict needs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from statistics import fmean
from typing import Any

import numpy as np
from msgspec import Struct
lazy from scipy import special

from tracebench.compare.analysis import SCRIPTED_TIER_REASONS, Analysis, ComparisonOptions, get_declared_primary
from tracebench.compare.boundaries import ALPHA
from tracebench.compare.estimators import Array, Cells, match_scenarios
from tracebench.compare.metrics import METRICS
from tracebench.compare.series import MIN_VERDICT_REPETITIONS, is_counted
from tracebench.compare.verdicts import Criteria, Effects, Hypothesis
from tracebench.errors import TracebenchError
from tracebench.graders.grade import Grade
from tracebench.tokens import sum_if_known

_RANGE_TAIL = 0.05
# A variance from data with an excess kurtosis of 4 is as uncertain as one from a third as many normal values.
_KURTOSIS_FACTOR = 3
_MS_PER_HOUR = 3_600_000


class Forecast(Struct, kw_only=True):
    """What a new batch of `arm` and `baseline` needs to detect `effect` with 80% power. Each range is 90%."""

    arm: str
    baseline: str
    metric: str
    effect: float
    scenarios: int
    repetitions: int
    repetitions_low: int
    repetitions_high: int
    runs: int
    runs_low: int
    runs_high: int
    cost_usd: float | None
    cost_usd_low: float | None
    cost_usd_high: float | None
    hours: float | None
    hours_low: float | None
    hours_high: float | None


def estimate_cost_usd(pilot: Sequence[Grade], cells: Iterable[tuple[str, str]]) -> float | None:
    """Return the expected cost, over all phases, of one run of each `(arm, scenario)` in `cells`."""
    return _estimate_total(pilot, cells, attrgetter("run_cost_usd"))


def estimate_hours(pilot: Sequence[Grade], cells: Iterable[tuple[str, str]], jobs: int) -> float | None:
    """Return the expected time of the phases and validators of one run of each of `cells`, with `jobs` at a time."""

    def read_hours(run: Grade) -> float | None:
        duration_ms = sum_if_known(phase.duration_ms for phase in run.metrics.values())
        return None if duration_ms is None else (duration_ms + (run.validator_ms or 0)) / _MS_PER_HOUR / jobs

    return _estimate_total(pilot, cells, read_hours)


def _estimate_total(
    pilot: Sequence[Grade], cells: Iterable[tuple[str, str]], read_value: Callable[[Grade], float | None]
) -> float | None:
    """Sum the means of `cells`. A cell without values counts as its arm's mean, and an arm without any gives None."""
    values: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in pilot:
        if is_counted(run) and run.metrics and (value := read_value(run)) is not None:
            values[run.arm][run.scenario].append(value)
    means = {arm: {name: fmean(cell) for name, cell in by_scenario.items()} for arm, by_scenario in values.items()}
    arm_means = {arm: fmean(by_scenario.values()) for arm, by_scenario in means.items()}
    return sum_if_known(means[arm].get(scenario, arm_means[arm]) if arm in means else None for arm, scenario in cells)


def forecast_repetitions(
    arm: Cells, baseline: Cells, criteria: Criteria, effect: float, level: float, scenario_count: int | None = None
) -> Array:
    """Return the repetitions for a gain of `effect` at `level`, and their lower and upper bound, along the first axis.

    They are 0 if the cells have no variance estimate. `scenario_count` defaults to that of the cells.
    """
    effects = Effects(arm, baseline, criteria)
    arm, baseline = match_scenarios(arm, baseline)
    size = 2 / (1 / arm.size + 1 / baseline.size)
    estimate = effects.hypothesis.estimate
    # A pilot in which every run passed says nothing of the variance that a change of the rate would bring.
    error = np.maximum(estimate.error, np.sqrt(effect * (1 - effect) / size) * criteria.is_rate)
    degrees = np.where(criteria.is_rate, 2 * size, estimate.degrees_of_freedom) / _KURTOSIS_FACTOR
    factors = [np.ones_like(degrees), *(degrees / special.chdtri(degrees, p) for p in (_RANGE_TAIL, 1 - _RANGE_TAIL))]
    change = np.where(effects.uses_ratio, np.log1p(-effect), -effect * effects.baseline.value)
    # Without a margin, only the detection of the effect counts, and not a verdict of `equivalent`.
    hypothesis = Hypothesis(estimate._replace(error=error * np.sqrt(factors)), *np.zeros((2, 1)))
    repetitions = hypothesis.estimate_repetitions(
        size / (scenario_count or arm.scenario_count), np.where(criteria.is_rate, effect, change), level, ALPHA
    )
    return np.asarray(np.maximum(repetitions, MIN_VERDICT_REPETITIONS) * np.isfinite(error))


def forecast_batch(
    pilot: Sequence[Grade],
    options: ComparisonOptions,
    effect: float | None = None,
    *,
    jobs: int = 1,
    scenarios: Sequence[str] = (),
) -> list[Forecast]:
    """Return a forecast for each pair and primary metric of `pilot`. A single arm is compared with itself.

    `effect` defaults to the margin, and `scenarios` to those of the pair in the pilot.
    """
    if scripted_tiers := {run.tier for run in pilot} & SCRIPTED_TIER_REASONS.keys():
        raise TracebenchError(f"The pilot has tier {min(scripted_tiers)}, whose runs do not vary as real ones do.")
    analysis = Analysis(pilot, options)
    pairs = [(pair.arm, pair.baseline) for pair in analysis.pairs] or [(name, name) for name in analysis.series]
    tests = [(*pair, metric) for pair in pairs for metric in options.primary or _select_metrics(analysis, *pair)]
    if not tests:
        raise TracebenchError("The pilot has no graded runs.")
    pilot_scenarios = [scenario.id for scenario in analysis.scenarios]
    forecasts = []
    for arm, baseline, name in tests:
        metric, members = METRICS[name], (analysis.series[arm], analysis.series[baseline])
        margin = options.margin or min(run.terms.margin for run in members[0].attempts)
        cells = match_scenarios(
            *(analysis.tables[series.name].select_cells([pilot_scenarios], [name]).cells for series in members)
        )
        ids = scenarios or [scenario for scenario, count in zip(pilot_scenarios, cells[0].n[0], strict=True) if count]
        if not cells[0].n.any():
            raise TracebenchError(f"No scenario of the pilot has {name} in both {arm} and {baseline}. Use --primary.")
        criteria = Criteria(margin, metric.resolution, metric.is_rate, is_primary=True)
        counts = forecast_repetitions(*cells, criteria, effect or margin, ALPHA / len(tests), len(ids))[:, 0].tolist()
        if not counts[0]:
            raise TracebenchError(
                f"The pilot has too few values of {name} to estimate their spread: record 2 or more repetitions."
            )
        runs = [(series.arm, scenario) for series in members for scenario in ids]
        amounts = {
            "repetitions": 1,
            "runs": len(runs),
            "cost_usd": estimate_cost_usd(pilot, runs),
            "hours": estimate_hours(pilot, runs, jobs),
        }
        fields: dict[str, Any] = {
            key + suffix: None if amount is None else round(amount * count, 6)
            for key, amount in amounts.items()
            for suffix, count in zip(("", "_low", "_high"), counts, strict=True)
        }
        forecasts.append(
            Forecast(arm=arm, baseline=baseline, metric=name, effect=effect or margin, scenarios=len(ids), **fields)
        )
    return forecasts


def _select_metrics(analysis: Analysis, arm: str, baseline: str) -> list[str]:
    """Return the declared primary metrics of `arm`, else the first of cost, tokens and time that both arms have."""
    if declared := get_declared_primary(analysis.series[arm]):
        return declared
    ids = [scenario.id for scenario in analysis.scenarios]
    for metric in ("cost_usd", "total_tokens"):
        if all(analysis.tables[name].select_cells([ids], [metric]).n.any() for name in (arm, baseline)):
            return [metric]
    return ["duration_ms"]
