"""Scenario edits: selects the scenario that grades a run, and rejects edits that conflict with the recording."""

from collections.abc import Sequence
from hashlib import sha256

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tracebench.log.events import PHASES, Event
from tracebench.log.records import ScenarioRecord, find_last_record
from tracebench.suite.scenario import Limits, Scenario

_MIN_COMMIT_PREFIX_LENGTH = 7
_decode_scenario = msgspec.json.Decoder(Scenario).decode


class Rubric(Struct, frozen=True):
    """A scenario as stored in the log: the one recorded with a run, or an edit."""

    scenario: Scenario
    hidden_digest: str = ""
    time: int = 0

    @property
    def digest(self) -> str:
        """The digest of the prompts and checks. It omits file locations and run limits, compared separately."""
        normalized = replace(
            self.scenario,
            description="",
            smoke=False,
            clients=[],
            repository=None,
            hidden_files={},
            solution=None,
            limits=Limits(max_injected_context_bytes=self.scenario.limits.max_injected_context_bytes),
        )
        return sha256(msgspec.json.encode((normalized, self.hidden_digest))).hexdigest()


def read_rubric(events: Sequence[Event]) -> Rubric:
    """Return the rubric in the `events` of a run or an edit. Raises msgspec.ValidationError if there is none."""
    record = find_last_record(events, ScenarioRecord)
    if record is None:
        raise msgspec.ValidationError("the chain has no scenario record")
    return Rubric(_decode_scenario(record.scenario), record.hidden_digest, events[0].time)


def copy_scenario(scenario: Scenario) -> Scenario:
    """Return a deep copy of `scenario`, much faster than `copy.deepcopy`."""
    return _decode_scenario(msgspec.json.encode(scenario))


def find_edit_conflict(recorded: Scenario, edited: Scenario, commit: str | None) -> str | None:
    """Return why `edited` cannot grade a run of the scenario `recorded` at `commit`, or None if it can."""
    for phase in PHASES:
        if recorded.get_prompts(phase) != edited.get_prompts(phase):
            return f"its {phase} prompts differ from the run's"
    for key in ("fresh_session_per_turn", "client_args", "env", "input_files"):
        if getattr(recorded, key) != getattr(edited, key):
            return f"its {key} differs from the run's"
    if recorded.repository and edited.repository:
        revision = edited.repository.revision
        is_commit_prefix = len(revision) >= _MIN_COMMIT_PREFIX_LENGTH and (commit or "").startswith(revision.lower())
        if revision != recorded.repository.revision and not is_commit_prefix:
            return f'its revision is "{revision}", and the run was at "{recorded.repository.revision}"'
    return None


def apply_edit(recorded: Rubric, edit: Rubric) -> Rubric:
    """Return `edit` with the repository, cwd, `prepare`, permissions and limits of the `recorded` rubric."""
    original = recorded.scenario
    limits = replace(original.limits, max_injected_context_bytes=edit.scenario.limits.max_injected_context_bytes)
    scenario = replace(
        edit.scenario,
        repository=original.repository,
        cwd=original.cwd,
        allow=original.allow,
        offline=original.offline,
        prepare=original.prepare,
        limits=limits,
    )
    return replace(edit, scenario=scenario)


def get_effective_rubric(recorded: Rubric, edits: Sequence[Rubric], commit: str | None) -> tuple[Rubric, list[str]]:
    """Return the latest of `edits` with no conflict with the run at `commit`, else `recorded`, and any warnings."""
    warnings: list[str] = []
    for edit in reversed(edits):
        if reason := find_edit_conflict(recorded.scenario, edit.scenario, commit):
            if not warnings:
                warnings.append(f"The edited scenario was rejected for this run: {reason}.")
            continue
        rubric = apply_edit(recorded, edit)
        if edit.time < recorded.time and rubric.digest != recorded.digest:
            warnings.append("This run is graded with an edit that predates it, not with its recorded scenario.")
        return rubric, warnings
    return recorded, warnings
