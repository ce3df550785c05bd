import click

from tracebench.cli.options import batch_option, graders_option, grading_option, json_option, open_store
from tracebench.cli.output import print_json_rows, print_stderr, print_table
from tracebench.errors import TracebenchError, suggest_name
lazy from tracebench.graders.grade import Grade
lazy from tracebench.grading.cache import load_grading
lazy from tracebench.log.records import RunHeader
lazy from tracebench.log.store import Store


@click.command()
@batch_option
@click.option("--scenario", "scenarios", multiple=True, metavar="ID", help="Only this scenario. Repeatable.")
@click.option("--arm", "arms", multiple=True, metavar="NAME", help="Only this arm. Repeatable.")
@click.option(
    "--outcome",
    "outcomes",
    multiple=True,
    type=click.Choice(["pass", "fail", "invalid"], case_sensitive=False),
    help="Only this outcome. Repeatable.",
)
@grading_option
@graders_option
@json_option
def command(
    batch: str | None,
    scenarios: tuple[str, ...],
    arms: tuple[str, ...],
    outcomes: tuple[str, ...],
    grading: int | None,
    graders: tuple[str, ...],
    as_json: bool,
) -> None:
    """List a batch's runs with their outcomes, oldest first.

    \b
    Example:
      tracebench runs --outcome fail
    """
    store = open_store()
    result = load_grading(store, batch, grading, graders)
    batch = result.grading.batch
    _validate_filter(store, batch, "scenario", scenarios)
    _validate_filter(store, batch, "arm", arms)
    filters = [(key, names) for key, names in (("scenario", scenarios), ("arm", arms), ("outcome", outcomes)) if names]
    grades = (grade for grade in result.iter_grades() if all(getattr(grade, key) in names for key, names in filters))
    if as_json:
        print_json_rows(grades)
    else:
        headings = ["run", "scenario", "arm", "rep", "tier", "outcome", "recall", "tokens", "calls", "seconds", "cost"]
        print_table(headings, map(_format_row, grades))
        if other_batches := [name for name in store.list_batches() if name != batch]:
            print_stderr(f'This is batch "{batch}". Others, for --batch: {", ".join(other_batches[-10:])}.')
    for line in result.notes:
        print_stderr(line)


def _validate_filter(store: Store, batch: str, key: str, names: tuple[str, ...]) -> None:
    """Raise unless each of `names` is the value of the header field `key` in some run of `batch`."""
    if not names:
        return
    known_names = {getattr(run.header, key) for run in store.list_chains(RunHeader, batch)}
    for name in names:
        if name not in known_names:
            raise TracebenchError(f'Batch "{batch}" has no {key} "{name}". {suggest_name(name, known_names)}')


def _format_row(grade: Grade) -> list[object]:
    outcome = grade.outcome_label + (" (replaced)" if grade.replaced else "")
    row = [grade.run[:10], grade.scenario, grade.arm, grade.repetition, grade.tier, outcome]
    recall = _format_number(grade.recall, ".2f")
    metrics = grade.metrics.get("continuation")
    if metrics is None:
        return [*row, recall, None, None, None, None]
    return [
        *row,
        recall,
        _format_number(metrics.all_model_tokens.total, ","),
        _format_number(metrics.tool_calls, ","),
        _format_number(metrics.duration_ms and metrics.duration_ms / 1000, ".1f"),
        _format_number(metrics.cost_usd, ".4f"),
    ]


def _format_number(value: float | None, format_spec: str) -> str | None:
    return None if value is None else format(value, format_spec)
