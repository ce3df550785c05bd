"""The real Codex against the scripted model."""

import pytest

from tests.clients.support import log_connections, write_executable
from tests.recording import (
    NOTES_SERVER,
    create_hook,
    create_injecting_hook,
    create_installer,
    find_real_client,
    record_graded_arm,
    write_files,
)
from tracebench.clients.codex.driver import DRIVER
from tracebench.errors import ConfigError
from tracebench.model_server.scripted import ScriptedModel
from tracebench.suite.bench import Arm

REMEMBER_STEPS = [{"mcp": {"tool": "remember", "arguments": {"text": "The billing port number is a known fact."}}}]
SEARCH_STEPS = [{"mcp": {"tool": "search", "arguments": {"query": "billing port number"}}}]


def create_codex_arm(**keys):
    return {"client": "codex", "executable": find_real_client("codex"), "model": "gpt-5.5", **keys}


@pytest.mark.parametrize("model", ["gpt-5.5", "gpt-6.2-sol"], ids=["function tools", "code mode"])
def test_shell_mcp_and_subagent_steps_run_and_all_tokens_are_counted(tmp_path, model):
    write_files(tmp_path, {"mcp.json": {"mcpServers": {"my-notes": NOTES_SERVER | {"type": "stdio"}}}})
    script = {
        "continuation": [
            {"delegate": "Make a file."},
            REMEMBER_STEPS[0] | {"usage": {"input_tokens": 2_000_000, "output_tokens": 9}},  # Causes a compaction.
            *SEARCH_STEPS,
        ],
        "subagent": [{"shell": "touch made.txt"}, {"text": "Made."}],
    }
    run = record_graded_arm(tmp_path, create_codex_arm(model=model, mcp="mcp.json"), script=script)
    assert run.grade.outcome == "pass"
    assert "made.txt" in run.get_patch()
    assert run.grade.metrics["continuation"].token_source == "provider"
    assert b'"transport":"websocket"' in run.select_events("model", "request.start")[-1].data
    assert any(b'"type":"compaction"' in event.data for event in run.select_events("model", "response"))
    assert run.get_tokens("parent_tokens") == run.sum_ledger_tokens(threads=["main"])
    assert run.get_tokens("subagent_tokens") == run.sum_ledger_tokens(threads=["subagent"])
    assert run.get_tokens() == run.sum_ledger_tokens()


def test_killed_run_retains_usage(tmp_path):
    script = {"continuation": [{"shell": "true"}, {"shell": "kill -9 $PPID"}]}
    run = record_graded_arm(tmp_path, create_codex_arm(permissions="bypass"), script=script)
    assert run.get_processes("client")[0].exit.exit_code == -9
    assert (run.grade.outcome, len(run.get_ledger())) == ("invalid", 2)
    assert run.get_tokens() == run.sum_ledger_tokens()


def test_sandbox_confines_all_but_allowed_commands_and_shell_has_no_key(tmp_path):
    commands = ["touch ../top.txt {home}/outside/refused", "mkdir {home}/outside/allowed", "env > env.txt"]
    write_files(tmp_path, {"repo/sub/file": ""})
    script = {"continuation": [{"shell": command} for command in commands]}
    install = [create_installer(tmp_path, "{home}", {"outside/existing": ""})]
    arm = create_codex_arm(allow=["mkdir"], install=install, state=["ls", "{home}/outside"])
    run = record_graded_arm(tmp_path, arm, {"cwd": "sub"}, script=script)
    assert run.get_processes("state")[0].get_text("stdout").split() == ["allowed", "existing"]
    assert "b/top.txt" in run.get_patch()
    assert "+PATH=" in run.get_patch()
    assert "API_KEY" not in run.get_patch()


def test_bypass_disables_sandbox(tmp_path):
    script = {"continuation": [{"shell": f"touch {tmp_path}/made"}]}
    record_graded_arm(tmp_path, create_codex_arm(permissions="bypass"), script=script, bench={"sandbox": "off"})
    assert (tmp_path / "made").exists()


