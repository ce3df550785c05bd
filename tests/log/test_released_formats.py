"""A store of each format opens whole and grades alike. When a test here fails, fix the code, never the fixture."""

import json
import os
import shutil

import pytest

from tests.support import ROOT
from tracebench.log.database import FORMAT_VERSION
from tracebench.log.records import ProbeHeader, RunHeader, ServedResponse, decode_records
from tracebench.log.store import Store

EXPECTED_OUTCOMES = {"native": "fail", "hooks": "pass", "mcp": "pass"}
TOKEN_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def fixture(request, cli):
    path = ROOT / f"fixtures/stores/format-{request.param}.db"
    shutil.copyfile(path, cli.store)
    return path


def get_outcomes(cli, *options):
    return {run["arm"]: run["invalid_reason"] or run["outcome"] for run in cli.json("runs", *options)}


def test_verify_matches_published_digests(cli, fixture):
    published, actual = json.loads(fixture.with_suffix(".json").read_text()), cli.json("verify")
    assert {key: actual[key] for key in published} == published


@pytest.mark.parametrize("client", ["claude", "codex", "gemini"])
def test_recorded_runs_grade_to_ledger_tokens(cli, fixture, client):
    graded = {run["run"]: run for run in cli.json("grade", "--force", "--batch", client)}
    with Store(cli.store) as store:
        for run in store.list_chains(RunHeader, client):
            for phase in ("setup", "continuation"):
                served = decode_records(
                    (event for event in store.read_events(run.id) if event.phase == phase), ServedResponse
                )
                token_count = sum(getattr(request, kind) for request in served for kind in TOKEN_FIELDS)
                assert graded[run.id]["metrics"][phase]["all_model_tokens"]["total"] == token_count > 0
    edit = {"hooks": "fail"} if client == "claude" else {}
    assert {run["arm"]: run["outcome"] for run in graded.values()} == EXPECTED_OUTCOMES | edit


def test_grading_history_and_other_chain_kinds_are_readable(cli, fixture):
    assert get_outcomes(cli, "--grading", 1) == EXPECTED_OUTCOMES
    assert [(run["arm"], run["before"], run["after"]) for run in cli.json("diff", 1, 2)["runs"]] == [
        ("hooks", "pass", "fail")
    ]
    assert list(get_outcomes(cli, "--batch", "interrupted").values()) == ["interrupted"]
    assert cli.json("runs", "--batch", "imported")[0]["client"] == "cursor"
    (manual_run,) = cli.json("runs", "--batch", "manual")
    assert (manual_run["outcome"], manual_run["metrics"]["continuation"]["all_model_tokens"]["total"]) == ("pass", 1234)
    with Store(cli.store) as store:
        (probe,) = store.list_chains(ProbeHeader)
    assert sorted(cli.json("probe", "--show", probe.id)["tools"]) == ["remember", "search"]


@pytest.mark.parametrize("access", ["read_only", "read-only media", "writable"])
def test_store_is_migrated_only_if_opened_for_writing(cli, fixture, monkeypatch, access):
    if access == "read-only media":
        monkeypatch.setattr(os, "access", lambda path, mode: False)  # File modes do not restrict root.
    with Store(cli.store, read_only=access == "read_only") as store:
        assert all(store.read_events(run.id) for run in store.list_chains(RunHeader, "claude"))
        assert len(store.list_chains(RunHeader, "claude")) == len(EXPECTED_OUTCOMES)
        ((version,),) = store.db.query("pragma user_version")
    if access == "writable":
        assert version == FORMAT_VERSION
    else:
        assert cli.store.read_bytes() == fixture.read_bytes()
