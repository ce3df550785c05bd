"""Finds scenario files, validates them and loads them as tasks."""

import posixpath
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from os.path import expanduser
from pathlib import Path

from msgspec.structs import fields, replace

from tracebench.errors import ConfigError, TracebenchError, suggest_name
from tracebench.log.events import PHASES
from tracebench.plugins import list_clients
from tracebench.resources import RESOURCE_DIRECTORY
from tracebench.suite.evals.plugin_eval import CASE_FILES, find_case_files, find_suite_directory, read_case
from tracebench.suite.evals.skill_evals import convert_evals, convert_triggers, is_evals_file, is_trigger_list
from tracebench.suite.files import convert_config, raise_if_errors, read_bytes, read_json
from tracebench.suite.goals import EXPECTATIONS_FILE, GOALS_FILE, read_goals
from tracebench.suite.patterns import validate_pattern
from tracebench.suite.scenario import Expectations, Repository, Scenario, Task, TextPattern, ToolUse

# `generate` writes it beside its scenarios. It describes later commits, so it is part of the answer key.
GENERATION_RESULTS_FILE = "generate.jsonl"


def load_tasks(specs: Iterable[str | Path], base: Path = Path()) -> list[Task]:
    """Load the scenarios of `specs`, or raise one error that lists the errors of every file.

    A spec is a JSON file, a directory, a goals.md, a `claude plugin eval` case or `builtin:NAME`. Relative paths start
    at `base`. The scenarios' repositories need not exist.
    """
    files = {file.resolve(): file for spec in specs for file in _find_scenario_files(str(spec), base)}
    tasks: dict[str, Task] = {}
    errors = []
    for file in files.values():
        try:
            for task in _load_file(file):
                scenario_id = task.scenario.id
                if duplicate := tasks.get(scenario_id):
                    message = f'"{scenario_id}" is also the id of a scenario in {duplicate.file}.'
                    raise_if_errors(file, [ConfigError("id", message)])
                tasks[scenario_id] = task
        except TracebenchError as error:
            errors.append(str(error))
    if errors:
        raise TracebenchError("\n".join(errors))
    # An unselected scenario in the same directory often contains the same answers.
    directories = {file.parent for file in files}
    answer_key = {path for directory in directories for path in _iter_answer_key_paths(directory)}
    answer_key.update(str(find_suite_directory(file.parent)) for file in files if file.name in CASE_FILES)
    return [replace(task, answer_key=sorted({*task.answer_key, *answer_key})) for task in tasks.values()]


def load_task(spec: str | Path, scenario_id: str | None = None) -> Task:
    """Load the scenario `scenario_id` from `spec`. If `scenario_id` is None, `spec` must contain only one."""
    tasks = {task.scenario.id: task for task in load_tasks([spec])}
    if scenario_id is None and len(tasks) > 1:
        raise TracebenchError(f"{spec}: contains {len(tasks)} scenarios. Select one with --id: {', '.join(tasks)}.")
    if scenario_id is not None and scenario_id not in tasks:
        raise TracebenchError(f'{spec}: no scenario "{scenario_id}". {suggest_name(scenario_id, tasks)}')
    return tasks[scenario_id or next(iter(tasks))]


def resolve_repository_directory(repository: Repository, config_path: Path) -> str:
    """Resolve `repository.path` relative to the file `config_path`. "." means the enclosing git checkout, if any."""
    directory = (config_path.resolve().parent / expanduser(repository.path)).resolve()
    if Path(repository.path) == Path():
        for ancestor in (directory, *directory.parents):
            if (ancestor / ".git").exists():
                return str(ancestor)
    return str(directory)


def normalize_scenario(scenario: Scenario) -> Scenario:
    """Return `scenario` with its paths in git's form. Otherwise a forbidden `./a.py` would never match."""
    expectations = scenario.expectations
    return replace(
        scenario,
        cwd=posixpath.normpath(scenario.cwd),
        files=[replace(file, path=posixpath.normpath(file.path)) for file in scenario.files],
        input_files={posixpath.normpath(path): source for path, source in scenario.input_files.items()},
        hidden_files={posixpath.normpath(path): source for path, source in scenario.hidden_files.items()},
        expectations=replace(
            expectations,
            expected_changed_files=list(map(posixpath.normpath, expectations.expected_changed_files)),
            forbidden_changed_files=list(map(posixpath.normpath, expectations.forbidden_changed_files)),
        ),
    )


