"""The `Driver` interface: how to authenticate, configure and start one client.

A driver is stateless; the state of a run is in its `RunContext`. A run calls `find_credentials` and `configure_home`,
runs the bench's `prepare` and the arm's `install` commands, then calls `instrument_config` and `build_command`.
"""

import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import ClassVar

import msgspec
from msgspec import Struct

from tracebench.drivers.config import Table, read_config, write_config
from tracebench.drivers.context import RunContext
from tracebench.errors import ConfigError
from tracebench.model_server.dialect import Dialect
from tracebench.plugins import PluginError, import_client_module
from tracebench.providers.prices import has_price
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm
lazy from tracebench.drivers.instrumentation import Instrumenter

# The arm keys that only some clients support.
OPTIONAL_ARM_KEYS = (
    "model", "hooks", "mcp", "plugins", "skills", "settings", "native_memory", "only", "hook_events",
    "require_hooks", "require_calls", "command", "host_profile",
)  # fmt: skip


class Turn(Struct, kw_only=True):
    """One prompt, with the session and the limits that apply to it."""

    prompt: str
    session_id: str | None = None
    """The session to resume, as parsed from the previous turn. None starts a new session."""
    remaining_seconds: float
    remaining_budget_usd: float | None = None


class ClientCommand(Struct, kw_only=True):
    """The command line and input of a client process."""

    argv: list[str]
    stdin: bytes = b""
    """The pipe is closed after this is written, unless the driver is `long_lived`."""


