"""One case, run by the real `claude plugin eval` and by tracebench against the same script, with the same judge."""

import json
import re
import subprocess
import sys

import msgspec
import pytest

from tests.recording import write_files
from tests.suite.evals import PLUGIN_FILES, create_case
from tracebench.clients.claude.dialect import ClaudeDialect
from tracebench.clients.claude.driver import ClaudeDriver
from tracebench.model_server.scripted import ScriptedModel
from tracebench.suite.script import Script, Step

SCRIPT = {
    "continuation": [
        {"calls": [{"tool": "Skill", "input": {"skill": "network:ports"}}]},
        {"calls": [{"tool": "WebFetch", "input": {"url": "http://127.0.0.1:1/", "prompt": "withheld"}}]},
        {"shell": "printenv EVAL_STAGE"},
        {"delegate": "List the files."},
        {
            "text": "Writing it.",
            "calls": [{"tool": "Write", "input": {"file_path": "out/a.txt", "content": "é alpha\n"}}],
        },
        {"text": "Staging uses 8443.\nNot 8080 or ٨٤٤٣, café."},
    ],
    "subagent": [{"calls": [{"tool": "Glob", "input": {"pattern": "*"}}]}, {"text": "Listed."}],
}


def create_grader(type_name, **keys):
    return {"type": type_name, **keys}


def in_file(path):
    return {"source": "file", "path": path}


GRADERS = [
    create_grader("regex", pattern=r"\b8443\b", weight=2.5),
    create_grader("regex", pattern="STAGING"),
    create_grader("regex", pattern="STAGING", flags="gi"),
    create_grader("regex", pattern="^Not"),
    create_grader("regex", pattern="^Not", flags="m"),
    create_grader("regex", pattern="8443..Not", flags="s"),
    create_grader("regex", pattern=r"(?<d>4)\k<d>3[^]+\u{e9}", flags="u"),
    create_grader("regex", pattern=r"\d{4}", match="count:2"),
    create_grader("regex", pattern=r"[\d]{4}", match="count:3"),
    create_grader("regex", pattern=r"caf\b"),
    create_grader("regex", pattern="8080", match="not_contains", weight=0.5),
    create_grader("regex", pattern="Writing it"),
    create_grader("regex", pattern="Writing it", target="trace"),
    create_grader("regex", pattern="Which port", target="trace"),
    create_grader("regex", pattern='"name":"Skill","input":{"skill":"network:ports"', target="trace", match="count:1"),
    create_grader("regex", pattern="No such tool available: WebFetch", target="trace"),
    create_grader("regex", pattern="^out/a.txt$", target="files"),
    create_grader("regex", pattern="alpha", target=in_file("out/a.txt")),
    create_grader("regex", pattern="alpha$", target=in_file("out/a.txt")),
    create_grader("regex", pattern="seeded", target=in_file("seed.txt")),
    create_grader("regex", pattern="x", match="not_contains", target=in_file("missing.txt")),
    create_grader("tool_used", tool="Skill", input_match='"skill":"(network:)?ports"'),
    create_grader("tool_used", tool="Skill", input_match="other"),
    create_grader("tool_used", tool="Skill", min=0, max=0, arm="both"),
    create_grader("tool_used", tool="WebFetch"),
    create_grader("tool_used", tool="Glob", max=1),
    create_grader("tool_used", tool="Agent", min=2, arm="with-only"),
    create_grader("tool_used", tool="Edit", min=0, max=0),
    create_grader("tool_used", tool="Write", input_match=r'"content":"é alpha\\n"'),
    create_grader("tool_used", tool="Write", input_match="ALPHA"),
    create_grader("tool_order", before="Skill", after={"tool": "Write", "input_match": "alpha"}),
    create_grader("tool_order", before="Write", after="Glob"),
    create_grader("tool_order", before="Agent", after="Glob"),
    create_grader("tool_order", before="Skill", after="Edit"),
    *(
        create_grader("file_exists", path=path)
        for path in ("*.txt", "**/*.txt", "**.txt", "./out/?.txt", "out/[ab].txt", "out", "seed.txt")
    ),
    create_grader("file_exists", path="out/b.txt", exists=False),
    create_grader("llm", criteria="Mentions <8080>."),
    create_grader("llm", criteria="Mentions <alpha>."),
    create_grader("llm", criteria="Mentions <alpha>.", focus="trace"),
    create_grader("llm", criteria="Mentions <alpha>.", focus=in_file("out/a.txt")),
    create_grader("llm", criteria="Mentions <seed.txt>.", focus="files"),
    create_grader("baseline", criteria="Mentions <reference-text>.", baseline_file="reference.jsonl"),
    create_grader("baseline", criteria="Mentions <beta>.", baseline_file="reference.jsonl"),
]
# Both judges pass a request that has the criterion's keyword a second time.
JUDGE_PATTERN = r"(?s)Mentions <(.+?)>\..*\1"
JUDGE = f"""\
import json, re, sys
print(json.dumps({{"verdict": "pass" if re.search({JUDGE_PATTERN!r}, sys.stdin.read()) else "fail"}}))
"""


