"""The stdio tap is transparent to the client and the add-on, and the spool records their traffic."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import wait_until
from tracebench.log.processes import group_processes
from tracebench.taps import tap
from tracebench.taps.launcher import measure_tap_overhead_ms
from tracebench.taps.spool import SpoolReader

PYTHON = [sys.executable, "-I", "-S", "-c"]
FOR_HOOK_AND_SERVER = pytest.mark.parametrize("wrap_method", ["wrap_exec_hook", "wrap_stdio_server"])


def run_command(argv, stdin=b"", **options):
    result = subprocess.run(argv, input=stdin, capture_output=True, timeout=60, **options)
    return result.returncode, result.stdout, result.stderr


@contextmanager
def start_process(argv):
    """Start `argv` as the leader of a new process group, and kill the group on exit."""
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)


def read_recorded_process(taps):
    (process,) = group_processes(SpoolReader(taps.spool_directory).read_final_events())
    return process


def get_stream_bytes(process, kind):
    return b"".join(event.data for event in process.traffic if event.kind == kind)


@FOR_HOOK_AND_SERVER
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary() | st.text("a\r\n\0\u2028").map(str.encode), st.sampled_from([1, 9000]), st.integers(0, 255))
def test_any_bytes_and_exit_code_are_forwarded_and_recorded(taps, tmp_path, wrap_method, chunk, repeat_count, code):
    data = chunk * repeat_count
    argv = ["sh", "-c", f"tee copy; cat copy >&2; exit {code}"]
    assert run_command(getattr(taps, wrap_method)("name", argv), data, cwd=tmp_path) == (code, data, data)
    process = read_recorded_process(taps)
    assert [get_stream_bytes(process, kind) for kind in ("stdin", "stdout", "stderr")] == [data] * 3
    assert (process.start.name, process.start.command, process.exit.exit_code) == ("name", argv, code)
    expected_labels = ("hook", "hook") if wrap_method == "wrap_exec_hook" else ("mcp", "server")
    assert (process.start_event.source, process.start.role) == expected_labels


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.binary().filter(lambda argument: b"\0" not in argument), min_size=1, max_size=4))
def test_any_arguments_are_passed_unchanged(taps, arguments):
    argv = taps.wrap_exec_hook("name", ["printf", r"%s\0", *map(os.fsdecode, arguments)])
    assert run_command(argv)[1] == b"".join(argument + b"\0" for argument in arguments)


@pytest.mark.parametrize("shell", ["/bin/sh", "bash"])
def test_shell_hook_runs_same_command_in_same_shell(taps, shell):
    command = """echo "$0" 'it'"'"'s' $WORD ${BASH_VERSION:+bash} | tr a-z A-Z # a comment\ncat; exit 2"""
    options = {"stdin": b"{}", "env": {"PATH": os.defpath, "WORD": "two  words"}}
    assert run_command([shell, "-c", taps.wrap_shell_hook("a 'name'", command)], **options) == run_command(
        [shell, "-c", command], **options
    )
    assert read_recorded_process(taps).start.name == "a 'name'"


@pytest.mark.parametrize(
    "locale", [{}, {"LANG": "C"}, {"LC_ALL": "C"}, {"LC_CTYPE": "C.UTF-8"}, {"LC_CTYPE": "C"}, {"LANG": "xx_XX"}]
)
def test_environment_is_unchanged(taps, locale):
    env = {"PATH": os.defpath, "PYTHONHOME": "/nowhere", "ODD": "a=b\n\udcff", **locale}
    assert sorted(run_command(taps.wrap_exec_hook("name", ["env"]), env=env)[1].split()) == sorted(
        run_command(["env"], env=env)[1].split()
    )


@pytest.mark.parametrize("name", ["PIPE", "XFSZ", "INT", "TERM", "HUP", "KILL", "SEGV"])
def test_addon_killed_by_signal_has_same_result_as_without_tap(taps, tmp_path, name):
    argv = ["sh", "-c", f"ulimit -c 0; echo before; kill -{name} $$; echo after"]
    untapped_result = run_command(argv, cwd=tmp_path)
    assert run_command(taps.wrap_exec_hook("name", argv), cwd=tmp_path) == untapped_result
    assert read_recorded_process(taps).exit.exit_code == untapped_result[0]


