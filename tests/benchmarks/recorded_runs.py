"""Distinct recorded runs, derived from one rehearsal of a real client: 1,000 rehearsals would take an hour.

Each run gets its own file names, file contents, answer, ids and times, in every event that holds them. The client's
prompts and tool definitions repeat, as they do in real runs.
"""

import json
import random
import re
from hashlib import shake_128

from msgspec.structs import replace

from tests.benchmarks.workload import CALLS, RESULT_CHARS, Workload, create_workload
from tracebench.log.events import create_event
from tracebench.log.records import RunHeader, find_last_record

# Each level of nested JSON escapes the quotes once more, so a placeholder shows how its text must be escaped.
_CONTENT = re.compile(rb'<<(\d+)(\\*)"x+\\*">>')
_PATH = re.compile(rb"src/part_(\d\d)\.py")
_HEX_ID = re.compile(rb"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<=[_\"])[0-9a-f]{16,64}\b")
_ANSWER = b"ANSWER-PLACEHOLDER"
_PLACEHOLDER = re.compile(rb'(<<\d+\\*"x+\\*">>|src/part_\d\d\.py|%s|%s)' % (_HEX_ID.pattern, _ANSWER))


def create_template_workload():
    reads = [(f"src/part_{index:02}.py", f'<<{index}"{"x" * RESULT_CHARS}">>') for index in range(CALLS)]
    return Workload(0, reads, _ANSWER.decode(), 0, 0)


class RunTemplate:
    """The `events` of a rehearsal of the template workload."""

    def __init__(self, events):
        self._header = find_last_record(events[:1], RunHeader)
        self._events = events[1:]
        # The harness records hold digests of the arm and the scenario, which all runs share.
        self._shared_ids = {
            match for event in events if event.source == "harness" for match in _HEX_ID.findall(event.data)
        }
        self._pieces = [_PLACEHOLDER.split(event.data) for event in self._events]
        self._placeholders = {placeholder for pieces in self._pieces for placeholder in pieces[1::2]}
        assert not any(b"x" * 200 in text for pieces in self._pieces for text in pieces[::2])

    def create_events(self, seed, number, arm):
        workload = create_workload(seed, number)
        texts = {placeholder: self._fill_placeholder(placeholder, workload) for placeholder in self._placeholders}
        rng = random.Random(number)
        events = [create_event(replace(self._header, arm=arm, repetition=number + 1))]
        delay = 0
        for event, pieces in zip(self._events, self._pieces, strict=True):
            pieces = pieces.copy()
            pieces[1::2] = map(texts.__getitem__, pieces[1::2])
            delay += rng.randrange(50)
            events.append(replace(event, data=b"".join(pieces), time=event.time and event.time + delay))
        return events

    def _fill_placeholder(self, placeholder, workload):
        if placeholder == _ANSWER:
            return workload.answer.encode()
        if match := _PATH.fullmatch(placeholder):
            return workload.reads[int(match[1])][0].encode()
        if match := _CONTENT.fullmatch(placeholder):
            text = workload.reads[int(match[1])][1]
            for _ in range(len(match[2]).bit_length()):
                text = json.dumps(text, ensure_ascii=False)[1:-1]
            return text.encode()
        if placeholder in self._shared_ids:
            return placeholder
        digits = shake_128(b"%d %s" % (workload.number, placeholder)).hexdigest(32).encode()
        return bytes(old if old == ord("-") else new for old, new in zip(placeholder, digits, strict=False))
