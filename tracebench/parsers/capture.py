"""Reads captures made outside tracebench, a client's stream or session files, as events with the same bytes."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Sequence
from compression import zstd
from pathlib import Path

import msgspec
from msgspec import Struct

from tracebench.errors import TracebenchError
from tracebench.jsonl import Unvalidated, decode_json
from tracebench.log.events import Event, Phase
from tracebench.parsers.base import CaptureFormat, Parser
from tracebench.parsers.phase import get_parser, parse_phase
from tracebench.plugins import PluginError, list_clients

MAX_CAPTURE_BYTES = 256 * 2**20
MAX_CAPTURE_LINES = 400_000
COMPRESSION_MODULES = {".zst": zstd, ".gz": gzip}
# An indented JSON object or array, or an array of objects on one line.
_DOCUMENT = re.compile(rb"^(?:[\[{]\r?\n(?:[ \t\r].*+\n|\n)++[\]}]|\[ *\{.*\])", re.MULTILINE)


class UnreadableCaptureError(TracebenchError):
    """The file `name` cannot be a run, for `reason`. The import of a directory skips such a file."""

    def __init__(self, name: str, reason: str, hint: str = "") -> None:
        super().__init__(f"{name}: {reason}. {hint}".rstrip())
        self.reason = reason


class Capture(Struct, kw_only=True):
    name: str
    """The path or other source, for error messages."""
    client: str
    stream: bytes = b""
    session_files: list[tuple[str, bytes]] = []
    """The name and content of each session file, the main conversation's first."""
    ancestor_files: list[tuple[str, bytes]] = []
    """For a fork, the name and content of the session file whose history it copied."""

    def to_events(self, phase: Phase | None = "continuation") -> list[Event]:
        """Return one `stdout` event per line of the stream, then one event per session file."""
        events = [Event(0, "client", "stdout", line, phase) for line in io.BytesIO(self.stream)]
        for kind, files in (("file", self.session_files), ("ancestor", self.ancestor_files)):
            events += [Event(0, "transcript", kind, data, phase, origin=name) for name, data in files]
        return events


def create_capture(data: bytes, name: str, client: str | None = None) -> Capture:
    """Return `data`, one stream or session file, as a capture. If `client` is None, detect it from `data`."""
    capture_format = identify_capture(data, name, client) or CaptureFormat(client=str(client))
    if capture_format.is_session_file:
        return Capture(name=name, client=capture_format.client, session_files=[(Path(name).name, data)])
    stream = _convert_documents(data) if get_parser(capture_format.client).detect else data
    _check_size(name, len(stream), stream.count(b"\n"))
    return Capture(name=name, client=capture_format.client, stream=stream)


def read_capture(path: Path, client: str | None = None, transcripts: Sequence[Path] = ()) -> Capture:
    """Return the capture in `path`, with the session files `transcripts` attached."""
    capture = create_capture(read_capture_file(path), str(path), client)
    for transcript in transcripts:
        session_files = create_capture(read_capture_file(transcript), str(transcript), capture.client).session_files
        if not session_files:
            raise TracebenchError(f"{transcript}: expected a session file of {capture.client}, but this is not one.")
        if all(data != session_files[0][1] for _, data in capture.session_files):
            capture.session_files += session_files
    _check_size(str(path), len(capture.stream) + sum(len(data) for _, data in capture.session_files))
    return capture


def validate_separate_captures(earlier: Capture, later: Capture) -> None:
    """Raise `TracebenchError` if `later` resumes the session of `earlier` and its usage would include that of both."""
    if later.session_files or not get_parser(later.client).has_cumulative_usage:
        return
    first, second = (parse_phase(capture.client, capture.to_events()) for capture in (earlier, later))
    if first.session_id and first.session_id == second.session_id and first.parent_tokens != second.parent_tokens:
        raise TracebenchError(
            f"{later.name}: this is the same {later.client} session as {earlier.name}, and a resumed turn reports the "
            "cumulative tokens of the session. Pass the session file too, or concatenate the turns of one phase into "
            "one file."
        )


