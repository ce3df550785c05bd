import json
import subprocess
from collections import Counter

import duckdb
import msgspec
import pytest

from tests.exchange.captures import create_stream, create_target_options, write_file
from tests.support import BIN, ROOT
from tracebench.exchange.atif import to_atif
from tracebench.exchange.exporter import Scrubber
from tracebench.exchange.fixture import FixtureRun, find_fixtures
from tracebench.log.records import ServedResponse, decode_records

EXAMPLE = ROOT / "examples/notes/bench.toml"
SECRET = "Zq7" * 9


def test_fixture_has_expected_grade(canned_run):
    canned_run.expect(msgspec.to_builtins(canned_run.grade()))  # Unlike a `Grade`, a dict must match in every field.


@pytest.mark.parametrize("content", [None, "", "{}", "[]", "null", '{"outcome": "pass"}', '{"outcome": '])
def test_missing_or_empty_expected_file_fails(tmp_path, content):
    grade = FixtureRun(ROOT / "fixtures/trajectories/claude/export-bucket-recall-mcp").grade()
    if content is not None:
        (tmp_path / "expected.json").write_text(content)
    with pytest.raises(AssertionError, match="--tracebench-update"):
        FixtureRun(tmp_path).expect(grade)


def test_expected_file_may_lack_new_field_but_not_differ(tmp_path):
    grade = FixtureRun(ROOT / "fixtures/trajectories/claude/export-bucket-recall-mcp").grade()
    expected = msgspec.to_builtins(grade)
    del expected["metrics"]["continuation"]["addon_tokens"]
    (tmp_path / "expected.json").write_text(json.dumps(expected))
    FixtureRun(tmp_path).expect(grade)
    with pytest.raises(AssertionError, match="recall"):
        FixtureRun(tmp_path).expect(msgspec.structs.replace(grade, recall=0.5))


def test_fixture_tokens_equal_ledger(canned_run):
    for phase, metrics in canned_run.grade().metrics.items():
        served = decode_records((event for event in canned_run.events if event.phase == phase), ServedResponse)
        tokens = metrics.all_model_tokens
        for name in ("input_tokens", "cache_read_input_tokens", "output_tokens"):
            assert getattr(tokens, name) == sum(getattr(request, name) for request in served) > 0


@pytest.mark.parametrize(
    "text",
    [
        f"sk-ant-{SECRET}",
        f"ghp_{SECRET}",
        f"Authorization: Bearer {SECRET}",
        f"NOTES_API_KEY={SECRET}",
        f'{{"password": "{SECRET}"}}',
        f"postgres://app:{SECRET}@localhost/db",
        f"-----BEGIN RSA PRIVATE KEY-----\n{SECRET}\n-----END RSA PRIVATE KEY-----",
        f"{SECRET}@corp.example.org",
        f"/home/{SECRET}/project",
        f"/Users/{SECRET}/project",
        f"C:\\Users\\{SECRET}\\project",
    ],
)
def test_scrubber_removes_secret_at_any_json_depth_and_keeps_json_valid(text):
    for depth in range(3):
        value = f"line\n{text}\nend"
        for _ in range(depth):
            value = json.dumps({"text": value, "next_token": 123456789012})
        scrubbed = Scrubber()(value.encode()).decode()
        assert SECRET not in scrubbed
        for _ in range(depth):
            scrubbed = json.loads(scrubbed)["text"]
        assert scrubbed.startswith("line\n") and scrubbed.endswith("\nend")


