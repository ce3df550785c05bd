"""Digests that identify a bench independently of its machine and directory.

A bench is digested in named parts, so that an error can name what changed. The names are stored in
`BatchHeader.parts` and are included in `bench_digest`: rewording one makes `--resume` reject every stored batch.
"""

import json
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import file_digest, sha256
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tracebench.errors import TracebenchError
from tracebench.log.records import ComparisonSettings
from tracebench.suite.bench import Bench
from tracebench.suite.files import read_text
from tracebench.suite.scenario import Repository, Task

_DIGEST_LENGTH = 16
_IGNORED_DIRECTORIES = (".git", ".venv", "__pycache__", "node_modules")
# Files that an add-on writes at run time are not part of its source.
_OUTPUT_SUFFIXES = (".log", ".jsonl", ".db", ".sqlite", ".sqlite3", ".pid", ".lock", ".pyc")
_REPORT_SUFFIXES = (".md", ".json", ".html", ".xml", ".txt", ".csv", ".out")
_MANIFEST_NAMES = ("SKILL.md", "GEMINI.md", ".mcp.json", "gemini-extension.json")
_PATH_PATTERNS = (
    re.compile(r'(?<=")\{bench\}/([^"\\]+)'),  # An entire JSON string, which may contain spaces.
    re.compile(r"""\{bench\}/([^\s"'\\;|&<>)]+)"""),  # One token of a shell command.
)


def compute_digest(value: object) -> str:
    """Return the truncated SHA-256 of the deterministic JSON encoding of `value`."""
    return sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:_DIGEST_LENGTH]


def digest_config_parts(bench: Bench, terms: ComparisonSettings, timeout_scale: float) -> dict[str, str]:
    """Return the digests of the configuration of `bench`, by part name. `repetitions` is omitted, so it may grow."""
    parts: dict[str, str] = {}
    task_digests: dict[str, set[str]] = {}
    for name, arm in bench.arms.items():
        scenario_ids = sorted(task.scenario.id for task in bench.tasks[name])
        parts[f'arm "{name}"'] = compute_digest(replace(arm, scenarios=scenario_ids))
        for task in bench.tasks[name]:
            task_digests.setdefault(task.scenario.id, set()).add(_digest_task(task))
    for scenario_id, digests in task_digests.items():
        parts[f'scenario "{scenario_id}"'] = compute_digest(sorted(digests))
    parts["build or prepare"] = compute_digest([bench.file.build, bench.file.prepare])
    parts["margin, vary, graders, network_policy or cache_state"] = compute_digest(terms)
    parts["--timeout-scale"] = compute_digest(float(timeout_scale))
    return parts


def digest_file_parts(bench: Bench) -> dict[str, str]:
    """Return the digests of the files and directories that `bench` references, by part name."""
    directory = Path(bench.path).parent
    parts = {}
    for path in filter(_is_source, find_referenced_paths(bench)):
        name = os.path.relpath(path, directory)
        if directory.is_relative_to(path):
            parts[f'a file in the directory "{name}"'] = _digest_files(path, _iter_addon_files(bench, path))
        else:
            parts[f"file {name}"] = _digest_files(path, iter_files(path))
    return parts


def find_changed_parts(earlier: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Return the names of the parts that have different digests in `earlier` and `current`.

    A part in only one is ignored: it is a file that `build` creates, or a repository that the other did not use.
    """
    return [name for name, digest in current.items() if name in earlier and earlier[name] != digest]


def find_referenced_paths(bench: Bench) -> list[Path]:
    """Return each existing `{bench}/PATH` in the arms and `prepare` of `bench`, or in a hooks, MCP or settings file."""
    directory = Path(bench.path).parent
    texts = [json.dumps(msgspec.to_builtins([bench.arms, bench.file.prepare]), ensure_ascii=False)]
    for arm in bench.arms.values():
        for config in (arm.hooks, arm.mcp, arm.settings):
            if isinstance(config, str):
                with suppress(TracebenchError):  # A file that `build` creates does not exist yet.
                    texts.append(read_text(Path(config.replace("{bench}", str(directory)))))
    names = {name for text in texts for pattern in _PATH_PATTERNS for name in pattern.findall(text)}
    return sorted({Path(os.path.normpath(directory / name)) for name in names if os.path.exists(directory / name)})


def iter_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, else the files under it that git does not ignore."""
    if not path.is_dir():
        yield path
        return
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    if listing := subprocess.run(command, cwd=path, capture_output=True).stdout:
        yield from filter(Path.is_file, (path / os.fsdecode(name) for name in listing.split(b"\0")))
        return
    for parent, directories, names in os.walk(path):
        directories[:] = (name for name in directories if name not in _IGNORED_DIRECTORIES)
        yield from filter(Path.is_file, (Path(parent, name) for name in names))


def _digest_task(task: Task) -> str:
    """Return the digest of `task` without its repository path, which differs between machines."""
    repository = task.scenario.repository or Repository(path=".")
    return compute_digest([replace(task.scenario, repository=replace(repository, path=".")), task.hidden_digest])


def _is_source(path: Path) -> bool:
    return path.suffix not in _OUTPUT_SUFFIXES and (path.is_file() or path.is_dir())


def _iter_addon_files(bench: Bench, root: Path) -> Iterator[Path]:
    """Yield the files of an add-on in `root` that contains `bench`, without the suite, the stores and the reports."""
    directory = Path(bench.path).parent
    suite_paths = {Path(path) for tasks in bench.tasks.values() for task in tasks for path in task.answer_key}
    for path in iter_files(root):
        is_report = path.parent == directory and path.suffix in _REPORT_SUFFIXES and path.name not in _MANIFEST_NAMES
        is_report |= any(part.endswith("-reports") for part in path.relative_to(root).parts[:-1])
        if not is_report and suite_paths.isdisjoint([path, *path.parents]):
            yield path


def _digest_files(path: Path, files: Iterable[Path]) -> str:
    digests = {}
    for file in filter(_is_source, files):
        with file.open("rb") as stream:
            digests[ascii(os.path.relpath(file, path))] = file_digest(stream, "sha256").hexdigest()
    return compute_digest(digests)
