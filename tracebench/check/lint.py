"""Lints scenarios for mistakes that make a pass or a failure independent of the arm."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

from tracebench.check.finding import Finding
from tracebench.errors import TracebenchError
from tracebench.graders.checks import evaluate_validator_process
from tracebench.graders.matching import SearchableText, find
from tracebench.log.processes import Process
from tracebench.record.git import GitError
from tracebench.record.plan import RunSpec
from tracebench.record.repository import RepositoryRef
from tracebench.record.validators import validate_patch
from tracebench.record.worktree import open_work_tree
from tracebench.runtime.process import describe_failure
from tracebench.suite.scenario import Expectations, Scenario, Validator

_MAX_FILE_BYTES = 4 << 20
_MAX_LISTED_ITEMS = 3
_EMPTY_DIFF_DIGEST = sha256().hexdigest()


def lint_scenarios(specs: Sequence[RunSpec], *, custom_graders: bool = False) -> list[Finding]:
    """Return the warnings for the tasks of `specs`. `custom_graders` is whether the bench has any.

    Validators run after the `prepare` commands, with no add-on installed and no client.
    """
    warnings = [list(_lint_checks(spec.task.scenario, custom_graders)) for spec in specs]
    for repository in {spec.repository for spec in specs}:
        scenarios = {index: spec.task.scenario for index, spec in enumerate(specs) if spec.repository == repository}
        matches: defaultdict[int, list[str]] = defaultdict(list)
        for index, match in _find_facts_in_repository(repository, scenarios):
            matches[index].append(match)
        for index, scenario in scenarios.items():
            warnings[index] += _join_items("the repository already contains", matches[index])
            is_dirty = repository.dirty_digest not in (None, _EMPTY_DIFF_DIGEST)
            if is_dirty and scenario.repository and scenario.repository.revision == "HEAD":
                warnings[index].append(f"{repository.path} has uncommitted changes, which work trees do not include")
    stop = threading.Event()
    threads = ThreadPoolExecutor(os.process_cpu_count())
    try:
        results = threads.map(lambda spec: list(_lint_validators(spec, stop)), specs)
        for index, validator_warnings in enumerate(results):
            warnings[index] += validator_warnings
    finally:
        stop.set()
        threads.shutdown(cancel_futures=True)
    return [
        Finding("warning", spec.task.scenario.id, warning)
        for spec, spec_warnings in zip(specs, warnings, strict=True)
        for warning in spec_warnings
    ]


def _join_items(prefix: str, items: list[str]) -> list[str]:
    """Return one warning that starts with `prefix` and lists the first `items`, or none if there are no items."""
    remainder = f"; and {len(items) - _MAX_LISTED_ITEMS} more" if len(items) > _MAX_LISTED_ITEMS else ""
    return [f"{prefix} {'; '.join(items[:_MAX_LISTED_ITEMS])}{remainder}"] if items else []


def _lint_checks(scenario: Scenario, custom_graders: bool) -> Iterator[str]:
    prompt = "\n".join(scenario.get_prompts("continuation"))
    texts = [(fact.id, text) for fact in scenario.expected_facts for text in fact.match_any]
    yield from _join_items(
        "the continuation prompt already contains",
        [f'"{text}", which matches fact {fact_id}' for fact_id, text in texts if find(prompt, [text])],
    )
    yield from _join_items(
        "the text",
        [
            f'"{text}" matches fact {fact_id}, and also matches forbidden fact {forbidden.id}'
            for fact_id, text in texts
            for forbidden in scenario.forbidden_facts
            if find(text, forbidden.match_any)
        ],
    )
    if not (_has_check(scenario) or custom_graders):
        yield "the scenario has no check, so every run will be invalid: missing_evidence"


def _has_check(scenario: Scenario) -> bool:
    return bool(
        scenario.expected_facts
        or scenario.forbidden_facts
        or scenario.expected_skills
        or scenario.forbidden_skills
        or scenario.rubrics
        or scenario.patterns
        or scenario.tool_uses
        or scenario.tool_order
        or scenario.validators
        or scenario.files
        or scenario.canaries
        or scenario.limits.max_injected_context_bytes is not None
        or scenario.expected_state is not None
        or scenario.expectations != Expectations()
    )


def _find_facts_in_repository(repository: RepositoryRef, scenarios: dict[int, Scenario]) -> Iterator[tuple[int, str]]:
    """Yield the key in `scenarios` and a description of each expected text that `repository` contains."""
    unmatched = [
        (index, fact.id, text)
        for index, scenario in scenarios.items()
        if not scenario.negative_control  # A negative control must be answerable from the repository alone.
        for fact in scenario.expected_facts
        for text in fact.match_any
    ]
    if not unmatched or repository.path is None:
        return
    with open_work_tree(repository) as work_tree:
        for file in _iter_searchable_files(work_tree.root):
            name = file.relative_to(work_tree.root)
            content = SearchableText(f"{name}\n{file.read_bytes().decode(errors='replace')}")
            for index, fact_id, text in unmatched.copy():
                if content.find_pattern([text]):
                    unmatched.remove((index, fact_id, text))
                    yield index, f'"{text}", which matches fact {fact_id}: see {name}'


def _iter_searchable_files(root: Path) -> Iterator[Path]:
    for parent, directories, names in os.walk(root):
        directories[:] = sorted(set(directories) - {".git"})
        for name in sorted(names):
            file = Path(parent, name)
            if not file.is_symlink() and file.stat().st_size <= _MAX_FILE_BYTES:
                yield file


def _lint_validators(spec: RunSpec, stop: threading.Event) -> Iterator[str]:
    """Yield a warning unless the validators fail on the unmodified repository and pass with the solution."""
    scenario, solution = spec.task.scenario, spec.task.solution
    # In a recall scenario, validators are regression checks, which should pass on the unmodified repository.
    is_recall_scenario = scenario.setup_messages and scenario.expected_facts and solution is None
    try:
        if scenario.validators and not is_recall_scenario:
            processes = validate_patch(spec, b"", stop)
            for process in processes:
                if process.exit.error:
                    yield f"validator {process.start.name} {describe_failure(process)}"
            if not any(map(_describe_validator_failure, scenario.validators, processes, strict=True)):
                yield "the validators pass on the unmodified repository"
        if solution is not None:
            for validator, process in zip(scenario.validators, validate_patch(spec, solution, stop), strict=True):
                if failure := _describe_validator_failure(validator, process):
                    yield f"validator {process.start.name} fails on the solution: {failure}"
    except GitError as error:
        yield f"the solution does not apply: {error}"
    except TracebenchError as error:
        yield f"cannot run the validators: {error}"


def _describe_validator_failure(validator: Validator, process: Process) -> str | None:
    passed, evidence = evaluate_validator_process(validator, process)
    return None if passed else describe_failure(process) or evidence
