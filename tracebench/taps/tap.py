"""Runs a hook or a stdio server, and copies its three streams to a spool file.

    python -I -S tap.py SPOOL_DIRECTORY hook|server NAME COMMAND...

There are three processes, all in the client's process group:

- The supervisor is the client's child. It receives signals, and exits with the add-on's exit status.
- The copier is forked from the supervisor. It starts the add-on and copies the streams, and it outlives the other two
  while a background child of the add-on keeps a stream open.
- The add-on runs COMMAND.

Imports add to the latency of every hook call, so only C modules are used: `os` alone would add a tenth to startup.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import errno
import posix
import resource
import sys
import time
from select import select

# A frame is 1 byte of kind, 8 bytes of microseconds, 4 bytes of length, and the payload. An empty payload is EOF.
STDIN, STDOUT, STDERR, START, EXIT, FAILURE = range(6)
HEADER_BYTES = 13

# The model proxy attributes requests by this variable, which a daemon of the add-on inherits too.
_CALLER_VARIABLE = b"TRACEBENCH_CALLER"
_CHUNK_BYTES = 1 << 16
_MAX_CHUNKS_PER_PIPE = 16
_FORWARDED_SIGNALS = set(range(1, 32)) - {_signal.SIGKILL, _signal.SIGSTOP, _signal.SIGCHLD}
_SIGNALS_IGNORED_BY_PYTHON = _signal.SIGPIPE, _signal.SIGXFSZ


class SpoolWriter:
    """Writes the frames of one process or connection to a new file in `directory`.

    Each frame is a single append, so threads and processes may share a writer.
    """

    def __init__(self, directory: str, role: str, name: str, command: list[str]) -> None:
        path = f"{directory}/{posix.urandom(6).hex()}"
        self.fd = posix.open(path, posix.O_WRONLY | posix.O_CREAT | posix.O_EXCL | posix.O_APPEND, 0o600)
        self.caller = f"{role}:{name}".encode(errors="surrogateescape")
        self.write_frame(START, "\0".join([role, name, *command]).encode(errors="surrogateescape"))

    def write_frame(self, kind: int, payload: bytes, time_ns: int = 0) -> None:
        """Append a frame with the monotonic time `time_ns`, or the current time if that is 0."""
        microseconds = (time_ns or time.monotonic_ns()) // 1000
        header = kind << 96 | microseconds << 32 | len(payload)
        try:  # noqa: SIM105
            posix.write(self.fd, header.to_bytes(HEADER_BYTES) + payload)
        except OSError:
            pass  # A full disk must not break the add-on's streams.

    def write_exit(self, exit_code: int, duration_ns: int, peak_memory_bytes: int = 0) -> None:
        self.write_frame(EXIT, b"%d %d %d" % (exit_code, duration_ns, peak_memory_bytes))


class _StreamPump:
    """Copies `source_fd` to `target_fd` and `spool` in its own thread, so that a full pipe blocks no other stream.

    `exit_fd` becomes readable when the add-on exits. With `record_unread`, recording continues after the reader of
    `target_fd` has closed it. The lock `drained` is released once all data written before the exit is copied, and
    `finished` at the end of the stream.
    """

    def __init__(
        self, spool: SpoolWriter, kind: int, source_fd: int, target_fd: int, exit_fd: int, record_unread: bool = False
    ) -> None:
        self._spool = spool
        self._kind = kind
        self._source_fd = source_fd
        self._target_fd = target_fd
        self._record_unread = record_unread
        self.is_open = True
        self.drained = _thread.allocate_lock()
        self.drained.acquire()
        self.finished = _thread.allocate_lock()
        self.finished.acquire()
        _thread.start_new_thread(self._copy_stream, (exit_fd,))

    def _copy_stream(self, exit_fd: int) -> None:
        while self.is_open and exit_fd not in select((self._source_fd, exit_fd), (), ())[0]:
            self._copy_chunk()
        # The add-on has exited, so all of its output is in the pipe. Any later data is from a background child.
        for _ in range(_MAX_CHUNKS_PER_PIPE + 1):
            if not (self.is_open and select((self._source_fd,), (), (), 0)[0]):
                break
            self._copy_chunk()
        self.drained.release()
        while self.is_open:
            select((self._source_fd,), (), ())
            self._copy_chunk()
        self.finished.release()

    def _copy_chunk(self) -> None:
        try:
            data = posix.read(self._source_fd, _CHUNK_BYTES)
        except OSError:  # The source is a socket that the client reset.
            data = b""
        read_time_ns = time.monotonic_ns()
        is_delivered = _write_all(self._target_fd, data)
        if data:
            self._spool.write_frame(self._kind, data, read_time_ns)
        if not data or not (is_delivered or self._record_unread):
            self._spool.write_frame(self._kind, b"")
            posix.close(self._source_fd)
            posix.close(self._target_fd)
            self.is_open = False


def _write_all(fd: int, data: bytes) -> bool:
    """Write all of `data` to `fd`. Return False if the reader has closed it."""
    while data:
        try:
            data = data[posix.write(fd, data) :]
        except BlockingIOError:
            select((), (fd,), ())
        except OSError:
            return False
    return True


def _read_proc_file(name: str) -> bytes:
    fd = posix.open(f"/proc/self/{name}", posix.O_RDONLY)
    data = b"".join(iter(lambda: posix.read(fd, _CHUNK_BYTES), b""))
    posix.close(fd)
    return data


def _get_original_environment() -> dict[bytes, bytes]:
    """Return the environment that the client passed.

    In the C locale, Python sets LC_CTYPE at startup. The original value can be recovered only on Linux.
    """
    environment = dict(posix.environ)
    if sys.platform == "linux" and environment.pop(b"LC_CTYPE", None) is not None:
        entries = (entry.partition(b"=") for entry in _read_proc_file("environ").split(b"\0"))
        environment.update((name, value) for name, _, value in entries if name == b"LC_CTYPE")
    return environment


def _get_peak_memory_bytes(max_rss: int) -> int:
    """Return the add-on's peak memory from its `ru_maxrss` value `max_rss`, or 0 if it is unknown.

    On Linux a child's value starts at its parent's, so it is valid only if it exceeds that of this process.
    """
    if sys.platform != "linux":
        return max_rss
    parent_fields = _read_proc_file("status").partition(b"VmHWM:")[2].split()
    return max_rss * 1024 if parent_fields and max_rss > int(parent_fields[0]) + 1024 else 0


def _spawn_addon(command: list[str], environment: dict[bytes, bytes], stdio_fds: list[int], mask: set[int]) -> int:
    """Start `command` with the signal mask `mask`, and return its pid."""
    actions = [(posix.POSIX_SPAWN_DUP2, fd, target_fd) for target_fd, fd in enumerate(stdio_fds)]
    try:
        return posix.posix_spawnp(
            command[0],
            command,
            environment,
            file_actions=actions,
            setsigmask=mask,
            setsigdef=_SIGNALS_IGNORED_BY_PYTHON,
        )
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # Like execvp, use the shell for a script with no #! line.
    return _spawn_addon(["/bin/sh", "-c", 'exec "$0" "$@"', *command], environment, stdio_fds, mask)


def _run_copier(
    spool: SpoolWriter, is_hook: bool, command: list[str], mask: set[int], signal_fd: int, status_fd: int
) -> None:
    """Run `command`, copy its streams, and forward the signals read from `signal_fd`.

    Writes the exit code to `status_fd` as two bytes, followed by a third byte if the copier must keep running.
    """
    stdin_read_fd, stdin_write_fd = posix.pipe()
    stdout_read_fd, stdout_write_fd = posix.pipe()
    stderr_read_fd, stderr_write_fd = posix.pipe()
    exit_read_fd, exit_write_fd = posix.pipe()
    # A hook's input is recorded even if the hook never reads it.
    input_pump = _StreamPump(spool, STDIN, 0, stdin_write_fd, exit_read_fd, record_unread=is_hook)
    output_pumps = [
        _StreamPump(spool, STDOUT, stdout_read_fd, 1, exit_read_fd),
        _StreamPump(spool, STDERR, stderr_read_fd, 2, exit_read_fd),
    ]
    addon_fds = [stdin_read_fd, stdout_write_fd, stderr_write_fd]
    is_supervisor_killed = False

    def report_exit(exit_code: int) -> None:
        _write_all(status_fd, exit_code.to_bytes(2, signed=True))
        posix.close(exit_write_fd)

    def wait_for_addon() -> None:
        _, status, usage = posix.wait4(addon_pid, 0)
        duration_ns = time.monotonic_ns() - start_ns
        exit_code = posix.waitstatus_to_exitcode(status)
        # No exit is recorded after SIGKILL to the supervisor, which matches SIGKILL to the whole process group.
        if not is_supervisor_killed:
            spool.write_exit(exit_code, duration_ns, _get_peak_memory_bytes(usage.ru_maxrss))
        report_exit(exit_code)

    environment = _get_original_environment()
    if b"HTTPS_PROXY" in environment:
        environment[_CALLER_VARIABLE] = spool.caller
    start_ns = time.monotonic_ns()
    try:
        addon_pid = _spawn_addon(command, environment, addon_fds, mask)
        _thread.start_new_thread(wait_for_addon, ())
    except OSError as error:
        addon_pid = 0
        message = f"{command[0]}: {error.strerror}".encode(errors="surrogateescape")
        spool.write_frame(FAILURE, message)
        _write_all(stderr_write_fd, message + b"\n")
        report_exit(127 if error.errno == errno.ENOENT else 126)
    # A group signal that is pending now may predate the add-on. Discard it, so that `_forward_signals` sends it.
    for signal_number in _signal.sigpending():
        _signal.sigwait((signal_number,))
    for fd in addon_fds:
        posix.close(fd)
    if addon_pid and not _forward_signals(signal_fd, addon_pid, exit_read_fd):
        is_supervisor_killed = True
        _send_signal(addon_pid, _signal.SIGKILL)

    for pump in output_pumps:
        pump.drained.acquire()
    input_pump.drained.acquire(timeout=0.05)
    awaited_pumps = [*output_pumps, input_pump] if is_hook else output_pumps
    open_pumps = [pump for pump in awaited_pumps if pump.is_open]
    if open_pumps:
        _write_all(status_fd, b"+")
    for pump in open_pumps:
        pump.finished.acquire()


def _forward_signals(signal_fd: int, addon_pid: int, exit_fd: int) -> bool:
    """Send each signal read from `signal_fd` to `addon_pid` until `exit_fd` is readable.

    Return False if the supervisor exits first, which only SIGKILL can cause.
    """
    while exit_fd not in select((signal_fd, exit_fd), (), ())[0]:
        if not (data := posix.read(signal_fd, 1)):
            return False
        signal_number = data[0]
        if signal_number not in _signal.sigpending():
            time.sleep(0.005)  # The kernel signals the members of a process group one at a time.
        # A signal that is also pending here was sent to the process group, so the add-on has already received it.
        if signal_number in _signal.sigpending():
            _signal.sigwait((signal_number,))
        else:
            _send_signal(addon_pid, signal_number)
    return True


def _send_signal(pid: int, signal_number: int) -> None:
    try:  # noqa: SIM105
        posix.kill(pid, signal_number)
    except OSError:
        pass  # The process has just exited.


def _run_supervisor(copier_pid: int, signal_fd: int, status_fd: int) -> int:
    """Write each received signal to `signal_fd`, and return the add-on's exit code once its output is copied."""
    received_signals: list[int] = []
    posix.set_blocking(signal_fd, False)
    _signal.set_wakeup_fd(signal_fd, warn_on_full_buffer=False)
    for signal_number in _FORWARDED_SIGNALS:
        _signal.signal(signal_number, lambda number, _: received_signals.append(number))
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, _FORWARDED_SIGNALS)
    encoded_exit_code = posix.read(status_fd, 2)
    # After a signal, stop waiting for the output to be copied: the client may no longer be reading it.
    while not (is_drained := select((status_fd,), (), (), 0.25)[0]) and not received_signals:
        pass
    if is_drained and not posix.read(status_fd, 1):
        posix.waitpid(copier_pid, 0)
    return int.from_bytes(encoded_exit_code, signed=True) if encoded_exit_code else -_signal.SIGKILL


def main(spool_directory: str, role: str, name: str, *command: str) -> None:
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _FORWARDED_SIGNALS)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)  # If SIGCHLD is ignored, wait4 cannot return an exit status.
    spool = SpoolWriter(spool_directory, role, name, list(command))
    signal_read_fd, signal_write_fd = posix.pipe()
    status_read_fd, status_write_fd = posix.pipe()
    copier_pid = posix.fork()
    if copier_pid == 0:
        posix.close(signal_write_fd)
        _run_copier(spool, role == "hook", list(command), mask, signal_read_fd, status_write_fd)
        posix._exit(0)
    for fd in 0, 1, 2, status_write_fd:
        posix.close(fd)
    exit_code = _run_supervisor(copier_pid, signal_write_fd, status_read_fd)
    if exit_code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -exit_code != _signal.SIGKILL:
            _signal.signal(-exit_code, _signal.SIG_DFL)
        _signal.raise_signal(-exit_code)
    posix._exit(exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
