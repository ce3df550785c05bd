import click

from tracebench.cli.options import batch_option, graders_option, json_option, open_store
from tracebench.cli.output import print_json, print_stderr, print_stdout
lazy from tracebench.compare.diff import diff
lazy from tracebench.report.diff import format_diff


@click.command()
@click.argument("before", type=int, required=False)
@click.argument("after", type=int, required=False)
@batch_option
@click.option("--baseline", metavar="ARM", help="The baseline of the verdicts. Default: the bench's.")
@graders_option
@click.option("--exit-code", is_flag=True, help="Exit 1 if a run or a verdict changed.")
@json_option
def command(
    before: int | None,
    after: int | None,
    batch: str | None,
    baseline: str | None,
    graders: tuple[str, ...],
    exit_code: bool,
    as_json: bool,
) -> None:
    """Show what changed between two gradings, and why.

    BEFORE and AFTER are numbers from `grade --list`. The default is the batch's last two.

    \b
    Example:
      tracebench diff --exit-code
    """
    result = diff(open_store(), batch, before, after, baseline=baseline, graders=graders)
    for line in result.notes:
        print_stderr(line)
    if as_json:
        print_json(result)
    else:
        print_stdout(format_diff(result))
    if exit_code and result.changed:
        raise SystemExit(1)
