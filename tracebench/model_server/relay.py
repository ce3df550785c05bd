"""Relays the HTTP/1.1 traffic of one connection. Bytes are forwarded as they arrive, and parsed only as a copy."""

from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
lazy import asyncio
lazy from http import HTTPStatus

import msgspec
from msgspec.structs import replace
lazy import h11

from tracebench.log.records import RequestStart
from tracebench.model_server.exchanges import Exchange, ExchangeLog, select_headers
from tracebench.model_server.hosts import Origin
from tracebench.model_server.streams import CHUNK_BYTES, forward_stream
from tracebench.model_server.upstream import MAX_HEAD_BYTES, Connection, ProxyError, encode_head
from tracebench.model_server.websocket import WebSocketObserver, encode_server_message

_PROXY_HEADERS = (b"proxy-authorization", b"proxy-connection")
# Codex retries a 402 or 403. Every client stops at a 400.
_BUDGET_STATUS = 400


class Route(NamedTuple):
    """How the requests for one origin are handled."""

    origin: Origin
    connect: Callable[[], Awaitable[Connection]]
    log: ExchangeLog | None = None
    """None if the requests are not recorded."""
    insert_secrets: Callable[[bytes, bytes], bytes] = lambda name, value: value
    """Maps the lower-case name of a header, or `b""` for the request target, and its value to the forwarded value."""
    added_headers: tuple[tuple[bytes, bytes], ...] = ()
    listener_authority: bytes = b""
    """The Host header of a client whose URL for `origin` was rewritten to a listener of the proxy."""


class RequestReader:
    """Reads the requests of a client."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader
        self._buffer = b""
        self._body_bytes: int | None = 0
        """The unread length of the current request's body, or None if it is chunked."""

    async def read_chunk(self) -> bytes:
        """Return the next unparsed bytes, or `b""` at EOF."""
        chunk, self._buffer = self._buffer, b""
        return chunk or await self._reader.read(CHUNK_BYTES)

    async def read_head(self) -> h11.Request | None:
        """Return the head of the next request, or None at EOF. Raise `h11.RemoteProtocolError` if it is malformed."""
        self._parser = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self.read_chunk())
        if not isinstance(event, h11.Request):
            return None
        self._buffer = self._parser.trailing_data[0]
        headers = dict(event.headers)
        self._body_bytes = None if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        return event

    async def read_body(self, exchange: Exchange, writer: asyncio.StreamWriter | None) -> None:
        """Pass the body of the current request to `exchange`, and to `writer` with its original framing."""
        if self._body_bytes is None:
            await self._read_chunked_body(exchange, writer)
        while self._body_bytes:
            if not (chunk := await self.read_chunk()):
                raise h11.RemoteProtocolError(f"the body ended {self._body_bytes} bytes before its Content-Length")
            chunk, self._buffer = chunk[: self._body_bytes], chunk[self._body_bytes :]
            self._body_bytes -= len(chunk)
            if writer:
                writer.write(chunk)
            exchange.add_request_chunk(chunk)
            if writer:
                await writer.drain()

    async def _read_chunked_body(self, exchange: Exchange, writer: asyncio.StreamWriter | None) -> None:
        chunk, self._buffer = self._buffer, b""
        while True:
            while isinstance(event := self._parser.next_event(), h11.Data):
                exchange.add_request_chunk(event.data)
            if event is not h11.NEED_DATA:
                self._buffer = self._parser.trailing_data[0]
            if writer:
                writer.write(chunk[: len(chunk) - len(self._buffer)])
                await writer.drain()
            if event is not h11.NEED_DATA:
                return
            chunk = await self.read_chunk()
            self._parser.receive_data(chunk)


