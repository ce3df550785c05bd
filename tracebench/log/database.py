"""The SQLite file: creation, format validation, and transactions that threads can share."""

import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

lazy import psutil

from tracebench.errors import StoreError
lazy from tracebench.log.migrations import migrate

APPLICATION_ID = int.from_bytes(b"trcb")
FORMAT_VERSION = 2

_MIN_READABLE_VERSION = 1
"""The oldest format that has today's tables, and can therefore be read without a migration."""
_BUSY_TIMEOUT_SECONDS = 300
_CHECKPOINT_TIMEOUT_SECONDS = 2
# Any FUSE file system may be remote, as sshfs and s3fs are.
_NETWORK_FILE_SYSTEMS = (
    "nfs", "cifs", "smb", "afp", "afs", "webdav", "9p", "ceph", "gluster", "lustre", "gpfs", "beegfs", "gfs", "ocfs",
    "virtiofs", "vboxsf", "fuse", "macfuse",
)  # fmt: skip

_WRITE_FAILED = "cannot write; the disk may be full. What was recorded before is intact."
_ERROR_MESSAGES = {
    "SQLITE_NOTADB": "not a tracebench store: the file is no SQLite database.",
    "SQLITE_FULL": "the disk is full. What was recorded before is intact.",
    "SQLITE_IOERR_WRITE": _WRITE_FAILED,
    "SQLITE_IOERR_SHMSIZE": _WRITE_FAILED,  # A reader needs disk space too, for the WAL index.
    "SQLITE_READONLY": "the store is read-only.",
}


class Database:
    """One connection to the store at `path`. A lock serializes the threads that use it."""

    def __init__(self, path: Path, *, create: bool, read_only: bool) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._is_checkpoint_pending = False
        with self._translate_errors():
            if create and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o600)
            if not path.is_file():
                raise self._create_missing_store_error()
            if path.stat().st_size == 1:  # SQLite would treat it as an empty database and overwrite it.
                raise StoreError(f"{path}: {_ERROR_MESSAGES['SQLITE_NOTADB']}")
            self.writable = os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)
            self._connection = self._open_connection()
            try:
                min_version = FORMAT_VERSION if self.writable and not read_only else _MIN_READABLE_VERSION
                if self._read_format_version() < min_version:
                    self._upgrade_schema(create)
                if self.writable and not read_only:
                    self._disable_wal_if_remote()
                if read_only:
                    self.writable = False
                    self.query("pragma query_only = on")
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        with self._lock:
            with suppress(sqlite3.ProgrammingError):  # It is already closed.
                if self._connection.total_changes:
                    self.checkpoint()
            self._connection.close()

    def checkpoint(self) -> None:
        """Copy all commits from the WAL to the main file, so that a copy of that file alone contains them.

        If a reader or a full disk prevents it, the commits remain in the WAL, and each later commit retries.
        """
        with self._lock, suppress(sqlite3.OperationalError):
            timeout_seconds = 0 if self._is_checkpoint_pending else _CHECKPOINT_TIMEOUT_SECONDS
            self._is_checkpoint_pending = True
            self._connection.execute(f"pragma busy_timeout = {timeout_seconds * 1000}")
            try:
                ((is_blocked, _, _),) = self._connection.execute("pragma wal_checkpoint(full)").fetchall()
            finally:
                self._connection.execute(f"pragma busy_timeout = {_BUSY_TIMEOUT_SECONDS * 1000}")
            self._is_checkpoint_pending = bool(is_blocked)

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Return all rows of `sql`, run with `parameters`."""
        with self._lock, self._translate_errors():
            return self._connection.execute(sql, parameters).fetchall()

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[sqlite3.Connection]:
        """Open a transaction, or join the one in progress. With `write=False` it is a read snapshot."""
        with self._lock, self._translate_errors():
            if self._connection.in_transaction:
                yield self._connection
                return
            with self._connection:
                self._connection.execute("begin immediate" if write else "begin")
                yield self._connection
            if self._is_checkpoint_pending:
                self.checkpoint()

    def _disable_wal_if_remote(self) -> None:
        """Use a rollback journal on a network file system: WAL needs shared memory, which machines do not share."""
        if self.query("pragma journal_mode") != [("wal",)] or not _is_on_network_file_system(self.path):
            return
        try:
            self._connection.execute("pragma journal_mode = delete")
        except sqlite3.OperationalError as error:
            raise StoreError(
                f"{self.path}: the store is on a network file system, where its WAL journal is unsafe, and the journal "
                f"mode cannot be changed: {error}. Close other programs that use it, or move it to a local disk."
            ) from error

    def _open_connection(self) -> sqlite3.Connection:
        real_path = self.path.resolve()
        mode = "mode=rw" if self.writable else "mode=ro"
        if not self.writable and not real_path.with_name(f"{real_path.name}-wal").exists():
            mode = "immutable=1"  # Otherwise SQLite needs to make a -shm file beside it.
        connection = sqlite3.connect(
            f"file://{quote(bytes(real_path))}?{mode}",  # `Path.as_uri` would import an HTTP client.
            uri=True,
            timeout=_BUSY_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        connection.execute("pragma trusted_schema = off")
        return connection

    def _read_format_version(self) -> int:
        """Return the format version, or 0 for an empty file. Raise for a foreign database or a newer format."""
        ((application_id, version, table_count),) = self.query(
            "select *, (select count(*) from sqlite_master) from pragma_application_id, pragma_user_version"
        )
        if application_id != APPLICATION_ID and (application_id or version or table_count):
            raise StoreError(f"{self.path}: not a tracebench store, but another program's database.")
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{self.path}: a newer tracebench wrote this store (format {version}; this one reads up to "
                f"{FORMAT_VERSION}). Upgrade tracebench."
            )
        return int(version)

    def _upgrade_schema(self, create: bool) -> None:
        # SQLite ignores the busy timeout when it changes the journal mode, so processes lock the directory.
        directory_fd = os.open(self.path.resolve().parent, os.O_RDONLY)
        try:
            fcntl.flock(directory_fd, fcntl.LOCK_EX)
            version = self._read_format_version()
            if not version:
                if not create:
                    raise self._create_missing_store_error()
                self.path.chmod(0o600)
                self.query("pragma page_size = 16384")
                if not _is_on_network_file_system(self.path):
                    self.query("pragma journal_mode = wal")
            with self.transaction() as connection:
                migrate(connection, version)
                connection.execute(f"pragma application_id = {APPLICATION_ID}")
                connection.execute(f"pragma user_version = {FORMAT_VERSION}")
        finally:
            os.close(directory_fd)

    def _create_missing_store_error(self) -> StoreError:
        if self.path.is_dir():
            return StoreError(f"{self.path}: expected a store file, but this is a directory.")
        return StoreError(f"{self.path}: no store here yet. Run `tracebench demo`, or pass --store.")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(
                f"{self.path}: {_ERROR_MESSAGES.get(getattr(error, 'sqlite_errorname', ''), error)}"
            ) from error
        except OSError as error:
            raise StoreError(f"{error.filename or self.path}: {error.strerror}.") from error


def _is_on_network_file_system(path: Path) -> bool:
    real_path = path.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real_path.is_relative_to(mount.mountpoint)]
    # Of several mounts at one path, the last is in effect.
    mounts.sort(key=lambda mount: len(mount.mountpoint))
    return bool(mounts) and mounts[-1].fstype.startswith(_NETWORK_FILE_SYSTEMS)
