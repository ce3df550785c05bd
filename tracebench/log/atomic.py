"""Atomic replacement of output files: after a failure, the previous file is intact."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a new path to write, which replaces `path` unless the block raises. A link at `path` is not followed."""
    temporary_path = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())  # Some file systems report a full disk only now.
        if path.is_file():
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path`, or the one that it links to, with `content`. A device or pipe is written directly."""
    if path.exists() and (not path.is_file() or path.absolute().parent in (Path("/dev"), Path("/dev/fd"))):
        path.write_bytes(content)
        return
    with replace_atomically(path.resolve() if path.is_symlink() else path) as temporary_path:
        temporary_path.write_bytes(content)
