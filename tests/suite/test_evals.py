"""Loading the eval formats of other tools."""

import re

import pytest

from tests.recording import write_files
from tests.suite.evals import PLUGIN_FILES, SKILL, create_case
from tracebench.errors import TracebenchError
from tracebench.suite.scenario_loader import load_tasks

PROMPT_FILE = (
    "---\nmax_turns: 4\nallowed_tools: [Skill, 'Bash(git log:*)']\nmodel: haiku\ntags: [no]\n---\n\nWhich port?\n"
)
GRADER_FILES = {
    "graders/says.md": "---\ntype: llm\nweight: 2\n---\nNames 8443.\n",
    "graders/fired.md": "---\ntype: tool_used\ntool: Skill\n---\n",
}


def load_scenarios(path):
    return [task.scenario for task in load_tasks([path])]


@pytest.mark.parametrize("spec", ["evals", "evals/group/port", "evals/group/port/prompt.md"])
@pytest.mark.parametrize("save", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n"), "\n{}\n\n".format])
def test_prompt_file_overrides_case_file(tmp_path, spec, save):
    files = {"prompt.md": PROMPT_FILE, "case.yaml": "execution: {max_turns: 9, timeout_seconds: 7}", **GRADER_FILES}
    write_files(tmp_path / "evals/group/port", {name: save(text) for name, text in files.items()})
    write_files(tmp_path / "evals", {"results/old/prompt.md": "Not a case.", "group/port/fixture.json": [1]})
    (task,) = load_tasks([tmp_path / spec])
    scenario = task.scenario
    assert (scenario.id, scenario.category, scenario.continuation_prompt) == ("port", "no", "Which port?")
    assert {"--max-turns=4", "--allowedTools=Bash(git log:*)"} < set(scenario.client_args)
    assert (scenario.limits.timeout_seconds, scenario.env) == (7, {"ANTHROPIC_MODEL": "haiku"})
    assert scenario.weights == {"rubric:says": 2, "tool:fired": 0}
    assert task.answer_key == [str(tmp_path / "evals")]


def test_with_only_graders_are_scored_if_there_is_no_other(tmp_path):
    write_files(tmp_path, {"case.yaml": create_case({"name": "fired", "type": "tool_used", "tool": "Skill"})})
    assert load_scenarios(tmp_path)[0].weights == {"tool:fired": 1}


def create_regex_case(**keys):
    return create_case({"name": "g", "type": "regex", "pattern": "x", **keys})


ALIASES = "a0: &a0 [xxxxxxxxxx]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (create_case(context={"history_file": "h.jsonl"}), "context.history_file: is not supported"),
        (create_case(context={"add_dirs": ["data"]}), "context.add_dirs: is not supported"),
        (create_case(context={"scaffold_script": "../x.sh"}), "context.scaffold_script"),
        (create_case(plugins=["a", "b"]), "plugins: more than one"),
        (create_case(schema_version="2.0"), "schema_version"),
        (create_case(future_key=1), 'unknown key "future_key"'),
        (create_case(execution={}), "execution.prompt"),
        (create_case(execution={"prompt": "x", "env": {"PATH": "."}}), "must start with EVAL_"),
        (create_case(graders=[]), "no grader"),
        (create_regex_case(type="python"), 'unknown grader "python"'),
        (create_regex_case(target="mock_calls"), '"mock_calls" is not supported'),
        (create_regex_case(target={"source": "file", "path": "../x"}), "outside the work tree"),
        (create_regex_case(flags="y"), 'flags: "y"'),
        (create_regex_case(match="count:many"), "count:N"),
        (create_regex_case(pattern="("), "not a regular expression"),
        (create_case({"name": "g", "type": "tool_used", "tool": "Bash", "max": 0}), "can never pass"),
        (create_case(*create_regex_case()["graders"] * 2), "must be unique"),
        ("name: a\nname: b", "line 2: not valid YAML"),
        ("- a", "expected a YAML mapping"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
        pytest.param(ALIASES, "aliases expand", id="aliases"),
    ],
)
def test_invalid_or_unsupported_case_is_named_error(tmp_path, case, expected):
    write_files(tmp_path, {"evals/port/case.yaml": case})
    with pytest.raises(TracebenchError, match=f"evals/port.*{re.escape(expected)}"):
        load_tasks([tmp_path / "evals"])


