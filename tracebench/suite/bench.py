"""The schema of a bench and its arms. Class and field docstrings are copied into the JSON Schema."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from tracebench.log.events import Phase
from tracebench.suite.patterns import validate_captures
from tracebench.suite.scenario import Argv, ConfigStruct, Limits, MatchRule, Repository, Seconds, Task, Text

Variable = Literal[
    "client", "model", "client_version", "revision", "scenario", "limits", "permissions", "machine", "sandbox"
]  # fmt: skip
SandboxMode = Literal["auto", "required", "off"]
Port = Annotated[int, Meta(ge=1, le=65535)]


class CommandWithStdin(ConfigStruct, kw_only=True):
    """A command, and the text to write to its standard input."""

    command: Argv
    stdin: str = ""


Command = Argv | CommandWithStdin


def normalize_command(command: Command) -> CommandWithStdin:
    """Return `command` as a `CommandWithStdin`. An argv list gets an empty `stdin`."""
    return command if isinstance(command, CommandWithStdin) else CommandWithStdin(command=command)


Captures = Annotated[
    dict[str, Text],
    Meta(description="Regular expressions by placeholder name. Later calls get the first group's match in the result."),
]


class McpRequest(ConfigStruct, kw_only=True):
    """A call to one of the arm's MCP tools. `server` is optional if the arm has only one server."""

    tool: Text
    server: Text | None = None
    arguments: dict[str, Any] = {}
    capture: Captures = {}

    def __post_init__(self) -> None:
        validate_captures(self.capture)


Rate = Annotated[float, Meta(ge=0, le=1e6)]


class ModelPrice(ConfigStruct, kw_only=True):
    """The price of one model, in dollars per million tokens. The cost is unknown if a request needs an omitted rate."""

    input: Rate
    cache_write: Rate | None = None
    cache_read: Rate | None = None
    output: Rate


class Arm(ConfigStruct, kw_only=True):
    """One configuration of a client."""

    client: str = "claude"
    """A built-in client, such as claude or codex, or an installed one."""
    executable: Text | None = None
    """Default: the client on PATH, else the bundled one."""
    model: Text | None = None
    scenarios: list[Text] = []
    """JSON files, directories of them, a goals.md, another tool's evals, or builtin:NAME."""
    baseline: Text | None = None
    """The arm that this one is compared with, so that one bench can compare several clients with themselves."""
    extends: Text | None = None
    """The arm whose keys this one inherits. `env` and a `settings` table merge by key; other keys are replaced."""
    label: str | None = None
    """Displayed in reports next to the arm's name."""
    install: list[Command] = []
    """Commands that install the add-on. What they write to the client's user, project or local configuration is loaded
    and tapped, and counts as declared."""
    remove: list[Text] = []
    """Paths to delete after install: relative to the root of the work tree, or in {home}."""
    hooks: Text | None = None
    """A JSON file of hooks, in the client's own format."""
    mcp: Text | None = None
    """A JSON file with `mcpServers`. Each server has `command`, `args` and `env`, or `"type": "http"` and `url`."""
    plugins: list[Text] = []
    """Plugin directories."""
    skills: list[Text] = []
    """Skill directories, each with a SKILL.md."""
    instructions: list[Text] = []
    """Files to append to the instruction file that the client loads from the repository root: CLAUDE.md, GEMINI.md, or
    else AGENTS.md. The change is not part of the patch."""
    settings: Text | dict[str, Any] = {}
    """The client's own settings: a table, or a file."""
    args: list[str] = []
    """Additional arguments for the client."""
    env: dict[str, str] = {}
    """Environment variables to set in each run."""
    pass_env: list[Text] = []
    """Environment variables to pass to each run."""
    record_model: bool = True
    """Send model traffic through the recording proxy. If false, usage comes from the client alone, and the credential
    enters the run."""
    model_hosts: list[Text] = []
    """Additional hosts or URLs whose traffic is recorded, such as *.example.net or http://localhost:11434."""
    prices: dict[str, ModelPrice] = {}
    """By model name. It overrides the bundled table."""
    network: Literal["proxy", "model", "host"] = "proxy"
    """What a sandboxed run can reach: any host through HTTPS_PROXY, only model hosts, or the host's network."""
    host_ports: list[Port] = []
    """Loopback ports of the host to forward into the sandbox. A localhost:PORT that the bench names is always
    forwarded, if a server listens there when the run starts."""
    mounts: list[Text] = []
    """Additional paths to expose in the sandbox, relative to the bench."""
    native_memory: bool = False
    """Enable the client's own memory."""
    only: Literal["hooks", "mcp"] | None = None
    """After install, keep only hooks or only MCP servers. It also drops `context` and the Markdown files of the arm's
    skills, instructions, agents and commands."""
    hook_events: list[Text] | None = None
    """Keep only the hooks of these events."""
    prime_servers: bool = False
    """Start each MCP server once after install, for one that installs its own hooks. The preflight sets it when
    needed."""
    context: Command | None = None
    """Runs before each continuation turn, with the prompt as {prompt} and on stdin. Its output is prepended to the
    prompt, and counts as injected."""
    state: Command | None = None
    """Prints the add-on's end state."""
    version: Command | None = None
    """Prints the add-on's revision."""
    preflight: list[Command] = []
    """Commands that must exit 0 before a batch starts."""
    ignore_changes: list[Text] = []
    """The add-on's own files in the work tree, as git globs. `exactChangedFiles` and the diff patterns skip them,
    unless the scenario names them."""
    require_hooks: list[Text] = []
    """Hook events that must fire."""
    require_calls: list[Text] = []
    """MCP tools, servers or skills that must be called successfully."""
    inactive: bool = False
    """Require that the add-on delivers nothing to the model."""
    passive: bool = False
    """The add-on acts only through files or PATH, and leaves no trace."""
    search_tools: list[Text] = []
    """The MCP tools that count as a search. Default: those with search, query, recall, find or retrieve in their
    name."""
    document_pattern: Text | None = None
    """A regular expression that matches once per retrieved document. `^` matches at each line."""
    probe: McpRequest | None = None
    """The tool call that tests the MCP server."""
    permissions: Literal["safe", "bypass"] = "safe"
    """safe allows reading, edits in the work tree, the arm's MCP tools and `allow`. bypass allows everything."""
    allow: list[Text] = []
    """Prefixes of the commands that the agent may run."""
    rehearse: dict[Phase, list[McpRequest]] = {}
    """The scripted model's MCP calls in each phase."""
    canned: Text | None = None
    """A directory of fixtures for `--simulate`."""
    command: Command | None = None
    """The generic client's command."""
    external: bool = False
    """Marks a third-party add-on."""
    host_profile: bool = False
    """Let agy use this machine's login."""

    @property
    def has_addon(self) -> bool:
        """Whether the arm installs or configures anything beyond the client's own options."""
        keys = self.install, self.hooks, self.mcp, self.plugins, self.skills, self.instructions, self.context
        tables = ("hooks", "mcpServers", "mcp_servers", "mcp")
        return any(keys) or (isinstance(self.settings, dict) and any(map(self.settings.get, tables)))

    def list_command_lines(self, prepare: Iterable[Command]) -> list[list[str]]:
        """Return `args` and the argv of every command of this arm, including the bench's `prepare` commands."""
        commands = *prepare, *self.install, *self.preflight, self.context, self.state, self.version, self.command
        return [self.args, *(normalize_command(command).command for command in commands if command)]


