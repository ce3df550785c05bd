"""Runs a bench's `build` commands, the only commands that use the bench directory and the user's environment."""

import os
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

from tracebench.check.finding import Finding, create_finding
from tracebench.log.records import Exit
from tracebench.runtime.environ import select_environment_variables
from tracebench.runtime.masking import Masker
from tracebench.runtime.process_tree import MARKER_VARIABLE, ProcessTree
from tracebench.runtime.tempdir import open_temp_directory
from tracebench.suite.bench import Bench, CommandWithStdin, normalize_command
from tracebench.suite.placeholders import expand_placeholders, find_variable_names

_TAIL_BYTES = 600
# Much more is masked than is reported, because a truncated credential cannot be masked.
_MASKED_BYTES = 1 << 16


def run_build(bench: Bench) -> Iterator[Finding]:
    """Run the `build` commands of `bench` and yield a finding for each. Stop after the first failure."""
    if not bench.file.build:
        return
    directory = Path(bench.path).parent
    masker = Masker()
    masker.add_config_secrets(os.environ)
    masker.add_config_secrets(select_environment_variables(*find_variable_names(bench.file.build)), from_environ=True)
    for command in map(normalize_command, bench.file.build):
        error = _run_command(expand_placeholders(command, {"bench": str(directory)}, os.environ), directory, masker)
        yield create_finding("bench", f"build `{shlex.join(command.command)}`", error)
        if error:
            return


def _run_command(command: CommandWithStdin, cwd: Path, masker: Masker) -> str | None:
    """Run `command` in `cwd`. Return None on success, else an error message with the masked output tail."""
    # Output goes to a file, because a daemon that a build tool starts would keep a pipe open.
    with open_temp_directory() as temp_directory, (temp_directory / "log").open("w+b") as log:
        # The marker is only for recovery after a kill. After a normal exit, the user's daemons keep running.
        env = os.environ | {MARKER_VARIABLE: ProcessTree(temp_directory).marker}
        stdin = command.stdin.encode()
        try:
            process = subprocess.run(command.command, cwd=cwd, env=env, input=stdin, stdout=log, stderr=log)
        except OSError as error:
            return Exit(error=error.strerror).describe()
        if process.returncode == 0:
            return None
        log.seek(max(log.tell() - _MASKED_BYTES, 0))
        output_tail = masker(log.read())[-_TAIL_BYTES:].decode(errors="replace")
        return f"{Exit(exit_code=process.returncode).describe()}: {output_tail}"
