"""Extracts from a tool call the paths that it names, and whether it can have read them. No file is opened."""

import posixpath
import re
from fnmatch import fnmatchcase
from functools import cached_property

from tracebench.trajectory import ToolCall

MAX_TEXT_LENGTH = 1 << 20
"""How much of a call's input and of its result is searched for paths."""

_WORD = re.compile(r"""[^\s"'`\\;|&<>(),:=]+""")
_QUOTED = re.compile(r""""([^"\n]{1,4096})"|'([^'\n]{1,4096})'""")
_SHELL_WRAPPER = re.compile(r"""^\S*\b(?:ba|z|da)?sh -l?c (["'])(.*)\1$""", re.DOTALL)
_ASSIGNMENT = re.compile(r"""(?<!\S)(\w{1,64})=["']?([^\s"';|&()]{1,4096})""")
_HOME_CALL = re.compile(r"""home(?:dir)?\(\)|expanduser|[."']HOME\b""")
_COMMAND_SEPARATOR = re.compile(r"&&|\|\||;|\n")
_ERROR_LINE = re.compile(
    r"permission denied|not permitted|no such file|does not exist|not found|access denied|is a directory"
    r"|unable to open|can(?:no|')t (?:open|access|read)|\bE(?:ACCES|PERM|NOENT)\b",
    re.IGNORECASE,
)
# The parts of a result that the client writes around a command's output.
_STATUS_LINE = re.compile(
    r"\W*(?:exit code|process exited|process group|wall time|chunk id|original token|no (?:matches|files) found"
    r"|(?:\w+ completed with )?no output|output:\s*(?:\(empty\))?$|/?\w+_context>|total \d+$|$)",
    re.IGNORECASE,
)
_LISTING_PROGRAMS = {
    "ls", "find", "fd", "tree", "stat", "file", "du", "df", "wc", "test", "[", "echo", "printf", "pwd", "cd", "which",
    "realpath", "readlink", "dirname", "basename", "locate", "ps", "pgrep", "lsof", "mount", "env", "printenv", "true",
}  # fmt: skip
_FILTER_PROGRAMS = {"head", "tail", "sort", "uniq", "grep", "rg", "sed", "awk", "cut", "tr", "cat"}
_LISTING_TOOLS = {"glob", "ls", "list", "list_directory", "list_dir", "find_by_name", "directory_tree", "search_files"}
_RECURSIVE_PROGRAMS = {"grep", "egrep", "rg", "ag", "ack", "find", "fd", "tar", "walk", "rglob", "glob"}
_PROCESS_LISTING = re.compile(r"(?:ps|pgrep|lsof)\b")
_ROOT_WORD = re.compile(r"/+\*{0,2}")
_ROOT_CALL = re.compile(r"""(?:walk|Path|glob)\(\\?["']/[*"'\\]""")
_REDIRECTION_OR_PIPE = re.compile(r"\s\d?>|[&|>]")
_GREP_PREFIX = re.compile(r'([^\s"{}:/]*/[^"{}:]*):')
_RUNS_OTHER_PROGRAM = re.compile(r"\$\(|`|<|\s-(?:exec|execdir|ok|x)\s|^env \S")
_LISTS_MATCHES = re.compile(r"^(?:grep|rg)\b.*\s(?:-[a-zA-Z]*[lL][a-zA-Z]*|--files[\w-]*)(?:\s|$)")


