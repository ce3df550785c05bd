"""Errors that a user can fix. The command line prints them without a traceback and exits with status 2."""

from collections.abc import Iterable
lazy from difflib import get_close_matches


class TracebenchError(Exception):
    """Invalid input or usage. The message names the file, the key and the cause."""


class ConfigError(TracebenchError):
    """An invalid value in a user file. `key` is its key path, or "" for the whole file."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)  # Unpickling, as for an error from a Dask worker, calls `cls(*self.args)`.
        self.key = key
        self.message = message

    def __str__(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message


class StoreError(TracebenchError):
    """The store cannot be opened, read or written."""


class CorruptChainError(StoreError):
    """The rows of a chain differ from the rows that were written."""


class ChainTooLargeError(TracebenchError):
    """A chain exceeds the maximum size that the log can read."""


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match for `name` in `known`, or lists `known` if none is close."""
    names_by_casefold = {option.casefold(): option for option in sorted(known)}
    if not names_by_casefold:
        return "There are none."
    if matches := get_close_matches(name.casefold(), names_by_casefold, n=1):
        return f'Did you mean "{names_by_casefold[matches[0]]}"?'
    return f"Choose from: {', '.join(names_by_casefold.values())}."
