"""Assess the validity of a comparison, and summarize its result in one sentence."""

from collections.abc import Iterator, Sequence

from tracebench.compare.analysis import Analysis, get_declared_primary
from tracebench.compare.boundaries import ALPHA
from tracebench.compare.comparability import format_item_titles
from tracebench.compare.coverage import Coverage
from tracebench.compare.metrics import METRICS, format_percent
from tracebench.compare.result import ArmResult, Comparison, Design, Pair, Validity, ValidityVerdict
from tracebench.compare.series import (
    MAX_INCOMPLETE_PERCENT,
    MIN_RELEASE_REPETITIONS,
    MIN_VERDICT_REPETITIONS,
    count_occurrences,
    is_too_incomplete,
)
from tracebench.graders.grade import CENSORED_REASONS
from tracebench.text import format_count

_MAX_UNSEEN_RATE = 0.05
_MAX_RUN_WARNINGS = 5
_TIER_NOTES = {
    "live": "Live: real clients and real models.",
    "rehearsal": "A rehearsal proves delivery, not that an add-on beats native memory: the model is scripted.",
    "playback": "Playback: the responses, and so the tokens and costs, are the recording's. Nothing was spent.",
    "simulated": "Simulated: canned trajectories and no client. This tests the pipeline, not an add-on.",
    "imported": "Imported: recorded elsewhere, so tracebench did not isolate these runs.",
    "manual": "Manual: the metrics were entered by hand, without recorded evidence.",
}


def assess_validity(analysis: Analysis, arms: Sequence[ArmResult], coverage: Coverage) -> Validity:
    """Return the validity verdict, notes and warnings for `arms`, whose plans are in `coverage`."""
    repetitions = min(arm.repetitions for arm in arms)
    gaps = [*coverage.gaps, *_iter_scenario_gaps(analysis)]
    verdict = "invalid" if gaps else _determine_verdict(analysis, arms, repetitions)
    design, design_note = _classify_design(analysis, arms)

    notes = [_TIER_NOTES[tier] for tier in sorted({arm.tier for arm in arms})]
    if verdict == "smoke" or (verdict == "valid" and analysis.pairs):
        notes.append(_describe_repetitions(repetitions))
    notes.append(design_note)
    if names := [arm.name for arm in arms if "none" in (arm.stamp["sandbox"] or ())]:
        notes.append(f"Recorded without a sandbox: {join_with_and(names)}. Contamination is detected, not prevented.")
    notes += dict.fromkeys(note for pair in analysis.pairs for note in _iter_pair_notes(pair))

    warnings = [warning for pair in analysis.pairs for warning in _iter_pair_warnings(analysis, pair)]
    warnings += (warning for arm in arms for warning in _iter_arm_warnings(analysis, arm))
    warnings += [
        *_iter_unverified_warnings(arms),
        *coverage.warnings,
        *gaps,
        *_iter_interleaving_warnings(analysis, coverage),
        *_iter_run_warnings(analysis),
    ]

    activations = [arm.activation.valid for arm in arms]
    activation_valid = True if all(activations) else None
    if False in activations:
        activation_valid = False
    return Validity(
        verdict=verdict,
        release_claim=verdict == "valid" and repetitions >= MIN_RELEASE_REPETITIONS,
        repetitions=repetitions,
        activation_valid=activation_valid,
        design=design,
        notes=notes,
        warnings=warnings,
        complete=not gaps,
    )


def join_with_and(items: Sequence[str]) -> str:
    """Return the non-empty `items` as "a, b and c"."""
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def _determine_verdict(analysis: Analysis, arms: Sequence[ArmResult], repetitions: int) -> ValidityVerdict:
    if any(arm.activation.valid is False or is_too_incomplete(arm.figures["pass_rate"]) for arm in arms):
        return "invalid"
    if any(pair.differences for pair in analysis.pairs):
        return "invalid"
    tiers = {arm.tier for arm in arms}
    if "simulated" in tiers:
        return "simulated"
    if "playback" in tiers:
        return "playback"
    if "rehearsal" in tiers:
        return "rehearsal"
    return "smoke" if repetitions < MIN_VERDICT_REPETITIONS else "valid"


