"""Runs test modules and writes a JUnit report: `python3 -I -B hidden_tests/runner.py REPORT MODULE...`.

With -I, neither the work tree nor the user's site directory can shadow a standard module. The tests run in a child
process, so code that exits early leaves no report.
"""

import multiprocessing
import sys
import unittest
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from xml.etree import ElementTree

DIRECTORY = Path(__file__).resolve().parent
FRAMEWORK_CLASSES = (unittest.TestCase, unittest.TestSuite, unittest.TestResult, unittest.TextTestResult)


class Result(unittest.TextTestResult):
    def startTestRun(self):
        self.passed_ids = []

    def addSuccess(self, test):
        super().addSuccess(test)
        self.passed_ids.append(test.id())


def get_framework_attributes():
    return [(cls, name, value) for cls in FRAMEWORK_CLASSES for name, value in vars(cls).items() if callable(value)]


def run_tests(module_names):
    """Return the id of each test in `module_names`, with None if it passed, or else the JUnit tag of its outcome."""
    package = sys.modules[DIRECTORY.name] = ModuleType(DIRECTORY.name)
    package.__path__ = [str(DIRECTORY)]
    sys.path.append(str(DIRECTORY.parent))
    original_attributes = get_framework_attributes()
    runner = unittest.TextTestRunner(resultclass=Result)
    result = runner.run(unittest.defaultTestLoader.loadTestsFromNames(module_names))
    if get_framework_attributes() != original_attributes:
        raise RuntimeError("the code under test modified unittest")
    outcomes = dict.fromkeys(result.passed_ids)
    for tag, entries in (("skipped", result.skipped), ("failure", result.failures), ("error", result.errors)):
        outcomes.update((getattr(test, "test_case", test).id(), tag) for test, _ in entries)
    return outcomes


def main(report_path, *module_names):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        outcomes = executor.submit(run_tests, module_names).result()
    suite = ElementTree.Element("testsuite")
    for test_id, tag in outcomes.items():
        classname, _, name = test_id.rpartition(".")
        case = ElementTree.SubElement(suite, "testcase", classname=classname, name=name)
        if tag:
            ElementTree.SubElement(case, tag)
    ElementTree.ElementTree(suite).write(report_path)
    return int(any(outcomes.values()))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
