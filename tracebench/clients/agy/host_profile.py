"""Replaces files in the user's configuration directory for the duration of one run, and always restores them.

Every change is a rename, done after the recovery file is on disk. Whenever tracebench is killed, each path therefore
has either the user's content or the run's complete content, and each original is at its path or in `originals`.
"""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from itertools import count
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout

_logger = logging.getLogger(__name__)


class _RecoveryEntry(msgspec.Struct):
    """The state of one replaced path. The JSON keys are fixed, because a recovery file can outlive an upgrade."""

    had_original: bool
    installed_digest: str | None = msgspec.field(name="laid")
    """The digest of the run's content, or None if the path is absent during the run."""


class HostProfile:
    """The user's configuration `directory`. Its `tracebench` subdirectory has the lock and the recovery state."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._state_directory = directory / "tracebench"
        self._recovery_file = self._state_directory / "journal.json"
        self._originals_directory = self._state_directory / "originals"
        self._staging_directory = self._state_directory / "scrap"
        self._conflicts_directory = self._state_directory / "kept"
        self._lock = FileLock(self._state_directory / "lock")

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Wait for exclusive use of the directory, and restore the user's files when the `with` block exits."""
        self._state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock:
            self._restore_originals(after_kill=True)
            try:
                yield
            finally:
                self._restore_originals(after_kill=False)

    def recover_originals(self) -> None:
        """Restore the files that a killed run had replaced. Do nothing if a live run holds the lock."""
        if self._recovery_file.exists():
            with suppress(Timeout), self._lock.acquire(blocking=False):
                self._restore_originals(after_kill=True)

    def install_files(self, source_directory: Path, names: Iterable[str]) -> None:
        """Make each path in `names` a copy of that in `source_directory`, or absent. Requires `acquire_lock`."""
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        self._staging_directory.mkdir()
        entries = {}
        for name in names:
            source = source_directory / name
            staged_path = self._staging_directory / name
            if source.exists():
                staged_path.parent.mkdir(parents=True, exist_ok=True)
                copy_path = shutil.copytree if source.is_dir() else shutil.copy
                copy_path(source, staged_path)
            entries[name] = _RecoveryEntry(os.path.lexists(self._directory / name), _compute_digest(staged_path))
        staged_recovery_file = self._staging_directory / self._recovery_file.name
        with staged_recovery_file.open("wb", buffering=0) as file:
            file.write(msgspec.json.encode(entries))
            os.fsync(file.fileno())
        _move_path(staged_recovery_file, self._recovery_file)
        for name in entries:
            _move_path(self._directory / name, self._originals_directory / name)
            _move_path(self._staging_directory / name, self._directory / name)

    def _restore_originals(self, *, after_kill: bool) -> None:
        """Undo `install_files`. A modified path keeps its edit if `after_kill`; either way both versions are saved."""
        if not self._recovery_file.exists():
            return
        entries = msgspec.json.decode(self._recovery_file.read_bytes(), type=dict[str, _RecoveryEntry])
        for name, entry in entries.items():
            path = self._directory / name
            original = self._originals_directory / name
            if entry.had_original and not os.path.lexists(original):
                continue  # The original was never moved, or is already restored.
            if _compute_digest(path) in (None, entry.installed_digest):
                _move_path(path, _find_unused_path(self._staging_directory / "installed"))
            elif after_kill:
                if backup := _move_path(original, _find_unused_path(self._conflicts_directory / name)):
                    _logger.warning(
                        f"{path} was edited after tracebench was killed, so it was not restored. "
                        f"The original is saved as {backup}."
                    )
            else:
                backup = _move_path(path, _find_unused_path(self._conflicts_directory / name))
                _logger.warning(f"{path} changed during the run and was restored. The change is saved as {backup}.")
            _move_path(original, path)
        self._recovery_file.unlink()
        for directory in (self._originals_directory, self._staging_directory):
            shutil.rmtree(directory, ignore_errors=True)


def _move_path(source: Path, target: Path) -> Path | None:
    """Move `source` to `target` and return `target`, or return None if `source` does not exist."""
    if not os.path.lexists(source):
        return None
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.move(source, target))


def _find_unused_path(path: Path) -> Path:
    """Return `path` with the lowest suffix `.N` that does not exist."""
    candidates = (path.with_name(f"{path.name}.{suffix}") for suffix in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def _compute_digest(path: Path) -> str | None:
    """Return the SHA-256 of the file or directory tree `path`, or None if it does not exist."""
    if not os.path.lexists(path):
        return None
    files = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
    contents = [(bytes(file.relative_to(path)), file.read_bytes()) for file in files]
    return sha256(msgspec.msgpack.encode(contents)).hexdigest()
