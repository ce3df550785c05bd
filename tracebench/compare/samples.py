"""Aggregate the metric values of runs into cells, in DuckDB, and cells into samples."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from math import isnan
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from msgspec import Struct

from tracebench.compare import engine
from tracebench.compare.estimators import Array, Cells, match_scenarios
from tracebench.compare.metrics import METRICS
from tracebench.compare.result import Statistic

_METRIC_INDEXES = {name: index for index, name in enumerate(METRICS)}


class Observation(Struct, gc=False):
    """The metric values of one run that was not replaced."""

    arm: str
    scenario: str
    readings: list[float | None]
    """In the order of `METRICS`."""
    censored: bool = False
    expects_facts: bool = True


class Sample(NamedTuple):
    """The runs of one arm in one metric, over the scenarios that another arm has too."""

    runs: int
    incomplete: int
    repetitions: int
    scenarios: int
    """The number of scenarios that have values in both arms. `n` and `mean` cover only those."""
    n: int
    mean: float | None

    @property
    def statistic(self) -> Statistic:
        value = None if self.mean is None else round_significant(self.mean)
        return Statistic(value, self.n, self.runs, self.incomplete)


class CellRows(NamedTuple):
    """Rows of cells, with one column per scenario. A cell that does not exist has no runs."""

    runs: Array
    incomplete: Array
    n: Array
    mean: Array
    variance: Array

    @property
    def cells(self) -> Cells:
        return Cells(self.n, self.mean, self.variance)

    def list_samples(self, other: Self) -> list[Sample]:
        """Return the sample of each row, with equal weight for each scenario that `other` has too."""
        is_shared = (self.runs > 0) & (other.runs > 0)
        cells, _ = match_scenarios(self.cells, other.cells)
        runs = (self.runs * is_shared).sum(-1)
        repetitions = np.where(is_shared, self.runs, runs[:, None]).min(-1)
        counts = [runs, (self.incomplete * is_shared).sum(-1), repetitions, cells.scenario_count, cells.n.sum(-1)]
        means = [None if isnan(mean) else mean for mean in cells.average_values(cells.mean).tolist()]
        return list(map(Sample, *np.array(counts, int).tolist(), means, strict=True))


class CellTable:
    """The cells of one arm, by metric and scenario."""

    def __init__(self, scenario_indexes: Mapping[str, int], rows: Sequence[Sequence[Any]]) -> None:
        """Each of `rows` has a scenario id, a metric name and the fields of `CellRows`."""
        self._scenario_indexes = scenario_indexes
        # The extra last scenario is empty, and pads the smaller groups of `select_cells`.
        self._values = np.zeros((len(CellRows._fields), len(METRICS), len(scenario_indexes) + 1))
        if rows:
            scenarios, metrics, *columns = zip(*rows, strict=True)
            metric_indexes = [_METRIC_INDEXES[name] for name in metrics]
            self._values[:, metric_indexes, [scenario_indexes[name] for name in scenarios]] = np.array(columns, float)

    def select_cells(self, groups: Collection[Sequence[str]], metrics: Sequence[str]) -> CellRows:
        """Return one row for each of `groups` of scenario ids and, within that, for each of `metrics`."""
        indexes = np.full((len(groups), 1, max(map(len, groups))), -1)
        for row, group in zip(indexes, groups, strict=True):
            row[0, : len(group)] = [self._scenario_indexes[scenario] for scenario in group]
        values = self._values[:, [[_METRIC_INDEXES[name]] for name in metrics], indexes]
        return CellRows(*values.reshape(len(values), -1, indexes.shape[-1]))

    def compute_statistics(
        self, groups: Collection[Sequence[str]], metrics: Sequence[str]
    ) -> list[dict[str, Statistic]]:
        """Return the statistics of `metrics` for each of `groups` of scenario ids."""
        rows = self.select_cells(groups, metrics)
        samples = iter(rows.list_samples(rows))
        return [{name: next(samples).statistic for name in metrics} for _ in groups]


class CostAccuracy(NamedTuple):
    """The result of `pareto.sql`."""

    cost_metric: Literal["cost_usd", "total_tokens"]
    scenario_count: int
    points: dict[str, tuple[float, float]]
    """The mean cost and the pass rate of each arm that has both."""


def round_significant(number: float) -> float:
    """Round `number` to 12 significant digits. Later digits depend on the machine and on the order of summation."""
    return float(f"{number:.12g}") + 0.0


def round_difference(first: float, second: float) -> float:
    """Return `first - second` at the precision of `round_significant` for the larger, so equal means give exactly 0."""
    return round(first - second, 11 - Decimal(max(first, second)).adjusted()) + 0.0


def load_cells(connection: engine.Connection, observations: Iterable[Observation]) -> None:
    """Aggregate `observations` into the table `cells`, which the other queries of this module read."""
    run_columns = {
        "arm": "text",
        "scenario": "text",
        "readings": "double[]",
        "censored": "bool",
        "expects_facts": "bool",
    }
    engine.load_table(connection, "runs", run_columns, observations)
    metric_columns = {"position": "int", "metric": "text", "is_rate": "bool"}
    metric_rows = [
        {"position": position, "metric": metric.name, "is_rate": metric.is_rate}
        for position, metric in enumerate(METRICS.values(), 1)
    ]
    engine.load_table(connection, "metrics", metric_columns, metric_rows)
    engine.execute_query_file(connection, "cells")


def query_cell_tables(
    connection: engine.Connection, arms: Iterable[str], scenarios: Sequence[str]
) -> dict[str, CellTable]:
    """Return the table of each of `arms`. `scenarios` has the ids of all scenarios in `cells`."""
    rows_by_arm = defaultdict(list)
    query = "select arm, scenario, metric, runs, incomplete, n, mean, variance from cells"
    for arm, *row in connection.execute(query).fetchall():
        rows_by_arm[arm].append(row)
    scenario_indexes = {scenario: index for index, scenario in enumerate(scenarios)}
    return {arm: CellTable(scenario_indexes, rows_by_arm[arm]) for arm in arms}


def query_cost_accuracy(connection: engine.Connection) -> CostAccuracy:
    rows = engine.execute_query_file(connection, "pareto").fetchall()
    cost_metric, scenario_count, *_ = rows[0]
    points = {
        arm: (round_significant(cost), round_significant(pass_rate))
        for _, _, arm, cost, pass_rate in rows
        if arm is not None
    }
    return CostAccuracy(cost_metric, scenario_count, points)