def detect_format(lines: Iterable[bytes], client: str | None = None) -> CaptureFormat | None:
    """Return the format of the file with `lines`, from the first line that identifies exactly one client, or None.

    If several clients claim a line and `client` is one of them, it takes precedence.
    """
    detectors = [parser.detect for parser in _load_parsers()[0] if parser.detect]
    tentative_format = None
    for data in lines:
        if b"{" not in data or not (line := decode_json(data, dict[str, Unvalidated])):
            continue
        matches = [match for detect in detectors if (match := detect(line))]
        conclusive = [match for match in matches if not match.is_tentative]
        conclusive = [match for match in conclusive if match.client == client] or conclusive
        if len(conclusive) == 1:
            return conclusive[0]
        if len(matches) == 1:
            tentative_format = matches[0]
    return tentative_format


def identify_capture(data: bytes, name: str, client: str | None) -> CaptureFormat | None:
    """Return the format of the file `data`, or None if it is unknown and `client` is set.

    Raise `TracebenchError` if the format is unknown otherwise, or if it contradicts `client`.
    """
    _check_size(name, len(data), data.count(b"\n"))
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0", b"\0{\0")):
        raise TracebenchError(f"{name}: this file is UTF-16, as PowerShell's > writes it. Save it as UTF-8.")
    is_detectable = client is None or get_parser(client).detect is not None
    if is_detectable and (capture_format := detect_format(io.BytesIO(_convert_documents(data)), client)):
        if client not in (None, capture_format.client):
            raise TracebenchError(f"{name}: this is a capture of {capture_format.client}, not of {client}.")
        return capture_format
    if client:
        return None
    if is_blank(data):
        hint = "If the client printed nothing, name it with --client."
        raise UnreadableCaptureError(name, "this file is empty", hint)
    hint = "Capture JSON (`--output-format stream-json`, or `codex exec --json`), or name the client with --client."
    raise UnreadableCaptureError(name, describe_unknown_format(), hint)


def is_blank(data: bytes) -> bool:
    return not data.removeprefix(codecs.BOM_UTF8).strip()


def describe_unknown_format() -> str:
    """Return why a file was not recognised, with the error of each parser that could not be tried."""
    return ". ".join(["no line is from a known client", *(str(error).rstrip(".") for error in _load_parsers()[1])])


def _load_parsers() -> tuple[list[Parser], list[PluginError]]:
    """Return the parsers that load, and the errors of the others, which must not block other clients' files."""
    parsers, errors = [], []
    for client in list_clients():
        try:
            parsers.append(get_parser(client))
        except PluginError as error:
            errors.append(error)
    return parsers, errors


def _convert_documents(data: bytes) -> bytes:
    """Return `data` with each document of `--output-format json` as JSON lines, one per object."""

    def convert_match(match: re.Match[bytes]) -> bytes:
        if decode_json(match[0], msgspec.Raw) is None:
            return match[0]
        values = decode_json(match[0], list[msgspec.Raw]) or [msgspec.Raw(match[0])]
        return b"\n".join(b"".join(line.strip() for line in bytes(value).split(b"\n")) for value in values)

    if data.startswith(b'{"'):
        return data
    converted, document_count = _DOCUMENT.subn(convert_match, data.removeprefix(codecs.BOM_UTF8))
    return converted if document_count else data


def read_capture_file(path: Path) -> bytes:
    """Return the content of `path`, decompressed if its suffix is that of a compressed file."""
    if path.is_dir():
        raise TracebenchError(f"{path}: expected a capture file, but this is a directory.")
    _check_size(str(path), path.stat().st_size)
    if module := COMPRESSION_MODULES.get(path.suffix.lower()):
        try:
            with module.open(path) as file:
                return bytes(file.read(MAX_CAPTURE_BYTES + 1))
        except (zstd.ZstdError, gzip.BadGzipFile, zlib.error, EOFError) as error:
            raise UnreadableCaptureError(str(path), f"cannot be decompressed: {error}") from error
    with path.open("rb") as file:
        return file.read() if path.is_file() else file.read(MAX_CAPTURE_BYTES + 1)


def _check_size(name: str, byte_count: int, line_count: int = 0) -> None:
    if byte_count > MAX_CAPTURE_BYTES or line_count > MAX_CAPTURE_LINES:
        limit = f"{MAX_CAPTURE_BYTES // 2**20} MiB and {MAX_CAPTURE_LINES:,} lines"
        raise UnreadableCaptureError(name, f"too large. The limit for a capture is {limit}")