def _classify_design(analysis: Analysis, arms: Sequence[ArmResult]) -> tuple[Design, str]:
    """Return the design of the comparison and a note that describes it."""
    if not analysis.pairs:
        return "single_arm", "No arm has a baseline here, so only absolute values are reported."
    if external_arms := [arm.name for arm in arms if arm.external]:
        return "external", f"It includes outside baselines: {join_with_and(external_arms)}."
    return "internal", "An internal A/B, with no outside baseline."


def _describe_repetitions(repetitions: int) -> str:
    count = format_count(repetitions, "repetition")
    if repetitions < MIN_VERDICT_REPETITIONS:
        return (
            f"A smoke test of {count}: a verdict needs {MIN_VERDICT_REPETITIONS}, "
            f"and a release claim {MIN_RELEASE_REPETITIONS}."
        )
    if repetitions < MIN_RELEASE_REPETITIONS:
        return f"{count} are enough for a verdict; a release claim needs {MIN_RELEASE_REPETITIONS}."
    return f"{count} are enough for a release claim."


def _get_scenarios(analysis: Analysis, series_name: str) -> set[str]:
    return {run.scenario for run in analysis.series[series_name].runs}


def _iter_pair_notes(pair: Pair) -> Iterator[str]:
    if pair.level < ALPHA:
        plan = f"of a plan of up to {pair.max_repetitions} repetitions" if pair.max_repetitions else "at a grown batch"
        yield (
            f"{pair.arm} against {pair.baseline} is look {pair.looks} {plan}. Intervals and verdicts allow for that, "
            f"with a nominal level of {pair.level * 100:.2g}%."
        )
    if pair.chosen_by == "default":
        yield f"No baseline was declared, so {pair.baseline} was selected. Use --baseline to select another."
    if pair.settings:
        settings = [f"{key} ({detail})" for key, detail in pair.settings.items()]
        yield f"{pair.arm} differs from {pair.baseline} in these settings: {', '.join(settings)}."
    for name, detail in pair.varied.items():
        yield f"{pair.arm} and {pair.baseline} differ on purpose in {format_item_titles([name])} ({detail})."


def _iter_pair_warnings(analysis: Analysis, pair: Pair) -> Iterator[str]:
    if set(pair.primary) != set(get_declared_primary(analysis.series[pair.arm])):
        yield f"{pair.arm}: --primary was not recorded before the runs. It is valid only if chosen without seeing them."
    for name, detail in pair.differences.items():
        hint = "" if name == "tier" else f' If that is intended, add "{name}" to vary.'
        title = format_item_titles([name])
        yield f"{pair.arm} and {pair.baseline} are not comparable: they differ in {title} ({detail}).{hint}"


def _iter_scenario_gaps(analysis: Analysis) -> Iterator[str]:
    for pair in analysis.pairs:
        if unshared := _get_scenarios(analysis, pair.arm) ^ _get_scenarios(analysis, pair.baseline):
            count = format_count(len(unshared), "scenario")
            yield f"Left out of {pair.arm} against {pair.baseline}: {count} that only one ran."
    for name, series in analysis.series.items():
        if uncounted := _get_scenarios(analysis, name) - {run.scenario for run in series.counted}:
            yield f"{name}: every run of {format_count(len(uncounted), 'scenario')} is left out."


def _iter_interleaving_warnings(analysis: Analysis, coverage: Coverage) -> Iterator[str]:
    invocations = coverage.first_invocations
    for name, series in analysis.series.items():
        index = invocations.get((series.batch, series.arm), 0)
        if earlier_arms := [
            arm for (batch, arm), other in invocations.items() if batch == series.batch and other < index
        ]:
            yield (
                f"{name} was added to the batch later: its runs were not interleaved with those of "
                f"{join_with_and(sorted(earlier_arms))}, so a change of the model or machine may appear as its effect."
            )


