"""Finds the pytest configuration that the agent changed so that it decides which tests run, or their results.

Other changes stay in effect, because the agent's own tests may need a new fixture or option.
"""

import ast
import os
import re
from collections.abc import Mapping
from pathlib import Path

from tracebench.record.shadowing import find_paths, list_expected_paths
from tracebench.suite.scenario import Task

_CONFIG_NAME = re.compile(r"conftest\.py|\.?pytest\.(ini|toml)|pyproject\.toml|tox\.ini|setup\.cfg")
_OVERRIDING_STATEMENT = re.compile(
    r"\bpytest_(runtest|pyfunc|collect|ignore|pycollect|itemcollected|make_collect|sessionfinish|cmdline|report_test)"
    r"|\bcollect_ignore|\b_exit\(|\bexit\(.*\breturncode=0|(\Apytest|autouse=True.*)\.(skip|xfail)\("
    # In a fixture, SystemExit fails only the test. It ends pytest in a hook or at import.
    r"|(\A(?!@|class |def |async def )|\bdef pytest_).*(\bexit\(|\bSystemExit\b)",
    re.DOTALL,
)
_ADDOPTS = re.compile(r"\baddopts\s*=(.*(?:\n[ \t]+.*)*)")
_SELECTING_OPTION = re.compile(r"--(deselect|ignore|co\b|collect-only|setup-only|setup-plan)|-[km]")


def read_pytest_configs(task: Task, root: Path) -> dict[str, bytes]:
    """Return the content of the pytest configuration files under `root` by relative path, if `task` has validators."""
    paths = find_paths(root, _CONFIG_NAME) if task.scenario.validators else ()
    readable_paths = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
    return {str(path.relative_to(root)): path.read_bytes() for path in readable_paths}


def revert_pytest_overrides(task: Task, root: Path, original_configs: Mapping[str, bytes]) -> dict[str, bytes | None]:
    """Return, by relative path, the reverted content of each file with an override that `original_configs` lack.

    None means that the file must be absent. A file that `task` expects to change, or that a prompt names, is exempt.
    """
    prompts = "\n".join([*task.scenario.get_prompts("setup"), *task.scenario.get_prompts("continuation")])
    configs = read_pytest_configs(task, root)
    names = [name for name in configs if configs[name] != original_configs.get(name) and Path(name).name not in prompts]
    if not names:
        return {}
    # The agent may have moved a file, or its settings to another one.
    known_overrides = {item for name, content in original_configs.items() for item in _list_overrides(name, content)}
    reverted_configs = {}
    for name in sorted(set(names).difference(list_expected_paths(task))):
        if added_overrides := set(_list_overrides(name, configs[name])) - known_overrides:
            reverted_configs[name] = _revert_config(name, configs[name], original_configs.get(name), added_overrides)
    return reverted_configs


def _revert_config(name: str, content: bytes, original: bytes | None, added_overrides: set[str]) -> bytes | None:
    """Return `original`, or for a conftest.py, `content` with its original overrides in place of `added_overrides`."""
    if Path(name).name != "conftest.py":
        return original
    statements = [text for text in map(ast.unparse, _parse_statements(content)) if text not in added_overrides]
    statements += [text for text in _list_overrides(name, original or b"") if text not in statements]
    return "\n".join(statements).encode()


def _list_overrides(name: str, content: bytes) -> list[str]:
    """Return the statements or options in `content` that select tests, change their results or end the process."""
    if Path(name).name != "conftest.py":
        addopts = " ".join(_ADDOPTS.findall(content.decode(errors="replace")))
        options = re.split(r" (?=-)", " ".join(re.findall(r"""[^\s"',=\[\]]+""", addopts)))
        return list(filter(_SELECTING_OPTION.match, options))
    statements = _parse_statements(content)
    imports = (node for node in statements if isinstance(node, ast.Import | ast.ImportFrom))
    aliases = (alias for node in imports if re.search(r"\b_pytest\b", ast.unparse(node)) for alias in node.names)
    imported_names = (re.escape(alias.asname or alias.name) for alias in aliases)
    internal_names = "|".join(["_pytest", r"pytest\.[A-Z]\w*", *imported_names])
    monkeypatch = re.compile(rf"\b({internal_names})(\.\w+)+ = |\b(setattr|patch|object)\('?({internal_names})\b")
    texts = map(ast.unparse, statements)
    return [text for text in texts if _OVERRIDING_STATEMENT.search(text) or monkeypatch.search(text)]


def _parse_statements(content: bytes) -> list[ast.stmt]:
    try:
        return ast.parse(content).body
    except SyntaxError, ValueError, RecursionError:
        return []  # pytest fails on it too.
