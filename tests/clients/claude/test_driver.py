"""The real Claude Code against the scripted model."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from unittest import mock

import pytest

from tests.check.test_probe import SDK_SERVER, start_http_server
from tests.recording import (
    RecordedRun,
    commit_files,
    create_claude_arm,
    create_echo_server,
    create_hooks_file,
    record_arm,
    record_graded_arm,
    run_git,
    snapshot_files,
    write_files,
)
from tracebench.clients.claude.driver import DRIVER
from tracebench.log.records import Instrumentation, PhaseEnd, Stamp, decode_records
from tracebench.log.store import Store
from tracebench.log.writer import ChainWriter
from tracebench.model_server.scripted import ScriptedModel
from tracebench.record.model_endpoint import REHEARSAL_KEY
from tracebench.suite.bench import Arm
from tracebench.suite.script import Script, Step

TOKEN_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
SECRET = 'k3y-"quoted"-Zq81mXv0Lp'

INSTALLER = """
import json, os, pathlib, subprocess
config = json.loads(pathlib.Path(__file__).with_name("install.json").read_text())
for name, content in config["files"].items():
    path = pathlib.Path(name).expanduser()
    path.parent.mkdir(exist_ok=True)
    old = json.loads(path.read_text()) if path.exists() else {}
    for event, groups in old.get("hooks", {}).items():
        content["hooks"][event] += groups
    path.write_text(json.dumps(content))
for arguments in config["commands"]:
    subprocess.run(["claude", *arguments], check=True)
"""


def create_plugin_files(directory, name):
    return {
        f"{directory}/.claude-plugin/plugin.json": {
            "name": name,
            **create_hooks_file(f"echo {name}-inline-hook", "UserPromptSubmit"),
        },
        f"{directory}/hooks/hooks.json": create_hooks_file('cat "${CLAUDE_PLUGIN_ROOT}/note.txt"'),
        f"{directory}/note.txt": f"{name}-file-hook",
        f"{directory}/.mcp.json": {"mcpServers": {"echo": create_echo_server(f"{name}-server")}},
        f"{directory}/skills/tidy/SKILL.md": "---\nname: tidy\ndescription: Tidies.\n---\nTidy up.",
    }


def get_init_event(run):
    lines = (json.loads(event.data) for event in run.select_events("client", "stdout"))
    return next(line for line in lines if line.get("subtype") == "init")


SERVER_NAMES = ["user", "project", "local", "direct", "plugin:given:echo", "plugin:installed:echo"]


@pytest.fixture(scope="module")
def installed_run(tmp_path_factory):
    """A run with configuration in every location that Claude Code reads, and more in the user's home and TMPDIR."""
    directory = tmp_path_factory.mktemp("installed")
    repository = {
        "CLAUDE.md": "repository-rule",
        ".claude/settings.json": create_hooks_file("echo repository-hook"),
        "a": "a\n",
    }
    commit_files(directory / "repo", repository)
    local = create_echo_server("local-server")
    files = {
        "~/.claude/settings.json": create_hooks_file("echo user-hook"),
        "~/.claude.json": {"mcpServers": {"user": create_echo_server("user-server")}},
        ".claude/settings.json": create_hooks_file("echo project-hook"),
        ".claude/settings.local.json": create_hooks_file("echo", args=["local-hook"]),
        ".mcp.json": {"mcpServers": {"project": create_echo_server("project-server")}},
    }
    commands = [
        ["mcp", "add", "local", "--", local["command"], *local["args"]],
        ["plugin", "marketplace", "add", str(directory / "market")],
        ["plugin", "install", "installed@market"],
    ]
    market = {"name": "market", "owner": {"name": "test"}, "plugins": [{"name": "installed", "source": "./installed"}]}
    write_files(
        directory,
        {
            "install.py": INSTALLER,
            "install.json": {"files": files, "commands": commands},
            "hooks.json": create_hooks_file("echo direct-hook-{scenario}"),
            "mcp.json": {"mcpServers": {"direct": create_echo_server("direct-server")}},
            "skills/own/SKILL.md": "---\nname: own\ndescription: Own.\nhooks:\n  Stop:\n    - hooks: []\n---\nOwn.",
            "market/.claude-plugin/marketplace.json": market,
            **create_plugin_files("market/installed", "installed"),
            **create_plugin_files("given", "given"),
            "home/.claude/CLAUDE.md": "foreign-home-rule",
            "home/.claude/settings.json": create_hooks_file("echo foreign-home-hook"),
            "home/.claude.json": {"mcpServers": {"foreign-home": create_echo_server()}},
            "tmp/CLAUDE.md": "foreign-parent-rule",
            "tmp/.claude/rules/rule.md": "foreign-parent-rule",
            "tmp/.claude/settings.json": create_hooks_file("echo foreign-parent-hook"),
            "tmp/.claude/skills/foreign-skill/SKILL.md": "---\nname: foreign-skill\ndescription: No.\n---\nNo.",
            "tmp/.claude/agents/foreign-agent.md": "---\nname: foreign-agent\ndescription: No.\n---\nNo.",
            "tmp/.mcp.json": {"mcpServers": {"foreign-parent": create_echo_server()}},
        },
    )
    before = {name: snapshot_files(directory / name) for name in ("repo", "market", "given", "home")}
    arm = create_claude_arm(
        install=[[sys.executable, "{bench}/install.py"]],
        hooks="hooks.json",
        mcp="mcp.json",
        plugins=["given"],
        skills=["skills/own"],
        settings={"outputStyle": "Explanatory"},
        allow=["git"],
    )
    steps = [{"mcp": {"server": name, "tool": "say"}} for name in SERVER_NAMES]
    run = record_arm(directory, arm, script={"continuation": [{"shell": "git status --short"}, *steps]})
    assert run.termination == ("finished", "")
    run.unchanged = before == {name: snapshot_files(directory / name) for name in before}
    return run


