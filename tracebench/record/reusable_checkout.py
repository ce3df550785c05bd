"""Lends the checkout of a large repository to one run after another, and undoes each run's changes in between.

Comparing the metadata of a file costs a tenth of writing and deleting it. An overlay mount would cost less still, but
in a user namespace it cannot rename a directory, so the agent's `git mv` would fail.
"""

import mmap
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tracebench.record.git import GitError, join_paths
from tracebench.record.repository import RepositoryRef, RepositoryTemplate, get_template, get_templates_directory
from tracebench.runtime.tempdir import remove_path

MIN_FILE_COUNT = 5000
"""A smaller repository is checked out anew for each run."""
MAX_IDLE_COUNT = 4
"""The limit of checkouts that stay on disk while no run uses them."""


class _Entry(NamedTuple):
    """The state of a path before a run."""

    mode: int
    mtime_ns: int
    signature: tuple[object, ...]


class _ReusableCheckout:
    """A checkout of `template` in the empty `directory`, with the state of each of its paths."""

    def __init__(self, template: RepositoryTemplate, directory: Path) -> None:
        self.template = template
        self.directory = directory
        self.root = f"{directory}/work"
        self._tracker = template.create_tracker(directory / "tracker", Path(self.root))
        self._entries: dict[str, _Entry] = {}
        """By what follows `root` in the path. A directory precedes its content."""

    def write_files(self) -> None:
        self.template.check_out(self._tracker)
        self._save_run_index()
        self._record_entry("")
        for parent, directories, files in os.walk(self.root):
            for name in (*directories, *files):
                self._record_entry(f"{parent.removeprefix(self.root)}/{name}")
        del self._entries["/.git/index"]  # It is not the template's, and every restore replaces it.

    def read_clock_ns(self) -> int:
        """Return the ctime that a change would get now. The clock of a file system may be coarse."""
        self.directory.touch()
        return self.directory.stat().st_ctime_ns

    def restore_files(self, lend_time_ns: int) -> None:
        """Undo every change since `lend_time_ns`. No process may be using the files."""
        intact_names = self._remove_changed_paths(lend_time_ns)
        missing_names = [name for name in self._entries if name not in intact_names]
        tracked_paths = []
        for name in missing_names:
            if stat.S_ISDIR(mode := self._entries[name].mode):
                os.mkdir(self.root + name, stat.S_IMODE(mode))
            elif name.startswith("/.git/"):
                shutil.copy(self.template.git_dir / name.removeprefix("/.git/"), self.root + name)
            else:
                tracked_paths.append(os.fsencode(name[1:]))
        if tracked_paths:
            self._tracker.run_git("checkout-index", "--index", "-z", "--stdin", stdin=join_paths(tracked_paths))
        # Saved before the times are reset, so that the next run's patch compares these files by their content.
        self._save_run_index()
        for name in missing_names:
            self._reset_mtime(name)
            self._record_entry(name)
        # Git reads every file that is as recent as the index, so the index is rewritten even if no file changed.
        self._tracker.run_git("update-index", "--force-write-index", "-z", "--stdin", stdin=join_paths(tracked_paths))
        shutil.copy2(self._tracker.git_dir / "index", f"{self.root}/.git/index")
        for name, entry in self._entries.items():
            if stat.S_ISDIR(entry.mode):
                self._reset_mtime(name)

    def _remove_changed_paths(self, lend_time_ns: int) -> set[str]:
        """Remove each path that is new or may have changed, and return the names of the others."""
        intact_names = set()
        pending_names = [""]
        while pending_names:
            name = pending_names.pop()
            path = self.root + name
            entry, status = self._entries.get(name), os.lstat(path)
            if entry is None or entry.mode != status.st_mode or entry.signature != _get_signature(path, status):
                remove_path(Path(path))
            elif stat.S_ISDIR(entry.mode):
                intact_names.add(name)
                pending_names += [f"{name}/{child}" for child in os.listdir(path)]
            elif status.st_ctime_ns < lend_time_ns:
                intact_names.add(name)
            else:  # A change within the same tick of the clock leaves the ctime as it was.
                os.unlink(path)
        return intact_names

    def _record_entry(self, name: str) -> None:
        status = os.lstat(self.root + name)
        self._entries[name] = _Entry(status.st_mode, status.st_mtime_ns, _get_signature(self.root + name, status))

    def _reset_mtime(self, name: str) -> None:
        """Clients sort search results by mtime, which would show an agent the files that the previous one edited."""
        mtime_ns = self._entries[name].mtime_ns
        os.utime(self.root + name, ns=(mtime_ns, mtime_ns), follow_symlinks=False)

    def _save_run_index(self) -> None:
        shutil.copy2(self._tracker.git_dir / "index", self.directory / "index")


