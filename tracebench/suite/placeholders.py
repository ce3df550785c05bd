"""Expands the placeholders `{bench}`, `{workspace}`, `{home}`, `{scenario}` and `{prompt}`, and `${VAR}`."""

import re
from collections.abc import Callable, Mapping
from typing import Any, cast

import msgspec

_PLACEHOLDER = re.compile(r"\$(?P<escaped>\$\{)|\$\{(?P<variable>[A-Za-z_]\w*)\}|\{(?P<name>[a-z]+)\}", re.ASCII)


def expand_placeholders[T](value: T, placeholders: Mapping[str, str], environ: Mapping[str, str]) -> T:
    """Return a copy of `value` with `placeholders` and the variables of `environ` expanded in every string.

    Substituted text is not expanded again. An undefined name is left unchanged, for a later pass, the shell or the
    client. `$${` escapes `${`. `${HOME}` expands to the run's home directory, as it does in a hook's shell, so that no
    add-on stores state in the user's home directory.
    """
    variables = {**environ, "HOME": placeholders["home"]} if "home" in placeholders else environ

    def get_replacement(match: re.Match[str]) -> str:
        if match["escaped"]:
            return match["escaped"]
        if match["variable"]:
            return variables.get(match["variable"], match[0])
        return placeholders.get(match["name"], match[0])

    return map_strings(value, lambda text: _PLACEHOLDER.sub(get_replacement, text))


def map_strings[T](value: T, function: Callable[[str], str]) -> T:
    """Return a copy of `value` with `function` applied to every string other than a dictionary key."""

    def map_node(node: Any) -> Any:
        match node:
            case str():
                return function(node)
            case list():
                return [map_node(item) for item in node]
            case dict():
                return {key: map_node(item) for key, item in node.items()}
            case msgspec.Struct():
                return type(node)(**map_node(msgspec.structs.asdict(node)))
        return node

    return cast(T, map_node(value))


def find_variable_names(value: object) -> list[str]:
    """Return the distinct names of the `${VAR}` references in `value`, in order of occurrence."""
    matches = _PLACEHOLDER.finditer(msgspec.json.encode(value).decode())
    return list(dict.fromkeys(match["variable"] for match in matches if match["variable"]))
