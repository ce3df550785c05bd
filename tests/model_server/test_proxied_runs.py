"""Whole runs through the proxy: callers, the credential, budgets, failures, and the death of the recorder."""

import json
import sys
from base64 import b64encode

import pytest
import trustme

from tests.model_server.proxies import KEY, create_server_context, list_exchanges, serve_connections
from tests.recording import (
    create_claude_arm,
    create_echo_server,
    create_hook,
    create_plan,
    create_shell_arm,
    find_real_client,
    is_alive,
    record_arm,
    record_graded_arm,
    write_files,
)
from tests.support import wait_until
from tracebench.clients.claude.dialect import ClaudeDialect
from tracebench.log.records import Stamp
from tracebench.model_server.scripted import ScriptedModel
from tracebench.suite.script import Script, Step

# Sends one request, whose model is its first argument, and prints the status.
CALL_SOURCE = """
import json, os, sys, urllib.error, urllib.request
body = {"model": sys.argv[1], "messages": [{"role": "user", "content": "Hi."}]}
url = os.environ.get("ANTHROPIC_BASE_URL", "https://api.anthropic.com") + "/v1/messages"
request = urllib.request.Request(url, json.dumps(body).encode(), {"x-api-key": os.environ["ANTHROPIC_API_KEY"]})
try:
    print(urllib.request.urlopen(request).status)
except urllib.error.HTTPError as error:
    print(error.status)
"""
# An add-on that is a proxy: it saves the key that it receives, and forwards each request to the provider.
FRONT_PROXY_SOURCE = """
import http.server, os, sys, urllib.request
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        open("seen", "w").write(self.headers["x-api-key"])
        body = self.rfile.read(int(self.headers["content-length"]))
        url = (sys.argv[2:] or ["https://api.anthropic.com"])[0] + self.path
        reply = urllib.request.urlopen(urllib.request.Request(url, body, {"x-api-key": self.headers["x-api-key"]}))
        self.send_response(200), self.send_header("content-type", reply.headers["content-type"])
        self.end_headers(), self.wfile.write(reply.read())
server = http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
os.fork() or server.serve_forever()
"""
CALL = f"{sys.executable} -I -S {{bench}}/call.py"
USAGE = {"input_tokens": 900, "output_tokens": 100}
PRICES = {"priced": {"input": 1000, "output": 1000}}  # $1 for `USAGE`.


@pytest.fixture(autouse=True)
def _write_programs(tmp_path):
    write_files(tmp_path, {"call.py": CALL_SOURCE, "front.py": FRONT_PROXY_SOURCE})


def record_observed_arm(directory, arm, scenario=(), **options):
    """Return a run of `arm`, and its exchanges other than GET requests."""
    run = record_graded_arm(directory, arm, scenario, **options)
    return run, [exchange for exchange in list_exchanges(run) if exchange.start.method != "GET" or exchange.request]


def test_each_request_names_its_caller_and_no_process_has_the_key(tmp_path):
    call = CALL.format(bench=tmp_path)
    dump = "env; env | base64 | tr -d '\\n'; cat $HOME/../private/*.json"
    detached_call = f"(setsid sh -c 'sleep 0.1; {call} daemon; touch $TMPDIR/done' >/dev/null 2>&1 &)"
    hooks = create_hook("SessionStart", f"({dump}) >&2; {call} hook") | create_hook("UserPromptSubmit", detached_call)
    wait = "until [ -e $TMPDIR/done ]; do sleep 0.05; done"
    write_files(tmp_path, {"tool.sh": f"{dump}; {call} tool; {wait}"})
    arm = create_claude_arm(
        settings={"hooks": hooks, "env": {"COPY": "${ANTHROPIC_API_KEY}"}},
        env={"ALIAS": "${ANTHROPIC_API_KEY}"},
        install=[["sh", "-c", f"{call} install"]],
        allow=["sh"],
    )
    script = Script(continuation=[Step(shell=f"sh {tmp_path}/tool.sh"), Step(text="Done.")])
    with ScriptedModel(ClaudeDialect(), lambda event: None, key=KEY, script=script) as gateway:
        environ = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": gateway.url}
        run, exchanges = record_observed_arm(tmp_path, arm, rehearse=False, environ=environ, bench={"sandbox": "off"})
    assert {exchange.end.status for exchange in exchanges} == {200}
    callers = [(exchange.start.caller, exchange.start.caller_name.partition("#")[0]) for exchange in exchanges]
    assert sorted((role, name.partition(":")[0][:7]) for role, name in callers) == [
        ("client", ""), ("client", ""), ("hook", "Session"), ("hook", "UserPro"), ("install", ""), ("tool", ""),
    ]  # fmt: skip
    assert run.get_last_record(Stamp).credential_exposure == "placeholder"
    assert "ALIAS=sk-placeholder-" in run.full_text
    assert "COPY=sk-placeholder-" in run.full_text
    base64_forms = [b64encode(bytes(offset) + KEY.encode())[4:-4].decode() for offset in range(3)]
    for form in (KEY, KEY.encode().hex(), *base64_forms):
        assert form not in run.full_text


