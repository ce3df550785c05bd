import math
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tracebench.cli.comparing import (
    enforce_gates,
    fail_if_option,
    primary_option,
    print_comparison,
    print_profile,
    summary_option,
)
from tracebench.cli.options import get_store_path, open_store
from tracebench.cli.output import print_stderr, print_stdout, print_table
from tracebench.text import format_count
lazy from tracebench.batch.plan import Batch, BatchRequest, plan_batch
lazy from tracebench.batch.scheduler import BatchResult, ResumableStoreError
lazy from tracebench.cli.forecasts import describe_expected_spend, describe_saving
lazy from tracebench.cli.playback import confirm_recordings, print_divergences
lazy from tracebench.cli.progress import InterruptEvent, format_plan, record_with_progress
lazy from tracebench.compare.build import build_report
lazy from tracebench.compare.gates import Gate, validate_gate_arms
lazy from tracebench.compare.result import Report
lazy from tracebench.errors import StoreError
lazy from tracebench.log.store import Store, list_store_paths
lazy from tracebench.report.output import write_reports, write_summary
lazy from tracebench.suite.bench_loader import load_bench
lazy from tracebench.suite.selection import Selection


def _parse_shard(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"expected I/N with I from 1 to N, such as 2/4, got {text}.")
    return int(match[1]), int(match[2])


def _validate_positive(_: click.Context, __: click.Parameter, number: float | None) -> float | None:
    if number is not None and not 0 < number < math.inf:
        raise click.BadParameter(f"expected a finite number above 0, got {number}.")
    return number


_FILE = click.Path(path_type=Path)


@click.command()
@click.argument("bench", type=_FILE, default="bench.toml")
@click.option("--arm", "arms", multiple=True, metavar="NAME", help="Only this arm. Repeatable.")
@click.option("--scenario", "scenarios", multiple=True, metavar="ID", help="Only this id or pattern. Repeatable.")
@click.option("-n", "--repetitions", type=click.IntRange(1), metavar="N", help="Default: the bench's.")
@click.option(
    "--until-verdict",
    is_flag=True,
    help="Stop each arm once its primary metrics are decided, from 5 repetitions up to -n.",
)
@primary_option
@click.option("-j", "--jobs", type=click.IntRange(1, 256), metavar="N", help="Concurrent runs per machine.")
@click.option("--batch", metavar="NAME", help="Default: a new batch, or with --resume the latest one.")
@click.option("--smoke", is_flag=True, help="Only the smoke scenarios, once each.")
@click.option("--rehearse", is_flag=True, help="Run the real client against a scripted model, with no cost or login.")
@click.option("--script", type=_FILE, metavar="FILE", help="The scripted model's responses.")
@click.option("--simulate", is_flag=True, help="Use fixture trajectories instead of a client.")
@click.option("--playback", metavar="BATCH", help="Serve the stored responses of BATCH to the client, with no cost.")
@click.option("--resume", is_flag=True, help="Record the remaining runs of a batch.")
@click.option(
    "--timeout-scale", type=float, callback=_validate_positive, metavar="FACTOR", help="Multiplies every timeout."
)
@click.option(
    "--budget-usd", type=float, callback=_validate_positive, metavar="USD", help="Maximum total cost of the batch."
)
@click.option("--budget-tokens", type=click.IntRange(1, 10**15), metavar="N", help="Maximum total tokens of the batch.")
@click.option("-y", "--yes", is_flag=True, help="Skip the confirmation prompt for a paid batch or a merged recording.")
@click.option("--dry-run", is_flag=True, help="Print the plan and exit.")
@click.option("--no-preflight", is_flag=True, help="Skip the preflight of the arms' hooks, servers and commands.")
@click.option("--shard", callback=_parse_shard, metavar="I/N", help="Only the I-th of N parts. Needs --batch.")
@click.option("--scheduler", metavar="ADDRESS", help="Distribute the runs over this Dask cluster.")
@summary_option
@fail_if_option
def command(
    bench: Path,
    jobs: int | None,
    yes: bool,
    dry_run: bool,
    no_preflight: bool,
    scheduler: str | None,
    summary: Path | None,
    gates: Sequence[Gate],
    **request_options: Any,
) -> None:
    """Record a batch, then grade and compare it.

    Exits 0 regardless of the runs' outcomes, and 1 if the preflight or a gate fails or the batch cannot finish.

    \b
    Example:
      tracebench run bench.toml --rehearse -n 1
    """
    request = _create_request(**request_options)
    store_path = get_store_path()
    loaded_bench = load_bench(bench, excluded_paths=list_store_paths(store_path))
    store = open_store(create=True) if store_path.exists() else None
    batch = plan_batch(loaded_bench, request, store)
    if batch.recordings and (scheduler or batch.header.shard or request.until_verdict):
        raise click.UsageError("--playback cannot be combined with --scheduler, --shard or --until-verdict.")
    if not batch.recordings and any(gate.on_divergence for gate in gates):
        raise click.UsageError("--fail-if diverged needs --playback.")
    validate_gate_arms(gates, {run.arm for run in (*batch.header.plan, *(attempt.run for attempt in batch.attempts))})
    if dry_run:
        print_stdout(format_plan(batch))
        if store:
            for text in describe_expected_spend(store, batch, jobs or 1):
                print_stdout(text)
        rows = ((run.scenario, run.repetition, run.arm) for run in batch.remaining_runs)
        print_table(("scenario", "repetition", "arm"), rows)
        return
    print_stderr(format_plan(batch))
    if summary:
        summary.parent.mkdir(parents=True, exist_ok=True)
    if batch.recordings and batch.remaining_runs:
        confirm_recordings(batch.recordings, yes=yes)
    if (batch.paid_arms or batch.uses_judge) and not yes and sys.stdin.isatty():
        click.confirm("Start?", abort=True, err=True)

    store = store or open_store(create=True)
    interrupt = InterruptEvent()
    result = BatchResult()
    resume_command = f"  {_format_resume_command(bench, batch, request.script)}"
    try:
        if batch.remaining_runs or batch.uses_judge:
            result = record_with_progress(
                store, batch, interrupt, jobs=jobs, scheduler=scheduler, preflight=not no_preflight
            )
    except ResumableStoreError as error:
        raise StoreError(
            f"{error}\nThe batch has stopped. After fixing the cause, resume with:\n{resume_command}"
        ) from error
    if interrupt.exit_code:
        print_stderr(f"Interrupted. Resume with:\n{resume_command}")
        raise SystemExit(interrupt.exit_code)
    if result.stop_reason:
        if batch.header.batch in store.list_batches():  # The judge's trial can stop a batch before its first run.
            _report_batch(store, batch, gates, summary)
        print_stderr(f"Stopped: {result.stop_reason}\nResume with:\n{resume_command}")
        raise SystemExit(1)
    report = _report_batch(store, batch, gates, summary)
    if result.last_look:
        print_stderr("\n".join(describe_saving(store, batch, result.last_look, result.skipped_runs, jobs or 1)))
    if result.unfinished_count:
        runs = format_count(result.unfinished_count, "run")
        print_stderr(f"{runs} failed for a reason outside the arm. Retry with:\n{resume_command}")
    enforce_gates(report)


