import json
from hashlib import sha512

from hypothesis import given, settings
from hypothesis import strategies as st

from tracebench.log.events import Event
from tracebench.log.request_deltas import DeltaEncoder, restore_requests

VALUES = st.sampled_from(["a", "input", "@", "\x1e", "\ud83d", 1, None, [], [1, 1], {"input": ["b"]}, {"a": "é"}])
OBJECTS = st.dictionaries(st.sampled_from(["input", "request", "a", "", "\x1f"]), VALUES | st.lists(VALUES))
BODIES = st.one_of(
    st.builds(lambda value, indent: json.dumps(value, indent=indent).encode(), OBJECTS, st.sampled_from([None, 1])),
    st.lists(st.sampled_from([b"\x1e", b"\x1f", b'"', b"@", b"\xff", b'{"a":1,"b":2,"a":3}'])).map(b"".join),
)


def create_events(bodies, phase=None):
    return [Event(1, "model", "request", body, phase, origin=f"request-{index}") for index, body in enumerate(bodies)]


def encode_events(events):
    return list(map(DeltaEncoder().encode_event, events))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(BODIES, max_size=5))
def test_any_bodies_are_restored_byte_for_byte(bodies):
    events = create_events(bodies)
    assert list(restore_requests(encode_events(events))) == events


def test_stored_size_grows_with_new_content_only():
    texts = [sha512(bytes(index)).hexdigest() * 8 + "\ud83d" for index in range(200)]
    # As in Claude Code's requests, an early value changes each time, and the last message changes in the next one.
    bodies = [
        json.dumps({"system": [f"id {count}", texts[0]], "messages": [*texts[:count], [texts[count]]]}).encode()
        for count in range(1, 200)
    ]
    sizes = [len(event.data) for event in encode_events(create_events(bodies))]
    assert len(bodies[-1]) > 200_000
    assert max(sizes[1:]) < 2 * len(texts[0]) + 200


def test_each_phase_decodes_alone_and_a_missing_request_gives_an_empty_body():
    body = b'{"input":["history"]}'
    events = encode_events(create_events([body], "setup") + create_events([body, body], "continuation"))
    assert [event.data for event in restore_requests(events[1:])] == [body, body]
    assert [event.data for event in restore_requests(events[2:])] == [b""]


def test_stored_format_never_changes():
    stored = [
        b'\x1e"input"\x1f{"input":[\x1f"a"\x1f,"b"\x1e""\x1f]}',
        b'\x1e"input"\x1f{"input":[\x1f@["request-0",0,2]\x1f,"c"\x1e""\x1f]}',
    ]
    bodies = [event.data for event in restore_requests(create_events(stored))]
    assert bodies == [b'{"input":["a","b"]}', b'{"input":["a","b","c"]}']
