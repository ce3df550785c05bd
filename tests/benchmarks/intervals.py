"""Measures the error rates, coverage and efficiency of the product's statistics by seeded simulation.

    python -m tests.benchmarks.intervals [--trials N] [--seed N] [STUDY.csv ...]

A study has one row per real run, with the columns `scenario`, `arm` and `cost_usd`. The trials are an axis of the
arrays that go through the same estimators, boundaries and verdict rules as in `compare` and `run --until-verdict`.
"""

import argparse
import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy import special, stats

from tracebench.compare.boundaries import Look
from tracebench.compare.estimators import Cells
from tracebench.compare.power import forecast_repetitions
from tracebench.compare.verdicts import Criteria, Effects
from tracebench.log.records import Stage

MARGIN = 0.1
SCENARIO_COUNT = 13
DESIGNS = {
    "fixed n = 5": (Stage(5),),
    "fixed n = 10": (Stage(10),),
    "sequential": (Stage(20, sequential=True),),
    "grown by hand": (Stage(5), Stage(10), Stage(15), Stage(20)),
}
MAX_FALSE_RATE, MIN_COVERAGE, MAX_RUN_RATIO = 0.06, 0.92, 0.5


def draw_lognormal(rng, shape, sigma):
    return rng.lognormal(-(sigma**2) / 2, sigma, shape)


# Each distribution has a mean of 1.
NOISE = {
    "log-normal": lambda rng, shape: draw_lognormal(rng, shape, 0.5),
    "two-mode": lambda rng, shape: draw_lognormal(rng, shape, 0.15) * np.where(rng.random(shape) < 0.3, 4, 1) / 1.9,
    "zero-inflated": lambda rng, shape: draw_lognormal(rng, shape, 0.5) * (rng.random(shape) < 0.7) / 0.7,
    "rare-spike": lambda rng, shape: draw_lognormal(rng, shape, 0.2) * np.where(rng.random(shape) < 0.05, 10, 1) / 1.45,
    "skewed": lambda rng, shape: draw_lognormal(rng, shape, 1),
    "steady": lambda rng, shape: draw_lognormal(rng, shape, 0.2),
}


class SyntheticSource:
    """Scenarios of log-normal size, with the noise of `NOISE[arm]` and `NOISE[baseline]`."""

    is_rate = False
    population_mean = 1

    def __init__(self, arm, baseline=None):
        self.noise = NOISE[arm], NOISE[baseline or arm]

    def draw_values(self, rng, shape):
        """Return the values of two arms with equal means, and the true mean of each scenario."""
        means = draw_lognormal(rng, (*shape[:-1], 1), 0.7)
        return *(means * draw_noise(rng, shape) for draw_noise in self.noise), means[..., 0]


class StudySource:
    """Each scenario is a real cell, whose log costs are resampled around their mean with their unbiased variance."""

    is_rate = False

    def __init__(self, path):
        cells = defaultdict(list)
        with path.open(newline="", encoding="utf-8-sig") as file:
            for row in csv.DictReader(file):
                if float(row["cost_usd"] or 0) > 0:
                    cells[row["scenario"], row["arm"]].append(float(row["cost_usd"]))
        logarithms = [np.log(costs) for costs in cells.values() if len(costs) > 1]
        self.counts = np.array(list(map(len, logarithms)))
        self.costs = np.zeros((len(logarithms), self.counts.max()))
        for costs, cell in zip(self.costs, logarithms, strict=True):
            costs[: len(cell)] = np.exp(cell.mean() + (cell - cell.mean()) * np.sqrt(len(cell) / (len(cell) - 1)))
        self.means = self.costs.sum(-1) / self.counts
        self.population_mean = self.means.mean()

    def draw_values(self, rng, shape):
        cells = rng.integers(len(self.counts), size=(*shape[:-1], 1))
        arm, baseline = (self.costs[cells, rng.integers(self.counts[cells], size=shape)] for _ in range(2))
        return arm, baseline, self.means[cells[..., 0]]


def summarize_cells(values):
    return Cells(np.full(values.shape[:-1], values.shape[-1]), values.mean(-1), values.var(-1, ddof=1))


