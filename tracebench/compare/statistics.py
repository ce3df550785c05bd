"""Turn the cells of an arm and its baseline into comparisons, with intervals, p-values and verdicts."""

from collections.abc import Mapping, Sequence
from itertools import product
from math import isfinite
from typing import NamedTuple

import numpy as np

from tracebench.compare.boundaries import ALPHA, Look
from tracebench.compare.estimators import Array, Estimate
from tracebench.compare.metrics import METRICS
from tracebench.compare.result import Comparison, Pair, Scope
from tracebench.compare.samples import CellTable, Sample, round_difference, round_significant
from tracebench.compare.series import MAX_INCOMPLETE_PERCENT, MIN_VERDICT_REPETITIONS, is_too_incomplete
from tracebench.compare.verdicts import MAX_REPETITIONS, Criteria, Effects, Hypothesis, adjust_p_values
from tracebench.text import format_count


class PairData(NamedTuple):
    """The cells of a pair of arms, and what limits its verdicts."""

    pair: Pair
    arm: CellTable
    baseline: CellTable
    look: Look
    scripted_reason: str | None = None
    """Why the tier of the arms allows no verdict."""
    invalid_reason: str | None = None
    """Why these runs allow no verdict: activation failed, or the arms are not comparable."""


class ComparisonSet:
    """The comparisons of one pair in `metrics` for each of `groups`, which maps labels to scenario ids."""

    def __init__(
        self, data: PairData, scope: Scope, groups: Mapping[str | None, Sequence[str]], metrics: Sequence[str]
    ) -> None:
        self.data = data
        arm, baseline = (table.select_cells(groups.values(), metrics) for table in (data.arm, data.baseline))
        keys = list(product(groups, metrics))
        self.is_primary = np.array([scope == "overall" and name in data.pair.primary for _, name in keys])
        criteria = Criteria(
            margin=data.pair.margin,
            resolution=np.array([METRICS[name].resolution for _, name in keys]),
            is_rate=np.array([METRICS[name].is_rate for _, name in keys]),
            is_primary=self.is_primary,
        )
        self.effects = Effects(arm.cells, baseline.cells, criteria)
        samples = zip(arm.list_samples(baseline), baseline.list_samples(arm), strict=True)
        self.comparisons = [
            _build_comparison(data, scope, group, name, *pair)
            for (group, name), pair in zip(keys, samples, strict=True)
        ]
        p_values = self.effects.hypothesis.estimate.compute_p_value()
        self._add_estimates(p_values, groups)
        is_eligible = [comparison.reason is None for comparison in self.comparisons]
        self.repeated_p_values = data.look.adjust_p_values(np.where(is_eligible, p_values, np.nan))

    def _add_estimates(self, p_values: Array, groups: Mapping[str | None, Sequence[str]]) -> None:
        intervals = self.effects.compute_intervals(self.data.look.compute_level())
        columns = {
            "p_value": p_values,
            "low": intervals.difference[0],
            "high": intervals.difference[1],
            "percent_low": _convert_to_percent(intervals.total_ratio[0]),
            "percent_high": _convert_to_percent(intervals.total_ratio[1]),
            "ratio": np.exp(self.effects.log_ratio.value).round(12),
            "ratio_low": intervals.ratio[0],
            "ratio_high": intervals.ratio[1],
            "population_low": intervals.population[0],
            "population_high": intervals.population[1],
        }
        for field, values in columns.items():
            for comparison, value in zip(self.comparisons, values.tolist(), strict=True):
                if isfinite(value):
                    setattr(comparison, field, round_significant(value))
        for comparison, index in zip(self.comparisons, self.effects.find_dominant_scenario().tolist(), strict=True):
            if comparison.p_value is None:
                comparison.reason = comparison.reason or "too many scenarios have a single value to estimate the spread"
            elif index >= 0 and comparison.p_value < ALPHA:
                comparison.dominant_scenario = groups[comparison.group][index]

    def add_verdicts(self, adjusted_p_values: Array, family_sizes: Array) -> None:
        """Set the verdicts. `family_sizes` has, for each comparison, the number of undecided tests in its family."""
        look = self.data.look
        level = look.compute_level()
        hypothesis = self.effects.hypothesis
        verdicts = self.effects.decide_verdicts(adjusted_p_values, level)
        is_eligible = np.isfinite(adjusted_p_values)
        is_opposed = hypothesis.estimate.value * self.effects.difference.value < 0
        for index in np.flatnonzero(is_eligible):
            comparison = self.comparisons[index]
            comparison.adjusted_p_value = round_significant(adjusted_p_values[index])
            comparison.verdict = verdicts[index].item()
            comparison.total_disagrees = bool(is_opposed[index] and adjusted_p_values[index] < ALPHA)

        indexes = np.flatnonzero(is_eligible & (verdicts == "inconclusive"))
        open_hypotheses = Hypothesis(
            Estimate._make(field[indexes] for field in hypothesis.estimate),
            hypothesis.low_margin[indexes],
            hypothesis.high_margin[indexes],
        )
        repetitions = np.array([self.comparisons[index].repetitions for index in indexes])
        next_level = look.compute_extension_level()
        totals = open_hypotheses.estimate_repetitions(
            repetitions, open_hypotheses.estimate.value, next_level / np.maximum(family_sizes[indexes], 1), next_level
        )
        is_vetoed = self.effects.detect_veto(adjusted_p_values, level)
        for index, total in zip(indexes, totals.tolist(), strict=True):
            _explain_inconclusive(self.comparisons[index], total, is_vetoed[index])
        if look.max_repetitions:
            for index in indexes[self.is_primary[indexes]]:
                self.comparisons[index].futile = bool(hypothesis.detect_futility(look, int(family_sizes[index]))[index])


