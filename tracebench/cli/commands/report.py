from pathlib import Path
from typing import Any

import click

from tracebench.cli.comparing import add_report_options, build_report_from_options, enforce_gates
from tracebench.cli.options import open_store
from tracebench.report.formats import FORMATS, SUFFIXES, render_report
lazy from tracebench.report.output import write_output


@click.command()
@click.option(
    "--format",
    "format_name",
    type=click.Choice(list(FORMATS), case_sensitive=False),
    help="Default: inferred from the suffix of --output, else md.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    default="-",
    help="Default: standard output.",
)
@add_report_options
def command(format_name: str | None, output: Path, **options: Any) -> None:
    """Write the full report of a batch. It contains no prompt, answer or tool text.

    \b
    Example:
      tracebench report -o report.md
    """
    store = open_store()
    report = build_report_from_options(store, **options)
    text = render_report(report, format_name or SUFFIXES.get(output.suffix.lower(), "md"))
    if output == Path("-"):
        click.echo(text.encode(), nl=False)  # UTF-8 in every locale, as in a file.
    else:
        write_output(store, output, text)
    enforce_gates(report)
