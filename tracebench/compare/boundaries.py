"""The significance level of each look at a growing batch, by alpha spending."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
lazy from scipy import special

from tracebench.compare.estimators import Array, ignore_float_errors
from tracebench.compare.series import MIN_VERDICT_REPETITIONS
from tracebench.log.records import Stage

ALPHA = 0.05
# The first plan spends all of ALPHA, because it cannot know of later ones. All of those share this fraction more.
_EXTENSION_FRACTION = 0.2
# The overall levels at which boundaries are computed. Repeated p-values are interpolated between them.
_ALPHAS = (1e-4, 1e-3, 0.005, 0.0125, 0.025, ALPHA, 0.15, 0.5)
_GRID_POINTS_PER_DEVIATION = 12
_GRID_DEVIATIONS = 7


class Look(NamedTuple):
    """The analysis after `repetitions` of a batch that was collected in `stages`."""

    repetitions: int
    stages: tuple[Stage, ...] = ()
    """In ascending order, each of at least `MIN_VERDICT_REPETITIONS`."""

    @property
    def schedule(self) -> tuple[tuple[int, float], ...]:
        """The repetitions and the fraction of `ALPHA` of each look up to this one."""
        schedule = []
        for repetitions, fraction in _iter_looks(self.stages):
            schedule.append((repetitions, fraction))
            if repetitions >= self.repetitions:
                break
        return tuple(schedule) if self.repetitions >= MIN_VERDICT_REPETITIONS else ()

    @property
    def is_adjusted(self) -> bool:
        """Whether the level of this look is below `ALPHA`."""
        return bool(self.schedule) and self.schedule[-1][1] < 1

    @property
    def max_repetitions(self) -> int | None:
        """The limit of the last stage if that is sequential, else None."""
        return self.stages[-1].repetitions if self.stages and self.stages[-1].sequential else None

    def compute_level(self, alpha: float = ALPHA) -> float:
        """Return the nominal level of this look at which all looks together have the level `alpha`."""
        return _compute_level(self.schedule, alpha) if self.is_adjusted else alpha

    def compute_extension_level(self) -> float:
        """Return about the level of a later look: one of the current plan if that is unfinished, else of a new one."""
        if self.stages and self.repetitions < self.stages[-1].repetitions:
            return self._replace(repetitions=self.stages[-1].repetitions).compute_level()
        return ALPHA * _get_stage_fraction(max(len(self.stages), 1))

    @ignore_float_errors
    def adjust_p_values(self, p_values: Array) -> Array:
        """Return the repeated p-values: the lowest overall level at which this look rejects each of `p_values`."""
        if not self.is_adjusted:
            return p_values
        levels = np.array([*map(self.compute_level, _ALPHAS), 1])
        log_factors = np.interp(np.log(p_values), np.log(levels), np.log([*_ALPHAS, 1] / levels))
        return np.minimum(p_values * np.exp(log_factors), 1)


def _get_stage_fraction(index: int) -> float:
    return _EXTENSION_FRACTION / (index * (index + 1)) if index else 1


def _iter_looks(stages: Sequence[Stage]) -> Iterator[tuple[int, float]]:
    """Yield the repetitions and the fraction of `ALPHA` of each look. A stage spends its fraction linearly."""
    for index, (previous, stage) in enumerate(pairwise([Stage(0), *stages])):
        first = max(previous.repetitions + 1, MIN_VERDICT_REPETITIONS) if stage.sequential else stage.repetitions
        for start, end in pairwise([previous.repetitions, *range(first, stage.repetitions + 1)]):
            yield end, _get_stage_fraction(index) * (end - start) / (stage.repetitions - previous.repetitions)


@lru_cache(maxsize=4096)
def _compute_level(schedule: tuple[tuple[int, float], ...], alpha: float) -> float:
    """Return the two-sided nominal level of the last look of `schedule`, by Armitage's recursive integration."""
    increments = np.diff([0, *(repetitions for repetitions, _ in schedule)])
    total = schedule[-1][0]
    step = sqrt(max(increments.min(), total / 1000)) / _GRID_POINTS_PER_DEVIATION
    point_count = ceil(_GRID_DEVIATIONS * sqrt(total) / step)
    positions = np.arange(-point_count, point_count + 1) * step
    # The distribution of the score statistic under the null hypothesis, on the paths that have crossed no boundary.
    masses = (positions == 0).astype(float)
    for increment, (_, fraction) in zip(increments, schedule, strict=True):
        offsets = positions[abs(positions) <= _GRID_DEVIATIONS * sqrt(increment)]
        kernel = np.exp(-(offsets**2) / (2 * increment))
        masses = np.convolve(masses, kernel / kernel.sum(), "same")
        tail_masses = 2 * np.cumsum(masses[::-1])
        boundary = np.interp(alpha * fraction, tail_masses, positions[::-1] - step / 2)
        masses *= np.clip((boundary - abs(positions)) / step + 0.5, 0, 1)
    return float(2 * special.ndtr(-boundary / sqrt(total)))
