"""Stages the files that a run starts with: a scenario's input files, and the add-on without its answer key."""

import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from tracebench.errors import ConfigError
from tracebench.suite.bench import Arm


def write_input_files(contents: Mapping[str, bytes], root: Path) -> None:
    """Write `contents`, by relative path, into the work tree at `root`."""
    for name, content in contents.items():
        path = root / name
        if not path.resolve().is_relative_to(root.resolve()):
            raise ConfigError("input_files", f'"{name}" leads out of the work tree through a symbolic link.')
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        except OSError as error:
            raise ConfigError("input_files", f'cannot write "{name}": {error.strerror}.') from error


def exclude_answer_key(arm: Arm, answer_key: Collection[str], directory: Path) -> Arm:
    """Return `arm` with each plugin or skill that contains a path of `answer_key` replaced by a copy in `directory`.

    An add-on often contains its own evals. The agent can read the installed add-on, so the copy omits them.
    """
    if not (arm.plugins or arm.skills):
        return arm
    excluded_paths = set(map(Path, answer_key))
    ancestors = {parent for path in excluded_paths for parent in path.parents}

    def list_ignored_names(parent: str, names: list[str]) -> list[str]:
        resolved = Path(parent).resolve()
        return [name for name in names if name == ".git" or resolved / name in excluded_paths]

    def get_source(key: str, index: int, source: str) -> str:
        path = Path(os.path.normpath(source))  # Clients name an add-on after the last component, which may be "..".
        if path.resolve() not in ancestors:
            return str(path)
        target = directory / key / str(index) / path.name
        return str(shutil.copytree(path, target, symlinks=key == "plugins", ignore=list_ignored_names))

    return replace(
        arm,
        plugins=[get_source("plugins", index, source) for index, source in enumerate(arm.plugins)],
        skills=[get_source("skills", index, source) for index, source in enumerate(arm.skills)],
    )
