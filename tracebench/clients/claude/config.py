"""Instrumentation of all that Claude Code loads: settings, MCP servers, plugins and skills."""

import os
import re
from functools import partial
from pathlib import Path

from tracebench.clients.claude.auth import build_endpoint_settings
from tracebench.drivers.config import Table, encode_config, merge_configs, read_config, read_config_or_empty
from tracebench.drivers.context import RunContext
from tracebench.drivers.instrumentation import (
    Instrumenter,
    copy_plugin,
    extend_config,
    instrument_plugin,
    list_declared_servers,
)
from tracebench.log.records import InstrumentedHook

_PROJECT_SETTINGS = ".claude/settings.json"
_LOCAL_SETTINGS = ".claude/settings.local.json"
REPOSITORY_CONFIG = (_PROJECT_SETTINGS, _LOCAL_SETTINGS, ".mcp.json")

_INSTRUCTION_FILES = ("CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", ".claude/CLAUDE.md", ".claude/rules/**")
_PLUGIN_MANIFEST = ".claude-plugin/plugin.json"
_MARKETPLACE_MANIFEST = ".claude-plugin/marketplace.json"
_SERVER_TIMEOUT_MS = "30000"
_FRONT_MATTER_HOOKS = re.compile(r"\A---\n(?:(?!---).*\n)*?hooks:.*\n((?:[ \t].*\n|\n)+)")
_FRONT_MATTER_EVENT = re.compile(r"^\s+([A-Z]\w+):", re.MULTILINE)


def instrument_config(context: RunContext, instrumenter: Instrumenter) -> None:
    """Instrument every configuration file, write the arm's, and add the options that load them to `context.args`."""
    config_directory = context.home / ".claude"
    user_settings_file = config_directory / "settings.json"
    instrumenter.client_env["CLAUDE_PROJECT_DIR"] = str(context.cwd)
    settings_files = [user_settings_file, context.cwd / _PROJECT_SETTINGS, context.workspace / _LOCAL_SETTINGS]
    if context.cwd != context.workspace:
        settings_files.append(context.cwd / _LOCAL_SETTINGS)
    for path in settings_files:
        instrumenter.instrument_file(path, servers=None)
    _instrument_state_file(context, instrumenter)
    for directory in context.project_directories:
        instrumenter.instrument_file(directory / ".mcp.json", hooks=None)

    arm_settings = merge_configs(context.settings, {"hooks": context.hooks.get("hooks", context.hooks)})
    arm_settings.pop("apiKeyHelper", None)  # The harness has already run the helper, in order to mask its key.
    arm_settings["hooks"] = instrumenter.instrument_hooks(arm_settings["hooks"])
    enabled_plugins = _list_enabled_plugins([*map(read_config, settings_files), arm_settings])
    arm_settings = merge_configs(arm_settings, _instrument_installed_plugins(context, instrumenter, enabled_plugins))
    _instrument_arm_plugins(context, instrumenter)

    instrumenter.install_skills(context.arm.skills, config_directory / "skills")
    _register_front_matter_hooks(config_directory, instrumenter)
    for directory in context.project_directories:
        instrumenter.install_skills((), directory / ".claude/skills")
        _register_front_matter_hooks(directory / ".claude", instrumenter)

    # The client discards a settings file that has one invalid value, so the isolation settings go into two files.
    isolation_settings = merge_configs(_build_isolation_settings(context), build_endpoint_settings(context))
    extend_config(instrumenter, user_settings_file, isolation_settings)
    arm_settings_file = context.driver_directory / "settings.json"
    mcp_file = context.driver_directory / "mcp.json"
    instrumenter.replace_file(arm_settings_file, encode_config(merge_configs(arm_settings, isolation_settings)))
    instrumenter.replace_file(mcp_file, encode_config({"mcpServers": instrumenter.instrument_servers(context.servers)}))
    # By default, the first turn waits only for the servers of `--mcp-config`, and 2 s for any other.
    context.env.setdefault("CLAUDE_CODE_MCP_STARTUP_WAIT_MS", context.env.get("MCP_TIMEOUT", _SERVER_TIMEOUT_MS))
    context.args.extend(["--mcp-config", str(mcp_file), "--settings", str(arm_settings_file)])
    context.args.extend(_build_permission_args(context, instrumenter))


