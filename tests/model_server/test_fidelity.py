"""Each real client sends the same requests through the proxy as it sends to its provider without one."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.recording import find_real_client, write_files
from tests.support import ROOT

KEY = "sk-made-up-7Hq2Lm9Xw4Zt"
NAMESPACE_COMMAND = ["unshare", "--map-root-user", "--net", "--mount"]
ENVIRON = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
CHATGPT_LOGIN = {"auth_mode": "chatgpt", "tokens": {"access_token": KEY, "account_id": "a", "refresh_token": "unused"}}
# Ids, checksums of ids, times, and the run's directory.
VARIABLE_TEXT = re.compile(
    r"[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{24,}|cch=\w+|Key: \S+==|\b1\d{9}[\d.]*|tracebench-run-[\w-]{8}"
    r"|ses_\w{26}"
)


def normalize_requests(requests):
    """Return the model requests among `requests` as sorted text. Account requests race with the client's exit."""
    texts = []
    for request in requests:
        body = json.loads(request["body"] or "{}")
        if "client_metadata" in body:  # Codex writes this table in random order.
            body["client_metadata"] = sorted(body["client_metadata"].items())
        if body or "Upgrade: websocket" in request["headers"]:
            texts.append(VARIABLE_TEXT.sub("_", json.dumps(request | {"body": body})))
    return sorted(texts)


@pytest.mark.parametrize(
    ("client", "model", "environ"),
    [
        ("claude", "claude-sonnet-4-5", {"ANTHROPIC_API_KEY": KEY}),
        ("codex", "gpt-5.5", {"CODEX_API_KEY": KEY}),
        ("codex", "gpt-5.5", {}),
        ("gemini", "gemini-3.1-pro-preview", {"GEMINI_API_KEY": KEY}),
        ("opencode", "anthropic/claude-sonnet-4-6", {"ANTHROPIC_API_KEY": KEY}),
    ],
    ids=["claude", "codex", "codex-chatgpt", "gemini", "opencode"],
)
def test_requests_through_proxy_equal_direct_ones(tmp_path, client, model, environ):
    if not shutil.which("unshare") or subprocess.run([*NAMESPACE_COMMAND, "true"]).returncode:
        pytest.skip("network and mount namespaces are unavailable")
    write_files(tmp_path, {"home/.codex/auth.json": CHATGPT_LOGIN})
    arm = {"client": client, "executable": find_real_client(client), "model": model}
    command = [sys.executable, "-m", "tests.model_server.provider_hosts", tmp_path, *map(json.dumps, (arm, environ))]
    subprocess.run([*NAMESPACE_COMMAND, *command], cwd=ROOT, env=ENVIRON, check=True)
    direct, proxied = map(normalize_requests, json.loads((tmp_path / "requests.json").read_text()))
    assert any(KEY in request for request in proxied)
    assert any("What do you know?" in request for request in proxied)
    assert [request.split(",") for request in proxied] == [request.split(",") for request in direct]
