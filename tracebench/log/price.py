"""The price of one model request, recorded with it so that regrading never changes its cost."""

from tracebench.log.records import Record


class Price(Record, kw_only=True, tag="price"):
    """The rates that applied to one request, in dollars per million tokens. It shares the request's origin."""

    model: str
    table: str
    """`bench`, or the bundled table with its version."""
    date: str | None = None
    input: float | None = None
    cache_write: float | None = None
    long_cache_write: float | None = None
    """For a cache entry that lasts one hour. Null if `cache_write` applies to it."""
    cache_read: float | None = None
    output: float | None = None
    web_search: float | None = None
    """In dollars per thousand searches."""
