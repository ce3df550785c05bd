"""The pages of one run or of two, and the selection of two, in Chromium."""

import re
from html import unescape
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.compare.stores import add_run, invoke_cli
from tests.graders.runs import RunBuilder
from tests.viewer import runs
from tests.viewer.conftest import click_link, serve_viewer
from tracebench.exchange.fixture import read_events
from tracebench.log.records import RunHeader
from tracebench.log.store import Store
from tracebench.viewer import batch_pages

ROOT = Path(__file__).parents[2]
SCENARIO = "export-bucket-recall"
CLIENTS = ("claude", "codex", "gemini")


def create_editing_run(name, file_text, added_line, answer):
    run = runs.TimedRun(runs.SCENARIO, name=name, batch="pair").set_time(0).add_prompt("Which bucket?")
    run.add_init(cwd=f"/work/{name}")
    run.set_time(100).add_tool_use("same", "Read", {"file_path": f"/work/{name}/same.py"}).add_tool_result("same", "x")
    run.set_time(300).add_tool_use("notes", "Grep", {"pattern": "bucket"})
    run.set_time(400).add_tool_result("notes", file_text).set_time(500).add_answer(answer)
    run.add_patch(f"diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1 +1,2 @@\n-old\n+shared\n+{added_line}\n")
    return run.add_command("validator", name="tests", command=["check"], exit_code=int(name == "right"))


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    """A viewer of an editing pair, and of each real client's fixtures, both as recorded and as an imported stream."""
    directory = tmp_path_factory.mktemp("viewer")
    with Store(directory / "s.db", create=True) as store:
        store.add_chain(create_editing_run("left", "nothing", "one", "No idea.").build_events(), "aaaa")
        long_text = "filler line\n" * 5000 + "It is heron.\n" + "filler line\n" * 5000
        store.add_chain(create_editing_run("right", long_text, "two", "heron").build_events(), "bbbb")
        for client in CLIENTS:
            fixtures = ROOT / "fixtures/trajectories" / client
            store.add_chain(read_events(fixtures / f"{SCENARIO}-hooks"), f"{client}-recorded")
            events = read_events(fixtures / f"{SCENARIO}-mcp")
            lines = [e.data for e in events if (e.source, e.kind, e.phase) == ("client", "stdout", "continuation")]
            (directory / "capture.jsonl").write_bytes(b"".join(lines))
            scenario = ROOT / f"examples/notes/scenarios/{SCENARIO}.json"
            invoke_cli(store.path, "import", directory / "capture.jsonl", "--scenario", scenario, "--arm", client)
        imported_ids = {run.header.arm: run.id for run in store.list_chains(RunHeader, "imported")}
    with serve_viewer(directory / "s.db") as viewer:
        viewer.imported_ids = imported_ids
        yield viewer


def list_marked_texts(page, selector):
    return [
        column.locator(selector).all_text_contents() for column in page.locator(".columns").last.locator("> *").all()
    ]


def test_validator_command_is_quoted_and_recall_needs_facts(tmp_path):
    command = ["sh", "-c", "exit 0"]
    run = RunBuilder({"validators": [{"name": "tests", "command": command}]}).add_answer("Done.")
    with Store(tmp_path / "s.db", create=True) as store:
        store.add_chain(run.add_command("validator", name="tests", command=command).build_events(), "aaaa")
    with serve_viewer(tmp_path / "s.db") as viewer:
        body = unescape(viewer.get_body("run?run=aaaa&tab=validators"))
    assert "sh -c 'exit 0'" in body
    assert "Recall" not in body


def test_selection_survives_a_filter_a_search_and_a_page_change(viewer, page, monkeypatch):
    monkeypatch.setattr(batch_pages, "_PAGE_SIZE", 1)
    page.goto(viewer.url + "runs?batch=pair")
    page.get_by_label("Choose run aaaa").check()
    click_link(page, "Next")
    expect(page.get_by_label("Choose run bbbb")).not_to_be_checked()
    page.get_by_label("Arm").select_option("right")
    page.get_by_role("searchbox").fill("filler")
    page.keyboard.press("Enter")
    expect(page.locator(".search-hit")).to_have_count(1)
    page.get_by_label("Choose run bbbb").check()
    page.get_by_role("button", name="side by side").click()
    expect(page).to_have_url(re.compile(r"run\?run=aaaa&run=bbbb$"))
    page.go_back()
    page.get_by_role("button", name="left #1").click()
    expect(page.locator(".selected-runs button")).to_have_text([re.compile("right #1")])
    expect(page.get_by_role("button", name="side by side")).to_be_disabled()


