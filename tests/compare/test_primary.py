"""Primary metrics, the ratio, borrowed variances, generalization and forecasts."""

from itertools import chain
from math import log, sqrt
from statistics import fmean, geometric_mean, variance

import pytest
from scipy import stats

from tests.compare.support import get_comparison, make_grades_with_outcomes, make_grades_with_tokens, make_report
from tests.compare.test_statistics import compute_welch_interval
from tracebench import api
from tracebench.compare.analysis import ComparisonOptions
from tracebench.compare.power import forecast_batch
from tracebench.errors import TracebenchError
from tracebench.log.records import ComparisonSettings
from tracebench.report.markdown import render_markdown
from tracebench.report.terminal import render_terminal

NOISE = [90, 95, 100, 105, 110]
PRIMARY = ["total_tokens"]


def make_arm(arm, sizes, noise=NOISE, **fields):
    """Return grades with one scenario for each of `sizes`, whose token counts are that size times `noise`."""
    return [
        grade
        for index, size in enumerate(sizes)
        for grade in make_grades_with_tokens(arm, [size * factor for factor in noise], f"s{index}", **fields)
    ]


def test_ratio_is_geometric_mean_with_t_interval_on_logarithms():
    tokens = get_comparison(
        make_report(make_arm("native", [10, 100, 1000]), make_arm("notes", [5, 80, 990])), "total_tokens"
    )
    assert tokens.ratio == pytest.approx(geometric_mean([0.5, 0.8, 0.99]))
    assert tokens.percent == pytest.approx(100 * (1075 / 1110 - 1))
    error = sqrt(6 * variance(NOISE) / 100**2 / 5) / 3
    expected = stats.t.interval(0.95, 24, log(tokens.ratio), error)
    assert (log(tokens.ratio_low), log(tokens.ratio_high)) == pytest.approx(expected, rel=1e-3)


def test_declared_primary_metric_is_decided_by_ratio_in_a_family_of_its_own():
    def build_report(**fields):
        return make_report(make_arm("native", [10, 100, 1000], **fields), make_arm("notes", [5, 80, 900], **fields))

    assert get_comparison(build_report(), "total_tokens").verdict == "inconclusive"
    report = build_report(terms=ComparisonSettings(primary=PRIMARY))
    tokens = report.comparisons[0]
    assert (tokens.metric, tokens.primary, tokens.verdict) == ("total_tokens", True, "better")
    assert tokens.adjusted_p_value == tokens.p_value
    assert report.answer == (
        "notes, against native, is better on total tokens (-28.9% on a typical scenario, -11.3% in total); "
        "with 15 runs an arm, outliers in up to 18% of runs may have been missed."
    )
    assert not any("--primary" in warning for warning in report.validity.warnings)


@pytest.mark.parametrize("factor", [0.5, 1, 2], ids=["better", "equivalent", "worse"])
@pytest.mark.parametrize("scenario_count", [1, 11, 12])
def test_answer_on_few_runs_states_rate_of_outliers_that_it_cannot_exclude(factor, scenario_count):
    noise = [99, 100, 100, 100, 101]
    arms = (
        make_arm("native", [10] * scenario_count, noise),
        make_arm("notes", [int(10 * factor)] * scenario_count, noise),
    )
    answer = make_report(*arms).answer
    rate = stats.binomtest(0, 5 * scenario_count, alternative="less").proportion_ci().high
    assert (f"outliers in up to {rate:.0%} of runs" in answer) == ("outliers" in answer) == (rate > 0.05)


def test_primary_option_is_flagged_and_answer_keeps_other_regressions():
    native = make_grades_with_outcomes("native", "p" * 10, tokens=1000)
    report = make_report(
        native, make_grades_with_outcomes("notes", "f" * 10, tokens=500), primary=["total_input_tokens"]
    )
    assert report.answer == (
        "notes, against native, is better on all input (-55.6%), and is worse on pass rate (-100 pts); "
        "with 10 runs an arm, outliers in up to 26% of runs may have been missed."
    )
    assert any("--primary was not recorded" in warning for warning in report.validity.warnings)
    assert "All input (primary)" in render_terminal(report)


