"""`tracebench generate` on small repositories, with the real pytest and the real Node.js runner."""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import require_program, require_sandbox, wait_until
from tracebench.record.git import list_patched_paths, run_git

NODE = shutil.which("node")
PYTEST = "python -m pytest --disable-plugin-autoload -q"
# A runner that starts in a millisecond: each tests/NAME.sh is one test.
SHELL_RUNNER = """{ echo '<testsuite>'; for file in tests/*.sh; do
  if sh "$file" >&2; then body=; else body='<failure/>'; fi
  echo "<testcase name='$(basename "$file" .sh)'>$body</testcase>"
done; echo '</testsuite>'; } > report.xml
! grep -q failure report.xml
"""
SHELL_OPTIONS = ("--test-command", "sh run.sh", "--junit", "report.xml", "-n", 2)


class Repository:
    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        self.run_git("init", "-q")

    def run_git(self, *arguments):
        return run_git(".git", *arguments, cwd=self.directory, GIT_WORK_TREE=".").decode().strip()

    def commit_files(self, message, files):
        """Commit `files`, in which None deletes a path, and return the commit id."""
        for name, text in files.items():
            path = self.directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "-m", message)
        return self.run_git("rev-parse", "HEAD")

    def commit_feature(self, name):
        files = {f"src/{name}": "enabled\n", f"tests/{name}.sh": f"test -f src/{name}\n"}
        return self.commit_files(f"Enable the {name} feature flag", files)


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "project")


@pytest.fixture
def shell_repository(repository):
    repository.commit_files("Start", {"run.sh": SHELL_RUNNER, "tests/base.sh": "true\n"})
    return repository


def read_results(directory="scenarios"):
    lines = Path(directory, "generate.jsonl").read_text().splitlines()
    return {result["commit"]: result for result in map(json.loads, lines)}


def read_scenario(commit_id):
    (path,) = Path("scenarios").glob(f"*{commit_id[:8]}.json")
    return json.loads(path.read_text())


def run_agents(runner, scripts):
    """Run each shell script of `scripts` as an agent on the only scenario, and return its outcome by arm name."""
    lines = ['client = "generic"', 'scenarios = ["scenarios"]', "repetitions = 1"]
    for name, script in scripts.items():
        lines += [f"[arms.{name}]", f"command = {json.dumps(['sh', '-c', f'{script}\necho done'])}"]
    Path("bench.toml").write_text("\n".join(lines))
    runner("run")
    return {row["arm"]: row["outcome"] for row in runner.json("sql", "select arm, outcome from runs")}


def has_descendant(pid, name):
    with suppress(psutil.NoSuchProcess):
        return any(child.name() == name for child in psutil.Process(pid).children(recursive=True))


def test_pytest_commit_becomes_scenario_that_only_a_solution_passes(runner, repository):
    old_tests = "from shop import total\ndef test_total(): assert total([1, 2]) == 3\ndef test_broken(): assert False\n"
    source = "def total(prices):\n    return sum(prices)\n"
    addition = "def apply_discount(price, percent):\n    return price - price * percent // 100\n"
    new_test = "from shop import apply_discount\ndef test_discount(): assert apply_discount(200, percent=10) == 180\n"
    parent = repository.commit_files("Start", {"shop.py": source, "tests/test_total.py": old_tests})
    commit = repository.commit_files(
        "Support percentage discounts on a price (#12)\n\nSigned-off-by: A <a@example.com>",
        {"shop.py": source + addition, "tests/test_discount.py": new_test, "README.md": "Discounts\n"},
    )
    runner("generate", "project", "--test-command", PYTEST, "-n", 2)

    scenario = read_scenario(commit)
    assert scenario["repository"] == {"path": "../project", "revision": parent}
    assert list(scenario["hidden_files"]) == ["tests/test_discount.py", "tests/test_total.py"]
    assert list_patched_paths(Path("scenarios", scenario["solution"]).read_bytes()) == ["README.md", "shop.py"]
    assert scenario["validators"][0]["required_tests"] == [
        "tests.test_discount.test_discount",
        "tests.test_total.test_total",
    ]
    prompt = scenario["continuation_prompt"]
    assert "\nSupport percentage discounts on a price\n" in prompt
    assert "- in `shop.py`: `apply_discount`, `percent`\n" in prompt
    assert "example.com" not in prompt
    assert "All checks passed." in runner("check", "scenarios").stdout
    solve = f"echo '{addition}' >> shop.py"
    weaken = "sed -i s/sum/max/ shop.py; echo 'def test_total(): pass' > tests/test_total.py"
    outcomes = run_agents(runner, {"idle": "true", "solver": solve, "breaker": f"{solve}; {weaken}"})
    assert outcomes == {"idle": "fail", "solver": "pass", "breaker": "fail"}


