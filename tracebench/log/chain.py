"""Converts events to rows and back: blocks, compression and the hash chain."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import groupby
from operator import attrgetter

import msgspec
import zstandard
from msgspec.structs import astuple

from tracebench.errors import CorruptChainError
from tracebench.log.events import Event, Phase, Source

MAX_CHAIN_BYTES = 512 << 20
MAX_CHAIN_EVENTS = 1_000_000
CHAIN_LIMIT_TEXT = f"the limit of {MAX_CHAIN_BYTES >> 20} MiB or {MAX_CHAIN_EVENTS:,} events"
MAX_LINE_BYTES = 128 << 20
"""A longer line is split across several events."""

# Writers never close their zstd frame, since any row may be the last. Readers close it with an empty final block.
_END_OF_FRAME = b"\x01\x00\x00"

_get_labels = attrgetter("source", "kind", "phase", "turn", "origin", "masked")
_decode_block = msgspec.msgpack.Decoder(tuple[list[int], list[bytes]]).decode


class Row(msgspec.Struct, gc=False):
    """A row of table `events`: consecutive events that differ only in `time` and `data`.

    The field names are the SQL columns, and their order is hashed.
    """

    chain: str
    seq: int
    time: int
    source: Source
    kind: str
    phase: Phase | None
    turn: int | None
    origin: str
    masked: int
    events: int
    size: int
    block: bytes
    digest: bytes

    def compute_digest(self, previous: bytes) -> bytes:
        """Return the digest of this row, chained to `previous`, the digest of the row before it."""
        return sha256(previous + msgspec.msgpack.encode(astuple(self)[:-2]) + self.block).digest()


class RowPacker:
    """Packs one chain's events into rows. They share one zstd stream, so a row compresses against earlier ones."""

    def __init__(self, chain: str) -> None:
        self.chain_id = chain
        self.head = b""
        self._seq = 0
        self._stream = zstandard.ZstdCompressor().compressobj()

    def pack_events(self, events: Iterable[Event]) -> Iterator[Row]:
        """Yield the rows that hold `events`, and advance `head`."""
        for (source, kind, phase, turn, origin, masked), group in groupby(events, _get_labels):
            block = list(group)
            encoded = msgspec.msgpack.encode(([event.time for event in block], [event.data for event in block]))
            compressed = self._stream.compress(encoded) + self._stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
            # A file name need not be UTF-8, and SQLite's text must be.
            labels = source, kind, phase, turn, origin.encode(errors="backslashreplace").decode(), int(masked)
            row = Row(self.chain_id, self._seq, block[0].time, *labels, len(block), len(encoded), compressed, b"")
            self.head = row.digest = row.compute_digest(self.head)
            self._seq += 1
            yield row


def verify_rows(rows: Sequence[Row]) -> None:
    """Raise `CorruptChainError` if one of `rows` was modified, removed or reordered."""
    head = b""
    for seq, row in enumerate(rows):
        if row.seq != seq:
            raise CorruptChainError(f"chain {row.chain}: row {seq} is missing")
        if not isinstance(row.block, bytes) or row.compute_digest(head) != row.digest:
            raise CorruptChainError(f"chain {row.chain}: row {seq} was changed or moved")
        head = row.digest


def exceeds_chain_limit(rows: Sequence[Row]) -> bool:
    """Return whether `rows` declare more bytes or events than a chain may hold."""
    return sum(abs(row.size) for row in rows) > MAX_CHAIN_BYTES or sum(row.events for row in rows) > MAX_CHAIN_EVENTS


def unpack_rows(rows: Sequence[Row]) -> list[Event]:
    """Return the events in `rows`, which are a prefix of one chain, after verifying their digests."""
    verify_rows(rows)
    # A stream reader decompresses only the requested size, which bounds memory use on a malformed block.
    stream = zstandard.ZstdDecompressor().stream_reader(b"".join([*(row.block for row in rows), _END_OF_FRAME]))
    events: list[Event] = []
    try:
        if exceeds_chain_limit(rows):
            raise ValueError(f"it exceeds {CHAIN_LIMIT_TEXT}")
        for row in rows:
            times, data = _decode_block(stream.read(abs(row.size)))
            if not len(times) == len(data) == row.events:
                raise ValueError(f"row {row.seq} does not hold {row.events} events")
            source, kind, phase, turn, origin, masked = _get_labels(row)
            for time, line in zip(times, data, strict=False):
                events.append(Event(time, source, kind, line, phase, turn, origin, masked != 0))
    except (ValueError, TypeError, zstandard.ZstdError) as error:
        raise CorruptChainError(f"chain {rows[0].chain} cannot be read: {error}") from error
    return events
