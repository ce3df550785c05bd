"""Estimators of the effect of an arm against its baseline. docs/comparison.md describes and cites each method.

The functions are pure and vectorized: the last axis of `Cells` is the scenario, and every other axis is a separate
comparison. An unknown value is NaN.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy import special

type Array = NDArray[Any]

MIN_POPULATION_SCENARIOS = 5
# The degrees of freedom that the other cells must have for each cell that borrows a variance.
_DEGREES_PER_BORROWED_VARIANCE = 2
_MAX_RATE_VARIANCE = 0.25
# The limit for a cell with a single nonzero value, whose estimate of the variance of its log mean is infinite.
_MAX_LOG_VARIANCE = 1.0
# Few values understate the skewness, so it is multiplied by 1 + this / sqrt(degrees of freedom).
# The value is calibrated by simulation.
_SKEWNESS_INFLATION = 8

ignore_float_errors = np.errstate(divide="ignore", invalid="ignore", over="ignore")


class Cells(NamedTuple):
    """The number of values of one arm in each scenario, and their mean and sample variance."""

    n: Array
    mean: Array
    variance: Array

    @property
    def scenario_count(self) -> Array:
        return np.asarray((self.n > 0).sum(-1))

    @property
    @ignore_float_errors
    def size(self) -> Array:
        """The effective sample size of the mean with equal weight per scenario."""
        return np.asarray(self.scenario_count**2 / self.sum_values(1 / self.n))

    def sum_values(self, values: Array) -> Array:
        """Return the sum of `values` over the scenarios that have a value."""
        return np.asarray(np.where(self.n > 0, values, 0).sum(-1))

    @ignore_float_errors
    def average_values(self, values: Array) -> Array:
        return np.asarray(self.sum_values(values) / self.scenario_count)


class Estimate(NamedTuple):
    """An estimate and its sampling distribution, which give an interval at any significance level."""

    value: Array
    """The observed effect. Every interval contains it."""
    low_center: Array
    high_center: Array
    """With `low_center`, the point from which that bound is measured: `value`, shrunk or corrected for bias."""
    error: Array
    degrees_of_freedom: Array
    low_skewness: Array
    high_skewness: Array
    """With `low_skewness`, the non-negative skewness that extends that side of the interval."""

    def compute_critical_values(self, level: Array | float) -> tuple[Array, Array]:
        """Return the distances of the lower and upper bound from their centers, in standard errors."""
        quantile = -special.stdtrit(self.degrees_of_freedom, level / 2)
        extension = (2 * quantile**2 + 1) / 6  # The first Cornish-Fisher term of a t statistic.
        return quantile + self.low_skewness * extension, quantile + self.high_skewness * extension

    def compute_bounds(self, level: Array | float) -> tuple[Array, Array]:
        """Return the bounds of the interval whose coverage is 1 - `level`."""
        below, above = self.compute_critical_values(level)
        low, high = self.low_center - below * self.error, self.high_center + above * self.error
        return np.minimum(low, self.value), np.maximum(high, self.value)

    @ignore_float_errors
    def compute_p_value(self) -> Array:
        """Return the lowest level at which the interval excludes 0."""
        skewness = np.where(self.value < 0, self.high_skewness, self.low_skewness)
        distance = np.where(self.value < 0, -self.high_center, self.low_center) * (self.value != 0)
        excess = np.maximum(distance / self.error - skewness / 6, 0)
        quantile = 2 * excess / (1 + np.sqrt(1 + 4 * skewness * excess / 3))
        return np.asarray(2 * special.stdtr(self.degrees_of_freedom, -quantile))

    def scale_sample(self, factor: Array | float) -> Self:
        """Return the estimate that `factor` times as many runs with the same means and variances would give."""
        root = np.sqrt(factor)
        return self._replace(
            error=self.error / root,
            degrees_of_freedom=self.degrees_of_freedom * factor,
            low_skewness=self.low_skewness / root,
            high_skewness=self.high_skewness / root,
        )


class Moments(NamedTuple):
    """The estimate of one arm's mean, and the moments of that estimate."""

    value: Array
    center: Array
    variance: Array
    third_moment: Array
    satterthwaite: Array
    """This arm's term in the denominator of Satterthwaite's degrees of freedom."""


def select_fields[T: (Estimate, Moments)](condition: Array | bool, first: T, second: T) -> T:
    """Return `first` where `condition` is true, and `second` elsewhere."""
    return type(first)(*(np.where(condition, *fields) for fields in zip(first, second, strict=True)))


def match_scenarios(arm: Cells, baseline: Cells) -> tuple[Cells, Cells]:
    """Return `arm` and `baseline` without the scenarios in which either has no value."""
    is_shared = (arm.n > 0) & (baseline.n > 0)
    return arm._replace(n=arm.n * is_shared), baseline._replace(n=baseline.n * is_shared)


