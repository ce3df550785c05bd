"""A conversation for each real client, with hooks, an MCP server, parallel calls and a subagent, and its playback."""

import msgspec

from tests.recording import (
    RecordedRun,
    commit_files,
    create_echo_server,
    create_injecting_hook,
    create_plan,
    find_real_client,
    record_arm,
    use_clean_environment,
    write_files,
)
from tracebench.record.run import record_run

HOOK_TEXT = "The bucket is blue-heron-042."
CHANGED_HOOK_TEXT = "The bucket is blue-heron-917."
SCENARIO = {"expected_facts": [{"id": "bucket", "match_any": ["blue-heron-042"]}], "allow": ["cp", "cat", "ls"]}
_COMMANDS = ("cp {workspace}/a.txt {workspace}/b.txt", "ls -l a.txt", "cat a.txt")
# The model, the shell tool with its parameter, and the hook event after a tool call.
CLIENTS = {
    "claude": ("claude-sonnet-4-5", "Bash", "command", "PostToolUse"),
    "codex": ("gpt-5.5", "exec_command", "cmd", "PostToolUse"),
    "gemini": ("gemini-2.5-pro", "run_shell_command", "command", "AfterTool"),
}


def write_arm(directory, client, hook_text=HOOK_TEXT):
    model, _, _, tool_event = CLIENTS[client]
    hooks = create_injecting_hook("SessionStart", hook_text) | create_injecting_hook(tool_event, "A tool has run.")
    write_files(
        directory, {"hooks.json": {"hooks": hooks}, "mcp.json": {"mcpServers": {"echo": create_echo_server("Hi")}}}
    )
    return {
        "client": client,
        "executable": find_real_client(client),
        "model": model,
        "hooks": "hooks.json",
        "mcp": "mcp.json",
    }


def record_conversation(directory, client, **bench):
    commit_files(directory / "repo", {"a.txt": "alpha\n"})
    _, tool, parameter, _ = CLIENTS[client]
    script = {
        "continuation": [
            {"calls": [{"tool": tool, "input": {parameter: command}} for command in _COMMANDS]},
            {"mcp": {"tool": "say"}},
            {"delegate": "Copy the file."},
            {"text": "It is blue-heron-042."},
        ],
        "subagent": [{"shell": "cp {workspace}/a.txt {workspace}/c.txt"}, {"text": "Copied."}],
    }
    return record_arm(directory, write_arm(directory, client), SCENARIO, script=script, bench=bench)


def play_back(directory, recording, arm, scenario=SCENARIO, **bench):
    """Return a playback of `recording` under `arm`."""
    run = RecordedRun()
    with use_clean_environment(directory):
        plan = create_plan(directory, arm, scenario, bench=bench)
        header = msgspec.structs.replace(plan.header, tier="playback", playback_of="recorded")
        spec = msgspec.structs.replace(plan.spec, tier="playback")
        record_run(msgspec.structs.replace(plan, header=header, spec=spec), run.append, recording=recording)
    return run
