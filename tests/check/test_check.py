import json
import os
import sys
from datetime import date

import pytest

from tests.batch.benches import create_agent_arm, create_scenario, read_agent_calls, write_bench
from tests.recording import commit_files
from tracebench.resources import RESOURCE_DIRECTORY

NOTES = str(RESOURCE_DIRECTORY / "examples/notes/notes.py")


def list_check_errors(runner, *specs, exit_code=0):
    findings = runner.json("check", *specs, exit_code=exit_code)
    return [
        finding["message"]
        for finding in findings
        if finding["status"] != "ok" and not finding["message"].startswith("login")
    ]


def write_hook_bench(directory, event, command, files):
    for name, text in files.items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o755 if text.startswith("#!") else 0o644)
    hooks = {"hooks": {event: [{"hooks": [{"type": "command", "command": command}]}]}}
    (directory / "hooks.json").write_text(json.dumps(hooks))
    write_bench(directory, client="claude", arms={"a": {"hooks": "hooks.json"}})


@pytest.mark.parametrize(
    ("event", "command", "files", "cause"),
    [
        ("Stop", "python3 {bench}/hook.py", {"hook.py": "def f(:\n"}, "SyntaxError"),
        ("Stop", "A=1 python3 '{bench}/gone.py' --flag", {}, "gone.py: no such file"),
        ("Stop", "bash {bench}/hook.sh", {"hook.sh": "if true; then\n"}, "syntax error"),
        ("Stop", "{bench}/hook", {"hook": "#!/usr/bin/env python3\ndef f(:\n"}, "SyntaxError"),
        ("Stop", "{bench}/hook", {"hook": "true\n"}, "not executable"),
        ("Stop", '"$CLAUDE_PROJECT_DIR"/gone.sh', {}, "work/gone.sh: no such file"),
        ("Stop", "no-such-addon capture", {}, "no-such-addon: no such program"),
        ("Stop", "echo 'open", {}, "unexpected EOF"),
        ("SessionStart", "python3 {bench}/hook.py", {"hook.py": "import no_such_module\n"}, "no_such_module"),
    ],
)
def test_broken_hook_fails(runner, event, command, files, cause):
    write_hook_bench(runner.directory, event, command, files)
    (message,) = list_check_errors(runner, exit_code=1)
    assert f"hook {event}" in message
    assert cause in message


def test_valid_hooks_pass_and_only_those_that_the_client_fires_are_executed(runner):
    commands_by_event = {
        "PreCompact": ["python3 {bench}/hook.py"],
        "Stop": [
            "note() { cat; }; note",
            "if true; then cd /; fi",
            "echo pass > $HOME/new.py; python3 $HOME/new.py",
            "[[ -e x ]] && cat <(echo) || python3 -m site",
        ],
        "SessionStart": ['grep -q \'"source": *"startup"\' && test -d "$CLAUDE_PROJECT_DIR/.git"'],
    }
    hooks = {
        event: [{"hooks": [{"type": "command", "command": command} for command in commands]}]
        for event, commands in commands_by_event.items()
    }
    (runner.directory / "hook.py").write_text("raise SystemExit(1)\n")
    write_bench(runner.directory, client="claude", arms={"a": {"settings": {"hooks": hooks}}})
    assert list_check_errors(runner) == []


def test_mcp_server_must_start_list_tools_and_answer_probe(runner):
    servers = {"valid": [NOTES, "serve"], "dead": ["-c", "raise SystemExit('no index')"]}
    for name, args in servers.items():
        config = {"mcpServers": {name: {"command": sys.executable, "args": args}}}
        (runner.directory / f"{name}.json").write_text(json.dumps(config))
    arms = {name: {"mcp": f"{name}.json"} for name in servers} | {
        "probed": {"extends": "valid", "probe": {"tool": "x"}}
    }
    write_bench(runner.directory, client="claude", arms=arms)
    findings = {
        finding["subject"]: finding for finding in runner.json("check", exit_code=1) if "MCP" in finding["message"]
    }
    assert {arm: finding["status"] for arm, finding in findings.items()} == {
        "valid": "ok",
        "dead": "failed",
        "probed": "failed",
    }
    assert "no index" in findings["dead"]["message"]


