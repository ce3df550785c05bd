"""The blocks of a report that describe its judges."""

from collections.abc import Iterator

from msgspec.structs import astuple

from tracebench.compare.judges import JudgeResult
from tracebench.compare.metrics import METRICS
from tracebench.report.blocks import Block, Table
from tracebench.text import format_count


def describe_judge(judge: JudgeResult) -> str:
    """Return the error rates and the cost of `judge` as a short paragraph."""
    name = " ".join(filter(None, (judge.client, judge.model)))
    format_rate = METRICS["pass_rate"].format_value
    text = (
        f"Judge of {judge.batch}: {name}, {format_count(judge.votes, 'vote')}. On planted answers, false accepts: "
        f"{format_rate(judge.trial.false_accept_rate)}; false rejects: {format_rate(judge.trial.false_reject_rate)}. "
        f"Apart from the arms, it took {format_count(judge.requests, 'request')}; "
        f"tokens: {METRICS['total_tokens'].format_value(judge.total_tokens)}; "
        f"cost: {METRICS['cost_usd'].format_value(judge.cost_usd)}."
    )
    return f"{text} It is blocked: {judge.trial.block_reason}." if judge.trial.block_reason else text


def build_trial_tables(judges: list[JudgeResult]) -> Iterator[Block]:
    for judge in judges:
        rows = [[kind, *map(str, astuple(counts))] for kind, counts in judge.trial.answers.items()]
        headings = ["Planted answers", "Accepted", "Rejected", "Undecided", "Not asked"]
        yield Table(headings, rows, range(1, 5), f"Trial of the judge of {judge.batch}")