def _iter_arm_warnings(analysis: Analysis, arm: ArmResult) -> Iterator[str]:
    declared_arm = analysis.series[arm.name].declared_baseline
    if declared_arm and not arm.baseline and all(other.arm != declared_arm for other in analysis.series.values()):
        yield f"{arm.name}: its baseline {declared_arm} has no runs here."
    if arm.activation.failures:
        yield f"{arm.name}: activation failed in {format_count(arm.activation.failures, 'run')}, so it gets no verdict."
    total = format_count(arm.runs, "run")
    if arm.left_out:
        reasons = _format_invalid_reasons(arm, censored=False)
        suffix = f" That is over {MAX_INCOMPLETE_PERCENT}%." if is_too_incomplete(arm.figures["pass_rate"]) else ""
        yield f"{arm.name}: {arm.left_out} of {total} left out ({reasons}).{suffix}"
    if contaminated_count := arm.invalid.get("contamination"):
        rate = METRICS["pass_rate"].format_value(contaminated_count / arm.runs)
        yield f"{arm.name}: contamination in {contaminated_count} of {total} ({rate})."
    if arm.cut_short:
        reasons = _format_invalid_reasons(arm, censored=True)
        yield f"{arm.name}: {arm.cut_short} of {total} cut short and counted as not passed ({reasons})."
    if arm.replaced:
        yield f"{arm.name}: {format_count(arm.replaced, 'attempt')} replaced by a later one, and left out."
    if mean_count := arm.figures["refused_tool_calls"].value:
        yield f"{arm.name}: tool calls were refused, {METRICS['refused_tool_calls'].format_value(mean_count)} per run."
    if items := analysis.stamps[arm.name].list_inconsistent_items():
        yield f"{arm.name}: repetitions of one scenario differ in {format_item_titles(items)}."


def _format_invalid_reasons(arm: ArmResult, *, censored: bool) -> str:
    """Return the run count per invalid reason, for either the censored or the excluded runs of `arm`."""
    return ", ".join(
        f"{count} {reason}" for reason, count in arm.invalid.items() if (reason in CENSORED_REASONS) == censored
    )


def _iter_unverified_warnings(arms: Sequence[ArmResult]) -> Iterator[str]:
    arms_by_items: dict[str, list[str]] = {}
    for arm in arms:
        if arm.unverified and arm.tier != "simulated":
            arms_by_items.setdefault(format_item_titles(arm.unverified), []).append(arm.name)
    for items, names in arms_by_items.items():
        yield f"Unverified for {join_with_and(names)}: {items}."


def _iter_run_warnings(analysis: Analysis) -> Iterator[str]:
    for name, series in analysis.series.items():
        counts = list(count_occurrences(warning for run in series.runs for warning in set(run.warnings)).items())
        for warning, run_count in counts[:_MAX_RUN_WARNINGS]:
            yield f"{name}, in {format_count(run_count, 'run')}: {warning}"
        if omitted := counts[_MAX_RUN_WARNINGS:]:
            yield f"{name}: {format_count(len(omitted), 'more warning')}, which tracebench runs --json lists."


def format_answer(arms: Sequence[ArmResult], comparisons: Sequence[Comparison]) -> str:
    """Return one sentence with the headline verdicts in `comparisons`, or with pass rates if there are none."""
    if all(arm.playback for arm in arms):
        counts = [f"{arm.name} {arm.playback.describe(arm.runs)}" for arm in arms if arm.playback]
        return f"No verdict (a playback): {'; '.join(counts)}."
    headline = [comparison for comparison in comparisons if comparison.headline]
    if not headline:
        pass_counts = [
            f"{arm.name} passed {arm.passed} of {format_count(arm.runs - arm.left_out, 'counted run')}" for arm in arms
        ]
        return f"With no baseline to compare against, {join_with_and(pass_counts)}."

    pass_rates = [comparison for comparison in headline if comparison.metric == "pass_rate"]
    reasons = {comparison.reason for comparison in pass_rates}
    if len(reasons) == 1 and not any(comparison.verdict for comparison in headline):
        return f"No verdict ({reasons.pop()}): {'; '.join(map(_describe_pass_rates, pass_rates))}."
    clauses = [
        _describe_arm(pass_rate, [comparison for comparison in headline if comparison.arm == pass_rate.arm])
        for pass_rate in pass_rates
    ]
    return "; ".join(clauses) + _describe_sample_limit(headline) + "."