@ignore_float_errors
def borrow_variances(cells: Cells) -> Cells:
    """Give each cell with one value the pooled coefficient of variation of the others, if they have enough values."""
    degrees = np.where((cells.n > 1) & (cells.mean > 0), cells.n - 1, 0)
    total_degrees = np.maximum(cells.n - 1, 0).sum(-1, keepdims=True)
    pooled = np.where(degrees > 0, degrees * cells.variance / cells.mean**2, 0).sum(-1, keepdims=True)
    pooled /= np.maximum(degrees.sum(-1, keepdims=True), 1)
    is_single = cells.n == 1
    can_borrow = total_degrees >= _DEGREES_PER_BORROWED_VARIANCE * is_single.sum(-1, keepdims=True)
    return cells._replace(variance=np.where(is_single & can_borrow, pooled * cells.mean**2, cells.variance))


@ignore_float_errors
def compute_mean_moments(cells: Cells, resolution: Array | float) -> Moments:
    """Return the moments of the mean of `cells`. `resolution` is the smallest meaningful difference of two values."""
    mean = cells.average_values(cells.mean)
    return _sum_cell_moments(cells, mean, mean, cells.variance / cells.n, resolution)


@ignore_float_errors
def compute_log_moments(cells: Cells, resolution: Array | float) -> Moments:
    """Return the moments of the mean of the logarithms of the cell means. They are NaN if a cell mean is 0."""
    means = np.where(cells.mean > 0, cells.mean, np.nan)
    # Divide by the unbiased estimate of the squared mean: the square of the mean understates the result under skew.
    squared_errors = cells.variance / cells.n
    squared_means = means**2 - np.where(cells.n > 1, squared_errors, 0)
    variances = np.minimum(squared_errors / np.maximum(squared_means, 0), _MAX_LOG_VARIANCE)
    value = cells.average_values(np.log(means))
    center = value + cells.average_values(variances) / 2  # The logarithm of a mean is too low by half its variance.
    relative_resolution = resolution * np.sqrt(cells.average_values(means**-2))
    # The second-order term is the variance that the correction adds.
    return _sum_cell_moments(cells, value, center, variances + variances**2, relative_resolution)


def _sum_cell_moments(
    cells: Cells, value: Array, center: Array, variances: Array, resolution: Array | float
) -> Moments:
    """Return the moments of a mean over scenarios, given the `variances` of its terms."""
    count, size = cells.scenario_count, cells.size
    variance = cells.sum_values(variances) / count**2
    degrees = np.maximum(cells.sum_values(cells.n - 1), 1)
    skewness = _compute_lognormal_skewness(cells.mean, cells.variance) / np.sqrt(cells.n)
    third_moment = cells.sum_values(skewness * variances**1.5) / count**3 * (1 + _SKEWNESS_INFLATION / np.sqrt(degrees))
    satterthwaite = cells.sum_values(variances**2 / np.maximum(cells.n - 1, 1)) / count**4
    # Equal values do not prove a variance of 0, so assume at least that one more run differs by `resolution`.
    min_variance = resolution**2 * (size + 1) / (size + 2) ** 3
    satterthwaite = np.where(variance < min_variance, min_variance**2 / degrees, satterthwaite)
    return Moments(value, center, np.maximum(variance, min_variance), third_moment, satterthwaite)


def _compute_lognormal_skewness(mean: Array, variance: Array) -> Array:
    """Return the skewness of a log-normal variable. A sample's own skewness is lowest when it misses the tail."""
    variation = np.where(mean > 0, np.sqrt(variance) / mean, 0)
    return np.asarray(3 * variation + variation**3)


@ignore_float_errors
def compute_rate_moments(cells: Cells) -> Moments:
    """Return the moments of a rate after adding one success and one failure, as Agresti and Caffo do.

    The variance is the lower of the pooled one and the one within scenarios, to which the added values contribute at
    most 1.
    """
    size, mean = cells.size, cells.average_values(cells.mean)
    center = (mean * size + 1) / (size + 2)
    deviations = np.where(cells.n > 1, cells.variance * (cells.n - 1) / cells.n, 0)
    pooled = size * cells.average_values(cells.mean**2 + deviations) + 1 - (size + 2) * center**2
    variances = np.where(cells.n > 1, cells.variance, _MAX_RATE_VARIANCE) / cells.n
    stratified = size**2 * cells.sum_values(variances) / cells.scenario_count**2 + 1
    zeros = np.zeros_like(mean)
    return Moments(mean, center, np.minimum(pooled, stratified) / (size + 2) ** 2, zeros, zeros)


