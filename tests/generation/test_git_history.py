"""Commits and blobs that are read in batches, whatever their text looks like."""

import pytest

from tests.recording import commit_files, run_git, write_files
from tracebench.generate import git_history
from tracebench.generate.git_history import History
from tracebench.record.git import GitError


def test_commits_keep_their_own_message_and_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(git_history, "_COMMITS_PER_PROCESS", 3)
    expected = [(commit_files(tmp_path, {"a.py": "1"}), None, "Change a.py", [])]
    for message, paths in [(":100644 a\n\n:b", [":c.py", "d\n:e.py"]), ("", []), ("Empty", []), ("é", ["é.py"])]:
        run_git(write_files(tmp_path, dict.fromkeys(paths, "1")), "add", "-A")
        run_git(tmp_path, "commit", "--allow-empty", "--allow-empty-message", "-m", message)
        expected.insert(0, (run_git(tmp_path, "rev-parse", "HEAD"), expected[0][0], message, paths))
    history = History(tmp_path)
    commits = history.iter_commits(history.list_commit_ids())
    assert [(commit.id, commit.parent, commit.message, commit.solution_paths) for commit in commits] == expected


def test_blobs_are_read_whole_and_a_missing_one_is_named(tmp_path):
    files = {"empty": b"", "binary": b"\0\xff\n\n", "header": b"0 blob 1\nx"}
    commit_files(tmp_path, files)
    expected = {run_git(tmp_path, "rev-parse", f"HEAD:{name}"): content for name, content in files.items()}
    assert History(tmp_path).read_blobs([*expected, *expected]) == expected
    with pytest.raises(GitError, match=f"{'1' * 40} is missing"):
        History(tmp_path).read_blobs(["1" * 40])
