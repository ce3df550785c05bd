"""Typed access to the query parameters of a request, and pagination."""

from typing import NamedTuple

from tracebench.errors import TracebenchError

_MAX_NUMBER = 1e15


class Query(NamedTuple):
    values: dict[str, list[str]]

    def get_text(self, name: str) -> str | None:
        """Return the last value of the parameter `name`, or None if it is absent."""
        return self.values.get(name, [None])[-1]

    def get_float(self, name: str) -> float | None:
        if (text := self.get_text(name)) is None:
            return None
        try:
            if abs(number := float(text)) < _MAX_NUMBER:
                return number
        except ValueError:
            pass
        raise TracebenchError(f'Query parameter {name}: expected a number below {_MAX_NUMBER:g}, got "{text}".')

    def get_int(self, name: str) -> int | None:
        number = self.get_float(name)
        return None if number is None else int(number)

    def get_column(self, column_count: int, parameter: str = "column") -> int:
        """Return the index of the run that `parameter` selects, of `column_count` runs side by side."""
        return column_count - 1 if self.get_int(parameter) else 0

    def get_page(self, total: int, size: int, default_index: int | None = None, parameter: str = "start") -> Page:
        """Return the page that `parameter` selects, or else the one that contains `default_index`."""
        if (start := self.get_int(parameter)) is None:
            start = (default_index or 0) // size * size
        start = max(min(start, (total - 1) // size * size), 0)
        return Page(start, min(start + size, total), total, size)


class Page(NamedTuple):
    start: int
    stop: int
    total: int
    size: int
