import os
import re
import tempfile
from itertools import pairwise
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from tracebench.log.events import convert_monotonic_time
from tracebench.log.processes import group_processes
from tracebench.taps.spool import SpoolReader
from tracebench.taps.tap import HEADER_BYTES, STDERR, STDIN, STDOUT, SpoolWriter

CHUNKS = st.lists(st.text("ab\r\n\x85", min_size=1).map(str.encode), max_size=8)


def create_spool_content(chunks):
    """Return the spool file of a finished hook that printed `chunks`, the Nth at N monotonic microseconds."""
    with tempfile.TemporaryDirectory() as directory:
        writer = SpoolWriter(directory, "hook", "name", ["command"])
        for microseconds, chunk in enumerate(chunks, 1):
            writer.write_frame(STDOUT, chunk, microseconds * 1000)
        writer.write_exit(2, 1_500_000)
        for kind in STDIN, STDOUT, STDERR:
            writer.write_frame(kind, b"")
        os.close(writer.fd)
        return next(Path(directory).iterdir()).read_bytes()


@given(CHUNKS, st.lists(st.integers(0, 400)))
def test_lines_are_complete_and_timed_by_last_byte_for_any_read_offsets(chunks, offsets):
    content = create_spool_content(chunks)
    events = []
    with tempfile.TemporaryDirectory() as directory, open(f"{directory}/origin", "wb", buffering=0) as file:
        reader = SpoolReader(Path(directory))
        for start, end in pairwise([0, *sorted(offsets), None]):
            file.write(content[start:end])
            events += reader.read_new_events("setup", 2)
        assert not os.listdir(directory)
    byte_times = [microseconds for microseconds, chunk in enumerate(chunks, 1) for _ in chunk]
    lines = re.finditer(rb"[^\n]*\n|[^\n]+", b"".join(chunks))
    expected_lines = [(line[0], convert_monotonic_time(byte_times[line.end() - 1])) for line in lines]
    (hook,) = group_processes(events)
    assert [(event.data, event.time) for event in hook.traffic] == expected_lines
    assert (hook.exit.exit_code, hook.exit.duration_ms, hook.exit.peak_memory_bytes) == (2, 1.5, None)
    assert {(event.phase, event.turn, event.origin) for event in events} == {("setup", 2, "origin")}


def test_file_truncated_at_any_offset_keeps_preceding_output(tmp_path):
    chunks = [b"#\n$", b"%&"]
    content = create_spool_content(chunks)
    for size in range(len(content)):
        (tmp_path / "origin").write_bytes(content[:size])
        reader = SpoolReader(tmp_path)
        events = [*reader.read_new_events(), *reader.read_final_events()]
        expected_output = b"".join(chunk[: max(size - content.index(chunk, HEADER_BYTES), 0)] for chunk in chunks)
        assert b"".join(event.data for event in events if event.kind == "stdout") == expected_output
        assert all(hook.exit.duration_ms in (None, 1.5) for hook in group_processes(events))
        assert not os.listdir(tmp_path)
