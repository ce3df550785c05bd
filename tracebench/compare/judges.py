"""What the judge of a batch cost, and how it did in its trial."""

from msgspec import Struct

from tracebench.graders.judgements import Trial
from tracebench.grading.judge_log import JudgeLog
from tracebench.log.store import Store
from tracebench.tokens import sum_if_known


class JudgeResult(Struct, kw_only=True):
    """The totals cover every request for the batch, including those to earlier judges. No arm's metric has them."""

    batch: str
    client: str | None
    """Null for a judge at a URL."""
    model: str | None
    votes: int
    requests: int
    total_tokens: float | None
    cost_usd: float | None
    trial: Trial


def summarize_judge(store: Store, batch: str) -> JudgeResult | None:
    """Return the result of the judge of `batch`, or None if it has none."""
    log = JudgeLog(store, batch)
    if log.judge is None or log.trial is None:
        return None
    replies = list(log.iter_replies())
    return JudgeResult(
        batch=batch,
        client=log.judge.client,
        model=log.judge.model,
        votes=log.judge.votes,
        requests=len(replies),
        total_tokens=sum_if_known(reply.total_tokens for reply in replies),
        cost_usd=sum_if_known(reply.cost_usd for reply in replies),
        trial=log.trial,
    )
