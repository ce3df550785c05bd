"""Reads the JUnit XML reports of a validator, and decides whether they show that its tests passed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple
lazy from xml.etree import ElementTree

from tracebench.text import format_items

_Status = Literal["passed", "failed", "skipped"]
_MAX_LISTED_TESTS = 5


class ReportedTest(NamedTuple):
    classname: str
    name: str
    status: _Status

    @property
    def id(self) -> str:
        return f"{self.classname}.{self.name}" if self.classname else self.name


def parse_junit(report: bytes) -> Iterator[ReportedTest]:
    """Yield each test case in `report`. Raises `ElementTree.ParseError` if it is not XML."""
    for case in ElementTree.fromstring(report).iter("testcase"):
        # GoogleTest and CTest use attributes where other runners use child elements.
        markers = {child.tag for child in case} | {case.get("status"), case.get("result")}
        status: _Status = "passed"
        if markers & {"failure", "error", "fail", "failed"}:
            status = "failed"
        elif markers & {"skipped", "notrun", "disabled", "suppressed"}:
            status = "skipped"
        yield ReportedTest(case.get("classname", ""), case.get("name", ""), status)


def evaluate_reports(reports: Sequence[bytes], required_tests: Sequence[str]) -> tuple[bool, str]:
    """Return whether `reports` list each of `required_tests` as passed, and the evidence.

    Without `required_tests`, at least one test must have passed and none failed.
    """
    if not reports:
        return False, "it wrote no JUnit report"
    try:
        tests = [test for report in reports for test in parse_junit(report)]
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        return False, f"its JUnit report is not valid XML: {error}"
    if required_tests:
        problems = list(_iter_unmet_requirements(tests, required_tests))
    else:
        problems = [f"{test.id} failed" for test in tests if test.status == "failed"]
    if problems:
        return False, format_items(problems, _MAX_LISTED_TESTS)
    passed_count = sum(test.status == "passed" for test in tests)
    return passed_count > 0, f"{passed_count} of {len(tests)} reported tests passed"


def _iter_unmet_requirements(tests: Iterable[ReportedTest], required_tests: Iterable[str]) -> Iterator[str]:
    statuses: defaultdict[str, set[_Status]] = defaultdict(set)
    for test in tests:
        for name in (test.id, test.name, f"{test.classname}::{test.name}"):
            statuses[name].add(test.status)
    for name in required_tests:
        reported = statuses.get(name) or statuses.get(_convert_node_id(name))
        if not reported:
            yield f"{name} is not in the report"
        elif reported != {"passed"}:
            yield f"{name} {'failed' if 'failed' in reported else 'was skipped'}"


def _convert_node_id(node_id: str) -> str:
    """Return the id under which pytest reports `node_id`, such as `tests/test_a.py::Case::test_b[x/y]`."""
    address, bracket, parameters = node_id.partition("[")
    path, *names = address.split("::")
    return ".".join([path.removesuffix(".py").replace("/", "."), *names]) + bracket + parameters
