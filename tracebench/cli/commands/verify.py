import click

from tracebench.cli.options import json_option, open_store
from tracebench.cli.output import print_json, print_stdout
from tracebench.text import format_count
lazy from tracebench.log.verify import verify_store


@click.command()
@json_option
def command(as_json: bool) -> None:
    """Check the log's hash chains, and print its digest.

    Exits 1 on a changed, removed or reordered event, a truncated chain or a missing run.

    \b
    Example:
      tracebench verify
    """
    result = verify_store(open_store())
    if as_json:
        print_json(result)
    elif result.problems:
        print_stdout("\n".join([*result.problems, f"FAILED: {format_count(len(result.problems), 'problem')}."]))
    else:
        unsealed = f", {len(result.unsealed)} interrupted or still recording" if result.unsealed else ""
        print_stdout(f"OK: {format_count(result.events, 'event')} in {format_count(result.chains, 'chain')}{unsealed}.")
        print_stdout(f"{result.digest}  the whole store")
        for batch, digest in result.batches.items():
            print_stdout(f"{digest}  batch {batch}")
    if result.problems:
        raise SystemExit(1)
