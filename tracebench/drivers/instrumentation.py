"""Instrumentation of a client's configuration: applies the arm's filters, inserts taps, and records what will load."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from tracebench.drivers.config import Table, decode_config, encode_config, merge_configs, read_config, require_table
from tracebench.drivers.context import RunContext
from tracebench.drivers.installed_text import remove_plugin_text, revert_file
from tracebench.drivers.rewrites import ConfigRewrites
from tracebench.errors import TracebenchError
from tracebench.log.records import Instrumentation, InstrumentedHook, InstrumentedServer
from tracebench.taps.launcher import TapLauncher

TableTransform = Callable[[Table], Table]

_URL_KEYS = ("url", "httpUrl", "serverUrl")
_SKILL_NAME = re.compile(r"""\s*---\n(?:(?!---).*\n)*?name:[ \t]*["']?([^"'\s]+)""")
_VARIABLE = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}")


class Endpoint(Struct, kw_only=True):
    """How the client would reach a hook or server without a tap: by `argv` or by `url`."""

    name: str
    event: str = ""
    argv: list[str] = []
    url: str | None = None
    env: dict[str, str] = {}
    """Variables in addition to `RunContext.env`."""
    headers: dict[str, str] = {}
    cwd: str | None = None


class Instrumenter:
    """Rewrites the hook and server tables of one run to go through taps, and lists their entries in `wiring`.

    Parameters that several methods share:

    - `inherited`: the same table from before `install`. Its entries come from the repository, so they are undeclared.
    - `owner`: the name prefix of the plugin that defines the table.
    - `env`: the variables that the client sets for that plugin.
    - `timeout_unit`: the client's unit of hook timeouts, in seconds.
    """

    def __init__(self, context: RunContext, taps: TapLauncher, preinstall_contents: Mapping[Path, bytes]) -> None:
        translate_paths = context.launcher.translate_paths
        self.wiring = Instrumentation(workspace=translate_paths(context.workspace))
        self.rewrites = ConfigRewrites(context.workspace, context.driver_directory.parent, translate_paths)
        self.hook_endpoints: list[Endpoint] = []
        self.server_endpoints: dict[str, Endpoint] = {}
        self.client_env: dict[str, str] = {}
        """The variables that the client sets for every hook and server."""
        self._context = context
        self._taps = taps
        self._preinstall_contents = preinstall_contents
        self._hook_overrides: dict[str, Table] = {}

    def get_preinstall_content(self, path: Path) -> bytes:
        """Return the content of `path`, one of the driver's `repository_config` files, from before `install`."""
        return self._preinstall_contents.get(path, b"")

    def replace_file(self, path: Path, content: bytes) -> None:
        """Write `content` to `path` such that the change does not appear in the agent's patch."""
        self.rewrites.replace_file(path, content)

    def instrument_file(
        self, path: Path, *, hooks: str | None = "hooks", servers: str | None = "mcpServers", timeout_unit: float = 1
    ) -> None:
        """Instrument the JSON file `path`. `hooks` and `servers` are the keys of its two tables; None skips one."""
        config = read_config(path)
        instrumented = dict(config)
        inherited = {}
        with suppress(ValueError):
            inherited = require_table(decode_config(self.get_preinstall_content(path)), str(path))
        try:
            if hooks and config.get(hooks):
                instrumented[hooks] = self.instrument_hooks(
                    config[hooks], inherited.get(hooks), timeout_unit=timeout_unit
                )
            if servers and config.get(servers):
                instrumented[servers] = self.instrument_servers(config[servers], inherited.get(servers))
        except TracebenchError as error:
            raise TracebenchError(f"{path}: {error}") from error
        if instrumented != config:
            self.replace_file(path, encode_config(instrumented))

    def instrument_hooks(
        self,
        events: Table,
        inherited: Table | None = None,
        *,
        timeout_unit: float = 1,
        owner: str = "",
        env: Mapping[str, str] = {},
    ) -> Table:
        """Return `events` filtered and tapped. It is `{EVENT: [ENTRY]}`, with ENTRY a handler or `{"hooks": [...]}`."""

        def instrument_entry(event: str, entry: Table, matcher: str = "") -> Table:
            matcher = str(entry.get("matcher") or matcher)
            if "hooks" in entry:
                handlers = _require_objects(entry["hooks"], event)
                return entry | {"hooks": [instrument_entry(event, handler, matcher) for handler in handlers]}
            if self.rewrites.is_tapped(entry):
                return entry
            inherited_entries = _require_objects((inherited or {}).get(event, []), event)
            declared = all(entry != other and entry not in other.get("hooks", ()) for other in inherited_entries)
            return self._instrument_hook(event, matcher, entry, declared, timeout_unit, owner, env)

        return {
            event: [instrument_entry(event, entry) for entry in _require_objects(entries, event)]
            for event, entries in require_table(events, "hooks").items()
            if self.is_event_enabled(event)
        }

    def is_event_enabled(self, event: str) -> bool:
        """Return whether the arm's `only` and `hook_events` filters keep the hooks of `event`."""
        arm = self._context.arm
        return arm.only != "mcp" and (arm.hook_events is None or event in arm.hook_events)

    def instrument_servers(
        self, servers: Table, inherited: Table | None = None, *, owner: str = "", env: Mapping[str, str] = {}
    ) -> Table:
        """Return `servers` filtered and tapped. It is `{NAME: {command, args, env} or {url, headers}}`.

        A server replaces any server of the same name from an earlier call.
        """
        if self._context.arm.only == "hooks":
            return {}
        instrumented = {}
        for name, server in require_table(servers, "mcpServers").items():
            declared = server != (inherited or {}).get(name)
            instrumented[name] = self._instrument_server(owner + name, require_table(server, name), declared, env)
        return instrumented

    def install_skills(self, sources: Iterable[str], skills_directory: Path) -> None:
        """Copy each directory in `sources` into `skills_directory`, and register every skill that is then in it."""
        for source in map(Path, sources):
            shutil.copytree(source, skills_directory / source.name, dirs_exist_ok=True)
        if self._context.arm.only:
            # Only SKILL.md is removed, because a hook or server may be a script in the same directory.
            for skill_file in list(skills_directory.glob("*/SKILL.md")):
                if (original := self._preinstall_contents.get(skill_file)) != skill_file.read_bytes():
                    revert_file(self._context, skill_file, original)
        for skill_file in sorted(skills_directory.glob("*/SKILL.md")):
            self.wiring.skills.append(skill_file.parent.name)
            match = _SKILL_NAME.match(skill_file.read_text("utf-8-sig", errors="replace"))
            if match and match[1] != skill_file.parent.name:
                self.wiring.skill_names[skill_file.parent.name] = match[1]
            if self._preinstall_contents.get(skill_file) == skill_file.read_bytes():
                self.wiring.repository_skills.append(skill_file.parent.name)

    def filter_plugin_text(self, root: Path) -> None:
        """If the arm has `only`, remove the skills, agents, commands and instructions of the plugin in `root`."""
        if self._context.arm.only:
            remove_plugin_text(self._context, root)

    def register_hook(self, hook: InstrumentedHook) -> str:
        """Add `hook` to `wiring`, with the suffix `#N` if its name is in use. Return its final name."""
        used_names = {other.name for other in self.wiring.hooks}
        base_name = hook.name
        suffix = 1
        while hook.name in used_names:
            suffix += 1
            hook.name = f"{base_name}#{suffix}"
        self.wiring.hooks.append(hook)
        return hook.name

    def _instrument_hook(
        self,
        event: str,
        matcher: str,
        handler: Table,
        declared: bool,
        timeout_unit: float,
        owner: str,
        env: Mapping[str, str],
    ) -> Table:
        """Register `handler`, and return it with its command or URL tapped. Other hook types cannot be tapped."""
        hook_type = handler.get("type", "command")
        target_key = {"command": "command", "http": "url"}.get(hook_type)
        target = handler.get(target_key) if target_key else ""
        if not isinstance(target, str):
            raise TracebenchError(f'hooks.{event}: a hook of type {hook_type} requires a string "{target_key}".')
        argv = [target, *_require_strings(handler.get("args", []), f"hooks.{event}.args")]
        # Clients deduplicate equal hooks, so equal hooks must still be equal after tapping.
        identity = json.dumps([owner, event, hook_type, argv if target else handler])
        if identity not in self._hook_overrides:
            timeout = handler.get("timeout")
            hook = InstrumentedHook(
                name=owner + event,
                event=event,
                type=hook_type,
                command=" ".join(argv),
                timeout_seconds=timeout * timeout_unit if isinstance(timeout, int | float) else None,
                matcher=matcher,
                declared=declared,
                tapped=bool(target),
                background=bool(handler.get("async") or handler.get("asyncRewake")),
            )
            endpoint = Endpoint(name=self.register_hook(hook), event=event, env={**self.client_env, **env})
            self._hook_overrides[identity] = self._tap_hook(endpoint, handler, argv) if target else {}
        return dict(self.rewrites.register_substitution(handler, handler | self._hook_overrides[identity]))

    def _tap_hook(self, endpoint: Endpoint, handler: Table, argv: list[str]) -> Table:
        """Complete and register `endpoint`. Return the keys of `handler` to override so that it runs the tap."""
        self.hook_endpoints.append(endpoint)
        if handler.get("type") == "http":
            endpoint.url = self._expand_variables(argv[0], endpoint.env)
            endpoint.headers = self._expand_table(handler, "headers", endpoint.env)
            return {"url": self._taps.wrap_http_hook(endpoint.name, endpoint.url)}
        if "args" in handler:
            endpoint.argv = [self._expand_variables(argument, endpoint.env) for argument in argv]
            program, *args = self._taps.wrap_exec_hook(endpoint.name, argv)
            return {"command": program, "args": args}
        endpoint.argv = ["sh", "-c", argv[0]]
        return {"command": self._taps.wrap_shell_hook(endpoint.name, argv[0])}

    def _instrument_server(self, name: str, server: Table, declared: bool, env: Mapping[str, str]) -> Table:
        """Register `server` unless it is disabled, and return it with its command or URL tapped."""
        if server.get("disabled") is True or server.get("enabled") is False:
            return server
        endpoint = Endpoint(name=name, headers=self._expand_table(server, "headers", env), cwd=server.get("cwd"))
        endpoint.env = {**self.client_env, **env, **self._expand_table(server, "env", env)}
        transport = server.get("type", "stdio")
        url_key = next((key for key in _URL_KEYS if isinstance(server.get(key), str)), None)
        overrides: Table = {}
        if "command" in server:
            argv = _require_strings([server["command"]], f"{name}.command")
            argv += _require_strings(server.get("args", []), f"{name}.args")
            endpoint.argv = [self._expand_variables(argument, env) for argument in argv]
            program, *args = self._taps.wrap_stdio_server(name, argv)
            overrides = {"command": program, "args": args}
        elif url_key and transport != "ws":
            transport = server.get("type", "http")
            endpoint.url = self._expand_variables(server[url_key], env)
            overrides = {url_key: self._taps.wrap_http_server(name, endpoint.url)}
        self.wiring.servers = [other for other in self.wiring.servers if other.name != name]
        self.wiring.servers.append(
            InstrumentedServer(name=name, transport=transport, declared=declared, tapped=bool(overrides))
        )
        self.server_endpoints[name] = endpoint
        return dict(self.rewrites.register_substitution(server, server | overrides))

    def _expand_variables(self, text: str, env: Mapping[str, str]) -> str:
        """Return `text` with `${NAME}` and `${NAME:-default}` expanded. An unset name without a default is retained."""
        variables = {**self._context.env, **self.client_env, **env}

        def expand_match(match: re.Match[str]) -> str:
            name, default = match.groups()
            return variables.get(name, match[0] if default is None else default)

        return _VARIABLE.sub(expand_match, text)

    def _expand_table(self, config: Table, key: str, env: Mapping[str, str]) -> dict[str, str]:
        table = require_table(config.get(key) or {}, key)
        return {name: self._expand_variables(str(value), env) for name, value in table.items()}


