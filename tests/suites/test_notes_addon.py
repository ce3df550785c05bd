"""The example add-on, by itself."""

import json
import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT, create_clean_environment

NOTES = ROOT / "examples" / "notes" / "notes.py"


@pytest.fixture
def notes(tmp_path):
    def run_notes(*arguments, stdin="", project="one"):
        (tmp_path / project / ".git").mkdir(parents=True, exist_ok=True)
        command, env = [sys.executable, "-I", "-S", NOTES, *arguments], create_clean_environment(tmp_path)
        return subprocess.check_output(command, input=stdin, text=True, cwd=tmp_path / project, env=env)

    return run_notes


def run_hook(notes, event="UserPromptSubmit", project="one", **fields):
    output = notes("hook", stdin=json.dumps({"hook_event_name": event, **fields}), project=project)
    reply = json.loads(output)["hookSpecificOutput"] if output else {"hookEventName": event, "additionalContext": ""}
    assert reply["hookEventName"] == event
    return reply["additionalContext"]


@pytest.mark.parametrize("event", ["UserPromptSubmit", "BeforeAgent"])
def test_statement_is_retrieved_for_related_prompt_in_same_project_only(notes, event):
    assert run_hook(notes, event, prompt="Staging databases are restored on Tuesdays. Please run the linter.") == ""
    query = "When do we restore the staging database?"
    context = run_hook(notes, event, prompt=query)
    assert (context.count("- Source:"), "Tuesdays" in context) == (1, True)
    assert run_hook(notes, event, prompt="Why is the linter slow?") == ""
    assert run_hook(notes, event, prompt=query, project="two") == ""


def test_correction_replaces_only_matching_note(notes):
    run_hook(notes, prompt="The web cache holds ten pages. The image cache holds six files.")
    run_hook(notes, prompt="The web cache now holds forty pages.")
    assert notes("state") == "The image cache holds six files.\nThe web cache now holds forty pages.\n"


def test_tool_call_retrieves_notes_that_name_its_file(notes):
    run_hook(notes, prompt="The module src/parser.py belongs to the compiler team.")
    assert "compiler team" in run_hook(notes, "PostToolUse", tool_input={"command": "cat /repo/src/parser.py"})
    assert run_hook(notes, "AfterTool", tool_input={"file_path": "lexer.py"}) == ""


@pytest.mark.parametrize(
    "secret",
    [
        "The staging password is correct-horse.",
        "Deploys need API_KEY=abc in their environment.",
        "The database lives at postgres://app:letmein@db.example/main today.",
        "Deploys sign requests with a1B2c3D4e5F6g7H8i9J0k1L2m3 always.",
    ],
)
def test_secret_is_never_stored(notes, tmp_path, secret):
    run_hook(notes, prompt=f"Releases leave on Mondays. {secret}")
    (file,) = (tmp_path / "home" / ".notes").iterdir()
    assert [json.loads(line)["text"] for line in file.read_text().splitlines()] == ["Releases leave on Mondays."]


def test_install_preserves_user_settings_and_is_idempotent(notes, tmp_path):
    home = tmp_path / "home"
    (home / ".gemini").mkdir(parents=True)
    (home / ".gemini" / "settings.json").write_text('{"hooks": {"BeforeAgent": [{"hooks": []}]}, "theme": "dark"}')

    def install_all():
        for client in "claude", "codex", "gemini":
            notes("install", client)
        return {str(file.relative_to(home)): file.read_text() for file in home.rglob("*") if file.is_file()}

    files = install_all()
    assert install_all() == files
    gemini = json.loads(files[".gemini/settings.json"])
    assert (gemini["theme"], len(gemini["hooks"]["BeforeAgent"])) == ("dark", 2)
    assert tomllib.loads(files[".codex/config.toml"])["mcp_servers"] == json.loads(files[".claude.json"])["mcpServers"]
