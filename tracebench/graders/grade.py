"""The result types of grading, and the interface of a built-in or custom grader."""

from collections.abc import Callable, Iterable
from typing import Literal

from msgspec import Struct, field

from tracebench.log.events import Phase
from tracebench.log.records import ComparisonSettings, Stamp, Tier
from tracebench.trajectory import Metrics
lazy from tracebench.graders.replay import Replay

Outcome = Literal["pass", "fail", "invalid"]
InvalidReason = Literal[
    "timeout",
    "limit",
    "infrastructure",
    "interrupted",
    "activation",
    "contamination",
    "validator",
    "parsing",
    "scoring",
    "missing_evidence",
]
CENSORED_REASONS = ("timeout", "limit")
"""The invalid reasons that the arm causes. Such a run counts as not passed."""
Channel = Literal["hook", "mcp", "context", "memory", "read", "prompt", "instructions", "skill", "unknown"]


class Check(Struct, frozen=True):
    name: str
    """Safe to publish: it contains no prompt, answer, tool text or canary."""
    passed: bool | None
    """Null when the run lacks the evidence."""
    evidence: str = ""
    """The matched span, the file or the command. Reports omit it."""

    @property
    def state(self) -> str:
        if self.passed is None:
            return "unknown"
        return "pass" if self.passed else "fail"


class HookActivation(Struct, kw_only=True):
    name: str
    event: str
    fired: int | None
    """Null for a hook that could not be tapped."""
    failed: int | None
    timed_out: int | None
    undelivered_reason: str = ""
    """Why it delivered nothing to the model although it fired. Empty if it delivered, or if that is unknown."""


class ServerActivation(Struct, kw_only=True):
    name: str
    connected: bool | None
    called: bool | None
    searched: bool | None
    functional: bool | None


class InstructionActivation(Struct, kw_only=True):
    name: str
    delivered: bool | None
    """Whether a request contained the file. Null if the requests were not all recorded."""


class SkillActivation(Struct, kw_only=True):
    name: str
    delivered: bool | None
    """Whether a request listed or contained the skill. Null if the requests were not all recorded."""
    invoked: bool | None


class Activation(Struct, kw_only=True):
    """Whether the add-on was active, over both phases."""

    valid: bool | None = None
    """Null if the evidence is insufficient."""
    problems: list[str] = []
    hooks: list[HookActivation] = []
    servers: list[ServerActivation] = []
    instructions: list[InstructionActivation] = []
    skills: list[SkillActivation] = []
    drift: bool | None = None
    """Whether the agent ran a tool search before its first MCP tool call."""


FactSource = tuple[Channel, str]
"""The channel and the origin through which a fact first reached the model."""


class Provenance(Struct, kw_only=True):
    """Whether one fact reached the model and the answer, and through which channel."""

    fact: str
    found: bool
    forbidden: bool = False
    delivered: bool | None
    """Null if no delivery was found and some channel was not recorded."""
    channel: Channel | None
    """Where it first reached the model; null if it was neither delivered nor in the answer."""
    origin: str = ""
    """The injection's origin, the tool call's id, or the name of the instruction file or skill."""
    truncated: bool = False
    """Whether it was in a part of a hook's output, an MCP result or a memory file that the client truncated."""


class Divergence(Struct, frozen=True):
    """The first request of a playback that differs from its recording."""

    phase: Phase
    request_index: int
    """0-based, among the requests of the phase."""
    source: str
    name: str
    """With `source`, where the first changed text came from, as in the profile."""

    def describe(self) -> str:
        cause = self.name if self.source == "unknown" and self.name else f"{self.source} {self.name}".strip()
        return f"{self.phase} request {self.request_index}: {cause}"


class PlaybackValues(Struct, kw_only=True):
    delivered_facts: float | None
    """The number of expected facts that reached the model."""
    injected_context_bytes: float | None
    hook_latency_ms: float | None