def extend_config(instrumenter: Instrumenter, path: Path, layer: Table) -> None:
    """Merge `layer` over the JSON file `path`, which an installer may have written."""
    if layer:
        instrumenter.replace_file(path, encode_config(merge_configs(read_config(path), layer)))


def add_hooks(instrumenter: Instrumenter, path: Path, hooks: Table) -> None:
    """Merge the arm's `hooks` file into `path`. Its events may be at the top level or under the key `hooks`."""
    if hooks:
        extend_config(instrumenter, path, hooks if "hooks" in hooks else {"hooks": hooks})


def add_servers(instrumenter: Instrumenter, path: Path, servers: Table) -> None:
    """Add `servers` to `path`. Each replaces a server of the same name, because a merge would join their `args`."""
    if servers:
        config = read_config(path)
        config["mcpServers"] = config.get("mcpServers", {}) | servers
        instrumenter.replace_file(path, encode_config(config))


def list_declared_servers(instrumenter: Instrumenter) -> list[str]:
    """Return the names of the servers that the arm added. Safe permissions allow their tools."""
    return [server.name for server in instrumenter.wiring.servers if server.declared]


def copy_plugin(source: Path, target: Path) -> None:
    """Copy the plugin directory `source` to `target`, so that instrumentation never modifies the add-on's files."""
    ignore = shutil.ignore_patterns(".git", "__pycache__", "tracebench-run-*")
    shutil.copytree(source, target, symlinks=True, ignore=ignore, dirs_exist_ok=True)


