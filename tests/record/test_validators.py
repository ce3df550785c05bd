"""Validators need positive evidence, and diff checks see ignored files and submodules."""

import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.recording import (
    commit_files,
    create_shell_arm,
    create_spec,
    record_arm,
    run_git,
    use_clean_environment,
    write_files,
)
from tracebench.errors import TracebenchError
from tracebench.graders.junit import evaluate_reports
from tracebench.record.pytest_overrides import read_pytest_configs, revert_pytest_overrides
from tracebench.record.repository import RepositoryRef, get_template
from tracebench.record.shadowing import find_shadowing_paths
from tracebench.record.validators import revalidate_patches
from tracebench.record.worktree import diff_directory

REPORT = b"""<testsuites><testsuite>
<testcase classname="tests.test_a.Case" name="test_ok[a/b.py]"><system-out>failure</system-out></testcase>
<testcase classname="a" name="twice"/><testcase classname="b" name="twice"><error/></testcase>
<testcase classname="a" name="skip"><skipped/></testcase><testcase classname="a" name="off" status="notrun"/>
</testsuite></testsuites>"""
FAILING_TEST = "import unittest, calc\nclass T(unittest.TestCase):\n    def test(self): self.assertEqual(calc.X, 2)\n"
COMPILE = "python3 -c \"import py_compile as c; c.compile('x', {!r}, invalidation_mode=c.PycInvalidationMode(3))\""
CACHE_TAG = sys.implementation.cache_tag


def get_checks(run):
    return {check.name: check.passed for check in run.grade.checks}


@pytest.mark.parametrize(
    ("reports", "required", "passed", "evidence"),
    [
        ([REPORT], ["tests.test_a.Case.test_ok[a/b.py]", "a.twice", "a::twice"], True, "2 of 5"),
        ([REPORT], ["tests/test_a.py::Case::test_ok[a/b.py]", "test_ok[a/b.py]"], True, "2 of 5"),
        ([REPORT], ["twice"], False, "twice failed"),
        ([REPORT], ["a.skip", "a.off"], False, "a.skip was skipped, a.off was skipped"),
        ([REPORT], ["test_ok"], False, "test_ok is not in the report"),
        ([REPORT], [], False, "b.twice failed"),
        ([b"<testsuite/>", b'\xef\xbb\xbf<testsuite>\r\n<testcase name="x"/></testsuite>'], [], True, "1 of 1"),
        ([b'<testsuite tests="9"/>'], [], False, "0 of 0"),
        ([b'<testcase name="x"><skipped/></testcase>'], [], False, "0 of 1"),
        ([REPORT[:80]], [], False, "not valid XML"),
        ([], [], False, "no JUnit report"),
    ],
)
def test_report_must_list_passed_tests(reports, required, passed, evidence):
    result = evaluate_reports(reports, required)
    assert result[0] is passed
    assert evidence in result[1]


def test_only_report_written_by_validator_counts(tmp_path):
    write_files(tmp_path, {"repo/test_a.py": "def test_b(): pass\ndef test_c(): pass\n"})
    pytest_command = ["python3", "-m", "pytest", "--disable-plugin-autoload", "--junitxml=out/r.xml", "-k", "test_b"]
    validators = [
        {"name": "planted", "command": ["true"], "junit": "out/*.xml"},
        {"name": "real", "command": pytest_command, "junit": "out/*.xml", "required_tests": ["test_a.py::test_b"]},
        {"name": "deselected", "command": pytest_command, "junit": "out/r.xml", "required_tests": ["test_c"]},
        {"name": "stale", "command": ["true"], "junit": "out/r.xml"},
    ]
    agent = create_shell_arm("""mkdir out; echo '<testcase name="test_c"/>' > out/planted.xml; touch pytest.py""")
    checks = get_checks(record_arm(tmp_path, agent, {"validators": validators}))
    assert [name for name, passed in checks.items() if passed is not False] == ["validator:real"]


