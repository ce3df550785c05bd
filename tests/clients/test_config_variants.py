"""Configuration files in forms that their client accepts."""

import pytest

from tests.clients.test_fake_clients import record_fake_client
from tests.recording import create_installer, write_files
from tracebench.drivers.config import decode_config, read_config
from tracebench.errors import TracebenchError

COMMENTED_SETTINGS = '\ufeff{\r\n  // A "comment".\r\n  "url": "http://host/*a*/\\"//" /* Another\r\n one. */\r\n}\r\n'


def test_comments_are_accepted_only_in_gemini_settings(tmp_path):
    write_files(tmp_path, dict.fromkeys((".gemini/settings.json", ".claude/settings.json"), COMMENTED_SETTINGS))
    expected = {"url": 'http://host/*a*/"//'}
    assert read_config(tmp_path / ".gemini/settings.json") == expected
    assert decode_config(COMMENTED_SETTINGS.encode()) == expected
    with pytest.raises(TracebenchError, match=r"\.claude/settings\.json"):
        read_config(tmp_path / ".claude/settings.json")


def test_agy_accepts_portable_hooks_file(tmp_path):
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": "true"}]}]}
    files = {".gemini/config/plugins/notes/hooks.json": {"$schema": "hooks.schema.json", "hooks": hooks}}
    run, _ = record_fake_client(tmp_path, "agy", install=[create_installer(tmp_path, "{home}", files)])
    assert [(hook.event, hook.tapped) for hook in run.wiring.hooks] == [("SessionStart", True)]
