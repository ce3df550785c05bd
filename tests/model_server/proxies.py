"""A proxy in this process, raw upstream servers for it, and readers of what it recorded."""

import socket
import ssl
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from tracebench.log.records import RequestStart, ResponseEnd, find_last_record
from tracebench.model_server.budget import RunBudget
from tracebench.model_server.certificates import CertificateAuthority
from tracebench.model_server.hosts import Origin
from tracebench.model_server.proxy import ModelProxy
from tracebench.model_server.upstream import Network
from tracebench.model_server.vault import CredentialVault
from tracebench.runtime.credentials import Credentials
from tracebench.runtime.recorder import EventRecorder

KEY = "sk-made-up-7Hq2Lm9Xw4Zt"
TIMEOUT_SECONDS = 20


@contextmanager
def serve_connections(handle, port=0):
    """Call `handle` with each connection to a loopback port, in a thread, and yield the port."""

    def handle_connection(connection):
        with connection, suppress(OSError):
            handle(connection)

    def accept_connections():
        with suppress(OSError):
            while True:
                threading.Thread(target=handle_connection, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", port)) as listener:
        threading.Thread(target=accept_connections, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def read_until(connection, suffix):
    """Return the bytes of `connection` up to and including `suffix`, or up to EOF."""
    data = b""
    while not data.endswith(suffix) and (byte := connection.recv(1)):
        data += byte
    return data


def read_to_end(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def create_server_context(authority, *hosts):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*hosts).configure_cert(context)
    return context


@contextmanager
def open_proxy(directory, hosts=("api.example.test",), *, environ=(), budget=None, sink=None, **options):
    """Yield a proxy for `hosts`, with its events and a placeholder of `KEY` that is valid for the first host."""
    events = []
    recorder = EventRecorder(sink)
    recorder.observers.append(events.append)
    authority = CertificateAuthority({})
    vault = CredentialVault(Credentials(kind="api-key", env={"KEY": KEY}, hosts=[hosts[0]]))
    tls_context = ssl.create_default_context(cafile=authority.write_bundles(directory)["NODE_EXTRA_CA_CERTS"])
    proxy = ModelProxy(
        directory,
        recorder,
        map(Origin.from_url, hosts),
        authority=authority,
        network=Network(dict(environ)),
        vault=vault,
        budget=budget or RunBudget({}),
        **options,
    )

    def connect():
        return socket.create_connection(Origin.from_url(proxy.url)[1:], TIMEOUT_SECONDS)

    def connect_tls(host=hosts[0]):
        connection = connect()
        connection.sendall(f"CONNECT {host}:443 HTTP/1.1\r\nHost: {host}:443\r\n\r\n".encode())
        assert read_until(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 200")
        return tls_context.wrap_socket(connection, server_hostname=host)

    placeholder = vault.run_credentials.env["KEY"].encode()
    with proxy:
        yield SimpleNamespace(
            proxy=proxy,
            recorder=recorder,
            events=events,
            placeholder=placeholder,
            connect=connect,
            connect_tls=connect_tls,
        )


def list_exchanges(events):
    """Return the records and bodies of each exchange in `events`."""
    exchanges = []
    for origin in [event.origin for event in events if event.kind == "request.start"]:
        own_events = [event for event in events if event.origin == origin]
        bodies = {event.kind: event.data for event in own_events}
        exchanges.append(
            SimpleNamespace(
                start=find_last_record(own_events, RequestStart),
                end=find_last_record(own_events, ResponseEnd),
                request=bodies.get("request"),
                response=bodies.get("response"),
            )
        )
    return exchanges
