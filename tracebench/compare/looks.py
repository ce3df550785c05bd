"""Determine which look at its data the comparison of a pair of series is."""

from collections import Counter
from itertools import groupby, islice
from operator import attrgetter

from tracebench.compare.boundaries import Look
from tracebench.compare.series import MIN_VERDICT_REPETITIONS, Series
from tracebench.compare.verdicts import MAX_REPETITIONS
from tracebench.errors import TracebenchError
from tracebench.graders.grade import Grade
from tracebench.log.records import Stage


def validate_max_repetitions(count: int, source: str) -> None:
    """Raise an error for the option `source` unless `count` is a valid limit of a sequential plan."""
    if not isinstance(count, int) or not MIN_VERDICT_REPETITIONS <= count <= MAX_REPETITIONS:
        raise TracebenchError(
            f"{source}: expected {MIN_VERDICT_REPETITIONS} to {MAX_REPETITIONS:,} repetitions, got {count}."
        )


def determine_look(arm: Series, baseline: Series, max_repetitions: int | None) -> Look:
    """Return the look of `arm` against `baseline`. `max_repetitions` replaces the stages that they recorded."""
    counts = [Counter(run.scenario for run in series.runs) for series in (arm, baseline)]
    sizes = [count[scenario] for scenario in counts[0].keys() & counts[1].keys() for count in counts] or [0]
    if max_repetitions is None:
        stages = max(_get_stages(arm), _get_stages(baseline), key=lambda stages: len(Look(max(sizes), stages).schedule))
    elif min(sizes) > max_repetitions:
        raise TracebenchError(f"--max-repetitions: {max_repetitions} is below the {min(sizes)} that {arm.name} has.")
    else:
        stages = (Stage(max_repetitions, sequential=True),)
    look = Look(max(sizes), stages)
    if look.max_repetitions and min(sizes) >= MIN_VERDICT_REPETITIONS:
        return look._replace(repetitions=min(sizes))
    return look


def truncate_runs(series: Series, repetitions: int) -> list[Grade]:
    """Return the first `repetitions` runs of each scenario of `series`."""
    return [run for _, cell in groupby(series.runs, attrgetter("scenario")) for run in islice(cell, repetitions)]


def _get_stages(series: Series) -> tuple[Stage, ...]:
    """Return the stages of `series` that could give a verdict."""
    stages = max((run.terms.stages for run in series.attempts), key=len)
    return tuple(stage for stage in stages if stage.repetitions >= MIN_VERDICT_REPETITIONS)
