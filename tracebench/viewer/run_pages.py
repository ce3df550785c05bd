"""Renders the viewer's pages for one run, or for two runs side by side."""

import shlex
from collections.abc import Callable, Sequence

from tracebench.errors import TracebenchError, suggest_name
from tracebench.graders.checks import evaluate_validator_process, find_validator_process
from tracebench.grading.amendments import RunChain
from tracebench.log.records import RunHeader
from tracebench.report.playback import describe_playback
from tracebench.report.run_details import describe_activation, describe_provenance
from tracebench.viewer.cache import RunView, ViewerCache
from tracebench.viewer.differences import find_unmatched_patch_lines, find_unmatched_results, find_unmatched_spans
from tracebench.viewer.event_list import list_event_rows, restore_event
from tracebench.viewer.formatting import (
    format_event_data,
    format_json_value,
    iter_patch_lines,
    list_headline_metrics,
    split_on_facts,
)
from tracebench.viewer.query import Query
from tracebench.viewer.request_page import build_requests_context
from tracebench.viewer.requests import find_fact_request
from tracebench.viewer.source_events import find_related_spans, find_source_events
from tracebench.viewer.templating import render_page
from tracebench.viewer.timeline_layout import compute_layout, create_time_axis, select_visible_spans

type _Context = dict[str, object]

_PAGE_SIZE = 100
_EVENT_PAGE_CHARACTERS = 200_000
_PATCH_PAGE_LINES = 3000
_MAX_PEERS = 6
_TEMPLATE_FUNCTIONS = {
    "describe_activation": describe_activation,
    "describe_playback": describe_playback,
    "describe_provenance": describe_provenance,
    "evaluate_validator_process": evaluate_validator_process,
    "find_fact_request": find_fact_request,
    "find_validator_process": find_validator_process,
    "format_event_data": format_event_data,
    "format_json_value": format_json_value,
    "join_command": shlex.join,
    "list_headline_metrics": list_headline_metrics,
    "split_on_facts": split_on_facts,
}


def render_run(cache: ViewerCache, query: Query) -> str:
    prefixes = query.values.get("run", [])
    if not 1 <= len(prefixes) <= 2:
        raise TracebenchError(f"Query parameter run: expected 1 or 2 run ids, got {len(prefixes)}.")
    tab = query.get_text("tab") or "timeline"
    if tab not in _TAB_CONTEXT_BUILDERS:
        raise TracebenchError(f'There is no tab "{tab}". {suggest_name(tab, _TAB_CONTEXT_BUILDERS)}')
    views = [cache.get_run(prefix) for prefix in prefixes]
    return render_page(
        f"tabs/{tab}",
        views=views,
        ids=[view.chain.id for view in views],
        tab=tab,
        selected_column=query.get_column(len(views)),
        tabs=list(_TAB_CONTEXT_BUILDERS),
        peers=_find_peer_runs(cache, views[0].chain) if len(views) == 1 else [],
        **_TEMPLATE_FUNCTIONS,
        **_TAB_CONTEXT_BUILDERS[tab](views, query),
    )


def render_event(cache: ViewerCache, query: Query) -> str:
    view = cache.get_run(query.get_text("run") or "")
    events = view.timeline.run.events
    index = query.get_int("number") or 0
    if not 0 <= index < len(events):
        raise TracebenchError(f"Run {view.chain.id} has no event {index}: expected 0 to {len(events) - 1}.")
    event = restore_event(events, index)
    text = format_event_data(event.data)
    page = query.get_page(len(text), _EVENT_PAGE_CHARACTERS)
    return render_page(
        "event",
        chain=view.chain,
        timeline=view.timeline,
        index=index,
        event=event,
        request=next((request for request in view.requests if request.event_index == index), None),
        text=text[page.start : page.stop],
        page=page,
    )


