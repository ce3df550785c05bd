import json

import pytest
from msgspec.structs import replace

from tests.clients.claude.samples import Claude
from tests.clients.codex.samples import Codex
from tests.clients.cursor.samples import Cursor
from tests.clients.gemini.samples import Gemini
from tests.parsers.streams import TURNS
from tracebench.errors import TracebenchError
from tracebench.exchange.importer import read_imported_runs
from tracebench.parsers import capture
from tracebench.parsers.base import CaptureFormat
from tracebench.parsers.capture import create_capture, read_capture
from tracebench.parsers.discovery import read_captures
from tracebench.parsers.phase import get_parser, parse_phase
from tracebench.testing.events import (
    encode_jsonl,
)


def write_captures(directory, files):
    for name, lines in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(encode_jsonl(lines))
    return directory


@pytest.mark.parametrize(
    ("data", "client", "cause"),
    [
        (b"", None, "is empty"),
        (b"\xef\xbb\xbf\r\n", None, "is empty"),
        (b'Seven.\n{"type": "other"}\n', None, "no line is from a known client"),
        *(
            (encode_jsonl(Claude.create_turn()).decode().encode(encoding), "claude", "UTF-16")
            for encoding in ("utf-16", "utf-16-le", "utf-16-be")
        ),
        (encode_jsonl(Codex.create_turn()), "claude", "a capture of codex, not of claude"),
    ],
)
def test_unreadable_file_error_names_file_and_cause(data, client, cause):
    with pytest.raises(TracebenchError, match=f"^run.jsonl: .*{cause}"):
        create_capture(data, "run.jsonl", client)


def test_explicit_client_accepts_empty_file_and_generic_accepts_any_file():
    assert create_capture(b"", "file", "codex").to_events() == []
    assert create_capture(encode_jsonl(Codex.create_turn()), "file", "generic").client == "generic"


def test_file_over_size_limit_is_rejected(tmp_path):
    with (tmp_path / "big.jsonl").open("wb") as file:
        file.truncate(capture.MAX_CAPTURE_BYTES + 1)
    with pytest.raises(TracebenchError, match=r"big\.jsonl: too large"):
        list(read_captures([tmp_path]))
    with pytest.raises(TracebenchError, match="too large"):
        create_capture(b"\n" * (capture.MAX_CAPTURE_LINES + 1), "file", "claude")


def test_stream_session_file_and_subagent_files_form_one_capture(tmp_path):
    files = {
        "claude/s.jsonl": Claude.create_session(),
        "claude/s/subagents/agent-a.jsonl": Claude.to_session_lines(
            Claude.create_session(), isSidechain=True, agentId="a"
        ),
        "claude/stream.jsonl": Claude.create_turn(),
        "codex/1-grandchild.jsonl": Codex.create_session("grandchild", parent_thread_id="child"),
        "codex/2-child.jsonl": Codex.create_session("child", parent_thread_id="t"),
        "codex/3-main.jsonl": Codex.create_session(),
        "codex/4-other.jsonl": Codex.create_session("other"),
        "codex/5-own-parent.jsonl": Codex.create_session("loop", parent_thread_id="loop"),
        "gemini/chats/s/helper-1.jsonl": Gemini.create_session("helper-1", "subagent"),
        "gemini/chats/session-1.jsonl": Gemini.create_session(agentId="helper-1"),
        "scenario.json": [b"{}"],
    }
    result = [
        (bool(item.stream), [name for name, _ in item.session_files])
        for item in read_captures([write_captures(tmp_path, files)])
    ]
    assert sorted(result) == [
        (False, ["3-main.jsonl", "1-grandchild.jsonl", "2-child.jsonl"]),
        (False, ["4-other.jsonl"]),
        (False, ["session-1.jsonl", "helper-1.jsonl"]),
        (True, ["s.jsonl", "agent-a.jsonl"]),
    ]


def test_duplicate_session_file_is_attached_once(tmp_path):
    write_captures(
        tmp_path,
        {"stream.jsonl": Codex.create_turn(), "a.jsonl": Codex.create_session(), "copy.jsonl": Codex.create_session()},
    )
    (result,) = read_captures([tmp_path])
    assert len(result.session_files) == 1


