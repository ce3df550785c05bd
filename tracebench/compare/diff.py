"""Compute the differences between two gradings of a batch."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from tracebench.errors import TracebenchError
from tracebench.graders.grade import Check, Grade
from tracebench.grading.cache import GradedBatch, load_grading
from tracebench.grading.custom import GraderSource
from tracebench.log.gradings import Grading, GradingStore
from tracebench.log.store import Store
lazy from tracebench.compare.analysis import compare_grades

# `validator_ms` is omitted: it changes with every revalidation, and would mark every run as changed.
_COMPARED_FIELDS = ("recall", "replaced", "state_digest")


class CheckChange(Struct):
    name: str
    before: Check | None
    after: Check | None


class ValueChange(Struct):
    name: str
    before: Any
    after: Any


class RunChange(Struct, kw_only=True):
    run: str
    scenario: str
    arm: str
    repetition: int
    before: str
    after: str
    """The outcome, followed by the reason if it is invalid."""
    explanation: str
    scenario_edited: bool
    checks: list[CheckChange]
    metrics: list[ValueChange]


class VerdictChange(Struct):
    arm: str
    baseline: str
    metric: str
    before: str | None
    after: str | None


class Diff(Struct, kw_only=True):
    before: Grading | None
    """None if the batch has only one grading."""
    after: Grading
    runs: list[RunChange] = []
    verdicts: list[VerdictChange] = []
    added: list[str] = []
    """The ids of the runs that are only in `after`."""
    removed: list[str] = []
    """The ids of the runs that are only in `before`."""
    notes: list[str] = []

    @property
    def changed(self) -> bool:
        return bool(self.runs or self.verdicts)


def diff(
    store: Store,
    batch: str | None = None,
    before: int | None = None,
    after: int | None = None,
    *,
    baseline: str | None = None,
    graders: Iterable[GraderSource] = (),
) -> Diff:
    """Return the changes from grading number `before` to grading number `after` of `batch`.

    `after` defaults to the current grading, and `before` to the grading that precedes `after`.
    """
    gradings = GradingStore(store)
    if before is not None and batch is None:
        batch = gradings.get_grading(before).batch
    new = load_grading(store, batch, after, graders)
    if before is None:
        before = _find_previous_number(gradings, new.grading)
    if before is None:
        return Diff(before=None, after=new.grading, notes=new.notes)
    old = load_grading(store, None, before)
    if old.grading.batch != new.grading.batch:
        raise TracebenchError(
            f'The gradings are of different batches, "{old.grading.batch}" and "{new.grading.batch}". '
            "Use `tracebench compare` to compare batches."
        )

    # Two gradings reference the same row for an unchanged grade, so only the other rows are read.
    shared_members = set(old.members) & set(new.members)
    old_grades = {grade.run: grade for grade in _iter_unshared_grades(old, shared_members)}
    result = Diff(before=old.grading, after=new.grading, notes=new.notes)
    for grade in _iter_unshared_grades(new, shared_members):
        if grade.run not in old_grades:
            result.added.append(grade.run)
        elif change := _diff_run(old_grades.pop(grade.run), grade):
            result.runs.append(change)
    result.removed = list(old_grades)
    if old.members != new.members:
        changes = _iter_changes(_compute_verdicts(old, baseline), _compute_verdicts(new, baseline))
        result.verdicts = [VerdictChange(*key, old_verdict, new_verdict) for key, old_verdict, new_verdict in changes]
    return result


def get_check_state(check: Check | None) -> str:
    return "absent" if check is None else check.state


def _find_previous_number(gradings: GradingStore, current: Grading) -> int | None:
    """Return the number of the last non-empty grading of the same batch before `current`, or None."""
    numbers = (grading.number or 0 for grading in gradings.list_gradings(current.batch) if grading.runs)
    return max((number for number in numbers if current.number is None or number < current.number), default=None)


def _iter_unshared_grades(batch: GradedBatch, shared_members: set[Any]) -> Iterator[Grade]:
    members = [member for member in batch.members if member not in shared_members]
    return msgspec.structs.replace(batch, members=members).iter_grades()


def _iter_changes[K, V](old: dict[K, V], new: dict[K, V]) -> Iterator[tuple[K, V | None, V | None]]:
    """Yield `(key, old value, new value)` wherever the values differ. A missing key has the value None."""
    for key in old | new:
        if old.get(key) != new.get(key):
            yield key, old.get(key), new.get(key)


def _diff_run(old: Grade, new: Grade) -> RunChange | None:
    """Return the changes from `old` to `new`, or None if the outcome, check states and values are all equal."""
    old_checks = _index_checks(old.checks)
    new_checks = _index_checks(new.checks)
    checks = [
        CheckChange(name, old_check, new_check)
        for (name, _), old_check, new_check in _iter_changes(old_checks, new_checks)
        if get_check_state(old_check) != get_check_state(new_check)
    ]
    metrics = [ValueChange(*change) for change in _iter_changes(_collect_values(old), _collect_values(new))]
    if not checks and not metrics and old.outcome_label == new.outcome_label:
        return None
    return RunChange(
        run=new.run,
        scenario=new.scenario,
        arm=new.arm,
        repetition=new.repetition,
        before=old.outcome_label,
        after=new.outcome_label,
        explanation=new.explanation,
        scenario_edited=old.scenario_digest != new.scenario_digest,
        checks=checks,
        metrics=metrics,
    )


def _index_checks(checks: Iterable[Check]) -> dict[tuple[str, int], Check]:
    """Key `checks` by name and occurrence index, since a custom grader may return several checks with one name."""
    checks_by_name: dict[str, list[Check]] = {}
    for check in checks:
        checks_by_name.setdefault(check.name, []).append(check)
    return {(name, index): check for name, group in checks_by_name.items() for index, check in enumerate(group)}


def _collect_values(grade: Grade) -> dict[str, Any]:
    """Return the compared values of `grade` by dotted key path."""
    values = {name: getattr(grade, name) for name in _COMPARED_FIELDS}
    values["activation.valid"] = grade.activation.valid
    for phase, metrics in msgspec.to_builtins(grade.metrics).items():
        values.update(_flatten_value(phase, metrics))
    return values


def _flatten_value(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_value(f"{path}.{key}", item)
    else:
        yield path, value


def _compute_verdicts(batch: GradedBatch, baseline: str | None) -> dict[tuple[str, str, str], str | None]:
    return {
        (comparison.arm, comparison.baseline, comparison.metric): comparison.verdict
        for comparison in compare_grades(batch.iter_grades(), baseline)
    }
