"""The launcher that starts every process of a run, and the description of an exit."""

import os
import subprocess
import sys

import pytest

from tests.recording import is_alive
from tracebench.log.records import Exit, Start
from tracebench.runtime.process import ProcessLauncher
from tracebench.runtime.recorder import EventRecorder

ENVIRON = {"PATH": os.defpath}


def start_daemon(launcher, cwd):
    process = launcher.run_command(Start(role="install"), ["sh", "-c", "sleep 60 & echo $!"], cwd, ENVIRON)
    return process.get_text("stdout")


def test_child_launcher_terminates_only_its_processes(tmp_path):
    with ProcessLauncher(tmp_path, EventRecorder()) as parent:
        with parent.create_child() as child:
            parent_pid = start_daemon(parent, tmp_path)
            child_pid = start_daemon(child, tmp_path)
        assert (is_alive(parent_pid), is_alive(child_pid)) == (True, False)
    assert not is_alive(parent_pid)


def test_output_of_process_that_makes_stdout_non_blocking_is_complete(tmp_path):
    # Like Node.js, the program writes once and exits, whatever the pipe accepted.
    program = "import os; os.set_blocking(1, False); os.write(1, b'ready\\n'); input(); os.write(1, b'x' * 3_000_000)"
    argv = [sys.executable, "-c", program]
    with (
        ProcessLauncher(tmp_path, EventRecorder()) as launcher,
        launcher.start_process(Start(role="client"), argv, tmp_path, ENVIRON) as client,
    ):
        while not client.process.get_text("stdout"):
            client.poll_pipes()
        client.write_stdin(b"\n", close=True)
        while client.is_running:
            client.poll_pipes()
    assert len(client.process.get_text("stdout")) == len("ready\n") + 3_000_000


def test_prepared_command_is_terminated_with_its_launcher(tmp_path):
    with ProcessLauncher(tmp_path, EventRecorder()) as launcher:
        command = launcher.prepare_command(["sleep", "60"], tmp_path, ENVIRON)
        process = subprocess.Popen(command.argv, cwd=command.cwd, env=command.env)
    assert process.wait(timeout=30) < 0


@pytest.mark.parametrize(
    ("exit_record", "expected"),
    [
        (Exit(exit_code=0), None),
        (Exit(), None),
        (Exit(exit_code=3), "exited 3"),
        (Exit(exit_code=0, timed_out=True), "timed out"),
        (Exit(error="tool: No such file"), "could not start: tool: No such file"),
    ],
)
def test_exit_describes_failure(exit_record, expected):
    assert exit_record.describe() == expected
