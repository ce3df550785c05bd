"""The store: chains of events in one SQLite file."""

import os
from collections.abc import Iterable, Sequence
from itertools import starmap
from pathlib import Path
from typing import Self

import msgspec
lazy import psutil

from tracebench.errors import ChainTooLargeError, CorruptChainError, TracebenchError, suggest_name
from tracebench.log.chain import CHAIN_LIMIT_TEXT, Row, RowPacker, exceeds_chain_limit, unpack_rows
from tracebench.log.database import Database
from tracebench.log.events import Event
from tracebench.log.records import Header, RunHeader

_COLUMNS = ", ".join(Row.__struct_fields__)
_INSERT = f"insert into events ({_COLUMNS}) values ({', '.join('?' * len(Row.__struct_fields__))})"


class Chain[H: Header](msgspec.Struct, frozen=True):
    """A chain's entry in the index, table `chains`."""

    id: str
    time: int
    header: H
    head: str
    """The digest of its last row, which covers the whole chain."""
    sealed: bool
    writer: str | None

    @property
    def is_recording(self) -> bool:
        """Whether its writer is still running. An unsealed chain that is not recording was interrupted."""
        return (
            not self.sealed
            and self.writer is not None
            and self.writer == get_process_identity(self.writer.split("@")[0])
        )


def get_process_identity(pid: int | str) -> str | None:
    """Return `pid` with the process's start time, which is unique on this machine, or None if it is not running."""
    try:
        # Linux counts a process's start from the boot, whose time moves whenever the clock is set.
        boot_time = psutil.boot_time() if psutil.LINUX else 0
        process = psutil.Process(int(pid))
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return f"{pid}@{process.create_time() - boot_time:.2f}"
    except psutil.Error, ValueError, OverflowError:
        return None


def get_default_store_path() -> Path:
    return Path(os.environ.get("TRACEBENCH_STORE") or "store/traces.db")


def get_reports_directory(store: Path) -> Path:
    return store.with_name(f"{store.stem}-reports")


def list_store_paths(store: Path) -> list[Path]:
    """Return every path that belongs to the store at `store`, whether or not it exists."""
    return [
        *(Path(f"{store.resolve()}{suffix}") for suffix in ("", "-wal", "-shm", "-journal")),
        get_reports_directory(store).resolve(),
    ]


def generate_id() -> str:
    return os.urandom(12).hex()


