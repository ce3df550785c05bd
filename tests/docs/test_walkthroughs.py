"""The manual's files and commands, run as they are written, with the real clients."""

import json
import re
import shutil
import subprocess

from tests.docs.pages import find_code_blocks
from tests.support import ROOT, get_node_program


def get_outcomes(cli, *options):
    return {run["arm"]: run["outcome"] for run in cli.json("runs", *options)}


def run_shell(cli, script):
    shell = ["bash", "-e", "-o", "pipefail", "-c", script]
    process = subprocess.run(shell, cwd=cli.directory, env=cli.env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def test_readme_shows_output_of_its_commands(cli):
    shutil.copytree(ROOT / "examples/notes", cli.directory / "examples/notes")
    commands, excerpt = find_code_blocks("README.md")
    outcomes, profile = excerpt.text.split("\n\n")
    output = run_shell(cli, commands.text)
    assert outcomes in output
    # Token estimates depend on the machine's paths and date.
    assert re.sub(r"[ \d]+", "", profile) in re.sub(r"[ \d]+", "", output)


def test_tutorial(cli):
    get_node_program("mcp-server-memory")
    del cli.env["TRACEBENCH_STORE"]
    output = ""
    for block in find_code_blocks("docs/tutorial.md"):
        if block.file:
            (cli.directory / block.file).write_text(block.text)
        elif block.language == "sh":
            output += run_shell(cli, block.text)
    expected = {"claude": "fail", "codex": "fail", "claude-memory": "pass", "codex-memory": "pass"}
    assert get_outcomes(cli, "--grading", 1) == expected
    assert "it came from an MCP result" in output
    assert output.count("pass -> fail") == 2
    assert cli("verify").stdout.split()[-1] in (cli.directory / "report.md").read_text()


def test_documented_arm_examples(cli):
    bench = "".join(block.text for block in find_code_blocks("docs/benches.md", "toml")[:2])
    server = {"mcpServers": {"rival": {"command": "python3", "args": ["{bench}/notes.py", "serve"]}}}
    files = {
        "bench.toml": bench.replace("builtin:memory", str(ROOT / "examples/notes/scenarios/export-bucket-recall.json")),
        "decisions.md": "The export goes to heron-archive.",
        "git-wrapper": '#!/bin/sh\nexec /usr/bin/git "$@"\n',
        "rival.json": json.dumps(server),
        "my-plugin/.claude-plugin/plugin.json": '{"name": "my-plugin"}',
        "my-skill/SKILL.md": "---\nname: my-skill\ndescription: Says hello.\n---\nSay hello.\n",
    }
    for name, text in files.items():
        (cli.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (cli.directory / name).write_text(text)
    for name in ("notes.py", "mcp.json"):
        shutil.copy(ROOT / "examples/notes" / name, cli.directory)
    cli("run", "--rehearse", "-n", 1, "-j", 2)
    delivering = dict.fromkeys(("addon", "both", "hooks", "mcp", "context"), "pass")
    assert get_outcomes(cli) == delivering | dict.fromkeys(("native", "disabled", "plugin", "rival", "wrapper"), "fail")
    assert "outside baseline" in cli("report").stdout