def instrument_plugin(
    root: Path,
    manifest_file: Path,
    instrumenter: Instrumenter,
    *,
    hooks: TableTransform,
    servers: TableTransform,
    overriding_keys: tuple[str, ...] = (),
) -> None:
    """Apply `hooks` to each hook table and `servers` to each server table of the plugin in `root`.

    The layout is the one that Claude Code and Codex share: a manifest, `hooks/hooks.json` and `.mcp.json`. A manifest
    key in `overriding_keys` replaces its default file, and any other adds to it.
    """
    instrumenter.filter_plugin_text(root)
    manifest = read_config(manifest_file)
    instrumented = dict(manifest)
    for key, default_file, transform in (("hooks", "hooks/hooks.json", hooks), ("mcpServers", ".mcp.json", servers)):
        # The manifest's value is an inline table, a file name, or a list of either.
        value = manifest.get(key)
        items: list[Any] = value if isinstance(value, list) else [value]
        is_overridden = key in overriding_keys and value is not None
        names = items if is_overridden else [default_file, *items]
        paths = [root / name for name in names if str(name).endswith(".json")]
        for path in dict.fromkeys(paths):
            if config := read_config(path):
                modules = config.pop("modules", None) if key == "hooks" else None
                config = _transform_table(config, key, transform)
                if modules and instrumenter.is_event_enabled("modules"):
                    # A module runs inside the client, so only the requests show what it adds.
                    name = f"{manifest.get('name', root.name)}:modules"
                    instrumenter.register_hook(
                        InstrumentedHook(name=name, event="modules", type="module", tapped=False)
                    )
                    config["modules"] = modules
                instrumenter.replace_file(path, encode_config(config))
        if any(isinstance(item, dict) for item in items):
            items = [_transform_table(item, key, transform) if isinstance(item, dict) else item for item in items]
            instrumented[key] = items if isinstance(value, list) else items[0]
    if instrumented != manifest:
        instrumenter.replace_file(manifest_file, encode_config(instrumented))


def _transform_table(config: Table, key: str, transform: TableTransform) -> Table:
    """Apply `transform` to `config[key]`, or to all of `config` if it has no `key`."""
    return config | {key: transform(config[key])} if key in config else transform(config)


def _require_objects(value: Any, event: str) -> list[Table]:
    if not (isinstance(value, list) and all(isinstance(entry, dict) for entry in value)):
        raise TracebenchError(f"hooks.{event}: expected a list of objects.")
    return value


def _require_strings(value: Any, key_path: str) -> list[str]:
    if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise TracebenchError(f"{key_path}: expected text.")
    return value
