"""Installs an arm's `instructions` as the client's own instruction file."""

from pathlib import Path

from tracebench.drivers.base import Driver
from tracebench.drivers.context import RunContext
from tracebench.log.records import InstalledInstructions
from tracebench.suite.files import read_text


def install_instructions(driver: Driver, context: RunContext) -> tuple[list[InstalledInstructions], list[Path]]:
    """Append the arm's `instructions` to the instruction file at the work tree's root. Also return the paths written.

    A new file could make the client ignore the repository's own, so the one that it already loads is extended.
    """
    if not context.arm.instructions or context.arm.only:
        return [], []
    workspace = context.workspace
    name = next(
        (name for name in driver.instruction_precedence if (workspace / name).is_file()), driver.instruction_file
    )
    path = workspace / name
    original = path.read_bytes() if path.is_file() else b""
    if not path.resolve().is_relative_to(workspace):
        path.unlink()  # Replace a symlink, never its target outside the run.
    path = path.resolve()
    installed = [
        InstalledInstructions(name=source.name, installed_name=name, text=read_text(source))
        for source in map(Path, context.arm.instructions)
    ]
    sections = filter(None, [original.rstrip(), *(file.text.encode() for file in installed)])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\n\n".join(sections) + b"\n")
    # An untracked file would appear in the agent's `git status`, and `git clean` would delete it.
    exclude_path = workspace / ".git/info/exclude"
    exclude_path.parent.mkdir(parents=True, exist_ok=True)
    with exclude_path.open("a") as exclude_file:
        exclude_file.write(f"\n/{name}\n")
    return installed, [path]
