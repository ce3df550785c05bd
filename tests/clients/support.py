"""Helpers for the tests of the built-in clients."""

import socketserver
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from tests.support import create_clean_environment
from tracebench.testing.driver_contract import DriverContract

FAKE_CLIENT_SCRIPT = Path(__file__).with_name("fake_client.py")
# The usage in the two captures of each fake client, summed.
FAKE_CLIENT_TOKENS = [750, 0, 8700, 30]


class BuiltinDriverContract(DriverContract):
    @classmethod
    def create_environment(cls, directory):
        """Return an environment whose PATH has no client but those installed for the tests."""
        return create_clean_environment(directory)


def write_executable(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def create_fake_client(directory, client):
    return write_executable(directory / client, f'exec "{sys.executable}" -I -S "{FAKE_CLIENT_SCRIPT}" {client} "$@"')


def read_tree(directory):
    """Return the text of each file under `directory` by relative path, excluding the host profile's state."""
    files = {str(path.relative_to(directory)): path for path in directory.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if not name.startswith("tracebench/")}


@contextmanager
def log_connections():
    """Yield the URL of a loopback server that closes every connection, and the list of the peer addresses so far."""
    addresses = []
    with socketserver.TCPServer(
        ("127.0.0.1", 0), lambda _socket, address, _server: addresses.append(address)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", addresses
        finally:
            server.shutdown()
