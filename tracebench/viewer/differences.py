"""Finds what differs between two runs that are shown side by side."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

from tracebench.graders.checks import evaluate_validator_process, find_validator_process
from tracebench.graders.grade import Grade
from tracebench.report.timeline import Span, Timeline
from tracebench.viewer.formatting import PatchLine


def find_unmatched[T](columns: Sequence[Iterable[tuple[T, Hashable]]]) -> list[set[T]]:
    """Return, for each of `columns` of (item, key), the items whose key has no counterpart in the other column.

    Each occurrence of a key matches once, in any order. A single column has no unmatched items.
    """
    if len(columns) == 1:
        return [set()]
    entries = [list(column) for column in columns]
    unmatched_by_column = []
    for column, other_column in zip(entries, reversed(entries), strict=True):
        remaining = Counter(key for _, key in other_column)
        unmatched = set()
        for item, key in column:
            remaining[key] -= 1
            if remaining[key] < 0:
                unmatched.add(item)
        unmatched_by_column.append(unmatched)
    return unmatched_by_column


def find_unmatched_spans(timelines: Sequence[Timeline]) -> list[set[Span]]:
    """Return the steps of each of `timelines` whose name, input, output or status the other one lacks."""

    def get_key(timeline: Timeline, span: Span) -> Hashable:
        texts = span.list_searchable_texts()
        if span.phase and (cwd := timeline.run.phases[span.phase].cwd):  # Each run can have its own work tree.
            texts = [text.replace(cwd, "") for text in texts]
        return span.phase, span.kind, span.name, span.error_status, *texts

    def iter_entries(timeline: Timeline) -> Iterable[tuple[Span, Hashable]]:
        return ((span, get_key(timeline, span)) for span in timeline.spans if span.kind != "wait")

    return find_unmatched([iter_entries(timeline) for timeline in timelines])


def find_unmatched_patch_lines(patches: Sequence[list[PatchLine]]) -> list[set[int]]:
    """Return the indices of the added and removed lines of each of `patches` that the other one lacks."""
    return find_unmatched([[(index, line) for index, line in enumerate(lines) if line.is_change] for lines in patches])


def find_unmatched_results(timelines: Sequence[Timeline], grades: Sequence[Grade | None]) -> list[set[tuple[str, str]]]:
    """Return the kind and name of each answer, check, fact and validator whose result differs between the runs."""
    columns = []
    for timeline, grade in zip(timelines, grades, strict=True):
        run = timeline.run
        results: dict[tuple[str, str], Hashable] = {("answer", ""): run.answer}
        for validator in run.scenario.validators:
            process = find_validator_process(run, validator)
            results["validator", validator.name] = evaluate_validator_process(validator, process)[0]
        if grade:
            results |= {("check", check.name): check.passed for check in grade.checks}
            results |= {("fact", fact.fact): (fact.found, fact.delivered, fact.channel) for fact in grade.provenance}
        columns.append([(name, (name, result)) for name, result in results.items()])
    return find_unmatched(columns)
