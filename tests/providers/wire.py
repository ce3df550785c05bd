"""Requests and responses written from each provider's documentation, with what they must decode to."""

import json
from base64 import b64encode
from typing import NamedTuple

from tracebench.trajectory import Tokens


class Exchange(NamedTuple):
    url: str
    request: dict
    response: bytes
    tokens: Tokens


def encode_sse(*events):
    return b"".join(b"data: %s\r\n\r\n" % json.dumps(event).encode() for event in events)


def encode_lines(*events):
    return b"".join(json.dumps(event).encode() + b"\n" for event in events)


def encode_bedrock(*events):
    payloads = [b'{"bytes":"%s","p":"abc"}' % b64encode(json.dumps(event).encode()) for event in events]
    return b"".join((len(payload) + 16).to_bytes(4) + bytes(8) + payload + b"\xff\xfe\n{" for payload in payloads)


def create_anthropic_events(model="the-model", usage=(), message_id="msg_1"):
    start_usage = {"input_tokens": 5, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 70} | dict(usage)
    tool_use = {"type": "tool_use", "id": "call_2", "name": "read", "input": {}}
    return [
        {
            "type": "message_start",
            "message": {"id": message_id, "model": model, "usage": start_usage | {"output_tokens": 1}},
        },
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hel"}},
        {"type": "ping"},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "lo"}},
        {"type": "content_block_start", "index": 1, "content_block": tool_use},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": '{"pa'}},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": 'th":"a"}'}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use"},
            "usage": {"output_tokens": 9, "input_tokens": None},
        },
        {"type": "message_stop"},
    ]


_ARGUMENTS = '{"path":"a"}'
_ANTHROPIC_BODY = {
    "messages": [
        {"role": "user", "content": "Question"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call_1", "name": "list", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": "Result"}]},
    ],
    "system": [{"type": "text", "text": "Rules"}],
    "tools": [{"name": "read"}],
}
ANTHROPIC_REQUEST = {"model": "the-model"} | _ANTHROPIC_BODY
ANTHROPIC_URL = "https://api.anthropic.com/v1/messages?beta=true"
_ANTHROPIC_MESSAGE = {
    "type": "message",
    "model": "the-model",
    "content": [
        {"type": "text", "text": "Hello"},
        {"type": "tool_use", "id": "c", "name": "read", "input": {"path": "a"}},
    ],
    "usage": {"input_tokens": 5, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 70, "output_tokens": 9},
}

RESPONSES_REQUEST = {
    "model": "the-model",
    "instructions": "Rules",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Question"}]},
        {"type": "function_call", "call_id": "call_1", "name": "list", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": "Result"},
    ],
    "tools": [{"type": "function", "name": "read"}],
}
_RESPONSES_ITEMS = [
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello"}]},
    {"type": "function_call", "call_id": "call_2", "name": "read", "arguments": _ARGUMENTS},
]
_RESPONSE = {
    "id": "resp_1",
    "model": "the-model",
    "usage": {"input_tokens": 95, "input_tokens_details": {"cached_tokens": 70}, "output_tokens": 9},
}
RESPONSES_EVENTS = [
    {"type": "response.created", "response": {"id": "resp_1", "model": "the-model", "usage": None}},
    *({"type": "response.output_item.done", "item": item} for item in _RESPONSES_ITEMS),
    {"type": "response.completed", "response": _RESPONSE},
]

CHAT_URL = "http://localhost:8080/v1/chat/completions"
CHAT_REQUEST = {
    "model": "the-model",
    "messages": [
        {"role": "system", "content": "Rules"},
        {"role": "user", "content": "Question"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "call_1", "function": {"name": "list", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "call_1", "content": "Result"},
    ],
    "tools": [{"type": "function", "function": {"name": "read"}}],
}
_CHAT_USAGE = {"prompt_tokens": 95, "prompt_tokens_details": {"cached_tokens": 70}, "completion_tokens": 9}
_CHAT_CALL = {"id": "call_2", "function": {"name": "read", "arguments": _ARGUMENTS}}
_CHAT_DELTAS = [
    {"content": "Hel"},
    {"content": "lo"},
    {"tool_calls": [{"index": 0, "id": "call_2", "function": {"name": "read", "arguments": '{"pa'}}]},
    {"tool_calls": [{"index": 0, "function": {"arguments": 'th":"a"}'}}]},
]
CHAT_EVENTS = [
    *({"model": "the-model", "choices": [{"delta": delta}], "usage": None} for delta in _CHAT_DELTAS),
    {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]},
    {"choices": [], "usage": _CHAT_USAGE},
]
_CHAT_MESSAGE = {"content": "Hello", "tool_calls": [_CHAT_CALL]}

