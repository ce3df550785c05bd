"""The latency that the model proxy, claude-tap and mitmproxy add to a streamed request. Each is a recording process.

They are compared twice: as HTTPS proxies with TLS on both sides, which is how ours runs against a provider, and over
plain HTTP as reverse proxies. The floor is a relay that only copies bytes, in Python with no event loop.
"""

import http.client
import json
import random
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from select import select
from statistics import median

import trustme

from tests.benchmarks.timing import print_heading, print_ratio
from tests.model_server.proxies import create_server_context, open_proxy, serve_connections
from tests.support import ROOT
from tracebench.log.store import Store
from tracebench.log.writer import ChainWriter
from tracebench.model_server.hosts import Origin

HOST = "127.0.0.1"
ROUNDS, CHUNKS, CHUNK_INTERVAL_SECONDS = 40, 10, 0.003
# No model answers at once. Against a server that does, storing the request also delays the response.
MODEL_DELAY_SECONDS = 0.02
LABELS = "first byte of a 200 KB request", "the same, from a server that takes 20 ms", "a streamed chunk"
PEERS = "claude-tap", "mitmproxy"
MESSAGES = [{"role": "user", "content": f"{index} " + "word " * 800} for index in range(50)]
BODY = json.dumps({"model": "m", "stream": True, "max_tokens": 100, "messages": MESSAGES}).encode()
CHUNK = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":0,"delta":%s}\n\n'


def accept_connection(connection, context):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return context.wrap_socket(connection, server_side=True) if context else connection


def answer_requests(connection):
    """Stream chunks that hold the time at which they were sent."""
    with connection, connection.makefile("rb") as stream:
        while stream.readline():
            headers = http.client.parse_headers(stream)
            stream.read(int(headers["content-length"]))
            if delay_seconds := float(headers["x-delay-seconds"]):
                time.sleep(delay_seconds)
            head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
            for _ in range(CHUNKS):
                chunk = CHUNK % json.dumps({"type": "text_delta", "text": str(time.monotonic())}).encode()
                connection.sendall(b"%s%x\r\n%s\r\n" % (head, len(chunk), chunk))
                head = b""
                time.sleep(CHUNK_INTERVAL_SECONDS)
            connection.sendall(b"0\r\n\r\n")


def measure_request_ms(connection, delay_seconds):
    """Return the time to the first chunk of a request on `connection`, and the median delay of the later ones."""
    headers = {"Content-Type": "application/json", "X-Delay-Seconds": str(delay_seconds)}
    start_time = time.monotonic()
    connection.request("POST", "/v1/messages", BODY, headers)
    lines = [(time.monotonic(), line) for line in connection.getresponse() if line.startswith(b"data:")]
    assert len(lines) == CHUNKS
    delays = (end_time - float(json.loads(line[5:])["delta"]["text"]) for end_time, line in lines[1:])
    time.sleep(0.03)  # A proxy that stores the exchange now must not delay the next measurement.
    return 1000 * (lines[0][0] - start_time), 1000 * median(delays)


def measure_round_ms(connection):
    """Return the times that `LABELS` names."""
    first_byte_ms, chunk_ms = measure_request_ms(connection, 0)
    return first_byte_ms, measure_request_ms(connection, MODEL_DELAY_SECONDS)[0], chunk_ms