class HttpRelay:
    """Relays requests for `route` over one upstream connection, which lives as long as the client's.

    `template` has the connection number and caller of each request. An error in recording is passed to `on_error`.
    """

    def __init__(
        self,
        requests: RequestReader,
        writer: asyncio.StreamWriter,
        route: Route,
        template: RequestStart,
        on_error: Callable[[Exception], object],
    ) -> None:
        self._requests = requests
        self._writer = writer
        self._route = route
        self._template = template
        self._on_error = on_error
        self._pending: deque[tuple[Exchange, h11.Connection]] = deque()
        self._websocket: WebSocketObserver | None = None
        self._is_upgraded = False
        self._has_answered = asyncio.Event()

    async def relay_requests(self, request: h11.Request) -> h11.Request | None:
        """Relay `request` and those that follow it. Return the first request for another origin, if there is one."""
        try:
            upstream = await self._route.connect()
        except (OSError, ProxyError) as error:
            message = f"cannot connect to {self._route.origin.authority}: {error or type(error).__name__}"
            await self._reject_request(self._create_exchange(request), 502, "api_error", message)
            raise
        sender = asyncio.create_task(self._forward_requests(request, upstream))
        receiver = asyncio.create_task(self._forward_responses(upstream))
        try:
            await asyncio.wait((sender, receiver), return_when=asyncio.FIRST_COMPLETED)
            if sender.done():
                return sender.result()
            receiver.result()
            return None
        finally:
            cause = "the server" if receiver.done() else "the client" if sender.done() else "the end of the run"
            self._end_exchanges(f"{cause} closed the connection")
            upstream.writer.transport.abort()
            sender.cancel()
            receiver.cancel()
            await asyncio.gather(sender, receiver, return_exceptions=True)

    async def _forward_requests(self, first_request: h11.Request, upstream: Connection) -> h11.Request | None:
        request: h11.Request | None = first_request
        while request and split_target(request)[0] in (None, self._route.origin):
            exchange = self._create_exchange(request)
            is_upgrade = any(name == b"upgrade" for name, _ in request.headers)
            if not is_upgrade and (log := self._route.log) and (error := await log.check_budget(exchange.start)):
                await self._reject_request(exchange, _BUDGET_STATUS, "billing_error", str(error))
                log.recorder.abort_run(error)
                return None
            parser = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
            parser.send(request)
            self._pending.append((exchange, parser))
            self._has_answered.clear()
            upstream.writer.write(self._encode_request_head(request, upstream))
            await self._requests.read_body(exchange, upstream.writer)
            if is_upgrade:
                await self._has_answered.wait()
            if self._is_upgraded:
                await self._forward_client_frames(exchange.start, upstream.writer)
                return None
            exchange.end_request()
            request = await self._requests.read_head()
        return request

    async def _forward_client_frames(self, start: RequestStart, writer: asyncio.StreamWriter) -> None:
        log, start = self._route.log, replace(start, transport="websocket")
        while chunk := await self._requests.read_chunk():
            if log and self._websocket and (error := await log.check_budget(start)):
                # Control frames and the start of a message cost nothing, so only the end of a message is withheld.
                for exchange, _ in self._websocket.read_requests(chunk):
                    exchange.end_with_rejection(_BUDGET_STATUS, str(error))
                    body = _encode_error(_BUDGET_STATUS, "billing_error", str(error))
                    self._writer.write(encode_server_message(body.decode()))
                    log.recorder.abort_run(error)
                    return
                writer.write(chunk)
            else:
                writer.write(chunk)
                if self._websocket:
                    self._observe_chunk(self._websocket.on_client_data, chunk)
            await writer.drain()

    async def _forward_responses(self, upstream: Connection) -> None:
        await forward_stream(upstream, self._writer, partial(self._observe_chunk, self._on_server_data))
        if self._pending and self._pending[0][0].end.status:
            self._observe_chunk(self._on_server_data, b"")  # EOF ends a body that has no length.

    def _observe_chunk(self, observe: Callable[[bytes], None], chunk: bytes) -> None:
        try:
            observe(chunk)
        except Exception as error:  # A fault in recording must not fail the request.
            self._on_error(error)

    def _on_server_data(self, chunk: bytes) -> None:
        while self._pending:
            exchange, parser = self._pending[0]
            try:
                if parser.their_state is h11.ERROR:
                    exchange.add_response_chunk(chunk)
                    return
                if not self._parse_response(exchange, parser, chunk):
                    return
            except h11.RemoteProtocolError:
                if chunk:
                    exchange.response_body.encoding = "http"
                    exchange.add_response_chunk(chunk)
                self._has_answered.set()
                return
            self._pending.popleft()
            self._has_answered.set()
            if not (chunk := parser.trailing_data[0]):
                return
        if self._websocket:
            self._websocket.on_server_data(chunk)

    def _parse_response(self, exchange: Exchange, parser: h11.Connection, chunk: bytes) -> bool:
        """Pass `chunk` of the response to `exchange`, and return whether the response has ended."""
        parser.receive_data(chunk)
        while True:
            match parser.next_event():
                case h11.InformationalResponse(status_code=101) as response:
                    self._switch_protocol(exchange, response)
                    return True
                case h11.InformationalResponse():
                    pass
                case h11.Response() as response:
                    exchange.start_response(response.status_code, response.headers)
                case h11.Data(data=data):
                    exchange.add_response_chunk(data)
                case h11.EndOfMessage():
                    exchange.end_response()
                    return True
                case _:
                    return False

    def _switch_protocol(self, upgrade: Exchange, response: h11.InformationalResponse) -> None:
        self._is_upgraded = True
        if not self._route.log:
            return
        start = replace(upgrade.start, transport="websocket", url=f"ws{upgrade.start.url.removeprefix('http')}")

        def create_exchange() -> Exchange:
            exchange = Exchange(self._route.log, start)
            exchange.end.headers = select_headers(response.headers)
            return exchange

        extensions = dict(response.headers).get(b"sec-websocket-extensions", b"").decode("latin-1")
        self._websocket = WebSocketObserver(extensions, create_exchange)

    def _create_exchange(self, request: h11.Request) -> Exchange:
        url = self._route.origin.url + split_target(request)[1].decode("latin-1")
        start = replace(
            self._template, method=request.method.decode(), url=url, headers=select_headers(request.headers)
        )
        return Exchange(self._route.log, start)

    def _encode_request_head(self, request: h11.Request, upstream: Connection) -> bytes:
        origin, insert_secrets = self._route.origin, self._route.insert_secrets
        headers = []
        for name, value in request.headers.raw_items():
            if name.lower() == b"host" and value == self._route.listener_authority:
                headers.append((name, origin.authority.encode()))
            elif name.lower() not in _PROXY_HEADERS:
                headers.append((name, value))
        target = split_target(request)[1]
        # A server that hosts many sites routes by the Host header, so a secret requires that one to match too.
        hosts = {value.decode("latin-1").lower() for name, value in headers if name.lower() == b"host"}
        if hosts <= {origin.authority, origin.address}:
            headers = [(name, insert_secrets(name.lower(), value)) for name, value in headers]
            target = insert_secrets(b"", target)
        headers += self._route.added_headers
        if upstream.proxy_headers is not None:
            target = origin.url.encode() + target
            headers += upstream.proxy_headers
        return encode_head(b"%s %s HTTP/%s" % (request.method, target, request.http_version), headers)

    async def _reject_request(self, exchange: Exchange, status: int, error_type: str, message: str) -> None:
        write_error_response(self._writer, status, message, error_type)
        try:
            with suppress(h11.RemoteProtocolError, OSError):
                await self._requests.read_body(exchange, None)
        finally:
            exchange.end_with_rejection(status, message)

    def _end_exchanges(self, error: str) -> None:
        while self._pending:
            self._pending.popleft()[0].end_response(error)
        if self._websocket:
            self._websocket.end_exchanges(error)


def split_target(request: h11.Request) -> tuple[Origin | None, bytes]:
    """Return the origin that the target of `request` names, if any, and its path and query."""
    if request.method == b"CONNECT":
        return Origin.from_url(request.target.decode("latin-1")), b""
    scheme, separator, remainder = request.target.partition(b"://")
    if not separator or not scheme.isalpha():
        return None, request.target
    authority, _, path = remainder.partition(b"/")
    return Origin.from_url((scheme + separator + authority).decode("latin-1")), b"/" + path


def write_error_response(
    writer: asyncio.StreamWriter, status: int, message: str, error_type: str = "api_error"
) -> None:
    """Write the proxy's own response, which is the last one of its connection."""
    body = _encode_error(status, error_type, message)
    headers = [
        (b"Content-Type", b"application/json"),
        (b"Content-Length", b"%d" % len(body)),
        (b"Connection", b"close"),
    ]
    writer.write(encode_head(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), headers) + body)


def _encode_error(status: int, error_type: str, message: str) -> bytes:
    error = {"type": error_type, "code": error_type, "message": f"tracebench: {message}"}
    return msgspec.json.encode({"type": "error", "status": status, "error": error})