def test_side_by_side_marks_only_the_differences(viewer, page):
    page.goto(viewer.url + "run?run=aaaa&run=bbbb")
    assert list_marked_texts(page, ".differs a") == [["Grep", "Reply"]] * 2
    expect(page.locator(".metrics .differs dd")).to_have_text(["0%", "100% +100 pts"])
    click_link(page, "Conversation")
    assert list_marked_texts(page, ".differs > a") == [["Tool call", "Reply"]] * 2
    click_link(page, "Answer")
    assert list_marked_texts(page, ".final.differs") == [["No idea."], ["heron"]]
    assert list_marked_texts(page, "li.differs .chip") == [["fail", "pass"], ["fail", "pass"]]
    click_link(page, "Patch")
    assert list_marked_texts(page, ".differs") == [["+one"], ["+two"]]
    click_link(page, "Validators")
    assert list_marked_texts(page, ".differs .chip") == [["pass"], ["fail"]]
    page.goto(viewer.url + "run?run=aaaa&run=aaaa&tab=conversation")
    assert list_marked_texts(page, ".differs") == [[], []]


@pytest.mark.parametrize(("column", "expected_text"), [(0, "nothing"), (1, "filler line")])
def test_bar_of_either_run_opens_its_own_step_and_keeps_both_runs(viewer, page, column, expected_text):
    page.goto(viewer.url + "run?run=aaaa&run=bbbb")
    page.locator(".lane.tools").nth(column).locator("a").last.click()
    expect(page.locator("#step")).to_contain_text(expected_text)
    assert [lane.locator(".selected").count() for lane in page.locator(".timeline").all()] == [1 - column, column]
    click_link(page, "In the conversation")
    expect(page.locator(":target details[open]")).to_contain_text(expected_text)
    expect(page.locator(".run-label")).to_have_count(2)


def test_source_link_scrolls_to_a_fact_deep_in_a_long_text(viewer, page):
    page.goto(viewer.url + "run?run=bbbb&tab=answer")
    click_link(page, "Go to source")
    expect(page.locator(":target mark")).to_have_text("heron")
    expect(page.locator(":target mark")).to_be_in_viewport()
    omitted_counts = [int(re.sub(r"\D", "", text)) for text in page.locator(".omitted").all_inner_texts()]
    assert omitted_counts == [60_006 - 20_000 - 400, 60_002 - 400]


@pytest.mark.parametrize("client", CLIENTS)
def test_recorded_run_has_setup_figures_and_its_hook_before_the_reply(viewer, page, client):
    page.goto(viewer.url + f"run?run={client}-recorded&tab=conversation")
    messages = page.locator(".card", has=page.get_by_role("heading", name="Continuation")).locator(".message")
    expect(messages).to_contain_text([re.compile(r"From hook \w+.*heron", re.S), re.compile("Reply.*heron", re.S)])
    expect(page.locator(".metrics div", has_text="Setup tokens")).to_contain_text(re.compile(r"\d,\d{3}"))
    # Only Claude Code reports a cost, and the fixtures have no traffic to price.
    expected_cost = re.compile(r"\$0\.\d+" if client == "claude" else "unknown")
    expect(page.locator(".metrics div", has_text="Setup cost")).to_contain_text(expected_cost)
    click_link(page, "Events")
    times = page.locator(".steps tbody td:first-child").all_inner_texts()
    assert times[0] == "0.000 s" and not any(time.startswith("-") for time in times)


@pytest.mark.parametrize(("client", "timeline_count"), [("claude", 1), ("codex", 0), ("gemini", 1)])
def test_imported_stream_uses_its_timestamps_and_links_calls_to_events(viewer, page, client, timeline_count):
    page.goto(viewer.url + f"run?run={viewer.imported_ids[client]}")
    expect(page.locator(".timeline")).to_have_count(timeline_count)
    click_link(page, "search", "#steps")
    expect(page.locator("#step pre").last).to_contain_text("heron-archive")
    click_link(page, "event", "#step")
    expect(page.locator("#raw")).to_contain_text(re.compile(r'"(name|tool|tool_name)": "\w*search"'))


def test_long_arm_names_stay_distinct_and_every_arm_is_visible_on_a_phone(tmp_path, page):
    arms = [f"memory-with-hooks-and-a-long-name-{suffix}" for suffix in ("v1", "v2", "v3")]
    with Store(tmp_path / "s.db", create=True) as store:
        for index, arm in enumerate(arms, 1):
            add_run(store, "b", arm, 1, tokens=1000 * index)
    invoke_cli(store.path, "report", "--baseline", arms[0], "-o", tmp_path / "report.html")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((tmp_path / "report.html").as_uri())
    labels = page.locator(".scatter .name").all_text_contents()
    legend = dict(text.split() for text in page.locator(".scatter + .key span:has(b)").all_inner_texts())
    assert sorted(legend[label] for label in labels) == arms
    right_edges = page.locator(".grid .mark").evaluate_all("marks => marks.map(m => m.getBoundingClientRect().right)")
    assert len(right_edges) == 3 and max(right_edges) < 390
    shown_arms = page.locator(".grid td").evaluate_all(
        "cells => cells.map(c => getComputedStyle(c, ':before').content)"
    )
    assert sorted(shown_arms) == [f'"{arm}"' for arm in arms]
