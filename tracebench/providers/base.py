"""The interface of a protocol's decoder, and the decoding that the protocols share. No input makes a decoder raise."""

import re
from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from msgspec import Raw, Struct, json

from tracebench.jsonl import DECODE_ERRORS, Unvalidated, as_string, decode_json, get_nested, to_json_text
from tracebench.sse import EventStreamReader
from tracebench.tokens import NOT_APPLICABLE, UNKNOWN_TOKENS, create_tokens, subtract_counts
from tracebench.trajectory import Part, PartRole, Tokens

MAX_BODY_BYTES = 128 << 20
"""A longer body is not decoded, so its content and usage are unknown."""

JsonObject = dict[str, Unvalidated]
ValueDecoder = Callable[[bytes], Iterable[Part]]

# Bedrock wraps each event in a binary frame, whose JSON payload holds the event in base64.
_BEDROCK_PAYLOAD = re.compile(rb'"bytes": ?"([A-Za-z0-9+/=]+)"')
_DATA_LINE = re.compile(rb"^data:(?! ?\[DONE\])(.*)", re.MULTILINE)
_decode_objects = json.Decoder(JsonObject).decode_lines
_ROLES: dict[str, PartRole] = {
    "system": "system",
    "developer": "system",
    "assistant": "assistant",
    "model": "assistant",
}


class Response(Struct, kw_only=True):
    """A decoded response, or as much of one as arrived."""

    id: str | None = None
    model: str | None = None
    parts: list[Part] = []
    tokens: Tokens = UNKNOWN_TOKENS
    is_complete: bool = False
    """Whether the protocol's final event arrived. If not, the output count is unknown."""
    long_cache_write_tokens: int = 0
    """The cache writes with a lifetime of one hour, which have their own price."""
    web_search_count: int = 0
    price_context: dict[str, str] = {}
    """The properties that select a price variant, such as `service_tier`."""
    has_several_models: bool = False
    """Whether `tokens` includes those of a second model, so that one price does not apply."""


class Protocol(Struct, frozen=True, kw_only=True, eq=False):
    path_pattern: re.Pattern[str]
    """Matches the end of the URL path of a model request. Its group `model`, if any, is the requested model."""
    value_decoders: Mapping[str, ValueDecoder]
    """The decoder for each request key that holds input, in the order in which the model reads them.

    It receives the key's JSON value, or each element of an array.
    """
    decode_events: Callable[[list[JsonObject]], Response]
    """Decodes the events of a stream, or the one object of a response that is not streamed."""


def split_events(body: bytes) -> list[JsonObject]:
    """Return the JSON objects in `body`: one document, JSON lines, server-sent events or a Bedrock event stream."""
    if len(body) > MAX_BODY_BYTES:
        return []
    payloads: Iterable[bytes]
    if body.startswith(b"\0"):
        payloads = _iter_bedrock_payloads(body)
    elif body.lstrip().startswith((b"{", b"[")):
        with suppress(*DECODE_ERRORS):  # A WebSocket's messages are JSON lines.
            return list(filter(None, _decode_objects(body)))
        if document := decode_json(body, JsonObject):
            return [document]
        payloads = split_array(body) or body.split(b"\n")
    else:
        # A stream has an event per token, so decode them in one call unless one is damaged.
        with suppress(*DECODE_ERRORS):
            if events := _decode_objects(b"\n".join(_DATA_LINE.findall(body))):
                return events
        payloads = (event.data for event in EventStreamReader().feed_chunk(body + b"\n\n"))
    return [event for payload in payloads if (event := decode_json(payload, JsonObject))]


def _iter_bedrock_payloads(body: bytes) -> Iterator[bytes]:
    for payload in _BEDROCK_PAYLOAD.findall(body):
        with suppress(ValueError):
            yield b64decode(payload)


def split_object(data: bytes) -> dict[str, bytes]:
    """Return the undecoded members of the JSON object `data`, or {} if it is not an object."""
    return {key: bytes(value) for key, value in (decode_json(data, dict[str, Raw]) or {}).items()}


def split_array(data: bytes) -> list[bytes]:
    """Return the undecoded elements of the JSON array `data`, or [] if it is not an array."""
    return list(map(bytes, decode_json(data, list[Raw]) or ()))


def split_content(data: bytes) -> list[bytes]:
    """Return the undecoded blocks of `data`, a message's content, which is an array of blocks or a single one."""
    if data.startswith(b"["):
        return split_array(data)
    return [] if data in (b"", b"null") else [data]


def decode_value(data: bytes) -> Unvalidated:
    return decode_json(data, Unvalidated)


def get_string(value: Unvalidated, *keys: str) -> str:
    """Return the string at the key path `keys` in `value`, or "" if there is none."""
    return as_string(get_nested(value, *keys)) or ""


def decode_role(message: Mapping[str, bytes]) -> PartRole:
    return _ROLES.get(decode_json(message.get("role", b""), str) or "", "user")


def decode_text_block(role: PartRole, data: bytes, label: str = "") -> Part:
    """Return the part for `data`: a JSON string, a block with a `text`, or a block with no text, such as an image."""
    block = decode_value(data)
    text = as_string(block) if type(block) is str else as_string(get_nested(block, "text"))
    return Part(role, "other" if text is None else "text", data, text or "", label=label)


def decode_system_text(data: bytes) -> list[Part]:
    return [decode_text_block("system", data)]


def decode_tool_definition(data: bytes) -> list[Part]:
    tool = decode_value(data)
    name = get_string(tool, "name") or get_string(tool, "function", "name") or get_string(tool, "type")
    return [Part("system", "tool_definition", data, to_json_text(tool), name)]


def convert_openai_usage(prompt: Unvalidated, details: Unvalidated, output: Unvalidated) -> Tokens:
    """Return the tokens of an OpenAI usage, whose `prompt` count includes the cached tokens in `details`."""
    cache_read = get_nested(details, "cached_tokens") or 0
    if (cache_write := get_nested(details, "cache_write_tokens")) is None:
        cache_write = NOT_APPLICABLE
    return create_tokens(subtract_counts(prompt, cache_read, cache_write), cache_write, cache_read, output)
