"""The events whose bytes tracebench writes itself, as JSON. They hold evidence, never a conclusion.

Fields may be added, with a default. None may be renamed or change its meaning without a migration.
"""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from tracebench.log.events import Event

Tier = Literal["live", "rehearsal", "playback", "simulated", "imported", "manual"]


class Record(Struct, kw_only=True, omit_defaults=True, tag_field="kind"):
    """The tag of each record is the kind of its event."""


class Header(Record, kw_only=True):
    """The first event of a chain. Its kind is the kind of the chain."""

    batch: str | None = None


class RunHeader(Header, kw_only=True, tag="run"):
    batch: str
    scenario: str
    arm: str
    repetition: int
    """1-based."""
    tier: Tier
    client: str
    replaces: list[str] = []
    """Earlier attempts at the same scenario, arm and repetition."""
    capture_digest: str | None = None
    """The digest of the imported bytes, which prevents a capture from being counted twice."""
    playback_of: str | None = None
    """In a playback: the id of the run whose responses are served."""


class PlannedRun(Struct, frozen=True):
    scenario: str
    arm: str
    repetition: int


class Stage(Struct, frozen=True, order=True):
    """A plan to record up to `repetitions`, with a look at its end or, if `sequential`, after every repetition."""

    repetitions: int
    sequential: bool = False


class BatchHeader(Header, kw_only=True, tag="batch"):
    """One invocation of `run`. Shards and resumptions are further chains under the same batch name."""

    batch: str
    tier: Tier
    plan: list[PlannedRun] = []
    bench_digest: str | None = None
    """The digest of the arms, scenarios and settings. All chains of a batch have the same one."""
    parts: dict[str, str] = {}
    """A digest for each arm, scenario, file and repository, so that an error can name the one that changed."""
    timeout_scale: float = 1
    budget_usd: float | None = None
    budget_tokens: int | None = None
    scripted: bool = False
    playback_of: str | None = None
    """In a playback: the batch whose responses are served."""
    shard: tuple[int, int] | None = None
    selected_run_count: int | None = None
    """For a shard: the number of runs of all shards together."""
    repetitions: int | None = None
    """For a shard: the repetitions of the whole plan. For an import: those that its scenario and arm now have."""
    primary: list[str] = []
    until_verdict: bool = False
    """Whether `plan` is an upper limit, of which each arm runs only the repetitions that its verdict needs."""
    first_imported_run: PlannedRun | None = None
    """For an import of several runs: the first one. A large import has several chains with the same value."""

    def adds_arms_to(self, earlier: BatchHeader) -> bool:
        """Return whether this bench is that of `earlier` with further arms, and the scenarios that only they use."""
        parts, earlier_parts = (
            {part for part in header.parts.items() if not part[0].startswith(("file ", "repository of "))}
            for header in (self, earlier)
        )
        return bool(earlier_parts) and parts > earlier_parts


class LookDecision(Struct, kw_only=True):
    arm: str
    baseline: str
    repetitions: int
    verdicts: dict[str, str]
    """By primary metric: `better`, `worse`, `equivalent`, `futile` or `inconclusive`."""


class LookRecord(Record, tag="look"):
    """An analysis during `run --until-verdict`, as the scheduler acted on it. Reports compute their own verdicts."""

    decisions: list[LookDecision]
    stopped_arms: list[str]
    """The arms that need no further repetition."""


class RunSealed(Record, tag="run.sealed"):
    """The final digest of a run, kept in its batch's chain so that a truncated or missing run is detected."""

    run: str
    digest: str


class ProbeHeader(Header, kw_only=True, tag="probe"):
    server: str
    document_pattern: str | None = None


class RevalidationHeader(Header, kw_only=True, tag="revalidation"):
    run: str


class EditHeader(Header, kw_only=True, tag="edit"):
    """An edited scenario, which the chain's `scenario` event holds."""

    scenario: str


TerminationReason = Literal["finished", "timeout", "limit", "infrastructure", "interrupted"]


class Seal(Record, tag="seal"):
    """The last event of a chain."""

    ending: TerminationReason = "finished"
    detail: str = ""
    disk_full: bool = False
    """The run ended as `infrastructure` because a write failed with ENOSPC."""
    fatal: bool = False
    """The run ended as `infrastructure` for a reason that stops its batch, such as a failure of the model proxy."""


class ScenarioRecord(Record, tag="scenario"):
    scenario: msgspec.Raw
    hidden_digest: str = ""


