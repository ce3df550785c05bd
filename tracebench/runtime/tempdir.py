"""Temporary directories, locked while they are in use so that abandoned ones can be detected."""

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

TEMP_DIRECTORY_PREFIX = "tracebench-run-"


def get_temp_root() -> Path:
    """Return the directory that contains the directories of runs.

    The default TMPDIR of macOS is so long that a socket in a run's home would exceed the 104 bytes of its address.
    """
    root = Path(tempfile.gettempdir()).resolve()
    return Path("/tmp").resolve() if root.is_relative_to("/private/var/folders") else root


@contextmanager
def open_temp_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new, locked directory in `parent` or `get_temp_root()` that only the user can open. Remove it on exit."""
    with ExitStack() as cleanup:
        while True:
            directory = Path(tempfile.mkdtemp(prefix=TEMP_DIRECTORY_PREFIX, dir=parent or get_temp_root())).resolve()
            # Until it is locked, another tracebench process may remove it as abandoned.
            with suppress(BlockingIOError, FileNotFoundError):
                cleanup.enter_context(lock_directory(directory))
                if directory.exists():
                    break
        cleanup.callback(remove_path, directory)
        yield directory


@contextmanager
def lock_directory(directory: Path) -> Iterator[int]:
    """Lock `directory` and yield its file descriptor. Raise `BlockingIOError` if it is already locked.

    The kernel releases the lock when its process dies.
    """
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield descriptor
    finally:
        os.close(descriptor)


def remove_path(path: Path) -> None:
    """Remove a file, symbolic link or directory tree, including a read-only one such as Go's module cache."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        path.chmod(stat.S_IRWXU)
        for child in path.iterdir():
            remove_path(child)
        path.rmdir()
