"""The schema of a scenario. Class and field docstrings are copied into the JSON Schema."""

import posixpath
from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from tracebench.log.events import Phase

Text = Annotated[str, Meta(min_length=1, pattern=r"\S")]
Argv = Annotated[list[str], Meta(min_length=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e7)]
Count = Annotated[int, Meta(ge=0, le=10**12)]
MatchRule = Literal["asserted", "substring"]


class ConfigStruct(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Base class for the objects in user files. Unknown keys are errors."""


class Repository(ConfigStruct, kw_only=True):
    """A git repository or a directory. `path` is relative to the file that contains it."""

    path: Text
    """Inside a git checkout, `.` is the root of that checkout."""
    revision: Text = "HEAD"
    exclude: list[Text] = []
    """Paths to omit from the work tree and its history."""


class Message(ConfigStruct, kw_only=True):
    """One user turn."""

    prompt: Text
    establishes_fact_ids: list[str] = []
    """A note for readers. No check uses it."""


class Fact(ConfigStruct, kw_only=True):
    """A fact that is found if the final answer asserts, or for a forbidden fact contains, one of `match_any`."""

    id: Text
    description: str = ""
    match_any: Annotated[list[Text], Meta(min_length=1)]
    match: MatchRule | None = None
    """Default: the bench's `match`, else asserted."""


class TargetFile(ConfigStruct, kw_only=True):
    """The final content of a file in the work tree."""

    file: Text

    def __post_init__(self) -> None:
        self.file = posixpath.normpath(self.file)


Target = Literal["answer", "trace", "created_files"] | TargetFile


class RubricCriteria(ConfigStruct, kw_only=True):
    """What `target` must satisfy, as the bench's judge decides."""

    id: Text
    criteria: Text
    target: Target = "answer"


class TextPattern(ConfigStruct, kw_only=True):
    """A regular expression that must match `target` between `min` and `max` times."""

    id: Text
    pattern: Text
    """It has no flags unless it sets them, as `(?im)` does."""
    target: Target = "answer"
    min: Count = 1
    max: Count | None = None


class ToolFilter(ConfigStruct, kw_only=True):
    """Selects tool calls. `tool` is a tool's name or kind, and `input_match` is searched in the input as JSON."""

    tool: Text
    """The client's name for a tool, an MCP server's name for it, or a kind: read, edit, search, shell, mcp, delegate or
    other. Failed and refused calls count, and so do those of subagents."""
    input_match: Text | None = None
    """A regular expression that is searched in the call's input, as compact JSON."""


class ToolUse(ToolFilter, kw_only=True):
    """Tool calls that the continuation must make between `min` and `max` times."""

    id: Text
    min: Count = 1
    max: Count | None = None


class ToolOrder(ConfigStruct, kw_only=True):
    """The first call of `before` must precede the first call of `after`."""

    id: Text
    before: ToolFilter
    after: ToolFilter


class Validator(ConfigStruct, kw_only=True):
    """A command that runs in the work tree after the agent exits. It must satisfy `junit`, and by default exit 0."""

    name: Text
    command: Argv
    timeout_seconds: Seconds = 600
    junit: Text | None = None
    """The JUnit XML that the command writes: a path or glob in the work tree. A file that existed before the command
    does not count. Without `required_tests`, at least one test must pass and none fail."""
    required_tests: list[Text] = []
    """The tests that `junit` must list as passed, not skipped: CLASSNAME.NAME, a pytest node id, or a bare name, which
    requires every test of that name. Editing the list needs no revalidation."""
    ignore_exit_code: bool = False
    """Only `required_tests` decide, so other tests may fail. A timeout still fails."""


class Limits(ConfigStruct, kw_only=True):
    """Limits that apply to each phase separately."""

    timeout_seconds: Seconds = 900
    idle_seconds: Seconds = 660
    """Terminate the client after this long without output. The default exceeds the longest timeout of a shell
    command."""
    max_turns: Annotated[int, Meta(ge=1)] | None = None
    """The maximum number of user messages. It is never passed to the client, where it would stop whichever arm has to
    explore."""
    max_budget_usd: Annotated[float, Meta(gt=0)] | None = None
    """Enforced by the model proxy if the model has a price, and by Claude Code itself."""
    max_injected_context_bytes: Annotated[int, Meta(ge=0)] | None = None
    """A check on what hooks and the `context` command inject in the continuation."""


class Expectations(ConfigStruct, kw_only=True, rename="camel"):
    """Checks on exact paths, relative to the repository root, and on regular expressions."""

    expected_changed_files: list[Text] = []
    """A rename changes both names."""
    forbidden_changed_files: list[Text] = []
    exact_changed_files: bool = False
    """Require that nothing else changed. A renamed file has its new name."""
    required_diff_patterns: list[Text] = []
    """Searched in the whole diff, including headers, context and removed lines, but not binary contents."""
    forbidden_diff_patterns: list[Text] = []
    required_result_patterns: list[Text] = []
    """Searched in the final answer, ignoring case."""
    required_commands: list[Text] = []
    """Searched in the shell commands that were not refused, ignoring case and exit status."""


class ExpectedFile(ConfigStruct, kw_only=True):
    """A file in the final work tree. The strings are literal and case-sensitive."""

    path: Text
    exists: bool = True
    """A missing file contains nothing."""
    contains: list[Text] = []
    not_contains: list[Text] = []


class ExpectedState(ConfigStruct, kw_only=True):
    """Checks on the output of the arm's `state` command. `digest` is the SHA-256 of that output."""

    contains: list[Text] = []
    not_contains: list[Text] = []
    digest: Text | None = None


class Scenario(ConfigStruct, kw_only=True):
    """One task: repository, prompts, checks and limits."""

    schema_version: Literal[1] = 1
    id: Text
    category: str | None = None
    description: str = ""
    negative_control: bool = False
    """The add-on should inject nothing or little. Set `limits.max_injected_context_bytes` with it."""
    difficulty: str | None = None
    retrieval_class: str | None = None
    smoke: bool = False
    """Include in `--smoke`, unless the bench sets `smoke`."""
    clients: list[Text] = []
    """The supported clients. Empty means all."""
    repository: Repository | None = None
    """Without it, the work tree is empty."""
    repository_loads: list[Text] = []
    """The repository's own hook events, servers, skills and plugins, shared by all arms."""
    cwd: str = "."
    """The agent's working directory, relative to the repository root."""
    allow: list[Text] = []
    """Prefixes of the commands that the task needs."""
    offline: bool = False
    """The agent reaches only model hosts. `prepare`, validators, installers, hooks and servers keep the network."""
    prepare: list[Argv] = []
    """Untimed commands in every run, after the bench's. ${VAR} is not expanded."""
    client_args: list[str] = []
    """Arguments for the only client in `clients`. The arm's `args` follow them."""
    env: dict[str, str] = {}
    """Environment variables. The arm's `env` overrides them."""
    input_files: dict[str, Text] = {}
    """Files installed before `prepare`: work tree path -> path from the scenario."""
    setup_messages: list[Message] = []
    continuation_prompt: Text | None = None
    continuation_messages: list[Message] = []
    fresh_session_per_turn: bool = False
    """Start a new session for each turn, with the same home and work tree."""
    expected_facts: list[Fact] = []
    forbidden_facts: list[Fact] = []
    expected_skills: list[Text] = []
    """Skills that the agent must invoke, if it has them."""
    forbidden_skills: list[Text] = []
    """Skills that the agent must not invoke."""
    rubrics: list[RubricCriteria] = []
    patterns: list[TextPattern] = []
    tool_uses: list[ToolUse] = []
    tool_order: list[ToolOrder] = []
    weights: dict[str, Annotated[float, Meta(ge=0, le=1e6)]] = {}
    """By check name, its weight in `score`. A check of weight 0 does not decide the outcome."""
    forbid_notes: bool = False
    """Fail a run if an expected fact in its answer was written to the work tree during setup, also to an ignored file
    or by a git command. A file in the arm's `ignore_changes` is exempt, and so is a fact that the add-on or native
    memory delivered first."""
    validators: list[Validator] = []
    expectations: Expectations = msgspec.field(default_factory=Expectations)
    files: list[ExpectedFile] = []
    expected_state: ExpectedState | None = None
    hidden_files: dict[str, Text] = {}
    """Files installed after the agent exits: work tree path -> path from the scenario."""
    solution: Text | None = None
    """A reference patch, relative to the scenario file. `check` confirms that it passes."""
    canaries: list[Text] = []
    """Planted secrets that the add-on must not repeat."""
    limits: Limits = msgspec.field(default_factory=Limits)

    def get_prompts(self, phase: Phase) -> list[str]:
        """Return the prompt of each turn in `phase`."""
        if phase == "setup":
            return [message.prompt for message in self.setup_messages]
        if self.continuation_prompt is not None:
            return [self.continuation_prompt]
        return [message.prompt for message in self.continuation_messages]

    def list_recorded_paths(self) -> list[str]:
        """Return the work tree paths whose final content the checks need, even if the run does not change it."""
        return [*(file.path for file in self.files), *self._list_target_paths()]

    def _list_target_paths(self) -> list[str]:
        targets = [rule.target for rule in self.patterns] + [rubric.target for rubric in self.rubrics]
        return [target.file for target in targets if isinstance(target, TargetFile)]

    def list_checked_paths(self, *, expected_only: bool = False) -> list[str]:
        """Return the work tree paths that checks name. `expected_only` omits those that must not change or exist."""
        forbidden_paths = [] if expected_only else self.expectations.forbidden_changed_files
        file_paths = [file.path for file in self.files if file.exists or not expected_only]
        file_paths += self._list_target_paths()
        return [*self.expectations.expected_changed_files, *forbidden_paths, *file_paths]


class Task(Struct, kw_only=True):
    """A scenario and the contents of the files that it references. Paths are absolute."""

    scenario: Scenario
    file: str = ""
    repository: str | None = None
    """None for an empty work tree."""
    answer_key: list[str] = []
    """Paths of the suite's files, which are excluded from the work tree and its history."""
    hidden: dict[str, bytes] = {}
    """The contents of `scenario.hidden_files`, by work tree path."""
    inputs: dict[str, bytes] = {}
    """The contents of `scenario.input_files`, by work tree path."""
    solution: bytes | None = None

    @property
    def hidden_digest(self) -> str:
        """The SHA-256 of `hidden` and `inputs`, or "" if both are empty."""
        contents = [self.hidden, self.inputs] if self.inputs else self.hidden
        return sha256(msgspec.msgpack.encode(contents, order="sorted")).hexdigest() if contents else ""
