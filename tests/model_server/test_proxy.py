"""The proxy at the level of bytes, between raw sockets."""

import gzip
import json
import os
import random
import threading
import zlib
from compression import zstd
from contextlib import contextmanager

import brotli
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st
from wsproto import ConnectionType, WSConnection
from wsproto import events as ws
from wsproto.extensions import PerMessageDeflate

from tests.model_server.proxies import (
    KEY,
    TIMEOUT_SECONDS,
    create_server_context,
    list_exchanges,
    open_proxy,
    read_to_end,
    read_until,
    serve_connections,
)
from tests.support import wait_until
from tracebench.log.records import RequestStart
from tracebench.model_server import bodies
from tracebench.model_server.bodies import BodyBuffer
from tracebench.model_server.budget import RunBudget
from tracebench.model_server.exchanges import Exchange, ExchangeLog
from tracebench.model_server.websocket import WebSocketObserver
from tracebench.runtime.recorder import EventRecorder, FatalRunError, RunAbortedError

HEAD_END = b"\r\n\r\n"
GET_REQUEST = b"GET /v1/models HTTP/1.1\r\nHost: api.example.test\r\n\r\n"
OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress, "br": brotli.compress}


@contextmanager
def open_proxy_to(directory, handle, *hosts, **options):
    """Yield a proxy whose upstream for every model host is `handle`."""
    with (
        serve_connections(handle) as port,
        open_proxy(directory, *hosts, upstream_url=f"http://127.0.0.1:{port}", **options) as harness,
    ):
        yield harness


def create_head_logger(heads):
    def handle(connection):
        while head := read_until(connection, HEAD_END):
            heads.append(head)
            connection.sendall(OK_RESPONSE)

    return handle


def encode_chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def test_bytes_pass_unchanged_through_users_proxy_and_ca_without_buffering(tmp_path):
    company_ca = trustme.CA()
    company_ca.cert_pem.write_to_path(tmp_path / "company.pem")
    body = gzip.compress(b'{"prompt":  "\xc3\xa9"}')
    request = (
        b"POST /v9/unknown?b=%2f&a HTTP/1.1\r\nx-UNKNOWN: 1\r\nHost: api.example.test\r\nX-Api-Key: KEY\r\n"
        b"x-unknown: 2\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n"
    ) + (encode_chunk(body[:5]) + encode_chunk(body[5:]) + encode_chunk(b""))
    first_part = b"HTTP/1.1 307 Odd\r\nLocation: /x\r\nSet-Cookie: a=b\r\nTransfer-Encoding: chunked\r\n\r\n"
    first_part += encode_chunk(b"event: new\n\n")
    last_part = encode_chunk(b"\xff") + encode_chunk(b"")
    received, has_first_part = [], threading.Event()

    def handle(connection):
        received.append(read_until(connection, HEAD_END))
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with create_server_context(company_ca, "api.example.test").wrap_socket(connection, server_side=True) as tls:
            received.append(read_until(tls, b"\r\n0\r\n\r\n"))
            tls.sendall(first_part)
            has_first_part.wait(TIMEOUT_SECONDS * 2)
            tls.sendall(last_part)

    with serve_connections(handle) as port:
        environ = {"https_proxy": f"me:p%40ss@127.0.0.1:{port}", "NODE_EXTRA_CA_CERTS": str(tmp_path / "company.pem")}
        with open_proxy(tmp_path, environ=environ) as harness, harness.connect_tls() as client:
            client.sendall(request.replace(b"KEY", harness.placeholder))
            assert read_until(client, b"\n\n\r\n") == first_part
            has_first_part.set()
            assert read_to_end(client) == last_part
    assert received[0].startswith(b"CONNECT api.example.test:443 ")
    assert b"Proxy-Authorization: Basic bWU6cEBzcw==\r\n" in received[0]
    assert received[1] == request.replace(b"KEY", KEY.encode())
    (exchange,) = list_exchanges(harness.events)
    assert exchange.start.url == "https://api.example.test/v9/unknown?b=%2f&a"
    assert (exchange.start.headers, exchange.end.headers) == ({"content-encoding": "gzip"}, {})
    assert (exchange.request, exchange.response) == (gzip.decompress(body), b"event: new\n\n\xff")
    assert (exchange.end.status, exchange.end.complete) == (307, True)
    assert 0 < exchange.end.first_byte_ms < exchange.end.duration_ms
    assert not any(b"PRIVATE KEY" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("host", "head", "has_key"),
    [
        ("api.example.test", "/ HTTP/1.1\r\nHost: api.example.test\r\nAuthorization: Bearer KEY", True),
        ("api.example.test", "/?alt=sse&key=KEY HTTP/1.1\r\nHost: api.example.test:443", True),
        ("other.example.test", "/?key=KEY HTTP/1.1\r\nHost: other.example.test\r\nx-api-key: KEY", False),
        ("api.example.test", "/ HTTP/1.1\r\nHost: other.example.test\r\nx-api-key: KEY", False),
        ("api.example.test", "/KEY HTTP/1.1\r\nHost: api.example.test\r\nanthropic-version: KEY", False),
        ("api.example.test", "http://api.example.test/ HTTP/1.1\r\nHost: api.example.test\r\nx-api-key: KEY", False),
    ],
)
def test_placeholder_is_replaced_only_as_credential_of_its_own_host(tmp_path, host, head, has_key):
    heads = []
    hosts = ("api.example.test", "other.example.test", "http://api.example.test")
    with open_proxy_to(tmp_path, create_head_logger(heads), hosts) as harness, harness.connect_tls(host) as client:
        client.sendall(b"GET " + head.encode().replace(b"KEY", harness.placeholder) + HEAD_END)
        assert read_until(client, b"ok") == OK_RESPONSE
    assert (KEY.encode() in heads[0], harness.placeholder in heads[0]) == (has_key, not has_key)
    assert not any(KEY.encode() in event.data for event in harness.events)


