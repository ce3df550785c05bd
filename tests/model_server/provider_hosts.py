"""Records one client with and without the proxy against a mock that has the providers' own host names.

Run it in new network and mount namespaces, with a directory, an arm and the user's environment as arguments. It writes
the requests that the mock received in each run to requests.json.
"""

import json
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import h11
import trustme
from wsproto import Connection, ConnectionType
from wsproto.events import TextMessage
from wsproto.extensions import PerMessageDeflate

from tests.model_server.proxies import create_server_context, serve_connections
from tests.recording import record_arm
from tracebench.drivers.base import load_driver
from tracebench.model_server.hosts import Origin
from tracebench.model_server.scripted import ScriptedModel

HOSTS = ("api.anthropic.com", "api.openai.com", "chatgpt.com", "generativelanguage.googleapis.com")


def iter_requests(data):
    """Yield the requests and WebSocket messages in `data`, which a client sent on one connection."""
    while data:
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(data)
        head, body = parser.next_event(), b""
        while isinstance(event := parser.next_event(), h11.Data):
            body += event.data
        headers = [f"{name.decode()}: {value.decode()}" for name, value in head.headers.raw_items()]
        yield {"target": head.target.decode(), "headers": headers, "body": body.decode()}
        data = parser.trailing_data[0]
        if b"upgrade" in dict(head.headers):
            extension = PerMessageDeflate()
            extension.finalize(extension.name)
            frames = Connection(ConnectionType.SERVER, [extension], data)
            for event in frames.events():
                if isinstance(event, TextMessage):
                    yield {"body": event.data}
            return


def record_requests(directory, arm, environ, tls_context):
    streams = []

    def copy_stream(source, destination, copy):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                copy += data
                destination.sendall(data)

    def handle(connection):
        with (
            tls_context.wrap_socket(connection, server_side=True) as tls,
            socket.create_connection(Origin.from_url(model.url)[1:]) as upstream,
        ):
            streams.append(stream := bytearray())
            threading.Thread(target=copy_stream, args=(upstream, tls, bytearray()), daemon=True).start()
            copy_stream(tls, upstream, stream)

    with ScriptedModel(load_driver(arm["client"]).dialect, lambda event: None) as model, serve_connections(handle, 443):
        run = record_arm(directory, arm, bench={"sandbox": "off"}, rehearse=False, environ=environ)
    assert run.parse_trajectory().completed, (run.termination, run.full_text[-3000:])
    assert bool(run.select_events("model", "request")) == arm["record_model"]
    return [request for stream in streams for request in iter_requests(bytes(stream))]


def main():
    directory, arm, environ = Path(sys.argv[1]), json.loads(sys.argv[2]), json.loads(sys.argv[3])
    (directory / "hosts").write_text(f"127.0.0.1 localhost {' '.join(HOSTS)}\n")
    subprocess.run(["mount", "--bind", directory / "hosts", "/etc/hosts"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    environ |= dict.fromkeys(("NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE"), str(directory / "ca.pem"))
    tls_context = create_server_context(authority, *HOSTS)
    runs = [record_requests(directory, arm | {"record_model": flag}, environ, tls_context) for flag in (False, True)]
    (directory / "requests.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    main()
