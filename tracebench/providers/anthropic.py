"""Decodes the Anthropic Messages protocol, also in its Bedrock and Vertex forms."""

import re

from tracebench.jsonl import Unvalidated, as_list, as_string, extract_text, get_nested, to_json_text
from tracebench.providers.base import (
    JsonObject,
    Protocol,
    Response,
    decode_role,
    decode_system_text,
    decode_tool_definition,
    decode_value,
    get_string,
    split_content,
    split_object,
)
from tracebench.tokens import ZERO_TOKENS, as_count, create_tokens, sum_tokens
from tracebench.trajectory import Part, PartRole, Tokens


def _decode_message(data: bytes) -> list[Part]:
    message = split_object(data)
    role = decode_role(message)
    return [_convert_block(role, decode_value(block), block) for block in split_content(message.get("content", b""))]


def _convert_block(role: PartRole, block: Unvalidated, data: bytes = b"") -> Part:
    if type(block) is str:
        return Part(role, "text", data, block)
    block_type = get_string(block, "type")
    if block_type == "text":
        return Part(role, "text", data, get_string(block, "text"))
    if block_type.endswith("thinking"):
        return Part(role, "reasoning", data, get_string(block, "thinking"))
    if block_type.endswith("tool_use"):
        arguments = to_json_text(block.get("input"))
        return Part(role, "tool_call", data, arguments, get_string(block, "name"), get_string(block, "id"))
    if block_type.endswith("tool_result"):
        content = block.get("content")
        # The result of a tool that the provider runs has a schema of its own.
        text = extract_text(content) if block_type == "tool_result" else to_json_text(content)
        call_id = get_string(block, "tool_use_id")
        return Part(role, "tool_result", data, text, call_id=call_id, is_error=block.get("is_error") is True)
    return Part(role, "other", data)


def _decode_events(events: list[JsonObject]) -> Response:
    message: JsonObject = {}
    usage: JsonObject = {}
    blocks: list[tuple[JsonObject, list[str]]] = []
    fragments_by_index: dict[int | None, list[str]] = {}
    is_complete = False
    for event in events:
        match event:
            case {"type": "content_block_delta", "delta": dict(delta)}:
                fragment = delta.get("text") or delta.get("partial_json") or delta.get("thinking")
                fragments_by_index.get(as_count(event.get("index")), []).append(as_string(fragment) or "")
            case {"type": "content_block_start", "content_block": dict(block)}:
                fragments = fragments_by_index[as_count(event.get("index"))] = []
                blocks.append((block, fragments))
            case {"type": "message_start", "message": dict(message)}:
                _update_usage(usage, message)
            case {"type": "message_delta"}:
                # Until this event, the output count is a placeholder.
                usage.pop("output_tokens", None)
                _update_usage(usage, event)
                is_complete = True
            case {"type": "message"}:
                message = event
                _update_usage(usage, message)
                blocks = [(block, []) for block in as_list(message.get("content"))]
                is_complete = True
            case {"type": "error"} if not message:
                return Response(tokens=ZERO_TOKENS)
    if not is_complete:
        usage.pop("output_tokens", None)
    model = as_string(message.get("model"))
    # The top-level counts omit the server's own compaction and advisor requests.
    iterations = (as_list(usage.get("iterations")) if is_complete else []) or [usage]
    return Response(
        id=as_string(message.get("id")),
        model=model,
        parts=[_convert_block("assistant", _join_fragments(block, fragments)) for block, fragments in blocks],
        tokens=sum_tokens(map(_convert_usage, iterations)),
        is_complete=is_complete,
        long_cache_write_tokens=as_count(get_nested(usage, "cache_creation", "ephemeral_1h_input_tokens")) or 0,
        web_search_count=as_count(get_nested(usage, "server_tool_use", "web_search_requests")) or 0,
        price_context={
            key: value for key in ("service_tier", "speed", "inference_geo") if (value := get_string(usage, key))
        },
        has_several_models=any(get_nested(iteration, "model") not in (None, model) for iteration in iterations),
    )


def _update_usage(usage: JsonObject, event: JsonObject) -> None:
    if type(update := event.get("usage")) is dict:
        usage.update((key, value) for key, value in update.items() if value is not None)


def _join_fragments(block: JsonObject, fragments: list[str]) -> JsonObject:
    """Return `block` with the content that its deltas carried as `fragments`."""
    if not (text := "".join(fragments)):
        return block
    key = get_string(block, "type")
    return block | ({key: get_string(block, key) + text} if key in ("text", "thinking") else {"input": text})


def _convert_usage(usage: Unvalidated) -> Tokens:
    uncached = get_nested(usage, "input_tokens")
    default = None if uncached is None else 0  # A server without a cache omits its counts.
    return create_tokens(
        uncached,
        get_nested(usage, "cache_creation_input_tokens") or default,
        get_nested(usage, "cache_read_input_tokens") or default,
        get_nested(usage, "output_tokens"),
    )


PROTOCOL = Protocol(
    path_pattern=re.compile(
        r"(?:/messages|/models?/(?P<model>.+)(?:/invoke(?:-with-response-stream)?|:(?:streamR|r)awPredict))$"
    ),
    value_decoders={"tools": decode_tool_definition, "system": decode_system_text, "messages": _decode_message},
    decode_events=_decode_events,
)
