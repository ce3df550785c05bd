import copy
import os
import pickle
import sqlite3
import textwrap
from contextlib import closing

import msgspec
import pytest
import zstandard

from tests.graders.runs import BUCKET_SCENARIO, RunBuilder, build_scenario_data
from tests.grading.support import EGRET_SCENARIO, list_outcomes
from tests.providers.wire import ANTHROPIC_URL, create_anthropic_events, encode_sse
from tests.support import ROOT
from tracebench.exchange.fixture import find_fixtures, read_events
from tracebench.grading import job
from tracebench.grading.cache import load_grading, replay_run
from tracebench.grading.projection import compute_projection_key
from tracebench.grading.regrade import regrade_batch
from tracebench.log.projections import ProjectionRow, ProjectionStore
from tracebench.log.records import RequestStart, ResponseEnd, RunHeader
from tracebench.log.store import Store

RENAMED_FACT_SCENARIO = BUCKET_SCENARIO | {
    "expected_facts": [
        {"id": "absent", "match_any": ["stork"]},
        BUCKET_SCENARIO["expected_facts"][0] | {"id": "renamed"},
        {"id": "note", "match_any": ["A note"], "match": "substring"},
    ]
}


def add_run(store, answer="heron", repetition=1, command="cat notes.md", **arguments):
    run = RunBuilder(repetition=repetition).add_hook_call("SessionStart", "A note.")
    messages = []
    for origin in ("first", "second"):
        messages.append({"role": "user", "content": f"The {origin} bucket is heron."})
        run.add_record(RequestStart(method="POST", url=ANTHROPIC_URL), "model", origin)
        run.add_event("model", "request", {"model": "m", "tools": [{"name": "Bash"}], "messages": messages}, origin)
        run.add_event("model", "response", encode_sse(*create_anthropic_events("m")), origin)
        run.add_record(ResponseEnd(status=200), "model", origin)
    run.add_finished_tool_call("Bash", {"command": command, **arguments}, "heron")
    return store.add_chain(run.add_answer(answer).build_events())


def write_scenario(tmp_path, **fields):
    (path := tmp_path / "s.json").write_bytes(msgspec.json.encode(build_scenario_data(**fields)))
    return path


def read_grade_rows(result):
    select = "select run, grade, calls from grades where id = ?"
    return [result.store.db.query(select, [member]) for member in result.members]


def corrupt_log(store):
    store.db.query("drop trigger events_no_update")
    store.db.query("update events set block = x'00' where kind = 'stdout'")


def list_request_parts(run):
    return [call.parts for phase in run.phases.values() for call in phase.model_calls or ()]


def has_request_json(run):
    return b'"Bash"' in list_request_parts(run)[0][1].data


def has_answer(run):
    return run.answer is not None


def has_raw_output(run):
    return any(event.source == "client" and event.kind == "stdout" for event in run.events)


@pytest.fixture
def parsed_runs(monkeypatch):
    """The events of each run that grading parsed."""
    runs, parse_events = [], job.parse_events
    monkeypatch.setattr(job, "parse_events", lambda events: runs.append(events) or parse_events(events))
    return runs


def test_real_clients_replay_and_grade_alike_from_the_projection(store, parsed_runs):
    fixtures = [path for client in (ROOT / "fixtures/trajectories").iterdir() for path in find_fixtures(client)]
    run_ids = [*(store.add_chain(read_events(path)) for path in fixtures), add_run(store)]
    replays = {}

    def collect_replay(run):
        replays[run.id] = run
        return True

    for batch in store.list_batches():
        expected = read_grade_rows(regrade_batch(store, batch, graders=[collect_replay], force=True))
        parsed_runs.clear()
        assert read_grade_rows(regrade_batch(store, batch, graders=[collect_replay])) == expected
        assert not parsed_runs
    assert len(replays) == len(run_ids) > 10
    for run_id in run_ids:
        actual, expected = replays[run_id], replay_run(store, run_id)
        assert actual.events == expected.events
        assert list_request_parts(actual) == list_request_parts(expected)
        actual.load_events, actual.fact_sources = expected.load_events, {}
        assert repr(actual) == repr(expected)


