"""Reads user files and validates them against their schemas, reporting all errors at once with their key paths."""

import io
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
lazy from jsonschema import Draft202012Validator, ValidationError
lazy from ruamel.yaml import YAML
lazy from ruamel.yaml.error import YAMLError

from tracebench.errors import ConfigError, TracebenchError, suggest_name
from tracebench.text import format_one_line

MAX_FILE_BYTES = 16 << 20
MAX_DEPTH = 100

_MAX_ALIAS_LENGTH = 1_000_000
_TYPE_NAMES = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "an integer",
    "number": "a number",
    "object": "a table of keys",
    "string": "a string",
}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_JSON_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*+"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


def read_bytes(path: Path) -> bytes:
    """Return the contents of `path`, which must not exceed `MAX_FILE_BYTES`."""
    with _translate_read_errors(path), path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise TracebenchError(f"{path}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    return data


def read_text(path: Path) -> str:
    """Return the non-empty UTF-8 text of `path`, without a BOM and with `\\n` line endings."""
    with _translate_read_errors(path):
        text = b"\n".join(read_bytes(path).splitlines()).decode("utf-8-sig")
    if "\0" in text:
        raise TracebenchError(f"{path}: contains NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if not text.strip():
        raise TracebenchError(f"{path}: the file is empty.")
    return text


def strip_json_comments(text: str) -> str:
    """Return `text` with spaces in place of its `//` and `/* */` comments, so that error positions stay the same."""
    return _JSON_STRING_OR_COMMENT.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)


def read_json(path: Path, *, allow_comments: bool = False) -> Any:
    """Parse `path` as strict JSON, rejecting duplicate keys, NaN, Infinity and unpaired surrogates."""
    with _translate_read_errors(path):
        text = strip_json_comments(read_text(path)) if allow_comments else read_text(path)
        value = json.loads(text, object_pairs_hook=_reject_duplicate_keys, parse_constant=_reject_constant)
        _check_depth(value)
        json.dumps(value, ensure_ascii=False).encode()  # Raises UnicodeEncodeError for an unpaired surrogate.
        return value


def read_toml(path: Path) -> dict[str, Any]:
    """Parse `path` as TOML."""
    with _translate_read_errors(path):
        value = tomllib.loads(read_text(path))
        _check_depth(value)
        return value


def read_yaml(path: Path) -> dict[str, Any]:
    """Parse `path` as a YAML mapping."""
    return _parse_yaml(read_text(path), path)


def read_front_matter(path: Path) -> tuple[dict[str, Any], str]:
    """Return the YAML front matter of the Markdown file `path`, which may have none, and its stripped body."""
    text = read_text(path)
    if match := _FRONT_MATTER.match(text):
        return _parse_yaml("\n" * text.count("\n", 0, match.start(1)) + match[1], path), match[2].strip()
    if text.lstrip().startswith("---"):
        raise TracebenchError(f'{path}: the front matter has no closing "---" line.')
    return {}, text.strip()


def _parse_yaml(text: str, path: Path) -> dict[str, Any]:
    with _translate_read_errors(path):
        try:
            value = YAML(typ="safe", pure=True).load(text)
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            location = f"line {mark.line + 1}: " if mark else ""
            raise ValueError(f"{location}not valid YAML: {getattr(error, 'problem', None) or error}") from error
        if not isinstance(value, dict | None):
            raise ValueError("expected a YAML mapping")
        # This converts dates to strings, and limits the size to which aliases expand.
        encoded = io.StringIO()
        for chunk in json.JSONEncoder(default=str, allow_nan=False, skipkeys=True).iterencode(value or {}):
            encoded.write(chunk)
            if encoded.tell() > 12 * len(text) + _MAX_ALIAS_LENGTH:
                raise ValueError(f"its aliases expand to more than {_MAX_ALIAS_LENGTH:,} characters")
        return msgspec.json.decode(encoded.getvalue(), type=dict[str, Any])


def _check_depth(value: object, remaining_depth: int = MAX_DEPTH) -> None:
    if not isinstance(value, dict | list):
        return
    if not remaining_depth:
        raise RecursionError
    children = value.values() if isinstance(value, dict) else value
    for child in children:
        _check_depth(child, remaining_depth - 1)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'duplicate key "{key}" in one object')
    return members


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    """Re-raise I/O, decoding and syntax errors as a `TracebenchError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise TracebenchError(f"{path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TracebenchError(f"{path}: line {line}: not UTF-8 text. Save it as UTF-8.") from error
    except UnicodeEncodeError as error:
        surrogate = error.object[error.start]
        raise TracebenchError(f"{path}: the escape {surrogate!a} is an unpaired surrogate.") from error
    except json.JSONDecodeError as error:
        excerpt = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        cause = f"{error.msg.removesuffix(' at')}, at {repr(excerpt) if excerpt else 'the end'}"
        raise TracebenchError(f"{path}: line {error.lineno}, column {error.colno}: not valid JSON: {cause}.") from error
    except RecursionError as error:
        raise TracebenchError(f"{path}: nested too deeply: the limit is {MAX_DEPTH} levels.") from error
    except ValueError as error:
        raise TracebenchError(f"{path}: {error}.") from error


def raise_if_errors(file: Path | str, errors: Iterable[ConfigError]) -> None:
    """Raise a `TracebenchError` with one line per distinct error in `file`, unless `errors` is empty."""
    if lines := dict.fromkeys(f"{file}: {error}" for error in errors):
        raise TracebenchError("\n".join(lines))


def convert_config[T](data: Any, config_type: type[T], file: Path) -> T:
    """Convert `data`, read from `file`, to `config_type`, or raise an error that lists every schema violation."""
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if key != "$schema"}
    try:
        return msgspec.convert(data, config_type)
    except msgspec.ValidationError:
        # msgspec stops at the first violation, whereas jsonschema reports all of them.
        violations = Draft202012Validator(msgspec.json.schema(config_type)).iter_errors(data)
        raise_if_errors(file, (error for violation in violations for error in _translate_violation(violation)))
    try:
        return msgspec.convert(data, config_type, strict=False)  # JSON Schema accepts 3.0 as an integer.
    except msgspec.ValidationError as error:
        raise TracebenchError(f"{file}: {error}") from error


def _translate_violation(violation: ValidationError) -> Iterator[ConfigError]:
    """Yield the errors that describe a JSON Schema `violation` to the user."""
    segments = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in violation.absolute_path)
    key_path = "".join(segments).removeprefix(".")
    schema: Any = violation.schema
    value: Any = violation.instance
    constraint: Any = violation.validator_value
    match violation.validator:
        case "additionalProperties":
            for key in value:
                if key not in schema["properties"]:
                    yield ConfigError(key_path, f'unknown key "{key}". {suggest_name(key, schema["properties"])}')
        case "required":
            for key in constraint:
                if key not in value:
                    yield ConfigError(key_path, f'the key "{key}" is missing.')
        case "anyOf":
            # Report only the branches whose type matches the value, since the user intended one of those.
            type_mismatches = [inner for inner in violation.context if inner.validator == "type" and not inner.path]
            mismatched_branches = {inner.schema_path[0] for inner in type_mismatches}
            relevant = [inner for inner in violation.context if inner.schema_path[0] not in mismatched_branches]
            for inner in relevant:
                yield from _translate_violation(inner)
            if not relevant:
                expected_types = [str(inner.validator_value) for inner in type_mismatches]
                yield ConfigError(key_path, _describe_type_mismatch(expected_types, value))
        case "type":
            yield ConfigError(key_path, _describe_type_mismatch([constraint], value))
        case "enum":
            suggestion = suggest_name(str(value), (str(name) for name in constraint if name))
            yield ConfigError(key_path, f"unknown value {_format_value(value)}. {suggestion}")
        case "minLength" | "minItems" | "minProperties" | "pattern":
            yield ConfigError(key_path, "must not be empty.")
        case _:
            yield ConfigError(key_path, f"{violation.message}.")


def _describe_type_mismatch(expected_types: list[str], value: Any) -> str:
    expected = " or ".join(_TYPE_NAMES[name] for name in expected_types if name in _TYPE_NAMES)
    message = f"expected {expected}, not {_format_value(value)}."
    if "array" in expected_types and isinstance(value, str):
        message += ' Put it in brackets; a command is a list of arguments, such as ["python3", "x.py"].'
    return message


def _format_value(value: Any) -> str:
    return format_one_line(msgspec.json.encode(value).decode(), 60)
