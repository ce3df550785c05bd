import json

import pytest

from tests.graders.runs import RunBuilder
from tests.recording import find_real_client, record_arm, write_files
from tracebench.compare.skills import estimate_rate, summarize_skills
from tracebench.report.run_details import describe_activation

SKILL = "---\nname: release-name\ndescription: Use when asked about the Osprey release.\n---\nIt is Juniper Falls.\n"
UNUSED_SKILL = "---\nname: deploy\ndescription: Use to deploy.\n---\nRun the deploy script.\n"
CLIENTS = {
    "claude": ("claude-sonnet-4-5", "AGENTS.md", {"calls": [{"tool": "Skill", "input": {"skill": "release-name"}}]}),
    "codex": ("gpt-5.5", "AGENTS.md", {"shell": "cat {home}/.agents/skills/release-name/SKILL.md"}),
    "gemini": (
        "gemini-2.5-pro",
        "other.md",
        {"calls": [{"tool": "activate_skill", "input": {"name": "release-name"}}]},
    ),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_real_client_receives_instructions_and_invokes_skill(tmp_path, client):
    model, repository_file, step = CLIENTS[client]
    files = {
        "rules.md": b"\xef\xbb\xbf# Rules\r\nThe bucket is named blue-heron.\r\n",
        "release-name/SKILL.md": SKILL,
        "deployment/SKILL.md": UNUSED_SKILL,
        f"repo/{repository_file}": "The repository's owner is Kestrel.\n",
    }
    write_files(tmp_path, files)
    arm = {"client": client, "executable": find_real_client(client), "model": model, "allow": ["cat", "git"]}
    arm |= {"instructions": ["rules.md"], "skills": ["release-name", "deployment"], "require_calls": ["release-name"]}
    facts = ["blue-heron", "Juniper Falls", "Osprey", "Kestrel"]
    scenario = {
        "expected_facts": [{"id": fact, "match_any": [fact]} for fact in facts],
        "expected_skills": ["release-name", "absent"],
        "forbidden_skills": ["deploy"],
    }
    steps = [step, {"shell": "git status --short"}, {"text": ", ".join(facts)}]

    run = record_arm(tmp_path, arm, scenario, script={"continuation": steps})

    grade = run.grade
    assert (grade.outcome, run.get_patch()) == ("pass", ""), grade.explanation
    assert ".md" not in run.continuation.tool_calls[-1].result
    assert [check.name for check in grade.checks[4:]] == ["skill:release-name", "no_skill:deploy"]
    assert list(describe_activation(grade.activation, ""))[1:] == [
        "instructions rules.md: reached the model yes",
        "skill deployment: reached the model yes, invoked no",
        "skill release-name: reached the model yes, invoked yes",
    ]
    sources = [(fact.channel, fact.origin) for fact in grade.provenance]
    assert sources[:3] == [("instructions", "rules.md"), ("skill", "release-name"), ("skill", "release-name")]
    assert grade.provenance[3].delivered == (repository_file == "AGENTS.md")
    assert "The arm has no skill absent, so its check was skipped." in grade.warnings


def grade_trigger(key, invoked, skills=("tools:pdf",), **call_options):
    run = RunBuilder({key: ["pdf"]}).update_wiring(skills=list(skills)).add_init()
    if invoked:
        run.add_finished_tool_call("Skill", {"skill": "tools:pdf"}, **call_options)
    return run.add_answer("Done.").compute_grade()


@pytest.mark.parametrize(
    ("key", "invoked", "outcome"),
    [
        ("expected_skills", True, "pass"),
        ("expected_skills", False, "fail"),
        ("forbidden_skills", True, "fail"),
        ("forbidden_skills", False, "pass"),
    ],
)
def test_skill_check_follows_invocation(key, invoked, outcome):
    assert grade_trigger(key, invoked).outcome == outcome


def test_refused_call_is_no_invocation_and_arm_without_skill_is_not_scored():
    assert grade_trigger("expected_skills", True, refused=True).outcome == "fail"
    grade = grade_trigger("expected_skills", False, skills=())
    assert (grade.checks, grade.success) == ([], None)


def test_precision_and_recall_count_runs():
    positives = [grade_trigger("expected_skills", invoked) for invoked in (True, True, True, False, False)]
    negatives = [grade_trigger("forbidden_skills", invoked) for invoked in (True, False, False)]
    (total,) = summarize_skills(positives + negatives)
    assert (total.name, total.precision.value, total.recall.value) == ("tools:pdf", 3 / 4, 3 / 5)
    assert summarize_skills(positives)[0].precision is None


@pytest.mark.parametrize(("count", "total", "low", "high"), [(81, 263, 0.2553, 0.3662), (0, 20, 0, 0.1611)])
def test_interval_matches_published_wilson_values(count, total, low, high):
    """The values are from Newcombe (1998), Statistics in Medicine 17, table I."""
    rate = estimate_rate(count, total)
    assert (rate.low, rate.high) == pytest.approx((low, high), abs=5e-5)


def create_reply(event):
    return json.dumps({"hookSpecificOutput": {"hookEventName": event, "additionalContext": "heron"}})


@pytest.mark.parametrize(
    ("event", "output", "exit_code", "expected"),
    [
        ("PostToolUse", create_reply("PostToolUse"), 0, None),
        ("PostToolUse", "heron", 1, "exited 1"),
        ("PostToolUse", "", 0, "printed nothing"),
        ("PostToolUse", "heron", 0, "plain text"),
        ("PostToolUse", '{"a": ', 0, "invalid JSON"),
        ("PostToolUse", '{"additionalContext": "heron"}', 0, "not inside hookSpecificOutput"),
        ("PostToolUse", '{"systemMessage": "heron"}', 0, "has no text"),
        ("PostToolUse", create_reply("Stop"), 0, 'hookEventName is not "PostToolUse"'),
        ("SessionEnd", create_reply("SessionEnd"), 0, "takes no context"),
    ],
)
def test_show_explains_hook_that_delivered_nothing(event, output, exit_code, expected):
    grade = (
        RunBuilder().add_init().add_hook_call(event, output, exit_code=exit_code).add_answer("heron").compute_grade()
    )
    line = list(describe_activation(grade.activation, ""))[-1]
    assert expected in line.partition("delivered nothing: ")[2] if expected else line == f"hook {event}: fired 1"
