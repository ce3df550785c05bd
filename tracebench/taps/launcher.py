"""Builds the commands and URLs that replace those of hooks and MCP servers, so that their traffic is recorded."""

import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from threading import Lock
from typing import Literal, Self

from tracebench.runtime.bytecode import install_script
from tracebench.runtime.sandbox import Sandbox
from tracebench.taps import tap
lazy from tracebench.taps.relay import Relay

_OVERHEAD_SAMPLE_COUNT = 5
_overhead_lock = Lock()
_cached_overhead_ms: dict[bool, dict[str, float]] = {}
"""By whether taps go through a sandbox's broker."""


class TapLauncher:
    """Creates the taps of one run, with their files in `directory`, which must be outside the work tree.

    The `name` parameter of each method is the name in the `wiring` event. It is recorded in the tap's `start` event.
    """

    def __init__(self, directory: Path, sandbox: Sandbox | None = None) -> None:
        self.spool_directory = directory.absolute() / "spool"
        self.spool_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._tap_argv = install_script(tap, self.spool_directory.with_name("tap.pyc"))
        self._sandbox = sandbox
        self.spool_argument = Path(sandbox.translate_paths(self.spool_directory)) if sandbox else self.spool_directory
        """`spool_directory` as it appears on the command line of a tap."""
        if sandbox and sandbox.needs_broker:
            self._tap_argv = [*sandbox.broker_argv, *map(sandbox.translate_paths, self._tap_argv)]
        self._relays = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the relays."""
        self._relays.close()

    def wrap_shell_hook(self, name: str, command: str) -> str:
        """Return a shell command that runs the hook `command` under a tap."""
        # $0 is the shell that the client chose, so `command` runs in the same shell as without a tap.
        return f'exec {shlex.join(self._build_tap_argv("hook", name))} "$0" -c {shlex.quote(command)}'

    def wrap_exec_hook(self, name: str, argv: Sequence[str]) -> list[str]:
        """Return an argv that runs the hook `argv` under a tap."""
        return [*self._build_tap_argv("hook", name), *argv]

    def wrap_stdio_server(self, name: str, argv: Sequence[str]) -> list[str]:
        """Return an argv that runs the MCP server `argv` under a tap."""
        return [*self._build_tap_argv("server", name), *argv]

    def wrap_http_hook(self, name: str, url: str) -> str:
        """Start a relay to the hook at `url`, and return the relay's URL."""
        return self._start_relay("hook", name, url)

    def wrap_http_server(self, name: str, url: str) -> str:
        """Start a relay to the MCP server at `url`, and return the relay's URL."""
        return self._start_relay("server", name, url)

    def _build_tap_argv(self, role: Literal["hook", "server"], name: str) -> list[str]:
        return [*self._tap_argv, str(self.spool_argument), role, name]

    def _start_relay(self, role: Literal["hook", "server"], name: str, url: str) -> str:
        create_socket = self._sandbox.create_socket if self._sandbox else None
        relay = self._relays.enter_context(Relay(self.spool_directory, role, name, url, create_socket))
        if self._sandbox:
            self._sandbox.forward_port(relay.port)
        return relay.url


def measure_tap_overhead_ms(parent_directory: Path | None = None, sandbox: Sandbox | None = None) -> dict[str, float]:
    """Return the time that a tap adds to a hook call (key `hook`) and to the start of a server (key `mcp`).

    It is measured once per process, in a temporary directory under `parent_directory`, and includes the broker of
    `sandbox` if that needs it.
    """
    is_brokered = bool(sandbox and sandbox.needs_broker)
    with _overhead_lock:
        if is_brokered not in _cached_overhead_ms:
            _cached_overhead_ms[is_brokered] = _sample_overhead_ms(parent_directory, sandbox if is_brokered else None)
        return dict(_cached_overhead_ms[is_brokered])


def _sample_overhead_ms(parent_directory: Path | None, sandbox: Sandbox | None) -> dict[str, float]:
    untapped_argv = ["/bin/sh", "-c", ":"]
    overhead_ms = {}
    with tempfile.TemporaryDirectory(dir=parent_directory) as directory, TapLauncher(Path(directory), sandbox) as taps:
        argv_by_kind = {
            "hook": ["/bin/sh", "-c", taps.wrap_shell_hook("", ":")],
            "mcp": taps.wrap_stdio_server("", untapped_argv),
        }
        for kind, argv in argv_by_kind.items():
            samples = [_measure_run_ms(argv) - _measure_run_ms(untapped_argv) for _ in range(_OVERHEAD_SAMPLE_COUNT)]
            overhead_ms[kind] = round(median(samples), 1)
    return overhead_ms


def _measure_run_ms(argv: list[str]) -> float:
    start_time = time.perf_counter()
    subprocess.run(argv, cwd="/", input=b"", capture_output=True, check=False)
    return (time.perf_counter() - start_time) * 1000
