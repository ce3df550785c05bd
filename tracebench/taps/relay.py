"""The tap for HTTP: a loopback relay to one hook or MCP server. It spools bodies, never headers."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import httpx2
lazy from aiohttp import web

from tracebench import sse
from tracebench.errors import TracebenchError
from tracebench.loopback import HOST, ForwardedResponse, Forwarder, LoopbackServer, UpstreamError, read_body
from tracebench.taps.tap import FAILURE, STDERR, STDIN, STDOUT, SpoolWriter


def parse_http_url(url: str, owner: str) -> httpx2.URL:
    """Return `url` parsed. Raises TracebenchError, prefixed with `owner`, unless it is an HTTP(S) URL with a host."""
    with suppress(httpx2.InvalidURL):
        parsed_url = httpx2.URL(url)
        if parsed_url.scheme in ("http", "https") and parsed_url.host:
            return parsed_url
    # The value is omitted because a URL may contain a secret.
    raise TracebenchError(f"{owner}: the url must start with http:// or https:// and include a host.")


class Relay:
    """Inside `with`, forwards requests from `self.url` to `url` and records them in `spool_directory`.

    `self.url` has the same path as `url`, so that relative URLs in responses also resolve to the relay.
    `create_loopback_socket` is as for `Forwarder`.
    """

    def __init__(
        self,
        spool_directory: Path,
        role: Literal["hook", "server"],
        name: str,
        url: str,
        create_loopback_socket: Callable[[int], socket.socket] | None = None,
    ) -> None:
        upstream_url = parse_http_url(url, f'{role} "{name}"')
        self._spool_directory = spool_directory
        self._role = role
        self._name = name
        self._origin = f"{upstream_url.scheme}://{upstream_url.netloc.decode()}"
        self._server_writer: _RelaySpoolWriter | None = None
        self._forwarder = Forwarder(self._origin, create_loopback_socket)
        # A client cancels a request by disconnecting, and the upstream server must see that even while it is idle.
        self._server = LoopbackServer(self._handle_request, cancel_on_disconnect=True, on_close=self._forwarder.close)
        self.port = self._server.port
        self.url = str(upstream_url.copy_with(scheme="http", host=HOST, port=self._server.port))

    def __enter__(self) -> Self:
        self._server.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.__exit__()
        self._server_writer = None

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.headers.get("host") != f"{HOST}:{self._server.port}":
            return web.Response(status=421)  # Prevents DNS rebinding.
        if request.method not in ("GET", "POST", "DELETE"):
            return web.Response(status=501)
        body = await read_body(request)
        if self._role == "hook":
            return await self._forward_hook_call(request, body)
        return await self._forward_mcp_request(request, body)

    def _create_writer(self) -> _RelaySpoolWriter:
        # Only the origin is recorded, because the path or query may contain a secret.
        return _RelaySpoolWriter(str(self._spool_directory), self._role, self._name, [self._origin])

    async def _forward_hook_call(self, request: web.BaseRequest, body: bytes) -> web.StreamResponse:
        """Forward `request`, and record it in a new spool file as one hook process."""
        writer = self._create_writer()
        writer.write_frame(STDIN, body)
        start_ns = time.monotonic_ns()
        try:
            async with self._forwarder.forward_request(request, body) as response:
                await response.forward_body(lambda chunk: writer.write_frame(STDOUT, chunk))
                exit_code = 0 if 200 <= response.status < 300 else response.status
                writer.write_exit(exit_code, time.monotonic_ns() - start_ns)
                return response.downstream
        except UpstreamError as error:
            writer.write_frame(FAILURE, str(error).encode())
            raise
        finally:
            for kind in (STDIN, STDOUT, STDERR):
                writer.write_frame(kind, b"")

    async def _forward_mcp_request(self, request: web.BaseRequest, body: bytes) -> web.StreamResponse:
        """Forward `request`, and record its messages in the spool file that all requests of one client share."""
        # The spool reader deletes the file after the client exits, so the next client gets a new one.
        if self._server_writer is None or not os.fstat(self._server_writer.fd).st_nlink:
            self._server_writer = self._create_writer()
        writer = self._server_writer
        writer.write_message(STDIN, body)
        try:
            async with self._forwarder.forward_request(request, body) as response:
                if response.media_type == sse.MEDIA_TYPE:
                    await _forward_event_stream(response, writer)
                else:
                    await _forward_single_body(response, writer)
                    # GET (the event stream) and DELETE (session termination) are optional for a server.
                    if response.status >= 400 and request.method == "POST":
                        writer.write_message(STDERR, b"HTTP %d" % response.status)
                return response.downstream
        except UpstreamError as error:
            writer.write_message(STDERR, str(error).encode())
            raise


async def _forward_event_stream(response: ForwardedResponse, writer: _RelaySpoolWriter) -> None:
    reader = sse.EventStreamReader()

    def on_chunk(chunk: bytes) -> None:
        for event in reader.feed_chunk(chunk):
            if event.type == sse.DEFAULT_EVENT_TYPE:
                writer.write_message(STDOUT, event.data)

    await response.forward_body(on_chunk)


async def _forward_single_body(response: ForwardedResponse, writer: _RelaySpoolWriter) -> None:
    chunks = []
    last_chunk_time_ns = 0

    def on_chunk(chunk: bytes) -> None:
        nonlocal last_chunk_time_ns
        last_chunk_time_ns = time.monotonic_ns()
        chunks.append(chunk)

    await response.forward_body(on_chunk)
    writer.write_message(STDOUT if "json" in response.media_type else STDERR, b"".join(chunks), last_chunk_time_ns)


class _RelaySpoolWriter(SpoolWriter):
    """A spool writer that closes its file when the last request that references it has ended."""

    def __del__(self) -> None:
        if hasattr(self, "fd"):
            os.close(self.fd)

    def write_message(self, kind: int, message: bytes, time_ns: int = 0) -> None:
        """Write `message` as one line, unless it is blank. In JSON, a raw line break is equivalent to a space."""
        if message := message.strip():
            self.write_frame(kind, b" ".join(message.splitlines()) + b"\n", time_ns)
