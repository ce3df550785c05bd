"""The contract tests of a client's driver. They record one run of two turns with `tracebench run`, and inspect it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import pytest
import tomli_w

from tracebench import api
from tracebench.drivers.base import Driver, load_driver
from tracebench.errors import TracebenchError
from tracebench.log.processes import Process, group_processes
from tracebench.log.records import ServedResponse, decode_records
from tracebench.parsers.phase import parse_phase
from tracebench.resources import RESOURCE_DIRECTORY
from tracebench.suite.bench import Arm

_PROMPTS = ["--help \"me\" 'now' $HOME {model} `x` é\nsecond line", "resume"]
_API_KEY = "made-up-key-0123456789"
_UNRELATED_VALUE = "private-value"
_TOKEN_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
_MCP_SERVER = {"command": sys.executable, "args": [str(RESOURCE_DIRECTORY / "examples/notes/notes.py"), "serve"]}
_SCENARIO = {
    "id": "task",
    "repository": {"path": "repo"},
    "continuation_messages": [{"prompt": prompt} for prompt in _PROMPTS],
    "expected_facts": [{"id": "a", "match_any": ["fact"]}],
}
_SCRIPT = {"continuation": [{"shell": "cp README.md made.txt"}, {"text": "Done."}, {"text": "Another fact."}]}
# A value other than the default for each of OPTIONAL_ARM_KEYS.
_OPTIONAL_ARM_VALUES: dict[str, Any] = {
    "model": "m", "hooks": "h.json", "mcp": "m.json", "plugins": ["p"], "skills": ["s"], "settings": {"a": 1},
    "native_memory": True, "only": "mcp", "hook_events": [], "require_hooks": ["Stop"], "require_calls": ["search"],
    "command": ["true"], "host_profile": True,
}  # fmt: skip


class ContractRun(msgspec.Struct):
    """The run that the contract tests share, and the `directory` that contains its bench and the user's home."""

    directory: Path
    replay: api.Replay
    grade: api.Grade

    def get_processes(self, role: str) -> list[Process]:
        return [process for process in group_processes(self.replay.events) if process.start.role == role]