HOOK_SOURCES = ["user", "project", "local", "direct", "repository", "given-file", "given-inline", "installed-file"]


@pytest.mark.parametrize("source", [*HOOK_SOURCES, "installed-inline"])
def test_hook_from_every_source_is_tapped_once_and_reaches_model(installed_run, source):
    assert (
        len([hook for hook in installed_run.get_processes("hook") if f"{source}-hook" in hook.get_text("stdout")]) == 1
    )
    assert f"{source}-hook" in installed_run.parse_trajectory().answer


@pytest.mark.parametrize("name", SERVER_NAMES)
def test_server_from_every_source_is_tapped_and_allowed(installed_run, name):
    (connection,) = [entry for entry in installed_run.get_processes("server") if entry.start.name == name]
    expected_text = f"{name.removeprefix('plugin:').removesuffix(':echo')}-server"
    assert expected_text in connection.get_text("stdout")
    assert expected_text in installed_run.parse_trajectory().answer


def test_instrumentation_record_matches_client_init_event(installed_run):
    wiring = installed_run.get_last_record(Instrumentation)
    init = get_init_event(installed_run)
    assert sorted(entry.name for entry in wiring.servers) == sorted(entry["name"] for entry in init["mcp_servers"])
    assert sorted(wiring.plugins) == sorted(entry["name"] for entry in init["plugins"] if entry["path"] != "builtin")
    assert sorted(wiring.skills) == ["given:tidy", "installed:tidy", "own"]
    assert set(wiring.skills) <= set(init["skills"])
    assert [hook.command for hook in wiring.hooks if not hook.declared] == ["echo repository-hook"]
    assert [hook.name for hook in wiring.hooks if not hook.tapped] == ["own:Stop"]
    assert init["output_style"] == "Explanatory"


def test_only_repository_instructions_are_loaded(installed_run):
    assert "repository-rule" in installed_run.full_text
    assert "foreign" not in b"".join(event.data for event in installed_run if event.kind != "start").decode()


def test_taps_appear_in_no_patch_and_modify_no_user_file(installed_run):
    assert "project-hook" in installed_run.get_patch("install")
    assert "tap.pyc" not in installed_run.get_patch("install")
    assert installed_run.get_patch() == ""
    assert installed_run.unchanged


def test_stamp_is_complete(installed_run):
    stamp = installed_run.get_last_record(Stamp)
    assert stamp.client_version == get_init_event(installed_run)["claude_code_version"]
    assert (stamp.model, stamp.authentication, stamp.permissions) == ("claude-sonnet-4-5", "rehearsal", "safe")
    assert stamp.limits["timeout_seconds"] == 900
    assert sorted(stamp.servers) == sorted(SERVER_NAMES)
    assert stamp.tap_overhead_ms.keys() == {"hook", "mcp"}
    assert installed_run.get_last_record(PhaseEnd).addon_peak_memory_bytes > 1 << 20


