"""Renders the viewer's batch pages."""

from collections import Counter

from tracebench.compare.series import get_inclusion_status, select_baselines, split_into_series
from tracebench.graders.grade import Grade
from tracebench.grading.amendments import RunChain, find_replaced_runs
from tracebench.log.gradings import GradingStore
from tracebench.log.records import BatchHeader, RunHeader
from tracebench.report.html.grid import build_grid
from tracebench.viewer.cache import FILTER_FIELDS, BatchView, ViewerCache, list_batch_names
from tracebench.viewer.formatting import list_headline_metrics
from tracebench.viewer.query import Query
from tracebench.viewer.templating import render_page
lazy from tracebench.compare.diff import diff
lazy from tracebench.report.diff import format_diff_summary
lazy from tracebench.report.html.document import build_answer_context, build_contents_context

_PAGE_SIZE = 100
_GRID_PAGE_SIZE = 50


def render_batch_list(cache: ViewerCache, query: Query) -> str:
    names = list_batch_names(cache.store)[::-1]
    page = query.get_page(len(names), _PAGE_SIZE)
    recording_names = {chain.header.batch for chain in cache.store.list_chains(BatchHeader) if chain.is_recording}
    runs_by_batch: dict[str, list[RunChain]] = {}
    for name in names[page.start : page.stop]:
        runs = cache.store.list_chains(RunHeader, name)
        replaced_ids = find_replaced_runs(cache.store, runs)
        runs_by_batch[name] = [run for run in runs if run.id not in replaced_ids]
        if any(run.is_recording for run in runs):
            recording_names.add(name)
    return render_page("batches", runs_by_batch=runs_by_batch, recording_names=recording_names, page=page)


def render_overview(cache: ViewerCache, query: Query) -> str:
    batch = cache.get_batch(query.get_text("batch"))
    if not batch.grading or not batch.grading.grades:
        return _render_loading(cache, batch, "batch")
    all_series = split_into_series(batch.grading.grades)
    baselines = select_baselines(all_series, batch.grading.baseline)
    all_series.sort(key=lambda series: series in baselines)
    scenarios = batch.grading.distinct_values["scenario"]
    page = query.get_page(len(scenarios), _GRID_PAGE_SIZE)
    page_scenarios = set(scenarios[page.start : page.stop])
    runs = [(series.name, run) for series in all_series for run in series.runs if run.scenario in page_scenarios]
    grid = build_grid(
        [series.name for series in all_series],
        ((run.scenario, arm, get_inclusion_status(run), run) for arm, run in runs),
        {run.scenario for _, run in runs if run.negative_control},
    )
    return render_page("overview", batch=batch, tab="batch", grid=grid, page=page)


def render_comparison_summary(cache: ViewerCache, query: Query) -> str:
    """Return the fragment that the overview loads asynchronously, because the comparison is slow."""
    batch = cache.get_batch(query.get_text("batch"))
    if not batch.grading or not batch.grading.grades:
        return _render_loading(cache, batch, "batch")
    return render_page("answer", **build_answer_context(batch.grading.report))


def render_report(cache: ViewerCache, query: Query) -> str:
    batch = cache.get_batch(query.get_text("batch"))
    if not batch.grading or not batch.grading.grades:
        return _render_loading(cache, batch, "report")
    return render_page("report", batch=batch, tab="report", **build_contents_context(batch.grading.report))


def render_run_list(cache: ViewerCache, query: Query) -> str:
    batch = cache.get_batch(query.get_text("batch"))
    if not batch.grading or not batch.grading.grades:
        return _render_loading(cache, batch, "runs")
    grades = batch.grading.grades
    filters = {name: value for name in FILTER_FIELDS if (value := query.get_text(name))}
    for name, value in filters.items():
        grades = [grade for grade in grades if getattr(grade, name) == value]
    search_text = (query.get_text("q") or "").strip()
    hits = {}
    pending_count = 0
    if search_text:
        matched_ids = {grade.run for grade in grades if _matches_labels(grade, search_text.casefold())}
        other_ids = [grade.run for grade in grades if grade.run not in matched_ids]
        hits = cache.search_runs(batch.grading, other_ids, search_text)
        pending_count = sum(run_id not in hits for run_id in other_ids)
        grades = [grade for grade in grades if grade.run in matched_ids or hits.get(grade.run)]
    return render_page(
        "runs",
        batch=batch._replace(is_stale=batch.is_stale or pending_count > 0),
        tab="runs",
        runs=grades,
        page=query.get_page(len(grades), _PAGE_SIZE),
        outcomes=Counter(grade.outcome for grade in grades if not grade.replaced),
        list_headline_metrics=list_headline_metrics,
        filters=filters,
        search_text=search_text,
        hits=hits,
        pending_count=pending_count,
    )


def _matches_labels(grade: Grade, search_text: str) -> bool:
    """Return whether the casefolded `search_text` is a prefix of the run id or occurs in a label of `grade`."""
    labels = grade.scenario, grade.arm, grade.outcome_label, grade.explanation, grade.detail, *grade.warnings
    return grade.run.startswith(search_text) or any(search_text in label.casefold() for label in labels)


def render_gradings(cache: ViewerCache, query: Query) -> str:
    batch = cache.get_batch(query.get_text("batch"))
    history = GradingStore(cache.store).list_gradings(batch.name)
    grading_diff = None
    if len(history) > 1:
        after = query.get_int("after") or history[-1].number
        baseline = batch.grading.baseline if batch.grading else None
        grading_diff = diff(cache.store, batch.name, query.get_int("before"), after, baseline=baseline)
    return render_page(
        "gradings",
        batch=batch,
        tab="gradings",
        history=history,
        diff=grading_diff,
        format_diff_summary=format_diff_summary,
        page=query.get_page(len(grading_diff.runs) if grading_diff else 0, _PAGE_SIZE),
    )


def _render_loading(cache: ViewerCache, batch: BatchView, tab: str) -> str:
    """Return the placeholder page for a `batch` that has no grades yet."""
    return render_page("loading", batch=batch, tab=tab, graded_count=len(cache.grade_rows))
