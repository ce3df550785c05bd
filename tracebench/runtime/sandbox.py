"""The bubblewrap sandbox of one run: private processes, loopback and temporary files, and fixed paths.

The recorder always uses the host's path of the run directory. Text that enters the sandbox goes through
`Sandbox.translate_paths`, and a path that comes out of it through `Sandbox.get_host_path`.
"""

import os
import pwd
import shutil
import socket
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import IO, Self

from tracebench.errors import TracebenchError
from tracebench.loopback import HOST
from tracebench.runtime import sandbox_init
from tracebench.runtime.bytecode import install_script
from tracebench.runtime.mounts import MountTable
from tracebench.runtime.port_forwarding import forward_connections
from tracebench.text import format_one_line

SANDBOX_DIRECTORY = Path("/run/tracebench")
"""The path of the run directory inside every sandbox."""
HOSTNAME = "tracebench"
# As uid 0 without capabilities, the clients' own sandboxes cannot start and `tar` fails to set owners.
_ROOT_SUBSTITUTE_ID = 1000


class SandboxError(TracebenchError):
    """The sandbox could not be set up."""

    def __init__(self, cause: str) -> None:
        super().__init__(f'the sandbox failed: {cause}. To record without it, set sandbox = "off".')
        self.cause = cause


class SandboxedProcess:
    """A process in a sandbox, with the part of the `subprocess.Popen` interface that the recorder uses."""

    def __init__(
        self,
        directory: Path,
        argv: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        stdout: IO[bytes],
        masks: sandbox_init.BindMounts,
    ) -> None:
        encoded_env = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
        with ExitStack() as child_ends, ExitStack() as on_error:
            self._connection = on_error.enter_context(closing(sandbox_init.connect_socket(str(directory))))
            self._connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            stdin_fd, input_fd = os.pipe()
            error_fd, stderr_fd = os.pipe()
            self.stdin = on_error.enter_context(os.fdopen(input_fd, "wb", 0))
            self.stderr = on_error.enter_context(os.fdopen(error_fd, "rb", 0))
            stdio_fds = [stdin_fd, stdout.fileno(), stderr_fd]
            for fd in stdin_fd, stderr_fd:
                child_ends.callback(os.close, fd)
            self.pid, *_ = sandbox_init.request_process(
                self._connection, list(map(os.fsencode, argv)), bytes(cwd), encoded_env, stdio_fds, masks
            )
            on_error.pop_all()

    def wait(self) -> int:
        with closing(self._connection):
            return sandbox_init.receive_exit_code(self._connection)


