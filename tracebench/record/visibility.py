"""Decides which of the host's files a sandbox hides, and which it exposes because the bench needs them."""

import os
import pwd
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from tracebench.errors import TracebenchError
from tracebench.log.store import get_default_store_path, list_store_paths
from tracebench.record.git import run_git
from tracebench.record.repository import RepositoryRef, find_checkout
from tracebench.resources import RESOURCE_DIRECTORY
from tracebench.runtime.mounts import MountTable, iter_traversed_paths
from tracebench.suite.scenario import Task

_PRIVATE_DIRECTORIES = ("/tmp", "/var/tmp", "/run", "/home", "/root", "/mnt", "/media")
_KERNEL_DIRECTORIES = ("/dev", "/proc", "/sys")
_SYSTEM_BIN_DIRECTORIES = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")
# Variables that move a client's home or the user's credentials out of the user's home.
_PRIVATE_VARIABLES = (
    "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "CURSOR_CONFIG_DIR", "OPENCODE_CONFIG_DIR", "GNUPGHOME",
    "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR", "SSH_AUTH_SOCK", "KUBECONFIG",
    "GOOGLE_APPLICATION_CREDENTIALS", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE",
)  # fmt: skip
# Directories of the user's home that hold more than one program's files, or a client's login.
_SHARED_HOME_DIRECTORIES = (
    ".local", ".local/share", ".local/state", ".config", ".cache", ".claude", ".codex", ".gemini", ".cursor",
    ".ssh", ".aws", ".docker", ".kube", ".gnupg",
)  # fmt: skip
_CREDENTIAL_FILES = (
    ".env", ".env.local", ".envrc", ".netrc", ".npmrc", ".pypirc", ".git-credentials", "credentials",
    "credentials.toml", "credentials.json",
)  # fmt: skip
_PROJECT_FILES = (".git", "package.json", "pyproject.toml", "setup.py", "pyvenv.cfg", "Cargo.toml", "go.mod", "Gemfile")
_BIN_DIRECTORY_NAMES = ("bin", "sbin", "shims", ".bin", "condabin")
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_MAX_SCRIPT_BYTES = 1 << 20
_PATH_PATTERNS = (
    re.compile(r"""(?<![\w/.~}])/[^\s"'`;|&<>():,=\0]+"""),
    re.compile(r"""(?:^|(?<=["'=]))/[^"'\n\0]+"""),  # A whole argument or a quoted one, which may contain spaces.
)


def find_absolute_paths(texts: Iterable[str]) -> list[Path]:
    """Return the absolute paths that occur in `texts`, whether or not they exist."""
    names = (name for text in texts for pattern in _PATH_PATTERNS for name in pattern.findall(text))
    return [Path(name) for name in dict.fromkeys(names) if not name.startswith("//")]


def read_scripts(paths: Iterable[Path]) -> dict[Path, str]:
    """Return the text of each of `paths` that is a script of at most `_MAX_SCRIPT_BYTES`."""
    scripts = {}
    for path in filter(_is_program, paths):
        with suppress(OSError, UnicodeError):
            if path.stat().st_size <= _MAX_SCRIPT_BYTES:
                scripts[path] = path.read_text()
    return scripts


def find_wrapped_programs(paths: Iterable[Path]) -> list[Path]:
    """Return the programs that the scripts among `paths` name by their absolute path, as a wrapper script does."""
    return list(filter(_is_program, find_absolute_paths(read_scripts(paths).values())))


