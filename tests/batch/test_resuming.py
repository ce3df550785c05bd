import errno
import json
import os
import resource
import shlex
import signal
import subprocess

import pytest

from tests.batch.benches import (
    build_expected_cells,
    count_cells,
    create_agent_arm,
    create_scenario,
    read_agent_calls,
    read_run_headers,
    serve_metered_arm,
    write_bench,
)
from tests.log.test_verify import corrupt_store
from tests.recording import is_alive, write_files
from tests.support import wait_until
from tracebench.log.store import Store


def parse_resume_command(stderr):
    return shlex.split(stderr.strip().splitlines()[-1])[1:]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_batch_cleanly_and_printed_command_resumes_it(cli, runner, signal_number):
    write_bench(cli.directory / "my bench")
    directory = cli.directory / "my bench"
    (directory / "hold-3").touch()
    with cli.start("run", "my bench", "--scenario", "two", "-n", "3", "--store", "other.db", text=True) as process:
        wait_until(lambda: len(read_agent_calls(directory)) == 3)
        assert "still being recorded" in runner("run", directory, "--resume", "--store", "other.db", exit_code=2).stderr
        process.send_signal(signal_number)
        _, stderr = process.communicate()
    assert process.returncode == 128 + signal_number
    assert not is_alive(read_agent_calls(directory)[2][2])
    assert not list((cli.directory / "tmp").iterdir())

    (directory / "hold-3").unlink()
    runner(*parse_resume_command(stderr))
    runs = runner.json("runs", "--store", "other.db")
    assert count_cells(runs) == build_expected_cells(3, ["two"])
    assert [run["invalid_reason"] for run in runs if run["replaced"]] == ["interrupted"]
    assert len(read_agent_calls(directory)) == 7
    runner("verify", "--store", "other.db")


def test_next_command_after_sigkill_cleans_up_and_batch_resumes(cli, runner):
    write_bench(cli.directory)
    (cli.directory / "hold-1").touch()
    with cli.start("run", "-j", "2") as process:
        wait_until(lambda: len(read_agent_calls(cli.directory)) == 2 and len(read_run_headers(cli.store)) == 2)
        process.kill()
    orphans, temp_directories = (
        [pid for *_, pid in read_agent_calls(cli.directory)],
        list((cli.directory / "tmp").iterdir()),
    )
    assert temp_directories
    assert all(map(is_alive, orphans))
    runner("verify")
    assert not any(map(is_alive, orphans))
    assert not any(directory.exists() for directory in temp_directories)
    (cli.directory / "hold-1").unlink()
    runner("run", "--resume")
    runs = runner.json("runs")
    assert (count_cells(runs), len(runs)) == (build_expected_cells(2), 10)


def test_next_command_after_sigkill_terminates_build(cli, runner):
    write_bench(cli.directory, build=[["sh", "agent.sh", "build", "-"]])
    (cli.directory / "hold-1").touch()
    with cli.start("run") as process:
        wait_until(lambda: read_agent_calls(cli.directory))
        process.kill()
    runner("verify")
    assert not is_alive(read_agent_calls(cli.directory)[0][2])


def test_resume_retries_only_interrupted_and_infrastructure_runs(runner):
    arms = {"guesses": create_agent_arm("guesses", "beige"), "knows": create_agent_arm("knows", "mauve")}
    arms["slow"] = {"command": ["sleep", "60"], "scenarios": ["slow.json"]}
    (runner.directory / "slow.json").write_text(json.dumps(create_scenario("slow", limits={"timeout_seconds": 0.1})))
    write_bench(runner.directory, [create_scenario("one")], arms=arms, repetitions=1)
    (runner.directory / "broken-knows").touch()
    assert "--resume" in runner("run", "--rehearse").stderr
    runner("run", "--resume")
    (runner.directory / "broken-knows").unlink()
    assert "Retry" not in runner("run", "--resume").stderr
    assert [len(header.replaces) for header in read_run_headers(runner.store) if header.arm == "knows"] == [0, 1, 2]
    runs = runner.json("runs")
    outcomes = {run["arm"]: run["invalid_reason"] or run["outcome"] for run in runs if not run["replaced"]}
    assert (outcomes, len(runs)) == ({"guesses": "fail", "knows": "pass", "slow": "timeout"}, 5)
    assert {run["tier"] for run in runs} == {"rehearsal"}


