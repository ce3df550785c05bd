"""The SQL views of graded batches: read-only queries for `tracebench sql`, and the Parquet export."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, inspect
from msgspec.structs import asdict, astuple

from tracebench.compare import engine
from tracebench.errors import TracebenchError
from tracebench.graders.calls import CacheBreakRow, HookRow, McpRow, PartRow, RequestRow, ToolRow
from tracebench.graders.grade import Grade
from tracebench.grading.cache import GradedBatch

_CALL_ROW_TYPES: dict[str, type[Struct]] = {
    "tool_calls": ToolRow,
    "hooks": HookRow,
    "mcp_calls": McpRow,
    "requests": RequestRow,
    "request_parts": PartRow,
    "cache_breaks": CacheBreakRow,
}
VIEWS = ("runs", "phases", "checks", "facts", *_CALL_ROW_TYPES)
_SCALAR_TYPES = {inspect.BoolType: "boolean", inspect.IntType: "bigint", inspect.FloatType: "double"}
# DuckDB parses PIVOT as a MULTI statement. Any other MULTI statement can modify only the in-memory copy.
_ALLOWED_STATEMENT_TYPES = ("SELECT", "MULTI")


class QueryResult(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]


def query_batches(batches: Sequence[GradedBatch], sql: str) -> QueryResult:
    """Execute the SELECT statement `sql` on the views of `batches`, without access to files or the network."""
    if re.search("[\ud800-\udfff]", sql):
        raise TracebenchError("The query is not valid UTF-8.")
    with engine.open_connection() as connection:
        statements = connection.extract_statements(sql)
        if len(statements) != 1 or statements[0].type.name not in _ALLOWED_STATEMENT_TYPES:
            raise TracebenchError(f"sql is read-only: expected one SELECT statement on the views {', '.join(VIEWS)}.")
        _load_views(connection, batches, _find_referenced_views(connection, sql) or VIEWS)
        connection.execute(
            "set enable_external_access = false; set disabled_filesystems = 'LocalFileSystem'; "
            "set TimeZone = 'UTC'; set lock_configuration = true"
        )
        relation = connection.sql(sql)
        if relation is None:
            raise TracebenchError("sql is read-only: expected a statement that returns rows.")
        columns = relation.columns
        # DuckDB needs pytz, which is not a dependency, to return a value with a time zone. Cast those to text.
        casts = ["::text" if "TIME ZONE" in str(column_type) else "" for column_type in relation.types]
        if any(casts):
            relation = relation.project(", ".join(f"#{index}{cast}" for index, cast in enumerate(casts, 1)))
        return QueryResult(columns, relation.fetchall())


def export_parquet(batches: Sequence[GradedBatch], directory: Path, runs: Collection[str] | None = None) -> list[Path]:
    """Write one file per view of `batches` to `directory` and return the paths. `runs` selects runs by id."""
    paths = [directory / f"{view}.parquet" for view in VIEWS]
    with engine.open_connection() as connection:
        _load_views(connection, batches, VIEWS, runs)
        directory.mkdir(parents=True, exist_ok=True)
        for view, path in zip(VIEWS, paths, strict=True):
            target = engine.quote_literal(str(path.absolute()))
            connection.execute(f"copy {view} to {target} (format parquet, compression zstd)")
    return paths


def _find_referenced_views(connection: engine.Connection, sql: str) -> list[str]:
    """Return the views whose names occur in `sql`."""
    ((parse_tree,),) = connection.execute(f"select json_serialize_sql({engine.quote_literal(sql)})").fetchall()
    if msgspec.json.decode(parse_tree)["error"]:
        text = sql
    else:
        # `tool_calls` is also a column name, so remove column names and aliases.
        text = re.sub(r'"(column_names|alias)":(\[[^]]*\]|"\w*")', "", parse_tree)
    identifiers = set(re.findall(r"\w+", text.lower()))
    return [view for view in VIEWS if view in identifiers]


def _load_views(
    connection: engine.Connection,
    batches: Sequence[GradedBatch],
    views: Sequence[str],
    run_ids: Collection[str] | None = None,
) -> None:
    """Create a table for each of `views` from `batches`, limited to `run_ids` unless that is None."""
    grades = (run for batch in batches for run in batch.iter_grades() if run_ids is None or run.run in run_ids)
    rows = ({"position": position, **asdict(run)} for position, run in enumerate(grades))
    columns = {field.encode_name: _get_sql_type(field.type) for field in _get_fields(Grade)}
    with engine.create_temporary_view(connection, "grades", {"position": "bigint", **columns}, rows):
        connection.execute(f"create table identities as {engine.read_query('views/identities')}")
        for view in views:
            if view in _CALL_ROW_TYPES:
                _load_call_view(connection, batches, view)
            else:
                connection.execute(f"create table {view} as {engine.read_query(f'views/{view}')}")
        connection.execute("drop table identities")


def _load_call_view(connection: engine.Connection, batches: Sequence[GradedBatch], view: str) -> None:
    columns = {"run": "text", "position": "bigint"}
    columns |= {field.name: f"{_get_sql_type(field.type)}[]" for field in _get_fields(_CALL_ROW_TYPES[view])}
    with engine.create_temporary_view(connection, "calls", columns, _iter_call_columns(batches, view)):
        connection.execute(f"create table {view} as {engine.read_query('views/calls')}")


def _iter_call_columns(batches: Sequence[GradedBatch], view: str) -> Iterator[dict[str, object]]:
    """Yield one row per run, with a list per column of `view`. This loads much faster than one row per call."""
    names = _CALL_ROW_TYPES[view].__struct_fields__
    calls_by_run = (item for batch in batches for item in batch.iter_call_rows())
    for position, (run, calls) in enumerate(calls_by_run):
        if rows := getattr(calls, view):
            columns = zip(*map(astuple, rows), strict=True)
            yield {"run": run, "position": position, **dict(zip(names, columns, strict=True))}


def _get_fields(struct: type[Struct]) -> tuple[inspect.Field, ...]:
    info = inspect.type_info(struct)
    assert isinstance(info, inspect.StructType)
    return info.fields


def _get_sql_type(info: inspect.Type) -> str:
    """Return the DuckDB type for the msgspec type `info`."""
    match info:
        case inspect.UnionType(types=types):
            return _get_sql_type(next(option for option in types if not isinstance(option, inspect.NoneType)))
        case inspect.ListType(item_type=item):
            return f"{_get_sql_type(item)}[]"
        case inspect.DictType(key_type=inspect.LiteralType(values=keys), value_type=value):
            return _format_struct_type(dict.fromkeys(map(str, keys), value))
        case inspect.DictType(value_type=value):
            return f"map(text, {_get_sql_type(value)})"
        case inspect.StructType(fields=fields):
            return _format_struct_type({field.encode_name: field.type for field in fields})
    return _SCALAR_TYPES.get(type(info), "text")


def _format_struct_type(members: dict[str, inspect.Type]) -> str:
    return "struct(" + ", ".join(f'"{name}" {_get_sql_type(member)}' for name, member in members.items()) + ")"
