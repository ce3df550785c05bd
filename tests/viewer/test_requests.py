"""Model requests in the Requests and Events tabs."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from tests.viewer import runs
from tests.viewer.conftest import click_link
from tracebench.viewer import request_page
from tracebench.viewer.request_diff import PartText, diff_requests


def test_bars_are_proportional_to_usage_and_the_cache_break_names_its_hook(viewer, page):
    page.goto(viewer.url + "run?run=eeee")
    page.locator(".lane.model a").last.click()
    click_link(page, "Read the request")
    rows = page.locator(".request")
    expect(rows).to_contain_text(["2,005", "3,005", "4,005"])
    assert [row.locator(".chip").all_inner_texts() for row in rows.all()] == [[], [], ["cache break"]]
    get_end = "rect => parseFloat(rect.getAttribute('x')) + parseFloat(rect.getAttribute('width'))"
    ends = [row.locator("rect").last.evaluate(get_end) for row in rows.all()]
    assert [end / ends[0] for end in ends] == pytest.approx([1, 3005 / 2005, 4005 / 2005], rel=0.01)
    assert [row.locator(".source-tool_result").count() for row in rows.all()] == [0, 1, 1]
    expect(page.locator("#request .callout")).to_contain_text("changed in hook UserPromptSubmit. 1,500 tokens")
    token_counts = page.locator("#sources td:nth-child(3)").all_inner_texts()
    assert sum(int(count.replace(",", "")) for count in token_counts) == 4005
    expect(page.locator("#sources tr", has_text="hook")).to_contain_text("UserPromptSubmit")
    click_link(page, "hook", "#sources")
    expect(page.locator(".part")).to_have_count(1)
    expect(page.locator(".segment.source-hook")).to_have_text(
        f"The notes were last updated at 10:02 today. {runs.MARKUP}"
    )


def test_diff_against_the_previous_request_another_one_and_another_run(viewer, page):
    page.goto(viewer.url + "run?run=eeee&tab=requests&step=continuation-request-2")
    click_link(page, "Diff with the previous request")
    titles = ["Changed: User text", "Added: Tool call Read", "Added: Tool result Read"]
    expect(page.locator(".diff .title")).to_have_text(titles)
    expect(page.locator(".diff b")).to_have_text(["1", "2"])
    page.locator(".request").first.get_by_role("link", name="diff").click()
    expect(page.locator(".diff .title")).to_have_text(titles + titles[1:])
    click_link(page, "Diff with other #1")
    expect(page.locator("#request")).to_contain_text("From Continuation 3 of run eeff to Continuation 3 of run eeee")
    expect(page.locator(".diff :is(.removed, .added) b")).to_have_text(["Always", "Never"])
    expect(page.locator(".diff .added")).to_contain_text("say [canary]")


def test_fact_from_the_system_prompt_links_to_its_request(viewer, page):
    page.goto(viewer.url + "run?run=eeee&tab=answer")
    click_link(page, "Go to source")
    expect(page.locator(".part[open] mark.selected")).to_be_in_viewport()


def test_request_that_is_stored_as_a_delta_is_searched_and_shown_whole(viewer, page):
    page.goto(viewer.url + "run?run=eeee&tab=events&source=model&q=follow+this+rule")
    expect(page.locator(".summary")).to_contain_text(["User text: The notes", *["Tool result Read: A file"] * 2])
    page.get_by_role("link", name="model request").last.click()
    body = json.loads(page.locator("#raw").text_content())
    assert (body["system"], len(body["messages"])) == (runs.SYSTEM_PROMPT, 5)
    click_link(page, "Read it as text")
    expect(page.locator("#request h2")).to_contain_text("Continuation 3")


def test_report_page_has_the_profile(viewer, page):
    page.goto(viewer.url + "report?batch=proxied")
    expect(page.locator("#profile")).to_contain_text("UserPromptSubmit")


def test_request_list_opens_at_the_page_of_the_selected_request(viewer, monkeypatch):
    monkeypatch.setattr(request_page, "_REQUEST_PAGE_SIZE", 2)
    path = "run?run=eeee&tab=requests&step=continuation-request-2"
    assert "Requests 3 to 3 of 3" in viewer.get_body(path)
    assert "Requests 1 to 2 of 3" in viewer.get_body(path + "&list_start=0")


def test_run_without_traffic_has_no_requests_to_diff(viewer):
    text = viewer.get_body("run?run=eeee&run=aaaa&tab=requests&base=counterpart")
    assert "No model request was recorded" in text and 'class="diff"' not in text


parts = st.lists(st.builds(PartText, st.sampled_from("xy"), st.text("ab\n", max_size=12)), max_size=4)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(parts, parts)
def test_diff_accounts_for_every_changed_character(old_parts, new_parts):
    def count_characters(texts):
        lines = [line for text in texts for line in text.split("\n")]
        return len(lines), sum(line.count("a") for line in lines), sum(line.count("b") for line in lines)

    lines = diff_requests(old_parts, new_parts)
    assert bool(lines) == (old_parts != new_parts)
    old, new = (count_characters(part.text for part in parts) for parts in (old_parts, new_parts))
    removed, added = (
        count_characters(line.text for line in lines if line.kind == kind) for kind in ("removed", "added")
    )
    assert [before - less + more for before, less, more in zip(old, removed, added, strict=True)] == list(new)
