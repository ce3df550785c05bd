"""The stopping rule of `run --until-verdict`. Each look depends only on the stored runs, so a batch can resume."""

from collections import defaultdict

from tracebench.batch.attempts import load_attempts
from tracebench.batch.plan import Batch
from tracebench.compare.series import MAX_INCOMPLETE_PERCENT, MIN_VERDICT_REPETITIONS
from tracebench.grading.stages import attach_stages
from tracebench.log.events import Sink, create_event
from tracebench.log.records import LookDecision, LookRecord, PlannedRun, RunHeader
from tracebench.log.store import Store
lazy from tracebench.compare.analysis import Analysis, ComparisonOptions
lazy from tracebench.compare.result import Comparison


class StoppingRule:
    """Releases the remaining runs of `batch` one repetition at a time, for the arms that still need a verdict."""

    def __init__(self, store: Store, batch: Batch) -> None:
        self._store = store
        self._batch = batch
        self.withheld_runs = list(batch.remaining_runs)
        self.last_look: LookRecord | None = None

    def release_first_runs(self) -> list[PlannedRun]:
        """Return the runs before the first look, and those of a repetition that an earlier invocation started."""
        limits = {run.arm: MIN_VERDICT_REPETITIONS for run in self.withheld_runs}
        for attempt in self._batch.attempts:
            limits[attempt.run.arm] = max(limits.get(attempt.run.arm, 0), attempt.run.repetition)
        return self._release_runs(limits)

    def release_next_runs(self, sink: Sink) -> list[PlannedRun]:
        """Compare the arms, log that look to `sink`, and return the runs of the next one. No run may be active."""
        decisions = self._decide_pairs()
        limits: defaultdict[str, int] = defaultdict(int)
        for decision in decisions:
            needs_runs = "inconclusive" in decision.verdicts.values()
            for arm in (decision.arm, decision.baseline):
                limits[arm] = max(limits[arm], decision.repetitions + 1 if needs_runs else 0)
        stopped_arms = sorted(arm for arm, limit in limits.items() if not limit)
        self.last_look = LookRecord(decisions=decisions, stopped_arms=stopped_arms)
        sink(create_event(self.last_look))
        return self._release_runs(limits)

    def _release_runs(self, limits: dict[str, int]) -> list[PlannedRun]:
        """Return the withheld runs up to the repetition in `limits`. An arm that is compared with none has no limit."""
        released = [run for run in self.withheld_runs if run.repetition <= limits.get(run.arm, run.repetition)]
        released_set = set(released)
        self.withheld_runs = [run for run in self.withheld_runs if run not in released_set]
        return released

    def _decide_pairs(self) -> list[LookDecision]:
        name = self._batch.header.batch
        chains = [chain for chain in self._store.list_chains(RunHeader, name) if not chain.is_recording]
        attempts = load_attempts(self._store, name, chains, self._batch.graders)
        grades = attach_stages(self._store, name, (attempt.grade for attempt in attempts))
        analysis = Analysis(grades, ComparisonOptions())
        comparisons = [comparison for comparison in analysis.compare_arms("overall") if comparison.primary]
        decisions = []
        for data in analysis.pair_data:
            repetitions = data.look.repetitions
            max_repetitions = data.look.max_repetitions or repetitions
            verdicts = {
                comparison.metric: _get_stopping_verdict(comparison, max_repetitions)
                for comparison in comparisons
                if comparison.arm == data.pair.arm
            }
            decisions.append(
                LookDecision(arm=data.pair.arm, baseline=data.pair.baseline, repetitions=repetitions, verdicts=verdicts)
            )
        return decisions


def _get_stopping_verdict(comparison: Comparison, max_repetitions: int) -> str:
    """Return the verdict of `comparison`, or `futile` if it is unlikely or unable to get one."""
    if comparison.verdict:
        return "futile" if comparison.futile else comparison.verdict
    # Of the reasons for no verdict, more runs can only remove an excess of missing values.
    incomplete_percent = 100 * max(comparison.incomplete, comparison.baseline_incomplete)
    run_count = comparison.scenarios * comparison.repetitions
    is_too_incomplete = incomplete_percent > MAX_INCOMPLETE_PERCENT * run_count
    can_recover = incomplete_percent <= MAX_INCOMPLETE_PERCENT * comparison.scenarios * max_repetitions
    return "inconclusive" if is_too_incomplete and can_recover else "futile"
