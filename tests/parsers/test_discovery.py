"""A directory as a client leaves it imports as one run per session."""

import gzip
import json
from compression import zstd

import pytest

from tests.clients.agy.samples import Agy
from tests.clients.claude.samples import Claude
from tests.clients.codex.samples import Codex
from tests.parsers.streams import TURNS
from tests.parsers.test_capture import write_captures
from tracebench.errors import TracebenchError
from tracebench.parsers import capture
from tracebench.parsers.capture import create_capture
from tracebench.parsers.discovery import read_captures
from tracebench.parsers.metrics import compute_metrics
from tracebench.parsers.phase import get_parser, parse_phase
from tracebench.plugins import PluginError
from tracebench.testing.events import encode_jsonl, parse_lines


def parse_capture(item):
    return parse_phase(item.client, item.to_events())


def measure_sessions(directory, client=None):
    """Return the tokens and the tool call count of each session, and the names of the skipped files."""
    skipped = {}
    trajectories = map(parse_capture, read_captures([directory], client, skipped))
    totals = {item.session_id: (item.all_model_tokens.total, len(item.tool_calls)) for item in trajectories}
    return totals, {path.name for path in skipped}


@pytest.mark.parametrize("client", [None, "claude"])
def test_files_that_are_no_session_are_skipped(tmp_path, client):
    other_files = {
        "empty.jsonl": [],
        "summary.jsonl": [{"type": "summary", "summary": "Counting"}],
        "._s.jsonl": [b"\0\5\x16\7Mac OS X"],
        "agent-a.jsonl": Claude.to_session_lines(Claude.create_session(), isSidechain=True, sessionId="gone"),
        "command.jsonl": [{"type": "user", "sessionId": "c", "message": {"content": "<command-name>/model"}}],
        "backup.jsonl": Claude.create_session()[:2],
        "logs.json": [[{"type": "user", "sessionId": "g", "message": "Hi."}]],
        "torn.jsonl.zst": [b"text"],
        "MEMORY.md": [b"text"],
    }
    write_captures(tmp_path, {"S.JSONL": Claude.create_session(), **other_files})
    assert measure_sessions(tmp_path, client) == ({"s": (100, 1)}, set(other_files))


def test_empty_file_among_streams_of_a_named_client_is_a_run(tmp_path):
    write_captures(tmp_path, {"1.jsonl": Claude.create_turn(), "2.jsonl": [], "1.json": [Claude.create_result()]})
    assert [parse_capture(item).completed for item in read_captures([tmp_path], "claude")] == [True, False]


def test_compressed_rollouts_are_read_and_a_reviewer_is_skipped(tmp_path):
    reviewer = Codex.create_session("review", source={"subagent": {"other": "guardian"}})
    write_captures(tmp_path, {"review.jsonl": reviewer})
    (tmp_path / "a.jsonl.zst").write_bytes(zstd.compress(encode_jsonl(Codex.create_session("a"))))
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(encode_jsonl(Codex.create_session("b"))))
    assert measure_sessions(tmp_path) == ({"a": (100, 1), "b": (100, 1)}, {"review.jsonl"})


def create_claude_turn(second):
    """Return a turn of 1000 + `second` tokens."""
    reply = Claude.create_reply(f"m{second}", "Seven.", Claude.create_usage(1000, 0, 0, second), "end_turn")
    lines = [
        {"type": "user", "message": {"content": "How many?"}, "uuid": f"u{second}"},
        reply | {"uuid": f"a{second}"},
    ]
    return [line | {"timestamp": f"2027-01-05T10:00:0{second}Z"} for line in lines]


def test_each_turn_of_a_fork_tree_is_counted_once(tmp_path):
    seconds_by_session = {"root": (1, 2), "fork": (1, 3), "a-fork-of-fork": (1, 3, 4), "sibling": (1, 2, 5)}
    for session, seconds in seconds_by_session.items():
        lines = [line | {"sessionId": session} for second in seconds for line in create_claude_turn(second)]
        write_captures(tmp_path, {f"{session}.jsonl": lines})
    expected = {"root": (2003, 0), "fork": (1003, 0), "a-fork-of-fork": (1004, 0), "sibling": (1005, 0)}
    assert measure_sessions(tmp_path) == (expected, set())


