"""Reconstructs a run from its events. The resulting Replay is a grader's only input."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import msgspec
from msgspec import Struct

from tracebench.graders.edits import Rubric, get_effective_rubric, read_rubric
from tracebench.graders.grade import FactSource
from tracebench.graders.judgements import Judgements
from tracebench.graders.patch import Patch, parse_patch
from tracebench.log.events import PHASES, Event, Phase
from tracebench.log.processes import Process, group_processes
from tracebench.log.recordings import extract_recording
from tracebench.log.records import (
    ArmRecord,
    CheckedFiles,
    ComparisonSettings,
    Instrumentation,
    ManualMetrics,
    PhaseEnd,
    RunHeader,
    Seal,
    Stamp,
    decode_records,
    find_last_record,
)
from tracebench.parsers.phase import parse_phase
from tracebench.providers.base import Response
from tracebench.providers.prices import compute_cost, find_bench_price
from tracebench.suite.bench import Arm
from tracebench.suite.scenario import Scenario
from tracebench.trajectory import Trajectory

_AMOUNT_FIELDS = ("cost_usd", "duration_ms", "api_duration_ms", "first_response_ms", "context_command_ms")
_decode_arm = msgspec.json.Decoder(Arm).decode


class ParsedRun(Struct):
    """What a replay takes from a run's events. It holds under any scenario, so the projection stores it."""

    records: list[Event]
    phases: dict[Phase, Trajectory]
    parser_error: str | None
    setup_session_paths: list[str]
    fact_sources: dict[str, FactSource | None] = {}


class Replay(Struct, kw_only=True, dict=True):
    id: str
    header: RunHeader
    scenario: Scenario
    """The effective scenario: the recorded one, or its latest applicable edit."""
    hidden_digest: str = ""
    arm: Arm
    terms: ComparisonSettings
    stamp: Stamp
    wiring: Instrumentation | None
    """None for a run without taps, such as an import."""
    phases: dict[Phase, Trajectory]
    """The phases that the client started."""
    phase_ends: dict[Phase, PhaseEnd] = {}
    commands: list[Process]
    """The processes that tracebench ran: installers, context and state commands, validators."""
    patch: Patch | None = None
    """The changes from the end of install to the end of the continuation. None if no patch was recorded."""
    files: dict[str, bytes | None] = {}
    """The final contents of changed and checked files; None for a file that did not exist."""
    typed: ManualMetrics | None = None
    seal: Seal | None
    parser_error: str | None = None
    warnings: list[str] = []
    records: list[Event]
    """`events` without the bulk that `phases` stand for: client output, session files, model traffic, add-on input."""
    setup_session_paths: list[str] = []
    fact_sources: dict[str, FactSource | None] = {}
    """A cache of the searches of the model's input, by pattern. They take a quarter of a regrade."""
    load_events: Callable[[], list[Event]]
    judgements: Judgements | None = None
    """None if the run's batch has no judge."""
    recording: Replay | None = None
    """In a playback: the run whose responses were served."""

    @cached_property
    def events(self) -> list[Event]:
        """The raw log, as a list of this Replay's own. A regrade reads it from the store on first use."""
        return _exclude_recording(self.load_events())

    @property
    def continuation(self) -> Trajectory | None:
        return self.phases.get("continuation")

    @property
    def completed(self) -> bool:
        # A client may report a turn as complete although a hook blocked its prompt.
        return self.continuation is not None and self.continuation.completed and self.continuation.failure != "blocked"

    @property
    def answer(self) -> str | None:
        """The continuation's final answer: empty if it completed with none, None if it is incomplete or manual."""
        if not self.completed or self.typed:
            return None
        return self.phases["continuation"].answer or ""

    def get_commands(self, role: str) -> list[Process]:
        return [process for process in self.commands if process.start.role == role]


def replay_events(
    run_id: str, events: list[Event], edits: Sequence[Rubric] = (), revalidations: Sequence[list[Event]] = ()
) -> Replay:
    """Return the replay of `events` with `edits` and `revalidations` applied, both ordered oldest first.

    Raises msgspec.DecodeError if `events` are not those of a run.
    """
    return build_replay(run_id, parse_events(events), partial(list, events), edits, revalidations)


def parse_events(events: list[Event]) -> ParsedRun:
    """Return the parsed form of `events`. Raises msgspec.DecodeError if they are not those of a run."""
    events = _exclude_recording(events)
    records = [event for event in events if _is_record(event)]
    harness_events = [event for event in records if event.source == "harness"]
    header, arm = _read_header_and_arm(harness_events)
    setup_session_paths = [event.origin for event in events if event.source == "transcript" and event.phase == "setup"]
    parsed = ParsedRun(records, {}, None, setup_session_paths)
    instrumentation_events = [event for event in harness_events if event.kind == "wiring" and event.phase is None]
    for phase in PHASES:
        phase_events = [event for event in events if event.phase == phase]
        if not any(event.source in ("client", "transcript") or event.kind == "typed" for event in phase_events):
            continue
        try:
            parsed.phases[phase] = parse_phase(header.client, instrumentation_events + phase_events)
        except Exception as error:  # A parser failure invalidates only this run.
            parsed.parser_error = f"{phase}: {type(error).__name__}: {error}"
    for trajectory in parsed.phases.values():
        _apply_bench_price(trajectory, arm)
        _convert_amounts(trajectory)
    return parsed


