"""Parses a git or unified diff into what grading needs: the changed paths and the text of each change."""

import re
from codecs import escape_decode
from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

_GIT_SECTION = re.compile(rb"^(?=diff --git )", re.MULTILINE)
_UNIFIED_SECTION = re.compile(rb"^(?=--- .*\n\+\+\+ .*\n@@ )", re.MULTILINE)
_CREATION = re.compile(r"^(new file mode|rename to|copy to|--- /dev/null)", re.MULTILINE)
_MOVE = re.compile(rb"^(rename|copy) from (.+)\n\1 to (.+)$", re.MULTILINE)


class FileChange(Struct, frozen=True):
    path: str
    """Relative to the repository root. For a renamed file, the new path."""
    text: str
    """This file's section of the diff, without the encoded contents of a binary file."""
    renamed_from: str | None = None


class Patch(Struct, frozen=True):
    changes: list[FileChange]

    @property
    def files(self) -> list[str]:
        return [change.path for change in self.changes]

    @property
    def created_files(self) -> list[str]:
        return [change.path for change in self.changes if _CREATION.search(change.text.partition("\n@@")[0])]

    @property
    def text(self) -> str:
        return "".join(change.text for change in self.changes)

    def touches_path(self, path: str) -> bool:
        return any(path in (change.path, change.renamed_from) for change in self.changes)

    def exclude_paths(self, globs: Sequence[str]) -> Patch:
        return Patch([change for change in self.changes if not matches_globs(change.path, globs)])


def matches_globs(path: str, globs: Sequence[str]) -> bool:
    """Return whether `path` matches any of `globs` as a git pathspec: `*` matches `/`, and a directory its contents."""
    for glob in globs:
        glob = glob.removeprefix("./").strip("/")
        for variant in (glob, glob.replace("**/", "")):
            if fnmatchcase(path, variant) or fnmatchcase(path, f"{variant}/*"):
                return True
    return False


def parse_patch(data: bytes) -> Patch | None:
    """Return the patch in `data`, or None if it is not a diff. Blank `data` is a patch with no changes."""
    data = data.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    changes = [_parse_git_section(section) for section in _GIT_SECTION.split(data)[1:]]
    if not changes:
        changes = [_parse_unified_section(section) for section in _UNIFIED_SECTION.split(data)[1:]]
    return Patch(changes) if changes or not data.strip() else None


def _parse_git_section(section: bytes) -> FileChange:
    section = section.partition(b"\nGIT binary patch\n")[0]
    text = section.decode(errors="replace").removesuffix("\n") + "\n"
    if move := _MOVE.search(section):
        return FileChange(_decode_path(move[3]), text, _decode_path(move[2]) if move[1] == b"rename" else None)
    # The two paths differ only in their prefix, so splitting at the midpoint works even if they contain spaces.
    paths = section.partition(b"\n")[0].removeprefix(b"diff --git ")
    midpoint = len(paths) // 2
    old_path, new_path = _decode_path(paths[:midpoint]), _decode_path(paths[midpoint + 1 :])
    return FileChange(new_path if old_path == new_path else new_path.partition("/")[2], text)


def _parse_unified_section(section: bytes) -> FileChange:
    old_path, new_path = (_decode_path(line[4:].partition(b"\t")[0]) for line in section.split(b"\n", 2)[:2])
    path = old_path.removeprefix("a/") if new_path == "/dev/null" else new_path.removeprefix("b/")
    return FileChange(path, section.decode(errors="replace"))


def _decode_path(raw_path: bytes) -> str:
    """Decode `raw_path`, which git writes as a quoted C string if it has special characters."""
    if raw_path.startswith(b'"'):
        raw_path = escape_decode(raw_path[1:-1], "ignore")[0]
    return raw_path.decode(errors="backslashreplace")
