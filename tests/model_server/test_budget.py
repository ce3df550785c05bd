"""A response with no usage is charged an estimate, so that it cannot escape a limit."""

import json

import pytest

from tracebench.log.records import RequestStart, ResponseEnd
from tracebench.model_server.budget import RunBudget
from tracebench.suite.bench import ModelPrice

PRICES = {"m": ModelPrice(input=1000, output=1000)}  # $1 for 1,000 tokens.
TEXT = "word" * 500  # About 500 tokens.
IMAGE = {"type": "image", "source": {"type": "base64", "data": "A" * 100_000}}
REQUEST = {"model": "m", "messages": [{"role": "user", "content": [{"type": "text", "text": TEXT}, IMAGE]}]}
CUT_OFF_EVENTS = [
    {"type": "message_start", "message": {"model": "m", "usage": {"input_tokens": 350, "output_tokens": 1}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": TEXT}},
]
EVENTS_WITHOUT_USAGE = [{"choices": [{"index": 0, "delta": {"content": TEXT}, "finish_reason": "stop"}]}]


def charge_exchange(budget, path, events, end):
    start = RequestStart(method="POST", url=f"https://host/v1/{path}", connection=1, caller="client")
    response = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    budget.charge_exchange(start, json.dumps(REQUEST).encode(), response.encode(), end, "continuation")


@pytest.mark.parametrize(
    ("path", "events", "status", "expected_tokens"),
    [
        ("messages", CUT_OFF_EVENTS, 200, 850),
        ("messages", [], None, 500),
        ("chat/completions", EVENTS_WITHOUT_USAGE, 200, 1000),
    ],
    ids=["cut off", "no response", "no usage"],
)
@pytest.mark.parametrize(
    ("limit_name", "expected_reason"),
    [("max_run_tokens", "interrupted"), ("max_run_usd", "interrupted"), ("max_phase_usd", "infrastructure")],
)
def test_response_without_usage_counts(path, events, status, expected_tokens, limit_name, expected_reason):
    limit = 1.9 * expected_tokens / (1 if limit_name == "max_run_tokens" else 1000)
    budget = RunBudget(PRICES, limit if limit_name == "max_phase_usd" else None)
    if limit_name != "max_phase_usd":
        setattr(budget, limit_name, limit)
    charge_exchange(budget, path, events, ResponseEnd(status=status))
    assert budget.find_exceeded_limit("continuation") is None
    charge_exchange(budget, path, events, ResponseEnd(status=status))
    assert budget.find_exceeded_limit("continuation").reason == expected_reason


@pytest.mark.parametrize("end", [ResponseEnd(status=529), ResponseEnd(status=502, forwarded=False)])
def test_rejected_request_is_free(end):
    budget = RunBudget(PRICES)
    budget.max_run_tokens = 1
    charge_exchange(budget, "messages", [], end)
    assert budget.find_exceeded_limit("continuation") is None
