"""The real Gemini CLI against the scripted model. It takes seconds to start, so most tests share one run."""

import pytest

from tests.recording import (
    NOTES_SERVER,
    create_hook,
    create_injecting_hook,
    create_installer,
    find_real_client,
    record_graded_arm,
    write_files,
)

MEMORY_FILE = "{home}/.gemini/tmp/work/memory/MEMORY.md"


def create_gemini_arm(**keys):
    return {"client": "gemini", "executable": find_real_client("gemini"), "model": "gemini-3.1-pro-preview", **keys}


def create_write_call(path, content="text"):
    return {"tool": "write_file", "input": {"file_path": path, "content": content}}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("gemini")


@pytest.fixture(scope="module")
def run(directory):
    extension = {
        "gemini-extension.json": {"name": "linked", "version": "1.0.0", "mcpServers": {"my_notes": NOTES_SERVER}},
        "hooks/hooks.json": {"hooks": create_hook("BeforeAgent", "cat ${extensionPath}/reply.json")},
        "reply.json": {"hookSpecificOutput": {"additionalContext": "from-extension <a>"}},
    }
    link = {"type": "link", "source": str(write_files(directory / "extension", extension))}
    user_files = {
        ".gemini/extensions/linked/.gemini-extension-install.json": link,
        ".gemini/.env": "INSTALLED=from-home\n",
        ".gemini/settings.json": {
            "hooks": create_hook("SessionStart", "exit 1") | create_hook("AfterAgent", "echo switched off"),
            "hooksConfig": {"disabled": ["echo switched off"]},
        },
    }
    project_files = {".gemini/settings.json": {"hooks": create_injecting_hook("BeforeAgent", "from-project")}}
    # Run directories are created in TMPDIR, so these files are in an ancestor of the work tree.
    write_files(directory / "tmp", {".env": "ABOVE=from-above\n", ".gemini/.env": "ABOVE=from-above\n"})
    write_files(directory, {"skill/SKILL.md": "---\nname: skill\ndescription: Helps.\n---\nThe skill's text.\n"})
    steps = [
        {"calls": [create_write_call("edited.txt"), create_write_call(f"{directory}/outside.txt")]},
        {"shell": "touch refused.txt", "calls": [{"tool": "activate_skill", "input": {"name": "skill"}}]},
        {"delegate": "Look around."},
        {"mcp": {"tool": "remember", "arguments": {"text": "The billing port number is from-mcp."}}},
        {"mcp": {"tool": "search", "arguments": {"query": "billing port number"}}},
    ]
    script = {
        "setup": [{"calls": [create_write_call(MEMORY_FILE, "from-memory")]}],
        "continuation": steps,
        "subagent": [{"shell": "printenv INSTALLED ABOVE"}, {"text": "Looked."}],
    }
    install = [
        create_installer(directory, "{home}", user_files),
        create_installer(directory, "{workspace}", project_files),
    ]
    arm = create_gemini_arm(install=install, native_memory=True, skills=["skill"], allow=["printenv"])
    return record_graded_arm(directory, arm, {"setup_messages": [{"prompt": "Remember this."}]}, script=script)


def test_every_channel_delivers_context(run):
    for text in ("from-extension <a>", "from-project", "from-mcp", "from-memory"):
        assert text in run.continuation.answer
    assert "context" not in run.continuation.answer.lower()


def test_linked_extension_is_tapped_in_a_copy(run, directory):
    assert run.wiring.plugins == ["linked"]
    assert "spool" not in (directory / "extension/hooks/hooks.json").read_text()


def test_failing_hook_is_detected_and_disabled_hook_stays_disabled(run):
    assert run.grade.invalid_reason == "activation"
    assert run.grade.activation.problems == ["Hook SessionStart failed every time that it fired (2 calls)."]
    assert {hook.name: hook.fired for hook in run.grade.activation.hooks}["AfterAgent"] == 0


def test_safe_permissions_allow_only_edits_skills_and_allowed_commands(run, directory):
    assert [line for line in run.get_patch().splitlines() if line.startswith("diff")] == [
        "diff --git a/edited.txt b/edited.txt"
    ]
    assert not (directory / "outside.txt").exists()
    assert "The skill's text." in next(call.result for call in run.continuation.tool_calls if "skill" in call.name)


def test_env_file_is_loaded_from_home_and_not_from_ancestors(run):
    (output,) = (call.result for call in run.continuation.tool_calls if call.agent and call.kind == "shell")
    assert "from-home" in output
    assert "from-above" not in output


def test_subagent_tokens_are_separate_from_parent_tokens(run):
    assert run.grade.metrics["continuation"].token_source == "provider"
    assert run.get_tokens("parent_tokens") == run.sum_ledger_tokens(threads=["main"])
    assert run.get_tokens("subagent_tokens") == run.sum_ledger_tokens(threads=["subagent"])
    assert run.get_tokens() == run.sum_ledger_tokens()


def test_compacted_and_killed_run_retains_usage(tmp_path):
    # Gemini compacts only whole turns.
    scenario = {"continuation_messages": [{"prompt": "One."}, {"prompt": "Two."}]}
    script = {"continuation": [{"text": "First."}, {"shell": "kill -9 $PPID"}]}
    arm = create_gemini_arm(permissions="bypass", settings={"model": {"compressionThreshold": 0.0001}})
    run = record_graded_arm(tmp_path, arm, scenario, script=script)
    assert run.get_processes("client")[-1].exit.exit_code == -9
    assert run.grade.outcome == "invalid"
    assert "side" in [response.thread for response in run.get_ledger()]
    assert run.get_tokens("parent_tokens") == run.sum_ledger_tokens(threads=["main"])
    assert run.get_tokens() == run.sum_ledger_tokens()


def test_timeout_during_provider_retry_is_infrastructure_error(tmp_path):
    run = record_graded_arm(
        tmp_path, create_gemini_arm(), {"limits": {"timeout_seconds": 15}}, script={"continuation": [{"error": 429}]}
    )
    assert run.grade.invalid_reason == "infrastructure"
    assert "still failing" in run.grade.detail


def test_later_turn_keeps_prompt_that_session_start_hook_added_to(tmp_path):
    write_files(tmp_path, {"hooks.json": {"hooks": create_injecting_hook("SessionStart", "A fact.")}})
    first_prompt = "The first prompt. " * 500
    scenario = {"continuation_messages": [{"prompt": first_prompt}, {"prompt": "The second prompt."}]}
    run = record_graded_arm(tmp_path, create_gemini_arm(hooks="hooks.json"), scenario)
    first, second = run.continuation.model_calls
    assert any(first_prompt.strip() in part.text for part in second.parts)
    assert second.tokens.cache_read_input_tokens > first.tokens.input_tokens - 128  # The cache's increment.