def test_ignored_signal_stays_ignored(taps):
    tapped_argv = taps.wrap_exec_hook("name", ["sh", "-c", "kill -INT $$; kill -HUP $$; echo alive"])
    assert run_command(["sh", "-c", 'trap "" INT HUP; exec "$@"', "sh", *tapped_argv]) == (0, b"alive\n", b"")


PRINT_SIGNALS_PROGRAM = """
import os, signal
for number in signal.SIGINT, signal.SIGTERM:
    signal.signal(number, lambda number, _: os.write(1, b"%d\\n" % number))
signal.signal(signal.SIGUSR1, lambda *_: os._exit(7))
os.write(1, b"ready\\n")
os.read(0, 1)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_is_delivered_once(taps, send):
    with start_process(taps.wrap_stdio_server("name", [*PYTHON, PRINT_SIGNALS_PROGRAM])) as process:
        assert process.stdout.readline() == b"ready\n"
        for signal_number in signal.SIGINT, signal.SIGTERM:
            send(process.pid, signal_number)
            assert process.stdout.readline() == b"%d\n" % signal_number
        time.sleep(0.1)
        process.send_signal(signal.SIGUSR1)
        assert (process.stdout.read(), process.wait()) == (b"", 7)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_killed_hook_exits_and_partial_output_is_recorded(taps, send):
    with start_process(taps.wrap_exec_hook("name", ["sh", "-c", "printf half-a-line; exec sleep 600"])) as process:
        assert process.stdout.read(100) == b"half-a-line"
        (file,) = taps.spool_directory.iterdir()
        wait_until(lambda: file.read_bytes().count(b"half-a-line") == 2)
        send(process.pid, signal.SIGKILL)
        assert (process.communicate(timeout=30)[0], process.returncode) == (b"", -signal.SIGKILL)
    hook = read_recorded_process(taps)
    assert (get_stream_bytes(hook, "stdout"), hook.exit.exit_code, hook.exit.duration_ms) == (
        b"half-a-line",
        None,
        None,
    )


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_signal_during_startup_terminates_addon(taps, send, signal_number):
    for delay in None, 0, 0.0005, 0.001, 0.002, 0.004:
        initial_file_count = len(os.listdir(taps.spool_directory))
        with start_process(taps.wrap_exec_hook("name", ["sleep", "600"])) as process:
            while delay is not None and len(os.listdir(taps.spool_directory)) == initial_file_count:
                time.sleep(0.0002)
            time.sleep(delay or 0)
            send(process.pid, signal_number)
            assert (process.communicate(timeout=30), process.returncode) == ((b"", b""), -signal_number)


SIGNAL_BEFORE_SPAWN_PROGRAM = """
import os, runpy, signal, sys, posix
spawn = posix.posix_spawnp
posix.posix_spawnp = lambda *args, **options: os.killpg(0, signal.SIGTERM) or spawn(*args, **options)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def test_group_signal_immediately_before_spawn_terminates_addon(taps):
    tap_arguments = [tap.__file__, taps.spool_directory, "hook", "name", "sleep", "600"]
    with start_process([*PYTHON, SIGNAL_BEFORE_SPAWN_PROGRAM, *tap_arguments]) as process:
        assert process.wait(10) == -signal.SIGTERM


def test_unread_hook_input_is_recorded(taps):
    data = b"x" * 1_000_000
    assert run_command(taps.wrap_exec_hook("name", ["true"]), data) == (0, b"", b"")
    reader = SpoolReader(taps.spool_directory)
    events = []
    wait_until(lambda: events.extend(reader.read_new_events()) or not any(taps.spool_directory.iterdir()))
    assert get_stream_bytes(*group_processes(events), "stdin") == data


def test_hook_exits_while_background_child_keeps_stdout_open(taps, tmp_path):
    os.mkfifo(fifo_path := tmp_path / "gate")
    with start_process(
        taps.wrap_exec_hook("name", ["sh", "-c", 'echo early; cat "$0" & exit 3', str(fifo_path)])
    ) as process:
        assert process.wait(30) == 3
        assert process.stdout.readline() == b"early\n"
        fifo_path.write_bytes(b"late\n")
        assert process.stdout.read() == b"late\n"
    hook = read_recorded_process(taps)
    assert (get_stream_bytes(hook, "stdout"), hook.exit.exit_code) == (b"early\nlate\n", 3)


