"""Separates a session's own lines from those that a fork or a resume copied from another session."""

from collections.abc import Iterable, Iterator

from tracebench.clients.claude.parser.schema import SESSION_DECODER, AnySessionLine
from tracebench.jsonl import JsonStruct, LineDecoder, ParseCounts, Unvalidated, as_string, parse_timestamp
from tracebench.log.events import Event
from tracebench.parsers.base import History


class _Record(JsonStruct, rename="camel"):
    uuid: str | None = None
    session_id: Unvalidated = None
    is_sidechain: Unvalidated = None
    timestamp: Unvalidated = None


_RECORD_DECODER: LineDecoder[_Record] = LineDecoder(_Record)


def read_history(data: bytes) -> History:
    """Return the ids and times of the main conversation's lines in the session file `data`."""
    history = History()
    for record in _RECORD_DECODER.decode_file(data, ParseCounts()):
        if record.is_sidechain is not True:
            history.records.append((record.uuid, parse_timestamp(record.timestamp)))
            if record.uuid:
                history.session_id = as_string(record.session_id) or history.session_id
    return history


def iter_session_lines(
    files: Iterable[Event], ancestor_files: Iterable[Event], counts: ParseCounts
) -> Iterator[tuple[AnySessionLine, bool]]:
    """Yield each distinct line of `files`, and whether it was copied from another session."""
    ancestor_ids = {uuid for file in ancestor_files for uuid, _ in read_history(file.data).records if uuid}
    seen_ids = set()
    for file in files:
        lines = list(SESSION_DECODER.decode_file(file.data, counts))
        copied_count = _count_copied_lines(lines, ancestor_ids)
        for index, line in enumerate(lines):
            if line.uuid is None or line.uuid not in seen_ids:
                yield line, index < copied_count
            seen_ids.add(line.uuid)


def _count_copied_lines(lines: list[AnySessionLine], ancestor_ids: set[str]) -> int:
    """Return how many of the first `lines` are copies. Depending on the version, a copy has one of three signs."""
    copied_count = 0
    session_by_line_id: dict[str | None, str | None] = {}
    for index, line in enumerate(lines):
        if line.uuid is None or line.is_sidechain is True:
            continue
        if line.forked_from or line.uuid in ancestor_ids:
            copied_count = index + 1
        elif session_by_line_id.get(line.parent_uuid, line.session_id) != line.session_id:
            copied_count = index
        session_by_line_id[line.uuid] = line.session_id
    return copied_count