def test_other_hosts_are_tunnelled_and_forwarded_unrecorded(tmp_path):
    heads = []
    with (
        serve_connections(create_head_logger(heads)) as first_port,
        serve_connections(create_head_logger(heads)) as second_port,
        open_proxy(tmp_path) as harness,
    ):
        with harness.connect() as client:
            client.sendall(b"CONNECT 127.0.0.1:%d HTTP/1.1\r\nHost: x\r\n\r\n\x00not http\r\n\r\n" % first_port)
            assert read_until(client, b"ok").endswith(HEAD_END + OK_RESPONSE)
        with harness.connect() as client:
            for port in (first_port, second_port):
                client.sendall(b"GET http://127.0.0.1:%d/a?b HTTP/1.1\r\nHost: x\r\nProxy-Connection: y\r\n\r\n" % port)
                assert read_until(client, b"ok") == OK_RESPONSE
    assert heads == [b"\x00not http\r\n\r\n", *[b"GET /a?b HTTP/1.1\r\nHost: x\r\n\r\n"] * 2]
    assert harness.events == []


@pytest.mark.parametrize(
    ("response", "status", "body", "is_complete"),
    [
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart", 200, b"part", False),
        (b"HTTP/1.1 200 OK\r\n\r\nuntil EOF", 200, b"until EOF", True),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 None\r\n\r\n", 204, None, True),
        (b"not HTTP\r\n\r\n", None, b"not HTTP\r\n\r\n", False),
        (b"", None, None, False),
    ],
)
def test_any_response_is_forwarded_and_a_cut_is_recorded(tmp_path, response, status, body, is_complete):
    def handle(connection):
        read_until(connection, HEAD_END)
        connection.sendall(response)

    with open_proxy_to(tmp_path, handle) as harness, harness.connect_tls() as client:
        client.sendall(GET_REQUEST)
        assert read_to_end(client) == response
    (exchange,) = list_exchanges(harness.events)
    assert (exchange.end.status, exchange.response, exchange.end.complete) == (status, body, is_complete)
    harness.recorder.raise_if_aborted()


@pytest.mark.parametrize("uses_tls", [True, False])
def test_client_that_does_not_read_blocks_the_server_and_receives_the_bytes_in_order(tmp_path, uses_tls):
    body = random.Random(0).randbytes(48 << 20)  # More than all buffers between the two hold.
    response = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    has_sent = threading.Event()

    def handle(connection):
        read_until(connection, HEAD_END)
        connection.sendall(response)
        has_sent.set()

    with (
        open_proxy_to(tmp_path, handle, ("api.example.test", "http://api.example.test")) as harness,
        harness.connect_tls() if uses_tls else harness.connect() as client,
    ):
        client.sendall(GET_REQUEST if uses_tls else GET_REQUEST.replace(b" /", b" http://api.example.test/"))
        assert not has_sent.wait(0.5)
        assert hash(read_to_end(client)) == hash(response)
    assert hash(list_exchanges(harness.events)[0].response) == hash(body)


