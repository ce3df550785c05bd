"""Starts the processes of a run, and records their standard streams without ever blocking on them."""

import io
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, Self, cast

from msgspec.structs import replace

from tracebench.log.chain import MAX_LINE_BYTES
from tracebench.log.events import Event, Source, get_timestamp
from tracebench.log.processes import Process
from tracebench.log.records import Exit, Start
from tracebench.runtime.masking import DeltaMasker
from tracebench.runtime.process_tree import CALLER_VARIABLE, MARKER_VARIABLE, SIGTERM_GRACE_SECONDS, ProcessTree
from tracebench.runtime.recorder import EventRecorder
from tracebench.runtime.sandbox import Sandbox, SandboxedProcess

COMMAND_TIMEOUT_SECONDS = 1800
"""The timeout of a bench command that does not specify one."""
MAX_TAIL_LENGTH = 300
_AGENT_ROLES = ("client", "validator")  # A validator runs the agent's code.
_POLL_SECONDS = 0.05
_CHUNK_BYTES = 1 << 20
_DRAIN_TIMEOUT_SECONDS = 0.5


class ProcessCommand(NamedTuple):
    """The arguments with which a process is spawned."""

    argv: list[str]
    cwd: Path
    env: dict[str, str]


class ProcessLauncher:
    """The only way to start a process of a run. Leaving `with` terminates its processes and their descendants."""

    def __init__(self, run_directory: Path, recorder: EventRecorder, sandbox: Sandbox | None = None) -> None:
        self.recorder = recorder
        self.sandbox = sandbox
        self.process_tree = ProcessTree(run_directory)
        self._run_directory = run_directory

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process_tree.terminate()

    def create_child(self, recorder: EventRecorder | None = None) -> ProcessLauncher:
        """Return a launcher for the same run with a separate process tree, and optionally another `recorder`."""
        return ProcessLauncher(self._run_directory, recorder or self.recorder, self.sandbox)

    def translate_paths(self, text: str | Path) -> str:
        """Return `text` with the paths of the run's files as its processes see them."""
        return self.sandbox.translate_paths(text) if self.sandbox else str(text)

    def get_host_path(self, path: str | Path) -> Path:
        """Return the path at which this process finds the file that the run's processes have at `path`."""
        return self.sandbox.get_host_path(path) if self.sandbox else Path(path)

    def terminate_run_processes(self) -> None:
        """Terminate this launcher's processes and, in a sandbox, also those that escaped every process tree."""
        self.process_tree.terminate()
        if self.sandbox:
            self.sandbox.kill_processes()

    def prepare_command(self, argv: Sequence[str], cwd: Path, env: Mapping[str, str]) -> ProcessCommand:
        """Return the command that runs `argv` as a process of this run.

        Call this directly only for a library that spawns the process itself.
        """
        command = self._translate_command(argv, cwd, env)
        return (
            ProcessCommand(self.sandbox.wrap_command(command.argv), Path("/"), command.env) if self.sandbox else command
        )

    def _translate_command(self, argv: Sequence[str], cwd: Path, env: Mapping[str, str]) -> ProcessCommand:
        translated_env = {name: self.translate_paths(value) for name, value in {**env, "PWD": str(cwd)}.items()}
        translated_env[MARKER_VARIABLE] = self.process_tree.marker
        return ProcessCommand(list(map(self.translate_paths, argv)), Path(translated_env["PWD"]), translated_env)

    def start_process(
        self,
        start: Start,
        argv: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        on_output: Callable[[Event], object] = lambda event: None,
    ) -> RecordedProcess:
        """Record `start` and spawn `argv`. `on_output` receives each line of stdout and stderr, unmasked."""
        start = replace(start, command=list(map(self.translate_paths, start.command)))
        return RecordedProcess(self, start, self._translate_command(argv, cwd, env), on_output)

    def run_command(
        self,
        start: Start,
        argv: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        *,
        stdin: str = "",
        timeout_seconds: float = COMMAND_TIMEOUT_SECONDS,
    ) -> Process:
        """Run `argv` until it exits or `timeout_seconds` elapse, and return its masked events."""
        self.recorder.raise_if_aborted()
        deadline = time.monotonic() + timeout_seconds
        with self.start_process(start, argv, cwd, env) as child:
            child.write_stdin(os.fsencode(stdin), close=True)
            while child.is_running and not child.timed_out:
                child.poll_pipes()
                self.recorder.raise_if_aborted()
                child.timed_out = child.is_running and time.monotonic() > deadline
        return child.process