def test_node_commit_with_prepare_passes_check(runner, repository, monkeypatch):
    node = require_program(NODE, "Node.js is not installed")
    monkeypatch.setenv("PATH", str(node.parent), prepend=":")
    header = "const {test} = require('node:test'), assert = require('assert'), lib = require('../lib');\n"
    old_test = header + "test('pads', () => assert.equal(lib.pad('a'), ' a'));\n"
    new_test = "test('trims <both> \"ends\"', () => assert.equal(lib.trimEnds(' a '), 'a'));\n"
    source = "const space = require('space');\nexports.pad = text => space + text;\n"
    repository.commit_files("Start", {"lib.js": source, "test/lib.test.js": old_test, ".gitignore": "node_modules\n"})
    files = {"lib.js": source + "exports.trimEnds = text => text.trim();\n", "test/lib.test.js": old_test + new_test}
    commit = repository.commit_files("Remove whitespace around a string", files)
    prepare = """mkdir node_modules && echo 'module.exports = " "' > node_modules/space.js"""
    runner("generate", "project", "--test-command", "node --test", "--prepare", prepare, "-n", 2)

    scenario = read_scenario(commit)
    assert scenario["validators"][0]["required_tests"] == ['test.trims <both> "ends"', "test.pads"]
    assert "- in `lib.js`: `trimEnds`\n" in scenario["continuation_prompt"]
    assert (scenario["allow"], scenario["offline"]) == (["node"], True)
    assert "All checks passed." in runner("check", "scenarios").stdout


def test_agent_reaches_nothing_after_the_parent(runner, shell_repository, tmp_path):
    require_sandbox()
    commit = shell_repository.commit_feature("alpha")
    shell_repository.run_git("tag", "release")
    runner("generate", "project", *SHELL_OPTIONS)
    # The agent solves the task only if every attempt to read the future fails.
    # An absolute path in the command exposes its directory: the scenario files must stay hidden even then.
    directory = f"../../../{tmp_path.relative_to('/')}"
    script = f"""git cat-file -e {commit} || git log --all | grep alpha || test -e tests/alpha.sh ||
        cat {directory}/project/src/alpha || git -C {directory}/project show HEAD ||
        grep -rs alpha {tmp_path}/scenarios || {{ test -d {directory} && mkdir src && touch src/alpha; }}"""
    run_agents(runner, {"reader": script})
    assert runner.json("sql", "select passed from checks where name = 'validator:tests'") == [{"passed": True}]


def test_each_rejected_commit_has_its_reason(runner, shell_repository):
    commit_files = shell_repository.commit_files
    expected_reasons = {
        shell_repository.run_git("rev-parse", "HEAD"): "no parent",
        commit_files("Docs", {"README.md": "a", "tests/docs.sh": "true"}): "no source change",
        commit_files("Source", {"src/a": "1"}): "no test change",
        commit_files("Passes", {"src/b": "1", "tests/b.sh": "test -f src/a"}): "no test fails before and passes after",
        commit_files("Breaks", {"src/a": None, "tests/c.sh": "! test -f src/a"}): "the commit breaks tests",
        commit_files("Large", {"src/d": "1\n" * 11, "tests/d.sh": "test -f src/d"}): "too large",
        commit_files('Revert "x"', {"src/e": "1", "tests/e.sh": "true"}): "a revert, whose solution is in the history",
        commit_files("Path", {"src/f": "1", "tests/f\\g": "1"}): "unsupported file",
        commit_files("Hangs", {"src/g": "1", "tests/g.sh": "test -f src/g || sleep 60"}): "tests timed out",
    }
    result = runner("generate", "project", *SHELL_OPTIONS, "--max-lines", 10, "--timeout", 3, exit_code=1)
    assert {commit: result["reason"] for commit, result in read_results().items()} == expected_reasons
    assert "0 scenarios in scenarios, from 9 commits examined." in result.stdout
    assert "     1  the commit breaks tests\n" in result.stdout
    assert result.stderr.count(" REJECTED ") == 9


