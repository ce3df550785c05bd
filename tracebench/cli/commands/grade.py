from collections import Counter, defaultdict
from functools import partial
lazy from time import gmtime, strftime

import click

from tracebench.cli.options import batch_option, graders_option, json_option, open_store
from tracebench.cli.output import print_json, print_json_rows, print_stderr, print_stdout, print_table
from tracebench.text import format_count
lazy from tracebench.batch.model_judge import StoredBatchJudge, remove_judge
lazy from tracebench.batch.revalidation import revalidate_runs
lazy from tracebench.grading.cache import GradedBatch
lazy from tracebench.grading.regrade import regrade_batch
lazy from tracebench.log.gradings import GradingStore
lazy from tracebench.suite.bench_loader import load_bench


@click.command()
@batch_option
@click.option(
    "--scenarios",
    multiple=True,
    metavar="PATH",
    help="Edited scenarios, or a bench file or directory. They also apply to later gradings.",
)
@graders_option
@click.option("--drop-grader", "drop", multiple=True, metavar="NAME", help="Stop applying this custom grader.")
@click.option("--force", is_flag=True, help="Ignore cached grades.")
@click.option("--revalidate", is_flag=True, help="Rebuild each end state, and run the validators of --scenarios.")
@click.option("--judge", metavar="BENCH", help="Ask this bench's judge for the judgements that runs lack. It spends.")
@click.option("--drop-judge", is_flag=True, help="Grade the batch without its judge from now on.")
@click.option("--budget-usd", type=click.FloatRange(0, 1e9, min_open=True), metavar="USD", help="Caps --judge.")
@click.option("--budget-tokens", type=click.IntRange(1, 10**15), metavar="N", help="Caps --judge.")
@click.option("--list", "as_list", is_flag=True, help="List the stored gradings instead of grading.")
@json_option
def command(
    batch: str | None,
    scenarios: tuple[str, ...],
    graders: tuple[str, ...],
    drop: tuple[str, ...],
    force: bool,
    revalidate: bool,
    judge: str | None,
    drop_judge: bool,
    budget_usd: float | None,
    budget_tokens: int | None,
    as_list: bool,
    as_json: bool,
) -> None:
    """Grade stored runs from the log, with no client.

    Only runs affected by a changed parser, grader or scenario are regraded. `diff` then shows what changed.

    \b
    Example:
      tracebench grade --scenarios scenarios/
    """
    if as_list:
        if scenarios or graders or drop or force or revalidate or judge or drop_judge:
            raise click.UsageError("--list can be combined only with --batch and --json.")
        _print_gradings(batch, as_json)
        return
    revalidator = partial(revalidate_runs, progress=print_stderr) if revalidate else None
    if judge and drop_judge:
        raise click.UsageError("Choose one of --judge and --drop-judge.")
    if (budget_usd or budget_tokens) and not judge:
        raise click.UsageError("A budget needs --judge: nothing else in `grade` spends.")
    judge_step = None
    if judge:
        bench = load_bench(judge)
        graders += tuple(bench.file.graders)
        judge_step = StoredBatchJudge(bench, {"usd": budget_usd, "tokens": budget_tokens}, print_stderr)
    result = regrade_batch(
        open_store(),
        batch,
        scenarios=scenarios,
        graders=graders,
        drop=drop,
        force=force,
        revalidate=revalidator,
        judge=remove_judge if drop_judge else judge_step,
    )
    if as_json:
        print_json_rows(result.iter_grades())
    else:
        _print_summary(result)
    number = result.grading.number
    label = "Not stored" if number is None else f"Grading {number}"
    cached_count = result.grading.runs - result.replayed_count
    print_stderr(
        "\n".join([*result.notes, f"{label}: {result.replayed_count:,} replayed, {cached_count:,} from the cache."])
    )
    if judge_step and judge_step.problem:
        print_stderr(f"Stopped: {judge_step.problem}")
        raise SystemExit(1)


def _print_summary(result: GradedBatch) -> None:
    outcome_counts: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    reasons: Counter[str] = Counter()
    for grade in result.iter_grades():
        outcome_counts[grade.scenario, grade.arm, grade.tier]["replaced" if grade.replaced else grade.outcome] += 1
        if grade.invalid_reason and not grade.replaced:
            reasons[f"{grade.outcome_label}. {grade.explanation}"] += 1
    totals = sum(outcome_counts.values(), Counter[str]())
    columns = ["pass", "fail", "invalid"]
    if totals["replaced"]:
        columns.append("replaced")
    rows = ([*key, *(outcome_counts[key][column] for column in columns)] for key in sorted(outcome_counts))
    print_table(["scenario", "arm", "tier", *columns], rows)
    counts = ", ".join(f"{totals[column]:,} {column}" for column in columns)
    print_stdout(f'\n{format_count(totals.total(), "run")} in batch "{result.grading.batch}": {counts}.')
    for reason, count in sorted(reasons.items()):
        print_stdout(f"  {count:,} {reason}")


def _print_gradings(batch: str | None, as_json: bool) -> None:
    store = open_store()
    history = GradingStore(store).list_gradings(batch and store.resolve_batch(batch))
    if as_json:
        print_json(history)
        return
    print_table(
        ["grading", "batch", "time (UTC)", "runs", "fingerprint", "custom graders", "cause"],
        (
            [
                grading.number,
                grading.batch,
                strftime("%Y-%m-%d %H:%M:%S", gmtime(grading.time / 1e6)),
                grading.runs,
                grading.fingerprint[:12],
                ", ".join(grading.graders) or None,
                grading.cause,
            ]
            for grading in history
        ),
    )