@ignore_float_errors
def estimate_difference(arm: Moments, baseline: Moments, weight: Array | float = 1) -> Estimate:
    """Estimate `arm` minus `weight` times `baseline`."""
    variance = arm.variance + weight**2 * baseline.variance
    skewness = (arm.third_moment - weight**3 * baseline.third_moment) / variance**1.5
    center = arm.center - weight * baseline.center
    return Estimate(
        value=arm.value - weight * baseline.value,
        low_center=center,
        high_center=center,
        error=np.sqrt(variance),
        degrees_of_freedom=variance**2 / (arm.satterthwaite + weight**4 * baseline.satterthwaite),
        low_skewness=np.maximum(-skewness, 0),
        high_skewness=np.maximum(skewness, 0),
    )


def estimate_log_ratio(arm: Cells, baseline: Cells, resolution: Array | float) -> Estimate:
    """Estimate the mean over scenarios of log(arm mean / baseline mean), with and without the bias correction."""
    estimate = estimate_difference(compute_log_moments(arm, resolution), compute_log_moments(baseline, resolution))
    return estimate._replace(
        low_center=np.minimum(estimate.low_center, estimate.value),
        high_center=np.maximum(estimate.high_center, estimate.value),
    )


@ignore_float_errors
def compute_fieller_bounds(arm: Moments, baseline: Moments, level: float) -> tuple[Array, Array]:
    """Return the interval of `arm` / `baseline`, whose upper bound is infinite if `baseline` may be 0.

    It contains 1 whenever the interval of the difference contains 0.
    """
    ratio = np.where(baseline.value > 0, arm.value / baseline.value, np.nan)
    below, above = np.maximum(
        estimate_difference(arm, baseline).compute_critical_values(level),
        estimate_difference(arm, baseline, ratio).compute_critical_values(level),
    )

    def solve_quadratic(critical_value: Array) -> tuple[Array, Array]:
        quadratic = baseline.center**2 - critical_value**2 * baseline.variance
        linear = arm.center * baseline.center
        constant = arm.center**2 - critical_value**2 * arm.variance
        total = linear + np.sqrt(np.maximum(linear**2 - quadratic * constant, 0))
        return np.where(constant <= 0, 0, constant / total), np.where(quadratic <= 0, np.inf, total / quadratic)

    return np.minimum(solve_quadratic(below)[0], ratio), np.maximum(solve_quadratic(above)[1], ratio)


@ignore_float_errors
def estimate_population_difference(arm: Cells, baseline: Cells) -> Estimate:
    """Estimate the mean difference with the scenario as the sampling unit. It is NaN for too few scenarios."""
    count = np.where(arm.scenario_count >= MIN_POPULATION_SCENARIOS, arm.scenario_count, np.nan)

    def compute_central_moments(values: Array) -> tuple[Array, Array, Array]:
        mean = arm.average_values(values)
        deviations = values - mean[..., None]
        third_moment = arm.sum_values(deviations**3) * count / (count - 1) / (count - 2)
        return mean, arm.sum_values(deviations**2) / (count - 1), third_moment

    difference, variance, third_moment = compute_central_moments(arm.mean - baseline.mean)
    # An effect that is proportional to the size of a scenario inherits the skewness of the sizes.
    size, size_variance, _ = compute_central_moments(arm.mean + baseline.mean)
    proportional_variance = np.minimum(np.where(size > 0, size_variance * (difference / size) ** 2, 0), variance)
    implied = np.sign(difference) * _compute_lognormal_skewness(size, size_variance) * proportional_variance**1.5
    scale = np.where(variance > 0, variance**-1.5 / np.sqrt(count), 0) * (1 + _SKEWNESS_INFLATION / np.sqrt(count - 1))
    return Estimate(
        value=difference,
        low_center=difference,
        high_center=difference,
        error=np.sqrt(variance / count),
        degrees_of_freedom=count - 1,
        low_skewness=np.maximum(-np.minimum(third_moment, implied), 0) * scale,
        high_skewness=np.maximum(np.maximum(third_moment, implied), 0) * scale,
    )


@ignore_float_errors
def find_dominant_scenario(arm: Cells, baseline: Cells) -> Array:
    """Return the index of the scenario without which the mean difference would be less than half as large, or -1."""
    difference = arm.average_values(arm.mean - baseline.mean)
    contributions = np.where(arm.n > 0, (arm.mean - baseline.mean) / difference[..., None], 0)
    count = arm.scenario_count
    is_dominated = (count > 1) & (difference != 0) & (count - contributions.max(-1) < (count - 1) / 2)
    return np.asarray(np.where(is_dominated, contributions.argmax(-1), -1))
