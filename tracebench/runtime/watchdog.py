"""Terminates the processes of a run as soon as its recorder dies, so that none of them continues to spend."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tracebench.runtime.process_tree import ProcessTree


@contextmanager
def start_watchdog(run_directory: Path) -> Iterator[None]:
    """Inside `with`, keep a process that terminates those of `run_directory` if this process is killed."""
    # The kernel closes the pipe when this process dies. Until then only a shell runs, which starts in a millisecond.
    argv = ["/bin/sh", "-c", 'read _; exec "$@"', "sh", sys.executable, "-P", "-m", __name__, str(run_directory)]
    with subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        env={"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
        start_new_session=True,
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


if __name__ == "__main__":
    ProcessTree.from_abandoned_run(Path(sys.argv[1])).terminate()
