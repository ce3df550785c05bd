"""The checks of the final answer against a scenario's facts and rubrics."""

from collections.abc import Iterator

from tracebench.graders.assertion import find_assertion
from tracebench.graders.checks import NO_ANSWER, format_excerpt
from tracebench.graders.grade import Check
from tracebench.graders.judgements import NO_JUDGEMENT, Question, create_question
from tracebench.graders.matching import find, find_span
from tracebench.graders.replay import Replay
from tracebench.graders.targets import MissingText, get_target_text
from tracebench.suite.scenario import Fact, Scenario


def check_facts(run: Replay) -> Iterator[Check]:
    """Yield one check per expected or forbidden fact. Only the continuation's final answer is searched."""
    answer = run.answer
    for fact in run.scenario.expected_facts:
        passed, evidence = (None, NO_ANSWER) if answer is None else match_expected_fact(run.scenario, fact, answer)
        if run.judgements and run.answer and _needs_judge(passed, run.answer):
            passed, reason = run.judgements.get_verdict(create_question(run.scenario, fact, run.answer))
            evidence = f"{reason}\n{evidence}"
        yield Check(f"fact:{fact.id}", passed, evidence)
    for fact in run.scenario.forbidden_facts:
        is_found, evidence = (None, NO_ANSWER) if answer is None else _match_substring(fact, answer)
        yield Check(f"forbidden:{fact.id}", None if is_found is None else not is_found, evidence)


def check_rubrics(run: Replay) -> Iterator[Check]:
    """Yield one check per rubric, with the stored verdict of the judge."""
    for rubric in run.scenario.rubrics:
        name = f"rubric:{rubric.id}"
        text = get_target_text(run, rubric.target)
        if run.answer is None:
            yield Check(name, None, NO_ANSWER)
        elif isinstance(text, MissingText):
            yield Check(name, *text)
        elif run.judgements is None:
            yield Check(name, None, NO_JUDGEMENT)
        else:
            yield Check(name, *run.judgements.get_verdict(create_question(run.scenario, rubric, text)))


def iter_questions(run: Replay) -> Iterator[Question]:
    """Yield the questions to a judge on which the checks of `run` depend."""
    scenario, answer = run.scenario, run.answer
    if answer is None:
        return
    for fact in scenario.expected_facts:
        if _needs_judge(match_expected_fact(scenario, fact, answer)[0], answer):
            yield create_question(scenario, fact, answer)
    for rubric in scenario.rubrics:
        if isinstance(text := get_target_text(run, rubric.target), str):
            yield create_question(scenario, rubric, text)


def _needs_judge(is_matched: bool | None, answer: str) -> bool:
    return not is_matched and bool(answer.strip())


def match_expected_fact(scenario: Scenario, fact: Fact, answer: str) -> tuple[bool, str]:
    """Return whether `answer` has `fact` of `scenario` under the fact's `match` rule, and the evidence."""
    if fact.match == "substring":
        return _match_substring(fact, answer)
    mention = find_assertion(answer, fact.match_any, " ".join(scenario.get_prompts("continuation")))
    if mention is None:
        return False, _describe_absence(fact)
    excerpt = format_excerpt(mention.text, mention.start, mention.end)
    if mention.rejection is None:
        return True, excerpt
    return False, f'mentioned, but {mention.rejection.status} ("{mention.rejection.trigger}"): {excerpt}'


def _match_substring(fact: Fact, answer: str) -> tuple[bool, str]:
    pattern = find(answer, fact.match_any)
    if pattern is None:
        return False, _describe_absence(fact)
    span = find_span(answer, pattern)
    return True, format_excerpt(answer, *span) if span else f"«{pattern}»"


def _describe_absence(fact: Fact) -> str:
    return "not in the answer: " + ", ".join(f'"{text}"' for text in fact.match_any)
