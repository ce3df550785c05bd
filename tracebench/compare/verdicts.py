"""The rules that turn estimates into verdicts, and the probability of a verdict. Vectorized like `estimators`."""

from typing import NamedTuple

import numpy as np
lazy from scipy import special

from tracebench.compare import estimators
from tracebench.compare.boundaries import ALPHA, Look
from tracebench.compare.estimators import Array, Cells, Estimate, Moments, ignore_float_errors, select_fields

MAX_REPETITIONS = 1000
"""The upper limit of a forecast of repetitions, and of a sequential plan."""
POWER = 0.8
_FUTILITY_PROBABILITY = 0.1


class Criteria(NamedTuple):
    """How to test a metric. Each field is a scalar, or has one value per comparison."""

    margin: float
    resolution: Array | float
    is_rate: Array | bool = False
    is_primary: Array | bool = False


class Intervals(NamedTuple):
    """The lower and upper bounds of every interval of a comparison."""

    difference: tuple[Array, Array]
    total_ratio: tuple[Array, Array]
    ratio: tuple[Array, Array]
    population: tuple[Array, Array]


class Hypothesis(NamedTuple):
    """The estimate that decides a verdict, and the range in which it is negligible."""

    estimate: Estimate
    low_margin: Array
    high_margin: Array

    def compute_verdict_probability(
        self, effect: Array | float, deviation: Array, level: Array | float, interval_level: float
    ) -> Array:
        """Return the probability of any verdict if the estimate is normal with mean `effect` and `deviation`."""
        error = self.estimate.error
        below, above = self.estimate.compute_critical_values(level)
        low, high = -above * error, below * error
        below, above = self.estimate.compute_critical_values(interval_level)
        equivalent_low = np.clip(self.low_margin + below * error, low, high)
        equivalent_high = np.clip(self.high_margin - above * error, equivalent_low, high)
        cumulative = special.ndtr((np.array([low, equivalent_low, equivalent_high, high]) - effect) / deviation)
        return np.asarray(cumulative[0] + cumulative[2] - cumulative[1] + 1 - cumulative[3])

    def estimate_repetitions(
        self, repetitions: Array | float, effect: Array | float, level: Array | float, interval_level: float
    ) -> Array:
        """Return the repetitions, up to `MAX_REPETITIONS`, that give a verdict with probability `POWER` at `effect`.

        `repetitions` is the number that the estimate has.
        """
        low = np.zeros(self.estimate.error.shape, int)
        high = low + MAX_REPETITIONS
        while (high - low > 1).any():
            middle = (low + high + 1) // 2
            scaled = self._replace(estimate=self.estimate.scale_sample(middle / repetitions))
            probability = scaled.compute_verdict_probability(effect, scaled.estimate.error, level, interval_level)
            is_enough = probability >= POWER
            low, high = np.where(is_enough, low, middle), np.where(is_enough, middle, high)
        return high

    @ignore_float_errors
    def detect_futility(self, look: Look, family_size: int) -> Array:
        """Return whether a verdict at the last look of the sequential plan of `look` is improbable.

        The probability is the predictive one under a flat prior, so it allows for the uncertainty of the effect.
        """
        last_look = look._replace(repetitions=look.stages[-1].repetitions)
        fraction = look.repetitions / last_look.repetitions
        probability = self._replace(estimate=self.estimate.scale_sample(1 / fraction)).compute_verdict_probability(
            self.estimate.value,
            self.estimate.error * np.sqrt(1 - fraction),
            last_look.compute_level(ALPHA / family_size),
            last_look.compute_level(),
        )
        return (probability < _FUTILITY_PROBABILITY) & (fraction < 1)