_GEMINI_BODY = {
    "contents": [
        {"role": "user", "parts": [{"text": "Question"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "list", "args": {}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "list", "response": {"output": "Result"}}}]},
    ],
    "systemInstruction": {"role": "user", "parts": [{"text": "Rules"}]},
    "tools": [{"functionDeclarations": [{"name": "read"}]}],
}
_GEMINI_USAGE = {"promptTokenCount": 95, "cachedContentTokenCount": 70}
_GEMINI_CHUNKS = [
    {
        "candidates": [{"content": {"parts": [{"text": "Hel"}]}}],
        "modelVersion": "the-model",
        "usageMetadata": _GEMINI_USAGE | {"candidatesTokenCount": 1, "totalTokenCount": 96},
    },
    {
        "candidates": [
            {
                "content": {"parts": [{"text": "lo"}, {"functionCall": {"name": "read", "args": {"path": "a"}}}]},
                "finishReason": "STOP",
            }
        ],
        "usageMetadata": _GEMINI_USAGE | {"candidatesTokenCount": 6, "thoughtsTokenCount": 3, "totalTokenCount": 104},
    },
]
_GEMINI_URL = "https://generativelanguage.googleapis.com/v1beta/models/the-model:streamGenerateContent"

_WITH_WRITES = Tokens(5, 20, 70, 9, 104)
_WITHOUT_WRITES = Tokens(25, None, 70, 9, 104)
EXCHANGES = {
    "anthropic": Exchange(ANTHROPIC_URL, ANTHROPIC_REQUEST, encode_sse(*create_anthropic_events()), _WITH_WRITES),
    "anthropic-json": Exchange(ANTHROPIC_URL, ANTHROPIC_REQUEST, encode_lines(_ANTHROPIC_MESSAGE), _WITH_WRITES),
    "bedrock": Exchange(
        "https://bedrock-runtime.us-east-1.amazonaws.com/model/the%2Dmodel/invoke-with-response-stream",
        _ANTHROPIC_BODY,
        encode_bedrock(*create_anthropic_events()),
        _WITH_WRITES,
    ),
    "vertex": Exchange(
        "https://aiplatform.googleapis.com/v1/projects/p/publishers/anthropic/models/the-model:streamRawPredict",
        _ANTHROPIC_BODY,
        encode_sse(*create_anthropic_events()),
        _WITH_WRITES,
    ),
    "responses": Exchange(
        "https://api.openai.com/v1/responses", RESPONSES_REQUEST, encode_sse(*RESPONSES_EVENTS), _WITHOUT_WRITES
    ),
    "responses-json": Exchange(
        "https://api.openai.com/v1/responses",
        RESPONSES_REQUEST,
        encode_lines(_RESPONSE | {"output": _RESPONSES_ITEMS}),
        _WITHOUT_WRITES,
    ),
    "websocket": Exchange(
        "wss://api.openai.com/v1/responses", RESPONSES_REQUEST, encode_lines(*RESPONSES_EVENTS), _WITHOUT_WRITES
    ),
    "chat": Exchange(CHAT_URL, CHAT_REQUEST, encode_sse(*CHAT_EVENTS) + b"data: [DONE]\n\n", _WITHOUT_WRITES),
    "chat-json": Exchange(
        CHAT_URL,
        CHAT_REQUEST,
        encode_lines({"model": "the-model", "choices": [{"message": _CHAT_MESSAGE}], "usage": _CHAT_USAGE}),
        _WITHOUT_WRITES,
    ),
    "gemini": Exchange(f"{_GEMINI_URL}?alt=sse", _GEMINI_BODY, encode_sse(*_GEMINI_CHUNKS), _WITHOUT_WRITES),
    "gemini-array": Exchange(_GEMINI_URL, _GEMINI_BODY, json.dumps(_GEMINI_CHUNKS, indent=1).encode(), _WITHOUT_WRITES),
    "code-assist": Exchange(
        "https://cloudcode-pa.googleapis.com/v1internal:streamGenerateContent?alt=sse",
        {"model": "the-model", "request": _GEMINI_BODY},
        encode_sse(*({"response": chunk} for chunk in _GEMINI_CHUNKS)),
        _WITHOUT_WRITES,
    ),
}
