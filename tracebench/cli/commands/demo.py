import os
from pathlib import Path
lazy import json
lazy import tempfile

import click
lazy from msgspec.structs import replace

from tracebench.cli.comparing import print_comparison, print_profile
from tracebench.cli.options import open_store
from tracebench.cli.output import print_stderr, print_stdout
from tracebench.errors import TracebenchError
from tracebench.resources import RESOURCE_DIRECTORY
lazy from tracebench.batch.plan import BatchRequest, generate_batch_name, plan_batch
lazy from tracebench.cli.progress import InterruptEvent, format_plan, record_with_progress
lazy from tracebench.compare.build import build_report
lazy from tracebench.compare.diff import diff
lazy from tracebench.drivers.base import load_driver
lazy from tracebench.grading.regrade import regrade_batch
lazy from tracebench.log.store import Store
lazy from tracebench.report.diff import format_diff
lazy from tracebench.suite.bench import Bench
lazy from tracebench.suite.bench_loader import load_bench
lazy from tracebench.suite.files import read_json
lazy from tracebench.suite.selection import Selection

EXAMPLE = RESOURCE_DIRECTORY / "examples/notes"
EDITED_SCENARIO = EXAMPLE / "scenarios/export-bucket-recall.json"
_EDITED_MAX_CONTEXT_BYTES = 100
_REPETITIONS = 2


@click.command()
def command() -> None:
    """Record, grade and compare the bundled example. No credentials are needed.

    \b
    Example:
      tracebench demo
    """
    bench = _load_demo_bench()
    store = open_store(create=True)
    name = generate_batch_name("demo")
    request = BatchRequest(batch=name, tier="rehearsal", selection=Selection(repetitions=_REPETITIONS))
    batch = plan_batch(bench, request, store)
    print_stderr(f"Recording {EXAMPLE} into {store.path}, with the real Claude Code and a scripted model.")
    print_stderr(format_plan(batch))
    interrupt = InterruptEvent()
    result = record_with_progress(store, batch, interrupt, jobs=min(os.process_cpu_count() or 1, 4))
    if result.stop_reason:
        print_stderr(f"Stopped: {result.stop_reason}")
        raise SystemExit(interrupt.exit_code or 1)
    print_stdout()
    report = build_report(store, [name], on_note=print_stderr)
    print_comparison(report)
    print_profile(report, is_brief=True)
    print_stdout(
        f"\nNow a copy of {EDITED_SCENARIO.name} is edited to allow only {_EDITED_MAX_CONTEXT_BYTES} bytes of "
        "injected context,\nand the same runs are regraded from the log, with no client:\n\n$ tracebench diff"
    )
    _regrade_with_edited_scenario(store, name)
    print_stdout(format_diff(diff(store, name)))


def _load_demo_bench() -> Bench:
    """Load the example bench with each arm's executable set to the bundled client, never the user's own."""
    bench = load_bench(EXAMPLE)
    for name, arm in bench.arms.items():
        executable = load_driver(arm.client).find_bundled_executable()
        if not executable:
            raise TracebenchError(
                f"the demo requires the client bundled with the `{arm.client}` extra, which is not installed. "
                f"In a clone of the repository: pip install '.[{arm.client}]'"
            )
        bench.arms[name] = replace(arm, executable=str(executable))
    return bench


def _regrade_with_edited_scenario(store: Store, batch: str) -> None:
    """Regrade `batch` with a temporary copy of one scenario that has a lower context limit."""
    scenario = read_json(EDITED_SCENARIO)
    scenario["limits"]["max_injected_context_bytes"] = _EDITED_MAX_CONTEXT_BYTES
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, EDITED_SCENARIO.name)
        path.write_text(json.dumps(scenario))
        regrade_batch(store, batch, scenarios=[path])
