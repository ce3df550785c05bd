"""The Anthropic Messages protocol."""

import re
from collections.abc import Iterator

import msgspec

from tracebench.model_server.prefix_cache import CachePolicy, PromptBlock
from tracebench.model_server.protocols.base import (
    Json,
    Reply,
    Request,
    Response,
    ToolResult,
    create_json_response,
    create_prompt_block,
    create_stream_response,
    generate_id,
    get_content_text,
    list_parts,
    to_json,
)

PATH_PATTERN = r"/v1/messages"
HAS_CACHE_WRITES = True

_TTL_SECONDS = {"5m": 300, "1h": 3600}
_LONG_MINIMUM_MODELS = re.compile(r"opus-4-[567]|haiku-4-5")
# Claude Code sends this as a system block. It differs in every request, so it cannot be part of the cached prompt.
_BILLING_BLOCK_PREFIX = "x-anthropic-billing-header:"


def decode_request(path: str, body: Json) -> Request:
    tool_names = {}
    texts = []
    tool_results = []
    for message in body["messages"]:
        for block in list_parts(message["content"]):
            if block["type"] == "tool_use":
                tool_names[block["id"]] = block["name"]
            elif message["role"] != "assistant" and block["type"] in ("text", "tool_result"):
                text = block.get("text") or get_content_text(block.get("content"))
                texts.append(text)
                if tool := tool_names.get(block.get("tool_use_id")):
                    tool_results.append(ToolResult(tool=tool, text=text, is_error=bool(block.get("is_error"))))
    blocks = list(_iter_prompt_blocks(body))
    if "cache_control" in body:
        blocks[-1].ttl_seconds = _get_ttl_seconds(body)
    min_tokens = 4096 if _LONG_MINIMUM_MODELS.search(body["model"]) else 1024
    return Request(
        path=path,
        body=body,
        model=body["model"],
        text="\n".join(texts),
        system_prompt=get_content_text(body.get("system")),
        tools={tool["name"]: tool.get("input_schema", {}) for tool in body.get("tools", ()) if "name" in tool},
        tool_results=tool_results,
        blocks=blocks,
        cache_policy=CachePolicy(min_tokens=min_tokens, reports_writes=True),
    )


def _iter_prompt_blocks(body: Json) -> Iterator[PromptBlock]:
    """Yield the tools, the system prompt and the messages. A deferred tool follows the result that refers to it."""
    tools = body.get("tools", ())
    deferred_tools = {tool["name"]: tool for tool in tools if tool.get("defer_loading")}
    yield from (_create_block("tool", tool) for tool in tools if not tool.get("defer_loading"))
    for part in list_parts(body.get("system")):
        if not part["text"].startswith(_BILLING_BLOCK_PREFIX):
            yield _create_block("system", part)
    # A change of these parameters invalidates the cached messages.
    yield PromptBlock("", to_json([body.get("tool_choice"), body.get("thinking")]))
    for message in body["messages"]:
        for part in list_parts(message["content"]):
            block = _create_block(message["role"], part)
            if part["type"] == "tool_result":
                names = [item.get("tool_name") for item in list_parts(part.get("content"))]
                block.text += "".join(to_json(deferred_tools[name]) for name in names if name in deferred_tools)
            yield block


def _create_block(role: str, part: Json) -> PromptBlock:
    content = {key: value for key, value in part.items() if key != "cache_control"}
    if part.get("type") == "tool_result":
        content["content"] = list_parts(part.get("content"))
    block = create_prompt_block(role, content)
    block.ttl_seconds = _get_ttl_seconds(part)
    return block


def _get_ttl_seconds(part: Json) -> int | None:
    cache_control = part.get("cache_control")
    return _TTL_SECONDS[cache_control.get("ttl", "5m")] if cache_control else None


def encode_reply(request: Request, reply: Reply) -> Response:
    content: list[Json] = [{"type": "text", "text": reply.text}] if reply.text else []
    for call in reply.calls:
        content.append({"type": "tool_use", "id": generate_id("toolu"), "name": call.tool, "input": call.input})
    message = {
        "id": generate_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": content,
        "stop_reason": "tool_use" if reply.calls else "end_turn",
        "stop_sequence": None,
        "usage": msgspec.structs.asdict(reply.usage),
    }
    if request.body.get("stream"):
        return create_stream_response(_iter_stream_events(message))
    return create_json_response(message)


def _iter_stream_events(message: Json) -> Iterator[Json]:
    # As in the real API, `message_start` has a placeholder for the output token count.
    initial_usage = message["usage"] | {"output_tokens": 1}
    yield {"type": "message_start", "message": message | {"content": [], "stop_reason": None, "usage": initial_usage}}
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            empty_block = block | {"text": ""}
            delta = {"type": "text_delta", "text": block["text"]}
        else:
            empty_block = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": to_json(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": empty_block}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stop_delta = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": stop_delta, "usage": message["usage"]}
    yield {"type": "message_stop"}
