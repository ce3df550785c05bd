"""Decodes the OpenAI Chat Completions protocol, and the embeddings endpoint, which has the same usage."""

import re
from collections import defaultdict

from msgspec.structs import replace

from tracebench.jsonl import Unvalidated, as_list, as_string, extract_text, get_nested, to_json_text
from tracebench.providers.base import (
    JsonObject,
    Protocol,
    Response,
    convert_openai_usage,
    decode_role,
    decode_text_block,
    decode_tool_definition,
    decode_value,
    get_string,
    split_array,
    split_content,
    split_object,
)
from tracebench.tokens import ZERO_TOKENS, as_count
from tracebench.trajectory import Part


def _decode_message(data: bytes) -> list[Part]:
    message = split_object(data)
    content = message.get("content", b"")
    if call_id := as_string(decode_value(message.get("tool_call_id", b""))):
        return [Part("user", "tool_result", data, extract_text(decode_value(content)), call_id=call_id)]
    parts = [decode_text_block(decode_role(message), block) for block in split_content(content)]
    if reasoning := message.get("reasoning_content"):
        parts.insert(0, Part("assistant", "reasoning", reasoning, as_string(decode_value(reasoning)) or ""))
    return parts + [_convert_call(decode_value(call), call) for call in split_array(message.get("tool_calls", b""))]


def _convert_call(call: Unvalidated, data: bytes = b"") -> Part:
    arguments = to_json_text(get_nested(call, "function", "arguments") or "")
    return Part("assistant", "tool_call", data, arguments, get_string(call, "function", "name"), get_string(call, "id"))


def _decode_events(events: list[JsonObject]) -> Response:
    response = Response()
    usage: JsonObject = {}
    texts = []
    fragments_by_call: dict[int, list[Part]] = defaultdict(list)
    if events and events[0].get("error"):
        return Response(tokens=ZERO_TOKENS)
    for event in events:
        response.id = get_string(event, "id") or response.id
        response.model = get_string(event, "model") or response.model
        if service_tier := get_string(event, "service_tier"):
            response.price_context["service_tier"] = service_tier
        for choice in as_list(event.get("choices"))[:1]:
            message = (
                get_nested(choice, "delta") or get_nested(choice, "message") or {"content": get_string(choice, "text")}
            )
            texts.append(extract_text(get_nested(message, "content")))
            for position, call in enumerate(as_list(get_nested(message, "tool_calls"))):
                index = as_count(get_nested(call, "index"))
                fragments_by_call[position if index is None else index].append(_convert_call(call))
            response.is_complete |= bool(get_nested(choice, "finish_reason") or get_nested(choice, "message"))
        if type(event.get("usage")) is dict:
            usage = event["usage"]
            if "data" in event:  # Embeddings have no output tokens.
                usage = {"prompt_tokens": usage.get("total_tokens"), "completion_tokens": 0} | usage
                response.is_complete = True
            elif not response.is_complete:  # Some servers send a running count with every chunk.
                usage = usage | {"completion_tokens": None}
    if text := "".join(texts):
        response.parts.append(Part("assistant", "text", b"", text))
    for fragments in fragments_by_call.values():
        response.parts.append(replace(fragments[0], text="".join(fragment.text for fragment in fragments)))
    if usage:
        details = usage.get("prompt_tokens_details")
        response.tokens = convert_openai_usage(usage.get("prompt_tokens"), details, usage.get("completion_tokens"))
    return response


PROTOCOL = Protocol(
    path_pattern=re.compile(r"/(?:completions|embeddings)$"),
    value_decoders={"tools": decode_tool_definition, "messages": _decode_message},
    decode_events=_decode_events,
)