class ArmRecord(Record, tag="arm"):
    arm: msgspec.Raw
    """The arm as the bench declared it, with no `${VAR}` expanded."""


class ComparisonSettings(Record, tag="terms"):
    """The bench's comparison settings. Each run stores them, so that it is self-contained."""

    margin: float = 0.1
    vary: list[str] = []
    graders: list[str] = []
    """The names of the bench's custom graders, without which the run is not graded."""
    network_policy: str | None = None
    cache_state: str | None = None
    primary: list[str] = []
    stages: list[Stage] = []
    """Only in a grade: the plans of its arm, from the batch's headers. Empty for a single plan of fixed size."""


class Stamp(Record, tag="stamp"):
    """The versions and settings needed to reproduce a run. A null value is unverified."""

    tracebench_version: str | None = None
    client_version: str | None = None
    model: str | None = None
    settings_digest: str | None = None
    addon_version: str | None = None
    revision: str | None = None
    dirty_digest: str | None = None
    os: str | None = None
    architecture: str | None = None
    machine: str | None = None
    """A digest of the kind of machine, not its name."""
    authentication: str | None = None
    credential_exposure: Literal["placeholder", "masked"] | None = None
    """What entered the run: only a placeholder, or the credential itself, which is masked in the log."""
    permissions: str | None = None
    sandbox: Literal["bubblewrap", "none"] | None = None
    limits: dict[str, float] | None = None
    unenforced_limits: list[str] = []
    hooks: list[str] | None = None
    servers: list[str] | None = None
    skills: list[str] | None = None
    plugins: list[str] | None = None
    tap_overhead_ms: dict[str, float] = {}
    """The startup time that a tap adds to a `hook` and to an `mcp` server on this machine."""


class InstrumentedHook(Struct, kw_only=True):
    name: str
    """Unique in the run; each invocation's `start` carries it."""
    event: str
    type: str = "command"
    command: str = ""
    timeout_seconds: float | None = None
    matcher: str | None = None
    """Empty if the hook has none, and null if that was not recorded."""
    background: bool = False
    """Whether the client continues without waiting for the hook."""
    tapped: bool = True
    declared: bool = True
    """False when it came from somewhere other than the arm, such as the repository."""


class InstrumentedServer(Struct, kw_only=True):
    name: str
    transport: str = "stdio"
    tapped: bool = True
    declared: bool = True


class InstalledInstructions(Struct, kw_only=True):
    """One file of the arm's `instructions`."""

    name: str
    """The file's own name."""
    installed_name: str
    """The name of the client's instruction file, such as CLAUDE.md, to which `text` was appended."""
    text: str


class Instrumentation(Record, tag="wiring"):
    """The components that the client was configured to load, after install. Only tapped runs have this record."""

    hooks: list[InstrumentedHook] = []
    servers: list[InstrumentedServer] = []
    plugins: list[str] = []
    skills: list[str] = []
    repository_skills: list[str] = []
    """The subset of `skills` that comes from the repository, not from the arm."""
    skill_names: dict[str, str] = {}
    """By directory name, the name in a skill's front matter if it differs. Clients use either."""
    instructions: list[InstalledInstructions] = []
    installed_phrases: list[str] | None = None
    """Samples of the Markdown that `install` added, by which its text is found in a request. Null if not recorded."""
    workspace: str = ""
    """The root of the work tree, which the paths in tool calls start with."""


class HooksChanged(Record, tag="hooks.changed"):
    """The client's configuration files whose hooks changed during a phase of an arm with an MCP server."""

    names: list[str] = []


class RunBoundary(Record, tag="boundary"):
    """The absolute paths outside the work tree that the agent must not read."""

    answer_key: list[str] = []
    """Files, and directories that contain nothing else."""
    answer_key_names: list[str] = []
    """The file names of the scenario's solution and hidden files."""
    store: str | None = None


class PhaseStart(Record, tag="phase.start"):
    pass


class PhaseEnd(Record, tag="phase.end"):
    ending: TerminationReason = "finished"
    detail: str = ""
    addon_peak_memory_bytes: int | None = None


class TurnEnd(Record, tag="turn.end"):
    """Timed when the client finished answering, not when it exited. A turn starts at its `prompt` event."""


Role = Literal[
    "client", "hook", "server", "prepare", "install", "context", "state", "version", "validator", "preflight"
]  # fmt: skip