class Visibility:
    """Builds `mounts` for a run in `run_directory`. Initially the homes and temporary directories are hidden."""

    def __init__(self, run_directory: Path) -> None:
        homes = {Path.home().resolve()}
        with suppress(KeyError):
            homes.add(Path(pwd.getpwuid(os.getuid()).pw_dir).resolve())
        names = [*_PRIVATE_DIRECTORIES, *(os.environ.get(name, "") for name in _PRIVATE_VARIABLES)]
        private = {*homes, run_directory.parent, *(Path(name).resolve() for name in names if os.path.isabs(name))}
        self._private = private - {Path("/")}
        self._boundaries = {Path("/"), *private, *(home / name for home in homes for name in _SHARED_HOME_DIRECTORIES)}
        """Directories that are never exposed as a whole, unless `mounts` lists them."""
        self._answer_key = {RESOURCE_DIRECTORY / "scenarios"}
        self._repository: Path | None = None
        self._run_directory = run_directory
        self._mounts = MountTable(hidden=self._private | {RESOURCE_DIRECTORY / name for name in ("docs", "fixtures")})
        self._mounts.traversed.update(iter_traversed_paths(Path("/etc/resolv.conf")))
        if not self._mounts.is_visible(resolver_file := Path("/etc/resolv.conf").resolve()):
            self._mounts.exposed.add(resolver_file)
        self.expose_programs([Path(os.path.realpath(sys.executable))])

    def hide_task(self, task: Task, bench_directory: Path, suite_files: Iterable[str], named_paths: list[Path]) -> None:
        """Hide the answer key and the source checkout of `task`, the stores, and the bench's other `suite_files`."""
        stores = {get_default_store_path(), bench_directory / "store/traces.db"}
        self._answer_key.update(path for store in stores for path in list_store_paths(store))
        self._answer_key.update(map(Path, {*task.answer_key, *suite_files}))
        used_directories = {parent for path in named_paths for parent in (path, *path.parents)}
        # This also hides the files that no scenario references, and needs one mount in place of hundreds.
        for directory in {Path(file).parent for file in (task.file, *suite_files)}:
            if bench_directory in directory.parents and directory not in used_directories:
                self._mounts.hidden.add(directory)
        if task.repository:
            self._repository = Path(task.repository).resolve()
            self._mounts.hidden.add(self._repository)
            self._answer_key.update(_list_history_directories(self._repository))

    def expose_paths(self, paths: Iterable[Path], bench_directory: Path) -> None:
        """Expose the project that contains each of `paths`, since a script needs its modules and dependencies."""
        for path in paths:
            # A path that does not exist may be a file that the add-on creates.
            if not (os.path.exists(path) or os.path.isdir(path.parent)):
                continue
            # A bench in a subdirectory of the repository under test must not expose the whole checkout.
            is_in_bench = Path(os.path.normpath(path)).is_relative_to(bench_directory)
            root = self._find_project_root(path.resolve(), self._repository if is_in_bench else None)
            self._expose_root(path, root)

    def expose_programs(self, paths: Iterable[Path]) -> None:
        """Expose the installation that contains each of `paths`, which are executables or directories on PATH."""
        for path in paths:
            if not (path.is_absolute() and os.path.exists(path)):
                continue
            resolved = path.resolve()
            self._expose_root(path, self._find_installation_root(resolved))
            if resolved.is_dir() and str(resolved) not in _SYSTEM_BIN_DIRECTORIES:
                for target, links in _list_link_targets(resolved, resolved.stat().st_mtime_ns).items():
                    self._mounts.traversed.update(links)
                    if not self._mounts.is_visible(target):
                        self._expose_root(target, self._find_installation_root(target))

    def expose_environ(self, environ: Mapping[str, str]) -> None:
        """Expose the programs on the PATH of `environ`, and the files and directories that its other variables name."""
        self.expose_programs(map(Path, environ.get("PATH", "").split(os.pathsep)))
        for name, value in environ.items():
            if name != "PATH" and os.path.isabs(value) and os.path.exists(value):
                self._expose_root(Path(value), Path(value).resolve())

    def expose_mounts(self, paths: Iterable[Path]) -> None:
        """Expose exactly `paths`, which the user listed."""
        for path in paths:
            self._mounts.traversed.update(iter_traversed_paths(path))
            self._mounts.exposed.add(path.resolve())

    def build_mounts(self) -> MountTable:
        """Return the table. Nothing exposes the answer key or the directories of other runs."""
        forbidden = self._answer_key | {self._run_directory}
        exposed = {path for path in self._mounts.exposed if forbidden.isdisjoint((path, *path.parents))}
        exposed -= {self._run_directory.parent, Path("/"), Path("/run")}
        return MountTable(self._mounts.hidden | self._answer_key, exposed, self._mounts.traversed)

    def list_credential_files(self) -> list[Path]:
        """Return the credential files at the top of the exposed directories. An add-on may need its own."""
        names = (f"{root}/{name}" for root in self._mounts.exposed for name in _CREDENTIAL_FILES)
        return [path for path in map(Path, filter(os.path.isfile, names)) if path not in self._mounts.exposed]

    def list_later_files(self, repository: RepositoryRef) -> list[Path]:
        """Return the exposed files of the source checkout that the work tree lacks, or has from an earlier commit."""
        if self._repository not in self._mounts.exposed or not repository.path:
            return []
        return _list_differing_files(repository)

    def list_suite_histories(self, suite_files: Iterable[str]) -> list[Path]:
        """Return the git history of each checkout that contains a suite. An add-on may need it for its version."""
        suite_directories = map(Path, set(map(os.path.dirname, suite_files)))
        directories = {RESOURCE_DIRECTORY, *(parent for path in suite_directories for parent in (path, *path.parents))}
        return [path for directory in directories for path in _list_history_directories(directory)]

    def _expose_root(self, path: Path, root: Path) -> None:
        """Expose `root` for the sake of `path`, and the editable packages that are installed in `root`."""
        if root in self._boundaries or root.is_socket() or any(map(root.is_relative_to, _KERNEL_DIRECTORIES)):
            return
        self._mounts.traversed.update(iter_traversed_paths(path))
        if root in self._mounts.exposed or root.is_relative_to(self._run_directory) or not root.exists():
            return
        self._mounts.exposed.add(root)
        if root.name == "bin" and (root.parent / "lib").is_dir():  # Such as ~/.local, whose `share` stays hidden.
            self._expose_root(root.parent / "lib", root.parent / "lib")
        for environment in (root, root / ".venv", root / "venv"):
            if (environment / "pyvenv.cfg").is_file():
                self.expose_programs([environment / "bin/python"])
                for site_packages in environment.glob("lib/python*/site-packages"):
                    for source in _list_editable_sources(site_packages, site_packages.stat().st_mtime_ns):
                        self._expose_root(source, self._find_project_root(source.resolve(), None))

    def _iter_candidate_roots(self, path: Path) -> Iterator[Path]:
        """Yield `path` if it is a directory, and its ancestors below the nearest boundary."""
        for directory in (path, *path.parents) if path.is_dir() else path.parents:
            if directory in self._boundaries:
                return
            yield directory

    def _find_project_root(self, path: Path, boundary: Path | None) -> Path:
        """Return the git checkout of `path`, else its outermost package, else its directory, else `path` itself."""
        root = None
        for directory in self._iter_candidate_roots(path):
            if root and directory == boundary:
                break
            markers = (f"{directory}/{name}" for name in _PROJECT_FILES)
            is_package = directory.name == "node_modules" or any(map(os.path.exists, markers))
            if root is None or is_package:
                root = directory
            if (directory / ".git").exists() or directory == boundary:
                break
        return root or path

    def _find_installation_root(self, path: Path) -> Path:
        """Return the prefix of the program or directory `path`, such as ~/.pyenv for ~/.pyenv/shims."""
        directories = list(self._iter_candidate_roots(path))
        for directory in reversed(directories):
            if directory.name == "node_modules" or (directory / "pyvenv.cfg").is_file():
                return directory
        if len(directories) > 1 and directories[0].name in _BIN_DIRECTORY_NAMES:
            return directories[1]
        return directories[0] if directories else path


