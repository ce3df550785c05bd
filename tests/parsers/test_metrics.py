import re

import pytest

from tests.clients.claude.samples import Claude
from tests.support import ROOT
from tracebench.plugins import list_clients
from tracebench.testing.events import (
    measure_lines,
)
from tracebench.trajectory import Metrics

READ = "Read", {"file_path": "/w/a.py"}
EDIT = "Edit", {"file_path": "/w/a.py"}


def measure_calls(*calls):
    replies = [
        Claude.create_reply("m", Claude.create_tool_use(f"c{index}", name, **tool_input))
        for index, (name, tool_input) in enumerate(calls)
    ]
    return measure_lines("claude", [Claude.INIT, *replies])


def create_shell_call(command):
    return "Bash", {"command": command}


def test_repeat_has_same_name_and_input_in_any_key_order():
    calls = [("Grep", {"a": 1, "b": 2}), ("Grep", {"b": 2, "a": 1}), ("Glob", {"a": 1, "b": 2}), ("Grep", {"a": "1"})]
    metrics = measure_calls(
        *calls,
        create_shell_call("rg limit"),
        create_shell_call("rg limit"),
        create_shell_call("make"),
        create_shell_call("make"),
    )
    assert (metrics.repeated_tool_calls, metrics.duplicate_searches) == (3, 2)


@pytest.mark.parametrize(
    ("calls", "expected_count"),
    [
        ([READ] * 2, 0),
        ([READ] * 4, 2),
        ([READ, READ, EDIT, READ, READ], 0),
        ([READ, READ, ("Edit", {"file_path": "/w/lib/a.py"}), READ], 1),
        (
            [
                READ,
                create_shell_call("cat ./a.py"),
                create_shell_call("sed -n '1,20p' a.py"),
                create_shell_call("head -n 5 'a.py'"),
            ],
            2,
        ),
        ([READ, READ, create_shell_call("cat b.py > a.py"), create_shell_call("sed -i s/a/b/ a.py")], 0),
    ],
)
def test_third_and_later_reads_since_last_edit_are_redundant(calls, expected_count):
    assert measure_calls(*calls).redundant_reads == expected_count


def test_calls_are_split_into_local_and_mcp():
    metrics = measure_calls(READ, ("mcp__notes__find", {}), ("mcp__notes__find", {"q": 1}))
    assert (metrics.local_calls_by_name, metrics.mcp_calls_by_name) == ({"Read": 1}, {"mcp__notes__find": 2})


def test_failed_mcp_call_retrieves_no_document():
    replies = [
        Claude.create_reply("m", Claude.create_tool_use(call_id, "mcp__notes__find"), stop="tool_use")
        for call_id in ("fine", "failed")
    ]
    results = [Claude.create_tool_result(call_id, "- Source: a note") for call_id in ("fine", "failed")]
    results[1]["message"]["content"][0]["is_error"] = True
    assert measure_lines("claude", (), Claude.to_session_lines([*replies, *results])).retrieved_documents == 1


def test_manual_defines_every_metric_and_client():
    manual = (ROOT / "docs" / "metrics.md").read_text()
    assert {*Metrics.__struct_fields__, *list_clients()} <= set(re.findall(r"`(\w+)`", manual))