@pytest.mark.parametrize(
    ("sizes", "verdict", "note"),
    [
        ([5, 5, 5, 1200], "inconclusive", "a typical scenario improves, but the total points the other way"),
        ([20, 20, 20, 800], "worse", "the total points the other way than a typical scenario"),
        ([9.4, 9.4, 9.4, 1200], "inconclusive", "a typical scenario is within the margin, but the total is not"),
    ],
)
def test_total_that_disagrees_with_ratio_is_reported(sizes, verdict, note):
    report = make_report(make_arm("native", [10, 10, 10, 1000]), make_arm("notes", sizes), primary=PRIMARY)
    assert report.comparisons[0].verdict == verdict
    assert note in render_markdown(report) and note in render_terminal(report)


@pytest.mark.parametrize(
    ("size", "verdict"), [(899, "better"), (902, "equivalent"), (1098, "equivalent"), (1101, "worse")]
)
def test_margin_of_ratio_is_ten_percent_on_each_side(size, verdict):
    grades = make_arm("native", [1000], [100] * 5) + make_arm("notes", [size], [100] * 5)
    assert api.compare(grades, primary=PRIMARY)[0].verdict == verdict


def test_primary_metric_with_zero_mean_falls_back_to_total():
    grades = [
        grade
        for arm, scenario, count in (("native", "a", 9), ("native", "b", 5), ("notes", "a", 3), ("notes", "b", 0))
        for grade in make_grades_with_outcomes(arm, "ppppp", scenario, measured={"tool_calls": count})
    ]
    calls = api.compare(grades, primary="tool_calls")[0]
    assert (calls.ratio, calls.ratio_low, calls.difference, calls.verdict) == (None, None, -5.5, "better")


def test_cell_with_one_value_borrows_coefficient_of_variation():
    native = make_arm("native", [10] * 9) + make_grades_with_tokens("native", [2000, None, None, None, None], "s9")
    tokens = get_comparison(make_report(native, make_arm("notes", [7] * 9 + [14])), "total_tokens")
    parts = [(variance(NOISE) * size**2 / 5, 4) for size in [10] * 9 + [7] * 9 + [14]] + [(variance(NOISE) * 20**2, 1)]
    total = sum(part for part, _ in parts)
    degrees = total**2 / sum(part**2 / count for part, count in parts)
    assert tokens.high == pytest.approx(-330 + stats.t.ppf(0.975, degrees) * sqrt(total) / 10)
    assert tokens.verdict == "better" and tokens.ratio_low < 0.7 < tokens.ratio_high < 1


@pytest.mark.parametrize(("native_sizes", "notes_sizes"), [([10, 100, 1000], [7, 90]), ([10, 100], [7, 90, 1000])])
def test_scenario_of_only_one_arm_changes_no_interval(native_sizes, notes_sizes):
    report = make_report(make_arm("native", native_sizes), make_arm("notes", notes_sizes))
    tokens = get_comparison(report, "total_tokens")
    cells = [[[size * factor for factor in NOISE] for size in arm] for arm in ([7, 90], [10, 100])]
    assert tokens.ratio == pytest.approx(geometric_mean([0.7, 0.9]))
    assert (tokens.low + tokens.high) / 2 == pytest.approx(fmean(compute_welch_interval(*cells)), rel=0.05)


def test_sequential_verdict_allows_for_other_arms_whatever_their_results():
    def compute_p_value(*other_arms):
        grades = [*make_arm("native", [10, 100]), *make_arm("notes", [9, 85]), *chain(*other_arms)]
        comparisons = api.compare(grades, primary=PRIMARY, max_repetitions=9)
        return next(item.adjusted_p_value for item in comparisons if item.primary and item.arm == "notes")

    for sizes in ([1, 10], [10, 100]):
        assert compute_p_value(make_arm("other", sizes)) == pytest.approx(2 * compute_p_value())


def test_single_repetition_has_no_variance_to_borrow():
    tokens = get_comparison(
        make_report(make_arm("native", [10] * 9, [100]), make_arm("notes", [7] * 9, [100])), "total_tokens"
    )
    assert (tokens.ratio, tokens.low, tokens.ratio_low, tokens.population_low) == (0.7, None, None, None)


