"""The HTTP relay, between a client and an upstream server that do not use aiohttp."""

import gzip
import json
import socket
import ssl
import subprocess
import threading
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tracebench.errors import TracebenchError
from tracebench.log.processes import group_processes
from tracebench.taps.spool import SpoolReader


class UpstreamHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.last_request = self.path, self.headers, body
        self.server.respond(self)

    do_GET = do_CONNECT = do_POST

    def send_reply(self, status=200, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_upstream(ssl_context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), UpstreamHandler) as server:
        if ssl_context:
            server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if ssl_context else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def upstream():
    with serve_upstream() as server:
        yield server


@pytest.fixture(scope="module")
def client():
    with httpx2.Client(trust_env=False, timeout=30) as client:
        yield client


@pytest.fixture
def server_url(taps, upstream):
    return taps.wrap_http_server("name", upstream.url)


@pytest.fixture
def upstream_as_proxy(upstream, monkeypatch):
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, upstream.url.replace("//", "//user:s3cr3t@"))
    monkeypatch.setenv("no_proxy", "")


def read_processes(taps):
    return group_processes(SpoolReader(taps.spool_directory).read_final_events())


def read_traffic(taps):
    return [[(event.kind, event.data) for event in process.traffic] for process in read_processes(taps)]


def test_headers_and_url_are_forwarded_but_not_recorded(taps, upstream, client, upstream_as_proxy):
    upstream.respond = lambda handler: handler.send_reply(
        200, b'{\r\n"id": 1}', content_type="application/json", mcp_session_id="s3cr3t"
    )
    url = taps.wrap_http_server("name", upstream.url + "/s3cr3t/mcp?key=s3cr3t")
    request_headers = {"Authorization": "s3cr3t", "Mcp-Method": "m"}
    response = client.post(url, content=iter([b'{"id":\n', b"1}"]), headers=request_headers)
    path, headers, body = upstream.last_request
    # A proxied request would have an absolute URL as its path.
    assert (path, body) == ("/s3cr3t/mcp?key=s3cr3t", b'{"id":\n1}')
    assert (headers["authorization"], headers["mcp-method"]) == ("s3cr3t", "m")
    assert headers["host"] == upstream.url.removeprefix("http://")
    assert (response.content, response.headers["mcp-session-id"]) == (b'{\r\n"id": 1}', "s3cr3t")
    assert not any(b"s3cr3t" in file.read_bytes() for file in taps.spool_directory.iterdir())
    assert read_traffic(taps) == [[("stdin", b'{"id": 1}\n'), ("stdout", b'{ "id": 1}\n')]]


def test_relay_adds_no_header_cookie_or_netrc_login(upstream, client, server_url, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password s3cr3t")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    upstream.respond = lambda handler: handler.send_reply(set_cookie="a=b")
    for _ in range(2):
        client.send(httpx2.Request("POST", server_url, content=b"{}"))
        assert {name.lower() for name in upstream.last_request[1]} == {"host", "content-length"}


def test_large_compressed_body_and_encoded_url_are_forwarded_unchanged(upstream, client, server_url):
    upstream.respond = lambda handler: handler.send_reply()
    content = gzip.compress(b"x" * 3_000_000, compresslevel=0)
    target = "/a%2Fb/%7E?q=%26+%e2%82%ac"
    client.post(server_url + target, content=content, headers={"Content-Encoding": "gzip", "X-Long": "t" * 20_000})
    path, headers, body = upstream.last_request
    assert (path, headers["content-encoding"], headers["x-long"], body) == (target, "gzip", "t" * 20_000, content)


def test_remote_host_is_reached_through_environment_proxy(taps, upstream, client, upstream_as_proxy):
    upstream.respond = lambda handler: handler.send_reply(200, b"{}")
    assert client.post(taps.wrap_http_server("name", "http://remote.invalid/mcp")).content == b"{}"
    path, headers, _ = upstream.last_request
    assert path == "http://remote.invalid/mcp"
    assert headers["proxy-authorization"] == f"Basic {b64encode(b'user:s3cr3t').decode()}"


def test_rejected_proxy_tunnel_is_recorded_without_secrets(taps, upstream, client, upstream_as_proxy):
    upstream.respond = lambda handler: handler.send_reply(407)
    with pytest.raises(httpx2.TransportError):
        client.post(taps.wrap_http_server("name", "https://remote.invalid/s3cr3t"))
    assert upstream.last_request[0] == "remote.invalid:443"
    assert read_traffic(taps) == [[("stderr", b"ClientHttpProxyError: HTTP 407\n")]]


def test_https_upstream_is_verified_against_ssl_cert_file(taps, client, tmp_path, monkeypatch):
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    ssl_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ssl_context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    with serve_upstream(ssl_context) as server:
        server.respond = lambda handler: handler.send_reply(200, b"{}", content_length="2")
        with pytest.raises(httpx2.TransportError):
            client.post(taps.wrap_http_hook("name", server.url))
        (hook,) = read_processes(taps)
        assert "certificate" in hook.exit.error.lower()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert client.post(taps.wrap_http_hook("name", server.url)).content == b"{}"


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.dictionaries(st.text(), st.text(), max_size=2), max_size=3), st.sampled_from(["\n", "\r\n", "\r"]))
def test_event_stream_is_unbuffered_and_recorded_as_one_line_per_message(
    taps, upstream, client, server_url, messages, line_terminator
):
    text = ": comment\n\nevent: endpoint\ndata: /messages\n\nid: 1\ndata:\n\n"
    for message in messages:
        text += "data: " + json.dumps(message, indent=0, ensure_ascii=False).replace("\n", "\ndata:") + "\n\n"
    content = text.replace("\n", line_terminator).encode()
    byte_received = threading.Semaphore(0)

    def send_bytewise(handler):
        handler.send_reply(content_type="text/event-stream")
        for byte in content:
            handler.wfile.write(bytes([byte]))
            assert byte_received.acquire(timeout=30)

    upstream.respond = send_bytewise
    received = b""
    with client.stream("GET", server_url) as response:
        for chunk in response.iter_raw():
            received += chunk
            byte_received.release()
    assert received == content
    (lines,) = read_traffic(taps)
    assert [json.loads(line) for _, line in lines] == messages


