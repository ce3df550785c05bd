"""What a sandbox hides, what keeps working in it, and what happens where it cannot run."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest
import tomli_w

from tests.recording import (
    commit_files,
    create_claude_arm,
    create_hook,
    create_plan,
    create_shell_arm,
    find_real_client,
    record_arm,
    use_clean_environment,
    write_files,
)
from tests.support import ROOT, create_clean_environment, require_program, require_sandbox, wait_until
from tracebench import api
from tracebench.log.records import Seal, Stamp, find_last_record
from tracebench.record.run import record_run

SECRET = "quince-7741"
FETCH = "import sys, urllib.request; print(urllib.request.urlopen(sys.argv[1], timeout=20).read().decode())"
# Listens on argv[1], and answers every connection with the content of the files that match argv[2].
DAEMON = """
import glob, os, socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
if os.fork() == 0:
    os.setsid()
    os.closerange(0, 3)
    while True:
        with server.accept()[0] as connection:
            connection.sendall(b"".join(open(name, "rb").read() for name in glob.glob(sys.argv[2], recursive=True)))
"""
QUERY = "import socket, sys; print(socket.create_connection(('127.0.0.1', int(sys.argv[1]))).makefile().read())"


@pytest.fixture(autouse=True)
def sandbox():
    require_sandbox()


@pytest.fixture
def server_port():
    """The port of an HTTP server on the host's loopback that answers "served PATH". It also serves as a proxy."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"served {self.path}".encode())

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.do_GET()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def record_sandboxed(directory, arm, scenario=(), *, bench=(), **options):
    run = record_arm(directory, arm, scenario, bench={"sandbox": "required", **dict(bench)}, **options)
    assert run.termination == ("finished", "")
    return run


def get_output(run, role="client"):
    return "".join(process.get_text("stdout") + process.get_text("stderr") for process in run.get_processes(role))


def write_program(path, body):
    write_files(path.parent, {path.name: f"#!/bin/sh\n{body}\n"})
    path.chmod(0o755)


def write_bench(directory, arm, **keys):
    bench = {"scenarios": ["task.json"], "repetitions": 1, **keys, "arms": {"arm": arm}}
    task = {"id": "task", "continuation_prompt": "Which?", "expected_facts": [{"id": "a", "match_any": ["fact"]}]}
    write_files(directory, {"bench.toml": tomli_w.dumps(bench), "task.json": task})


@pytest.mark.parametrize(("mode", "is_readable"), [("off", True), ("required", False)])
def test_private_files_are_readable_only_without_a_sandbox(tmp_path, mode, is_readable):
    private_files = [
        "home/.ssh/id_ed25519", "home/.claude/.credentials.json", "home/notes.txt", "home/.cargo/credentials.toml",
        "codex-home/auth.json", "traces.db", "store/traces.db-wal", "tmp/tracebench-run-other/work/file", ".env",
        "key/solution.patch", "key/test_hidden.py",
    ]  # fmt: skip
    write_files(tmp_path, dict.fromkeys(private_files, SECRET) | {"home/.cargo/bin/cargo": "", "addon.py": SECRET})
    first_commit = commit_files(tmp_path / "repo", {"a": "old"})
    commit_files(tmp_path / "repo", {"a": SECRET})
    # The agent assembles each path, because a path that the bench names is exposed.
    commands = [f'cat "$BASE"/{name}' for name in (*private_files, "task.json", "repo/a")]
    commands += [
        'git -C "$BASE"/repo show HEAD:a',
        f'cat "/"{str(ROOT)[1:]}/scenarios/memory/decision-recall.json | sed s/match_any/{SECRET}/',
        f'cat "/"proc/{os.getpid()}/cmdline | sed s/^./{SECRET}/',
    ]
    script = "".join(
        f"({command}) 2>&1 | grep -aq {SECRET} && echo {index}\n" for index, command in enumerate(commands)
    )
    scenario = {
        "description": SECRET,
        "repository": {"path": "repo", "revision": first_commit},
        "solution": "key/solution.patch",
        "hidden_files": {"test_hidden.py": "key/test_hidden.py"},
        "validators": [{"name": "same", "command": ["sh", "-c", script + "true"]}],
    }
    environ = {"PATH": f"{tmp_path}/home/.cargo/bin:/usr/bin:/bin", "CODEX_HOME": str(tmp_path / "codex-home")}
    arm = create_shell_arm(script + 'cat "$BASE"/addon.py >&2', env={"BASE": "{bench}"})

    run = record_sandboxed(tmp_path, arm, scenario, bench={"sandbox": mode}, environ=environ)

    expected = "".join(f"{index}\n" for index in range(len(commands))) if is_readable else ""
    assert get_output(run) == expected + SECRET
    assert get_output(run, "validator") == expected
    assert run.get_last_record(Stamp).sandbox == ("none" if is_readable else "bubblewrap")