class Judge(ConfigStruct, kw_only=True):
    """The model that decides rubrics, and expected facts that the matcher did not find."""

    client: Text | None = None
    """Runs on this machine with no tools, and signs in as an arm does. Default, if there is no `url`: the bench's, with
    its top-level `executable`, `env` and `pass_env`."""
    url: Text | None = None
    """An OpenAI-compatible base URL, such as http://localhost:8080/v1."""
    model: Text | None = None
    """Required with `url`."""
    votes: Annotated[int, Meta(ge=1, le=9)] = 1
    """Requests per criterion. All votes must agree."""
    api_key_env: Text | None = None
    """The environment variable with the API key of `url`."""
    executable: Text | None = None
    """Default: the client on PATH, else the bundled one."""
    command: Command | None = None
    """The generic client's command."""
    settings: dict[str, Any] = {}
    """The client's own settings, such as its provider."""
    env: dict[str, str] = {}
    pass_env: list[Text] = []
    """Environment variables to pass to the client."""
    timeout_seconds: Seconds = 300
    """The timeout of one request."""


class BenchFile(Arm, kw_only=True):
    """A bench.toml. A top-level arm key is the default for every arm."""

    arms: Annotated[dict[str, Arm], Meta(min_length=1)]
    repetitions: Annotated[int, Meta(ge=1, le=100_000)] = 5
    """Runs per scenario and arm."""
    smoke: list[Text] = []
    """The scenario ids of `--smoke`. Default: those marked `smoke`, else the first three."""
    smoke_rehearsal: bool = False
    """`run --rehearse` implies `--smoke`, unless `-n`, `--scenario` or `--script` is given."""
    graders: list[Text] = []
    """Python files of custom graders."""
    match: MatchRule = "asserted"
    """The default `match` of every expected fact."""
    judge: Judge | None = None
    primary: list[Text] = []
    """The metrics that the study is about, such as cost_usd."""
    margin: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    """The equivalence margin, as a fraction."""
    vary: list[Variable] = []
    """Variables that intentionally differ between arms."""
    sandbox: SandboxMode = "auto"
    """auto uses bubblewrap wherever it works."""
    build: list[Command] = []
    """Untimed commands that run once per batch, in the bench's directory and with your environment."""
    prepare: list[Command] = []
    """Untimed commands in every run, before install."""
    repository: Text | Repository | None = None
    """Overrides each scenario's repository."""
    cwd: str | None = None
    """Overrides each scenario's cwd."""
    limits: Limits = field(default_factory=Limits)
    """Each key overrides that limit in every scenario."""
    network_policy: str | None = None
    """Free text for the report's checklist. It is not enforced."""
    cache_state: str | None = None
    """Free text for the report's checklist. It is not enforced."""


class Bench(Struct, kw_only=True):
    """A loaded bench, with defaults and `extends` applied and scenarios read. Placeholders are expanded per run."""

    path: str
    """The absolute path of the bench file."""
    file: BenchFile
    arms: dict[str, Arm]
    tasks: dict[str, list[Task]]
    """By arm name, with the bench's `repository`, `cwd` and `limits` applied."""


def is_bench_path(path: str | Path) -> bool:
    """Return whether `path` is a TOML file, or a directory that contains a bench.toml."""
    return Path(path).suffix.lower() == ".toml" or Path(path, "bench.toml").is_file()