def run_design(arm, baseline, stages, *, is_primary=True, is_rate=False, with_intervals=False):
    """Stop each trial at its first verdict, or when it is futile. Return the verdicts, repetitions and intervals."""
    criteria = Criteria(MARGIN, 1 if is_rate else 1e-4, is_rate, is_primary)
    verdicts, repetitions = np.empty(len(arm), "U12"), np.zeros(len(arm))
    intervals = np.zeros((4, 2, len(arm)))
    active = np.arange(len(arm))
    for size, _ in Look(stages[-1].repetitions, stages).schedule:
        look = Look(size, stages)
        effects = Effects(summarize_cells(arm[active, :, :size]), summarize_cells(baseline[active, :, :size]), criteria)
        p_values = look.adjust_p_values(effects.hypothesis.estimate.compute_p_value())
        verdicts[active], repetitions[active] = effects.decide_verdicts(p_values, look.compute_level()), size
        if with_intervals:
            intervals[..., active] = effects.compute_intervals(look.compute_level())
        is_futile = effects.hypothesis.detect_futility(look, 1) if look.max_repetitions else np.False_
        active = active[(verdicts[active] == "inconclusive") & ~is_futile]
    return verdicts, repetitions, intervals


def measure_false_verdicts(rng, source, stages, trials, scenario_count=SCENARIO_COUNT):
    """Return the rate of `better` or `worse` with equal means: the higher of a primary and another metric."""
    arm, baseline, _ = source.draw_values(rng, (trials, scenario_count, stages[-1].repetitions))
    results = (run_design(arm, baseline, stages, is_primary=is_primary) for is_primary in (True, False))
    return max(np.isin(verdicts, ["better", "worse"]).mean() for verdicts, _, _ in results)


def measure_false_equivalence(rng, source, stages, trials):
    """Return the highest rate of `equivalent` at either end of the margin, for a primary or another metric."""
    arm, baseline, _ = source.draw_values(rng, (trials, SCENARIO_COUNT, stages[-1].repetitions))
    return max(
        (run_design(factor * arm, baseline, stages, is_primary=is_primary)[0] == "equivalent").mean()
        for factor in (1 - MARGIN, 1 + MARGIN)
        for is_primary in (True, False)
    )


def measure_coverage(rng, source, stages, trials, scenario_count=SCENARIO_COUNT):
    """Return the lowest coverage at the stop among the four intervals, at savings of 0, 10% and 33%."""
    arm, baseline, means = source.draw_values(rng, (trials, scenario_count, stages[-1].repetitions))
    coverages = []
    for factor in (1, 0.9, 0.67):
        _, _, intervals = run_design(factor * arm, baseline, stages, with_intervals=True)
        truths = (factor - 1) * means.mean(-1), factor, factor, (factor - 1) * source.population_mean
        coverages += map(compute_coverage, intervals, truths, strict=True)
    return min(coverages)


def compute_coverage(bounds, truth):
    """Return the fraction of the reported intervals in `bounds` that contain `truth`."""
    low, high = bounds
    return 1 - ((truth < low) | (high < truth)).sum() / max((~np.isnan(low)).sum(), 1)


def measure_pass_rates(rng, stages, trials, scenario_count=SCENARIO_COUNT):
    """Return the false verdicts and the lowest coverage of pass rates whose log-odds vary by scenario."""
    shape = (trials, scenario_count, stages[-1].repetitions)
    false_rates, coverages = [], []
    for center, deviation in ((0, 0), (0, 1.2), (2, 3)):
        odds = rng.normal(center, deviation, (trials, scenario_count, 1))
        population = stats.norm.ppf(np.linspace(0, 1, 2001)[1::2]) * deviation + center
        for shift in (0, 0.4, 2):
            rates = special.expit(odds + shift), special.expit(odds)
            arm, baseline = ((rng.random(shape) < rate).astype(float) for rate in rates)
            verdicts, _, intervals = run_design(arm, baseline, stages, is_rate=True, with_intervals=True)
            rate, baseline_rate = (rate.mean((1, 2)) for rate in rates)
            coverages += [
                compute_coverage(intervals[0], rate - baseline_rate),
                compute_coverage(intervals[1], rate / baseline_rate),
                compute_coverage(intervals[3], (special.expit(population + shift) - special.expit(population)).mean()),
            ]
            if not shift:
                false_rates.append(np.isin(verdicts, ["better", "worse"]).mean())
    return max(false_rates), min(coverages)