def validate_scenario(scenario: Scenario) -> Iterator[ConfigError]:
    """Yield an error for each constraint that `scenario` violates and that its schema cannot express."""
    if (scenario.continuation_prompt is None) == (not scenario.continuation_messages):
        message = 'set exactly one of "continuation_prompt" and "continuation_messages".'
        yield ConfigError("continuation_prompt", message)
    max_turns = scenario.limits.max_turns
    for phase in PHASES:
        turn_count = len(scenario.get_prompts(phase))
        if max_turns is not None and turn_count > max_turns:
            message = f"is {max_turns}, but the {phase} phase of {scenario.id} has {turn_count} messages."
            yield ConfigError("limits.max_turns", message)
    yield from _validate_unique_names("expected_facts", (fact.id for fact in scenario.expected_facts))
    yield from _validate_unique_names("forbidden_facts", (fact.id for fact in scenario.forbidden_facts))
    for index, fact in enumerate(scenario.forbidden_facts):
        if fact.match == "asserted":
            yield ConfigError(f"forbidden_facts[{index}].match", 'a forbidden fact always matches as "substring".')
    yield from _validate_unique_names("expected_skills", scenario.expected_skills)
    yield from _validate_unique_names("forbidden_skills", scenario.forbidden_skills)
    for name in sorted({*scenario.expected_skills} & {*scenario.forbidden_skills}):
        yield ConfigError("forbidden_skills", f'"{name}" is also in "expected_skills".')
    yield from _validate_unique_names("validators", (validator.name for validator in scenario.validators))
    yield from _validate_counted_checks(scenario)
    if scenario.client_args and len(scenario.clients) != 1:
        yield ConfigError("client_args", 'needs exactly one client in "clients".')
    yield from _validate_paths("input_files", scenario.input_files)
    for client in scenario.clients:
        yield from validate_client("clients", client)
    yield from validate_allowed_commands("allow", scenario.allow)
    yield from _validate_paths("cwd", [scenario.cwd])
    yield from _validate_paths("files", (file.path for file in scenario.files))
    yield from _validate_paths("hidden_files", scenario.hidden_files)
    for index, validator in enumerate(scenario.validators):
        if validator.junit:
            yield from _validate_paths(f"validators[{index}].junit", [posixpath.normpath(validator.junit)])
        elif validator.required_tests:
            message = 'needs "junit", the path of the report that lists them.'
            yield ConfigError(f"validators[{index}].required_tests", message)
        if validator.ignore_exit_code and not validator.required_tests:
            message = 'needs "required_tests", which then decide whether the validator passes.'
            yield ConfigError(f"validators[{index}].ignore_exit_code", message)
    for index, file in enumerate(scenario.files):
        if file.contains and not file.exists:
            yield ConfigError(f"files[{index}]", '"contains" must be empty if "exists" is false.')
    for field in fields(Expectations):
        key = f"expectations.{field.encode_name}"
        values = getattr(scenario.expectations, field.name)
        if field.name.endswith(("_patterns", "_commands")):
            for index, pattern in enumerate(values):
                yield from validate_pattern(f"{key}[{index}]", pattern)
        elif isinstance(values, list):
            yield from _validate_paths(key, values)


def _validate_counted_checks(scenario: Scenario) -> Iterator[ConfigError]:
    """Yield the errors of `patterns`, `tool_uses`, `tool_order` and the targets of `rubrics` in `scenario`."""
    for key, prefix in (
        ("patterns", "pattern:"),
        ("tool_uses", "tool:"),
        ("tool_order", "order:"),
        ("rubrics", "rubric:"),
    ):
        rules = getattr(scenario, key)
        check_names = {prefix + rule.id for rule in rules}
        for name in scenario.weights:
            if name.startswith(prefix) and name not in check_names:
                yield ConfigError("weights", f'no check "{name}". {suggest_name(name, check_names)}')
        yield from _validate_unique_names(key, (rule.id for rule in rules))
        for rule in rules:
            key_path = f'{key} "{rule.id}"'
            if isinstance(rule, TextPattern | ToolUse) and rule.max is not None and rule.max < rule.min:
                yield ConfigError(key_path, f'"max" is {rule.max}, but "min" is {rule.min}, so it can never pass.')
            if path := getattr(getattr(rule, "target", None), "file", None):
                yield from _validate_paths(key_path, [path])
    filters = [*scenario.tool_uses, *(side for rule in scenario.tool_order for side in (rule.before, rule.after))]
    for tool_filter in filters:
        yield from validate_pattern("input_match", tool_filter.input_match or "")
    for index, rule in enumerate(scenario.patterns):
        yield from validate_pattern(f"patterns[{index}].pattern", rule.pattern)


def validate_client(key: str, client: str) -> Iterator[ConfigError]:
    """Yield an error for `key` if `client` is not the name of a client."""
    clients = list_clients()
    if client not in clients:
        yield ConfigError(key, f'unknown client "{client}". {suggest_name(client, clients)}')


def validate_allowed_commands(key: str, commands: Iterable[str]) -> Iterator[ConfigError]:
    """Yield an error for `key` for each of `commands` that has invalid shell quoting."""
    for command in commands:
        try:
            shlex.split(command)
        except ValueError as error:
            yield ConfigError(key, f"`{command}` is not a valid command prefix: {error}.")


def _validate_unique_names(key: str, names: Iterable[str]) -> Iterator[ConfigError]:
    for name, count in Counter(names).items():
        if count > 1:
            yield ConfigError(key, f'"{name}" must be unique, but occurs {count} times.')


