"""The notes example with the real Codex and Gemini CLI, against the scripted model."""

import pytest

from tests.recording import (
    NOTES_DIRECTORY,
    find_real_client,
    record_bench,
)

pytestmark = pytest.mark.parametrize("client", ["codex", "gemini"])


@pytest.mark.parametrize(("arm", "channel"), [("native", None), ("hooks", "hook"), ("mcp", "mcp")])
def test_example_recalls_through_addon_and_tokens_equal_ledger(tmp_path, client, arm, channel):
    bench = NOTES_DIRECTORY / f"{client}.toml"
    run = record_bench(tmp_path, bench, arm, "export-bucket-recall", executable=find_real_client(client))
    assert (run.grade.outcome, run.grade.recall) == (("pass", 1) if channel else ("fail", 0)), run.seal
    assert {fact.channel for fact in run.grade.provenance if not fact.forbidden} == {channel}
    assert run.grade.warnings == ["Native memory stored nothing during setup."]  # It is on in every arm.
    for phase in ("setup", "continuation"):
        assert run.get_tokens("parent_tokens", phase) == run.sum_ledger_tokens(phase, ["main"])
        assert run.get_tokens("all_model_tokens", phase) == run.sum_ledger_tokens(phase)
