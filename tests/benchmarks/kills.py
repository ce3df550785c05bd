"""Kills `tracebench run` at random times, and compares the store with the agent's ledger. Exits 1 on failure."""

import random
import signal
import sys
import time
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from tests.batch.benches import create_scenario, write_bench
from tests.recording import is_alive
from tests.support import Cli
from tracebench.log.records import RunHeader
from tracebench.log.store import Store

KILLS, KILLS_PER_STORE, ALLOWED_SECONDS = 200, 10, 0.25
# The agent logs each line after printing it. It survives a broken pipe, as does its child in another session.
AGENT = """
import os, sys, time
if not (child := os.fork()):
    os.setsid()
    time.sleep(600)
    os._exit(0)
ledger = open(f"{sys.argv[1]}/{os.getpid()}-{child}", "w", buffering=1)
try:
    for number in range(100):
        os.write(1, b"%d %d\\n" % (os.getpid(), number))
        print(time.time(), file=ledger)
        time.sleep(0.005)
except BrokenPipeError:
    time.sleep(600)
"""


class Kill(NamedTuple):
    interrupted: int
    lost_seconds: float
    """The age of the oldest line that the store lacks."""


def start_batch(cli, batch):
    """Start `batch`, three runs with -j 2. Return its process and ledger directory once it has opened the store."""
    ledgers = cli.directory / batch
    ledgers.mkdir()
    arms = {"counts": {"command": [sys.executable, "-I", "-S", "-c", AGENT, str(ledgers)]}}
    write_bench(cli.directory, [create_scenario("one")], arms=arms, repetitions=3)
    opened = Path(f"{cli.store}-wal") if cli.store.exists() else cli.store
    process = cli.start("run", "--batch", batch, "-j", 2)
    while not opened.exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)
    return process, ledgers


def kill_batch(cli, batch, process, ledgers):
    """Kill `process`, and assert the invariants that hold under any load. Return None if it had already exited."""
    with process:
        kill_time = time.time()
        process.kill()
    if process.returncode != -signal.SIGKILL:
        assert process.returncode == 0
        return None
    with cli.start("verify", text=True) as verifying:
        output = "".join(verifying.communicate())
    assert not [pid for ledger in ledgers.iterdir() for pid in ledger.name.split("-") if is_alive(pid)]
    assert not list((cli.directory / "tmp").iterdir())
    assert verifying.returncode == 0 or "no store here yet" in output, output
    stored, interrupted = ({}, 0) if verifying.returncode else _read_stored_lines(cli, batch)
    lost = [
        float(printed_at)
        for ledger in ledgers.iterdir()
        for printed_at in ledger.read_text().split()[stored.get(ledger.name.split("-")[0], 0) :]
    ]
    return Kill(interrupted, kill_time - min([kill_time, *lost]))


def _read_stored_lines(cli, batch):
    """Return the number of lines stored per agent pid, and the number of interrupted runs in `batch`."""
    stored, unsealed = {}, set()
    with Store(cli.store) as store:
        for run in store.list_chains(RunHeader, batch):
            lines = [event.data.decode().split() for event in store.read_events(run.id) if event.kind == "stdout"]
            assert [int(number) for _, number in lines] == list(range(len(lines)))
            stored |= {pid: len(lines) for pid, _ in lines}
            unsealed |= set() if run.sealed else {run.id}
    runs = cli.json("runs", "--batch", batch) if unsealed else []
    assert {run["run"] for run in runs if run["invalid_reason"] == "interrupted"} == unsealed
    return stored, len(unsealed)


def _iter_kills(cli, rng, seconds):
    for number in count():
        process, ledgers = start_batch(cli, f"batch-{number}")
        # The first falls on the making of the store, and the others on any moment of a batch.
        time.sleep(rng.uniform(0, seconds if number else seconds / 10))
        if kill := kill_batch(cli, f"batch-{number}", process, ledgers):
            print(kill, file=sys.stderr)
            yield kill


def _measure_batch_seconds(cli):
    process, _ = start_batch(cli, "whole")
    start_time = time.monotonic()
    process.communicate()
    return time.monotonic() - start_time


def main():
    rng, kills = random.Random(0), []
    for _ in range(KILLS // KILLS_PER_STORE):
        with TemporaryDirectory() as timing_directory, TemporaryDirectory() as directory:
            seconds = _measure_batch_seconds(Cli(Path(timing_directory)))
            kills += islice(_iter_kills(Cli(Path(directory)), rng, seconds), KILLS_PER_STORE)
    worst = max(kill.lost_seconds for kill in kills)
    print(f"{len(kills)} kills, {sum(kill.interrupted > 0 for kill in kills)} of them during a run.")
    print(f"Every store verified. The oldest line that one lacked was {worst * 1000:.0f} ms old.")
    return worst > ALLOWED_SECONDS


if __name__ == "__main__":
    sys.exit(main())