def find_free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def create_client_context():
    """Each proxy has a CA of its own. Verification is part of the handshake, which is not timed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def connect_when_listening(port, uses_tls, tunnel_port=None):
    for _ in range(600):
        connection = http.client.HTTPConnection(HOST, port)
        if uses_tls:
            connection = http.client.HTTPSConnection(HOST, port, context=create_client_context())
        if tunnel_port:
            connection.set_tunnel("localhost", tunnel_port)
        with suppress(ConnectionRefusedError):
            connection.connect()
            return connection
        time.sleep(0.1)
    raise TimeoutError(f"Nothing listens on port {port}.")


def measure_added_ms(cli, peers, uses_tls):
    """Return, for each proxy, the medians of what it adds to the times that `LABELS` names."""
    authority, ca_file = trustme.CA(), cli.directory / "upstream-ca.pem"
    authority.cert_pem.write_to_path(ca_file)
    context = create_server_context(authority, "localhost") if uses_tls else None
    with ExitStack() as stack:

        def start_process(*argv, **options):
            env = cli.env | {"SSL_CERT_FILE": str(ca_file)}
            process = stack.enter_context(subprocess.Popen(list(map(str, argv)), env=env, **options))
            stack.callback(process.terminate)
            return process

        def start_own_proxy(kind):
            argv = sys.executable, "-m", __name__, kind, cli.directory, url
            return int(start_process(*argv, cwd=ROOT, stdout=subprocess.PIPE).stdout.readline())

        port = stack.enter_context(serve_connections(lambda each: answer_requests(accept_connection(each, context))))
        url = f"{'https' if uses_tls else 'http'}://localhost:{port}"
        ports = {"tracebench": start_own_proxy("model")} | {peer: find_free_port() for peer in PEERS}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": cli.directory}
        tap_options = "--tap-no-launch", "--tap-no-live", "--tap-no-open", "--tap-host", HOST, "--tap-target", url
        tap_mode = "--tap-proxy-mode", "forward" if uses_tls else "reverse"
        start_process(peers / "claude-tap", *tap_options, *tap_mode, "--tap-port", ports["claude-tap"], **quiet)
        settings = "stream_large_bodies=1", "store_streamed_bodies=true", f"ssl_verify_upstream_trusted_ca={ca_file}"
        mitm_mode = f"--mode={'regular' if uses_tls else f'reverse:{url}'}@{HOST}:{ports['mitmproxy']}"
        start_process(peers / "mitmdump", "-q", mitm_mode, "-w", "flows", *(f"--set={s}" for s in settings), **quiet)
        connections = {name: connect_when_listening(ports[name], uses_tls, uses_tls and port) for name in ports}
        connections["floor"] = connect_when_listening(start_own_proxy("bare"), uses_tls)
        connections["direct"] = connect_when_listening(port, uses_tls)
        for connection in connections.values():
            stack.enter_context(closing(connection))
        times, names, generator = {name: [] for name in connections}, list(connections), random.Random(0)
        for _ in range(ROUNDS):
            for name in generator.sample(names, len(names)):
                times[name].append(measure_round_ms(connections[name]))
    medians = {name: list(map(median, zip(*times[name], strict=True))) for name in names}
    return {
        name: [value - base for value, base in zip(medians[name], medians["direct"], strict=True)] for name in names
    }


def measure_proxies(cli, peers):
    for title, uses_tls in {"with TLS on both sides": True, "over plain HTTP": False}.items():
        added_ms = measure_added_ms(cli, peers, uses_tls)
        print_heading(f"What the model proxy adds, {title}")
        for index, label in enumerate(LABELS):
            for name in (*PEERS, "floor"):
                values = added_ms["tracebench"][index], added_ms[name][index]
                print_ratio(f"{label}, beside {name}", *values, 0.5 if name in PEERS else None, "ms")


def serve_model_proxy(directory, origin):
    with Store(directory / f"proxy-{origin.scheme}.db", create=True) as store, ChainWriter(store) as writer:
        environ = {"SSL_CERT_FILE": str(directory / "upstream-ca.pem")}
        with open_proxy(directory, [origin.url], environ=environ, sink=writer) as harness:
            proxy = harness.proxy
            listener = Origin.from_url(proxy.url) if origin.scheme == "https" else proxy.listener_origins[origin]
            print(listener.port, flush=True)
            time.sleep(3600)


def serve_bare_relay(directory, origin):
    context = create_server_context(trustme.CA(), "localhost") if origin.scheme == "https" else None

    def relay_connection(connection):
        client, upstream = accept_connection(connection, context), socket.create_connection((HOST, origin.port))
        upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        upstream = create_client_context().wrap_socket(upstream) if context else upstream
        targets = {client: upstream, upstream: client}
        while True:
            for source in select(targets, (), ())[0]:
                source.setblocking(False)  # A TLS record may have no data.
                targets[source].setblocking(True)
                with suppress(ssl.SSLWantReadError):
                    if not (chunk := source.recv(1 << 18)):
                        return
                    targets[source].sendall(chunk)

    with serve_connections(relay_connection) as port:
        print(port, flush=True)
        time.sleep(3600)


if __name__ == "__main__":
    {"model": serve_model_proxy, "bare": serve_bare_relay}[sys.argv[1]](Path(sys.argv[2]), Origin.from_url(sys.argv[3]))
