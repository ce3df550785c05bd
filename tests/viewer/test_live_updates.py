"""Pages that stay open in Chromium while the store changes."""

import json
import signal

import pytest
from playwright.sync_api import expect

from tests.compare.stores import invoke_cli
from tests.graders.runs import build_scenario_data
from tests.viewer import runs
from tests.viewer.conftest import click_link, serve_viewer
from tracebench.log.store import Store
from tracebench.log.writer import ChainWriter


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "s.db", create=True) as store:
        yield store


def add_run(store, repetition, reason="finished", **header):
    run = runs.create_minimal_run(**{"batch": "first", "repetition": repetition, **header})
    return store.add_chain(run.build_events(reason))


def test_view_waits_for_the_store_and_then_for_its_first_run(tmp_path, cli, page):
    with cli.start("view", "--store", tmp_path / "s.db") as process:
        try:
            assert b"Waiting" in process.stderr.readline()
            with Store(tmp_path / "s.db", create=True) as store:
                page.goto(process.stdout.readline().decode().strip())
                expect(page.locator("h1")).to_have_text("No runs yet")
                with ChainWriter(store, header=runs.create_planned_batch("first", 2)):
                    expect(page.locator("main")).to_contain_text("0 runs of 2 planned")
                    add_run(store, 1)
                    expect(page.locator("a.mark.pass")).to_have_count(1)
            page.close()
        finally:
            process.send_signal(signal.SIGINT)


def test_bare_url_keeps_its_batch_and_counts_a_resumed_run_once(store, page):
    with ChainWriter(store, header=runs.create_planned_batch("first", 2)):
        add_run(store, 1)
        interrupted_id = add_run(store, 2, "interrupted")
    with serve_viewer(store.path) as viewer:
        page.goto(viewer.url)
        expect(page.locator(".grid .left_out")).to_have_count(1)
        expect(page.locator("main:not([data-live]) #answer")).to_be_visible()
        add_run(store, 2, replaces=[interrupted_id])
        add_run(store, 1, batch="second")
        expect(page.locator("a.mark.pass")).to_have_count(2)
        expect(page.locator("#answer")).to_contain_text("passed 2 of 2")
        page.reload()
        expect(page.locator("h1")).to_have_text("first")
        expect(page.locator(".heading")).to_contain_text("2 runs, and 1 replaced attempt")
        click_link(page, "Runs", ".tabs")
        expect(page.get_by_role("status")).to_contain_text("2 runs: 2 pass, and 1 replaced attempt")
        click_link(page, "Batches", "header")
        expect(page.locator("tbody td:nth-child(5)")).to_have_text(["1", "2"])


def test_overview_follows_a_resume_and_counts_each_planned_run_once(store, page):
    with ChainWriter(store, header=runs.create_planned_batch("first", 3)):
        interrupted_id = add_run(store, 1, "interrupted")
    with serve_viewer(store.path) as viewer:
        page.goto(viewer.url)
        expect(page.locator(".heading")).to_contain_text("1 run of 3 planned")
        with ChainWriter(store, header=runs.create_planned_batch("first", 3)):
            add_run(store, 1, replaces=[interrupted_id])
            add_run(store, 2)
            expect(page.locator(".heading")).to_contain_text("2 runs of 3 planned, and 1 replaced attempt")
            expect(page.locator("h1")).to_contain_text("recording")


def test_run_list_updates_around_a_focused_field_and_keeps_the_selection(store, page):
    add_run(store, 1)
    with serve_viewer(store.path) as viewer:
        page.goto(viewer.url + "runs")
        page.get_by_role("checkbox").check()
        page.get_by_role("searchbox").press_sequentially("her")
        add_run(store, 2)
        expect(page.get_by_role("checkbox")).to_have_count(2)
        page.keyboard.type("on")
        expect(page.get_by_role("searchbox")).to_have_value("heron")
        assert [checkbox.is_checked() for checkbox in page.get_by_role("checkbox").all()] == [True, False]


def test_gradings_page_follows_the_latest_grading(store, tmp_path, page):
    def regrade(pattern):
        facts = [{"id": "bucket", "match_any": [pattern]}]
        (tmp_path / "s.json").write_text(json.dumps(build_scenario_data(**runs.SCENARIO | {"expected_facts": facts})))
        invoke_cli(store.path, "grade", "--scenarios", tmp_path / "s.json")

    add_run(store, 1)
    regrade("crane")
    with serve_viewer(store.path) as viewer:
        page.goto(viewer.url + "gradings")
        expect(page.locator("h2")).to_contain_text("pass → fail")
        with ChainWriter(store, header=runs.create_planned_batch("first", 2)):
            expect(page.locator("h1")).to_contain_text("recording")
        regrade("It is")
        expect(page.locator("h2")).to_contain_text("fail → pass")
        expect(page.get_by_label("After")).to_have_value("3")
