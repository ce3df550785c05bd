"""The generic client: any command as the agent."""

import sys
from pathlib import Path

import pytest

from tests.recording import (
    record_graded_arm,
)
from tracebench.clients.generic.driver import DRIVER
from tracebench.errors import ConfigError
from tracebench.model_server.dialect import Dialect
from tracebench.model_server.hosts import Origin
from tracebench.model_server.scripted import ScriptedModel
from tracebench.model_server.vault import CredentialVault
from tracebench.suite.bench import Arm
from tracebench.suite.script import Script, Step

CHAT_AGENT = [sys.executable, "-I", "-S", str(Path(__file__).with_name("chat_agent.py")), "{model}", "{prompt}"]
PROMPT = "This is a fact. {model} $(id)"


@pytest.mark.parametrize(
    ("keys", "expected_answer"),
    [
        ({"command": ["cat"]}, PROMPT),
        ({"command": ["echo"], "args": ["{prompt}"]}, PROMPT),
        ({"command": ["sh", "-c", 'cat; echo "$0"', "{prompt}"]}, PROMPT),
        ({"command": {"command": ["cat"], "stdin": "{model}: {prompt}!"}, "model": "m"}, f"m: {PROMPT}!"),
        ({"command": {"command": ["cat"], "stdin": "First. "}}, f"First. {PROMPT}"),
        ({"command": ["./agent"], "install": [["ln", "-s", "/bin/cat", "agent"]]}, PROMPT),
        ({"command": ["{home}/cat"], "install": [["ln", "-s", "/bin/cat", "{home}/cat"]]}, PROMPT),
    ],
)
def test_prompt_is_passed_exactly_once(tmp_path, keys, expected_answer):
    run = record_graded_arm(tmp_path, {"client": "generic", **keys}, {"continuation_prompt": PROMPT}, rehearse=False)
    assert run.seal.detail == ""
    assert (run.continuation.answer.rstrip(), run.grade.outcome) == (expected_answer, "pass")


def test_rehearsal_has_tokens_cost_and_tool_calls_from_traffic(tmp_path):
    arm = {"client": "generic", "command": CHAT_AGENT, "model": "m", "context": {"command": ["echo", "A fact."]}}
    prices = {"m": {"input": 2, "cache_write": 0, "cache_read": 0, "output": 10}}
    script = {"continuation": [{"shell": "echo one"}]}
    run = record_graded_arm(tmp_path, arm, script=script, bench={"prices": prices})
    assert (run.grade.outcome, run.continuation.answer) == ("pass", "A fact.\n")
    assert [(call.name, call.input, call.result) for call in run.continuation.tool_calls] == [
        ("bash", {"command": "echo one"}, "one")
    ]
    input_tokens, _, _, output_tokens = run.sum_ledger_tokens()
    assert run.get_tokens() == run.get_tokens("parent_tokens") == [input_tokens, 0, 0, output_tokens]
    assert run.continuation.cost_usd == pytest.approx((2 * input_tokens + 10 * output_tokens) / 1e6)


def test_live_run_reaches_gateway_with_key_that_agent_cannot_read(tmp_path):
    key = "made-up-key-0123456789"
    script = Script(continuation=[Step(shell="echo $OPENAI_API_KEY | rev"), Step(text="A fact.")])
    with ScriptedModel(Dialect(), lambda event: None, key=key, script=script) as gateway:
        arm = {"client": "generic", "command": CHAT_AGENT, "model": "m", "pass_env": ["OPENAI_API_KEY"]}
        arm["env"] = {"OPENAI_BASE_URL": f"{gateway.url}/v1"}
        run = record_graded_arm(tmp_path, arm, environ={"OPENAI_API_KEY": key}, rehearse=False)
    assert run.grade.outcome == "pass"
    assert run.continuation.tool_calls[0].result[::-1].startswith("placeholder-")
    assert run.continuation.all_model_tokens.total > 0
    assert run.continuation.cost_usd is None


@pytest.mark.parametrize(("status", "expected_reason"), [(429, "infrastructure"), (400, "timeout")])
def test_timeout_during_silent_provider_failure_is_infrastructure_error(tmp_path, status, expected_reason):
    arm = {"client": "generic", "command": ["sh", "-c", '"$@"; sleep 600', "sh", *CHAT_AGENT], "model": "m"}
    scenario = {"limits": {"timeout_seconds": 3}}
    run = record_graded_arm(tmp_path, arm, scenario, script={"continuation": [{"error": status}]})
    assert run.grade.invalid_reason == expected_reason


def test_each_key_is_sent_only_to_its_own_provider():
    keys = {"OPENAI_API_KEY": "openai-secret", "ANTHROPIC_API_KEY": "anthropic-secret"}
    credentials = DRIVER.find_credentials(Arm(pass_env=list(keys)), keys | {"GEMINI_API_KEY": "not-passed"})
    assert credentials.env == keys
    vault = CredentialVault(credentials)
    placeholders = " ".join(vault.run_credentials.env.values()).encode()
    header = vault.insert_secrets(Origin.from_url("api.openai.com"), b"authorization", placeholders)
    assert (b"openai-secret" in header, b"anthropic-secret" in header) == (True, False)


def test_failed_command_has_no_answer(tmp_path):
    run = record_graded_arm(tmp_path, {"client": "generic", "command": ["sh", "-c", "echo fact; exit 3"]})
    assert (run.grade.outcome, run.continuation.answer) == ("invalid", None)


def test_missing_or_unknown_command_is_named():
    assert str(DRIVER.validate_arm(Arm())[0]).startswith("command: the generic client requires this key")
    with pytest.raises(ConfigError, match='command: "no-such-agent"'):
        DRIVER.find_executable(Arm(command=["no-such-agent"]))
