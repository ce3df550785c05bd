"""The real OpenCode against the scripted model. It takes seconds to start, so most tests share one run."""

import json
import os

import pytest

from tests.model_server.proxies import KEY
from tests.recording import (
    NOTES_SERVER,
    create_echo_server,
    create_installer,
    find_real_client,
    record_graded_arm,
    write_files,
)
from tests.support import create_clean_environment
from tracebench.clients.opencode.driver import DRIVER
from tracebench.drivers.config import find_package_file
from tracebench.errors import ConfigError
from tracebench.model_server.scripted import ScriptedModel
from tracebench.model_server.vault import CredentialVault
from tracebench.suite.bench import Arm
from tracebench.suite.script import Script, Step


def create_opencode_arm(model="anthropic/claude-sonnet-4-6", **keys):
    return {"client": "opencode", "executable": find_real_client("opencode"), "model": model, **keys}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("opencode")
    server = create_echo_server("from-installer ")
    entry = {"type": "local", "command": [server["command"], *server["args"]], "environment": {"SAID": "id=note7"}}
    user_files = {".config/opencode/opencode.jsonc": "// A comment.\n" + json.dumps({"mcp": {"installed": entry}})}
    files = {
        "skill/SKILL.md": "---\nname: skill\ndescription: Helps.\n---\nThe skill's text.\n",
        "repo/AGENTS.md": "The port is from-instructions.\n",
        "mcp.json": {"mcpServers": {"my.notes": NOTES_SERVER}},
    }
    write_files(directory, files)
    steps = [
        {"shell": "touch refused.txt", "calls": [{"tool": "skill", "input": {"name": "skill"}}]},
        {"delegate": "Make a file.", "usage": {"input_tokens": 2_000_000}},
        {"mcp": {"server": "installed", "tool": "say", "capture": {"id": r"id=(\w+)"}}},
        {"mcp": {"server": "my.notes", "tool": "remember", "arguments": {"text": "The billing fact is {id}."}}},
        {"mcp": {"server": "my.notes", "tool": "search", "arguments": {"query": "billing fact"}}},
    ]
    script = {"continuation": steps, "subagent": [{"shell": "mkdir made && cp README.md made/"}, {"text": "Made."}]}
    # The skill tool needs ripgrep, which OpenCode would otherwise download.
    ripgrep = find_package_file("codex_cli_bin", "codex-path/rg")
    arm = create_opencode_arm(
        mcp="mcp.json",
        skills=["skill"],
        allow=["mkdir", "cp"],
        install=[create_installer(directory, "{home}", user_files)],
        env={"PATH": f"{create_clean_environment(directory)['PATH']}{os.pathsep}{ripgrep.parent}"},
    )
    facts = [{"id": text, "match_any": [text]} for text in ("billing fact", "from-instructions")]
    return record_graded_arm(directory, arm, {"expected_facts": facts}, script=script)


def test_servers_of_arm_and_installer_are_tapped_and_deliver(run):
    assert (run.grade.recall, run.grade.invalid_reason) == (0.5, None)  # The context answer omits instruction files.
    assert "The billing fact is note7." in run.continuation.answer
    assert {(server.name, server.connected) for server in run.grade.activation.servers} == {
        ("installed", True),
        ("my.notes", True),
    }
    assert [fact.channel for fact in run.grade.provenance] == ["mcp", "instructions"]


def test_tool_calls_come_from_traffic_and_safe_permissions_apply(run):
    calls = run.continuation.tool_calls
    assert [(call.kind, call.server, bool(call.agent), call.refused) for call in calls] == [
        ("shell", None, False, True),
        ("other", None, False, False),
        ("delegate", None, False, False),
        ("shell", None, True, False),
        ("mcp", "installed", False, False),
        *[("mcp", "my.notes", False, False)] * 2,
    ]
    assert "The skill's text." in calls[1].result
    assert list(run.replay.patch.files) == ["made/README.md"]


def test_tokens_with_subagent_and_compaction_equal_ledger(run):
    assert {response.thread for response in run.get_ledger()} == {"main", "subagent", "side"}
    assert run.get_tokens("parent_tokens") == run.sum_ledger_tokens(threads=["main"])
    assert run.get_tokens("subagent_tokens") == run.sum_ledger_tokens(threads=["subagent"])
    assert run.get_tokens() == run.sum_ledger_tokens()


def test_cost_equals_what_opencode_computes_from_its_own_catalogue(run):
    lines = [json.loads(event.data) for event in run.select_events("client", "stdout")]
    costs = [line["part"]["cost"] for line in lines if line["type"] == "step_finish"]
    calls = [call for call in run.continuation.model_calls if call.thread != "subagent"]
    assert [call.cost_usd for call in calls] == pytest.approx(costs)


def test_killed_run_retains_usage_with_custom_chat_provider(tmp_path):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": "https://models.test/v1"},
        "models": {"m": {}},
    }
    arm = create_opencode_arm("custom/m", permissions="bypass", settings={"provider": {"custom": provider}})
    run = record_graded_arm(tmp_path, arm, script={"continuation": [{"shell": "true"}, {"shell": "kill -9 $PPID"}]})
    assert run.get_processes("client")[0].exit.exit_code == -9
    assert (run.grade.outcome, len(run.get_ledger())) == ("invalid", 2)
    assert run.get_tokens() == run.sum_ledger_tokens()


