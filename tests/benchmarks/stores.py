"""The workload as stores: imported from captures, or recorded from a real client."""

import json
import shutil

import tomli_w

from tests.benchmarks.captures import REQUESTS, create_capture
from tests.benchmarks.recorded_runs import RunTemplate, create_template_workload
from tests.benchmarks.workload import CALLS, FACT, QUESTION, create_workload, recalls_fact
from tests.support import ROOT
from tracebench.log.records import RunHeader, ServedResponse, decode_records, find_last_record
from tracebench.log.store import Store

ARMS = ("baseline", "candidate")
MODELS = {"claude": "claude-sonnet-4-5", "codex": "gpt-5.5", "gemini": "gemini-2.5-pro"}
# A capture holds the evidence for these checks.
SCENARIO = {
    "id": "journal-mode",
    "continuation_prompt": QUESTION,
    "expected_facts": [{"id": "mode", "match_any": [FACT, "WAL mode"]}],
    "forbidden_facts": [{"id": "old-mode", "match_any": ["rollback journal"]}],
    "expectations": {"requiredResultPatterns": [r"settled on the \w+"]},
}
# A recorded run holds it for every grader.
RECORDED_SCENARIO = SCENARIO | {
    "repository": {"path": "repository"},
    "expectations": SCENARIO["expectations"]
    | {"forbiddenChangedFiles": ["README.md"], "forbiddenDiffPatterns": ["TODO"], "requiredCommands": ["^cat "]},
    "validators": [{"name": "sources", "command": ["test", "-d", "src"]}],
    "files": [{"path": "README.md", "contains": ["journal"]}],
    "expected_state": {"not_contains": ["rollback journal"]},
    "canaries": ["canary-7f3a9c"],
    "limits": {"max_injected_context_bytes": 8000},
}


def get_arm(index):
    return ARMS[index // 10 % 2]


def write_captures(directory, kind, runs, seed):
    for arm in ARMS:
        (directory / arm).mkdir(parents=True)
    (directory / "scenario.json").write_text(json.dumps(SCENARIO))
    for index in range(runs):
        (directory / get_arm(index) / f"{index:06}.jsonl").write_text(
            create_capture(kind, create_workload(seed, index))
        )


def create_imported_store(cli, kind, runs, seed):
    """Return the path of a store of `runs` imported captures, after checking its grades against the workload."""
    directory, store = cli.directory / "captures", cli.directory / f"{kind}-{runs}.db"
    write_captures(directory, kind, runs, seed)
    for arm in (arm for arm in ARMS if any((directory / arm).iterdir())):
        cli("import", directory / arm, "--scenario", directory / "scenario.json", "--arm", arm, "--store", store)
    shutil.rmtree(directory)
    workloads = (create_workload(seed, index) for index in range(runs))
    tokens = sum((each.input_tokens + each.output_tokens) * REQUESTS for each in workloads)
    _assert_totals(cli, store, passes=sum(map(recalls_fact, range(runs))), tokens=tokens, calls=runs * CALLS)
    return store


def record_template(cli, client):
    """Return the events of a rehearsal of the real client under the example add-on, with hooks, MCP and traffic."""
    directory = cli.directory / f"recorded-{client}"
    workload = create_template_workload()
    (directory / "repository/src").mkdir(parents=True)
    for path, text in [*workload.reads, ("README.md", "A journal.")]:
        (directory / "repository" / path).write_text(text)
    notes = ["python3", str(ROOT / "examples/notes/notes.py")]
    arm = {"client": client, "model": MODELS[client], "install": [[*notes, "install", client]], "allow": ["cat"]}
    steps = [*({"shell": f"cat {path}"} for path, _ in workload.reads), {"text": workload.answer}]
    bench = {"scenarios": ["scenario.json"], "arms": {"notes": arm | {"state": [*notes, "state"]}}}
    (directory / "bench.toml").write_text(tomli_w.dumps(bench))
    (directory / "scenario.json").write_text(json.dumps(RECORDED_SCENARIO))
    (directory / "script.json").write_text(json.dumps({"continuation": steps}))
    cli("run", directory, "--rehearse", "--script", directory / "script.json", "-n", 1, "--store", directory / "one.db")
    with Store(directory / "one.db") as store:
        (run,) = store.list_chains(RunHeader)
        return store.read_events(run.id)


def create_recorded_store(cli, events, runs, seed):
    """Return the path of a graded store of `runs` distinct runs, derived from the template `events`."""
    template = RunTemplate(events)
    store = cli.directory / f"recorded-{find_last_record(events, RunHeader).client}-{runs}.db"
    with Store(store, create=True) as many, many.transaction():
        for index in range(runs):
            many.add_chain(template.create_events(seed, index, get_arm(index)))
    kinds = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
    tokens = sum(getattr(request, kind) for request in decode_records(events, ServedResponse) for kind in kinds)
    _assert_totals(cli, store, passes=sum(map(recalls_fact, range(runs))), tokens=runs * tokens, calls=runs * CALLS)
    return store


def _assert_totals(cli, store, **expected):
    runs = cli.json("runs", "--store", store)
    metrics = [run["metrics"]["continuation"] for run in runs]
    actual = {
        "passes": sum(run["outcome"] == "pass" for run in runs),
        "tokens": sum((each["all_model_tokens"] or each["parent_tokens"])["total"] for each in metrics),
        "calls": sum(each["tool_calls"] for each in metrics),
    }
    assert actual == expected, (store.name, actual, expected, runs[0]["explanation"])
