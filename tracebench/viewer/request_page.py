"""Builds the template values of the Requests tab from the query."""

from collections.abc import Sequence

from tracebench.compare.metrics import METRICS
from tracebench.graders.matching import find
from tracebench.report.html.charts import TOKEN_KINDS, Axis
from tracebench.viewer import requests
from tracebench.viewer.cache import RunView
from tracebench.viewer.query import Query
from tracebench.viewer.request_diff import diff_requests
from tracebench.viewer.requests import Request

_REQUEST_PAGE_SIZE = 50
_PART_PAGE_SIZE = 200
_DIFF_PAGE_LINES = 3000
_TEMPLATE_VALUES = {
    "format_part_text": requests.format_part_text,
    "format_part_title": requests.format_part_title,
    "group_by_source": requests.group_by_source,
    "list_content_sources": requests.list_content_sources,
    "stack_sources": requests.stack_sources,
    "token_kinds": TOKEN_KINDS,
}


def build_requests_context(views: Sequence[RunView], query: Query) -> dict[str, object]:
    """Return the chart of all requests of `views`, and the request `step`, or its diff from the request `base`."""
    column = query.get_column(len(views))
    column_requests = views[column].requests
    selected = _find_request(column_requests, query.get_text("step")) or requests.find_default_request(column_requests)
    all_requests = [request for view in views for request in view.requests]
    axis = Axis.from_range(
        0, max((request.input_tokens or 0 for request in all_requests), default=0), min_step=1, step_count=5
    )
    sources = {
        source for request in all_requests for (source, _), count in (request.profile.tokens or {}).items() if count
    }
    selected_index = next((index for index, request in enumerate(column_requests) if request is selected), None)
    row_count = max(len(view.requests) for view in views)
    context = _TEMPLATE_VALUES | {
        "requests_by_column": [view.requests for view in views],
        "axis": axis,
        "ticks": axis.build_ticks(METRICS["total_tokens"].format_value),
        "sources": [source for source in requests.SOURCES if source in sources],
        "list_page": query.get_page(row_count, _REQUEST_PAGE_SIZE, selected_index, parameter="list_start"),
        "selected": selected,
        "selection": {
            "run": [view.chain.id for view in views],
            "tab": "requests",
            "step": selected and selected.key,
            "column": column or None,
        },
    }
    if selected is None:
        return context
    previous = requests.find_previous_request(column_requests, selected)
    counterpart = (
        requests.find_counterpart(column_requests, selected, views[1 - column].requests) if views[1:] else None
    )
    context |= {"previous": previous, "counterpart": counterpart}

    base_view = views[query.get_column(len(views), "base_column")]
    base = _find_request(base_view.requests, query.get_text("base"))
    if query.get_text("base") == "counterpart":
        base_view, base = views[column - 1], counterpart
    if base is None:
        return context | {"base": None} | _build_content_context(views[column], selected, previous, query)
    lines = diff_requests(
        requests.list_part_texts(base, base_view.timeline), requests.list_part_texts(selected, views[column].timeline)
    )
    return context | {"base": base, "diff_lines": lines, "page": query.get_page(len(lines), _DIFF_PAGE_LINES)}


def _find_request(candidates: Sequence[Request], key: str | None) -> Request | None:
    return next((request for request in candidates if request.key == key), None)


def _build_content_context(
    view: RunView, request: Request, previous: Request | None, query: Query
) -> dict[str, object]:
    """Return the parts of `request` from the selected `source`. Those that are new since `previous` are expanded."""
    source, fact_id = query.get_text("source"), query.get_text("fact")
    contents = request.profile.contents
    if source:
        contents = [content for content in contents if any(segment.source == source for segment in content.segments)]
    old_contents = set(previous.profile.contents if previous and not source else ())
    open_contents = {
        content
        for content in contents
        if content not in old_contents and any(segment.source != "client" for segment in content.segments)
    }
    patterns = requests.list_fact_patterns(view.timeline.run, fact_id)
    fact_indices = (index for index, content in enumerate(contents) if patterns and find(content.part.text, patterns))
    fact_index = next(fact_indices, None)
    return {
        "source_filter": source,
        "contents": contents,
        "open_contents": open_contents,
        "selected_fact": fact_id,
        "fact_content": None if fact_index is None else contents[fact_index],
        "page": query.get_page(len(contents), _PART_PAGE_SIZE, fact_index),
    }