def create_subagent_steps(delay):
    call = {"tool": "Agent", "input": {"description": "look", "prompt": "Look.", "run_in_background": True}}
    return [{"calls": [call]}, {"text": "Waiting.", **delay}, {"text": "It reported."}]


@pytest.fixture(scope="module")
def multi_turn_run(tmp_path_factory):
    """Two phases of several turns, in which the agent edits, commits, delegates and prints its environment."""
    directory = tmp_path_factory.mktemp("multi_turn_run")
    commit_files(directory / "repo", {"old.txt": "old\n", ".gitignore": "*.log\n"})
    write_files(directory, {"hooks.json": create_hooks_file("env"), "private.txt": "the user's"})
    writes = [("{workspace}/new.txt", "new"), (str(directory / "outside.txt"), "no"), ("{home}/outside.txt", "no")]
    commit_command = (
        "touch staged committed forced.log && git add committed && git commit -qm Done && git add -f staged forced.log"
    )
    script = {
        # The subagent ends after the first result in one turn, and before it in the next.
        "setup": [*create_subagent_steps({}), *create_subagent_steps({"delay_seconds": 0.8}), {"text": "Third."}],
        "subagent": [{"text": "Looked.", "delay_seconds": 0.3}],
        "continuation": [
            *({"calls": [{"tool": "Write", "input": {"file_path": path, "content": text}}]} for path, text in writes),
            {"calls": [{"tool": "Read", "input": {"file_path": str(directory / "private.txt")}}]},
            {"shell": commit_command},
            {"shell": "python3 -c 'print(1)'"},
            {"shell": "env"},
            {"calls": [{"tool": "Bash", "input": {"command": "sleep 600", "run_in_background": True}}]},
            {"text": "Edited."},
        ],
    }
    scenario = {
        "setup_messages": [{"prompt": prompt} for prompt in ("One.", "Two.", "Three.")],
        "continuation_messages": [{"prompt": "Edit."}, {"prompt": "Tell."}],
        "allow": ["git", "touch"],
    }
    arm = create_claude_arm(
        hooks="hooks.json", allow=["env", "sleep"], env={"ADDON": "${GIVEN}"}, context=["echo", "on {prompt}"]
    )
    env = {
        "GIVEN": SECRET,
        "ANTHROPIC_API_KEY": "real-key-1234",
        "HTTPS_PROXY": "http://127.0.0.1:9",
        "FOREIGN": "foreign",
    }
    with (  # Otherwise the client waits for its `sleep` until the phase's timeout.
        mock.patch("tracebench.record.phase.EXIT_GRACE_SECONDS", 1),
        mock.patch.object(DRIVER, "create_pending_work_detector", return_value=lambda line: False),
    ):
        run = record_arm(directory, arm, scenario, script=script, environ=env)
    assert run.parse_trajectory().completed
    assert run.termination == ("finished", "")
    run.directory = directory
    return run


@pytest.mark.parametrize("name", ["setup", "continuation"])
def test_phase_tokens_equal_ledger(multi_turn_run, name):
    tokens = multi_turn_run.parse_trajectory(name).all_model_tokens
    ledger = multi_turn_run.get_ledger(name)
    assert [getattr(tokens, key) for key in TOKEN_FIELDS] == [
        sum(getattr(response, key) for response in ledger) for key in TOKEN_FIELDS
    ]


def test_subagent_tokens_are_separate_from_parent_tokens(multi_turn_run):
    assert multi_turn_run.grade.metrics["setup"].token_source == "provider"
    for metric, thread in (("parent_tokens", "main"), ("subagent_tokens", "subagent")):
        assert multi_turn_run.get_tokens(metric, "setup") == multi_turn_run.sum_ledger_tokens("setup", [thread])


def test_stable_conversation_reads_whole_previous_prompt_from_cache(multi_turn_run):
    for previous, response in pairwise(multi_turn_run.get_ledger()):
        assert (
            response.cache_read_input_tokens == previous.cache_read_input_tokens + previous.cache_creation_input_tokens
        )