def _validate_paths(key: str, paths: Iterable[str]) -> Iterator[ConfigError]:
    for path in paths:
        if "\\" in path or "\0" in path or path != path.strip():
            yield ConfigError(key, f'"{path}": expected a path with forward slashes and no surrounding whitespace.')
        elif path.split("/")[0] in ("", ".."):
            yield ConfigError(key, f'"{path}" is outside the work tree. Use a path relative to the repository root.')


def _find_scenario_files(spec: str, base: Path) -> list[Path]:
    path = base / expanduser(spec)
    if spec.startswith("builtin:"):
        suites = {entry.name: entry for entry in (RESOURCE_DIRECTORY / "scenarios").iterdir() if entry.is_dir()}
        name = spec.removeprefix("builtin:")
        if name not in suites:
            raise TracebenchError(f'no built-in suite "{name}". {suggest_name(name, suites)}')
        path = suites[name]
    if not path.is_dir():
        return [_find_sibling(path, GOALS_FILE) if path.name.lower() == EXPECTATIONS_FILE else path]
    files = [
        file
        for file in _list_candidate_files(path)
        if file.name.lower() != EXPECTATIONS_FILE and not _is_unrelated_json(file)
    ]
    if any((path / name).exists() for name in CASE_FILES):
        files = []  # They are the case's fixtures.
    # The directories beside ordinary scenarios contain their repositories and hidden files.
    if not files or path.resolve().name == "evals":
        files += find_case_files(path)
    if not files:
        raise TracebenchError(
            f"{path}: no scenario (a .json file or a {GOALS_FILE}) is directly in this directory, "
            f"and no {' or '.join(CASE_FILES)} is under it."
        )
    return files


def _list_candidate_files(directory: Path) -> list[Path]:
    visible_files = (file for file in sorted(directory.iterdir()) if not file.name.startswith("."))
    return [file for file in visible_files if file.suffix.lower() == ".json" or file.name.lower() == GOALS_FILE]


def _is_unrelated_json(file: Path) -> bool:
    """Return whether `file` is a JSON object with no scenario key, such as an arm's hooks.json."""
    try:
        data = read_json(file)
    except TracebenchError:
        return False  # It may be a malformed scenario, whose error the loader must report.
    scenario_keys = set(Scenario.__struct_fields__) - {"description", "env"}
    return isinstance(data, dict) and scenario_keys.isdisjoint(data) and not is_evals_file(data)


def _find_sibling(file: Path, name: str) -> Path:
    """Return the path of `name` in the directory of `file`, matched case-insensitively if it exists."""
    return next((other for other in file.parent.glob("*") if other.name.lower() == name), file.with_name(name))


def _load_file(file: Path) -> list[Task]:
    if file.name in CASE_FILES:
        return [_create_eval_task(read_case(file.parent), file, find_suite_directory(file.parent))]
    if file.suffix.lower() == ".md":
        checks_file = _find_sibling(file, EXPECTATIONS_FILE)
        return [_create_task(scenario, file, checks_file) for scenario in read_goals(file, checks_file)]
    data = read_json(file)
    if not (is_evals_file(data) or is_trigger_list(data)):
        return [_create_task(convert_config(data, Scenario, file), file, file)]
    scenarios = convert_evals(data, file) if is_evals_file(data) else convert_triggers(data, file)
    suite = file.resolve().parent if file.resolve().parent.name == "evals" else file.resolve()
    return [_create_eval_task(scenario, file, suite) for scenario in scenarios]


def _create_eval_task(scenario: Scenario, file: Path, suite: Path) -> Task:
    """Return the task of an eval in another tool's format. All of `suite`, a directory or file, is its answer key."""
    return replace(_create_task(scenario, file, file), answer_key=[str(suite)])


def _create_task(scenario: Scenario, file: Path, checks_file: Path) -> Task:
    """Validate `scenario` and read the files that it references. `checks_file` is `file`, except for a goals.md."""
    scenario = normalize_scenario(scenario)
    raise_if_errors(checks_file, validate_scenario(scenario))
    answer_key = {file.resolve(), checks_file.resolve()}

    def read_referenced_file(key: str, name: str) -> bytes:
        path = file.resolve().parent / name
        try:
            data = read_bytes(path)
        except TracebenchError as error:
            raise TracebenchError(f"{file}: {key}: {error}") from error
        answer_key.add(path.resolve())
        return data

    return Task(
        scenario=scenario,
        file=str(file.resolve()),
        repository=resolve_repository_directory(scenario.repository, file) if scenario.repository else None,
        hidden={path: read_referenced_file("hidden_files", source) for path, source in scenario.hidden_files.items()},
        inputs={path: read_referenced_file("input_files", source) for path, source in scenario.input_files.items()},
        solution=read_referenced_file("solution", scenario.solution) if scenario.solution else None,
        answer_key=list(map(str, answer_key)),
    )


def _iter_answer_key_paths(directory: Path) -> Iterator[str]:
    """Yield the answer key paths of every valid scenario in `directory`."""
    if not directory.is_dir():
        return
    yield from map(str, directory.glob(GENERATION_RESULTS_FILE))
    for file in _list_candidate_files(directory):
        with suppress(TracebenchError):
            if not _is_unrelated_json(file):
                for task in _load_file(file):
                    yield from task.answer_key
