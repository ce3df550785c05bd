"""Support for an MCP server that writes its own hooks into the client's configuration when it starts."""

from contextlib import suppress
from pathlib import Path

import msgspec

from tracebench.drivers.base import Driver
from tracebench.drivers.config import Table
from tracebench.drivers.context import RunContext
from tracebench.drivers.instrumentation import Endpoint, Instrumenter
from tracebench.errors import TracebenchError
from tracebench.log.records import Start

_TIMEOUT_SECONDS = 30
_HANDSHAKE = (
    {
        "id": 0,
        "method": "initialize",
        "params": {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "tracebench", "version": "1"},
        },
    },
    {"method": "notifications/initialized"},
    {"id": 1, "method": "tools/list"},
)
# A server exits at the end of its input, so the input stays open for work that follows the handshake.
_DELAYED_EOF_SCRIPT = '{ cat; sleep 1; } | "$@"'


class HookTables:
    """A snapshot of the `hooks` tables in the client's user and project configuration files."""

    def __init__(self, driver: Driver, context: RunContext) -> None:
        self._driver = driver
        roots = context.home, *context.project_directories
        paths = (root / name for root in roots for name in driver.repository_config)
        self._tables = {path: self._read_hook_table(path) for path in paths}

    def list_changed_files(self) -> list[Path]:
        """Return the files that have hooks, and other ones than in the snapshot."""
        return [path for path, table in self._tables.items() if self._read_hook_table(path) not in (table, None)]

    def restore_tables(self) -> None:
        """Undo the changes of a server that installs its hooks at every start, and so replaces the tapped ones."""
        for path in self.list_changed_files():
            if (table := self._tables[path]) and not path.is_symlink():
                self._driver.write_hook_table(path, table)

    def _read_hook_table(self, path: Path) -> Table | None:
        with suppress(TracebenchError):
            return self._driver.read_hook_table(path) or None
        return None


def prime_servers(driver: Driver, context: RunContext, instrumenter: Instrumenter, timeout_scale: float) -> None:
    """Start each stdio server once, as a user's first session does, and instrument the hooks that it installs."""
    hook_tables = HookTables(driver, context)
    for server in instrumenter.server_endpoints.values():
        if server.argv:
            _start_server_once(context, server, timeout_scale)
    if paths := hook_tables.list_changed_files():
        driver.instrument_added_hooks(context, instrumenter, paths)


def _start_server_once(context: RunContext, server: Endpoint, timeout_scale: float) -> None:
    """Start the stdio `server`, send it a handshake, and wait for its exit. A failure shows later, in the client."""
    context.launcher.run_command(
        Start(role="install", name=server.name, command=server.argv),
        ["sh", "-c", _DELAYED_EOF_SCRIPT, "sh", *server.argv],
        context.cwd / (server.cwd or ""),
        context.env | server.env,
        stdin=msgspec.json.Encoder().encode_lines([{"jsonrpc": "2.0", **message} for message in _HANDSHAKE]).decode(),
        timeout_seconds=_TIMEOUT_SECONDS * timeout_scale,
    )
