"""Render a report in a named format. The imports are lazy because `--help` reads `FORMATS`."""

lazy import msgspec

lazy from tracebench.compare.result import Report
lazy from tracebench.report.html.document import render_html
lazy from tracebench.report.junit import render_junit
lazy from tracebench.report.markdown import render_markdown
lazy from tracebench.text import escape_controls

FORMATS = ("md", "json", "html", "junit")
SUFFIXES = {".md": "md", ".json": "json", ".html": "html", ".xml": "junit"}


def render_report(report: Report, format_name: str) -> str:
    """Return `report` in the format `format_name`, one of `FORMATS`."""
    match format_name:
        case "md":
            return render_markdown(report)
        case "json":
            return render_json(report)
        case "html":
            return render_html(report)
        case "junit":
            return render_junit(report)
    raise ValueError(f"format_name is {format_name!r}, expected one of {FORMATS}")


def render_json(value: object) -> str:
    """Return `value` as indented JSON, with control characters escaped and a trailing newline."""
    # The escape sequences of `escape_controls` are valid JSON escapes.
    return escape_controls(msgspec.json.format(msgspec.json.encode(value)).decode()) + "\n"
