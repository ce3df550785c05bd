"""The live tier against llama.cpp's server with a real model. Only `make test-llama GGUF=PATH` runs it.

The server logs how many tokens it evaluated for each request, independently of the usage in its responses.
"""

import os
import re
import socket
import subprocess
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.clients.generic.test_driver import CHAT_AGENT
from tests.recording import find_real_client, record_graded_arm, write_files
from tests.support import wait_until

pytestmark = pytest.mark.timeout(900)

KEY = "made-up-key-0123456789"
SYSTEM_PROMPT = "Answer briefly."
SCENARIO = {"continuation_messages": [{"prompt": "What is the capital of France?"}, {"prompt": "And of Italy?"}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Yield the URL and the log file of a server that requires `KEY`."""
    model_path = os.environ.get("GGUF", "")
    if not os.path.isfile(model_path):
        pytest.exit(f'GGUF is "{model_path}", expected the path of a model: make test-llama GGUF=PATH', 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    log_path = tmp_path_factory.mktemp("llama") / "server.log"
    argv = [os.environ["LLAMA_SERVER"], "--model", model_path, "--alias", "local", "--host", "127.0.0.1"]
    argv += ["--port", str(port), "--api-key", KEY, "--ctx-size", "32768", "--parallel", "1", "--jinja", "--temp", "0"]
    # A small model may never end its answer, so end it at its first full stop or line break.
    argv += ["--reverse-prompt", ".", "--reverse-prompt", "\n", "--threads", "1"]

    def is_ready():
        assert process.poll() is None, log_path.read_text()
        with suppress(OSError), build_opener(ProxyHandler({})).open(f"{url}/health"):
            return True
        return False

    with log_path.open("wb") as log, subprocess.Popen(argv, stdout=log, stderr=log) as process:
        try:
            wait_until(is_ready, 120)
            yield url, log_path
        finally:
            process.terminate()


def create_arm(client, url):
    """Return an arm of `client` with few tools and a short system prompt, so that a small model answers quickly."""
    match client:
        case "claude":
            env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY}
            return {"model": "local", "env": env, "args": ["--tools", "", "--system-prompt", SYSTEM_PROMPT]}
        case "codex":
            env = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": KEY}
            return {"model": "local", "env": env, "settings": {"model_instructions_file": "{bench}/instructions.md"}}
        case "opencode":
            options = {"baseURL": f"{url}/v1", "apiKey": KEY}
            provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"local": {}}}
            agent = {"build": {"prompt": SYSTEM_PROMPT, "permission": {"*": "deny"}}}
            return {"model": "llama/local", "settings": {"provider": {"llama": provider}, "agent": agent}}
        case _:
            env = {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": KEY}
            return {"model": "local", "env": env, "command": CHAT_AGENT}


@pytest.mark.parametrize("client", ["claude", "codex", "opencode", "generic"])
def test_tokens_equal_server_counts(tmp_path, server, client):
    url, log_path = server
    write_files(tmp_path, {"instructions.md": SYSTEM_PROMPT})
    arm = {"client": client, **create_arm(client, url)}
    if client != "generic":
        arm["executable"] = find_real_client(client)
    log_offset = log_path.stat().st_size
    run = record_graded_arm(tmp_path, arm, SCENARIO, rehearse=False)
    assert run.grade.outcome in ("pass", "fail"), run.grade.detail

    log = log_path.read_bytes()[log_offset:].decode()
    evaluated_counts = [int(count) for count in re.findall(r"prompt eval time =.*?/ *(\d+) tokens", log)]
    generated_counts = [int(count) for count in re.findall(r"(?<!prompt) eval time =.*?/ *(\d+) tokens", log)]
    # The context at the end of a request has its whole prompt and all but the last generated token.
    context_counts = [int(count) + 1 for count in re.findall(r"stop processing: n_tokens = (\d+)", log)]
    input_tokens, _, cache_read_tokens, output_tokens = run.get_tokens()
    assert run.grade.metrics["continuation"].model_requests == len(evaluated_counts) >= 2
    assert (input_tokens, output_tokens) == (sum(evaluated_counts), sum(generated_counts))
    assert cache_read_tokens == sum(context_counts) - input_tokens - output_tokens > 0
    assert run.continuation.cost_usd is None
