"""The spans of a run, their layout, and their source events."""

import json
import re

import pytest
from msgspec.structs import replace

from tests.compare.stores import invoke_cli
from tests.viewer import runs
from tests.viewer.conftest import serve_viewer
from tracebench.graders.evaluate import grade_replay
from tracebench.graders.replay import replay_events
from tracebench.log.store import Store
from tracebench.report.timeline import Timeline
from tracebench.viewer.formatting import iter_patch_lines, split_on_facts
from tracebench.viewer.source_events import find_related_spans, find_source_events
from tracebench.viewer.timeline_layout import MAX_BARS, compute_layout, create_time_axis


def build_timeline(run):
    return Timeline(replay_events("r", run.build_events()))


def compute_tracks(timeline, window=None):
    layout = compute_layout(timeline, create_time_axis([timeline], window))
    return {track.lane: track for track in layout.tracks}


def compute_totals(timeline, phase="continuation"):
    return {lane: track.totals[phase] for lane, track in compute_tracks(timeline).items()}


def add_install_time(run, duration_ms):
    """Make `run` start `duration_ms` before its first prompt."""
    run.header_events = [replace(event, time=runs.EPOCH - duration_ms * 1000) for event in run.header_events]
    return run


def test_show_and_viewer_report_the_same_step_times(tmp_path):
    with Store(tmp_path / "s.db", create=True) as store:
        store.add_chain(add_install_time(runs.create_full_run(), 7500).build_events(), "aaaa")
    # Each row: the step's name in the viewer, its time in `create_full_run`, and its duration.
    expected = [
        ("Prompt", 0, None),
        ("Reply", 1000, None),
        ("Prompt", 2000, None),
        ("UserPromptSubmit", 2100, 300),
        ("mcp__notes__search", 3000, 500),
        ("PostToolUse", 3250, 200),
        ("Agent", 4000, 1000),
        ("Read", 4200, 200),
        ("Reply", 6000, None),
    ]
    *steps, validator = json.loads(invoke_cli(store.path, "show", "aaaa", "--json").stdout)["timeline"]
    assert list(validator) == ["kind", "name", "text", "status", "duration_ms", "phase", "at_ms"]
    assert (validator["kind"], validator["name"]) == ("validator", "tests")
    assert [(step["name"] or step["kind"].capitalize(), step["at_ms"], step["duration_ms"]) for step in steps] == [
        (name, 7500 + time_ms, duration_ms) for name, time_ms, duration_ms in expected
    ]
    with serve_viewer(store.path) as viewer:
        table = viewer.get_body("run?run=aaaa").partition('id="steps"')[2]
    rows = re.findall(r'soft">([\d.]+) s</td>.*?step=\w+-(\w+)-\d+#step">(.*?)</a>', table, re.DOTALL)
    assert [(name, seconds) for seconds, kind, name in rows if kind not in ("mcp", "injected")] == [
        (name, f"{(7500 + time_ms) / 1000:.3f}") for name, time_ms, _ in expected
    ]


def test_events_count_from_the_start_of_a_run_with_a_slow_install(tmp_path, page):
    with Store(tmp_path / "s.db", create=True) as store:
        store.add_chain(add_install_time(runs.create_full_run(), 7500).build_events(), "aaaa")
    with serve_viewer(store.path) as viewer:
        page.goto(viewer.url + "run?run=aaaa&tab=events")
        rows = [text.split() for text in page.locator(".steps tbody tr").all_inner_texts()]
    assert rows[0][0] == "0.000"
    assert [row[0] for row in rows if "prompt" in row[:5]] == ["7.500", "9.500"]


def test_runs_align_at_their_first_phase_and_ticks_count_from_run_start():
    timelines = [build_timeline(add_install_time(runs.create_full_run(), duration_ms)) for duration_ms in (0, 7250)]
    axis = create_time_axis(timelines, (0, 10_000))
    fast, slow = (compute_layout(timeline, axis) for timeline in timelines)
    assert fast.bands == slow.bands
    assert fast.ticks[:2] == [(0, "0 s"), (10, "1 s")]
    assert slow.ticks[:2] == [(7.5, "8 s"), (17.5, "9 s")]


def test_lane_total_is_the_union_of_its_spans():
    timeline = build_timeline(runs.create_full_run())
    # Model: hook to search, search to delegation, delegation to answer. The subagent's read overlaps its delegation.
    expected = {"startup": 100, "model": 600 + 500 + 1000, "tools": 500, "subagents": 1000, "hooks": 500, "mcp": 100}
    assert compute_totals(timeline) == {lane: (duration_ms, False) for lane, duration_ms in expected.items()}
    assert compute_totals(timeline, "setup")["model"] == (800, False)
    assert [bar.row for bar in compute_tracks(timeline)["subagents"].bars] == [0, 1]


def test_model_lane_has_the_recorded_requests_and_not_the_time_between_them():
    track = compute_tracks(build_timeline(runs.create_proxied_run()))["model"]
    assert [bar.window for bar in track.bars] == [(1000, 1050), (2000, 2050), (3000, 3050)]
    assert track.totals["continuation"] == (150, False)


def test_codex_calls_with_the_same_item_id_link_to_their_own_lines():
    run = runs.RunBuilder(watched=False, client="codex")
    for command in ("ls", "pwd"):
        item = {"id": "item_0", "type": "command_execution", "command": command}
        run.add_client_line(type="thread.started", thread_id="t").add_client_line(type="turn.started")
        run.add_client_line(type="item.started", item=item).add_client_line(type="item.completed", item=item)
    timeline = build_timeline(run)
    sources = [find_source_events(timeline, span) for span in timeline.spans if span.kind == "tool"]
    commands = [[json.loads(source.data)["item"]["command"] for source in lines] for lines in sources]
    assert commands == [["ls", "ls"], ["pwd", "pwd"]]


