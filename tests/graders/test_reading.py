"""The `runs`, `show` and `cat` commands."""

import json
import os
import pty

import pytest

from tests.graders.runs import BUCKET_SCENARIO, RunBuilder
from tracebench.log.store import Store

INVALID_LINE = b"\x1b[2J not JSON \xff\r\n"


@pytest.fixture
def run(cli):
    run = (
        RunBuilder(BUCKET_SCENARIO | {"canaries": ["sk-7781"]})
        .set_phase("setup")
        .add_event("client", "stdout", INVALID_LINE)
        .add_answer("noted sk-7781")
    )
    run.set_phase("continuation").add_hook_call("SessionStart", "bucket: heron").add_finished_tool_call(
        "Bash", {"command": "rm x"}, refused=True
    )
    for index in range(60):
        run.add_finished_tool_call("Read", {"file_path": f"\x1b[31m{index}.py"})
    run.add_answer("I do not know\x9b").add_patch(b"diff --git a/x b/x\n")
    with Store(cli.store, create=True) as store:
        store.add_chain(run.build_events(), "abc123")
        store.add_chain(RunBuilder(repetition=2).add_answer("heron").build_events(), "abd456")
    return run


def test_runs_filters_and_prints_documented_keys(cli, run):
    (row,) = cli.json("runs", "--outcome", "fail", "--arm", "a")
    expected = {"run": "abc123", "batch": "b", "scenario": "s", "arm": "a", "repetition": 1, "tier": "live"}
    expected |= {"outcome": "fail", "success": False, "invalid_reason": None, "recall": 0}
    assert row.items() >= (expected | {"expected_fact_ids_found": [], "forbidden_fact_ids_found": []}).items()
    assert (list(row["metrics"]), row["metrics"]["continuation"]["tool_calls"]) == (["setup", "continuation"], 61)
    assert cli.json("runs", "--outcome", "invalid") == []
    assert 'no arm "b"' in cli("runs", "--arm", "b", exit_code=2).stderr


def test_show_fits_one_screen(cli, run):
    text = cli("show", "abc").stdout
    for part in (
        "FAIL",
        "hook SessionStart: fired 1",
        "a hook delivered it, and it was ignored",
        "Bash [refused] rm x",
    ):
        assert part in text
    assert len(text.splitlines()) <= 32
    full_text = cli("show", "abc", "--all").stdout
    assert full_text.count(".py") == 60
    assert not any(unsafe in full_text + text for unsafe in ("\x1b", "\x9b", "sk-7781"))
    assert len(cli.json("show", "abc", "--events")) == len(run.build_events())
    assert cli.json("show", "abc")["provenance"][0]["channel"] == "hook"
    assert "2 run ids" in cli("show", "ab", exit_code=2).stderr


def test_cat_is_byte_exact_except_on_terminal(cli, run):
    def run_cat(*options):
        return cli.start("cat", "abc", *options).communicate()[0]

    assert run_cat() == b"".join(event.data for event in run.body if event.source == "client")
    assert json.loads(run_cat("--phase", "continuation").splitlines()[0])["type"] == "assistant"
    assert (run_cat("--source", "hook"), run_cat("--source", "workspace")) == (
        b"bucket: heron",
        b"diff --git a/x b/x\n",
    )
    master_fd, slave_fd = pty.openpty()
    cli.start("cat", "abc", "--phase", "setup", stdout=slave_fd).communicate()
    output = os.read(master_fd, 4096)
    os.close(master_fd)
    os.close(slave_fd)
    assert output.startswith(rb"\u001b[2J not JSON \xff")
