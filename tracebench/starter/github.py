"""Builds a GitHub Actions workflow for a bench."""

import json
import os
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from jinja2 import Template
from yarl import URL

from tracebench.errors import TracebenchError

WORKFLOW_FILE = ".github/workflows/tracebench.yml"

_KEY_VARIABLES = {
    "claude": "ANTHROPIC_API_KEY",
    "codex": "OPENAI_API_KEY",
    "gemini": "GEMINI_API_KEY",
    "opencode": "ANTHROPIC_API_KEY",
}
_EXTRAS = ("claude", "codex")
_NODE_PACKAGES = {"gemini": "@google/gemini-cli", "opencode": "opencode-ai"}


def find_checkout_root(directory: Path) -> Path:
    """Return the root of the git checkout that contains `directory`, else the working directory or `directory`."""
    directory = directory.resolve()
    fallback = Path.cwd() if directory.is_relative_to(Path.cwd()) else directory
    return next((parent for parent in (directory, *directory.parents) if (parent / ".git").exists()), fallback)


def find_install_source() -> str:
    """Return the pip URL of the repository and commit that tracebench was installed from, or "" if there is none."""
    with suppress(PackageNotFoundError, KeyError):
        origin = json.loads(distribution("tracebench").read_text("direct_url.json") or "{}")
        url = URL(origin["url"])
        if url.scheme == "https":
            return f"git+{url.with_user(None)}@{origin['vcs_info']['commit_id']}"
    return ""


def build_workflow(bench_file: Path, root: Path, client: str, install_source: str) -> str:
    """Return the workflow that runs `bench_file`, a bench for `client`, in the checkout at `root`."""
    if client not in _KEY_VARIABLES:
        raise TracebenchError(f"--ci: a workflow cannot install and rehearse the client {client}.")
    bench_path = os.path.relpath(bench_file.resolve(), root)
    if "${{" in bench_path:
        raise TracebenchError(f'--ci: a workflow would evaluate the "${{{{" in the path {bench_path}.')
    template: Template = Template(
        Path(__file__).with_name("github.yml.jinja").read_text("utf-8"),
        variable_start_string="<<",
        variable_end_string=">>",
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return template.render(
        bench_path=json.dumps(f"./{bench_path}", ensure_ascii=False),
        extra=f"[{client}]" if client in _EXTRAS else "",
        node_package=_NODE_PACKAGES.get(client),
        key_variable=_KEY_VARIABLES[client],
        install_source=install_source,
    )