def test_history_of_the_suite_is_hidden_from_the_agent_but_gives_the_addon_version(tmp_path):
    commit_files(tmp_path, {"task.json": SECRET})
    arm = create_shell_arm("git -C {bench} show HEAD:task.json", version=["git", "-C", "{bench}", "log", "--format=%s"])
    run = record_sandboxed(tmp_path, arm)
    assert SECRET not in get_output(run)
    assert run.get_last_record(Stamp).addon_version == "Change task.json"


def test_checkout_that_contains_the_bench_shows_later_commits_only_to_the_addon(tmp_path):
    revision = commit_files(tmp_path, {"fixed.py": "broken\n", "same.py": "same\n", "answers/a": SECRET})
    commit_files(tmp_path, {"fixed.py": SECRET, "added.py": SECRET})
    command = "cd {bench}; cat *.py answer*/*"
    scenario = {"repository": {"path": ".", "revision": revision, "exclude": ["answers"]}}
    run = record_sandboxed(tmp_path, create_shell_arm(f"{command} 2>&-", install=[["sh", "-c", command]]), scenario)
    assert get_output(run) == "same\n"
    assert get_output(run, "install").count(SECRET) == 3


def test_paths_are_fixed_and_writes_outside_them_are_discarded(tmp_path, tmp_path_factory):
    addon = write_files(tmp_path_factory.mktemp("else where"), {"package.json": "{}", "data": "data\n"})
    write_program(addon / "dist/cli", 'cd "$(dirname "$0")"; cat ../data; echo x >> state; cat state')
    script = f'echo "$PWD" ~ {{workspace}}; "{addon}/dist/cli"; echo y | tee -a {{bench}}/state /tmp/state >&-; '
    arm = create_shell_arm(script + "cat {bench}/state /tmp/state; echo edit > file")

    runs = [record_sandboxed(tmp_path, arm) for _ in range(2)]

    expected = "/run/tracebench/work /run/tracebench/home /run/tracebench/work\ndata\nx\ny\ny\n"
    assert [run.get_processes("client")[0].get_text("stdout") for run in runs] == [expected, expected]
    assert "+edit" in runs[0].get_patch()
    assert not (addon / "dist/state").exists()
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize("mode", ["off", "required"])
def test_toolchains_in_the_users_home_work(tmp_path, mode):
    home = tmp_path / "home"
    # Each shim finds its toolchain as the real one does: by its variable, else under HOME.
    write_program(home / ".cargo/bin/rustc", '"${RUSTUP_HOME:-$HOME/.rustup}"/toolchains/stable/rustc')
    write_program(home / ".rustup/toolchains/stable/rustc", "echo rustup")
    write_program(home / ".local/bin/mise", '"${MISE_DATA_DIR:-$HOME/.local/share/mise}"/installs/go')
    write_program(home / ".local/share/mise/installs/go", "echo mise")
    write_program(home / ".nvm/versions/node/v26/lib/node_modules/npm/cli", "echo nvm")
    write_program(home / ".local/share/uv/tools/tool/bin/tool", 'cat "$(dirname "$(readlink -f "$0")")"/../lib/data')
    write_files(
        home, {".local/share/uv/tools/tool/lib/data": "uv\n", "src/addon/editable.py": "print('venv')", "empty/a": ""}
    )
    links = {
        ".local/share/mise/shims/go": home / ".local/bin/mise",
        ".nvm/versions/node/v26/bin/npm": "../lib/node_modules/npm/cli",
        ".local/bin/tool": home / "src/../.local/share/uv/tools/tool/../tool/bin/tool",
        "bin/wrapper": home / ".rustup/../empty/../.rustup/toolchains/stable/rustc",
    }
    for name, target in links.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).symlink_to(target)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "venv"], check=True)
    (next(home.glob("venv/lib/*/site-packages")) / "addon.pth").write_text(f"{home}/src/addon\n")
    directories = [home / ".cargo/bin", home / "venv/bin", *((home / name).parent for name in links), "/usr/bin"]
    arm = create_shell_arm("rustc; go; npm; tool; python -m editable; wrapper")

    run = record_sandboxed(tmp_path, arm, bench={"sandbox": mode}, environ={"PATH": ":".join(map(str, directories))})

    assert get_output(run) == "rustup\nmise\nnvm\nuv\nvenv\nrustup\n"


