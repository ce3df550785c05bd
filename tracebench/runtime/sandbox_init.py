"""Process 1 of a sandbox, which starts every other process in it, and the stub that asks it to.

    python -I -S sandbox_init.py serve LISTENER_FD NAME=VALUE
    python -I -S sandbox_init.py run|broker DIRECTORY COMMAND...

`serve` exits at the end of its stdin, and the kernel then kills the sandbox's processes. `run` stands in for COMMAND:
it passes on its streams, environment, working directory and signals, and exits with the same status. With `broker`,
COMMAND also receives NAME=VALUE. DIRECTORY contains the socket.

Imports add to the latency of every run and hook call, so only C modules are used.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import marshal
import posix
import sys
from select import select

SOCKET_NAME = "socket"
# The first byte of a request.
SPAWN, SIGNAL, CREATE_SOCKET, KILL_ALL, PING = range(5)
MAX_MESSAGE_BYTES = 1 << 16

_FD_BYTES = 4
_MS_BIND = 0x1000
_CATCHABLE_SIGNALS = set(range(1, 32)) - {_signal.SIGKILL, _signal.SIGSTOP}

type BindMounts = list[tuple[bytes, bytes]]


def connect_socket(directory: str) -> _socket.socket:
    """Return a connection to the socket in `directory`, whose path may exceed the 108 bytes of a socket address."""
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    directory_fd = posix.open(directory, posix.O_PATH)
    try:
        connection.connect(f"/proc/self/fd/{directory_fd}/{SOCKET_NAME}")
    except OSError:
        connection.close()
        raise
    finally:
        posix.close(directory_fd)
    return connection


def send_message(connection: _socket.socket, data: bytes, *fds: int) -> None:
    encoded_fds = b"".join(fd.to_bytes(_FD_BYTES, sys.byteorder) for fd in fds)
    connection.sendmsg([data], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, encoded_fds)] if fds else [])


def receive_message(connection: _socket.socket) -> tuple[bytes, list[int]]:
    """Return the next message, or b"" at EOF, and the integers attached to it: descriptors, or pid, uid and gid."""
    try:
        data, ancillary, _, _ = connection.recvmsg(MAX_MESSAGE_BYTES, 256, _socket.MSG_CMSG_CLOEXEC)
    except ConnectionError:
        return b"", []
    encoded = b"".join(item[2] for item in ancillary)
    offsets = range(0, len(encoded), _FD_BYTES)
    return data, [int.from_bytes(encoded[offset : offset + _FD_BYTES], sys.byteorder) for offset in offsets]


def request_process(
    connection: _socket.socket,
    argv: list[bytes],
    cwd: bytes,
    env: dict[bytes, bytes],
    stdio_fds: list[int],
    bind_mounts: BindMounts,
    is_brokered: bool = False,
) -> list[int]:
    """Start `argv` in a new session, and return its credentials if `connection` has SO_PASSCRED. Raises OSError.

    Only this process sees `bind_mounts`, which are (source, target) pairs. Closing `connection` kills its group.
    """
    read_fd, write_fd = posix.pipe()  # A command line may exceed the size limit of a message.
    with open(write_fd, "wb") as request_pipe:
        with open(read_fd, "rb"):
            send_message(connection, bytes([SPAWN]), read_fd, *stdio_fds)
        request_pipe.write(marshal.dumps((argv, cwd, env, bind_mounts, is_brokered)))
    _, credentials = receive_message(connection)
    reply, _ = receive_message(connection)
    if not reply:
        raise OSError(errno.ESRCH, "the sandbox has exited")
    if error_args := marshal.loads(reply):
        raise OSError(*error_args)
    return credentials


def receive_exit_code(connection: _socket.socket) -> int:
    """Wait for the process that `connection` started. Return its exit code, which is negative for a signal."""
    data, _ = receive_message(connection)
    return int(data or -_signal.SIGKILL)


def _write_file(path: str, text: str) -> None:
    fd = posix.open(path, posix.O_WRONLY)
    posix.write(fd, text.encode())
    posix.close(fd)


def _apply_bind_mounts(bind_mounts: BindMounts) -> None:
    """Enter a mount namespace with `bind_mounts`. The capability to undo them is lost at exec, as the uid is not 0."""
    import _ctypes

    class Function(_ctypes.CFuncPtr):
        _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO

    mount = Function(_ctypes.dlsym(_ctypes.dlopen(None), "mount"))  # type: ignore[arg-type]
    uid, gid = posix.getuid(), posix.getgid()
    posix.unshare(posix.CLONE_NEWUSER | posix.CLONE_NEWNS)
    _write_file("/proc/self/setgroups", "deny")
    _write_file("/proc/self/uid_map", f"{uid} {uid} 1")
    _write_file("/proc/self/gid_map", f"{gid} {gid} 1")
    for source, target in bind_mounts:
        if mount(source, target, None, _MS_BIND, None) and (code := _ctypes.get_errno()) != errno.ENOENT:
            raise OSError(code, posix.strerror(code), target)


def _exec_command(argv: list[bytes], env: dict[bytes, bytes]) -> None:
    """Like `os.execvpe`."""
    directories = [b""] if b"/" in argv[0] else [(entry or b".") + b"/" for entry in env.get(b"PATH", b"").split(b":")]
    code = errno.ENOENT
    for directory in directories:
        try:
            posix.execve(directory + argv[0], argv, env)
        except OSError as error:
            if code == errno.ENOENT and error.errno != errno.ENOTDIR:
                code = error.errno or code
    raise OSError(code, posix.strerror(code), argv[0])


def _spawn_process(connection: _socket.socket, fds: list[int], broker_env: dict[bytes, bytes]) -> int:
    """Serve one `request_process` call, whose descriptors are `fds`, and return the pid."""
    error_read_fd, error_write_fd = posix.pipe()
    pid = posix.fork()
    if pid == 0:
        try:
            posix.setsid()
            connection.send(b"pid")  # The kernel attaches this process's pid, as the receiver's namespace numbers it.
            request_fd, *stdio_fds = fds
            with open(request_fd, "rb") as request_pipe:
                argv, cwd, env, bind_mounts, is_brokered = marshal.loads(request_pipe.read())
            for target_fd, fd in enumerate(stdio_fds):
                posix.dup2(fd, target_fd)
            for signal_number in _signal.SIGPIPE, _signal.SIGXFSZ:
                _signal.signal(signal_number, _signal.SIG_DFL)
            if bind_mounts:
                _apply_bind_mounts(bind_mounts)
            posix.chdir(cwd)
            _exec_command(argv, env | broker_env if is_brokered else env)
        except OSError as error:
            filename = error.filename.decode(errors="replace") if isinstance(error.filename, bytes) else error.filename
            posix.write(error_write_fd, marshal.dumps((error.errno, error.strerror, filename)))
        except ValueError as error:
            posix.write(error_write_fd, marshal.dumps((errno.EINVAL, str(error))))
        finally:
            posix._exit(127)
    posix.close(error_write_fd)
    _send_reply(connection, posix.read(error_read_fd, MAX_MESSAGE_BYTES) or marshal.dumps(None))
    posix.close(error_read_fd)
    return pid


def _send_reply(connection: _socket.socket, data: bytes, *fds: int) -> None:
    try:  # noqa: SIM105
        send_message(connection, data, *fds)
    except OSError:
        pass  # The peer has disconnected, which the next read reports.


def _send_signal(pid: int, signal_number: int) -> None:
    try:  # noqa: SIM105
        posix.kill(pid, signal_number)
    except OSError:
        pass  # No such process remains.


class _Server:
    """A single process with no threads: no process of the sandbox can signal process 1, not even with SIGKILL."""

    def __init__(self, listener_fd: int, broker_env: dict[bytes, bytes]) -> None:
        posix.set_inheritable(listener_fd, False)
        self._listener = _socket.socket(fileno=listener_fd)
        self._broker_env = broker_env
        self._pids: dict[_socket.socket, int | None] = {}
        """For each connection, its process while that is running."""

    def serve_requests(self) -> None:
        wakeup_read_fd, wakeup_write_fd = posix.pipe2(posix.O_NONBLOCK | posix.O_CLOEXEC)
        _signal.set_wakeup_fd(wakeup_write_fd, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        fds: list[int | _socket.socket] = [0, wakeup_read_fd, self._listener]
        while 0 not in (ready := select([*fds, *self._pids], (), ())[0]):
            if wakeup_read_fd in ready:
                posix.read(wakeup_read_fd, MAX_MESSAGE_BYTES)
                self._reap_children()
            if self._listener in ready:
                self._pids[_socket.socket(fileno=self._listener._accept()[0])] = None  # type: ignore[attr-defined]
            for connection in self._pids.keys() & ready:
                self._handle_request(connection)

    def _handle_request(self, connection: _socket.socket) -> None:
        data, fds = receive_message(connection)
        pid = self._pids[connection]
        if not data:
            if pid:
                _send_signal(-pid, _signal.SIGKILL)
            del self._pids[connection]
            connection.close()
        elif data[0] == SPAWN:
            self._pids[connection] = _spawn_process(connection, fds, self._broker_env)
        elif data[0] == SIGNAL and pid:
            _send_signal(-pid, data[-1])
        elif data[0] == CREATE_SOCKET:
            created_socket = _socket.socket(data[-1])
            _send_reply(connection, data, created_socket.fileno())
            created_socket.close()
        elif data[0] == KILL_ALL:
            _send_signal(-1, _signal.SIGKILL)
            _send_reply(connection, data)
        elif data[0] == PING:
            _send_reply(connection, data)
        for fd in fds:
            posix.close(fd)

    def _reap_children(self) -> None:
        try:
            while (result := posix.waitpid(-1, posix.WNOHANG))[0]:
                for connection, pid in self._pids.items():
                    if pid == result[0]:
                        self._pids[connection] = None
                        _send_reply(connection, b"%d" % posix.waitstatus_to_exitcode(result[1]))
        except ChildProcessError:
            pass


def _run_stub(directory: str, command: list[str], is_brokered: bool) -> None:
    forwarded_signals = _CATCHABLE_SIGNALS - {_signal.SIGCHLD, _signal.SIGPIPE}
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, forwarded_signals)
    # In the C locale, Python sets LC_CTYPE at startup. This file has the environment from before.
    with open("/proc/self/environ", "rb") as file:
        env = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0") if entry)
    argv = [argument.encode(sys.getfilesystemencoding(), "surrogateescape") for argument in command]
    connection = connect_socket(directory)
    try:
        # Outside the sandbox, only PWD has the working directory's path inside it.
        request_process(
            connection, argv, posix.getcwdb() if is_brokered else env[b"PWD"], env, [0, 1, 2], [], is_brokered
        )
    except OSError as error:
        posix.write(2, f"{error.filename}: {error.strerror}\n".encode())
        posix._exit(127)
    for fd in 0, 1, 2:
        posix.close(fd)
    for signal_number in forwarded_signals:
        _signal.signal(signal_number, lambda number, _: _send_reply(connection, bytes([SIGNAL, number])))
    _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
    exit_code = receive_exit_code(connection)
    if exit_code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -exit_code != _signal.SIGKILL:
            _signal.signal(-exit_code, _signal.SIG_DFL)
        _signal.raise_signal(-exit_code)
    posix._exit(exit_code)


def main(mode: str, *arguments: str) -> None:
    if mode == "serve":
        name, _, value = arguments[1].encode(errors="surrogateescape").partition(b"=")
        _Server(int(arguments[0]), {name: value}).serve_requests()
        posix._exit(0)
    _run_stub(arguments[0], list(arguments[1:]), mode == "broker")


if __name__ == "__main__":
    main(*sys.argv[1:])
