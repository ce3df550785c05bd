from collections.abc import Sequence
from typing import Any

import click

from tracebench.cli.comparing import add_report_options, build_report_from_options, enforce_gates, print_comparison
from tracebench.cli.options import json_option, open_store
from tracebench.cli.output import print_json
lazy from tracebench.compare.result import Scope


@click.command()
@add_report_options
@click.option(
    "--by",
    multiple=True,
    type=click.Choice(["scenario", "category", "difficulty", "retrieval_class"]),
    help="Add a breakdown by this field. Repeatable.",
)
@click.option("--all-metrics", is_flag=True, help="Show all metrics, not only the headline ones.")
@json_option
def command(by: Sequence[Scope], all_metrics: bool, as_json: bool, **options: Any) -> None:
    """Compare each arm with its baseline, with intervals and verdicts.

    \b
    Example:
      tracebench compare --by scenario
    """
    report = build_report_from_options(open_store(), **options)
    if as_json:
        print_json(report)
    else:
        print_comparison(report, by=by, all_metrics=all_metrics)
    enforce_gates(report)
