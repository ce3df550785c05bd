"""Work trees, their patches, and the validators that run in them."""

import subprocess
from unittest import mock

import pytest

from tests.recording import (
    commit_files,
    create_shell_arm,
    create_spec,
    record_arm,
    run_git,
    snapshot_files,
    use_clean_environment,
    write_files,
)
from tracebench.errors import TracebenchError
from tracebench.log.records import CheckedFiles, ComparisonSettings, PlannedRun, RunHeader, Stamp
from tracebench.record import repository
from tracebench.record.plan import Job
from tracebench.record.validators import revalidate_patches, validate_directory
from tracebench.record.worktree import diff_directory, open_work_tree
from tracebench.suite.bench_loader import load_bench


def create_repository_spec(directory, **options):
    return create_spec(directory, create_shell_arm("true"), {"repository": {"path": "repo", **options}})


def list_files(root):
    return {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file() and ".git" not in path.parts}


def read_all_objects(root):
    return subprocess.check_output(["git", "cat-file", "--batch-all-objects", "--batch"], cwd=root)


@pytest.mark.parametrize("kind", ["checkout", "linked", "bare", "shallow", "sha256"])
def test_work_tree_has_no_objects_after_revision(tmp_path, kind):
    origin = tmp_path / ("repo" if kind in ("checkout", "sha256") else "origin")
    if kind == "sha256":
        run_git(tmp_path, "init", "-q", "--object-format=sha256", "repo")
    commit_files(origin, {"first": "1"})
    revision = commit_files(origin, {"code": "broken"})
    commit_files(origin, {"code": "the-later-fix"})
    run_git(origin, "tag", "fixed")
    run_git(origin, "remote", "add", "upstream", "https://example.com/repo")
    copies = {
        "linked": ("worktree", "add", tmp_path / "repo"),
        "bare": ("clone", "--bare", ".", tmp_path / "repo"),
        "shallow": ("clone", "--depth=2", origin.as_uri(), tmp_path / "repo"),
    }
    if kind in copies:
        run_git(origin, *copies[kind])
    before = snapshot_files(origin)
    with open_work_tree(create_repository_spec(tmp_path, revision="HEAD~1").repository) as tree:
        assert (tree.root / "code").read_text() == "broken"
        assert b"the-later-fix" not in read_all_objects(tree.root)
        assert run_git(tree.root, "for-each-ref", "--format=%(refname)") == "refs/heads/main"
        assert (
            run_git(tree.root, "remote") == run_git(tree.root, "status", "--short") == run_git(tree.root, "fsck") == ""
        )
        assert (run_git(tree.root, "rev-parse", "HEAD") == revision) == (kind != "shallow")
    assert not tree.root.exists()
    assert snapshot_files(origin) == before


@pytest.mark.parametrize("versioned", [True, False])
def test_answer_key_and_exclusions_are_absent_from_tree_and_history(tmp_path, versioned):
    write_files(tmp_path, {"code": "code", "notes/fix.md": "answer-1", "check.py": "answer-2", "x.key": "answer-3"})
    scenario = {
        "description": "answer-4",
        "repository": {"path": ".", "exclude": ["notes", "*.key"]},
        "hidden_files": {"test.py": "check.py"},
        "validators": [{"name": "test", "command": ["true"]}],
    }
    create_spec(tmp_path, create_shell_arm("true"), scenario)
    if versioned:
        commit_files(tmp_path, {"code": "code"})
    with open_work_tree(create_spec(tmp_path, create_shell_arm("true"), scenario).repository) as tree:
        assert list_files(tree.root) == {"code"}
        assert b"answer-" not in read_all_objects(tree.root)


def test_unversioned_directory_is_copied_without_ignored_files(tmp_path):
    files = {".gitignore": "*.log\n", "a.log": "", "__pycache__/a.pyc": "", "é \n.txt": "x", "inner/file": "x"}
    run_git(write_files(tmp_path / "repo", files) / "inner", "init", "-q")
    before = snapshot_files(tmp_path / "repo")
    ref = create_repository_spec(tmp_path).repository
    assert snapshot_files(tmp_path / "repo") == before
    write_files(tmp_path / "repo", {"added-meanwhile": ""})
    with open_work_tree(ref) as tree:
        assert list_files(tree.root) == {".gitignore", "é \n.txt", "inner/file"}
    assert create_repository_spec(tmp_path).repository.revision != ref.revision


@pytest.mark.parametrize(
    ("create_files", "cause"), [(commit_files, 'has no commit "v9"'), (write_files, "not the root of a git repo")]
)
def test_unknown_revision_error_names_file_and_key(tmp_path, create_files, cause):
    create_files(tmp_path / "repo", {"a": "a"})
    with pytest.raises(TracebenchError, match=rf"task\.json: repository\.revision: .*{cause}"):
        create_repository_spec(tmp_path, revision="v9")