class Playback(Struct, kw_only=True):
    """A playback against its recording, over both phases."""

    recorded_run: str
    complete: bool
    """Whether the playback finished, so that a null `divergence` means that every request matched."""
    same_patch: bool | None
    recorded: PlaybackValues
    current: PlaybackValues
    diff: str = ""
    """The changed text at the divergence. Reports omit it."""


class Grade(Struct, kw_only=True):
    run: str
    batch: str
    scenario: str
    arm: str
    repetition: int
    tier: Tier
    client: str
    outcome: Outcome
    success: bool | None
    """Null for an invalid run, but false after a `timeout` or `limit`."""
    invalid_reason: InvalidReason | None = None
    explanation: str = ""
    """One sentence, safe to publish."""
    detail: str = ""
    """The error message of the client, a command or a grader for an invalid run. Reports omit it."""
    recall: float | None = None
    score: float | None = None
    """The weighted share of the checks that passed. Null unless the scenario has `weights`."""
    expected_fact_ids_found: list[str] = []
    forbidden_fact_ids_found: list[str] = []
    metrics: dict[Phase, Metrics] = {}
    run_total_tokens: int | None = None
    """Both phases together, with the add-on's requests outside them."""
    run_cost_usd: float | None = None
    validator_ms: float | None = None
    checks: list[Check] = []
    activation: Activation = field(default_factory=Activation)
    provenance: list[Provenance] = []
    divergence: Divergence | None = None
    playback: Playback | None = None
    has_state: bool = False
    """Whether the arm has a `state` command. If so, a null `state_digest` means that it failed or never ran."""
    state_digest: str | None = None
    warnings: list[str] = []
    judge_blocked: bool = False
    """Whether a check is undecided because the judge did not pass its trial."""
    replaced: bool = False
    """Whether another attempt replaces this one. Comparisons exclude replaced runs."""
    category: str | None = None
    difficulty: str | None = None
    retrieval_class: str | None = None
    negative_control: bool = False
    scenario_digest: str = ""
    """The digest of the prompts and checks that the run was graded with."""
    baseline: str | None = None
    label: str | None = None
    external: bool = False
    stamp: Stamp = field(default_factory=Stamp)
    terms: ComparisonSettings = field(default_factory=ComparisonSettings)

    @property
    def outcome_label(self) -> str:
        """The outcome, followed by `invalid_reason` if there is one."""
        return f"invalid: {self.invalid_reason}" if self.invalid_reason else self.outcome


_PASSED_TYPES = (bool, type(None))

GraderFunction = Callable[["Replay"], Iterable[Check] | Check | bool]


class Grader(Struct, frozen=True):
    name: str
    function: GraderFunction | None
    """None for a grader that a grading or a run requires and that is not loaded."""
    digest: str = ""
    """The digest of its source code."""


def run_grader(name: str, function: GraderFunction, run: Replay) -> list[Check]:
    """Return the checks of `function` for `run`. A bool result becomes one check called `name`.

    Raises TypeError for a result of another type, and propagates the exceptions of `function`.
    """
    result = function(run)
    if isinstance(result, bool):
        return [Check(name, result)]
    if isinstance(result, Check):
        return [_validate_check(result)]
    if not isinstance(result, Iterable):
        raise TypeError(f"a grader must return a bool, a Check or an iterable of Checks, not {type(result).__name__}")
    return [_validate_check(check) for check in result]


def _validate_check(check: object) -> Check:
    """Return `check` if its types are valid. A Struct accepts any value, so "no" or a match object would pass."""
    if not isinstance(check, Check):
        raise TypeError(f"a grader must yield Checks, not {type(check).__name__}")
    if not (isinstance(check.name, str) and isinstance(check.evidence, str) and type(check.passed) in _PASSED_TYPES):
        raise TypeError("a Check takes a str `name`, a bool or None `passed`, and a str `evidence`")
    return check
