import pytest

from tests.graders.runs import BUCKET_SCENARIO, PROMPT, RunBuilder
from tracebench.log.records import Start

REQUIRE_HOOK_ARM = {"require_hooks": ["Stop"]}
REQUIRE_CALL_ARM = {"require_calls": ["search"]}
TIMEOUT_EXIT = {"exit_code": -15, "timed_out": True}
START_WITH_HOOK_EVENTS = Start(role="client", command=["claude", "--include-hook-events"])
UNDECLARED_HOOK_LINE = {"type": "system", "subtype": "hook_response", "hook_id": "h", "hook_event": "Stop"}


@pytest.mark.parametrize(
    ("run", "problem"),
    [
        (RunBuilder().add_server("notes", tools=None), "notes did not connect"),
        (RunBuilder().add_server("notes", tools=()), "notes offered no tools"),
        (RunBuilder().add_hook_call("Stop", exit_code=1), "Stop failed every time"),
        (RunBuilder().add_hook_call("SessionStart", exit_code=2), "SessionStart failed every time"),
        (RunBuilder(arm=REQUIRE_HOOK_ARM).declare_hook("Stop"), "Stop never fired"),
        (RunBuilder(arm=REQUIRE_HOOK_ARM), "Stop never fired"),
        (
            RunBuilder().declare_hook("SessionStart").declare_hook("UserPromptSubmit"),
            "UserPromptSubmit is expected in every turn",
        ),
        (RunBuilder(arm=REQUIRE_HOOK_ARM).add_hook_call("Stop", **TIMEOUT_EXIT), "Stop timed out or failed"),
        (
            RunBuilder(arm=REQUIRE_CALL_ARM).add_server("notes", calls=[("remember", "ok", False)]),
            "search was never made",
        ),
        (
            RunBuilder(arm=REQUIRE_CALL_ARM).add_server("notes", calls=[("search", "boom", True)]),
            "search failed every time",
        ),
        (RunBuilder().add_command("context", exit_code=3), "context command exited 3"),
        (RunBuilder(arm={"inactive": True}).add_hook_call("SessionStart", "a note"), "inactive"),
        (RunBuilder().declare_hook("Stop", declared=False), "repository's hook Stop"),
        (RunBuilder().add_server("notes", declared=False), "repository's MCP server notes"),
        (RunBuilder().add_init(mcp_servers=[{"name": "other", "status": "connected"}]), "loaded MCP server other"),
        (RunBuilder().add_init(plugins=[{"name": "other", "path": "/p"}]), "loaded plugin other"),
        (
            RunBuilder().update_wiring(plugins=["notes"]).add_init(plugins=[{"name": "x", "path": "builtin"}]),
            "did not load plugin notes",
        ),
        (RunBuilder().update_wiring(skills=["tidy"], repository_skills=["tidy"]), "repository's skill tidy"),
        (
            RunBuilder().add_process("client", START_WITH_HOOK_EVENTS, [("stdout", UNDECLARED_HOOK_LINE)]),
            "loaded hook Stop",
        ),
        (
            RunBuilder().set_phase("setup").add_server("notes").add_answer("ok").set_phase("continuation"),
            "notes did not connect",
        ),
        (
            RunBuilder(arm=REQUIRE_CALL_ARM).add_server("notes", calls=[("search", None, False)]),
            "search failed every time",
        ),
        (
            RunBuilder(arm={"require_calls": ["Skill"]}).add_finished_tool_call("Skill", {}, refused=True),
            "Skill was never made",
        ),
        (
            RunBuilder(watched=False).add_init(mcp_servers=[{"name": "notes", "status": "failed"}]),
            "notes did not connect",
        ),
    ],
)
def test_activation_problem_invalidates_run(run, problem):
    grade = run.add_answer("heron").compute_grade()
    assert (grade.outcome_label, grade.success, grade.activation.valid) == ("invalid: activation", None, False)
    assert problem in grade.explanation
    assert grade.recall == 1