@pytest.mark.parametrize(
    "scenario", [EGRET_SCENARIO, RENAMED_FACT_SCENARIO, BUCKET_SCENARIO | {"canaries": ["notes.md"]}]
)
def test_edit_is_graded_from_the_projection_with_the_same_bytes(store, tmp_path, parsed_runs, scenario):
    add_run(store)
    before = read_grade_rows(load_grading(store))
    parsed_runs.clear()
    after = read_grade_rows(regrade_batch(store, scenarios=[write_scenario(tmp_path, **scenario)]))
    assert not parsed_runs
    assert before != after == read_grade_rows(regrade_batch(store, force=True))
    assert len(parsed_runs) == 1
    assert (b"notes.md" in zstandard.decompress(after[0][0][2])) == ("canaries" not in scenario)


def copy_model_calls(run):
    run.continuation.model_calls = list(map(copy.copy, run.continuation.model_calls))
    return run


def reverse_events(run):
    run.events.reverse()
    return run


def clear_start_times(run):
    for call in run.continuation.model_calls:
        call.start = None
    return run


def clear_expected_facts(run):
    run.scenario.expected_facts.clear()
    return run


@pytest.mark.parametrize(
    "transform",
    [
        copy.copy,
        copy.deepcopy,
        lambda run: pickle.loads(pickle.dumps(run)),
        copy_model_calls,
        reverse_events,
        clear_start_times,
        clear_expected_facts,
    ],
)
def test_grader_that_copies_or_modifies_its_replay_changes_no_result(store, tmp_path, transform):
    def read_transformed_run(run):
        run = transform(run)
        return has_request_json(run) and has_raw_output(run)

    run_id = add_run(store, "egret")
    add_run(store, "egret", 2)
    regrade_batch(store, scenarios=[write_scenario(tmp_path, **EGRET_SCENARIO)])
    for force in (False, True):
        grades = regrade_batch(store, graders=[read_transformed_run], force=force).iter_grades()
        assert [(grade.outcome, grade.recall) for grade in grades] == [("pass", 1)] * 2
    assert read_transformed_run(replay_run(store, run_id))


@pytest.mark.parametrize("grader", [has_raw_output, has_request_json])
def test_events_are_read_only_when_a_grader_uses_them(store, tmp_path, monkeypatch, grader):
    run_id = add_run(store)
    load_grading(store)
    chain_ids, read_rows = [], store.read_rows
    monkeypatch.setattr(store, "read_rows", lambda chain: chain_ids.append(chain) or read_rows(chain))
    regrade_batch(store, scenarios=[write_scenario(tmp_path, **EGRET_SCENARIO)], graders=[has_answer])
    assert run_id not in chain_ids
    (grade,) = regrade_batch(store, graders=[has_answer, grader]).iter_grades()
    assert grade.checks[-1].passed and chain_ids.count(run_id) == 1


@pytest.mark.parametrize(
    "assignment",
    [
        "phases = null",
        "phases = records",
        "records = cast(substr(records, 1, 60) as blob)",
        "phases = randomblob(length(phases))",
        "(records, phases) = (select records, phases from projections join chains on run = id order by time limit 1)",
    ],
)
def test_damaged_or_foreign_projection_is_rebuilt(store, parsed_runs, assignment):
    add_run(store)
    run_id = add_run(store, "egret", 2)
    load_grading(store)
    store.db.query(f"update projections set {assignment} where run = ?", [run_id])
    parsed_runs.clear()
    for _ in range(2):
        assert [grade.outcome for grade in regrade_batch(store, graders=[has_answer]).iter_grades()] == ["pass", "fail"]
        assert len(parsed_runs) == 1


