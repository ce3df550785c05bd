"""An in-memory DuckDB connection with bulk loading and deterministic results."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryFile

import duckdb
import msgspec

from tracebench.errors import TracebenchError

Connection = duckdb.DuckDBPyConnection

_ROWS_PER_WRITE = 500
_DEFAULT_OBJECT_BYTES = 1 << 24


@contextmanager
def open_connection() -> Iterator[Connection]:
    """Yield a connection to a new in-memory database. DuckDB errors are raised as TracebenchError."""
    config: dict[str, str | bool | int | float | list[str]] = {
        "threads": 1,  # With more threads, the order of rows and of floating-point sums is nondeterministic.
        "temp_directory": "",
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "allow_persistent_secrets": False,
        "python_enable_replacements": False,
    }
    try:
        with duckdb.connect(config=config) as connection:
            connection.execute("set enable_progress_bar = false")
            yield connection
    except duckdb.Error as error:
        raise TracebenchError(str(error)) from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # DuckDB converts KeyboardInterrupt to this error.
            raise KeyboardInterrupt from None
        raise


def quote_literal(text: str) -> str:
    """Return `text` as an SQL string literal. A bound parameter would make DuckDB import pandas, if installed."""
    return "'" + text.replace("'", "''") + "'"


@contextmanager
def create_temporary_view(
    connection: Connection, name: str, columns: Mapping[str, str], rows: Iterable[object]
) -> Iterator[None]:
    """Create the view `name` of `rows`, which must encode as JSON objects, and drop it on exit.

    `columns` maps column names to SQL types. The rows go through a file, which is DuckDB's fastest input by far.
    """
    types = ", ".join(f"{quote_literal(column)}: {quote_literal(sql_type)}" for column, sql_type in columns.items())
    encoder = msgspec.json.Encoder()
    max_object_bytes = _DEFAULT_OBJECT_BYTES
    # On Linux, DuckDB can open an unlinked file through /proc, so not even SIGKILL leaves a file behind.
    is_unlinked = sys.platform == "linux"
    with TemporaryFile() if is_unlinked else NamedTemporaryFile(prefix="tracebench-") as file:
        path = f"/proc/self/fd/{file.fileno()}" if is_unlinked else file.name
        for block in batched(rows, _ROWS_PER_WRITE, strict=False):
            max_object_bytes = max(max_object_bytes, file.write(encoder.encode_lines(block)))
        file.flush()
        connection.execute(
            f"create view {name} as from read_json({quote_literal(path)}, format = 'newline_delimited', "
            f"hive_partitioning = false, maximum_object_size = {max_object_bytes}, columns = {{{types}}})"
        )
        yield
        connection.execute(f"drop view {name}")


def load_table(connection: Connection, table: str, columns: Mapping[str, str], rows: Iterable[object]) -> None:
    with create_temporary_view(connection, "incoming", columns, rows):
        connection.execute(f"create table {table} as from incoming")


def read_query(name: str) -> str:
    """Return the SQL in `queries/NAME.sql`."""
    return (Path(__file__).parent / "queries" / f"{name}.sql").read_text(encoding="utf-8")


def execute_query_file(connection: Connection, name: str) -> Connection:
    return connection.execute(read_query(name))
