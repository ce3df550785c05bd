"""Converts a skill's evals.json, in skill-creator's or the Agent Skills variant, and trigger lists to scenarios."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from tracebench.errors import TracebenchError
from tracebench.suite.files import convert_config
from tracebench.suite.scenario import ConfigStruct, RubricCriteria, Scenario, Text, ToolUse

# Some runners put the input files at this absolute path, which prompts then contain.
_CONTAINER_INPUT = re.compile(r"/workspace/input\b(?:/([\w.-]*\w))?")


class _Eval(ConfigStruct, kw_only=True):
    id: int | Text
    name: str = ""
    prompt: Text
    expected_output: str = ""
    files: list[Text] | None = None
    expectations: list[Text] = []
    assertions: list[Text] = []
    expected_skill: str | None = ""
    """None if no skill may be invoked."""
    expected_script: Text | None = None
    should_trigger: bool | None = None


class _EvalsFile(ConfigStruct, kw_only=True):
    skill_name: Text
    description: str = ""
    evals: Annotated[list[_Eval], Meta(min_length=1)]


class _Trigger(ConfigStruct, kw_only=True):
    query: Text
    should_trigger: bool
    note: str = ""


def is_evals_file(data: Any) -> bool:
    return isinstance(data, dict) and "evals" in data


def is_trigger_list(data: Any) -> bool:
    return isinstance(data, list) and any(isinstance(item, dict) and "query" in item for item in data)


def convert_evals(data: Any, file: Path) -> list[Scenario]:
    """Return a scenario for each entry of `data`, the content of the evals.json `file`."""
    evals_file = convert_config(data, _EvalsFile, file)
    return [_convert_eval(entry, evals_file.skill_name, file) for entry in evals_file.evals]


def convert_triggers(data: Any, file: Path) -> list[Scenario]:
    """Return a scenario for each query of `data`, the content of the trigger list `file`."""
    triggers = convert_config(data, list[_Trigger], file)
    skill = _find_skill_name(file)
    return [
        Scenario(
            id=f"{skill}-{file.stem}-{number}",
            description=trigger.note,
            category="should-trigger" if trigger.should_trigger else "should-not-trigger",
            continuation_prompt=trigger.query,
            expected_skills=[skill] if trigger.should_trigger else [],
            forbidden_skills=[] if trigger.should_trigger else [skill],
        )
        for number, trigger in enumerate(triggers, 1)
    ]


def _convert_eval(entry: _Eval, skill: str, file: Path) -> Scenario:
    criteria = [*entry.expectations, *entry.assertions] or [f"The result is as expected: {entry.expected_output}"]
    if not (entry.expectations or entry.assertions or entry.expected_output.strip()):
        raise TracebenchError(f'{file}: eval {entry.id}: has no "expectations", "assertions" or "expected_output".')
    input_files = _locate_input_files(entry, file)
    prompt = entry.prompt.replace("/workspace/input", "input")
    if unmentioned_paths := [path for path in input_files if path not in prompt]:
        prompt += f"\n\nInput files: {', '.join(unmentioned_paths)}"
    scenario = Scenario(
        id=str(entry.id) if str(entry.id).startswith(skill) else f"{skill}-{entry.id}",
        description=entry.expected_output,
        continuation_prompt=prompt,
        input_files=input_files,
        # Expectations are about the agent's actions and files as often as about its answer.
        rubrics=[
            RubricCriteria(id=str(number), criteria=text, target="trace") for number, text in enumerate(criteria, 1)
        ],
    )
    if entry.should_trigger is False or (entry.should_trigger is None and entry.expected_skill is None):
        scenario.forbidden_skills = [entry.expected_skill or skill]
    elif entry.should_trigger or entry.expected_skill:
        scenario.expected_skills = [entry.expected_skill or skill]
    if entry.expected_script:
        scenario.tool_uses = [ToolUse(id="script", tool="shell", input_match=re.escape(entry.expected_script))]
        scenario.weights = {"tool:script": 0}  # The baseline does not have the script.
    return scenario


def _locate_input_files(entry: _Eval, file: Path) -> dict[str, str]:
    """Return the input files of `entry`: by work tree path, the path relative to the directory of `file`."""
    directory = file.resolve().parent
    container_names = _CONTAINER_INPUT.findall(entry.prompt)
    names = entry.files or []
    if entry.files is None and container_names:
        sibling_names = [name for name in container_names if name and (directory / name).exists()]
        names = ["files"] if (directory / "files").is_dir() else sibling_names
    input_files = {}
    for name in map(os.path.normpath, names):
        source = next((base / name for base in (directory.parent, directory) if (base / name).exists()), None)
        if source is None or not source.resolve().is_relative_to(directory.parent):
            raise TracebenchError(f'{file}: eval {entry.id}: files: "{name}" is not in the skill\'s directory.')
        if container_names:
            target = Path("input", name.removeprefix("evals/").removeprefix("files").lstrip("/"))
        else:
            # A prompt names a file by its listed path or by its own name.
            target = Path(name if name in entry.prompt else source.name)
        for path in sorted(source.rglob("*")) if source.is_dir() else [source]:
            if path.is_file():
                key = str(target / path.relative_to(source))
                input_files[name if key in input_files else key] = os.path.relpath(path, directory)
    return input_files


def _find_skill_name(file: Path) -> str:
    """Return the name of the skill that contains `file`, or of the only skill of the plugin that does."""
    for directory in file.resolve().parents[:3]:
        if (directory / "SKILL.md").is_file():
            return directory.name
        names = [path.parent.name for path in directory.glob("skills/*/SKILL.md")]
        if len(names) > 1:
            names = [name for name in names if name in (file.resolve().parent.name, file.stem)]
        if len(names) == 1:
            return names[0]
    raise TracebenchError(
        f"{file}: cannot tell which skill this trigger list tests. Put it in the skill's own evals directory."
    )
