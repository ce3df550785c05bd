"""Render the differences between two gradings as text."""

from collections.abc import Iterator
from typing import Any

import msgspec

from tracebench.compare.diff import Diff, RunChange, get_check_state
from tracebench.log.gradings import Grading
from tracebench.text import format_count, format_one_line

_MAX_EVIDENCE_LENGTH = 160


def format_diff(diff: Diff) -> str:
    """Return every changed run and verdict of `diff`, followed by a summary line."""
    if diff.before is None:
        return f'Batch "{diff.after.batch}" has one grading, so nothing has changed.'
    lines = [f"{_format_grading(diff.before).capitalize()} -> {_format_grading(diff.after)} ({diff.after.cause})"]
    for run in diff.runs:
        lines += ["", *_iter_run_lines(run)]
    lines.append("")
    for change in diff.verdicts:
        lines.append(
            f"Verdict flipped: {change.arm} against {change.baseline}, {change.metric}: "
            f"{change.before or 'no verdict'} -> {change.after or 'no verdict'}"
        )
    lines.append(format_diff_summary(diff))
    return "\n".join(lines)


def format_diff_summary(diff: Diff) -> str:
    """Return one sentence with the counts of changed, added and removed runs and of changed verdicts in `diff`."""
    outcome_count = sum(run.before != run.after for run in diff.runs)
    parts = [f"{len(diff.runs):,} of {format_count(diff.after.runs, 'run')} changed, {outcome_count:,} in outcome"]
    if diff.added:
        parts.append(f"{len(diff.added):,} new")
    if diff.removed:
        parts.append(f"{len(diff.removed):,} gone")
    parts.append(f"{format_count(len(diff.verdicts), 'verdict')} flipped.")
    return "; ".join(parts)


def _iter_run_lines(run: RunChange) -> Iterator[str]:
    outcome = run.after if run.before == run.after else f"{run.before} -> {run.after}"
    yield f"{run.run[:8]}  {run.scenario}  {run.arm}  #{run.repetition}  {outcome}"
    if run.before != run.after and not run.checks:
        yield f"  {run.explanation}"
    for change in run.checks:
        yield f"  {change.name}: {get_check_state(change.before)} -> {get_check_state(change.after)}"
        for label, check in (("before", change.before), ("after", change.after)):
            if check and check.evidence:
                yield f"    {label:6}  {format_one_line(check.evidence, _MAX_EVIDENCE_LENGTH)}"
    for metric in run.metrics:
        yield f"  {metric.name}: {_format_value(metric.before)} -> {_format_value(metric.after)}"


def _format_grading(grading: Grading) -> str:
    return "now" if grading.number is None else f"grading {grading.number}"


def _format_value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else msgspec.json.encode(value).decode()
