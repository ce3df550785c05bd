"""Finds the captures in files and directories: one per session, with its subagents' files and its fork's parent."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

from tracebench.errors import TracebenchError
from tracebench.parsers.base import CaptureFormat, History
from tracebench.parsers.capture import (
    COMPRESSION_MODULES,
    Capture,
    UnreadableCaptureError,
    describe_unknown_format,
    identify_capture,
    is_blank,
    read_capture,
    read_capture_file,
    validate_separate_captures,
)
from tracebench.parsers.phase import get_parser, parse_phase

OTHER_FILE_TYPE = "not a .jsonl, .ndjson or .json file"
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_MAX_REASONS_IN_ERROR = 5

type _SessionKey = tuple[str, str | None]
"""A client and a session id."""


def read_captures(
    paths: Iterable[Path], client: str | None = None, skipped: dict[Path, str] | None = None
) -> Iterator[Capture]:
    """Yield the captures in the files and directories `paths`, and add each other file to `skipped` with the reason.

    A file that is itself in `paths` is never skipped: it is a capture or an error. The format of every regular file is
    validated before the first of them is yielded, and their contents are read one capture at a time.
    """
    roots = list(paths)
    index = _FileIndex(client, {} if skipped is None else skipped)
    capture_count = 0
    for root in roots:
        if root.is_dir():
            index.add_directory(root)
        elif root.is_file():
            index.add_named_file(root)
        else:  # A pipe can be read only once.
            capture_count += 1
            yield read_capture(root, client)
    for capture in index.iter_captures():
        capture_count += 1
        yield capture
    if not capture_count:
        reasons = sorted(index.skipped.items(), key=lambda item: item[1] == OTHER_FILE_TYPE)[:_MAX_REASONS_IN_ERROR]
        details = "".join(f" {path}: {reason}." for path, reason in reasons)
        raise TracebenchError(f"{', '.join(map(str, roots))}: this directory contains no stream or session.{details}")


class _FileIndex:
    def __init__(self, client: str | None, skipped: dict[Path, str]) -> None:
        self.skipped = skipped
        self._client = client
        self._formats: dict[Path, CaptureFormat] = {}
        self._histories: dict[Path, History] = {}
        self._named_paths: set[Path] = set()

    def add_named_file(self, path: Path) -> None:
        self._named_paths.add(path)
        if not self._add_file(path, read_capture_file(path)):
            self._formats[path] = CaptureFormat(client=str(self._client))

    def add_directory(self, directory: Path) -> None:
        paths = sorted(path for path in directory.rglob("*") if path.is_file())
        unknown_files = {}
        for path in paths:
            if path.name.startswith("._"):
                self.skipped[path] = "macOS metadata"
            elif _get_suffix(path) not in (*_JSON_LINES_SUFFIXES, ".json"):
                self.skipped[path] = OTHER_FILE_TYPE
            else:
                try:
                    data = read_capture_file(path)
                    if not self._add_file(path, data):
                        unknown_files[path] = "this file is empty" if is_blank(data) else describe_unknown_format()
                except UnreadableCaptureError as error:
                    self.skipped[path] = error.reason
        # Among streams, such a file is the output of a failed run. Among session files, it is the client's own.
        has_sessions = any(self._formats[path].is_session_file for path in paths if path in self._formats)
        for path, reason in unknown_files.items():
            if has_sessions or _get_suffix(path) not in _JSON_LINES_SUFFIXES:
                self.skipped[path] = reason
            else:
                self._formats[path] = CaptureFormat(client=str(self._client))

    def _add_file(self, path: Path, data: bytes) -> bool:
        """Add `path`, whose content is `data`. Return False if the client was named but the format is unknown."""
        capture_format = identify_capture(data, str(path), self._client)
        if capture_format is None:
            return False
        self._formats[path] = capture_format
        read_history = get_parser(capture_format.client).read_history
        if read_history and capture_format.is_session_file and (history := read_history(data)).session_id:
            self._histories[path] = history
            capture_format.session_id, capture_format.is_subagent = history.session_id, False
        return True

    def iter_captures(self) -> Iterator[Capture]:
        self._skip_copies()
        groups = _group_files(self._formats)
        self._validate_streams(groups)
        ancestors = _find_named_ancestors(self._formats) | _find_ancestors_by_history(self._histories)
        for path, transcripts in groups.items():
            capture_format = self._formats[path]
            is_optional = capture_format.is_session_file and path not in self._named_paths
            if is_optional and capture_format.is_subagent:
                self.skipped |= dict.fromkeys([path, *transcripts], "a subagent or reviewer without its main session")
                continue
            capture = read_capture(path, capture_format.client, transcripts)
            if ancestor := ancestors.get(path):
                capture.ancestor_files = [(ancestor.name, read_capture_file(ancestor))]
            if is_optional and not _has_conversation(capture):
                self.skipped |= dict.fromkeys([path, *transcripts], "the session has no prompt or reply of its own")
            else:
                yield capture

    def _skip_copies(self) -> None:
        """Skip each file whose content is part of another of the same session, such as a backup or a result alone."""
        paths_by_session: dict[tuple[_SessionKey, bool], list[Path]] = {}
        for path, capture_format in self._formats.items():
            if capture_format.session_id and path not in self._named_paths:
                key = (capture_format.client, capture_format.session_id), capture_format.is_session_file
                paths_by_session.setdefault(key, []).append(path)
        for (_, is_session_file), paths in paths_by_session.items():
            if len(paths) == 1:
                continue
            if is_session_file:
                paths.sort(key=lambda path: len(read_capture_file(path)))
                pairs = pairwise(paths)
                copies = [pair for pair in pairs if read_capture_file(pair[1]).startswith(read_capture_file(pair[0]))]
            else:
                stream = next((path for path in paths if _get_suffix(path) != ".json"), None)
                copies = [(path, stream) for path in paths if stream and _get_suffix(path) == ".json"]
            for path, original in copies:
                self.skipped[path] = f"the same session as {original}"
                del self._formats[path]
                self._histories.pop(path, None)

    def _validate_streams(self, groups: dict[Path, list[Path]]) -> None:
        first_streams: dict[_SessionKey, Path] = {}
        for path, capture_format in self._formats.items():
            if capture_format.is_session_file or groups[path] or not capture_format.session_id:
                continue
            first_path = first_streams.setdefault((capture_format.client, capture_format.session_id), path)
            if first_path != path and get_parser(capture_format.client).has_cumulative_usage:
                validate_separate_captures(read_capture(first_path, self._client), read_capture(path, self._client))


def _get_suffix(path: Path) -> str:
    """Return the suffix of `path` in lower case, ignoring that of a compression format."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSION_MODULES else suffix


