from pathlib import Path

import click

from tracebench.cli.options import graders_option, open_store
from tracebench.cli.output import print_stderr, print_stdout
lazy from tracebench.compare.sql import export_parquet
lazy from tracebench.exchange import exporter
lazy from tracebench.graders.facts import iter_questions
lazy from tracebench.grading.amendments import RunChain
lazy from tracebench.grading.cache import load_batch_gradings, replay_run
lazy from tracebench.grading.custom import load_graders
lazy from tracebench.grading.judge_log import JudgeLog
lazy from tracebench.log.store import Store
lazy from tracebench.log.transfer import export_store
lazy from tracebench.report.output import write_output


@click.command()
@click.argument("runs", nargs=-1)
@click.option("--format", "format_name", required=True, type=click.Choice(["fixture", "atif", "parquet", "store"]))
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), help="The output directory, or a new file for a store."
)
@click.option("--batch", "batches", multiple=True, metavar="NAME", help="Default: the latest batch.")
@click.option("--arm", "arms", multiple=True, metavar="NAME", help="Only this arm's runs.")
@click.option("--scenario", "scenarios", multiple=True, metavar="ID", help="Only this scenario's runs.")
@click.option("--without", multiple=True, metavar="RUN", help="Exclude this run.")
@graders_option
def command(
    runs: tuple[str, ...],
    format_name: str,
    output: Path | None,
    batches: tuple[str, ...],
    arms: tuple[str, ...],
    scenarios: tuple[str, ...],
    without: tuple[str, ...],
    graders: tuple[str, ...],
) -> None:
    """Write runs as fixtures, ATIF, Parquet or a smaller store.

    Exports the selected RUNS and batches (default: the latest batch), and prints the output paths. The ATIF of a single
    run is written to stdout, or to --output if it ends in .json.

    \b
    Example:
      tracebench export --format fixture --arm notes -o fixtures
    """
    store = open_store()
    excluded_ids = {store.get_run(prefix).id for prefix in without}
    selected_runs = [
        run for run in exporter.select_runs(store, runs, batches, arms, scenarios) if run.id not in excluded_ids
    ]
    if not selected_runs:
        raise click.UsageError("The selection contains no run to export.")
    if format_name == "atif" and len(selected_runs) == 1 and (output is None or output.suffix == ".json"):
        document = exporter.format_atif(store, selected_runs[0])
        if output is None:
            print_stdout(document)
            return
        write_output(store, output, document)
        paths = [output]
    elif output is None:
        raise click.UsageError(f"--format {format_name} requires -o PATH.")
    elif format_name == "store":
        export_store(store, selected_runs, output, _list_judge_chains(store, selected_runs))
        paths = [output]
    elif format_name == "parquet":
        gradings = load_batch_gradings(
            store, [run.header.batch for run in selected_runs], graders=graders, on_note=print_stderr
        )
        paths = export_parquet(gradings, output, {run.id for run in selected_runs})
    elif format_name == "atif":
        paths = list(exporter.export_atif(store, selected_runs, output))
    else:
        paths = list(exporter.export_fixtures(store, selected_runs, output, load_graders(graders)))
    print_stdout("\n".join(map(str, paths)))


def _list_judge_chains(store: Store, runs: list[RunChain]) -> list[str]:
    """Return the ids of the judge chains that grade `runs`. The others contain the answers of other runs."""
    chain_ids = []
    for batch in {run.header.batch for run in runs}:
        replays = (replay_run(store, run.id) for run in runs if run.header.batch == batch)
        answers = ((run.header.scenario, question.answer) for run in replays for question in iter_questions(run))
        chain_ids += JudgeLog(store, batch).select_chains(answers)
    return chain_ids