class Store:
    """The store at `path`. Threads may share an instance, and several processes may open the file at once."""

    def __init__(self, path: str | Path | None = None, *, create: bool = False, read_only: bool = False) -> None:
        self.path = Path(path or get_default_store_path()).expanduser()
        self.db = Database(self.path, create=create, read_only=read_only)
        self.writable = self.db.writable
        self.transaction = self.db.transaction

    @property
    def data_version(self) -> int:
        """A number that changes when another connection commits."""
        return int(self.db.query("pragma data_version")[0][0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.db.close()

    def add_chain(self, events: Iterable[Event], chain: str | None = None) -> str:
        """Append `events`, from header to seal, as a chain with the id `chain` or a new one. Return the id."""
        packer = RowPacker(chain or generate_id())
        if exceeds_chain_limit(rows := list(packer.pack_events(events))):
            raise ChainTooLargeError(f"{self.path}: this run would exceed {CHAIN_LIMIT_TEXT}, so it was not added.")
        self.append_rows(rows)
        return packer.chain_id

    def append_rows(self, rows: Sequence[Row], writer: str | None = None) -> None:
        """Append `rows` to their chain. `writer` identifies the recording process."""
        first, last = rows[0], rows[-1]
        with self.db.transaction() as connection:
            if first.seq == 0:
                connection.execute(
                    "insert into chains (id, kind, batch, time, header, writer) values (?, ?, ?, ?, ?, ?)",
                    (first.chain, *self.get_index_entry(first), writer),
                )
            connection.executemany(_INSERT, map(msgspec.structs.astuple, rows))
            connection.execute(
                "update chains set head = ?, sealed = ? where id = ?", (last.digest, last.kind == "seal", last.chain)
            )

    @staticmethod
    def get_index_entry(first: Row) -> tuple[str, str | None, int, bytes]:
        """Return the kind, batch, time and header of the chain whose first row is `first`."""
        try:
            header = unpack_rows([first])[0].data
            return first.kind, msgspec.json.decode(header, type=_BatchField).batch, first.time, header
        except (msgspec.DecodeError, IndexError, RecursionError) as error:
            raise CorruptChainError(f"chain {first.chain}: its header cannot be read: {error}") from error

    def list_chain_ids(self) -> list[str]:
        return [chain for (chain,) in self.db.query("select distinct chain from events order by chain")]

    def read_rows(self, chain: str) -> list[Row]:
        rows = self.db.query(f"select {_COLUMNS} from events where chain = ? order by seq", [chain])
        return list(starmap(Row, rows))

    def read_events(self, chain: str) -> list[Event]:
        """Return the events of `chain`, verified against its digests."""
        with self.db.transaction(write=False):
            rows = self.read_rows(chain)
            heads = self.db.query("select head from chains where id = ?", [chain])
        if not rows or heads != [(rows[-1].digest,)]:
            raise CorruptChainError(f"chain {chain}: its last rows are missing")
        return unpack_rows(rows)

    def list_chains[H: Header](self, header_type: type[H], batch: str | None = None) -> list[Chain[H]]:
        """Return the chains of `header_type`, in `batch` if it is given, oldest first."""
        return (
            self._select_chains(header_type, "true")
            if batch is None
            else self._select_chains(header_type, "batch = ?", batch)
        )

    def list_unsealed_chains[H: Header](self, header_type: type[H], batch: str) -> list[Chain[H]]:
        """Return the chains of `header_type` in `batch` that are recording or were interrupted."""
        return self._select_chains(header_type, "batch = ? and not sealed", batch)

    def list_batches(self) -> list[str]:
        """Return the batch names, ordered by the time of their latest run."""
        rows = self.db.query("select batch from chains where kind = 'run' group by batch order by max(time), batch")
        return [batch for (batch,) in rows]

    def resolve_batch(self, name: str | None = None) -> str:
        """Return `name` if that batch exists, or the most recently written batch if `name` is None."""
        batches = self.list_batches()
        if not batches:
            raise TracebenchError(f"{self.path}: the store holds no runs yet.")
        if name is not None and name not in batches:
            raise TracebenchError(f'{self.path}: no batch "{name}". {suggest_name(name, batches)}')
        return batches[-1] if name is None else name

    def get_run(self, prefix: str) -> Chain[RunHeader]:
        """Return the only run whose id starts with `prefix`, ignoring case."""
        prefix = prefix.lower()
        runs = self._select_chains(RunHeader, "id >= ? and id < ?", prefix, prefix + "\x7f", indexed_by_id=True)
        if len(runs) == 1:
            return runs[0]
        if not runs:
            raise TracebenchError(f'{self.path}: no run id starts with "{prefix}". `tracebench runs` lists them.')
        examples = ", ".join(run.id[:12] for run in runs[:5])
        raise TracebenchError(f'{self.path}: {len(runs)} run ids start with "{prefix}", such as {examples}.')

    def _select_chains[H: Header](
        self, header_type: type[H], where: str, *values: str, indexed_by_id: bool = False
    ) -> list[Chain[H]]:
        # The unary plus disables the index on `kind`, so that SQLite uses the more selective one on `id`.
        kind = "+kind" if indexed_by_id else "kind"
        rows = self.db.query(
            f"select id, time, header, head, sealed, writer from chains where {kind} = ? and {where} order by time, id",
            [header_type.__struct_config__.tag, *values],
        )
        decode = msgspec.json.Decoder(header_type).decode
        try:
            return [
                Chain(chain, time, decode(data), head.hex(), bool(sealed), writer)
                for chain, time, data, head, sealed, writer in rows
            ]
        except (msgspec.DecodeError, TypeError, AttributeError) as error:
            raise CorruptChainError(f"{self.path}: a chain's header cannot be read: {error}") from error


class _BatchField(msgspec.Struct):
    batch: str | None = None