def _has_conversation(capture: Capture) -> bool:
    trajectory = parse_phase(capture.client, capture.to_events())
    entries = [*trajectory.messages, *(trajectory.tool_calls or ())]
    has_main_entries = any(entry.agent is None for entry in entries)
    return has_main_entries or trajectory.completed or bool(trajectory.failure or trajectory.parent_tokens.total)


def _find_named_ancestors(formats: dict[Path, CaptureFormat]) -> dict[Path, Path]:
    """Map each fork that names its parent session to the file of that session."""
    files = {(item.client, item.session_id): path for path, item in formats.items() if item.is_session_file}
    parent_keys = {path: (item.client, item.forked_from_id) for path, item in formats.items() if item.forked_from_id}
    return {path: files[key] for path, key in parent_keys.items() if files.get(key, path) != path}


def _find_ancestors_by_history(histories: dict[Path, History]) -> dict[Path, Path]:
    """Map each session file to the older one of another session with which it shares the most lines, if any."""
    paths_by_record: dict[str, set[Path]] = {}
    for path, history in histories.items():
        for record_id, _ in history.records:
            if record_id:
                paths_by_record.setdefault(record_id, set()).add(path)

    def get_divergence_key(path: Path, other: Path) -> tuple[int, Path]:
        """Return the time of the first line of `path` that `other` lacks, which is earlier in the parent."""
        records = histories[path].records
        times = (time for record_id, time in records if time and other not in paths_by_record.get(record_id or "", ()))
        return next(times, 0), path

    ancestors = {}
    for path, history in histories.items():
        record_ids = (record_id for record_id, _ in history.records if record_id)
        shared_counts = Counter(other for record_id in record_ids for other in paths_by_record[record_id])
        for other in sorted(shared_counts, key=lambda other: (-shared_counts[other], other)):
            is_other_session = histories[other].session_id != history.session_id
            if is_other_session and get_divergence_key(other, path) < get_divergence_key(path, other):
                ancestors[path] = other
                break
    return ancestors


def _group_files(formats: dict[Path, CaptureFormat]) -> dict[Path, list[Path]]:
    """Map the primary file of each capture, its stream or else its main session file, to its other session files."""
    groups: dict[Path, list[Path]] = {}
    streams: dict[_SessionKey, list[Path]] = {}
    session_files: dict[_SessionKey, Path] = {}
    for path, capture_format in formats.items():
        key = capture_format.client, capture_format.session_id
        if capture_format.is_session_file:
            session_files[key] = path
        else:
            groups[path] = []
            if capture_format.session_id:
                streams.setdefault(key, []).append(path)
    for path, capture_format in sorted(formats.items(), key=lambda item: item[1].is_subagent):
        if not capture_format.is_session_file:
            continue
        root_path, root_session_id = _find_root_session(path, formats, session_files)
        for primary_path in streams.get((capture_format.client, root_session_id)) or [root_path]:
            group = groups.setdefault(primary_path, [])
            if primary_path != path:
                group.append(path)
    return groups


def _find_root_session(
    path: Path, formats: dict[Path, CaptureFormat], session_files: dict[_SessionKey, Path]
) -> tuple[Path, str | None]:
    """Return the highest ancestor of the session file `path` that has a file, and the highest known session id."""
    client = formats[path].client
    session_id = formats[path].session_id
    for _ in formats:  # Bounded, because the parent ids of malformed files can form a cycle.
        if not formats[path].is_subagent:
            break
        session_id = formats[path].parent_session_id or _find_parent_by_content(path, formats)
        if (client, session_id) not in session_files:
            directory_names = (parent.name for parent in path.parents if (client, parent.name) in session_files)
            session_id = next(directory_names, session_id)
        if session_id is None or (client, session_id) not in session_files:
            break
        path = session_files[client, session_id]
    return path, session_id


def _find_parent_by_content(subagent_path: Path, formats: dict[Path, CaptureFormat]) -> str | None:
    """Return the id of a main session that mentions the subagent's id, in the same or the parent directory."""
    subagent_id = formats[subagent_path].session_id
    if not subagent_id:
        return None
    for path, capture_format in formats.items():
        is_main_session = capture_format.is_session_file and not capture_format.is_subagent
        if (
            is_main_session
            and path.parent in subagent_path.parents[:2]
            and subagent_id.encode() in read_capture_file(path)
        ):
            return capture_format.session_id
    return None