def test_exported_fixture_is_scrubbed_and_tests_custom_graders(cli):
    private = f"sk-{SECRET} /home/private/a.py private@corp.example.org planted-4417"
    cli(
        "import",
        write_file(cli, "a.jsonl", create_stream(tool_result=private)),
        *create_target_options(cli, canaries=["planted-4417"]),
    )
    cli("export", "--format", "fixture", "-o", "fixtures")
    written = "".join(path.read_text() for path in cli.directory.glob("fixtures/*/*"))
    assert not [text for text in (SECRET, "private", "planted-4417") if text in written]

    test = """
def short(run): return len(run.answer) < %d
def test_built_in(canned_run): canned_run.expect(canned_run.grade())
def test_mine(canned_run): canned_run.expect(canned_run.grade([short]).checks, "short")
"""

    def count_failures(limit, *options):
        write_file(cli, "test_mine.py", (test % limit).encode())
        command = [BIN / "pytest", "-q", "-p", "no:hypothesispytest", *options]
        return subprocess.run(command, cwd=cli.directory, env=cli.env, capture_output=True).stdout.count(b"FAILED")

    assert [count_failures(100, "--tracebench-update"), count_failures(1000), count_failures(5)] == [0, 0, 1]


def test_official_validator_accepts_atif_export(cli):
    validator = BIN / "atif"
    cli("import", write_file(cli, "a.jsonl", create_stream()), *create_target_options(cli))
    totals = json.loads(cli("export", "--format", "atif").stdout)["final_metrics"]
    assert totals == {"total_prompt_tokens": 530, "total_completion_tokens": 7, "total_cached_tokens": 500}
    cli("record", *create_target_options(cli), "--batch", "imported", "--success")
    cli("export", "--format", "atif", "-o", "atif")
    for index, directory in enumerate(find_fixtures(ROOT / "fixtures/trajectories")):
        write_file(cli, f"atif/{index}.json", to_atif(FixtureRun(directory).replay(), "continuation"))
    process = subprocess.run([validator, "validate", "--strict", *cli.directory.glob("atif/*")], capture_output=True)
    assert process.returncode == 0, process


def test_scenario_id_cannot_escape_output_directory(cli):
    cli("import", write_file(cli, "a.jsonl", create_stream()), *create_target_options(cli, id="../../escaped"))
    for form in ("fixture", "atif"):
        (written,) = cli("export", "--format", form, "-o", "deep/er/out").stdout.split()
        assert (cli.directory / written).resolve().parent == cli.directory / "deep/er/out"


def test_simulated_batch_needs_no_client_and_can_be_exported(cli):
    cli("run", EXAMPLE, "--simulate", "-n", 5, "--batch", "canned")
    runs = cli.json("runs")
    counts = Counter((run["tier"], run["arm"], run["outcome"]) for run in runs)
    assert counts == {("simulated", *cell): 10 for cell in (("native", "fail"), ("hooks", "pass"), ("mcp", "pass"))}
    assert {comparison["verdict"] for comparison in cli.json("compare")["comparisons"]} == {None}

    cli("export", "--format", "parquet", "--arm", "mcp", "-o", "tables")
    assert duckdb.sql(f"select arm, count(*) from '{cli.directory}/tables/runs.parquet' group by 1").fetchall() == [
        ("mcp", 10)
    ]
    cli("export", "--format", "store", "--without", runs[0]["run"], "-o", "smaller.db")
    assert cli.json("runs", "--store", "smaller.db") == runs[1:]
    cli("verify", "--store", "smaller.db")


def test_arm_is_simulated_from_its_fixtures(cli):
    cli("import", write_file(cli, "a.jsonl", create_stream()), *create_target_options(cli))
    (imported,) = cli.json("runs")
    cli("export", "--format", "fixture", "-o", "bench/mine")
    write_file(
        cli, "bench/bench.toml", b'scenarios = ["../scenario.json"]\n[arms.mine]\ncanned = "mine"\n[arms.shipped]\n'
    )
    cli("run", "bench", "--simulate", "-n", 1)
    metrics = {run["arm"]: run["metrics"] for run in cli.json("runs")}
    assert metrics["mine"] == imported["metrics"] != metrics["shipped"]


def test_default_fixture_is_exempt_from_required_hooks(cli):
    cli("init")
    cli("run", "--simulate", "-n", 1)
    assert [run["invalid_reason"] for run in cli.json("runs")] == [None, None]
