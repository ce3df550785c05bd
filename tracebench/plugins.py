"""Discovery of client plugins: the packages in `tracebench.clients`, and the entry-point group of the same name."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Literal
lazy from importlib.metadata import EntryPoint, entry_points

from tracebench.errors import TracebenchError, suggest_name

# Both the package that contains the built-in clients and the entry-point group for installed ones.
CLIENT_NAMESPACE = "tracebench.clients"


class PluginError(TracebenchError):
    """A client plugin cannot be imported, or does not implement the plugin interface."""


def find_entry_points(group: str) -> list[EntryPoint]:
    """Return the entry points that installed distributions declare in `group`."""
    # Importing importlib.metadata takes longer than the whole `runs` command, so look for the section header first.
    section_header = f"[{group}]".encode()
    for directory in sys.path:
        for path in Path(directory).glob("*-info/entry_points.txt"):
            if section_header in path.read_bytes():
                return list(entry_points(group=group))
    return []


def list_clients() -> list[str]:
    """Return the names of the built-in clients, then those of the installed ones, each in alphabetical order."""
    return list(_find_builtin_clients() | _find_installed_clients())


def get_client_package(client: str) -> str:
    """Return the import name of the package that implements `client`. A built-in name needs no entry-point scan."""
    package = _find_builtin_clients().get(client) or _find_installed_clients().get(client)
    if package is None:
        raise TracebenchError(f'Unknown client "{client}". {suggest_name(client, list_clients())}')
    return package


def import_client_module(client: str, module: Literal["driver", "parser"]) -> ModuleType:
    """Import and return `module` from the package of `client`. Raise `PluginError` if the import fails."""
    module_name = f"{get_client_package(client)}.{module}"
    try:
        return import_module(module_name)
    except Exception as error:
        raise PluginError(
            f'Cannot load client "{client}": importing {module_name} raised {type(error).__name__}: {error}'
        ) from error


@cache
def _find_builtin_clients() -> dict[str, str]:
    """Return the package name of each built-in client, by client name."""
    init_files = Path(__file__).with_name("clients").glob("*/__init__.py")
    return {name: f"{CLIENT_NAMESPACE}.{name}" for name in sorted(path.parent.name for path in init_files)}


@cache
def _find_installed_clients() -> dict[str, str]:
    """Return the package name of each client that an entry point declares, by client name."""
    packages: dict[str, str] = {}
    for entry_point in find_entry_points(CLIENT_NAMESPACE):
        name, package = entry_point.name, entry_point.value
        location = f'Entry point "{name} = {package}" in group {CLIENT_NAMESPACE}'
        if ":" in package:
            raise PluginError(f"{location}: expected the name of a package with `driver` and `parser` modules.")
        other_package = _find_builtin_clients().get(name) or packages.get(name)
        if other_package not in (None, package):
            raise PluginError(f'{location}: client "{name}" is already provided by {other_package}. Rename one.')
        packages[name] = package
    return dict(sorted(packages.items()))
