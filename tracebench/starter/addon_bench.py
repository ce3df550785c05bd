"""Builds the files of a bench in which an add-on is the only difference from the baseline."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from tracebench.drivers.base import load_driver
from tracebench.errors import TracebenchError
from tracebench.starter.addon import Addon, ConfigFile
from tracebench.suite.bench import Arm
from tracebench.suite.evals.plugin_eval import find_case_files
from tracebench.suite.evals.skill_evals import is_evals_file, is_trigger_list
from tracebench.suite.files import read_json
from tracebench.suite.placeholders import map_strings
from tracebench.suite.scenario import Scenario
from tracebench.suite.scenario_loader import load_tasks
from tracebench.text import format_count

_MODELS = {"claude": "claude-sonnet-4-5", "codex": "gpt-5.5", "gemini": "gemini-3.1-pro-preview"}
_INTERPRETERS = {".py": ["python", "python3"], ".js": ["node"], ".mjs": ["node"], ".sh": ["bash", "sh"]}
_MEMORY_WORDS = re.compile(r"\bmemor(y|ies)\b(?![ -](leak|safe|usage))|\b(mem0?|remembers?|recalls?)\b", re.IGNORECASE)
_ROOT_VARIABLE = (
    r"\$\{?(?:(?:CLAUDE|GEMINI|CURSOR)_PROJECT_DIR|(?:CLAUDE_)?PLUGIN_ROOT|extensionPath|workspaceFolder)\}?"
)
_RELATIVE_PATH = re.compile(r"(?<![^\s\"'=])(?:\.\.?/|[\w.-]+/|(?=[\w-]+\.(?:py|[cm]?js|ts|sh)\b))[\w./-]+")
_OVERHEAD_FILE = "scenarios/overhead.json"
_OVERHEAD_SCENARIO = {
    "$schema": "../schemas/scenario.schema.json",
    "id": "overhead",
    "description": "A question that needs no add-on, and so shows what it costs when unused.",
    "continuation_prompt": "What is 17 times 23?",
    "patterns": [{"id": "product", "pattern": r"\b391\b"}],
}
_HEADER = """\
#:schema ./schemas/bench.schema.json
#
#   tracebench run --rehearse        free, and needs no login: does the add-on load, and what does it add?
#   tracebench run --budget-usd 10   the live comparison
"""


class AddonBench(Struct, kw_only=True):
    files: dict[str, str] = {}
    """The text of each file, by its path in the bench's directory."""
    messages: list[str] = []
    """What was detected, and what was omitted."""


class _Evals(Struct, kw_only=True):
    paths: list[Path] = []
    scenarios: list[Scenario] = []
    trigger_paths: list[Path] = []


def build_addon_bench(addon: Addon, directory: Path) -> AddonBench:
    """Return the bench for `addon`, with paths that are relative to `directory`."""
    directory = directory.resolve()
    bench = AddonBench(messages=[f"Add-on: {' and '.join(addon.kinds)}, run with {addon.client}."])
    arm = _build_arm(addon, directory, bench)
    if errors := load_driver(addon.client).validate_arm(Arm(client=addon.client, **arm)):
        raise TracebenchError("\n".join(f"--client: {error}." for error in errors))
    evals = _find_evals(addon, bench.messages)
    keys: dict[str, Any] = {"client": addon.client, "model": _MODELS.get(addon.client)}
    keys |= _select_scenarios(addon, evals, directory, bench)
    keys |= {"repetitions": 5, "smoke_rehearsal": True}
    sections = [_HEADER, _format_keys(keys)]
    if any(scenario.rubrics for scenario in evals.scenarios):
        sections.append(f"# Decides the rubrics of live runs.\n[judge]\n{_format_keys({'model': keys['model']})}")
    sections += ["[arms.baseline]\n", f"[arms.addon]\n{_format_keys({'baseline': 'baseline', **arm})}"]
    if evals.trigger_paths:
        trigger_keys = {**arm, "scenarios": [_get_relative_path(path, directory) for path in evals.trigger_paths]}
        bench.files["triggers.toml"] = "\n".join([
            "#:schema ./schemas/bench.schema.json\n# Whether the skills trigger. An arm without them has no result.\n",
            _format_keys({key: keys[key] for key in ("client", "model")} | {"repetitions": 3, "smoke_rehearsal": True}),
            f"[arms.addon]\n{_format_keys(trigger_keys)}",
        ])  # fmt: skip
        bench.messages.append("Its trigger lists need no baseline, so they have their own bench, triggers.toml.")
    bench.files = {"bench.toml": "\n".join(sections), **bench.files}
    return bench


