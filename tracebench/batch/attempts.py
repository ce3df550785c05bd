"""The result of one attempt at a planned run, as needed to schedule, budget and resume a batch."""

from collections.abc import Collection, Sequence

from msgspec import Struct

from tracebench.batch.budget import Unit
from tracebench.errors import CorruptChainError
from tracebench.graders.grade import Grade, Grader
from tracebench.grading.cache import GradingPass, replay_run
from tracebench.log.records import PlannedRun, RunHeader
from tracebench.log.store import Chain, Store
from tracebench.model_server.proxy import PROXY_HINT
from tracebench.text import format_one_line
from tracebench.tokens import sum_if_known
from tracebench.trajectory import Metrics, Trajectory

_FATAL_FAILURE_MESSAGES = {"authentication": "authentication of {} failed", "quota": "the quota of {} is exhausted"}
_MAX_DETAIL_LENGTH = 200


class Attempt(Struct):
    grade: Grade

    @property
    def run(self) -> PlannedRun:
        return PlannedRun(self.grade.scenario, self.grade.arm, self.grade.repetition)

    @property
    def is_unfinished(self) -> bool:
        """Whether the attempt ended for a reason unrelated to its arm, so that the run must be retried."""
        return self.grade.invalid_reason in ("interrupted", "infrastructure")

    @property
    def explanation(self) -> str:
        return f"{self.grade.explanation} {self.grade.detail}".strip()


def load_attempts(
    store: Store, batch: str, chains: Sequence[Chain[RunHeader]], graders: Sequence[Grader]
) -> list[Attempt]:
    """Return an attempt for each of the run `chains` of `batch`. Only runs without a cached grade are graded."""
    return [Attempt(grade) for grade in GradingPass(store, batch, graders).grade_runs(chains)]


def read_spend(store: Store, attempt: Attempt) -> dict[Unit, float | None]:
    """Return the spend of `attempt` over all phases, in each unit. An unknown amount is None."""
    if attempt.grade.outcome != "invalid":
        return _sum_spend(attempt.grade.metrics.values())
    # An invalid grade does not distinguish a phase that never started from one that reported no usage.
    unknown_spend: dict[Unit, float | None] = {"usd": None, "tokens": None}
    try:
        replay = replay_run(store, attempt.grade.run)
    except CorruptChainError:
        return unknown_spend
    started_phases = {event.phase for event in replay.events if event.kind == "prompt"}
    return _sum_spend(replay.phases.values()) if started_phases <= replay.phases.keys() else unknown_spend


def detect_fatal_error(store: Store, attempt: Attempt) -> str | None:
    """Return a message if `attempt` failed in a way that would also fail every later run, else None."""
    if attempt.grade.outcome != "invalid":
        return None
    replay = replay_run(store, attempt.grade.run)
    if replay.seal and replay.seal.fatal:
        return replay.seal.detail
    for phase in replay.phases.values():
        if phase.failure and (message := _FATAL_FAILURE_MESSAGES.get(phase.failure)):
            detail = format_one_line(phase.failure_detail, _MAX_DETAIL_LENGTH)
            kinds = {event.kind for event in replay.events if event.source == "model"}
            if "recording" in kinds and "request" not in kinds:
                detail += f" No request passed the model proxy, which holds the credential. {PROXY_HINT}"
            return f"{message.format(replay.header.client)}: {detail}"
    if replay.seal and replay.seal.disk_full:
        return f"the disk for the work trees is full: {format_one_line(replay.seal.detail, _MAX_DETAIL_LENGTH)}"
    return None


def _sum_spend(phases: Collection[Metrics | Trajectory]) -> dict[Unit, float | None]:
    return {
        "usd": sum_if_known(phase.cost_usd for phase in phases),
        "tokens": sum_if_known(phase.all_model_tokens.total for phase in phases),
    }