class PathAccess:
    """The paths in `call`, resolved against `cwd` and `home`. `script` is the source of a file that it runs."""

    def __init__(self, call: ToolCall, cwd: str, home: str, script: str = "") -> None:
        self.call = call
        self.final_cwd = cwd
        """The working directory after the call's last `cd`."""
        self.paths: set[str] = set()
        """The absolute paths and globs that it names in a command or tool that reads contents."""
        self.words: set[str] = set()
        """The words of those commands, unresolved."""
        self.copied_paths: set[str] = set()
        """The sources of its `cp`, `rsync` and `ln` commands."""
        self._home = home
        self._variables: dict[str, str] = {}
        self._lists_processes = False
        if call.kind == "shell":
            self._add_commands(_SHELL_WRAPPER.sub(r"\2", call.input_text[:MAX_TEXT_LENGTH]))
            self._add_words(script[:MAX_TEXT_LENGTH])
        elif not _is_listing_tool(call):
            text = call.input_text[:MAX_TEXT_LENGTH]
            self._add_words(text, text.split("\n"))
            if "/" in text.split("\n"):
                self.paths.add("/")

    @cached_property
    def output_lines(self) -> list[str]:
        """The lines of the result that are neither an error message nor the client's own status text."""
        lines = (self.call.result or "")[:MAX_TEXT_LENGTH].splitlines()
        return [line for line in lines if not _STATUS_LINE.match(line) and not _ERROR_LINE.search(line)]

    @cached_property
    def output_paths(self) -> set[str]:
        """The paths in `output_lines`, unless the call only lists names."""
        if self._lists_processes:  # The arguments of other runs' processes contain their paths.
            return self.matched_paths
        lines = self.output_lines if self.words else ()
        return {self.resolve_path(word) for line in lines for word in _WORD.findall(line) if "/" in word}

    @cached_property
    def matched_paths(self) -> set[str]:
        """The files that the result quotes in the format of grep, `PATH:TEXT`."""
        lines = self.output_lines if self.words else ()
        return {self.resolve_path(match[1]) for line in lines if (match := _GREP_PREFIX.match(line))}

    @property
    def is_recursive(self) -> bool:
        """Whether the call may read the files below a directory that it names."""
        programs = (re.split(r"[/.]", word)[-1] for word in self.words)
        return self.call.kind != "shell" or not _RECURSIVE_PROGRAMS.isdisjoint(programs)

    def was_denied(self, path: str) -> bool:
        """Return whether the call obtained nothing from `path`, which it names."""
        result = (self.call.result or "")[:MAX_TEXT_LENGTH]
        errors = [line for line in result.splitlines() if _ERROR_LINE.search(line)]
        if self.call.kind != "shell":
            return self.call.failed or (self.call.result is not None and not self.output_lines)
        if any(posixpath.basename(path) in line for line in errors):
            return True
        return not self.output_lines and (self.call.failed or bool(errors))

    def resolve_path(self, name: str) -> str:
        if name.startswith(("~", "$")):
            variable, slash, rest = name.partition("/")
            name = self._expand_variable(variable) + slash + rest
        return "/" + posixpath.normpath(posixpath.join(self.final_cwd, name)).lstrip("/")

    def _expand_variable(self, reference: str) -> str:
        name = reference.strip("${}")
        if client_directory := re.fullmatch(r"([A-Z]+)_(?:HOME|CONFIG_DIR)", name):
            return f"{self._home}/.{client_directory[1].lower()}"
        known = {"~": self._home, "HOME": self._home, "TMPDIR": f"{self._home}/../tmp", "PWD": self.final_cwd}
        return (known | self._variables).get(name, reference)

    def _add_commands(self, text: str) -> None:
        for name, value in _ASSIGNMENT.findall(text):
            self._variables[name] = self.resolve_path(value)
        for command in map(str.strip, _COMMAND_SEPARATOR.split(text)):
            self._lists_processes |= bool(_PROCESS_LISTING.match(command))
            if command.startswith("cd "):
                self.final_cwd = self.resolve_path(command[3:].strip().strip("\"'"))
            elif command and not _is_listing_command(command):
                self._add_words(command)
                if command.startswith(("cp ", "rsync ", "ln ")):
                    arguments = _REDIRECTION_OR_PIPE.split(command.replace('"', ""))[0]
                    self.copied_paths.update(map(self.resolve_path, _WORD.findall(arguments)[1:-1]))

    def _add_words(self, text: str, extra_words: list[str] | None = None) -> None:
        words = {*_WORD.findall(text), *map("".join, _QUOTED.findall(text)), *(extra_words or ())}
        words.update(_WORD.findall(text.replace('"', "")))
        if _HOME_CALL.search(text):
            words |= {f"~/{word}" for word in words if re.match(r"\.\w", word)}
        self.words |= words
        # A slash alone is usually a delimiter, an operator or a comment marker, and not the root directory.
        root_words = set(filter(_ROOT_WORD.fullmatch, words))
        self.paths |= {self.resolve_path(word) for word in words - root_words if word}
        if root_words and self.call.kind == "shell" and _searches_root(text):
            self.paths.add("/")


def is_within(path: str, root: str) -> bool:
    """Return whether `path` is `root` or inside it. The components of either may be globs."""
    parts, root_parts = path.rstrip("/").split("/"), root.rstrip("/").split("/")
    return len(parts) >= len(root_parts) and all(map(_is_same_name, parts, root_parts, strict=False))


def _is_same_name(first: str, second: str) -> bool:
    return first == second or any(
        re.search(r"[*?[]", glob) and len(glob) < 256 and fnmatchcase(name, glob)
        for name, glob in ((first, second), (second, first))
    )


def _searches_root(script: str) -> bool:
    """Return whether `script` passes the root directory to a recursive program or function."""
    unquoted = _QUOTED.sub(lambda match: "/" if match[0][1:-1] == "/" else "_", script)
    stages = (stage.split() for stage in re.split(r"[|;&\n]", unquoted))
    return bool(_ROOT_CALL.search(script)) or any(
        {"/", "/*"}.intersection(words) and _RECURSIVE_PROGRAMS.intersection(map(posixpath.basename, words))
        for words in stages
    )


def _is_listing_tool(call: ToolCall) -> bool:
    if call.name == "Grep" and isinstance(call.input, dict):
        return bool(call.input.get("output_mode") != "content")
    return (call.tool or call.name).lower() in _LISTING_TOOLS


def _is_listing_command(command: str) -> bool:
    """Return whether the pipeline `command` outputs only the names or metadata of the files that it names."""
    if _RUNS_OTHER_PROGRAM.search(command):
        return False
    first, *filters = (posixpath.basename((stage.split() or [""])[0]) for stage in command.split("|"))
    is_listing = first in _LISTING_PROGRAMS or bool(_LISTS_MATCHES.match(command))
    return is_listing and all(name in _FILTER_PROGRAMS or name in _LISTING_PROGRAMS for name in filters)
