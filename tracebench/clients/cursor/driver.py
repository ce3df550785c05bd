"""The driver of Cursor's agent in print mode. Based on its documentation and public captures; never run against it."""

from collections.abc import Callable, Mapping

from tracebench.drivers.base import OPTIONAL_ARM_KEYS, ClientCommand, Driver, Turn, create_line_matcher
from tracebench.drivers.config import Table, encode_config, merge_configs, read_config
from tracebench.drivers.context import RunContext
from tracebench.drivers.instrumentation import (
    Instrumenter,
    add_hooks,
    add_servers,
    extend_config,
    list_declared_servers,
)
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm

_KEY_VARIABLE = "CURSOR_API_KEY"
_REQUIRED_SETTINGS: Table = {"version": 1, "editor": {"vimMode": False}, "permissions": {"allow": [], "deny": []}}

_CURSOR_HOOK_FILE = ".cursor/hooks.json"
# Cursor also runs the hooks in Claude Code's settings files.
_HOOK_FILES = (_CURSOR_HOOK_FILE, ".claude/settings.json", ".claude/settings.local.json")
_SERVER_FILE = ".cursor/mcp.json"


class CursorDriver(Driver):
    name = "cursor"
    executable_names = ("cursor-agent",)  # `cursor` is the editor, and `agent` is ambiguous.
    install_hint = "Install the Cursor CLI, or name it in `executable`."
    login_hint = f"Set {_KEY_VARIABLE} to a key from Cursor's dashboard."
    supported_keys = frozenset(OPTIONAL_ARM_KEYS) - {"plugins", "native_memory", "command", "host_profile"}
    home_variables = ("HOME", "CURSOR_CONFIG_DIR", "CURSOR_DATA_DIR")
    client_variables = ("CURSOR_PROJECT_DIR", "workspaceFolder", "userHome")
    repository_config = (*_HOOK_FILES, _SERVER_FILE)
    session_files = (".cursor/projects/*/agent-transcripts/**/*.jsonl",)

    def find_credentials(self, arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
        key = environ.get(_KEY_VARIABLE)
        return Credentials(kind="api-key", env={_KEY_VARIABLE: key}) if key else None

    def configure_home(self, context: RunContext) -> None:
        context.env["CURSOR_CONFIG_DIR"] = str(context.home / ".cursor")

    def instrument_config(self, context: RunContext, instrumenter: Instrumenter) -> None:
        if context.hooks:
            extend_config(instrumenter, context.home / _CURSOR_HOOK_FILE, {"version": 1})
            add_hooks(instrumenter, context.home / _CURSOR_HOOK_FILE, context.hooks)
        add_servers(instrumenter, context.home / _SERVER_FILE, context.servers)
        for root in (context.home, context.cwd):
            for name in _HOOK_FILES:
                instrumenter.instrument_file(root / name, servers=None)
            instrumenter.instrument_file(root / _SERVER_FILE, hooks=None)
        instrumenter.install_skills(context.arm.skills, context.home / ".cursor/skills")
        instrumenter.install_skills((), context.cwd / ".cursor/skills")

        rules = [_format_shell_rule(command) for command in context.allowed_commands]
        rules += [f"Mcp({name}:*)" for name in list_declared_servers(instrumenter)]
        config_file = context.home / ".cursor/cli-config.json"
        config = _REQUIRED_SETTINGS
        for layer in (read_config(config_file), context.settings, {"permissions": {"allow": rules}}):
            config = merge_configs(config, layer)
        instrumenter.replace_file(config_file, encode_config(config))

    def build_command(self, context: RunContext, turn: Turn) -> ClientCommand:
        argv = [context.executable, "-p", "--output-format", "stream-json", "--trust", "--approve-mcps"]
        argv += ["--workspace", str(context.cwd)]
        if context.arm.permissions == "bypass":
            argv.append("--force")
        if context.arm.model:
            argv += ["--model", context.arm.model]
        if turn.session_id:
            argv += ["--resume", turn.session_id]
        return ClientCommand(argv=[*argv, *context.arm.args, "--", turn.prompt])

    def create_turn_end_detector(self) -> Callable[[bytes], bool]:
        return create_line_matcher("result")


DRIVER = CursorDriver()


def _format_shell_rule(command: str) -> str:
    """Return the permission rule that allows commands with the prefix `command`."""
    program, _, arguments = command.strip().partition(" ")
    return f"Shell({program}:{arguments}*)" if arguments else f"Shell({program})"
