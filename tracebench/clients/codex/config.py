"""Codex's config.toml and plugin cache, and the instrumentation of the hooks and MCP servers in them."""

import tomllib
from contextlib import suppress
from functools import partial
from pathlib import Path

import tomli_w

from tracebench.drivers.config import Table, merge_configs, read_config, require_table
from tracebench.drivers.context import RunContext
from tracebench.drivers.instrumentation import Instrumenter, copy_plugin, instrument_plugin, list_declared_servers
from tracebench.errors import ConfigError
from tracebench.suite.files import read_toml

_MARKETPLACE = "tracebench"
_PLUGIN_CACHE = ".codex/plugins/cache"


def read_toml_config(path: Path) -> Table:
    """Return the table in `path`, or an empty table if the file is missing or blank."""
    return read_toml(path) if path.is_file() and path.read_bytes().strip() else {}


def encode_toml_config(config: Table) -> bytes:
    try:
        return tomli_w.dumps(config).encode()
    except TypeError as error:
        raise ConfigError("settings", f"Codex's configuration is TOML, which has no null. {error}.") from error


def write_toml_config(path: Path, config: Table) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_toml_config(config))


def convert_mcp_servers(servers: Table) -> Table:
    """Convert an `mcpServers` table to Codex's `mcp_servers`, which has no `type` and renames `headers`."""
    return {
        name: {
            "http_headers" if key == "headers" else key: value
            for key, value in require_table(server, name).items()
            if key != "type"
        }
        for name, server in servers.items()
    }


def instrument_toml_file(path: Path, context: RunContext, instrumenter: Instrumenter) -> None:
    """Instrument the hooks and servers of the config.toml at `path`."""
    config = read_toml_config(path)
    inherited = {}
    with suppress(ValueError):
        inherited = tomllib.loads(instrumenter.get_preinstall_content(path).decode())
    instrumented = instrument_toml_config(config, inherited, context, instrumenter)
    if instrumented != config:
        instrumenter.replace_file(path, encode_toml_config(instrumented))


def instrument_toml_config(config: Table, inherited: Table, context: RunContext, instrumenter: Instrumenter) -> Table:
    """Return `config` with its hooks and servers tapped. `inherited` is the same file from before `install`."""
    instrumented = dict(config)
    if "hooks" in config:
        events = dict(require_table(config["hooks"], "hooks"))
        trust_state = events.pop("state", {})
        instrumented["hooks"] = {"state": trust_state, **instrumenter.instrument_hooks(events, inherited.get("hooks"))}
    if "mcp_servers" in config:
        instrumented["mcp_servers"] = _instrument_servers(
            config["mcp_servers"], inherited.get("mcp_servers"), context, instrumenter
        )
    return instrumented


def install_plugins(context: RunContext) -> Table:
    """Copy the arm's `plugins` into Codex's plugin cache. Return the configuration that enables them."""
    plugins = {}
    for source in map(Path, context.arm.plugins):
        name = read_config(_find_manifest(source)).get("name", source.name)
        copy_plugin(source, context.home / _PLUGIN_CACHE / _MARKETPLACE / name / "local")
        plugins[f"{name}@{_MARKETPLACE}"] = {"enabled": True}
    return {"plugins": plugins} if plugins else {}


def disable_catalog_sync(context: RunContext) -> None:
    """Replace the sync lock file with a directory. If Codex can open the lock, it downloads its plugin catalog."""
    lock_path = context.home / ".codex/.tmp/plugins.sync.lock"
    if not lock_path.is_dir():
        lock_path.unlink(missing_ok=True)
        lock_path.mkdir(parents=True)


def instrument_plugins(context: RunContext, instrumenter: Instrumenter, plugins: Table) -> None:
    """Instrument the cached copy, which Codex runs, of each enabled entry in the config.toml table `plugins`."""
    for plugin_id, state in plugins.items():
        name, _, marketplace = plugin_id.partition("@")
        if state.get("enabled", True):
            for root in (context.home / _PLUGIN_CACHE / marketplace / name).glob("*/"):
                _instrument_plugin_root(root, name, context, instrumenter)


def _instrument_plugin_root(root: Path, name: str, context: RunContext, instrumenter: Instrumenter) -> None:
    def instrument_plugin_servers(servers: Table) -> Table:
        # A `cwd` is relative to the plugin root. Make it absolute, because preflight does not know the root.
        resolved_servers = {
            server_name: server | {"cwd": str(root / server["cwd"])} if "cwd" in server else server
            for server_name, server in servers.items()
        }
        return _instrument_servers(resolved_servers, None, context, instrumenter)

    env = dict.fromkeys(("PLUGIN_ROOT", "CLAUDE_PLUGIN_ROOT"), str(root))
    instrument_plugin(
        root,
        _find_manifest(root),
        instrumenter,
        hooks=partial(instrumenter.instrument_hooks, owner=f"{name}:", env=env),
        servers=instrument_plugin_servers,
        overriding_keys=("hooks",),
    )
    instrumenter.wiring.plugins.append(name)
    instrumenter.install_skills((), root / "skills")


def _instrument_servers(
    servers: Table, inherited: Table | None, context: RunContext, instrumenter: Instrumenter
) -> Table:
    instrumented = instrumenter.instrument_servers(servers, inherited)
    for name in list_declared_servers(instrumenter):
        if name in instrumented:
            instrumented[name] = _add_server_defaults(instrumented[name], context)
    return instrumented


def _add_server_defaults(server: Table, context: RunContext) -> Table:
    """Return `server` with the defaults that a headless run needs.

    Without them Codex refuses most tools, silently drops a slow or failed server, and passes on few variables.
    """
    defaults: Table = {"required": True, "default_tools_approval_mode": "approve"}
    if "command" in server:
        defaults["env_vars"] = [
            "TMPDIR",
            *context.arm.env,
            *context.arm.pass_env,
            *context.model_endpoint.proxy_environ,
        ]
    return merge_configs(defaults, server)


def _find_manifest(root: Path) -> Path:
    codex_manifest = root / ".codex-plugin/plugin.json"
    return codex_manifest if codex_manifest.is_file() else root / ".claude-plugin/plugin.json"