@pytest.mark.parametrize("client", ["claude", "codex", "gemini"])
def test_server_reaches_provider_with_its_own_key(tmp_path, client):
    server = create_echo_server()
    script = f'ANTHROPIC_API_KEY=own {CALL} own-model >&2; exec "$@"'
    config = {"command": "sh", "args": ["-c", script, "sh", server["command"], *server["args"]]}
    write_files(tmp_path, {"mcp.json": {"mcpServers": {"memory": config}}})
    arm = {"client": client, "executable": find_real_client(client), "mcp": "mcp.json"}
    _, exchanges = record_observed_arm(tmp_path, arm)
    assert {(exchange.start.caller, exchange.start.caller_name, exchange.end.status) for exchange in exchanges} == {
        ("server", "memory", 200),
        ("client", "", 200),
    }


def test_key_enters_masked_without_proxy(tmp_path):
    arm = create_shell_arm("env", pass_env=["ANTHROPIC_API_KEY"], record_model=False)
    run = record_arm(tmp_path, arm, rehearse=False, environ={"ANTHROPIC_API_KEY": KEY})
    assert "ANTHROPIC_API_KEY=[masked]" in run.full_text
    assert run.get_last_record(Stamp).credential_exposure == "masked"
    assert not run.select_events("model", "recording")


def test_addon_proxy_gets_placeholder_and_is_recorded_once(tmp_path):
    with serve_connections(lambda connection: None) as port:
        pass
    arm = create_shell_arm(
        f"{CALL} m; cat seen",
        env={"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{port}"},
        install=[[sys.executable, "{bench}/front.py", str(port)]],
    )
    run, exchanges = record_observed_arm(tmp_path, arm)
    assert run.continuation.answer.startswith("200\nplaceholder-")
    assert [(exchange.start.caller, exchange.start.url) for exchange in exchanges] == [
        ("install", "https://api.anthropic.com/v1/messages")
    ]


def test_addon_proxy_reaches_users_gateway_with_login_from_settings_file(tmp_path):
    with serve_connections(lambda connection: None) as port:
        pass
    variables = {"ANTHROPIC_BASE_URL": "${ADDON_URL}", "ANTHROPIC_API_KEY": "${WORK_KEY}"}
    files = {"settings.json": {"env": variables, "hooks": create_hook("SessionStart", "env | rev >&2")}}
    write_files(tmp_path, files)
    install = [[sys.executable, "{bench}/front.py", str(port), "${ANTHROPIC_BASE_URL}"]]
    arm = create_claude_arm(settings="settings.json", install=install)
    with ScriptedModel(ClaudeDialect(), lambda event: None, key=KEY) as gateway:
        environ = {"ANTHROPIC_API_KEY": KEY, "WORK_KEY": KEY, "ANTHROPIC_BASE_URL": gateway.url}
        environ["ADDON_URL"] = f"http://127.0.0.1:{port}"
        run, exchanges = record_observed_arm(tmp_path, arm, rehearse=False, environ=environ)
    assert {(exchange.start.caller, exchange.end.status) for exchange in exchanges} == {("install", 200)}
    assert run.continuation.completed
    assert "ANTHROPIC_API_KEY=sk-placeholder-"[::-1] in run.full_text
    assert KEY[::-1] not in run.full_text


