"""Build a `Report` from stored batches or from grades."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import comb
from operator import attrgetter
from statistics import fmean
from typing import Literal

from tracebench import __version__
from tracebench.compare.analysis import BREAKDOWN_SCOPES, Analysis, ComparisonOptions
from tracebench.compare.coverage import Coverage
from tracebench.compare.gates import Gate, evaluate_gate, validate_gate_arms
from tracebench.compare.judges import summarize_judge
from tracebench.compare.metrics import HEADLINE_METRICS, METRICS, get_continuation_metrics
from tracebench.compare.playback import summarize_playback
from tracebench.compare.profile import Profile, build_profile
from tracebench.compare.result import (
    ActivationTotal,
    ArmResult,
    Cell,
    HookTotal,
    Pareto,
    ParetoPoint,
    Proportion,
    Reliability,
    Report,
    RunResult,
    ServerTotal,
    ToolTotal,
)
from tracebench.compare.samples import round_significant
from tracebench.compare.series import (
    Series,
    count_activation_failures,
    count_occurrences,
    get_inclusion_status,
    has_activation_failure,
    is_counted,
    is_too_incomplete,
)
from tracebench.compare.skills import summarize_instructions, summarize_skills
from tracebench.compare.validity import assess_validity, format_answer
from tracebench.errors import TracebenchError
from tracebench.graders.calls import ProfileRows
from tracebench.graders.grade import Grade, HookActivation, Provenance, ServerActivation
from tracebench.graders.settings import find_setting_differences
from tracebench.grading.cache import GradedBatch, load_batch_gradings
from tracebench.grading.custom import GraderSource
from tracebench.log.records import RunHeader
from tracebench.log.store import Store
from tracebench.log.verify import compute_chains_digest
from tracebench.tokens import sum_if_known


def build_report(
    store: Store,
    batches: Sequence[str] = (),
    options: ComparisonOptions | None = None,
    *,
    gates: Sequence[Gate] = (),
    grading: int | None = None,
    graders: Sequence[GraderSource] = (),
    on_note: Callable[[str], None] = lambda _: None,
) -> Report:
    """Grade any ungraded runs of `batches`, compare their arms and evaluate `gates`.

    `batches` defaults to the latest batch. If there are several, the first is the reference.
    """
    options = options or ComparisonOptions()
    graded_batches = load_batch_gradings(store, batches, grading, graders, on_note)
    grades_by_batch = _collect_grades(graded_batches)
    if options.baseline and all(run.arm != options.baseline for runs in grades_by_batch.values() for run in runs):
        # A baseline of the form BATCH or ARM@BATCH adds that batch as the reference.
        baseline_batches = [
            batch
            for batch in store.list_batches()
            if f"@{options.baseline}".endswith(f"@{batch}") and batch not in grades_by_batch
        ]
        if baseline_batches:
            graded_baselines = load_batch_gradings(store, baseline_batches, None, graders, on_note)
            grades_by_batch = _collect_grades(graded_baselines) | grades_by_batch
            graded_batches += graded_baselines

    report = build_report_from_batches(store, grades_by_batch, options, graded_batches)
    validate_gate_arms(gates, (name for arm in report.arms for name in (arm.name, arm.arm)))
    report.gates = [evaluate_gate(gate, report) for gate in gates]
    return report


def build_report_from_batches(
    store: Store,
    grades_by_batch: Mapping[str, Sequence[Grade]],
    options: ComparisonOptions,
    graded_batches: Sequence[GradedBatch] = (),
) -> Report:
    """Return the report of `grades_by_batch`, with the log digest and the plans from `store`.

    The profile and the arms' settings come from `graded_batches`, which those grades were read from.
    """
    grades = [run for runs in grades_by_batch.values() for run in runs]
    run_ids = {run.run for run in grades}
    chains = [
        chain for batch in grades_by_batch for chain in store.list_chains(RunHeader, batch) if chain.id in run_ids
    ]
    coverage = Coverage()
    for batch, runs in grades_by_batch.items():
        coverage.add_batch(store, batch, runs)
    profile_rows = {run: rows for batch in graded_batches for run, rows in batch.iter_profile_rows()}
    report = build_report_from_grades(
        grades, options, log_digest=compute_chains_digest(chains), coverage=coverage, profile_rows=profile_rows
    )
    report.judges = list(filter(None, (summarize_judge(store, batch) for batch in grades_by_batch)))
    return report


def build_report_from_grades(
    grades: Iterable[Grade],
    options: ComparisonOptions,
    *,
    log_digest: str | None = None,
    coverage: Coverage | None = None,
    profile_rows: Mapping[str, ProfileRows] | None = None,
) -> Report:
    """Return the report of `grades`, without gates. The batch of the first grade is the reference."""
    analysis = Analysis(grades, options)
    if not analysis.series:
        raise TracebenchError("There are no graded runs to compare.")
    all_series = analysis.series.values()
    cell_sizes = [len(cell) for series in all_series for cell in _group_by_scenario(series.counted).values()]
    k = options.k or min(cell_sizes, default=1)
    arms = [_build_arm_result(analysis, series, k) for series in all_series]
    comparisons = analysis.compare_arms("overall")
    profile = Profile()
    if profile_rows:
        _add_setting_differences(analysis, profile_rows)
        counted_runs = {name: series.counted for name, series in analysis.series.items()}
        profile = build_profile(counted_runs, ((pair.arm, pair.baseline) for pair in analysis.pairs), profile_rows)
    return Report(
        answer=format_answer(arms, comparisons),
        batches=analysis.batches,
        tiers=sorted({arm.tier for arm in arms}),
        log_digest=log_digest,
        tracebench_version=__version__,
        validity=assess_validity(analysis, arms, coverage or Coverage()),
        comparisons=comparisons,
        pairs=analysis.pairs,
        arms=arms,
        pareto=_build_pareto(analysis, arms),
        profile=profile,
        breakdowns=analysis.compare_arms(*BREAKDOWN_SCOPES),
        scenario_comparisons=analysis.compare_arms("scenario"),
        scenarios=analysis.scenarios,
        cells=sorted(_iter_cells(analysis), key=lambda cell: cell.scenario),
    )


def _add_setting_differences(analysis: Analysis, profile_rows: Mapping[str, ProfileRows]) -> None:
    summaries = {
        name: [settings for run in series.runs if (settings := profile_rows[run.run].settings) is not None]
        for name, series in analysis.series.items()
    }
    for pair in analysis.pairs:
        pair.settings = dict(find_setting_differences(summaries[pair.arm], summaries[pair.baseline]))
        versions = [analysis.stamps[name].build_checklist()["addon_version"] for name in (pair.arm, pair.baseline)]
        if all(versions) and versions[0] != versions[1]:
            pair.settings["addon_version"] = " against ".join(" and ".join(values or ()) for values in versions)


def _collect_grades(batches: Sequence[GradedBatch]) -> dict[str, list[Grade]]:
    return {batch.grading.batch: list(batch.iter_grades()) for batch in batches}


def _group_by_scenario(runs: Iterable[Grade]) -> dict[str, list[Grade]]:
    """Group `runs`, which must be sorted by scenario, as they are in a `Series`."""
    return {scenario: list(cell) for scenario, cell in groupby(runs, attrgetter("scenario"))}


def _iter_cells(analysis: Analysis) -> Iterator[Cell]:
    for name, series in analysis.series.items():
        cells = _group_by_scenario(series.attempts)
        statistics = analysis.tables[name].compute_statistics([[scenario] for scenario in cells], HEADLINE_METRICS)
        for (scenario, attempts), figures in zip(cells.items(), statistics, strict=True):
            runs = [_build_run_result(analysis, run) for run in attempts]
            yield Cell(scenario=scenario, arm=name, figures=figures, runs=runs)


def _build_run_result(analysis: Analysis, run: Grade) -> RunResult:
    return RunResult(
        run=run.run,
        repetition=run.repetition,
        outcome=run.outcome,
        invalid_reason=run.invalid_reason,
        standing=get_inclusion_status(run),
        explanation=run.explanation,
        failed_checks=[check.name for check in run.checks if check.passed is False],
        # The headline metrics come first in METRICS.
        values=dict(zip(HEADLINE_METRICS, analysis.values_by_run[run.run], strict=False)),
    )


def _build_pareto(analysis: Analysis, arms: Sequence[ArmResult]) -> Pareto:
    cost_metric, scenario_count, coordinates = analysis.cost_accuracy
    # An arm whose runs ended early would appear cheap, so it is not on the front and dominates no other arm.
    eligible_tiers = {
        arm.name: arm.tier
        for arm in arms
        if arm.name in coordinates and not arm.activation.failures and not is_too_incomplete(arm.figures[cost_metric])
    }
    points = []
    for arm in arms:
        cost, pass_rate = coordinates.get(arm.name, (None, None))
        on_front = None
        if arm.name in eligible_tiers:
            competitors = (coordinates[name] for name, tier in eligible_tiers.items() if tier == arm.tier)
            on_front = not any(_is_dominated(coordinates[arm.name], other) for other in competitors)
        points.append(ParetoPoint(arm=arm.name, cost=cost, pass_rate=pass_rate, on_front=on_front))
    return Pareto(cost_metric=cost_metric, scenarios=scenario_count, points=points)


def _is_dominated(point: tuple[float, float], other: tuple[float, float]) -> bool:
    """Return whether `other` Pareto-dominates `point`. Both are `(cost, pass_rate)`."""
    return other != point and other[0] <= point[0] and other[1] >= point[1]


def _build_arm_result(analysis: Analysis, series: Series, k: int) -> ArmResult:
    outcome_counts = Counter(run.outcome for run in series.runs)
    status_counts = Counter(map(get_inclusion_status, series.attempts))
    stamps = analysis.stamps[series.name]
    scenario_ids = [scenario.id for scenario in analysis.scenarios]
    return ArmResult(
        name=series.name,
        arm=series.arm,
        batch=series.batch,
        tier=series.tier,
        client=series.client,
        label=series.attempts[0].label,
        external=any(run.external for run in series.attempts),
        baseline=next((pair.baseline for pair in analysis.pairs if pair.arm == series.name), None),
        runs=len(series.runs),
        passed=outcome_counts["pass"],
        failed=outcome_counts["fail"],
        cut_short=status_counts["cut_short"],
        left_out=status_counts["left_out"],
        replaced=status_counts["replaced"],
        invalid=dict(sorted(Counter(run.invalid_reason for run in series.runs if run.invalid_reason).items())),
        repetitions=min(map(len, _group_by_scenario(series.runs).values()), default=0),
        figures=analysis.tables[series.name].compute_statistics([scenario_ids], list(METRICS))[0],
        reliability=_compute_reliability(series, k),
        activation=_summarize_activation(series),
        playback=summarize_playback(series.runs) if series.tier == "playback" else None,
        tools=_count_tool_calls(series),
        stamp=stamps.build_checklist(),
        unverified=stamps.list_unverified_items(),
    )


def _compute_reliability(series: Series, k: int) -> Reliability:
    """Return pass@k and pass^k for `k` runs drawn without replacement: unbiased estimates for `k` new runs."""
    reliability = Reliability(k=k, pass_at_1=None, pass_at_k=None, pass_all_k=None)
    cells = _group_by_scenario(series.counted).values()
    if not cells:
        return reliability
    reliability.pass_at_1 = round_significant(fmean(_compute_pass_at_k(cell, 1) for cell in cells))
    if k <= min(map(len, cells)):
        reliability.pass_at_k = round_significant(fmean(_compute_pass_at_k(cell, k) for cell in cells))
        if all(run.state_digest for run in series.counted if run.outcome == "pass" and run.has_state):
            reliability.pass_all_k = round_significant(fmean(_compute_pass_all_k(cell, k) for cell in cells))
    return reliability


def _compute_pass_at_k(runs: Sequence[Grade], k: int) -> float:
    """Return the probability that at least one of `k` of `runs` passes."""
    return 1 - comb(sum(run.outcome != "pass" for run in runs), k) / comb(len(runs), k)


def _compute_pass_all_k(runs: Sequence[Grade], k: int) -> float:
    """Return the probability that `k` of `runs` all pass with the same state digest."""
    state_counts = Counter(run.state_digest for run in runs if run.outcome == "pass")
    return sum(comb(count, k) for count in state_counts.values()) / comb(len(runs), k)


def _count_tool_calls(series: Series) -> list[ToolTotal]:
    call_counts: Counter[tuple[str, Literal["local", "mcp"]]] = Counter()
    for metrics in map(get_continuation_metrics, series.counted):
        for name, count in (metrics.local_calls_by_name or {}).items():
            call_counts[name, "local"] += count
        for name, count in (metrics.mcp_calls_by_name or {}).items():
            call_counts[name, "mcp"] += count
    return [ToolTotal(name=name, kind=kind, calls=count) for (name, kind), count in sorted(call_counts.items())]


def _summarize_activation(series: Series) -> ActivationTotal:
    # A run that is excluded for another reason, such as an outage, is no evidence about the add-on.
    runs = [run for run in series.runs if is_counted(run) or has_activation_failure(run)]
    hooks: dict[tuple[str, str], list[HookActivation]] = defaultdict(list)
    servers: dict[str, list[ServerActivation]] = defaultdict(list)
    for run in runs:
        for hook in run.activation.hooks:
            hooks[hook.name, hook.event].append(hook)
        for server in run.activation.servers:
            servers[server.name].append(server)

    failure_count = count_activation_failures(series)
    valid = None
    if failure_count:
        valid = False
    elif {run.activation.valid for run in runs if run.outcome != "invalid"} == {True}:
        valid = True
    expected_facts = (fact for run in series.counted for fact in run.provenance if not fact.forbidden)
    return ActivationTotal(
        valid=valid,
        failures=failure_count,
        problems=count_occurrences(problem for run in runs for problem in set(run.activation.problems)),
        hooks=[_summarize_hook(activations) for _, activations in sorted(hooks.items())],
        servers=[_summarize_server(activations) for _, activations in sorted(servers.items())],
        instructions=summarize_instructions(runs),
        skills=summarize_skills(runs),
        drift=Proportion.from_values(run.activation.drift for run in runs),
        facts=count_occurrences(map(_get_fact_status, expected_facts)),
    )


def _summarize_hook(activations: Sequence[HookActivation]) -> HookTotal:
    fired_count = sum_if_known(hook.fired for hook in activations)
    return HookTotal(
        name=activations[0].name,
        event=activations[0].event,
        runs=len(activations),
        fired_in=None if fired_count is None else sum(bool(hook.fired) for hook in activations),
        fired=fired_count,
        failed=sum_if_known(hook.failed for hook in activations),
        timed_out=sum_if_known(hook.timed_out for hook in activations),
    )


def _summarize_server(activations: Sequence[ServerActivation]) -> ServerTotal:
    return ServerTotal(
        name=activations[0].name,
        connected=Proportion.from_values(server.connected for server in activations),
        called=Proportion.from_values(server.called for server in activations),
        searched=Proportion.from_values(server.searched for server in activations),
        functional=Proportion.from_values(server.functional for server in activations),
    )


def _get_fact_status(fact: Provenance) -> str:
    """Return the key of `fact` in `ActivationTotal.facts`."""
    if fact.found:
        return fact.channel or "unknown"
    if fact.delivered is None:
        return "missed"
    return "ignored" if fact.delivered else "undelivered"
