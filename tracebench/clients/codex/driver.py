"""The Codex CLI driver: `codex exec` for the first turn, and `codex exec resume` for each later one."""

import json
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from tracebench import __version__
from tracebench.clients.codex import auth
from tracebench.clients.codex.config import (
    convert_mcp_servers,
    disable_catalog_sync,
    encode_toml_config,
    install_plugins,
    instrument_plugins,
    instrument_toml_config,
    instrument_toml_file,
    read_toml_config,
    write_toml_config,
)
from tracebench.clients.codex.dialect import CodexDialect
from tracebench.clients.codex.no_tools import build_no_tool_settings
from tracebench.drivers.base import OPTIONAL_ARM_KEYS, ClientCommand, Driver, Turn, create_line_matcher
from tracebench.drivers.config import (
    Table,
    find_package_file,
    merge_configs,
    read_arm_config,
    require_table,
)
from tracebench.drivers.context import RunContext
from tracebench.drivers.instrumentation import Instrumenter, add_hooks
from tracebench.errors import ConfigError, TracebenchError
from tracebench.log.events import Event
from tracebench.log.records import Start
from tracebench.runtime.credentials import Credentials
from tracebench.runtime.recorder import EventRecorder
from tracebench.suite.bench import Arm
from tracebench.text import format_one_line

_ERROR_LINE_PREFIX = b'{"type":"error"'
_APP_SERVER_TIMEOUT_SECONDS = 60

# Offline, each of these features delays startup by seconds. Online, they make runs differ from each other.
_OFFLINE_SETTINGS: Table = {
    "check_for_update_on_startup": False,
    "analytics": {"enabled": False},
    "feedback": {"enabled": False},
    "features": {"statsig_gates": False},
}


