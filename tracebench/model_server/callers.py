"""Finds the process at the other end of a loopback connection, and its role in the run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, cast

import psutil

from tracebench.log.records import CallerRole
from tracebench.runtime.process_tree import CALLER_VARIABLE, MARKER_VARIABLE

_LOOKUP_ERRORS = (psutil.Error, OSError)


class Caller(NamedTuple):
    role: CallerRole
    name: str = ""


class CallerFinder:
    """Identifies the processes of the run in `run_directory`. It must be created before they start."""

    def __init__(self, run_directory: Path) -> None:
        self._marker_prefix = f"{run_directory}/"
        self._earlier_pids = set(psutil.pids())
        self._clients: set[psutil.Process] = set()
        self._roots_by_label: dict[str, psutil.Process] = {}

    def find_caller(self, source_port: int, proxy_port: int) -> Caller | None:
        """Return the owner of the connection between two ports, or None if it is neither the run's nor the user's."""
        for process in self._iter_socket_owners(source_port, proxy_port):
            with suppress(*_LOOKUP_ERRORS):
                if label := self._find_label(process):
                    return self._classify_process(process, label)
                if process.uids().real == os.getuid():
                    return Caller("unknown")
        return None

    def is_run_server(self, port: int) -> bool:
        """Return whether a process of the run listens on `port`."""
        return any(map(self._find_label, self._iter_socket_owners(port, 0)))

    def _classify_process(self, process: psutil.Process, label: str) -> Caller:
        role, _, name = label.partition(":")
        if role != "client":
            return Caller(cast(CallerRole, role), name)
        # The started process may be a wrapper, so the client is the first process that connects. Its descendants,
        # and the orphans among them, are the agent's commands: hooks and servers have their own labels.
        ancestors = list(takewhile(lambda ancestor: self._find_label(ancestor) == label, process.parents()))
        root = ancestors[-1] if ancestors else process
        is_orphan = self._roots_by_label.setdefault(label, root) != root
        if process not in self._clients and (is_orphan or self._clients.intersection(ancestors)):
            return Caller("tool")
        self._clients.add(process)
        return Caller("client")

    def _find_label(self, process: psutil.Process | None) -> str | None:
        """Return `CALLER_VARIABLE` of `process` or of its nearest ancestor, or None if it is not in the run."""
        label = None
        with suppress(*_LOOKUP_ERRORS):
            while process and process.pid != os.getpid():
                with suppress(psutil.AccessDenied):
                    environ = process.environ()
                    label = label or environ.get(CALLER_VARIABLE)
                    if label and environ.get(MARKER_VARIABLE, "").startswith(self._marker_prefix):
                        return label
                process = process.parent()
        return None

    def _iter_socket_owners(self, local_port: int, remote_port: int) -> Iterator[psutil.Process]:
        """Yield the processes that have the TCP socket with these ports. A listening socket has `remote_port` 0."""
        pids = psutil.pids()
        self._earlier_pids.intersection_update(pids)
        links_by_namespace: dict[str, set[str]] = {}
        # In ascending order, because a child shares the sockets of its parent between fork and exec.
        for pid in sorted(pids, key=lambda pid: pid in self._earlier_pids):
            with suppress(*_LOOKUP_ERRORS):
                if _has_socket(pid, local_port, remote_port, links_by_namespace):
                    yield psutil.Process(pid)


def _has_socket(pid: int, local_port: int, remote_port: int, links_by_namespace: dict[str, set[str]]) -> bool:
    if not psutil.LINUX:
        return any(
            (connection.laddr.port, connection.raddr.port if connection.raddr else 0) == (local_port, remote_port)
            for connection in psutil.Process(pid).net_connections("tcp")
        )
    # psutil reads the socket table once per process, and only that of this process's network namespace.
    namespace = os.readlink(f"/proc/{pid}/ns/net")
    if namespace not in links_by_namespace:
        links_by_namespace[namespace] = _read_socket_links(pid, local_port, remote_port)
    if links := links_by_namespace[namespace]:
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(FileNotFoundError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}") in links:
                    return True
    return False


def _read_socket_links(pid: int, local_port: int, remote_port: int) -> set[str]:
    """Return the /proc link targets of the sockets with these ports, in the network namespace of `pid`."""
    for table in ("tcp", "tcp6"):
        with open(f"/proc/{pid}/net/{table}") as lines:
            rows = (line.split() for line in lines if f":{local_port:04X} " in line)
            suffixes = f":{local_port:04X}", f":{remote_port:04X}"
            if links := {f"socket:[{row[9]}]" for row in rows if (row[1][-5:], row[2][-5:]) == suffixes}:
                return links
        if not os.path.exists("/proc/net/tcp6"):
            break
    return set()
