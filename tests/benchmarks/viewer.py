"""How long the viewer's first screen takes in Chromium."""

import shutil
import time

from playwright.sync_api import sync_playwright

from tests.benchmarks.timing import print_heading, print_ratio
from tests.compare.stores import add_run
from tests.viewer.runs import create_long_run
from tracebench.log.store import Store

ROUNDS = 5
SCREENS = {
    "10,000 runs: the grid": ("batch?batch=wide", ".marks", 1),
    "10,000 runs: the list of runs": ("runs?batch=wide", "[name=run]", 1),
    "10,000 runs: the list of batches": ("batches", "tbody", 1),
    "10,000 runs: the comparison, filled in below the grid": ("batch?batch=wide", "#answer", None),
    "50,000 events of tool calls: the timeline": ("run?run=aaaaaaaa", ".lane.tools a", 1),
    "50,000 events of tool calls and hooks: the timeline": ("run?run=bbbbbbbb", ".lane.hooks a", 1),
}


def populate_store(store):
    """A batch of 25 scenarios, 4 arms and 100 repetitions, and two runs of 50,000 events."""
    with store.transaction():
        store.add_chain(create_long_run(25_000, batch="long").build_events(), "a" * 24)
        store.add_chain(create_long_run(8_334, hooked=True, batch="long", repetition=2).build_events(), "b" * 24)
        for number in range(10_000):
            scenario, arm, repetition = f"task-{number % 25}", f"arm-{number // 25 % 4}", number // 100 + 1
            add_run(store, "wide", arm, repetition, scenario=scenario, tokens=1000 + number % 97, passes=number % 7 > 1)


def measure_first_screen(cli, page, address, selector):
    """Return the seconds from requesting `address` until `selector` is visible, with a cold viewer."""
    with cli.start("view") as viewer:
        try:
            url, start_time = viewer.stdout.readline().decode().strip(), time.perf_counter()
            page.goto(url + address, wait_until="commit")
            page.wait_for_selector(selector)
            return time.perf_counter() - start_time
        finally:
            page.goto("about:blank")
            viewer.terminate()


def measure_viewer(cli):
    with Store(cli.store, create=True) as store:
        populate_store(store)
    for batch in ("long", "wide"):
        cli("grade", "--batch", batch)
    print_heading("The viewer's first screen, beside a second")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for name, (address, selector, target) in SCREENS.items():
            print_ratio(name, min(measure_first_screen(cli, page, address, selector) for _ in range(ROUNDS)), 1, target)
