"""Loads a bench.toml: applies its defaults and `extends`, and reads its scenarios."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tracebench.errors import ConfigError, TracebenchError, suggest_name
from tracebench.suite.bench import Arm, Bench, BenchFile, Judge
from tracebench.suite.files import convert_config, raise_if_errors, read_json, read_toml
from tracebench.suite.patterns import validate_pattern
from tracebench.suite.placeholders import expand_placeholders, find_variable_names
from tracebench.suite.scenario import Repository, Task
from tracebench.suite.scenario_loader import (
    load_tasks,
    normalize_scenario,
    resolve_repository_directory,
    validate_allowed_commands,
    validate_client,
    validate_scenario,
)

_JSON_KEYS = ("hooks", "mcp", "settings")
_DIRECTORY_KEYS = ("plugins", "skills", "canned")
_PATH_KEYS = (*_JSON_KEYS, *_DIRECTORY_KEYS, "instructions")


def load_bench(path: str | Path, excluded_paths: Iterable[Path] = ()) -> Bench:
    """Load and validate the bench file `path`, or the bench.toml in the directory `path`.

    Relative paths in the result start with `{bench}/`, so that they stay valid on another machine. `excluded_paths`
    and the bench file are excluded from every work tree.
    """
    path = Path(path) / "bench.toml" if Path(path).is_dir() else Path(path)
    if not path.exists():
        raise TracebenchError(f"{path}: no such bench. Create one with `tracebench init`.")
    data = read_toml(path)
    file = convert_config(data, BenchFile, path)
    arms = {name: _anchor_paths(convert_config(_merge_arm_keys(data, name, path), Arm, path)) for name in file.arms}
    if file.judge:
        file.judge = _inherit_login(file.judge, file)
        raise_if_errors(path, _validate_judge(file.judge))
    raise_if_errors(path, (error for name in arms for error in _validate_arm(name, arms, data, path)))

    hidden_paths = list(map(str, (path.resolve(), *excluded_paths)))
    arm_names_by_specs = {tuple(arm.scenarios): name for name, arm in arms.items()}
    tasks_by_specs = {}
    for specs, name in arm_names_by_specs.items():
        tasks = _load_arm_tasks(specs, _get_key_path(data, name, "scenarios"), data, file, path)
        tasks_by_specs[specs] = [replace(task, answer_key=[*task.answer_key, *hidden_paths]) for task in tasks]

    scenario_ids = {task.scenario.id for tasks in tasks_by_specs.values() for task in tasks}
    smoke_errors = [
        ConfigError("smoke", f'no scenario "{scenario_id}". {suggest_name(scenario_id, scenario_ids)}')
        for scenario_id in file.smoke
        if scenario_id not in scenario_ids
    ]
    raise_if_errors(path, smoke_errors)
    grader_paths = [str(expand_bench_placeholders(_anchor_path(name), path)) for name in file.graders]
    return Bench(
        path=str(path.resolve()),
        file=replace(file, graders=grader_paths),
        arms=arms,
        tasks={name: tasks_by_specs[tuple(arm.scenarios)] for name, arm in arms.items()},
    )


def expand_bench_placeholders(value: Any, path: Path) -> Any:
    """Expand what is known outside a run in `value`: `${VAR}`, and `{bench}` for the bench file `path`."""
    return expand_placeholders(value, {"bench": str(path.resolve().parent)}, os.environ)


def require_variables(bench: Bench, arms: Iterable[str]) -> None:
    """Raise an error if `build`, `prepare` or one of `arms` in `bench` references an unset `${VAR}`."""
    values = {"build": bench.file.build, "prepare": bench.file.prepare}
    values |= {f"arms.{name}.{key}": value for name in arms for key, value in asdict(bench.arms[name]).items()}
    errors = [
        ConfigError(key, f"${{{name}}} is not set. To let a shell expand it, write $NAME without braces.")
        for key, value in values.items()
        for name in find_variable_names(value)
        if name not in os.environ and name != "HOME"
    ]
    raise_if_errors(bench.path, errors)


def require_repository(task: Task, config_path: Path | str) -> None:
    """Raise an error for the file `config_path` if the repository of `task` does not exist."""
    if task.repository is not None and not Path(task.repository).is_dir():
        raise_if_errors(config_path, [ConfigError("repository.path", f"{task.repository}: no such directory.")])


def _merge_arm_keys(data: dict[str, Any], name: str, path: Path) -> dict[str, Any]:
    """Return the keys of arm `name`: the top-level defaults, overridden by each ancestor and then by the arm.

    The `env` and `settings` tables are merged. `label` is not inherited from an ancestor.
    """
    arms = data["arms"]
    lineage = [name]
    while (parent := arms[lineage[-1]].get("extends")) is not None:
        key_path = f"arms.{lineage[-1]}.extends"
        if parent not in arms:
            raise_if_errors(path, [ConfigError(key_path, f'no arm "{parent}". {suggest_name(parent, arms)}')])
        if parent in lineage:
            raise_if_errors(path, [ConfigError(key_path, f"inheritance cycle: {' -> '.join([*lineage, parent])}.")])
        lineage.append(parent)
    if "extends" in data:
        message = "is only valid in an arm. Every arm already inherits the top-level keys."
        raise_if_errors(path, [ConfigError("extends", message)])
    merged = {key: value for key, value in data.items() if key in Arm.__struct_fields__}
    for ancestor in reversed(lineage):
        for key, value in arms[ancestor].items():
            if key in ("env", "settings") and isinstance(value, dict) and isinstance(merged.get(key), dict):
                merged[key] = merged[key] | value
            elif key != "label" or ancestor == name:
                merged[key] = value
    return merged


def _anchor_path(path: str) -> str:
    """Prefix `path` with `{bench}/`, unless it is absolute or starts with a placeholder or variable."""
    return path if path.startswith(("{", "$")) else os.path.join("{bench}", os.path.expanduser(path))


def _anchor_paths(arm: Arm) -> Arm:
    changes: dict[str, Any] = {}
    for key in (*_PATH_KEYS, "mounts"):
        value = getattr(arm, key)
        if isinstance(value, str):
            changes[key] = _anchor_path(value)
        elif isinstance(value, list):
            changes[key] = list(map(_anchor_path, value))
    if arm.executable and "/" in arm.executable:
        changes["executable"] = _anchor_path(arm.executable)
    return replace(arm, **changes)


def _get_key_path(data: dict[str, Any], arm_name: str, key: str) -> str:
    """Return the key path under which to report `key`: the top-level one if the arm uses the default."""
    return key if key in data and key not in data["arms"][arm_name] else f"arms.{arm_name}.{key}"


def _validate_arm(name: str, arms: dict[str, Arm], data: dict[str, Any], path: Path) -> Iterator[ConfigError]:
    if not name.strip():
        yield ConfigError("arms", "an arm name must not be empty.")
    if not arms[name].scenarios:
        yield ConfigError("scenarios", 'expected at least one entry, such as scenarios = ["builtin:memory"].')
    for error in (*_validate_arm_values(arms[name], arms), *_validate_arm_files(arms[name], path, "build" in data)):
        yield ConfigError(_get_key_path(data, name, error.key), error.message)


def _validate_arm_values(arm: Arm, arms: dict[str, Arm]) -> Iterator[ConfigError]:
    yield from validate_client("client", arm.client)
    if arm.baseline is not None and arm.baseline not in arms:
        yield ConfigError("baseline", f'no arm "{arm.baseline}". {suggest_name(arm.baseline, arms)}')
    yield from validate_allowed_commands("allow", arm.allow)
    for key, variables in ("env", arm.env), ("pass_env", arm.pass_env):
        for variable in variables:
            if not variable or "=" in variable:
                # The text after "=" may be a credential, so the message omits it.
                yield ConfigError(key, f'"{variable.partition("=")[0]}=…": expected a variable name without a value.')
    if arm.document_pattern is not None:
        yield from validate_pattern("document_pattern", arm.document_pattern)


def _inherit_login(judge: Judge, file: BenchFile) -> Judge:
    """Return `judge` with the top-level keys of `file` that start and sign in the bench's client, if it uses that."""
    if judge.url is None and judge.client in (None, file.client):
        judge = replace(judge, client=file.client, env=file.env | judge.env, pass_env=file.pass_env + judge.pass_env)
        judge.executable = judge.executable or (None if judge.command else file.executable)
    if judge.executable and "/" in judge.executable:
        judge.executable = _anchor_path(judge.executable)
    return judge