@pytest.mark.parametrize("key", ["build", "prepare", "install", "preflight"])
def test_failing_command_stops_batch_before_any_run(runner, key, monkeypatch):
    monkeypatch.setenv("PASSED", "leak-1-a")
    write_bench(runner.directory, **{key: [["sh", "-c", "echo out of cheese ${PASSED} >&2; exit 4"]]})
    for command in ("check", "run"):
        output = runner(command, exit_code=1).output
        assert ("exited 4: out of cheese [masked]" in output, "leak-" in output) == (True, False)
    assert not read_agent_calls(runner.directory)


@pytest.mark.parametrize("keys", [{}, {"env": {"IS_SANDBOX": "true"}}, {"pass_env": ["IS_SANDBOX"]}])
def test_bypass_permissions_are_rejected_for_root(runner, monkeypatch, keys):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    write_bench(runner.directory, client="claude", arms={"a": {"permissions": "bypass", **keys}})
    assert 'arms.a.permissions: Claude Code refuses "bypass" as root' in runner("check", exit_code=2).stderr


def test_unset_pass_env_variable_is_warning(runner):
    write_bench(runner.directory, arms={"a": create_agent_arm("a", "x")}, pass_env=["LANG", "ADDON_KEY"])
    assert list_check_errors(runner) == ["pass_env: ADDON_KEY is not set, so runs will not receive it"]


def test_non_json_setting_exits_2(runner):
    write_bench(runner.directory, client="claude", arms={"a": {"settings": {"since": date(2026, 1, 2)}}})
    assert "arms.a: settings: the client's configuration is JSON" in runner("check", exit_code=2).stderr


def test_no_preflight_skips_preflight_commands(runner):
    write_bench(runner.directory, preflight=[["false"]], repetitions=1)
    runner("run", "--no-preflight")
    assert len(read_agent_calls(runner.directory)) == 4


def test_preflight_files_do_not_reach_runs(runner):
    arm = {"command": ["sh", "-c", "test -e $HOME/trace || test -e trace || echo mauve"]}
    write_bench(runner.directory, arms={"a": arm}, preflight=[["touch", "{home}/trace", "trace"]], repetitions=1)
    runner("run", "--fail-if", "pass_rate<1")


@pytest.mark.parametrize(
    ("allow", "allowed"),
    [([], False), (["npm"], False), (["no"], False), (["node --eval"], False), (["node"], True), (["node -c"], True)],
)
def test_required_command_must_be_allowed(runner, allow, allowed):
    task = create_scenario("one", allow=allow, expectations={"requiredCommands": [r"node (?:-c|--check) lib/a\.mjs"]})
    write_bench(runner.directory, [task], client="claude", arms={"safe": {}})
    assert bool(list_check_errors(runner, exit_code=0 if allowed else 1)) != allowed


