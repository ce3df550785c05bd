import json

from tests.clients.codex.samples import Codex
from tests.parsers.test_capture import write_captures
from tests.parsers.test_outcomes import create_codex_spawn


def test_delegating_step_refers_to_embedded_subagent(cli):
    files = {
        "sessions/main.jsonl": create_codex_spawn('{"agent_id":"child"}'),
        "sessions/child.jsonl": Codex.create_session("child", parent_thread_id="t"),
        "s.json": [{"id": "s", "continuation_prompt": "Count.", "expected_facts": [{"id": "f", "match_any": ["7"]}]}],
    }
    write_captures(cli.directory, files)
    cli("import", "sessions", "--scenario", "s.json", "--arm", "a")
    document = json.loads(cli("export", "--format", "atif").stdout)
    (step,), (subagent,) = document["steps"], document["subagent_trajectories"]
    (result,) = step["observation"]["results"]
    assert result["subagent_trajectory_ref"] == [{"trajectory_id": subagent["trajectory_id"]}]