def _validate_judge(judge: Judge) -> Iterator[ConfigError]:
    if (judge.client is None) == (judge.url is None):
        yield ConfigError("judge", 'set exactly one of "client" and "url".')
    elif judge.client is not None:
        yield from validate_client("judge.client", judge.client)
        if judge.api_key_env:
            yield ConfigError("judge.api_key_env", 'is only valid with "url". A client signs in as an arm does.')
    else:
        if not re.match(r"https?://[^/@\s]+(/\S*)?$|\$\{", judge.url or ""):
            message = "expected an http or https URL without credentials, such as http://localhost:8080/v1."
            yield ConfigError("judge.url", message)
        if judge.model is None:
            yield ConfigError("judge.model", 'is required with "url".')
        for key in ("executable", "command", "settings", "env", "pass_env"):
            if getattr(judge, key):
                yield ConfigError(f"judge.{key}", 'is only valid with "client".')


def _validate_arm_files(arm: Arm, bench_path: Path, has_build: bool) -> Iterator[ConfigError]:
    for key in _PATH_KEYS:
        value = expand_bench_placeholders(getattr(arm, key), bench_path)
        if not isinstance(value, str | list):
            continue
        paths = [value] if isinstance(value, str) else value
        for path in paths:
            # `build` may create the file, or its path may contain a placeholder that only a run can expand.
            if Path(path).exists() or not (has_build or "{" in path):
                yield from _validate_file(key, Path(path))