def test_installed_hooks_and_servers_are_tapped_in_every_scope(tmp_path):
    def create_toml(scope):
        server_command = f"test $ARM_VARIABLE && exec {' '.join([NOTES_SERVER['command'], *NOTES_SERVER['args']])}"
        return (
            f'[[hooks.SessionStart]]\nhooks = [{{type = "command", command = "echo {scope}-toml"}}]\n'
            f'[mcp_servers.{scope}]\ncommand = "sh"\nargs = ["-c", "{server_command}"]\n'
        )

    def create_files(scope):
        hooks = {"hooks": create_injecting_hook("UserPromptSubmit", f"{scope}-json")}
        return {".codex/config.toml": create_toml(scope), ".codex/hooks.json": hooks}

    write_files(tmp_path, {"skill/SKILL.md": "---\nname: skill\ndescription: Helps.\n---\n"})
    install = [
        create_installer(tmp_path, "{home}", create_files("user")),
        create_installer(tmp_path, "{workspace}", create_files("project")),
    ]
    run = record_graded_arm(tmp_path, create_codex_arm(install=install, skills=["skill"], env={"ARM_VARIABLE": "1"}))
    assert set(run.continuation.answer.split()) == {"user-toml", "user-json", "project-toml", "project-json"}
    assert {server.name: server.connected for server in run.grade.activation.servers} == {"user": True, "project": True}
    assert run.get_patch() == ""
    assert run.wiring.skills == ["skill"]
    assert any(b"skill: Helps." in event.data for event in run if event.source == "transcript")


def test_plugin_is_tapped_in_a_copy(tmp_path):
    files = {
        ".codex-plugin/plugin.json": {"name": "mine", "version": "1.0.0"},
        "hooks/hooks.json": {"hooks": create_hook("SessionStart", 'cat "${PLUGIN_ROOT}/note.txt"')},
        ".mcp.json": {"mcpServers": {"notes": NOTES_SERVER}},
        "note.txt": "from-the-plugin",
    }
    original_files = {path: path.read_bytes() for path in write_files(tmp_path / "plugin", files).rglob("*.json")}
    # By default Codex downloads its plugin catalog, which would connect to this proxy.
    with log_connections() as (proxy_url, connections):
        wrapper = f'HTTPS_PROXY={proxy_url} ALL_PROXY={proxy_url} exec {find_real_client("codex")} "$@"'
        arm = create_codex_arm(
            plugins=["plugin"], executable=write_executable(tmp_path / "codex", wrapper), record_model=False
        )
        run = record_graded_arm(tmp_path, arm, script={"continuation": [*REMEMBER_STEPS, *SEARCH_STEPS]})
    assert connections == []
    assert run.grade.outcome == "pass"
    assert "from-the-plugin" in run.continuation.answer
    assert run.wiring.plugins == ["mine"]
    assert {path: path.read_bytes() for path in original_files} == original_files


WRONG_TRUST_SCRIPT = """printf '[hooks.state."%s:session_start:0:0"]\\ntrusted_hash = "sha256:0"\\n' "$0" >> "$1\""""
OUTDATED_TRUST_INSTALLER = ["sh", "-c", WRONG_TRUST_SCRIPT, "{home}/.codex/hooks.json", "{home}/.codex/config.toml"]


@pytest.mark.parametrize(
    ("files", "keys", "expected_problem"),
    [
        ({"a.json": create_hook("SessionStart", "exit 1")}, {"hooks": "a.json"}, "SessionStart failed every time"),
        ({"a.json": {"mcpServers": {"dead": {"command": "false"}}}}, {"mcp": "a.json"}, "dead did not connect"),
        ({"repo/.codex/hooks.json": {"hooks": create_hook("SessionStart", "true")}}, {}, "the arm does not declare"),
        (
            {"a.json": create_hook("SessionStart", "true")},
            {"hooks": "a.json", "install": [OUTDATED_TRUST_INSTALLER], "require_hooks": ["SessionStart"]},
            "SessionStart never fired",
        ),
    ],
    ids=["crashing hook", "failed server", "undeclared hook", "untrusted hook"],
)
def test_inactive_addon_invalidates_run(tmp_path, files, keys, expected_problem):
    run = record_graded_arm(write_files(tmp_path, files), create_codex_arm(**keys))
    assert run.grade.invalid_reason == "activation", run.grade.explanation
    assert expected_problem in run.grade.explanation