class Effects:
    """The effects of `arm` against `baseline`, over the scenarios that have values in both."""

    @ignore_float_errors
    def __init__(self, arm: Cells, baseline: Cells, criteria: Criteria) -> None:
        self.criteria = criteria
        self._cells = estimators.match_scenarios(arm, baseline)
        arm, baseline = map(estimators.borrow_variances, self._cells)
        self.arm, self.baseline = self._compute_moments(arm), self._compute_moments(baseline)
        self.difference = estimators.estimate_difference(self.arm, self.baseline)
        log_ratio = estimators.estimate_log_ratio(arm, baseline, criteria.resolution)
        self.log_ratio = Estimate._make(np.where(criteria.is_rate, np.nan, field) for field in log_ratio)
        self.uses_ratio = criteria.is_primary & np.isfinite(self.log_ratio.error)

        # A relative margin of a zero baseline has no width, and could never contain an interval.
        margin = np.where(self.baseline.value > 0, criteria.margin * self.baseline.value, criteria.resolution)
        self._total_margin = np.where(criteria.is_rate, criteria.margin, margin)
        self.hypothesis = Hypothesis(
            select_fields(self.uses_ratio, self.log_ratio, self.difference),
            np.where(self.uses_ratio, np.log1p(-criteria.margin), -self._total_margin),
            np.where(self.uses_ratio, np.log1p(criteria.margin), self._total_margin),
        )

    def _compute_moments(self, cells: Cells) -> Moments:
        mean_moments = estimators.compute_mean_moments(cells, self.criteria.resolution)
        return select_fields(self.criteria.is_rate, estimators.compute_rate_moments(cells), mean_moments)

    @ignore_float_errors
    def compute_intervals(self, level: float) -> Intervals:
        limit = np.where(self.criteria.is_rate, 1, np.inf)
        low, high = np.clip(self.difference.compute_bounds(level), -limit, limit)
        population = estimators.estimate_population_difference(*self._cells)
        population_low, population_high = np.clip(population.compute_bounds(level), -limit, limit)
        ratio_low, ratio_high = np.exp(self.log_ratio.compute_bounds(level))
        return Intervals(
            difference=(low, high),
            total_ratio=estimators.compute_fieller_bounds(self.arm, self.baseline, level),
            ratio=(ratio_low, ratio_high),
            # Other tasks cannot be known more precisely than these.
            population=(np.minimum(population_low, low), np.maximum(population_high, high)),
        )

    def find_dominant_scenario(self) -> Array:
        return estimators.find_dominant_scenario(*self._cells)

    def decide_verdicts(self, adjusted_p_values: Array, level: float) -> Array:
        """Return each verdict. The observed total vetoes a `better` or `equivalent` that only the ratio supports."""
        is_equivalent, is_better, is_worse = self._test_hypothesis(adjusted_p_values, level)
        total = self.difference.value
        is_equivalent &= abs(total) <= self._total_margin
        is_better &= self.hypothesis.estimate.value * total > 0
        return np.select([is_equivalent, is_better, is_worse], ["equivalent", "better", "worse"], "inconclusive")

    def detect_veto(self, adjusted_p_values: Array, level: float) -> Array:
        """Return whether the verdict is `inconclusive` only because of the observed total."""
        is_supported = np.any(self._test_hypothesis(adjusted_p_values, level), axis=0)
        return np.asarray(is_supported & (self.decide_verdicts(adjusted_p_values, level) == "inconclusive"))

    def _test_hypothesis(self, adjusted_p_values: Array, level: float) -> tuple[Array, Array, Array]:
        """Return whether the deciding estimate is within the margin, significantly better and significantly worse."""
        estimate, low_margin, high_margin = self.hypothesis
        low, high = estimate.compute_bounds(level)
        gain = np.where(self.criteria.is_rate, estimate.value, -estimate.value) * (adjusted_p_values < ALPHA)
        return (low_margin <= low) & (high <= high_margin), gain > 0, gain < 0


def adjust_p_values(p_values: Array) -> Array:
    """Return `p_values` adjusted by Holm's method along the last axis. A NaN is not a member of the family."""
    order = np.argsort(p_values)
    factors = np.isfinite(p_values).sum(-1, keepdims=True) - np.arange(p_values.shape[-1])
    adjusted = np.maximum.accumulate(np.take_along_axis(p_values, order, -1) * factors, -1)
    return np.minimum(np.take_along_axis(adjusted, np.argsort(order), -1), 1)