@pytest.mark.parametrize("count", [4, 5])
def test_population_interval_is_t_interval_over_five_or_more_scenarios(count):
    sizes = [100, 80, 120, 90, 110][:count]
    report = make_report(make_arm("native", [100] * count), make_arm("notes", sizes))
    tokens = get_comparison(report, "total_tokens")
    expected = tuple(stats.ttest_1samp([100 * (size - 100) for size in sizes], 0).confidence_interval())
    assert (tokens.population_low, tokens.population_high) == (pytest.approx(expected) if count == 5 else (None, None))
    assert ("Tasks like these" in render_markdown(report)) == (count == 5)
    cells = [[[size * factor for factor in NOISE] for size in arm] for arm in (sizes, [100] * count)]
    assert (tokens.low, tokens.high) == pytest.approx(compute_welch_interval(*cells))


@pytest.mark.parametrize(("sizes", "dominant"), [([95, 95, 95, 20], "s3"), ([80, 80, 80, 60], None)])
def test_scenario_that_carries_the_total_is_named(sizes, dominant):
    report = make_report(make_arm("native", [100] * 4), make_arm("notes", sizes))
    assert get_comparison(report, "total_tokens").dominant_scenario == dominant
    assert ("s3 carries the total" in render_markdown(report)) == bool(dominant)


def test_pass_rates_use_variance_within_scenarios():
    def make_runs(arm, outcomes):
        return [
            grade for index, cell in enumerate(outcomes) for grade in make_grades_with_outcomes(arm, cell, f"s{index}")
        ]

    stable = ["ppppp", "fffff"] * 5
    rate = get_comparison(
        make_report(make_runs("native", [*stable, "fffff", "fffff"]), make_runs("notes", [*stable, "ppppp", "ppppp"])),
        "pass_rate",
    )
    assert stats.fisher_exact([[35, 25], [25, 35]]).pvalue > 0.05
    assert (rate.low, rate.high) == pytest.approx(stats.norm.interval(0.95, 10 / 62, sqrt(2) / 62))


def test_narrow_interval_keeps_one_decimal():
    text = render_terminal(
        make_report(make_grades_with_tokens("native", [70_000] * 5), make_grades_with_tokens("notes", [60_003] * 5))
    )
    assert "-14.3% (±0.1%)" in text and "14.28" not in text


@pytest.mark.parametrize(
    ("arms", "alpha"), [(["native", "notes"], 0.05), (["native"], 0.05), (["native", "notes", "other"], 0.05 / 2)]
)
def test_forecast_matches_power_of_z_test(arms, alpha):
    noise = [70, 85, 100, 115, 130]
    pilot = [
        grade
        for arm in arms
        for grade in make_arm(arm, [10] * 8, noise, measured={"duration_ms": 36_000}, run_cost_usd=0.5)
    ]
    forecast = forecast_batch(pilot, ComparisonOptions(), 0.05, jobs=2)[0]
    quantile_sum = stats.norm.isf(alpha / 2) + stats.norm.ppf(0.8)
    expected = 2 * variance(noise) / fmean(noise) ** 2 / 8 * (quantile_sum / log(0.95)) ** 2
    assert forecast.metric == "total_tokens" and forecast.repetitions == pytest.approx(expected, rel=0.05)
    assert forecast.repetitions_low < forecast.repetitions < forecast.repetitions_high
    runs = 16 * forecast.repetitions
    assert (forecast.runs, forecast.cost_usd, forecast.hours) == pytest.approx((runs, runs * 0.5, runs * 0.01 / 2))


@pytest.mark.parametrize(
    ("fields", "primary", "message"),
    [
        ({"noise": [100]}, (), "too few values of total_tokens"),
        ({"tier": "rehearsal"}, (), "tier rehearsal"),
        ({}, ["cost_usd"], "No scenario of the pilot has cost_usd"),
        ({}, ["cost"], '--primary: "cost" is not a compared metric'),
    ],
)
def test_forecast_rejects_unusable_pilot(fields, primary, message):
    with pytest.raises(TracebenchError, match=message):
        forecast_batch(make_arm("native", [10, 20], **fields), ComparisonOptions(primary=primary), 0.1)