class Driver(ABC):
    """The writing side of a client plugin. The plugin's `driver` module exports one instance as `DRIVER`."""

    name: ClassVar[str]
    """The value of the arm key `client`."""
    executable_names: ClassVar[tuple[str, ...]] = ()
    """The names to look up on PATH, in order."""
    install_hint: ClassVar[str] = ""
    """A sentence that says how to install the client."""
    login_hint: ClassVar[str] = ""
    """A sentence that says how to provide credentials."""
    version_args: ClassVar[tuple[str, ...] | None] = ("--version",)
    """The arguments that print the client's version, or None if it has none."""
    supported_keys: ClassVar[frozenset[str]] = frozenset()
    """The members of `OPTIONAL_ARM_KEYS` that the client supports."""
    model_hosts: ClassVar[tuple[str, ...]] = ()
    """The hosts of the client's provider. Without any, its traffic is recorded only if the arm has `model_hosts`."""
    key_variables: ClassVar[tuple[str, ...]] = ()
    """The environment variables that hold the API key in a rehearsal through the proxy."""
    dialect: ClassVar[Dialect | None] = None
    """How the scripted model communicates with the client, or None if the client cannot use that model."""
    needs_model: ClassVar[bool] = True
    """False if the client supplies its model itself, and therefore rehearses without the scripted model."""
    reports_tokens: ClassVar[bool] = True
    reports_cost: ClassVar[bool] = False
    enforces_budget: ClassVar[bool] = False
    """Whether the client stops at `Turn.remaining_budget_usd`. The harness enforces the other limits."""
    restricts_commands: ClassVar[bool] = True
    """Whether safe permissions refuse a command that `allow` does not list."""
    streams_output: ClassVar[bool] = True
    """Whether the client prints while it works, so that a long period without output indicates a hang."""
    long_lived: ClassVar[bool] = False
    """Whether one process reads all turns of a session from stdin. If False, each turn starts a process."""
    resumes_sessions: ClassVar[bool] = True
    """False if the client has no sessions, so that turns share no history."""
    client_variables: ClassVar[tuple[str, ...]] = ()
    """The `${NAME}` variables that the client expands itself. They stay unexpanded in the arm's files."""
    home_variables: ClassVar[tuple[str, ...]] = ("HOME",)
    """The environment variables that could point the client or an installer at the user's configuration."""
    repository_config: ClassVar[tuple[str, ...]] = ()
    """Repository files that can define hooks or servers. Their entries from before `install` count as undeclared."""
    instruction_file: ClassVar[str] = "AGENTS.md"
    """The file at the repository root that the client loads as instructions."""
    instruction_precedence: ClassVar[tuple[str, ...]] = ()
    """If the client loads only the first of several instruction files that exists: their names, in that order."""
    session_files: ClassVar[tuple[str, ...]] = ()
    """Globs relative to HOME. Each phase stores the matching files that it wrote."""
    memory_files: ClassVar[tuple[str, ...]] = ()
    """Globs relative to HOME. With `native_memory` each phase stores the files; without, each session resets them."""

    @property
    def can_rehearse(self) -> bool:
        return self.dialect is not None or not self.needs_model

    def records_model(self, arm: Arm) -> bool:
        """Return whether the model traffic of `arm` passes through the proxy."""
        return arm.record_model and bool(self.model_hosts or arm.model_hosts)

    def enforces_phase_budget(self, arm: Arm) -> bool:
        """Return whether the client or the proxy is known to stop `arm` at a scenario's `max_budget_usd`."""
        return self.enforces_budget or bool(self.records_model(arm) and arm.model and has_price(arm.model, arm.prices))

    def validate_arm(self, arm: Arm) -> list[ConfigError]:
        """Return one error for each setting of `arm` that this client cannot apply."""
        default_arm = Arm()
        errors = []
        for key in OPTIONAL_ARM_KEYS:
            if key not in self.supported_keys and getattr(arm, key) != getattr(default_arm, key):
                errors.append(ConfigError(key, f"the {self.name} client does not support it"))
        for name in self.home_variables:
            if name in arm.env or name in arm.pass_env:
                errors.append(ConfigError("env", f"{name} cannot be set, because each run uses a new home directory"))
        return errors

    def list_transcript_patterns(self, arm: Arm) -> tuple[str, ...]:
        """Return globs, relative to HOME, of all files with a session's text. The continuation cannot read setup's."""
        return self.session_files

    def disable_tools(self, arm: Arm, executable: str, directory: Path) -> Arm:
        """Return `arm` changed so that the model is offered no tool, as a judge needs. Files go in `directory`."""
        raise ConfigError("client", f"{self.name} cannot run with no tools, so it cannot be a judge.")

    def find_bundled_executable(self) -> Path | None:
        """Return the executable that a Python package installed, or None if there is none."""
        return None

    def find_executable(self, arm: Arm) -> str:
        """Return the absolute path of `arm.executable`, else of the client on PATH, else of the bundled client."""
        if arm.executable:
            if path := shutil.which(os.path.expanduser(arm.executable)):
                return os.path.abspath(path)
            raise ConfigError("executable", f'"{arm.executable}" does not exist or is not executable')
        for name in self.executable_names:
            if path := shutil.which(name):
                return os.path.abspath(path)
        if bundled_path := self.find_bundled_executable():
            return os.path.abspath(bundled_path)
        raise ConfigError("client", f"{self.name} is not on PATH. {self.install_hint}".strip())

    @abstractmethod
    def find_credentials(self, arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
        """Return the credentials for `arm`, or None if there are none. Not called in a rehearsal.

        `environ` is the user's environment, overridden by the arm's `env`.
        """

    def create_rehearsal_credentials(self, arm: Arm, key: str) -> Credentials:
        """Return the credentials of a rehearsal of `arm` through the proxy. Their only secret is `key`."""
        return Credentials(kind="rehearsal", env=dict.fromkeys(self.key_variables, key), hosts=list(self.model_hosts))

    def acquire_host_resources(self, context: RunContext) -> AbstractContextManager[object]:
        """Return a context manager for state outside the run, held from before `configure_home` until the run ends."""
        return nullcontext()

    def recover_host_resources(self) -> None:  # noqa: B027
        """Restore the state that `acquire_host_resources` held when a tracebench process was killed."""

    def configure_home(self, context: RunContext) -> None:  # noqa: B027
        """Set up `context.home` and `context.env`, before `install`.

        If `context.model_endpoint` has a `base_url`, point the client at it, with its `api_key`.
        """

    def instrument_config(self, context: RunContext, instrumenter: Instrumenter) -> None:  # noqa: B027
        """Add the arm's configuration, and pass every hook and server through `instrumenter`, after `install`."""

    def read_hook_table(self, path: Path) -> Table | None:
        """Return the hooks in `path`, a file named in `repository_config`, or None if it has none."""
        return read_config(path).get("hooks") if path.suffix == ".json" else None

    def write_hook_table(self, path: Path, hooks: Table) -> None:
        """Replace the hooks in `path` with `hooks`, an earlier result of `read_hook_table`."""
        write_config(path, read_config(path) | {"hooks": hooks})

    def instrument_added_hooks(self, context: RunContext, instrumenter: Instrumenter, paths: list[Path]) -> None:
        """Instrument the hooks that an MCP server added to `paths`, files named in `repository_config`."""
        for path in paths:
            instrumenter.instrument_file(path, servers=None)

    @abstractmethod
    def build_command(self, context: RunContext, turn: Turn) -> ClientCommand:
        """Return the command that starts a client process for `turn`."""

    def encode_prompt(self, prompt: str) -> bytes:
        """Return the stdin bytes that send `prompt` to a running `long_lived` client."""
        raise NotImplementedError

    def create_turn_end_detector(self) -> Callable[[bytes], bool]:
        """Return a predicate that is called with each stdout line of one process, and is true when a turn ends.

        Process exit always ends a turn.
        """
        return lambda line: False

    def create_pending_work_detector(self) -> Callable[[bytes], bool]:
        """Return a predicate that is called with each stdout line of one process, and is true while work is pending.

        A client that has answered is then not terminated for its silence: it may wait for a background command.
        """
        return lambda line: False

    def detect_fatal_error(self, line: bytes) -> str | None:
        """Return an error message if the output `line` reports a non-retryable failure, such as HTTP 401, else None."""
        return None

    def is_retry_line(self, line: bytes) -> bool:
        """Return whether the output `line` reports that a provider request failed and will be retried."""
        return False


def load_driver(client: str) -> Driver:
    """Return the driver of `client`. Raise `PluginError` if its `driver` module does not export a matching one."""
    module = import_client_module(client, "driver")
    driver = getattr(module, "DRIVER", None)
    if not isinstance(driver, Driver):
        raise PluginError(
            f'Cannot load client "{client}": {module.__name__}.DRIVER is {driver!r}, '
            "expected an instance of tracebench.drivers.base.Driver."
        )
    if (name := getattr(driver, "name", None)) != client:
        raise PluginError(
            f'Cannot load client "{client}": {module.__name__}.DRIVER.name is {name!r}, expected {client!r}.'
        )
    return driver


def create_line_matcher(*event_types: str, key: str = "type") -> Callable[[bytes], bool]:
    """Return a turn end detector for JSON lines, which is true for a line whose `key` is one of `event_types`.

    A turn is timed to that line because process exit comes later: Codex, for example, waits 2 s for any MCP server.
    """
    encoded_types = [msgspec.json.encode(event_type) for event_type in event_types]

    def is_turn_end(line: bytes) -> bool:
        if not any(encoded_type in line for encoded_type in encoded_types):
            return False
        try:
            return msgspec.json.decode(line, type=dict).get(key) in event_types
        except ValueError, RecursionError:
            return False

    return is_turn_end
