"""The HTTPS proxy of one run. It records the traffic of model hosts, and tunnels other traffic unread.

It runs in the recorder's process and is the only holder of the credential, so no request succeeds after that dies.
"""

import socket
import sys
import threading
from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import Self
lazy import asyncio
lazy import ssl

lazy import h11

from tracebench.log.records import CallerRole, RequestStart
from tracebench.loopback import HOST
from tracebench.model_server.budget import RunBudget
from tracebench.model_server.callers import Caller, CallerFinder
from tracebench.model_server.certificates import CertificateAuthority
from tracebench.model_server.exchanges import ExchangeLog
from tracebench.model_server.hosts import Origin
from tracebench.model_server.provider_server import CALLER_HEADER
from tracebench.model_server.relay import (
    HttpRelay,
    RequestReader,
    Route,
    split_target,
    write_error_response,
)
from tracebench.model_server.streams import CHUNK_BYTES
from tracebench.model_server.upstream import MAX_HEAD_BYTES, Connection, Network, ProxyError
from tracebench.model_server.vault import CredentialVault
from tracebench.runtime.recorder import EventRecorder, FatalRunError
from tracebench.runtime.sandbox import Sandbox

PROXY_HINT = "To run without it, set record_model = false."
_SWITCH_INTERVAL_SECONDS = 0.0001
_MAX_FAILED_HANDSHAKES = 4
_CERTIFICATE_ALERTS = ("UNKNOWN_CA", "CERTIFICATE")


