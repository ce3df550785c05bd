"""Group grades into series, decide which runs a comparison counts, and select the baseline of each series."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct

from tracebench.compare.metrics import METRICS, get_continuation_metrics
from tracebench.compare.result import BaselineSource, InclusionStatus, Statistic
from tracebench.errors import TracebenchError, suggest_name
from tracebench.graders.grade import CENSORED_REASONS, Grade
from tracebench.log.records import Tier

MIN_VERDICT_REPETITIONS = 5
MIN_RELEASE_REPETITIONS = 10
MAX_INCOMPLETE_PERCENT = 10

# Arm names that suggest a baseline, most likely first.
_BASELINE_NAMES = (
    *("baseline", "base", "control", "native", "builtin", "built-in", "default", "vanilla", "plain", "bare"),
    *("none", "off", "without", "disabled", "before", "old", "main"),
)
_METRIC_READERS = [metric.read for metric in METRICS.values()]


class Series(Struct, eq=False):
    """The runs of one arm in one batch and tier. Runs of different series are never pooled."""

    name: str
    arm: str
    batch: str
    tier: Tier
    attempts: list[Grade]
    """Sorted by scenario and repetition."""
    runs: list[Grade]
    """The attempts that were not replaced."""
    counted: list[Grade]
    """The runs for which `is_counted` is true."""

    @property
    def declared_baseline(self) -> str | None:
        return next((run.baseline for run in self.attempts if run.baseline), None)

    @property
    def client(self) -> str:
        return ", ".join(sorted({run.client for run in self.attempts}))


class Baseline(NamedTuple):
    series: Series
    source: BaselineSource


def get_inclusion_status(run: Grade) -> InclusionStatus:
    """Return whether a comparison counts `run`, counts it as censored (`cut_short`), or excludes it."""
    if run.replaced:
        return "replaced"
    if run.outcome != "invalid":
        return "counted"
    return "cut_short" if run.invalid_reason in CENSORED_REASONS else "left_out"


def is_counted(run: Grade) -> bool:
    return get_inclusion_status(run) in ("counted", "cut_short")


def expects_facts(run: Grade) -> bool:
    """Return whether the scenario of `run` has expected facts, even if the run has no answer and hence no recall."""
    return run.recall is not None or any(check.name.startswith("fact:") for check in run.checks)


def get_metric_values(run: Grade) -> list[float | None]:
    """Return the values of `run` in the order of `METRICS`. All are None if the run is not counted."""
    if not is_counted(run):
        return [None] * len(METRICS)
    continuation = get_continuation_metrics(run)
    return [read(run, continuation) for read in _METRIC_READERS]


def has_activation_failure(run: Grade) -> bool:
    """Return whether activation failed in `run`, even if its `invalid_reason` is a timeout or an outage."""
    return run.invalid_reason == "activation" or run.activation.valid is False


def count_activation_failures(series: Series) -> int:
    return sum(map(has_activation_failure, series.runs))


def is_too_incomplete(statistic: Statistic) -> bool:
    """Return whether over `MAX_INCOMPLETE_PERCENT` of the values of `statistic` are missing or censored."""
    return statistic.incomplete * 100 > statistic.runs * MAX_INCOMPLETE_PERCENT


def count_occurrences(texts: Iterable[str]) -> dict[str, int]:
    """Return the count of each of `texts`, sorted by descending count and then by text."""
    return dict(Counter(sorted(texts)).most_common())


def split_into_series(grades: Iterable[Grade]) -> list[Series]:
    """Group `grades` by batch, arm and tier. Batches keep their input order, and everything else is sorted."""
    batches: dict[str, dict[str, dict[Tier, list[Grade]]]] = {}
    for run in grades:
        batches.setdefault(run.batch, {}).setdefault(run.arm, {}).setdefault(run.tier, []).append(run)

    series_by_name: dict[str, Series] = {}
    for batch, arms in batches.items():
        for arm, tiers in sorted(arms.items()):
            for tier, attempts in sorted(tiers.items()):
                name = arm
                if len(batches) > 1:
                    name += f"@{batch}"
                if len(tiers) > 1:
                    name += f" ({tier})"
                while name in series_by_name:  # An arm's name may itself contain "@".
                    name += "'"
                attempts.sort(key=lambda run: (run.scenario, run.repetition, not run.replaced, run.run))
                runs = [run for run in attempts if not run.replaced]
                series_by_name[name] = Series(name, arm, batch, tier, attempts, runs, list(filter(is_counted, runs)))
    return list(series_by_name.values())


def select_baselines(all_series: Sequence[Series], option: str | None) -> dict[Series, Baseline]:
    """Return the baseline of each of `all_series` that has one. `option` is the value of `--baseline`."""
    requested = [series for series in all_series if option in (series.name, series.arm)]
    if requested:
        baselines = {
            series: Baseline(_select_closest(series, requested), "option")
            for series in all_series
            if series not in requested
        }
        return baselines | _match_across_batches(requested, requested[0].batch)

    batches = list(dict.fromkeys(series.batch for series in all_series))
    if option is not None and (option not in batches or len(batches) == 1):
        hint = suggest_name(option, [series.name for series in all_series])
        raise TracebenchError(f'--baseline: no arm "{option}" in {", ".join(batches)}. {hint}')

    baselines = _match_across_batches(all_series, option or batches[0])
    matched = {*baselines, *(baseline.series for baseline in baselines.values())}
    for series in all_series:
        if series not in matched and (baseline := _find_baseline(series, all_series)):
            baselines[series] = baseline
    return baselines


def _match_across_batches(all_series: Sequence[Series], reference_batch: str) -> dict[Series, Baseline]:
    """Pair each series outside `reference_batch` with the same arm in `reference_batch`."""
    baselines = {}
    for series in all_series:
        candidates = [other for other in all_series if (other.batch, other.arm) == (reference_batch, series.arm)]
        if candidates and series.batch != reference_batch:
            baselines[series] = Baseline(_select_closest(series, candidates), "batch")
    return baselines


def _find_baseline(series: Series, all_series: Sequence[Series]) -> Baseline | None:
    """Return the baseline that the bench declares for `series` or, if it declares none, the most likely one."""
    if declared_arm := series.declared_baseline:
        candidates = [other for other in all_series if other.arm == declared_arm]
        if not candidates or declared_arm == series.arm:
            return None
        return Baseline(_select_closest(series, candidates), "bench")

    declared_arms = {other.declared_baseline for other in all_series}
    if series.arm in declared_arms:
        return None
    candidates = [other for other in all_series if other.client == series.client]
    if all(other.arm == series.arm for other in candidates):
        candidates = list(all_series)
    arm = min(candidates, key=lambda other: (other.arm not in declared_arms, _rank_as_baseline(other))).arm
    if arm == series.arm:
        return None
    return Baseline(_select_closest(series, [other for other in candidates if other.arm == arm]), "default")


def _rank_as_baseline(series: Series) -> tuple[bool, int, bool, str]:
    """Return a sort key that is lowest for the most likely baseline: by arm name, then by absence of an add-on."""
    name = series.arm.casefold().replace("_", "-")
    ranks = [rank for rank, keyword in enumerate(_BASELINE_NAMES) if f"-{keyword}-" in f"-{name}-"]
    stamps = (run.stamp for run in series.attempts)
    has_addon = any(stamp.hooks or stamp.servers or stamp.plugins or stamp.skills for stamp in stamps)
    return name not in _BASELINE_NAMES, min(ranks, default=len(_BASELINE_NAMES)), has_addon, series.arm


def _select_closest(series: Series, candidates: Sequence[Series]) -> Series:
    """Return the first of `candidates`, preferring the batch of `series` and then its tier."""
    return min(candidates, key=lambda other: (other.batch != series.batch, other.tier != series.tier))
