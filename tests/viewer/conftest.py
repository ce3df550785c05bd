import re
import shutil
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import require_program
from tests.viewer import runs
from tracebench.log.store import Store
from tracebench.viewer.cache import ViewerCache
from tracebench.viewer.server import ViewerServer

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = require_program(shutil.which("chromium"), "chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that fails its test on a console message or an external request."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", errors.append)
        external_url = re.compile(r"^(?!http://127\.0\.0\.1:|file:)")
        context.route(external_url, lambda route: (errors.append(route.request.url), route.abort()))
        yield page
    assert errors == []


def click_link(page, name, container="main"):
    page.locator(container).get_by_role("link", name=name).first.click()


class ViewerClient:
    def __init__(self, url, store_path):
        self.url = url
        self.url_parts = urlsplit(url)
        self.store_path = store_path

    def send_request(self, path, method="GET", **headers):
        connection = HTTPConnection(self.url_parts.netloc, timeout=60)
        try:
            connection.request(method, path, headers=headers)
            response = connection.getresponse()
            response.text = response.read().decode()
            return response
        finally:
            connection.close()

    def get_body(self, page, status=200):
        response = self.send_request(self.url_parts.path + page)
        assert response.status == status, (page, response.text[-600:])
        return response.text.partition("<body>")[2].partition("<script>")[0] or response.text


@contextmanager
def serve_viewer(path):
    with Store(path, read_only=True) as store, ViewerServer(ViewerCache(store)) as server:
        yield ViewerClient(server.url, path)


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    """A viewer of an ungraded store. The latest batch has a full run with markup, `aaaa`, and a minimal run, `bbbb`."""
    path = tmp_path_factory.mktemp("viewer") / "traces.db"
    with Store(path, create=True) as store:
        for index, events in enumerate(runs.create_edge_case_runs()):
            store.add_chain(events, f"dd{index:02}")
        store.add_chain(runs.create_long_run(400, batch="long").build_events(), "cccc")
        store.add_chain(runs.create_proxied_run().build_events(), "eeee")
        other_run = runs.create_proxied_run(runs.SYSTEM_PROMPT.replace("Never", "Always"), name="other")
        store.add_chain(other_run.build_events(), "eeff")
        store.add_chain(runs.create_full_run().build_events(), "aaaa")
        store.add_chain(runs.create_minimal_run().build_events(), "bbbb")
    with serve_viewer(path) as viewer:
        yield viewer
