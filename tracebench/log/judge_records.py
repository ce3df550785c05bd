"""The records of the model judge. The rules for changing them are those of `records.py`."""

from typing import Literal

from msgspec import Struct

from tracebench.log.records import Header, Record

PlantedKind = Literal["right", "wrong", "vague", "denying"]


class PlantedAnswer(Struct, frozen=True):
    kind: PlantedKind
    key: str
    """The key of its judgements."""


class JudgeHeader(Header, kw_only=True, tag="judge"):
    """Selects the judge of a batch, and lists the answers of its trial. The latest such chain applies."""

    batch: str
    digest: str = ""
    """The digest of the settings that can change a reply. Empty if the batch no longer has a judge."""
    client: str | None = None
    """Null for a judge at a URL."""
    model: str | None = None
    votes: int = 1
    trial: list[PlantedAnswer] = []


class JudgementHeader(Header, kw_only=True, tag="judgement"):
    """One request to a judge. The chain also has the events of the client or the HTTP exchange that made it."""

    batch: str
    key: str
    """The digest of the judge's settings, the criterion, the prompts and the answer."""
    vote: int
    """1-based."""
    scenario: str | None = None
    """Null for a planted answer."""
    answer_digest: str


class JudgeRequest(Record, tag="judge.request"):
    prompt: str


class JudgeReply(Record, tag="judge.reply"):
    text: str | None = None
    """Null if the request failed, as `error` then explains."""
    error: str = ""
    total_tokens: int | None = None
    cost_usd: float | None = None
