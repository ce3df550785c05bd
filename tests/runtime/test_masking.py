"""Secrets are masked in the log and in errors, and other values are not."""

import json
import re
from base64 import b64encode
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.recording import (
    create_claude_arm,
    create_echo_server,
    create_shell_arm,
    create_spec,
    record_arm,
    use_clean_environment,
    write_files,
)
from tracebench.clients.claude.auth import find_credentials
from tracebench.errors import TracebenchError
from tracebench.log.events import Event
from tracebench.record.environment import open_run_environment
from tracebench.record.secrets import collect_secrets
from tracebench.record.worktree import open_work_tree
from tracebench.runtime.masking import DeltaMasker, Masker
from tracebench.suite.bench import Arm


def mask_with_config(text, values, *, from_environ=False, protected_text=""):
    masker = Masker(protected_text)
    masker.add_config_secrets(values, from_environ=from_environ)
    return masker.mask_text(text)


@pytest.mark.parametrize(
    ("name", "value", "part"),
    [
        ("API_KEY", "sk-abc-123", "sk-abc-123"),
        ("DB_PASSWORD", "hunter2", "hunter2"),
        ("Authorization", "Bearer abc.def-1", "abc.def-1"),
        ("Cookie", "theme=dark; sid=0a1b2c3d4e5f6a", "0a1b2c3d4e5f6a"),
        ("ANYTHING", "ghp_0a1B2c3D4e5F6g7H8i9J0k", "0a1B2c3D4e5F6g7H8i9J0k"),
        ("DATABASE", "postgres://app:s3cr%40t@db/x", "s3cr@t"),
        ("PROXY", "http://me:pw@proxy:80", "me:pw@"),
        ("PROXY", "http://me:pw-1@proxy:80", b64encode(b"me:pw-1").decode()),
        ("ENDPOINT", "https://example.com/mcp?api_key=abc-123&v=2", "abc-123"),
        ("PRIVATE_KEY", "-----BEGIN KEY-----\nMIIEvQIBADANBgkq\n-----END KEY-----", "MIIEvQIBADANBgkq"),
        ("SECRET", "/Zm9vYmFy+abc/12", "/Zm9vYmFy+abc/12"),
        ("DB_PASSWORD", "postgres", "DB_PASSWORD=postgres\n"),
    ],
)
def test_secret_is_masked(name, value, part):
    assert part not in mask_with_config(f"it is {part}.", {name: value})


@pytest.mark.parametrize("from_environ", [True, False])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("API_KEY", "test"),
        ("DB_PASSWORD", "password"),
        ("MAX_TOKENS", "100000"),
        ("TOKEN", "12345678"),
        ("AUTH_MODE", "read-only"),
        ("ADDON_MODEL", "claude-sonnet-4-5"),
        ("STAGE", "production"),
        ("KEY", "/tmp/keys/id"),
        ("Accept", "application/json"),
        ("ENDPOINT", "http://localhost:8080/mcp"),
        ("PROJECT", "heron-7-ledger"),
    ],
)
def test_non_secret_value_is_not_masked(name, value, from_environ):
    answer = f"The answer is {value}."
    assert mask_with_config(answer, {name: value}, from_environ=from_environ, protected_text="Heron-7-Ledger") == answer


@given(st.text(min_size=1), st.lists(st.booleans(), max_size=3))
def test_secret_is_masked_at_any_json_escape_depth(text, escapings):
    line = secret = f"key-1{text}X9"
    for ensure_ascii in escapings:
        line = json.dumps(line, ensure_ascii=ensure_ascii)
    line = mask_with_config(line, {"API_KEY": secret})
    for _ in escapings:
        line = json.loads(line)
    assert line == "[masked]"


