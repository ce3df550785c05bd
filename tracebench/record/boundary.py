"""Lists the paths that a run's agent must not read, so that grading can detect contamination without any file."""

from contextlib import suppress
from pathlib import Path

from tracebench.log.records import RunBoundary
from tracebench.suite.scenario import Task


def create_boundary(task: Task, store_path: str | None) -> RunBoundary:
    paths = set(map(Path, task.answer_key))
    if task.solution and task.repository and (git_path := Path(task.repository, ".git")).exists():
        paths.add(git_path)  # A later commit may contain the solution.
    answer_files = [*task.scenario.hidden_files.values(), task.scenario.solution or task.file]
    return RunBoundary(
        answer_key=sorted(map(str, _merge_into_directories(paths))),
        answer_key_names=sorted({Path(file).name for file in answer_files}),
        store=store_path,
    )


def _merge_into_directories(paths: set[Path]) -> set[Path]:
    """Return `paths`, with each directory that contains nothing else in place of its contents."""
    for parent in sorted({parent for path in paths for parent in path.parents[:2]}, reverse=True):
        with suppress(OSError):
            children = {child for child in parent.iterdir() if child.name not in ("__pycache__", ".DS_Store")}
            if children and children <= paths:
                paths = paths - children | {parent}
    return paths