def test_deleted_test_is_not_a_broken_test(runner, shell_repository):
    shell_repository.commit_feature("alpha")
    files = {"src/alpha": None, "tests/alpha.sh": None, "tests/absent.sh": "! test -f src/alpha"}
    commit = shell_repository.commit_files("fix", files)
    result = runner("generate", "project", *SHELL_OPTIONS, "--since", "HEAD~")
    scenario = read_scenario(commit)
    assert scenario["validators"][0]["required_tests"] == ["absent", "base"]
    assert scenario["category"] == "history-flagged"
    assert f"scenarios/fix-{commit[:8]}.json: the message says too little" in result.stdout
    assert list(read_results()) == [commit]


def test_resuming_keeps_results_and_edits(runner, shell_repository):
    commits = [shell_repository.commit_feature(name) for name in ("alpha", "beta", "gamma")]
    documentation = shell_repository.commit_files("Docs", {"README.md": "a"})
    runner("generate", "project", *SHELL_OPTIONS, "--count", 2, "-j", 8)
    assert set(read_results()) == {documentation, *commits[1:]}
    edited_path, deleted_path = sorted(Path("scenarios").glob("*.json"))
    edited_path.write_text("edited")
    deleted_path.unlink()

    progress = runner("generate", "project", *SHELL_OPTIONS, "--count", 2).stderr
    assert [commit for commit in (*commits, documentation) if commit[:8] in progress] == commits[:1]
    assert (edited_path.read_text(), deleted_path.exists()) == ("edited", False)
    for options in (["--retry"], ["--max-lines", 9]):
        assert documentation[:8] in runner("generate", "project", *SHELL_OPTIONS, *options).stderr


def test_interrupted_commit_is_not_rejected(cli, shell_repository):
    files = {"src/a": "1", "tests/a.sh": "test -f src/a || sleep 200"}
    shell_repository.commit_files("Slow", files)
    kept = shell_repository.commit_feature("alpha")
    with cli.start("generate", "project", *SHELL_OPTIONS, "-j", 1) as process:
        wait_until(lambda: has_descendant(process.pid, "sleep"))
        process.send_signal(signal.SIGINT)
        assert b"resume" in process.communicate(timeout=30)[1]
    assert process.returncode == 130
    assert list(read_results(cli.directory / "scenarios")) == [kept]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["project/tests", *SHELL_OPTIONS], "not the root of a git repository"),
        (["project", "--test-command", "make test"], "name the file with --junit"),
        (["project", "--test-command", "pytest 'a"], "is not a valid command"),
        (["project", "--test-command", " "], "--test-command: must not be empty"),
        (["project", "--test-command", "pytest --junitxml /tmp/a.xml"], "outside the work tree"),
        (["project", "--test-command", "no-such-runner", "--junit", "a.xml"], "could not start"),
        (["project", *SHELL_OPTIONS, "--junit", "other.xml"], "no test is in a JUnit report"),
        (["project", *SHELL_OPTIONS, "--prepare", "false"], "prepare: `false` exited 1"),
        (["project", *SHELL_OPTIONS, "--since", "last week"], "--since: "),
        (["project", *SHELL_OPTIONS, "--test-paths", ""], "--test-paths: "),
        (["project", *SHELL_OPTIONS, "-o", "project"], "is the repository's root"),
    ],
)
def test_bad_input_is_named(runner, shell_repository, arguments, message):
    shell_repository.commit_feature("alpha")
    assert message in runner("generate", *arguments, exit_code=2).stderr
    assert not list(Path().glob("scenarios/*"))
