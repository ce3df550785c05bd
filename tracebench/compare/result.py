"""The report, which every format renders. It contains no prompt, answer, tool text or canary. Null is unknown."""

from collections.abc import Iterable
from typing import Literal, Self

from msgspec import Struct, field

from tracebench.compare.judges import JudgeResult
from tracebench.compare.profile import Profile
from tracebench.graders.grade import Divergence, InvalidReason, Outcome
from tracebench.log.records import Tier
from tracebench.text import format_count

Verdict = Literal["better", "worse", "equivalent", "inconclusive"]
Scope = Literal["overall", "scenario", "category", "difficulty", "retrieval_class"]
InclusionStatus = Literal["counted", "cut_short", "left_out", "replaced"]
ValidityVerdict = Literal["valid", "smoke", "rehearsal", "playback", "simulated", "invalid"]
BaselineSource = Literal["option", "bench", "batch", "default"]
Design = Literal["single_arm", "internal", "external"]


class Statistic(Struct, frozen=True):
    """The mean of a metric per run, with equal weight per scenario."""

    value: float | None = None
    n: int = 0
    """The number of runs that have a value."""
    runs: int = 0
    """The number of runs that are expected to have a value."""
    incomplete: int = 0
    """The number of `runs` whose value is missing or censored by a timeout or limit."""


class Comparison(Struct, kw_only=True):
    """One metric of one arm against its baseline, over the scenarios that have values in both."""

    arm: str
    baseline: str
    metric: str
    headline: bool
    """Whether reports show the metric first: it is one of the headline metrics, or primary."""
    primary: bool = False
    scope: Scope = "overall"
    group: str | None = None
    """The scenario, category, difficulty or retrieval class."""
    baseline_value: float | None
    value: float | None
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    """With `low`, the 95% interval of the difference."""
    percent: float | None = None
    """The difference in percent of the baseline's value."""
    percent_low: float | None = None
    percent_high: float | None = None
    """Null with a known `percent_low` if the baseline's value may be zero, so that there is no upper bound."""
    ratio: float | None = None
    """The geometric mean over scenarios of the ratio of arm means. Null for a rate, or if such a mean is 0."""
    ratio_low: float | None = None
    ratio_high: float | None = None
    population_low: float | None = None
    population_high: float | None = None
    """With `population_low`, the interval of the difference on tasks like these. Null under 5 scenarios."""
    dominant_scenario: str | None = None
    """The scenario without which a significant difference would be less than half as large."""
    verdict: Verdict | None = None
    """For a primary metric, based on `ratio` if that is known. Otherwise based on `difference`."""
    total_disagrees: bool = False
    """Whether `ratio` is significant and `difference` points the other way."""
    futile: bool = False
    """Whether an inconclusive primary metric is unlikely to get a verdict within the sequential plan."""
    reason: str | None = None
    """Why there is no verdict, or how many more repetitions an inconclusive one needs."""
    more_repetitions: int | None = None
    """The estimated additional repetitions per scenario that an inconclusive verdict needs for 80% power."""
    p_value: float | None = None
    adjusted_p_value: float | None = None
    """`p_value` adjusted for repeated looks and by Holm's method. The verdict is based on this value."""
    margin: float
    baseline_n: int
    n: int
    baseline_incomplete: int
    incomplete: int
    """The number of runs whose value is missing or censored by a timeout or limit."""
    scenarios: int
    repetitions: int
    """The minimum number of runs per scenario in either arm."""
    sound: bool
    """Whether the arms are comparable, activated and complete enough for `difference` to be reliable."""


class Pair(Struct, kw_only=True):
    """An arm and its baseline."""

    arm: str
    baseline: str
    chosen_by: BaselineSource
    margin: float
    primary: list[str] = []
    looks: int = 1
    """How often the data could have been examined for a verdict, including this time."""
    level: float = 0.05
    """The nominal significance level of this look, at which the intervals have 95% coverage over all looks."""
    max_repetitions: int | None = None
    """The limit of a sequential plan. The comparisons then cover only the repetitions that both arms completed."""
    differences: dict[str, str] = {}
    """The differences that make the arms not comparable, keyed by the name to list under `vary`."""
    varied: dict[str, str] = {}
    """The differences that `vary` allows."""
    settings: dict[str, str] = {}
    """Every arm key whose value differs from the baseline's. A value that can be private is only `set` or `unset`."""


class Reliability(Struct, kw_only=True):
    k: int
    pass_at_1: float | None
    pass_at_k: float | None
    """The probability that at least one of k runs of a scenario passes."""
    pass_all_k: float | None
    """pass^k: the probability that all k runs pass, with the same end state if the arm has a `state`."""


class HookTotal(Struct, kw_only=True):
    name: str
    event: str
    runs: int
    fired_in: int | None
    """The number of runs in which it fired. This and the call counts are null if the hook could not be tapped."""
    fired: int | None
    failed: int | None
    timed_out: int | None


class Proportion(Struct, frozen=True):
    """A condition is true in `count` of the `known` runs in which it could be determined."""

    count: int
    known: int

    @classmethod
    def from_values(cls, values: Iterable[bool | None]) -> Self:
        known = [value for value in values if value is not None]
        return cls(sum(known), len(known))

    def format_counts(self) -> str:
        return f"{self.count}/{self.known}" if self.known else "unknown"


class Rate(Struct, kw_only=True):
    """`count` of `total` runs, with the 95% Wilson interval."""

    value: float
    low: float
    high: float
    count: int
    total: int


class InstructionTotal(Struct, kw_only=True):
    name: str
    delivered: Proportion


