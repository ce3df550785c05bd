"""The user's files are restored however a run ends. The tests use temporary directories only."""

import itertools
import os
import signal
import subprocess
import sys
import threading

import pytest

from tests.clients.support import read_tree
from tests.recording import (
    write_files,
)
from tracebench.clients.agy import host_profile
from tracebench.clients.agy.host_profile import HostProfile

NAMES = ("settings.json", "config/hooks.json", "config/mcp.json", "config/skills", "GEMINI.md")
USER_FILES = {
    "settings.json": "user",
    "config/hooks.json": "user",
    "config/skills/own/SKILL.md": "user",
    "token": "user",
}
ARM_FILES = {"settings.json": "arm", "config/mcp.json": "arm", "config/skills/new/SKILL.md": "arm"}


@pytest.fixture
def host(tmp_path):
    return write_files(tmp_path / "host", USER_FILES)


@pytest.fixture
def arm(tmp_path):
    return write_files(tmp_path / "arm", ARM_FILES)


def kill_after_install(host, arm):
    program = f"""
import os
from pathlib import Path
from tracebench.clients.agy.host_profile import HostProfile
profile = HostProfile(Path({str(host)!r}))
with profile.acquire_lock():
    profile.install_files(Path({str(arm)!r}), {NAMES!r})
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert read_tree(host) == ARM_FILES | {"token": "user"}


def test_install_hides_user_files_and_exception_restores_them(host, arm):
    (host / "GEMINI.md").symlink_to("token")
    (host / "settings.json").chmod(0o640)
    profile = HostProfile(host)
    with pytest.raises(KeyboardInterrupt), profile.acquire_lock():
        profile.install_files(arm, NAMES)
        assert read_tree(host) == ARM_FILES | {"token": "user"}
        raise KeyboardInterrupt
    assert read_tree(host) == USER_FILES | {"GEMINI.md": "user"}
    assert os.readlink(host / "GEMINI.md") == "token"
    assert (host / "settings.json").stat().st_mode & 0o777 == 0o640


def test_change_during_run_is_saved_as_backup(host, arm, caplog):
    profile = HostProfile(host)
    with profile.acquire_lock():
        profile.install_files(arm, NAMES)
        write_files(host, {"settings.json": "changed", "GEMINI.md": "learnt"})
    assert read_tree(host) == USER_FILES
    assert read_tree(host / "tracebench/kept") == {"settings.json.1": "changed", "GEMINI.md.1": "learnt"}
    assert "kept/settings.json.1" in caplog.text


def test_recovery_after_kill_restores_all_but_edited_files(host, arm, caplog):
    kill_after_install(host, arm)
    edits = {"settings.json": "edited", "GEMINI.md": "new"}
    write_files(host, edits)
    HostProfile(host).recover_originals()
    assert read_tree(host) == USER_FILES | edits
    assert read_tree(host / "tracebench/kept") == {"settings.json.1": "user"}
    assert "kept/settings.json.1" in caplog.text


def test_run_after_kill_does_not_treat_installed_files_as_originals(host, arm):
    kill_after_install(host, arm)
    profile = HostProfile(host)
    with profile.acquire_lock():
        profile.install_files(arm, NAMES)
    assert read_tree(host) == USER_FILES


def test_exit_before_any_rename_loses_nothing(host, arm, monkeypatch):
    move_path = host_profile._move_path
    for max_moves in itertools.count():
        move_counter = itertools.count()

        def move_or_exit(source, target, move_counter=move_counter, max_moves=max_moves):
            if next(move_counter) >= max_moves:
                raise SystemExit
            return move_path(source, target)

        profile = HostProfile(host)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(host_profile, "_move_path", move_or_exit)
                with profile.acquire_lock():
                    profile.install_files(arm, NAMES)
            break
        except SystemExit:
            HostProfile(host).recover_originals()
            assert read_tree(host) == USER_FILES
    assert max_moves > 3 * len(NAMES)


def test_lock_is_exclusive_and_recovery_skips_live_run(host, arm):
    entered = threading.Event()

    def acquire_profile():
        with HostProfile(host).acquire_lock():
            entered.set()

    profile = HostProfile(host)
    second = threading.Thread(target=acquire_profile)
    with profile.acquire_lock():
        profile.install_files(arm, NAMES)
        second.start()
        HostProfile(host).recover_originals()
        assert not entered.wait(0.2)
        assert read_tree(host) == ARM_FILES | {"token": "user"}
    second.join()
    assert entered.is_set()


def test_recovery_without_state_creates_nothing(tmp_path):
    HostProfile(tmp_path / "absent").recover_originals()
    assert list(tmp_path.iterdir()) == []