def test_undeclared_repository_hook_fails(runner):
    (runner.directory / "repo/.claude").mkdir(parents=True)
    hooks = {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": "true"}]}]}}
    (runner.directory / "repo/.claude/settings.json").write_text(json.dumps(hooks))
    write_bench(runner.directory, client="claude", arms={"native": {}}, repository="repo")
    assert "does not declare" in list_check_errors(runner, exit_code=1)[0]


def test_malformed_hooks_file_exits_2(runner):
    (runner.directory / "hooks.json").write_text('{"hooks": {"Stop": "true"}}')
    write_bench(runner.directory, client="claude", arms={"a": {"hooks": "hooks.json"}})
    assert "arms.a: " in runner("check", exit_code=2).stderr


PATCH = "--- a/state.txt\n+++ b/state.txt\n@@ -1 +1 @@\n-{}\n+{}\n"
TASK = {"expected_facts": [], "validators": [{"name": "fixed", "command": ["grep", "fixed", "state.txt"]}]}


@pytest.mark.parametrize(
    ("keys", "solution", "warning"),
    [
        ({}, None, None),
        (TASK, PATCH.format("broken", "fixed"), None),
        ({"forbidden_facts": [{"id": "denial", "match_any": ["not mauve"]}]}, None, None),
        ({"continuation_prompt": "Is it **Mauve**?"}, None, "prompt already contains"),
        ({"expected_facts": [{"id": "f", "match_any": ["top 30"]}]}, None, "see docs/a.md"),
        ({"expected_facts": [{"id": "f", "match_any": ["top 3"]}]}, None, None),
        ({"forbidden_facts": [{"id": "old", "match_any": ["mauv"]}]}, None, "also matches forbidden fact old"),
        ({"expected_facts": []}, None, "no check"),
        ({"validators": [{"name": "v", "command": ["true"]}]}, None, "pass on the unmodified"),
        ({"validators": [{"name": "v", "command": ["no-such-tool"]}]}, None, "could not start"),
        (TASK, PATCH.format("broken", "worse"), "fixed fails on the solution"),
        (TASK, PATCH.format("other", "fixed"), "does not apply"),
    ],
)
def test_lint_warns_and_exits_0(runner, keys, solution, warning):
    (runner.directory / "docs").mkdir()
    (runner.directory / "docs/a.md").write_text("We keep the TOP\n  30.")
    (runner.directory / "state.txt").write_text("broken\n")
    if solution:
        (runner.directory / "fix.patch").write_text(solution)
    # The scenario file is inside its repository, but must not count as a source of its own facts.
    task = create_scenario("one", repository={"path": "."}, **keys) | ({"solution": "fix.patch"} if solution else {})
    (runner.directory / "one.json").write_text(json.dumps(task))
    assert [warning in message for message in list_check_errors(runner, "one.json")] == ([True] if warning else [])


def test_warnings_are_grouped_and_name_uncommitted_changes(runner):
    words = ["alpha", "bravo", "charlie", "delta", "echo"]
    commit_files(runner.directory / "repo", {"words.txt": " ".join(words)})
    facts = [{"id": word, "match_any": [word]} for word in words]
    scenarios = [create_scenario(name, expected_facts=facts) for name in ("one", "two")]
    write_bench(runner.directory, scenarios, repository="repo")
    *_, warning, summary = runner("check").stdout.splitlines()
    assert warning.startswith('WARNING one, two: the repository already contains "alpha"')
    assert (warning.endswith("; and 2 more"), summary) == (True, "0 failures, 1 warning.")

    (runner.directory / "repo/words.txt").write_text("changed")
    *_, warning, summary = runner("check").stdout.splitlines()
    assert warning.endswith("repo has uncommitted changes, which work trees do not include")
    assert summary == "0 failures, 2 warnings."


def test_lint_runs_validators_after_prepare(runner):
    task = create_scenario("one", validators=[{"name": "v", "command": ["test", "-e", "dependency"]}])
    write_bench(runner.directory, [task], arms={"a": create_agent_arm("a", "x")}, prepare=[["touch", "dependency"]])
    assert list_check_errors(runner) == ["the validators pass on the unmodified repository"]


def test_memory_suite_and_example_have_no_lint_warnings(runner):
    assert list_check_errors(runner, "builtin:memory", RESOURCE_DIRECTORY / "examples/notes/scenarios") == []


@pytest.mark.parametrize("key", ["expected_skills", "forbidden_skills"])
def test_skill_check_counts_as_a_check(runner, key):
    (runner.directory / "s.json").write_text(json.dumps({"id": "s", "continuation_prompt": "Hi.", key: ["ports"]}))
    assert "All checks passed." in runner("check", "s.json").stdout
