"""Intervals and verdicts, with expected values from SciPy and arithmetic."""

import random
from math import log, sqrt
from statistics import fmean, variance

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

from tests.compare.support import (
    get_comparison,
    make_grade,
    make_grades_with_outcomes,
    make_grades_with_tokens,
    make_report,
)
from tracebench.compare.estimators import Cells
from tracebench.compare.verdicts import Criteria, Effects, adjust_p_values

NATIVE, NOTES = [1000, 1400, 900, 2100, 1250], [700, 650, 820, 610, 905, 740, 560]
Z = stats.norm.ppf(0.975)


def compute_agresti_caffo(passes, runs, baseline_passes, baseline_runs):
    rate, baseline_rate = (passes + 1) / (runs + 2), (baseline_passes + 1) / (baseline_runs + 2)
    error = sqrt(rate * (1 - rate) / (runs + 2) + baseline_rate * (1 - baseline_rate) / (baseline_runs + 2))
    return (
        rate - baseline_rate - Z * error,
        rate - baseline_rate + Z * error,
        2 * stats.norm.sf(abs(rate - baseline_rate) / error),
    )


def compute_welch_interval(arm_cells, baseline_cells):
    """Return the documented interval of the total, given each arm's lists of values."""
    count = len(arm_cells)
    parts = [(variance(cell) / len(cell) / count**2, len(cell) - 1) for cell in (*arm_cells, *baseline_cells)]
    error = sqrt(sum(part for part, _ in parts))
    quantile = stats.t.ppf(0.975, error**4 / sum(part**2 / degrees for part, degrees in parts))

    def compute_third_moment(cells):
        sigmas = [sqrt(log(1 + variance(cell) / fmean(cell) ** 2)) for cell in cells]
        moments = [
            stats.lognorm(sigma).stats("s") * variance(cell) ** 1.5 / len(cell) ** 2
            for sigma, cell in zip(sigmas, cells, strict=True)
        ]
        return sum(moments) / count**3 * (1 + 8 / sqrt(sum(len(cell) - 1 for cell in cells)))

    skewness = (compute_third_moment(arm_cells) - compute_third_moment(baseline_cells)) / error**3
    extension = skewness * (2 * quantile**2 + 1) / 6
    difference = fmean(map(fmean, arm_cells)) - fmean(map(fmean, baseline_cells))
    return difference + (min(extension, 0) - quantile) * error, difference + (max(extension, 0) + quantile) * error


def test_single_scenario_extends_welch_interval_on_the_skewed_side():
    tokens = get_comparison(
        make_report(make_grades_with_tokens("native", NATIVE), make_grades_with_tokens("notes", NOTES)), "total_tokens"
    )
    expected = stats.ttest_ind(NOTES, NATIVE, equal_var=False)
    assert (tokens.high, tokens.p_value) == pytest.approx((expected.confidence_interval().high, expected.pvalue))
    assert tokens.low == pytest.approx(compute_welch_interval([NOTES], [NATIVE])[0])
    assert tokens.low < expected.confidence_interval().low
    assert (tokens.baseline_value, tokens.value) == pytest.approx((1330, 4985 / 7))
    assert (tokens.difference, tokens.percent) == pytest.approx((4985 / 7 - 1330, (4985 / 7 / 1330 - 1) * 100))
    assert (tokens.baseline_n, tokens.n) == (5, 7)


@pytest.mark.parametrize(("extra", "difference"), [(0, 0), (3, 0.5), (30_003, 5000.5)])
def test_difference_has_no_rounding_error_from_means(extra, difference):
    tokens = [9000, 9000, 9000, 9000, 9000, 9002]
    report = make_report(
        make_grades_with_tokens("native", tokens), make_grades_with_tokens("notes", [tokens[0] + extra, *tokens[:0:-1]])
    )
    assert get_comparison(report, "total_tokens").difference == difference


def test_scenarios_have_equal_weight_and_between_scenario_variance_is_excluded():
    big = {
        "native": [90_000, 91_000, 89_500, 92_000, 90_300, 90_900],
        "notes": [88_000, 89_900, 87_000, 88_800, 88_100],
    }
    groups = [make_grades_with_tokens(arm, tokens, "big") for arm, tokens in big.items()]
    tokens = get_comparison(
        make_report(*groups, make_grades_with_tokens("native", NATIVE), make_grades_with_tokens("notes", NOTES)),
        "total_tokens",
    )

    difference = (fmean(NOTES) + fmean(big["notes"]) - fmean(NATIVE) - fmean(big["native"])) / 2
    assert tokens.difference == pytest.approx(difference)
    expected = compute_welch_interval([NOTES, big["notes"]], [NATIVE, big["native"]])
    assert (tokens.low, tokens.high) == pytest.approx(expected)


