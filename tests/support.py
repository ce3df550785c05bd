"""Shared test helpers: the CLI as a user runs it, and the real programs that `make test` installs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

lazy from tracebench.record.isolation import find_machine_problem

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
NODE_BIN = BIN.parent / "node" / "node_modules" / ".bin"
TOOLS = BIN.parent / "tools"


def require_program(path, reason):
    """Return `path` if the program exists. Otherwise skip the test with `reason`, or fail it in CI."""
    if not path or not Path(path).exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return Path(path)


def require_sandbox():
    """Skip the test if bubblewrap does not work on this machine, or fail it in CI."""
    if problem := find_machine_problem():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(problem)


def get_node_program(name):
    return require_program(NODE_BIN / name, f"{name} is installed only where npm is")


def create_clean_environment(directory):
    """Return environment variables rooted in `directory`, with no credentials and only the tests' clients on PATH."""
    for name in ("home", "tmp"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    return {
        "PATH": os.pathsep.join(map(str, (BIN, TOOLS, NODE_BIN, "/usr/bin", "/bin"))),
        "HOME": str(directory / "home"),
        "TMPDIR": str(directory / "tmp"),
        "LANG": "C.UTF-8",
        "TRACEBENCH_STORE": str(directory / "traces.db"),
    }


def wait_until(condition, timeout_seconds=120):
    """Poll until `condition()` is true, and fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Cli:
    """Runs `tracebench` in `directory`, with a store and a home directory of its own."""

    def __init__(self, directory):
        self.directory = directory
        self.env = create_clean_environment(directory)
        self.store = Path(self.env["TRACEBENCH_STORE"])

    def start(self, *arguments, env=None, **options):
        command = [BIN / "tracebench", *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, env=self.env | (env or {}), **{"cwd": self.directory, **pipes, **options})

    def __call__(self, *arguments, exit_code=0, stdin=b"", **options):
        """Run `tracebench` with `arguments`, assert `exit_code`, and return the completed process with text output."""
        with self.start(*arguments, **options) as process:
            try:
                stdout, stderr = (data.decode(errors="replace") for data in process.communicate(stdin, timeout=300))
            finally:
                process.kill()
        assert "Traceback" not in stderr, stderr
        assert process.returncode == exit_code, stdout + stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def json(self, command, *arguments, **options):
        return json.loads(self(command, "--json", *arguments, **options).stdout)
