"""The generateContent protocol of the Gemini API."""

from tracebench.model_server.prefix_cache import CachePolicy
from tracebench.model_server.protocols.base import (
    Json,
    Reply,
    Request,
    Response,
    ToolResult,
    create_json_response,
    create_prompt_block,
    create_stream_response,
    get_content_text,
)

PATH_PATTERN = r"/models/[^:]+:(generateContent|streamGenerateContent)"
HAS_CACHE_WRITES = False

# Google documents no lifetime for its implicit cache.
_ASSUMED_TTL_SECONDS = 300


def decode_request(path: str, body: Json) -> Request:
    model = path.rpartition("/")[2].partition(":")[0]
    parts = [
        ("assistant" if content.get("role") == "model" else "user", part)
        for content in body["contents"]
        for part in content["parts"]
    ]
    user_parts = [part for role, part in parts if role == "user"]
    function_responses = [part["functionResponse"] for part in user_parts if "functionResponse" in part]
    tool_results = [
        ToolResult(tool=response["name"], text=_get_result_text(response["response"]))
        for response in function_responses
    ]
    system_parts = body.get("systemInstruction", {}).get("parts", [])
    tools = [tool for group in body.get("tools", ()) for tool in group.get("functionDeclarations", ())]
    prompt_parts = [*(("system", part) for part in system_parts), *(("tool", tool) for tool in tools), *parts]
    return Request(
        path=path,
        body=body,
        model=model,
        text="\n".join([get_content_text(user_parts), *(result.text for result in tool_results)]),
        system_prompt=get_content_text(system_parts),
        tools={tool["name"]: tool.get("parametersJsonSchema") or tool.get("parameters", {}) for tool in tools},
        tool_results=tool_results,
        blocks=[create_prompt_block(role, part) for role, part in prompt_parts],
        cache_policy=CachePolicy(
            min_tokens=2048 if "-2.5-" in model else 4096,
            automatic_ttl_seconds=_ASSUMED_TTL_SECONDS,
            reports_writes=False,
        ),
    )


def _get_result_text(response: Json) -> str:
    """Return the text of a function's `response`. Gemini CLI uses the key `output`, and the AI SDK `content`."""
    return str(response.get("output", response.get("content", "")))


def encode_reply(request: Request, reply: Reply) -> Response:
    parts: list[Json] = [{"text": reply.text}] if reply.text else []
    parts += [{"functionCall": {"name": call.tool, "args": call.input}} for call in reply.calls]
    usage = reply.usage
    prompt_tokens = usage.input_tokens + usage.cache_read_input_tokens
    reasoning_tokens = usage.output_tokens // 3
    chunk = {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "modelVersion": request.model,
        "usageMetadata": {
            "promptTokenCount": prompt_tokens,
            "cachedContentTokenCount": usage.cache_read_input_tokens,
            "candidatesTokenCount": usage.output_tokens - reasoning_tokens,
            "thoughtsTokenCount": reasoning_tokens,
            "totalTokenCount": prompt_tokens + usage.output_tokens,
        },
    }
    if request.path.endswith(":streamGenerateContent"):
        return create_stream_response([chunk])
    return create_json_response(chunk)