def _validate_file(key: str, path: Path) -> Iterator[ConfigError]:
    if key in _DIRECTORY_KEYS:
        if not path.is_dir():
            yield ConfigError(key, f"{path}: no such directory.")
        return
    if key == "instructions":
        if not path.is_file():
            yield ConfigError(key, f"{path}: no such file.")
        return
    try:
        content = read_toml(path) if path.suffix.lower() == ".toml" else read_json(path, allow_comments=True)
    except TracebenchError as error:
        yield ConfigError(key, str(error))
        return
    if not isinstance(content, dict):
        yield ConfigError(key, f"{path}: expected a JSON object.")


def _load_arm_tasks(specs: tuple[str, ...], key: str, data: dict[str, Any], file: BenchFile, path: Path) -> list[Task]:
    """Load the scenarios of `specs`, the value of `key` in the bench at `path`, and apply the bench's overrides."""
    expanded_specs = expand_bench_placeholders(list(specs), path)
    errors = [
        ConfigError(key, f"{spec}: no such file or directory.")
        for spec in expanded_specs
        if not spec.startswith("builtin:") and not (path.parent / os.path.expanduser(spec)).exists()
    ]
    raise_if_errors(path, errors)
    tasks = [_apply_overrides(task, data, file, path) for task in load_tasks(expanded_specs, path.parent)]
    for task in tasks:
        raise_if_errors(path, validate_scenario(task.scenario))
        require_repository(task, path if file.repository else task.file)
    return tasks


def _apply_overrides(task: Task, data: dict[str, Any], file: BenchFile, path: Path) -> Task:
    """Return `task` with the `limits`, `cwd`, `match` and `repository` keys that the bench sets in `data`."""
    scenario = task.scenario
    limits = {key: getattr(file.limits, key) for key in data.get("limits", {})}
    scenario = replace(scenario, limits=replace(scenario.limits, **limits), cwd=file.cwd or scenario.cwd)
    if file.match != "asserted":
        scenario.expected_facts = [replace(fact, match=fact.match or file.match) for fact in scenario.expected_facts]
    if file.repository is not None:
        overrides = {"path": data["repository"]} if isinstance(file.repository, str) else data["repository"]
        # The scenario's `revision` and `exclude` apply unless the bench sets them.
        keys = msgspec.to_builtins(scenario.repository or {}) | expand_bench_placeholders(overrides, path)
        repository = msgspec.convert(keys, Repository)
        scenario = replace(scenario, repository=repository)
        task = replace(task, repository=resolve_repository_directory(repository, path))
    return replace(task, scenario=normalize_scenario(scenario))
