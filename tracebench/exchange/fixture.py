"""A fixture: a directory with a run's events as JSON lines, and the grade that they are expected to give."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from difflib import unified_diff
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tracebench.errors import TracebenchError
from tracebench.graders.evaluate import grade_replay
from tracebench.graders.grade import Grade
from tracebench.graders.replay import Replay, replay_events
from tracebench.grading.custom import GraderSource, load_graders
from tracebench.log.atomic import write_atomically
from tracebench.log.events import Event, Phase, Source

EVENTS_FILE = "events.jsonl"

_REQUIRED_GRADE_FIELDS = {"outcome", "recall", "checks", "metrics"}
_BINARY_HUNKS = re.compile(rb"^GIT binary patch\n(?:(?:literal|delta) \d+\n(?:.+\n)+\n)+", re.MULTILINE)


class _EventLine(msgspec.Struct, kw_only=True, omit_defaults=True):
    time: int = 0
    source: Source
    kind: str
    phase: Phase | None = None
    turn: int | None = None
    origin: str = ""
    masked: bool = False
    text: str = ""
    base64: bytes = b""
    """Replaces `text` for bytes that are not UTF-8."""


def write_events(directory: Path, events: Iterable[Event]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    write_atomically(directory / EVENTS_FILE, msgspec.json.Encoder().encode_lines(map(_create_line, events)))


def read_events(directory: Path) -> list[Event]:
    path = directory / EVENTS_FILE
    events = []
    for line_number, data in enumerate(path.read_bytes().splitlines(), 1):
        try:
            line = msgspec.json.decode(data, type=_EventLine) if data.strip() else None
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise TracebenchError(f"{path}: line {line_number}: not an event: {error}.") from error
        if line:
            labels = line.phase, line.turn, line.origin, line.masked
            events.append(Event(line.time, line.source, line.kind, line.base64 or line.text.encode(), *labels))
    return events


def find_fixtures(directory: Path) -> list[Path]:
    return sorted(path.parent for path in directory.rglob(EVENTS_FILE))


def strip_binary_hunks(events: Iterable[Event]) -> Iterator[Event]:
    """Yield `events` without the binary hunks of their patches.

    Those hunks are compressed, so a secret in one cannot be scrubbed. Checks read only a binary file's name.
    """
    for event in events:
        if event.kind == "patch":
            event = replace(event, data=_BINARY_HUNKS.sub(b"Binary files differ\n", event.data))
        yield event


def _create_line(event: Event) -> _EventLine:
    fields = msgspec.structs.asdict(event)
    data = fields.pop("data")
    try:
        return _EventLine(**fields, text=data.decode())
    except UnicodeDecodeError:
        return _EventLine(**fields, base64=data)


class FixtureRun:
    """The value of the pytest fixture `canned_run`: the fixture in `directory`."""

    def __init__(self, directory: Path, *, update: bool = False) -> None:
        self.directory = directory
        self._update = update

    @cached_property
    def events(self) -> list[Event]:
        return read_events(self.directory)

    def replay(self) -> Replay:
        return replay_events("fixture", self.events)

    def grade(self, graders: Iterable[GraderSource] = ()) -> Grade:
        return grade_replay(self.replay(), load_graders(graders))

    def expect(self, value: object, name: str = "expected") -> None:
        """Assert that `value`, as JSON, equals the file `name`.json. With `update`, rewrite that file instead.

        A field that the file's grade lacks is ignored, because a later version may have added it.
        """
        path = self.directory / f"{name}.json"
        if self._update:
            write_atomically(path, "".join(_format_json_lines(msgspec.json.encode(value))).encode())
            return
        expected = []
        with suppress(FileNotFoundError, ValueError):  # A missing or damaged file equals no value.
            expected = _format_json_lines(path.read_bytes())
        if expected and isinstance(value, Grade):
            expected_grade = json.loads("".join(expected))
            if isinstance(expected_grade, dict) and expected_grade.keys() >= _REQUIRED_GRADE_FIELDS:
                value = _omit_new_fields(value, expected_grade)
        actual = _format_json_lines(msgspec.json.encode(value))
        if difference := "".join(unified_diff(expected, actual, str(path), "actual")):
            raise AssertionError(f"{difference}\nTo accept this change, run pytest with --tracebench-update.")


def _omit_new_fields(value: object, expected: object) -> object:
    """Return `value` without the fields of its structs that the JSON value `expected` lacks."""
    if isinstance(value, list) and isinstance(expected, list) and len(value) == len(expected):
        return list(map(_omit_new_fields, value, expected, strict=True))
    if isinstance(value, dict) and isinstance(expected, dict):
        return {key: _omit_new_fields(item, expected.get(key)) for key, item in value.items()}
    # A record omits its defaults, so a key that `expected` lacks may be a changed value.
    if isinstance(value, msgspec.Struct) and not value.__struct_config__.omit_defaults and isinstance(expected, dict):
        fields = msgspec.structs.asdict(value)
        return _omit_new_fields({key: item for key, item in fields.items() if key in expected}, expected)
    return value


def _format_json_lines(data: bytes) -> list[str]:
    """Return the lines of the JSON `data` in a canonical form, in which 22.0 is 22."""
    value = json.loads(data, parse_float=lambda text: int(number) if (number := float(text)).is_integer() else number)
    return f"{json.dumps(value, indent=1, sort_keys=True)}\n".splitlines(keepends=True)
