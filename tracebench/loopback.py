"""The HTTP server for every loopback endpoint, and a forwarder to an upstream server. Both use aiohttp.

Importing aiohttp takes about 0.2 s, so it is lazy here and in every module that defines a handler.
"""

import os
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Self
lazy import asyncio
lazy import logging
lazy from concurrent.futures import Future
lazy from ipaddress import ip_address
lazy from urllib.request import getproxies, proxy_bypass

lazy import aiohttp
lazy import httpx2
lazy from aiohttp import web
lazy from aiohttp.http import HttpProcessingError
lazy from yarl import URL

from tracebench.errors import TracebenchError

HOST = "127.0.0.1"

type Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_MAX_HEADER_BYTES = 1 << 16
_MAX_REDIRECTS = 20
_LOOPBACK_HOSTS = (HOST, "localhost", "::1")
# Hop-by-hop headers, and those that change because response bodies are forwarded decompressed.
_EXCLUDED_REQUEST_HEADERS = frozenset(
    {"host", "connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "expect"}
    | {"content-length", "accept-encoding"}
)
_EXCLUDED_RESPONSE_HEADERS = _EXCLUDED_REQUEST_HEADERS | {"content-encoding"}


class LoopbackServer:
    """Serves every request to `url` with `handler`, on an event loop in a background thread, inside `with`.

    The constructor binds `port` (0 selects a free one) and raises OSError if it cannot. If `handler` raises
    ConnectionError or TracebenchError, the connection is closed without a complete response and nothing is printed.
    With `cancel_on_disconnect`, a handler is cancelled when its client disconnects. On exit, all connections are
    closed, all handlers are cancelled, and then `on_close` is awaited.
    """

    def __init__(
        self,
        handler: Handler,
        port: int = 0,
        *,
        cancel_on_disconnect: bool = False,
        on_close: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._handler = handler
        self._cancel_on_disconnect = cancel_on_disconnect
        self._on_close = on_close
        self._socket = socket.create_server((HOST, port))
        self.port: int = self._socket.getsockname()[1]
        self.url = f"http://{HOST}:{self.port}"
        self._started: Future[None] = Future()
        self._stop_requested: Future[None] = Future()
        self._thread = threading.Thread(target=self._run_event_loop, name=f"loopback-{self.port}", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._started.result()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_requested.set_result(None)
        self._thread.join()

    def wait_closed(self) -> None:
        """Block until another thread stops the server or a signal raises an exception."""
        self._thread.join()

    def _run_event_loop(self) -> None:
        with self._socket:
            try:
                asyncio.run(self._serve_requests())
            except Exception as error:
                if self._started.done():
                    raise
                self._started.set_exception(error)

    async def _serve_requests(self) -> None:
        logger = logging.Logger(__name__)
        # aiohttp would print a malformed request, whose target or headers may contain a secret.
        logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
        protocol_factory = web.Server(
            self._handle_request,
            handler_cancellation=self._cancel_on_disconnect,
            logger=logger,
            access_log=None,
            auto_decompress=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )
        listener = await asyncio.get_running_loop().create_server(protocol_factory, sock=self._socket, backlog=128)
        self._started.set_result(None)
        await asyncio.wrap_future(self._stop_requested)
        listener.close()
        # A connection that was accepted just before the close may start a task while others are being cancelled.
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            listener.abort_clients()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if self._on_close:
            await self._on_close()

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            return await self._handler(request)
        except ConnectionError, TracebenchError:
            request.protocol.force_close()
            return web.Response()


async def read_body(request: web.BaseRequest) -> bytes:
    """Return the body of `request` as it was sent, with no size limit."""
    if request.headers.get("expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    return await request.content.read()


async def run_in_thread[T](function: Callable[[], T]) -> T:
    """Return `function()`, called in a daemon thread. Unlike `asyncio.to_thread`, it never delays a server's exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call_function, daemon=True).start()
    return await asyncio.wrap_future(future)


class UpstreamError(ConnectionError):
    """The upstream server sent no response. The message has no URL, since a path or query may contain a secret."""


class ForwardedResponse:
    """A response from the upstream server, whose status and headers have been sent to the client."""

    def __init__(self, upstream: aiohttp.ClientResponse, downstream: web.StreamResponse) -> None:
        self.status = upstream.status
        self.media_type = upstream.content_type
        self.downstream = downstream
        """The value for the handler to return, which ends the response."""
        self._upstream = upstream

    async def forward_body(self, on_chunk: Callable[[bytes], object]) -> None:
        """Pass each chunk of the body to `on_chunk` and then to the client, as soon as it arrives.

        Raises ConnectionError if either connection is lost, so that a truncated body is truncated for the client too.
        """
        try:
            async for chunk in self._upstream.content.iter_any():
                on_chunk(chunk)
                await self.downstream.write(chunk)
        except (aiohttp.ClientError, HttpProcessingError) as error:
            raise ConnectionError(type(error).__name__) from error


class Forwarder:
    """Forwards requests to `origin` (scheme, host and port), following redirects and decompressing response bodies.

    It uses the proxy and CA settings of the environment, but never a proxy for a loopback host. All its methods must
    run on one event loop. `create_loopback_socket` returns the socket of an address family for a loopback host.
    """

    def __init__(self, origin: str, create_loopback_socket: Callable[[int], socket.socket] | None = None) -> None:
        self._origin = origin
        self._create_loopback_socket = create_loopback_socket or socket.socket
        # The same trust store as the MCP SDK's client: SSL_CERT_FILE or SSL_CERT_DIR, else the operating system's.
        self._ssl_context = httpx2.create_ssl_context()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        # `trust_env` stays off, because it would also add credentials from ~/.netrc.
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=self._ssl_context, socket_factory=self._create_socket),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            middlewares=(_apply_proxy,),
            requote_redirect_url=False,
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )

    def _create_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        family, *_, address = address_info
        host = ip_address(address[0])
        return (
            self._create_loopback_socket(family) if host.is_loopback or host.is_unspecified else socket.socket(family)
        )

    async def close(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def forward_request(self, request: web.BaseRequest, body: bytes) -> AsyncIterator[ForwardedResponse]:
        """Send `request` upstream with `body`, and yield the response. Raises UpstreamError if there is none.

        Leaving the block before the end of the response body closes the upstream connection.
        """
        url = URL(self._origin + request.rel_url.raw_path_qs, encoded=True)
        headers = [item for item in request.headers.items() if item[0].lower() not in _EXCLUDED_REQUEST_HEADERS]
        try:
            upstream = await self._session.request(
                request.method, url, headers=headers, data=body or None, max_redirects=_MAX_REDIRECTS
            )
        except aiohttp.ClientError as error:
            raise UpstreamError(_describe_client_error(error)) from error
        async with upstream:
            headers = [item for item in upstream.headers.items() if item[0].lower() not in _EXCLUDED_RESPONSE_HEADERS]
            downstream = web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=headers)
            await downstream.prepare(request)
            yield ForwardedResponse(upstream, downstream)


def find_proxy_url(url: URL) -> URL | None:
    """Return the proxy that the environment specifies for `url`, or None. A loopback host is never proxied."""
    if url.host in _LOOPBACK_HOSTS:
        return None
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    return URL(proxy if "://" in proxy else f"http://{proxy}")


async def _apply_proxy(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """Set the proxy of `request`. As a middleware, it also runs for each redirect."""
    request.update_proxy(find_proxy_url(request.url), None, None)
    return await send(request)


def _describe_client_error(error: aiohttp.ClientError) -> str:
    description = type(error).__name__
    if isinstance(error, aiohttp.ClientConnectorError):
        if isinstance(error.os_error, ConnectionError) and error.errno:
            # asyncio replaces the cause, such as "Connection refused", with "Connect call failed".
            return f"{description}: {os.strerror(error.errno)}"
        return f"{description}: {error.os_error}"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"{description}: HTTP {error.status}"
    return description