@cache
def _list_differing_files(repository: RepositoryRef) -> list[Path]:
    root = Path(str(repository.path)).resolve()
    paths = [path for name in repository.excluded if not name.startswith(":") for path in root.glob(name)]
    with suppress(TracebenchError):
        if head := find_checkout(root, "HEAD"):
            names = run_git(head.git_dir, "diff-tree", "-r", "-z", "--name-only", str(repository.revision), head.commit)
            paths += (root / os.fsdecode(name) for name in names.split(b"\0")[:-1])
    return [path for path in paths if path.exists() and not path.is_symlink()]


def _is_program(path: Path) -> bool:
    return os.path.isfile(path) and (path.suffix in _SCRIPT_SUFFIXES or os.access(path, os.X_OK))


def _list_history_directories(checkout_directory: Path) -> list[Path]:
    """Return the object store of the checkout at `checkout_directory`. `git rev-parse HEAD` works without it."""
    git_path = checkout_directory / ".git"
    if git_path.is_file():  # A linked work tree or a submodule.
        with suppress(TracebenchError):
            if checkout := find_checkout(checkout_directory, "HEAD"):
                git_path = checkout.common_dir
    return [(git_path / "objects").resolve()] if (git_path / "objects").is_dir() else []


@cache
def _list_link_targets(directory: Path, mtime_ns: int) -> dict[Path, set[Path]]:
    """Return the target of each symbolic link in `directory`, with the links on the way. `mtime_ns` is a cache key."""
    targets: dict[Path, set[Path]] = {}
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_symlink() and (target := Path(entry).resolve()).parent != directory:
                targets.setdefault(target, set()).update(iter_traversed_paths(Path(entry)))
    return targets


@cache
def _list_editable_sources(site_packages: Path, mtime_ns: int) -> list[Path]:
    """Return the directories that editable installs in `site_packages` add to the path. `mtime_ns` is a cache key."""
    names = (name for name in os.listdir(site_packages) if name.endswith(".pth") or name.startswith("__editable__"))
    files = filter(Path.is_file, (site_packages / name for name in names))
    lines = (line for file in files for line in file.read_text(errors="replace").splitlines())
    return [path for path in find_absolute_paths(lines) if os.path.isdir(path)]
