import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.recording import is_alive
from tests.support import ROOT, create_clean_environment, get_node_program
from tracebench.check.probe import probe_server
from tracebench.drivers.instrumentation import Endpoint
from tracebench.log.records import ProbeHeader
from tracebench.log.store import Store
from tracebench.suite.bench import McpRequest

SDK_SERVER = [sys.executable, str(Path(__file__).with_name("sdk_server.py"))]
NOTES = [sys.executable, str(ROOT / "examples" / "notes" / "notes.py"), "serve"]
SECRET = "made-up-5ecret-Value"

# An older server, which exits on server/discover. It lists each of its arguments as a tool, one per page.
LEGACY_SERVER = """
import json, sys
print("a banner that is not JSON", flush=True)
for request in map(json.loads, sys.stdin):
    if request["method"] == "initialize":
        info = {"name": "strict", "version": "1"}
        result = {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}}, "serverInfo": info}
    elif request["method"] == "tools/list":
        page = int((request.get("params") or {}).get("cursor") or 1)
        result = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in sys.argv[page : page + 1]]}
        result |= {"nextCursor": str(page + 1)} if sys.argv[page + 1 :] else {}
    elif "id" in request:
        sys.exit("unknown method " + request["method"])
    else:
        continue
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@pytest.fixture
def run_probe(tmp_path):
    def probe_endpoint(argv=(), tool=None, arguments=None, *, url=None, headers=None, env=None, **options):
        server = Endpoint(name="it", argv=list(map(str, argv)), url=url, headers=headers or {}, env=env or {})
        call = tool and McpRequest(tool=tool, arguments=arguments or {})
        return probe_server(server, call, env=create_clean_environment(tmp_path), cwd=tmp_path, **options)

    return probe_endpoint


@contextmanager
def start_http_server(tmp_path, argv):
    """Start the server `argv` and yield its URL. It receives its port in $PORT and as its last argument."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    env = create_clean_environment(tmp_path) | {"PORT": str(port)}
    with subprocess.Popen([*argv, str(port)], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as connection:
                    if connection.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            server.kill()


def read_stored_bytes(store):
    return b"".join(event.data for chain in store.list_chains(ProbeHeader) for event in store.read_events(chain.id))


def test_probe_command_with_reference_memory_server(cli, tmp_path):
    graph = tmp_path / "graph.jsonl"
    entity = '{"type": "entity", "name": "%s", "entityType": "%s", "observations": []}\n'
    graph.write_text(entity % ("wren", "bird") + entity % ("oak", "tree") + entity % ("rook", "bird"))
    call = "--tool", "search_nodes", "--arguments", '{"query": "bird"}', "-n", 3
    probe = cli.json("probe", *call, "--", get_node_program("mcp-server-memory"), env={"MEMORY_FILE_PATH": str(graph)})
    assert (probe["problem"], probe["handshake"], probe["protocol_version"]) == (None, "initialize", "2025-11-25")
    assert {"search_nodes", "create_entities"} < set(probe["tools"])
    assert (probe["results"], probe["ids"], probe["documents"]) == (2, ["wren", "rook"], None)
    assert probe["query_ms"] == sorted(probe["repeated_calls_ms"])[1]
    assert all(probe[key] > 0 for key in ("startup_ms", "handshake_ms", "list_tools_ms", "first_call_ms"))
    assert cli.json("probe", "--show", probe["id"][:6]) == probe
    assert "wren; rook" in cli("probe", "--show", probe["id"]).stdout
    cli("verify")


def test_reference_everything_server_on_each_transport(run_probe, tmp_path):
    program = get_node_program("mcp-server-everything")
    with start_http_server(tmp_path, [program, "streamableHttp"]) as url:
        remote = run_probe(url=url, tool="echo", arguments={"message": "hello"})
    with start_http_server(tmp_path, [program, "sse"]) as url:
        older = run_probe(url=url.replace("/mcp", "/sse"), tool="echo", arguments={"message": "hello"})
    local = run_probe([program, "stdio"], "echo", {"message": "hello"})
    assert [(probe.problem, probe.result) for probe in (remote, older, local)] == [(None, "Echo: hello")] * 3
    assert (remote.startup_ms, remote.tools) == (None, local.tools)


def test_discover_handshake_and_slow_first_call(run_probe):
    probe = run_probe(SDK_SERVER, "search", repeats=2, document_pattern="DOC o")
    assert (probe.problem, probe.handshake, probe.protocol_version) == (None, "server/discover", "2026-07-28")
    assert (probe.results, probe.ids, probe.documents) == (2, ["7", "b"], 1)
    assert (probe.first_call_ms >= 200, len(probe.repeated_calls_ms), probe.handshake_ms > 0) == (True, 2, True)


def test_both_handshakes_over_http_never_store_auth_header(run_probe, tmp_path):
    with start_http_server(tmp_path, SDK_SERVER) as url, Store(tmp_path / "log.db", create=True) as store:
        for handshake, method in ("discover", "server/discover"), ("initialize", "initialize"):
            headers = {"Authorization": f"Bearer {SECRET}"}
            probe = run_probe(url=url, tool="whoami", headers=headers, handshake=handshake, store=store)
            assert (probe.problem, probe.handshake, probe.result) == (None, method, "[masked]")
        assert SECRET.encode() not in read_stored_bytes(store)


@pytest.mark.parametrize(
    "source", [{"env": {"API_TOKEN": SECRET}}, {"argv": ["--api-key", SECRET]}, {"argv": [f"--token={SECRET}"]}]
)
def test_credential_printed_by_server_is_masked(run_probe, tmp_path, source):
    argv = ["sh", "-c", 'echo "refused $API_TOKEN $*" >&2; exit 1', "sh", *source.get("argv", [])]
    with Store(tmp_path / "log.db", create=True) as store:
        assert "[masked]" in run_probe(argv, env=source.get("env"), store=store).problem
        assert SECRET.encode() not in read_stored_bytes(store)


def test_legacy_server_is_restarted_and_all_tool_pages_are_read(run_probe):
    probe = run_probe([sys.executable, "-c", LEGACY_SERVER, "one", "two", "three"])
    assert (probe.problem, probe.protocol_version, probe.tools) == (None, "2024-11-05", ["one", "two", "three"])
    assert probe.handshake_ms is None  # The only handshake includes the startup time.


@pytest.mark.parametrize(
    ("argv", "options", "problem"),
    [
        (["no-such-server"], {}, "the server could not start: no-such-server: No such file or directory"),
        (["sh", "-c", "echo no index >&2; exit 3"], {}, "the server exited 3: no index"),
        (["true"], {}, "the handshake failed"),
        (["sh", "-c", f"cat >{os.devnull}"], {"timeout": 0.3}, "the handshake timed out after 0.3 s"),
        ([sys.executable, "-c", LEGACY_SERVER], {}, "the server lists no tools"),
        (
            [sys.executable, "-c", LEGACY_SERVER, "one"],
            {"tool": "one"},
            "the server exited 1: unknown method tools/call",
        ),
        (NOTES, {"tool": "serch"}, 'the server has no tool "serch". Did you mean "search"?'),
        (NOTES, {"tool": "search"}, '"search" returned an error: Call remember with'),
        (NOTES, {"handshake": "discover"}, "the server does not support server/discover"),
    ],
)
def test_server_failure_is_reported_with_cause(run_probe, argv, options, problem):
    probe = run_probe(argv, **options)
    assert probe.problem.startswith(problem)
    assert probe.first_call_ms is None


def test_arm_server_is_probed_in_fresh_home_with_arm_call(cli):
    bench = "--bench", ROOT / "examples" / "notes" / "bench.toml"
    probe = cli.json("probe", *bench, "--arm", "mcp")
    assert (probe["server"], probe["tools"], probe["result"]) == ("notes", ["remember", "search"], "No notes match.")
    cli("probe", *bench, "--arm", "mcp", "--tool", "remember", "--arguments", '{"text": "Owls hunt small mice."}')
    assert not os.listdir(cli.env["HOME"])
    assert "has no MCP server" in cli("probe", *bench, "--arm", "hooks", exit_code=2).stderr


def test_connection_refused_exits_1(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        output = cli("probe", "--url", f"http://127.0.0.1:{unused.getsockname()[1]}/mcp", exit_code=1).stdout
    assert "FAIL" in output
    assert "refused" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give one of"),
        (["--tool", "a", "--arguments", "[1]", "--", "true"], "expected a JSON object"),
        (["--header", "a: b", "--", "true"], "--header needs --url"),
    ],
)
def test_invalid_usage_exits_2(cli, arguments, message):
    assert message in cli("probe", *arguments, exit_code=2).stderr


def test_detached_child_of_server_is_terminated(run_probe, tmp_path):
    detached = "import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(60)"
    starts = '"$1" -c "$0" > pid 2>&1 <&- & until [ -s pid ]; do sleep 0.01; done; exec "$@"'
    assert run_probe(["sh", "-c", starts, detached, *NOTES], handshake="initialize").problem is None
    assert not is_alive((tmp_path / "pid").read_text())
