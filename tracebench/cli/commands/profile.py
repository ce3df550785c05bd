from collections.abc import Sequence

import click

from tracebench.cli.comparing import baseline_option, print_profile, tune_runtime
from tracebench.cli.options import batch_option, graders_option, grading_option, json_option, open_store
from tracebench.cli.output import print_json, print_stderr
lazy from tracebench.compare.analysis import ComparisonOptions
lazy from tracebench.compare.build import build_report


@click.command()
@batch_option
@baseline_option
@grading_option
@graders_option
@json_option
def command(
    batch: str | None, baseline: str | None, grading: int | None, graders: Sequence[str], as_json: bool
) -> None:
    """Show where each arm's input tokens go, against its baseline, and what broke the prompt cache.

    \b
    Example:
      tracebench profile
    """
    tune_runtime()
    options = ComparisonOptions(baseline=baseline)
    batches = [batch] if batch else []
    report = build_report(open_store(), batches, options, grading=grading, graders=graders, on_note=print_stderr)
    if as_json:
        print_json(report.profile)
    else:
        print_profile(report)
