"""The profile of constructed requests: cache breaks, the scripted model's echo, and the split of a difference."""

import json
from types import SimpleNamespace

import pytest

from tracebench.compare.profile import build_profile
from tracebench.graders.calls import build_call_rows
from tracebench.graders.settings import find_setting_differences, summarize_settings
from tracebench.log.events import create_event
from tracebench.log.price import Price
from tracebench.report.profile import describe_difference, list_difference_rows
from tracebench.suite.bench import Arm
from tracebench.trajectory import HookCall, Injection, ModelCall, Part, Tokens, Trajectory

PRICE = Price(model="m", table="bench", input=3, cache_write=3.75, cache_read=0.3, output=15)


def create_part(text, role="system"):
    return Part(role, "text", json.dumps(text).encode(), text)


SYSTEM = create_part("s" * 8000)
REPLY = create_part("r" * 400, "assistant")


def create_hook_part(text):
    return create_part(f"SessionStart hook additional context: {text}")


def create_call(parts, write=0, read=0, *, seconds=0, thread="main", output=(), output_tokens=10):
    call = ModelCall(
        origin="request",
        thread=thread,
        status=200,
        start=1 + seconds * 10**6,
        is_decoded=True,
        output=list(output),
        request_bytes=sum(len(part.data) for part in parts),
        tokens=Tokens(0, write, read, output_tokens, write + read + output_tokens),
    )
    call.parts = parts
    return call


def build_rows(calls, hook_texts=(), tier="live"):
    trajectory = Trajectory(
        provider="claude",
        model_calls=calls,
        hooks=[HookCall(origin="hook", name="hook", event="SessionStart")],
        injections=[Injection(channel="hook", origin="hook", text=text) for text in hook_texts],
    )
    run = SimpleNamespace(
        header=SimpleNamespace(client="claude", tier=tier),
        scenario=SimpleNamespace(canaries=[]),
        arm=Arm(),
        wiring=None,
        phases={"continuation": trajectory},
        events=[create_event(PRICE, "model", origin="request", phase="continuation")],
    )
    return build_call_rows(run)


OLD, NEW = create_hook_part("at noon"), create_hook_part("at night")
SUMMARY = create_part("This is the summary.", "user")


@pytest.mark.parametrize(
    ("later_calls", "expected"),
    [
        ([create_call([OLD, SYSTEM, REPLY], 100, 2000)], None),
        ([create_call([NEW, SYSTEM, REPLY], 2100)], ("changed", "hook", "SessionStart")),
        ([create_call([SYSTEM, REPLY], 2100)], ("changed", "hook", "SessionStart")),
        ([create_call([OLD, NEW, SYSTEM, REPLY], 2100)], ("changed", "hook", "SessionStart")),
        ([create_call([OLD, create_part("t" * 8000), REPLY], 2100)], ("changed", "client", "system prompt")),
        ([create_call([OLD, SYSTEM, REPLY], 2100, seconds=301)], ("expired", None, None)),
        ([create_call([NEW, SYSTEM, REPLY], 2100, seconds=301)], ("expired", None, None)),
        ([create_call([OLD, SYSTEM, REPLY], 2100, seconds=5)], ("miss", None, None)),
        (
            [create_call([SYSTEM], 2000, thread="side", output=[SUMMARY]), create_call([NEW, SUMMARY, SYSTEM], 2100)],
            ("compaction", "client", "compaction"),
        ),
    ],
)
def test_cache_break_has_cause_source_and_cost(later_calls, expected):
    breaks = build_rows([create_call([OLD, SYSTEM], 2000), *later_calls], ["at noon", "at night"]).cache_breaks
    assert [(row.cause, row.source, row.name) for row in breaks] == ([expected] if expected else [])
    for row in breaks:
        assert (row.request_index, row.rewritten_tokens) == (len(later_calls), 2000)
        assert row.extra_cost_usd == pytest.approx(2000 * (3.75 - 0.3) / 1e6)


def test_shorter_request_rewrites_only_its_own_tokens():
    (row,) = build_rows([create_call([OLD, SYSTEM], 2000), create_call([NEW], 1200)]).cache_breaks
    assert row.rewritten_tokens == 1200


