import re
from collections.abc import Sequence

import click

from tracebench.cli.comparing import baseline_option, primary_option
from tracebench.cli.options import batch_option, graders_option, json_option, open_store
from tracebench.cli.output import print_json, print_stderr, print_stdout
lazy from tracebench.cli.forecasts import format_forecast
lazy from tracebench.compare.analysis import ComparisonOptions
lazy from tracebench.compare.power import forecast_batch
lazy from tracebench.grading.cache import load_grading


def _parse_effect(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*[+-]?(\d*\.?\d+)\s*(%?)\s*", text)
    effect = float(f"{match[1]}e-2" if match[2] else match[1]) if match else 0
    if not 0 < effect < 1:
        raise click.BadParameter(f"expected a percentage between 0% and 100%, such as 10% or 0.1, got {text}.")
    return effect


@click.command()
@batch_option
@click.option(
    "--effect",
    callback=_parse_effect,
    metavar="PERCENT",
    help="The saving to detect, or the points of a rate. Default: the bench's margin.",
)
@primary_option
@baseline_option
@click.option("-j", "--jobs", type=click.IntRange(1), default=1, metavar="N", help="Concurrent runs, for the time.")
@graders_option
@json_option
def command(
    batch: str | None,
    effect: float | None,
    primary: Sequence[str],
    baseline: str | None,
    jobs: int,
    graders: Sequence[str],
    as_json: bool,
) -> None:
    """Forecast from a pilot batch the repetitions, cost and time that a verdict needs.

    \b
    Example:
      tracebench power --batch pilot --effect 10%
    """
    options = ComparisonOptions(baseline=baseline, primary=primary)
    pilot = load_grading(open_store(), batch, None, graders)
    for note in pilot.notes:
        print_stderr(note)
    forecasts = forecast_batch(list(pilot.iter_grades()), options, effect, jobs=jobs)
    if as_json:
        print_json(forecasts)
        return
    print_stdout("\n\n".join(map(format_forecast, forecasts)))
    print_stdout(
        "\nThe ranges are 90%. A pilot tends to miss rare expensive runs, so budget for the upper end:\n"
        f"  tracebench run --until-verdict -n {max(forecast.repetitions_high for forecast in forecasts)}"
    )