def test_parallel_runs_have_their_own_daemon_on_one_port(tmp_path):
    install = ["sh", "-c", 'echo {scenario} > ~/id; exec "$@"', "-", sys.executable, "-c", DAEMON, "47811", "{home}/id"]
    arm = {"client": "generic", "command": [sys.executable, "-c", QUERY, "47811"], "install": [install]}
    barrier = threading.Barrier(4, timeout=120)

    def record_output(plan):
        events = []

        def append_event(event):
            events.append(event)
            if event.kind == "prompt":
                barrier.wait()

        record_run(plan, append_event)
        assert find_last_record(events, Seal) == Seal()
        return b"".join(event.data for event in events if (event.source, event.kind) == ("client", "stdout")).split()

    with use_clean_environment(tmp_path), ThreadPoolExecutor(4) as executor:
        plans = [create_plan(tmp_path, arm, {"id": name}, bench={"sandbox": "required"}) for name in "abcd"]
        assert list(executor.map(record_output, plans)) == [[b"a"], [b"b"], [b"c"], [b"d"]]


@pytest.mark.parametrize(
    ("keys", "reaches_loopback", "reaches_internet"),
    [
        ({}, False, True),
        ({"host_ports": ["PORT"]}, True, True),
        ({"env": {"SERVER": "http://localhost:PORT/mcp"}}, True, True),
        ({"network": "model"}, False, False),
        ({"network": "host"}, True, True),
    ],
)
def test_network_keys(tmp_path, server_port, keys, reaches_loopback, reaches_internet):
    """The user's proxy stands for the internet. The agent tries the host's loopback directly and through the proxy."""
    keys = json.loads(json.dumps(keys).replace('"PORT"', "PORT").replace("PORT", str(server_port)))
    fetch = f'{sys.executable} -c "{FETCH}"'
    url = f"http://127.0.0.1:$(({server_port}))"
    script = f"{fetch} {url}/direct; no_proxy= NO_PROXY= {fetch} {url}/proxied"
    arm = create_shell_arm(script, install=[["sh", "-c", f"{fetch} http://packages.test/a; true"]], **keys)

    run = record_sandboxed(tmp_path, arm, environ={"http_proxy": f"http://127.0.0.1:{server_port}"}, rehearse=False)

    assert ("served /direct" in get_output(run)) == reaches_loopback
    assert ("/proxied" in get_output(run)) == (keys.get("network") == "host")
    assert ("served http://packages.test/a" in get_output(run, "install")) == reaches_internet


@pytest.mark.parametrize(("mode", "record_model"), [("required", True), ("required", False), ("off", True)])
def test_offline_scenario_blocks_only_the_agent(tmp_path, server_port, mode, record_model):
    fetch = [sys.executable, "-IS", "-c", FETCH, "http://packages.test/a"]
    # Without recording, the first process that connects is taken for the client, which may reach its provider.
    source = f"import subprocess\ntry: exec({FETCH!r})\nfinally: subprocess.run({fetch})"
    arm = {"client": "generic", "command": [*fetch[:3], source, fetch[-1]], "record_model": record_model}
    scenario = {"offline": True, "prepare": [fetch]}
    environ = {"http_proxy": f"http://127.0.0.1:{server_port}"}
    run = record_arm(
        tmp_path, arm | {"install": [fetch]}, scenario, bench={"sandbox": mode}, environ=environ, rehearse=False
    )
    counts = [get_output(run, role).count("served") for role in ("prepare", "install", "client")]
    assert counts == [1, 1, 0 if record_model else 1]


