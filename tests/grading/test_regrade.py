import json
import shutil

import pytest

from tests.graders.runs import BUCKET_SCENARIO, RunBuilder
from tests.graders.test_checks import run_git
from tests.grading.support import EGRET_SCENARIO, SHORT_GRADER_SOURCE, add_runs, list_outcomes
from tracebench import api
from tracebench.grading.regrade import regrade_batch
from tracebench.log.records import EditHeader
from tracebench.log.store import Store
from tracebench.log.transfer import copy_chains


def test_edit_replays_only_affected_runs(store, write_file):
    add_runs(store, "heron", "egret")
    add_runs(store, "heron", scenario=BUCKET_SCENARIO | {"id": "other"})
    assert [regrade_batch(store).replayed_count for _ in range(2)] == [3, 0]
    assert regrade_batch(store, scenarios=[write_file("s.json", EGRET_SCENARIO)]).replayed_count == 2
    assert regrade_batch(store, scenarios=["s.json"]).replayed_count == 0
    assert len(store.list_chains(EditHeader)) == 1
    assert list_outcomes(store) == ["fail", "pass", "pass"]
    assert list_outcomes(store, grading=1) == ["pass", "fail", "pass"]
    assert regrade_batch(store, force=True).replayed_count == 3


def test_edit_applies_to_its_batch_and_survives_merge(store, write_file, tmp_path):
    add_runs(store, "egret", batch="other")
    add_runs(store, "egret")
    regrade_batch(store, "b", scenarios=[write_file("s.json", EGRET_SCENARIO)])
    (tmp_path / "s.json").unlink()
    with Store(tmp_path / "merged.db", create=True) as merged:
        copy_chains(store, merged, store.list_chain_ids())
        assert (list_outcomes(merged, batch="b"), list_outcomes(merged, batch="other")) == (["pass"], ["fail"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"continuation_prompt": "Another question?"}, "continuation prompts differ"),
        ({"setup_messages": [{"prompt": "Hello"}]}, "setup prompts differ"),
        ({"repository": {"path": ".", "revision": "v2"}}, 'revision is "v2"'),
    ],
)
def test_conflicting_edit_is_rejected_per_run(store, invoke, write_file, change, reason):
    scenario = BUCKET_SCENARIO | {"repository": {"path": ".", "revision": "v1"}}
    add_runs(store, "egret", scenario=scenario)
    edit = write_file("s.json", scenario | EGRET_SCENARIO | change)
    assert reason in invoke("grade", "--scenarios", edit, exit_code=2).stderr
    assert store.list_chains(EditHeader) == []
    add_runs(store, "egret", scenario=scenario | change)
    assert reason in invoke("grade", "--scenarios", edit).stderr
    rejected, regraded = api.grades(store)
    assert (rejected.outcome, regraded.outcome) == ("fail", "pass")
    assert reason in rejected.warnings[0]


@pytest.mark.parametrize("change", [{"offline": True}, {"allow": ["curl"]}, {"prepare": [["true"]]}, {"cwd": "a"}])
def test_edit_does_not_equate_runs_with_different_conditions(store, write_file, change):
    add_runs(store, "egret")
    add_runs(store, "egret", name="other", scenario=BUCKET_SCENARIO | change)
    regrade_batch(store, scenarios=[write_file("s.json", EGRET_SCENARIO)])
    first, second = api.grades(store)
    assert (first.outcome, second.outcome) == ("pass", "pass")
    assert first.scenario_digest != second.scenario_digest


def test_diff_shows_evidence_and_changed_verdicts(store, invoke, write_file):
    add_runs(store, *["egret"] * 10)
    add_runs(store, *["heron"] * 10, name="notes")
    assert "one grading" in invoke("diff", "--exit-code").stdout
    invoke("grade", "--scenarios", write_file("s.json", EGRET_SCENARIO))
    text = invoke("diff", "--baseline", "a", "--exit-code", exit_code=1).stdout
    assert 'fact:bucket: fail -> pass\n    before  not in the answer: "heron"\n    after   «egret»' in text
    assert "notes against a, pass_rate: better -> worse" in text
    assert len(json.loads(invoke("diff", "--json").stdout)["runs"]) == 20
    invoke("grade", "--force")
    invoke("diff", "--exit-code")
    invoke("diff", 1, 3, "--exit-code", exit_code=1)
    assert [grading["number"] for grading in json.loads(invoke("grade", "--list", "--json").stdout)] == [1, 2, 3]
    assert "no grading 9" in invoke("runs", "--grading", 9, exit_code=2).stderr