def test_percent_interval_of_identical_samples_contains_ratios_not_rejected_by_t_test():
    tokens = get_comparison(
        make_report(make_grades_with_tokens("native", NATIVE), make_grades_with_tokens("notes", NATIVE)), "total_tokens"
    )

    def compute_excess(ratio):
        result = stats.ttest_ind(NATIVE, [ratio * value for value in NATIVE], equal_var=False)
        return abs(result.statistic) - stats.t.ppf(0.975, 8)

    bounds = [100 * (optimize.brentq(compute_excess, *span) - 1) for span in ((0.01, 1), (1, 10))]
    assert [tokens.percent_low, tokens.percent_high] == pytest.approx(bounds)


def test_percent_is_unbounded_or_unknown_if_baseline_may_be_zero():
    rare = get_comparison(
        make_report(make_grades_with_outcomes("native", "pffff"), make_grades_with_outcomes("notes", "ppppp")),
        "pass_rate",
    )
    assert (rare.percent, rare.percent_high) == (400, None) and 0 < rare.percent_low < 400
    never = get_comparison(
        make_report(make_grades_with_outcomes("native", "fffff"), make_grades_with_outcomes("notes", "ppppp")),
        "pass_rate",
    )
    assert (never.difference, never.percent, never.percent_low, never.verdict) == (1, None, None, "better")


def test_rates_use_agresti_caffo_on_pooled_counts():
    native = make_grades_with_outcomes("native", "ppfff", "a") + make_grades_with_outcomes("native", "pffff", "b")
    rate = get_comparison(
        make_report(
            native, make_grades_with_outcomes("notes", "ppppf", "a"), make_grades_with_outcomes("notes", "ppppp", "b")
        ),
        "pass_rate",
    )
    assert (rate.low, rate.high, rate.p_value) == pytest.approx(compute_agresti_caffo(9, 10, 3, 10))


def test_unequal_cell_sizes_do_not_cause_simpsons_paradox():
    # Pooled, notes passes 45 of 50 and native 40 of 50. Scenario by scenario, notes is never ahead.
    notes = make_grades_with_outcomes("notes", "p" * 45, "easy") + make_grades_with_outcomes("notes", "f" * 5, "hard")
    native = make_grades_with_outcomes("native", "p" * 5, "easy") + make_grades_with_outcomes(
        "native", "p" * 36 + "f" * 9, "hard"
    )
    rate = get_comparison(make_report(native, notes), "pass_rate")
    size = 4 / (1 / 45 + 1 / 5)
    assert rate.difference == pytest.approx(0.5 - 0.9)
    # Only native's hard scenario varies, and each arm's two added values contribute 1.
    error = sqrt(size**2 * (0.8 * 0.2 / 44) / 4 + 2) / (size + 2)
    assert (rate.low, rate.high) == pytest.approx(stats.norm.interval(0.95, -0.4 * size / (size + 2), error))
    assert rate.high < 0


@settings(max_examples=300)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(1, 5000)), min_size=2, max_size=2))
def test_rate_interval_contains_difference_and_has_positive_width(arms):
    values = [np.arange(size) < rate * size for rate, size in arms]
    cells = [
        Cells(*np.array([[len(row)], [row.mean()], [row.var() * len(row) / max(len(row) - 1, 1)]])) for row in values
    ]
    effects = Effects(*cells, Criteria(0.1, 1, is_rate=True))
    low, high = effects.compute_intervals(0.05).difference
    assert -1 <= low <= values[0].mean() - values[1].mean() <= high <= 1
    assert low < high
    assert effects.difference.compute_p_value() > 0.05 or low * high >= 0


@pytest.mark.parametrize("notes", [1000, 700])
def test_zero_variance_gives_interval_of_positive_width(notes):
    same = {"measured": {"tool_calls": 0, "duration_ms": 0.1, "cost_usd": 0.03}, "recall": 1.0}
    report = make_report(
        make_grades_with_tokens("native", [1000] * 5, **same), make_grades_with_tokens("notes", [notes] * 5, **same)
    )
    known = [item for item in report.comparisons if item.difference is not None]
    assert len(known) >= 6 and all(item.low < item.difference < item.high for item in known)
    assert get_comparison(report, "total_tokens").verdict == ("equivalent" if notes == 1000 else "better")
    assert get_comparison(report, "tool_calls").verdict == "equivalent"
    assert get_comparison(report, "pass_rate").verdict == "inconclusive"


