import sys

from tests.playback.conversations import play_back
from tests.recording import record_arm
from tests.support import ROOT
from tracebench.graders.grade import Divergence
from tracebench.model_server.playback import EXHAUSTED_ANSWER


def create_arm(context):
    command = [sys.executable, "-IS", str(ROOT / "tests/clients/generic/chat_agent.py"), "gpt-5.5", "{prompt}"]
    return {"client": "generic", "command": command, "context": ["printf", context]}


def create_scenario(turn_count):
    messages = [{"prompt": f"Question {index}?"} for index in range(turn_count)]
    return {"continuation_messages": messages, "canaries": ["secret-canary-77"]}


def test_reordered_extra_and_missing_requests_diverge(tmp_path):
    arm = create_arm("first note\nsecond note")
    recording = record_arm(tmp_path, arm, create_scenario(2))

    reordered = play_back(tmp_path, recording, create_arm("second note\nfirst note"), create_scenario(2))
    longer = play_back(tmp_path, recording, arm, create_scenario(3))
    shorter = play_back(tmp_path, recording, arm, create_scenario(1))
    leaking = play_back(tmp_path, recording, create_arm("secret-canary-77"), create_scenario(1))

    assert reordered.grade.divergence == Divergence("continuation", 0, "context", "")
    assert longer.grade.divergence == Divergence("continuation", 2, "unknown", "extra request")
    assert longer.replay.answer.strip() == EXHAUSTED_ANSWER
    assert shorter.grade.divergence == Divergence("continuation", 1, "unknown", "missing request")
    assert "-first note" in leaking.grade.playback.diff
    assert "secret-canary" not in leaking.grade.playback.diff
