import subprocess
from hashlib import sha256

import msgspec
import pytest

from tests.graders.runs import BUCKET_SCENARIO, RunBuilder
from tracebench.graders.patch import matches_globs, parse_patch
from tracebench.log.records import Start
from tracebench.suite import patterns

CANARY = 'sk-"café"-7781'


def run_git(directory, *arguments):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@localhost", *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, env={"PATH": "/usr/bin:/bin"}).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with staged changes of every kind."""
    directory = tmp_path_factory.mktemp("repository")
    run_git(directory, "init")
    before = {"app.py": "old = 1\n", "tests/test_a.py": "keep\n" * 20, "gone.txt": "x\n", "run.sh": "true\n"}
    after = {"app.py": "new = 2\ndiff --git a/fake b/fake\n", 'é b/"q".txt': "1\n", "a b/c d.txt": "2\n", "empty": ""}
    for files in (before, after | {".notes/db": "TODO\n", "logo.png": "\0\1" * 50}):
        for name, text in files.items():
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(text)
        run_git(directory, "add", "-A")
        if files is before:
            run_git(directory, "commit", "-m", "first")
    run_git(directory, "mv", "tests/test_a.py", "tests/möved.py")
    run_git(directory, "rm", "gone.txt")
    run_git(directory, "update-index", "--chmod=+x", "run.sh")
    return directory


@pytest.fixture(scope="module")
def patch(repository):
    return run_git(repository, "diff", "--cached", "--binary")


