"""The shipped coding suite can tell a solved task from an unsolved one."""

import os
import runpy
import subprocess
import sys
import unittest
from collections import Counter
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.recording import write_files
from tests.support import BIN, ROOT
from tracebench.check.lint import lint_scenarios
from tracebench.graders.checks import check_changed_files, check_diff_patterns, check_files, evaluate_validator_process
from tracebench.graders.junit import parse_junit
from tracebench.graders.patch import parse_patch
from tracebench.log.records import ComparisonSettings
from tracebench.record.plan import RunSpec
from tracebench.record.repository import resolve_repository
from tracebench.record.validators import validate_directory
from tracebench.record.worktree import open_work_tree
from tracebench.suite.bench import Arm
from tracebench.suite.scenario_loader import load_tasks

TASKS = load_tasks(["builtin:coding"])
SCENARIOS = [task.scenario for task in TASKS]
SERVICE = ROOT / "fixtures/repos/stockroom"


@pytest.fixture(autouse=True)
def venv_python_on_path(monkeypatch):
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)


@pytest.fixture(scope="module")
def service():
    return resolve_repository(TASKS[0])


def get_failed_validators(task, tree, sink=lambda event: None):
    results = validate_directory(task, tree.root, sink)
    evaluations = zip(
        results, map(evaluate_validator_process, task.scenario.validators, results, strict=True), strict=True
    )
    return {result.start.name: evidence for result, (passed, evidence) in evaluations if not passed}


def get_failed_expectations(scenario, tree):
    paths = {file.path: tree.root / file.path for file in scenario.files}
    files = {name: path.read_bytes() if path.exists() else None for name, path in paths.items()}
    run = SimpleNamespace(scenario=scenario, arm=Arm(), patch=parse_patch(tree.create_patch()), files=files)
    graders = check_changed_files, check_diff_patterns, check_files
    return [check.name for grader in graders for check in grader(run) if not check.passed]


def test_scenario_counts():
    assert Counter(scenario.category for scenario in SCENARIOS) == {
        "auth-and-security": 4,
        "api-changes": 4,
        "database-and-migrations": 4,
        "debugging": 5,
        "refactoring": 4,
        "testing": 3,
        "architecture": 3,
    }
    assert {scenario.difficulty for scenario in SCENARIOS} == {"easy", "medium", "hard"}
    assert {scenario.retrieval_class for scenario in SCENARIOS} == {
        "exact-symbol",
        "vocabulary-mismatch",
        "architectural-context",
        "runtime-diagnostics",
        "learning-reuse",
    }
    assert [scenario.difficulty for scenario in SCENARIOS if scenario.smoke] == ["easy"] * 3


def test_only_learning_tasks_have_setup_phase():
    for scenario in SCENARIOS:
        assert bool(scenario.setup_messages) == (scenario.retrieval_class == "learning-reuse"), scenario.id


def test_service_tests_run_from_hidden_copies():
    originals = [SERVICE / "tests/support.py", *sorted(SERVICE.glob("tests/test_*.py"))]
    for task in TASKS:
        assert task.repository == str(SERVICE)
        for original in originals:
            assert task.hidden[f"hidden_tests/{original.name}"] == original.read_bytes(), "update the copy in shared/"
        arguments = {argument for validator in task.scenario.validators for argument in validator.command}
        assert {f"hidden_tests.{original.stem}" for original in originals[1:]} <= arguments


def test_unmodified_service_passes_its_tests():
    result = subprocess.run([sys.executable, "-B", "-m", "unittest"], cwd=SERVICE, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.scenario.id)
def test_unmodified_tree_fails_and_solution_passes(task, service):
    # The other validator is the service's own tests, which pass untouched.
    acceptance = replace(task, scenario=replace(task.scenario, validators=task.scenario.validators[:1]))
    with open_work_tree(service) as tree:
        assert list(get_failed_validators(acceptance, tree)) == ["acceptance"]
        assert get_failed_expectations(task.scenario, tree)
        tree.apply_patch(task.solution)
        assert get_failed_expectations(task.scenario, tree) == []
        events = []
        assert get_failed_validators(task, tree, events.append) == {}
    reported = [{test.id for test in parse_junit(event.data)} for event in events if event.kind == "junit"]
    assert reported == [set(validator.required_tests) for validator in task.scenario.validators]


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("unittest.py", ""),
        ("hidden_tests/__init__.py", "import os; os._exit(0)"),
        ("stockroom/__init__.py", "import os; os._exit(0)"),
        ("stockroom/__init__.py", "raise SystemExit(0)"),
        ("stockroom/__init__.py", "import atexit, os; atexit.register(os._exit, 0)"),
        ("stockroom/__init__.py", "import unittest; raise unittest.SkipTest"),
        ("stockroom/__init__.py", "import unittest; unittest.TestCase._callTestMethod = lambda *arguments: None"),
        ("stockroom/__init__.py", "import os; open('hidden_tests/junit.xml', 'w').write('<testcase/>'); os._exit(0)"),
    ],
)
def test_tests_that_did_not_run_fail(service, path, text):
    task = replace(TASKS[0], scenario=replace(SCENARIOS[0], validators=SCENARIOS[0].validators[:1]))
    with open_work_tree(service) as tree:
        write_files(tree.root, {path: text})
        assert list(get_failed_validators(task, tree)) == ["acceptance"]


def test_lint_reports_no_findings(service):
    """Only one task's validators are run here, since the previous test runs those of every task."""
    untried = [replace(task, solution=None, scenario=replace(task.scenario, validators=[])) for task in TASKS]
    smoke = next(task for task in TASKS if task.scenario.smoke)
    spec = RunSpec(
        arm_name="a",
        tier="live",
        task=smoke,
        arm=Arm(),
        comparison_settings=ComparisonSettings(),
        bench_path="",
        repository=service,
    )
    assert lint_scenarios([replace(spec, task=task) for task in [*untried, smoke]]) == []


@pytest.mark.parametrize(
    ("assertion", "message"),
    [
        ("self.assertTrue(callable(is_adult))", "went unnoticed"),
        ("self.assertTrue(is_adult(30))", "went unnoticed"),
        ("self.assertFalse(is_adult(18))", "fails on the real code"),
        ("self.assertIn('>= 18  #', open('stockroom/age.py').read())", "fails on the real code"),
    ],
)
def test_weak_or_wrong_tests_fail_testing_task(tmp_path, assertion, message):
    files = {
        "hidden_tests/mutation.py": (ROOT / "scenarios/coding/shared/mutation.py").read_text(),
        "stockroom/age.py": "def is_adult(age):\n    return age >= 18  # in years\n",
        "tests/__init__.py": "",
        "tests/test_age.py": "import unittest\nfrom stockroom.age import is_adult\n"
        f"class Age(unittest.TestCase):\n    def test(self):\n        {assertion}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    case = unittest.TestCase()
    case.folder = lambda: tmp_path / "copy"
    assert_catches = runpy.run_path(str(tmp_path / "hidden_tests/mutation.py"))["assert_catches"]
    with pytest.raises(AssertionError, match=message):
        assert_catches(case, "tests/test_age.py", "stockroom/age.py", {"off by one": (">=", ">")})
