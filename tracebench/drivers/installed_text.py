"""The Markdown that an installer adds where clients look for instructions, skills, agents and commands."""

import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from tracebench.drivers.context import RunContext
from tracebench.errors import TracebenchError

_MARKDOWN_PATTERNS = ("*.md", ".*/*.md", ".*/*/*.md", ".*/*/*/*.md")
_INSTRUCTION_NAMES = ("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", "AGENTS.override.md", "GEMINI.md")
_CLIENT_DIRECTORIES = (".claude", ".codex", ".gemini", ".cursor", ".agents")
_PROMPT_DIRECTORIES = ("agents", "commands", "output-styles", "prompts", "rules")
# At least two words, or text in a script without spaces. It has no character that a client escapes.
_PHRASE = re.compile(r"\w+(?: \w+){1,12}|[^\W\x00-\x7f]{6,40}")
_MIN_PHRASE_LENGTH = 6
_DISTINCTIVE_PHRASE_LENGTH = 24
_MAX_PHRASES_PER_FILE = 5
_MAX_PHRASES = 500


def read_markdown_files(context: RunContext) -> dict[Path, bytes]:
    """Return the content of the Markdown files in the run's home and project directories, and their dot directories."""
    return {
        path: path.read_bytes()
        for root in (*context.project_directories, context.home)
        for pattern in _MARKDOWN_PATTERNS
        for path in sorted(root.glob(pattern))
        if path.is_file()
    }


def list_added_phrases(context: RunContext, earlier_files: Mapping[Path, bytes]) -> list[str]:
    """Return the first phrases that each Markdown file has gained since `earlier_files` were read."""
    phrases = []
    for _, content, earlier_content in _iter_changed_files(context, earlier_files):
        earlier_text = (earlier_content or b"").decode(errors="replace")
        candidates = _PHRASE.findall(content.decode(errors="replace"))
        added = [phrase for phrase in candidates if len(phrase) >= _MIN_PHRASE_LENGTH and phrase not in earlier_text]
        added = [phrase for phrase in added if len(phrase) >= _DISTINCTIVE_PHRASE_LENGTH] or added
        phrases += added[:_MAX_PHRASES_PER_FILE]
    return list(dict.fromkeys(phrases))[:_MAX_PHRASES]


def revert_instructions(context: RunContext, earlier_files: Mapping[Path, bytes]) -> None:
    """Restore the instruction, rule, agent and command files to `earlier_files`."""
    for path, _, earlier_content in _iter_changed_files(context, earlier_files):
        is_client_file = path.parent in (*context.project_directories, context.home)
        is_client_file |= path.parent.name in _CLIENT_DIRECTORIES
        is_prompt_file = any(
            parent.name in _PROMPT_DIRECTORIES and parent.parent.name in _CLIENT_DIRECTORIES
            for parent in path.parents[:2]
        )
        if is_prompt_file or (is_client_file and path.name in _INSTRUCTION_NAMES):
            revert_file(context, path, earlier_content)


def remove_plugin_text(context: RunContext, root: Path) -> None:
    """Delete the skills, agents, commands and instructions of the plugin copy in `root`. Its scripts remain."""
    paths = [*root.glob("skills/*/SKILL.md"), *root.glob("GEMINI.md")]
    paths += (path for name in _PROMPT_DIRECTORIES for path in (root / name).rglob("*.md"))
    for path in paths:
        revert_file(context, path, None)


def revert_file(context: RunContext, path: Path, content: bytes | None) -> None:
    """Replace `path` with `content`, or delete it if that is None. Files outside the run are never changed."""
    run_directory = context.driver_directory.parent
    if not path.is_relative_to(run_directory):
        raise TracebenchError(
            f"only: cannot remove {path}, which is outside the run directory. Install a copy instead."
        )
    for parent in reversed(path.parents):
        if parent.is_relative_to(run_directory) and not (target := parent.resolve()).is_relative_to(run_directory):
            parent.unlink()
            shutil.copytree(target, parent, ignore_dangling_symlinks=True)
    path.unlink(missing_ok=True)
    if content is not None:
        path.write_bytes(content)


def _iter_changed_files(
    context: RunContext, earlier_files: Mapping[Path, bytes]
) -> Iterator[tuple[Path, bytes, bytes | None]]:
    for path, content in read_markdown_files(context).items():
        if content != earlier_files.get(path):
            yield path, content, earlier_files.get(path)
