"""The rules of `generate` that need no test runner: names, flags, commands and the selection of tests."""

import threading

import pytest

from tracebench.generate import validation
from tracebench.generate.commands import create_validator, list_programs
from tracebench.generate.interface import FileDiff, Interface, find_interface
from tracebench.generate.prompt import clean_message, iter_flags
from tracebench.generate.validation import RejectionError, RequiredTests, SuiteResult, select_required_tests
from tracebench.graders.checks import evaluate_validator_process
from tracebench.log.events import Event
from tracebench.log.processes import Process
from tracebench.log.records import Exit, Start
from tracebench.record.plan import RunSpec, list_prepare_commands
from tracebench.record.repository import RepositoryRef
from tracebench.runtime.recorder import RunAbortedError
from tracebench.suite.placeholders import expand_placeholders
from tracebench.suite.scenario import Scenario, Task, Validator
from tracebench.suite.scenario_loader import validate_scenario


@pytest.mark.parametrize(
    ("path", "old_source", "addition", "test", "expected_names"),
    [
        ("a.py", "", "def run(x):\n    result = x.upper()\n", "result = run('a').upper()", ["run"]),
        ("a.py", "def run(\n", "strict=False): pass\n", "run(strict=True)", ["strict"]),
        (
            "a.py",
            "class A:\n  def clear(self): pass\n",
            "class B(A):\n  def clear(self): pass\n",
            "b.clear()",
            ["clear"],
        ),
        ("a.py", "# limit\n", "limit = 3\nhelper = 4\n", "limit = a.limit  # helper", ["limit"]),
        ("a.py", "", "import math\nraise ValueError(math.pi)\n", "import math\nraises(ValueError)", []),
        ("a.js", "", "if (opts.maxDepth) fail()\n", "merge({ maxDepth: 2 })", ["maxDepth"]),
        ("a.js", "", "function parseUrl () {}\n", "const { parseUrl } = require('..')", ["parseUrl"]),
        ("a.go", "package a\n", "func Reverse() {}\n", "x := Reverse()", ["Reverse"]),
    ],
)
def test_new_names_that_tests_use_are_listed(path, old_source, addition, test, expected_names):
    interface = find_interface(
        [FileDiff(path, old_source, old_source + addition)], [FileDiff(f"test_{path}", "", test)]
    )
    assert interface.names_by_path.get(path, []) == expected_names


def test_new_modules_and_expected_strings_are_listed():
    sources = [
        FileDiff("shop/tax.py", "", 'raise ValueError(f"rate must be positive: {rate}")\nlog("internal detail")\n'),
        FileDiff("shop/helper.py", "", "pass\n"),
        FileDiff("cli.py", 'add("--old")\n', 'add("--old")\nadd("--dry-run")\n'),
    ]
    test = 'import shop.tax\nraises(match="must be positive")\nmain("--old", "--dry-run")\n'
    interface = find_interface(sources, [FileDiff("test_a.py", "", test)])
    assert (interface.new_paths, interface.strings) == (["shop/tax.py"], ["--dry-run", "must be positive"])


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Keep order (#12)\n\nFixes #7.\nCo-authored-by: A <a@b>", "Keep order"),
        ("Fix #12: Keep order", "Keep order"),
        ("Keep order\n\nCloses https://example.com/a/b/issues/3\n\nIn lists.", "Keep order\n\nIn lists."),
        ("Parse the colour `#123` and &#38;\n\nNote: keep it", "Parse the colour `#123` and &#38;\n\nNote: keep it"),
    ],
)
def test_references_are_removed_from_message(message, expected):
    assert clean_message(message) == expected


@pytest.mark.parametrize(
    ("message", "expected_flag"),
    [
        ("The last page of results is missing when the count is odd", None),
        ("`count_pages(3)` returns one page too few", None),
        ("最后一页的结果丢失", None),
        ("Fix bug in tests", "says too little"),
        ("fix: pages", "says too little"),
        ("The last page is missing: return (total+1) // size", "gives the fix away"),
        ("Round the last page up with `(total + 1)//size`", "gives the fix away"),
        ("Use ceiling instead of floor for the last page", "gives the fix away"),
        ("The last page needs a call of check_bounds", "gives the fix away"),
    ],
)
def test_poor_message_is_flagged(message, expected_flag):
    header = "def count_pages(total):\n"
    new_text = header + "    check_bounds(total)\n    return (total + 1) // size\n"
    source = FileDiff("a.py", header + "    return total // size\n", new_text)
    flags = [flag.split(":")[0] for flag in iter_flags(message, Interface({}, [], []), [source])]
    assert flags == ([f"the message {expected_flag}"] if expected_flag else [])