def _select_scenarios(addon: Addon, evals: _Evals, directory: Path, bench: AddonBench) -> dict[str, Any]:
    """Return the bench keys that depend on the scenarios, and add the `overhead` scenario to `bench` if it is used."""
    if not evals.paths and _MEMORY_WORDS.search(addon.description):
        bench.messages.append("Scenarios: builtin:memory, since the add-on has no task evals to use.")
        # The scripted model recalls what hooks inject, but it does not know which tools to call.
        smoke = [] if addon.plugins or addon.hooks else ["negative-control"]
        return {"scenarios": ["builtin:memory"], "smoke": smoke, "primary": ["recall", "run_cost_usd"]}
    source = f"{format_count(len(evals.scenarios), 'eval')} of the add-on" if evals.paths else "builtin:coding"
    bench.messages.append(f"Scenarios: {source}, and `overhead`, which a rehearsal runs.")
    bench.files[_OVERHEAD_FILE] = _format_json(_OVERHEAD_SCENARIO)
    specs = [_get_relative_path(path, directory) for path in evals.paths] or ["builtin:coding"]
    return {
        "scenarios": [*specs, _OVERHEAD_FILE],
        "smoke": ["overhead"],  # The scripted model can pass no other scenario.
        "primary": ["pass_rate", "cost_usd"],
        "allow": _list_interpreters(addon),
    }


def _build_arm(addon: Addon, directory: Path, bench: AddonBench) -> dict[str, Any]:
    """Return the arm keys that load `addon`. Add a copy of each file that needs other paths to `bench`."""
    arm: dict[str, Any] = {}
    for key in ("plugins", "skills", "instructions"):
        if paths := getattr(addon, key):
            arm[key] = [_get_relative_path(path, directory) for path in paths]
    for key, table_key, config in (("hooks", "hooks", addon.hooks), ("mcp", "mcpServers", addon.mcp)):
        if config is None:
            continue
        table = _anchor_commands(config, addon.root, directory, quote=key == "hooks")
        if "CLAUDE_PLUGIN_ROOT" in json.dumps(config.table):  # The scripts of such a file may read it too.
            arm["env"] = {"CLAUDE_PLUGIN_ROOT": f"{{bench}}/{_get_relative_path(addon.root, directory)}"}
        if table == config.table and config.is_usable:
            arm[key] = _get_relative_path(config.path, directory)
        else:
            arm[key] = f"addon-{key}.json"
            bench.files[arm[key]] = _format_json({table_key: table})
            bench.messages.append(f"{arm[key]} is a copy of {config.path.name} that works in a run's work tree.")
    return arm


def _anchor_commands(config: ConfigFile, root: Path, directory: Path, *, quote: bool) -> dict[str, Any]:
    """Return `config.table` with the paths of the add-on's files under `root` made relative to `{bench}`.

    Such paths assume that the client runs in `root`. With `quote`, they are parts of shell commands.
    """

    def anchor_path(path: Path, match: re.Match[str]) -> str:
        anchored = f"{{bench}}/{_get_relative_path(path, directory)}"
        is_quoted = match.string.count('"', 0, match.start()) % 2 or match.string.count("'", 0, match.start()) % 2
        return f'"{anchored}"' if quote and not is_quoted else anchored

    def anchor_variable(match: re.Match[str]) -> str:
        return anchor_path(root, match) if (root / match[1]).is_file() else match[0]

    def anchor_relative_path(match: re.Match[str]) -> str:
        path = next((base / match[0] for base in (root, config.path.parent) if (base / match[0]).is_file()), None)
        return anchor_path(path, match) if path else match[0]

    def anchor_text(text: str) -> str:
        text = _RELATIVE_PATH.sub(anchor_relative_path, text)
        return re.sub(rf'{_ROOT_VARIABLE}(?="?/([\w./-]+))', anchor_variable, text)

    def anchor_node(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(anchor_node, node))
        if not isinstance(node, dict):
            return node
        return {
            key: map_strings(value, anchor_text) if key in ("command", "args") else anchor_node(value)
            for key, value in node.items()
        }

    return {name: anchor_node(entry) for name, entry in config.table.items()}


