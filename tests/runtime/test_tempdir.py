"""Where run directories are created."""

import tempfile
from pathlib import Path

from tests.recording import create_claude_arm, record_arm
from tracebench.runtime.tempdir import get_temp_root


def test_default_tmpdir_of_macos_is_replaced_by_a_short_root(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", "/private/var/folders/zz/zyxvpxvq6csfxvn_n0000000000000/T")
    assert get_temp_root() == Path("/tmp").resolve()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert get_temp_root() == tmp_path


def test_claude_edits_and_reads_when_tmpdir_has_glob_characters(tmp_path):
    directory = tmp_path / "job[1] *?"
    calls = [
        {"tool": "Write", "input": {"file_path": "{workspace}/file", "content": "edited"}},
        {"tool": "Read", "input": {"file_path": "{home}/.claude/settings.json"}},
    ]
    script = {"continuation": [{"calls": calls}, {"text": "Done."}]}
    run = record_arm(directory, create_claude_arm(), script=script, bench={"sandbox": "off"})
    assert "+edited" in run.get_patch()
    assert [call.failed or call.refused for call in run.continuation.tool_calls] == [False, False]
