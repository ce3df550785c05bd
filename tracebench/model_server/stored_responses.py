"""Turns a stored response body into a response for a playback, with the recording's paths and ids replaced."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tracebench import sse
from tracebench.model_server.protocols.base import Json, Response, create_json_response, create_stream_response
from tracebench.parsers.volatile import create_replacer
from tracebench.providers.base import split_events

_END_MARK = b"[DONE]"


def create_stored_response(body: bytes, replacements: Mapping[str, str], *, streams: bool) -> Response:
    """Return the successful response `body`, as a stream if `streams`, with `replacements` applied to its values."""
    events = split_events(body)
    if replacements:
        _join_fragments(events)
        events = _replace_values(events, "", replacements, create_replacer(replacements))
    is_document = len(events) == 1 and body.lstrip().startswith(b"{")
    if is_document and not streams:
        return create_json_response(events[0])
    response = create_stream_response(events)
    if body.rstrip().endswith(_END_MARK):
        response.body += sse.encode_event(_END_MARK)
    return response


def _join_fragments(events: list[Json]) -> None:
    """Move all deltas of each streamed value into its first, since a path can be split between two."""
    groups: dict[object, list[tuple[Json, str]]] = {}
    for event in events:
        for identity, parent, key in _iter_fragments(event):
            if isinstance(parent.get(key), str):
                groups.setdefault((repr(identity), key), []).append((parent, key))
    for fragments in groups.values():
        text = "".join(parent[key] for parent, key in fragments)
        for parent, key in fragments:
            parent[key], text = text, ""


def _iter_fragments(event: Json) -> Iterator[tuple[object, Json, str]]:
    """Yield the identity of each value that `event` may continue, with the object and the key of its fragment."""
    match event:
        case {"type": "content_block_delta", "delta": dict(delta)}:
            yield from ((event.get("index"), delta, key) for key in ("text", "partial_json"))
        case {"type": event_type, "delta": str()}:
            indexes = (event.get(key) for key in ("item_id", "output_index", "content_index", "summary_index"))
            yield (event_type, *indexes), event, "delta"
        case {"choices": [{"delta": dict(delta)}, *_]}:
            yield None, delta, "content"
            for call in delta.get("tool_calls") or ():
                yield call.get("index"), call.get("function") or {}, "arguments"


def _replace_values(value: Any, key: str, replacements: Mapping[str, str], replace_text: Callable[[str], str]) -> Any:
    match value:
        case str() if "encrypted" not in key and "signature" not in key.lower():
            return replace_text(value)
        case int() if key in ("pid", "session_id") and replacements.get(str(value), "").isdigit():
            return int(replacements[str(value)])
        case list():
            return [_replace_values(item, key, replacements, replace_text) for item in value]
        case dict():
            return {name: _replace_values(item, name, replacements, replace_text) for name, item in value.items()}
    return value
