"""The text of forecasts: for `power`, for `run --dry-run`, and of what `run --until-verdict` saved."""

from collections.abc import Callable, Iterator, Sequence

from tracebench.batch.budget import format_amount
from tracebench.batch.plan import Batch
from tracebench.compare.analysis import ComparisonOptions
from tracebench.compare.metrics import METRICS
from tracebench.compare.power import Forecast, estimate_cost_usd, estimate_hours, forecast_batch
from tracebench.compare.verdicts import MAX_REPETITIONS
from tracebench.errors import TracebenchError
from tracebench.graders.grade import Grade
from tracebench.grading.cache import load_grading
from tracebench.log.records import LookRecord, PlannedRun, RunHeader
from tracebench.log.store import Store
from tracebench.text import format_count


def format_forecast(forecast: Forecast) -> str:
    metric = METRICS[forecast.metric]
    effect = f"{forecast.effect * 100:g}{' points' if metric.is_rate else '%'}"
    subject = forecast.arm if forecast.arm == forecast.baseline else f"{forecast.arm} against {forecast.baseline}"
    amounts: list[tuple[str, str, Callable[[float], str]]] = [
        ("repetitions", "Repetitions", "{:,}".format),
        ("runs", "Runs", "{:,}".format),
        ("cost_usd", "Cost", _format_cost),
        ("hours", "Time", _format_hours),
    ]
    lines = [
        f"{subject}: 80% power at {effect} in {forecast.metric}, over {format_count(forecast.scenarios, 'scenario')}"
    ]
    for key, title, format_number in amounts:
        value, low, high = (getattr(forecast, key + suffix) for suffix in ("", "_low", "_high"))
        text = "unknown" if value is None else f"{format_number(value)} ({format_number(low)} to {format_number(high)})"
        lines.append(f"  {title:<12} {text}")
    if forecast.repetitions_high >= MAX_REPETITIONS:
        lines.append(f"  The forecast stops at {MAX_REPETITIONS:,} repetitions: more may be needed.")
    return "\n".join(lines)


def describe_expected_spend(store: Store, batch: Batch, jobs: int) -> Iterator[str]:
    """Yield what the remaining runs of `batch` are likely to cost and what a verdict needs, if `store` has a pilot."""
    name = _find_pilot(store, batch.remaining_runs) if batch.header.tier == "live" else None
    if name is None:
        return
    arms = {run.arm for run in batch.header.plan}
    pilot = [run for run in load_grading(store, name, None, batch.graders).iter_grades() if run.arm in arms]
    if spend := _format_spend(pilot, batch.remaining_runs, jobs):
        yield f"Based on batch {name}, all these runs would take {spend}."
    options = ComparisonOptions(primary=batch.header.primary, margin=batch.bench.file.margin)
    scenarios = sorted({run.scenario for run in batch.header.plan})
    try:
        yield from map(format_forecast, forecast_batch(pilot, options, jobs=jobs, scenarios=scenarios))
    except TracebenchError as error:
        yield f"Batch {name} gives no forecast of repetitions. {error}"


def describe_saving(
    store: Store, batch: Batch, look: LookRecord, skipped_runs: Sequence[PlannedRun], jobs: int
) -> Iterator[str]:
    """Yield where each arm of `batch` stopped, and what `skipped_runs` would have taken."""
    for decision in look.decisions:
        verdicts = ", ".join(f"{verdict} on {metric}" for metric, verdict in decision.verdicts.items())
        yield f"{decision.arm} stopped after {format_count(decision.repetitions, 'repetition')}: {verdicts}."
    saving = f"Saved {len(skipped_runs):,} of {format_count(len(batch.header.plan), 'planned run')}"
    grades = list(load_grading(store, batch.header.batch, None, batch.graders).iter_grades())
    spend = _format_spend(grades, skipped_runs, jobs) if skipped_runs else ""
    yield f"{saving}: {spend}." if spend else f"{saving}."


def _find_pilot(store: Store, runs: Sequence[PlannedRun]) -> str | None:
    """Return the latest batch of real runs that has each arm of `runs`, in one of their scenarios."""
    arms, scenarios = {run.arm for run in runs}, {run.scenario for run in runs}
    for name in reversed(store.list_batches()):
        headers = [chain.header for chain in store.list_chains(RunHeader, name)]
        real_arms = {run.arm for run in headers if run.scenario in scenarios and run.tier in ("live", "imported")}
        if arms and arms <= real_arms:
            return name
    return None


def _format_spend(pilot: Sequence[Grade], runs: Sequence[PlannedRun], jobs: int) -> str:
    """Return the expected cost and time of `runs`, omitting what `pilot` does not report."""
    cells = [(run.arm, run.scenario) for run in runs]
    amounts = (estimate_cost_usd(pilot, cells), _format_cost), (estimate_hours(pilot, cells, jobs), _format_hours)
    return " and ".join(f"about {format_number(amount)}" for amount, format_number in amounts if amount is not None)


def _format_cost(cost_usd: float) -> str:
    return format_amount(cost_usd, "usd")


def _format_hours(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} h"
    return f"{hours * 60:.0f} min" if hours * 60 >= 1 else f"{hours * 3600:.1f} s"
