from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.sse import EventStreamReader, encode_event, strip_data_field

STREAM = b": comment\n\ndata:  a\ndata\ndata:b: c\n\nevent: ping\n\nid: 1\nevent: x\ndata:\n\ndata: d\n\ndata: open\n"
EXPECTED_EVENTS = [(b"message", b" a\n\nb: c"), (b"x", b""), (b"message", b"d")]


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 2 * len(STREAM)), max_size=40))
def test_events_do_not_depend_on_line_terminator_or_chunk_boundaries(line_terminator, offsets):
    content = STREAM.replace(b"\n", line_terminator)
    reader = EventStreamReader()
    events = []
    for start, end in pairwise([0, *sorted(offsets), None]):
        events += reader.feed_chunk(content[start:end])
    assert events == EXPECTED_EVENTS


def test_event_is_encoded_with_one_field_per_line():
    assert encode_event(b"{}") == b"data: {}\n\n"
    assert encode_event(b"a\r\nb\r", b"ping") == b"event: ping\ndata: a\ndata: b\ndata: \n\n"


@given(st.text("a: \n\u2028é").map(str.encode))
def test_encoded_data_round_trips(data):
    assert EventStreamReader().feed_chunk(encode_event(data, b"x")) == [(b"x", data)]


@pytest.mark.parametrize(("line", "expected"), [(b"data: {}\n", b"{}\n"), (b"data:{}", b"{}"), (b" }\n", b" }\n")])
def test_only_data_field_is_stripped(line, expected):
    assert strip_data_field(line) == expected
