"""The order and termination of runs, with shell scripts as clients."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError

import psutil
import pytest

from tests.recording import (
    create_claude_arm,
    create_plan,
    create_shell_arm,
    create_spec,
    is_alive,
    record_arm,
    use_clean_environment,
    write_files,
)
from tests.support import ROOT, Cli, wait_until
from tracebench.errors import ChainTooLargeError, StoreError, TracebenchError
from tracebench.log.processes import group_processes
from tracebench.log.records import PhaseEnd, Stamp, TurnEnd
from tracebench.record.addon_monitor import AddonMonitor
from tracebench.record.environment import create_recorder, open_run_environment
from tracebench.record.git import GitError
from tracebench.record.recovery import recover_killed_runs
from tracebench.record.run import record_run
from tracebench.runtime.process_tree import find_launched_processes
from tracebench.runtime.tempdir import open_temp_directory

RESULT_LINE = '{"type":"result","subtype":"success","is_error":false,"terminal_reason":"completed","result":"Done."}'
DETACH = f"{sys.executable} -I -S -c 'import os, sys; os.setsid(); os.execvp(sys.argv[1], sys.argv[1:])'"


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr("tracebench.runtime.process.SIGTERM_GRACE_SECONDS", 0.3)
    monkeypatch.setattr("tracebench.runtime.process_tree.SIGTERM_GRACE_SECONDS", 0.3)
    monkeypatch.setattr("tracebench.record.phase.EXIT_GRACE_SECONDS", 0.3)


def create_fake_claude_arm(directory, script):
    """Return a Claude arm whose executable is the shell script `script`."""
    write_files(directory, {"client": f'#!/bin/sh\n[ "$1" = --version ] && exec echo 1.0\n{script}\n'})
    (directory / "client").chmod(0o755)
    return create_claude_arm(executable="./client")


def list_run_directories(directory):
    return [path.parent for path in (directory / "tmp").glob("*/home")]


def test_run_writes_complete_chain_in_order(tmp_path):
    arm = create_shell_arm(
        "cat; echo $GREETING >> output",
        install=[{"command": ["tee", "installed", "{home}/dropped", "dropped"], "stdin": "{scenario}"}],
        remove=["dropped", "~/dropped", "never-there"],
        env={"GREETING": "hello"},
        version=["echo", "v1"],
        state=["sh", "-c", "cat installed output; ls . ~ | grep dropped"],
    )
    scenario = {"setup_messages": [{"prompt": "Hi."}], "validators": [{"name": "ok", "command": ["true"]}]}
    run = record_arm(tmp_path, arm, scenario, bench={"prepare": [["touch", "prepared"]]})
    turn = ["phase.start", "prompt", "client", "turn.end", "phase.end", "patch"]
    roles = iter(process.start.role for process in group_processes(run))
    kinds = [next(roles) if e.kind == "start" else e.kind for e in run if not e.kind.startswith(("std", "exit"))]
    assert kinds == [
        *(
            "run",
            "scenario",
            "arm",
            "terms",
            "recording",
            "prepare",
            "install",
            "wiring",
            "version",
            "stamp",
            "boundary",
            "patch",
        ),
        *(*turn, *turn, "file", "checked", "state", "validator", "seal"),
    ]
    assert run.get_processes("state")[0].get_text("stdout") == "taskhello\nhello\n"
    assert run.get_last_record(Stamp).addon_version == "v1"
    assert list_run_directories(tmp_path) == []


def test_environment_variables_are_allow_listed(tmp_path):
    environ = {"UNLISTED": "1", "PASSED": "2", "HTTPS_PROXY": "http://127.0.0.1:9", "SSL_CERT_FILE": "/ca"}
    arm = create_shell_arm(
        'echo "$UNLISTED,$PASSED,$HTTPS_PROXY,$SSL_CERT_FILE,$(ls -A ~)"', record_model=False, pass_env=["PASSED"]
    )
    results = [
        record_arm(tmp_path, arm, environ=environ, rehearse=mode).get_processes("client")[0].get_text("stdout")
        for mode in (False, True)
    ]
    assert results == [",2,http://127.0.0.1:9,/ca,\n", ",2,,/ca,\n"]


@pytest.mark.parametrize(
    ("arm", "scenario", "detail"),
    [
        ({"install": [["sh", "-c", "echo broke >&2; exit 3"]]}, {}, "exited 3: broke"),
        ({"install": [["no-such-program"]]}, {}, "could not start: no-such-program: No such file"),
        ({"remove": ["../../../task.json"]}, {}, "is not inside the work tree"),
        ({"install": [["ln", "-s", "{bench}", "link"]], "remove": ["link/task.json"]}, {}, "is not inside"),
        ({"command": ["./absent"]}, {}, "the client could not start"),
        ({"command": ["no-such-program"]}, {}, "does not exist or is not executable"),
        ({"native_memory": True}, {}, "native_memory: the generic client does not support it"),
        ({"pass_env": ["HOME"]}, {}, "env: HOME cannot be set"),
        ({}, {"cwd": "absent"}, 'no directory "absent"'),
        ({"command": ["false"]}, {"setup_messages": [{"prompt": "Hi."}]}, "turn 1 of the setup phase did not complete"),
    ],
)
def test_setup_failure_is_sealed_with_its_cause(tmp_path, arm, scenario, detail):
    run = record_arm(tmp_path, create_shell_arm("true") | arm, scenario)
    assert (run[0].kind, run[-1].kind, run.termination[0]) == ("run", "seal", "infrastructure")
    assert detail in run.termination[1]
    assert (tmp_path / "task.json").exists()
    assert list_run_directories(tmp_path) == []


def test_live_run_without_credentials_prints_login_hint(tmp_path):
    write_files(tmp_path, {"home/.claude/.credentials.json": {"claudeAiOauth": {"refreshToken": "never-copied"}}})
    assert (
        "claude setup-token"
        in record_arm(tmp_path, create_fake_claude_arm(tmp_path, "exit 1"), rehearse=False).termination[1]
    )


def test_idle_client_is_terminated_as_infrastructure_error(tmp_path):
    run = record_arm(
        tmp_path, create_fake_claude_arm(tmp_path, "printf partial; sleep 60"), {"limits": {"idle_seconds": 0.5}}
    )
    assert run.termination == ("infrastructure", "the client was silent for 0.5 s")
    assert run.get_processes("client")[0].get_text("stdout") == "partial"


@pytest.mark.parametrize(
    ("next_line", "expected_reason"), [("", "infrastructure"), ('{"type":"assistant"}', "timeout")]
)
def test_timeout_during_provider_retry_is_infrastructure_error(tmp_path, next_line, expected_reason):
    retry = '{"type":"system","subtype":"api_retry","error_status":529,"attempt":3}'
    arm = create_fake_claude_arm(tmp_path, f"echo '{retry}'; {next_line and f'echo {next_line!r};'} sleep 60")
    assert record_arm(tmp_path, arm, {"limits": {"timeout_seconds": 0.5}}).termination[0] == expected_reason


def test_exit_grace_period_is_not_counted_as_turn_time(tmp_path):
    run = record_arm(tmp_path, create_fake_claude_arm(tmp_path, f"trap '' TERM; echo '{RESULT_LINE}'; sleep 60"))
    assert run.termination == ("finished", "")
    assert run.parse_trajectory().answer == "Done."
    assert run.get_processes("client")[0].exit.exit_code == -signal.SIGKILL
    assert run.select_events("harness", "turn.end")[0].time == run.select_events("client", "stdout")[0].time


BACKGROUND_COMMANDS = {
    "in the group": "{} &",
    "in another session": DETACH + " {} &",
    "orphaned": "(" + DETACH + " {} &)",
    "with no environment": "(env -i {} &)",
    "in another session with no environment": DETACH + " env -i {} & sleep 0.6",
}


@pytest.mark.parametrize("reason", ["finished", "timeout"])
@pytest.mark.parametrize("variant", BACKGROUND_COMMANDS)
def test_descendants_are_terminated_before_patch_is_created(tmp_path, variant, reason):
    write_files(tmp_path, {"loop.sh": "trap '' TERM; echo $$ > pid; while :; do echo >> grows; sleep 0.01; done"})
    start = BACKGROUND_COMMANDS[variant].format(f"/bin/sh {tmp_path}/loop.sh")
    agent = f"{start}\nuntil [ -s grows ]; do sleep 0.01; done; cat pid; {'sleep 60' if reason == 'timeout' else ''}"
    results = []

    def on_event(event):
        if event.origin == "continuation":
            results.append(is_alive(next(tmp_path.glob("tmp/*/work/pid")).read_text()))

    with subprocess.Popen(["sleep", "60"]) as unrelated_process:
        limits = {"timeout_seconds": 1 if reason == "timeout" else 60}
        run = record_arm(tmp_path, create_shell_arm(agent), {"limits": limits}, sink=on_event)
        assert unrelated_process.poll() is None
        unrelated_process.kill()
    assert (run.termination[0], results) == (reason, [False])


def test_installer_daemon_lives_until_run_ends(tmp_path):
    daemon = ["sh", "-c", "while :; do echo chatter; sleep 0.01; done & echo $! > ~/pid"]
    arm = create_shell_arm(
        "sleep 0.1; kill -0 $(cat ~/pid)", install=[daemon], state=["sh", "-c", "kill -0 $(cat ~/pid) && cat ~/pid"]
    )
    run = record_arm(tmp_path, arm, {"setup_messages": [{"prompt": "Hi."}]})
    assert [process.exit.exit_code for process in run.get_processes("client")] == [0, 0]
    assert not is_alive(run.get_processes("state")[0].get_text("stdout"))


def test_huge_and_invalid_lines_are_recorded_unchanged(tmp_path):
    prompt = "p" * 300_000  # Larger than the pipe buffer, and the client never reads it.
    run = record_arm(
        tmp_path,
        create_shell_arm("head -c 50000000 /dev/zero; printf '\\n\\377\\r\\nend'"),
        {"continuation_prompt": prompt},
    )
    assert [event.data for event in run.select_events("client", "stdout")] == [
        bytes(50_000_000) + b"\n",
        b"\xff\r\n",
        b"end",
    ]


def test_stop_event_interrupts_running_client(tmp_path):
    stop = threading.Event()
    run = record_arm(
        tmp_path, create_shell_arm("echo $$; sleep 60"), stop=stop, sink=lambda e: e.kind == "stdout" and stop.set()
    )
    assert run.termination[0] == run.get_last_record(PhaseEnd).ending == "interrupted"
    assert run.get_last_record(TurnEnd) is None
    assert not is_alive(run.get_processes("client")[0].get_text("stdout"))


@pytest.mark.parametrize("error", [ChainTooLargeError, StoreError, KeyboardInterrupt])
def test_sink_error_or_interrupt_seals_run_and_cleans_up(tmp_path, error):
    events = []

    def on_event(event):
        events.append(event)
        if event.kind == "stdout":
            raise error("limit exceeded")

    with use_clean_environment(tmp_path):
        plan = create_plan(tmp_path, create_shell_arm("echo $$; sleep 60"))
        if error is ChainTooLargeError:
            assert record_run(plan, on_event).ending == "limit"
        else:
            with pytest.raises(error):
                record_run(plan, on_event)
    assert events[-1].kind == "seal"
    assert not is_alive(next(event.data for event in events if event.kind == "stdout"))
    assert list_run_directories(tmp_path) == []


def test_spool_is_not_read_past_chain_limit(tmp_path):
    lines = []

    def on_event(event):
        if (event.source, event.kind) == ("hook", "stdout"):
            lines.append(event)
            raise ChainTooLargeError("limit exceeded")

    with use_clean_environment(tmp_path):
        spec = create_spec(tmp_path, create_shell_arm("true"))
        with open_run_environment(spec, create_recorder(spec, on_event)) as environment:
            subprocess.run(environment.taps.wrap_exec_hook("flood", ["seq", "1000"]), input=b"", capture_output=True)
            tree = environment.launcher.process_tree
            AddonMonitor(environment.taps, environment.recorder, tree, tree).drain_spool(final=True)
    assert len(lines) == 1


def test_temp_directory_is_recreated_if_removed_before_locking(tmp_path, monkeypatch):
    paths = []
    mkdtemp = tempfile.mkdtemp

    def create_and_race(**options):
        paths.append(mkdtemp(**options))
        if len(paths) == 1:
            recover_killed_runs()
        return paths[-1]

    monkeypatch.setattr(tempfile, "mkdtemp", create_and_race)
    with use_clean_environment(tmp_path), open_temp_directory() as directory:
        recover_killed_runs()
        assert (str(directory), directory.exists()) == (paths[1], True)


def test_concurrent_runs_do_not_terminate_each_other(tmp_path):
    with use_clean_environment(tmp_path), ThreadPoolExecutor() as pool:
        plans = [create_plan(tmp_path, create_shell_arm(f"sleep 0.{tenths} && touch done")) for tenths in range(6)]
        runs = [[] for _ in plans]
        list(pool.map(record_run, plans, [run.append for run in runs]))
    assert all(any(event.origin == "done" for event in run) for run in runs)


def test_next_command_removes_killed_run_but_not_live_run(tmp_path):
    agent = f"mkdir -p locked/in; chmod 0 locked; {DETACH} sleep 60 & echo $$ $! > pids; mv pids {tmp_path}; wait"
    call = f"record_arm(Path({str(tmp_path)!r}), create_shell_arm({agent!r}))"
    program = f"from pathlib import Path; from tests.recording import *; {call}"
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) as tracebench, use_clean_environment(tmp_path):
        wait_until(lambda: (tmp_path / "pids").exists() or tracebench.poll() is not None)
        pids = (tmp_path / "pids").read_text().split()
        recover_killed_runs()
        assert all(map(is_alive, pids))
        assert list_run_directories(tmp_path)
        os.kill(tracebench.pid, signal.SIGKILL)
        tracebench.wait()
        Cli(tmp_path)("runs", "--help")
    assert not any(map(is_alive, pids))
    assert list((tmp_path / "tmp").iterdir()) == []


def test_run_environment_opens_without_starting_client(tmp_path):
    with use_clean_environment(tmp_path):
        with open_run_environment(
            create_spec(tmp_path, create_shell_arm("false", install=[["touch", "installed"]]))
        ) as environment:
            assert environment.run_command(["ls"], "preflight").get_text("stdout") == "installed\n"
        with (
            pytest.raises(TracebenchError, match="install: `false` exited 1"),
            open_run_environment(create_spec(tmp_path, create_shell_arm("true", install=[["false"]]))),
        ):
            pass
    assert list_run_directories(tmp_path) == []


def test_run_environment_is_frozen(tmp_path):
    with (
        use_clean_environment(tmp_path),
        open_run_environment(create_spec(tmp_path, create_shell_arm("true"))) as environment,
        pytest.raises(FrozenInstanceError),
    ):
        environment.work_tree = None


def test_run_environment_preserves_error_type(tmp_path):
    with (
        use_clean_environment(tmp_path),
        pytest.raises(GitError),
        open_run_environment(create_spec(tmp_path, create_shell_arm("true"))) as environment,
    ):
        environment.work_tree.apply_patch(b"not a patch")


def test_addon_memory_counts_each_process_once_and_excludes_taps(tmp_path):
    tap = f"sh -c 'sleep 60 & echo $!; wait' {tmp_path} & wait"
    with subprocess.Popen(["sh", "-c", tap, tmp_path], stdout=subprocess.PIPE, start_new_session=True) as outer:
        addon_pid = int(outer.stdout.readline())
        root = psutil.Process(outer.pid)
        wait_until(lambda: psutil.Process(addon_pid).name() == "sleep")
        taps, descendants = find_launched_processes(tmp_path, [root, *root.children(recursive=True)])
        os.killpg(outer.pid, signal.SIGKILL)
    assert (len(taps), [process.pid for process in descendants]) == (2, [addon_pid])