def _find_evals(addon: Addon, messages: list[str]) -> _Evals:
    """Return the evals of `addon` that load. Append the reason for each other one to `messages`."""
    evals = _Evals()
    ids: set[str] = set()
    trigger_prompts: set[str | None] = set()
    unused_paths = []
    for path, is_triggers in _iter_eval_paths(addon):
        try:
            scenarios = [task.scenario for task in load_tasks([path])]
            if any(scenario.clients and addon.client not in scenario.clients for scenario in scenarios):
                raise TracebenchError(f"{path}: does not support the client {addon.client}.")
            if duplicate_ids := ids & {scenario.id for scenario in scenarios}:
                raise TracebenchError(f'{path}: another eval has the id "{min(duplicate_ids)}".')
            prompts = {scenario.continuation_prompt for scenario in scenarios}
            if is_triggers and prompts <= trigger_prompts:
                raise TracebenchError(f"{path}: another trigger list has all of its queries.")
        except TracebenchError as error:
            messages.append(f"Not used: {error}")
            unused_paths.append(path)
            continue
        ids.update(scenario.id for scenario in scenarios)
        if is_triggers:
            trigger_prompts |= prompts
            evals.trigger_paths.append(path)
        else:
            evals.paths.append(path)
            evals.scenarios += scenarios
    suite = addon.root / addon.evals_directory
    case_paths = [path for path in evals.paths if path.is_dir()]
    if case_paths and not any(path.is_dir() for path in unused_paths):
        # Naming the directory includes the cases that are added later.
        evals.paths = [suite, *(path for path in evals.paths if path not in case_paths)]
    return evals


def _iter_eval_paths(addon: Addon) -> Iterator[tuple[Path, bool]]:
    """Yield each case directory, evals.json and trigger list of `addon`, and whether it is a trigger list."""
    suite = addon.root / addon.evals_directory
    yield from ((file.parent, False) for file in find_case_files(suite))
    skills = addon.list_skill_directories()
    directories = dict.fromkeys([suite, *(path for skill in skills for path in (skill, skill / "evals"))])
    for file in (file for directory in directories if skills for file in sorted(directory.glob("*.json"))):
        try:
            data = read_json(file)
        except TracebenchError:
            data = {"evals": None} if "eval" in file.name or "trigger" in file.name else None  # Loading reports it.
        if is_evals_file(data) or is_trigger_list(data):
            yield file, is_trigger_list(data)


def _list_interpreters(addon: Addon) -> list[str]:
    """Return the commands that run the scripts of the skills of `addon`."""
    suffixes = {file.suffix for skill in addon.list_skill_directories() for file in skill.glob("scripts/**/*")}
    return sorted({command for suffix in suffixes for command in _INTERPRETERS.get(suffix, ())})


def _get_relative_path(path: Path, directory: Path) -> str:
    return os.path.relpath(path.parent.resolve() / path.name, directory)


def _format_keys(keys: dict[str, Any]) -> str:
    """Return the non-empty values of `keys` as TOML, whose strings, numbers and arrays are written as in JSON."""
    lines = []
    for key, value in keys.items():
        if isinstance(value, dict):
            lines.append(_format_keys({f"{key}.{name}": item for name, item in value.items()}))
        elif value:
            lines.append(f"{key} = {json.dumps(value, ensure_ascii=False)}\n")
    return "".join(lines)


def _format_json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"