@pytest.mark.parametrize("native_memory", [True, False])
def test_native_memory_is_read_only_if_enabled(tmp_path, native_memory):
    install = [create_installer(tmp_path, "{home}", {".codex/memories/memory_summary.md": "v1\nA planted fact.\n"})]
    run = record_graded_arm(tmp_path, create_codex_arm(install=install, native_memory=native_memory))
    assert run.grade.recall == native_memory


def test_live_run_uses_gateway_with_stored_key_and_aborts_on_revoked_key(tmp_path):
    with ScriptedModel(DRIVER.dialect, lambda event: None, key="made-up-gateway-key") as gateway:
        environ = {"OPENAI_BASE_URL": f"{gateway.url}/v1"}
        write_files(tmp_path, {"home/.codex/auth.json": {"OPENAI_API_KEY": gateway.key}})
        run = record_graded_arm(tmp_path, create_codex_arm(), rehearse=False, environ=environ)
        revoked_run = record_graded_arm(
            tmp_path, create_codex_arm(), rehearse=False, environ=environ | {"OPENAI_API_KEY": "a-revoked-key"}
        )
    assert (run.continuation.completed, run.grade.stamp.authentication) == (True, "gateway")
    assert (revoked_run.seal.ending, "401" in revoked_run.seal.detail) == ("infrastructure", True)


def test_custom_provider_receives_only_its_env_key():
    arm = Arm(settings={"model_provider": "custom", "model_providers": {"custom": {"env_key": "CUSTOM_KEY"}}})
    assert DRIVER.find_credentials(arm, {"CUSTOM_KEY": "custom", "OPENAI_API_KEY": "other"}).env == {
        "CUSTOM_KEY": "custom"
    }
    with pytest.raises(ConfigError, match="CUSTOM_KEY"):
        DRIVER.find_credentials(arm, {"OPENAI_API_KEY": "other"})


def test_invalid_setting_is_named_in_error(tmp_path):
    run = record_graded_arm(tmp_path, create_codex_arm(settings={"model_reasoning_summary": 5}))
    assert run.grade.invalid_reason == "infrastructure"
    assert "model_reasoning_summary" in run.grade.detail


def test_hook_listing_failure_aborts_before_first_turn(tmp_path):
    write_files(tmp_path, {"hooks.json": create_hook("SessionStart", "true")})
    executable = write_executable(tmp_path / "old", "echo unknown command $1")
    run = record_graded_arm(tmp_path, create_codex_arm(hooks="hooks.json", executable=executable))
    assert "did not list its hooks: unknown command app-server" in run.seal.detail
    assert run.get_processes("client") == []


def test_timeout_during_provider_retry_is_infrastructure_error(tmp_path):
    line = '{"type":"error","message":"Reconnecting... 1/5"}'
    executable = write_executable(tmp_path / "codex", f"[ $1 = exec ] || exit 0\necho '{line}'; sleep 60")
    run = record_graded_arm(tmp_path, create_codex_arm(executable=executable), {"limits": {"timeout_seconds": 1}})
    assert "still failing" in run.grade.detail


@pytest.mark.parametrize("args", [["--profile", "work"], ["--profile=work"], ["-pwork"]])
def test_profile_that_the_run_lacks_is_an_error(tmp_path, args):
    run = record_graded_arm(tmp_path, create_codex_arm(args=args))
    assert "--profile work has no effect" in run.seal.detail
    assert not run.get_processes("client")


def test_profile_that_an_installer_writes_is_used(tmp_path):
    install = [create_installer(tmp_path, "{home}", {".codex/work.config.toml": 'developer_instructions = "A fact."'})]
    run = record_graded_arm(tmp_path, create_codex_arm(args=["-p", "work"], install=install))
    assert any("A fact." in part.text for part in run.continuation.model_calls[-1].parts)


@pytest.mark.parametrize("model", ["gpt-5.5", "gpt-6.2-sol"], ids=["result and notification", "message"])
def test_fact_that_a_subagent_guessed_was_not_delivered(tmp_path, model):
    script = {"continuation": [{"delegate": "Guess."}, {"text": "quenby"}], "subagent": [{"text": "quenby"}]}
    scenario = {"expected_facts": [{"id": "a", "match_any": ["quenby"]}]}
    (provenance,) = record_graded_arm(tmp_path, create_codex_arm(model=model), scenario, script=script).grade.provenance
    assert (provenance.found, provenance.delivered) == (True, False)
