"""The driver of Antigravity's CLI in print mode. Based on its changelog and public captures; never run against it."""

import json
import math
import os
import shlex
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from tracebench.clients.agy.host_profile import HostProfile
from tracebench.drivers.base import OPTIONAL_ARM_KEYS, ClientCommand, Driver, Turn, create_line_matcher
from tracebench.drivers.config import Table, encode_config, merge_configs, read_config, require_table
from tracebench.drivers.context import RunContext
from tracebench.drivers.instrumentation import Instrumenter, add_servers, extend_config, list_declared_servers
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm

_KEY_VARIABLE = "GEMINI_API_KEY"
_KEYRING_VARIABLES = ("DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR")

# These paths are relative to ~/.gemini.
_SETTINGS_FILE = "antigravity-cli/settings.json"
_HOOK_FILE = "config/hooks.json"
_HOOK_METADATA_KEYS = ("$schema", "description")  # A portable plugin has these beside its group "hooks".
_SERVER_FILE = "config/mcp_config.json"
_PLUGIN_DIRECTORIES = ("config/plugins", "antigravity-cli/plugins")
_INSTRUCTION_PATHS = ("GEMINI.md", "AGENTS.md", "config/GEMINI.md", "config/AGENTS.md", "config/rules")
_SKILL_DIRECTORIES = ("config/skills", "antigravity-cli/skills")
_PROFILE_PATHS = (
    _SETTINGS_FILE, _HOOK_FILE, _SERVER_FILE, *_PLUGIN_DIRECTORIES, *_INSTRUCTION_PATHS, *_SKILL_DIRECTORIES,
)  # fmt: skip

# Some versions report the expiry of `--print-timeout` as success, so the harness's timeout must expire first.
_TIMEOUT_MARGIN_SECONDS = 60