@pytest.mark.parametrize(
    ("command_line", "expected_command", "expected_junit", "expected_programs"),
    [
        (
            "pytest --junit-xml out/a.xml",
            "pytest --continue-on-collection-errors --junit-xml out/a.xml",
            "out/a.xml",
            ["pytest"],
        ),
        (
            "A=b bin/pytest t",
            "sh -c A=b bin/pytest --continue-on-collection-errors --junitxml=tracebench-junit.xml t",
            None,
            ["bin/pytest"],
        ),
        (
            "tsc && node --test t",
            "sh -c tsc && node --test --test-reporter=junit --test-reporter-destination=tracebench-junit.xml t",
            None,
            ["tsc", "node"],
        ),
    ],
)
def test_known_runner_writes_junit(command_line, expected_command, expected_junit, expected_programs):
    validator = create_validator(command_line, None, 600)
    assert (" ".join(validator.command), validator.junit) == (
        expected_command,
        expected_junit or "tracebench-junit.xml",
    )
    assert list_programs(command_line) == expected_programs


def create_process(exit_record, report=b""):
    event = Event(0, "harness", "junit", report)
    return Process(event, Start(role="validator"), [event] if report else [], exit_record)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (["aB", "aB", "aB"], ["AB", "AB", "AB"], RequiredTests(["a"], ["b"])),
        (["aB", "ab", "aB"], ["AB", "AB", "AB"], RequiredTests(["a"], [])),
        (["aB", "aB", "aB"], ["Ab", "AB", "AB"], RequiredTests(["a"], [])),
        (["", "", ""], ["AB", "AB", "AB"], RequiredTests(["a", "b"], [])),
        (["aB", "aB", "AB"], ["AB", "AB", "AB"], "flaky tests"),
        (["aB", "aB", "aB"], ["AB", "AB", "aB"], "flaky tests"),
        (["B"], ["AB"], "no test fails before and passes after"),
    ],
)
def test_only_repeatable_tests_are_required(monkeypatch, before, after, expected):
    """Each string is one run, in which an upper-case letter is a passed test and a lower-case letter a failed one."""
    runs = {b"": iter(before), b"patch": iter(after)}

    def run_suite(spec, patch, stop):
        letters = next(runs[patch])
        passed = {letter.lower() for letter in letters if letter.isupper()}
        return SuiteResult(create_process(Exit(exit_code=1)), passed, set(letters.lower()) - passed)

    monkeypatch.setattr(validation, "run_suite", run_suite)
    spec = RunSpec.from_task(Task(scenario=Scenario(id="a"), solution=b"patch"), RepositoryRef())
    try:
        result = select_required_tests(spec, 3, None)
    except RejectionError as error:
        result = error.reason
    assert result == expected


@pytest.mark.parametrize(
    ("exit_record", "required_test", "ignore_exit_code", "expected"),
    [
        (Exit(exit_code=1), "a", True, True),
        (Exit(exit_code=1), "a", False, False),
        (Exit(exit_code=1), "b", True, False),
        (Exit(exit_code=-9, timed_out=True), "a", True, False),
        (Exit(error="not found"), "a", True, None),
    ],
)
def test_ignore_exit_code_lets_required_tests_decide(exit_record, required_test, ignore_exit_code, expected):
    process = create_process(exit_record, b'<a><testcase name="a"/><testcase name="b"><failure/></testcase></a>')
    validator = Validator(
        name="t", command=["t"], junit="r.xml", required_tests=[required_test], ignore_exit_code=ignore_exit_code
    )
    assert evaluate_validator_process(validator, process)[0] is expected


def test_terminated_command_is_not_a_test_result(monkeypatch):
    stop = threading.Event()
    monkeypatch.setattr(validation, "validate_patch", lambda *_: stop.set() or [create_process(Exit(exit_code=-15))])
    with pytest.raises(RunAbortedError):
        validation.run_suite(None, b"", stop)


def test_ignore_exit_code_needs_required_tests():
    validator = Validator(name="t", command=["t"], junit="r.xml", ignore_exit_code=True)
    errors = validate_scenario(Scenario(id="a", continuation_prompt="a", validators=[validator]))
    assert [error.key for error in errors] == ["validators[0].ignore_exit_code"]


def test_scenario_prepare_follows_bench_prepare_and_reads_no_variable():
    task = Task(scenario=Scenario(id="a", prepare=[["second", "${TOKEN}"]]))
    commands = expand_placeholders(list_prepare_commands(task, [["first", "${TOKEN}"]]), {}, {"TOKEN": "secret"})
    assert commands == [["first", "secret"], ["second", "${TOKEN}"]]