def _describe_sample_limit(headline: Sequence[Comparison]) -> str:
    """Return a clause for verdicts on a mean of so few runs that they may all have missed a rare, large value."""
    run_counts = [
        min(comparison.n, comparison.baseline_n)
        for comparison in headline
        if comparison.verdict in ("better", "worse", "equivalent") and not METRICS[comparison.metric].is_rate
    ]
    if not run_counts:
        return ""
    unseen_rate = 1 - ALPHA ** (1 / min(run_counts))  # The upper confidence bound for an event that never occurred.
    if unseen_rate <= _MAX_UNSEEN_RATE:
        return ""
    return f"; with {min(run_counts)} runs an arm, outliers in up to {unseen_rate:.0%} of runs may have been missed"


def _describe_pass_rates(comparison: Comparison) -> str:
    if comparison.value is None:
        return f"{comparison.arm} has no counted runs to compare with {comparison.baseline}"
    rate, baseline_rate = map(METRICS["pass_rate"].format_value, (comparison.value, comparison.baseline_value))
    return f"{comparison.arm} passed {rate} against {baseline_rate} for {comparison.baseline}"


def _describe_arm(pass_rate: Comparison, headline: Sequence[Comparison]) -> str:
    """Describe the `headline` comparisons of one arm: its primary metrics and any other that is `worse`, else all."""
    primary = [comparison for comparison in headline if comparison.primary]
    if not primary:
        return _describe_verdicts(pass_rate, headline)
    if any(comparison.verdict for comparison in primary):
        text = _describe_verdicts(pass_rate, primary)
    else:
        titles = join_with_and(list(map(_describe_metric, primary)))
        text = f"{pass_rate.arm}, against {pass_rate.baseline}, has no verdict on {titles} ({primary[0].reason})"
    if regressions := [member for member in headline if member.verdict == "worse" and not member.primary]:
        text += f", and is worse on {join_with_and(list(map(_describe_metric, regressions)))}"
    return text


def _describe_verdicts(pass_rate: Comparison, headline: Sequence[Comparison]) -> str:
    """Describe the `headline` comparisons of one arm by verdict, or its `pass_rate` if none has a verdict."""
    parts = []
    for verdict in ("better", "worse", "equivalent", "inconclusive"):
        if metrics := [_describe_metric(comparison) for comparison in headline if comparison.verdict == verdict]:
            parts.append(f"{verdict} on {join_with_and(metrics)}")
    if not parts:
        return f"{_describe_pass_rates(pass_rate)}, with no verdict ({pass_rate.reason})"
    undecided = [
        comparison
        for comparison in headline
        if comparison.verdict is None and (comparison.primary or comparison.value is not None)
    ]
    if undecided:
        parts.append(f"without a verdict on {join_with_and(list(map(_describe_metric, undecided)))}")
    return f"{pass_rate.arm}, against {pass_rate.baseline}, is {', '.join(parts)}"


def _describe_metric(comparison: Comparison) -> str:
    """Return the title of the metric of `comparison`, with the change if the verdict is `better` or `worse`."""
    metric = METRICS[comparison.metric]
    if comparison.verdict not in ("better", "worse") or comparison.difference is None:
        return metric.title.lower()
    if metric.is_rate or comparison.percent is None:
        change = metric.format_change(comparison.difference)
    else:
        change = format_percent(comparison.percent)
        if comparison.primary and comparison.ratio is not None and comparison.scenarios > 1:
            change = f"{format_percent((comparison.ratio - 1) * 100)} on a typical scenario, {change} in total"
    return f"{metric.title.lower()} ({change})"