def test_unobserved_time_is_unknown_and_not_attributed_to_the_model():
    run = runs.TimedRun().set_time(0).add_prompt("?").set_time(100).add_init()
    run.add_hook_call("UserPromptSubmit", duration_ms=None, exit_code=None).set_time(60_000).add_answer("heron")
    totals = compute_totals(build_timeline(run))
    assert [totals[lane].duration_ms for lane in ("hooks", "model", "tools")] == [None, None, 0]
    untapped_run = runs.TimedRun(watched=False).set_time(0).add_prompt("?").add_init().set_time(5).add_answer("heron")
    totals = compute_totals(build_timeline(untapped_run))
    assert [totals[lane].duration_ms for lane in ("hooks", "mcp")] == [None, None]


def test_totals_are_unknown_for_a_client_that_prints_only_its_answer():
    run = runs.TimedRun(client="generic").set_time(0).add_prompt("?")
    totals = compute_totals(build_timeline(run.set_time(700).add_event("client", "stdout", "heron")))
    assert {totals[lane].duration_ms for lane in ("startup", "model", "tools")} == {None}


def test_dense_lane_groups_all_spans_and_separates_them_on_zoom():
    timeline = build_timeline(runs.create_long_run(1000))
    tools = compute_tracks(timeline)["tools"]
    assert len(tools.bars) <= MAX_BARS + 1 and sum(len(bar.spans) for bar in tools.bars) == 1000
    assert tools.totals["continuation"].duration_ms == 10_000
    zoomed_bars = compute_tracks(timeline, tools.bars[5].window)["tools"].bars
    assert {span for bar in zoomed_bars for span in bar.spans if len(bar.spans) == 1} >= set(tools.bars[5].spans)


def test_simultaneous_requests_with_reordered_replies_are_matched_by_id():
    run = runs.TimedRun().set_time(0).add_prompt("?").add_init().connect_server("notes")
    run.set_time(10).add_rpc("stdin", method="notifications/initialized")
    for request_id in (1, 2):
        run.set_time(10).add_rpc("stdin", id=request_id, method="tools/call", params={"name": f"tool{request_id}"})
    for request_id in (2, 1):
        run.set_time(20).add_rpc("stdout", id=request_id, result={})
    timeline = build_timeline(run.add_answer("heron"))
    exchanges = {
        span.name: [(source.role, json.loads(source.data)["id"]) for source in find_source_events(timeline, span)]
        for span in timeline.spans
        if span.kind == "mcp"
    }
    assert exchanges == {"notes tool1": [("request", 1), ("reply", 1)], "notes tool2": [("request", 2), ("reply", 2)]}


def test_hook_without_call_id_links_to_nearest_call_with_same_input():
    run = runs.TimedRun().set_time(0).add_prompt("?").add_init()
    arguments = {"command": "ls"}
    hook_input = json.dumps({"tool_name": "Bash", "tool_input": arguments})
    for start_ms in (100, 200):
        run.set_time(start_ms).add_tool_use(f"c{start_ms}", "Bash", arguments)
        run.set_time(start_ms + 10).add_hook_call("PostToolUse", stdin=hook_input)
        run.set_time(start_ms + 50).add_tool_result(f"c{start_ms}", "")
    timeline = build_timeline(run.add_answer("heron"))
    hooks_by_call = [find_related_spans(timeline, span) for span in timeline.spans if span.kind == "tool"]
    assert [[timeline.get_offset_ms(hook.start) for hook in hooks] for hooks in hooks_by_call] == [[110], [210]]


def test_model_wait_links_to_the_output_that_ends_it():
    timeline = build_timeline(runs.create_full_run())
    waits = [span for span in timeline.phases["continuation"] if span.kind == "wait"]
    outputs = [[span.name for span in find_related_spans(timeline, wait)] for wait in waits]
    assert outputs == [["mcp__notes__search"], ["Agent"], ["Reply"]]


def test_fact_source_is_the_span_that_first_delivered_it():
    timeline = build_timeline(runs.create_full_run())
    sources = {fact.fact: timeline.find_fact_source(fact).name for fact in grade_replay(timeline.run).provenance}
    assert sources == {"bucket": "From hook UserPromptSubmit", "old": "mcp__notes__search"}


@pytest.mark.parametrize(
    ("text", "expected_facts"),
    [("**Heron**, not egret", [("Heron", False), ("egret", True)]), ("a crane", []), ("", [])],
)
def test_split_on_facts_preserves_every_character(text, expected_facts):
    fragments = split_on_facts(text, runs.create_full_run().task.scenario)
    assert "".join(fragment.text for fragment in fragments) == text
    assert [(fragment.text, fragment.forbidden) for fragment in fragments if fragment.fact] == expected_facts


def test_removed_line_that_resembles_a_file_header_is_classified_as_removed():
    classes = [line.css_class for line in iter_patch_lines(build_timeline(runs.create_full_run()))]
    assert classes == ["plain", "plain", "plain", "plain", "removed", "added"]


def test_canary_in_a_patch_path_is_redacted():
    run = runs.create_minimal_run().add_patch(f"diff --git a/{runs.CANARY} b/{runs.CANARY}\n")
    assert [line.path for line in iter_patch_lines(build_timeline(run))] == ["[canary]"]
