"""Runs a candidate task's tests with and without its solution, and selects the tests that it can require."""

import threading
from collections.abc import Iterable
from xml.etree import ElementTree

from msgspec import Struct

from tracebench.errors import TracebenchError
from tracebench.graders.junit import parse_junit
from tracebench.log.processes import Process
from tracebench.record.git import GitError
from tracebench.record.plan import RunSpec
from tracebench.record.validators import validate_patch
from tracebench.runtime.process import describe_failure
from tracebench.runtime.recorder import RunAbortedError
from tracebench.text import format_items

_MAX_LISTED_TESTS = 3


class RejectionError(TracebenchError):
    """A commit gives no task. `reason` is one of a fixed set of phrases, by which rejections are counted."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.detail = detail


class SuiteResult(Struct, frozen=True):
    """The test ids of one run of the test command. An id is passed only if every test with that id passed."""

    process: Process
    passed: set[str]
    failed: set[str]

    @property
    def is_empty(self) -> bool:
        return not (self.passed or self.failed)


class RequiredTests(Struct, frozen=True):
    fixed: list[str]
    """The tests that pass only with the solution."""
    preserved: list[str]
    """The tests that pass with and without it."""


def run_suite(spec: RunSpec, patch: bytes, stop: threading.Event) -> SuiteResult:
    """Run the only validator of `spec` in a new work tree with `patch`."""
    try:
        (process,) = validate_patch(spec, patch, stop)
    except RunAbortedError:
        raise
    except GitError as error:
        raise RejectionError("git error", str(error)) from error
    except TracebenchError as error:
        raise RejectionError("setup failed", str(error)) from error
    if stop.is_set():  # A terminated command must not count as failing tests.
        raise RunAbortedError("interrupted", "generation was stopped")
    if process.exit.timed_out:
        timeout_seconds = spec.task.scenario.validators[0].timeout_seconds * spec.timeout_scale
        raise RejectionError("tests timed out", f"after {timeout_seconds:.0f} s")
    try:
        tests = [test for event in process.traffic if event.kind == "junit" for test in parse_junit(event.data)]
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise RejectionError("invalid JUnit report", str(error)) from error
    unpassed = {test.id for test in tests if test.status != "passed"}
    passed = {test.id for test in tests if test.id.strip()} - unpassed
    return SuiteResult(process, passed, {test.id for test in tests if test.status == "failed"})


def require_passing_test(result: SuiteResult) -> None:
    """Raise `RejectionError` unless a test passed in `result`."""
    if not result.passed:
        status = describe_failure(result.process) or "exited 0"
        cause = "every test failed" if result.failed else "no test is in a JUnit report"
        raise RejectionError("tests do not run", f"{cause}, and the command {status}")


def select_required_tests(spec: RunSpec, repetitions: int, stop: threading.Event) -> RequiredTests:
    """Run the tests of `spec` `repetitions` times on each side of its solution. Raises `RejectionError`.

    A test whose result varies is not required.
    """
    before_results: list[SuiteResult] = []
    after_results: list[SuiteResult] = []
    for _ in range(repetitions):
        after_results.append(run_suite(spec, spec.task.solution or b"", stop))
        require_passing_test(after_results[-1])
        before_results.append(run_suite(spec, b"", stop))
        fixed = _find_fixed_tests(before_results, after_results)
    passed_before = set.intersection(*(result.passed for result in before_results))
    if broken := passed_before.intersection(*(result.failed for result in after_results)):
        raise RejectionError("the commit breaks tests", _format_tests(broken))
    preserved = passed_before.intersection(*(result.passed for result in after_results))
    return RequiredTests(sorted(fixed), sorted(preserved))


def _find_fixed_tests(before_results: list[SuiteResult], after_results: list[SuiteResult]) -> set[str]:
    """Return the tests that pass in all `after_results` and no `before_results`, or raise `RejectionError`."""
    before, after = before_results[-1], after_results[-1]
    first_fixed = after_results[0].passed - before_results[0].passed
    fixed = first_fixed.intersection(*(result.passed for result in after_results))
    fixed = fixed.difference(*(result.passed for result in before_results))
    # A test that cannot be imported or compiled is absent, and its file or the command fails in its place.
    has_failure = before.failed - after.failed or (before.is_empty and before.process.exit.exit_code)
    if fixed and has_failure:
        return fixed
    if len(before_results) > 1:
        raise RejectionError("flaky tests", _format_tests(first_fixed))
    still_failing = f"failing after it too: {_format_tests(after.failed)}" if after.failed else ""
    raise RejectionError("no test fails before and passes after", still_failing)


def _format_tests(test_ids: Iterable[str]) -> str:
    return format_items(sorted(test_ids), _MAX_LISTED_TESTS)
