"""Decodes Gemini's generateContent protocol, also in its Vertex form and inside the Code Assist wrapper."""

import re
from functools import partial
from itertools import groupby
from operator import attrgetter

from msgspec.structs import replace

from tracebench.jsonl import Unvalidated, as_list, get_nested, to_json_text
from tracebench.providers.base import (
    JsonObject,
    Protocol,
    Response,
    decode_role,
    decode_text_block,
    decode_tool_definition,
    decode_value,
    get_string,
    split_array,
    split_content,
    split_object,
)
from tracebench.tokens import ZERO_TOKENS, GoogleUsage
from tracebench.trajectory import Part, PartRole


def _decode_content(data: bytes, role: PartRole | None = None) -> list[Part]:
    if not (content := split_object(data)):
        return [decode_text_block(role or "user", data)]
    role = role or decode_role(content)
    return [_convert_part(role, decode_value(part), part) for part in split_content(content.get("parts", b""))]


def _convert_part(role: PartRole, part: Unvalidated, data: bytes = b"") -> Part:
    match part:
        case {"functionCall": dict(call)}:
            arguments = to_json_text(call.get("args", {}))
            return Part(role, "tool_call", data, arguments, get_string(call, "name"), get_string(call, "id"))
        case {"functionResponse": dict(result)}:
            body = result.get("response")
            error = get_nested(body, "error")
            text = to_json_text(error or get_nested(body, "output") or body)
            name, call_id = get_string(result, "name"), get_string(result, "id")
            return Part(role, "tool_result", data, text, name, call_id, is_error=bool(error))
        case {"text": str(text)}:
            return Part(role, "reasoning" if part.get("thought") else "text", data, text)
    return Part(role, "other", data)


def _decode_tool_group(data: bytes) -> list[Part]:
    declarations = split_array(split_object(data).get("functionDeclarations", b"")) or [data]
    return [part for declaration in declarations for part in decode_tool_definition(declaration)]


def _decode_events(events: list[JsonObject]) -> Response:
    response = Response()
    usage: JsonObject = {}
    fragments: list[Part] = []
    if events and events[0].get("error"):
        return Response(tokens=ZERO_TOKENS)
    for event in events:
        chunk = event.get("response", event)
        response.id = get_string(chunk, "responseId") or response.id
        response.model = get_string(chunk, "modelVersion") or response.model
        response.is_complete |= bool(get_nested(chunk, "promptFeedback", "blockReason"))
        for candidate in as_list(get_nested(chunk, "candidates"))[:1]:
            fragments += (
                _convert_part("assistant", part) for part in as_list(get_nested(candidate, "content", "parts"))
            )
            response.is_complete |= bool(get_nested(candidate, "finishReason"))
        if get_nested(chunk, "usageMetadata", "promptTokenCount") is not None:
            usage = chunk["usageMetadata"]
    for kind, group in groupby(fragments, attrgetter("kind")):
        parts = list(group)
        if kind in ("text", "reasoning"):
            parts = [replace(parts[0], text="".join(part.text for part in parts))]
        response.parts += parts
    if usage:
        response.tokens = _convert_usage(usage).convert_google_usage()
    if not response.is_complete:  # Every chunk has the counts so far.
        response.tokens = replace(response.tokens, output_tokens=None, total=None)
    return response


def _convert_usage(usage: JsonObject) -> GoogleUsage:
    return GoogleUsage(
        prompt_token_count=usage["promptTokenCount"],
        cached_content_token_count=usage.get("cachedContentTokenCount", 0),
        candidates_token_count=usage.get("candidatesTokenCount"),
        thoughts_token_count=usage.get("thoughtsTokenCount", 0),
        total_token_count=usage.get("totalTokenCount"),
    )


PROTOCOL = Protocol(
    path_pattern=re.compile(r"(?:/models/(?P<model>[^/]+))?:(?:streamG|g)enerateContent$"),
    value_decoders={
        "tools": _decode_tool_group,
        "systemInstruction": partial(_decode_content, role="system"),
        "system_instruction": partial(_decode_content, role="system"),
        "contents": _decode_content,
    },
    decode_events=_decode_events,
)
