"""The viewer's templates. They extend those of the HTML report, and are named with the prefix `viewer/`."""

from pathlib import Path

from jinja2 import ChoiceLoader, FileSystemLoader, PrefixLoader

from tracebench.graders.judgements import list_reasons
from tracebench.report.html.templating import BASE_POLICY, ENVIRONMENT, LOADER, STYLE, hash_inline_source
from tracebench.viewer.formatting import excerpt_with_facts, has_metric

_DIRECTORY = Path(__file__).parent
_SCRIPT = (_DIRECTORY / "viewer.js").read_text(encoding="utf-8")
_STYLE = STYLE + (_DIRECTORY / "viewer.css").read_text(encoding="utf-8")
VIEWER_POLICY = (
    f"{BASE_POLICY}; style-src {hash_inline_source(_STYLE)}; script-src {hash_inline_source(_SCRIPT)}; "
    "form-action 'self'; connect-src 'self'"
)

_ENVIRONMENT = ENVIRONMENT.overlay(
    loader=ChoiceLoader([PrefixLoader({"viewer": FileSystemLoader(_DIRECTORY / "templates")}), LOADER])
)
# Macros that are imported from another template see only these, not the values of a page.
_ENVIRONMENT.globals.update(excerpt_with_facts=excerpt_with_facts, has_metric=has_metric, list_reasons=list_reasons)


def render_page(template: str, /, **values: object) -> str:
    """Return the viewer template named `template`, rendered with `values`."""
    page = _ENVIRONMENT.get_template(f"viewer/{template}.html")
    return page.render(values, policy=VIEWER_POLICY, script=_SCRIPT, style=_STYLE)
