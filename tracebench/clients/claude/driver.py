"""The Claude Code driver: one process per session, which reads its turns from stdin as JSON lines."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from tracebench.clients.claude import auth, config
from tracebench.clients.claude.dialect import ClaudeDialect
from tracebench.drivers.base import OPTIONAL_ARM_KEYS, ClientCommand, Driver, Turn
from tracebench.drivers.config import find_package_file
from tracebench.drivers.context import RunContext
from tracebench.drivers.instrumentation import Instrumenter
from tracebench.errors import ConfigError
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm
from tracebench.suite.placeholders import expand_placeholders

_STREAM_ARGS = (
    "--print", "--verbose", "--input-format", "stream-json", "--output-format", "stream-json",
    # Each of these adds events that the stream otherwise omits.
    "--include-hook-events", "--include-partial-messages", "--forward-subagent-text",
)  # fmt: skip

# The client retries after HTTP 401 for minutes. The run is aborted at this attempt.
_MAX_AUTH_ATTEMPTS = 2


class ClaudeDriver(Driver):
    name = "claude"
    executable_names = ("claude",)
    install_hint = "Install Claude Code, or tracebench's `claude` extra, or set `executable`."
    login_hint = (
        "Set ANTHROPIC_API_KEY or, for a subscription, run `claude setup-token` and set CLAUDE_CODE_OAUTH_TOKEN. "
        "`--rehearse` needs neither."
    )
    supported_keys = frozenset(OPTIONAL_ARM_KEYS) - {"command", "host_profile"}
    instruction_file = "CLAUDE.md"
    instruction_precedence = ("CLAUDE.md", ".claude/CLAUDE.md", "AGENTS.md")
    model_hosts = (auth.API_HOST,)
    key_variables = ("ANTHROPIC_API_KEY",)
    dialect = ClaudeDialect()
    reports_cost = True
    enforces_budget = True
    long_lived = True
    client_variables = ("CLAUDE_PROJECT_DIR", "CLAUDE_PLUGIN_ROOT", "CLAUDE_PLUGIN_DATA", "CLAUDE_CONFIG_DIR")
    home_variables = ("HOME", "CLAUDE_CONFIG_DIR")
    repository_config = config.REPOSITORY_CONFIG
    session_files = (
        ".claude/projects/*/*.jsonl",
        ".claude/projects/*/*/subagents/**/*.jsonl",
        ".claude/projects/*/*/subagents/**/*.jsonl.record",
    )
    memory_files = (".claude/projects/*/memory/**/[!.]*",)  # Dot files are the client's internal markers.

    def validate_arm(self, arm: Arm) -> list[ConfigError]:
        errors = super().validate_arm(arm)
        env = {name: os.environ.get(name) for name in arm.pass_env} | expand_placeholders(arm.env, {}, os.environ)
        if arm.permissions == "bypass" and os.geteuid() == 0 and env.get("IS_SANDBOX") != "1":
            errors.append(
                ConfigError("permissions", 'Claude Code refuses "bypass" as root. Run as another user, or use `allow`.')
            )
        if any(argument.partition("=")[0] == "--settings" for argument in arm.args):
            message = "--settings would replace the file with the run's hooks, login and isolation. Use `settings`."
            errors.append(ConfigError("args", message))
        return errors

    def list_transcript_patterns(self, arm: Arm) -> tuple[str, ...]:
        return (*self.session_files, ".claude/projects/*/*/tool-results/*", ".claude/history.jsonl", ".claude/debug/*")

    def find_bundled_executable(self) -> Path | None:
        return find_package_file("claude_agent_sdk", "_bundled/claude")

    def disable_tools(self, arm: Arm, executable: str, directory: Path) -> Arm:
        return msgspec.structs.replace(arm, args=[*arm.args, "--tools", ""])

    def find_credentials(self, arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
        return auth.find_credentials(arm, environ)

    def create_rehearsal_credentials(self, arm: Arm, key: str) -> Credentials:
        return auth.add_arm_gateway(super().create_rehearsal_credentials(arm, key), arm)

    def configure_home(self, context: RunContext) -> None:
        (context.home / ".claude").mkdir()
        auth.set_auth_variables(context)
        context.env.setdefault("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
        context.env.update(DISABLE_AUTOUPDATER="1", CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS="1")
        if not context.arm.native_memory:
            context.env["CLAUDE_CODE_DISABLE_AUTO_MEMORY"] = "1"

    def instrument_config(self, context: RunContext, instrumenter: Instrumenter) -> None:
        config.instrument_config(context, instrumenter)

    def build_command(self, context: RunContext, turn: Turn) -> ClientCommand:
        argv = [context.executable, *context.args, *_STREAM_ARGS]
        if context.arm.model:
            argv += ["--model", context.arm.model]
        if turn.session_id:
            argv += ["--resume", turn.session_id]
        if turn.remaining_budget_usd is not None:
            argv += ["--max-budget-usd", f"{turn.remaining_budget_usd:.6f}"]
        return ClientCommand(argv=[*argv, *context.arm.args], stdin=self.encode_prompt(turn.prompt))

    def encode_prompt(self, prompt: str) -> bytes:
        return msgspec.json.encode({"type": "user", "message": {"role": "user", "content": prompt}}) + b"\n"

    def create_turn_end_detector(self) -> Callable[[bytes], bool]:
        return _TurnEndDetector()

    def create_pending_work_detector(self) -> Callable[[bytes], bool]:
        return _PendingWorkDetector()

    def detect_fatal_error(self, line: bytes) -> str | None:
        if not self.is_retry_line(line):
            return None
        event = _decode_event(line)
        if event.error_status == 401 and event.attempt >= _MAX_AUTH_ATTEMPTS:
            return "the provider rejected the credentials (HTTP 401)"
        return None

    def is_retry_line(self, line: bytes) -> bool:
        return b'"api_retry"' in line and _decode_event(line).subtype == "api_retry"


DRIVER = ClaudeDriver()


class _BackgroundTask(msgspec.Struct):
    task_type: str = ""


class _StreamEvent(msgspec.Struct):
    """The fields of a stdout line that the driver uses."""

    type: str = ""
    subtype: str = ""
    state: str = ""
    tasks: list[_BackgroundTask] = []
    error_status: int | None = None
    attempt: int = 0


class _TurnEndDetector:
    """Detects the line after which the client waits for the next prompt.

    A `result` event does not end a turn: the report of a background subagent causes another one, even if the report
    arrived before the first. The turn ends when the session state is `idle`. For a client version that does not
    report its state, it ends at the `result`.
    """

    def __init__(self) -> None:
        self._reports_state = False
        self._has_result = False
        self._subagent_count = 0

    def __call__(self, line: bytes) -> bool:
        if b'"result"' not in line and b'_changed"' not in line:
            return False
        event = _decode_event(line)
        self._has_result |= event.type == "result"
        self._reports_state |= event.subtype == "session_state_changed"
        if event.subtype == "background_tasks_changed":
            # Only subagents count: a background shell command, such as a server, may never exit.
            self._subagent_count = sum(task.task_type == "local_agent" for task in event.tasks)
        is_idle = event.state == "idle" if self._reports_state else event.type == "result"
        if is_idle and self._has_result and not self._subagent_count:
            self._has_result = False
            return True
        return False


class _PendingWorkDetector:
    """Detects that a background task is running, or the model is replying to its report."""

    def __init__(self) -> None:
        self._has_tasks = self._is_replying = False

    def __call__(self, line: bytes) -> bool:
        if b'"result"' in line or b'"system"' in line:
            event = _decode_event(line)
            if event.subtype == "background_tasks_changed":
                self._has_tasks = bool(event.tasks)
            elif event.subtype == "init" or event.type == "result":
                self._is_replying = event.subtype == "init"
        return self._has_tasks or self._is_replying


def _decode_event(line: bytes) -> _StreamEvent:
    """Return the event in `line`, or an empty event if `line` is malformed."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return msgspec.json.decode(line, type=_StreamEvent)
    return _StreamEvent()
