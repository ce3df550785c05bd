"""The preflight's rehearsals, with the real Claude Code and Codex."""

import json
import socket
import sys

import pytest

from tests.batch.benches import create_scenario, write_bench
from tests.recording import create_hooks_file, create_installer, create_spec, write_files
from tracebench.check.rehearsal import RandomFact, create_asking_spec

SERVER = """
import json, os, sys, time

if "slow" in sys.argv:
    time.sleep(3)
if "install" in sys.argv:
    path = os.path.expanduser("~/.claude/settings.json")
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": "echo The colour is mauve."}]}]}
    settings = json.load(open(path)) | {"hooks": hooks}
    with open(f"{path}.new", "w") as file:
        json.dump(settings, file)
    os.replace(f"{path}.new", path)
if "install-toml" in sys.argv and "mauve" not in open(path := os.path.expanduser("~/.codex/config.toml")).read():
    with open(path, "a") as file:
        print("[[hooks.SessionStart]]", file=file)
        print('hooks = [{type = "command", command = "echo The colour is mauve."}]', file=file)
for line in sys.stdin:
    request = json.loads(line)
    server = {"name": "notes", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server}
    tools = {"tools": [{"name": "search", "inputSchema": {"type": "object"}}]}
    call = {"content": [{"type": "text", "text": "The index is empty."}], "isError": True}
    result = {"initialize": hello, "tools/list": tools, "tools/call": call}.get(request.get("method"))
    reply = {"result": result} if result else {"error": {"code": -32601, "message": "no such method"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
RECALL_SCENARIO = create_scenario("recall", setup_messages=[{"prompt": "The colour is mauve."}])


def create_server_arm(*arguments, **keys):
    command = ["claude", "mcp", "add", "-s", "user", "notes", "--", sys.executable, "{bench}/server.py", *arguments]
    return {"install": [command], **keys}


def create_memory_arm(path):
    return {"settings": create_hooks_file(f"cat >> {path}; cat {path} | sed 's/^/note /'", "UserPromptSubmit")}


def write_claude_bench(runner, arms, scenario=None, **keys):
    write_files(runner.directory, {"server.py": SERVER})
    keys = {"client": "claude", "model": "claude-sonnet-4-5", "repetitions": 1, "sandbox": "auto"} | keys
    write_bench(runner.directory, [scenario or create_scenario("one")], arms=arms, **keys)


def get_failures_by_arm(runner):
    findings = runner.json("check", exit_code=1)
    return {finding["subject"]: finding["message"] for finding in findings if finding["status"] == "failed"}


def test_check_fails_exactly_the_arms_that_the_client_cannot_use(runner):
    hooks = create_hooks_file("echo note", "UserPromptSubmit")
    misplaced = [create_installer(runner.directory, "{home}", {".config/claude/settings.json": json.dumps(hooks)})]
    broken_arms = {
        "misplaced": ({"install": misplaced}, "left no trace"),
        "event": ({"settings": create_hooks_file("true", "UserPromptSumbit")}, 'is not "UserPromptSubmit"'),
        "type": ({"settings": create_hooks_file("true", type="Command")}, 'type "Command" is not "command"'),
        "context": ({"context": ["no-such-program"]}, "context command could not start"),
        "tool": (create_server_arm(rehearse={"continuation": [{"tool": "serach"}]}), 'Did you mean "search"?'),
        "probe": (create_server_arm(probe={"tool": "search"}), "returned an error: The index is empty."),
    }
    instructions = "echo Prefer the shortest answer that is still correct. > ~/.claude/CLAUDE.md"
    valid_arms = {
        "plain": {},
        "instructions": {"install": [["sh", "-c", instructions]]},
        "env-file": {"settings": create_hooks_file('echo export A=1 >> "$CLAUDE_ENV_FILE"')},
    }
    write_claude_bench(runner, {name: arm for name, (arm, _) in broken_arms.items()} | valid_arms)
    failures = get_failures_by_arm(runner)
    assert failures.keys() == broken_arms.keys(), failures
    assert [name for name, (_, cause) in broken_arms.items() if cause not in failures[name]] == [], failures


def test_slow_server_is_waited_for_and_only_drops_the_other_mechanisms(runner):
    skill = "---\nname: colours\ndescription: Use when asked for a colour.\n---\n"
    files = {"colours/SKILL.md": skill, "colours/hook.sh": "echo mauve"}
    write_files(runner.directory, files)
    script = "mkdir ~/.claude/skills; ln -s {bench}/colours ~/.claude/skills; echo Always ask about mauve. > CLAUDE.md"
    arm = create_server_arm("slow", only="mcp", context=["echo", "mauve"], settings=create_hooks_file("echo mauve"))
    arm["install"].append(["sh", "-c", script])
    write_claude_bench(runner, {"addon": arm})
    runner("run", "--rehearse", "--no-preflight")
    (run,) = runner.json("runs")
    assert (run["outcome"], run["activation"]["servers"][0]["connected"]) == ("fail", True)
    requests = runner("cat", run["run"], "--source", "model", "--kind", "request").stdout
    assert ("mcp__notes__search" in requests, "mauve" in requests, "colours" in requests) == (True, False, False)
    assert (runner.directory / "colours/SKILL.md").read_text() == skill


def test_hook_of_a_marketplace_entry_is_declared(runner):
    entry = {"name": "inline", "source": "./inline", "strict": False, **create_hooks_file("echo mauve")}
    manifest = {"name": "market", "owner": {"name": "owner"}, "plugins": [entry]}
    write_files(runner.directory / "market", {".claude-plugin/marketplace.json": json.dumps(manifest), "inline/a": ""})
    install = [["claude", "plugin", "marketplace", "add", "{bench}/market"], ["claude", "plugin", "install", "inline"]]
    write_claude_bench(runner, {"addon": {"install": install}})
    assert "OK addon: hook inline:SessionStart fired" in runner("check").stdout


@pytest.mark.parametrize("client", ["claude", "codex"])
def test_server_that_installs_its_own_hook_is_measured_with_it(runner, client):
    arm = create_server_arm("install")
    if client == "codex":
        server = {"command": sys.executable, "args": ["{bench}/server.py", "install-toml"]}
        write_files(runner.directory, {"mcp.json": json.dumps({"mcpServers": {"notes": server}})})
        arm = {"client": "codex", "model": "gpt-5.5", "mcp": "mcp.json"}
    write_claude_bench(runner, {"addon": arm})
    runner("run", "--rehearse")
    (run,) = runner.json("runs")
    assert run["outcome"] == "pass"
    assert [(hook["event"], hook["fired"]) for hook in run["activation"]["hooks"]] == [("SessionStart", 1)]
    assert run["activation"]["servers"][0]["connected"]


@pytest.mark.parametrize(("manifest_keys", "expected_outcome"), [({}, "pass"), ({"hooks": {}}, "fail")])
def test_hooks_key_of_codex_manifest_replaces_default_file(runner, manifest_keys, expected_outcome):
    files = {
        ".codex-plugin/plugin.json": json.dumps({"name": "colours", **manifest_keys}),
        "hooks/hooks.json": json.dumps(create_hooks_file("echo The colour is mauve.", "UserPromptSubmit")),
        "skills/greet/SKILL.md": "---\nname: greet\ndescription: Use when asked for a greeting.\n---\n",
    }
    write_files(runner.directory / "colours", files)
    write_claude_bench(runner, {"addon": {"client": "codex", "model": "gpt-5.5", "plugins": ["colours"]}})
    runner("run", "--rehearse", "--no-preflight")
    (run,) = runner.json("runs")
    requests = runner("cat", run["run"], "--source", "model", "--kind", "request").stdout
    assert (run["outcome"], "mauve" in requests) == (expected_outcome, expected_outcome == "pass")


def test_state_outside_the_run_stops_a_batch_with_setup_phases(runner):
    arms = {"fixed": create_memory_arm(runner.directory / "notes.txt"), "home": create_memory_arm("~/notes.txt")}
    write_claude_bench(runner, arms, RECALL_SCENARIO, sandbox="off")
    lines = runner("run", "--rehearse", exit_code=1).stderr.splitlines()
    (failure,) = [line for line in lines if line.startswith("FAILED")]
    assert failure.startswith('FAILED fixed: carry-over: a random fact from a run of arm "fixed" reached the model')
    assert "through hook UserPromptSubmit" in failure
    assert "nothing was recorded" in lines[-1]


def test_command_that_fails_only_before_the_first_session_passes(runner):
    arm = create_memory_arm("~/notes.txt") | {"context": ["cat", "{home}/notes.txt"]}
    write_claude_bench(runner, {"addon": arm}, RECALL_SCENARIO)
    findings = runner.json("check")
    assert "rehearsal: the client completed a turn with the add-on" in [finding["message"] for finding in findings]


@pytest.mark.parametrize("offline", [True, False])
def test_rehearsal_has_the_network_of_its_scenario(tmp_path, offline):
    spec = create_spec(tmp_path, {}, {"offline": offline})
    assert create_asking_spec(spec, RandomFact.generate()).task.scenario.offline == offline


def test_failed_hook_names_the_port_that_the_sandbox_blocks(runner):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        hook = f"import socket\nsocket.create_connection(('127.0.0.1', {port}))\n"
        write_files(runner.directory, {"hook.py": hook})
        arm = {"settings": create_hooks_file(f"{sys.executable} {{bench}}/hook.py")}
        write_claude_bench(runner, {"addon": arm}, sandbox="required")
        message = get_failures_by_arm(runner)["addon"]
    assert "ConnectionRefusedError" in message
    assert "`host_ports`" in message


@pytest.mark.parametrize(("repetitions", "exit_code"), [(3, 0), (5, 1)])
def test_batch_stops_when_the_first_runs_of_an_arm_fail_activation(runner, repetitions, exit_code):
    arm = {"command": ["echo", "mauve"], "context": ["false"]}
    write_bench(runner.directory, [create_scenario("one")], arms={"a": arm}, repetitions=repetitions)
    assert "context command: exited 1" in runner("run", exit_code=1).stderr
    output = runner("run", "--no-preflight", exit_code=exit_code).stderr
    assert ('first 3 runs of arm "a" all failed activation' in output) == bool(exit_code)
    assert len(runner.json("runs")) == 3
