"""Replaces a run's secrets with `MASK` before they reach the log, and leaves other values unchanged."""

import json
import os
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from urllib.parse import parse_qsl, quote, unquote

from msgspec.structs import replace

from tracebench.log.events import Event
from tracebench.runtime.credentials import Credentials

MASK = b"[masked]"
MIN_PREFIX_BYTES = 3
"""The shortest prefix of a secret that delays a line. Less would delay ordinary lines, which a kill would lose."""
UNAMBIGUOUS_PREFIX_BYTES = 12
"""A prefix of a secret that is this long cannot be other text."""

_SECRET_NAME = re.compile(
    r"(keys?|token|secrets?|password|passwd|passphrase|credentials?|cookies?|authorization|signature|headers"
    r"|(^|[_-])(pass|pwd|pw|pat|auth|session|sig|jwt|bearer))([_-]?(id|value|b64|base64|\d+))?$",
    re.IGNORECASE,
)
_NON_SECRET_NAME = re.compile(
    r"(^|[_-])(model|region|lang|locale|level|mode|version|name|user|host|env|type|accept|agent|tz|term|all"
    r"|rev|revision|commit|sha|digest)$",
    re.IGNORECASE,
)
_URL_USERINFO = re.compile(r"(?:://|^)([^\s:/@]*):([^\s/]+)@")
_URL_QUERY = re.compile(r"://[^\s?]*\?(\S+)")
_ARGUMENT_NAME = re.compile(r"\S+")
# A shell command line may contain prose, in which `key=value` is not a secret.
_SHELL_NAME = re.compile(r"-[\w.-]+|[A-Z_][A-Z\d_]*")
_OPTION_WITH_VALUE = re.compile(r"(?!--?no-)-[\w.-]+")
_RANDOM_TOKEN = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20,}")
_OPAQUE_VALUE = re.compile(r"(?=.*\d)[^\s/]{16,}")
# Replacing every occurrence of a word or a number would corrupt answers, code and JSON.
_COMMON_VALUE = re.compile(r".{0,5}|[\d.\s-]{0,15}|[A-Za-z][a-z]{0,13}|[A-Z]{0,13}", re.DOTALL)
# The text before and after the value in an assignment to the name `{}`.
_ASSIGNMENT_FORMATS = (("{}=", "\n"), ("{}: ", "\n"), ('"{}":"', '"'), ('"{}": "', '"'), ("'{}': '", "'"))
# A hook's JSON, inside the client's JSON, inside a session file, is escaped three times.
_MAX_ESCAPE_DEPTH = 3

_MAX_BUFFERED_LINES = 64
_DELTA_FRAGMENT = re.compile(
    rb'("(?:text|text_delta|partial_json|thinking|content|delta|arguments)": ?")([^"\\]*(?:\\.[^"\\]*)*)"'
)


