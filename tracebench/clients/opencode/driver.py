"""The driver of `opencode run`."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from tracebench.clients.opencode import auth
from tracebench.clients.opencode.dialect import OpenCodeDialect
from tracebench.clients.opencode.parser import PARSER
from tracebench.drivers.base import ClientCommand, Driver, Turn
from tracebench.drivers.config import (
    Table,
    encode_config,
    merge_configs,
    read_arm_config,
    require_table,
    write_config,
)
from tracebench.drivers.context import RunContext
from tracebench.drivers.instrumentation import Instrumenter
from tracebench.errors import ConfigError
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm

_CONFIG_DIRECTORY = ".config/opencode"
_PROJECT_CONFIG_FILES = (*auth.CONFIG_NAMES, *(f".opencode/{name}" for name in auth.CONFIG_NAMES))
_SERVER_KEYS = ("url", "headers", "oauth", "cwd", "timeout", "enabled")
_SKILL_DIRECTORIES = (".opencode/skills", ".opencode/skill", ".claude/skills", ".agents/skills")
# Each of these downloads would delay startup and make runs differ from each other.
_DISABLED_DOWNLOADS = ("OPENCODE_DISABLE_AUTOUPDATE", "OPENCODE_DISABLE_MODELS_FETCH", "OPENCODE_DISABLE_LSP_DOWNLOAD")


class OpenCodeDriver(Driver):
    name = "opencode"
    executable_names = ("opencode",)
    install_hint = "Install it with `npm install -g opencode-ai`."
    login_hint = (
        "Set the API key of the model's provider, such as ANTHROPIC_API_KEY, or save one with `opencode auth login`. "
        "A subscription sign-in is not used."
    )
    supported_keys = frozenset({"model", "mcp", "skills", "settings", "require_calls"})
    instruction_precedence = ("AGENTS.md", "CLAUDE.md")
    model_hosts = tuple(host for _, host, _ in auth.PROVIDERS.values())
    key_variables = tuple(variable for variable, _, _ in auth.PROVIDERS.values())
    dialect = OpenCodeDialect()
    streams_output = False  # It prints nothing while a subagent works.
    home_variables = ("HOME", "OPENCODE_CONFIG_DIR", "OPENCODE_CONFIG_CONTENT")
    repository_config = _PROJECT_CONFIG_FILES

    def validate_arm(self, arm: Arm) -> list[ConfigError]:
        errors = super().validate_arm(arm)
        if arm.model and "/" not in arm.model:
            errors.append(ConfigError("model", f'expected PROVIDER/MODEL, such as "anthropic/{arm.model}"'))
        return errors

    def list_transcript_patterns(self, arm: Arm) -> tuple[str, ...]:
        return PARSER.unrecorded_session_files

    def disable_tools(self, arm: Arm, executable: str, directory: Path) -> Arm:
        denied = dict.fromkeys(("bash", "webfetch", "websearch"), "deny")  # Safe permissions set these by name.
        settings = read_arm_config(arm, "settings") | {"permission": {"*": "deny", **denied}}
        return msgspec.structs.replace(arm, settings=settings)

    def find_credentials(self, arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
        return auth.find_credentials(arm, environ)

    def create_rehearsal_credentials(self, arm: Arm, key: str) -> Credentials:
        credentials = super().create_rehearsal_credentials(arm, key)
        credentials.hosts += auth.list_base_urls(arm)
        return credentials

    def configure_home(self, context: RunContext) -> None:
        context.env |= dict.fromkeys(_DISABLED_DOWNLOADS, "1")

    def instrument_config(self, context: RunContext, instrumenter: Instrumenter) -> None:
        config_directory = context.home / _CONFIG_DIRECTORY
        paths = [config_directory / name for name in auth.CONFIG_NAMES]
        paths += [directory / name for directory in context.project_directories for name in _PROJECT_CONFIG_FILES]
        servers: Table = {}
        inherited_servers: Table = {}
        for path in filter(Path.is_file, paths):
            servers |= _read_servers(path, path.read_bytes())
            inherited_servers |= _read_servers(path, instrumenter.get_preinstall_content(path) or b"{}")
        servers |= _import_servers(context.settings.get("mcp", {})) | context.servers
        config = merge_configs(_build_policy(context), context.settings)
        endpoint = context.model_endpoint
        config = merge_configs(config, endpoint.apply_replacements(endpoint.credentials.config))
        tapped_servers = instrumenter.instrument_servers(servers, inherited_servers)
        config["mcp"] = {name: _export_server(server) for name, server in tapped_servers.items()}
        if base_url := endpoint.base_url:
            provider = auth.get_provider_name(context.arm)
            api_path = auth.PROVIDERS[provider][2] if provider in auth.PROVIDERS else "/v1"
            options = {"baseURL": base_url + api_path, "apiKey": endpoint.api_key}
            config = merge_configs(config, {"provider": {provider: {"options": options}}})
        # This layer overrides every file, so the taps need no rewrite of one.
        context.env["OPENCODE_CONFIG_CONTENT"] = encode_config(config).decode()

        instrumenter.install_skills(context.arm.skills, config_directory / "skills")
        for root in (context.home, *context.project_directories):
            for name in _SKILL_DIRECTORIES:
                instrumenter.install_skills((), root / name)
        _skip_unused_sdk_download(config_directory)

    def build_command(self, context: RunContext, turn: Turn) -> ClientCommand:
        # Without a title, a new session starts with a request for one. Only the log has the cause of most errors.
        argv = [
            context.executable,
            "run",
            "--format",
            "json",
            "--title",
            "tracebench",
            "--print-logs",
            "--log-level",
            "ERROR",
        ]
        if context.arm.permissions == "bypass":
            argv.append("--auto")
        if context.arm.model:
            argv += ["--model", context.arm.model]
        if turn.session_id:
            argv += ["--session", turn.session_id]
        # A prompt in `argv` would reach the model in quotes.
        return ClientCommand(argv=[*argv, *context.arm.args], stdin=turn.prompt.encode())


DRIVER = OpenCodeDriver()


def _build_policy(context: RunContext) -> Table:
    """Return the settings for the arm's `permissions`. Without `--auto`, OpenCode refuses what is set to "ask"."""
    policy: Table = {"share": "disabled", "experimental": {"continue_loop_on_deny": True}}
    if not context.arm.model:
        # The default could be OpenCode's own service.
        policy["enabled_providers"] = [auth.get_provider_name(context.arm)]
    if context.arm.permissions == "safe":
        # "deny" would remove the tool from the request.
        commands = {"*": "ask"} | {f"{command} *": "allow" for command in context.allowed_commands}
        policy["permission"] = {"bash": commands, "webfetch": "ask", "websearch": "ask"}
    return policy