@pytest.mark.parametrize("directory", ["evals", "evals/port"])
def test_mocks_are_named_error(tmp_path, directory):
    write_files(tmp_path, {"evals/port/case.yaml": create_case(), f"{directory}/mocks/server/tool.md": "ok"})
    with pytest.raises(TracebenchError, match="mocks is not supported"):
        load_tasks([tmp_path / "evals/port"])


def write_evals(directory, *entries):
    files = {
        "SKILL.md": SKILL,
        "evals/files/hosts.csv": "a,1",
        "evals/evals.json": {"skill_name": "ports", "evals": entries},
    }
    return write_files(directory / "ports", files) / "evals"


def test_both_variants_of_evals_json(tmp_path):
    scenarios = load_scenarios(
        write_evals(
            tmp_path,
            {
                "id": 1,
                "prompt": "A?",
                "expected_output": "8443",
                "files": [],
                "expectations": ["Says 8443", "Is short"],
            },
            {"id": "ports-b", "prompt": "B?", "assertions": ["Says 80"], "expected_skill": "ports"},
            {"id": "c", "prompt": "C?", "expected_output": "No port", "expected_skill": None},
        )
    )
    assert [scenario.id for scenario in scenarios] == ["ports-1", "ports-b", "ports-c"]
    assert [[rubric.criteria for rubric in scenario.rubrics] for scenario in scenarios] == [
        ["Says 8443", "Is short"],
        ["Says 80"],
        ["The result is as expected: No port"],
    ]
    assert [(item.expected_skills, item.forbidden_skills) for item in scenarios] == [
        ([], []),
        (["ports"], []),
        ([], ["ports"]),
    ]


@pytest.mark.parametrize(
    ("prompt", "files", "expected_path"),
    [
        ("Read evals/files/hosts.csv.", ["evals/files/hosts.csv"], "evals/files/hosts.csv"),
        ("Read hosts.csv.", ["evals/files/hosts.csv"], "hosts.csv"),
        ("Read my table.", ["files/hosts.csv"], "hosts.csv"),
        ("Read my tables.", ["evals/files"], "files/hosts.csv"),
        ("Read /workspace/input/hosts.csv.", ["files/hosts.csv"], "input/hosts.csv"),
        ("Read /workspace/input/hosts.csv.", None, "input/hosts.csv"),
    ],
)
def test_prompt_names_each_input_file(tmp_path, prompt, files, expected_path):
    (task,) = load_tasks([write_evals(tmp_path, {"id": 1, "prompt": prompt, "files": files, "expectations": ["x"]})])
    assert task.inputs == {expected_path: b"a,1"}
    assert f" {expected_path}" in task.scenario.continuation_prompt


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"expectations": []}, 'has no "expectations"'),
        ({"files": ["nothing.csv"]}, '"nothing.csv" is not in'),
        ({"files": ["../outside.csv"]}, '"../outside.csv" is not in'),
        ({"acceptable_skills": ["hosts"]}, 'unknown key "acceptable_skills"'),
    ],
)
def test_invalid_or_unsupported_eval_is_named_error(tmp_path, keys, expected):
    (tmp_path / "outside.csv").write_text("a")
    with pytest.raises(TracebenchError, match=f"evals.json.*{expected}"):
        load_tasks([write_evals(tmp_path, {"id": 1, "prompt": "A?", "expectations": ["x"]} | keys)])


TRIGGERS = [{"query": "Port?", "should_trigger": True}, {"query": "Weather?", "should_trigger": False, "note": "No."}]


@pytest.mark.parametrize("name", ["evals/any.json", "skills/ports/any.json", "skills/ports/evals/any.json"])
def test_trigger_list_checks_its_skill(tmp_path, name):
    scenarios = load_scenarios(write_files(tmp_path, PLUGIN_FILES | {name: TRIGGERS}) / name)
    assert [(item.continuation_prompt, item.expected_skills, item.forbidden_skills) for item in scenarios] == [
        ("Port?", ["ports"], []),
        ("Weather?", [], ["ports"]),
    ]


def test_trigger_list_of_ambiguous_skill_is_error(tmp_path):
    write_files(tmp_path, PLUGIN_FILES | {"skills/hosts/SKILL.md": SKILL, "evals/any.json": TRIGGERS})
    with pytest.raises(TracebenchError, match="cannot tell which skill"):
        load_tasks([tmp_path / "evals"])