def _instrument_state_file(context: RunContext, instrumenter: Instrumenter) -> None:
    """Instrument the user and local servers that `claude mcp add` or an installer wrote to ~/.claude.json."""
    default_path = context.home / ".claude.json"
    relocated_path = context.home / ".claude/.claude.json"
    state = merge_configs(read_config(relocated_path), read_config(default_path))
    projects = state.get("projects") or {}
    project_scopes = [
        projects.get(name) or {} for name in map(context.launcher.translate_paths, context.project_directories)
    ]
    for scope in (state, *project_scopes):
        if scope.get("mcpServers"):
            scope["mcpServers"] = instrumenter.instrument_servers(scope["mcpServers"])
    # With CLAUDE_CONFIG_DIR set, the client on macOS does not use the user's keychain entry.
    context.env["CLAUDE_CONFIG_DIR"] = str(relocated_path.parent)
    instrumenter.replace_file(relocated_path, encode_config(state))
    default_path.unlink(missing_ok=True)
    default_path.symlink_to(relocated_path.relative_to(context.home))


def _build_isolation_settings(context: RunContext) -> Table:
    """Return settings that exclude the instructions and servers above the work tree, which the client would load."""
    ancestors = Path(context.launcher.translate_paths(context.workspace)).parents
    ancestor_servers = {name for directory in ancestors for name in _list_mcp_json_servers(directory)}
    project_servers = {name for directory in context.project_directories for name in _list_mcp_json_servers(directory)}
    settings: Table = {
        "claudeMdExcludes": [
            os.path.join(_escape_glob(directory), name) for directory in ancestors for name in _INSTRUCTION_FILES
        ],
        "disabledMcpjsonServers": sorted(ancestor_servers - project_servers),
    }
    if context.launcher.sandbox and os.geteuid() == 0:
        # For root, bubblewrap covers parts of /proc. The kernel then refuses the client's own sandbox a new /proc.
        settings["sandbox"] = {"enableWeakerNestedSandbox": True}
    return settings


def _escape_glob(path: Path | str) -> str:
    """Return a pattern that matches `path`. The client's rules do not honour a backslash, so a wildcard replaces it."""
    return re.sub(r"[][*?\\(){}]+", "*", str(path))


def _list_mcp_json_servers(directory: Path) -> list[str]:
    return list(read_config_or_empty(directory / ".mcp.json").get("mcpServers") or ())


def _build_permission_args(context: RunContext, instrumenter: Instrumenter) -> list[str]:
    if context.arm.permissions == "bypass":
        return ["--permission-mode", "bypassPermissions"]
    directories = context.workspace, context.home, context.env["TMPDIR"], _get_copies_directory(context)
    patterns = [f"/{_escape_glob(context.launcher.translate_paths(directory))}/**" for directory in directories]
    rules = ["Agent", "Skill", f"Edit({patterns[0]})", *(f"Read({pattern})" for pattern in patterns)]
    for name in list_declared_servers(instrumenter):
        rules.append(f"mcp__{re.sub(r'[^A-Za-z0-9_-]', '_', name)}")
    for command in context.allowed_commands:
        rules += [f"Bash({command})", f"Bash({command} *)"]
    return ["--allowedTools", *rules, "--permission-mode", "dontAsk"]


def _list_enabled_plugins(settings_layers: list[Table]) -> list[str]:
    """Return the `NAME@MARKETPLACE` ids that `settings_layers`, in rising precedence, leave enabled."""
    states: Table = {}
    for settings in settings_layers:
        states |= settings.get("enabledPlugins") or {}
    return [plugin_id for plugin_id, is_enabled in states.items() if is_enabled]


def _instrument_installed_plugins(context: RunContext, instrumenter: Instrumenter, plugin_ids: list[str]) -> Table:
    """Instrument those of `plugin_ids` that are installed. Return the settings that select copied marketplaces."""
    plugins_directory = context.home / ".claude/plugins"
    marketplaces_file = plugins_directory / "known_marketplaces.json"
    installations = read_config(plugins_directory / "installed_plugins.json").get("plugins", {})
    marketplaces = read_config(marketplaces_file)
    copied_marketplaces = {}
    for plugin_id in plugin_ids:
        if not installations.get(plugin_id):
            continue
        name, _, marketplace_name = plugin_id.partition("@")
        root = context.launcher.get_host_path(installations[plugin_id][0]["installPath"])
        marketplace = marketplaces.get(marketplace_name, {})
        source = marketplace.get("source", {})
        # The client loads the plugins of a local marketplace from its source directory, not from the cache.
        directory = context.launcher.get_host_path(source["path"]) if source.get("source") == "directory" else None
        if directory and (relative_path := _find_plugin_source(directory, name)):
            if marketplace_name not in copied_marketplaces:
                source["path"] = str(_copy_directory(directory, context))
                marketplace["installLocation"] = source["path"]
                copied_marketplaces[marketplace_name] = {"source": source}
            root = Path(os.path.normpath(Path(source["path"], relative_path)))
        if location := marketplace.get("installLocation"):
            _instrument_marketplace_entry(context.launcher.get_host_path(location), name, root, instrumenter)
        _instrument_plugin_root(root, instrumenter, name)
    if not copied_marketplaces:
        return {}
    instrumenter.replace_file(marketplaces_file, encode_config(marketplaces))
    return {"extraKnownMarketplaces": copied_marketplaces}


