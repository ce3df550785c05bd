import sys

import click

from tracebench.cli.options import open_store
from tracebench.cli.output import print_stderr
from tracebench.text import escape_controls
lazy from tracebench.log.events import Event
lazy from tracebench.log.request_deltas import restore_requests

_DEFAULT_KINDS = {"transcript": "file", "model": "request", "workspace": "patch"}


@click.command()
@click.argument("run")
@click.option("--phase", type=click.Choice(["setup", "continuation"]), help="Default: both.")
@click.option(
    "--source",
    type=click.Choice(["client", "transcript", "hook", "mcp", "model", "workspace", "harness"]),
    help="Default: client, or transcript for an imported session file. workspace prints the agent's patch.",
)
@click.option(
    "--kind", metavar="KIND", help="The event kind, such as stderr, prompt or request. Default: the source's output."
)
@click.option("--origin", metavar="NAME", help="Only this process or file; `show --events` lists them.")
def command(run: str, phase: str | None, source: str | None, kind: str | None, origin: str | None) -> None:
    """Print a run's client output, byte for byte.

    On a terminal, control sequences are escaped.

    \b
    Example:
      tracebench cat 3f9a --phase continuation > capture.jsonl
    """
    store = open_store()
    all_events = store.read_events(store.get_run(run).id)
    if not source:
        sources = {event.source for event in all_events}
        source = "transcript" if "transcript" in sources and "client" not in sources else "client"
    if source == "model" and not kind and any(event.kind == "served" for event in all_events):
        kind = "served"  # A rehearsal's ledger.
    kind = kind or _DEFAULT_KINDS.get(source, "stdout")
    if kind == "patch":  # Select one patch by its origin: concatenated patches would not apply.
        origin = origin or phase or "continuation"
        phase = None
    if kind == "request":
        all_events = list(restore_requests(all_events))
    events = [
        event
        for event in all_events
        if (event.source, event.kind) == (source, kind)
        and phase in (None, event.phase)
        and origin in (None, event.origin)
    ]
    if not events:
        print_stderr(f"The run has no matching event with source {source} and kind {kind}.")
    for data in map(_get_output_bytes, events):
        if sys.stdout.isatty():
            data = escape_controls(data.decode(errors="backslashreplace")).encode()
        sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _get_output_bytes(event: Event) -> bytes:
    """Return the data of `event`, adding a newline to the records that tracebench itself wrote."""
    if event.kind == "request":  # JSON has a line break only as whitespace, so each body can have one line.
        return event.data.replace(b"\r", b"").replace(b"\n", b"") + b"\n"
    verbatim = event.source == "transcript" or event.kind in ("stdin", "stdout", "stderr", "patch", "file", "memory")
    return event.data if verbatim else event.data + b"\n"