@pytest.mark.parametrize("has_usage_records", [True, False])
def test_codex_fork_has_only_its_own_calls_and_tokens(tmp_path, has_usage_records):
    metadata = Codex.create_rollout_line("session_meta", id="fork", forked_from_id="t")
    files = {"t.jsonl": Codex.create_session()}
    files["fork.jsonl"] = [metadata, *Codex.create_session(), *Codex.create_rollout_turn(2, "fork")]
    for lines in files.values():
        lines[:] = [line for line in lines if has_usage_records or line["type"] != "token_usage_record"]
    assert measure_sessions(write_captures(tmp_path, files)) == ({"t": (100, 1), "fork": (100, 1)}, set())


def test_import_lists_skipped_files_and_stores_the_parent_of_a_fork(cli):
    parent = [line | {"sessionId": "parent"} for line in create_claude_turn(1)]
    fork = [line | {"sessionId": "fork"} for line in parent + create_claude_turn(2)]
    scenario = {"id": "s", "continuation_prompt": "How many?", "expected_facts": [{"id": "f", "match_any": ["Seven"]}]}
    write_captures(cli.directory, {"p/a.jsonl": parent, "p/b.jsonl": fork, "p/c.jsonl": [], "s.json": [scenario]})
    result = cli("import", "p", "--scenario", "s.json", "--arm", "a")
    assert "Imported 2 runs; skipped 1 file." in result.stdout
    assert "Skipped p/c.jsonl: this file is empty." in result.stderr
    runs = json.loads(cli("runs", "--json").stdout)
    assert [run["metrics"]["continuation"]["all_model_tokens"]["total"] for run in runs] == [1001, 1002]


@pytest.mark.parametrize("client", TURNS)
@pytest.mark.parametrize(("prefix", "indent"), [("", None), ("", 2), ("\ufeff", "\t"), ("Loaded credentials.\n", 2)])
def test_json_array_equals_its_lines(client, prefix, indent):
    data = (prefix + json.dumps(TURNS[client](), indent=indent)).replace("\n", "\r\n").encode()
    trajectory = parse_capture(create_capture(data, "output.json"))
    expected = parse_lines(client, TURNS[client]())
    assert (trajectory.answer, trajectory.all_model_tokens) == ("Seven.", expected.all_model_tokens)


GEMINI_STATS = {
    "models": {"pro": {"tokens": {"prompt": 1000, "candidates": 10, "thoughts": 20, "cached": 100, "total": 1030}}},
    "tools": {"totalCalls": 2},
}


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ({"response": "Seven.", "stats": GEMINI_STATS}, ("gemini", "Seven.", 1030, 2)),
        ({"session_id": "s", "error": {"type": "Error", "message": "No."}}, ("gemini", None, None, None)),
        (Claude.create_result(), ("claude", "Seven.", 100, None)),
        (Agy.create_turn(conversation_id="c")[-1]["result"], ("agy", "Seven.", 80, None)),
    ],
)
def test_json_result_document_is_read(document, expected):
    trajectory = parse_capture(create_capture(json.dumps(document, indent=2).encode(), "output.json"))
    metrics = compute_metrics(trajectory)
    assert (trajectory.provider, trajectory.answer, metrics.all_model_tokens.total, metrics.tool_calls) == expected


def test_parser_that_fails_to_load_blocks_only_its_own_files(tmp_path, monkeypatch):
    def load_parser(client):
        if client == "agy":
            raise PluginError('Cannot load client "agy".')
        return get_parser(client)

    monkeypatch.setattr(capture, "get_parser", load_parser)
    write_captures(tmp_path, {"a.jsonl": Claude.create_session(), "b.jsonl": Agy.create_turn()})
    assert measure_sessions(tmp_path) == ({"s": (100, 1)}, {"b.jsonl"})
    with pytest.raises(TracebenchError, match=r'b\.jsonl: no line .* Cannot load client "agy"'):
        next(read_captures([tmp_path / "b.jsonl"]))