def test_recorded_hook_output_overrides_guessed_end_of_mark():
    text = "first\n\n# Environment\nlast"
    rows = build_rows([create_call([create_hook_part(f"{text}\n\nA section of a later client.")], 20)], [text])
    assert [row.bytes for row in rows.request_parts if row.source == "hook"] == [len(text) + 3]


def test_echo_keeps_its_bytes_but_takes_no_tokens_from_other_sources():
    echo = create_part("e" * 4000, "assistant")
    calls = [
        create_call([SYSTEM], 2000, output=[echo], output_tokens=17),
        create_call([SYSTEM, echo, create_hook_part("h" * 2000)], 519, 2000),
    ]
    parts = {row.source: row for row in build_rows(calls, ["h" * 2000], "rehearsal").request_parts}
    assert (parts["model_output"].bytes, parts["model_output"].estimated_tokens) == (4000, 9)
    assert parts["hook"].estimated_tokens == pytest.approx(500, abs=1)


def test_difference_is_split_by_cause_and_sums_to_usage():
    # The mark before the hook's text has 38 bytes, so the client's prompt grows by 440 bytes, or 110 tokens.
    prompt = [create_part("s" * 8402), create_hook_part("h" * 2000)]
    arm_calls = [
        create_call(prompt, 2610),
        create_call([*prompt, REPLY], 100, 2610),
        create_call([create_part("summarize", "user")], 290, thread="addon"),
    ]
    rows = {"a": build_rows(arm_calls, ["h" * 2000]), "b": build_rows([create_call([SYSTEM], 2000)])}
    rows["unrecorded"] = build_rows(None)
    runs = {name: SimpleNamespace(run=name, scenario="task") for name in rows}
    profile = build_profile({"base": [runs["b"], runs["unrecorded"]], "arm": [runs["a"]]}, [("arm", "base")], rows)

    (difference,) = profile.differences
    assert {(part.group, part.source): part.estimated_tokens for part in difference.parts} == {
        ("addon", "hook"): 2 * 500,
        ("client", "client"): 2 * 110,
        ("addon_requests", "requests"): 300,
        ("behavior", "requests"): 2000,
        ("behavior", "model_output"): 100,
        ("behavior", "output"): 10,
    }
    assert difference.tokens == sum(call.tokens.total for call in arm_calls) - 2010
    assert sum(row.tokens for row in list_difference_rows(difference)) == 3630
    assert describe_difference(difference) == (
        "arm against base: +610 tokens a request: +500 SessionStart hook, +110 client system prompt. "
        "In all, +3,630 tokens a run."
    )
    assert [(arm.runs, arm.unprofiled_runs, arm.input_tokens) for arm in profile.arms] == [(1, 1, 2000), (1, 0, 5610)]


@pytest.mark.parametrize(("arm_rules", "is_addon_text"), [("r" * 400, False), ("r" * 800, True)])
def test_source_of_both_arms_belongs_to_the_addon_only_if_its_size_differs(arm_rules, is_addon_text):
    def create_rules(text):
        return create_part(f"Contents of /work/CLAUDE.md (project instructions):\n{text}")

    # The hook's text has more tokens per byte than the rest, so every estimate of that request is higher.
    arm_call = create_call([SYSTEM, create_rules(arm_rules), create_hook_part("h" * 2000)], 4000)
    baseline_call = create_call([SYSTEM, create_rules("r" * 400)], 2100)
    rows = {"a": build_rows([arm_call], ["h" * 2000]), "b": build_rows([baseline_call])}
    runs = {name: [SimpleNamespace(run=name, scenario="task")] for name in rows}
    (difference,) = build_profile(runs, [("a", "b")], rows).differences
    groups = {part.source: part.group for part in difference.parts}
    assert groups == {"hook": "addon", "client": "client", "instructions": "addon" if is_addon_text else "client"}


def test_every_differing_setting_is_listed_without_private_values():
    arm = Arm(hooks="hooks.json", env={"KEY": "secret"}, permissions="bypass", label="New", allow=["ls"])
    baseline = Arm(native_memory=True, env={"KEY": "other"}, allow=["ls"])
    assert dict(find_setting_differences([summarize_settings(arm)], [summarize_settings(baseline)])) == {
        "env": "another value",
        "hooks": "set against unset",
        "native_memory": "false against true",
        "permissions": "bypass against safe",
    }
