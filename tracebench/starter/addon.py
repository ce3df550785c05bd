"""Recognises what kind of add-on a file or directory holds."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import Struct

from tracebench.errors import TracebenchError
from tracebench.jsonl import as_list
from tracebench.suite.files import read_front_matter, read_json, read_text

# By client, in order of preference: the manifest of its plugins, and what it calls them.
_MANIFESTS = {
    "claude": (".claude-plugin/plugin.json", "Claude Code plugin"),
    "codex": (".codex-plugin/plugin.json", "Codex plugin"),
    "gemini": ("gemini-extension.json", "Gemini extension"),
}
_MARKETPLACE = ".claude-plugin/marketplace.json"
_SKILL_GLOBS = ("SKILL.md", "skills/*/SKILL.md", "[!.]*/SKILL.md")
_CONFIG_FILES = (
    ".mcp.json", "mcp.json", "hooks.json", "hooks/hooks.json", ".claude/settings.json", ".codex/hooks.json",
    ".gemini/settings.json", ".cursor/hooks.json", ".cursor/mcp.json",
)  # fmt: skip
_INSTRUCTION_FILES = ("CLAUDE.md", "AGENTS.md", "GEMINI.md")
_HOOK_KEYS = {"hooks", "command", "prompt"}
_SERVER_KEYS = {"command", "url", "httpUrl"}
_GEMINI_EVENT = re.compile(r"(Before|After)[A-Z]\w+|PreCompress")
_EXPECTED = (
    "Expected a Claude Code or Codex plugin, a Gemini extension, a skill with a SKILL.md, a JSON file with "
    '"mcpServers" or "hooks", or a Markdown instruction file.'
)


class ConfigFile(Struct):
    """A JSON file of hooks or servers, and the table of them."""

    path: Path
    table: dict[str, Any]
    is_usable: bool
    """Whether an arm can name the file, because the table is at the top level or under the usual key."""


class Addon(Struct, kw_only=True):
    """The components of an add-on. Paths are absolute."""

    root: Path
    client: str
    kinds: list[str] = []
    description: str = ""
    plugins: list[Path] = []
    skills: list[Path] = []
    instructions: list[Path] = []
    hooks: ConfigFile | None = None
    mcp: ConfigFile | None = None
    evals_directory: str = "evals"

    def list_skill_directories(self) -> list[Path]:
        """Return `skills`, and the skills of `plugins`."""
        plugin_skills = (file.parent for plugin in self.plugins for file in sorted(plugin.glob("skills/*/SKILL.md")))
        return [*self.skills, *plugin_skills]


def detect_addon(path: Path, client: str | None = None) -> Addon:
    """Return the add-on at `path`, for `client` or else for the client that its files indicate."""
    path = Path(os.path.abspath(path))
    if path.is_file():
        if path.name == "SKILL.md" or path.name == _MANIFESTS["gemini"][0]:
            return detect_addon(path.parent, client or ("gemini" if path.suffix == ".json" else None))
        if owner := re.fullmatch(r"\.(claude|codex)-plugin", path.parent.name):
            return detect_addon(path.parents[1], client or owner[1])
        is_nested = path.parent.name in (".claude", ".codex", ".gemini", ".cursor", ".vscode", "hooks")
        addon = Addon(root=path.parents[is_nested], client=client or "")
        _add_file(addon, path)
    elif plugin := _detect_plugin(path, client):
        return plugin
    else:
        addon = _detect_components(path, client)
    if not addon.kinds:
        raise TracebenchError(f"--addon: {path} holds no add-on. {_EXPECTED}")
    addon.client = addon.client or "claude"
    return addon


def _detect_plugin(root: Path, client: str | None) -> Addon | None:
    clients = [name for name, (manifest, _) in _MANIFESTS.items() if (root / manifest).is_file()]
    if not clients or (clients[0] != "claude" and client == "claude"):
        if client in (None, "claude") and (root / _MARKETPLACE).is_file():
            return _detect_marketplace_plugin(root)
        if not clients:
            return None
    # Codex also loads a plugin that has only Claude Code's manifest.
    owner = "claude" if client == "codex" and "codex" not in clients else client or clients[0]
    if owner not in clients:
        kinds = " and a ".join(_MANIFESTS[name][1] for name in clients)
        raise TracebenchError(f"--client: {root} is a {kinds}, which {client} cannot load.")
    manifest_name, kind = _MANIFESTS[owner]
    return _create_plugin(root, client or owner, kind, _read_object(root / manifest_name))


def _create_plugin(root: Path, client: str, kind: str, manifest: dict[str, Any]) -> Addon:
    description = f"{manifest.get('name', '')} {manifest.get('description', '')}"
    addon = Addon(root=root, client=client, kinds=[kind], description=description, plugins=[root])
    match manifest:
        case {"experimental": {"evals": str(directory)}}:
            addon.evals_directory = directory
    return addon


def _detect_marketplace_plugin(root: Path) -> Addon:
    """Return the only local plugin that the marketplace in `root` lists."""
    entries = {}
    for entry in as_list(_read_object(root / _MARKETPLACE).get("plugins")):
        match entry:
            case {"source": str(source) | {"path": str(source)}} if (root / source).is_dir():
                entries[Path(os.path.normpath(root / source))] = entry
    if len(entries) != 1:
        paths = "".join(f"\n  {path}" for path in entries)
        raise TracebenchError(f"--addon: {root} is a marketplace with {len(entries)} local plugins. Name one.{paths}")
    ((directory, entry),) = entries.items()
    manifest_name, kind = _MANIFESTS["claude"]
    manifest = _read_object(directory / manifest_name) if (directory / manifest_name).is_file() else entry
    return _create_plugin(directory, "claude", kind, manifest)


def _detect_components(root: Path, client: str | None) -> Addon:
    """Return the skills in `root`, else its project configuration, else its instruction file.

    An add-on's repository often has the latter kinds for its own developers, so they are not combined.
    """
    addon = Addon(root=root, client=client or "")
    if skill_files := next(filter(None, (sorted(root.glob(glob)) for glob in _SKILL_GLOBS)), None):
        addon.skills = [file.parent for file in skill_files]
        addon.kinds = ["skill" if len(skill_files) == 1 else f"set of {len(skill_files)} skills"]
        addon.description = root.name
        if len(skill_files) == 1:
            addon.description += f" {_read_skill_description(skill_files[0])}"
        return addon
    for name in _CONFIG_FILES:
        if (root / name).is_file():
            _add_file(addon, root / name)
    if project_skills := [file.parent for file in sorted(root.glob(".claude/skills/*/SKILL.md"))]:
        addon.skills = project_skills
        addon.kinds.append("set of project skills")
    if not addon.kinds and (name := next((name for name in _INSTRUCTION_FILES if (root / name).is_file()), "")):
        _add_file(addon, root / name)
    return addon


def _read_skill_description(file: Path) -> str:
    try:
        return str(read_front_matter(file)[0].get("description", ""))
    except TracebenchError:
        return ""  # Clients accept front matter that is not valid YAML.


def _add_file(addon: Addon, file: Path) -> None:
    """Add the instructions, hooks or servers in `file` to `addon`, unless it already has that kind."""
    if file.suffix.lower() in (".md", ".mdc", ".markdown", ".txt") or file.name == ".cursorrules":
        read_text(file)
        addon.instructions.append(file)
        addon.kinds.append("instruction file")
        addon.client = addon.client or ("gemini" if file.name == "GEMINI.md" else "")
        return
    if file.suffix.lower() not in (".json", ".jsonc"):
        return
    config = _read_object(file)
    hooks = config.get("hooks", config)
    if not addon.hooks and _is_table(hooks, _is_hook_list):
        addon.hooks = ConfigFile(file, hooks, is_usable=True)
        addon.kinds.append("hooks file")
        addon.client = addon.client or _infer_hook_client(file, hooks)
    servers = config.get("mcpServers") or config.get("servers", config)
    if not addon.mcp and _is_table(servers, _is_server):
        addon.mcp = ConfigFile(file, servers, is_usable="servers" not in config)
        addon.kinds.append("MCP configuration")
        addon.description += " ".join(servers)


def _is_table(value: Any, is_entry: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and any(value.values()) and all(map(is_entry, value.values()))


def _is_hook_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and item.keys() & _HOOK_KEYS for item in value)


def _is_server(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & _SERVER_KEYS)


def _infer_hook_client(file: Path, hooks: dict[str, Any]) -> str:
    if file.parent.name in (".codex", ".gemini", ".cursor"):
        return file.parent.name.removeprefix(".")
    if any(map(_GEMINI_EVENT.fullmatch, hooks)):
        return "gemini"
    return "cursor" if all(event[:1].islower() for event in hooks) else "claude"


def _read_object(file: Path) -> dict[str, Any]:
    content = read_json(file, allow_comments=True)
    if not isinstance(content, dict):
        raise TracebenchError(f"{file}: expected a JSON object.")
    return content