@pytest.mark.parametrize("key", ["sk-live-0a1B2c3D4e5F6g7H8i9J", "sk-liv-7"])
@given(st.lists(st.integers(1, 25), min_size=1))
def test_secret_streamed_in_fragments_cannot_be_reassembled(key, sizes):
    masker = Masker()
    masker.add_secret("KEY", key)
    delta_masker = DeltaMasker(masker)
    remaining = f'A "key" is {key}, twice: {key}. Not sk-live, nor sk-li'
    stored = []
    sizes = cycle(sizes)
    time = 0
    while remaining:
        size = next(sizes)
        time += 1
        line = json.dumps({"delta": {"text": remaining[:size]}}).encode()
        remaining = remaining[size:]
        stored += delta_masker(Event(time, "client", "stdout", line))
    *fragments, last = stored + delta_masker(Event(time + 1, "client", "stdout", b"{}"))
    assert [event.time for event in (*fragments, last)] == list(range(1, time + 2))
    assert all(event.masked == (b"[masked]" in event.data) for event in fragments)
    text = "".join(json.loads(event.data)["delta"]["text"] for event in fragments)
    masked_key = r"(s|sk)?(\[masked\])+"
    assert re.fullmatch(rf'A "key" is {masked_key}, twice: {masked_key}\. Not sk-live, nor sk-li', text)


def test_buffered_line_is_stored_when_client_exits(tmp_path):
    lines = [json.dumps({"delta": {"text": text}}) + "\n" for text in ("leak-", "1-a and leak")]
    arm = create_shell_arm("cat {bench}/lines", env={"API_KEY": "leak-1-a"})
    run = record_arm(write_files(tmp_path, {"lines": "".join(lines)}), arm)
    texts = [json.loads(event.data)["delta"]["text"] for event in run.select_events("client", "stdout")]
    assert texts == ["[masked]", "[masked] and leak"]


def test_arm_secrets_are_absent_from_run(tmp_path):
    agent = "env | tee text; printf '\\0%s' $LITERAL_KEY > binary; touch $PASSED; echo ${ARGUMENT}"
    arm = create_shell_arm(
        agent,
        env={"LITERAL_KEY": "leak-1-a", "ODD": "leak-6-under-any-name", "OTHER": "${REFERENCED}"},
        pass_env=["PASSED"],
        state=["env"],
    )
    environ = {
        "REFERENCED": "leak-2-b",
        "PASSED": "leak-3-c",
        "ARGUMENT": "leak-4-d",
        "https_proxy": "http://me:leak-5-e@127.0.0.1:9",
    }
    run = record_arm(tmp_path, arm, environ=environ, rehearse=False)
    assert run.termination == ("finished", "")
    assert "leak-" not in run.full_text
    assert run.select_events("harness", "arm")[0].masked
    with open_work_tree(create_spec(tmp_path, arm).repository) as tree:
        tree.apply_patch(run.get_patch().encode())
        assert (tree.root / "binary").read_bytes() == b"\0[masked]"


def test_collect_secrets_finds_every_source_and_skips_missing_files(tmp_path):
    server = {"command": "serve", "env": {"TOKEN": "leak-1-a", "OTHER": "${IN_FILE}"}}
    write_files(tmp_path, {"mcp.json": {"mcpServers": {"server": server}}})
    arm = Arm(
        env={"API_KEY": "leak-2-b", "OTHER": "${IN_ARM}"},
        pass_env=["PASSED"],
        install=[["install", "--token", "leak-3-c"]],
        settings={"nested": {"apiKey": "leak-4-d"}},
        mcp="{bench}/mcp.json",
        hooks="{bench}/missing.json",
    )
    environ = {"IN_FILE": "leak-5-e", "IN_ARM": "leak-6-f", "PASSED": "leak-7-g", "IN_PREPARE": "leak-8-h"}
    environ |= {"HTTPS_PROXY": "http://me:leak-9-i@127.0.0.1:9", "UNUSED": "other-0-j"}
    masker = Masker()
    collect_secrets(arm, environ, masker, placeholders={"bench": str(tmp_path)}, prepare=[["echo", "${IN_PREPARE}"]])
    secrets = [f"leak-{index}-{letter}" for index, letter in enumerate("abcdefghi", 1)]
    assert list(map(masker.mask_text, [*secrets, "other-0-j"])) == [*["[masked]"] * 9, "other-0-j"]


def test_error_messages_are_masked(tmp_path):
    arm = create_shell_arm(
        "true", install=[["sh", "-c", "echo $API_KEY; false", "leak-1-a"]], env={"API_KEY": "leak-1-a"}
    )
    assert "leak-" not in record_arm(tmp_path, arm).full_text
    with (
        use_clean_environment(tmp_path),
        pytest.raises(TracebenchError, match=r"exited 1: \[masked\]") as raised,
        open_run_environment(create_spec(tmp_path, arm)),
    ):
        pass
    assert "leak-" not in str(raised.value)