def build_replay(
    run_id: str,
    parsed: ParsedRun,
    load_events: Callable[[], list[Event]],
    edits: Sequence[Rubric],
    revalidations: Sequence[list[Event]],
) -> Replay:
    """Return the replay of `parsed`, whose raw events `load_events` returns, with `edits` and `revalidations`."""
    harness_events = [event for event in parsed.records if event.source == "harness"]
    header, arm = _read_header_and_arm(harness_events)
    recorded_events = list(extract_recording(load_events())) if header.playback_of else []
    recording = replay_events(header.playback_of, recorded_events) if header.playback_of and recorded_events else None
    stamp = find_last_record(harness_events, Stamp) or Stamp()
    rubric, warnings = get_effective_rubric(read_rubric(harness_events), edits, stamp.revision)
    workspace_events = [event for event in parsed.records if event.source == "workspace"]
    patches = [event.data for event in workspace_events if event.kind == "patch" and event.origin == "continuation"]
    run = Replay(
        id=run_id,
        header=header,
        scenario=rubric.scenario,
        hidden_digest=rubric.hidden_digest,
        arm=arm,
        terms=find_last_record(harness_events, ComparisonSettings) or ComparisonSettings(),
        stamp=stamp,
        wiring=find_last_record(harness_events, Instrumentation),
        phases=parsed.phases,
        phase_ends={
            event.phase: msgspec.json.decode(event.data, type=PhaseEnd)
            for event in harness_events
            if event.kind == "phase.end" and event.phase
        },
        commands=group_processes(harness_events),
        patch=parse_patch(patches[-1]) if patches else None,
        files=_read_final_files(workspace_events),
        typed=find_last_record(harness_events, ManualMetrics),
        seal=find_last_record(harness_events[-1:], Seal),
        warnings=warnings,
        parser_error=parsed.parser_error,
        records=parsed.records,
        setup_session_paths=parsed.setup_session_paths,
        fact_sources=parsed.fact_sources,
        load_events=load_events,
        recording=recording,
    )
    for revalidation_events in revalidations:
        run.commands += group_processes(revalidation_events)
        run.files = _read_final_files(revalidation_events) | run.files
    _complete_stamp(run)
    return run


def _exclude_recording(events: list[Event]) -> list[Event]:
    return [event for event in events if event.source != "playback"]


def _is_record(event: Event) -> bool:
    match event.source:
        case "client":
            return event.kind not in ("stdout", "stderr")
        case "transcript":
            return False
        case "hook" | "mcp":
            return event.kind != "stdin"
        case "model":
            return event.phase is None
    return True


def _read_header_and_arm(harness_events: list[Event]) -> tuple[RunHeader, Arm]:
    header = find_last_record(harness_events[:1], RunHeader)
    arm = find_last_record(harness_events, ArmRecord)
    if header is None or arm is None:
        raise msgspec.ValidationError("the run header or the arm record is missing")
    return header, _decode_arm(arm.arm)


def _apply_bench_price(trajectory: Trajectory, arm: Arm) -> None:
    # Without traffic, the tokens belong to one model only if they all belong to the main conversation.
    is_single_model = trajectory.model_calls is None and trajectory.parent_tokens == trajectory.all_model_tokens
    if is_single_model and (price := find_bench_price(arm.prices, trajectory.model or arm.model)):
        trajectory.cost_usd = compute_cost(price, Response(tokens=trajectory.all_model_tokens))
        trajectory.cost_basis = "price_table"


def _convert_amounts(trajectory: Trajectory) -> None:
    """Make each amount that the client reported as an int a float, which is how a projection decodes it."""
    for name in _AMOUNT_FIELDS:
        if type(value := getattr(trajectory, name)) is int:
            setattr(trajectory, name, float(value))


def _complete_stamp(run: Replay) -> None:
    """Update `run.stamp` from the client's output. The requested model may be an alias, or have been overridden."""
    stamp = run.stamp
    latest_first = list(reversed(run.phases.values()))
    if reported_model := next((phase.model for phase in latest_first if phase.model), None):
        stamp.model = reported_model
    elif not run.completed:
        # An unresolved alias would appear in comparisons as a second model.
        stamp.model = None
    for phase in latest_first:
        stamp.client_version = stamp.client_version or phase.client_version


def _read_final_files(events: Sequence[Event]) -> dict[str, bytes | None]:
    workspace_events = [event for event in events if event.source == "workspace"]
    checked_paths = dict.fromkeys(
        path for checked in decode_records(workspace_events, CheckedFiles) for path in checked.paths
    )
    return checked_paths | {event.origin: event.data for event in workspace_events if event.kind == "file"}
