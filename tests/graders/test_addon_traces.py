import pytest

from tests.graders.runs import RunBuilder

INSTALL = {"install": [["install-addon"]]}
HOOKS = {"hooks": "hooks.json"}
INACTIVE = {"inactive": True}
TIMEOUT_EXIT = {"exit_code": -15, "timed_out": True}


def build_installed_run(phrases=(), **arm):
    return RunBuilder(arm=INSTALL | arm).update_wiring(installed_phrases=None if phrases is None else list(phrases))


@pytest.mark.parametrize(
    ("run", "problem"),
    [
        (build_installed_run(), "left no trace"),
        (RunBuilder(arm=HOOKS), "left no trace"),
        (RunBuilder(arm={"settings": {"hooks": {"Stop": []}}}), "left no trace"),
        (RunBuilder(arm=HOOKS).declare_hook("BeforeTool"), "did not run hook BeforeTool"),
        (RunBuilder(arm=HOOKS).declare_hook("SessionStart", matcher=""), "did not run hook SessionStart"),
        (RunBuilder(arm=HOOKS).add_hook_call("Stop").declare_hook("pretooluse"), 'is not "PreToolUse"'),
        (RunBuilder(arm=HOOKS).declare_hook("Stop", type="Command", tapped=False), 'is not "command"'),
        (RunBuilder().add_hook_call("UserPromptSubmit", **TIMEOUT_EXIT), "timed out or failed in every call"),
        (RunBuilder().add_hook_call("SessionEnd", **TIMEOUT_EXIT), "timed out or failed in every call"),
        (RunBuilder(arm=INACTIVE).add_server("notes", calls=[("search", "heron", False)]), "notes returned a result"),
        (RunBuilder(arm=INACTIVE).update_wiring(skills=["tidy"]).add_init(skills=["tidy"]), "loaded its skill tidy"),
    ],
)
def test_addon_that_was_never_on_or_not_off_is_invalid(run, problem):
    grade = run.add_answer("no idea").compute_grade()
    assert (grade.outcome_label, grade.success) == ("invalid: activation", None)
    assert problem in grade.explanation


@pytest.mark.parametrize(
    "run",
    [
        build_installed_run(passive=True),
        build_installed_run(inactive=True),
        build_installed_run(None),
        build_installed_run(["text whose delivery was not recorded"]),
        build_installed_run().add_server("notes"),
        build_installed_run().update_wiring(skills=["tidy"]),
        build_installed_run().declare_hook("PreToolUse", matcher=""),
        build_installed_run().declare_hook("SessionStart", matcher="compact"),
        build_installed_run().add_hook_call("Stop").declare_hook("BeforeTool"),
        RunBuilder().add_hook_call("Stop").add_hook_call("SessionEnd", **TIMEOUT_EXIT),
        RunBuilder(arm=INACTIVE).add_server("notes", calls=[("search", "", False), ("search", "disabled", True)]),
        RunBuilder(arm={"settings": {"outputStyle": "Explanatory"}}),
    ],
)
def test_wrong_answer_is_a_loss_unless_the_addon_is_shown_to_be_off(run):
    assert run.add_answer("no idea").compute_grade().outcome == "fail"


def test_call_that_never_reached_a_tapped_server_is_not_counted():
    run = RunBuilder().add_server("notes").add_finished_tool_call("mcp__notes__search_all", {}, "No such tool")
    (server,) = run.add_answer("heron").compute_grade().activation.servers
    assert (server.called, server.searched, server.functional) == (False, False, None)


@pytest.mark.parametrize(
    ("error", "reason"),
    [("required MCP servers failed to initialize: notes: timed out", "activation"), ("HTTP 500", "infrastructure")],
)
def test_hanging_server_is_activation_failure_if_the_client_names_it(error, reason):
    run = RunBuilder(client="codex").add_server("notes", tools=None)
    run.body[-1] = type(run.body[-1])(0, "mcp", "exit", b'{"kind":"exit","exit_code":-9}', run.phase, 1, "p0")
    run.add_client_line(type="thread.started", thread_id="t").add_client_line(type="turn.started")
    assert run.add_client_line(type="turn.failed", error={"message": error}).compute_grade().invalid_reason == reason
