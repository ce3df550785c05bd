"""Tests against a real Dask scheduler and workers on loopback."""

import json
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager

import msgspec
import pytest
from distributed import Client

from tests.batch.benches import (
    AGENT_SCRIPT,
    TOKENS_PER_RUN,
    build_expected_cells,
    count_cells,
    create_scenario,
    read_agent_calls,
    serve_metered_arm,
    write_bench,
)
from tests.recording import is_alive
from tests.support import create_clean_environment, wait_until
from tracebench.batch.cluster import ClusterExecutor
from tracebench.batch.plan import BatchRequest, plan_batch
from tracebench.batch.worker import JobBundle, pack_job
from tracebench.errors import TracebenchError
from tracebench.log.records import RunHeader, Seal, find_last_record
from tracebench.suite.bench_loader import load_bench

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
KEY = "sk-coordinator-0123456789abcdef"


@contextmanager
def start_dask(directory, *arguments, **env):
    command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK]
    options = {"env": create_clean_environment(directory) | env, "cwd": directory, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def cluster(tmp_path):
    """The scheduler's address, and the workers by name. Each has its own value of NAME and of AGENT_KEY."""
    with ExitStack() as processes:
        file, workers = tmp_path / "scheduler.json", {}
        processes.enter_context(
            start_dask(tmp_path / "scheduler", "scheduler", "--port", "0", "--scheduler-file", file)
        )
        for name in ("w1", "w2"):
            options = ["worker", "--scheduler-file", file, "--no-nanny", "--nthreads", "1"]
            workers[name] = processes.enter_context(
                start_dask(tmp_path / name, *options, NAME=name, AGENT_KEY=f"key-of-{name}")
            )
        with Client(scheduler_file=str(file), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        yield address, workers


def test_sequential_batch_stops_at_budget_and_then_at_verdict(runner, cluster):
    options = ["--scheduler", cluster[0], "--no-preflight", "--budget-tokens"]
    with serve_metered_arm("beige") as guesses, serve_metered_arm("mauve") as knows:
        keys = {"arms": {"guesses": guesses, "knows": knows}, "repetitions": 6, "primary": ["pass_rate"]}
        bench = write_bench(runner.directory / "bench", [create_scenario("one")], **keys)
        stderr = runner("run", bench, "--until-verdict", *options, 6 * TOKENS_PER_RUN + 50, exit_code=1).stderr
        assert ("Raise --budget-tokens" in stderr, len(runner.json("runs"))) == (True, 6)
        stderr = runner("run", bench, "--resume", *options, 100 * TOKENS_PER_RUN).stderr
    assert "knows stopped after 5 repetitions: better on pass_rate." in stderr
    assert count_cells(runner.json("runs")) == build_expected_cells(5, ["one"])


def test_batch_survives_sigint_and_killed_worker(cli, runner, cluster, monkeypatch):
    address, workers = cluster
    directory, shared = cli.directory / "bench", cli.directory / "shared"
    for name, text in {"repo/colour.txt": "mauve", "shared/agent.sh": AGENT_SCRIPT, "addon/own.sh": "true"}.items():
        (cli.directory / name).parent.mkdir()
        (cli.directory / name).write_text(text)
    # The shared script has an absolute path, so it is not bundled, and the test can observe and block it.
    script = (
        f'test "$AGENT_KEY" = "key-of-$NAME" && test -e {{bench}}/built && sh {shared}/agent.sh $NAME {{scenario}} '
    )
    arms = {"guesses": {"command": ["sh", "-c", script + "beige"]}}
    arms["knows"] = {
        "command": ["sh", "-c", script + "$(cat colour.txt)"],
        "install": [["sh", "{bench}/../addon/own.sh"]],
    }
    keys = {"pass_env": ["NAME", "AGENT_KEY"], "repository": "../repo", "build": [["touch", "built"]]}
    bench = write_bench(directory, arms=arms, repetitions=3, **keys)
    monkeypatch.setenv("AGENT_KEY", KEY)

    (shared / "hold-1").touch()
    with cli.start("run", bench, "--scheduler", address, "--batch", "b", text=True) as process:
        wait_until(lambda: len(read_agent_calls(shared)) == 2 or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        assert f"--resume --batch b --scheduler {address}" in process.communicate()[1]
    assert not any(is_alive(pid) for *_, pid in read_agent_calls(shared))
    assert [run["invalid_reason"] for run in runner.json("runs")] == ["interrupted"] * 2

    (shared / "hold-1").rename(shared / "hold-6")
    with cli.start("run", bench, "--scheduler", address, "--resume", text=True) as process:
        wait_until(lambda: len(read_agent_calls(shared)) >= 7 or process.poll() is not None)
        workers["w1"].kill()
        (shared / "hold-6").unlink()
        stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    assert stderr.count("its worker was lost") == 1
    runs = runner.json("runs")
    assert (count_cells(runs), len(runs)) == (build_expected_cells(3), 15)
    assert {(run["arm"], run["outcome"]) for run in runs if not run["replaced"]} == {
        ("guesses", "fail"),
        ("knows", "pass"),
    }
    assert not (directory / "built").exists()
    assert not list((cli.directory / "w2/tmp").glob("tracebench-*"))
    runner("verify")

    workers_by_group = defaultdict(set)
    for run in runs:
        if not run["replaced"]:
            workers_by_group[run["scenario"], run["repetition"]].add(runner("cat", run["run"]).stdout.split()[0])
    # Only the group that was running on the lost worker can be split.
    assert sum(len(names) > 1 for names in workers_by_group.values()) <= 1
    assert set.union(*workers_by_group.values()) == {"w1", "w2"}
    local_revision = plan_batch(load_bench(bench), BatchRequest(), None).job.list_specs()[0].repository.revision
    assert {run["stamp"]["revision"] for run in runs if not run["replaced"]} == {local_revision}

    # A worker that restarts at the same address no longer has the job.
    job, events = plan_batch(load_bench(bench), BatchRequest(), None).job, []
    spec = job.list_specs()[0]
    header = RunHeader(
        batch="",
        scenario=spec.task.scenario.id,
        arm=spec.arm_name,
        repetition=1,
        tier=spec.tier,
        client=spec.arm.client,
    )
    with ClusterExecutor(address, job, None, cli.store) as executor:
        executor.record_run(*executor.get_slot_counts(), header, None, events.append, threading.Event())
        assert (find_last_record(events, Seal).detail, executor.get_slot_counts()) == ("its worker was lost", {})


def pack_bench(runner, **keys):
    batch = plan_batch(load_bench(write_bench(runner.directory / "bench", **keys)), BatchRequest(), None)
    return pack_job(batch.job, runner.directory / "bench/store/traces.db")


def test_bundle_contains_no_credential_and_no_store(runner, monkeypatch):
    monkeypatch.setenv("AGENT_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-ant-0123456789abcdef")
    files = {
        "prod.env": "A=1",
        "notes.txt": KEY,
        "run.sh": "sk-ant-0123456789abcdef",
        "store/traces.db": "",
        "lib.py": "",
    }
    (runner.directory / "bench/store").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(runner.directory / "bench"))
    files[".pgpass"] = "a password"
    for name, text in files.items():
        (runner.directory / "bench" / name).write_text(text)
    subprocess.run(["git", "init", "-q", "repo"], check=True)
    git = ["git", "-C", "repo", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run([*git, "commit", "-qm", "First", "--allow-empty"], check=True)
    subprocess.run([*git, "remote", "add", "origin", "https://me:remote-token@example.com/r.git"], check=True)
    bundle, omitted_paths = pack_bench(
        runner, client="claude", arms={"a": {"env": {"K": "${AGENT_KEY}"}}}, repository="../repo"
    )
    assert not any(secret.encode() in bundle for secret in (KEY, "sk-ant-", "remote-token", "a password"))
    assert sorted(path.name for path in omitted_paths) == ["notes.txt", "prod.env", "run.sh"]
    names = {file.path.rpartition(b"/")[2] for file in msgspec.msgpack.decode(bundle, type=JobBundle).files}
    assert (b"lib.py" in names, b"traces.db" in names) == (True, False)


@pytest.mark.parametrize("arm", [{"env": {"AGENT_KEY": KEY}}, {"env": {"ODD": KEY}}, {"mcp": "mcp.json"}])
def test_literal_credential_in_bench_is_rejected(runner, arm):
    (runner.directory / "bench").mkdir()
    server = {"command": "serve", "env": {"API_TOKEN": KEY}}
    (runner.directory / "bench/mcp.json").write_text(json.dumps({"mcpServers": {"s": server}}))
    with pytest.raises(TracebenchError, match="credentials are never sent") as error_info:
        pack_bench(runner, client="claude", arms={"a": arm})
    assert KEY not in str(error_info.value)


def test_unreachable_scheduler_exits_2(runner):
    write_bench(runner.directory)
    assert "cannot connect" in runner("run", "--scheduler", "nonsense://127.0.0.1", exit_code=2).stderr