class Masker:
    """A growing set of secrets. Calling it returns its argument with each of them masked.

    `protected_text` is text that grading depends on. A value that occurs in it is masked only where it is assigned.
    """

    def __init__(self, protected_text: str = "") -> None:
        self._protected_text = protected_text.casefold()
        self._replacements: dict[bytes, bytes] = {}

    def __call__(self, data: bytes) -> bytes:
        for secret, replacement in self._replacements.items():
            if secret in data:
                data = data.replace(secret, replacement)
        return data

    @property
    def secrets(self) -> list[bytes]:
        """The encoded secrets that are masked wherever they occur, longest first."""
        return [secret for secret, replacement in self._replacements.items() if replacement == MASK]

    def mask_text(self, text: str) -> str:
        return self(text.encode(errors="backslashreplace")).decode(errors="replace")

    def add_secret(self, name: str, value: str) -> None:
        """Add `value`, which is known to be secret. A common value is masked only where it is assigned to `name`."""
        value = value.strip()
        if self._is_distinctive(value):
            self._add_replacement(value)
            for part in re.split(r"[\s;,]+|=(?=[^=])", value):
                if len(part) >= 12 and not part.startswith("-----") and self._is_distinctive(part):
                    self._add_replacement(part)
            tokens = value.split()
            if len(tokens) == 2 and self._is_distinctive(tokens[1]):
                self._add_replacement(tokens[1])  # The token after a scheme, such as `Bearer`.
        elif value and name:
            for prefix, suffix in _ASSIGNMENT_FORMATS:
                self._add_replacement(value, prefix.format(name), suffix)

    def add_config_secrets(self, values: Mapping[str, object], *, from_environ: bool = False) -> None:
        """Add the `values` whose name or format suggests a secret.

        With `from_environ`, they come from the user's environment, and are secret unless they appear not to be.
        """
        for name, value in values.items():
            if not isinstance(value, str) or "${" in value:
                continue
            self.add_url_secrets([value])
            if _is_path(value):
                continue
            if _SECRET_NAME.search(name):
                self.add_secret(name, value)
            elif not _NON_SECRET_NAME.search(name):
                if from_environ and "://" not in value and len(value) >= 8 and self._is_distinctive(value):
                    self.add_secret(name, value)
                for token in filter(self._is_distinctive, _RANDOM_TOKEN.findall(value)):
                    self._add_replacement(token)

    def add_variable_secrets(self, values: Mapping[str, str]) -> None:
        """Add the secrets among the variables or headers that a bench defines. An opaque value may have any name."""
        self.add_config_secrets(values)
        opaque_values = {name: value for name, value in values.items() if _OPAQUE_VALUE.fullmatch(value)}
        self.add_config_secrets(opaque_values, from_environ=True)

    def add_nested_secrets(self, config: object) -> None:
        """Add the secrets at any depth of a client's `config`, including those in `command` and `args`."""
        if isinstance(config, list):
            for item in config:
                self.add_nested_secrets(item)
        elif isinstance(config, dict):
            self.add_config_secrets({name: value for name, value in config.items() if name != "command"})
            argv = [config.get("command")]
            if isinstance(config.get("args"), list):
                argv += config["args"]
            self.add_argv_secrets([argument for argument in argv if isinstance(argument, str)])
            self.add_nested_secrets(list(config.values()))

    def add_argv_secrets(self, argv: Sequence[str]) -> None:
        """Add the secrets in `argv`, as in `--api-key KEY` or `env TOKEN=KEY`, also inside a shell command line."""
        self.add_url_secrets(argv)
        self._add_option_secrets(argv, _ARGUMENT_NAME)
        for argument in argv:
            if " " in argument:
                self._add_option_secrets(re.sub("['\"]", "", argument).split(), _SHELL_NAME)

    def add_credentials(self, credentials: Credentials) -> None:
        """Add the client's `credentials`. They are masked even if they occur in `protected_text`."""
        unnamed_secrets = (*credentials.secrets, *credentials.signing_secrets)
        for name, value in [*credentials.env.items(), *(("", secret) for secret in unnamed_secrets)]:
            self.add_secret(name, value)
            if not _COMMON_VALUE.fullmatch(value):
                self._add_replacement(value)
        self.add_url_secrets([*credentials.settings.values(), *credentials.hosts])

    def add_url_secrets(self, texts: Iterable[str]) -> None:
        """Add the passwords and secret query parameters of the URLs in `texts`."""
        for text in texts:
            for user, password in _URL_USERINFO.findall(text):
                self._add_replacement(password, f"{user}:", "@")
                self.add_secret("", password)
                self.add_secret("", unquote(password))
                self.add_secret("", b64encode(unquote(f"{user}:{password}").encode(errors="replace")).decode())
            for query in _URL_QUERY.findall(text):
                for name, value in parse_qsl(query):
                    if _SECRET_NAME.search(name):
                        self.add_secret(name, value)

    def _add_option_secrets(self, argv: Sequence[str], name_pattern: re.Pattern[str]) -> None:
        for argument, next_argument in pairwise([*argv, ""]):
            name, separator, value = argument.partition("=")
            if separator and name_pattern.fullmatch(name):
                self.add_config_secrets({name: value})
            elif _OPTION_WITH_VALUE.fullmatch(argument) and not next_argument.startswith("-"):
                self.add_config_secrets({argument: next_argument})

    def _is_distinctive(self, value: str) -> bool:
        return not _COMMON_VALUE.fullmatch(value) and value.casefold() not in self._protected_text

    def _add_replacement(self, value: str, prefix: str = "", suffix: str = "") -> None:
        """Mask `value` between `prefix` and `suffix`, also when it is percent-encoded or JSON-escaped."""
        variants: set[tuple[str, ...]] = {
            (prefix, value, suffix),
            (prefix, quote(value, safe="", errors="replace"), suffix),
        }
        for _ in range(_MAX_ESCAPE_DEPTH):
            variants |= {
                tuple(_escape_json(part, ensure_ascii) for part in variant)
                for variant in variants
                for ensure_ascii in (True, False)
            }
        replacements = dict(self._replacements)
        for variant in variants:
            head, secret, tail = map(os.fsencode, variant)
            replacements[head + secret + tail] = head + MASK + tail
        # Longest first. The dictionary is replaced, not mutated, because other threads are reading it.
        self._replacements = dict(sorted(replacements.items(), key=lambda item: -len(item[0])))