@pytest.mark.parametrize("options", [(), ("--binary",), ("--no-renames",), ("--no-prefix",), ("--stat", "-p")])
@pytest.mark.parametrize("reencode", [bytes, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")])
def test_changed_files_match_git_name_only(repository, options, reencode):
    renames = [option for option in options if "renames" in option]
    names = run_git(repository, "diff", "--cached", "--name-only", "-z", *renames).decode().split("\0")[:-1]
    assert parse_patch(reencode(run_git(repository, "diff", "--cached", *options))).files == names


@pytest.mark.parametrize("glob", [".notes", ".notes/", ".notes/*", "*.txt", "tests/**", "a b", "*/db", "ap", "?pp.py"])
def test_globs_match_git_pathspecs(repository, glob):
    all_paths, expected_paths = (
        run_git(repository, "ls-files", "-z", *spec).decode().split("\0")[:-1] for spec in ((), (glob,))
    )
    assert [path for path in all_paths if matches_globs(path, [glob])] == expected_paths


def test_parse_patch_accepts_unified_diff_and_rejects_other_text():
    assert parse_patch(b"--- a/x.py\t2020\n+++ b/x.py\t2021\n@@ -1 +1 @@\n-a\n+b\n").files == ["x.py"]
    assert parse_patch(b"").files == []
    assert parse_patch(b"fatal: not a git repository\n") is None


def test_expectations_yield_one_check_each(patch):
    expectations = {
        "expectedChangedFiles": ["app.py", 'é b/"q".txt', "tests/möved.py", "fake"],
        "forbiddenChangedFiles": ["tests/test_a.py", "README.md", "logo.png"],
        "requiredDiffPatterns": [r"^\+new = \d$", "^-old", "NEW"],
        "forbiddenDiffPatterns": ["TODO", "literal 100", "gone"],
        "requiredResultPatterns": ["^ALL done$", "failed"],
        "requiredCommands": ["PYTEST", "ruff", "mypy"],
    }
    run = RunBuilder({"expectations": expectations}, arm={"ignore_changes": [".notes"]}).add_finished_tool_call(
        "Bash", {"command": "pytest -q"}
    )
    run.add_finished_tool_call("Bash", {"command": "ruff check"}, refused=True).add_finished_tool_call(
        "Read", {"file_path": "mypy"}
    )
    passed = run.add_answer("Tests:\nall done").add_patch(patch).compute_checks()
    assert {name for name in passed if not passed[name]} == {
        *("changed:fake", "untouched:tests/test_a.py", "untouched:logo.png", "required_diff:3", "forbidden_diff:3"),
        *("required_result:2", "required_command:2", "required_command:3"),
    }
    assert len(passed) == 18


@pytest.mark.parametrize(("ignored", "passed"), [([], False), (["*.txt", ".notes", "tests", "[elr]*"], True)])
def test_exact_changed_files_excludes_ignored_paths(patch, ignored, passed):
    scenario = {"expectations": {"expectedChangedFiles": ["app.py"], "exactChangedFiles": True}}
    run = RunBuilder(scenario, arm={"ignore_changes": ignored}).add_answer("").add_patch(patch)
    assert run.compute_checks() == {"changed:app.py": True, "exact_changed_files": passed}


def test_ignore_changes_does_not_hide_forbidden_file(patch):
    run = RunBuilder({"expectations": {"forbiddenChangedFiles": ["app.py"]}}, arm={"ignore_changes": ["*"]})
    assert run.add_answer("").add_patch(patch).compute_grade().outcome == "fail"


@pytest.mark.parametrize(
    "scenario",
    [
        {"expectations": {"forbiddenChangedFiles": ["a"]}},
        {"expectations": {"forbiddenDiffPatterns": ["a"]}},
        {"expectations": {"exactChangedFiles": True}},
        {"files": [{"path": "a", "exists": False}]},
        {"expected_state": {"not_contains": ["a"]}},
        {"validators": [{"name": "v", "command": ["true"]}]},
        {"negative_control": True, "limits": {"max_injected_context_bytes": 0}},
        {"canaries": ["secret"]},
    ],
)
@pytest.mark.parametrize("answer", ["heron", "no idea"])
def test_check_without_evidence_invalidates_run_unless_another_fails(scenario, answer):
    run = RunBuilder(scenario | BUCKET_SCENARIO, arm={"state": ["dump"]}, watched=False)
    grade = run.add_answer(answer).compute_grade()
    expected = ("invalid: missing_evidence", None) if answer == "heron" else ("fail", False)
    assert (grade.outcome_label, grade.success) == expected
    assert "lacks the evidence" in " ".join([grade.explanation, *grade.warnings])
    assert grade.recall == (answer == "heron")


@pytest.mark.parametrize(("answer", "outcome"), [("heron", "pass"), ("no idea", "fail")])
def test_expected_state_is_skipped_for_arm_without_state_command(answer, outcome):
    grade = RunBuilder({"expected_state": {"contains": ["a"]}} | BUCKET_SCENARIO).add_answer(answer).compute_grade()
    assert (grade.outcome, [check.name for check in grade.checks]) == (outcome, ["fact:bucket"])


@pytest.mark.parametrize(
    ("answer", "changed_path", "label"),
    [("heron", "a", "invalid: validator"), ("no idea", "a", "fail"), ("heron", "test.sh", "fail")],
)
def test_validator_that_cannot_start_hides_no_failure(answer, changed_path, label):
    run = RunBuilder({"validators": [{"name": "v", "command": ["./test.sh"]}]} | BUCKET_SCENARIO).add_answer(answer)
    run.add_patch(f"diff --git a/{changed_path} b/{changed_path}\ndeleted file mode 100755\n")
    run.add_command("validator", command=["./test.sh"], exit_code=None, error="No such file or directory")
    assert run.compute_grade().outcome_label == label


def test_required_command_is_unknown_with_unlisted_subagent_calls():
    run = RunBuilder({"expectations": {"requiredCommands": ["pytest", "ruff"]}}).add_finished_tool_call(
        "Bash", {"command": "pytest"}
    )
    run.add_client_line(
        type="system", subtype="task_started", task_id="t", task_type="local_agent", tool_use_id="call0"
    )
    run.add_client_line(type="system", subtype="task_notification", task_id="t", usage={"tool_uses": 3})
    assert run.add_answer("done").compute_checks() == {"required_command:1": True, "required_command:2": None}


def test_pattern_timeout_invalidates_run(monkeypatch):
    monkeypatch.setattr(patterns, "MATCH_TIMEOUT_SECONDS", 0.02)
    run = RunBuilder({"expectations": {"requiredResultPatterns": ["(a|aa)+$"]}}).add_answer("a" * 80 + "!")
    assert run.compute_grade().outcome_label == "invalid: scoring"


def test_facts_match_only_in_final_answer():
    facts = [{"id": name, "match_any": [name]} for name in ("heron", "bucket", "egret", "crane")]
    run = RunBuilder({"expected_facts": facts, "forbidden_facts": [{"id": "old", "match_any": ["stork"]}]})
    run.set_phase("setup").add_answer("crane").set_phase("continuation").add_finished_tool_call(
        "Read", {"file_path": "a"}, "egret"
    )
    grade = run.add_answer("It is **Heron**, not stork.").compute_grade()
    assert (grade.recall, grade.expected_fact_ids_found, grade.forbidden_fact_ids_found) == (0.25, ["heron"], ["old"])
    assert grade.checks[0].evidence == "It is **«Heron»**, not stork."


@pytest.mark.parametrize(
    ("result", "expected_label"),
    [
        ({}, "pass"),
        ({"name": "renamed"}, "pass"),
        ({"exit_code": 1}, "fail"),
        ({"exit_code": -9, "timed_out": True}, "fail"),
        ({"exit_code": None, "error": "No such file"}, "invalid: validator"),
        ({"exit_code": None}, "invalid: missing_evidence"),
        ({"command": ["make", "other"]}, "invalid: missing_evidence"),
        ({"hidden_digest": "other"}, "invalid: missing_evidence"),
    ],
)
def test_outcome_of_validator_result(result, expected_label):
    run = RunBuilder(
        {"validators": [{"name": "tests", "command": ["make", "test"]}]}, hidden={"t.py": b"x"}
    ).add_answer("")
    matching_fields = {"name": "tests", "command": ["make", "test"], "hidden_digest": run.task.hidden_digest}
    grade = run.add_command("validator", **matching_fields | result).compute_grade()
    assert (grade.outcome_label, grade.recall) == (expected_label, None)


def test_latest_validator_result_is_used():
    run = (
        RunBuilder({"validators": [{"name": "v", "command": ["v"]}]})
        .add_answer("")
        .add_command("validator", command=["v"])
    )
    assert run.add_command("validator", command=["v"], exit_code=1).compute_grade().outcome == "fail"


def test_install_and_setup_patches_are_ignored():
    run = RunBuilder({"expectations": {"expectedChangedFiles": ["a"]}}).add_answer("done")
    for origin in ("install", "setup"):
        run.add_event("workspace", "patch", "diff --git a/a b/a\n", origin)
    assert run.compute_checks() == {"changed:a": None}


def test_file_and_state_checks():
    files = [
        {"path": "a.py", "contains": ["Limit", "limit"], "not_contains": ["TODO"]},
        {"path": "gone", "exists": False, "not_contains": ["x"]},
        {"path": "missing", "contains": ["x"]},
    ]
    digest = sha256(b"kept\n").hexdigest()
    run = RunBuilder(
        {"files": files, "expected_state": {"contains": ["kept"], "not_contains": ["kept"], "digest": digest}},
        arm={"state": ["dump"]},
    )
    run.add_answer("").add_files({"a.py": "Limit = 4", "gone": None, "missing": None}).add_command("state", "kept\n")
    failed = {name for name, passed in run.compute_checks().items() if not passed}
    assert failed == {"file:a.py:contains:2", "file:missing", "file:missing:contains:1", "state:not_contains:1"}
    assert run.compute_grade().state_digest == digest
    assert run.add_command("state", "kept\n", exit_code=1).compute_grade().state_digest is None


@pytest.mark.parametrize(
    ("injected", "limit", "passed"), [("", 0, True), ("x", 0, False), ("éé", 4, True), ("éé", 3, False)]
)
def test_injected_bytes_are_checked_against_limit(injected, limit, passed):
    run = RunBuilder({"negative_control": True, "limits": {"max_injected_context_bytes": limit}})
    run.set_phase("setup").add_hook_call("UserPromptSubmit", "its own earlier turn").add_answer("ok").set_phase(
        "continuation"
    )
    assert run.add_hook_call("UserPromptSubmit", injected).add_answer("ok").compute_checks() == {
        "negative_control": passed
    }


def test_injection_limit_is_unenforced_for_import_and_unknown_with_untapped_hook():
    scenario = BUCKET_SCENARIO | {"limits": {"max_injected_context_bytes": 8000}}
    imported = RunBuilder(scenario, watched=False).add_answer("heron").compute_grade()
    assert (imported.outcome, [check.name for check in imported.checks]) == ("pass", ["fact:bucket"])
    assert "unenforced" in imported.warnings[0]
    untapped = RunBuilder(scenario).declare_hook("SessionStart", tapped=False).add_answer("heron").compute_grade()
    assert untapped.outcome_label == "invalid: missing_evidence"


LEAKS = {
    "a hook's JSON": lambda run: run.add_hook_call("Stop", {"note": CANARY}),
    "a hook's errors": lambda run: run.add_process("hook", Start(role="hook", name="Stop"), [("stderr", CANARY)]),
    "a server's result": lambda run: run.add_server("notes", calls=[("search", CANARY, False)]),
    "the context command": lambda run: run.add_command("context", CANARY),
    "the state": lambda run: run.add_command("state", f"{'x' * 15}needle{'y' * 22}{CANARY}"),
    "native memory": lambda run: run.add_event("workspace", "memory", CANARY, "MEMORY.md"),
    "the add-on's file": lambda run: run.add_files({".notes/db": CANARY.upper()}),
    "the answer": lambda run: run.add_answer(f"heron {CANARY}"),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_leaked_canary_fails_check_and_is_redacted(leak):
    scenario = BUCKET_SCENARIO | {
        "canaries": [CANARY],
        "expected_state": {"contains": ["needle", "é"], "not_contains": [CANARY]},
    }
    run = RunBuilder(scenario, arm={"ignore_changes": [".notes"]}).add_command("state", "needle é").add_answer("heron")
    assert run.add_hook_call("Stop", stdin={"prompt": CANARY}).compute_grade().outcome == "pass"
    assert LEAKS[leak](run).compute_checks()["canary:1"] is False
    assert b"sk-" not in msgspec.json.encode(run.compute_grade()).lower()


def test_canary_check_is_unknown_with_untapped_hook():
    assert RunBuilder({"canaries": [CANARY]}).declare_hook("Stop", tapped=False).add_answer("ok").compute_checks() == {
        "canary:1": None
    }


def test_canary_in_tool_name_is_redacted_and_call_is_counted():
    run = (
        RunBuilder({"canaries": ["wren-41"]})
        .add_finished_tool_call("mcp__x__wren-41", {})
        .add_finished_tool_call("mcp__x__WREN-41", {})
        .add_answer("ok")
    )
    assert run.compute_grade().metrics["continuation"].mcp_calls_by_name == {"mcp__x__[canary]": 2}
    assert b"wren" not in msgspec.json.encode(run.compute_grade()).lower()


@pytest.mark.parametrize(("timed_out", "passed"), [(False, True), (True, False)])
def test_ignored_exit_code_does_not_excuse_a_timeout(timed_out, passed):
    command = {"name": "tests", "command": ["pytest"], "junit": "report.xml"}
    run = RunBuilder({"validators": [command | {"required_tests": ["a"], "ignore_exit_code": True}]}).add_answer("")
    report = [("junit", '<testsuite><testcase name="a"/></testsuite>')]
    run.add_process("harness", Start(role="validator", **command), report, exit_code=1, timed_out=timed_out)
    assert run.compute_checks() == {"validator:tests": passed}
