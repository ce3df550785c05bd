"""Stored responses as real providers stream them, and the values that differ between runs."""

import json

import pytest

from tracebench.model_server.stored_responses import create_stored_response
from tracebench.parsers.base import Parser
from tracebench.parsers.pairing import ItemCache, RequestPairer, TimedCall
from tracebench.parsers.phase import get_parser
from tracebench.parsers.volatile import Normalizer
from tracebench.providers.exchange import decode_response, find_protocol
from tracebench.trajectory import ModelCall, Part

ARGUMENTS = '{"path": "/tmp/run-old/work/a.txt", "other": "/tmp/run-older", "session_id": 41234}'
REPLACEMENTS = {"/tmp/run-old": "/tmp/run-new", "41234": "50001"}


def create_anthropic_events(fragments):
    yield {"type": "message_start", "message": {"id": "m"}}
    yield {"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "id": "c", "name": "Edit"}}
    for text in fragments:
        yield {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": text}}


def create_chat_events(fragments):
    yield {"choices": [{"delta": {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "edit"}}]}}]}
    for text in fragments:
        yield {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}}]}


def create_responses_events(fragments):
    for text in fragments:
        yield {"type": "response.function_call_arguments.delta", "item_id": "i", "delta": text}
    item = {"type": "function_call", "call_id": "c", "name": "edit", "arguments": "".join(fragments)}
    yield {"type": "response.output_item.done", "item": item}


def create_gemini_events(fragments):
    call = {"functionCall": {"name": "edit", "args": json.loads("".join(fragments))}}
    yield {"candidates": [{"content": {"parts": [call]}}]}


@pytest.mark.parametrize(
    ("path", "create_events"),
    [
        ("/v1/messages", create_anthropic_events),
        ("/v1/chat/completions", create_chat_events),
        ("/v1/responses", create_responses_events),
        ("/models/m:streamGenerateContent", create_gemini_events),
    ],
)
def test_path_and_id_split_between_deltas_are_replaced(path, create_events):
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in create_events(list(ARGUMENTS))).encode()
    response = create_stored_response(body, REPLACEMENTS, streams=True)
    (call,) = decode_response(find_protocol(path), response.body).parts
    assert json.loads(call.text) == {"path": "/tmp/run-new/work/a.txt", "other": "/tmp/run-older", "session_id": 50001}
    assert b"run-old/" not in response.body


@pytest.mark.parametrize(
    ("client", "template", "first", "second", "is_id"),
    [
        ("claude", "Today's date is {}.", "2027-01-08", "2027-03-01", False),
        ("gemini", "Today's date is {} (formatted", "Friday, January 8, 2027", "Monday, March 1, 2027", False),
        ("codex", "<current_date>{}</current_date>", "2027-01-08", "2027-03-01", False),
        ("claude", "OS Version: {}\n", "Linux 6.8.0", "Linux 6.12.1", False),
        ("generic", "3 passed in {}\n", "0.12s", "1.40s", False),
        ("generic", "-rw-r--r-- 1 a a 6 {} a.txt", "Jan  8 12:54", "Mar 11 09:01", False),
        ("generic", "-rw-r--r-- 1 {} 6 Jan  8 12:54 a.txt", "root root", "runner docker", False),
        ("codex", "Process running with session ID {}\n", "41234", "5001", True),
        ("claude", "Command running in background with ID: {}.", "bq3k1x9ab", "bzzkaxyab", True),
        ("generic", "[main {}] Fix it", "1a2b3c4", "9f8e7d6", True),
        ("gemini", "Process Group PGID: {}\n", "41234", "5001", True),
        ("opencode", "task_id: {} (for", f"ses_{'a' * 26}", f"ses_{'b' * 26}", True),
    ],
)
def test_volatile_value_is_masked_and_its_surroundings_are_not(client, template, first, second, is_id):
    normalizer = Normalizer(get_parser(client), "/tmp/run/work")

    def normalize(text):
        return normalizer.normalize_part(Part("user", "tool_result", b"", text))

    assert normalize(template.format(first)) == normalize(template.format(second))
    assert normalize(f"a\n{template.format(first)}\nabc") != normalize(f"a\n{template.format(first)}\nxyz")
    assert normalizer.find_ids(template.format(first)) == ([first] if is_id else [])


def test_interleaved_subagents_each_continue_their_own_thread():
    def create_call(origin, *texts):
        parts = [Part("assistant" if index % 2 else "user", "text", b"", text) for index, text in enumerate(texts)]
        call = ModelCall(origin=origin)
        call.parts = parts
        return TimedCall("continuation", 1, call)

    recorded = [
        create_call("a1", "task a"),
        create_call("b1", "task b"),
        create_call("a2", "task a", "reply a", "result"),
        create_call("b2", "task b", "reply b", "result"),
    ]
    parser = Parser(parse_phase=None, get_thread=lambda _: ("subagent", None))
    pairer = RequestPairer(parser, recorded, ItemCache(parser, ""), ItemCache(parser, ""))
    requests = [recorded[1], create_call("", "task b", "reply b", "changed"), recorded[0], recorded[2]]
    assert [pairer.take_call(request).origin for request in requests] == ["b1", "b2", "a1", "a2"]
    assert pairer.take_call(recorded[0]) is None