def test_credential_helper_output_and_server_keys_are_masked(tmp_path):
    servers = {
        "local": create_echo_server(env={"TOKEN": "leak-2-b"}),
        "remote": {"type": "http", "url": "http://127.0.0.1:9/mcp", "headers": {"Authorization": "Bearer leak-3-c"}},
    }
    client = '#!/bin/sh\necho 1.0; env; for word; do [ -f "$word" ] && cat "$word"; done; true'
    files = {"home/.claude/settings.json": {"apiKeyHelper": "echo leak-1-a"}, "mcp.json": {"mcpServers": servers}}
    (write_files(tmp_path, files | {"client": client}) / "client").chmod(0o755)
    scenario = {"validators": [{"name": "env", "command": ["env"]}]}
    run = record_arm(tmp_path, create_claude_arm(executable="./client", mcp="mcp.json"), scenario, rehearse=False)
    for expected in (
        "ANTHROPIC_API_KEY=placeholder-",
        '"TOKEN": "[masked]"',
        '"Authorization": "[masked]"',
        "key-helper",
    ):
        assert expected in run.full_text
    assert "leak-" not in run.full_text
    assert "ANTHROPIC" not in run.get_processes("validator")[0].get_text("stdout")


@pytest.mark.parametrize(
    ("environ", "kind"),
    [
        ({"ANTHROPIC_API_KEY": "k"}, "api-key"),
        ({"CLAUDE_CODE_OAUTH_TOKEN": "k"}, "subscription"),
        ({"ANTHROPIC_AUTH_TOKEN": "k", "ANTHROPIC_BASE_URL": "https://example.com"}, "auth-token via gateway"),
        ({"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_BEARER_TOKEN_BEDROCK": "k"}, "bedrock"),
    ],
)
def test_only_authentication_variables_enter_run(tmp_path, environ, kind):
    credentials = find_credentials(Arm(), {"HOME": str(tmp_path), "ANTHROPIC_MODEL": "other", **environ})
    assert (credentials.kind, credentials.env | credentials.settings, list(credentials.env.values())) == (
        kind,
        environ,
        ["k"],
    )


@pytest.mark.parametrize(
    "argv",
    [
        ["serve", "--api-key", "sk-abc-123"],
        ["serve", "--token=sk-abc-123"],
        ["env", "MY_TOKEN=sk-abc-123", "serve"],
        ["serve", "auth.api_key=sk-abc-123"],
        ["serve", "--authorization=Bearer sk-abc-123"],
        ["sh", "-c", "MY_TOKEN='sk-abc-123' serve"],
        ["sh", "-c", "serve --password 'sk-abc-123'"],
    ],
)
def test_secret_in_argv_is_masked(argv):
    masker = Masker()
    masker.add_argv_secrets([*argv, "--no-auth", "server.py", "--list-keys", "--dry-run", "echo key=blue-heron"])
    assert masker.mask_text("sk-abc-123 server.py --dry-run blue-heron") == "[masked] server.py --dry-run blue-heron"


def test_secrets_in_server_hook_and_installer_arguments_are_masked(tmp_path):
    notes = create_echo_server()
    server_with_key = {"command": "env", "args": ["MY_TOKEN=sk-server-1", notes["command"], *notes["args"]]}
    hook = {"hooks": [{"type": "command", "command": "true --api-key sk-hook-22"}]}
    write_files(
        tmp_path, {"mcp.json": {"mcpServers": {"notes": server_with_key}}, "hooks.json": {"hooks": {"Stop": [hook]}}}
    )
    arm = create_claude_arm(mcp="mcp.json", hooks="hooks.json", install=[["echo", "--token", "sk-install-3"]])
    run = record_arm(tmp_path, arm, bench={"prepare": [["echo", "--token", "sk-prepare-4"]]})
    assert run.get_processes("server") and run.get_processes("hook")
    assert not re.search(r"sk-(server|hook|install|prepare)", run.full_text)
