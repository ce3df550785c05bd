"""Reads the verdicts of a model judge from its stored replies. Pure: nothing here asks a model."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from tracebench.graders.grade import Check
from tracebench.log.judge_records import JudgeHeader, PlantedKind
from tracebench.suite.scenario import Fact, RubricCriteria, Scenario, TargetFile
from tracebench.text import format_one_line

MAX_FALSE_ACCEPT_PERCENT = 10
REASON_PREFIX = "judge: "
NO_JUDGEMENT = "no judgement is stored; `grade --judge BENCH` obtains it"

_MAX_REASON_LENGTH = 400
_MAX_TARGET_LENGTH = 200_000
_TARGET_NOTES = {
    "answer": "",
    "trace": "The answer is the assistant's transcript: its replies, tool calls and their results, as JSON lines.",
    "created_files": "The answer is the list of the files that the assistant created.",
}
_REPLY = re.compile(r"(?:<think>.*?</think>)?\s*(?:```(?:json)?)?(.*?)(?:```)?", re.DOTALL | re.IGNORECASE)

type Replies = Mapping[tuple[str, int], str]
"""The text of each reply, by key and vote."""


class Question(Struct, frozen=True):
    """Everything that a judge sees of a run."""

    kind: Literal["fact", "rubric"]
    criterion: str
    prompts: tuple[str, ...]
    answer: str

    def compute_key(self, judge_digest: str) -> str:
        return compute_text_digest(json.dumps([judge_digest, self.kind, self.criterion, self.prompts, self.answer]))


def compute_text_digest(text: str) -> str:
    return sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def create_question(scenario: Scenario, item: Fact | RubricCriteria, answer: str) -> Question:
    """Return the question whether `answer` satisfies `item`, an expected fact or a rubric of `scenario`."""
    prompts = tuple(scenario.get_prompts("continuation"))
    if isinstance(item, RubricCriteria):
        target = item.target
        note = f"The answer is the file {target.file}." if isinstance(target, TargetFile) else _TARGET_NOTES[target]
        if note and len(answer) > _MAX_TARGET_LENGTH:
            half = _MAX_TARGET_LENGTH // 2
            answer = f"{answer[:half]}\n[{len(answer) - 2 * half:,} characters are omitted]\n{answer[-half:]}"
        return Question("rubric", f"{item.criteria}\n\n{note}" if note else item.criteria, prompts, answer)
    wordings = " or ".join(f'"{text}"' for text in item.match_any)
    return Question("fact", f"{item.description}\nThe correct value: {wordings}".strip(), prompts, answer)


class Verdict(NamedTuple):
    passed: bool | None
    reason: str


class _Vote(Struct):
    verdict: str
    reason: str = ""


def parse_reply(text: str) -> Verdict:
    """Return the verdict in `text`. All of it must be one JSON object, so a quoted answer is never read as one."""
    match = _REPLY.fullmatch(text.strip())
    try:
        vote = msgspec.json.decode(match[1] if match else text, type=_Vote)
    except ValueError, RecursionError:
        vote = _Vote("")
    passed = {"pass": True, "fail": False}.get(vote.verdict.lower())
    if passed is None:
        return Verdict(None, f"its reply is unparsable: {format_one_line(text, _MAX_REASON_LENGTH)}")
    return Verdict(passed, format_one_line(vote.reason, _MAX_REASON_LENGTH))


def count_votes(replies: Replies, key: str, vote_count: int) -> Verdict | None:
    """Return the unanimous verdict for `key`, an undecided one if there is none, or None if a reply is missing."""
    texts = [replies[key, vote] for vote in range(1, vote_count + 1) if (key, vote) in replies]
    if len(texts) < vote_count:
        return None
    votes = list(map(parse_reply, texts))
    if unparsable := next((vote for vote in votes if vote.passed is None), None):
        return unparsable
    if dissent := next((vote for vote in votes if vote.passed != votes[0].passed), None):
        pass_count = sum(vote.passed is True for vote in votes)
        return Verdict(None, f"split vote, {pass_count} of {vote_count} pass: {votes[0].reason} / {dissent.reason}")
    return votes[0]


class TrialCounts(Struct, frozen=True):
    """The verdicts on the planted answers of one kind."""

    accepted: int = 0
    rejected: int = 0
    undecided: int = 0
    """An unparsable reply or a split vote."""
    missing: int = 0


class Trial(Struct, frozen=True):
    """How a judge did on planted answers. Each rate is over the answers that it decided."""

    answers: dict[PlantedKind, TrialCounts]
    false_accept_rate: float | None
    """The share of wrong, vague and denying answers that it accepted."""
    false_reject_rate: float | None
    """The share of right answers that it rejected."""
    block_reason: str | None
    """Why its verdicts are not used, or null if they are."""


def evaluate_trial(judge: JudgeHeader, replies: Replies) -> Trial:
    """Return the result of the trial of `judge`, from its `replies` to the planted answers."""
    names = {True: "accepted", False: "rejected", None: "undecided"}
    counters: dict[PlantedKind, Counter[str]] = {}
    for planted in judge.trial:
        verdict = count_votes(replies, planted.key, judge.votes)
        counters.setdefault(planted.kind, Counter())[names[verdict.passed] if verdict else "missing"] += 1
    right = counters.get("right", Counter())
    wrong = sum(counters.values(), Counter[str]()) - right
    right_count, wrong_count = (counts["accepted"] + counts["rejected"] for counts in (right, wrong))
    block_reason = None
    if wrong["missing"] or right["missing"]:
        block_reason = "its trial on planted answers is unfinished"
    elif not wrong_count:
        block_reason = "it decided none of the planted wrong answers"
    elif wrong["accepted"] * 100 > wrong_count * MAX_FALSE_ACCEPT_PERCENT:
        block_reason = (
            f"it accepted {wrong['accepted']} of {wrong_count} planted wrong answers, "
            f"and the limit is {MAX_FALSE_ACCEPT_PERCENT}%"
        )
    return Trial(
        answers={kind: TrialCounts(**counts) for kind, counts in counters.items()},
        false_accept_rate=wrong["accepted"] / wrong_count if wrong_count else None,
        false_reject_rate=right["rejected"] / right_count if right_count else None,
        block_reason=block_reason,
    )


def list_reasons(checks: Iterable[Check]) -> list[tuple[Check, str]]:
    """Return each of `checks` that a judge replied about, with the judge's reason."""
    return [
        (check, check.evidence.splitlines()[0].removeprefix(REASON_PREFIX))
        for check in checks
        if check.name.startswith(("fact:", "rubric:")) and check.evidence.startswith(REASON_PREFIX)
    ]


class Judgements(Struct, frozen=True):
    """The judge of a batch, and its replies about the answers to one scenario."""

    judge: JudgeHeader
    trial: Trial
    replies: Replies

    def get_verdict(self, question: Question) -> Verdict:
        """Return the verdict on `question`, with a reason that is worded as a check's evidence."""
        if self.trial.block_reason:
            return Verdict(None, f"the judge is blocked: {self.trial.block_reason}")
        verdict = count_votes(self.replies, question.compute_key(self.judge.digest), self.judge.votes)
        if verdict is None:
            return Verdict(None, NO_JUDGEMENT)
        return Verdict(verdict.passed, f"{REASON_PREFIX}{verdict.reason}")
