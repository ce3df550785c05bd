"""The viewer over HTTP: access control, read-only operation, links, filters and search."""

import json
import re
import signal
import socket
from collections import Counter
from html import unescape
from pathlib import Path
from urllib.parse import parse_qs, quote

import pytest

from tests.compare.stores import invoke_cli
from tests.graders.runs import build_scenario_data
from tests.viewer import runs
from tests.viewer.conftest import ViewerClient, serve_viewer
from tracebench.grading import pool
from tracebench.log.store import Store
from tracebench.viewer import cache, server

BATCH = f"batch={quote(runs.BATCH)}"


def test_access_requires_the_token_and_a_local_host_header(viewer):
    path, port = viewer.url_parts.path, viewer.url_parts.port
    assert viewer.url_parts.hostname == "127.0.0.1"
    for host in (f"127.0.0.1:{port}", "localhost:8000"):
        assert viewer.send_request(path, Host=host).status == 200
    responses = [
        viewer.send_request(other) for other in ("/", "/batches", path[:-1], path[:-2] + "/", f"/x{path}", "/%ff/")
    ]
    responses += [viewer.send_request(path, Host=host) for host in ("site.test", f"127.0.0.1.site.test:{port}", "")]
    assert [(response.status, "native" in response.text) for response in responses] == [(403, False)] * 9
    assert viewer.send_request(path, "POST").status == 501


def test_content_security_policy_blocks_external_resources_and_framing(viewer):
    response = viewer.send_request(viewer.url_parts.path)
    policy = response.getheader("Content-Security-Policy")
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert response.getheader("Referrer-Policy") == "no-referrer"


def test_all_linked_pages_escape_markup_redact_canaries_and_write_nothing(viewer):
    def count_grading_rows():
        with Store(viewer.store_path) as store:
            return store.db.query("select count(*) from grades union all select count(*) from gradings")

    pending_pages = ["batches"]
    seen_links = set()
    kinds = Counter()
    while pending_pages:
        page = pending_pages.pop()
        name, _, query = page.partition("?")
        parameters = parse_qs(query)
        step = re.sub(r"\d", "", str(parameters.get("step")))
        kinds[kind := (name, *parameters, step, *(str(parameters.get(key)) for key in ("run", "tab", "batch")))] += 1
        if kinds[kind] > 1 or (len(parameters.get("run", ())) == 2 and "aaaa" not in parameters["run"]):
            continue
        text = viewer.get_body(page)
        assert not re.search("<img|<script|<i>|\x1b", text), page
        is_raw = (
            name == "event" or parameters.get("tab") == ["events"] or ("step" in parameters and "tab" not in parameters)
        )
        assert is_raw or runs.CANARY not in text, page
        links = {unescape(link) for link in re.findall(r'(?:href|data-load)="([^"#]+)', text)} - seen_links
        seen_links |= links
        pending_pages += sorted(links)
    assert {kind[0] for kind in kinds} == {"batches", "batch", "answer", "report", "runs", "gradings", "run", "event"}
    assert count_grading_rows() == [(0,), (0,)]


@pytest.mark.parametrize(
    ("page", "status", "expected_text"),
    [
        ("nothing", 404, "no such page"),
        ("batch?batch=lnog", 400, "Did you mean"),
        ("run", 400, "expected 1 or 2 run ids"),
        ("run?run=ffff", 400, "no run id starts with"),
        ("run?run=aaaa&tab=../base", 400, "no tab"),
        ("run?run=aaaa&since=nan&until=1", 400, "expected a number"),
        ("event?run=aaaa&number=-1", 400, "has no event"),
        ("run?run=aaaa&since=5&until=5&step=gone&start=-3", 200, "Zoom out"),
        ("run?run=cccc&tab=events&start=999999", 200, "801 to"),
        ("runs?arm=%ff%00", 200, "0 runs"),
    ],
)
def test_invalid_query_returns_an_error_or_is_clamped(viewer, page, status, expected_text):
    assert expected_text in viewer.get_body(page, status)


