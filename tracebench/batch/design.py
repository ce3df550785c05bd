"""The statistical design of a batch: its primary metrics, and whether it stops at a verdict."""

from collections.abc import Sequence

from tracebench.compare.metrics import validate_primary_metrics
from tracebench.errors import TracebenchError
from tracebench.grading.stages import list_stages
from tracebench.log.records import BatchHeader
from tracebench.suite.bench import Bench
lazy from tracebench.compare.looks import validate_max_repetitions


def select_primary_metrics(bench: Bench, option: Sequence[str], earlier_headers: Sequence[BatchHeader]) -> list[str]:
    """Return the metrics of `option`, else of the batch, else of `bench`. Raise if they would change in a batch."""
    validate_primary_metrics(bench.file.primary, f"{bench.path}: primary")
    validate_primary_metrics(option, "--primary")
    if not earlier_headers:
        return list(dict.fromkeys(option or bench.file.primary))
    first = earlier_headers[0]
    # A batch that started with --primary may differ from its bench. A change of the key shows in the part digests.
    requested = option or first.primary or bench.file.primary
    if set(requested) != set(first.primary):
        source = "--primary" if option else f"{bench.path}: primary"
        raise TracebenchError(
            f'{source}: batch "{first.batch}" started with {", ".join(first.primary) or "none"}. Primary metrics '
            "are fixed before the first run: choose another --batch."
        )
    return first.primary


def validate_sequential_plan(header: BatchHeader, earlier_headers: Sequence[BatchHeader]) -> None:
    """Raise unless `header`, which has `until_verdict`, can stop at a valid verdict."""
    if not header.primary:
        hint = "Choose another --batch, and set" if earlier_headers else "Set"
        raise TracebenchError(
            f'--until-verdict needs a primary metric from the first run on. {hint} primary = ["cost_usd"] in the '
            "bench or pass --primary."
        )
    if header.shard:
        raise TracebenchError("--until-verdict cannot use --shard: a shard lacks the others' runs. Use --scheduler.")
    if len({run.arm for member in (*earlier_headers, header) for run in member.plan}) < 2:
        raise TracebenchError("--until-verdict needs an arm and its baseline, but only one arm is selected.")
    repetitions = max(run.repetition for run in header.plan)
    stages = list_stages([*earlier_headers, header])
    if not all(stages[run.arm][-1].sequential for run in header.plan):
        raise TracebenchError(
            f'--until-verdict: batch "{header.batch}" already has a fixed plan of {repetitions} or more repetitions. '
            "Give a larger -n, or choose another --batch."
        )
    validate_max_repetitions(max(stages[run.arm][-1].repetitions for run in header.plan), "--until-verdict")