def test_body_ends_at_its_content_length_or_at_a_disconnect(tmp_path):
    head = b"POST /v1/other HTTP/1.1\r\nHost: api.example.test\r\nContent-Length: %d\r\n\r\n"
    contents = [b"a" * 300_000, b"", b"b", b"cut"]
    requests = b"".join(head % len(content) + content for content in contents[:3]) + head % 9 + b"cut"
    received = []

    def handle(connection):
        data = b""
        while not data.endswith(b"cut") and (chunk := connection.recv(1 << 20)):
            data += chunk
        received.append(data.replace(b"x-tracebench-caller: unknown\r\n", b""))
        connection.sendall(OK_RESPONSE * 3)
        read_to_end(connection)

    with open_proxy_to(tmp_path, handle) as harness:
        with harness.connect_tls() as client:
            client.sendall(requests)
            assert read_until(client, OK_RESPONSE * 3) == OK_RESPONSE * 3
        wait_until(lambda: sum(event.kind == "response.end" for event in harness.events) == 4, TIMEOUT_SECONDS)
    assert received == [requests]
    exchanges = list_exchanges(harness.events)
    assert [exchange.request or b"" for exchange in exchanges] == contents
    assert [exchange.end.complete for exchange in exchanges] == [True, True, True, False]


def test_recording_fault_aborts_run_but_not_request(tmp_path, monkeypatch):
    monkeypatch.setattr(Exchange, "start_response", lambda *arguments: 1 / 0)
    with open_proxy_to(tmp_path, create_head_logger([])) as harness, harness.connect_tls() as client:
        client.sendall(GET_REQUEST)
        assert read_until(client, b"ok") == OK_RESPONSE
    with pytest.raises(FatalRunError, match=r"ZeroDivisionError.*record_model = false"):
        harness.recorder.raise_if_aborted()


def test_malformed_request_gets_400_and_unreachable_host_502(tmp_path):
    with serve_connections(lambda connection: None) as closed_port:
        pass
    with open_proxy(tmp_path, upstream_url=f"http://127.0.0.1:{closed_port}") as harness:
        for request in (b"\x16\x03\x01\r\n\r\n", GET_REQUEST, b"CONNECT a:b HTTP/1.1\r\nHost: a\r\n\r\n"):
            with harness.connect() as client:
                client.sendall(request)
                assert read_to_end(client).startswith(b"HTTP/1.1 400")
        with harness.connect_tls() as client:
            client.sendall(GET_REQUEST)
            assert read_to_end(client).startswith(b"HTTP/1.1 502")
    (exchange,) = list_exchanges(harness.events)
    assert (exchange.end.status, exchange.end.forwarded) == (502, False)
    harness.recorder.raise_if_aborted()


def test_process_of_another_user_is_refused(tmp_path, monkeypatch):
    heads = []
    with open_proxy_to(tmp_path, create_head_logger(heads), ["http://api.example.test"]) as harness:
        # From here on the proxy has another user id than this process's sockets.
        monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
        with harness.connect() as client:
            client.sendall(GET_REQUEST.replace(b"/v1", b"http://api.example.test/v1"))
            assert read_until(client, b"\r\n").startswith(b"HTTP/1.1 403")
    assert heads == harness.events == []


