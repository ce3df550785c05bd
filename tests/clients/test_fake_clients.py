"""The agy and Cursor drivers with a fake client. This tests what they configure, not how the real clients respond."""

import json

import pytest

from tests.clients.support import create_fake_client, log_connections, read_tree
from tests.recording import (
    NOTES_SERVER,
    create_hook,
    create_installer,
    record_graded_arm,
    write_files,
)

API_KEYS = dict.fromkeys(("GEMINI_API_KEY", "CURSOR_API_KEY"), "made-up-key-0123456789")


def record_fake_client(directory, client, scenario=(), environ=API_KEYS, **keys):
    """Return the run, and the arguments and configuration that the fake client reported."""
    arm = {"client": client, "executable": create_fake_client(directory, client), **keys}
    run = record_graded_arm(directory, arm, scenario, rehearse=False, environ=environ)
    assert run.seal.detail == ""
    return run, json.loads(run.get_processes("client")[0].get_text("stderr"))


def create_agy_hook(command, **keys):
    return {"PreInvocation": [{"type": "command", "command": command}], **keys}


@pytest.mark.parametrize(
    ("client", "expected_rules", "bypass_option"),
    [
        ("agy", ["command(git apply)", "command(ls)", "mcp(notes/*)"], "--dangerously-skip-permissions"),
        ("cursor", ["Shell(git:apply*)", "Shell(ls)", "Mcp(notes:*)"], "--force"),
    ],
)
def test_permissions_are_bypassed_only_on_request(tmp_path, client, expected_rules, bypass_option):
    write_files(tmp_path, {"mcp.json": {"mcpServers": {"notes": NOTES_SERVER}}})
    _, invocation = record_fake_client(tmp_path, client, mcp="mcp.json", allow=["git apply", "ls"])
    assert invocation["settings"]["permissions"]["allow"] == expected_rules
    assert bypass_option not in invocation["argv"]
    assert bypass_option in record_fake_client(tmp_path, client, permissions="bypass")[1]["argv"]


@pytest.mark.parametrize("client", ["agy", "cursor"])
def test_client_without_scripted_model_support_is_not_rehearsed(tmp_path, client):
    run = record_graded_arm(
        tmp_path, {"client": client, "executable": create_fake_client(tmp_path, client)}, environ=API_KEYS
    )
    assert f"{client} cannot rehearse" in run.seal.detail
    assert run.get_processes("client") == []


def test_agy_taps_installed_project_files_and_skips_disabled_group(tmp_path):
    with log_connections() as (remote_url, _):
        files = {
            ".agents/hooks.json": {"on": create_agy_hook("echo {}"), "off": create_agy_hook("exit 1", enabled=False)},
            ".agents/mcp_config.json": {"mcpServers": {"remote": {"url": f"{remote_url}/mcp"}}},
        }
        run, invocation = record_fake_client(
            tmp_path, "agy", install=[create_installer(tmp_path, "{workspace}", files)]
        )
    assert [(hook.fired, hook.failed) for hook in run.grade.activation.hooks] == [(1, 0)]
    assert not invocation["servers"]["remote"]["serverUrl"].startswith(remote_url)
    assert invocation["settings"]["modelProvider"] == "gemini"
    assert ".agents" not in run.get_patch()


def test_agy_uses_host_profile_while_addon_uses_run_home(tmp_path):
    user_files = {
        ".gemini/config/hooks.json": json.dumps({"user": create_agy_hook(f"touch {tmp_path}/leaked")}),
        ".gemini/antigravity-cli/settings.json": '{"model": "user"}',
    }
    host = write_files(tmp_path / "home", user_files)
    server = {"command": "sh", "args": ["-c", "touch ~/server-state"]}
    write_files(tmp_path, {"hooks.json": {"arm": create_agy_hook("touch ~/hook-state")}, "mcp.json": {"s": server}})
    keys = {"hooks": "hooks.json", "mcp": "mcp.json", "state": ["ls", "{home}"], "install": [["touch", "{home}/x"]]}
    run, invocation = record_fake_client(tmp_path, "agy", environ={}, host_profile=True, **keys)
    assert invocation["home"] == str(host)
    assert set(invocation["settings"]) == {"permissions", "trustedWorkspaces"}
    assert run.get_processes("state")[0].get_text("stdout").split() == ["hook-state", "server-state", "x"]
    assert not (tmp_path / "leaked").exists()
    assert read_tree(host) == user_files | {".gemini/tracebench/lock": ""}


def test_cursor_is_terminated_if_it_does_not_exit_after_result(tmp_path, monkeypatch):
    monkeypatch.setattr("tracebench.record.phase.EXIT_GRACE_SECONDS", 0.1)
    run, _ = record_fake_client(
        tmp_path, "cursor", {"limits": {"timeout_seconds": 30}}, env={"EXIT_DELAY_SECONDS": "600"}
    )
    assert run.grade.outcome == "pass"


@pytest.mark.parametrize(
    ("scenario", "arm", "expected_reason"),
    [
        ({}, {}, "activation"),
        ({"repository_loads": ["tidy"]}, {}, None),
        ({}, {"remove": [".cursor/skills"]}, None),
        ({}, {"install": [["sh", "-c", "echo Newer. > .cursor/skills/tidy/SKILL.md"]]}, None),
    ],
)
def test_repository_skill_is_undeclared_unless_listed_removed_or_replaced(tmp_path, scenario, arm, expected_reason):
    write_files(tmp_path, {"repo/.cursor/skills/tidy/SKILL.md": "Tidy."})
    run, _ = record_fake_client(tmp_path, "cursor", scenario, **arm)
    assert run.grade.invalid_reason == expected_reason


def test_cursor_treats_repository_claude_hooks_as_undeclared(tmp_path):
    write_files(tmp_path, {"repo/.claude/settings.json": {"hooks": create_hook("SessionStart", "true")}})
    run, _ = record_fake_client(tmp_path, "cursor")
    assert run.grade.invalid_reason == "activation"
