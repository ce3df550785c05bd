"""Converts the cases of `claude plugin eval` to scenarios."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from tracebench.errors import ConfigError, TracebenchError, suggest_name
from tracebench.suite.evals.javascript_patterns import translate_pattern
from tracebench.suite.files import convert_config, raise_if_errors, read_front_matter, read_text, read_yaml
from tracebench.suite.patterns import validate_pattern
from tracebench.suite.scenario import (
    ConfigStruct,
    Count,
    Limits,
    RubricCriteria,
    Scenario,
    Seconds,
    Target,
    TargetFile,
    Text,
    TextPattern,
    ToolFilter,
    ToolOrder,
    ToolUse,
)

CASE_FILES = ("case.yaml", "prompt.md")

_SKIPPED_DIRECTORIES = ("results", "mocks", "node_modules")
_DEFAULT_TOOLS = ("Agent", "Glob", "Grep", "Read", "Skill", "TaskStop", "ToolSearch")
# Granting one of these tools also offers the others.
_TOOL_GROUPS = (
    ("Write", "Edit", "NotebookEdit"),
    ("TodoWrite", "TaskCreate", "TaskGet", "TaskList", "TaskUpdate"),
)
_SCAFFOLD_DIRECTORY = ".eval-case"
_TARGETS: dict[str, Target] = {"last_message": "answer", "trace": "trace", "files": "created_files"}
_GLOB_TOKENS = {"**/": "(?:.*/)?", "**": ".*", "*": r"[^/\n]*", "?": r"[^/\n]"}


class _FileSource(ConfigStruct, kw_only=True):
    source: Literal["file"]
    path: Text


_Source = Literal["last_message", "trace", "files", "mock_calls"] | _FileSource


class _Grader(ConfigStruct, kw_only=True):
    type: str
    name: Text
    weight: Annotated[float, Meta(ge=0, le=1e6)] = 1
    arm: Literal["with-only", "both"] | None = None


class _Regex(_Grader, kw_only=True):
    pattern: Text
    flags: str = ""
    match: str = "contains"
    target: _Source = "last_message"


class _ToolUsed(_Grader, kw_only=True):
    tool: Text
    input_match: Text | None = None
    min: Count = 1
    max: Count | None = None


class _ToolOrder(_Grader, kw_only=True):
    before: Text | ToolFilter
    after: Text | ToolFilter


class _FileExists(_Grader, kw_only=True):
    path: Text
    exists: bool = True


class _Llm(_Grader, kw_only=True):
    criteria: Text
    focus: _Source = "last_message"


class _Baseline(_Grader, kw_only=True):
    criteria: Text
    baseline_file: Text


_GRADER_TYPES: dict[str, type[_Grader]] = {
    "regex": _Regex,
    "tool_used": _ToolUsed,
    "tool_order": _ToolOrder,
    "file_exists": _FileExists,
    "llm": _Llm,
    "baseline": _Baseline,
}
_BODY_KEYS = {"regex": "pattern", "llm": "criteria", "baseline": "criteria"}


class _Execution(ConfigStruct, kw_only=True):
    prompt: Text | None = None
    model: Text | None = None
    max_turns: Annotated[int, Meta(ge=1)] = 10
    timeout_seconds: Seconds = 300
    allowed_tools: list[Text] = []
    disallowed_tools: list[Text] = []
    append_system_prompt: str = ""
    env: dict[str, str] = {}


class _Context(ConfigStruct, kw_only=True):
    scaffold_script: Text | None = None
    history_file: Text | None = None
    add_dirs: list[Text] = []


class _Case(ConfigStruct, kw_only=True):
    schema_version: str | float = "1"
    name: Text | None = None
    description: str = ""
    expected_outcome: str = ""
    tags: list[str] = []
    plugins: list[Text] = []
    runs: Annotated[int, Meta(ge=1)] = 3
    execution: _Execution = field(default_factory=_Execution)
    context: _Context = field(default_factory=_Context)
    graders: list[dict[str, Any]] = []


def find_case_files(directory: Path) -> list[Path]:
    """Return one defining file for each case in or under `directory`."""
    files = []
    for parent, directory_names, names in directory.walk():
        if name := next((name for name in CASE_FILES if name in names), None):
            files.append(parent / name)
            directory_names.clear()
        directory_names[:] = (name for name in directory_names if name[0] != "." and name not in _SKIPPED_DIRECTORIES)
    return sorted(files)


def find_suite_directory(case_directory: Path) -> Path:
    """Return the `evals` directory that contains `case_directory`, else `case_directory` itself."""
    directory = case_directory.resolve()
    for parent in directory.parents:
        if (parent / ".git").exists() or (parent / ".claude-plugin").exists():
            break
        if parent.name == "evals":
            return parent
    return directory


def read_case(directory: Path) -> Scenario:
    """Return the scenario of the case in `directory`. Raise an error that names each unsupported feature in it."""
    case = _read_case_files(directory)
    raise_if_errors(directory, _validate_case(case, directory))
    execution = case.execution
    scenario = Scenario(
        id=case.name or directory.resolve().name,
        description=case.description or case.expected_outcome,
        category=next(iter(case.tags), None),
        clients=["claude"],
        client_args=_build_client_args(execution),
        env=execution.env | ({"ANTHROPIC_MODEL": execution.model} if execution.model else {}),
        continuation_prompt=execution.prompt,
        limits=Limits(timeout_seconds=execution.timeout_seconds),
    )
    if script := case.context.scaffold_script:
        _add_scaffold(scenario, directory, script)
    graders = list(_iter_graders(case, directory))
    if not graders:
        raise TracebenchError(f"{directory}: the case has no grader.")
    has_scored_grader = not all(_is_with_only(grader) for grader, _ in graders)
    for grader, file in graders:
        try:
            check_name = _add_check(scenario, grader, directory)
        except ConfigError as error:
            raise TracebenchError(f'{file}: grader "{grader.name}": {error}') from error
        weight = 0 if has_scored_grader and _is_with_only(grader) else grader.weight
        scenario.weights[check_name] = weight
    return scenario


def _read_case_files(directory: Path) -> _Case:
    """Return the case of case.yaml, overridden by prompt.md."""
    file, prompt_file = (directory / name for name in CASE_FILES)
    data = read_yaml(file) if file.exists() else {}
    case = convert_config(data, _Case, file)
    if not prompt_file.exists():
        return case
    front_matter, body = read_front_matter(prompt_file)
    execution = data.setdefault("execution", {})
    for key, value in front_matter.items():
        (execution if key in _Execution.__struct_fields__ else data)[key] = value
    if body:
        execution["prompt"] = body
    return convert_config(data, _Case, prompt_file)


def _validate_case(case: _Case, directory: Path) -> Iterator[ConfigError]:
    if str(case.schema_version).partition(".")[0] != "1":
        yield ConfigError("schema_version", f'"{case.schema_version}" is not supported: expected 1.x.')
    if not case.execution.prompt:
        yield ConfigError("execution.prompt", "the case has no prompt, in case.yaml or as the body of prompt.md.")
    for name in case.execution.env:
        if not name.startswith("EVAL_"):
            yield ConfigError("execution.env", f'"{name}" must start with EVAL_.')
    if case.context.history_file:
        yield ConfigError("context.history_file", "is not supported: a run cannot resume a recorded session.")
    if case.context.add_dirs:
        yield ConfigError("context.add_dirs", "is not supported. Copy the files with context.scaffold_script.")
    if len(case.plugins) > 1:
        yield ConfigError("plugins", "more than one is not supported: the arm's `plugins` decide what is loaded.")
    resolved = directory.resolve()
    for parent in (resolved, *resolved.parents):
        if parent.is_relative_to(find_suite_directory(directory)) and (parent / "mocks").is_dir():
            yield ConfigError("mocks", f"{parent / 'mocks'} is not supported: a run starts the plugin's real servers.")


def _build_client_args(execution: _Execution) -> list[str]:
    names = {rule.partition("(")[0] for rule in execution.allowed_tools if not rule.startswith("mcp__")}
    names.update(*(group for group in _TOOL_GROUPS if names.intersection(group)), _DEFAULT_TOOLS)
    args = [f"--max-turns={execution.max_turns}", f"--tools={','.join(sorted(names))}"]
    # Every run may already use these, but only on its own files.
    rules = [rule for rule in execution.allowed_tools if rule not in (*_DEFAULT_TOOLS, *_TOOL_GROUPS[0])]
    args += (f"--allowedTools={rule}" for rule in rules)
    args += (f"--disallowedTools={rule}" for rule in execution.disallowed_tools)
    if execution.append_system_prompt:
        args.append(f"--append-system-prompt={execution.append_system_prompt}")
    return args


def _add_scaffold(scenario: Scenario, directory: Path, script: str) -> None:
    """Make `scenario` run `script` from a temporary copy of `directory`, since a run cannot read the original."""
    script = os.path.normpath(script)
    paths = (path.relative_to(directory) for path in sorted(directory.rglob("*")) if path.is_file())
    names = [str(path) for path in paths if path.parts[0] not in (*CASE_FILES, "graders")]
    if script not in names:
        raise TracebenchError(f'{directory}: context.scaffold_script: "{script}" is not a file in this directory.')
    scenario.input_files = {f"{_SCAFFOLD_DIRECTORY}/{name}": name for name in names}
    command = (
        f'set -e; copy=$(mktemp -d); mv {_SCAFFOLD_DIRECTORY} "$copy/case"; chmod -R u+x "$copy"; '
        'bash "$copy/case/$1"; rm -rf "$copy"'
    )
    scenario.prepare = [["bash", "-c", command, "scaffold_script", script]]


def _iter_graders(case: _Case, directory: Path) -> Iterator[tuple[_Grader, Path]]:
    """Yield each grader of `case` and of `directory`/graders, with the file that defines it."""
    definitions = [(data, directory / CASE_FILES[0]) for data in case.graders]
    for file in sorted(directory.glob("graders/[!.]*.md", case_sensitive=False)):
        data, body = read_front_matter(file)
        if body and (key := _BODY_KEYS.get(str(data.get("type")))):
            data.setdefault(key, body)
        definitions.append(({"name": file.stem} | data, file))
    for data, file in definitions:
        type_name = str(data.get("type", ""))
        if type_name not in _GRADER_TYPES:
            raise TracebenchError(
                f'{file}: type: unknown grader "{type_name}". {suggest_name(type_name, _GRADER_TYPES)}'
            )
        yield convert_config(data, _GRADER_TYPES[type_name], file), file


def _is_with_only(grader: _Grader) -> bool:
    """Return whether `grader` only indicates that the plugin was used, so that the baseline could never pass it."""
    is_skill_check = isinstance(grader, _ToolUsed) and grader.tool == "Skill"
    return grader.arm == "with-only" or (is_skill_check and grader.arm is None)


def _add_check(scenario: Scenario, grader: _Grader, directory: Path) -> str:
    """Add the equivalent of `grader` to `scenario`, and return the name of its check."""
    name = grader.name
    match grader:
        case _ToolUsed():
            input_match = _convert_pattern("input_match", grader.input_match) if grader.input_match else None
            use = ToolUse(id=name, tool=grader.tool, input_match=input_match, min=grader.min, max=grader.max)
            scenario.tool_uses.append(use)
            return f"tool:{name}"
        case _ToolOrder():
            before, after = map(_convert_filter, (grader.before, grader.after))
            scenario.tool_order.append(ToolOrder(id=name, before=before, after=after))
            return f"order:{name}"
        case _Regex():
            pattern = _convert_pattern("pattern", grader.pattern, grader.flags)
            target = _convert_source("target", grader.target)
            minimum, maximum = _parse_match(grader.match)
            scenario.patterns.append(TextPattern(id=name, pattern=pattern, target=target, min=minimum, max=maximum))
            return f"pattern:{name}"
        case _FileExists():
            tokens = re.findall(r"\*\*/?|.", grader.path.removeprefix("./"))
            pattern = f"(?m)^{''.join(_GLOB_TOKENS.get(token) or re.escape(token) for token in tokens)}$(?<=.)"
            minimum, maximum = (1, None) if grader.exists else (0, 0)
            check = TextPattern(id=name, pattern=pattern, target="created_files", min=minimum, max=maximum)
            scenario.patterns.append(check)
            return f"pattern:{name}"
        case _Llm():
            target = _convert_source("focus", grader.focus)
            scenario.rubrics.append(RubricCriteria(id=name, criteria=grader.criteria, target=target))
        case _Baseline():
            criteria = (
                f"{grader.criteria}\n\nOn that criterion, the run must be at least as good as this reference run:\n"
                f"{read_text(directory / grader.baseline_file)}"
            )
            scenario.rubrics.append(RubricCriteria(id=name, criteria=criteria, target="trace"))
    return f"rubric:{name}"


def _convert_pattern(key: str, pattern: str, flags: str = "") -> str:
    if unsupported_flags := set(flags) - set("dgimsu"):
        raise ConfigError("flags", f'"{min(unsupported_flags)}" is not supported: expected d, g, i, m, s or u.')
    translated = translate_pattern(pattern, flags)
    for error in validate_pattern(key, translated):
        raise error
    return translated


def _convert_filter(value: str | ToolFilter) -> ToolFilter:
    if isinstance(value, str):
        return ToolFilter(tool=value)
    return ToolFilter(
        tool=value.tool, input_match=value.input_match and _convert_pattern("input_match", value.input_match)
    )


def _convert_source(key: str, source: _Source) -> Target:
    if isinstance(source, _FileSource):
        return TargetFile(file=source.path)
    if source not in _TARGETS:
        raise ConfigError(key, f'"{source}" is not supported: a run starts the plugin\'s real servers, not mocks.')
    return _TARGETS[source]


def _parse_match(match: str) -> tuple[int, int | None]:
    """Return the minimum and maximum number of matches that `match` allows."""
    if count := re.fullmatch(r"count:([0-9]{1,9})", match):
        return int(count[1]), int(count[1])
    if match not in ("contains", "not_contains"):
        raise ConfigError("match", f'expected contains, not_contains or count:N, not "{match}".')
    return (1, None) if match == "contains" else (0, 0)
