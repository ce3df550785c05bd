import json
import shlex

import pytest

from tests.clients.claude.samples import Claude
from tests.record.test_run import create_fake_claude_arm
from tests.recording import record_arm

TASKS = {"type": "system", "subtype": "background_tasks_changed", "tasks": [{"task_type": "local_bash"}]}


@pytest.mark.parametrize(("later_lines", "expected_reason"), [([], "finished"), ([Claude.INIT], "timeout")])
def test_answer_is_kept_at_the_timeout_unless_the_client_resumed_the_turn(tmp_path, later_lines, expected_reason):
    lines = [Claude.INIT, TASKS, Claude.create_result(), *later_lines]
    script = f"printf '%s\\n' {shlex.join(map(json.dumps, lines))}; exec sleep 60"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tracebench.record.phase.EXIT_GRACE_SECONDS", 0.1)
        run = record_arm(tmp_path, create_fake_claude_arm(tmp_path, script), {"limits": {"timeout_seconds": 1}})
    assert run.termination[0] == expected_reason
    assert run.parse_trajectory().completed == (expected_reason == "finished")
