"""Selects the protocol of an exchange from its URL, and decodes its request and response."""

import re
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from urllib.parse import unquote

from msgspec import Struct
from msgspec.structs import replace

from tracebench.jsonl import as_string
from tracebench.log.request_deltas import Member
from tracebench.providers import anthropic, gemini, openai_chat, openai_responses
from tracebench.providers.base import Protocol, Response, ValueDecoder, decode_value, split_events
from tracebench.trajectory import Part

_PROTOCOLS = (anthropic.PROTOCOL, openai_responses.PROTOCOL, openai_chat.PROTOCOL, gemini.PROTOCOL)
_SHARED_KEYS = ("tools", "system", "instructions", "systemInstruction")
"""The request keys whose values repeat across runs, and so are decoded once per process."""
_MAX_SHARED_BYTES = 1 << 17
_TOKEN_COUNT_PATH = re.compile(r"count.?tokens|/input_tokens$|tokenize$|/api/show$", re.IGNORECASE)
_UNDECODED_MODEL_PATH = re.compile(r"(?:/converse(?:-stream)?|:embedContent|:batchEmbedContents|:predict)$")
_UNKNOWN_PROTOCOL = Protocol(path_pattern=_UNDECODED_MODEL_PATH, value_decoders={}, decode_events=lambda _: Response())


class Request(Struct, kw_only=True):
    model: str | None
    parts: list[Part]
    """The parameters, then the input in the order in which the model reads it."""
    referenced_bytes: int = 0


def _get_path(url: str) -> str:
    return unquote(url.partition("?")[0]).rstrip("/")


def find_protocol(url: str, *, names_model: bool = False) -> Protocol | None:
    """Return the protocol of a model request to `url`, or None for another endpoint, such as a token count.

    If the body `names_model`, an unknown endpoint counts as a model request whose content and usage are unknown.
    """
    path = _get_path(url)
    if _TOKEN_COUNT_PATH.search(path):
        return None
    matches = (protocol for protocol in (*_PROTOCOLS, _UNKNOWN_PROTOCOL) if protocol.path_pattern.search(path))
    return next(matches, _UNKNOWN_PROTOCOL if names_model else None)


def get_requested_model(protocol: Protocol, url: str, members: list[Member]) -> str | None:
    """Return the model that `url` or the body's `members` name."""
    match = protocol.path_pattern.search(_get_path(url))
    if match and (model := match.groupdict().get("model")):
        return model
    values = (value for member in members if member.key == "model" for value in member.values)
    return as_string(decode_value(next(values, b"")))


def decode_response(protocol: Protocol, body: bytes) -> Response:
    return protocol.decode_events(split_events(body))


@lru_cache(maxsize=256)
def _decode_shared_value(decode: ValueDecoder, data: bytes) -> tuple[Part, ...]:
    return tuple(decode(data))


class _PartCache(dict[bytes, list[Part]]):
    """Maps a JSON value of a request to its parts, and decodes it on first use."""

    def __init__(self, decode: ValueDecoder, tool_names: dict[str, str], *, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._decode = decode
        self._tool_names = tool_names

    def __missing__(self, value: bytes) -> list[Part]:
        parts = self[value] = []
        data = value.lstrip(b", \t\r\n")
        is_shared = self._is_shared and len(data) <= _MAX_SHARED_BYTES
        for part in _decode_shared_value(self._decode, data) if is_shared else self._decode(data):
            if part.kind == "tool_call":
                self._tool_names[part.call_id] = part.name
            elif part.kind == "tool_result" and not part.name:
                part = replace(part, name=self._tool_names.get(part.call_id, ""))
            parts.append(part)
        return parts


class ExchangeDecoder:
    """Decodes the exchanges of a phase in order. A value that requests repeat is decoded once, and shared."""

    def __init__(self) -> None:
        self._caches: dict[tuple[Protocol, str], _PartCache] = {}
        self._tool_names: dict[str, str] = {}
        self._histories: dict[str | None, list[Part]] = {}

    def decode_exchange(
        self, protocol: Protocol, url: str, members: list[Member], response_body: bytes
    ) -> tuple[Request, Response]:
        """Return the request to `url` whose body has `members`, with its whole input, and its response."""
        values_by_key = {member.key: member.values for member in members if member.values}
        parameters = {
            key: Part("system", "parameter", b"".join(values), name=key)
            for key, values in values_by_key.items()
            if key not in protocol.value_decoders
        }
        previous_id = None
        if parameter := parameters.get("previous_response_id"):
            previous_id = as_string(decode_value(parameter.data))
        parts = list(parameters.values())
        conversation: list[Part] = []
        for key, decode in protocol.value_decoders.items():
            if (cache := self._caches.get((protocol, key))) is None:
                cache = _PartCache(decode, self._tool_names, is_shared=key in _SHARED_KEYS)
                self._caches[protocol, key] = cache
            key_parts = chain.from_iterable(map(cache.__getitem__, values_by_key.get(key, ())))
            if key == "input":  # With `previous_response_id`, it has only the items after that response.
                conversation = [*self._histories.get(previous_id, ()), *key_parts]
                parts += conversation
            else:
                parts += key_parts
        response = decode_response(protocol, response_body)
        self._tool_names.update((part.call_id, part.name) for part in response.parts if part.kind == "tool_call")
        if response.id:
            self._histories[response.id] = conversation + response.parts
        model = get_requested_model(protocol, url, members)
        referenced_parts = self._histories.get(previous_id, ())
        referenced_bytes = sum(map(len, map(attrgetter("data"), referenced_parts)))
        return Request(model=model, parts=parts, referenced_bytes=referenced_bytes), response
