"""Writes a task's prompt from a commit message, and flags a message that makes a poor one."""

import re
from collections.abc import Iterator, Sequence

from tracebench.generate.interface import FileDiff, Interface

# Trailers, and references through which an agent could look the commit up.
_REFERENCE = re.compile(
    r"^(?:[\w-]+-(?:by|id|on|url|session)|refs?|see-also):.*$|^\(cherry picked from .*$|^-{5,}$"
    r"|(?:\b(?:fix(?:e[sd])?|close[sd]?|resolve[sd]?|refs?|see)\b:?[ \t]*)?(?:(?:issue|pr)[ \t]+)?\(?"
    r"(?:(?:\b[\w-]+/[\w.-]+|(?<![\w\"'`&/]))#\d+\b|\bgh-\d+\b|https?://\S+/(?:issues|pull|commit|merge_requests)/\S+"
    r"|(?<=commit )[0-9a-f]{7,64}\b)\)?[:.,]?",
    re.IGNORECASE | re.MULTILINE,
)
_GENERIC_WORDS = {
    "add", "added", "adds", "an", "and", "bug", "bugs", "change", "changes", "chore", "cleanup", "code", "feat", "fix",
    "fixed", "fixes", "fixup", "for", "improve", "in", "issue", "it", "minor", "misc", "more", "of", "on", "refactor",
    "review", "small", "some", "test", "tests", "the", "to", "typo", "update", "updated", "updates", "wip", "with",
}  # fmt: skip
_MIN_SPECIFIC_WORD_COUNT = 3
_MIN_QUOTED_CODE_LENGTH = 10
_PRESCRIPTION = re.compile(
    r"\b(?:us(?:e|ing) \S+ (?:instead of|rather than)|replac(?:e|ing) \S+ (?:with|by)|chang(?:e|ing) `[^`]+` to) \S+"
    r"|^(?:diff --git|@@ -\d).*",
    re.IGNORECASE | re.MULTILINE,
)
_CODE_NAME = re.compile(r"`(\w+)|(\w+)\(|\b(\w*(?:[a-z]_[a-z]|[a-z][A-Z])\w*)")


def clean_message(message: str) -> str:
    """Return the commit `message` without trailers and without references to issues and commits."""
    lines = (line.rstrip() for line in _REFERENCE.sub("", message).splitlines())
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()


def create_prompt(description: str, interface: Interface, command_line: str) -> str:
    """Return the prompt for the change that `description` names. `command_line` runs the tests."""
    items = [f"- a new file `{path}`" for path in interface.new_paths]
    for path, names in interface.names_by_path.items():
        items.append(f"- in `{path}`: {', '.join(f'`{name}`' for name in names)}")
    items += [f"- the text `{string}`" for string in interface.strings]
    paragraphs = ["Make this change in the repository:", description]
    if items:
        paragraphs.append("\n".join(["Tests that you cannot see will check it. They use these new names:", *items]))
    paragraphs.append(f"The existing tests run with `{command_line}`. Do not break behaviour that they cover.")
    return "\n\n".join(filter(None, paragraphs))


def iter_flags(description: str, interface: Interface, sources: Sequence[FileDiff]) -> Iterator[str]:
    """Yield a flag if `description` says too little, and one if it reveals the change to `sources`."""
    # Each CJK character counts as a word, since those scripts have no spaces.
    words = set(re.findall(r"[\u3040-\u9fff]|[^\W\d]\w+", description.lower()))
    if len(words - _GENERIC_WORDS) < _MIN_SPECIFIC_WORD_COUNT:
        yield "the message says too little"
    if evidence := next(_iter_revealed_code(description, interface, sources), None):
        yield f"the message gives the fix away: {evidence}"


def _iter_revealed_code(description: str, interface: Interface, sources: Sequence[FileDiff]) -> Iterator[str]:
    yield from (match[0] for match in _PRESCRIPTION.finditer(description))
    required_names = {name for names in interface.names_by_path.values() for name in names}
    old_code = _remove_whitespace("\n".join(source.old.code for source in sources))
    added_code = _remove_whitespace("\n".join(source.added.code for source in sources))
    compact_description = _remove_whitespace(description)
    added_statements = (re.sub(r"^return\b|[;:,{]$", "", line) for source in sources for line in source.added.lines)
    for snippet in (*re.findall(r"`([^`\n]+)`", description), *added_statements):
        code = _remove_whitespace(snippet)
        is_expression = len(code) >= _MIN_QUOTED_CODE_LENGTH and re.search(r"[=<>+*%\[]|\([^)]", code)
        if is_expression and code in compact_description and code in added_code and code not in old_code:
            yield snippet.strip()
    old_names = {name for source in sources for name in source.old.names}
    internal_names = {name for source in sources for name in source.added.names} - old_names - required_names
    for match in _CODE_NAME.finditer(description):
        if (name := match[1] or match[2] or match[3]) in internal_names:
            yield name


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