def test_adjust_p_values_applies_holm_method():
    adjusted = adjust_p_values(np.array([0.04, 0.01, np.nan, 0.03, 0.005, 0.9]))
    assert adjusted == pytest.approx([0.09, 0.04, np.nan, 0.09, 0.025, 0.9], nan_ok=True)


def test_holm_family_includes_all_headline_metrics_and_arms():
    native, notes = (
        make_grades_with_tokens("native", NATIVE),
        make_grades_with_tokens("notes", [value - 110 for value in NOTES]),
    )
    p_value = stats.ttest_ind([value - 110 for value in NOTES], NATIVE, equal_var=False).pvalue
    assert 0.05 / 4 < p_value < 0.05 / 2

    two = get_comparison(
        make_report(native, notes), "total_tokens"
    )  # The only other test in the family is the pass rate.
    assert (two.verdict, two.adjusted_p_value) == ("better", pytest.approx(2 * p_value))
    four = get_comparison(make_report(native, notes, make_grades_with_tokens("rival", NATIVE)), "total_tokens", "notes")
    assert (four.verdict, four.adjusted_p_value) == ("inconclusive", pytest.approx(4 * p_value))


@pytest.mark.parametrize(("margin", "verdict"), [(None, "equivalent"), (0.01, "worse")])
def test_significant_difference_within_margin_is_equivalent(margin, verdict):
    groups = make_grades_with_tokens("native", range(1000, 1005)), make_grades_with_tokens("notes", range(1030, 1035))
    assert get_comparison(make_report(*groups, margin=margin), "total_tokens").verdict == verdict


@pytest.mark.parametrize(
    ("tokens", "verdict"), [(8990, "better"), (9010, "equivalent"), (10_990, "equivalent"), (11_010, "worse")]
)
def test_margin_is_relative_to_baseline_in_both_directions(tokens, verdict):
    report = make_report(
        make_grades_with_tokens("native", range(9998, 10_003)),
        make_grades_with_tokens("notes", range(tokens - 2, tokens + 3)),
    )
    assert get_comparison(report, "total_tokens").verdict == verdict


def test_suggested_repetitions_produce_verdict():
    def compare_tokens(copies):
        groups = (
            make_grades_with_tokens("native", NATIVE * copies),
            make_grades_with_tokens("notes", [value - 250 for value in NATIVE] * copies),
        )
        return get_comparison(make_report(*groups), "total_tokens")

    first = compare_tokens(1)
    # A z-test has 80% power for 250 at this n, with half of the 0.5% that a first extension may spend.
    min_repetitions = 2 * variance(NATIVE) * ((stats.norm.isf(0.00125) + stats.norm.ppf(0.8)) / 250) ** 2
    assert first.verdict == "inconclusive" and min_repetitions <= 5 + first.more_repetitions <= 1.2 * min_repetitions
    assert f"about {first.more_repetitions} more repetitions" in first.reason
    assert compare_tokens(first.more_repetitions // 5 + 1).verdict == "better"
    assert compare_tokens(first.more_repetitions // 30).verdict == "inconclusive"


def test_report_is_independent_of_grade_order():
    rng = random.Random(1)
    grades = [
        make_grade(arm, f"s{scenario}", repetition=number, measured={"duration_ms": rng.lognormvariate(9, 3)})
        for arm in ("native", "notes")
        for scenario in range(6)
        for number in range(20)
    ]
    assert make_report(grades) == make_report(rng.sample(grades, len(grades)))


def test_zero_variance_uses_min_variance_of_one_token():
    groups = [make_grades_with_tokens(arm, [1000] * 5, scenario) for arm in ("native", "notes") for scenario in "ab"]
    tokens = get_comparison(make_report(*groups), "total_tokens")
    error = sqrt(2 * (1 / 12) * (11 / 12) / 12)
    assert (tokens.low, tokens.high) == pytest.approx(stats.t.interval(0.95, 20 - 4, 0, error))


@pytest.mark.parametrize(("native", "notes"), [("p" * 400, "f"), ("f" * 400, "p")], ids=["loss", "gain"])
def test_rate_interval_contains_observed_difference_for_unbalanced_samples(native, notes):
    rate = get_comparison(
        make_report(make_grades_with_outcomes("native", native), make_grades_with_outcomes("notes", notes)), "pass_rate"
    )
    assert -1 <= rate.low <= rate.difference <= rate.high <= 1