@pytest.mark.parametrize(
    ("run", "warning"),
    [
        (RunBuilder().add_server("notes"), None),
        (RunBuilder(arm={"require_calls": ["notes"]}).add_server("notes", calls=[("search", "", False)]), None),
        (RunBuilder(arm=REQUIRE_HOOK_ARM).add_hook_call("Stop", exit_code=2), None),
        (RunBuilder(arm={"inactive": True}).add_hook_call("SessionStart").add_server("notes", tools=()), None),
        (
            RunBuilder(BUCKET_SCENARIO | {"repository_loads": ["SessionStart"]}, arm={"inactive": True})
            .declare_hook("SessionStart", declared=False)
            .add_hook_call("SessionStart", "the repository's own"),
            None,
        ),
        (RunBuilder(arm={"inactive": True}).add_event("workspace", "memory", "native", "MEMORY.md"), None),
        (
            RunBuilder()
            .update_wiring(plugins=["p"], skills=["s"])
            .add_init(plugins=[{"name": "p"}], skills=["s", "built-in"]),
            None,
        ),
        (RunBuilder().update_wiring(plugins=["p"], skills=["s"]), None),
        (RunBuilder().update_wiring(skills=["tidy"]).add_init(skills=["built-in"]), "did not list skill tidy"),
        (RunBuilder().add_hook_call("Stop", exit_code=1).add_hook_call("Stop"), "in some calls"),
        (RunBuilder().declare_hook("PreToolUse"), "None of the arm's hooks fired"),
        (RunBuilder(arm={"inactive": True}).declare_hook("Stop"), "None of the arm's hooks fired"),
        (RunBuilder().declare_hook("Stop").add_hook_call("SessionStart"), None),
        (RunBuilder().declare_hook("Stop", tapped=False), "could not be tapped"),
        (RunBuilder(arm={"native_memory": True}).set_phase("setup").add_answer("ok"), "Native memory stored nothing"),
        (
            RunBuilder(arm={"native_memory": True})
            .set_phase("setup")
            .add_answer("ok")
            .set_phase("continuation")
            .add_event("workspace", "memory", "a note", "MEMORY.md"),
            None,
        ),
    ],
)
def test_valid_activation_with_expected_warning(run, warning):
    grade = run.set_phase("continuation").add_answer("heron").compute_grade()
    assert (grade.outcome, grade.activation.valid) == ("pass", True)
    assert [warning in message for message in grade.warnings] == ([True] if warning else [])


def test_untapped_hook_has_unknown_call_count():
    grade = RunBuilder(arm=REQUIRE_HOOK_ARM).declare_hook("Stop", tapped=False).add_answer("heron").compute_grade()
    assert (grade.invalid_reason, grade.activation.valid) == ("missing_evidence", None)
    assert grade.activation.hooks[0].fired is None


@pytest.mark.parametrize(
    ("error_text", "termination_reason", "reason"),
    [
        ("", "infrastructure", "activation"),
        ("401 Unauthorized", "infrastructure", "infrastructure"),
        ("", "timeout", "timeout"),
    ],
)
def test_crashed_server_is_activation_failure_unless_run_has_other_cause(error_text, termination_reason, reason):
    run = (
        RunBuilder().add_server("notes", tools=None).add_answer(error_text, is_error=True).end_phase(termination_reason)
    )
    assert run.compute_grade(termination_reason).invalid_reason == reason


def test_prompt_blocked_by_hook_has_no_recall():
    run = (
        RunBuilder(client="codex")
        .add_hook_call("UserPromptSubmit", exit_code=2)
        .add_client_line(type="thread.started", thread_id="t")
    )
    grade = run.add_client_line(type="turn.started").add_client_line(type="turn.completed", usage={}).compute_grade()
    assert (grade.outcome_label, grade.recall) == ("invalid: activation", None)
    assert "blocked the prompt" in grade.explanation