@pytest.mark.parametrize("options", [[], ["--budget-tokens", 1000]])
def test_resume_redoes_corrupt_run_that_has_no_cached_grade(runner, options):
    with serve_metered_arm("mauve") as arm:
        write_bench(runner.directory, [create_scenario("one")], arms={"a": arm})
        runner("run")
        corrupt_id = runner.json("runs")[0]["run"]
        corruption = f"update events set block = x'00' where chain = '{corrupt_id}' and seq = 2"
        corrupt_store(runner.store, f"{corruption}; delete from gradings; delete from grades; delete from projections")
        runner("run", "--resume", *options)
    runs = runner.json("runs")
    assert [run["run"] for run in runs if run["replaced"]] == [corrupt_id]
    assert [run["outcome"] for run in runs if not run["replaced"]] == ["pass"] * 2


def test_extending_batch_never_records_cell_twice(runner):
    write_bench(runner.directory)
    runner("run", "--batch", "b", "-n", "1", "--arm", "knows")
    assert "already contains" in runner("run", "--batch", "b", "-n", "1", "--arm", "knows", exit_code=2).stderr
    assert "without --resume" in runner("run", "--resume", "-n", "2", exit_code=2).stderr
    assert "2 of its 8 are already recorded" in runner("run", "--batch", "b").stderr
    assert count_cells(runner.json("runs")) == build_expected_cells(2)
    assert len(read_agent_calls(runner.directory)) == 8


def create_commit(directory):
    identity = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run(["git", "init", "-q", directory], check=True)
    subprocess.run(["git", "-C", directory, *identity, "commit", "-qm", "More", "--allow-empty"], check=True)


@pytest.mark.parametrize("mode_options", [["--resume"], ["-n", "2"]])
@pytest.mark.parametrize(
    ("change", "options", "expected_message"),
    [
        (lambda directory: write_bench(directory, repository="repo", env={"A": "1"}), [], 'arm "knows"'),
        (
            lambda directory: write_bench(directory, [create_scenario("one", cwd="src")], repository="repo"),
            [],
            'scenario "one"',
        ),
        (lambda directory: write_bench(directory, [create_scenario("new")], repository="repo"), [], 'scenario "new"'),
        (lambda directory: write_bench(directory, repository="repo", margin=0.2), [], "margin"),
        (lambda directory: (directory / "agent.sh").write_text("echo mauve"), [], "file agent.sh"),
        (lambda directory: create_commit(directory / "repo"), [], 'repository of "one"'),
        (lambda directory: None, ["--timeout-scale", "2"], "--timeout-scale"),
        (lambda directory: None, ["--rehearse"], "cannot mix tiers"),
    ],
)
def test_changed_bench_cannot_extend_batch(runner, mode_options, change, options, expected_message):
    create_commit(runner.directory / "repo")
    write_bench(runner.directory, repository="repo")
    runner("run", "--batch", "b", "-n", "1", "--arm", "knows", "--scenario", "one")
    change(runner.directory)
    assert expected_message in runner("run", "--batch", "b", *mode_options, *options, exit_code=2).stderr
    assert len(read_agent_calls(runner.directory)) == 1


@pytest.mark.parametrize(
    ("root", "name"), [(".", "skills/a/SKILL.md"), (".", "SKILL.md"), (".", "hook.py"), ("..", "../README.md")]
)
def test_edited_addon_that_contains_its_bench_cannot_extend_batch(runner, root, name):
    directory = runner.directory / "addon/bench"
    arms = {"a": {"command": ["echo", f"{{bench}}/{root}"]}}
    write_files(directory, {name: "first"})
    options = [write_bench(directory, arms=arms), "--batch", "b", "--store", directory / "store/traces.db"]
    runner("run", *options, "-n", 1, "--summary", directory / "summary.json")
    write_bench(directory, arms=arms, repetitions=3)
    runner("run", *options, "--dry-run")
    write_files(directory, {name: "second"})
    assert f'a file in the directory "{root}"' in runner("run", *options, exit_code=2).stderr


def test_file_changed_by_build_warns_but_does_not_block_resume(runner):
    write_bench(runner.directory, build=[["sh", "-c", "echo '# built' >> agent.sh"]])
    assert "WARNING" not in runner("run", "--batch", "b", "-n", "1").stderr
    assert "build changed file agent.sh" in runner("run", "--batch", "b", "-n", "2").stderr
    runner("run", "--resume")


def test_full_work_tree_disk_stops_batch(runner):
    full = ["sh", "-c", f"echo 'cp: {os.strerror(errno.ENOSPC)}' >&2; exit 1"]
    write_bench(runner.directory, prepare=[full])
    assert "work trees is full" in runner("run", "--no-preflight", exit_code=1).stderr
    assert len(read_run_headers(runner.store)) == 1


