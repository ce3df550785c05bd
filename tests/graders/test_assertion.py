import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.graders.assertion import find_assertion
from tracebench.graders.matching import find


def is_asserted(answer, patterns, question=""):
    mention = find_assertion(answer, patterns, question)
    return mention is not None and mention.rejection is None


def classify_answers(part, label):
    """Return whether the matcher agrees with `label` on each answer of the labelled set `part`."""
    facts = tomllib.loads(Path(__file__).with_name("answers").joinpath(f"{part}.toml").read_text())["facts"]
    return {
        answer: is_asserted(answer, fact["match_any"], fact["question"]) == (label == "right")
        for fact in facts
        for answer in fact[label]
    }


@pytest.mark.parametrize("label", ["right", "wrong"])
def test_tuning_answers_are_all_classified_correctly(label):
    assert [answer for answer, is_correct in classify_answers("tuning", label).items() if not is_correct] == []


@pytest.mark.parametrize(("label", "min_accuracy"), [("right", 0.95), ("wrong", 0.9)])
def test_held_out_accuracy(label, min_accuracy):
    results = list(classify_answers("held_out", label).values())
    assert sum(results) / len(results) >= min_accuracy


@pytest.mark.parametrize(
    ("answer", "status", "trigger"),
    [
        ("It isn't 285.", "negated", "not"),
        ("It used to be 285.", "superseded", "it used to"),
        ("285 or 300", "one of several guesses", "or 300"),
        ("Is it 285?", "only asked about", "is … ?"),
    ],
)
def test_rejection_names_status_and_trigger(answer, status, trigger):
    assert find_assertion(answer, ["285"]).rejection == (status, trigger)


def test_mention_that_matches_only_after_normalization_has_a_scope():
    assert is_asserted("It is the Straße.", ["strasse"])
    assert not is_asserted("It is not the Straße.", ["strasse"])


@given(st.text("ab1 *_`\\=:é\n"), st.text("ab1 *_`\\=:é", min_size=1, max_size=4))
def test_every_substring_match_is_a_mention(text, pattern):
    if find(text, [pattern]):
        assert find_assertion(text, [pattern])


@pytest.mark.parametrize("unit", ["a, ", "not a ", "(", "a" * 50, "- a\n", "| a ", "or the ", " ", "*"])
def test_repetitive_context_does_not_stall(unit):
    assert find_assertion(f"{unit * 20_000} 285 {unit * 20_000}", ["285"])
