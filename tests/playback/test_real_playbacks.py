import pytest

from tests.playback.conversations import (
    CHANGED_HOOK_TEXT,
    CLIENTS,
    HOOK_TEXT,
    play_back,
    record_conversation,
    write_arm,
)
from tracebench.graders.grade import Divergence


@pytest.mark.parametrize("client", CLIENTS)
def test_unchanged_addon_matches_and_three_characters_diverge(tmp_path, client):
    recording = record_conversation(tmp_path, client, sandbox="off")
    assert recording.grade.outcome == "pass", recording.grade.explanation
    assert sorted(recording.replay.patch.files) == ["b.txt", "c.txt"]
    assert {call.thread for call in recording.continuation.model_calls} == {"main", "subagent"}

    # Without the sandbox, each run has its own directory.
    unchanged = play_back(tmp_path, recording, write_arm(tmp_path, client), sandbox="off")

    assert unchanged.wiring.workspace != recording.wiring.workspace
    assert (unchanged.grade.divergence, unchanged.grade.outcome) == (None, "pass"), unchanged.grade.playback.diff
    assert unchanged.get_patch() == recording.get_patch()
    assert len(unchanged.continuation.model_calls) == len(recording.get_ledger())

    changed = play_back(tmp_path, recording, write_arm(tmp_path, client, CHANGED_HOOK_TEXT), sandbox="off")

    playback = changed.grade.playback
    assert changed.grade.divergence == Divergence("continuation", 0, "hook", "SessionStart"), playback.diff
    assert {f"-{HOOK_TEXT}", f"+{CHANGED_HOOK_TEXT}"} <= set(playback.diff.splitlines())
    assert (playback.recorded.delivered_facts, playback.current.delivered_facts) == (1, 0)
    assert playback.recorded.injected_context_bytes == playback.current.injected_context_bytes > 0
    assert playback.same_patch
