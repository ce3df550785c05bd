"""The viewer and the HTML report in Chromium."""

import re

from playwright.sync_api import expect

from tests.compare.stores import invoke_cli
from tests.viewer import runs
from tests.viewer.conftest import click_link, serve_viewer
from tracebench.log.store import Store
from tracebench.log.writer import ChainWriter


def assert_markup_is_escaped(page, *texts):
    for text in texts:
        expect(page.locator("main")).to_contain_text(text)
    assert page.evaluate("[window.ran, document.querySelectorAll('main :is(img, script, i)').length]") == [None, 0]


def test_navigation_from_batch_list_to_raw_event(viewer, page):
    page.goto(viewer.url + "batches")
    click_link(page, runs.BATCH)
    expect(page.locator("#answer")).to_contain_text("against native")
    click_link(page, "0/1")
    click_link(page, "aaaa")
    assert page.locator(".lane > :first-child").all_inner_texts()[1:] == [
        " Model",
        " Tools",
        " Subagents",
        " Hooks",
        " MCP",
    ]
    page.locator(".lane.tools a").click()
    expect(page.locator("#step pre").first).to_contain_text('"id": "search-1"')
    click_link(page, "PostToolUse", "#related")
    expect(page.locator("#step")).to_contain_text('"tool_use_id": "search-1"')
    click_link(page, "mcp__notes__search", "#related")
    click_link(page, "JSON-RPC request")
    expect(page.locator("#raw")).to_contain_text('"method": "tools/call"')
    page.go_back()
    click_link(page, "JSON-RPC reply")
    expect(page.locator("#raw")).to_contain_text("It was egret.")


def test_fact_links_to_the_context_that_delivered_it(viewer, page):
    page.goto(viewer.url + "run?run=aaaa&tab=answer")
    expect(page.locator("mark.fail")).to_have_text("egret")
    page.locator("mark.pass").click()
    expect(page.locator(".injected:target")).to_contain_text("The bucket is heron.")


def test_markup_in_recorded_text_is_escaped_and_pages_fit_a_phone_viewport(viewer, page):
    page.set_viewport_size({"width": 360, "height": 700})
    expected_texts = {
        "": [runs.ARM],
        "runs?q=onerror": [runs.ARM],
        "report": [runs.ARM],
        "run?run=aaaa&step=continuation-prompt-0": [runs.ARM, f"Which bucket? {runs.MARKUP}"],
        "run?run=aaaa&run=bbbb&tab=conversation": [f"Which bucket? {runs.MARKUP}", f"It was egret. {runs.MARKUP}"],
        "run?run=aaaa&tab=answer": [f"was egret. {runs.MARKUP}"],
        "run?run=aaaa&tab=patch": [runs.FILE, f"+{runs.MARKUP}"],
        "run?run=aaaa&tab=validators": [f"3 tests ran {runs.MARKUP}"],
        "run?run=aaaa&tab=events": [runs.FILE],
        "run?run=eeee&tab=requests": [runs.MARKUP],
        "run?run=eeee&tab=requests&step=continuation-request-2&base=continuation-request-1": [runs.MARKUP],
    }
    for path, texts in expected_texts.items():
        page.goto(viewer.url + path)
        expect(page.locator("[data-load]")).to_have_count(0)
        assert_markup_is_escaped(page, *texts)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_keyboard_selects_two_runs_and_navigates_a_lane(viewer, page):
    page.goto(viewer.url + "runs")
    page.keyboard.press("/")
    page.keyboard.type("heron\n")
    expect(page.locator(".search-hit")).to_have_count(2)
    for checkbox in page.get_by_role("checkbox").all():
        checkbox.press("Space")
    page.get_by_role("button", name="side by side").press("Enter")
    expect(page.locator(".timeline")).to_have_count(2)
    page.locator(".lane.hooks a").first.focus()
    for key in ("ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#step h2")).to_have_text("PostToolUse")


def test_page_of_a_recording_batch_updates_automatically(tmp_path, page):
    *events, seal = runs.create_minimal_run().build_events()
    with Store(tmp_path / "s.db", create=True) as store, serve_viewer(store.path) as viewer:
        with ChainWriter(store, header=events[0]) as writer:
            page.goto(viewer.url)
            expect(page.locator("main")).to_contain_text("Recording now")
            for event in (*events[1:], seal):
                writer(event)
        expect(page.locator("a.mark.pass")).to_have_count(1)
        expect(page.locator("#answer")).to_contain_text("passed 1 of 1")
        expect(page.locator("main")).not_to_contain_text("ecording")


def test_html_report_escapes_markup_and_supports_both_color_schemes(tmp_path, page):
    with Store(tmp_path / "s.db", create=True) as store:
        for run in (runs.create_full_run(), runs.create_minimal_run()):
            store.add_chain(run.build_events())
    invoke_cli(store.path, "report", "-o", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert_markup_is_escaped(page, runs.ARM)
    for scheme, is_bright in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        red = re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]
        assert (int(red) > 128) == is_bright