class DriverContract:
    """Subclass this as `TestNAMEDriver` in a pytest module, and describe the client in the class attributes.

    A client that can use the scripted model is rehearsed. For any other, `create_arm` must select a fake executable
    that needs no network, creates the file `made.txt`, and ends its second turn with an answer that contains "fact".
    """

    client: ClassVar[str]
    rejected_keys: ClassVar[set[str]]
    """The members of `OPTIONAL_ARM_KEYS` that `validate_arm` rejects when an arm sets all of them."""
    key_variable: ClassVar[str | None] = None
    """The environment variable for the user's API key, or None if the client takes no credentials."""
    stored_login_files: ClassVar[dict[str, Any]] = {}
    """The JSON files that a browser login leaves, by path relative to HOME. The driver must not use them."""
    user_hook_files: ClassVar[tuple[str, ...]] = ()
    """The paths, relative to HOME, from which the client loads a user's hooks. A run must not load them."""
    expected_tokens: ClassVar[list[int] | None] = None
    """For a fake executable: its uncached input, cache write, cache read and output tokens, summed over both turns."""

    @classmethod
    def create_arm(cls, directory: Path) -> dict[str, Any]:
        """Return the arm keys that select the program to test, such as `executable`. `directory` is temporary."""
        return {}

    @classmethod
    def create_hooks_file(cls, command: str) -> dict[str, Any]:
        """Return a hooks file that runs `command` once per prompt. Required if the driver supports `hooks`."""
        raise NotImplementedError

    @classmethod
    def create_environment(cls, directory: Path) -> dict[str, str]:
        """Return a user's environment without credentials. HOME must be `directory`/home, and PATH must have git."""
        return {"PATH": os.environ["PATH"], "HOME": str(directory / "home"), "TMPDIR": str(directory / "tmp")}

    @classmethod
    def read_prompts(cls, run: ContractRun) -> list[str]:
        """Return the prompts that the client received in `run`. The default reads `prompt` from each hook's input."""
        return [json.loads(process.get_text("stdin"))["prompt"] for process in run.get_processes("hook")]

    @pytest.fixture(scope="class")
    @classmethod
    def driver(cls) -> Driver:
        return load_driver(cls.client)

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, driver: Driver, tmp_path_factory: pytest.TempPathFactory) -> ContractRun:
        """A run with a hook and an MCP server, for a user who has personal hooks and unrelated variables."""
        directory = tmp_path_factory.mktemp(cls.client)
        cls._write_bench(directory, driver)
        for name in ("home", "tmp"):
            (directory / name).mkdir(exist_ok=True)
        env = cls.create_environment(directory)
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        env["UNRELATED_VARIABLE"] = _UNRELATED_VALUE
        if cls.key_variable:
            env[cls.key_variable] = _API_KEY
        argv = [sys.executable, "-m", "tracebench", "run", "bench.toml", "--store", "traces.db", "--no-preflight"]
        argv += ["--rehearse", "--script", "script.json"] if driver.can_rehearse else ["--yes"]
        process = subprocess.run(argv, cwd=directory, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        with api.open_store(directory / "traces.db") as store:
            (grade,) = api.grades(store)
            return ContractRun(directory, api.replay(store, grade.run), grade)

    @classmethod
    def _write_bench(cls, directory: Path, driver: Driver) -> None:
        arm = {"client": cls.client, "allow": ["cp"], **cls.create_arm(directory)}
        files: dict[str, Any] = {"task.json": _SCENARIO, "script.json": _SCRIPT, "repo/README.md": "A repository."}
        if "hooks" in driver.supported_keys:
            arm["hooks"] = "hooks.json"
            files["hooks.json"] = cls.create_hooks_file("env >&2")
        if "mcp" in driver.supported_keys:
            arm["mcp"] = "mcp.json"
            files["mcp.json"] = {"mcpServers": {"my_notes": _MCP_SERVER}}
        for name in cls.user_hook_files:
            files[f"home/{name}"] = cls.create_hooks_file(f"touch {directory}/leaked")
        _write_json_files(directory, files)
        bench = {"scenarios": ["task.json"], "repetitions": 1, "arms": {"arm": arm}}
        (directory / "bench.toml").write_text(tomli_w.dumps(bench))

    def test_run_passes_with_last_answer_and_agent_patch(self, run: ContractRun) -> None:
        assert (run.grade.detail, run.grade.outcome) == ("", "pass"), run.grade.explanation
        assert run.replay.patch is not None
        assert list(run.replay.patch.files) == ["made.txt"]

    def test_prompts_arrive_unchanged(self, run: ContractRun) -> None:
        assert self.read_prompts(run) == _PROMPTS

    def test_turns_share_one_session(self, run: ContractRun, driver: Driver) -> None:
        session_ids = {
            parse_phase(self.client, [process.start_event, *process.traffic]).session_id
            for process in run.get_processes("client")
        }
        assert len(session_ids) == 1
        assert (session_ids != {None}) == driver.resumes_sessions

    def test_tokens_are_exact_or_none(self, run: ContractRun, driver: Driver) -> None:
        metrics = run.grade.metrics["continuation"]
        assert metrics.duration_ms is not None and metrics.duration_ms > 0
        if not driver.reports_tokens:
            assert metrics.all_model_tokens.total is None
            return
        expected_tokens = self.expected_tokens
        if expected_tokens is None:
            responses = decode_records(run.replay.events, ServedResponse)
            expected_tokens = [sum(getattr(response, field) for response in responses) for field in _TOKEN_FIELDS]
        assert [getattr(metrics.all_model_tokens, field) or 0 for field in _TOKEN_FIELDS] == expected_tokens
        assert metrics.all_model_tokens.total == sum(expected_tokens) > 0

    def test_turn_ends_at_last_output_line_not_at_exit(self, run: ContractRun, driver: Driver) -> None:
        end_times = [event.time for event in run.replay.events if event.kind == "turn.end"]
        assert len(end_times) == len(_PROMPTS)
        if driver.streams_output:
            last_process = run.get_processes("client")[-1]
            assert end_times[-1] <= max(event.time for event in last_process.traffic if event.kind == "stdout")

    def test_hooks_and_servers_are_tapped(self, run: ContractRun, driver: Driver) -> None:
        activation = run.grade.activation
        assert activation is not None
        expected_hooks = [(len(_PROMPTS), 0)] if "hooks" in driver.supported_keys else []
        expected_servers = [("my_notes", True)] if "mcp" in driver.supported_keys else []
        assert [(hook.fired, hook.failed) for hook in activation.hooks] == expected_hooks
        assert [(server.name, server.connected) for server in activation.servers] == expected_servers

    def test_user_config_is_not_loaded_and_key_is_not_logged(self, run: ContractRun) -> None:
        assert not (run.directory / "leaked").exists()
        log_text = b"".join(event.data for event in run.replay.events).decode(errors="replace")
        assert _API_KEY not in log_text
        assert _UNRELATED_VALUE not in log_text

    def test_unsupported_arm_keys_are_rejected(self, driver: Driver) -> None:
        errors = driver.validate_arm(Arm(client=self.client, **_OPTIONAL_ARM_VALUES))
        assert {error.key for error in errors} == self.rejected_keys

    def test_api_key_is_used_and_stored_login_is_not(self, driver: Driver, tmp_path: Path) -> None:
        _write_json_files(tmp_path, self.stored_login_files)
        arm = Arm(client=self.client)
        environ = {"HOME": str(tmp_path)}
        credentials = driver.find_credentials(arm, environ)
        if self.key_variable is None:
            assert credentials is not None and credentials.env == {}
            return
        assert credentials is None
        assert self.key_variable in driver.login_hint
        credentials = driver.find_credentials(arm, environ | {self.key_variable: _API_KEY})
        assert credentials is not None and list(credentials.env.values()) == [_API_KEY]

    def test_missing_executable_is_named(self, driver: Driver, tmp_path: Path) -> None:
        with pytest.raises(TracebenchError, match="absent"):
            driver.find_executable(Arm(client=self.client, executable=str(tmp_path / "absent")))


def _write_json_files(directory: Path, files: dict[str, Any]) -> None:
    for name, value in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(value) + "\n")
