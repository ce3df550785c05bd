"""Forwards a stream from the callback that receives its bytes, which saves each chunk an event loop iteration."""

from collections.abc import Callable
from typing import Any, cast
lazy import asyncio

from tracebench.model_server.upstream import Connection

CHUNK_BYTES = 1 << 18


class _BypassProtocol:
    """Wraps the `protocol` of a stream. While that has no unread bytes and `writer` no unsent ones, it is bypassed."""

    def __init__(
        self, protocol: asyncio.Protocol, writer: asyncio.StreamWriter, forward: Callable[[bytes], None]
    ) -> None:
        self.is_stream_empty = False
        self._protocol = protocol
        self._writer = writer
        self._forward = forward

    def __getattr__(self, name: str) -> Any:
        return getattr(self._protocol, name)

    def data_received(self, data: bytes) -> None:
        if self.is_stream_empty and not (self._writer.is_closing() or self._writer.transport.get_write_buffer_size()):
            self._forward(data)
        else:
            self.is_stream_empty = False
            self._protocol.data_received(data)


async def forward_stream(source: Connection, writer: asyncio.StreamWriter, on_chunk: Callable[[bytes], None]) -> None:
    """Pass each chunk of `source` to `writer` and then to `on_chunk`, until EOF. A slow `writer` pauses `source`."""

    def forward_chunk(chunk: bytes) -> None:
        writer.write(chunk)
        on_chunk(chunk)

    transport = source.writer.transport
    bypass = _BypassProtocol(cast(asyncio.Protocol, transport.get_protocol()), writer, forward_chunk)
    transport.set_protocol(cast(asyncio.Protocol, bypass))
    while True:
        bypass.is_stream_empty = True  # If it is not, `read` returns before any callback runs.
        chunk = await source.reader.read(CHUNK_BYTES)
        bypass.is_stream_empty = False
        if not chunk:
            return
        forward_chunk(chunk)
        await writer.drain()
