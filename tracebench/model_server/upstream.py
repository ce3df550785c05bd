"""Opens the proxy's outgoing connections: directly, through the user's own proxy, or to a local model server."""

import re
import socket
from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
lazy import asyncio
lazy import ssl
lazy from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

lazy import python_socks
lazy from python_socks.async_.asyncio import Proxy as SocksProxy

from tracebench.errors import TracebenchError
from tracebench.loopback import HOST
from tracebench.model_server.certificates import get_client_context
from tracebench.model_server.hosts import Origin

MAX_HEAD_BYTES = 1 << 20
"""The limit of a request's or response's first line and headers."""
_HAPPY_EYEBALLS_SECONDS = 0.25
_SOCKS_SCHEME = re.compile(r"socks(?:(4)a?|5h?)?://", re.IGNORECASE)


class ProxyError(TracebenchError):
    """A failure that the run would not have without the proxy, and that every later run would have too."""


class Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    proxy_headers: list[tuple[bytes, bytes]] | None = None
    """Set if the peer is the user's proxy, which expects these headers and a whole URL in each request."""


class Network:
    """Connects to hosts with the proxy and CA variables of the user's `environ`.

    With `create_socket`, it connects only to the loopback interface of the network that those sockets belong to.
    """

    def __init__(self, environ: Mapping[str, str], create_socket: Callable[[], socket.socket] | None = None) -> None:
        self._create_socket = create_socket
        self._environ = environ

    async def open_http_connection(self, origin: Origin) -> Connection:
        """Return a connection that accepts HTTP requests for `origin`. Raise OSError or `ProxyError`."""
        if origin.scheme == "http":
            return await self._connect_to_proxy(origin) or await self._connect_directly(origin)
        connection = await self.open_tunnel(origin)
        await self._start_tls(connection, origin)
        return connection

    async def open_tunnel(self, origin: Origin) -> Connection:
        """Return a TCP connection to the host and port of `origin`."""
        connection = await self._connect_to_proxy(origin)
        if connection is None:
            return await self._connect_directly(origin)
        if connection.proxy_headers is None:  # A SOCKS proxy has already connected it to `origin`.
            return connection
        reader, writer, proxy_headers = connection
        address = origin.address.encode()
        writer.write(encode_head(b"CONNECT %s HTTP/1.1" % address, [(b"Host", address), *(proxy_headers or ())]))
        try:
            status = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")[2][:3].decode(errors="replace")
        except asyncio.IncompleteReadError, asyncio.LimitOverrunError:
            status = "no status"
        if not status.startswith("2"):
            writer.close()
            raise ConnectionError(f"your proxy answered CONNECT with {status}")
        return Connection(reader, writer)

    async def _connect_directly(self, origin: Origin) -> Connection:
        if self._create_socket:
            with self._create_socket() as connection:
                connection.setblocking(False)
                await asyncio.get_running_loop().sock_connect(connection, (HOST, origin.port))
                return Connection(*await asyncio.open_connection(sock=connection.dup(), limit=MAX_HEAD_BYTES))
        streams = await asyncio.open_connection(
            origin.host, origin.port, limit=MAX_HEAD_BYTES, happy_eyeballs_delay=_HAPPY_EYEBALLS_SECONDS
        )
        return Connection(*streams)

    async def _connect_to_proxy(self, origin: Origin) -> Connection | None:
        """Return a connection to the user's proxy for `origin`, or None if there is none."""
        url = self._get_variable(f"{origin.scheme}_proxy") or self._get_variable("all_proxy")
        if not url or origin.is_loopback or _matches_no_proxy(origin, self._get_variable("no_proxy")):
            return None
        try:
            if match := _SOCKS_SCHEME.match(url):
                return await _connect_through_socks(f"socks{match[1] or 5}://{url[match.end() :]}", origin)
            parts = urlsplit(url if "://" in url else f"http://{url}")
            proxy_origin = Origin.from_url(parts.geturl())
        except ValueError:
            raise ProxyError(
                f"{origin.scheme.upper()}_PROXY or ALL_PROXY is not a valid http, https or socks URL"
            ) from None
        connection = await self._connect_directly(proxy_origin)
        if proxy_origin.scheme == "https":
            await self._start_tls(connection, proxy_origin)
        login = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode())
        headers = [(b"Proxy-Authorization", b"Basic " + login)] if parts.username else []
        return connection._replace(proxy_headers=headers)

    async def _start_tls(self, connection: Connection, origin: Origin) -> None:
        try:
            await connection.writer.start_tls(get_client_context(self._environ), server_hostname=origin.host)
        except ssl.SSLCertVerificationError as error:
            raise ProxyError(
                f"the certificate of {origin.authority} is not trusted ({error.verify_message}); "
                "SSL_CERT_FILE or NODE_EXTRA_CA_CERTS can name its CA"
            ) from None

    def _get_variable(self, name: str) -> str:
        return (self._environ.get(name) or self._environ.get(name.upper(), "")).strip()


async def _connect_through_socks(url: str, origin: Origin) -> Connection:
    """Return a connection to `origin` through the SOCKS proxy at `url`, which resolves the host name."""
    try:
        connection = await SocksProxy.from_url(url, rdns=True).connect(origin.host, origin.port)
    except python_socks.ProxyError as error:
        raise ConnectionError(f"your SOCKS proxy failed: {error}") from None
    return Connection(*await asyncio.open_connection(sock=connection, limit=MAX_HEAD_BYTES))


def _matches_no_proxy(origin: Origin, no_proxy: str) -> bool:
    """Return whether `no_proxy` lists `origin`: as `*`, a domain with an optional port, or an address range."""
    entries = no_proxy.replace("*.", ".").replace(",", " ").split()
    for entry in entries:
        with suppress(ValueError):
            if ip_address(origin.host) in ip_network(entry, strict=False):
                return True
    return "*" in entries or bool(proxy_bypass_environment(origin.address, {"no": ",".join(entries)}))


def encode_head(first_line: bytes, headers: list[tuple[bytes, bytes]]) -> bytes:
    """Return an HTTP head. Unlike h11's writer, this keeps the order of `headers`."""
    return b"\r\n".join([first_line, *(b"%s: %s" % header for header in headers), b"", b""])