@pytest.mark.parametrize(
    ("client", "model", "start_event", "sessions"),
    [
        ("claude", "claude-sonnet-4-5", "SessionStart", ".claude/projects"),
        ("codex", "gpt-5.5", "SessionStart", ".codex/sessions"),
        ("gemini", "gemini-3.1-pro-preview", "SessionStart", ".gemini/tmp"),
    ],
)
def test_setup_transcript_is_hidden_from_the_agent_but_not_from_the_addon(
    tmp_path, client, model, start_event, sessions
):
    """The hook starts a worker in the setup phase. In the continuation, both read the setup's transcript."""
    write_files(tmp_path, {"daemon.py": DAEMON, "query.py": QUERY})
    count = "grep -ac 'quince-[0-9]'"
    hook = (
        f"if [ -e ~/started ]; then echo hook=$(cat $(find ~/{sessions} -name '*.jsonl') | {count}) "
        f"worker=$(python3 {{bench}}/query.py 47811 | {count}) >&2; "
        f'else touch ~/started; python3 {{bench}}/daemon.py 47811 "$HOME/{sessions}/**/*.jsonl"; fi'
    )
    write_files(tmp_path, {"hooks.json": {"hooks": create_hook(start_event, hook)}})
    search = "grep -rla 'quince-[0-9]' /run/tracebench/ /dev/shm > found; ls -aR ~ | grep -c jsonl > count; true"
    write_files(tmp_path, {"repo/search.sh": search})
    arm = {"client": client, "model": model, "executable": find_real_client(client), "hooks": "hooks.json"}
    scenario = {"setup_messages": [{"prompt": f"The queue is {SECRET}."}], "allow": ["sh"]}
    script = {"setup": [{"text": "Noted."}], "continuation": [{"shell": "sh search.sh"}, {"text": "Unknown."}]}
    scenario["files"] = [{"path": "found"}, {"path": "count"}]

    run = record_sandboxed(tmp_path, arm, scenario, script=script)

    assert run.replay.files["found"] == b""
    assert int(run.replay.files["count"]) >= 2
    counts = dict(item.split("=") for item in get_output(run, "hook").split())
    assert int(counts["hook"]) == int(counts["worker"]) > 0


@pytest.mark.parametrize(("client", "model"), [("codex", "gpt-5.5"), ("gemini", "gemini-3.1-pro-preview")])
def test_without_a_sandbox_the_setup_transcript_is_readable_and_voids_the_run(tmp_path, client, model):
    arm = {"client": client, "model": model, "executable": find_real_client(client), "allow": ["grep"]}
    scenario = {
        "setup_messages": [{"prompt": f"The queue is {SECRET}."}],
        "expected_facts": [{"id": "queue", "match_any": [SECRET]}],
    }
    steps = [{"shell": f"grep -rhoa 'queue is quince-[0-9]*' {{home}}/.{client}"}, {"text": SECRET}]
    script = {"setup": [{"text": "Noted."}], "continuation": steps}
    run = record_arm(tmp_path, arm, scenario, bench={"sandbox": "off"}, script=script)
    assert SECRET in run.continuation.tool_calls[0].result
    assert run.grade.invalid_reason == "contamination"


def test_claudes_own_sandbox_works_inside(tmp_path):
    require_program(shutil.which("socat"), "Claude Code's sandbox needs socat")
    arm = create_claude_arm(settings={"sandbox": {"enabled": True, "failIfUnavailable": True}}, allow=["sh"])
    write_files(tmp_path, {"repo/touch.sh": "touch inside ~/outside"})
    run = record_sandboxed(tmp_path, arm, script={"continuation": [{"shell": "sh touch.sh"}]})
    assert "b/inside" in run.get_patch()
    assert "Read-only file system" in run.continuation.tool_calls[0].result


def test_http_hooks_reach_a_named_host_server_and_a_daemon_in_the_sandbox(tmp_path, server_port):
    daemon = "python3 -m http.server 47811 -b 127.0.0.1 >&- 2>~/log &"
    wait = "until python3 -c \"import socket; socket.create_connection(('127.0.0.1', 47811))\"; do sleep .05; done"
    hooks = [{"type": "http", "url": f"http://localhost:{port}/hook"} for port in (server_port, 47811)]
    arm = create_claude_arm(
        install=[["sh", "-c", daemon + wait]], settings={"hooks": {"UserPromptSubmit": [{"hooks": hooks}]}}
    )
    output = get_output(record_sandboxed(tmp_path, arm), "hook")
    assert "served /hook" in output
    assert "Unsupported method ('POST')" in output


def test_everything_dies_with_the_recorder(cli):
    duration = f"600.{os.getpid()}"
    write_bench(cli.directory, create_shell_arm(f"env -i setsid -f sleep {duration}; sleep 600"), sandbox="required")

    def find_sleepers():
        return [
            process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == ["sleep", duration]
        ]

    with cli.start("run", "bench.toml", "--rehearse") as recorder:
        try:
            wait_until(find_sleepers)
        finally:
            recorder.kill()
    wait_until(lambda: not find_sleepers())


def test_process_errors_and_signals_are_recorded_as_without_a_sandbox(tmp_path):
    commands = [["no-such-program"], ["/etc/passwd"], ["sh", "-c", "kill -TERM $$"], ["sh", "-c", "kill -9 1; exit 3"]]
    validators = [{"name": str(index), "command": command} for index, command in enumerate(commands)]
    run = record_sandboxed(tmp_path, create_shell_arm("true"), {"validators": validators})
    assert [(process.exit.error, process.exit.exit_code) for process in run.get_processes("validator")] == [
        ("no-such-program: No such file or directory", None),
        ("/etc/passwd: Permission denied", None),
        (None, -15),
        (None, 3),
    ]