def test_gateway_in_servers_environment_is_recorded(tmp_path):
    server = create_echo_server()
    script = f'{CALL} own-model >&2; exec "$@"'
    env = {"ANTHROPIC_BASE_URL": "https://gateway.test", "ANTHROPIC_API_KEY": "own"}
    config = {"command": "sh", "args": ["-c", script, "sh", server["command"], *server["args"]], "env": env}
    write_files(tmp_path, {"mcp.json": {"mcpServers": {"memory": config}}})
    run, exchanges = record_observed_arm(tmp_path, create_claude_arm(mcp="mcp.json"))
    assert ("server", "https://gateway.test/v1/messages") in [(item.start.caller, item.start.url) for item in exchanges]
    assert run.continuation.addon_tokens.total > 0


@pytest.mark.parametrize(
    ("model", "limits", "options", "expected_count", "expected_reason"),
    [
        ("priced", {"max_budget_usd": 1.5}, {}, 2, "limit"),
        ("priced", {}, {"budget_usd": 2.5}, 3, "interrupted"),
        ("unpriced", {}, {"budget_tokens": 1001}, 2, "interrupted"),
        ("unpriced", {}, {"budget_usd": 9}, 1, "infrastructure"),
    ],
)
def test_proxy_refuses_first_request_past_budget(tmp_path, model, limits, options, expected_count, expected_reason):
    arm = create_shell_arm(f"for i in 1 2 3 4 5; do {CALL} {model}; done", prices=PRICES)
    script = {"continuation": [{"text": "More.", "usage": USAGE}] * 5}
    run, exchanges = record_observed_arm(tmp_path, arm, {"limits": limits}, script=script, **options)
    assert (len(run.get_ledger()), run.seal.ending) == (expected_count, expected_reason)
    assert (exchanges[expected_count].end.status, exchanges[expected_count].end.forwarded) == (400, False)
    assert run.seal.fatal == (expected_reason == "infrastructure")


def test_token_budget_stops_codex_on_its_websocket(tmp_path):
    arm = {"client": "codex", "executable": find_real_client("codex")}
    script = {"continuation": [{"shell": "true", "usage": USAGE}] * 5}
    run, exchanges = record_observed_arm(tmp_path, arm, script=script, budget_tokens=1500)
    assert (len(run.get_ledger()), run.termination) == (2, ("interrupted", "the batch's budget ran out"))
    assert (exchanges[-1].start.transport, exchanges[-1].end.forwarded) == ("websocket", False)


def test_batch_stops_at_first_run_whose_client_rejects_the_ca(runner):
    create_plan(runner.directory, create_shell_arm(f"SSL_CERT_FILE=/dev/null {CALL} m"))
    result = runner("run", "--rehearse", "-n", 3, exit_code=1)
    assert "rejected the proxy's certificate for api.anthropic.com" in " ".join(result.output.split())
    assert "record_model = false" in " ".join(result.output.split())
    assert len(runner.json("runs")) == 1


def test_untrusted_upstream_certificate_is_fatal(tmp_path):
    tls_context = create_server_context(trustme.CA(), "127.0.0.1")
    with serve_connections(lambda connection: tls_context.wrap_socket(connection, server_side=True)) as port:
        env = {"ANTHROPIC_BASE_URL": f"https://127.0.0.1:{port}", "ANTHROPIC_API_KEY": KEY}
        run = record_arm(tmp_path, create_shell_arm(f"{CALL} m", env=env), rehearse=False)
    assert run.seal.fatal
    assert f"the certificate of 127.0.0.1:{port} is not trusted" in run.seal.detail


def test_invalid_model_host_is_named(tmp_path):
    run = record_arm(tmp_path, create_shell_arm("true", model_hosts=["ftp://models"]))
    assert run.seal.detail.startswith('model_hosts: the model URL "ftp://models" is invalid')


def test_processes_end_when_recorder_is_killed(cli):
    pid_file = cli.directory / "pid"
    arm = create_shell_arm(f"sleep 100 & echo $! > {pid_file}.new; mv {pid_file}.new {pid_file}; wait")
    create_plan(cli.directory, arm | {"record_model": False}, bench={"sandbox": "off"})
    with cli.start("run", "--rehearse", "-n", 1) as recorder:
        wait_until(pid_file.exists)
        recorder.kill()
    wait_until(lambda: not is_alive(json.loads(pid_file.read_text())), timeout_seconds=30)
