"""What `run --playback` asks before it starts, and prints after its report."""

import sys
from collections.abc import Sequence

import click

from tracebench.batch.playback import Recordings
from tracebench.cli.output import print_stderr, print_stdout
from tracebench.compare.result import DivergedRun, Report
from tracebench.errors import TracebenchError
from tracebench.graders.grade import Grader
from tracebench.grading.cache import load_grade
from tracebench.log.store import Store
from tracebench.text import format_count

_MAX_DIFF_COUNT = 3


def confirm_recordings(recordings: Recordings, *, yes: bool) -> None:
    """Describe `recordings`. If they come from another store, require `yes` or a confirmation at the terminal."""
    if recordings.skipped_count:
        runs = format_count(recordings.skipped_count, "run")
        print_stderr(f"Skipping {runs} of {recordings.batch} that did not finish with recorded model traffic.")
    if yes or not recordings.is_foreign:
        return
    warning = (
        f'Batch "{recordings.batch}" was not recorded at this store\'s path. A playback executes its stored tool calls '
        "on this machine, under the bench's permissions and sandbox."
    )
    if not sys.stdin.isatty():
        raise TracebenchError(f"{warning} Pass --yes if you trust it.")
    click.confirm(f"{warning} Continue?", abort=True, err=True)


def print_divergences(store: Store, report: Report, graders: Sequence[Grader]) -> None:
    """Print the diff of one run for each of the first distinct causes of divergence in `report`."""
    runs_by_cause: dict[tuple[str, str, str], DivergedRun] = {}
    for arm in report.arms:
        if arm.playback is None:
            continue
        for run in arm.playback.diverged:
            runs_by_cause.setdefault((arm.name, run.divergence.source, run.divergence.name), run)
    for (arm_name, *_), run in list(runs_by_cause.items())[:_MAX_DIFF_COUNT]:
        if playback := load_grade(store, run.run, None, graders)[0].playback:
            print_stdout(f"\nRun {run.run[:12]} of {arm_name} diverged at {run.divergence.describe()}")
            for line in playback.diff.split("\n"):
                print_stdout(line)