def test_turns_of_one_codex_thread_require_rollout_to_be_separate_runs(tmp_path):
    write_captures(
        tmp_path,
        {
            "1.jsonl": Codex.create_turn(),
            "copy.jsonl": Codex.create_turn(),
            "other.jsonl": Codex.create_turn(turn_count=5, thread="u"),
        },
    )
    assert len(list(read_captures([tmp_path]))) == 3
    write_captures(tmp_path, {"2.jsonl": Codex.create_turn(turn_count=2)})
    for captures in (
        read_captures([tmp_path]),
        read_imported_runs([tmp_path / "2.jsonl"], None, tmp_path / "1.jsonl", None),
    ):
        with pytest.raises(TracebenchError, match=r"2\.jsonl: this is the same codex session as .*1\.jsonl"):
            next(captures)
    write_captures(tmp_path, {"rollout.jsonl": Codex.create_session() + Codex.create_rollout_turn(2)})
    totals = [parse_phase("codex", item.to_events()).parent_tokens.total for item in read_captures([tmp_path])]
    assert totals == [100, 100, 100, 500]


def test_directory_is_validated_before_first_capture_is_yielded(tmp_path):
    with pytest.raises(TracebenchError, match="contains no"):
        next(read_captures([tmp_path]))
    write_captures(tmp_path, {"a.jsonl": Claude.create_turn(), "z.jsonl": [b"text"]})
    with pytest.raises(TracebenchError, match=r"z\.jsonl: no line"):
        next(read_captures([tmp_path / "a.jsonl", tmp_path / "z.jsonl"]))
    (tmp_path / "z.jsonl").write_text(encode_jsonl(Claude.create_turn()).decode(), "utf-16")
    with pytest.raises(TracebenchError, match=r"z\.jsonl: this file is UTF-16"):
        next(read_captures([tmp_path]))


def test_transcript_must_be_session_file(tmp_path):
    write_captures(tmp_path, {"a.jsonl": Claude.create_turn()})
    with pytest.raises(TracebenchError, match="expected a session file of claude"):
        read_capture(tmp_path / "a.jsonl", transcripts=[tmp_path / "a.jsonl"])


def test_parse_prints_failed_run_with_transcript_and_creates_no_store(cli):
    write_captures(cli.directory, {"out.jsonl": Codex.create_turn()[:3], "rollout.jsonl": Codex.create_session()[:-1]})
    printed = json.loads(cli("parse", "out.jsonl", "--transcript", "rollout.jsonl").stdout)
    assert (printed["completed"], printed["answer"], printed["metrics"]["parent_tokens"]["total"]) == (False, None, 100)
    assert not cli.store.exists()


def test_parse_reads_pipe_and_escapes_control_characters(cli):
    answer = "\x1b[2J\x9b\u202e né"
    printed = cli("parse", "/dev/stdin", stdin=encode_jsonl(Claude.create_turn(answer))).stdout
    assert json.loads(printed)["answer"] == answer
    assert not set(printed) & set("\x1b\x9b\u202e")
    assert "missing.jsonl: No such file" in cli("parse", "missing.jsonl", exit_code=2).stderr


@pytest.mark.parametrize("client", TURNS)
def test_last_line_alone_identifies_client(client):
    assert create_capture(encode_jsonl(TURNS[client]()[-1:]), "end").client == client


def test_indented_gemini_session_file_is_detected_in_directory(tmp_path):
    header, *messages = Gemini.create_session()
    (tmp_path / "session-1.json").write_text(json.dumps({**header, "messages": messages}, indent=2))
    (result,) = read_captures([tmp_path])
    assert (result.client, len(result.session_files)) == ("gemini", 1)


def test_tentative_line_identifies_client_only_without_conclusive_line():
    init = Cursor.create_turn()[0]
    assert create_capture(encode_jsonl([init]), "file").client == "cursor"
    assert create_capture(encode_jsonl([init, Claude.create_result()]), "file").client == "claude"


def test_line_claimed_by_two_clients_does_not_decide_format(monkeypatch):
    def detect_fork(line):
        return CaptureFormat(client="agy") if line.get("type") == "thread.started" else None

    fork = replace(get_parser("agy"), detect=detect_fork)
    monkeypatch.setattr(capture, "get_parser", lambda client: fork if client == "agy" else get_parser(client))
    lines = Codex.create_turn()
    assert create_capture(encode_jsonl(lines), "file").client == "codex"
    assert create_capture(encode_jsonl(lines), "file", "agy").client == "agy"
    with pytest.raises(TracebenchError, match="name the client with --client"):
        create_capture(encode_jsonl(lines[:1]), "file")