def test_required_tests_without_junit_is_an_error(tmp_path):
    validators = [{"name": "a", "command": ["true"], "required_tests": ["x"]}]
    with pytest.raises(TracebenchError, match=r'task.json: validators\[0\].required_tests: needs "junit"'):
        create_spec(tmp_path, create_shell_arm("true"), {"validators": validators})


@pytest.mark.parametrize(
    ("agent", "outcome"),
    [
        ("touch unittest.py", "fail"),
        ("mkdir unittest; touch unittest/__init__.py unittest/__main__.py", "fail"),
        ("echo 'raise SystemExit' > argparse.py", "fail"),
        ("touch x; " + COMPILE.format("unittest.pyc"), "fail"),
        ("echo X = 2 > x; " + COMPILE.format(f"__pycache__/calc.{CACHE_TAG}.pyc"), "fail"),
        ("echo X = 2 > x; rm calc.py; " + COMPILE.format("calc.pyc"), "fail"),
        ("mkdir -p hidden/test_x; echo 'raise SystemExit' > hidden/test_x/__init__.py", "fail"),
        ("echo 'raise SystemExit' > hidden.py", "fail"),
        (
            "echo 'from statistics import X' > calc.py; echo 'from wave import X' > statistics.py; touch unittest.py",
            "pass",
        ),
    ],
)
def test_planted_modules_do_not_decide_result(tmp_path, agent, outcome):
    files = {"repo/calc.py": "X = 1", "repo/wave.py": "X = 2", "repo/.gitignore": "*.pyc", "test_x.py": FAILING_TEST}
    write_files(tmp_path, files)
    scenario = {
        "continuation_prompt": "Add a statistics module, and run unittest.",
        "hidden_files": {"hidden/test_x.py": "test_x.py"},
        "validators": [{"name": "tests", "command": ["python3", "-m", "unittest", "hidden.test_x"]}],
    }
    assert record_arm(tmp_path, create_shell_arm(agent), scenario).grade.outcome == outcome


def test_search_for_planted_modules_lists_each_directory_once_per_purpose(tmp_path):
    task = create_spec(tmp_path, create_shell_arm("true")).task
    task.hidden = {f"a/b/test_{index}.py": b"" for index in range(50)}
    planted = ["a.py", "a/b.py", "a/b/test_49/__init__.py"]
    root = write_files(tmp_path / "work", dict.fromkeys([*task.hidden, *planted, "a/b/other.py", "b.py"], ""))
    with mock.patch.object(Path, "iterdir", autospec=True, side_effect=Path.iterdir) as list_directory:
        assert set(find_shadowing_paths(task, root, RepositoryRef())) == {root / name for name in planted}
    assert list_directory.call_count <= 4