def test_job_keeps_its_revision_and_builds_one_template(tmp_path, monkeypatch):
    first = commit_files(tmp_path / "repo", {"a": "1"})
    create_repository_spec(tmp_path)
    runs = [PlannedRun("task", "arm", 1)]
    job = Job.from_bench(load_bench(tmp_path), runs, tier="live", comparison_settings=ComparisonSettings())
    build_template = mock.Mock(wraps=repository._build_template)
    monkeypatch.setattr(repository, "_build_template", build_template)
    for repetition in (1, 2):
        header = RunHeader(batch="b", scenario="task", arm="arm", repetition=repetition, tier="live", client="generic")
        with open_work_tree(job.plan_run(header).spec.repository) as tree:
            assert run_git(tree.root, "rev-parse", "HEAD") == first
        commit_files(tmp_path / "repo", {"a": f"change {repetition}"})
    assert build_template.call_count == 1


def test_uncommitted_changes_are_stamped_and_excluded(tmp_path):
    commit_files(tmp_path / "repo", {"a": "committed"})
    clean = record_arm(tmp_path, create_shell_arm("cat a"))
    write_files(tmp_path / "repo", {"a": "dirty"})
    dirty = record_arm(tmp_path, create_shell_arm("cat a"))
    assert dirty.get_processes("client")[0].get_text("stdout") == "committed"
    assert (
        None is not clean.get_last_record(Stamp).dirty_digest != dirty.get_last_record(Stamp).dirty_digest is not None
    )


AGENT_SCRIPTS = {
    "edits": "echo 2 >> a; rm deleted; chmod +x dir/b; printf '\\0\\1' > binary; ln -s a link; printf 'x\\r\\n' > crlf",
    "swaps files and directories": "rm -r a dir; mkdir a; echo 1 > a/inner; echo 2 > dir",
    "replaces a directory by a link": "mv dir moved; ln -s moved dir",
    "makes a repository inside": "git init -q inner; echo 1 > inner/file; mkfifo pipe",
    "deletes its .git": "rm -rf .git; echo 1 > new",
    "corrupts its index": "echo junk > .git/index; echo 1 > new",
    "hides a change from git": "git update-index --assume-unchanged a; echo 2 > a; echo n >> .git/info/exclude; : > n",
    "sets attributes": "echo '* text eol=crlf -diff ident' > .gitattributes; printf '$Id: 1 $\\r\\n' > a",
}


@pytest.mark.parametrize("agent", AGENT_SCRIPTS)
def test_patch_reproduces_final_work_tree(tmp_path, agent):
    commit_files(tmp_path / "repo", {"a": "1\n", "deleted": "x", "dir/b": "b"})
    listing = "find . -name .git -prune -o -type f -exec cksum {} + -o -type l -print | sort; find . -name b -perm -100"
    run = record_arm(tmp_path, create_shell_arm(f"{AGENT_SCRIPTS[agent]}; {listing}", install=[["touch", "installed"]]))
    assert run.termination == ("finished", "")
    assert "installed" not in run.get_patch()
    with open_work_tree(create_repository_spec(tmp_path).repository) as tree:
        tree.apply_patch(run.get_patch("install").encode())
        tree.apply_patch(run.get_patch().encode())
        assert subprocess.check_output(
            listing, shell=True, cwd=tree.root, text=True, env={"PATH": "/usr/bin:/bin"}
        ) == (run.get_processes("client")[0].get_text("stdout"))


def test_git_ignores_user_and_agent_configuration(tmp_path):
    command = f"touch {tmp_path}/executed; cat"
    config = f'[filter "x"]\nclean = "{command}"\nsmudge = "{command}"\n'
    config += f'[core]\nfsmonitor = "{command}"\n[diff]\nnoprefix = true\n'
    commit_files(tmp_path / "repo", {".gitattributes": "* filter=x\n", "a": "1"})
    write_files(tmp_path, {"home/.gitconfig": config, "home/.config/git/ignore": "new", "repo/a": "dirty"})
    with (tmp_path / "repo/.git/config").open("a") as file:
        file.write(config)
    agent = f"tee -a .git/config ~/.gitconfig < {tmp_path}/home/.gitconfig; echo 2 > new"
    run = record_arm(
        tmp_path, create_shell_arm(agent), environ={"GIT_DIR": "/nowhere", "GIT_INDEX_FILE": str(tmp_path / "executed")}
    )
    assert run.get_patch().startswith("diff --git a/new b/new")
    assert not (tmp_path / "executed").exists()


