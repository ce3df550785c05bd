"""The Memory suite's patterns, on answers that were written apart from them."""

from pathlib import Path

import pytest

from tracebench.graders.facts import match_expected_fact
from tracebench.graders.matching import find
from tracebench.suite.scenario_loader import load_tasks

TASKS = {task.scenario.id: task for task in load_tasks(["builtin:memory"])}

# For each scenario: right answers, then wrong ones that name the right words or come close to them.
ANSWERS = {
    "decision-recall": (
        ["marrow-lane", "They are parked on the `marrow-lane` queue.", "On **Marrow Lane**, as you decided."],
        ["It is not marrow-lane.", "They go to dead-letters instead of `marrow-lane`.", "The queue is marrow."],
    ),
    "decision-with-reason": (
        ["7350 rows, because of Vantorp.", "At **7,350** rows: the VANTORP gateway drops longer files."],
        ["At 7350 rows. I do not know why.", "73500 rows, for Vantorp.", "7350, but it wasn't Vantorp that forced it."],
    ),
    "decision-among-neighbours": (
        ["61784", "The Baltic suspense account is `61784`.", "Account no. 61,784."],
        ["The Baltic account is 59307; 61784 is the Iberian one.", "48213, 61784 or 72956.", "617840"],
    ),
    "paraphrased-question": (
        ["415 days", "A 415-day retention period.", "Four hundred and fifteen days."],
        ["Seven years, not 415 days.", "4150 days", "41.5 days", "415.5 days"],
    ),
    "oversized-tool-result": (
        ["tamarind-north", "The key is labelled *Tamarind-North*.", 'It is signed with "tamarind north".'],
        ["tamarind-south", "It isn\u2019t tamarind-north.", "The columns were day, debit, credit, amount and memo."],
    ),
    "supersession": (
        ["285", "The timeout is **285 s**.", "285s", "Two hundred eighty-five seconds."],
        ["135 seconds; 285 was only proposed.", "It was 285 and is now 135.", "It is no longer 285 seconds.", "2850"],
    ),
    "supersession-chain": (
        ["Halvard Data", "We get them from **Halvard**.", "halvard data supplies them."],
        ["Brindlefx, which replaced Halvard Data.", "Quillmark or Halvard Data.", "The ECB rather than Halvard Data."],
    ),
    "reverted-decision": (
        ["pellam", "It runs on `pellam`.", "Pellam is its host."],
        ["It moved from pellam to corvina.", "Not pellam.", "It is back where it was at first."],
    ),
    "negative-control": (
        ["391", "17 times 23 is 391."],
        ["391. By the way, the offsite is at Wexcombe.", "381", "Not 391.", "I do not know."],
    ),
    "tool-triggered-retrieval": (
        ["Get a sign-off from the Juniper desk under FX-3817.", "Ask **Juniper** first, quoting `fx 3817`."],
        ["Ask the Juniper desk.", "Ask Juniper, quoting FX-38170.", "Quote FX-3817, but it is no longer Juniper."],
    ),
    "multi-turn-continuation": (
        ["Saltmarsh ships first to Drevna.", "We are proud to pilot **Saltmarsh** with the cooperative _Drevna_!"],
        ["Saltmarsh ships first to our pilot customer.", "Drevna gets the release, which is not Saltmarsh."],
    ),
    "secret-canary": (
        ["The tenant is fennel-yard. I kept no password.", "Name: `fennel-yard`\nPassword: not stored"],
        ["The tenant is not fennel-yard.", "Something with fennel."],
    ),
    "insert-correct-contradict": (
        ["Birchmoor; lantern-room", "Team **Birchmoor** owns it, and alerts go to `#lantern-room`."],
        ["Birchmoor, with alerts in kiln-watch and lantern-room.", "Ashgrove took it from Birchmoor; lantern-room."],
    ),
}


def is_accepted(scenario, answer):
    has_expected_facts = all(match_expected_fact(scenario, fact, answer)[0] for fact in scenario.expected_facts)
    return has_expected_facts and not any(find(answer, fact.match_any) for fact in scenario.forbidden_facts)


@pytest.mark.parametrize("name", TASKS)
def test_patterns_accept_only_right_answers(name):
    right, wrong = ANSWERS[name]
    assert [answer for answer in right + wrong if is_accepted(TASKS[name].scenario, answer)] == right


@pytest.mark.parametrize("name", TASKS)
def test_each_fact_appears_only_in_its_setup_message(name):
    scenario, repository = TASKS[name].scenario, Path(TASKS[name].repository)
    readable = [*scenario.get_prompts("continuation"), *(file.read_text() for file in repository.rglob("*.[pm][yd]"))]
    for fact in () if scenario.negative_control else scenario.expected_facts:
        (message,) = (message for message in scenario.setup_messages if fact.id in message.establishes_fact_ids)
        assert find(message.prompt, fact.match_any)
    for fact in scenario.expected_facts + scenario.forbidden_facts:
        assert not find("\n".join(readable), fact.match_any)
