"""The harness time of a run, excluding its client: the real Claude Code, in rehearsal."""

import json
import subprocess
from itertools import pairwise
from statistics import median

from tests.benchmarks.timing import print_heading, print_ratio
from tracebench.log.processes import group_processes
from tracebench.log.records import RunHeader
from tracebench.log.store import Store

TARGET_MS = 150
LARGE_TARGET_MS = 1000
SANDBOX_TARGET_MS = 50


def create_repository(directory, files):
    for index in range(files):
        path = directory / f"package_{index // 100}" / f"module_{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"VALUE = {index}\n" * 40)
    identity = "-c", "user.name=bench", "-c", "user.email=bench@example.org", "-c", "gc.auto=0"
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run(["git", *identity, *command], cwd=directory, check=True, capture_output=True)


def measure_overhead_ms(cli, files, runs):
    """Return the median time between the starts of consecutive runs, minus the lifetime of their processes."""
    directory = cli.directory / f"harness-{files}"
    create_repository(directory / "repository", files)
    scenario = {"id": "idle", "repository": {"path": "repository"}, "continuation_prompt": "Say done."}
    (directory / "scenario.json").write_text(json.dumps(scenario))
    # A checkout that is reused costs more if the run changed it, so each run edits and adds files.
    prepare = 'prepare = [["sh", "-c", "for name in package_0/module_?.py new.py; do echo 1 >> $name; done"]]'
    (directory / "bench.toml").write_text(f'scenarios = ["scenario.json"]\n{prepare}\n[arms.plain]\n')
    cli("run", directory, "--rehearse", "-n", runs, "-j", 1, "--store", directory / "traces.db")
    with Store(directory / "traces.db") as store:
        return median(
            (following.time - run.time) / 1000
            - sum(process.exit.duration_ms for process in group_processes(store.read_events(run.id)))
            for run, following in pairwise(store.list_chains(RunHeader))
        )


def measure_sandbox_ms(cli, runs=40):
    """Return what the sandbox adds to the median time of a whole run, with the built-in suite's files to hide."""
    durations = {"off": [], "required": []}
    for index, mode in enumerate([*durations] * 2):
        directory = cli.directory / f"sandbox-{index}"
        directory.mkdir()
        arm = 'client = "generic"\ncommand = ["true"]'
        (directory / "bench.toml").write_text(f'sandbox = "{mode}"\nscenarios = ["builtin:memory"]\n[arms.a]\n{arm}\n')
        options = "--scenario", "decision-recall", "-n", runs, "-j", 1, "--store", directory / "traces.db"
        cli("run", directory, "--rehearse", *options)
        with Store(directory / "traces.db") as store:
            chains = store.list_chains(RunHeader)
            durations[mode] += ((following.time - run.time) / 1000 for run, following in pairwise(chains))
    return median(durations["required"]) - median(durations["off"])


def measure_harness(cli):
    print_heading("Harness time per run")
    print_ratio("added by the sandbox, beside the target", measure_sandbox_ms(cli), SANDBOX_TARGET_MS, 1, "ms")
    small_ms = measure_overhead_ms(cli, 50, 12)
    print_ratio("a repository of 50 files, beside the target", small_ms, TARGET_MS, 1, "ms")
    large_ms = measure_overhead_ms(cli, 50_000, 8)
    print_ratio("a repository of 50,000 files, beside the target", large_ms, LARGE_TARGET_MS, 1, "ms")
