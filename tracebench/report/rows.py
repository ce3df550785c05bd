"""Render the rows of a query result as JSON, CSV or table cells."""

import csv
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from io import StringIO

import msgspec

from tracebench.text import escape_controls

_FORMULA_PREFIX = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_encode_json = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode


def format_json(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as an array of objects. Duplicate names in `columns` get trailing underscores."""
    names: list[str] = []
    for name in columns:
        while name in names:
            name += "_"
        names.append(name)
    objects = [dict(zip(names, row, strict=True)) for row in rows]
    return msgspec.json.format(_encode_json(objects)).decode()


def format_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return `rows` as CSV. None is an empty cell, and text that starts like a formula gets a leading apostrophe."""
    output = StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_format_csv_cell, row) for row in (columns, *rows))
    return output.getvalue().removesuffix("\n")


def _format_csv_cell(value: object) -> str | None:
    text = format_cell(value)
    if text is None or isinstance(value, int | float | Decimal):
        return text
    return escape_controls(f"'{text}" if _FORMULA_PREFIX.match(text) else text)


def format_cell(value: object) -> str | None:
    if isinstance(value, bool | list | tuple | dict):
        return _encode_json(value).decode()
    return None if value is None else str(value)