def test_revalidation_runs_edited_validators_on_rebuilt_tree(store, invoke, write_file, tmp_path):
    repository = tmp_path / "repository"
    repository.mkdir()
    run_git(repository, "init")
    patches = []
    for text in ("base\n", "installed\n", "fixed\n"):
        (repository / "a.txt").write_text(text)
        run_git(repository, "add", "-A")
        patches.append(run_git(repository, "diff", "--cached"))
        run_git(repository, "commit", "-m", "next")
    base = run_git(repository, "rev-parse", "HEAD~2").decode().strip()
    stored_command = ["touch", str(tmp_path / "ran")]
    scenario = {"repository": {"path": "repository"}, "validators": [{"name": "old", "command": stored_command}]}
    for index, patch in enumerate((patches[2], b"", None)):
        run = (
            RunBuilder(scenario, repetition=index)
            .add_stamp(revision=base)
            .add_event("workspace", "patch", patches[1], "install")
        )
        run.add_answer("done").add_command("validator", command=stored_command)
        store.add_chain((run if patch is None else run.add_patch(patch)).build_events())
    write_file("hidden.sh", "grep -q fixed a.txt")
    checks = {"validators": [{"name": "new", "command": ["sh", "t.sh"]}], "hidden_files": {"t.sh": "hidden.sh"}}
    edit = write_file("s.json", scenario | checks | {"files": [{"path": "a.txt"}]})

    assert "never taken from a store" in invoke("grade", "--revalidate", exit_code=2).stderr
    invoke("grade", "--scenarios", edit)
    assert list_outcomes(store) == ["invalid: missing_evidence"] * 3
    assert "no patch" in invoke("grade", "--scenarios", edit, "--revalidate").stderr
    shutil.rmtree(repository)
    assert [grade.outcome_label for grade in api.grade(store, force=True)] == [
        "pass",
        "fail",
        "invalid: missing_evidence",
    ]
    assert not (tmp_path / "ran").exists()
    assert "no such directory" in invoke("grade", "--scenarios", edit, "--revalidate", exit_code=2).stderr


def test_prepared_run_is_revalidated_only_with_its_bench(store, invoke, write_file):
    """`prepare` is not idempotent. It creates an ignored directory, and a file that is also in the install patch."""
    scenario = {
        "validators": [{"name": "built", "command": ["sh", "-c", "test -f cache/x && test $(wc -l < log) = 1"]}]
    }
    installed = "diff --git a/log b/log\nnew file mode 100644\n--- /dev/null\n+++ b/log\n@@ -0,0 +1 @@\n+once\n"
    run = RunBuilder(scenario).add_command("prepare").add_event("workspace", "patch", installed, "install")
    store.add_chain(run.add_answer("done").add_patch(b"").build_events())
    assert (
        "Pass the bench"
        in invoke("grade", "--scenarios", write_file("s.json", scenario), "--revalidate", exit_code=2).stderr
    )
    prepare = ["sh", "-c", "mkdir cache && echo '*' > cache/.gitignore && touch cache/x && echo once >> log"]
    bench = write_file("bench.toml", f'scenarios = ["s.json"]\nprepare = [{json.dumps(prepare)}]\n[arms.a]\n')
    for exit_code in (1, 0):
        invoke("grade", "--scenarios", bench, "--revalidate")
        assert list_outcomes(store) == ["pass"]
        invoke("diff", "--exit-code", exit_code=exit_code)


@pytest.mark.parametrize("spec", ["study", "study/bench.toml"])
def test_scenarios_option_accepts_bench_file_or_directory(store, invoke, write_file, tmp_path, spec):
    add_runs(store, "heron", "egret", "egret, at length")
    (tmp_path / "study").mkdir()
    write_file("s.json", EGRET_SCENARIO)
    write_file("study/graders.py", SHORT_GRADER_SOURCE)
    write_file("study/bench.toml", 'scenarios = ["../s.json"]\ngraders = ["graders.py"]\n[arms.a]\n')
    invoke("grade", "--scenarios", spec)
    assert list_outcomes(store) == ["fail", "pass", "fail"]


def test_scenarios_option_accepts_directory_without_bench(store, invoke, write_file, tmp_path):
    add_runs(store, "heron", "egret")
    (tmp_path / "scenarios").mkdir()
    write_file("scenarios/s.json", EGRET_SCENARIO)
    invoke("grade", "--scenarios", "scenarios")
    assert list_outcomes(store) == ["fail", "pass"]


def test_revalidator_receives_accepted_runs_after_edit_is_stored(store, write_file):
    (run_id,) = add_runs(store, "egret")
    add_runs(store, "egret", scenario=BUCKET_SCENARIO | {"continuation_prompt": "Another question?"})
    calls = []

    def record_call(store, runs, benches, amendments):
        calls.append(([run.id for run, _ in runs], len(store.list_chains(EditHeader))))
        return ["a note"]

    result = regrade_batch(store, scenarios=[write_file("s.json", EGRET_SCENARIO)], revalidate=record_call)
    assert calls == [([run_id], 1)]
    assert (result.grading.cause, result.notes[-1]) == ("edited s; revalidated", "a note")
