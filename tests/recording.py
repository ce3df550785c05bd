"""The recording harness: writes a bench as a user would, and records it in this process with a clean environment."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from unittest import mock

import msgspec
import psutil
import tomli_w

from tests.support import ROOT, create_clean_environment, get_node_program
from tracebench.drivers.base import load_driver
from tracebench.graders.evaluate import grade_replay
from tracebench.graders.replay import replay_events
from tracebench.log.processes import group_processes
from tracebench.log.records import (
    ComparisonSettings,
    PlannedRun,
    RunHeader,
    Seal,
    ServedResponse,
    decode_records,
    find_last_record,
)
from tracebench.parsers.phase import parse_phase
from tracebench.record.plan import Job
from tracebench.record.run import record_run
from tracebench.suite.bench_loader import load_bench
from tracebench.suite.script import Script

NOTES_DIRECTORY = ROOT / "examples/notes"
NOTES_SERVER = {"command": sys.executable, "args": [str(NOTES_DIRECTORY / "notes.py"), "serve"]}
TOKEN_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")

_ECHO_SERVER_SOURCE = """
import json, os, sys
for line in sys.stdin:
    request = json.loads(line)
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "echo", "version": "1"}},
        "tools/list": {"tools": [{"name": "say", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": " ".join(sys.argv[1:]) + os.environ.get("SAID", "")}]},
    }.get(request["method"])
    if "id" in request:
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


class RecordedRun(list):
    """The events of one run, in the order in which they were written."""

    @property
    def seal(self):
        return self.get_last_record(Seal)

    @property
    def termination(self):
        return self.seal.ending, self.seal.detail

    @property
    def full_text(self):
        return b"\n".join(event.origin.encode() + b" " + event.data for event in self).decode(errors="replace")

    @cached_property
    def replay(self):
        return replay_events("run", list(self))

    @cached_property
    def grade(self):
        return grade_replay(self.replay)

    @property
    def wiring(self):
        return self.replay.wiring

    @property
    def continuation(self):
        return self.replay.continuation

    def get_last_record(self, record_type):
        return find_last_record(self, record_type)

    def select_events(self, source, kind, phase=None):
        return [
            event for event in self if (event.source, event.kind) == (source, kind) and phase in (None, event.phase)
        ]

    def get_patch(self, origin="continuation"):
        (patch,) = [event.data for event in self.select_events("workspace", "patch") if event.origin == origin]
        return patch.decode()

    def get_processes(self, role):
        return [process for process in group_processes(self) if process.start.role == role]

    def parse_trajectory(self, phase="continuation"):
        return parse_phase(self.get_last_record(RunHeader).client, [event for event in self if event.phase == phase])

    def get_ledger(self, phase="continuation"):
        """Return the responses that the scripted model served in `phase`."""
        return decode_records(self.select_events("model", "served", phase), ServedResponse)

    def sum_ledger_tokens(self, phase="continuation", threads=("main", "subagent", "side")):
        """Return the scripted model's total for each of `TOKEN_FIELDS`."""
        responses = [response for response in self.get_ledger(phase) if response.thread in threads]
        return [sum(getattr(response, field) for response in responses) for field in TOKEN_FIELDS]

    def get_tokens(self, metric="all_model_tokens", phase="continuation"):
        """Return the graded count of `metric` for each of `TOKEN_FIELDS`."""
        tokens = getattr(self.grade.metrics[phase], metric)
        counts = [getattr(tokens, field) or 0 for field in TOKEN_FIELDS]
        assert tokens.total == sum(counts) > 0
        return counts


def record_arm(directory, arm, scenario=(), *, environ=(), stop=None, sink=None, **options):
    """Record one run of `arm` on `scenario`. `options` are those of `create_plan`."""
    with use_clean_environment(directory, **dict(environ)):
        return _record_plan(create_plan(directory, arm, scenario, **options), stop, sink)


def record_graded_arm(directory, arm, scenario=(), **options):
    """Like `record_arm`, with a repository and an expected fact, so that the run can have a valid grade."""
    write_files(directory, {"repo/README.md": "A repository.\n"})
    defaults = {"expected_facts": [{"id": "a", "match_any": ["fact"]}]}
    return record_arm(directory, arm, defaults | dict(scenario or {}), **options)


def record_bench(directory, bench_path, arm_name, scenario_id, *, executable=None, environ=(), **options):
    """Record one run of an existing bench, optionally with another client `executable`."""
    with use_clean_environment(directory, **dict(environ)):
        bench = load_bench(bench_path)
        if executable:
            bench.arms[arm_name].executable = executable
        return _record_plan(_plan_run(bench, arm_name, scenario_id, **options))


def create_plan(directory, arm, scenario=(), *, bench=(), **options):
    """Write `task.json` and `bench.toml` in `directory`, and plan their run. `directory`/repo is the repository."""
    defaults = {"id": "task"}
    if (directory / "repo").exists():
        defaults["repository"] = {"path": "repo"}
    if "continuation_messages" not in dict(scenario):
        defaults["continuation_prompt"] = "What do you know?"
    # A scripted agent reports to its test through files and pids, which a sandbox would keep private.
    sandbox = {"sandbox": "off"} if arm.get("client") == "generic" else {}
    bench_file = {"scenarios": ["task.json"], **sandbox, **dict(bench), "arms": {"arm": arm}}
    scenario = defaults | dict(scenario)
    write_files(directory, {"task.json": scenario, "bench.toml": tomli_w.dumps(bench_file)})
    return _plan_run(load_bench(directory / "bench.toml"), "arm", scenario["id"], **options)


def create_spec(directory, arm, scenario=(), **options):
    return create_plan(directory, arm, scenario, **options).spec


def _plan_run(bench, arm_name, scenario_id, *, script=None, rehearse=True, budget_usd=None, budget_tokens=None):
    tier = "rehearsal" if rehearse else "live"
    client = bench.arms[arm_name].client
    header = RunHeader(batch="batch", scenario=scenario_id, arm=arm_name, repetition=1, tier=tier, client=client)
    runs = [PlannedRun(scenario_id, arm_name, 1)]
    script = script and msgspec.convert(script, Script)
    job = Job.from_bench(bench, runs, tier=tier, comparison_settings=ComparisonSettings(), script=script)
    return job.plan_run(header, budget_usd, budget_tokens)


def _record_plan(plan, stop=None, sink=None):
    run = RecordedRun()

    def append_event(event):
        if sink:
            sink(event)
        run.append(event)

    # A cluster worker receives the plan serialized.
    plan = msgspec.msgpack.decode(msgspec.msgpack.encode(plan), type=type(plan))
    record_run(plan, append_event, stop)
    return run


@contextmanager
def use_clean_environment(directory, **environ):
    """Replace this process's environment with a clean one plus `environ`. Run directories go in `directory`/tmp."""
    with (
        mock.patch.dict(os.environ, create_clean_environment(directory) | environ, clear=True),
        mock.patch.object(tempfile, "tempdir", str(directory / "tmp")),
    ):
        yield


def create_shell_arm(script, **arm):
    """Return an arm whose agent is the shell script `script`."""
    return {"client": "generic", "command": ["sh", "-c", script], **arm}


def create_claude_arm(**arm):
    return {"model": "claude-sonnet-4-5", **arm}


def find_real_client(client):
    """Return the executable that is installed for the tests, never the one on this machine's PATH."""
    if client in ("gemini", "opencode"):
        return str(get_node_program(client))
    return str(load_driver(client).find_bundled_executable())


def create_echo_server(*arguments, **config):
    """Return the configuration of a stdio MCP server whose only tool returns `arguments`."""
    return {"command": sys.executable, "args": ["-I", "-S", "-c", _ECHO_SERVER_SOURCE, *arguments], **config}


def create_hook(event, command, **config):
    return {event: [{"hooks": [{"type": "command", "command": command, **config}]}]}


def create_hooks_file(command, event="SessionStart", **config):
    return {"hooks": create_hook(event, command, **config)}


def create_injecting_hook(event, text):
    reply = json.dumps({"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}})
    return create_hook(event, f"echo '{reply}'")


def create_installer(directory, destination, files):
    """Return a command that copies `files` to `destination`, such as `{home}` or `{workspace}`."""
    source = write_files(Path(tempfile.mkdtemp(dir=directory)), files)
    return ["cp", "-R", f"{source}/.", destination]


def write_files(directory, files):
    """Write `files`, a mapping from relative path to bytes, text or a JSON value. Return `directory`."""
    for name, content in files.items():
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def snapshot_files(directory):
    """Return the content and modification time of every file under `directory`."""
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


def run_git(directory, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(command, cwd=directory, env=env, check=True, capture_output=True, text=True).stdout.strip()


def commit_files(directory, files):
    """Write and commit `files`, creating the repository if necessary. Return the commit id."""
    write_files(directory, files)
    run_git(directory, "init", "-q")
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-qm", f"Change {', '.join(files)}")
    return run_git(directory, "rev-parse", "HEAD")


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