class CodexDriver(Driver):
    name = "codex"
    executable_names = ("codex",)
    install_hint = "Install it with `npm install -g @openai/codex`, or install tracebench with its `codex` extra."
    login_hint = f"Run `codex login`, or set {auth.KEY_VARIABLE}, {auth.TOKEN_VARIABLE} or OPENAI_API_KEY."
    supported_keys = frozenset(OPTIONAL_ARM_KEYS) - {"command", "host_profile"}
    instruction_precedence = ("AGENTS.override.md", "AGENTS.md")
    model_hosts = auth.OPENAI_HOSTS
    dialect = CodexDialect()
    restricts_commands = False
    home_variables = ("HOME", "CODEX_HOME")
    client_variables = ("CODEX_HOME", "PLUGIN_ROOT", "PLUGIN_DATA", "CLAUDE_PLUGIN_ROOT", "CLAUDE_PLUGIN_DATA")
    repository_config = (".codex/hooks.json", ".codex/config.toml")
    session_files = (".codex/sessions/**/*.jsonl",)
    memory_files = (".codex/memories*/memory_summary.md", ".codex/memories*/MEMORY.md")

    def list_transcript_patterns(self, arm: Arm) -> tuple[str, ...]:
        if arm.native_memory:  # The client itself extracts its memories from earlier sessions, at its next start.
            return ()
        return (*self.session_files, ".codex/*.sqlite*", ".codex/history.jsonl", ".codex/session_index.jsonl")

    def find_bundled_executable(self) -> Path | None:
        return find_package_file("codex_cli_bin", "bin/codex")

    def disable_tools(self, arm: Arm, executable: str, directory: Path) -> Arm:
        settings = merge_configs(read_arm_config(arm, "settings"), build_no_tool_settings(executable, directory))
        return msgspec.structs.replace(arm, settings=settings)

    def find_credentials(self, arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
        return auth.find_credentials(arm, environ)

    def create_rehearsal_credentials(self, arm: Arm, key: str) -> Credentials:
        return auth.create_rehearsal_credentials(arm, key)

    def configure_home(self, context: RunContext) -> None:
        context.env["CODEX_HOME"] = str(context.home / ".codex")
        if context.model_endpoint.base_url:
            context.env[auth.KEY_VARIABLE] = context.model_endpoint.api_key
        if context.arm.native_memory:
            # The memory agent writes no session file. Its token usage appears only in this log, on stderr.
            context.env["RUST_LOG"] = f"{context.env.get('RUST_LOG', 'error')},codex_otel.trace_safe=info"
        config = merge_configs(_OFFLINE_SETTINGS, _build_provider_settings(context))
        write_toml_config(context.home / ".codex/config.toml", config)

    def instrument_config(self, context: RunContext, instrumenter: Instrumenter) -> None:
        codex_home = context.home / ".codex"
        config_file = codex_home / "config.toml"
        _require_profile(context.arm, codex_home)
        disable_catalog_sync(context)
        add_hooks(instrumenter, codex_home / "hooks.json", context.hooks)
        config = _build_user_config(context, read_toml_config(config_file))
        instrumenter.replace_file(config_file, encode_toml_config(config))
        # Tapping changes every hook's hash, so an installer's trust entries must be checked before it.
        outdated_keys = _find_outdated_trust(context) if config.get("hooks", {}).get("state") else set()

        instrument_plugins(context, instrumenter, config.get("plugins", {}))
        config = instrument_toml_config(config, {}, context, instrumenter)
        instrumenter.instrument_file(codex_home / "hooks.json", servers=None)
        for directory in context.project_directories:
            instrumenter.instrument_file(directory / ".codex/hooks.json", servers=None)
            instrument_toml_file(directory / ".codex/config.toml", context, instrumenter)
            instrumenter.install_skills((), directory / ".agents/skills")
        instrumenter.install_skills(context.arm.skills, context.home / ".agents/skills")
        instrumenter.install_skills((), codex_home / "skills")
        _write_rules(codex_home / "rules/tracebench.rules", context.allowed_commands)
        instrumenter.replace_file(config_file, encode_toml_config(config))

        if instrumenter.wiring.hooks:
            _trust_hooks(context, instrumenter, outdated_keys)

    def read_hook_table(self, path: Path) -> Table | None:
        if path.suffix != ".toml":
            return super().read_hook_table(path)
        hooks = require_table(read_toml_config(path).get("hooks", {}), "hooks")
        return hooks if hooks.keys() - {"state"} else None  # `state` holds trust, also of other files' hooks.

    def write_hook_table(self, path: Path, hooks: Table) -> None:
        if path.suffix == ".toml":
            write_toml_config(path, read_toml_config(path) | {"hooks": hooks})
        else:
            super().write_hook_table(path, hooks)

    def instrument_added_hooks(self, context: RunContext, instrumenter: Instrumenter, paths: list[Path]) -> None:
        for path in paths:
            if path.suffix == ".toml":
                config = read_toml_config(path)
                config |= instrument_toml_config({"hooks": config["hooks"]}, {}, context, instrumenter)
                instrumenter.replace_file(path, encode_toml_config(config))
            else:
                super().instrument_added_hooks(context, instrumenter, [path])
        _trust_hooks(context, instrumenter, set())

    def build_command(self, context: RunContext, turn: Turn) -> ClientCommand:
        argv = [context.executable, "exec", "--json"]
        if context.arm.model:
            argv += ["--model", context.arm.model]
        # Options precede `resume`, because that subcommand does not accept all of them.
        argv += context.arm.args
        if turn.session_id:
            argv += ["resume", turn.session_id]
        return ClientCommand(argv=[*argv, "-"], stdin=turn.prompt.encode())  # `-` reads the prompt from stdin.

    def create_turn_end_detector(self) -> Callable[[bytes], bool]:
        return create_line_matcher("turn.completed", "turn.failed")

    def is_retry_line(self, line: bytes) -> bool:
        return line.startswith(_ERROR_LINE_PREFIX) and b"Reconnecting" in line

    def detect_fatal_error(self, line: bytes) -> str | None:
        if line.startswith(_ERROR_LINE_PREFIX) and b"401 Unauthorized" in line:
            return "the provider rejected the credentials (HTTP 401)"
        return None


DRIVER = CodexDriver()


def _require_profile(arm: Arm, codex_home: Path) -> None:
    """Raise an error if `arm` selects a profile that `codex_home` lacks. Codex would use its default provider."""
    name = auth.parse_arm_args(arm).profile
    if name and not (codex_home / f"{name}.config.toml").exists():
        message = f"--profile {name} has no effect, as a run has a new home. Put its keys in `settings` instead."
        raise ConfigError("args", message)


def _build_user_config(context: RunContext, installed_config: Table) -> Table:
    """Return the untapped config.toml: `installed_config` with the arm's plugins, policy, settings and servers."""
    config = merge_configs(_OFFLINE_SETTINGS, installed_config)
    config = merge_configs(config, install_plugins(context))
    config = merge_configs(config, _build_policy(context, has_plugins=bool(config.get("plugins"))))
    config = merge_configs(config, context.settings)
    if context.model_endpoint.is_rehearsal:
        config = merge_configs(config, _build_provider_settings(context))
    if context.servers:
        config["mcp_servers"] = config.get("mcp_servers", {}) | convert_mcp_servers(context.servers)
    return config


def _build_provider_settings(context: RunContext) -> Table:
    """Return the settings that select the provider of the run's credentials, or the scripted model."""
    endpoint = context.model_endpoint
    if endpoint.base_url:
        return auth.build_provider_config(f"{endpoint.base_url}/v1")
    return endpoint.apply_replacements(endpoint.credentials.config)


def _build_policy(context: RunContext, *, has_plugins: bool) -> Table:
    """Return the approval, sandbox and feature settings for the arm's `permissions`."""
    policy: Table = {
        "approval_policy": "never",
        "sandbox_mode": "danger-full-access",
        "features": {
            "memories": context.arm.native_memory,
            "plugins": has_plugins,
            "apps": False,
            "unbounded_connection_retries": False,
        },
        # Codex silently ignores the configuration of an untrusted project.
        "projects": {str(context.workspace): {"trust_level": "trusted"}},
        "shell_environment_policy": {"exclude": [auth.KEY_VARIABLE, *context.model_endpoint.credentials.env]},
    }
    if context.arm.permissions == "safe":
        # /tmp contains the home directories and the work trees of other runs. This run's TMPDIR stays writable.
        sandbox: Table = {"exclude_slash_tmp": True}
        if context.cwd != context.workspace:
            sandbox["writable_roots"] = [str(context.workspace)]
        policy.update(sandbox_mode="workspace-write", sandbox_workspace_write=sandbox, web_search="disabled")
    return policy


def _write_rules(path: Path, allowed_commands: list[str]) -> None:
    """Write rules that run `allowed_commands` outside the sandbox, as `git commit` needs. All others run inside it."""
    patterns = (json.dumps(shlex.split(command), ensure_ascii=False) for command in allowed_commands)
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f'prefix_rule(pattern={pattern}, decision="allow")\n' for pattern in patterns), "utf-8")


