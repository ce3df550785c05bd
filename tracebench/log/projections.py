"""Table `projections`: parsed runs. It is not part of the log, and a missing or invalid row is rebuilt from events."""

from collections.abc import Iterable
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Literal, NamedTuple

import msgspec

from tracebench.log.store import Store

type _Column = Literal["records", "phases"]

_DIGEST_BYTES = 32
_SHARED_PREFIX = "shared-"
_decode_records = msgspec.msgpack.Decoder(tuple[bytes, list[str]]).decode


class ProjectionRow(NamedTuple):
    """The sections of one run's projection, each a zstd frame."""

    records: bytes
    phases: bytes
    shared: tuple[bytes, ...] = ()
    """Sections that other runs may have too. Each is stored once, in a row that is named after its digest."""


class ProjectionStore:
    """Reads and writes the projections of `store`. A `key` is the digest of a run and of the code that parsed it."""

    def __init__(self, store: Store) -> None:
        self._db = store.db
        self._read_shared = lru_cache(maxsize=32)(lambda name: self._read_column(name, b"", "phases"))

    @cached_property
    def exists(self) -> bool:
        """Whether the table exists: not in a read-only store of format 1."""
        return bool(self._db.query("select 1 from sqlite_master where name = 'projections'"))

    def read_records(self, run_id: str, key: bytes) -> bytes | None:
        """Return the `records` section of `run_id`, or None unless it is intact and was saved with `key`."""
        value = self._read_column(run_id, key, "records")
        return value and _decode_records(value)[0]

    def read_row(self, run_id: str, key: bytes) -> ProjectionRow | None:
        """Return the projection of `run_id`, or None unless all of it is intact and was saved with `key`."""
        value = self._read_column(run_id, key, "records")
        if not value or not (phases := self._read_column(run_id, key, "phases")):
            return None
        records, shared_names = _decode_records(value)
        shared = tuple(filter(None, map(self._read_shared, shared_names)))
        return ProjectionRow(records, phases, shared) if len(shared) == len(shared_names) else None

    def save_rows(self, rows: Iterable[tuple[str, bytes, ProjectionRow | None]]) -> None:
        """Replace the projection of each (run id, key, row) in `rows`. A row of None deletes it."""
        with self._db.transaction() as connection:
            for run_id, key, row in rows:
                if row is None:
                    connection.execute("delete from projections where run = ?", [run_id])
                else:
                    records = msgspec.msgpack.encode((row.records, list(map(self._save_shared, row.shared))))
                    self._write_columns(run_id, key, records, row.phases)

    def _save_shared(self, frame: bytes) -> str:
        """Store `frame` unless it is stored and intact, and return the name of its row."""
        name = _SHARED_PREFIX + sha256(frame).hexdigest()
        if self._read_shared(name) != frame:
            self._write_columns(name, b"", b"", frame)
            self._read_shared.cache_clear()
        return name

    def _read_column(self, name: str, key: bytes, column: _Column) -> bytes | None:
        rows = self._db.query(f"select {column} from projections where run = ?", [name]) if self.exists else []
        if not rows or not isinstance(value := rows[0][0], bytes):
            return None
        content = value[_DIGEST_BYTES:]
        return content if value.startswith(_compute_digest(name, key, column, content)) else None

    def _write_columns(self, name: str, key: bytes, records: bytes, phases: bytes) -> None:
        self._db.query(
            "insert or replace into projections values (?, ?, ?)",
            [
                name,
                _compute_digest(name, key, "records", records) + records,
                _compute_digest(name, key, "phases", phases) + phases,
            ],
        )


def _compute_digest(name: str, key: bytes, column: _Column, content: bytes) -> bytes:
    return sha256(f"{name} {column}".encode() + key + content).digest()
