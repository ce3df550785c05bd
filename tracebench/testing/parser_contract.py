"""The contract tests of a client's parser. They corrupt a sample turn in many ways. Requires hypothesis."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracebench.parsers.capture import create_capture
from tracebench.parsers.metrics import compute_metrics
from tracebench.parsers.phase import get_parser, parse_phase
from tracebench.testing.events import (
    UNKNOWN_COUNTS,
    create_client_events,
    create_wiring_events,
    encode_jsonl,
    encode_line,
    get_counts,
    measure_lines,
    parse_lines,
)
from tracebench.trajectory import Trajectory

_ANSWER = "Seven."
_NON_EVENT_LINES = [
    b"[log_1a2b] sending request {\n",
    b"}\n",
    b"\xff\xfe not UTF-8\n",
    b"\0\0\0\0 after a crash\n",
    b"[1, 2]\n",
    b"null\n",
    b'{"type":"assistant","message":{"id":"to\n',
]
_DEEPLY_NESTED_LINE = b"[" * 100_000 + b"\n"
_COMMAND_STRING = re.compile(rb'"(?:[^"]* )?ls"')  # Also inside a wrapper such as `bash -lc ls`.
_UNEXPECTED_VALUES: list[Any] = [None, "12", -1, 1.5, True, 10**30, [], [{}], {}, {"text": []}, "\ud83d"]

type _KeyPath = tuple[str | int, ...]


class ParserContract:
    """Subclass this as `TestNAMEParser` in a pytest module. Tests that need an unset attribute are skipped."""

    client: ClassVar[str]
    create_turn: ClassVar[Callable[[str], list[Any]] | None] = None
    """A static method that returns the JSON lines of one turn, which ends with the answer passed to it.

    The turn runs the shell command `ls` with the output "ok". Its last line, and no earlier one, completes it.
    """
    create_session: ClassVar[Callable[[], list[Any]] | None] = None
    """A static method that returns the JSON lines of a session file of the same turn, with the answer "Seven."."""
    expected_counts: ClassVar[tuple[int | None, ...]] = UNKNOWN_COUNTS
    """The turn's uncached input, cache write, cache read, output and total tokens."""
    usage_keys: ClassVar[tuple[str, ...]] = ("usage",)
    """The keys of the objects that hold token counts."""
    call_id_key: ClassVar[str | None] = None
    """A key that identifies the tool call, and whose value the parser requires to be a scalar."""
    foreign_lines: ClassVar[Sequence[Any]] = ()
    """Lines of other clients, to insert at random."""

    def get_turn(self, answer: str = _ANSWER) -> list[Any]:
        create_turn = type(self).create_turn
        if create_turn is None:
            pytest.skip("create_turn is not set")
        return create_turn(answer)

    def get_session(self) -> list[Any]:
        create_session = type(self).create_session
        if create_session is None:
            pytest.skip("create_session is not set")
        return create_session()

    def assert_sample_values(self, trajectory: Trajectory) -> None:
        assert (trajectory.completed, trajectory.answer, trajectory.unknown_events) == (True, _ANSWER, 0)
        assert get_counts(trajectory.parent_tokens) == get_counts(trajectory.all_model_tokens) == self.expected_counts
        calls = [(call.kind, call.target, call.result) for call in trajectory.tool_calls or ()]
        assert calls == [("shell", "ls", "ok")]

    def test_stream_gives_answer_tokens_and_tool_call(self) -> None:
        trajectory = parse_lines(self.client, self.get_turn())
        self.assert_sample_values(trajectory)
        assert (trajectory.provider, trajectory.failure, trajectory.subagent_tokens) == (self.client, None, None)
        assert trajectory.tool_calls and trajectory.tool_calls[0].order < trajectory.messages[-1].order

    @pytest.mark.parametrize("with_stream", [False, True])
    def test_session_file_gives_same_values_as_stream(self, with_stream: bool) -> None:
        self.assert_sample_values(parse_lines(self.client, self.get_turn() if with_stream else (), self.get_session()))

    @pytest.mark.parametrize("is_session_file", [False, True])
    def test_format_is_detected_and_bytes_are_preserved(self, is_session_file: bool) -> None:
        if get_parser(self.client).detect is None:
            pytest.skip("Parser.detect is not set")
        clean = encode_jsonl(self.get_session() if is_session_file else self.get_turn())
        for data in (clean, b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n"), b"warning: {\xff\n" + clean[:-5]):
            capture = create_capture(data, "file")
            assert (capture.client, bool(capture.session_files)) == (self.client, is_session_file)
            assert b"".join(event.data for event in capture.to_events()) == data

    def test_empty_stream_has_no_answer_tokens_or_cost(self) -> None:
        trajectory = parse_lines(self.client)
        assert (trajectory.completed, trajectory.answer, trajectory.cost_usd) == (False, None, None)
        assert get_counts(trajectory.all_model_tokens) == UNKNOWN_COUNTS

    def test_startup_failure_is_classified_from_stderr(self) -> None:
        stderr = b"noise\nNo API key is set.\n" + b"10:00 INFO quota=1\n" * 3
        trajectory = parse_phase(self.client, create_client_events([], stderr=stderr, code=41))
        assert (trajectory.completed, trajectory.failure) == (False, "authentication")
        assert "No API key is set." in trajectory.failure_detail

    def test_truncated_last_line_gives_no_answer_or_tokens(self) -> None:
        *lines, last_line = self.get_turn()
        trajectory = parse_lines(self.client, [*lines, encode_line(last_line)[:-9]])
        assert (trajectory.completed, trajectory.answer, trajectory.unparsed_lines) == (False, None, 1)
        assert get_counts(trajectory.all_model_tokens) == UNKNOWN_COUNTS

    def test_unfinished_second_turn_gives_no_answer_or_tokens(self) -> None:
        trajectory = parse_lines(self.client, [*self.get_turn(), *self.get_turn()[:2]])
        assert (trajectory.completed, trajectory.answer) == (False, None)
        assert get_counts(trajectory.all_model_tokens) == UNKNOWN_COUNTS

    def test_second_process_that_fails_without_output_gives_no_answer(self) -> None:
        events = create_client_events(self.get_turn()) + create_client_events([], at=2000, origin="client-2", code=1)
        trajectory = parse_phase(self.client, events)
        assert (trajectory.completed, trajectory.answer, trajectory.failure) == (False, None, "error")

    @pytest.mark.parametrize("noise", [*_NON_EVENT_LINES, pytest.param(_DEEPLY_NESTED_LINE, id="deeply nested")])
    def test_non_event_line_is_counted_and_ignored(self, noise: bytes) -> None:
        lines = self.get_turn()
        metrics = measure_lines(self.client, [item for line in lines for item in (noise, line)])
        assert metrics == msgspec.structs.replace(measure_lines(self.client, lines), unparsed_lines=len(lines))

    def test_unknown_event_is_counted_and_ignored(self) -> None:
        lines = self.get_turn()
        metrics = measure_lines(self.client, [{"type": "novel", "event": "novel"}, *lines, {"no": "type"}])
        assert metrics == msgspec.structs.replace(measure_lines(self.client, lines), unknown_events=2)

    def test_bom_crlf_blank_lines_and_nuls_are_ignored(self) -> None:
        first, *middle, last = map(encode_line, self.get_turn())
        variant = [b"\xef\xbb\xbf" + first, b"\r\n", *(line[:-1] + b"\r\n" for line in middle), b"\0\0" + last]
        assert measure_lines(self.client, variant) == measure_lines(self.client, self.get_turn())

    def test_lone_surrogate_is_replaced_and_other_text_is_preserved(self) -> None:
        trajectory = parse_lines(self.client, self.get_turn("a \ud83d b \U0001f642 \\ud83d \u2028"))
        assert trajectory.answer == "a \ufffd b \U0001f642 \\ud83d \u2028"
        assert get_counts(trajectory.all_model_tokens) == self.expected_counts

    def test_line_of_several_megabytes_is_not_truncated(self) -> None:
        answer = "long " * 600_000
        assert parse_lines(self.client, self.get_turn(answer)).answer == answer

    def test_duplicated_line_is_not_counted_twice(self) -> None:
        lines = self.get_turn()
        for index in range(len(lines)):
            metrics = measure_lines(self.client, lines[: index + 1] + lines[index:])
            assert metrics.tool_calls == 1
            assert get_counts(metrics.all_model_tokens) in (self.expected_counts, UNKNOWN_COUNTS)

    @pytest.mark.parametrize("depth", [500, 100_000])
    def test_deeply_nested_tool_input_gives_correct_or_unknown_call_count(self, depth: int) -> None:
        nested = b"[" * depth + b"]" * depth
        lines = [_COMMAND_STRING.sub(nested, encode_line(line)) for line in self.get_turn()]
        assert any(nested in line for line in lines)
        trajectory = parse_lines(self.client, lines)
        _assert_consistent(trajectory)
        assert compute_metrics(trajectory).tool_calls in (1, None)

    @pytest.mark.parametrize("is_session_file", [False, True])
    def test_unexpected_value_in_any_field_never_raises_or_gives_wrong_total(self, is_session_file: bool) -> None:
        lines = self.get_session() if is_session_file else self.get_turn()
        for path in _iter_key_paths(lines):
            is_count = type(_get_value(lines, path)) is int and any(key in path for key in self.usage_keys)
            for value in _UNEXPECTED_VALUES:
                modified = _replace_value(lines, path, value)
                trajectory = (
                    parse_lines(self.client, (), modified) if is_session_file else parse_lines(self.client, modified)
                )
                _assert_consistent(trajectory)
                if is_count and value is not None:
                    for tokens in (trajectory.parent_tokens, trajectory.all_model_tokens):
                        assert tokens.total in (self.expected_counts[-1], None), (path, value)

    def test_line_that_violates_schema_makes_counts_unknown(self) -> None:
        if self.call_id_key is None:
            pytest.skip("call_id_key is not set")
        lines = self.get_turn()
        path = next(path for path in _iter_key_paths(lines) if path[-1] == self.call_id_key)
        metrics = measure_lines(self.client, _replace_value(lines, path, {"an": "object"}))
        assert (metrics.tool_calls, metrics.unparsed_lines) == (None, 1)
        assert get_counts(metrics.all_model_tokens) == UNKNOWN_COUNTS

    def test_truncated_line_inside_session_file_makes_its_usage_unknown(self) -> None:
        lines = [encode_line(line) for line in self.get_session()]
        lines[2] = lines[2][:20] + b"\n"
        assert get_counts(parse_lines(self.client, (), lines).parent_tokens) == UNKNOWN_COUNTS
        assert get_counts(parse_lines(self.client, self.get_turn(), lines).parent_tokens) == self.expected_counts

    def test_random_corruption_never_raises_and_totals_equal_their_components(self) -> None:
        turn = self.get_turn() if type(self).create_turn else [_ANSWER.encode()]
        sessions = [self.get_session()] if type(self).create_session else []

        # An inner function, because hypothesis rejects one test method that runs in several subclasses.
        @settings(derandomize=True, database=None, deadline=None, max_examples=50)
        @given(st.data())
        def check_corrupted_input(data: st.DataObject) -> None:
            lines = data.draw(_corrupt_lines(turn * 2, self.foreign_lines))
            files = [data.draw(_corrupt_lines(session, self.foreign_lines)) for session in sessions]
            _assert_consistent(parse_lines(self.client, lines))
            _assert_consistent(parse_lines(self.client, lines, *files))
            _assert_consistent(parse_lines(self.client, (), *files))
            _assert_consistent(parse_phase(self.client, create_wiring_events() + create_client_events(lines)))

        check_corrupted_input()

    def test_metrics_contain_no_recorded_text(self) -> None:
        encoded = msgspec.json.encode(measure_lines(self.client, self.get_turn("The secret."))).decode()
        assert not any(text in encoded for text in ("The secret.", '"ls"', '"ok"', "/w"))


def _assert_consistent(trajectory: Trajectory) -> None:
    """Assert that `trajectory` can be measured and serialized, and that its metrics agree with each other."""
    metrics = compute_metrics(trajectory)
    msgspec.json.encode([trajectory, metrics])
    assert trajectory.completed or trajectory.answer is None
    for tokens in filter(None, (metrics.parent_tokens, metrics.all_model_tokens, metrics.subagent_tokens)):
        *components, total = msgspec.structs.astuple(tokens)
        assert all(type(count) is int and 0 <= count < 2**63 for count in components if count is not None)
        assert total is None or total == sum(filter(None, components))
    if metrics.parent_tokens.total is not None and metrics.all_model_tokens.total is not None:
        subagent_total = metrics.subagent_tokens.total if metrics.subagent_tokens else 0
        assert subagent_total is not None
        assert metrics.parent_tokens.total + subagent_total <= metrics.all_model_tokens.total
    if metrics.tool_calls_by_name is not None:
        assert metrics.local_calls_by_name is not None and metrics.mcp_calls_by_name is not None
        call_count = sum(metrics.local_calls_by_name.values()) + sum(metrics.mcp_calls_by_name.values())
        assert metrics.tool_calls == sum(metrics.tool_calls_by_name.values()) == call_count


def _iter_key_paths(value: Any, prefix: _KeyPath = ()) -> Iterator[_KeyPath]:
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*prefix, key)
            yield from _iter_key_paths(child, (*prefix, key))


def _get_value(value: Any, path: _KeyPath) -> Any:
    for key in path:
        value = value[key]
    return value


def _replace_value(lines: list[Any], path: _KeyPath, value: Any) -> list[Any]:
    # Unlike deepcopy, a JSON round trip also separates objects that several lines share.
    copied_lines: list[Any] = json.loads(json.dumps(lines))
    _get_value(copied_lines, path[:-1])[path[-1]] = value
    return copied_lines


@st.composite
def _corrupt_lines(draw: st.DrawFn, original: list[Any], foreign_lines: Sequence[Any]) -> list[bytes]:
    """Draw `original` with some lines deleted, duplicated, truncated or inserted, and possibly without its end."""
    lines = [encode_line(line) for line in original]
    insertable = [*map(encode_line, foreign_lines), *_NON_EVENT_LINES]
    for _ in range(draw(st.integers(1, 6))):
        index = draw(st.integers(0, len(lines)))
        selected = lines[index : index + 1]
        if draw(st.booleans()):
            truncated = [line[: len(line) // 2] for line in selected]
            lines[index : index + 1] = draw(st.sampled_from([[], selected * 2, truncated]))
        else:
            lines.insert(index, draw(st.sampled_from([*lines, *insertable]) | st.binary(max_size=20)))
    return lines[: draw(st.none() | st.integers(0, len(lines)))]
