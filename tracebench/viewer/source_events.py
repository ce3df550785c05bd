"""Maps a span to the log events that it was parsed from, and to its related spans."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec import Struct, json

from tracebench.jsonl import Unvalidated, decode_json, limit_depth
from tracebench.log.events import Event
from tracebench.log.processes import Process
from tracebench.report.timeline import Span, Timeline
from tracebench.sse import strip_data_field
from tracebench.trajectory import HookCall, Injection, McpCall, Message, ModelCall, ToolCall

# Characters that no client's JSON encoder escapes.
_UNESCAPED_TEXT = re.compile(r"[A-Za-z0-9 .,:_*-]+")
_encode_sorted = json.Encoder(order="sorted").encode


class SourceEvent(NamedTuple):
    event_index: int
    event: Event
    data: bytes
    """The data of `event`, or one line of it for a session file."""
    role: str = ""
    """For a JSON-RPC message, "request" or "reply"."""


class _RpcEnvelope(Struct):
    id: Unvalidated = None
    method: Unvalidated = None


class _ToolHookInput(Struct):
    tool_name: str
    tool_input: Unvalidated = None


def find_source_events(timeline: Timeline, span: Span) -> list[SourceEvent]:
    """Return the events of `timeline` that `span` was parsed from."""
    sources = [
        SourceEvent(index, event, event.data)
        for index, event in enumerate(timeline.run.events)
        if event.phase == span.phase
    ]
    match span.subject:
        case McpCall() as call:
            return _find_rpc_exchange(timeline, span, call, sources)
        case HookCall(origin=origin):
            return _filter_by_origin(sources, origin) or _find_client_lines(sources, f'"{origin}"', ())
        case ModelCall(origin=origin):
            # The `request` event is a delta, and the Requests tab shows its content.
            return [source for source in _filter_by_origin(sources, origin) if source.event.kind != "request"]
        case Process(start_event=start_event):
            return _filter_by_origin(sources, start_event.origin)
        case Injection(origin=origin, text=text):
            process_events = _filter_by_origin(sources, origin)
            outputs = [source for source in process_events if source.event.kind not in ("start", "stdin", "exit")]
            return outputs or _find_client_lines(sources, _get_search_anchor(text), ())
        case ToolCall() as call:
            lines = _find_call_events(sources, call)
            return lines[:1] if span.kind == "wait" else lines
        case Message(text=text, time=time):
            if span.kind == "prompt":
                prompts = (source for source in sources if source.event.kind == "prompt")
                simultaneous = (source for source in prompts if source.event.time == (time or 0))
                if matches := [source for source in simultaneous if source.data.decode(errors="replace") == text]:
                    return matches
            return _find_client_lines(sources, _get_search_anchor(text), (time,))


def _filter_by_origin(sources: list[SourceEvent], origin: str) -> list[SourceEvent]:
    return [source for source in sources if source.event.origin == origin] if origin else []


def _get_search_anchor(text: str) -> str:
    """Return the longest substring near the start of `text` that appears verbatim in its JSON encoding."""
    return max(_UNESCAPED_TEXT.findall(text[:200]), key=len, default="")


def _list_stdout_lines(sources: list[SourceEvent]) -> list[SourceEvent]:
    return [source for source in sources if source.event.source == "client" and source.event.kind == "stdout"]


def _find_call_events(sources: list[SourceEvent], call: ToolCall) -> list[SourceEvent]:
    """Return the client's lines that report `call`, or else the model response that made it."""
    if call.line_indices:
        stdout_lines = _list_stdout_lines(sources)
        return [stdout_lines[index] for index in call.line_indices]
    quoted_id = f'"{call.id}"'
    responses = (source for source in sources if source.event.kind == "response")
    return (
        _find_client_lines(sources, quoted_id, (call.start, call.end))
        or [source for source in responses if quoted_id.encode(errors="replace") in source.data]
        # A parser generates the id of a call that has none.
        or _find_client_lines(sources, _get_search_anchor(call.summary) or call.name, ())
    )