def test_failed_context_command_is_activation_failure():
    run = RunBuilder().add_command("context", exit_code=1).end_phase("infrastructure")
    assert run.compute_grade("infrastructure").invalid_reason == "activation"


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([], (True, False, False, None)),
        ([("remember", "ok", False)], (True, True, False, True)),
        ([("look", "boom", True)], (True, True, True, False)),
    ],
)
def test_server_activation_fields(calls, expected):
    run = RunBuilder(arm={"search_tools": ["look"]}).add_server("notes", calls=calls).add_answer("heron")
    (server,) = run.compute_grade().activation.servers
    assert (server.connected, server.called, server.searched, server.functional) == expected


@pytest.mark.parametrize(
    ("server_options", "expected_label", "connected"),
    [({"calls": [("search", "heron", False)]}, "pass", True), ({"tools": None}, "invalid: activation", False)],
)
def test_pending_server_is_graded_by_its_final_state(server_options, expected_label, connected):
    """Claude Code may start a turn while a slow MCP server is still `pending`."""
    run = (
        RunBuilder()
        .add_init(mcp_servers=[{"name": "notes", "status": "pending"}])
        .add_server("notes", **server_options)
    )
    grade = run.add_answer("heron").compute_grade()
    assert (grade.outcome_label, grade.activation.servers[0].connected) == (expected_label, connected)


@pytest.mark.parametrize(
    ("tools", "drift"), [(["ToolSearch", "mcp__n__a"], True), (["mcp__n__a", "ToolSearch"], False)]
)
def test_drift_is_tool_search_before_first_mcp_call(tools, drift):
    run = RunBuilder().add_server("n").add_finished_tool_call(tools[0], {}).add_finished_tool_call(tools[1], {})
    assert run.add_answer("heron").compute_grade().activation.drift is drift


@pytest.mark.parametrize("answer", ["heron", "no idea"])
@pytest.mark.parametrize(
    ("deliver", "channel"),
    [
        (lambda run: run.add_hook_call("UserPromptSubmit", "**Heron**"), "hook"),
        (lambda run: run.add_command("context", "heron"), "context"),
        (lambda run: run.add_event("workspace", "memory", "heron", "memory/MEMORY.md"), "memory"),
        (lambda run: run.add_finished_tool_call("mcp__notes__search", {}, "heron"), "mcp"),
        (lambda run: run.add_finished_tool_call("Bash", {"command": "cat x"}, "heron"), "read"),
    ],
)
def test_provenance_reports_first_channel(deliver, channel, answer):
    run = (
        deliver(RunBuilder().add_event("harness", "prompt", PROMPT))
        .add_finished_tool_call("mcp__late__x", {}, "heron")
        .add_finished_tool_call("Read", {}, "heron")
    )
    (fact,) = run.add_answer(answer).compute_grade().provenance
    assert (fact.found, fact.delivered, fact.channel) == (answer == "heron", True, channel)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (RunBuilder(BUCKET_SCENARIO | {"continuation_prompt": "heron?"}).add_answer("heron"), (True, "prompt", False)),
        (
            RunBuilder().add_finished_tool_call("Write", {"file_path": "a"}, "wrote heron").add_answer("heron"),
            (None, "unknown", False),  # Without requests, it may have come from an instruction file.
        ),
        (RunBuilder().add_hook_call("Stop", "heron").add_answer("no"), (False, None, False)),
        (RunBuilder().add_hook_call("SessionStart", "filler " * 5000 + "heron").add_answer("no"), (False, None, True)),
        (RunBuilder().add_server("notes", calls=[("search", "heron", False)]).add_answer("no"), (False, None, True)),
        (RunBuilder(watched=False).add_answer("no"), (None, None, False)),
        (RunBuilder().declare_hook("SessionStart", tapped=False).add_answer("no"), (None, None, False)),
    ],
)
def test_provenance_of_fact_not_delivered_by_addon(run, expected):
    (fact,) = run.compute_grade().provenance
    assert (fact.delivered, fact.channel, fact.truncated) == expected
