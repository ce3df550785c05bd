"""The Gemini CLI driver: one process per turn, with `--resume` after the first."""

import glob
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import tomli_w

from tracebench.clients.gemini import auth
from tracebench.clients.gemini.dialect import GeminiDialect
from tracebench.drivers.base import OPTIONAL_ARM_KEYS, ClientCommand, Driver, Turn, create_line_matcher
from tracebench.drivers.config import Table, encode_config, read_arm_config, read_config, write_config
from tracebench.drivers.context import RunContext
from tracebench.drivers.instrumentation import (
    Instrumenter,
    add_hooks,
    add_servers,
    copy_plugin,
    extend_config,
    list_declared_servers,
)
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm

_HOOK_TIMEOUT_UNIT_SECONDS = 0.001
_DEFAULT_HOOK_TIMEOUT_SECONDS = 60

_OFFLINE_SETTINGS: Table = {
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
}


class GeminiDriver(Driver):
    name = "gemini"
    executable_names = ("gemini",)
    install_hint = "Install it with `npm install -g @google/gemini-cli`."
    login_hint = f"Set {auth.KEY_VARIABLE}, or sign in with `gemini`."
    supported_keys = frozenset(OPTIONAL_ARM_KEYS) - {"command", "host_profile"}
    instruction_file = "GEMINI.md"
    model_hosts = (auth.API_HOST,)
    key_variables = (auth.KEY_VARIABLE,)
    dialect = GeminiDialect()
    home_variables = ("HOME", "GEMINI_CLI_HOME")
    client_variables = ("extensionPath", "workspacePath", "GEMINI_PROJECT_DIR", "GEMINI_CWD", "GEMINI_SESSION_ID")
    repository_config = (".gemini/settings.json",)
    session_files = (".gemini/tmp/*/chats/**/*.jsonl",)
    memory_files = (".gemini/tmp/*/memory/**/*.md", ".gemini/GEMINI.md")

    def list_transcript_patterns(self, arm: Arm) -> tuple[str, ...]:
        return (*self.session_files, ".gemini/tmp/*/tool-outputs/**/*", ".gemini/tmp/*/logs.json")

    def disable_tools(self, arm: Arm, executable: str, directory: Path) -> Arm:
        # Without any tool the client sends an empty `functionDeclarations`, for which the API returns status 400.
        tools = {"core": ["list_directory"]}
        return msgspec.structs.replace(arm, settings=read_arm_config(arm, "settings") | {"tools": tools})

    def find_credentials(self, arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
        return auth.find_credentials(arm, environ)

    def configure_home(self, context: RunContext) -> None:
        # `--skip-trust` takes effect after the project's settings are read. A relaunch only starts node twice.
        context.env.update(GEMINI_CLI_TRUST_WORKSPACE="true", GEMINI_CLI_NO_RELAUNCH="true")
        endpoint = context.model_endpoint
        if endpoint.base_url:
            context.env.update({auth.KEY_VARIABLE: endpoint.api_key, auth.GATEWAY_VARIABLE: endpoint.base_url})
        write_config(context.home / ".gemini/settings.json", _OFFLINE_SETTINGS | _build_auth_settings(context))
        _write_boundary_env_file(context)

    def instrument_config(self, context: RunContext, instrumenter: Instrumenter) -> None:
        gemini_home = context.home / ".gemini"
        user_file = gemini_home / "settings.json"
        project_file = context.cwd / ".gemini/settings.json"
        for layer in (_OFFLINE_SETTINGS, context.settings, _build_auth_settings(context), _prepare_memory(context)):
            extend_config(instrumenter, user_file, layer)
        if proxy_variables := list(context.model_endpoint.proxy_environ):
            # The client withholds from MCP servers every variable whose name contains CERT.
            redaction = {"environmentVariableRedaction": {"allowed": proxy_variables}}
            extend_config(instrumenter, user_file, {"security": redaction})
        add_hooks(instrumenter, user_file, context.hooks)
        add_servers(instrumenter, user_file, context.servers)

        # Instrument in rising precedence, because a later server replaces an earlier one of the same name.
        extension_hook_files = _instrument_extensions(context, instrumenter)
        for path in (user_file, project_file):
            instrumenter.instrument_file(path, timeout_unit=_HOOK_TIMEOUT_UNIT_SECONDS)
        if disabled_commands := _find_disabled_commands([*extension_hook_files, user_file, project_file]):
            extend_config(instrumenter, user_file, {"hooksConfig": {"disabled": disabled_commands}})
        for hook in instrumenter.wiring.hooks:
            hook.timeout_seconds = hook.timeout_seconds or _DEFAULT_HOOK_TIMEOUT_SECONDS

        instrumenter.install_skills(context.arm.skills, gemini_home / "skills")
        for directory in (context.home / ".agents", context.cwd / ".agents", context.cwd / ".gemini"):
            instrumenter.install_skills((), directory / "skills")
        if context.arm.permissions == "safe":
            policy = tomli_w.dumps({"rule": _build_safe_rules(context, instrumenter)})
            instrumenter.replace_file(gemini_home / "policies/tracebench.toml", policy.encode())
        _write_boundary_env_file(context)

    def instrument_added_hooks(self, context: RunContext, instrumenter: Instrumenter, paths: list[Path]) -> None:
        for path in paths:
            instrumenter.instrument_file(path, servers=None, timeout_unit=_HOOK_TIMEOUT_UNIT_SECONDS)

    def build_command(self, context: RunContext, turn: Turn) -> ClientCommand:
        approval_mode = "auto_edit" if context.arm.permissions == "safe" else "yolo"
        argv = [context.executable, "--output-format", "stream-json", "--approval-mode", approval_mode]
        if context.arm.model:
            argv += ["--model", context.arm.model]
        if turn.session_id:
            _preserve_prompts(context, turn.session_id)
            argv += ["--resume", turn.session_id]
        return ClientCommand(argv=[*argv, *context.arm.args], stdin=turn.prompt.encode())

    def create_turn_end_detector(self) -> Callable[[bytes], bool]:
        return create_line_matcher("result")

    def is_retry_line(self, line: bytes) -> bool:
        return line.startswith(b"Attempt ") and b"Retrying" in line


DRIVER = GeminiDriver()


def _build_auth_settings(context: RunContext) -> Table:
    return context.model_endpoint.credentials.config or auth.build_auth_config()


def _preserve_prompts(context: RunContext, session_id: str) -> None:
    """Keep `--resume` from dropping each earlier prompt of `session_id` that a `SessionStart` hook added context to.

    The client discards a message that starts with that context, unless it has a `thought` key. False is the API's
    default, so the model receives the same message.
    """
    for path in context.home.resolve().glob(f".gemini/tmp/*/chats/*{glob.escape(session_id[:8])}.jsonl"):
        if path.resolve() == path:  # The agent may have replaced it with a link to a file outside the run.
            part_start = b'"text":"<hook_context>'
            path.write_bytes(path.read_bytes().replace(b"[{" + part_start, b'[{"thought":false,' + part_start))


def _write_boundary_env_file(context: RunContext) -> None:
    """Copy the run home's `.env`, or an empty file, to the parent of the work tree.

    Gemini loads the first `.env` in the work tree's ancestors, else the home's. The copy ends that search in the run.
    """
    home_env_file = next(filter(Path.is_file, (context.home / ".gemini/.env", context.home / ".env")), None)
    boundary_file = context.workspace.parent / ".gemini/.env"
    boundary_file.parent.mkdir(exist_ok=True)
    boundary_file.write_bytes(home_env_file.read_bytes() if home_env_file else b"")


def _prepare_memory(context: RunContext) -> Table:
    """Create the native memory directory, and return the settings that let the model edit it under safe permissions."""
    if not context.arm.native_memory or context.arm.permissions != "safe":
        return {}
    project_name = re.sub(r"[^a-z0-9]+", "-", context.cwd.name.lower()).strip("-") or "project"
    memory_directory = context.home / ".gemini/tmp" / project_name / "memory"
    memory_directory.mkdir(parents=True, exist_ok=True)
    return {"context": {"includeDirectories": [str(memory_directory)]}}


def _instrument_extensions(context: RunContext, instrumenter: Instrumenter) -> list[Path]:
    """Install the arm's `plugins` as extensions and instrument every extension. Return their hook files."""
    extensions_directory = context.home / ".gemini/extensions"
    for source in map(Path, context.arm.plugins):
        copy_plugin(source, extensions_directory / source.name)
    hook_files = []
    for root in sorted(extensions_directory.glob("*/")):
        _replace_link_with_copy(root, context)
        manifest_file = root / "gemini-extension.json"
        hook_file = root / "hooks/hooks.json"
        manifest = read_config(manifest_file)
        hook_config = read_config(hook_file)
        if not manifest:
            continue
        env = {"extensionPath": str(root), "workspacePath": str(context.cwd)}
        instrumenter.wiring.plugins.append(manifest.get("name", root.name))
        instrumenter.filter_plugin_text(root)
        instrumenter.install_skills((), root / "skills")
        manifest["mcpServers"] = instrumenter.instrument_servers(manifest.get("mcpServers", {}), env=env)
        instrumenter.replace_file(manifest_file, encode_config(manifest))
        if hook_config:
            hook_config["hooks"] = instrumenter.instrument_hooks(
                hook_config.get("hooks", {}), timeout_unit=_HOOK_TIMEOUT_UNIT_SECONDS, owner=f"{root.name}:", env=env
            )
            instrumenter.replace_file(hook_file, encode_config(hook_config))
            hook_files.append(hook_file)
    return hook_files


def _replace_link_with_copy(root: Path, context: RunContext) -> None:
    """Replace a linked extension at `root` with a copy, so that instrumentation never modifies its source files."""
    metadata_file = root / ".gemini-extension-install.json"
    metadata = read_config(metadata_file)
    source = context.launcher.get_host_path(metadata["source"] if metadata.get("type") == "link" else root.resolve())
    if root.is_symlink():
        root.unlink()
    if source != root:
        copy_plugin(source, root)
        metadata_file.unlink(missing_ok=True)


def _find_disabled_commands(hook_files: list[Path]) -> list[str]:
    """Return the tapped command of each hook that `hook_files` disable by its original command, as unnamed ones are."""
    configs = [read_config(path) for path in hook_files]
    disabled_suffixes = tuple(
        f" -c {shlex.quote(command)}"
        for config in configs
        for command in config.get("hooksConfig", {}).get("disabled", ())
    )
    entries = (entry for config in configs for entries in config.get("hooks", {}).values() for entry in entries)
    commands = (handler.get("command", "") for entry in entries for handler in entry.get("hooks", ()))
    return [command for command in commands if command.endswith(disabled_suffixes)]


def _build_safe_rules(context: RunContext, instrumenter: Instrumenter) -> list[Table]:
    """Return the policy rules for safe permissions. The `auto_edit` mode already allows reads and work tree edits."""
    allow: Table = {"decision": "allow", "priority": 100}
    deny: Table = {"decision": "deny", "priority": 100}
    rules = [deny | {"toolName": ["web_fetch", "google_web_search"]}, allow | {"toolName": "activate_skill"}]
    for name in list_declared_servers(instrumenter):
        rules.append(allow | {"toolName": "*", "mcpName": name})
    if context.allowed_commands:
        rules.append(allow | {"toolName": "run_shell_command", "commandPrefix": context.allowed_commands})
    return rules