_idle_checkouts: list[_ReusableCheckout] = []
"""The least recently used is first."""
_idle_checkouts_lock = threading.Lock()


@contextmanager
def borrow_checkout(repository: RepositoryRef, root: Path) -> Iterator[Path | None]:
    """Move a checkout of `repository` to `root`, and yield the directory of its index, or None if none is reusable.

    On exit without an error it is taken back, so every process that could reach `root` must have ended by then.
    """
    template = get_template(repository)
    if _count_files(template) < MIN_FILE_COUNT or not _supports_reuse(root.parent.parent):
        yield None
        return
    with ExitStack() as on_error:
        idle_checkout = _take_idle_checkout(template)
        checkout = idle_checkout or _ReusableCheckout(template, Path(tempfile.mkdtemp(dir=get_templates_directory())))
        on_error.callback(remove_path, checkout.directory)
        if not idle_checkout:
            checkout.write_files()
        os.rename(checkout.root, root)
        lend_time_ns = checkout.read_clock_ns()
        yield checkout.directory
        with suppress(OSError, GitError):  # The run is complete, and the next one can write a new checkout.
            os.rename(root, checkout.root)
            checkout.restore_files(lend_time_ns)
            on_error.pop_all()
            _add_idle_checkout(checkout)


@cache
def _count_files(template: RepositoryTemplate) -> int:
    return len(template.list_paths())


def _take_idle_checkout(template: RepositoryTemplate) -> _ReusableCheckout | None:
    with _idle_checkouts_lock:
        for checkout in reversed(_idle_checkouts):
            if checkout.template == template:
                _idle_checkouts.remove(checkout)
                return checkout
    return None


def _add_idle_checkout(checkout: _ReusableCheckout) -> None:
    with _idle_checkouts_lock:
        _idle_checkouts.append(checkout)
        evicted = _idle_checkouts.pop(0) if len(_idle_checkouts) > MAX_IDLE_COUNT else None
    if evicted:
        remove_path(evicted.directory)


def _get_signature(path: str, status: os.stat_result) -> tuple[object, ...]:
    """Return values of which one differs after any change to `path`, other than to a directory's entries."""
    if stat.S_ISDIR(status.st_mode):
        return status.st_gid, {name: os.getxattr(path, name) for name in os.listxattr(path)}
    return status.st_ino, status.st_ctime_ns  # Unlike the mtime, no process can set the ctime.


@cache
def _supports_reuse(temp_root: Path) -> bool:
    """Return whether a checkout can be moved to `temp_root`, and every write to it would update a file's times.

    On tmpfs, a write through a memory map does not.
    """
    with suppress(OSError), tempfile.TemporaryFile(buffering=0, dir=temp_root) as file:
        os.listxattr(temp_root)
        file.write(b"0")
        os.utime(file.fileno(), (0, 0))
        with mmap.mmap(file.fileno(), 1) as memory:
            memory[0] += 1
        status = os.fstat(file.fileno())
        return status.st_mtime_ns != 0 and status.st_dev == get_templates_directory().stat().st_dev
    return False
