"""A checkout that an earlier run used is the same as a new one, to the agent and in the patch."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from tests.record.test_worktree import AGENT_SCRIPTS
from tests.recording import (
    RecordedRun,
    commit_files,
    create_plan,
    create_shell_arm,
    record_arm,
    run_git,
    use_clean_environment,
)
from tests.support import create_clean_environment, require_sandbox, wait_until
from tracebench.record import reusable_checkout
from tracebench.record.recovery import remove_abandoned_runs
from tracebench.record.run import record_run

SANDBOX = {"sandbox": "required"}
FILES = {"a": "1\n", "deleted": "x", "dir/b": "b", "dir/é \n/c": "c", "twin/b": "B", ".gitignore": "*.log\n"}
PYTHON = f"{sys.executable} -I -S -c"
DESCRIBE_WORK_TREE = f"""
find . ! -path ./.git/index -printf '%p %y %m %n %l %T@\\n' | sort
find . ! -path ./.git/index -type f -exec cksum {{}} + | sort
{PYTHON} "import os; print(os.listxattr('.'), os.listxattr('a'), os.listxattr('dir'))"
git diff-files; git ls-files -v --stage; git --no-optional-locks status --short --ignored
"""
SCRIPTS = AGENT_SCRIPTS | {
    "keeps the size and mtime": "touch -r a ~/time; echo 2 > a; touch -r ~/time a",
    "changes only metadata": "chmod 600 a; touch -d 2001-01-01 deleted dir; ln dir/b hard; ln -sfn dir tracked-link",
    "sets extended attributes": f"{PYTHON} \"import os; [os.setxattr(p, 'user.a', b'1') for p in ('a', 'dir')]\"",
    "marks the root": f"{PYTHON} \"import os; os.setxattr('.', 'user.a', b'1')\"",
    "writes through a memory map": f"{PYTHON} \"import mmap, os; m = mmap.mmap(os.open('a', 2), 1); m[0] += 1\"",
    "swaps directories": "git mv dir x; git mv twin dir; git mv x twin",
    "leaves ignored files": "mkdir -p empty/nested; echo 1 > dir/a.log; echo 2 > forced.log; git add -f forced.log",
    "removes permissions": "mkdir -p cache/x; chmod 0 cache/x; chmod 500 cache dir; chmod 0 twin",
    "commits and repacks": "echo 2 > a; git commit -qam fix; git tag fix; git config a.b c; git gc -q --prune=now",
    "fills a submodule": "echo 1 > submodule/file",
    "deletes everything": "find . -mindepth 1 -delete",
    "leaves a writer": "env -i setsid -f sh -c 'while echo >> .git/late; do sleep 0.01; done' >/dev/null 2>&1",
}


@pytest.fixture(autouse=True)
def write_checkout(tmp_path, monkeypatch):
    """Makes every repository large enough for reuse, and counts the reusable checkouts that are written."""
    require_sandbox()
    if not reusable_checkout._supports_reuse(tmp_path):
        pytest.skip("checkouts are not reused on this file system")
    monkeypatch.setattr(reusable_checkout, "MIN_FILE_COUNT", 1)
    checkout_type = reusable_checkout._ReusableCheckout
    with mock.patch.object(checkout_type, "write_files", autospec=True, side_effect=checkout_type.write_files) as spy:
        yield spy


@pytest.fixture
def repository(tmp_path):
    root = tmp_path / "repo"
    commit = commit_files(root, FILES)
    (root / "tracked-link").symlink_to("a")
    run_git(root, "add", "tracked-link")
    run_git(root, "update-index", "--add", "--cacheinfo", f"160000,{commit},submodule")
    run_git(root, "commit", "-qm", "Add a link and a submodule")
    return root


def record_script(directory, script, scenario=(), bench=SANDBOX):
    run = record_arm(directory, create_shell_arm(script), scenario, bench=bench)
    assert run.termination == ("finished", "")
    return run


def get_stdout(run):
    return run.get_processes("client")[-1].get_text("stdout")


@pytest.mark.parametrize("agent", SCRIPTS)
def test_next_run_sees_a_new_checkout_and_gets_the_same_patch(tmp_path, repository, write_checkout, agent):
    first, second = (record_script(tmp_path, DESCRIBE_WORK_TREE + SCRIPTS[agent]) for _ in range(2))
    assert write_checkout.call_count == 1
    assert "./dir/b f 644 1" in get_stdout(first)
    assert get_stdout(second) == get_stdout(first)
    unsandboxed = record_script(tmp_path, SCRIPTS[agent], bench={"sandbox": "off"})
    assert first.get_patch() == second.get_patch() == unsandboxed.get_patch()
    assert second.get_patch("install") == ""


def test_unchanged_files_are_not_written_again(tmp_path, repository):
    outputs = [get_stdout(record_script(tmp_path, "stat -c '%i %z' dir/b; echo 2 > a")) for _ in range(3)]
    assert outputs[1] == outputs[2]  # With a coarse clock, the first run's files are too recent to be trusted.


def test_git_does_not_list_a_restored_file(tmp_path, repository, write_checkout):
    record_script(tmp_path, "sleep 1; echo 2 > a")  # Git compares times in whole seconds.
    assert run_git(write_checkout.call_args.args[0].root, "diff-files") == ""


def test_change_that_keeps_the_ctime_is_undone(tmp_path, repository, monkeypatch):
    """On a file system whose clock has not advanced since the checkout, no ctime shows a change."""
    monkeypatch.setattr(reusable_checkout, "_get_signature", lambda path, status: ())
    monkeypatch.setattr(reusable_checkout._ReusableCheckout, "read_clock_ns", lambda self: 0)
    assert [get_stdout(record_script(tmp_path, "cat a; echo 2 > a")) for _ in range(2)] == ["1\n", "1\n"]


def test_files_of_prepare_phases_and_validators_do_not_reach_the_next_run(tmp_path, repository, write_checkout):
    (tmp_path / "check.sh").write_text("cat a; echo validator > deleted; echo validator > report.log")
    scenario = {
        "prepare": [["sh", "-c", "echo prepared >> dependency.log"]],
        "setup_messages": [{"prompt": "Remember."}],
        "hidden_files": {"dir/b": "check.sh"},
        "validators": [{"name": "hidden", "command": ["sh", "dir/b"]}],
    }
    script = "cat deleted dir/b *.log; echo phase >> a"
    for bench in (SANDBOX, SANDBOX, {"sandbox": "off"}):
        run = record_script(tmp_path, script, scenario, bench)
        assert get_stdout(run) == "xbprepared\n"
        assert run.get_processes("validator")[0].get_text("stdout") == "1\nphase\nphase\n"
        assert [run.get_patch(origin).count("+phase") for origin in ("install", "setup", "continuation")] == [0, 1, 2]
    assert write_checkout.call_count == 1


def test_parallel_runs_never_share_a_checkout(tmp_path, repository, write_checkout):
    def record_once(_):
        record_run(plan, (run := RecordedRun()).append)
        return get_stdout(run)

    with use_clean_environment(tmp_path), ThreadPoolExecutor(3) as pool:
        plan = create_plan(tmp_path, create_shell_arm("echo 2 >> a; sleep 0.1; cat a"), bench=SANDBOX)
        assert list(pool.map(record_once, range(6))) == ["1\n2\n"] * 6
    assert write_checkout.call_count <= 3


def test_idle_checkouts_are_limited(tmp_path, write_checkout, monkeypatch):
    monkeypatch.setattr(reusable_checkout, "_idle_checkouts", [])
    monkeypatch.setattr(reusable_checkout, "MAX_IDLE_COUNT", 2)
    for content in "123":
        commit_files(tmp_path / "repo", {"a": content})
        assert get_stdout(record_script(tmp_path, "cat a")) == content
    assert [call.args[0].directory.exists() for call in write_checkout.call_args_list] == [False, True, True]


def test_failed_restore_discards_the_checkout_and_keeps_the_run(tmp_path, repository, write_checkout):
    with mock.patch.object(reusable_checkout._ReusableCheckout, "restore_files", side_effect=OSError):
        assert "+2" in record_script(tmp_path, "echo 2 > a").get_patch()
    assert not write_checkout.call_args.args[0].directory.exists()
    assert get_stdout(record_script(tmp_path, "cat a")) == "1\n"


def test_checkout_is_not_reused_without_a_sandbox_or_on_tmpfs(tmp_path, repository, write_checkout):
    record_script(tmp_path, "true", bench={"sandbox": "off"})
    assert not write_checkout.called
    with mock.patch.object(reusable_checkout, "get_templates_directory", return_value=Path("/dev/shm")):
        assert not reusable_checkout._supports_reuse(Path("/dev/shm"))


def test_checkouts_of_a_killed_recorder_are_removed(tmp_path, repository):
    create_plan(tmp_path, create_shell_arm("touch started; sleep 600"), bench=SANDBOX)
    source = f"import runpy, {reusable_checkout.__name__} as m; m.MIN_FILE_COUNT = 1; runpy.run_module('tracebench')"
    env = create_clean_environment(tmp_path)
    temp_root = Path(env["TMPDIR"])
    argv = [sys.executable, "-c", source, "run", "bench.toml", "--rehearse"]
    with subprocess.Popen(argv, cwd=tmp_path, env=env, stderr=subprocess.DEVNULL) as recorder:
        try:
            wait_until(lambda: any(temp_root.glob("*/work/started")) or recorder.poll() is not None)
            assert any(temp_root.glob("*/*/tracker/index"))
        finally:
            recorder.kill()
    with mock.patch.object(tempfile, "tempdir", str(temp_root)):
        remove_abandoned_runs()
    assert not any(temp_root.glob("*/*/tracker/index"))
    assert not any(temp_root.glob("*/work"))