class SkillTotal(Struct, kw_only=True):
    name: str
    delivered: Proportion
    invoked: Proportion
    precision: Rate | None
    """Of the runs that invoked it where it was expected or forbidden, those where it was expected."""
    recall: Rate | None
    """Of the runs in which it was expected, those that invoked it."""


class ServerTotal(Struct, kw_only=True):
    name: str
    connected: Proportion
    called: Proportion
    searched: Proportion
    functional: Proportion


class ActivationTotal(Struct, kw_only=True):
    valid: bool | None
    failures: int
    problems: dict[str, int]
    """The number of runs with each problem."""
    hooks: list[HookTotal]
    servers: list[ServerTotal]
    instructions: list[InstructionTotal] = []
    skills: list[SkillTotal] = []
    drift: Proportion
    facts: dict[str, int]
    """The number of expected facts by status: the channel of a recalled fact, `ignored`, `undelivered` or `missed`."""


class ToolTotal(Struct, kw_only=True):
    name: str
    kind: Literal["local", "mcp"]
    calls: int
    """The total over the continuations of the counted runs."""


class DivergedRun(Struct, kw_only=True):
    run: str
    scenario: str
    repetition: int
    divergence: Divergence


class PlaybackChange(Struct):
    """The means per run of one value."""

    recorded: float
    current: float


class PlaybackTotal(Struct, kw_only=True):
    matched: int
    """The number of runs that finished with every request equal to the recording's."""
    diverged: list[DivergedRun]
    same_patch: Proportion
    changes: dict[str, PlaybackChange]
    """The known ones of `delivered_facts`, `injected_context_bytes` and `hook_latency_ms`."""

    def describe(self, run_count: int) -> str:
        verb, count = ("diverged from", len(self.diverged)) if self.diverged else ("matched", self.matched)
        return f"{verb} its recording in {count} of {format_count(run_count, 'run')}"


class ArmResult(Struct, kw_only=True):
    """The runs of one arm in one batch and tier."""

    name: str
    """The unique name in this report: `arm`, with the batch or tier appended if it would be ambiguous."""
    arm: str
    batch: str
    tier: Tier
    client: str
    label: str | None
    external: bool
    baseline: str | None
    runs: int
    """The number of runs, excluding replaced attempts."""
    passed: int
    failed: int
    cut_short: int
    """The number of runs ended by a timeout or limit. They count as not passed."""
    left_out: int
    replaced: int
    invalid: dict[InvalidReason, int]
    repetitions: int
    """The minimum number of runs per scenario."""
    figures: dict[str, Statistic]
    """By metric, over all scenarios of this arm."""
    reliability: Reliability
    activation: ActivationTotal
    tools: list[ToolTotal]
    stamp: dict[str, list[str] | None]
    """The reproducibility checklist: each item's distinct values, or null where no run has it."""
    unverified: list[str]
    """The comparability items that are missing from the stamp of a counted run."""
    playback: PlaybackTotal | None = None


class RunResult(Struct, kw_only=True):
    run: str
    repetition: int
    outcome: Outcome
    invalid_reason: InvalidReason | None
    standing: InclusionStatus
    explanation: str
    failed_checks: list[str]
    values: dict[str, float | None]
    """The headline metrics. All are null if the run is not counted."""


class Cell(Struct, kw_only=True):
    """One scenario under one arm."""

    scenario: str
    arm: str
    figures: dict[str, Statistic]
    """The headline metrics."""
    runs: list[RunResult]


class ScenarioLabels(Struct, kw_only=True):
    id: str
    category: str | None
    difficulty: str | None
    retrieval_class: str | None
    negative_control: bool


class ParetoPoint(Struct, kw_only=True):
    arm: str
    cost: float | None
    pass_rate: float | None
    on_front: bool | None
    """Whether no arm of the same tier dominates it. Null if activation failed or too many values are missing."""


class Pareto(Struct, kw_only=True):
    """Cost and pass rate per arm, over the scenarios that have both values in every arm that has any cost."""

    cost_metric: Literal["cost_usd", "total_tokens"]
    scenarios: int
    points: list[ParetoPoint]


class Validity(Struct, kw_only=True):
    verdict: ValidityVerdict
    release_claim: bool
    """Whether the verdict is `valid` and there are enough repetitions to publish."""
    repetitions: int
    activation_valid: bool | None
    design: Design
    notes: list[str]
    """Descriptions of the tier, repetitions and design."""
    warnings: list[str]
    """Problems that limit the validity."""
    complete: bool = True
    """False if a planned shard or run is missing, or an arm has no counted run of a scenario that is compared."""


class GateResult(Struct, kw_only=True):
    gate: str
    status: Literal["passed", "failed", "unevaluated"]
    detail: str


class Report(Struct, kw_only=True):
    schema_version: int = 1
    answer: str
    """The result in one sentence."""
    batches: list[str]
    tiers: list[Tier]
    log_digest: str | None
    """The digest of the chains of the reported runs."""
    tracebench_version: str
    validity: Validity
    gates: list[GateResult] = []
    judges: list[JudgeResult] = []
    comparisons: list[Comparison]
    """Over all scenarios: one for each pair and compared metric. The primary metrics of a pair come first."""
    pairs: list[Pair]
    arms: list[ArmResult]
    """Arms without a baseline come first."""
    pareto: Pareto
    profile: Profile = field(default_factory=Profile)
    breakdowns: list[Comparison]
    """Headline metrics by category, difficulty and retrieval class."""
    scenario_comparisons: list[Comparison]
    scenarios: list[ScenarioLabels]
    cells: list[Cell]
