from collections.abc import Sequence

import click

from tracebench.cli.options import json_option
from tracebench.cli.output import print_json, print_stdout
from tracebench.text import format_count
lazy from tracebench.check.finding import group_warnings
lazy from tracebench.check.run import check_specs
lazy from tracebench.cli.progress import InterruptEvent, format_finding


@click.command()
@click.argument("specs", metavar="[BENCH or SCENARIO]...", nargs=-1, type=click.Path())
@click.option("--arm", "arms", multiple=True, metavar="NAME", help="Check only this arm. Repeatable.")
@json_option
def command(specs: Sequence[str], arms: Sequence[str], as_json: bool) -> None:
    """Validate, lint and preflight, without calling a real model.

    Accepts benches (default: bench.toml), scenario files, directories and builtin:NAME. Exits 1 if a preflight check
    fails. Lint findings and a missing login are warnings.

    \b
    Example:
      tracebench check builtin:memory
    """
    findings = []
    with InterruptEvent().handle_signals(raise_exit=True):
        for finding in check_specs(specs or ["bench.toml"], arms):
            findings.append(finding)
            if not as_json and finding.status != "warning":
                print_stdout(format_finding(finding))
    failure_count = sum(finding.status == "failed" for finding in findings)
    warnings = group_warnings(findings)
    if as_json:
        print_json(findings)
    elif failure_count or warnings:
        for warning in warnings:
            print_stdout(format_finding(warning))
        print_stdout(f"{format_count(failure_count, 'failure')}, {format_count(len(warnings), 'warning')}.")
    else:
        print_stdout("All checks passed.")
    if failure_count:
        raise SystemExit(1)
