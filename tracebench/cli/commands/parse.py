from pathlib import Path

import click

from tracebench.cli.output import print_json
lazy from tracebench.parsers.capture import read_capture
lazy from tracebench.parsers.metrics import compute_metrics
lazy from tracebench.parsers.phase import parse_phase


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--client", metavar="NAME", help="Default: detected from the content.")
@click.option(
    "--transcript",
    "transcripts",
    type=click.Path(path_type=Path),
    multiple=True,
    metavar="FILE",
    help="A session file of the same run. Repeatable.",
)
def command(file: Path, client: str | None, transcripts: tuple[Path, ...]) -> None:
    """Print the answer and the metrics of one capture, with no store.

    FILE is a client's JSON output, or a session file of Claude, Codex or Gemini. A failed run also exits 0.

    \b
    Example:
      tracebench parse stdout.jsonl
    """
    capture = read_capture(file, client, transcripts)
    trajectory = parse_phase(capture.client, capture.to_events())
    print_json({"completed": trajectory.completed, "answer": trajectory.answer, "metrics": compute_metrics(trajectory)})
