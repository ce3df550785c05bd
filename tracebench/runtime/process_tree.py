"""Tracking and termination of the descendants of started processes. No process is ever matched by name."""

import os
import secrets
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

MARKER_VARIABLE = "TRACEBENCH_RUN"
CALLER_VARIABLE = "TRACEBENCH_CALLER"
"""`ROLE:NAME` of the recorded process or tap that a process descends from. The model proxy reads it."""
SIGTERM_GRACE_SECONDS = 2.0
_SIGKILL_TIMEOUT_SECONDS = 5.0
_LOOKUP_ERRORS = (psutil.Error, OSError)


class _ProcessInfo(NamedTuple):
    process: psutil.Process
    parent_pid: int
    session_id: int


class ProcessTree:
    """The processes that inherited `marker` in `MARKER_VARIABLE`, or whose parent or session is in the tree."""

    def __init__(self, run_directory: Path) -> None:
        self.marker = f"{run_directory}/{secrets.token_hex(4)}"
        self._members: dict[int, psutil.Process] = {}
        self._session_ids: set[int] = set()
        self._unrelated_pids = set(psutil.pids())

    @classmethod
    def from_abandoned_run(cls, run_directory: Path) -> Self:
        """Return the union of all trees that were created for `run_directory`."""
        tree = cls(run_directory)
        tree.marker = f"{run_directory}/"
        tree._unrelated_pids = {os.getpid()}
        return tree

    def add_session_leader(self, pid: int) -> None:
        """Add the process `pid`, which was started with `marker` in a new session."""
        self._unrelated_pids.discard(pid)
        self._session_ids.add(pid)

    def list_processes(self) -> list[psutil.Process]:
        """Scan for new members, and return all members that are alive."""
        pids = set(psutil.pids())
        self._unrelated_pids &= pids
        members = {pid: process for pid, process in self._members.items() if process.is_running()}
        candidates = _get_process_info(pids - self._unrelated_pids - members.keys())
        while new_members := [info for info in candidates if self._is_member(info, members)]:
            members |= {info.process.pid: info.process for info in new_members}
            self._session_ids |= {info.session_id for info in new_members if info.session_id == info.process.pid}
            candidates = [info for info in candidates if info.process.pid not in members]
        # The kernel may reuse the id of an empty session for an unrelated process.
        self._session_ids &= {info.session_id for info in _get_process_info(members)}
        self._members = members
        return [process for process in members.values() if _is_alive(process)]

    def terminate(self, sleep: Callable[[float], object] = time.sleep) -> None:
        """Send SIGTERM once, then SIGKILL to whatever remains or has started since. `sleep` is called between scans."""
        remaining = self.list_processes()
        _send_signal(remaining, signal.SIGTERM)
        start_time = time.monotonic()
        while remaining:
            elapsed_seconds = time.monotonic() - start_time
            if elapsed_seconds >= SIGTERM_GRACE_SECONDS + _SIGKILL_TIMEOUT_SECONDS:
                return
            if elapsed_seconds > SIGTERM_GRACE_SECONDS:
                _send_signal(remaining, signal.SIGKILL)
            sleep(0.01)
            remaining = self.list_processes()

    def _is_member(self, info: _ProcessInfo, members: dict[int, psutil.Process]) -> bool:
        if info.parent_pid in members or info.session_id in self._session_ids:
            return True
        with suppress(*_LOOKUP_ERRORS):
            if info.process.uids().real == os.getuid():
                return info.process.environ().get(MARKER_VARIABLE, "").startswith(self.marker)
        return False


def find_launched_processes(
    argument: Path, processes: list[psutil.Process]
) -> tuple[list[psutil.Process], list[psutil.Process]]:
    """Return the `processes` that have `argument` on their command line, and their other descendants."""
    launchers = []
    parent_pids = {}
    for process in processes:
        with suppress(*_LOOKUP_ERRORS):
            if str(argument) in process.cmdline():
                launchers.append(process)
            else:
                parent_pids[process] = process.ppid()
    descendants = []
    generation = {launcher.pid for launcher in launchers}
    while children := [process for process, parent_pid in parent_pids.items() if parent_pid in generation]:
        generation = {child.pid for child in children}
        descendants += children
    return launchers, descendants


def sum_resident_bytes(processes: Iterable[psutil.Process]) -> int:
    """Return the total resident set size of the `processes` that still exist."""
    total_bytes = 0
    for process in processes:
        with suppress(*_LOOKUP_ERRORS):
            total_bytes += process.memory_info().rss
    return total_bytes


def _get_process_info(pids: Iterable[int]) -> list[_ProcessInfo]:
    infos = []
    for pid in pids:
        with suppress(*_LOOKUP_ERRORS):
            process = psutil.Process(pid)
            infos.append(_ProcessInfo(process, process.ppid(), os.getsid(pid)))
    return infos


def _is_alive(process: psutil.Process) -> bool:
    with suppress(*_LOOKUP_ERRORS):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _send_signal(processes: Iterable[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with suppress(*_LOOKUP_ERRORS):
            process.send_signal(signal_number)