def _find_peer_runs(cache: ViewerCache, chain: RunChain) -> list[RunChain]:
    """Return each other arm's latest run with the scenario and repetition of `chain`."""
    header = chain.header
    runs_by_arm = {
        run.header.arm: run
        for run in cache.store.list_chains(RunHeader, header.batch)
        if (run.header.scenario, run.header.repetition) == (header.scenario, header.repetition)
    }
    return [run for arm, run in sorted(runs_by_arm.items()) if arm != header.arm][:_MAX_PEERS]


def _build_timeline_context(views: Sequence[RunView], query: Query) -> _Context:
    timelines = [view.timeline for view in views]
    column = query.get_column(len(views))
    timeline = timelines[column]
    since, until = query.get_float("since"), query.get_float("until")
    window = None if since is None or until is None else (min(since, until), max(since, until))
    axis = create_time_axis(timelines, window)
    steps_by_column = []
    for member in timelines:
        spans = select_visible_spans(member, member.spans, axis) if window else member.spans
        steps_by_column.append([span for span in spans if span.kind != "wait"])
    steps = steps_by_column[column]
    selected = timeline.find_span(key) if (key := query.get_text("step")) else None
    selected_index = steps.index(selected) if selected in steps else None
    context: _Context = {
        "layouts": [compute_layout(view.timeline, axis) for view in views],
        "zoom": {"since": since, "until": until} if window else {},
        "steps_by_column": steps_by_column,
        "unmatched": find_unmatched_spans(timelines),
        "page": query.get_page(max(map(len, steps_by_column)), _PAGE_SIZE, selected_index),
        "selected": selected,
        "related": {},
    }
    if selected:
        context["sources"] = find_source_events(timeline, selected)
        context["related"] = {
            span: find_source_events(timeline, span) if span.kind == "mcp" else []
            for span in find_related_spans(timeline, selected)
        }
    return context


def _build_conversation_context(views: Sequence[RunView], query: Query) -> _Context:
    selected_key = query.get_text("step")
    selected_index = None
    if selected_key:
        conversation = views[query.get_column(len(views))].timeline.conversation
        selected_index = next((index for index, span in enumerate(conversation) if span.key == selected_key), None)
    row_count = max(len(view.timeline.conversation) for view in views)
    return {
        "selected_key": selected_key,
        "selected_fact": query.get_text("fact"),
        "unmatched": find_unmatched_spans([view.timeline for view in views]),
        "page": query.get_page(row_count, _PAGE_SIZE, selected_index),
    }


def _build_results_context(views: Sequence[RunView], query: Query) -> _Context:
    return {"unmatched": find_unmatched_results([view.timeline for view in views], [view.grade for view in views])}


def _build_patch_context(views: Sequence[RunView], query: Query) -> _Context:
    patches = [list(iter_patch_lines(view.timeline)) for view in views]
    page = query.get_page(max(map(len, patches)), _PATCH_PAGE_LINES)
    indexed_patches = [list(enumerate(lines)) for lines in patches]
    return {"patches": indexed_patches, "unmatched": find_unmatched_patch_lines(patches), "page": page}


def _build_events_context(views: Sequence[RunView], query: Query) -> _Context:
    filters = {name: value for name in ("phase", "source", "q") if (value := query.get_text(name))}
    phase, source, search_text = filters.get("phase"), filters.get("source"), filters.get("q", "")
    matches = [list_event_rows(view.timeline.run, phase, source, search_text) for view in views]
    return {
        "matches": matches,
        "filters": filters,
        "sources": sorted({event.source for view in views for event in view.timeline.run.events}),
        "page": query.get_page(max(map(len, matches)), _PAGE_SIZE),
    }


_TAB_CONTEXT_BUILDERS: dict[str, Callable[[Sequence[RunView], Query], _Context]] = {
    "timeline": _build_timeline_context,
    "conversation": _build_conversation_context,
    "requests": build_requests_context,
    "answer": _build_results_context,
    "patch": _build_patch_context,
    "validators": _build_results_context,
    "events": _build_events_context,
}
