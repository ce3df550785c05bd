"""Cached grades and the history of gradings. They are not part of the log, since any grade can be recomputed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Literal, NamedTuple

import msgspec
import zstandard

from tracebench.errors import StoreError, TracebenchError
from tracebench.log.events import get_timestamp
from tracebench.log.frames import compress_frame, decompress_frame
from tracebench.log.store import Store

Column = Literal["grade", "calls"]

_MAX_GRADE_BYTES = 1 << 28
_PAGE_SIZE = 500
_SELECT_MEMBERS = "select value from gradings, json_each(grades) where number = ?"


class GradeRow(NamedTuple):
    """A row of table `grades`. It is immutable, so gradings share the row of a run whose grade is unchanged."""

    run: str
    key: bytes
    """The digest of every input of the grade."""
    grade: bytes
    calls: bytes


Member = int | GradeRow
"""The id of a stored row, or a row that exists only in memory."""


class Grading(msgspec.Struct, kw_only=True):
    number: int | None = None
    """None if the grading was not stored."""
    batch: str
    time: int
    fingerprint: str
    """The digest of its runs, and of the parsers, graders and scenarios that graded them."""
    runs: int
    cause: str = ""
    graders: dict[str, str] = {}
    """The digest of each custom grader, by name."""
    dropped: list[str] = []
    """Custom graders that were removed with `--drop`."""


class GradingStore:
    """Reads and writes the tables `grades` and `gradings` of `store`."""

    def __init__(self, store: Store) -> None:
        self._db = store.db

    def list_gradings(self, batch: str | None = None) -> list[Grading]:
        """Return the gradings of `batch`, or of every batch, oldest first."""
        if batch is None:
            return self._select_gradings("true order by number")
        return self._select_gradings("batch = ? order by number", batch)

    def get_latest_grading(self, batch: str) -> Grading | None:
        return next(iter(self._select_gradings("batch = ? order by number desc limit 1", batch)), None)

    def get_grading(self, number: int) -> Grading:
        if gradings := self._select_gradings("number = ?", str(number)):
            return gradings[0]
        raise TracebenchError(f"{self._db.path}: no grading {number}. `tracebench grade --list` lists them.")

    def list_members(self, grading: Grading) -> list[Member]:
        """Return the ids of the grade rows of `grading`."""
        rows = self._db.query(_SELECT_MEMBERS, [grading.number])
        return [row for (row,) in rows]

    def find_member(self, grading: Grading, run: str) -> tuple[int, bytes] | None:
        """Return the row id and cache key of the grade of `run` in `grading`, or None."""
        rows = self._db.query(
            "select id, key from grades where run = ? and instr((select ',' || trim(grades, '[]') || ',' "
            "from gradings where number = ?), ',' || id || ',')",
            [run, grading.number],
        )
        return rows[0] if rows else None

    def find_cached_grades(self, keys: Mapping[str, bytes]) -> dict[str, Member]:
        """Return, by run id, the id of the latest row with the run's cache key in `keys`, for each run that has one."""
        select = "select max(id) from grades where run = ? and key = ?"
        with self._db.transaction(write=False) as connection:
            ids = {run: connection.execute(select, (run, key)).fetchone()[0] for run, key in keys.items()}
        return {run: row_id for run, row_id in ids.items() if row_id is not None}

    def map_members(self, grading: Grading) -> dict[str, Member]:
        """Return the ids of the grade rows of `grading`, by run id."""
        return dict(self._db.query(f"select run, id from grades where id in ({_SELECT_MEMBERS})", [grading.number]))

    def save_grades(self, rows: Iterable[GradeRow]) -> list[int]:
        """Store `rows` and return their ids. A row equal to the latest one with its key reuses that id."""
        ids = []
        with self._db.transaction() as connection:
            for row in rows:
                latest = connection.execute(
                    "select id, grade, calls from grades where run = ? and key = ? order by id desc", row[:2]
                ).fetchone()
                if not latest or latest[1:] != row[2:]:
                    insert = "insert into grades (run, key, grade, calls) values (?, ?, ?, ?) returning id"
                    latest = connection.execute(insert, row).fetchone()
                ids.append(latest[0])
        return ids

    def add_grading(self, grading: Grading, members: Sequence[Member], *, allow_duplicate: bool) -> Grading:
        """Store `grading` with its `members`, and return it with its number.

        Without `allow_duplicate`, a latest grading with the same fingerprint is returned instead, so that concurrent
        commands store only one.
        """
        with self._db.transaction() as connection:
            latest = self.get_latest_grading(grading.batch)
            if latest and latest.fingerprint == grading.fingerprint and not allow_duplicate:
                return latest
            values = grading.batch, msgspec.json.encode(grading), msgspec.json.encode(members).decode()
            cursor = connection.execute("insert into gradings (batch, about, grades) values (?, ?, ?)", values)
        return msgspec.structs.replace(grading, number=cursor.lastrowid)

    def inherit_graders(self, source: GradingStore, batches: Iterable[str]) -> None:
        """Record the custom graders that `source` requires for `batches`. Its grades are not copied."""
        for batch in batches:
            source_grading = source.get_latest_grading(batch)
            if source_grading is None:
                continue
            local_grading = self.get_latest_grading(batch)
            graders, dropped = (local_grading.graders, local_grading.dropped) if local_grading else ({}, [])
            known_names = {*graders, *dropped}
            new_graders = {name: digest for name, digest in source_grading.graders.items() if name not in known_names}
            if new_graders:
                empty = Grading(
                    batch=batch, time=get_timestamp(), fingerprint="", runs=0, cause="graders of another store"
                )
                empty.graders = graders | new_graders
                empty.dropped = dropped
                self.add_grading(empty, [], allow_duplicate=True)

    def read_column(self, members: Sequence[Member], column: Column) -> Iterator[tuple[str, bytes]]:
        """Yield the run id and the decompressed JSON of `column` for each of `members`."""
        select = f"select id, run, {column} from grades where id in (select value from json_each(?))"
        for page in batched(members, _PAGE_SIZE, strict=False):
            ids = msgspec.json.encode([member for member in page if isinstance(member, int)]).decode()
            stored = {row: (run, data) for row, run, data in self._db.query(select, [ids])}
            for member in page:
                try:
                    run, data = (
                        (member.run, getattr(member, column)) if isinstance(member, GradeRow) else stored[member]
                    )
                    json_data = decompress_frame(data, _MAX_GRADE_BYTES)
                except (KeyError, TypeError, ValueError, zstandard.ZstdError) as error:
                    raise self.create_corruption_error(error) from error
                yield run, json_data

    def create_corruption_error(self, error: Exception) -> StoreError:
        return StoreError(f"{self._db.path}: a stored grade cannot be read ({error}). Run `tracebench grade --force`.")

    def _select_gradings(self, where: str, *values: str) -> list[Grading]:
        rows = self._db.query(f"select number, about from gradings where {where}", values)
        try:
            return [msgspec.structs.replace(msgspec.json.decode(about, type=Grading), number=n) for n, about in rows]
        except (msgspec.DecodeError, TypeError) as error:
            raise StoreError(f"{self._db.path}: the history of gradings cannot be read: {error}") from error


def encode_column(value: object) -> bytes:
    """Return `value` as the compressed JSON that the columns `grade` and `calls` hold."""
    return compress_frame(msgspec.json.encode(value))