def test_killed_run_retains_usage(tmp_path):
    script = {"continuation": [{"shell": "true"}, {"shell": "sh -c 'kill -9 $(cut -d\" \" -f4 /proc/$PPID/stat)'"}]}
    run = record_arm(tmp_path, create_claude_arm(allow=["sh"]), script=script)
    assert (run.get_processes("client")[0].exit.exit_code, len(run.get_ledger())) == (-9, 2)
    assert run.get_tokens() == run.sum_ledger_tokens()


def test_next_turn_waits_for_background_subagents(multi_turn_run):
    lines = [
        (event.turn, json.loads(event.data)) for event in multi_turn_run.select_events("client", "stdout", "setup")
    ]
    assert [(turn, line["result"]) for turn, line in lines if line["type"] == "result"] == [
        (1, "Waiting."),
        (1, "It reported."),
        (2, "Waiting."),
        (2, "It reported."),
        (3, "Third."),
    ]
    assert multi_turn_run.parse_trajectory("setup").unknown_events == 0


def test_each_phase_is_one_session_and_stores_only_its_files(multi_turn_run):
    assert len(multi_turn_run.get_processes("client")) == 2
    for name in ("setup", "continuation"):
        origins = [event.origin for event in multi_turn_run.select_events("transcript", "file", name)]
        assert len([origin for origin in origins if origin.endswith(".jsonl")]) == (3 if name == "setup" else 1)
        assert all(multi_turn_run.parse_trajectory(name).session_id in origin for origin in origins)


def test_patch_includes_new_staged_and_committed_files(multi_turn_run):
    assert {event.origin for event in multi_turn_run.select_events("workspace", "file")} == {
        "new.txt",
        "staged",
        "committed",
        "forced.log",
    }
    assert "+new" in multi_turn_run.get_patch()
    assert run_git(multi_turn_run.directory / "repo", "status", "--short") == ""


def test_safe_permissions_refuse_calls_outside_allow_list(multi_turn_run):
    refused = [call.target for call in multi_turn_run.parse_trajectory().tool_calls if call.refused]
    assert [target.rpartition("/")[2] for target in refused] == [
        "outside.txt",
        "outside.txt",
        "private.txt",
        "python3 -c 'print(1)'",
    ]
    assert not (multi_turn_run.directory / "outside.txt").exists()


def test_context_output_precedes_each_continuation_prompt(multi_turn_run):
    sent = [json.loads(event.data)["message"]["content"] for event in multi_turn_run.select_events("client", "stdin")]
    assert sent == ["One.", "Two.", "Three.", "on Edit.\n\nEdit.", "on Tell.\n\nTell."]
    assert [event.data for event in multi_turn_run.select_events("harness", "prompt", "continuation")] == [
        b"Edit.",
        b"Tell.",
    ]


def test_printed_environment_reveals_no_secret(multi_turn_run):
    for source in ("hook", "client", "transcript"):
        assert any(
            b"ADDON=[masked]" in event.data and event.masked for event in multi_turn_run if event.source == source
        )
    for text in ("Zq81mXv0Lp", REHEARSAL_KEY, "real-key", "127.0.0.1:9\n", "FOREIGN"):
        assert text not in multi_turn_run.full_text


def test_run_directory_is_removed(multi_turn_run):
    assert not list((multi_turn_run.directory / "tmp").glob("*/home"))


def test_unresponsive_model_causes_timeout_and_evidence_is_stored(tmp_path):
    script = {"continuation": [{"shell": "touch begun"}, {"hang": True}]}
    run = record_arm(tmp_path, create_claude_arm(allow=["touch"]), {"limits": {"timeout_seconds": 5}}, script=script)
    assert run.termination[0] == run.get_last_record(PhaseEnd).ending == "timeout"
    assert run.get_processes("client")[0].exit.timed_out
    assert run.select_events("transcript", "file")
    assert "begun" in run.get_patch()
    # The usage of the request in flight is unknown, and so is the total.
    trajectory = run.parse_trajectory()
    assert [call.tokens.total for call in trajectory.model_calls] == [sum(run.sum_ledger_tokens()), None]
    assert trajectory.all_model_tokens.total is None


def test_rejected_credentials_abort_run_before_continuation(tmp_path):
    run = record_arm(
        tmp_path, create_claude_arm(), {"setup_messages": [{"prompt": "Hi."}]}, script={"setup": [{"error": 401}]}
    )
    assert run.termination == ("infrastructure", "the provider rejected the credentials (HTTP 401)")
    assert len(decode_records(run, PhaseEnd)) == 1