@pytest.mark.parametrize(
    ("query", "expected_ids"),
    [
        ("outcome=fail", ["aaaa"]),
        ("arm=native", ["bbbb"]),
        ("q=bbb", ["bbbb"]),
        ("q=A+NEEDLE++in", ["aaaa"]),
        ("q=3+tests+ran", ["aaaa"]),
        ("q=heron", ["aaaa", "bbbb"]),
        ("q=heron&outcome=pass", ["bbbb"]),
        ("q=session_id", []),
        ("q=.*", []),
    ],
)
def test_filters_and_search(viewer, query, expected_ids):
    while "data-live" in (text := viewer.get_body(f"runs?{BATCH}&{query}")):
        pass
    assert re.findall(r'name="run" value="(\w+)"', text) == expected_ids


def test_search_reports_its_timeout_and_resumes(viewer, monkeypatch):
    viewer.get_body(f"runs?{BATCH}")
    monkeypatch.setattr(cache, "PAGE_TIMEOUT_SECONDS", 0)
    first, second = (viewer.get_body(f"runs?{BATCH}&q=which+bucket") for _ in range(2))
    assert "1 run remaining" in first and "data-live" in first
    assert "2 runs:" in second and "data-live" not in second


def test_each_run_is_graded_once_as_its_batch_grows(tmp_path, monkeypatch):
    graded_ids = []
    original_grade_job = pool.GraderSet.grade_job

    def record_grade_job(graders, job, *args):
        graded_ids.append(job.run.id)
        return original_grade_job(graders, job, *args)

    monkeypatch.setattr(pool.GraderSet, "grade_job", record_grade_job)
    with Store(tmp_path / "s.db", create=True) as store, serve_viewer(store.path) as viewer:
        for number in (1, 2, 3):
            store.add_chain(runs.create_minimal_run(repetition=number).build_events(), f"run{number}")
            while "data-live" in (text := viewer.get_body("")):
                pass
            assert f">{number}/{number}<" in text
    assert graded_ids == ["run1", "run2", "run3"]


def test_gradings_page_shows_the_diff(tmp_path):
    with Store(tmp_path / "s.db", create=True) as store:
        store.add_chain(runs.create_minimal_run().build_events())
    edited = build_scenario_data(**runs.SCENARIO | {"expected_facts": [{"id": "bucket", "match_any": ["<img crane"]}]})
    (tmp_path / "s.json").write_text(json.dumps(edited))
    invoke_cli(store.path, "grade", "--scenarios", tmp_path / "s.json")
    with serve_viewer(store.path) as viewer:
        forward, back = viewer.get_body("gradings"), viewer.get_body("gradings?before=2&after=1")
    assert "1 of 1 run changed, 1 in outcome" in forward and "&lt;img crane" in forward
    assert re.search(r"pass</span> → <[^>]*>fail", forward) and re.search(r"fail</span> → <[^>]*>pass", back)


def test_view_command_prints_its_url_and_exits_on_sigint(viewer, cli):
    with cli.start("view", "aa", "--store", viewer.store_path) as process:
        try:
            url = process.stdout.readline().decode().strip()
            assert url.endswith("/run?run=aaaa")
            client = ViewerClient(url.removesuffix("run?run=aaaa"), None)
            assert "Subagents" in client.get_body("run?run=aaaa")
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0 and b"Traceback" not in process.stderr.read()


def test_view_command_rejects_a_used_port_and_an_unknown_baseline(viewer):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert (
            "--port" in invoke_cli(viewer.store_path, "view", "--port", listener.getsockname()[1], exit_code=2).output
        )
    assert 'Did you mean "native"' in invoke_cli(viewer.store_path, "view", "--baseline", "nativ", exit_code=2).output


def test_token_is_not_passed_in_browser_arguments(monkeypatch):
    opened_urls = []
    monkeypatch.setattr(server.webbrowser, "open", opened_urls.append)
    with server.open_in_browser("http://127.0.0.1:1/TOKEN/"):
        file = Path(opened_urls[0].removeprefix("file://"))
        assert "TOKEN" not in opened_urls[0] and "TOKEN" in file.read_text() and file.stat().st_mode & 0o077 == 0
    assert not file.exists()
