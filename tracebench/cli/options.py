"""Options that several commands share."""

from collections.abc import Callable
from typing import Any
lazy from pathlib import Path

import click

from tracebench.cli.output import print_stdout
from tracebench.text import format_count
lazy from tracebench.exchange.importer import ImportTarget
lazy from tracebench.log.store import Store, get_default_store_path


def _set_store_path(ctx: click.Context, _: click.Parameter, path: str | None) -> None:
    if path is not None:
        ctx.meta["store"] = path


store_option = click.option(
    "--store",
    type=click.Path(),
    expose_value=False,
    callback=_set_store_path,
    help="Path of the store. Default: $TRACEBENCH_STORE, else store/traces.db.",
)
batch_option = click.option("--batch", metavar="NAME", help="Default: the latest batch.")
grading_option = click.option(
    "--grading", type=int, metavar="NUMBER", help="A grading number from `grade --list`. Default: the current one."
)
graders_option = click.option(
    "--graders", multiple=True, metavar="FILE.py", help="A Python file with custom graders. Repeatable."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def get_store_path() -> Path:
    return Path(click.get_current_context().meta.get("store") or get_default_store_path()).expanduser()


def open_store(*, create: bool = False, read_only: bool = False) -> Store:
    """Open the store that --store selects. It is closed when the command exits."""
    return click.get_current_context().with_resource(Store(get_store_path(), create=create, read_only=read_only))


def add_import_target_options[F: Callable[..., Any]](command: F) -> F:
    """Add the options that select the scenario, arm and client of an imported run to `command`."""
    options = (
        click.option("--scenario", required=True, metavar="PATH", help="The scenario that the agent ran."),
        click.option("--id", "scenario_id", metavar="ID", help="The scenario id, if PATH contains several."),
        click.option("--arm", required=True, metavar="NAME", help="The arm to assign the run to."),
        click.option("--client", metavar="NAME", help="Default: detected from the content."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def print_import_summary(target: ImportTarget, message: str) -> None:
    """Print `message`, followed by the number of runs that `target` now has."""
    run_count = format_count(len(target.runs), "run")
    print_stdout(
        f"{message} Arm {target.arm} now holds {run_count} of {target.task.scenario.id} in batch {target.batch}."
    )
