import math
import sys
from itertools import chain
from pathlib import Path

import click

from tracebench.cli.options import add_import_target_options, open_store, print_import_summary
lazy from tracebench.exchange.external_run import record_manual_metrics, record_stream
lazy from tracebench.exchange.importer import ImportTarget
lazy from tracebench.grading.cache import load_grade
lazy from tracebench.log.records import ManualMetrics
lazy from tracebench.suite.scenario_loader import load_task

_COUNT = click.IntRange(0, 10**15)


@click.command()
@add_import_target_options
@click.option("--batch", metavar="NAME", help="Default: imported, or manual for manual metrics.")
@click.option("--model", metavar="NAME", help="The model name for the run's stamp.")
@click.option("--duration", type=click.FloatRange(0, 1e12), metavar="MS", help="Manual metric: the duration.")
@click.option("--tool-calls", type=_COUNT, metavar="N", help="Manual metric: the tool call count.")
@click.option("--tokens", type=_COUNT, metavar="N", help="Manual metric: the total token count.")
@click.option("--success", is_flag=True, help="Manual outcome: the task succeeded.")
@click.option("--failure", is_flag=True, help="Manual outcome: the task failed.")
@click.option(
    "--workspace",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The agent's work tree, in which to capture the patch and run the validators.",
)
def command(
    scenario: str,
    scenario_id: str | None,
    arm: str,
    client: str | None,
    batch: str | None,
    model: str | None,
    duration: float | None,
    tool_calls: int | None,
    tokens: int | None,
    success: bool,
    failure: bool,
    workspace: Path | None,
) -> None:
    """Record one session that runs outside tracebench.

    Records the client's stream from stdin as it arrives. With manual metrics instead, it stores them as tier manual,
    and all other metrics are null.

    \b
    Example:
      codex exec --json "Which limit did we choose?" | tracebench record --scenario retry.json --arm notes
      tracebench record --scenario retry.json --arm notes --client cursor --duration 41000 --success
    """
    if success and failure:
        raise click.UsageError("Give --success or --failure, not both.")
    if duration is not None and math.isnan(duration):
        raise click.BadParameter("expected a number, got nan.", param_hint="--duration")
    metrics = ManualMetrics(
        success=success if success or failure else None,
        duration_ms=duration,
        tool_calls=tool_calls,
        total_tokens=tokens,
    )
    task = load_task(scenario, scenario_id)
    has_metrics = metrics != ManualMetrics()
    first_line = b"" if has_metrics or sys.stdin.isatty() else sys.stdin.buffer.readline()
    is_manual = not first_line
    # With only --workspace, the run is an editor session that is graded by its checks alone.
    if is_manual and not has_metrics and workspace is None:
        raise click.UsageError(
            "Standard input is empty. Pipe in a client's stream, or pass an option such as --success."
        )
    target = ImportTarget(open_store(create=True), batch or ("manual" if is_manual else "imported"), task, arm)
    if is_manual:
        run = record_manual_metrics(target, metrics, client or "generic", model, workspace)
    else:
        run = record_stream(target, chain([first_line], sys.stdin.buffer), client, model, workspace)
    grade, _ = load_grade(target.store, run)
    print_import_summary(target, f"Recorded run {run[:12]}: {grade.outcome.upper()}. {grade.explanation}")
