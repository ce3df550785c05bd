"""The directories and configuration of one run, as a driver receives them."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from tracebench.runtime.credentials import ModelEndpoint
from tracebench.runtime.process import ProcessLauncher
from tracebench.suite.bench import Arm
from tracebench.suite.scenario import Scenario


class RunContext(Struct, kw_only=True):
    """The directories and configuration of one run. Placeholders are expanded and paths are absolute.

    Paths are the host's. For a sandbox, `launcher` translates those in commands, and `Instrumenter.replace_file` those
    in files. A path that a process of the run wrote needs `launcher.get_host_path`.
    """

    arm: Arm
    scenario: Scenario
    executable: str
    workspace: Path
    """The root of the work tree."""
    cwd: Path
    """The client's working directory: `workspace` or a directory under it."""
    home: Path
    driver_directory: Path
    """A directory for the driver's files, outside `workspace` and `home`."""
    model_endpoint: ModelEndpoint
    launcher: ProcessLauncher
    """A driver must start any process that it needs with this."""
    env: dict[str, str]
    """The environment of the client and of every command. `configure_home` and `instrument_config` may extend it."""
    hooks: dict[str, Any] = {}
    """The complete content of the arm's `hooks` file."""
    servers: dict[str, Any] = {}
    """The `mcpServers` table of the arm's `mcp` file."""
    settings: dict[str, Any] = {}
    """The arm's `settings`, from either an inline table or a file."""
    args: list[str] = []
    """Client arguments that `instrument_config` passes on to `build_command`."""

    @property
    def project_directories(self) -> list[Path]:
        """The directories from `workspace` down to `cwd`, both included."""
        directories = [*reversed(self.cwd.parents), self.cwd]
        return [directory for directory in directories if directory.is_relative_to(self.workspace)]

    @property
    def allowed_commands(self) -> list[str]:
        """The command prefixes that safe permissions allow: the arm's `allow`, then the scenario's."""
        return list(dict.fromkeys([*self.arm.allow, *self.scenario.allow]))