def test_compressed_websocket_is_recorded_by_message_and_stops_at_token_budget(tmp_path):
    usage = {"input_tokens": 70, "output_tokens": 5}
    replies = [{"type": "response.new"}, {"type": "response.completed", "response": {"usage": usage}}]
    requests = [json.dumps({"type": "response.create", "input": [text * 50_000]}) for text in "abc"]
    received = []

    def iter_events(connection, peer):
        text = ""
        while data := connection.recv(1 << 16):
            peer.receive_data(data)
            for event in peer.events():
                if not isinstance(event, ws.TextMessage):
                    yield event
                    continue
                text += event.data
                if event.message_finished:
                    yield text
                    text = ""

    def handle(connection):
        server = WSConnection(ConnectionType.SERVER)
        for event in iter_events(connection, server):
            if isinstance(event, ws.Request):
                connection.sendall(server.send(ws.AcceptConnection(extensions=[PerMessageDeflate()])))
            else:
                received.append(event)
                connection.sendall(b"".join(server.send(ws.TextMessage(json.dumps(reply))) for reply in replies))

    budget = RunBudget({})
    budget.max_run_tokens = 100
    with open_proxy_to(tmp_path, handle, budget=budget) as harness, harness.connect_tls() as connection:
        client = WSConnection(ConnectionType.CLIENT)
        events = iter_events(connection, client)
        connection.sendall(client.send(ws.Request("api.example.test", "/v1/responses", [PerMessageDeflate()])))
        assert next(events).extensions
        for request in requests:
            connection.sendall(client.send(ws.TextMessage(request[:9], message_finished=False)))
            connection.sendall(client.send(ws.TextMessage(request[9:])))
            if request is not requests[-1]:
                assert [json.loads(next(events)) for _ in replies] == replies
        assert json.loads(next(events))["error"]["type"] == "billing_error"
    exchanges = list_exchanges(harness.events)
    assert received == requests[:2]
    assert [exchange.request.decode() for exchange in exchanges] == requests
    assert [(exchange.end.status, exchange.end.forwarded) for exchange in exchanges] == [(200, True)] * 2 + [
        (400, False)
    ]
    assert [json.loads(line) for line in exchanges[1].response.splitlines()] == replies
    assert exchanges[0].start.url == "wss://api.example.test/v1/responses"
    with pytest.raises(RunAbortedError, match="budget ran out"):
        harness.recorder.raise_if_aborted()


def test_secret_split_between_deltas_is_masked(tmp_path):
    body = "".join(
        f'event: e\ndata: {{"delta":{{"text":"{KEY[start : start + 5]}"}}}}\n\n' for start in range(0, 25, 5)
    )

    def handle(connection):
        read_until(connection, HEAD_END)
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + body.encode())

    with open_proxy_to(tmp_path, handle) as harness, harness.connect_tls() as client:
        harness.recorder.masker.add_secret("KEY", KEY)
        client.sendall(GET_REQUEST)
        assert read_to_end(client).endswith(body.encode())
    assert list_exchanges(harness.events)[0].response == b'event: e\ndata: {"delta":{"text":"[masked]"}}\n\n' * 5


def decode_body(encoding, data):
    buffer = BodyBuffer(encoding)
    buffer.append_chunk(data)
    return buffer.decode_body()


@given(st.sampled_from(list(COMPRESSORS)), st.binary(min_size=1), st.integers(0, 100), st.binary())
def test_cut_or_garbled_body_decodes_to_prefix_or_is_unchanged(encoding, data, cut_length, garbage):
    compressed = COMPRESSORS[encoding](data)
    assert decode_body(encoding.upper(), compressed) == (data, "", False)
    cut_body = decode_body(encoding, compressed[:cut_length])
    assert cut_body.data == compressed[:cut_length] if cut_body.encoding else data.startswith(cut_body.data)
    garbled_body = decode_body(encoding, compressed[:cut_length] + garbage)
    assert not garbled_body.encoding or garbled_body.data == compressed[:cut_length] + garbage
    assert decode_body("unknown", data) == (data, "unknown", False)


@pytest.mark.parametrize("encoding", ["", *COMPRESSORS])
def test_body_is_cut_at_size_limit(monkeypatch, encoding):
    monkeypatch.setattr(bodies, "MAX_BODY_BYTES", 2000)
    assert decode_body(encoding, COMPRESSORS.get(encoding, bytes)(bytes(500_000))) == (bytes(2000), "", True)


@given(
    st.sampled_from(["", "permessage-deflate", "permessage-deflate; client_max_window_bits=x"]), st.lists(st.binary())
)
def test_garbage_frames_never_raise_and_every_exchange_ends(extension_header, chunks):
    events, recorder = [], EventRecorder()
    recorder.observers.append(events.append)
    log = ExchangeLog(recorder, RunBudget({}), events.append)
    observer = WebSocketObserver(extension_header, lambda: Exchange(log, RequestStart(method="GET", url="")))
    for chunk in chunks:
        observer.on_client_data(b"\xc1\x82" + chunk)
        observer.on_server_data(chunk)
    observer.end_exchanges("closed")
    log.close()
    assert all(exchange.end for exchange in list_exchanges(events))