def _instrument_arm_plugins(context: RunContext, instrumenter: Instrumenter) -> None:
    """Instrument a copy of each of the arm's `plugins`, and add its `--plugin-dir` option to `context.args`."""
    for source in context.arm.plugins:
        root = _copy_directory(Path(source), context)
        _instrument_plugin_root(root, instrumenter, root.name)
        context.args.extend(["--plugin-dir", str(root)])


def _get_copies_directory(context: RunContext) -> Path:
    return context.driver_directory / "plugins"


def _copy_directory(source: Path, context: RunContext) -> Path:
    """Copy the plugin or marketplace `source` to a new directory of the run, and return the copy's path."""
    copies_directory = _get_copies_directory(context)
    index = len(list(copies_directory.glob("*")))
    target = copies_directory / str(index) / source.resolve().name
    copy_plugin(source, target)
    return target


def _find_plugin_source(marketplace_directory: Path, plugin_name: str) -> str | None:
    """Return the relative path of `plugin_name` in the marketplace, or None if it is unlisted or remote."""
    entries = read_config(marketplace_directory / _MARKETPLACE_MANIFEST).get("plugins", [])
    source = next((entry.get("source") for entry in entries if entry.get("name") == plugin_name), None)
    return source if isinstance(source, str) else None


def _instrument_marketplace_entry(directory: Path, name: str, root: Path, instrumenter: Instrumenter) -> None:
    """Instrument the hooks and servers that the marketplace in `directory` defines inline for the plugin `name`."""
    path = directory / _MARKETPLACE_MANIFEST
    manifest = read_config(path)
    env = {"CLAUDE_PLUGIN_ROOT": str(root)}
    for entry in manifest.get("plugins", []):
        if entry.get("name") != name:
            continue
        if isinstance(hooks := entry.get("hooks"), dict):
            entry["hooks"] = instrumenter.instrument_hooks(hooks.get("hooks", hooks), owner=f"{name}:", env=env)
        if isinstance(servers := entry.get("mcpServers"), dict):
            entry["mcpServers"] = instrumenter.instrument_servers(servers, owner=f"plugin:{name}:", env=env)
    if manifest != read_config(path):
        instrumenter.replace_file(path, encode_config(manifest))


def _instrument_plugin_root(root: Path, instrumenter: Instrumenter, default_name: str) -> None:
    name = read_config(root / _PLUGIN_MANIFEST).get("name", default_name)
    env = {"CLAUDE_PLUGIN_ROOT": str(root)}
    instrument_plugin(
        root,
        root / _PLUGIN_MANIFEST,
        instrumenter,
        hooks=partial(instrumenter.instrument_hooks, owner=f"{name}:", env=env),
        servers=partial(instrumenter.instrument_servers, owner=f"plugin:{name}:", env=env),
    )
    instrumenter.wiring.plugins.append(name)
    instrumenter.wiring.skills += sorted(f"{name}:{path.parent.name}" for path in root.glob("skills/*/SKILL.md"))
    _register_front_matter_hooks(root, instrumenter)


def _register_front_matter_hooks(directory: Path, instrumenter: Instrumenter) -> None:
    """Register the hooks in the front matter of the skills and agents under `directory`. They cannot be tapped."""
    for path in sorted([*directory.glob("skills/*/SKILL.md"), *directory.glob("agents/*.md")]):
        owner = path.parent.name if path.name == "SKILL.md" else path.stem
        if match := _FRONT_MATTER_HOOKS.match(path.read_text(encoding="utf-8-sig", errors="replace")):
            for event in _FRONT_MATTER_EVENT.findall(match[1]):
                instrumenter.register_hook(InstrumentedHook(name=f"{owner}:{event}", event=event, tapped=False))
