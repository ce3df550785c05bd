"""Options, terminal output and gate enforcement shared by the commands that compare arms."""

import gc
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from tracebench.cli.options import graders_option, grading_option
from tracebench.cli.output import print_stderr
lazy from tracebench.compare.analysis import ComparisonOptions
lazy from tracebench.compare.build import build_report
lazy from tracebench.compare.gates import Gate, parse_gate
lazy from tracebench.compare.result import Report, Scope
lazy from tracebench.log.store import Store
lazy from tracebench.report.output import write_reports, write_summary
lazy from tracebench.report.terminal import render_profile, render_terminal


def _parse_gates(_: click.Context, __: click.Parameter, expressions: Sequence[str]) -> list[Gate]:
    return list(map(parse_gate, expressions))


fail_if_option = click.option(
    "--fail-if",
    "gates",
    multiple=True,
    metavar="GATE",
    callback=_parse_gates,
    help="Exit 1 if GATE is true or cannot be evaluated: worse, diverged, 'pass_rate<0.8', 'total_tokens>+10%'. "
    "Repeatable.",
)
summary_option = click.option(
    "--summary", type=click.Path(dir_okay=False, path_type=Path), help="Write a JSON summary to this file."
)
baseline_option = click.option(
    "--baseline", metavar="NAME", help="An arm, a batch or ARM@BATCH. Default: each arm's own baseline."
)
primary_option = click.option(
    "--primary",
    multiple=True,
    metavar="METRIC",
    help="A metric that decides the comparison. Default: the bench's. Repeatable.",
)
_REPORT_OPTIONS = (
    click.option(
        "--batch",
        "batches",
        multiple=True,
        metavar="NAME",
        help="Default: the latest batch. Repeat it to compare later batches with the first.",
    ),
    baseline_option,
    primary_option,
    click.option(
        "--max-repetitions",
        type=int,
        metavar="N",
        help="Allow for a look after every repetition up to N. Default: the looks that the batch recorded.",
    ),
    click.option("--margin", type=float, help="Equivalence margin, as a fraction. Default: the bench's margin."),
    click.option(
        "--vary",
        multiple=True,
        metavar="WHAT",
        help="A setting that may differ between arms, such as model. Repeatable.",
    ),
    click.option("-k", type=int, help="The k of pass@k and pass^k. Default: the minimum run count of a scenario."),
    fail_if_option,
    summary_option,
    grading_option,
    graders_option,
)


def add_report_options[Command: Callable[..., None]](command: Command) -> Command:
    """Add the options of `build_report_from_options` to `command`."""
    for option in reversed(_REPORT_OPTIONS):
        command = option(command)
    return command


def tune_runtime() -> None:
    """Reduce garbage collection and BLAS threads for the current command, which cuts its run time by a third.

    Only for short-lived commands that load large libraries and many grades, and create little garbage.
    """
    # No linear algebra is used, and idle BLAS threads busy-wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    context = click.get_current_context()
    context.call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(500_000)
    context.call_on_close(gc.freeze)


def build_report_from_options(
    store: Store,
    batches: Sequence[str],
    gates: Sequence[Gate],
    summary: Path | None,
    grading: int | None,
    graders: Sequence[str],
    **comparison_options: Any,
) -> Report:
    """Return the report of `batches`. If `summary` is set, also write the JSON summary and the report files."""
    tune_runtime()
    report = build_report(
        store,
        batches,
        ComparisonOptions(**comparison_options),
        gates=gates,
        grading=grading,
        graders=graders,
        on_note=print_stderr,
    )
    if summary:
        write_summary(store, report, summary, write_reports(store, report))
    return report


def print_comparison(report: Report, *, by: Sequence[Scope] = (), all_metrics: bool = False) -> None:
    """Print `report` to stdout, with a breakdown for each scope in `by`."""
    width, color = _detect_terminal()
    click.echo(render_terminal(report, width=width, color=color, scopes=by, all_metrics=all_metrics), nl=False)


def print_profile(report: Report, *, is_brief: bool = False) -> None:
    """Print the profile of `report` to stdout. One that `is_brief` follows a comparison, and is omitted if empty."""
    if is_brief and not report.profile.sources:
        return
    width, color = _detect_terminal()
    text = render_profile(report, width=width, color=color, is_brief=is_brief)
    click.echo(f"\n{text}" if is_brief else text, nl=False)


def _detect_terminal() -> tuple[int | None, bool]:
    """Return the width of stdout, or None if it is not a terminal, and whether it takes color."""
    if not sys.stdout.isatty():
        return None, False
    return shutil.get_terminal_size().columns, not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def enforce_gates(report: Report) -> None:
    """Print each gate of `report` that did not pass, and exit 1 if there is any."""
    unmet_gates = [gate for gate in report.gates if gate.status != "passed"]
    for gate in unmet_gates:
        status = "failed" if gate.status == "failed" else "cannot be evaluated"
        print_stderr(f'Gate "{gate.gate}" {status}: {gate.detail}.')
    if unmet_gates:
        raise SystemExit(1)
