"""The OpenAI Chat Completions protocol."""

import time

from tracebench import sse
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
from tracebench.model_server.protocols.openai_responses import get_cache_policy

PATH_PATTERN = r"/chat/completions"
HAS_CACHE_WRITES = True

_SYSTEM_ROLES = ("system", "developer")


def decode_request(path: str, body: Json) -> Request:
    tools = [tool["function"] for tool in body.get("tools") or () if "function" in tool]
    blocks = [create_prompt_block("tool", tool) for tool in tools]
    tool_names: dict[str, str] = {}
    system_texts = []
    texts = []
    tool_results = []
    for message in body["messages"]:
        role = message["role"]
        calls = message.get("tool_calls") or ()
        blocks += (create_prompt_block(role, part) for part in (*list_parts(message.get("content")), *calls))
        tool_names |= {call["id"]: call["function"]["name"] for call in calls}
        text = get_content_text(message.get("content"))
        if role != "assistant":
            texts.append(text)
        if role in _SYSTEM_ROLES:
            system_texts.append(text)
        elif role == "tool":
            tool_results.append(ToolResult(tool=tool_names.get(message["tool_call_id"], ""), text=text))
    return Request(
        path=path,
        body=body,
        model=body["model"],
        text="\n".join(texts),
        system_prompt="\n".join(system_texts),
        tools={tool["name"]: tool.get("parameters") or {} for tool in tools},
        tool_results=tool_results,
        blocks=blocks,
        cache_policy=get_cache_policy(body["model"]),
    )


def encode_reply(request: Request, reply: Reply) -> Response:
    message: Json = {"role": "assistant", "content": reply.text or None}
    if reply.calls:
        message["tool_calls"] = [
            {
                "index": index,
                "id": generate_id("call"),
                "type": "function",
                "function": {"name": call.tool, "arguments": to_json(call.input)},
            }
            for index, call in enumerate(reply.calls)
        ]
    finish_reason = "tool_calls" if reply.calls else "stop"
    usage = reply.usage
    prompt_tokens = usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens
    encoded_usage = {
        "prompt_tokens": prompt_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cache_read_input_tokens,
            "cache_write_tokens": usage.cache_creation_input_tokens,
        },
        "completion_tokens": usage.output_tokens,
        "completion_tokens_details": {"reasoning_tokens": usage.output_tokens // 3},
        "total_tokens": prompt_tokens + usage.output_tokens,
    }
    header = {"id": generate_id("chatcmpl"), "created": int(time.time()), "model": request.model}
    if not request.body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return create_json_response(header | {"object": "chat.completion", "choices": [choice], "usage": encoded_usage})
    header["object"] = "chat.completion.chunk"
    chunks = [
        header | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        header | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]},
    ]
    # As in the real API, a stream has no usage unless the request asks for it.
    if (request.body.get("stream_options") or {}).get("include_usage"):
        chunks.append(header | {"choices": [], "usage": encoded_usage})
    response = create_stream_response(chunks)
    response.body += sse.encode_event(b"[DONE]")
    return response
