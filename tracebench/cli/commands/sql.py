from collections.abc import Sequence

import click

from tracebench.cli.comparing import tune_runtime
from tracebench.cli.options import graders_option, grading_option, json_option, open_store
from tracebench.cli.output import print_stderr, print_stdout, print_table
lazy from tracebench.compare.sql import query_batches
lazy from tracebench.grading.cache import load_batch_gradings
lazy from tracebench.report import rows


@click.command()
@click.argument("query")
@click.option("--batch", "batches", multiple=True, metavar="NAME", help="Default: the latest batch. Repeatable.")
@click.option("--all-batches", is_flag=True, help="Query every batch in the store.")
@click.option(
    "--format", "format_name", type=click.Choice(["table", "json", "csv"], case_sensitive=False), default="table"
)
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@grading_option
@graders_option
def command(
    query: str,
    batches: Sequence[str],
    all_batches: bool,
    format_name: str,
    as_json: bool,
    as_csv: bool,
    grading: int | None,
    graders: Sequence[str],
) -> None:
    """Query graded runs with DuckDB's SQL. Read-only.

    The views are runs, phases, checks, facts, tool_calls, hooks, mcp_calls, requests, request_parts and cache_breaks.
    `describe runs` lists a view's columns.

    \b
    Example:
      tracebench sql "select arm, outcome, count(*) from runs group by all order by all"
    """
    tune_runtime()
    if as_json and as_csv:
        raise click.UsageError("Choose --json or --csv.")
    store = open_store()
    all_names = store.list_batches()
    gradings = load_batch_gradings(store, all_names if all_batches else batches, grading, graders, print_stderr)
    if len(all_names) > 1 and not batches and not all_batches:
        print_stderr(f"Batch {gradings[0].grading.batch}, one of {len(all_names)}. --all-batches queries them all.")
    result = query_batches(gradings, query)
    if as_json or format_name == "json":
        print_stdout(rows.format_json(*result))
    elif as_csv or format_name == "csv":
        print_stdout(rows.format_csv(*result))
    else:
        print_table(result.columns, ([rows.format_cell(cell) for cell in row] for row in result.rows))