def _read_servers(path: Path, content: bytes) -> Table:
    """Return the MCP servers in `content`, that of the configuration file `path`, as an `mcpServers` table."""
    return _import_servers(auth.decode_config(path, content).get("mcp", {}))


def _import_servers(servers: Table) -> Table:
    imported = {}
    for name, server in require_table(servers, "mcp").items():
        server = {key: value for key, value in require_table(server, f"mcp.{name}").items() if key != "type"}
        if isinstance(command := server.get("command"), list) and command:
            server |= {"command": command[0], "args": command[1:], "env": server.get("environment", {})}
        imported[name] = server
    return imported


def _export_server(server: Table) -> Table:
    exported = {key: value for key, value in server.items() if key in _SERVER_KEYS}
    if server.get("disabled") is True:
        exported["enabled"] = False
    if "command" in server:
        command = [server["command"], *server.get("args", [])]
        return exported | {"type": "local", "command": command, "environment": server.get("env", {})}
    return exported | {"type": "remote"} if "url" in server else exported


def _skip_unused_sdk_download(config_directory: Path) -> None:
    """Mark OpenCode's plugin SDK as installed, unless code in `config_directory` may import it."""
    if not any(config_directory.glob("*/*.[jt]s")) and not (config_directory / "package.json").exists():
        write_config(
            config_directory / "package-lock.json", {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
        )
        (config_directory / "node_modules").mkdir(exist_ok=True)