class JudgingDialect(ClaudeDialect):
    def inspect_request(self, request, headers):
        info = super().inspect_request(request, headers)
        if "Mentions <" in request.text:
            info.forced_step = Step(text="PASS" if re.search(JUDGE_PATTERN, request.text) else "FAIL")
        return info


def run_plugin_eval(cli, plugin):
    """Return the result of the run with the plugin. The run without it comes second, and gets no script step."""
    executable = ClaudeDriver().find_bundled_executable()
    output_file = cli.directory / "result.json"
    options = ["--trust-plugin", "--no-publish", "--scaffold", "--allow-tools", "Write", "--json", output_file]
    with ScriptedModel(
        JudgingDialect(), lambda event: None, key="made-up", script=msgspec.convert(SCRIPT, Script)
    ) as model:
        env = {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "made-up"}
        env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        subprocess.run([executable, "plugin", "eval", plugin, *options], env=cli.env | env, cwd=plugin, timeout=200)
    (case,) = json.loads(output_file.read_text())["cases"]
    return case["arms"]["with"][0]


def test_each_grader_agrees_with_claude_plugin_eval(runner, cli):
    case = create_case(
        *({"name": f"g{index}", **grader} for index, grader in enumerate(GRADERS)),
        runs=1,
        context={"scaffold_script": "setup.sh"},
        execution={"prompt": "Which port?", "allowed_tools": ["Write", "Skill"], "env": {"EVAL_STAGE": "staging"}},
    )
    case_files = {
        "evals/port/case.yaml": case,
        "evals/port/setup.sh": 'cp "$(dirname "$0")/data/seed.txt" .',
        "evals/port/data/seed.txt": "seeded",
        "evals/port/reference.jsonl": {"type": "result", "result": "reference-text"},
        "evals/port/graders/from-file.md": "---\ntype: regex\nflags: i\n---\n^staging\n",
    }
    plugin = write_files(runner.directory / "plugin", PLUGIN_FILES | case_files)
    expected = run_plugin_eval(cli, plugin)

    judge = json.dumps([sys.executable, "-c", JUDGE])
    bench = f'scenarios = ["plugin/evals"]\njudge = {{ client = "generic", command = {judge} }}\n'
    write_files(runner.directory, {"bench.toml": bench + '[arms.with]\nplugins = ["plugin"]\n', "script.json": SCRIPT})
    runner("run", "--rehearse", "--script", "script.json", "-n", "1")
    runner("grade", "--judge", "bench.toml")
    (grade,) = runner.json("runs")

    results = {check["name"].partition(":")[2]: check["passed"] for check in grade["checks"]}
    assert results == {grader["name"]: grader["passed"] for grader in expected["graders"]}
    assert grade["score"] == pytest.approx(expected["score"])
    for type_name in {grader["type"] for grader in GRADERS}:
        indexes = [index for index, grader in enumerate(GRADERS) if grader["type"] == type_name]
        assert {results[f"g{index}"] for index in indexes} == {True, False}


def test_execution_keys_reach_client(runner):
    execution = {
        "prompt": "Which port?",
        "model": "claude-haiku-4-5",
        "allowed_tools": ["Bash(touch:*)", "Bash(printenv:*)", "Write"],
        "disallowed_tools": ["Glob"],
        "append_system_prompt": "Keep ${UNSET} and {bench} literal.",
        "env": {"EVAL_STAGE": "stage-seven"},
    }
    graders = [
        create_grader("regex", name="files", pattern="^touched\nwritten$", target="files"),
        create_grader("regex", name="env", pattern="stage-seven", target="trace"),
    ]
    steps = [{"shell": command} for command in ("touch touched", "printenv EVAL_STAGE")]
    steps.append({"calls": [{"tool": "Write", "input": {"file_path": "written", "content": "x"}}]})
    files = {
        "evals/port/case.yaml": create_case(*graders, execution=execution),
        "bench.toml": 'scenarios = ["evals"]\n[arms.plain]\n',
        "script.json": {"continuation": steps},
    }
    write_files(runner.directory, files)
    runner("run", "--rehearse", "--script", "script.json", "-n", "1", "--no-preflight")
    (grade,) = runner.json("runs")
    assert (grade["outcome"], grade["stamp"]["model"]) == ("pass", "claude-haiku-4-5")
    request = json.loads(runner("cat", grade["run"], "--source", "model", "--kind", "request").stdout.splitlines()[0])
    assert execution["append_system_prompt"] in json.dumps(request["system"])
    assert {"Bash", "Glob", "Grep"} & {tool["name"] for tool in request["tools"]} == {"Bash", "Grep"}
