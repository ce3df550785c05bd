from itertools import chain
from pathlib import Path

import click

from tracebench.cli.options import add_import_target_options, open_store, print_import_summary
from tracebench.cli.output import print_stderr
from tracebench.text import format_count
lazy from tracebench.exchange.importer import ImportTarget, import_captures, read_imported_runs
lazy from tracebench.parsers.discovery import OTHER_FILE_TYPE
lazy from tracebench.suite.scenario_loader import load_task

_MAX_LISTED_OTHER_FILES = 20
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@add_import_target_options
@click.option("--batch", default="imported", show_default=True, metavar="NAME", help="The batch to add to.")
@click.option("--setup", type=_FILE, help="The capture of the run's setup phase.")
@click.option("--patch", type=_FILE, help="The agent's changes, from `git diff`.")
def command(
    files: tuple[Path, ...],
    scenario: str,
    scenario_id: str | None,
    arm: str,
    client: str | None,
    batch: str,
    setup: Path | None,
    patch: Path | None,
) -> None:
    """Import captures recorded outside tracebench as runs.

    FILES are client streams, session files, or directories of either. A stream, its session file and its subagents'
    files form one run. A capture that the arm already has is skipped, and a directory's other files are listed.

    \b
    Example:
      tracebench import captures/with-notes --scenario retry.json --arm notes
    """
    task = load_task(scenario, scenario_id)
    skipped: dict[Path, str] = {}
    runs = read_imported_runs(files, client, setup, patch, skipped)
    first_run = next(runs)  # Validate the input before a store is created.
    target = ImportTarget(open_store(create=True), batch, task, arm)
    added_runs, duplicate_count = import_captures(target, chain([first_run], runs))
    message = f"Imported {format_count(len(added_runs), 'run')}"
    if duplicate_count:
        message += f"; {format_count(duplicate_count, 'capture')} had been imported before"
    if skipped:
        _print_skipped_files(skipped)
        message += f"; skipped {format_count(len(skipped), 'file')}"
    print_import_summary(target, f"{message}.")


def _print_skipped_files(skipped: dict[Path, str]) -> None:
    """List the `skipped` files. A client's directory can have thousands of other types, so list only a few of those."""
    other_paths = [path for path, reason in skipped.items() if reason == OTHER_FILE_TYPE]
    unlisted_paths = set(other_paths[_MAX_LISTED_OTHER_FILES:])
    for path in sorted(skipped.keys() - unlisted_paths):
        print_stderr(f"Skipped {path}: {skipped[path]}.")
    if unlisted_paths:
        print_stderr(f"Skipped {format_count(len(unlisted_paths), 'more file')}: {OTHER_FILE_TYPE}.")