def _create_request(
    arms: Sequence[str],
    scenarios: Sequence[str],
    repetitions: int | None,
    smoke: bool,
    shard: tuple[int, int] | None,
    rehearse: bool,
    simulate: bool,
    **options: Any,
) -> BatchRequest:
    if rehearse and simulate:
        raise click.UsageError("Choose one of --rehearse and --simulate.")
    if options["playback"] is not None:
        if rehearse or simulate:
            raise click.UsageError("--playback cannot be combined with --rehearse or --simulate.")
        options["tier"] = "playback"
    if shard and not options["batch"]:
        raise click.UsageError("--shard needs --batch, with the same name for every shard.")
    selection = Selection(arms=arms, scenarios=scenarios, repetitions=repetitions, smoke=smoke, shard=shard)
    if rehearse:
        options["tier"] = "rehearsal"
    elif simulate:
        options["tier"] = "simulated"
    return BatchRequest(selection=selection, **options)


def _format_resume_command(bench: Path, batch: Batch, script: Path | None) -> str:
    """Return the command that resumes `batch`. It omits the selection, tier and budgets, which the batch stores."""
    context = click.get_current_context()
    options = {name: context.params[name] for name in ("jobs", "scheduler", "summary")}
    options |= {"script": script, "store": context.meta.get("store")}
    if batch.header.shard:
        options["shard"] = "/".join(map(str, batch.header.shard))
    argv = ["tracebench", "run", str(bench), "--resume", "--batch", batch.header.batch]
    for name, value in options.items():
        if value:
            argv += [f"--{name}", str(value)]
    for gate in context.params["gates"]:
        argv += ["--fail-if", gate.text]
    if context.params["no_preflight"]:
        argv.append("--no-preflight")
    return shlex.join(argv)


def _report_batch(store: Store, batch: Batch, gates: Sequence[Gate], summary: Path | None) -> Report:
    """Build, write and print the report of `batch`, and return it."""
    report = build_report(store, [batch.header.batch], gates=gates, graders=batch.graders, on_note=print_stderr)
    path = write_reports(store, report)
    print_comparison(report)
    print_divergences(store, report, batch.graders)
    if "rehearsal" in report.tiers:
        print_profile(report, is_brief=True)
    print_stderr(f"Report: {path}")
    if summary:
        write_summary(store, report, summary, path)
    return report
