"""Output functions. Results go to stdout and progress to stderr, both with control characters escaped."""

from collections.abc import Iterable, Sequence
from itertools import batched

import click
lazy import msgspec

from tracebench.text import escape_controls, format_one_line
lazy from tracebench.report.formats import render_json


def print_stdout(text: str = "") -> None:
    click.echo(escape_controls(text))


def print_stderr(text: str) -> None:
    click.echo(escape_controls(text), err=True)


def print_json(value: object) -> None:
    click.echo(render_json(value).encode(), nl=False)


def print_json_rows(rows: Iterable[object]) -> None:
    """Stream `rows` to stdout as a JSON array, one element per line."""
    encode = msgspec.json.Encoder().encode
    prefix = "["
    for chunk in batched(rows, 200, strict=False):
        lines = ",\n".join(escape_controls(encode(row).decode()) for row in chunk)
        click.echo(f"{prefix}\n{lines}".encode(), nl=False)
        prefix = ","
    click.echo("[]" if prefix == "[" else "\n]")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` in aligned columns under `headings`. A None cell is printed as a dash."""
    lines = [
        list(map(format_one_line, headings)),
        *(["-" if cell is None else format_one_line(str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines))
