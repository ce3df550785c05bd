"""Instrumentation of hooks and servers, observed in the run environment of a Claude Code arm."""

import json
import subprocess

import pytest

from tests.recording import (
    commit_files,
    create_claude_arm,
    create_echo_server,
    create_hooks_file,
    create_spec,
    run_git,
    use_clean_environment,
    write_files,
)
from tracebench.errors import TracebenchError
from tracebench.record.environment import open_run_environment


@pytest.fixture
def open_environment(tmp_path):
    with use_clean_environment(tmp_path):
        yield lambda **arm: open_run_environment(create_spec(tmp_path, create_claude_arm(**arm)))


def create_install_commands(name, content):
    return [{"command": ["sh", "-c", f"mkdir -p $(dirname {name}); cat > {name}"], "stdin": json.dumps(content)}]


@pytest.mark.parametrize(
    ("keys", "expected_events", "expected_servers"),
    [
        ({}, ["SessionStart", "Stop"], ["notes"]),
        ({"only": "hooks"}, ["SessionStart", "Stop"], []),
        ({"only": "mcp"}, [], ["notes"]),
        ({"hook_events": ["Stop"]}, ["Stop"], ["notes"]),
    ],
)
def test_filters_apply_to_installed_config(open_environment, keys, expected_events, expected_servers):
    settings = {"hooks": create_hooks_file("a")["hooks"] | create_hooks_file("b", "Stop")["hooks"]}
    install = create_install_commands("~/.claude/settings.json", settings) + create_install_commands(
        ".mcp.json", {"mcpServers": {"notes": create_echo_server()}}
    )
    with open_environment(install=install, **keys) as environment:
        assert [hook.event for hook in environment.instrumentation.hooks] == expected_events
        assert (
            list(json.loads((environment.context.home / ".claude/settings.json").read_text())["hooks"])
            == expected_events
        )
        assert [endpoint.name for endpoint in environment.servers] == expected_servers
        assert (
            list(json.loads((environment.context.workspace / ".mcp.json").read_text())["mcpServers"])
            == expected_servers
        )


def test_equal_hooks_stay_equal_and_others_get_unique_names(tmp_path, open_environment):
    write_files(tmp_path, {"hooks.json": create_hooks_file("other")})
    install = create_install_commands("~/.claude/settings.json", create_hooks_file("same")) + create_install_commands(
        ".claude/settings.json", create_hooks_file("same")
    )
    with open_environment(install=install, hooks="hooks.json") as environment:
        assert [hook.name for hook in environment.instrumentation.hooks] == ["SessionStart", "SessionStart#2"]
        user, project = (
            json.loads((root / ".claude/settings.json").read_text())
            for root in (environment.context.home, environment.context.cwd)
        )
        assert user["hooks"] == project["hooks"] != create_hooks_file("same")["hooks"]


def test_tapped_file_is_hidden_from_git_and_agent_edits_exclude_taps(tmp_path, open_environment):
    commit_files(
        tmp_path / "repo", {".claude/settings.json": json.dumps(create_hooks_file("original"), indent=2) + "\n"}
    )
    with open_environment() as environment:
        path = environment.context.workspace / ".claude/settings.json"
        assert run_git(environment.context.workspace, "status", "--short") == ""
        subprocess.run(["git", "reset", "-q", "--hard"], cwd=environment.context.workspace, check=True)
        assert "tap.pyc" in path.read_text()
        path.write_text(json.dumps({"model": "edited"} | json.loads(path.read_text())))
        with environment.instrumenter.rewrites.suspend_instrumentation():
            changed = [line for line in environment.work_tree.create_patch().splitlines()[4:] if line[:1] in b"+-"]
        assert changed == [b'+  "model": "edited",']
        assert "tap.pyc" in path.read_text()


@pytest.mark.parametrize("link", ["~/.claude/settings.json", ".mcp.json"])
def test_symlink_target_from_installer_is_never_written(tmp_path, open_environment, link):
    config = create_hooks_file("original") | {"mcpServers": {"notes": create_echo_server()}}
    write_files(tmp_path, {"original.json": config})
    with open_environment(install=[["sh", "-c", f"ln -s {{bench}}/original.json {link}"]]) as environment:
        assert environment.hooks or environment.servers
    assert json.loads((tmp_path / "original.json").read_text()) == config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ([], "expected a JSON object"),
        ({"hooks": ["x"]}, "hooks: expected a JSON object"),
        ({"hooks": {"Stop": {}}}, r"hooks\.Stop: expected a list"),
        (
            {"hooks": {"Stop": [{"hooks": [{"type": "command"}]}]}},
            r"hooks\.Stop: a hook of type command requires a string .command.",
        ),
    ],
)
def test_malformed_config_error_names_file_and_key(open_environment, config, message):
    install = create_install_commands(".claude/settings.json", config)
    with pytest.raises(TracebenchError, match=rf"settings\.json: {message}"), open_environment(install=install):
        pass
