lazy from shutil import get_terminal_size

import click
lazy from msgspec.structs import asdict

from tracebench.cli.options import graders_option, grading_option, json_option, open_store
from tracebench.cli.output import print_json, print_json_rows, print_stderr, print_stdout, print_table
lazy from tracebench.report.run_details import format_run_details, load_run_details


@click.command()
@click.argument("run")
@click.option("--all", "show_all", is_flag=True, help="Show all checks and timeline steps, without truncation.")
@click.option("--events", "list_events", is_flag=True, help="List the run's raw events instead.")
@grading_option
@graders_option
@json_option
def command(
    run: str, show_all: bool, list_events: bool, grading: int | None, graders: tuple[str, ...], as_json: bool
) -> None:
    """Show the outcome, activation, checks and timeline of one run.

    RUN is a run id or a unique prefix of one.

    \b
    Example:
      tracebench show 3f9a
    """
    if list_events:
        _print_events(run, as_json)
        return
    details = load_run_details(open_store(), run, grading, graders)
    if as_json:
        print_json(asdict(details.grade) | {"answer": details.answer, "timeline": details.timeline})
    else:
        width = max(get_terminal_size((120, 0)).columns, 60)
        print_stdout(format_run_details(details, width, show_all=show_all))
    for line in details.notes:
        print_stderr(line)


def _print_events(run: str, as_json: bool) -> None:
    store = open_store()
    events = store.read_events(store.get_run(run).id)
    if as_json:
        print_json_rows(asdict(event) | {"data": event.data.decode(errors="replace")} for event in events)
        return
    rows = (
        [
            f"{(event.time - events[0].time) / 1e6:.3f}" if event.time else None,
            *(event.phase, event.turn, event.source, event.kind, event.origin[-24:] or None, len(event.data)),
            event.data[:80].decode(errors="replace"),
        ]
        for event in events
    )
    print_table(["seconds", "phase", "turn", "source", "kind", "origin", "bytes", "data"], rows)