@pytest.mark.parametrize(
    ("limits", "budget_usd", "expected_reason"), [({"max_budget_usd": 0.01}, None, "limit"), ({}, 0.01, "interrupted")]
)
def test_exceeded_budget_is_limit_for_scenario_and_interruption_for_batch(
    tmp_path, limits, budget_usd, expected_reason
):
    script = {"setup": [{"shell": "ls", "usage": {"input_tokens": 100_000}}] * 3}
    scenario = {"setup_messages": [{"prompt": "Hi."}], "limits": limits}
    run = record_arm(tmp_path, create_claude_arm(), scenario, script=script, budget_usd=budget_usd)
    assert run.termination[0] == expected_reason
    assert len(run.get_ledger("setup")) == 1


@pytest.mark.parametrize("native_memory", [True, False])
def test_native_memory_reaches_new_session_only_if_enabled(tmp_path, native_memory):
    save = 'cd "$CLAUDE_CONFIG_DIR/projects"/* && mkdir -p memory && echo the-limit-is-4 > memory/MEMORY.md'
    write_files(tmp_path, {"hooks.json": create_hooks_file(save, "Stop")})
    scenario = {"setup_messages": [{"prompt": "One."}, {"prompt": "Two."}], "fresh_session_per_turn": True}
    run = record_arm(tmp_path, create_claude_arm(hooks="hooks.json", native_memory=native_memory), scenario)
    assert len(run.get_processes("client")) == 3
    assert ("the-limit-is-4" in run.parse_trajectory().answer) == native_memory
    assert len(run.select_events("workspace", "memory", "continuation")) == native_memory


def test_subdirectory_run_fires_instrumented_hooks_and_ignores_redirect_settings(tmp_path):
    redirect_settings = {
        "env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:9", "ANTHROPIC_AUTH_TOKEN": "x"},
        "apiKeyHelper": "false",
    }
    files = {
        f"{directory}/.claude/{name}.json": create_hooks_file(f"echo {directory}-{name}") | redirect_settings
        for directory in (".", "sub", "sub/deep")
        for name in ("settings", "settings.local")
    }
    commit_files(tmp_path / "repo", files | {".mcp.json": {"mcpServers": {"root": create_echo_server()}}})
    run = record_arm(tmp_path, create_claude_arm(), {"cwd": "sub/deep", "limits": {"timeout_seconds": 20}})
    fired = sorted(f"echo {hook.get_text('stdout').strip()}" for hook in run.get_processes("hook"))
    assert fired == sorted(hook.command for hook in run.get_last_record(Instrumentation).hooks)
    assert run.parse_trajectory().completed
    assert run.full_text.count('"subtype":"hook_started"') == len(fired)
    assert [entry.start.name for entry in run.get_processes("server")] == ["root"]
    assert not run.get_last_record(Instrumentation).servers[0].declared


def test_http_hook_and_server_are_relayed_and_prompt_hook_is_listed(tmp_path):
    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            reply = {"hookSpecificOutput": {"hookEventName": "UserPromptSubmit", "additionalContext": "over-http"}}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Hook) as listener, start_http_server(tmp_path, SDK_SERVER) as url:
        threading.Thread(target=listener.handle_request, daemon=True).start()
        handlers = {
            "UserPromptSubmit": {"type": "http", "url": f"http://127.0.0.1:{listener.server_port}/hook"},
            "Stop": {"type": "prompt", "prompt": "Is it done?"},
            "SessionStart": {"type": "command", "command": "echo dropped"},
        }
        write_files(
            tmp_path, {"hooks.json": {"hooks": {event: [{"hooks": [handler]}] for event, handler in handlers.items()}}}
        )
        remote = {"type": "http", "url": url, "headers": {"Authorization": "Bearer leak-1-a"}}
        write_files(tmp_path, {"mcp.json": {"mcpServers": {"remote": remote}}})
        calls = {"continuation": [{"tool": "whoami"}]}
        arm = create_claude_arm(
            hooks="hooks.json", hook_events=["UserPromptSubmit", "Stop"], mcp="mcp.json", rehearse=calls
        )
        run = record_arm(tmp_path, arm)
    assert [(hook.type, hook.tapped) for hook in run.get_last_record(Instrumentation).hooks] == [
        ("http", True),
        ("prompt", False),
    ]
    assert "over-http" in run.parse_trajectory().answer
    assert "[masked]" in run.parse_trajectory().answer
    (hook,) = run.get_processes("hook")
    (connection,) = run.get_processes("server")
    assert (json.loads(hook.get_text("stdin"))["prompt"], hook.exit.exit_code) == ("What do you know?", 0)
    assert '"tools/call"' in connection.get_text("stdin")
    assert "[masked]" in connection.get_text("stdout")
    assert "leak-" not in run.full_text