class Start(Record, tag="start"):
    """The start of a process or connection. Its `stdin`, `stdout`, `stderr` and `exit` events share its origin."""

    role: Role
    name: str = ""
    """The name of the instrumented hook or server, or of the validator."""
    command: list[str] = []
    hidden_digest: str = ""
    """For a validator: the digest of the hidden files that were installed."""
    junit: str | None = None
    """For a validator: the glob of its reports. Each is a `junit` event with its origin."""
    shadowing_paths: list[str] = []
    """For a validator: the modules that were moved out of the work tree while it ran."""


class Exit(Record, tag="exit"):
    exit_code: int | None = None
    """Negative for a signal; null when it never started or its exit was not observed."""
    duration_ms: float | None = None
    timed_out: bool = False
    error: str | None = None
    """The reason why the process could not start."""
    peak_memory_bytes: int | None = None

    def describe(self) -> str | None:
        """Return how the process failed, such as "exited 1", or None if no failure was observed."""
        if self.error:
            return f"could not start: {self.error}"
        if self.timed_out:
            return "timed out"
        return f"exited {self.exit_code}" if self.exit_code else None


class CheckedFiles(Record, tag="checked"):
    """The paths whose final state was recorded. A path with no `file` event did not exist."""

    paths: list[str] = []


class ManualMetrics(Record, tag="typed"):
    """The metrics of a manual run, as the user entered them."""

    success: bool | None = None
    duration_ms: float | None = None
    tool_calls: int | None = None
    total_tokens: int | None = None


class ServedResponse(Record, tag="served"):
    """One request in the scripted model's ledger."""

    thread: Literal["main", "subagent", "side", "addon"]
    status: int = 200
    input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    output_tokens: int = 0
    reply: dict[str, Any] = {}


class ModelRecording(Record, tag="recording"):
    """Marks a run whose model traffic was recorded, so that no `request` event means that no request was made."""

    hosts: list[str] = []
    """The intercepted hosts, as `host:port`."""


CallerRole = Role | Literal["tool", "unknown"]


class RequestStart(Record, kw_only=True, tag="request.start"):
    """The start of one exchange with a model host: an HTTP request, or a client message on a WebSocket.

    The `request`, `response` and `response.end` events of the exchange share its origin. `request` and `response` hold
    a whole body without its content encoding, and are omitted for an empty one. The response on a WebSocket is the
    server's messages, each followed by a newline.
    """

    method: str
    url: str
    headers: dict[str, str] = {}
    """Allow-listed headers, with lower-case names. On a WebSocket, those of the upgrade request."""
    transport: Literal["http", "websocket"] = "http"
    connection: int = 0
    """Numbers the run's connections. A WebSocket message continues the earlier ones of its connection."""
    caller: CallerRole = "client"
    """The role of the process that sent it. `tool` is a command of the agent, and `unknown` is outside the run."""
    caller_name: str = ""
    """The name of the instrumented hook or server."""
    encoding: str = ""
    """The content encoding that the stored body still has, because it could not be decoded."""
    truncated: bool = False
    """Whether the stored body was cut at the size limit. It was forwarded whole."""


class ResponseEnd(Record, kw_only=True, tag="response.end"):
    """The end of an exchange. An exchange without this record was in flight when the recorder died."""

    status: int | None = None
    """Null if no response arrived. On a WebSocket, the `status` of an error message, else 200."""
    headers: dict[str, str] = {}
    first_byte_ms: float | None = None
    """From `request.start` to the first byte of the response body."""
    duration_ms: float | None = None
    complete: bool = True
    """False if either side closed the connection before the response ended."""
    error: str | None = None
    """The reason why the response is incomplete, or why the proxy answered the request itself."""
    forwarded: bool = True
    """False if the request never left the proxy, as when the budget was exhausted. It then cost nothing."""
    encoding: str = ""
    truncated: bool = False


def decode_records[R: Record](events: Iterable[Event], record_type: type[R]) -> list[R]:
    """Return every record of `record_type` in `events`."""
    kind = record_type.__struct_config__.tag
    return [msgspec.json.decode(event.data, type=record_type) for event in events if event.kind == kind]


def find_last_record[R: Record](events: Iterable[Event], record_type: type[R]) -> R | None:
    """Return the last record of `record_type` in `events`, or None."""
    records = decode_records(events, record_type)
    return records[-1] if records else None