@pytest.mark.parametrize("statement", ["delete from projections", "update projections set phases = randomblob(99)"])
def test_section_that_runs_share_is_stored_once_and_rebuilt_if_damaged(store, parsed_runs, statement):
    add_run(store)
    add_run(store, "egret", 2)
    load_grading(store)
    is_shared = "where run not in (select id from chains)"
    assert store.db.query(f"select count(*) from projections {is_shared}") == [(1,)]
    store.db.query(f"{statement} {is_shared}")
    parsed_runs.clear()
    for _ in range(2):
        assert [grade.outcome for grade in regrade_batch(store, graders=[has_answer]).iter_grades()] == ["pass", "fail"]
        assert len(parsed_runs) == 2


def test_projection_of_other_code_is_ignored(store, parsed_runs, monkeypatch):
    add_run(store)
    load_grading(store)
    monkeypatch.setattr("tracebench.grading.projection.code_digest", lambda _: b"other")
    regrade_batch(store, graders=[has_answer])
    assert len(parsed_runs) == 2


def test_force_replaces_a_projection_with_a_valid_digest_and_wrong_content(store):
    add_run(store)
    add_run(store, "egret", 2)
    load_grading(store)
    projections = ProjectionStore(store)
    first, second = ((run.id, compute_projection_key(run)) for run in store.list_chains(RunHeader))
    projections.save_rows([(*second, projections.read_row(*first)), (*first, ProjectionRow(b"not", b"zstd"))])
    for options in ({"force": True}, {"graders": [has_answer]}):
        assert [grade.outcome for grade in regrade_batch(store, **options).iter_grades()] == ["pass", "fail"]


@pytest.mark.parametrize(
    "options",
    [{"force": True, "graders": [has_answer]}, {"graders": [has_raw_output]}, {"graders": [has_request_json]}],
)
def test_corrupt_chain_that_is_read_invalidates_the_run_and_deletes_its_projection(store, options):
    add_run(store)
    load_grading(store)
    corrupt_log(store)
    (grade,) = regrade_batch(store, **options).iter_grades()
    assert "chain is corrupt" in grade.explanation
    assert store.db.query("select count(*) from projections join chains on run = id") == [(0,)]


def test_value_that_the_encoding_cannot_hold_is_graded_from_events(store):
    add_run(store, timeout=10**30)
    assert list_outcomes(store) == ["pass"]
    assert store.db.query("select count(*) from projections join chains on run = id") == [(0,)]


@pytest.mark.parametrize("format_version", [1, 2])
def test_read_only_store_is_graded_and_unchanged(tmp_path, parsed_runs, format_version):
    with Store(path := tmp_path / "read-only.db", create=True) as store:
        add_run(store)
        load_grading(store)
    if format_version == 1:
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript("drop table projections; pragma user_version = 1")
    content = path.read_bytes()
    with Store(path, read_only=True) as store:
        result = regrade_batch(store, scenarios=[write_scenario(tmp_path, **EGRET_SCENARIO)])
        assert [grade.outcome for grade in result.iter_grades()] == ["fail"]
    assert len(parsed_runs) == (2 if format_version == 1 else 1)
    assert path.read_bytes() == content


@pytest.mark.skipif(os.process_cpu_count() < 2, reason="needs a process pool")
def test_custom_graders_run_in_workers_that_read_events_through_the_parent(store, cli, tmp_path):
    with store.transaction():
        run_ids = [add_run(store, f"heron {index}", index + 1) for index in range(130)]
    cli("grade")
    source = """
        import os
        from tracebench.graders.grade import Check

        _PARENT = os.getpid()

        def quote_output(run):
            output = [event.data for event in run.events if event.source == "client" and event.kind == "stdout"]
            return Check("in_worker", os.getpid() != _PARENT and run.answer.encode() + b'"' in output[-1])
    """
    (path := tmp_path / "graders.py").write_text(textwrap.dedent(source))
    grades = cli.json("grade", "--graders", path)
    assert {grade["run"]: grade["checks"][-1]["passed"] for grade in grades} == dict.fromkeys(run_ids, True)
    path.write_text("import os\ndef exit_worker(run):\n    os._exit(len(run.events))\n")
    result = cli("grade", "--graders", path, "--drop-grader", "quote_output", exit_code=2)
    assert "A grading process was killed" in result.stderr
