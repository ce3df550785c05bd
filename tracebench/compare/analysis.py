"""Pair arms with their baselines, aggregate their samples and compare them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

from msgspec import Struct

from tracebench.compare import engine
from tracebench.compare.comparability import COMPARABILITY_ITEMS, SeriesStamps, format_item_titles
from tracebench.compare.looks import determine_look, truncate_runs, validate_max_repetitions
from tracebench.compare.metrics import COMPARED_METRICS, HEADLINE_METRICS, validate_primary_metrics
from tracebench.compare.result import Comparison, Pair, ScenarioLabels, Scope
from tracebench.compare.samples import CellTable, Observation, load_cells, query_cell_tables, query_cost_accuracy
from tracebench.compare.series import (
    Baseline,
    Series,
    count_activation_failures,
    expects_facts,
    get_inclusion_status,
    get_metric_values,
    select_baselines,
    split_into_series,
)
from tracebench.compare.statistics import ComparisonSet, PairData, decide_comparisons
from tracebench.errors import TracebenchError, suggest_name
from tracebench.graders.grade import Grade
from tracebench.text import format_count

BREAKDOWN_SCOPES: tuple[Scope, ...] = ("category", "difficulty", "retrieval_class")
SCRIPTED_TIER_REASONS = {
    "rehearsal": "a rehearsal, in which the model is scripted",
    "playback": "a playback, in which the model did not see the add-on",
    "simulated": "a simulation, in which no client ran",
}


class ComparisonOptions(Struct, frozen=True, kw_only=True):
    """Command-line options that override the comparison settings of the bench."""

    baseline: str | None = None
    """An arm, an arm in a batch as `ARM@BATCH`, or a batch."""
    margin: float | None = None
    vary: Sequence[str] = ()
    k: int | None = None
    """The k of pass@k and pass^k. Defaults to the minimum number of counted runs of any scenario."""
    primary: Sequence[str] = ()
    max_repetitions: int | None = None
    """Treat the runs as examined after every repetition up to this number, whatever their batch recorded."""

    def __post_init__(self) -> None:
        validate_primary_metrics(self.primary, "--primary")
        if self.max_repetitions is not None:
            validate_max_repetitions(self.max_repetitions, "--max-repetitions")
        if self.margin is not None and not 0 < self.margin < 1:
            raise TracebenchError(f"--margin: {self.margin:g} is not between 0 and 1. For 10%, write 0.1.")
        if self.k is not None and self.k < 1:
            raise TracebenchError(f"-k: {self.k} is less than 1.")
        for name in self.vary:
            if name not in COMPARABILITY_ITEMS:
                raise TracebenchError(f'--vary: unknown stamp item "{name}". {suggest_name(name, COMPARABILITY_ITEMS)}')


class Analysis:
    """The series, pairs and samples of `grades`. In `series`, those without a baseline come first."""

    def __init__(self, grades: Iterable[Grade], options: ComparisonOptions) -> None:
        all_series = split_into_series(grades)
        baselines = select_baselines(all_series, options.baseline) if all_series else {}
        self.batches = list(dict.fromkeys(series.batch for series in all_series))
        self.series = {series.name: series for series in sorted(all_series, key=lambda series: series in baselines)}
        self.stamps = {name: SeriesStamps(series) for name, series in self.series.items()}
        self.pairs = [
            self._build_pair(series, baselines[series], options) for series in all_series if series in baselines
        ]

        attempts = [run for series in all_series for run in series.attempts]
        last_runs = {run.scenario: run for run in attempts}
        self.scenarios = [_get_scenario_labels(last_runs[scenario]) for scenario in sorted(last_runs)]
        self.values_by_run = {run.run: get_metric_values(run) for run in attempts}
        self._scopes = _group_scenarios(self.scenarios)

        self._scenarios_with_facts = {run.scenario for run in attempts if expects_facts(run)}
        with engine.open_connection() as connection:
            self.tables = self._query_tables(connection, {name: series.runs for name, series in self.series.items()})
            self.cost_accuracy = query_cost_accuracy(connection)
        self.pair_data = [self._build_pair_data(pair, options.max_repetitions) for pair in self.pairs]

    def compare_arms(self, *scopes: Scope) -> list[Comparison]:
        """Compare every pair in each group of `scopes`. All those comparisons share their Holm families."""
        sets = []
        for scope in filter(self._scopes.__contains__, scopes):
            secondary = HEADLINE_METRICS if scope in BREAKDOWN_SCOPES else COMPARED_METRICS
            for data in self.pair_data:
                metrics = list(dict.fromkeys([*data.pair.primary, *secondary]))
                sets.append(ComparisonSet(data, scope, self._scopes[scope], metrics))
        comparisons = decide_comparisons(sets, sum(len(pair.primary) for pair in self.pairs))
        comparisons = [comparison for comparison in comparisons if comparison.n or comparison.scope == "overall"]
        return sorted(comparisons, key=attrgetter("scope", "group"))

    def _query_tables(
        self, connection: engine.Connection, runs_by_name: Mapping[str, Sequence[Grade]]
    ) -> dict[str, CellTable]:
        observations = (
            Observation(
                name,
                run.scenario,
                self.values_by_run[run.run],
                censored=get_inclusion_status(run) == "cut_short",
                expects_facts=run.scenario in self._scenarios_with_facts,
            )
            for name, runs in runs_by_name.items()
            for run in runs
        )
        load_cells(connection, observations)
        return query_cell_tables(connection, runs_by_name, [scenario.id for scenario in self.scenarios])

    def _build_pair_data(self, pair: Pair, max_repetitions: int | None) -> PairData:
        """Return the cells of `pair` at its current look, and describe that look in `pair`."""
        members = self.series[pair.arm], self.series[pair.baseline]
        look = determine_look(*members, max_repetitions)
        pair.looks = max(len(look.schedule), 1)
        pair.level = round(look.compute_level(), 8)
        pair.max_repetitions = look.max_repetitions
        tables = self.tables
        if look.max_repetitions:
            # A baseline runs on for other arms after this one has stopped.
            runs_by_name = {series.name: truncate_runs(series, look.repetitions) for series in members}
            if any(len(runs_by_name[series.name]) < len(series.runs) for series in members):
                with engine.open_connection() as connection:
                    tables = self._query_tables(connection, runs_by_name)
        reasons = self._get_scripted_reason(pair), self._get_invalid_reason(pair)
        return PairData(pair, tables[pair.arm], tables[pair.baseline], look, *reasons)

    def _build_pair(self, series: Series, baseline: Baseline, options: ComparisonOptions) -> Pair:
        other = baseline.series
        vary = {name for run in (*series.attempts, *other.attempts) for name in run.terms.vary}.union(options.vary)
        if "client" in vary and series.client != other.client:
            vary.add("client_version")
        stamp_differences = self.stamps[series.name].find_differences(self.stamps[other.name])
        differences = {name: detail for name, detail in stamp_differences.items() if name not in vary}
        if series.tier != other.tier:
            differences["tier"] = f"{series.tier} against {other.tier}"
        return Pair(
            arm=series.name,
            baseline=other.name,
            chosen_by=baseline.source,
            margin=options.margin or min(run.terms.margin for run in series.attempts),
            primary=list(dict.fromkeys(options.primary or get_declared_primary(series))),
            differences=differences,
            varied={name: detail for name, detail in stamp_differences.items() if name in vary},
        )

    def _get_scripted_reason(self, pair: Pair) -> str | None:
        for name in (pair.arm, pair.baseline):
            if reason := SCRIPTED_TIER_REASONS.get(self.series[name].tier):
                return reason
        return None

    def _get_invalid_reason(self, pair: Pair) -> str | None:
        for name in (pair.arm, pair.baseline):
            if failure_count := count_activation_failures(self.series[name]):
                return f"activation failed in {format_count(failure_count, 'run')} of {name}"
            if any(run.judge_blocked for run in self.series[name].runs):
                return f"runs of {name} depend on a judge that did not pass its trial"
        if pair.differences:
            return f"not comparable: the arms differ in {format_item_titles(pair.differences)}"
        return None


def compare_grades(
    grades: Iterable[Grade],
    baseline: str | None = None,
    primary: Sequence[str] = (),
    max_repetitions: int | None = None,
) -> list[Comparison]:
    """Compare each arm in `grades` with its baseline, or with `baseline`, in every metric over all scenarios."""
    options = ComparisonOptions(baseline=baseline, primary=primary, max_repetitions=max_repetitions)
    return Analysis(grades, options).compare_arms("overall")


def get_declared_primary(series: Series) -> list[str]:
    """Return the primary metrics that the runs of `series` recorded."""
    return list(dict.fromkeys(name for run in series.attempts for name in run.terms.primary))


def _get_scenario_labels(run: Grade) -> ScenarioLabels:
    return ScenarioLabels(
        id=run.scenario,
        category=run.category,
        difficulty=run.difficulty,
        retrieval_class=run.retrieval_class,
        negative_control=run.negative_control,
    )


def _group_scenarios(scenarios: Sequence[ScenarioLabels]) -> dict[Scope, dict[str | None, list[str]]]:
    """Return the ids of `scenarios` by scope and group."""
    groups: dict[Scope, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for scenario in scenarios:
        groups["overall"][None].append(scenario.id)
        groups["scenario"][scenario.id].append(scenario.id)
        for scope in BREAKDOWN_SCOPES:
            if label := getattr(scenario, scope):
                groups[scope][label].append(scenario.id)
    return dict(groups)
