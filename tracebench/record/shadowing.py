"""Finds the files in a work tree that Python would import in place of a validator's runner, tests or sources."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from pathlib import Path

from tracebench.record.git import list_patched_paths
from tracebench.record.repository import RepositoryRef, list_repository_paths
from tracebench.suite.scenario import Task

_PYTEST_MODULES = {"pytest", "_pytest", "pluggy", "iniconfig", "py", "pygments"}
_RUNNER_MODULES = {"unittest", "doctest", "sitecustomize", "usercustomize", *_PYTEST_MODULES}
_BYTECODE_NAME = re.compile(r"__pycache__|.*\.pyc", re.DOTALL)
_UNSEARCHED_DIRECTORIES = {".git", "node_modules", "site-packages", "__pycache__"}


def find_shadowing_paths(task: Task, root: Path, repository: RepositoryRef | None) -> list[Path]:
    """Return the bytecode and the shadowing modules under `root` that neither `repository` nor `task` accounts for.

    If `repository` is None, the original files are unknown, so only bytecode caches are returned.
    """
    bytecode_paths = list(find_paths(root, _BYTECODE_NAME))
    caches = [path for path in bytecode_paths if path.name == "__pycache__"]
    candidates = {*bytecode_paths, *_iter_shadowing_modules(task, root)}.difference(caches)
    if repository is None or not candidates:
        return caches
    known_files = {root / name for name in (*list_repository_paths(repository), *list_expected_paths(task))}
    return [*caches, *sorted(candidates - known_files)]


def list_expected_paths(task: Task) -> list[str]:
    """Return the paths that the checks, the hidden files or the solution of `task` account for."""
    checked_paths = task.scenario.list_checked_paths(expected_only=True)
    return [*checked_paths, *task.hidden, *list_patched_paths(task.solution or b"")]


def find_paths(root: Path, name_pattern: re.Pattern[str]) -> Iterator[Path]:
    """Yield the files and directories under `root` whose name matches `name_pattern`, except installed packages."""
    for parent, directories, files in os.walk(root):
        for name in filter(name_pattern.fullmatch, (*directories, *files)):
            yield Path(parent, name)
        directories[:] = set(directories) - _UNSEARCHED_DIRECTORIES


def _iter_shadowing_modules(task: Task, root: Path) -> Iterator[Path]:
    # A prompt may ask for a module that has the name of a standard one, such as `statistics`.
    prompts = "\n".join([*task.scenario.get_prompts("setup"), *task.scenario.get_prompts("continuation")])
    module_names = _RUNNER_MODULES | (sys.stdlib_module_names - set(re.findall(r"\w+", prompts)))
    arguments = [argument for validator in task.scenario.validators for argument in validator.command]
    scripts = [root / argument.removeprefix("{workspace}/") for argument in arguments if argument.endswith(".py")]
    # Python puts the working directory or the script's directory first on `sys.path`.
    for directory in {root, *(script.parent for script in scripts if not (script.parent / "__init__.py").exists())}:
        yield from _iter_module_files(root, directory, module_names)
    stems_by_directory = defaultdict(set)
    for path in (Path(name) for name in task.hidden if name.endswith(".py")):
        stems_by_directory[path.parent].add(path.stem)
    for directory, stems in stems_by_directory.items():
        yield from _iter_module_files(root, root / directory, stems)
    for package in {package for directory in stems_by_directory for package in (directory, *directory.parents)[:-1]}:
        files = _iter_module_files(root, root / package.parent, {package.name})
        yield from (file for file in files if file.parent != root / package)


def _iter_module_files(root: Path, directory: Path, module_names: set[str]) -> Iterator[Path]:
    """Yield each file that makes one of `module_names` importable from `directory`, if that is inside `root`."""
    if directory.resolve() != directory or not directory.is_relative_to(root) or not directory.is_dir():
        return
    suffixes = tuple(all_suffixes())
    for path in directory.iterdir():
        if path.name.partition(".")[0] not in module_names:
            continue
        if path.is_symlink() or path.name.endswith(suffixes):
            yield path
        elif path.name in module_names:
            yield from (file for file in path.glob("__init__.*") if file.name.endswith(suffixes))