class Sandbox:
    """Inside `with`, a running sandbox for `run_directory`, in which the rest of the host appears as in `mounts`.

    Commands that go through `broker_argv` receive the variable `broker_variable`, given as NAME=VALUE. It starts
    in the background: the first method that needs it waits, and raises `SandboxError` if it could not start.
    """

    def __init__(self, run_directory: Path, mounts: MountTable, *, shares_network: bool, broker_variable: str) -> None:
        self.mounts = mounts
        self.shares_network = shares_network
        self.needs_broker = False
        """Whether the add-on may need a file that is hidden from the agent."""
        self.forwarded_ports: set[int] = set()
        self.run_directory = run_directory
        self._directory = run_directory / "sandbox"
        self._broker_variable = broker_variable
        self._agent_masks: sandbox_init.BindMounts = []
        self._init_pid: int | None = None
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        self._directory.mkdir()
        self._init_argv = install_script(sandbox_init, self._directory / "init.pyc")
        self._bubblewrap = self._resources.enter_context(self._start_bubblewrap())
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def wait_until_started(self) -> int:
        """Return the host's pid of the sandbox's init process, once that serves requests."""
        if self._init_pid is None:
            try:
                self._init_pid = self._exchange_message(sandbox_init.PING, passes_credentials=True)[0]
            except OSError:
                cause = format_one_line(self._bubblewrap.communicate()[1].decode(errors="replace"), 300)
                raise SandboxError(cause) from None
        return self._init_pid

    @property
    def broker_argv(self) -> list[str]:
        """The argv prefix with which a descendant of the client starts a command outside the client's masks."""
        return [*self._init_argv, "broker", str(self._directory)]

    def wrap_command(self, argv: Sequence[str]) -> list[str]:
        """Return an argv for the host that runs `argv` in the sandbox, in the directory that PWD names."""
        return [*self._init_argv, "run", str(self._directory), *argv]

    def start_process(
        self, argv: Sequence[str], cwd: Path, env: Mapping[str, str], stdout: IO[bytes], *, is_agent: bool = False
    ) -> SandboxedProcess:
        """Start `argv`, whose paths are the sandbox's. With `is_agent`, the `hide_from_agent` paths are empty."""
        self.wait_until_started()
        return SandboxedProcess(self._directory, argv, cwd, env, stdout, self._agent_masks if is_agent else [])

    def hide_from_agent(self, paths: Iterable[Path]) -> None:
        """Replace each of the host's `paths` with an empty file or directory, for agent processes that start later."""
        for path in paths:
            mask = self.run_directory / "masks" / str(len(self._agent_masks))
            mask.parent.mkdir(exist_ok=True)
            if path.is_dir():
                mask.mkdir()
            else:
                mask.touch()
            self._agent_masks.append((os.fsencode(self.translate_paths(mask)), os.fsencode(self.translate_paths(path))))

    def translate_paths(self, text: str | Path) -> str:
        """Return `text` with each path under the run directory replaced by its path in the sandbox."""
        return str(text).replace(str(self.run_directory), str(SANDBOX_DIRECTORY))

    def get_host_path(self, path: str | Path) -> Path:
        """Return the path at which the recorder finds the file that the sandbox has at the absolute `path`."""
        path = Path(self.translate_paths(path))
        if path.is_relative_to(SANDBOX_DIRECTORY):
            return self.run_directory / path.relative_to(SANDBOX_DIRECTORY)
        return Path(f"/proc/{self.wait_until_started()}/root{path}")

    def kill_processes(self) -> None:
        """Send SIGKILL to every process in the sandbox. New ones can still be started."""
        self._exchange_message(sandbox_init.KILL_ALL)

    def create_socket(self, family: int = socket.AF_INET) -> socket.socket:
        """Return a new TCP socket in the sandbox's network."""
        self.wait_until_started()
        return socket.socket(fileno=self._exchange_message(sandbox_init.CREATE_SOCKET, family)[0])

    def create_listener(self, port: int = 0) -> socket.socket:
        """Return a socket that listens on `port` of the sandbox's loopback interface. 0 selects a free port."""
        listener = self.create_socket()
        listener.bind((HOST, port))
        listener.listen()
        return listener

    def forward_port(self, port: int) -> None:
        """Make `port` of the host's loopback interface reachable at the same port in the sandbox."""
        if not self.shares_network and port not in self.forwarded_ports:
            try:
                self._resources.enter_context(forward_connections(self.create_listener(port), port))
            except OSError as error:
                raise SandboxError(f"cannot forward port {port}: {error.strerror}") from error
            self.forwarded_ports.add(port)

    def _exchange_message(self, *request: int, passes_credentials: bool = False) -> list[int]:
        """Send `request` to the sandbox's init process, and return the integers attached to its reply."""
        with closing(sandbox_init.connect_socket(str(self._directory))) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, passes_credentials)
            connection.send(bytes(request))
            reply, integers = sandbox_init.receive_message(connection)
        if not reply:
            raise ConnectionError("the sandbox has exited")
        return integers

    def _start_bubblewrap(self) -> subprocess.Popen[bytes]:
        """Start the init process. It exits when its stdin closes, so it never outlives this process."""
        executable = shutil.which("bwrap")
        if executable is None:
            raise SandboxError("bwrap is not on PATH")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, ExitStack() as cleanup:
            directory_fd = os.open(self._directory, os.O_PATH)
            cleanup.callback(os.close, directory_fd)
            listener.bind(f"/proc/self/fd/{directory_fd}/{sandbox_init.SOCKET_NAME}")
            listener.listen()
            command = [*map(self.translate_paths, self._init_argv), "serve", str(listener.fileno())]
            return subprocess.Popen(
                [executable, *self._build_options(), "--", *command, self._broker_variable],
                env={},
                cwd="/",
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def _build_options(self) -> list[str | Path]:
        uid, gid = os.getuid() or _ROOT_SUBSTITUTE_ID, os.getgid() or _ROOT_SUBSTITUTE_ID
        options: list[str | Path] = [
            "--unshare-user", "--uid", str(uid), "--gid", str(gid), "--cap-drop", "ALL",
            "--unshare-pid", "--as-pid-1", "--unshare-ipc", "--unshare-uts", "--hostname", HOSTNAME,
            "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc",
        ]  # fmt: skip
        if os.getuid() == 0:  # The kernel lets the real root write these even without capabilities.
            options += ["--ro-bind", "/proc/sys", "/proc/sys"]
        if not self.shares_network:
            options.append("--unshare-net")
        empty_file = self._directory / "empty"
        empty_file.touch()
        options += self.mounts.build_arguments(empty_file)
        for name, line in (("passwd", _format_passwd_entry(uid, gid)), ("hosts", f"{HOST} localhost {HOSTNAME}")):
            with suppress(FileNotFoundError):
                host_file = Path("/etc", name).resolve()
                (self._directory / name).write_bytes(f"{line}\n".encode() + host_file.read_bytes())
                options += ["--ro-bind", self._directory / name, host_file]
        options += ["--bind", self.run_directory, SANDBOX_DIRECTORY]
        # A mount point cannot be replaced with a symbolic link, which the recorder would follow on the host.
        for name in ("work", "home", "tmp", "private", "spool", "masks"):
            (self.run_directory / name).mkdir(exist_ok=True)
            options += ["--bind", self.run_directory / name, SANDBOX_DIRECTORY / name]
        # The recorder runs git on the host with this directory's configuration.
        options += ["--tmpfs", SANDBOX_DIRECTORY / "tracker"]
        options += ["--ro-bind", self._directory, SANDBOX_DIRECTORY / self._directory.name]
        # For a path that a driver wrote to a file without translating it.
        return [*options, "--symlink", SANDBOX_DIRECTORY, self.run_directory]


def _format_passwd_entry(uid: int, gid: int) -> str:
    """Return the user's entry with the run's home, which programs such as Java read in place of HOME."""
    name, shell = "user", "/bin/sh"
    with suppress(KeyError):
        entry = pwd.getpwuid(os.getuid())
        name, shell = entry.pw_name, entry.pw_shell
    return f"{name}:x:{uid}:{gid}::{SANDBOX_DIRECTORY / 'home'}:{shell}"
