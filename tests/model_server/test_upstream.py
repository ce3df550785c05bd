"""The user's proxy variables, as the proxy's outgoing connections use them."""

import asyncio

import pytest

from tests.model_server.proxies import serve_connections
from tracebench.model_server.hosts import Origin
from tracebench.model_server.upstream import Network, ProxyError


def read_tunnel(environ, host):
    async def read_all():
        connection = await Network(environ).open_tunnel(Origin.from_url(host))
        data = await connection.reader.read()
        connection.writer.close()
        return data

    return asyncio.run(read_all())


def create_socks_handler(reply_code):
    def handle(connection):
        connection.recv(64)
        connection.sendall(b"\5\0")
        request = connection.recv(512)
        connection.sendall(bytes([5, reply_code, 0, 1, *bytes(6)]) + request)

    return handle


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "SOCKS"])
def test_socks_proxy_connects_to_host_name(scheme):
    with serve_connections(create_socks_handler(0)) as port:
        request = read_tunnel({"ALL_PROXY": f"{scheme}://127.0.0.1:{port}"}, "a.test")
    assert request == b"\5\1\0\3\6a.test" + (443).to_bytes(2)


def test_socks_refusal_is_a_connection_error():
    with serve_connections(create_socks_handler(2)) as port, pytest.raises(ConnectionError, match="SOCKS proxy failed"):
        read_tunnel({"https_proxy": f"socks5://127.0.0.1:{port}"}, "a.test")


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://127.0.0.1:port", "socks5://127.0.0.1", "http://[::1"])
def test_invalid_proxy_url_names_variable(url):
    with pytest.raises(ProxyError, match="HTTPS_PROXY or ALL_PROXY is not a valid"):
        read_tunnel({"HTTPS_PROXY": url}, "a.test")


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("localhost,*", "a.test", True),
        ("b.test  .A.test", "api.a.test", True),
        (",, *.a.test:8443 ,", "api.a.test:8443", True),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("2001:db8::/32", "[2001:db8::1]", True),
        ("192.0.2.0/30,<local>,[::1],a.test/8", "192.0.2.7", False),
        ("a.test", "data.test", False),
    ],
)
def test_no_proxy_forms(monkeypatch, no_proxy, host, is_direct):
    async def refuse_connection(host, port, **options):
        raise ConnectionError(host)

    monkeypatch.setattr(asyncio, "open_connection", refuse_connection)
    with pytest.raises(ConnectionError) as error:
        read_tunnel({"HTTPS_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy}, host)
    assert str(error.value) == (Origin.from_url(host).host if is_direct else "proxy.test")
