"""`init --addon` and `--ci`."""

import json
import os
import subprocess
import tomllib

import pytest

from tests.recording import write_files
from tests.suite.evals import PLUGIN_FILES, SKILL, create_case
from tests.support import BIN, require_program
from tracebench.cli.commands import init
from tracebench.suite.bench_loader import load_bench
from tracebench.suite.files import read_yaml


def create_hooks(command, event="UserPromptSubmit"):
    return {"hooks": {event: [{"hooks": [{"type": "command", "command": command}]}]}}


SERVERS = {"docs": {"command": "docs-server"}}
MARKETPLACE = {
    ".claude-plugin/marketplace.json": {"plugins": [{"name": "a", "source": "./a"}]},
    "a/skills/x/SKILL.md": SKILL,
}
EVALS = {"skill_name": "ports", "evals": [{"id": 1, "prompt": "Port?", "expectations": ["Says 8443"]}]}
TRIGGERS = [{"query": "Port?", "should_trigger": True}]


def run_init(runner, files, path="", *options, exit_code=0):
    addon = runner.directory / "my addon"
    write_files(addon, files)
    return runner("init", "bench", "--addon", addon / path, *options, exit_code=exit_code)


def read_bench(runner, name="bench.toml"):
    load_bench(runner.directory / "bench" / name)
    return tomllib.loads((runner.directory / "bench" / name).read_text())


@pytest.mark.parametrize(
    ("files", "path", "client", "expected"),
    [
        (PLUGIN_FILES | {"CLAUDE.md": "For developers."}, "", "claude", {"plugins": ["../my addon"]}),
        (PLUGIN_FILES, ".claude-plugin/plugin.json", "claude", {"plugins": ["../my addon"]}),
        (MARKETPLACE, "", "claude", {"plugins": ["../my addon/a"]}),
        ({".codex-plugin/plugin.json": {"name": "a"}}, "", "codex", {"plugins": ["../my addon"]}),
        (PLUGIN_FILES | {"gemini-extension.json": {}}, "gemini-extension.json", "gemini", {"plugins": ["../my addon"]}),
        ({"SKILL.md": "---\ndescription: Not: YAML\n---\n"}, "SKILL.md", "claude", {"skills": ["../my addon"]}),
        ({"a/SKILL.md": SKILL, "b/SKILL.md": SKILL}, "", "claude", {"skills": ["../my addon/a", "../my addon/b"]}),
        ({".mcp.json": {"mcpServers": SERVERS}}, "", "claude", {"mcp": "../my addon/.mcp.json"}),
        ({"x.JSON": f"\ufeff// Comment\r\n{json.dumps(SERVERS)}"}, "x.JSON", "claude", {"mcp": "../my addon/x.JSON"}),
        ({".vscode/mcp.json": {"servers": SERVERS}}, ".vscode/mcp.json", "claude", {"mcp": "addon-mcp.json"}),
        ({"h.json": create_hooks("date")}, "h.json", "claude", {"hooks": "../my addon/h.json"}),
        ({"h.json": create_hooks("date", "BeforeAgent")}, "h.json", "gemini", {"hooks": "../my addon/h.json"}),
        ({".codex/hooks.json": create_hooks("date")}, "", "codex", {"hooks": "../my addon/.codex/hooks.json"}),
        ({"AGENTS.md": "Be brief."}, "", "claude", {"instructions": ["../my addon/AGENTS.md"]}),
        ({"GEMINI.md": "Be brief."}, "GEMINI.md", "gemini", {"instructions": ["../my addon/GEMINI.md"]}),
    ],
)
def test_addon_is_only_difference_from_baseline(runner, files, path, client, expected):
    run_init(runner, files, path)
    bench = read_bench(runner)
    assert bench["arms"] == {"baseline": {}, "addon": {"baseline": "baseline", **expected}}
    assert (bench["client"], bench["scenarios"][0], bench["primary"]) == (
        client,
        "builtin:coding",
        ["pass_rate", "cost_usd"],
    )


@pytest.mark.parametrize(
    ("description", "suite"), [("Memory across sessions", "memory"), ("Finds memory leaks", "coding")]
)
def test_description_selects_shipped_suite(runner, description, suite):
    run_init(runner, {".claude-plugin/plugin.json": {"name": "a", "description": description}})
    assert read_bench(runner)["scenarios"][0] == f"builtin:{suite}"


@pytest.mark.parametrize(
    ("files", "path", "options", "expected"),
    [
        ({"README.md": "Hello."}, "", (), "holds no add-on"),
        ({"package.json": {"files": ["a"]}}, "package.json", (), "holds no add-on"),
        ({"CLAUDE.md": "\n"}, "", (), "the file is empty"),
        ({".claude-plugin/plugin.json": "{"}, "", (), "not valid JSON"),
        ({".claude-plugin/marketplace.json": {"plugins": []}}, "", (), "0 local plugins"),
        (PLUGIN_FILES, "", ("--client", "gemini"), "gemini cannot load"),
        (PLUGIN_FILES, "", ("--client", "cloud"), 'Did you mean "claude"'),
        ({"hooks.json": create_hooks("date")}, "", ("--client", "opencode"), "hooks: the opencode client does not"),
        ({"SKILL.md": SKILL}, "", ("--client", "cursor", "--ci", "github"), "cannot install and rehearse"),
    ],
)
def test_invalid_addon_writes_nothing(runner, files, path, options, expected):
    assert expected in run_init(runner, files, path, *options, exit_code=2).stderr
    assert not (runner.directory / "bench").exists()


