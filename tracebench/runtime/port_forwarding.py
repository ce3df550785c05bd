"""Forwards the connections of a listening socket to a port on this process's loopback interface."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_CHUNK_BYTES = 1 << 16


@contextmanager
def forward_connections(listener: socket.socket, port: int) -> Iterator[None]:
    """Inside `with`, forward each connection of `listener` to `port`. On exit, close `listener`."""
    with listener:
        thread = _start_thread(_accept_connections, listener, port)
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)  # On Linux, this interrupts `accept`.
            thread.join()


def _start_thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _accept_connections(listener: socket.socket, port: int) -> None:
    with suppress(OSError):
        while True:
            _start_thread(_forward_connection, listener.accept()[0], port)


def _forward_connection(downstream: socket.socket, port: int) -> None:
    with downstream, suppress(OSError), socket.create_connection(("localhost", port)) as upstream:
        for connection in downstream, upstream:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = _start_thread(_copy_stream, upstream, downstream)
        _copy_stream(downstream, upstream)
        thread.join()


def _copy_stream(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_CHUNK_BYTES):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
