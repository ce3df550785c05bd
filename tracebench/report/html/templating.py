"""The Jinja environment, which escapes every value, and a Content Security Policy that allows only our stylesheet."""

from base64 import b64encode
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from urllib.parse import urlencode

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tracebench.compare.metrics import METRICS
from tracebench.text import escape_controls, format_count, format_one_line

_DIRECTORY = Path(__file__).parent
STYLE = (_DIRECTORY / "style.css").read_text(encoding="utf-8")


def hash_inline_source(source: str) -> str:
    """Return the Content Security Policy hash that allows the inline style or script `source`."""
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"


BASE_POLICY = "default-src 'none'; base-uri 'none'; img-src data:"
REPORT_POLICY = f"{BASE_POLICY}; style-src {hash_inline_source(STYLE)}; form-action 'none'"


def build_link(page: str, **query: object) -> str:
    """Return a URL for `page` with the non-empty values of `query`. It is relative, to keep the viewer's token."""
    parameters = {key: value for key, value in query.items() if value not in (None, "")}
    return f"{page}?{urlencode(parameters, doseq=True, errors='replace')}" if parameters else page


def _format_date(time_us: int) -> str:
    if not 0 < time_us < 1e17:
        return "unknown"
    return f"{datetime.fromtimestamp(time_us // 1_000_000):%Y-%m-%d %H:%M}"


LOADER = FileSystemLoader(_DIRECTORY / "templates")
ENVIRONMENT = Environment(
    loader=LOADER,
    autoescape=True,
    auto_reload=False,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    # The output of a macro is Markup, whose values were already finalized.
    finalize=lambda value: escape_controls(value) if type(value) is str else value,
)
ENVIRONMENT.globals.update(METRICS=METRICS, counted=format_count, link=build_link, style=STYLE)
ENVIRONMENT.filters.update(
    one_line=format_one_line,
    date=_format_date,
    percent="{:.2f}%".format,
    number="{:,}".format,
    time=METRICS["duration_ms"].format_value,
    size=METRICS["injected_context_bytes"].format_value,
)


def render_template(template: str, /, **values: object) -> str:
    return ENVIRONMENT.get_template(f"{template}.html").render(values)