def _trust_hooks(context: RunContext, instrumenter: Instrumenter, excluded_keys: set[str]) -> None:
    config_file = context.home / ".codex/config.toml"
    trust_table = {key: state for key, state in _build_trust_table(context).items() if key not in excluded_keys}
    config = merge_configs(read_toml_config(config_file), {"hooks": {"state": trust_table}})
    instrumenter.replace_file(config_file, encode_toml_config(config))


def _build_trust_table(context: RunContext) -> Table:
    """Return the `hooks.state` table that trusts every hook. Codex silently skips a hook whose hash is not trusted."""
    # A plugin's hook has a second hash, of the plugin's files.
    hash_keys = ("trusted_hash", "trusted_content_hash")
    return {
        hook["key"]: dict(zip(hash_keys, hook["currentHash"].split("/"), strict=False)) for hook in _list_hooks(context)
    }


def _find_outdated_trust(context: RunContext) -> set[str]:
    """Return the keys of the hooks that are trusted under another hash. Codex would skip them for real users too."""
    return {hook["key"] for hook in _list_hooks(context) if hook["trustStatus"] == "modified"}


def _list_hooks(context: RunContext) -> list[Table]:
    """Return Codex's description of each hook. Its hash algorithm is internal, so Codex itself must be queried."""
    result = _call_app_server(context, "hooks/list", {"cwds": [str(context.cwd)]})
    return [hook for entry in result["data"] for hook in entry["hooks"]]


def _call_app_server(context: RunContext, method: str, params: Table) -> Table:
    """Start `codex app-server`, send one JSON-RPC request for `method` with `params`, and return its result."""
    client_info = {"name": "tracebench", "version": __version__}
    messages = [
        {"id": "initialize", "method": "initialize", "params": {"clientInfo": client_info}},
        {"method": "initialized"},
        {"id": "request", "method": method, "params": params},
    ]
    responses: list[Table] = []
    last_line = b""

    def on_output(event: Event) -> None:
        nonlocal last_line
        last_line = event.data
        with suppress(ValueError):
            message = json.loads(event.data)
            if isinstance(message, dict) and message.get("id") == "request":
                responses.append(message)

    argv = [context.executable, "app-server"]
    deadline = time.monotonic() + _APP_SERVER_TIMEOUT_SECONDS
    # This exchange is not part of the run's log, so it has a recorder with no sink.
    with (
        context.launcher.create_child(EventRecorder()) as launcher,
        launcher.start_process(Start(role="preflight"), argv, context.cwd, context.env, on_output) as server,
    ):
        server.write_stdin("".join(json.dumps(message) + "\n" for message in messages).encode())
        while server.is_running and time.monotonic() < deadline:
            server.poll_pipes()
            if responses:  # Not sooner: at EOF the server exits without a response.
                server.write_stdin(b"", close=True)
    if responses and "result" in responses[0]:
        return dict(responses[0]["result"])
    cause = server.process.exit.error or format_one_line(last_line.decode(errors="replace"), 400)
    raise TracebenchError(f"`codex app-server` did not list its hooks: {cause}")