@FOR_HOOK_AND_SERVER
def test_exit_does_not_wait_for_stdin_to_close(taps, wrap_method):
    with start_process(getattr(taps, wrap_method)("name", ["echo", "done"])) as process:
        assert (process.wait(30), process.stdout.read(), process.stderr.read()) == (0, b"done\n", b"")


def test_server_receives_sigpipe_when_client_closes_stdout(taps):
    with start_process(taps.wrap_stdio_server("name", ["yes"])) as process:
        process.stdout.close()
        assert process.wait(30) == -signal.SIGPIPE


def test_server_blocked_on_stdout_can_be_terminated(taps):
    with start_process(taps.wrap_stdio_server("name", ["yes"])) as process:
        process.stdout.read(1)
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM


def test_large_line_is_one_event(taps):
    line = b"x" * 20_000_000 + b"\n"
    assert run_command(taps.wrap_stdio_server("name", ["cat"]), line)[1] == line
    assert [event.data for event in read_recorded_process(taps).traffic] == [line, line]


@pytest.mark.parametrize(("program", "expected_code", "cause"), [("absent", 127, "No such file"), ("/", 126, "denied")])
def test_spawn_failure_has_shell_exit_code(taps, program, expected_code, cause):
    exit_code, _, stderr = run_command(taps.wrap_stdio_server("name", [program]), env={"PATH": os.defpath})
    status = read_recorded_process(taps).exit
    assert (exit_code, status.exit_code, status.duration_ms) == (expected_code, None, None)
    assert cause in status.error
    assert stderr.decode() == status.error + "\n"


def test_script_without_shebang_runs(taps, tmp_path):
    (script := tmp_path / "script").write_text('echo "$1"')
    script.chmod(0o755)
    assert run_command(taps.wrap_exec_hook("name", [str(script), "word"])) == (0, b"word\n", b"")


def test_hook_duration_excludes_wait_for_client(taps):
    with start_process(
        taps.wrap_exec_hook("name", [*PYTHON, "import time; time.sleep(0.05); print('x' * 100_000)"])
    ) as process:
        reader = SpoolReader(taps.spool_directory)
        events = []
        wait_until(lambda: events.extend(reader.read_new_events()) or any(event.kind == "exit" for event in events))
        assert len(process.stdout.read()) == 100_001
    (hook,) = group_processes(events)
    exit_time = next(event.time for event in events if event.kind == "exit")
    assert 50 <= hook.exit.duration_ms < (exit_time - hook.start_event.time) / 1000


def test_peak_memory_is_that_of_addon_or_unknown(taps):
    run_command(taps.wrap_exec_hook("name", [*PYTHON, "b'x' * 100_000_000"]))
    assert 100e6 < read_recorded_process(taps).exit.peak_memory_bytes < 150e6
    run_command(taps.wrap_exec_hook("name", ["true"]))
    assert (read_recorded_process(taps).exit.peak_memory_bytes or 0) < 5e6


def test_no_process_outlives_hook(taps):
    with start_process(taps.wrap_exec_hook("name", ["sh", "-c", "echo ready; exec cat"])) as process:
        process.stdout.readline()
        children = psutil.Process(process.pid).children(recursive=True)
        process.communicate()
        assert len(children) == 2
        assert not any(child.is_running() for child in children)


def test_tap_imports_only_c_modules(taps):
    python, *arguments = taps.wrap_exec_hook("name", ["true"])

    def get_imported_modules(*arguments):
        return {
            line.split()[-1] for line in run_command([python, "-X", "importtime", *arguments])[2].decode().splitlines()
        }

    assert get_imported_modules(*arguments) - get_imported_modules("-I", "-S", "-c", "") <= {
        "errno",
        "select",
        "resource",
    }


def test_overhead_is_measured_once():
    assert measure_tap_overhead_ms().keys() == {"hook", "mcp"}
    assert measure_tap_overhead_ms() == measure_tap_overhead_ms()