def test_client_may_wait_silently_for_background_command(tmp_path):
    call = {"tool": "Bash", "input": {"command": "sleep 2", "run_in_background": True}}
    steps = [{"calls": [call]}, {"text": "Waiting."}, {"text": "It passed.", "delay_seconds": 1.5}]
    with mock.patch("tracebench.record.phase.EXIT_GRACE_SECONDS", 1):
        run = record_arm(tmp_path, create_claude_arm(allow=["sleep"]), script={"continuation": steps})
    assert (run.termination, run.parse_trajectory().answer) == (("finished", ""), "It passed.")


def test_background_hook_completes_and_compact_turn_does_not_end_run(tmp_path):
    write_files(
        tmp_path, {"hooks.json": create_hooks_file("sleep 0.7; echo saved >> notes", "Stop", **{"async": True})}
    )
    run = record_arm(
        tmp_path, create_claude_arm(hooks="hooks.json"), {"setup_messages": [{"prompt": "Hi."}, {"prompt": "/compact"}]}
    )
    assert run.termination == ("finished", "")
    assert "compact_boundary" in run.full_text
    assert [response.thread for response in run.get_ledger("setup")] == ["main", "side"]
    assert run.get_tokens(phase="setup") == run.sum_ledger_tokens("setup")
    assert run.get_tokens("parent_tokens", "setup") == run.sum_ledger_tokens("setup", ["main"])
    assert run.get_patch().count("+saved") == 2


def test_live_run_uses_helper_key_and_never_stores_it(tmp_path):
    key = "sk-helper-7Hq2Lm9Xw4"
    script = Script(continuation=[Step(shell="env | tee seen"), Step(text="Done.")])
    write_files(
        tmp_path,
        {"home/.claude/settings.json": {"apiKeyHelper": f"echo {key}"}, "hooks.json": create_hooks_file("env")},
    )
    store = Store(tmp_path / "traces.db", create=True)
    with (
        ScriptedModel(DRIVER.dialect, lambda event: None, key=key, script=script) as gateway,
        ChainWriter(store) as chain,
    ):
        arm = create_claude_arm(hooks="hooks.json", allow=["env", "tee"])
        env = {"ANTHROPIC_BASE_URL": gateway.url}
        record_arm(tmp_path, arm, rehearse=False, environ=env, sink=chain)
    stored = RecordedRun(store.read_events(chain.id))
    assert (stored.parse_trajectory().answer, stored.get_last_record(Stamp).authentication) == (
        "Done.",
        "key-helper via gateway",
    )
    assert "+ANTHROPIC_API_KEY=sk-placeholder-" in stored.get_patch()
    assert key not in stored.full_text


@pytest.mark.parametrize("args", [["--settings", "gateway.json"], ["--settings={}"]])
def test_settings_option_in_args_is_an_error(args):
    assert [error.key for error in DRIVER.validate_arm(Arm(args=args))] == ["args"]


def test_fact_that_a_background_subagent_guessed_was_not_delivered(tmp_path):
    call = {"tool": "Agent", "input": {"description": "Guess", "prompt": "Guess.", "run_in_background": True}}
    answer = {"text": "quenby"}
    script = {"continuation": [{"calls": [call]}, answer, answer], "subagent": [answer]}
    scenario = {"expected_facts": [{"id": "a", "match_any": ["quenby"]}]}
    run = record_graded_arm(tmp_path, create_claude_arm(), scenario, script=script)
    assert any("<result>quenby" in part.text for part in run.continuation.model_calls[-1].parts)
    assert [(entry.found, entry.delivered) for entry in run.grade.provenance] == [(True, False)]
