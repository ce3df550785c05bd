"""A playback against its recording: the report's tables, and the lines of `show`."""

from collections import Counter
from collections.abc import Iterator

from tracebench.compare.result import Report
from tracebench.graders.grade import Grade
from tracebench.report.blocks import MAX_ROWS, Table

_VALUE_TITLES = {
    "delivered_facts": "Delivered facts",
    "injected_context_bytes": "Injected bytes",
    "hook_latency_ms": "Hook time (ms)",
}


def build_playback_tables(report: Report) -> Iterator[Table]:
    totals = {arm.name: arm.playback for arm in report.arms if arm.playback}
    rows = []
    for name, total in totals.items():
        changes = (total.changes.get(key) for key in _VALUE_TITLES)
        cells = (_format_change(change.recorded, change.current) if change else "unknown" for change in changes)
        rows.append([name, str(total.matched), str(len(total.diverged)), total.same_patch.format_counts(), *cells])
    if rows:
        headings = ["Arm", "Matched", "Diverged", "Same patch", *_VALUE_TITLES.values()]
        yield Table(headings, rows, range(1, len(headings)), "Playback against its recording, per run over both phases")
    counts = Counter(
        (name, run.scenario, run.divergence.describe()) for name, total in totals.items() for run in total.diverged
    )
    if counts:
        rows = [[*key, str(count)] for key, count in counts.most_common(MAX_ROWS)]
        yield Table(["Arm", "Scenario", "First difference", "Runs"], rows, range(3, 4), "Divergences")


def describe_playback(grade: Grade) -> Iterator[str]:
    """Yield the lines that compare the run of `grade` with its recording. They contain recorded text."""
    if not (playback := grade.playback):
        return
    if grade.divergence:
        yield f"diverged from run {playback.recorded_run[:12]} at {grade.divergence.describe()}"
        yield from playback.diff.splitlines()
    else:
        yield f"{'matches' if playback.complete else 'stopped before the end of'} run {playback.recorded_run[:12]}"
    if playback.same_patch is not None:
        yield f"Patch: {'same' if playback.same_patch else 'different'}"
    for key, title in _VALUE_TITLES.items():
        recorded, current = getattr(playback.recorded, key), getattr(playback.current, key)
        if recorded is not None and current is not None:
            yield f"{title}: {_format_change(recorded, current)}"


def _format_change(recorded: float, current: float) -> str:
    return " → ".join(f"{value:,.1f}".removesuffix(".0") for value in (recorded, current))