def test_memory_server_rehearses_only_scenario_that_needs_no_tool_call(runner):
    run_init(runner, {".mcp.json": {"mcpServers": {"memory": {"command": "memory-server"}}}})
    plan = runner("run", "bench", "--rehearse", "--dry-run").stdout
    assert "2 runs" in plan
    assert "negative-control" in plan


def test_own_evals_are_used_and_unsupported_ones_are_named(runner):
    files = {
        "evals/good/case.yaml": create_case(),
        "evals/resumed/case.yaml": create_case(name="resumed", context={"history_file": "h.jsonl"}),
        "evals/triggers.json": TRIGGERS,
        "skills/ports/evals/evals.json": EVALS,
        "skills/ports/scripts/lookup.py": "",
    }
    assert "resumed: context.history_file: is not supported" in run_init(runner, PLUGIN_FILES | files).stdout
    bench = load_bench(runner.directory / "bench")
    assert [task.scenario.id for task in bench.tasks["baseline"]] == ["port", "ports-1", "overhead"]
    assert bench.file.judge.client == "claude"
    assert bench.arms["baseline"].allow == bench.arms["addon"].allow == ["python", "python3"]
    assert read_bench(runner, "triggers.toml")["arms"]["addon"]["scenarios"] == ["../my addon/evals/triggers.json"]


@pytest.mark.parametrize(
    "command",
    [
        "sh $CLAUDE_PROJECT_DIR/.claude/hooks/greet.sh",
        'sh "$CLAUDE_PROJECT_DIR"/.claude/hooks/greet.sh',
        'sh "${CLAUDE_PLUGIN_ROOT}/.claude/hooks/greet.sh"',
        "sh .claude/hooks/greet.sh",
        "sh './.claude/hooks/greet.sh'",
    ],
)
def test_hook_finds_its_script_from_another_directory(runner, command):
    hooks = create_hooks(f'{command} "$CLAUDE_PROJECT_DIR/src" src/new.py')
    run_init(runner, {".claude/settings.json": hooks, ".claude/hooks/greet.sh": 'echo "$@"'})
    config = json.loads((runner.directory / "bench/addon-hooks.json").read_text())
    command = config["hooks"]["UserPromptSubmit"][0]["hooks"][0]["command"].replace("{bench}", "bench")
    output = subprocess.check_output(command, shell=True, env=os.environ | {"CLAUDE_PROJECT_DIR": "/work"}, text=True)
    assert output == "/work/src src/new.py\n"
    assert read_bench(runner)["arms"]["addon"].get("env") == (
        {"CLAUDE_PLUGIN_ROOT": "{bench}/../my addon"} if "PLUGIN_ROOT" in json.dumps(hooks) else None
    )


def test_two_commands_rehearse_plugin_in_its_own_directory(runner):
    files = {
        "hooks/hooks.json": create_hooks('echo "files: $(ls -A "$CLAUDE_PLUGIN_ROOT")"'),
        "evals/port/case.yaml": create_case(),
        "skills/ports/evals/evals.json": EVALS,
        "skills/ports/evals/triggers.json": TRIGGERS,
    }
    write_files(runner.directory / "plugin", PLUGIN_FILES | files)
    os.chdir("plugin")
    runner("init", "--addon", ".")
    runner("run", "--rehearse", "-j", "2", "--fail-if", "invalid")
    runs = {run["arm"]: run for run in runner.json("runs")}
    assert {(run["scenario"], run["outcome"]) for run in runner.json("runs")} == {("overhead", "pass")}
    assert [skill["delivered"] for skill in runs["addon"]["activation"]["skills"]] == [True]
    installed_names = runner("cat", runs["addon"]["run"], "--source", "hook", "--kind", "stdout").stdout.split()
    assert "skills" in installed_names
    assert not {"evals", "bench.toml"}.intersection(installed_names)
    # The live batch has 3 scenarios, 2 arms and 5 repetitions.
    assert "30 runs" in runner("run", "--dry-run").stdout


@pytest.mark.parametrize(
    ("client", "source"), [("claude", ""), ("codex", ""), ("gemini", "git+https://git.example/t@1a")]
)
def test_workflow_passes_actionlint_and_its_commands_parse(runner, monkeypatch, client, source):
    monkeypatch.setattr(init, "find_install_source", lambda: source)
    (runner.directory / ".git").mkdir()
    output = run_init(runner, {"SKILL.md": SKILL}, "", "--client", client, "--ci", "github").stdout
    assert ("TRACEBENCH_SOURCE" in output) == (not source)
    file = runner.directory / ".github/workflows/tracebench.yml"
    workflow = read_yaml(file)
    steps = {step.get("name"): step for step in workflow["jobs"]["bench"]["steps"]}
    assert [name for name, step in steps.items() if "secrets." in json.dumps(step)] == ["Run the live batch"]
    for name, expected in (("Rehearse", "rehearsal"), ("Run the live batch", "live")):
        command = steps[name]["run"].replace('"$BENCH"', workflow["env"]["BENCH"]).replace('"$BUDGET_USD"', "10")
        assert expected in runner(*command.split()[1:], "--dry-run").stdout

    tools = BIN.parent / "actionlint/bin"
    actionlint = require_program(tools / "actionlint", "actionlint is installed only where micromamba is")
    result = subprocess.run([actionlint, "-shellcheck", tools / "shellcheck", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
