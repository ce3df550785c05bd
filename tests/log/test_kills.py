"""A few of the kills that tests/benchmarks/kills.py makes by the hundred."""

import random
import time

from tests.benchmarks.kills import kill_batch, start_batch
from tests.support import wait_until


def test_store_survives_sigkill_during_creation_and_recording(cli):
    assert kill_batch(cli, "making", *start_batch(cli, "making"))
    rng = random.Random(0)
    for batch in ("first", "second"):
        process, ledgers = start_batch(cli, batch)
        wait_until(lambda directory=ledgers: any(directory.iterdir()))
        time.sleep(rng.uniform(0.1, 0.4))
        assert kill_batch(cli, batch, process, ledgers)