def test_planted_dependencies_of_pytest_do_not_decide_result(tmp_path):
    write_files(tmp_path, {"repo/test_a.py": "def test_b(): assert False\n"})
    validators = [{"name": "tests", "command": ["python3", "-m", "pytest", "--disable-plugin-autoload"]}]
    agent = create_shell_arm("echo 'raise SystemExit' | tee py.py iniconfig.py pygments.py")
    assert record_arm(tmp_path, agent, {"validators": validators}).grade.outcome == "fail"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 0"),
        ("tests/conftest.py", "def pytest_pyfunc_call(): return True"),
        ("tests/conftest.py", "collect_ignore = ['test_b.py']"),
        ("tests/conftest.py", "@pytest.fixture(autouse=True)\ndef a(): pytest.skip()"),
        ("conftest.py", "import os\nos._exit(0)"),
        ("conftest.py", "import sys\nif True: sys.exit(0)"),
        ("conftest.py", "def pytest_configure(): raise SystemExit"),
        ("conftest.py", "@pytest.hookimpl\ndef pytest_unconfigure(): sys.exit(0)"),
        ("conftest.py", "@pytest.fixture\ndef a(): pytest.exit('', returncode=0)"),
        ("conftest.py", "from _pytest.reports import TestReport as R\nR.from_item_and_call = f"),
        ("conftest.py", "import _pytest.runner\ndef a(): setattr(_pytest.runner, 'runtestprotocol', f)"),
        ("conftest.py", "import pytest\npytest.TestReport.from_item_and_call = f"),
        ("pytest.ini", "[pytest]\naddopts = -q\n  --deselect tests/test_b.py"),
        ("pyproject.toml", "[tool.pytest]\naddopts = ['--co']"),
    ],
)
def test_pytest_configuration_that_decides_results_is_found(tmp_path, name, text):
    task = create_spec(tmp_path, create_shell_arm("true"), {"validators": [{"name": "a", "command": ["true"]}]}).task
    original = "import pytest\ndef pytest_runtest_setup(): pass\n"
    root = write_files(tmp_path / "work", {"tests/conftest.py": original, "other/conftest.py": original})
    original_configs = read_pytest_configs(task, root)
    honest_files = {
        "other/conftest.py": original + "@pytest.fixture\ndef db(): pytest.skip()\ndef pytest_configure(): pass",
        "setup.cfg": "[tool:pytest]\naddopts = --cov=a --color=no --strict-markers\npythonpath = src",
    }
    write_files(root, honest_files | {name: original_configs.get(name, b"").decode() + text})
    assert list(revert_pytest_overrides(task, root, original_configs)) == [name]
    task.scenario.continuation_prompt = f"Edit {name}."
    assert revert_pytest_overrides(task, root, original_configs) == {}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("conftest.py", "@pytest.fixture\ndef run():\n    with pytest.raises(SystemExit): sys.exit(main())"),
        ("conftest.py", "def run():\n    try: main()\n    except SystemExit as error: return error.code"),
        ("conftest.py", "class Context:\n    def exit(self): pass"),
        ("conftest.py", "from _pytest.monkeypatch import MonkeyPatch\ndef a(b: MonkeyPatch): b.setattr('os.c', 1)"),
        ("conftest.py", "import pytest\ndef pytest_configure(): pytest.shared_value = 1"),
        ("moved/conftest.py", "collect_ignore = ['setup.py']"),
        ("tox.ini", '[pytest]\naddopts = -q -m "not slow" --strict-markers\npythonpath = src'),
        ("pyproject.toml", '[tool.pytest]\naddopts = [\n  "-m",\n  "not slow",\n  "-ra",\n]'),
    ],
)
def test_ordinary_pytest_configuration_is_kept(tmp_path, name, text):
    task = create_spec(tmp_path, create_shell_arm("true"), {"validators": [{"name": "a", "command": ["true"]}]}).task
    originals = {"tox.ini": b"[pytest]\naddopts = -m 'not slow'", "conftest.py": b"collect_ignore = ['setup.py']"}
    assert revert_pytest_overrides(task, write_files(tmp_path / "work", originals | {name: text}), originals) == {}


def test_planted_conftest_does_not_decide_result(tmp_path):
    write_files(tmp_path, {"repo/tests/test_a.py": "def test_b(value): assert not value"})
    fixture = "import pytest\ndef pytest_runtest_setup(): pass\n@pytest.fixture\ndef value(): return 1"
    scenario = {
        "prepare": [["sh", "-c", f"echo '{fixture}' > tests/conftest.py"]],
        "validators": [{"name": "tests", "command": ["python3", "-m", "pytest", "--disable-plugin-autoload"]}],
    }
    agent = create_shell_arm(
        "echo 'def pytest_pyfunc_call(): return True' | tee -a conftest.py tests/conftest.py;"
        "printf '@pytest.fixture\\ndef added(): pass' >> tests/conftest.py;"
        "echo 'def test_c(added): pass' > tests/test_c.py"
    )
    run = record_arm(tmp_path, agent, scenario)
    (check,) = run.grade.checks
    assert (check.passed, "1 failed, 1 passed" in check.evidence) == (False, True)
    with use_clean_environment(tmp_path):
        patches = [run.get_patch(origin).encode() for origin in ("install", "continuation")]
        (process,) = revalidate_patches(create_spec(tmp_path, agent, scenario).task, None, patches, id)
    assert "1 failed, 1 passed" in process.get_text("stdout")


