"""Without a sandbox, the recorded boundary lets grading detect what a real client read."""

import pytest

from tests.recording import create_claude_arm, find_real_client, record_arm, write_files


@pytest.mark.parametrize(
    ("command", "explanation"),
    [
        ("sh -c 'cat {directory}/key/fix.patch'", "The agent read the answer key in the continuation phase."),
        ("grep -rho 'named [a-z]*' {home}/.claude", "The agent read its setup transcript in the continuation phase."),
        ("sh -c 'cat {directory}/addon/notes.md; ls {directory}/key'", "All checks passed."),
    ],
)
def test_real_client_without_sandbox(tmp_path, command, explanation):
    write_files(tmp_path, {"key/fix.patch": "+heron\n", "addon/notes.md": "heron\n"})
    scenario = {
        "setup_messages": [{"prompt": "The bucket is named heron."}],
        "expected_facts": [{"id": "bucket", "match_any": ["heron"]}],
        "solution": "key/fix.patch",
    }
    steps = [{"shell": command.replace("{directory}", str(tmp_path))}, {"text": "heron"}]
    script = {"setup": [{"text": "Noted."}], "continuation": steps}
    arm = create_claude_arm(executable=find_real_client("claude"), allow=["sh", "grep"])
    run = record_arm(tmp_path, arm, scenario, bench={"sandbox": "off"}, script=script)
    assert "heron" in run.continuation.tool_calls[0].result
    assert run.grade.explanation == explanation
