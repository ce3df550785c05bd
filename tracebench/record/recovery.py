"""Cleanup after a tracebench process that was killed."""

import os
from contextlib import suppress

from tracebench.runtime.tempdir import TEMP_DIRECTORY_PREFIX, get_temp_root, lock_directory, remove_path
lazy from tracebench.drivers.base import load_driver
lazy from tracebench.plugins import PluginError, list_clients
lazy from tracebench.runtime.process_tree import ProcessTree


def remove_abandoned_runs() -> None:
    """Terminate the processes and remove the directory of each run whose lock is no longer held.

    Every command calls this first, so the imports are deferred until such a run exists.
    """
    with suppress(OSError):  # A machine with no temporary directory can still read a store.
        for directory in get_temp_root().glob(f"{TEMP_DIRECTORY_PREFIX}*"):
            with suppress(OSError), lock_directory(directory) as descriptor:
                if os.fstat(descriptor).st_uid == os.getuid():
                    ProcessTree.from_abandoned_run(directory).terminate()
                    _recover_host_resources()
                    remove_path(directory)


def recover_killed_runs() -> None:
    """Remove abandoned runs, and restore host resources even if a reboot has removed the run's directory."""
    remove_abandoned_runs()
    _recover_host_resources()


def _recover_host_resources() -> None:
    # A broken plugin must not block the other clients. The preflight reports it to the arms that use it.
    with suppress(PluginError):
        for client in list_clients():
            with suppress(PluginError):
                load_driver(client).recover_host_resources()
