"""Reads the service's source, for the tasks that ask for a structure."""

import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "stockroom"


def modules():
    """Each module's syntax tree, by dotted name. A package is `name.__init__`."""
    return {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(path.read_bytes())
        for path in sorted(PACKAGE.rglob("*.py"))
    }


def imports(name, tree):
    """Every dotted name that a module imports, inside functions too."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            found.update(f"{source}.{alias.name}" for alias in node.names)
    return found


def within(name, *packages):
    return any(name == package or name.startswith(package + ".") for package in packages)


def identifiers(tree):
    """Every name that the code defines, imports or uses."""
    named = (getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "name", "asname"))
    return {name for name in named if name}


def strings(tree):
    """Every string literal but the docstrings."""
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in constants if isinstance(node.value, str)]


def calls(function, *arguments):
    """The module and name of each function that a call goes through."""
    seen = set()
    sys.setprofile(lambda frame, event, argument: seen.add((frame.f_globals.get("__name__"), frame.f_code.co_name)))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return seen
