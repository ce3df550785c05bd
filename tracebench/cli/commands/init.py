import os
import shlex
from pathlib import Path

import click

from tracebench.cli.output import print_stdout
from tracebench.errors import TracebenchError
from tracebench.resources import RESOURCE_DIRECTORY
lazy from tracebench.plugins import get_client_package
lazy from tracebench.starter.addon import detect_addon
lazy from tracebench.starter.addon_bench import build_addon_bench
lazy from tracebench.starter.github import WORKFLOW_FILE, build_workflow, find_checkout_root, find_install_source

_STARTER_FILES = ("bench.toml", "scenarios/first.json", "hooks.json", "addon.py")
_SCHEMA_FILES = ("schemas/bench.schema.json", "schemas/scenario.schema.json")


def _read_resources(directory: Path, names: tuple[str, ...]) -> dict[str, str]:
    return {name: (directory / name).read_text("utf-8") for name in names}


def _write_new_files(files: dict[Path, str]) -> None:
    """Write the text of each of `files`. Raise first if any exists."""
    if existing_paths := [str(path) for path in files if os.path.lexists(path)]:
        raise TracebenchError(
            f"{', '.join(existing_paths)}: already exists, and init overwrites nothing. Use another DIR."
        )
    for parent in sorted({path.parent for path in files}):
        parent.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        print_stdout(f"Wrote {path}")


@click.command()
@click.argument("directory", metavar="[DIR]", type=click.Path(file_okay=False, path_type=Path), default=".")
@click.option(
    "--addon",
    "addon_path",
    type=click.Path(exists=True, path_type=Path),
    help="A plugin, extension, skill, MCP configuration, hooks file or instruction file to compare with its absence.",
)
@click.option(
    "--client", metavar="NAME", help="The client that runs --addon. Default: the one that its files indicate."
)
@click.option("--ci", type=click.Choice(["github"]), help="Also write a workflow that rehearses each pull request.")
def command(directory: Path, addon_path: Path | None, client: str | None, ci: str | None) -> None:
    """Write a bench for an add-on, or a starter bench. Existing files are never overwritten.

    \b
    Example:
      tracebench init --addon my-plugin
    """
    if client and not addon_path:
        raise click.UsageError("--client needs --addon.")
    if client:
        get_client_package(client)
    addon = detect_addon(addon_path, client) if addon_path else None
    if addon:
        bench = build_addon_bench(addon, directory)
        texts, messages = bench.files, bench.messages
    else:
        texts, messages = _read_resources(RESOURCE_DIRECTORY / "examples/starter", _STARTER_FILES), []
    texts |= _read_resources(RESOURCE_DIRECTORY, _SCHEMA_FILES)
    files = {directory / name: text for name, text in texts.items()}
    if ci:
        root, source = find_checkout_root(directory), find_install_source()
        workflow = build_workflow(directory / "bench.toml", root, addon.client if addon else "claude", source)
        files[Path(os.path.relpath(root / WORKFLOW_FILE))] = workflow
        if not source:
            messages.append("For the workflow, set the repository variable TRACEBENCH_SOURCE to git+URL of tracebench.")
        if addon and not addon.root.resolve().is_relative_to(root):
            messages.append(f"The add-on is outside {root}, so add a step that fetches it to the workflow.")
    _write_new_files(files)
    if messages:
        print_stdout("\n".join(["", *messages]))
    bench_argument = "" if directory == Path() else f" {shlex.quote(str(directory / 'bench.toml'))}"
    print_stdout(f"\nNext, at no cost:\n  tracebench run{bench_argument} --rehearse")