@pytest.mark.parametrize(("error_number", "exit_code", "run_count"), [(errno.ENOSPC, 1, 1), (errno.EIO, 0, 4)])
def test_os_error_stops_batch_only_if_errno_is_enospc(runner, monkeypatch, error_number, exit_code, run_count):
    def raise_os_error(*_):
        raise OSError(error_number, "localized message")

    monkeypatch.setattr("tracebench.record.run.open_run_environment", raise_os_error)
    write_bench(runner.directory, repetitions=1)
    runner("run", "--no-preflight", exit_code=exit_code)
    assert len(read_run_headers(runner.store)) == run_count


def test_imported_batch_cannot_be_extended(runner):
    write_bench(runner.directory)
    (runner.directory / "answer.txt").write_text("mauve")
    runner("import", "answer.txt", "--client", "generic", "--scenario", "scenarios/one.json", "--arm", "knows")
    assert "cannot mix tiers" in runner("run", "--batch", "imported", exit_code=2).stderr
    assert "no batch to resume" in runner("run", "--resume", exit_code=2).stderr


def test_only_one_of_two_overlapping_invocations_records(cli, runner):
    blocking_command = ["sh", "-c", '[ -z "$WAIT" ] || { touch waiting; until [ -e go ]; do sleep 0.05; done; }']
    write_bench(cli.directory, build=[blocking_command], repetitions=1)
    with cli.start("run", "--batch", "b", env={"WAIT": "1"}, text=True) as blocked_process:
        wait_until((cli.directory / "waiting").exists)
        runner("run", "--batch", "b")
        (cli.directory / "go").touch()
        assert "another invocation" in blocked_process.communicate()[1]
    assert (blocked_process.returncode, len(read_agent_calls(cli.directory))) == (2, 4)


def test_full_store_stops_batch_and_stays_intact(cli, runner):
    verbose_arm = {"command": ["sh", "-c", "head -c 200000 /dev/urandom | base64 >&2; echo mauve"]}
    write_bench(cli.directory, [create_scenario("one")], arms={"knows": verbose_arm}, repetitions=8)
    # Above this limit a write fails, as it does on a full disk.
    result = cli("run", exit_code=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (900_000,) * 2))
    assert "disk may be full" in result.stderr
    assert not list((cli.directory / "tmp").iterdir())
    runner("verify")
    assert len(read_run_headers(cli.store)) < 8
    runner(*parse_resume_command(result.stderr))
    assert [run["outcome"] for run in runner.json("runs") if not run["replaced"]] == ["pass"] * 8


def test_unwritable_store_exits_before_any_run(cli, runner, monkeypatch):
    write_bench(cli.directory)
    Store(cli.store, create=True).db.close()
    result = cli("run", exit_code=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100,) * 2))
    assert "disk may be full" in result.stderr
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert runner("run", exit_code=2).stderr.endswith("the store is read-only.\n")
    assert not read_agent_calls(cli.directory)


def test_batch_continues_after_stderr_is_closed(cli, runner):
    write_bench(cli.directory, repetitions=1)
    (cli.directory / "hold-1").touch()
    with cli.start("run", stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: read_agent_calls(cli.directory))
        process.stderr.close()
        (cli.directory / "hold-1").unlink()
    assert sorted(run["outcome"] for run in runner.json("runs")) == ["fail", "fail", "pass", "pass"]


def test_each_run_is_graded_once_across_recording_reporting_and_resuming(runner):
    log = runner.directory / "logged.py.log"
    # A file that the source names would be part of the grader's digest.
    grader = """
def logged(run):
    with open(__file__ + ".log", "a") as log:
        print(run.id, file=log)
    return True
"""
    (runner.directory / "logged.py").write_text(grader)
    write_bench(runner.directory, graders=["logged.py"])
    runner("run", "--batch", "b", "-n", "1", "-j", "2")
    runner("run", "--batch", "b", "-n", "2", "-j", "2")
    runner("run", "--resume", "--dry-run")
    runner("run", "--resume")
    run_ids = [run["run"] for run in runner.json("runs")]
    assert len(run_ids) == 8
    assert sorted(log.read_text().split()) == sorted(run_ids)


def test_dry_run_adds_no_grading_to_history(runner):
    write_bench(runner.directory, repetitions=1)
    runner("run", "--batch", "b", "--store", "source.db")
    runner("merge", "source.db")
    history = runner.json("grade", "--list")
    assert "all 4 runs are recorded" in runner("run", "--resume", "--dry-run").stdout
    assert runner.json("grade", "--list") == history == []