class DeltaMasker:
    """Masks a secret that a model streams in fragments over several lines. Call it with each line, in order."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._buffered_lines: list[Event] = []
        self._text = b""
        """The concatenated fragments: the end of those already returned, then the buffered ones."""
        self._returned_bytes = 0
        """The offset in `_text` of the first buffered fragment."""

    def __call__(self, line: Event) -> list[Event]:
        """Return the lines that can be stored now. `line` is buffered if it ends in a possible prefix of a secret."""
        fragments = []
        if (b"delta" in line.data or line.source == "model") and self._masker.secrets:
            fragments = [match[2] for match in _DELTA_FRAGMENT.finditer(line.data)]
        if not fragments:
            return [*self.flush_lines(), line]
        self._buffered_lines.append(line)
        self._text += b"".join(fragments)
        is_ambiguous = any(not is_certain for *_, is_certain in self._find_secret_spans())
        if is_ambiguous and len(self._buffered_lines) < _MAX_BUFFERED_LINES:
            return []
        return self.flush_lines()

    def flush_lines(self) -> list[Event]:
        """Return the buffered lines, masked, and empty the buffer."""
        if not self._buffered_lines:
            return []
        spans = sorted((start, end) for start, end, is_certain in self._find_secret_spans() if is_certain)

        def mask_fragment(match: re.Match[bytes]) -> bytes:
            parts = [match[1]]
            offset = self._returned_bytes
            fragment_end = self._returned_bytes = offset + len(match[2])
            for start, end in spans:
                if start < fragment_end and offset < min(end, fragment_end):
                    parts += [self._text[offset:start], MASK]
                    offset = end
            return b"".join([*parts, self._text[offset:fragment_end], b'"'])

        lines = []
        for line in self._buffered_lines:
            data = _DELTA_FRAGMENT.sub(mask_fragment, line.data)
            lines.append(replace(line, data=data, masked=data != line.data))
        self._buffered_lines = []
        self._text = self._text[-len(self._masker.secrets[0]) :]
        self._returned_bytes = len(self._text)
        return lines

    def _find_secret_spans(self) -> Iterator[tuple[int, int, bool]]:
        """Yield the start and end of each secret in `_text`, or of a prefix at its end, and whether it is certain."""
        for secret in self._masker.secrets:
            start = -1
            while (start := self._text.find(secret[:MIN_PREFIX_BYTES], start + 1)) >= 0:
                prefix = self._text[start : start + len(secret)]
                if secret.startswith(prefix):
                    yield start, start + len(prefix), len(prefix) >= min(len(secret), UNAMBIGUOUS_PREFIX_BYTES)


def mask_stream_body(masker: Masker, event: Event) -> Event:
    """Return `event`, a whole streamed response, with each secret masked that is split between its deltas."""
    delta_masker = DeltaMasker(masker)
    # Server-sent events end with a blank line, and the messages of a WebSocket with a newline.
    separator = next((blank for blank in (b"\r\n\r\n", b"\n\n") if blank in event.data), b"\n")
    parts = [part for data in event.data.split(separator) for part in delta_masker(replace(event, data=data))]
    data = separator.join(part.data for part in (*parts, *delta_masker.flush_lines()))
    return replace(event, data=data, masked=data != event.data)


def _escape_json(text: str, ensure_ascii: bool) -> str:
    return json.dumps(text, ensure_ascii=ensure_ascii)[1:-1]


def _is_path(value: str) -> bool:
    """Return whether `value` is a path or a path list. Base64 can start with a slash too, so the root must exist."""
    path = value.partition(os.pathsep)[0]
    if path.startswith("/"):
        return os.path.exists("/" + path.split("/")[1])
    return path.startswith(("./", "../", "~/"))
