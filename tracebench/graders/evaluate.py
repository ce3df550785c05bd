"""Computes the grade of a replayed run. Pure: no clock, file, process or network."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from tracebench.errors import CorruptChainError
from tracebench.graders import checks
from tracebench.graders.activation import (
    evaluate_activation,
    find_blocking_problems,
    find_untapped_required_hooks,
    iter_activation_warnings,
)
from tracebench.graders.canaries import check_canaries, redact_canaries
from tracebench.graders.contamination import find_contamination
from tracebench.graders.counts import check_text_patterns, check_tool_order, check_tool_uses
from tracebench.graders.edits import Rubric, copy_scenario
from tracebench.graders.facts import check_facts, check_rubrics, iter_questions
from tracebench.graders.grade import CENSORED_REASONS, Check, Grade, Grader, InvalidReason, run_grader
from tracebench.graders.models import find_substitution
from tracebench.graders.notes import check_notes
from tracebench.graders.provenance import trace_provenance
from tracebench.graders.replay import Replay
from tracebench.graders.skills import check_skills, iter_skill_warnings
from tracebench.graders.usage import iter_usage_warnings, sum_run_usage
from tracebench.log.events import PHASES, Phase
from tracebench.log.records import RunHeader, TerminationReason
from tracebench.parsers.metrics import compute_metrics
from tracebench.suite.patterns import PatternError
from tracebench.text import escape_controls, format_items, format_one_line
from tracebench.trajectory import Metrics, Trajectory
lazy from tracebench.graders.divergence import compare_playback

BUILTIN_GRADERS = tuple(
    Grader(function.__name__, function)
    for function in (
        check_rubrics,
        checks.check_validators,
        checks.check_changed_files,
        checks.check_diff_patterns,
        checks.check_result_patterns,
        checks.check_required_commands,
        check_text_patterns,
        check_tool_uses,
        check_tool_order,
        checks.check_files,
        checks.check_expected_state,
        checks.check_injected_context,
        check_skills,
        check_canaries,
        check_notes,
    )
)

_MAX_LISTED_CHECKS = 3
_MAX_CALL_LENGTH = 1000
_TERMINATION_MESSAGES = {
    "timeout": "timed out",
    "limit": "reached a limit",
    "infrastructure": "failed for a reason outside the arm",
    "interrupted": "was interrupted",
}
_FAILURE_REASONS: dict[str, tuple[InvalidReason, str]] = {
    "limit": ("limit", "reached a limit"),
    "authentication": ("infrastructure", "failed to authenticate"),
    "quota": ("infrastructure", "ran out of quota"),
    "blocked": ("infrastructure", "was blocked before it answered"),
    "error": ("infrastructure", "ended in a client or model error"),
}


class _Invalidation(NamedTuple):
    """Why a run is neither a pass nor a fail. `explanation` is safe to publish, and `detail` is not."""

    reason: InvalidReason
    explanation: str
    detail: str = ""


_UNSEALED = _Invalidation("interrupted", "The recording stopped before the run ended.")


def grade_replay(run: Replay, graders: Sequence[Grader] = ()) -> Grade:
    """Return the grade of `run` under the built-in graders and the custom `graders`."""
    grade = _create_grade(run.id, run.header)
    _copy_metadata(grade, run)
    scoring_errors: list[_Invalidation] = []
    grade.metrics = _compute_phase_metrics(run, scoring_errors)
    grade.run_total_tokens, grade.run_cost_usd = sum_run_usage(run)
    grade.activation = evaluate_activation(run)
    grade.warnings = [
        *run.warnings,
        *iter_activation_warnings(run, grade.activation),
        *checks.iter_skipped_check_warnings(run),
        *iter_skill_warnings(run),
        *iter_usage_warnings(run),
    ]
    fact_checks = list(check_facts(run))
    grade.expected_fact_ids_found = _list_fact_ids(fact_checks, "fact:", passed=True)
    grade.forbidden_fact_ids_found = _list_fact_ids(fact_checks, "forbidden:", passed=False)
    grade.provenance = trace_provenance(run, grade.expected_fact_ids_found, grade.forbidden_fact_ids_found)
    undecided_ids = _list_fact_ids(fact_checks, "fact:", passed=None)
    grade.provenance = [fact for fact in grade.provenance if fact.forbidden or fact.fact not in undecided_ids]
    grade.validator_ms = checks.sum_validator_ms(run)
    grade.state_digest = checks.compute_state_digest(run)
    grade.checks = fact_checks + _run_graders(run, BUILTIN_GRADERS, scoring_errors)
    if graders:  # They may modify the scenario, which decides this grade and, after an edit, those of other runs.
        grade.checks += _run_graders(replace(run, scenario=copy_scenario(run.scenario)), graders, scoring_errors)
    if run.typed and run.typed.success is not None:
        _apply_manual_outcome(grade, run.typed.success)

    invalidation = next(_iter_invalidations(run, grade), None)
    if invalidation is None or invalidation.reason in CENSORED_REASONS:
        invalidation = _explain_contamination(run) or invalidation
    missing_evidence = next(_iter_missing_evidence(run, grade, scoring_errors), None)
    if invalidation:
        _invalidate_grade(grade, invalidation)
    elif failed_checks := [check for check in _list_scored_checks(run, grade) if check.passed is False]:
        grade.outcome = "fail"
        grade.success = False
        grade.explanation = f"Failed {_format_check_names(failed_checks)}."
        if missing_evidence:
            grade.warnings.append(missing_evidence.explanation)
    elif missing_evidence:
        _invalidate_grade(grade, missing_evidence)
    else:
        grade.outcome = "pass"
        grade.success = True
        grade.explanation = "All checks passed."
    grade.recall = _compute_recall(run, grade)
    grade.score = _compute_score(run, grade)
    if run.recording:
        # Both sides count the delivery of the same facts.
        recorded_grade = grade_replay(replace(run.recording, scenario=run.scenario))
        grade.divergence, grade.playback = compare_playback(run, run.recording, grade, recorded_grade)
    _sanitize_grade(grade, run.scenario.canaries)
    return grade


def grade_unreadable_run(run_id: str, header: RunHeader, sealed: bool, error: Exception) -> Grade:
    """Return the invalid grade of a run whose replay raised `error`: a corrupt chain, or undecodable events."""
    grade = _create_grade(run_id, header)
    grade.metrics["continuation"] = Metrics(provider=header.client)
    if isinstance(error, CorruptChainError):
        invalidation = _Invalidation("infrastructure", "The run's chain is corrupt; `tracebench verify` shows where.")
    elif sealed:
        invalidation = _Invalidation("parsing", "The run's harness records cannot be decoded.")
    else:
        invalidation = _UNSEALED
    _invalidate_grade(grade, invalidation._replace(detail=escape_controls(f"{type(error).__name__}: {error}")))
    return grade


def _create_grade(run_id: str, header: RunHeader) -> Grade:
    return Grade(
        run=run_id,
        batch=header.batch,
        scenario=header.scenario,
        arm=header.arm,
        repetition=header.repetition,
        tier=header.tier,
        client=header.client,
        outcome="invalid",
        success=None,
    )


def _copy_metadata(grade: Grade, run: Replay) -> None:
    """Copy the scenario and arm properties that comparisons need from `run` to `grade`."""
    grade.category = run.scenario.category
    grade.difficulty = run.scenario.difficulty
    grade.retrieval_class = run.scenario.retrieval_class
    grade.negative_control = run.scenario.negative_control
    grade.scenario_digest = Rubric(run.scenario, run.hidden_digest).digest
    if run.judgements and (run.scenario.expected_facts or run.scenario.rubrics):
        # Runs that different judges decide are not comparable.
        judge = run.judgements.judge
        grade.scenario_digest = sha256(f"{grade.scenario_digest} {judge.digest} {judge.votes}".encode()).hexdigest()
        grade.judge_blocked = bool(run.judgements.trial.block_reason) and any(iter_questions(run))
    grade.has_state = bool(run.arm.state)
    grade.baseline = run.arm.baseline
    grade.label = run.arm.label
    grade.external = run.arm.external
    grade.stamp = run.stamp
    grade.terms = run.terms


def _list_fact_ids(results: Sequence[Check], prefix: str, *, passed: bool | None) -> list[str]:
    """Return the fact ids of the `results` whose name starts with `prefix` and whose result is `passed`."""
    return [
        check.name.removeprefix(prefix) for check in results if check.name.startswith(prefix) and check.passed is passed
    ]


def _compute_phase_metrics(run: Replay, scoring_errors: list[_Invalidation]) -> dict[Phase, Metrics]:
    """Return the metrics of each phase of `run`, and append any pattern failure to `scoring_errors`."""
    metrics: dict[Phase, Metrics] = {}
    for phase, trajectory in run.phases.items():
        try:
            metrics[phase] = compute_metrics(trajectory, run.arm.document_pattern)
        except PatternError as error:
            explanation = "The arm's document_pattern could not be matched."
            scoring_errors.append(_Invalidation("scoring", explanation, str(error)))
            metrics[phase] = compute_metrics(trajectory)
    metrics.setdefault("continuation", Metrics(provider=run.header.client))
    return metrics


def _run_graders(run: Replay, graders: Sequence[Grader], scoring_errors: list[_Invalidation]) -> list[Check]:
    """Return the checks of all `graders`, and append to `scoring_errors` for each that is missing or raises."""
    results: list[Check] = []
    for grader in graders:
        if grader.function is None:
            explanation = f"The run needs the custom grader {grader.name}: load it with --graders."
            scoring_errors.append(_Invalidation("scoring", explanation))
            continue
        try:
            results += run_grader(grader.name, grader.function, run)
        except (Exception, SystemExit) as error:
            explanation = f"Grader {grader.name} raised {type(error).__name__}."
            scoring_errors.append(_Invalidation("scoring", explanation, str(error)))
    return results


def _apply_manual_outcome(grade: Grade, success: bool) -> None:
    """Replace the checks that have no evidence with the manually entered `success`. All other checks still apply."""
    known_checks = [check for check in grade.checks if check.passed is not None]
    if len(known_checks) < len(grade.checks):
        grade.warnings.append("The outcome was entered manually, and replaces checks that had no evidence.")
    evidence = f"entered manually as a {'success' if success else 'failure'}"
    grade.checks = [Check("typed", success, evidence), *known_checks]


def _compute_recall(run: Replay, grade: Grade) -> float | None:
    if not run.scenario.expected_facts:
        return None
    if grade.invalid_reason in CENSORED_REASONS:
        return 0.0
    if run.answer is None or _list_fact_ids(grade.checks, "fact:", passed=None):
        return None
    return len(grade.expected_fact_ids_found) / len(run.scenario.expected_facts)


def _list_scored_checks(run: Replay, grade: Grade) -> list[Check]:
    return [check for check in grade.checks if run.scenario.weights.get(check.name, 1)]


def _compute_score(run: Replay, grade: Grade) -> float | None:
    weights = run.scenario.weights
    if not weights or grade.success is None:
        return None
    if grade.invalid_reason in CENSORED_REASONS:
        return 0.0
    results = [(weights.get(check.name, 1), check.passed) for check in _list_scored_checks(run, grade)]
    if any(passed is None for _, passed in results):
        return None
    return sum(weight for weight, passed in results if passed) / sum(weight for weight, _ in results)


def _iter_invalidations(run: Replay, grade: Grade) -> Iterator[_Invalidation]:
    """Yield each reason why `run` is invalid whatever its checks say, in order of precedence."""
    if run.seal is None:
        yield _UNSEALED
        return
    # It precedes a timeout, which would count against the arm.
    for phase, phase_trajectory in run.phases.items():
        if models := find_substitution(phase_trajectory, run.arm.model):
            explanation = f"In the {phase} phase, {models[1]} answered instead of the requested model {models[0]}."
            yield _Invalidation("infrastructure", explanation)
    if run.seal.ending != "interrupted":
        for problem in find_blocking_problems(run):
            yield _Invalidation("activation", problem)
    for phase in PHASES:
        if (end := run.phase_ends.get(phase)) and end.ending == run.seal.ending:
            yield from _explain_termination(f"The {phase} phase", end.ending, end.detail)
    yield from _explain_termination("The run", run.seal.ending, run.seal.detail)
    if run.parser_error:
        yield _Invalidation("parsing", "The client's output could not be parsed.", run.parser_error)
    for phase in PHASES:
        if end := run.phase_ends.get(phase):
            yield from _explain_termination(f"The {phase} phase", end.ending, end.detail)
        trajectory = run.phases.get(phase)
        if trajectory is not None and (not trajectory.completed or trajectory.failure == "blocked"):
            yield _explain_incomplete_phase(run, phase, trajectory)
    if run.continuation is None:
        yield _Invalidation("infrastructure", "The client printed nothing in the continuation phase.")
    for problem in grade.activation.problems:
        yield _Invalidation("activation", problem)


def _explain_contamination(run: Replay) -> _Invalidation | None:
    contamination = find_contamination(run)
    if contamination is None:
        return None
    source, phase, call = contamination
    detail = f"tool call {call.id}, {call.name}: {format_one_line(call.input_text, _MAX_CALL_LENGTH)}"
    return _Invalidation("contamination", f"The agent read {source} in the {phase} phase.", detail)


def _iter_missing_evidence(
    run: Replay, grade: Grade, scoring_errors: Sequence[_Invalidation]
) -> Iterator[_Invalidation]:
    """Yield each reason why `run` cannot pass although none of the checks in `grade` may have failed."""
    for validator in run.scenario.validators:
        if (process := checks.find_validator_process(run, validator)) and process.exit.error:
            yield _Invalidation("validator", f"Validator {validator.name} could not start.", process.exit.error)
    yield from scoring_errors
    if unknown_checks := [check for check in _list_scored_checks(run, grade) if check.passed is None]:
        explanation = f"The run lacks the evidence for {_format_check_names(unknown_checks)}."
        yield _Invalidation("missing_evidence", explanation, unknown_checks[0].evidence)
    for event in find_untapped_required_hooks(run):
        yield _Invalidation("missing_evidence", f"The required hook {event} could not be tapped.")
    if not _list_scored_checks(run, grade):
        has_skill_checks = run.scenario.expected_skills or run.scenario.forbidden_skills
        cause = "checks only skills that the arm does not have" if has_skill_checks else "has no check"
        yield _Invalidation("missing_evidence", f"The scenario {cause}.")


def _explain_termination(subject: str, reason: TerminationReason, detail: str) -> Iterator[_Invalidation]:
    """Yield an invalidation for `subject`, a phase or the run, unless `reason` is "finished"."""
    if reason != "finished":
        yield _Invalidation(reason, f"{subject} {_TERMINATION_MESSAGES[reason]}.", detail)


def _explain_incomplete_phase(run: Replay, phase: Phase, trajectory: Trajectory) -> _Invalidation:
    if trajectory.failure:
        reason, message = _FAILURE_REASONS[trajectory.failure]
        return _Invalidation(reason, f"The {phase} phase {message}.", trajectory.failure_detail)
    has_parsed_output = trajectory.session_id or trajectory.messages or trajectory.tool_calls
    if not has_parsed_output and (trajectory.unparsed_lines or trajectory.unknown_events):
        return _Invalidation("parsing", f"None of the client's output in the {phase} phase could be parsed.")
    if run.wiring is None:
        return _Invalidation("interrupted", f"The capture of the {phase} phase stops before its result.")
    return _Invalidation("infrastructure", f"The client ended the {phase} phase without a result.")


def _invalidate_grade(grade: Grade, invalidation: _Invalidation) -> None:
    grade.invalid_reason, grade.explanation, grade.detail = invalidation
    grade.success = False if invalidation.reason in CENSORED_REASONS else None


def _format_check_names(results: Sequence[Check]) -> str:
    return format_items([check.name for check in results], _MAX_LISTED_CHECKS)


def _sanitize_grade(grade: Grade, canaries: Sequence[str]) -> None:
    """Redact `canaries` from the text in `grade`, and escape controls and lone surrogates, which JSON cannot encode."""

    def sanitize_text(text: str) -> str:
        return escape_controls(redact_canaries(text, canaries))

    grade.checks = [
        Check(sanitize_text(check.name), check.passed, sanitize_text(check.evidence)) for check in grade.checks
    ]
    grade.explanation = sanitize_text(grade.explanation)
    grade.detail = sanitize_text(grade.detail)
    grade.warnings = list(map(sanitize_text, grade.warnings))
    grade.activation.problems = list(map(sanitize_text, grade.activation.problems))
    if grade.playback:
        grade.playback.diff = "\n".join(map(sanitize_text, grade.playback.diff.split("\n")))
    if grade.divergence:
        grade.divergence = replace(grade.divergence, name=sanitize_text(grade.divergence.name))
    if not canaries:
        return
    for metrics in grade.metrics.values():
        counts_by_name = metrics.tool_calls_by_name, metrics.local_calls_by_name, metrics.mcp_calls_by_name
        for counts in filter(None, counts_by_name):
            for name in list(counts):
                if (safe_name := sanitize_text(name)) != name:
                    counts[safe_name] = counts.get(safe_name, 0) + counts.pop(name)
