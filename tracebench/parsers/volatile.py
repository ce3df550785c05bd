"""The values in a model request that differ between two runs of the same conversation: paths, ids, dates and times."""

import posixpath
import re
from collections.abc import Callable, Mapping

from tracebench.parsers.base import Parser
from tracebench.trajectory import Part

_PLACEHOLDER = "<volatile>"
# The patterns that apply to every client, in addition to those of its `Parser`. Each has one group.
_ID_PATTERNS = (
    r"\b([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})\b",
    r"\bPID:? (\d+)",
    r"^\[[\w./ ()-]+ ([0-9a-f]{7,40})\] ",  # `git commit`
)
_VOLATILE_PATTERNS = (
    r"(?:Today's date(?: is|:)|The current (?:month|year) is) ([^.\n\"]+)",
    r"\b(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?)",
)
# The owners and modification times of `ls -l`, and the durations of test runners.
_COMMAND_VALUES = re.compile(
    r"[-dl][-rwxsStT]{9}\S? +\d+ (\S+ +\S+ +)(?=\d)"
    r"|\d ([A-Z][a-z]{2} [ \d]\d \d\d:\d\d) |(?:\bin |\(|duration_ms )(\d+\.\d+ ?m?s?|\d+ ?ms)\b"
)
_MIN_SEARCHED_ID_LENGTH = 4


def list_directory_forms(workspace: str) -> list[str]:
    """Return the forms in which the directory of the run with the work tree `workspace` can occur, or []."""
    directory = posixpath.dirname(workspace)
    if not posixpath.isabs(directory) or directory == "/":
        return []
    # JSON may escape a slash, and Claude Code names a project's state directory after its path.
    return [directory, directory.replace("/", r"\/"), re.sub(r"[^A-Za-z0-9]", "-", workspace)]


def create_replacer(replacements: Mapping[str, str]) -> Callable[[str], str]:
    """Return a function that applies `replacements` in one pass, except inside a longer word or to a short key."""
    keys = sorted((key for key in replacements if len(key) >= _MIN_SEARCHED_ID_LENGTH), key=len, reverse=True)
    if not keys:
        return str
    alternatives = (rf"(?<!\d){key}" if key.isdigit() else re.escape(key) for key in keys)
    pattern = re.compile(rf"(?:{'|'.join(alternatives)})(?![A-Za-z0-9])")
    return lambda text: pattern.sub(lambda match: replacements[match[0]], text)


class Normalizer:
    """Replaces the volatile values in the requests of a run of the client of `parser`, in the work tree `workspace`."""

    def __init__(self, parser: Parser, workspace: str) -> None:
        self._replace_directories = create_replacer(dict.fromkeys(list_directory_forms(workspace), "<run>"))
        self._ids = re.compile("|".join((*_ID_PATTERNS, *parser.id_patterns)), re.MULTILINE)
        self._values = re.compile("|".join((*parser.volatile_patterns, *_VOLATILE_PATTERNS)), re.MULTILINE)

    def find_ids(self, text: str) -> list[str]:
        """Return the ids in `text` that the client or a tool generated, in order."""
        return [match[match.lastindex or 0] for match in self._ids.finditer(text)]

    def normalize_text(self, text: str) -> str:
        return _mask_groups(self._values, _mask_groups(self._ids, self._replace_directories(text)))

    def normalize_part(self, part: Part) -> str:
        text = self.normalize_text(part.text)
        return _mask_groups(_COMMAND_VALUES, text) if part.kind == "tool_result" and not is_mcp_part(part) else text


def is_mcp_part(part: Part) -> bool:
    return part.name.startswith("mcp_")


def _mask_groups(pattern: re.Pattern[str], text: str) -> str:
    def mask_match(match: re.Match[str]) -> str:
        start, end = match.span(match.lastindex or 0)
        return text[match.start() : start] + _PLACEHOLDER + text[end : match.end()]

    return pattern.sub(mask_match, text)
