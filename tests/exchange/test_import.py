import subprocess
import time

import pytest

from tests.exchange.captures import create_stream, create_target_options, write_file
from tracebench.log.records import RunHeader
from tracebench.log.store import Store

PATCH = b"diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-old\n+new\n"
EXPECTATIONS = {"expectedChangedFiles": ["a.py"], "requiredDiffPatterns": [r"^\+new$"]}


def get_outcomes(cli):
    return [(run["outcome"], run["invalid_reason"]) for run in cli.json("runs") if not run["replaced"]]


def test_each_capture_is_one_run_and_round_trips_bytes(cli):
    malformed_stream = (
        b"\xef\xbb\xbf" + create_stream("s1").replace(b"\n", b"\r\n\r\nwarning: \xff\n") + b'{"type": "resu'
    )
    write_file(cli, "captures/1.jsonl", malformed_stream)
    write_file(cli, "captures/2.jsonl", create_stream("s2", "No idea."))
    assert "now holds 2 runs" in cli("import", "captures", *create_target_options(cli)).stdout
    first, second = cli.json("runs")
    assert [(run["tier"], run["repetition"], run["recall"]) for run in (first, second)] == [
        ("imported", 1, 1),
        ("imported", 2, 0),
    ]
    assert first["metrics"]["continuation"]["all_model_tokens"]["total"] == 537
    assert cli.start("cat", first["run"][:8]).communicate()[0] == malformed_stream


def test_capture_is_deduplicated_across_encodings_and_concurrent_imports(cli):
    files = [
        write_file(cli, "a.jsonl", create_stream()),
        write_file(cli, "b.jsonl", b"\xef\xbb\xbf" + create_stream().replace(b"\n", b"\r\n")),
    ]
    target_options = create_target_options(cli)
    for importer in [cli.start("import", *files, *target_options) for _ in range(3)]:
        assert b"now holds 1 run " in importer.communicate()[0]
    assert cli.json("verify")["chains"] == 2
    assert "Imported 1 run" in cli("import", files[0], *target_options, "--batch", "other").stdout


def test_check_is_missing_evidence_until_evidence_is_imported(cli):
    capture, target_options = (
        write_file(cli, "a.jsonl", create_stream()),
        create_target_options(cli, expectations=EXPECTATIONS),
    )
    cli("import", capture, *target_options)
    assert get_outcomes(cli) == [("invalid", "missing_evidence")]
    patch = write_file(cli, "a.diff", PATCH.replace(b"\n", b"\r\n"))
    setup = write_file(cli, "setup.jsonl", create_stream("s0"))
    assert "now holds 1 run " in cli("import", capture, *target_options, "--patch", patch, "--setup", setup).stdout
    assert "Imported 0 runs" in cli("import", capture, *target_options).stdout
    assert get_outcomes(cli) == [("pass", None)]
    assert list(cli.json("runs")[-1]["metrics"]) == ["setup", "continuation"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", (), "b.jsonl: this file is empty"),
        (b"hello\n", (), "b.jsonl: no line is from a known client"),
        (create_stream("s2"), ("--patch", "a.jsonl"), "belong to one run"),
    ],
)
def test_bad_input_imports_nothing(cli, content, options, message):
    files = write_file(cli, "a.jsonl", create_stream()), write_file(cli, "b.jsonl", content)
    assert message in cli("import", *files, *create_target_options(cli), *options, exit_code=2).stderr
    assert not cli.store.exists()


def test_record_appends_stream_while_it_arrives(cli):
    first, _, rest = create_stream().partition(b"\n")
    Store(cli.store, create=True).db.close()
    with cli.start("record", *create_target_options(cli)) as recorder, Store(cli.store) as store:
        recorder.stdin.write(b"a warning\n" + first + b"\n")
        recorder.stdin.flush()
        while not any(row.kind == "stdout" for run in store.list_chains(RunHeader) for row in store.read_rows(run.id)):
            assert recorder.poll() is None
            time.sleep(0.02)
        assert store.list_chains(RunHeader)[0].is_recording
        assert b"PASS" in recorder.communicate(rest)[0]
    assert cli("cat", cli.json("runs")[0]["run"]).stdout.encode() == b"a warning\n" + create_stream()


def test_manual_metrics_leave_other_metrics_null(cli):
    cli(
        "record",
        *create_target_options(cli),
        "--client",
        "cursor",
        "--model",
        "m",
        "--duration",
        900,
        "--tokens",
        50,
        "--failure",
    )
    (run,) = cli.json("runs")
    metrics = run["metrics"]["continuation"]
    assert (run["tier"], run["outcome"], run["recall"], metrics["duration_ms"]) == ("manual", "fail", None, 900)
    assert list(metrics["all_model_tokens"].values()) == [None, None, None, None, 50]
    assert (metrics["tool_calls"], metrics["hook_events"], metrics["cost_usd"]) == (None, None, None)
    assert "Standard input is empty" in cli("record", *create_target_options(cli), exit_code=2).stderr
    assert "not both" in cli("record", *create_target_options(cli), "--success", "--failure", exit_code=2).stderr


def test_workspace_is_graded_without_modification(cli):
    tree = write_file(cli, "tree/a.py", b"old\n").parent
    write_file(cli, "tree/check.sh", b"mine\n")
    write_file(cli, "hidden.sh", b"grep -q new a.py\n")
    subprocess.run(
        "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm t",
        shell=True,
        cwd=tree,
        env=cli.env,
        check=True,
    )
    validators = [{"name": "hidden", "command": ["sh", "check.sh"]}]
    keys = {"expectations": EXPECTATIONS, "validators": validators, "hidden_files": {"check.sh": "hidden.sh"}}
    target_options = create_target_options(cli, expected_facts=[], **keys)
    cli("record", *target_options, "--workspace", tree, "--success")
    write_file(cli, "tree/a.py", b"new\n")
    before = {path: path.read_bytes() for path in tree.rglob("*") if path.is_file()}
    cli("record", *target_options, "--workspace", tree)
    assert get_outcomes(cli) == [("fail", None), ("pass", None)]
    assert {path: path.read_bytes() for path in tree.rglob("*") if path.is_file()} == before
