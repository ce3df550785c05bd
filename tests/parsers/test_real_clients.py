"""Compares the parsers' hook context with the requests that the real clients send to the model."""

import json
import re

import pytest

from tests.recording import record_arm, write_files
from tracebench.parsers.metrics import compute_metrics
from tracebench.parsers.phase import parse_phase

# The type of the session file lines that contain the request content.
REQUEST_LINE_TYPES = {"claude": b'"api-request-blob"', "codex": b'"response_item"'}
MODELS = {"claude": "claude-sonnet-4-5", "codex": "gpt-5.5"}


def find_markers(text):
    return set(re.findall(r"mark-\w+", text))


def create_numbered_text(name, length):
    text = "".join(f"mark-{name}{number:03} and some more words\n" for number in range(999))
    return text[: length - 9].ljust(length, ".")


def find_request_markers(run, client):
    lines = [line for event in run.select_events("transcript", "file") for line in event.data.split(b"\n")]
    return find_markers(b" ".join(line for line in lines if REQUEST_LINE_TYPES[client] in line).decode())


def create_hook_output(text, event="SessionStart"):
    output = {"additionalContext": text}
    if event:
        output["hookEventName"] = event
    return json.dumps({"hookSpecificOutput": output})


@pytest.mark.parametrize("client", REQUEST_LINE_TYPES)
def test_delivered_hook_context_equals_context_in_model_requests(client, tmp_path):
    outputs = ["mark-plain", "{mark-brace", '{"other": "mark-json"}', create_hook_output("mark-unnamed", None)]
    outputs += [
        create_hook_output("mark-misnamed", "Stop"),
        create_hook_output(create_numbered_text("fits", 10_000)),
        create_hook_output(create_numbered_text("long", 10_001)),
    ]
    outputs += [
        json.dumps(json.loads(create_hook_output("mark-extra")) | {"extra": 1}),
        create_hook_output("mark-failed"),
    ]
    write_files(tmp_path, {f"{number}.txt": output for number, output in enumerate(outputs)})
    hooks = [{"type": "command", "command": f"cat {tmp_path}/{number}.txt"} for number in range(len(outputs))]
    hooks[-1]["command"] += "; exit 1"
    write_files(tmp_path, {"hooks.json": {"hooks": {"SessionStart": [{"hooks": hooks}]}}})
    arm = {"client": client, "model": MODELS[client], "hooks": "hooks.json"}
    run = record_arm(tmp_path, arm, script={"continuation": [{"text": "Done."}]})

    events = [event for event in run if event.phase == "continuation" or event.kind == "wiring"]
    trajectory = parse_phase(client, events)
    request_markers = find_request_markers(run, client)
    assert (
        find_markers(" ".join(injection.delivered or injection.text for injection in trajectory.injections))
        == request_markers
    )
    assert [len(injection.text) for injection in trajectory.injections if injection.delivered] == [10_001]
    assert compute_metrics(trajectory).hook_events == len(outputs)
    assert trajectory.all_model_tokens.output_tokens == sum(
        response.output_tokens for response in run.get_ledger("continuation")
    )


@pytest.mark.parametrize("client", REQUEST_LINE_TYPES)
def test_background_hook_context_counts_only_if_later_request_contains_it(client, tmp_path):
    outputs = {
        "UserPromptSubmit": [
            "mark-plain",
            create_hook_output("mark-early", "UserPromptSubmit"),
            '{"systemMessage": "mark-said"}',
        ],
        "Stop": [create_hook_output("mark-late", "Stop")],
    }
    hooks = {
        event: [{"hooks": [{"type": "command", "command": f"echo '{text}'", "async": True} for text in texts]}]
        for event, texts in outputs.items()
    }
    write_files(tmp_path, {"hooks.json": {"hooks": hooks}})
    steps = [{"shell": "pwd", "delay_seconds": 2}, {"text": "Done."}]
    arm = {"client": client, "model": MODELS[client], "hooks": "hooks.json"}
    run = record_arm(tmp_path, arm, script={"continuation": steps})

    events = [event for event in run if event.phase == "continuation" or event.kind == "wiring"]
    request_markers = find_request_markers(run, client)
    assert (
        find_markers(" ".join(injection.text for injection in parse_phase(client, events).injections))
        == request_markers
    )
    assert "mark-early" in request_markers and "mark-late" not in request_markers
    for omitted_source in ("transcript", "model"):
        injections = parse_phase(client, [event for event in events if event.source != omitted_source]).injections
        assert find_markers(" ".join(injection.text for injection in injections)) == request_markers
    unobserved = parse_phase(client, [event for event in events if event.source not in ("transcript", "model")])
    assert compute_metrics(unobserved).injected_context_bytes is None