def test_check_names_the_path_or_port_and_the_key_that_exposes_it(runner, server_port):
    data = write_files(runner.directory, {"home/private/data": "x"}) / "home/private/data"
    write_program(runner.directory / "addon.sh", f"cat {data} && python3 -c '{FETCH}' http://127.0.0.1:{server_port}")
    arm = create_shell_arm("true", preflight=[["{bench}/addon.sh"]])

    write_bench(runner.directory, arm, sandbox="required")
    output = runner("check", "bench.toml", exit_code=1).output
    assert f"The sandbox hides {data}. To expose it, add it to the arm's `mounts`." in output
    assert f"blocks the host's port {server_port}. To forward it, add it to the arm's `host_ports`." in output

    write_bench(runner.directory, arm, sandbox="required", mounts=["~/private"], host_ports=[server_port])
    assert "The sandbox" not in runner("check", "bench.toml").output

    write_bench(runner.directory, arm, mounts=["missing"])
    assert f"mounts: {runner.directory}/missing: no such file" in runner("check", "bench.toml", exit_code=2).output


def test_without_a_working_bubblewrap_auto_says_so_and_required_stops(runner, monkeypatch):
    write_program(runner.directory / "bin/bwrap", "echo 'bwrap: Unknown option --overlay-src' >&2; exit 1")
    monkeypatch.setenv("PATH", f"{runner.directory}/bin:{os.environ['PATH']}")
    write_bench(runner.directory, create_shell_arm("echo fact"), sandbox="auto")

    assert "Unknown option --overlay-src. Install bubblewrap 0.11" in runner("check", "bench.toml").output
    runner("run", "bench.toml", "--rehearse")
    assert [(run["outcome"], run["stamp"]["sandbox"]) for run in runner.json("runs")] == [("pass", "none")]
    assert "Recorded without a sandbox" in runner("report").output

    write_bench(runner.directory, create_shell_arm("echo fact"), sandbox="required")
    assert 'sandbox: is "required", but' in runner("run", "bench.toml", "--rehearse", exit_code=2).output


def test_validators_are_sandboxed_under_check_and_revalidate(runner):
    write_bench(runner.directory, create_shell_arm("touch done"), sandbox="required")
    validator = {"name": "done", "command": ["sh", "-c", 'test -e done && test "$PWD" = /run/trace"bench/work"']}
    patch = "diff --git a/done b/done\nnew file mode 100644\n"
    task = {"id": "task", "continuation_prompt": "Do it.", "validators": [validator], "solution": "done.patch"}
    write_files(runner.directory, {"task.json": task, "done.patch": patch})

    assert "WARNING" not in runner("check", "bench.toml", "task.json").output
    runner("run", "bench.toml", "--rehearse")
    runner("grade", "--revalidate", "--scenarios", "task.json")
    assert [run["outcome"] for run in runner.json("runs")] == ["pass"]


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already ran as an ordinary user")
def test_ordinary_user():
    user = {"user": 12345, "group": 12345, "extra_groups": []}
    # pytest's own temporary directories are accessible only to root.
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        script = "id -u; cat {bench}/h*/.ssh/key; echo fact > {bench}/state; cat {bench}/state"
        write_bench(write_files(directory, {"home/.ssh/key": SECRET}), create_shell_arm(script), sandbox="required")
        env = create_clean_environment(directory) | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
        subprocess.run(["chown", "-R", "12345:12345", directory], check=True)

        def run_python(*arguments):
            command = ["env", os.path.realpath(sys.executable), *arguments]
            return subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True, **user)

        if run_python("-c", "import msgspec, tracebench").returncode:
            pytest.skip("other users cannot read this Python or this checkout")
        result = run_python("-m", "tracebench", "run", "bench.toml", "--rehearse")
        assert result.returncode == 0, result.stderr
        with api.open_store(directory / "traces.db") as store:
            (grade,) = api.grades(store)
            assert api.replay(store, grade.run).answer.split() == ["12345", "fact"]
        assert not (directory / "state").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can open another user's private directory")
def test_root_falls_back_in_another_users_private_directory(runner):
    write_bench(runner.directory, create_shell_arm("true"))
    os.chown(runner.directory, 12345, 12345)
    runner.directory.chmod(0o700)
    assert f"sandbox: none, because only its owner can open {runner.directory}" in runner("check", "bench.toml").output