@pytest.mark.parametrize("cause", ["client disconnects", "relay closes"])
def test_upstream_connection_of_idle_stream_is_closed(taps, upstream, client, server_url, cause):
    disconnected = threading.Event()

    def wait_for_disconnect(handler):
        handler.send_reply(content_type="text/event-stream")
        handler.rfile.read(1)
        disconnected.set()

    upstream.respond = wait_for_disconnect
    with client.stream("GET", server_url) as response:
        assert not disconnected.is_set()
        if cause == "relay closes":
            taps.close()
        else:
            response.close()
        assert disconnected.wait(30)


def test_redirect_is_followed_by_relay(taps, upstream, client, server_url):
    def redirect_root(handler):
        if handler.path == "/":
            handler.send_reply(307, location=upstream.url + "/moved")
        else:
            handler.send_reply(200, gzip.compress(b"{}"), content_type="application/json", content_encoding="gzip")

    upstream.respond = redirect_root
    assert client.post(server_url, content=b"[]").content == b"{}"
    assert upstream.last_request[2] == b"[]"
    assert read_traffic(taps) == [[("stdin", b"[]\n"), ("stdout", b"{}\n")]]


def test_redirect_loop_is_recorded_without_url(taps, upstream, client, server_url):
    upstream.respond = lambda handler: handler.send_reply(307, location="/s3cr3t")
    with pytest.raises(httpx2.TransportError):
        client.post(server_url + "/s3cr3t")
    assert read_traffic(taps) == [[("stderr", b"TooManyRedirects\n")]]


def test_http_error_is_recorded_as_stderr(taps, upstream, client, server_url):
    upstream.respond = lambda handler: handler.send_reply(401, b"Who are you?")
    assert client.post(server_url, content=b"{}").status_code == 401
    assert read_traffic(taps) == [[("stdin", b"{}\n"), ("stderr", b"Who are you?\n"), ("stderr", b"HTTP 401\n")]]


def test_truncated_response_is_truncated_for_client(upstream, client, server_url):
    upstream.respond = lambda handler: handler.send_reply(200, b"{", content_length="2")
    with pytest.raises(httpx2.RemoteProtocolError):
        client.post(server_url)


def test_each_hook_request_is_recorded_as_process(taps, upstream, client):
    url = taps.wrap_http_hook("name", upstream.url)
    for status, body in (200, b"a\nb"), (204, b""), (500, b"\xff"):
        upstream.respond = lambda handler, reply=(status, body): handler.send_reply(*reply)
        response = client.post(url, content=b"{}")
        assert (response.status_code, response.content) == (status, body)
    assert [
        (hook.start.name, hook.get_text("stdin"), hook.get_text("stdout"), hook.exit.exit_code)
        for hook in read_processes(taps)
    ] == [("name", "{}", "a\nb", 0), ("name", "{}", "", 0), ("name", "{}", "\ufffd", 500)]


def test_unreachable_hook_fails_for_client(taps, client):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(httpx2.TransportError):
            client.post(taps.wrap_http_hook("name", f"http://127.0.0.1:{unused_socket.getsockname()[1]}"))
    (hook,) = read_processes(taps)
    assert hook.exit.error
    assert (hook.exit.exit_code, hook.exit.duration_ms) == (None, None)


def test_other_host_header_is_rejected(taps, client, server_url):
    assert client.post(server_url, headers={"Host": "other.invalid"}).status_code == 421
    assert read_traffic(taps) == []


@pytest.mark.parametrize("url", ["", "localhost:8000", "ws://localhost", "http://", "http://localhost:port", "${URL}"])
def test_invalid_url_error_names_server(taps, url):
    with pytest.raises(TracebenchError, match='server "notes": the url must'):
        taps.wrap_http_server("notes", url)