@pytest.mark.parametrize(
    ("login", "expected_key"),
    [(None, "from-variable"), ({"type": "api", "key": "stored"}, "stored"), ({"type": "oauth", "access": "a"}, None)],
)
def test_login_is_the_one_that_opencode_would_use(tmp_path, login, expected_key):
    write_files(tmp_path, {".local/share/opencode/auth.json": {"openai": login} if login else {}})
    environ = {"HOME": str(tmp_path), "OPENAI_API_KEY": "from-variable", "ANTHROPIC_API_KEY": "other"}
    credentials = DRIVER.find_credentials(Arm(model="openai/gpt-5.5"), environ)
    expected = expected_key and ({"OPENAI_API_KEY": expected_key}, ["api.openai.com"])
    assert (credentials and (credentials.env, credentials.hosts)) == expected


URL = "https://a.test/v1"
USER_CONFIG = ".config/opencode/opencode.jsonc"


@pytest.mark.parametrize(
    ("name", "provider", "environ", "files"),
    [
        ("custom", {"options": {"baseURL": URL, "apiKey": KEY}}, {}, {}),
        ("custom", {"options": {"baseURL": "{env:URL}", "apiKey": "{env:A}"}}, {"URL": URL, "A": KEY}, {}),
        ("custom", {"options": {"baseURL": URL, "apiKey": "{file:~/key}"}}, {}, {"key": f"{KEY}\n"}),
        ("custom", {"options": {"baseURL": URL, "headers": {"api-key": "{env:A}"}}}, {"A": KEY}, {}),
        ("custom", {"api": URL, "env": ["A"]}, {"A": KEY}, {}),
        ("custom", {"api": URL}, {}, {".local/share/opencode/auth.json": {"custom": {"type": "api", "key": KEY}}}),
        ("openai", {"options": {"baseURL": URL, "apiKey": KEY}}, {"OPENAI_API_KEY": "other-payer"}, {}),
        ("openai", {}, {"OPENAI_BASE_URL": URL, "OPENAI_API_KEY": KEY}, {}),
        ("openai", {}, {"OPENAI_API_KEY": KEY}, {USER_CONFIG: {"provider": {"openai": {"options": {"baseURL": URL}}}}}),
    ],
)
def test_gateway_is_only_host_and_its_key_becomes_placeholder(tmp_path, name, provider, environ, files):
    arm = Arm(model=f"{name}/m", settings={"provider": {name: provider}})
    credentials = DRIVER.find_credentials(arm, {"HOME": str(write_files(tmp_path, files)), **environ})
    assert (credentials.hosts, credentials.exposure) == ([URL], "placeholder")
    assert list(CredentialVault(credentials).replacements) == [KEY]


@pytest.mark.parametrize("model", ["custom/m", "anthropic/claude-sonnet-4-6"])
def test_key_reaches_gateway_and_not_the_run(tmp_path, model):
    script = Script(continuation=[Step(shell="env | rev"), Step(text="Done.")])
    with ScriptedModel(DRIVER.dialect, lambda event: None, key=KEY, script=script) as gateway:
        options = {"baseURL": f"{gateway.url}/v1", "apiKey": "{env:CUSTOM_KEY}"}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"m": {}}}
        settings = {"provider": {"custom": provider}}
        arm = create_opencode_arm(model, permissions="bypass", settings=settings, pass_env=["CUSTOM_KEY"])
        environ = {"CUSTOM_KEY": KEY, "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": f"{gateway.url}/v1"}
        run = record_graded_arm(tmp_path, arm, rehearse=False, environ=environ)
    assert [call.status for call in run.continuation.model_calls] == [200, 200]
    assert "CUSTOM_KEY=sk-placeholder-"[::-1] in run.full_text
    assert KEY[::-1] not in run.full_text


def test_continuation_resumes_its_session_and_cannot_use_setup_session(tmp_path):
    scenario = {
        "setup_messages": [{"prompt": "The code word is heron-fact."}],
        "continuation_messages": [{"prompt": "One."}, {"prompt": "Two."}],
    }
    steps = [{"text": "First."}, {"shell": "grep -aoh 'heron-[a-z]*' ~/.local/share/opencode/opencode.db*"}]
    arm = create_opencode_arm(permissions="bypass")
    run = record_graded_arm(tmp_path, arm, scenario, script={"continuation": steps})
    assert "First." in [part.text for part in run.continuation.model_calls[-1].parts]
    is_sandboxed = run.replay.stamp.sandbox == "bubblewrap"
    assert ("heron-fact" in run.continuation.tool_calls[0].result) != is_sandboxed
    assert run.grade.invalid_reason == (None if is_sandboxed else "contamination")


def test_key_of_provider_with_unknown_host_enters_run_only_without_proxy(tmp_path):
    write_files(tmp_path, {".local/share/opencode/auth.json": {"other": {"type": "api", "key": KEY}}})

    def get_exposure(**keys):
        return DRIVER.find_credentials(Arm(model="other/large", **keys), {"HOME": str(tmp_path)}).exposure

    with pytest.raises(ConfigError, match='model_hosts: the host of provider "other" is unknown'):
        get_exposure()
    assert (get_exposure(model_hosts=[URL]), get_exposure(record_model=False)) == ("placeholder", "masked")