def measure_efficiency(rng, source, trials, max_repetitions=40):
    """Return the repetitions of a paired t-test at 80% power, and the limit and mean of the sequential plan at that."""
    arm, baseline, _ = source.draw_values(rng, (trials, SCENARIO_COUNT, max_repetitions))
    arm = 0.9 * arm
    for paired_count in range(2, max_repetitions + 1):
        result = stats.ttest_rel(arm[..., :paired_count].mean(-1), baseline[..., :paired_count].mean(-1), axis=1)
        if ((result.pvalue < 0.05) & (result.statistic < 0)).mean() >= 0.8:
            break
    for limit in range(5, max_repetitions + 1):
        verdicts, repetitions, _ = run_design(arm, baseline, (Stage(limit, sequential=True),))
        if (verdicts == "better").mean() >= 0.8:
            break
    return paired_count, limit, repetitions.mean()


def measure_forecasts(rng, source, trials, pilot_repetitions=3):
    """Return the power at each pilot's forecast of repetitions for a 10% saving, and at its upper bound."""
    arm, baseline, _ = source.draw_values(rng, (trials, SCENARIO_COUNT, pilot_repetitions + 60))
    pilot = (summarize_cells(values[..., :pilot_repetitions]) for values in (arm, baseline))
    repetitions, _, upper_bounds = forecast_repetitions(*pilot, Criteria(MARGIN, 1e-4, is_primary=True), 0.1, 0.05)
    powers = []
    for counts in np.minimum([repetitions, upper_bounds], 60):
        verdicts = [
            run_design(
                *(values[counts == count, :, pilot_repetitions:] for values in (0.9 * arm, baseline)), (Stage(count),)
            )[0]
            for count in set(counts.tolist())
        ]
        powers.append((np.concatenate(verdicts) == "better").mean())
    return powers


def print_table(headings, rows):
    print(f"\n| {' | '.join(headings)} |\n|---{'|---:' * (len(headings) - 1)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", type=Path)
    parser.add_argument("--trials", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=2027)
    options = parser.parse_args()
    rng, trials = np.random.default_rng(options.seed), options.trials
    studies = {path.stem: StudySource(path) for path in options.studies}
    sources = {name: SyntheticSource(name) for name in ("log-normal", "two-mode", "zero-inflated", "rare-spike")}
    sources |= {"unequal skew": SyntheticSource("skewed", "steady"), **studies}

    results = {
        name: [
            (measure_false_verdicts(rng, source, stages, trials), measure_coverage(rng, source, stages, trials))
            for stages in DESIGNS.values()
        ]
        for name, source in sources.items()
    }
    results["pass rates"] = [measure_pass_rates(rng, stages, trials) for stages in DESIGNS.values()]
    is_met = all(
        false <= MAX_FALSE_RATE and coverage >= MIN_COVERAGE for row in results.values() for false, coverage in row
    )
    # These rows show the limits of the method, and are not targets.
    for name, noise, scenario_count in (
        ("unequal skew, 1 scenario", "skewed", 1),
        ("spikes in one arm", "rare-spike", SCENARIO_COUNT),
        ("spikes in one arm, 1 scenario", "rare-spike", 1),
    ):
        source = SyntheticSource(noise, "steady")
        results[name] = [
            [
                measure(rng, source, stages, trials, scenario_count)
                for measure in (measure_false_verdicts, measure_coverage)
            ]
            for stages in DESIGNS.values()
        ]
    rows = ([name, *(f"{false:.1%} / {coverage:.1%}" for false, coverage in row)] for name, row in results.items())
    print_table(["false verdicts / coverage", *DESIGNS], rows)

    equivalence = max(
        measure_false_equivalence(rng, source, stages, trials)
        for source in (*sources.values(), SyntheticSource("steady"))
        for stages in DESIGNS.values()
    )
    print(f"\nFalse equivalence at the margin: at most {equivalence:.1%}.")
    is_met &= equivalence <= MAX_FALSE_RATE

    if efficiencies := {name: measure_efficiency(rng, source, trials) for name, source in studies.items()}:
        rows = (
            [
                name,
                str(paired),
                str(limit),
                f"{mean:.1f}",
                *map("{:.0%}".format, measure_forecasts(rng, studies[name], trials)),
            ]
            for name, (paired, limit, mean) in efficiencies.items()
        )
        print_table(
            [
                "study",
                "paired t-test",
                "sequential limit",
                "mean at the stop",
                "power at the forecast",
                "at its upper end",
            ],
            rows,
        )
        run_ratio = stats.gmean([mean / paired for paired, _, mean in efficiencies.values()])
        print(f"\nRuns relative to the paired t-test: {run_ratio:.2f}.")
        is_met &= run_ratio <= MAX_RUN_RATIO
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
