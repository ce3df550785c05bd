"""Repeated looks: boundaries against SciPy's multivariate normal, and error rates by simulation."""

from math import sqrt

import numpy as np
import pytest
from scipy import stats

from tests.benchmarks import intervals
from tests.compare.support import make_grades_with_tokens
from tracebench import api
from tracebench.compare.boundaries import Look
from tracebench.errors import TracebenchError
from tracebench.grading.stages import list_stages
from tracebench.log.records import BatchHeader, PlannedRun, Stage


def make_grades(arm, values):
    return [grade for index, cell in enumerate(values) for grade in make_grades_with_tokens(arm, cell, f"s{index}")]


@pytest.mark.parametrize(
    ("stages", "sizes", "alpha", "total"),
    [
        ((Stage(9, True),), range(5, 10), 0.05, 0.05),
        ((Stage(9, True),), range(5, 10), 0.0125, 0.0125),
        ((Stage(5), Stage(10), Stage(40)), (5, 10, 40), 0.05, 0.05 + 0.01 / 2 + 0.01 / 6),
        ((Stage(5), Stage(8, True)), range(5, 9), 0.05, 0.055),
    ],
)
def test_probability_of_crossing_any_boundary_is_the_spent_alpha(stages, sizes, alpha, total):
    bounds = stats.norm.isf([Look(size, stages).compute_level(alpha) / 2 for size in sizes])
    correlations = np.sqrt(np.minimum.outer(sizes, sizes) / np.maximum.outer(sizes, sizes))
    inside = stats.multivariate_normal(cov=correlations, seed=1).cdf(bounds, lower_limit=-bounds)
    assert 1 - inside == pytest.approx(total, rel=0.01)


@pytest.mark.parametrize("alpha", [0.05, 0.05 / 3, 0.002])
def test_repeated_p_value_is_inverse_of_level(alpha):
    look = Look(12, (Stage(20, True),))
    assert look.adjust_p_values(np.array(look.compute_level(alpha))) == pytest.approx(alpha, rel=0.01)


@pytest.mark.parametrize(
    ("plans", "expected"),
    [
        ([(5, False), (5, False), (10, False)], [Stage(5), Stage(10)]),
        ([(20, False), (5, False)], [Stage(5), Stage(20)]),
        ([(20, True), (10, False), (30, False)], [Stage(20, True), Stage(30)]),
    ],
)
def test_stages_are_the_distinct_plans(plans, expected):
    headers = [
        BatchHeader(batch="b", tier="live", plan=[PlannedRun("s", "a", size)], until_verdict=sequential)
        for size, sequential in plans
    ]
    assert list_stages(headers) == {"a": expected}


def test_shards_of_one_plan_are_one_stage():
    headers = [
        BatchHeader(
            batch="b", tier="live", shard=(index, 3), plan=[PlannedRun("s", "a", n) for n in range(index, size + 1, 3)]
        )
        for size in (10, 20)
        for index in (1, 2, 3)
    ]
    assert list_stages(headers) == {"a": [Stage(10), Stage(20)]}


def test_chains_of_one_import_are_one_stage():
    headers = [
        BatchHeader(batch="b", tier="imported", first_imported_run=PlannedRun("s", "a", first), repetitions=size)
        for first, size in ((1, 50), (1, 80), (81, 90))
    ]
    assert list_stages(headers) == {"a": [Stage(80), Stage(90)]}


def test_simulation_stops_where_api_compare_does():
    arm, baseline, _ = intervals.SyntheticSource("log-normal").draw_values(np.random.default_rng(4), (6, 4, 9))
    arm, baseline = (arm * np.linspace(5000, 13_000, 6)[:, None, None]).round(), (baseline * 10_000).round()
    verdicts, sizes, bounds = intervals.run_design(arm, baseline, (Stage(9, True),), with_intervals=True)
    assert len(set(verdicts)) > 1 and len(set(sizes)) > 1
    for trial in range(6):
        for size in range(5, 10):
            grades = make_grades("notes", arm[trial, :, :size].tolist()) + make_grades(
                "native", baseline[trial].tolist()
            )
            tokens = api.compare(grades, primary=["total_tokens"], max_repetitions=9)[0]
            if tokens.verdict != "inconclusive" or tokens.futile:
                break
        assert (tokens.verdict, tokens.repetitions, tokens.baseline_n) == (verdicts[trial], sizes[trial], 4 * size)
        assert [tokens.low, tokens.high, tokens.ratio_low, tokens.ratio_high] == pytest.approx(
            bounds[::2, :, trial].ravel()
        )


@pytest.mark.parametrize(("count", "message"), [(4, "expected 5 to 1,000 repetitions, got 4"), (5, "5 is below the 6")])
def test_invalid_max_repetitions_is_rejected(count, message):
    with pytest.raises(TracebenchError, match=message):
        api.compare(make_grades("native", [[900] * 6]) + make_grades("notes", [[900] * 6]), max_repetitions=count)


@pytest.mark.parametrize("design", intervals.DESIGNS)
@pytest.mark.parametrize("noise", [("log-normal",), ("skewed", "steady")], ids=["equal", "unequal skew"])
def test_simulated_error_rates_meet_targets(noise, design):
    """Allow two standard errors beyond the targets of the full simulation."""
    rng, source, stages, trials = (
        np.random.default_rng(7),
        intervals.SyntheticSource(*noise),
        intervals.DESIGNS[design],
        400,
    )
    tolerance = 2 * sqrt(0.92 * 0.08 / trials)
    assert intervals.measure_false_verdicts(rng, source, stages, trials) <= 0.06 + tolerance
    assert intervals.measure_false_equivalence(rng, source, stages, trials) <= 0.06 + tolerance
    assert intervals.measure_coverage(rng, source, stages, trials) >= 0.92 - tolerance


def test_one_skewed_scenario_keeps_coverage_and_large_saving_is_found():
    rng, stages = np.random.default_rng(7), (Stage(10),)
    source = intervals.SyntheticSource("skewed", "steady")
    assert intervals.measure_coverage(rng, source, stages, 2000, scenario_count=1) >= 0.92
    assert intervals.measure_false_verdicts(rng, source, stages, 2000, scenario_count=1) <= 0.06
    arm, baseline, _ = intervals.SyntheticSource("log-normal").draw_values(rng, (500, 5, 5))
    assert (intervals.run_design(arm / 2, baseline, (Stage(5),), is_primary=False)[0] == "better").mean() > 0.8


def test_bias_of_log_means_does_not_accumulate_over_many_scenarios():
    source = intervals.SyntheticSource("skewed", "steady")
    assert intervals.measure_coverage(np.random.default_rng(7), source, (Stage(5),), 300, scenario_count=100) >= 0.9


def test_simulated_pass_rates_meet_targets():
    false_rate, coverage = intervals.measure_pass_rates(np.random.default_rng(7), (Stage(5),), 2000)
    assert false_rate <= 0.06 and coverage >= 0.92
