"""The loopback server's lifecycle and error handling. tests/taps/test_relay.py covers the forwarder."""

import os
import socket
import subprocess
import sys
import threading
from http.client import HTTPConnection

import pytest
from aiohttp import web
from yarl import URL

from tracebench.errors import TracebenchError
from tracebench.loopback import HOST, LoopbackServer, find_proxy_url, read_body, run_in_thread


async def echo_body(request):
    return web.Response(body=await read_body(request))


def connect_to(server):
    return socket.create_connection((HOST, server.port), timeout=30)


def test_exit_closes_idle_connections_and_frees_port():
    with LoopbackServer(echo_body) as server:
        connection = HTTPConnection(HOST, server.port, timeout=30)
        connection.request("POST", "/", b"text")
        assert connection.getresponse().read() == b"text"
    with connection.sock:
        assert connection.sock.recv(1) == b""
    with LoopbackServer(echo_body, server.port) as restarted_server:
        assert restarted_server.url == server.url


def test_exit_does_not_wait_for_blocking_handler():
    entered = threading.Event()
    released = threading.Event()
    finished = threading.Event()

    def block_until_released():
        entered.set()
        released.wait(30)
        finished.set()

    with LoopbackServer(lambda request: run_in_thread(block_until_released)) as server, connect_to(server) as client:
        client.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert entered.wait(30)
    assert not finished.is_set()
    released.set()


def test_expect_header_gets_interim_response():
    with LoopbackServer(echo_body) as server, connect_to(server) as client, client.makefile("rb") as reader:
        client.sendall(b"POST / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n")
        client.sendall(b"Expect: 100-continue\r\nContent-Length: 4\r\n\r\n")
        assert reader.readline() == b"HTTP/1.1 100 Continue\r\n"
        client.sendall(b"text")
        assert reader.read().endswith(b"\r\n\r\ntext")


@pytest.mark.parametrize(
    ("error", "status_line", "is_printed"),
    [(ConnectionError, b"", False), (TracebenchError, b"", False), (KeyError, b"HTTP/1.1 500", True)],
)
def test_only_unexpected_handler_error_is_printed(capsys, error, status_line, is_printed):
    async def raise_error(request):
        raise error("the cause")

    with LoopbackServer(raise_error) as server, connect_to(server) as client:
        client.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        assert client.recv(12) == status_line
    assert ("the cause" in capsys.readouterr().err) is is_printed


def test_malformed_request_is_not_printed(capsys):
    with LoopbackServer(echo_body) as server, connect_to(server) as client:
        client.sendall(b"GET /s3cr3t HTTP/1.1\r\nHost: a\r\nno colon\r\n\r\n")
        assert client.recv(12).endswith(b" 400")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("url", "expected_proxy"),
    [
        ("https://remote.invalid", "http://https-proxy.invalid:3128"),
        ("http://remote.invalid", "http://all-proxy.invalid"),
        ("https://mcp.internal.invalid:8443", None),
        ("http://localhost:8000", None),
        ("http://[::1]:8000", None),
    ],
)
def test_proxy_is_selected_from_environment(monkeypatch, url, expected_proxy):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTPS_PROXY", "https-proxy.invalid:3128")
    monkeypatch.setenv("ALL_PROXY", "http://all-proxy.invalid")
    monkeypatch.setenv("NO_PROXY", "other.invalid, .internal.invalid")
    assert find_proxy_url(URL(url)) == (expected_proxy and URL(expected_proxy))


def test_aiohttp_is_not_imported_before_server_starts():
    modules = "tracebench.model_server.scripted, tracebench.taps.relay, tracebench.viewer.server"
    program = f"import sys, {modules}; print('aiohttp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