def _find_client_lines(sources: list[SourceEvent], text: str, times: Sequence[int | None]) -> list[SourceEvent]:
    """Return the stdout or transcript lines in `sources` that contain `text`.

    Lines logged at one of `times` are preferred, and are the fallback if no line contains `text`.
    """
    needle = text.encode(errors="replace")
    stdout_lines = _list_stdout_lines(sources)
    lines_at_times = [source for source in stdout_lines if source.event.time in times]
    files = (source for source in sources if source.event.source == "transcript" and needle in source.data)
    return (
        [source for source in lines_at_times if needle in source.data]
        or [source for source in stdout_lines if needle in source.data]
        or [source._replace(data=line) for source in files for line in source.data.split(b"\n") if needle in line]
        or lines_at_times
    )


def _find_rpc_exchange(timeline: Timeline, span: Span, call: McpCall, sources: list[SourceEvent]) -> list[SourceEvent]:
    """Return the request and reply of `call`. Requests that share a timestamp are matched by order and id."""
    sent, received = [], []
    for source in _filter_by_origin(sources, call.origin):
        if source.event.kind == "stdin" and source.event.time == span.start:
            sent.append(source._replace(role="request"))
        elif source.event.kind == "stdout" and source.event.time == span.end:
            received.append(source._replace(role="reply"))
    calls = (other.subject for other in timeline.spans if isinstance(other.subject, McpCall))
    earlier_calls = takewhile(lambda other: other is not call, calls)
    request_index = sum((other.origin, other.start) == (call.origin, call.start) for other in earlier_calls)
    requests = [source for source in sent if (envelope := _decode_envelope(source)).id is not None and envelope.method]
    if request_index >= len(requests):  # A JSON-RPC batch, or a multi-line body.
        return sent + received
    request = requests[request_index]
    expected_envelope = _RpcEnvelope(_decode_envelope(request).id)
    replies = [source for source in received if _decode_envelope(source) == expected_envelope]
    return [request, *(replies or received)]


def _decode_envelope(source: SourceEvent) -> _RpcEnvelope:
    return decode_json(strip_data_field(source.data), _RpcEnvelope) or _RpcEnvelope()


def find_related_spans(timeline: Timeline, span: Span) -> list[Span]:
    """Return the parent and children of `span`.

    A tool call is the parent of its hooks and MCP calls, and a hook or command of its injections. A wait links to the
    output that ends it, but is not listed as its child.
    """
    related_spans = []
    for parent, child in _iter_span_links([other for other in timeline.spans if other.phase == span.phase]):
        if span is child:
            related_spans.append(parent)
        elif span is parent and child.kind != "wait":
            related_spans.append(child)
    return related_spans


def _iter_span_links(spans: list[Span]) -> Iterator[tuple[Span, Span]]:
    """Yield each (parent, child) pair among the `spans` of one phase."""
    calls_by_id: dict[str | None, Span] = {}
    calls_by_input: dict[bytes, list[Span]] = {}
    injectors_by_origin: dict[str, Span] = {}
    outputs_by_subject = {id(span.subject): span for span in spans if span.kind in ("reply", "tool")}
    for span in spans:
        match span.subject:
            case HookCall(origin=origin) | Process(start_event=Event(origin=origin)):
                injectors_by_origin[origin] = span
            case ToolCall() as call if span.kind == "tool":
                calls_by_id[call.id] = span
                calls_by_input.setdefault(_encode_sorted((call.name, call.input)), []).append(span)
    for span in spans:
        match span.subject:
            case subject if span.kind == "wait":
                yield outputs_by_subject[id(subject)], span
            case HookCall(tool_call_id=call_id) | McpCall(tool_call_id=call_id) if call_id in calls_by_id:
                yield calls_by_id[call_id], span
            case HookCall(tool_call_id=None, input=text) if hook_input := decode_json(text, _ToolHookInput):
                # Some clients pass no call id to hooks: use the nearest call with the same tool name and input.
                key = _encode_sorted((hook_input.tool_name, limit_depth(hook_input.tool_input)))
                if candidates := calls_by_input.get(key):
                    yield _find_nearest_span(candidates, span.start or 0), span
            case Injection(origin=origin) if origin in injectors_by_origin:
                yield injectors_by_origin[origin], span


def _find_nearest_span(spans: list[Span], time: int) -> Span:
    """Return the span whose interval is closest to `time`. `spans` must be sorted by start."""
    index = bisect_right(spans, time, key=lambda span: span.start or 0)
    neighbors = spans[max(index - 1, 0) : index + 1]
    return min(neighbors, key=lambda span: max((span.start or 0) - time, time - (span.end or time), 0))
