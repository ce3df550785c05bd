"""Decodes the OpenAI Responses protocol, over HTTP or a WebSocket. A tool in a namespace is `NAMESPACE.NAME`."""

import re

from tracebench.jsonl import Unvalidated, as_list, as_string, extract_text, get_nested, to_json_text
from tracebench.providers.base import (
    JsonObject,
    Protocol,
    Response,
    convert_openai_usage,
    decode_role,
    decode_system_text,
    decode_text_block,
    decode_tool_definition,
    decode_value,
    get_string,
    split_array,
    split_content,
    split_object,
)
from tracebench.tokens import ZERO_TOKENS
from tracebench.trajectory import Part

_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_LABELS_KEY = "internal_chat_message_metadata_passthrough"


def _decode_item(data: bytes) -> list[Part]:
    members = split_object(data)
    item_type = as_string(decode_value(members.get("type", b""))) or "message"
    if not members:
        return [decode_text_block("user", data)]
    if item_type == "message":
        role = decode_role(members)
        labels = iter(as_list(get_nested(decode_value(members.get(_LABELS_KEY, b"")), "content_item_kinds")))
        blocks = split_content(members.get("content", b""))
        return [decode_text_block(role, block, as_string(next(labels, "")) or "") for block in blocks]
    if "tools" in members and "call_id" not in members:
        return [part for tool in split_array(members["tools"]) for part in decode_tool_definition(tool)]
    return [_convert_item(item_type, decode_value(data), data)]


def _convert_item(item_type: str, item: Unvalidated, data: bytes) -> Part:
    """Return the part for an `item` that is not a message."""
    call_id = get_string(item, "call_id") or get_string(item, "id")
    if item_type.endswith("_call"):
        name = get_string(item, "name") or item_type.removesuffix("_call")
        if namespace := get_string(item, "namespace"):
            name = f"{namespace}.{name}"
        arguments = get_nested(item, "arguments") or get_nested(item, "input") or get_nested(item, "action") or {}
        return Part("assistant", "tool_call", data, to_json_text(arguments), name, call_id)
    if item_type.endswith("_output"):
        tools = get_nested(item, "tools")
        text = to_json_text(tools) if tools else extract_text(get_nested(item, "output"))
        return Part("user", "tool_result", data, text, call_id=call_id)
    if item_type == "reasoning":
        return Part("assistant", "reasoning", data, extract_text(get_nested(item, "summary")))
    return Part("user", "other", data, extract_text(get_nested(item, "content")), label=item_type)


def _decode_events(events: list[JsonObject]) -> Response:
    response = Response()
    items = []
    body: JsonObject = {}
    served_model = None
    for event in events:
        match event:
            case {"type": "response.output_item.done", "item": item}:
                items.append(item)
            case {"type": event_type, "response": dict(update)}:
                body |= update
                response.is_complete |= event_type in _FINAL_EVENTS
            case {"type": "error"} if not body and not items:
                return Response(tokens=ZERO_TOKENS)
            case {"output": list()} if "type" not in event:
                body = event
                response.is_complete = True
        if type(headers := event.get("headers") or get_nested(event, "response", "headers")) is dict:
            served_model = next((value for name, value in headers.items() if name.lower() == "openai-model"), None)
    response.id = as_string(body.get("id"))
    response.model = as_string(served_model) or as_string(body.get("model"))
    output = items or as_list(body.get("output"))
    for item in output:
        response.parts += _decode_item(to_json_text(item).encode())
    response.web_search_count = sum(get_nested(item, "type") == "web_search_call" for item in output)
    if service_tier := get_string(body, "service_tier"):
        response.price_context["service_tier"] = service_tier
    if response.is_complete and type(usage := body.get("usage")) is dict:
        details = usage.get("input_tokens_details")
        response.tokens = convert_openai_usage(usage.get("input_tokens"), details, usage.get("output_tokens"))
    elif body.get("error") and not items:
        response.tokens = ZERO_TOKENS  # The request was rejected inside the stream, as for a rate limit.
    return response


PROTOCOL = Protocol(
    path_pattern=re.compile(r"/responses(?:/compact)?$"),
    value_decoders={"tools": decode_tool_definition, "instructions": decode_system_text, "input": _decode_item},
    decode_events=_decode_events,
)