def test_diff_directory_does_not_modify_directory(tmp_path):
    commit_files(tmp_path / "repo", {"a": "1\n"})
    ref = create_repository_spec(tmp_path).repository
    commit_files(tmp_path / "repo", {"committed": "1\n"})
    write_files(tmp_path / "repo", {"a": "2\n", "new": "3\n"})
    before = snapshot_files(tmp_path / "repo")
    assert diff_directory(tmp_path / "repo").count(b"diff --git") == 2
    assert diff_directory(tmp_path / "repo", ref).count(b"diff --git") == 3
    assert snapshot_files(tmp_path / "repo") == before


VALIDATED_SCENARIO = {
    "hidden_files": {"tests/check.sh": "check.sh"},
    "validators": [
        {"name": "hidden", "command": ["sh", "{workspace}/tests/check.sh"]},
        {"name": "absent", "command": ["no-such-program"]},
        {"name": "slow", "command": ["sleep", "60"], "timeout_seconds": 0.1},
    ],
    "files": [{"path": "a"}, {"path": "missing"}, {"path": "leak"}],
}


def test_hidden_files_are_installed_last_and_never_follow_links(tmp_path):
    write_files(tmp_path, {"repo/a": "1", "check.sh": "test -f done", "elsewhere/check.sh": "the user's"})
    agent = f"ls; touch done; ln -s {tmp_path}/elsewhere tests; ln -s tests/check.sh leak"
    run = record_arm(tmp_path, create_shell_arm(agent), VALIDATED_SCENARIO)
    assert run.get_processes("client")[0].get_text("stdout") == "a\n"
    assert (tmp_path / "elsewhere/check.sh").read_text() == "the user's"
    assert {event.origin for event in run.select_events("workspace", "file")} == {"a", "done"}
    assert "missing" in run.get_last_record(CheckedFiles).paths
    with use_clean_environment(tmp_path):
        task = create_spec(tmp_path, create_shell_arm("true"), VALIDATED_SCENARIO).task
        revalidated = revalidate_patches(
            task, run.get_last_record(Stamp).revision, [run.get_patch().encode()], lambda event: None
        )
    for hidden, absent, slow in (run.get_processes("validator"), revalidated):
        assert (hidden.exit.exit_code, hidden.start.hidden_digest) == (0, task.hidden_digest)
        assert hidden.start.command == ["sh", "{workspace}/tests/check.sh"]
        assert (absent.exit.exit_code, absent.exit.error) == (None, "no-such-program: No such file or directory")
        assert slow.exit.timed_out


def test_validate_directory_restores_files_replaced_by_hidden_files(tmp_path):
    write_files(tmp_path, {"repo/tests/check.sh": "exit 1", "check.sh": "exit 7"})
    before = snapshot_files(tmp_path / "repo")
    results = validate_directory(
        create_spec(tmp_path, create_shell_arm("true"), VALIDATED_SCENARIO).task, tmp_path / "repo", lambda event: None
    )
    assert results[0].exit.exit_code == 7
    assert snapshot_files(tmp_path / "repo") == before


def test_revalidation_runs_prepare_for_ignored_files(tmp_path):
    write_files(tmp_path, {"repo/.gitignore": "dependency", "dependency": "1"})
    task = create_spec(
        tmp_path, create_shell_arm("true"), {"validators": [{"name": "it", "command": ["cat", "dependency"]}]}
    ).task
    prepare = [["cp", "{bench}/dependency", "."]]
    bench = str(tmp_path / "bench.toml")
    results = [revalidate_patches(task, None, [b""], lambda event: None, commands, bench) for commands in ([], prepare)]
    assert [result.exit.exit_code for (result,) in results] == [1, 0]
    with pytest.raises(TracebenchError, match="prepare: `false` exited 1"):
        revalidate_patches(task, None, [b""], lambda event: None, [["false"]])


def test_tracked_file_that_is_ignored_stays_in_the_patch_after_it_was_deleted(tmp_path):
    run_git(write_files(tmp_path / "repo", {"a.log": "1\n"}), "init", "-q")
    run_git(tmp_path / "repo", "add", "a.log")
    commit_files(tmp_path / "repo", {".gitignore": "*.log"})
    with open_work_tree(create_repository_spec(tmp_path).repository) as tree:
        (tree.root / "a.log").unlink()
        assert b"deleted file" in tree.create_patch()
        for content in ("2\n", "33\n"):
            write_files(tree.root, {"a.log": content, "untracked.log": ""})
            patch = tree.create_patch().decode()
            assert (patch.count("diff --git"), patch.endswith(f"-1\n+{content}")) == (1, True)
