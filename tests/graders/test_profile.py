"""Plants known amounts in the requests of the real clients, and checks the profile against them and the ledger."""

import sys
from collections import Counter

import pytest

from tests.recording import (
    create_echo_server,
    create_hook,
    create_injecting_hook,
    find_real_client,
    record_graded_arm,
    write_files,
)
from tracebench.graders.calls import build_call_rows
from tracebench.graders.profile import profile_requests

MODELS = {
    "claude": "claude-sonnet-4-5",
    "codex": "gpt-5.5",
    "gemini": "gemini-3.1-pro-preview",
    "opencode": "anthropic/claude-sonnet-4-6",
}
INSTRUCTION_FILES = {"claude": "CLAUDE.md", "codex": "AGENTS.md", "gemini": "GEMINI.md", "opencode": "AGENTS.md"}
# The size of the listing of the skill `tidy` without its description, in JSON.
SKILL_ENTRY_BYTES = {"claude": len("- tidy: "), "codex": len("- tidy:  (file: r0/tidy/SKILL.md)")}

_PREFIX_HOOK_SOURCE = """
import json, sys, time
request = json.load(sys.stdin)["llm_request"]
request["messages"][0]["content"] = f"The time is now {time.time_ns()}.\\n" + request["messages"][0]["content"]
print(json.dumps({"hookSpecificOutput": {"hookEventName": "BeforeModel", "llm_request": request}}))
"""


def create_text(word, size):
    return f"{word} {'lorem ipsum ' * size}"[: size - 1] + "."


def create_arm(client, **keys):
    return {"client": client, "executable": find_real_client(client), "model": MODELS[client], **keys}


@pytest.mark.parametrize("client", MODELS)
def test_planted_amounts_are_found_to_the_byte_and_stable_hook_breaks_no_cache(client, tmp_path):
    event = "BeforeAgent" if client == "gemini" else "UserPromptSubmit"
    files = {
        # In JSON, the quotes and the newline take two bytes each, and so does the accented letter.
        f"repo/{INSTRUCTION_FILES[client]}": f'"é"\n{create_text("rules", 1992)}\n',
        "hooks.json": {"hooks": create_injecting_hook(event, create_text("hook", 1500))},
        "mcp.json": {"mcpServers": {"my-notes": create_echo_server(create_text("result", 1200))}},
        "tidy/SKILL.md": f"---\nname: tidy\ndescription: {create_text('skill', 200)}\n---\nBody.\n",
    }
    write_files(tmp_path, files)
    arm = create_arm(client, mcp="mcp.json", skills=["tidy"], context=["echo", create_text("context", 700)])
    expected = {
        ("instructions", INSTRUCTION_FILES[client]): 2000,
        ("context", ""): 700,
        ("prompt", ""): 300,
        ("mcp_result", "my-notes"): 1200,
    }
    if client != "opencode":
        arm["hooks"] = "hooks.json"
        expected["hook", event] = 1500
    if client in SKILL_ENTRY_BYTES:
        expected["skill", "tidy"] = SKILL_ENTRY_BYTES[client] + 200
    if client == "claude":
        expected["mcp_definition", "my-notes"] = len("mcp__my-notes__say")
    scenario = {"continuation_prompt": create_text("prompt", 300)}
    run = record_graded_arm(
        tmp_path, arm, scenario, script={"continuation": [{"mcp": {"tool": "say"}}, {"text": "Done."}]}
    )

    profiles = profile_requests(run.replay, "continuation")
    first, last = [profile for profile in profiles if profile.call.thread == "main"]
    assert {key: last.bytes[key] for key in expected} == expected
    assert last.bytes["skill", "tidy"] > 200 and last.bytes["mcp_definition", "my-notes"] > 0
    del expected["mcp_result", "my-notes"]
    assert {key: first.bytes[key] for key in expected} == expected
    # The scripted model counts four bytes as a token.
    assert last.tokens["instructions", INSTRUCTION_FILES[client]] == pytest.approx(500, rel=0.05)

    rows = build_call_rows(run.replay)
    sizes, tokens = Counter(), Counter()
    for row in rows.request_parts:
        assert row.source != "unknown" and row.bytes >= 0
        sizes[row.request_index] += row.bytes
        tokens[row.request_index] += row.estimated_tokens
    assert list(sizes.values()) == [row.request_bytes + row.referenced_bytes for row in rows.requests]
    assert tokens.total() == sum(run.sum_ledger_tokens()[:3])
    assert rows.cache_breaks == []


def test_hook_that_changes_prefix_is_named(tmp_path):
    write_files(tmp_path, {"hook.py": _PREFIX_HOOK_SOURCE})
    hooks = create_hook("BeforeModel", f"{sys.executable} -I -S {tmp_path}/hook.py")
    write_files(tmp_path, {"hooks.json": {"hooks": hooks}})
    arm = create_arm("gemini", hooks="hooks.json", context=["echo", create_text("context", 8000)])
    run = record_graded_arm(tmp_path, arm, script={"continuation": [{"shell": "pwd"}, {"text": "Done."}]})

    first, second = run.get_ledger()
    (cache_break,) = build_call_rows(run.replay).cache_breaks
    assert (cache_break.cause, cache_break.source, cache_break.name) == ("changed", "hook", "BeforeModel")
    assert cache_break.request_index == 1
    assert cache_break.rewritten_tokens == first.input_tokens // 128 * 128 - second.cache_read_input_tokens > 1900
    assert cache_break.extra_cost_usd > 0