class ModelProxy:
    """Inside `with`, serves the processes of the run in `run_directory` at `url`.

    Requests for `model_origins` are written to `recorder`. With `upstream_url`, that plain HTTP server answers them in
    place of their hosts. Of the other hosts, only `allowed_origins` can be reached, unless that is None, and by
    a caller with one of `offline_roles` none. With `sandbox`, the proxy listens in its private network, and refuses the
    host's loopback.
    """

    def __init__(
        self,
        run_directory: Path,
        recorder: EventRecorder,
        model_origins: Iterable[Origin],
        *,
        authority: CertificateAuthority,
        network: Network,
        vault: CredentialVault,
        budget: RunBudget,
        upstream_url: str | None = None,
        sandbox: Sandbox | None = None,
        allowed_origins: list[Origin] | None = None,
        offline_roles: Collection[CallerRole] = (),
    ) -> None:
        self.budget = budget
        self._recorder = recorder
        self._model_origins = list(dict.fromkeys(model_origins))
        self._authority = authority
        self._network = network
        self._vault = vault
        self._upstream_origin = Origin.from_url(upstream_url) if upstream_url else None
        self._run_network = Network({}, sandbox.create_socket) if sandbox else network
        self._allowed_origins = allowed_origins
        self._offline_roles = offline_roles
        self._allows_loopback = sandbox is None
        self._callers = CallerFinder(run_directory)
        self._log = ExchangeLog(recorder, budget, self._report_failure)
        self._connection_numbers = count(1)
        self._has_client_request = False
        self._failed_handshake_count = 0
        # Programs bypass a proxy for loopback, so each loopback origin gets a listener that stands for it.
        origins = [None, *(origin for origin in self._model_origins if origin.is_loopback)]
        create_listener = sandbox.create_listener if sandbox else partial(socket.create_server, (HOST, 0))
        self._listeners = {origin: create_listener() for origin in origins}
        self.url = f"http://{HOST}:{self._listeners[None].getsockname()[1]}"
        self.listener_origins = {
            origin: Origin(origin.scheme, HOST, listener.getsockname()[1])
            for origin, listener in self._listeners.items()
            if origin
        }
        """By loopback model origin, the origin that the run must use in its place."""

    def __enter__(self) -> Self:
        # By default, a thread that stores or grades would delay each step of forwarding by up to 5 ms.
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        self._loop = asyncio.new_event_loop()
        self._stop_requested = asyncio.Event()
        self._thread = threading.Thread(target=self._run_event_loop, name="model-proxy", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop_requested.set)
        self._thread.join()
        self._log.close()

    def flush_log(self) -> None:
        """Block until every response that a process has received is in the log."""
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result()
        self._log.flush_writes()
        self._check_handshakes(1)

    def _run_event_loop(self) -> None:
        try:
            self._loop.run_until_complete(self._serve_connections())
        finally:
            self._loop.close()  # Unlike `asyncio.run`, this does not wait for a pending DNS lookup.

    async def _serve_connections(self) -> None:
        servers = [
            await asyncio.start_server(partial(self._handle_connection, origin), sock=listener, limit=MAX_HEAD_BYTES)
            for origin, listener in self._listeners.items()
        ]
        await self._stop_requested.wait()
        for server in servers:
            server.close()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for server in servers:
            server.abort_clients()
        await asyncio.sleep(0)

    async def _handle_connection(
        self, listener_origin: Origin | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        caller = None
        try:
            ports = writer.get_extra_info("peername")[1], writer.get_extra_info("sockname")[1]
            if caller := self._callers.find_caller(*ports):
                await self._serve_caller(caller, listener_origin, reader, writer)
            else:
                write_error_response(writer, 403, "this proxy serves only the user who started it")
        except h11.RemoteProtocolError, ValueError:
            write_error_response(writer, 400, "the request is not valid HTTP/1.1 for a proxy")
        except OSError, asyncio.CancelledError:
            pass  # The exchanges of the connection have recorded it.
        except Exception as error:
            # The agent's own commands may fail in any way.
            if not (isinstance(error, ProxyError) and caller and caller.role in ("tool", "unknown")):
                self._report_failure(error)
        finally:
            writer.close()

    async def _serve_caller(
        self, caller: Caller, origin: Origin | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Serve a connection to the proxy's port, or to the listener of `origin`."""
        requests = RequestReader(reader)
        if origin and origin.scheme == "https":
            request = await self._accept_tls(caller, HOST, requests, writer)
        else:
            request = await requests.read_head()
        if request and request.method == b"CONNECT" and (origin := split_target(request)[0]):
            plain_origin = origin._replace(scheme="http")
            if plain_origin.matches_any(self._model_origins):  # Node.js tunnels plain HTTP too.
                origin = plain_origin
            if not origin.matches_any(self._model_origins):
                await self._serve_tunnel(origin, caller, requests, writer)
                return
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            if origin.scheme == "https":
                request = await self._accept_tls(caller, origin.host, requests, writer)
            else:
                request = await requests.read_head()
        number = next(self._connection_numbers)
        template = RequestStart(method="", url="", connection=number, caller=caller.role, caller_name=caller.name)
        while request:
            target_origin = split_target(request)[0] or origin
            if target_origin is None:
                raise ValueError("the request target has no host")
            route = self._create_route(target_origin, caller)
            request = await HttpRelay(requests, writer, route, template, self._report_failure).relay_requests(request)

    async def _accept_tls(
        self, caller: Caller, host: str, requests: RequestReader, writer: asyncio.StreamWriter
    ) -> h11.Request | None:
        """Answer the TLS handshake as `host`, and return the first request."""
        request = None
        try:
            await writer.start_tls(self._authority.get_server_context(host))
            request = await requests.read_head()
        except ssl.SSLError as error:
            if any(alert in str(error.reason) for alert in _CERTIFICATE_ALERTS):
                process = f"{caller.role} {caller.name}".strip()
                raise ProxyError(f"a process ({process}) rejected the proxy's certificate for {host}") from None
            raise
        finally:
            if caller.role == "client":
                self._has_client_request |= request is not None
                self._failed_handshake_count += request is None
                self._check_handshakes(_MAX_FAILED_HANDSHAKES)
        return request

    def _check_handshakes(self, max_count: int) -> None:
        """Report a client that closed `max_count` connections and sent no request. Node.js rejects a CA in this way."""
        if self._failed_handshake_count >= max_count and not self._has_client_request:
            self._report_failure(ProxyError("the client sent no request after TLS, so it may not trust the run's CA"))

    def _create_route(self, origin: Origin, caller: Caller) -> Route:
        if not origin.matches_any(self._model_origins):
            return Route(origin, partial(self._connect_other_host, origin, caller, self._network.open_http_connection))
        listener_origin = self.listener_origins.get(origin)
        listener_authority = listener_origin.authority.encode() if listener_origin else b""
        if listener_origin and self._callers.is_run_server(origin.port):
            # The add-on is a proxy in front of this one. It gets no secret, and its own requests are recorded.
            self._vault.allow_upstream_hosts(origin)
            connect = partial(self._run_network.open_http_connection, origin)
            return Route(origin, connect, listener_authority=listener_authority)
        connect = partial(self._network.open_http_connection, self._upstream_origin or origin)
        added_headers = ((CALLER_HEADER.encode(), caller.role.encode()),) if self._upstream_origin else ()
        insert_secrets = partial(self._vault.insert_secrets, origin)
        return Route(origin, connect, self._log, insert_secrets, added_headers, listener_authority)

    async def _connect_other_host(
        self, origin: Origin, caller: Caller, connect: Callable[[Origin], Awaitable[Connection]]
    ) -> Connection:
        if caller.role in self._offline_roles:
            raise PermissionError("the scenario is `offline`, and this host is not in the arm's `model_hosts`")
        is_allowed = self._allowed_origins is None or origin.matches_any(self._allowed_origins)
        if not is_allowed or (origin.is_loopback and not self._allows_loopback):
            raise PermissionError("the arm's `network` does not allow this host")
        return await connect(origin)

    async def _serve_tunnel(
        self, origin: Origin, caller: Caller, requests: RequestReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            upstream = await self._connect_other_host(origin, caller, self._network.open_tunnel)
        except OSError as error:
            status = 403 if isinstance(error, PermissionError) else 502
            write_error_response(writer, status, f"cannot connect to {origin.address}: {error}")
            return
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        sender = asyncio.create_task(_copy_stream(requests.read_chunk, upstream.writer))
        try:
            await _copy_stream(partial(upstream.reader.read, CHUNK_BYTES), writer)
        finally:
            sender.cancel()
            upstream.writer.transport.abort()

    def _report_failure(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, ProxyError) else f"{type(error).__name__}: {error}"
        self._recorder.abort_run(FatalRunError(f"the model proxy failed: {cause}. {PROXY_HINT}"))


async def _copy_stream(read_chunk: Callable[[], Awaitable[bytes]], writer: asyncio.StreamWriter) -> None:
    """Copy a stream to `writer`, including its EOF. A failure of either side closes `writer`."""
    try:
        while chunk := await read_chunk():
            writer.write(chunk)
            await writer.drain()
        if writer.can_write_eof():
            writer.write_eof()
            return
    except OSError:
        pass
    writer.close()
