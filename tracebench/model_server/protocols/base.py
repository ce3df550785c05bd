"""Protocol-independent requests and replies, and the interface of a protocol's module."""

from collections.abc import Iterable
from typing import Any, Protocol
lazy from uuid import uuid4

import msgspec
from msgspec import Struct

from tracebench import sse
from tracebench.model_server.prefix_cache import CachePolicy, PromptBlock
from tracebench.suite.script import Call, Usage

Json = dict[str, Any]


class ToolResult(Struct, kw_only=True):
    tool: str
    """The name of the called tool, in the form of `Call.tool`."""
    text: str
    is_error: bool = False
    raw_input: str = ""
    """The input of the call, if the tool takes free text instead of JSON arguments."""


class Request(Struct, kw_only=True):
    """A decoded request for a model reply."""

    path: str
    body: Json
    model: str
    text: str
    """The text of the conversation, without the model's messages."""
    system_prompt: str = ""
    tools: dict[str, Json] = {}
    """The input schema of each tool, by name."""
    tool_results: list[ToolResult] = []
    blocks: list[PromptBlock]
    """The prompt, in the order in which the provider caches it."""
    cache_policy: CachePolicy


class Reply(Struct, kw_only=True):
    text: str
    calls: list[Call]
    usage: Usage


class Response(Struct):
    """An HTTP response."""

    body: bytes
    content_type: str = "application/json"
    status: int = 200
    events: list[Json] = []
    """The events in `body`, if it is a stream."""


class ModelProtocol(Protocol):
    """The interface of each protocol's module."""

    PATH_PATTERN: str
    """Matches the end of the path of a request for a model reply."""
    HAS_CACHE_WRITES: bool
    """Whether the protocol's usage has a count of tokens written to the cache."""

    def decode_request(self, path: str, body: Json) -> Request:
        """Return the request. Raises LookupError, TypeError or AttributeError if `body` is malformed."""

    def encode_reply(self, request: Request, reply: Reply) -> Response:
        """Return `reply` in the format that `request` selects."""


def create_json_response(value: Json) -> Response:
    return Response(msgspec.json.encode(value))


def create_error_response(status: int, message: str, code: str | None = None) -> Response:
    """Return an error in a format that the clients of every provider accept, over HTTP and on a WebSocket."""
    error_type = "api_error" if status >= 500 else "invalid_request_error"
    event = {"type": "error", "error": {"type": error_type, "code": code or status, "message": message}}
    # On a WebSocket, `code` must be text.
    message_event = {"type": "error", "status": status, "error": {"type": error_type, "code": code, "message": message}}
    return Response(msgspec.json.encode(event), status=status, events=[message_event])


def create_stream_response(events: Iterable[Json]) -> Response:
    """Return `events` as server-sent events. The `type` key of each, if present, is also its event type."""
    events = list(events)
    frames = (sse.encode_event(msgspec.json.encode(event), event.get("type", "").encode()) for event in events)
    return Response(b"".join(frames), sse.MEDIA_TYPE, events=events)


def get_content_text(content: str | list[Json] | None) -> str:
    """Return the text of `content`, a message or tool result that is a string or a list of parts."""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content or () if "text" in part)


def list_parts(content: str | list[Json] | None) -> list[Json]:
    """Return `content` as a list of parts. A string is one text part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content or ())


def create_prompt_block(role: str, part: Json) -> PromptBlock:
    """Return the block for `part`: its text if it has one, else its JSON."""
    return PromptBlock(role, part["text"] if isinstance(part.get("text"), str) else to_json(part))


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def generate_id(prefix: str) -> str:
    return f"{prefix}_{uuid4().hex[:24]}"
