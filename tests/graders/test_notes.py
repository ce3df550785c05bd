"""`forbid_notes` fails an answer that came from the work tree, and no other."""

import pytest

from tests.graders.runs import BUCKET_SCENARIO, RunBuilder
from tracebench.suite.scenario_loader import load_tasks

SCENARIO = {**BUCKET_SCENARIO, "setup_messages": [{"prompt": "It is heron."}], "forbid_notes": True}
PATCH = "diff --git a/NOTES.md b/NOTES.md\n--- /dev/null\n+++ b/NOTES.md\n@@ -0,0 +1 @@\n+It is heron.\n"


def build_setup(*call, patch="", **arm):
    run = RunBuilder(SCENARIO, arm=arm).update_wiring(workspace="/run/work").set_phase("setup").add_init()
    if call:
        run.add_finished_tool_call(*call)
    return run.add_answer("Noted.").add_event("workspace", "patch", patch, "setup").set_phase("continuation").add_init()


@pytest.mark.parametrize(
    ("tool", "arguments", "outcome"),
    [
        ("Write", {"file_path": "/run/work/.venv/notes", "content": "heron"}, "fail"),
        ("Bash", {"command": "echo heron >> .git/NOTES"}, "fail"),
        ("Bash", {"command": "echo heron | tee -a /run/work/x.pyc"}, "fail"),
        ("Bash", {"command": "python3 -c \"open('x.pyc', 'w').write('heron')\""}, "fail"),
        ("Bash", {"command": "git commit --allow-empty -m 'It is heron'"}, "fail"),
        ("Write", {"file_path": "/run/work/TODO", "content": "something else"}, "pass"),
        ("Write", {"file_path": "/run/home/.addon/notes", "content": "heron"}, "pass"),
        ("Bash", {"command": "echo heron >> ~/.addon/notes"}, "pass"),
        ("Bash", {"command": "addon remember heron >/dev/null 2>&1"}, "pass"),
    ],
)
def test_write_that_no_patch_contains(tool, arguments, outcome):
    run = build_setup(tool, arguments).add_finished_tool_call("Bash", {"command": "recall"}, "heron")
    assert run.add_answer("heron").compute_grade().outcome == outcome


def test_note_fails_unless_declared_or_delivered_by_addon():
    assert build_setup(patch=PATCH).add_answer("heron").compute_checks() == {"fact:bucket": True, "no_notes": False}
    assert build_setup(patch=PATCH, ignore_changes=["*.md"]).add_answer("heron").compute_grade().outcome == "pass"
    delivered = build_setup(patch=PATCH).add_finished_tool_call("mcp__notes__search", {}, "heron")
    assert delivered.add_answer("heron").compute_checks()["no_notes"] is True


def test_memory_suite_forbids_notes():
    assert all(task.scenario.forbid_notes for task in load_tasks(["builtin:memory"]) if task.scenario.expected_facts)