def decide_comparisons(sets: Sequence[ComparisonSet], primary_count: int) -> list[Comparison]:
    """Return the comparisons of `sets` with their verdicts. `primary_count` is the number of primary ones.

    The primary metrics form one Holm family, the other headline metrics a second, and the rest a third.
    """
    comparisons = [comparison for member in sets for comparison in member.comparisons]
    if not comparisons:
        return []
    families = np.array([comparison.primary + comparison.headline for comparison in comparisons])
    p_values = np.concatenate([member.repeated_p_values for member in sets])
    adjusted, family_sizes = np.full_like(p_values, np.nan), np.zeros_like(families)
    for family in set(families):
        is_member = families == family
        adjusted[is_member] = adjust_p_values(p_values[is_member])
        family_sizes[is_member] = (adjusted[is_member] >= ALPHA).sum()

    offsets = np.cumsum([len(member.comparisons) for member in sets])[:-1]
    for member, member_p_values, sizes in zip(
        sets, np.split(adjusted, offsets), np.split(family_sizes, offsets), strict=True
    ):
        if member.data.look.max_repetitions and member.is_primary.any():
            # The verdict of a stopped arm must not depend on the later runs of others, so their p-values count as 1.
            primary_p_values = member.repeated_p_values[member.is_primary]
            padded = np.concatenate([primary_p_values, np.ones(primary_count - len(primary_p_values))])
            member_p_values[member.is_primary] = adjust_p_values(padded)[: len(primary_p_values)]
            sizes[member.is_primary] = primary_count
        member.add_verdicts(member_p_values, sizes)
    return comparisons


def _explain_inconclusive(comparison: Comparison, total_repetitions: int, is_vetoed: bool) -> None:
    """Set `reason`, and `more_repetitions` unless the total vetoes the verdict, which more runs may not change."""
    if comparison.total_disagrees:
        comparison.reason = "a typical scenario improves, but the total points the other way"
    elif is_vetoed:
        comparison.reason = "a typical scenario is within the margin, but the total is not"
    elif total_repetitions >= MAX_REPETITIONS:
        comparison.more_repetitions = MAX_REPETITIONS
        comparison.reason = f"over {MAX_REPETITIONS:,} repetitions would be needed to settle it"
    else:
        comparison.more_repetitions = max(total_repetitions - comparison.repetitions, 1)
        comparison.reason = f"about {format_count(comparison.more_repetitions, 'more repetition')} would settle it"


def _build_comparison(
    data: PairData, scope: Scope, group: str | None, metric: str, arm: Sample, baseline: Sample
) -> Comparison:
    """Return a comparison without intervals or a verdict. Its `reason` is set if the samples allow no verdict."""
    pair = data.pair
    repetitions = min(arm.repetitions, baseline.repetitions)
    missing_reason = _describe_missing_values(pair, metric, arm, baseline)
    comparison = Comparison(
        arm=pair.arm,
        baseline=pair.baseline,
        metric=metric,
        headline=METRICS[metric].role == "headline" or metric in pair.primary,
        primary=scope == "overall" and metric in pair.primary,
        scope=scope,
        group=group,
        baseline_value=baseline.statistic.value,
        value=arm.statistic.value,
        margin=pair.margin,
        baseline_n=baseline.n,
        n=arm.n,
        baseline_incomplete=baseline.incomplete,
        incomplete=arm.incomplete,
        scenarios=arm.scenarios,
        repetitions=repetitions,
        sound=not (data.invalid_reason or missing_reason),
    )
    if arm.mean is not None and baseline.mean is not None:
        comparison.difference = round_difference(arm.mean, baseline.mean)
        if baseline.mean > 0:
            comparison.percent = round_significant(_convert_to_percent(arm.mean / baseline.mean).item())

    if reason := data.scripted_reason or data.invalid_reason:
        comparison.reason = reason
    elif arm.n and repetitions < MIN_VERDICT_REPETITIONS:
        count = format_count(repetitions, "repetition")
        comparison.reason = f"a smoke test: {count}, and a verdict needs {MIN_VERDICT_REPETITIONS}"
    else:
        comparison.reason = missing_reason
    return comparison


def _convert_to_percent(ratio: Array | float) -> Array:
    return np.asarray((ratio - 1) * 100).round(8)


def _describe_missing_values(pair: Pair, metric: str, arm: Sample, baseline: Sample) -> str | None:
    """Return why `arm` and `baseline` have too few values of `metric` for a verdict, or None if they have enough."""
    if not arm.runs:
        subject = "scenario with expected facts" if metric == "recall" else "scenario"
        return f"no {subject} was run by both arms"
    if arm.incomplete == arm.runs and baseline.incomplete == baseline.runs:
        return "every value of both arms is missing or cut short"
    for name, sample in ((pair.arm, arm), (pair.baseline, baseline)):
        if is_too_incomplete(sample.statistic):
            return (
                f"{sample.incomplete} of {sample.runs} values of {name} are missing or cut short, "
                f"which is over {MAX_INCOMPLETE_PERCENT}%"
            )
    return None