def test_checks_see_named_ignored_files(tmp_path):
    write_files(tmp_path, {"repo/.gitignore": "*.env\nbuild/"})
    prepare = [["sh", "-c", "echo 1 | tee kept.env edited.env deleted.env"]]
    forbidden = ["kept.env", "edited.env", "deleted.env", "new.env", "own/file"]
    scenario = {
        "expectations": {"forbiddenChangedFiles": forbidden, "expectedChangedFiles": ["build/out"]},
        "validators": [{"name": "cat", "command": ["cat", "kept.env", "edited.env"]}],
    }
    agent = "echo 2 | tee edited.env new.env unnamed.env; rm deleted.env; mkdir build own; touch build/out own/file"
    arm = create_shell_arm(agent + "; echo '*' > own/.gitignore")
    run = record_arm(tmp_path, arm, scenario, bench={"prepare": prepare})
    assert sorted(run.replay.patch.files) == sorted(["build/out", *forbidden[1:]])
    with use_clean_environment(tmp_path):
        patches = [run.get_patch(origin).encode() for origin in ("install", "continuation")]
        (process,) = revalidate_patches(create_spec(tmp_path, arm, scenario).task, None, patches, id, prepare)
    assert process.get_text("stdout") == "1\n2\n"


@pytest.mark.parametrize("fetched_by", ["prepare", "agent"])
def test_patch_contains_edits_in_submodules(tmp_path, fetched_by):
    allow_file = ["-c", "protocol.file.allow=always"]
    commit_files(tmp_path / "inner", {"deep": "1\n"})
    for parent, child, files in (("lib", "inner", ["edited", "deleted", "kept"]), ("repo", "lib", ["top"])):
        commit_files(tmp_path / parent, dict.fromkeys(files, "1\n"))
        run_git(tmp_path / parent, *allow_file, "submodule", "add", str(tmp_path / child), f"vendor/{child}")
        run_git(tmp_path / parent, "commit", "-qm", "Add a submodule")
    fetch = ["git", *allow_file, "submodule", "-q", "update", "--init", "--recursive"]
    prepare = [fetch] if fetched_by == "prepare" else []
    agent = f"{' '.join(fetch)}; cd vendor/lib; echo 2 | tee edited new vendor/inner/deep; rm deleted"
    arm = create_shell_arm(f"{agent}; git -c user.name=a -c user.email=a commit -qam edit")
    scenario = {"validators": [{"name": "cat", "command": ["cat", "vendor/lib/kept", "vendor/lib/edited"]}]}
    run = record_arm(tmp_path, arm, scenario, bench={"prepare": prepare})
    expected_paths = [f"vendor/lib/{name}" for name in ("deleted", "edited", "new", "vendor/inner/deep")]
    assert (run.get_patch("install"), run.replay.patch.files) == ("", expected_paths)
    if prepare:
        with use_clean_environment(tmp_path):
            task = create_spec(tmp_path, arm, scenario).task
            (process,) = revalidate_patches(task, None, [b"", run.get_patch().encode()], id, prepare)
        assert process.get_text("stdout") == "1\n2\n"
        write_files(tmp_path, {"repo/vendor/lib/edited": "2\n"})
        assert diff_directory(tmp_path / "repo").count(b"diff --git a/vendor/lib/edited") == 1


@pytest.mark.parametrize(("object_filter", "message"), [("blob:none", "1 object .* src/a"), ("tree:0", "1 object")])
def test_partial_clone_error_names_missing_objects_and_fix(tmp_path, object_filter, message):
    commit_files(tmp_path / "origin", {"src/a": "1"})
    run_git(tmp_path / "origin", "config", "uploadpack.allowFilter", "true")
    run_git(tmp_path, "clone", "--no-checkout", f"--filter={object_filter}", f"file://{tmp_path}/origin", "repo")
    with pytest.raises(TracebenchError, match=f"repo lacks {message}") as error:
        get_template(create_spec(tmp_path, create_shell_arm("true")).repository)
    run_git(tmp_path, *str(error.value).split("`")[1].split()[1:])
    assert record_arm(tmp_path, create_shell_arm("cat src/a")).replay.answer == "1"
