"""Translates JavaScript regular expressions, where their meaning differs from that of Python's."""

import re

_TOKEN = re.compile(r"\\u\{\w+\}|\\u[dD][89abAB]\w\w\\u\w{4}|\\k<\w+>|\\.|\[\^?\]|.", re.DOTALL)
_CLASS_TOKENS = {r"\d": "0-9", r"\w": "A-Za-z0-9_", r"\D": r"\x00-/:-\U0010ffff", "[": r"\[", "[]": r"\[]"}
_CLASS_TOKENS[r"\W"] = r"\x00-/:-@\[-^`{-\U0010ffff"
_ATOM_TOKENS = {rf"\{letter}": rf"(?a:\{letter})" for letter in "dDwWbB"} | {"[^]": r"[\s\S]", "[]": "(?!)"}


def translate_pattern(pattern: str, flags: str = "") -> str:
    """Return the Python equivalent of the JavaScript `pattern`, with its `flags` inline."""
    atoms = _ATOM_TOKENS if "m" in flags else _ATOM_TOKENS | {"$": r"\Z"}
    inline_flags = "".join(flag for flag in "ims" if flag in flags)
    parts = [f"(?{inline_flags})"] if inline_flags else []
    is_in_class = False
    for token in _TOKEN.findall(pattern):
        parts.append((_CLASS_TOKENS if is_in_class else atoms).get(token) or _translate_escape(token))
        is_in_class = token not in ("]", "[]", "[^]") if is_in_class else token == "["
    return "".join(parts)


def _translate_escape(token: str) -> str:
    if token.startswith(r"\u{"):
        return rf"\U{token[3:-1]:0>8}"
    if token.startswith(r"\k<"):
        return f"(?P={token[3:-1]})"
    if re.fullmatch(r"(\\u[0-9a-fA-F]{4}){2}", token):
        return bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be", "replace")
    return token
