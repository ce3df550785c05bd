"""The OpenAI Responses protocol. A tool in a namespace is named `NAMESPACE.NAME`."""

import re
import time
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
from tracebench.suite.script import Call

PATH_PATTERN = r"/responses"
HAS_CACHE_WRITES = True

_MODEL_VERSION = re.compile(r"gpt-(\d+)(?:\.(\d+))?")
# The keys of an item that the model does not read.
_METADATA_KEYS = ("id", "status", "internal_chat_message_metadata_passthrough")


def decode_request(path: str, body: Json) -> Request:
    items = list_input_items(body)
    calls_by_id = {item["call_id"]: item for item in items if "call_id" in item and "name" in item}
    tool_results = [
        _decode_tool_result(calls_by_id.get(item["call_id"], {}), item) for item in items if "output" in item
    ]
    messages = [item for item in items if item.get("role") not in (None, "assistant") and "content" in item]
    texts = [get_content_text(message["content"]) for message in messages] + [result.text for result in tool_results]
    tools = body.get("tools") or ()
    system_prompt = body.get("instructions") or ""
    blocks = [*(create_prompt_block("tool", tool) for tool in tools), PromptBlock("system", system_prompt)]
    for item in items:
        if "role" in item and "content" in item:
            blocks += (create_prompt_block(item["role"], part) for part in list_parts(item["content"]))
        else:
            blocks.append(
                PromptBlock("item", to_json({key: item[key] for key in sorted(item.keys() - _METADATA_KEYS)}))
            )
    return Request(
        path=path,
        body=body,
        model=body["model"],
        text="\n".join(texts),
        system_prompt=system_prompt,
        tools={tool["name"]: tool.get("parameters") or {} for tool in tools if "name" in tool},
        tool_results=tool_results,
        blocks=blocks,
        cache_policy=get_cache_policy(body["model"]),
    )


def list_input_items(body: Json) -> list[Json]:
    items = body.get("input", [])
    return [{"role": "user", "content": items}] if isinstance(items, str) else list(items)


def get_cache_policy(model: str) -> CachePolicy:
    """Return OpenAI's policy for `model`. Since GPT-5.6, writes are billed and an entry lasts 30 minutes."""
    match = _MODEL_VERSION.search(model)
    bills_writes = match is not None and (int(match[1]), int(match[2] or 0)) >= (5, 6)
    return CachePolicy(
        min_tokens=1024, automatic_ttl_seconds=1800 if bills_writes else 300, reports_writes=bills_writes
    )


def _decode_tool_result(call_item: Json, output_item: Json) -> ToolResult:
    tool = call_item.get("name", "")
    if namespace := call_item.get("namespace"):
        tool = f"{namespace}.{tool}"
    return ToolResult(tool=tool, text=get_content_text(output_item["output"]), raw_input=call_item.get("input", ""))


def encode_reply(request: Request, reply: Reply) -> Response:
    usage = reply.usage
    prompt_tokens = usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens
    response = {
        "id": generate_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": "completed",
        "output": _create_output_items(request, reply),
        "usage": {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.cache_read_input_tokens,
                "cache_write_tokens": usage.cache_creation_input_tokens,
            },
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.output_tokens // 3},
            "total_tokens": prompt_tokens + usage.output_tokens,
        },
    }
    if not request.body.get("stream"):
        return create_json_response(response)
    events = _iter_stream_events(response)
    return create_stream_response(event | {"sequence_number": index} for index, event in enumerate(events))


def _create_output_items(request: Request, reply: Reply) -> list[Json]:
    if reply.text and any(item.get("type") == "compaction_trigger" for item in list_input_items(request.body)[-1:]):
        return [{"type": "compaction", "id": generate_id("cmp"), "encrypted_content": reply.text}]
    items = [_encode_call(call) for call in reply.calls]
    if reply.text:
        message = {
            "type": "message",
            "id": generate_id("msg"),
            "status": "completed",
            "role": "assistant",
            "phase": "commentary" if reply.calls else "final_answer",
            "content": [{"type": "output_text", "text": reply.text, "annotations": []}],
        }
        items.insert(0, message)
    return items


def _encode_call(call: Call) -> Json:
    namespace, _, name = call.tool.rpartition(".")
    item = {"call_id": generate_id("call"), "name": name, "status": "completed"}
    if namespace:
        item["namespace"] = namespace
    if isinstance(call.input, str):
        return {"type": "custom_tool_call", "id": generate_id("ctc"), "input": call.input, **item}
    return {"type": "function_call", "id": generate_id("fc"), "arguments": to_json(call.input), **item}


def _iter_stream_events(response: Json) -> Iterator[Json]:
    yield {"type": "response.created", "response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        if item["type"] == "message":
            yield {"type": "response.output_item.added", "output_index": index, "item": item | {"content": []}}
            (part,) = item["content"]
            position = {"item_id": item["id"], "output_index": index, "content_index": 0}
            yield {"type": "response.content_part.added", **position, "part": part | {"text": ""}}
            yield {"type": "response.output_text.delta", **position, "delta": part["text"]}
        else:
            yield {"type": "response.output_item.added", "output_index": index, "item": item}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": response}


class ResponseHistory:
    """The conversation up to the end of each response, for requests that send only their new items."""

    def __init__(self) -> None:
        self._items_by_response: dict[str | None, list[Json]] = {None: []}

    def expand_request(self, body: Json) -> bool:
        """Set the whole input in `body`. Return False if its `previous_response_id` is unknown."""
        earlier_items = self._items_by_response.get(body.get("previous_response_id"))
        if earlier_items is not None:
            body["input"] = earlier_items + list_input_items(body)
        return earlier_items is not None

    def add_response(self, body: Json, response: Response) -> None:
        """Store `response`, a successful reply to the expanded `body`."""
        events = response.events or [{"response": msgspec.json.decode(response.body)}]
        value: Json = next((event["response"] for event in reversed(events) if "response" in event), {})
        # The ChatGPT backend omits the items from its final event.
        items = [event["item"] for event in events if event.get("type") == "response.output_item.done"]
        self._items_by_response[value.get("id", "")] = body["input"] + (items or value.get("output") or [])