class AgyDriver(Driver):
    name = "agy"
    executable_names = ("agy",)
    install_hint = "Install the Antigravity CLI, or name it in `executable`."
    login_hint = f"Set {_KEY_VARIABLE}, or sign in with `agy` and put `host_profile = true` in the bench."
    supported_keys = frozenset(OPTIONAL_ARM_KEYS) - {"plugins", "native_memory", "command"}
    repository_config = (".agents/hooks.json", ".agents/mcp_config.json")
    session_files = (".gemini/antigravity-cli/brain/*/.system_generated/logs/transcript_full.jsonl",)

    def find_credentials(self, arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
        if arm.host_profile:
            return Credentials(kind="host-profile")
        key = environ.get(_KEY_VARIABLE)
        return Credentials(kind="api-key", env={_KEY_VARIABLE: key}) if key else None

    def acquire_host_resources(self, context: RunContext) -> AbstractContextManager[object]:
        return _create_host_profile().acquire_lock() if context.arm.host_profile else nullcontext()

    def recover_host_resources(self) -> None:
        _create_host_profile().recover_originals()

    def instrument_config(self, context: RunContext, instrumenter: Instrumenter) -> None:
        gemini_home = context.home / ".gemini"
        project_directory = context.cwd / ".agents"
        extend_config(instrumenter, gemini_home / _HOOK_FILE, context.hooks)
        add_servers(instrumenter, gemini_home / _SERVER_FILE, context.servers)
        plugin_parents = [*(gemini_home / name for name in _PLUGIN_DIRECTORIES), project_directory / "plugins"]
        plugin_roots = [root for parent in plugin_parents for root in sorted(parent.glob("*/"))]
        instrumenter.wiring.plugins += [root.name for root in plugin_roots]
        for directory in (*plugin_roots, gemini_home / "config", project_directory):
            _instrument_hook_file(directory / "hooks.json", context, instrumenter)
            _instrument_server_file(directory / "mcp_config.json", context, instrumenter)
        instrumenter.install_skills(context.arm.skills, gemini_home / "config/skills")
        instrumenter.install_skills((), project_directory / "skills")

        rules = [f"command({command})" for command in context.allowed_commands]
        rules += [f"mcp({name}/*)" for name in list_declared_servers(instrumenter)]
        settings: Table = {"permissions": {"allow": rules}, "trustedWorkspaces": [str(context.workspace)]}
        if not context.arm.host_profile:
            settings["modelProvider"] = "gemini"  # Without this setting the client ignores the API key.
        extend_config(instrumenter, gemini_home / _SETTINGS_FILE, merge_configs(settings, context.settings))
        if context.arm.host_profile:
            _create_host_profile().install_files(gemini_home, _PROFILE_PATHS)

    def build_command(self, context: RunContext, turn: Turn) -> ClientCommand:
        argv = [context.executable, "-p", turn.prompt, "--output-format", "stream-json", "--add-dir", str(context.cwd)]
        argv += ["--print-timeout", f"{math.ceil(turn.remaining_seconds) + _TIMEOUT_MARGIN_SECONDS}s"]
        if context.arm.permissions == "safe":
            argv += ["--mode", "accept-edits"]
        else:
            argv.append("--dangerously-skip-permissions")
        if context.arm.model:
            argv += ["--model", context.arm.model]
        if turn.session_id:
            argv += ["--conversation", turn.session_id]
        if context.arm.host_profile:
            # Only the client gets the user's HOME. The arm's commands, hooks and servers keep the run's.
            argv = ["env", *_list_host_variables(), *argv]
        return ClientCommand(argv=[*argv, *context.arm.args])

    def create_turn_end_detector(self) -> Callable[[bytes], bool]:
        return create_line_matcher("result", key="event")


DRIVER = AgyDriver()


def _create_host_profile() -> HostProfile:
    return HostProfile(Path.home() / ".gemini")


def _list_host_variables() -> list[str]:
    """Return `NAME=value` for the user's HOME and for the variables that locate a Linux keyring."""
    keyring_assignments = [f"{name}={os.environ[name]}" for name in _KEYRING_VARIABLES if name in os.environ]
    return [f"HOME={Path.home()}", *keyring_assignments]


def _instrument_hook_file(path: Path, context: RunContext, instrumenter: Instrumenter) -> None:
    """Instrument `path`, which is `{GROUP: {EVENT: [ENTRY]}}`. A group with `"enabled": false` is left unchanged."""
    config = read_config(path)
    instrumented = dict(config)
    inherited = {}
    with suppress(ValueError):
        inherited = json.loads(instrumenter.get_preinstall_content(path))
    for name, group in config.items():
        if name in _HOOK_METADATA_KEYS and isinstance(group, str):
            continue
        events = dict(require_table(group, f"{path}: {name}"))
        if events.pop("enabled", True):
            instrumented[name] = instrumenter.instrument_hooks(events, inherited.get(name))
    if instrumented == config:
        return
    if context.arm.host_profile:
        instrumented = _set_home_in_commands(instrumented, context.home)
    instrumenter.replace_file(path, encode_config(instrumented))


def _set_home_in_commands(value: Any, home: Path) -> Any:
    """Return the JSON `value` with each `command` in it prefixed by an assignment of `home` to HOME."""
    match value:
        case {"command": str(command)}:
            return value | {"command": f"export HOME={shlex.quote(str(home))}; {command}"}
        case dict():
            return {key: _set_home_in_commands(item, home) for key, item in value.items()}
        case list():
            return [_set_home_in_commands(item, home) for item in value]
    return value


def _instrument_server_file(path: Path, context: RunContext, instrumenter: Instrumenter) -> None:
    """Instrument the servers in `path`, and rename `url` to the client's `serverUrl`."""
    instrumenter.instrument_file(path, hooks=None)
    config = read_config(path)
    for server in config.get("mcpServers", {}).values():
        if "url" in server:
            server["serverUrl"] = server.pop("url")
        if "command" in server and context.arm.host_profile:
            server["env"] = {"HOME": str(context.home)} | server.get("env", {})
    if config != read_config(path):
        instrumenter.replace_file(path, encode_config(config))
