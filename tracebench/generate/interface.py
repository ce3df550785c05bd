"""Finds the names and strings that a commit's source introduces and that its tests depend on."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import PurePosixPath

from msgspec import Struct
from pygments.lexers import TextLexer, get_lexer_for_filename
from pygments.token import Comment, Name, String, _TokenType, is_token_subtype
from pygments.util import ClassNotFound

_IDENTIFIER = re.compile(r"[^\W\d]\w+")
_DEFINITION = re.compile(r"(?:\b(?:def|class|function\*?|func|fn|interface|struct|enum)\s+|\bexports\.)(\w+)")
_LOCAL_VARIABLE = re.compile(r"\b(?:const|let|var|for|as) (\w+)|^[ \t]*(\w+) :?= ", re.MULTILINE)
_EXTERNAL_NAME_TYPES = (Name.Builtin, Name.Builtin.Pseudo, Name.Exception, Name.Namespace)
_MIN_STRING_LENGTH = 4
_MAX_STRING_LENGTH = 200


class SourceFile:
    """The tokens of one version of a file, or of its lines that are not in `excluded_lines`."""

    def __init__(self, path: str, text: str, excluded_lines: frozenset[str] = frozenset()) -> None:
        self.text = text
        self.names: set[str] = set()
        """The identifiers, without keywords, built-ins and imported modules."""
        self.strings: set[str] = set()
        try:
            lexer = get_lexer_for_filename(path, stripnl=False)
        except ClassNotFound:
            lexer = TextLexer(stripnl=False)
        lines = text.split("\n")
        code = [""] * (len(lines) + 1)
        external_names: set[str] = set()
        line_index = 0
        tokens = lexer.get_tokens_unprocessed(text)
        for is_string, group in groupby(tokens, lambda token: _is_string_content(token[1])):
            parts: list[tuple[_TokenType, str]] = [(token_type, value) for _, token_type, value in group]
            for token_type, value in [(String, "".join(value for _, value in parts))] if is_string else parts:
                is_included = line_index < len(lines) and lines[line_index].strip() not in excluded_lines
                if is_included and not _is_comment(token_type):
                    code[line_index] += value.partition("\n")[0]
                    if is_string:
                        self.strings.add(re.sub(r"""^[a-zA-Z]{1,2}(?=["'])""", "", value).strip("\"'`").strip())
                    elif is_token_subtype(token_type, Name):
                        names = external_names if token_type in _EXTERNAL_NAME_TYPES else self.names
                        names.update(_IDENTIFIER.findall(value))
                line_index += value.count("\n")
        self.names -= external_names
        self.lines = [line.strip() for line in code if line.strip()]
        """The code of each line, without comments and docstrings."""
        self.code = "\n".join(self.lines)


class FileDiff:
    """A file before a commit, after it, and its added lines. An absent file has the text ""."""

    def __init__(self, path: str, old_text: str, new_text: str) -> None:
        self.path = path
        self.old = SourceFile(path, old_text)
        self.new = SourceFile(path, new_text)
        self.added = SourceFile(path, new_text, frozenset(line.strip() for line in old_text.split("\n")))


class Interface(Struct, frozen=True):
    """What an agent would otherwise have to guess."""

    names_by_path: dict[str, list[str]]
    new_paths: list[str]
    strings: list[str]


def find_interface(sources: Sequence[FileDiff], tests: Sequence[FileDiff]) -> Interface:
    """Return what `sources` introduce and the added lines of `tests` use. An unneeded name is the lesser error."""
    test_code = "\n".join(test.added.code for test in tests)
    test_strings = {string for test in tests for string in test.added.strings}
    attributes = set(re.findall(r"\.(\w+)", test_code))
    variables = {match[1] or match[2] for match in _LOCAL_VARIABLE.finditer(test_code)}
    imports = set(_IDENTIFIER.findall("\n".join(re.findall(r".*\b(?:import|require)\b.*", test_code))))
    used_names = {name for test in tests for name in test.added.names}
    used_names = used_names - variables | attributes | imports | test_strings
    known_names = {name for test in tests for name in test.old.names}
    names_by_path = {
        source.path: names
        for source in sources
        if (names := sorted(used_names.intersection(_iter_new_names(source, known_names))))
    }
    test_words = set(re.findall(r"[\w-]+", test_code))
    new_paths = [source.path for source in sources if not source.old.text and _get_module_name(source) in test_words]
    listed_names = {name for names in names_by_path.values() for name in names}
    return Interface(names_by_path, new_paths, sorted(set(_iter_new_strings(sources, test_strings)) - listed_names))


def _iter_new_names(source: FileDiff, known_names: set[str]) -> Iterator[str]:
    """Yield the names that `source` defines anew, and its other new names unless they are in `known_names`."""
    definitions = Counter(_DEFINITION.findall(source.new.code)) - Counter(_DEFINITION.findall(source.old.code))
    yield from (name for name in definitions if name != "__init__")
    # A method that the file only calls belongs to other code.
    added_code = re.sub(r"\.\w+\(", "(", source.added.code)
    added_names = source.added.names.intersection(_IDENTIFIER.findall(added_code))
    yield from added_names - source.old.names - known_names


def _iter_new_strings(sources: Sequence[FileDiff], test_strings: set[str]) -> Iterator[str]:
    """Yield the text that a new string literal of `sources` has in common with one of `test_strings`."""
    old_code = "\n".join(source.old.code for source in sources)
    expected_strings = [re.sub(r"^[/^]+|[$/]+$|\\(?=\W)", "", string) for string in test_strings]
    for literal in {string for source in sources for string in source.added.strings}:
        for expected in expected_strings:
            shorter, longer = sorted((literal, expected), key=len)
            is_significant = _MIN_STRING_LENGTH <= len(shorter) <= _MAX_STRING_LENGTH and _IDENTIFIER.search(shorter)
            if is_significant and shorter in longer and shorter not in old_code:
                yield shorter


def _get_module_name(source: FileDiff) -> str:
    path = PurePosixPath(source.path)
    return path.parent.name if path.stem in ("__init__", "index", "mod") else path.stem


def _is_comment(token_type: _TokenType) -> bool:
    return is_token_subtype(token_type, Comment) or is_token_subtype(token_type, String.Doc)


def _is_string_content(token_type: _TokenType) -> bool:
    return is_token_subtype(token_type, String) and token_type not in (String.Doc, String.Interpol)