class RecordedProcess:
    """A process from `ProcessLauncher.start_process`.

    Leaving `with` terminates its process group if it is still running, and records its exit. Other descendants run
    until the launcher's process tree is terminated.
    """

    def __init__(
        self, launcher: ProcessLauncher, start: Start, command: ProcessCommand, on_output: Callable[[Event], object]
    ) -> None:
        self._recorder = launcher.recorder
        self._process_tree = launcher.process_tree
        self._sandbox = launcher.sandbox
        self._on_output = on_output
        self._source: Source = "client" if start.role == "client" else "harness"
        self._origin = self._recorder.allocate_origin(start.role)
        caller = f"{start.role}:{self._origin if start.role == 'client' else start.name}"
        self._delta_masker = DeltaMasker(self._recorder.masker)
        self._pending_stdin = memoryview(b"")
        self._close_stdin_when_written = False
        self._selector = selectors.DefaultSelector()
        self.process = Process(self._recorder.write_record(start, self._source, self._origin), start)
        self.exit_time: int | None = None
        self.timed_out = False
        stdout_read_fd, stdout_write_fd = os.pipe()
        self._stdout, self._stdout_writer = os.fdopen(stdout_read_fd, "rb", 0), os.fdopen(stdout_write_fd, "wb", 0)
        try:
            self._popen = self._spawn_process(command._replace(env=command.env | {CALLER_VARIABLE: caller}))
        except OSError as error:
            self._set_start_error(f"{error.filename or command.argv[0]}: {error.strerror}")
        except ValueError as error:
            self._set_start_error(str(error))
        else:
            self._process_tree.add_session_leader(self._popen.pid)
            self._register_pipes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.exit.error is None:
            self._terminate_group()
            self._drain_pipes()
        self._selector.close()
        self._store_events(self._delta_masker.flush_lines())
        self.process.exit.timed_out = self.timed_out
        self._recorder.write_record(self.process.exit, self._source, self._origin, self.exit_time)

    @property
    def is_running(self) -> bool:
        return self.exit_time is None

    def write_stdin(self, data: bytes, *, close: bool = False) -> None:
        """Record `data` and queue it for stdin. With `close`, stdin is closed once everything is written."""
        if self.process.exit.error is not None or self._stdin.closed:
            return
        if self._sandbox:
            data = os.fsencode(self._sandbox.translate_paths(os.fsdecode(data)))
        for line in io.BytesIO(data):
            self._record_line("stdin", line)
        if not self._pending_stdin:
            self._selector.register(self._stdin, selectors.EVENT_WRITE, ("stdin", bytearray()))
        self._pending_stdin = memoryview(bytes(self._pending_stdin) + data)
        self._close_stdin_when_written = close
        self._flush_stdin()

    def poll_pipes(self, timeout_seconds: float = _POLL_SECONDS) -> bool:
        """Wait up to `timeout_seconds` for a pipe, transfer the available data, and return whether any was ready."""
        ready = self._selector.select(timeout_seconds)
        if not self._stdout_writer.closed:
            # Node.js makes a pipe non-blocking, and at exit drops what the pipe did not take. The flag is shared.
            os.set_blocking(self._stdout_writer.fileno(), True)
        for key, _ in ready:
            stream, line_buffer = key.data
            if stream == "stdin":
                self._flush_stdin()
            elif chunk := os.read(key.fd, _CHUNK_BYTES):
                for fragment in io.BytesIO(chunk):
                    line_buffer += fragment
                    if fragment.endswith(b"\n") or len(line_buffer) > MAX_LINE_BYTES:
                        self._flush_line(stream, line_buffer)
            else:
                self._flush_line(stream, line_buffer)
                cast(IO[bytes], self._selector.unregister(key.fileobj).fileobj).close()
        return bool(ready)

    def _spawn_process(self, command: ProcessCommand) -> subprocess.Popen[bytes] | SandboxedProcess:
        if self._sandbox:
            is_agent = self.process.start.role in _AGENT_ROLES
            return self._sandbox.start_process(*command, self._stdout_writer, is_agent=is_agent)
        return subprocess.Popen(
            command.argv,
            cwd=command.cwd,
            env=command.env,
            stdin=subprocess.PIPE,
            stdout=self._stdout_writer,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def _set_start_error(self, message: str) -> None:
        self._stdout.close()
        self._stdout_writer.close()
        self.process.exit = Exit(error=self._recorder.masker.mask_text(message))
        self.exit_time = get_timestamp()

    def _register_pipes(self) -> None:
        self._stdin = cast(IO[bytes], self._popen.stdin)
        os.set_blocking(self._stdin.fileno(), False)
        for stream, pipe in (("stdout", self._stdout), ("stderr", cast(IO[bytes], self._popen.stderr))):
            self._selector.register(pipe, selectors.EVENT_READ, (stream, bytearray()))
        # This pipe is closed when the process exits, which wakes up `poll_pipes`.
        read_fd, write_fd = os.pipe()
        self._selector.register(os.fdopen(read_fd, "rb", 0), selectors.EVENT_READ, ("exit", bytearray()))
        threading.Thread(target=self._wait_for_exit, args=(time.monotonic(), write_fd), daemon=True).start()

    def _flush_stdin(self) -> None:
        try:
            written_bytes = os.write(self._stdin.fileno(), self._pending_stdin)
        except BlockingIOError:
            return
        except BrokenPipeError:
            written_bytes = len(self._pending_stdin)
        self._pending_stdin = self._pending_stdin[written_bytes:]
        if not self._pending_stdin:
            self._selector.unregister(self._stdin)
            if self._close_stdin_when_written:
                self._stdin.close()

    def _flush_line(self, stream: str, line_buffer: bytearray) -> None:
        if line := bytes(line_buffer):
            line_buffer.clear()
            self._on_output(self._record_line(stream, line))

    def _record_line(self, stream: str, line: bytes) -> Event:
        recorder = self._recorder
        event = Event(get_timestamp(), self._source, stream, line, recorder.phase, recorder.turn, self._origin)
        if self._source == "client" and stream == "stdout":
            self._store_events(self._delta_masker(event))
        else:
            self._store_events([event])
        return event

    def _store_events(self, events: list[Event]) -> None:
        self.process.traffic += map(self._recorder, events)

    def _wait_for_exit(self, start_time: float, wakeup_fd: int) -> None:
        self.process.exit.exit_code = self._popen.wait()
        self.process.exit.duration_ms = round((time.monotonic() - start_time) * 1000, 3)
        self.exit_time = get_timestamp()
        os.close(wakeup_fd)

    def _terminate_group(self) -> None:
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            if self.is_running:
                # A child in another session can be identified by its parent pid only while the parent is alive.
                self._process_tree.list_processes()
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._popen.pid, signal_number)
            deadline = time.monotonic() + SIGTERM_GRACE_SECONDS
            while self.is_running and time.monotonic() < deadline:
                self.poll_pipes()

    def _drain_pipes(self) -> None:
        """Read the remaining output. A descendant may keep the pipes open or full, so this does not wait for EOF."""
        self._stdout_writer.close()
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        while self.poll_pipes(0) and time.monotonic() < deadline:
            pass
        self._stdin.close()
        for key in self._selector.get_map().values():
            stream, line_buffer = key.data
            if stream != "stdin":
                self._flush_line(stream, line_buffer)
                threading.Thread(target=_discard_output, args=(key.fileobj,), daemon=True).start()
        self._process_tree.list_processes()


def describe_failure(process: Process) -> str | None:
    """Return the exit status and output tail of `process`, or None if it exited 0 before its timeout."""
    status = process.exit.describe()
    if status is None and process.exit.exit_code == 0:
        return None
    status = status or "did not exit"
    output = process.get_text("stderr").strip() or process.get_text("stdout")
    output_tail = " ".join(output.split())[-MAX_TAIL_LENGTH:]
    return f"{status}: {output_tail}" if output_tail else status


def _discard_output(pipe: IO[bytes]) -> None:
    """Read `pipe` until EOF. Closing it instead would kill an installer's daemon with SIGPIPE."""
    with pipe:
        while pipe.read(_CHUNK_BYTES):
            pass
