"""Splits the parts of model requests by source, from the client's marks and the texts that the run recorded."""

import json
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import msgspec

from tracebench.graders.calls import RESULT_WRAPPERS
from tracebench.graders.canaries import redact_canaries
from tracebench.graders.replay import Replay
from tracebench.parsers.mcp import normalize_mcp_name
from tracebench.parsers.phase import get_parser
from tracebench.parsers.spans import InputSource, Span
from tracebench.tokens import BYTES_PER_TOKEN
from tracebench.trajectory import ModelCall, Part, Trajectory

_SCRIPTED_OVERHEAD_TOKENS = 8
_MAX_NAME_LENGTH = 100
_ANCHOR_LENGTH = 16
# A part's JSON is at most this much longer than its text, unless it has an image or encrypted reasoning.
_MAX_ENVELOPE_BYTES = 1024
# Providers scale an image down to about 1,500 tokens, whatever its size in bytes.
_MAX_OPAQUE_WEIGHT = 1500 * BYTES_PER_TOKEN
# The id, tool name and delimiters of a call or result.
_TOOL_MESSAGE_WEIGHT = 20 * BYTES_PER_TOKEN
# Anthropic's API neither counts nor caches this system block, which changes with every request.
_BILLING_PREFIX = "x-anthropic-billing-header"
_CACHE_CONTROL = re.compile(rb',"cache_control":\{[^{}]*\}')
_SCRIPT_TOOL = re.compile(r"\btools\.(\w+)\(")
_SKILL_FILE = re.compile(r"/([^/\s]+)/SKILL\.md")
_WHITESPACE = re.compile(r"\s*")
_SOURCE_BY_CALLER: dict[str, InputSource] = {"hook": "hook", "server": "mcp_result"}

SourceKey = tuple[InputSource, str]


class Segment(NamedTuple):
    """A range of `Part.text` with one source. What has no text, such as an image, has an empty range."""

    source: InputSource
    name: str
    start: int
    end: int
    bytes: int
    """Its size in the request, with JSON escapes."""
    weight: int
    """The size to which its tokens are taken to be proportional."""


class Content(msgspec.Struct, eq=False):
    """What the model reads of a part. Parts that differ only in ids and cache breakpoints share one."""

    part: Part
    segments: list[Segment]
    """In order. They cover `part.text`, but not the JSON around it."""
    is_deferred: bool = False
    """A deferred tool definition is not in the cached prefix at its position in the request."""


class _RecordedText(NamedTuple):
    time: int
    source: InputSource
    name: str
    text: str


class SourceSplitter(dict[Part, Content | None]):
    """Maps each part of the requests of `trajectory`, a phase of `run`, to its content, or to None if it has none.

    Call `split_request` for the requests in order. Each distinct content is split once.
    """

    def __init__(self, run: Replay, trajectory: Trajectory) -> None:
        self._iter_marked_spans = get_parser(run.header.client).iter_spans
        self._canaries = run.scenario.canaries
        self._skills = set(run.wiring.skills if run.wiring else ())
        self._has_unrecorded_hooks = bool(trajectory.unwatched_hooks)
        self._servers = {normalize_mcp_name(server.name): server for server in trajectory.servers}
        self._find_server = cache(self._match_server)
        self._contents: dict[tuple[object, ...], Content] = {}
        self._arguments_by_call_id: dict[str, str] = {}
        self._start_times = [0, 0]
        self._prompts = list(_iter_prompts(trajectory))
        self._timed_texts = sorted([*_iter_hook_texts(trajectory), *_iter_relayed_outputs(trajectory)])
        self._hook_texts: dict[str, dict[str, str]] = defaultdict(dict)
        for recorded in self._timed_texts:
            if recorded.source == "hook":
                self._hook_texts[recorded.text[:_ANCHOR_LENGTH]].setdefault(recorded.text, recorded.name)
        self._has_hooks = self._has_unrecorded_hooks or bool(self._hook_texts)
        self._max_weights = _get_echo_weights(trajectory) if run.header.tier == "rehearsal" else {}

    def split_request(self, call: ModelCall) -> list[Content]:
        """Return the contents of the request `call`, in the order in which the model reads them."""
        self._call = call
        contents = list(filter(None, map(self.__getitem__, call.parts)))
        if call.thread == "main" and call.is_accepted:
            self._start_times.append(call.start or 0)
        return contents

    def __missing__(self, part: Part) -> Content | None:
        content = None
        if part.kind == "tool_call":
            self._arguments_by_call_id[part.call_id] = part.text
        if part.kind != "parameter" and not part.text.startswith(_BILLING_PREFIX):
            identity: object = part.text
            if part.kind in ("tool_definition", "other") or _count_opaque_bytes(part, _measure_escaped(part.text)):
                identity = _CACHE_CONTROL.sub(b"", part.data)
            key = part.role, part.kind, part.name, identity, self._call.thread == "addon"
            if (content := self._contents.get(key)) is None:
                is_deferred = part.kind == "tool_definition" and b'"defer_loading":true' in part.data
                content = self._contents[key] = Content(part, self._split_part(part), is_deferred)
        self[part] = content
        return content

    def _split_part(self, part: Part) -> list[Segment]:
        text = part.text
        default = self._get_default_source(part)
        if part.kind == "tool_definition":
            size = len(_CACHE_CONTROL.sub(b"", part.data))
            return [Segment(*default, 0, len(text), size, size)]
        spans: Iterable[Span] = ()
        if part.role != "assistant" and self._call.thread != "addon":
            spans = self._iter_spans(part)
        measure = _select_measure(part)
        segments = []
        for source, name, start, end in _resolve_overlaps(spans, Span(*default, 0, len(text))):
            content = text[start:end]
            if source == "unknown" and content.isspace():
                source = "client"
            weight = _measure_raw(content)
            if source == "model_output":
                weight = min(weight, self._max_weights.get(content, weight))
            segments.append(
                Segment(source, self._format_name(source, name, part), start, end, measure(content), weight)
            )
        size = _count_opaque_bytes(part, sum(segment.bytes for segment in segments))
        weight = size if part.role == "assistant" else min(size, _MAX_OPAQUE_WEIGHT)
        if part.kind in ("tool_call", "tool_result"):
            weight += _TOOL_MESSAGE_WEIGHT
        if weight:
            segments.append(Segment(default[0], self._format_name(*default, part), len(text), len(text), size, weight))
        return segments

    def _get_default_source(self, part: Part) -> SourceKey:
        """Return the source of the text in `part` that has no span."""
        if self._call.thread == "addon":
            return _SOURCE_BY_CALLER.get(self._call.caller, "context"), "own model requests"
        if part.role == "assistant":
            return "model_output", ""
        if part.kind == "tool_definition":
            server = self._find_server(part.name)
            return ("mcp_definition", server) if server else ("client", "tool definitions")
        if part.kind == "tool_result":
            return self._get_result_source(part)
        if part.label == "compaction":
            return "model_output", ""
        return ("client" if part.role == "system" or self._call.thread == "side" else "unknown"), ""

    def _get_result_source(self, part: Part) -> SourceKey:
        arguments = self._arguments_by_call_id.get(part.call_id, "")
        tool = part.name
        if tool == "exec" and len(script_tools := set(_SCRIPT_TOOL.findall(arguments))) == 1:
            (tool,) = script_tools  # In code mode, a script calls the tools.
        if server := self._find_server(tool):
            return "mcp_result", server
        if (match := _SKILL_FILE.search(arguments) if "/SKILL.md" in arguments else None) and match[1] in self._skills:
            return "skill", match[1]
        return "tool_result", tool

    def _match_server(self, tool_name: str) -> str | None:
        """Return the MCP server of the tool or namespace `tool_name`, or None for a built-in tool."""
        name = normalize_mcp_name(tool_name)
        unprefixed_name = name.removeprefix("mcp_").lstrip("_")
        for prefix in sorted(self._servers, key=len, reverse=True):
            if f"{unprefixed_name}_".startswith(f"{prefix}_"):
                server = self._servers[prefix]
                tool = unprefixed_name[len(prefix) + 1 :]
                is_listed = tool in map(normalize_mcp_name, server.tools) if server.tools else bool(tool)
                if name.startswith("mcp_") or is_listed:
                    return server.name
        return re.split(r"__|\.", tool_name)[1] if tool_name.startswith("mcp__") else None

    def _format_name(self, source: InputSource, name: str, part: Part) -> str:
        if source == "client":
            if part.kind == "tool_result":
                return RESULT_WRAPPERS
            return "system prompt" if part.role == "system" else "messages"
        if source in ("instructions", "memory"):
            name = name.rpartition("/")[2]  # The directory can differ between runs.
        elif source == "hook":
            name = name.partition(":")[0]
        elif source == "mcp_definition" and (server := self._servers.get(normalize_mcp_name(name))):
            name = server.name
        return redact_canaries(name, self._canaries)[:_MAX_NAME_LENGTH]

    def _iter_spans(self, part: Part) -> Iterator[Span]:
        """Yield the spans of `part`. Where they overlap, the earlier one applies."""
        is_user_text = part.kind == "text" and part.role == "user"
        if is_user_text:
            # A prompt can quote a client's marks, and a hook can quote the prompt.
            yield from _find_prompt_at_end(part.text, self._prompts)
        for span in self._iter_marked_spans(part):
            if span.source != "hook":
                yield span
            elif self._has_hooks or part.kind == "text":
                yield from self._split_hook_span(part.text, span)
        if part.kind == "text":
            # Only recent texts can be new in this request, so the search does not grow with the conversation.
            get_time = attrgetter("time")
            first = bisect_left(self._timed_texts, self._start_times[-2], key=get_time)
            last = bisect_right(self._timed_texts, self._call.end or 0, key=get_time)
            candidates = self._timed_texts[first:last] + (self._prompts if is_user_text else [])
            for recorded in sorted(candidates, key=lambda recorded: -len(recorded.text)):
                yield from _find_recorded_text(part.text, recorded)
            if part.text.lstrip().startswith("<") and part.text.rstrip().endswith(">"):
                yield Span("client", "", 0, len(part.text))  # Every client wraps its own messages in a tag.

    def _split_hook_span(self, text: str, span: Span) -> Iterator[Span]:
        """Yield a span for each recorded hook output that `span` starts with. Its own end may be only a guess."""
        offset = span.start
        while match := self._match_hook_text(text, offset):
            hook_text, event = match
            yield Span("hook", span.name or event, offset, offset + len(hook_text))
            offset = _WHITESPACE.match(text, offset + len(hook_text)).end()  # type: ignore[union-attr]
            if offset >= span.end:
                return
        if offset == span.start or self._has_unrecorded_hooks:
            yield span._replace(start=offset)

    def _match_hook_text(self, text: str, offset: int) -> tuple[str, str] | None:
        """Return the longest recorded hook output at `offset` in `text`, and its event."""
        for length in range(_ANCHOR_LENGTH, 0, -1):
            events = self._hook_texts.get(text[offset : offset + length], {})
            if matches := [candidate for candidate in events if text.startswith(candidate, offset)]:
                longest = max(matches, key=len)
                return longest, events[longest]
        return None


def _iter_prompts(trajectory: Trajectory) -> Iterator[_RecordedText]:
    contexts = dict.fromkeys(item.text for item in trajectory.injections or () if item.channel == "context")
    prompts = dict.fromkeys(item.text for item in trajectory.messages if item.role == "user" and not item.agent)
    for prompt in prompts:
        # The recorded prompt starts with the output of the context command.
        context = max((text for text in contexts if prompt.startswith(f"{text}\n")), key=len, default="")
        if text := prompt.removeprefix(context).strip():
            yield _RecordedText(0, "prompt", "", text)
    yield from (_RecordedText(0, "context", "", text) for text in contexts)


def _iter_hook_texts(trajectory: Trajectory) -> Iterator[_RecordedText]:
    events = {hook.origin: hook.event for hook in trajectory.hooks or ()}
    for injection in trajectory.injections or ():
        if injection.channel == "hook" and (text := injection.text.strip()):
            event = events.get(injection.origin, injection.origin)
            for form in {text, text.replace("<", "&lt;").replace(">", "&gt;")}:
                yield _RecordedText(injection.time or 0, "hook", event, form)


def _iter_relayed_outputs(trajectory: Trajectory) -> Iterator[_RecordedText]:
    """Yield the model's output that returns as user text: summaries, and the prompts and answers of subagents."""
    texts: list[tuple[int | None, object]] = []
    for call in trajectory.model_calls or ():
        if call.thread in ("side", "subagent"):
            texts += ((call.end, part.text) for part in call.output if part.kind == "text")
    for tool_call in trajectory.tool_calls or ():
        if tool_call.kind == "delegate" and type(tool_call.input) is dict:
            texts += ((tool_call.start, value) for value in tool_call.input.values())
    for time, text in texts:
        if type(text) is str and text.strip():
            yield _RecordedText(time or 0, "model_output", "", text.strip())


def _get_echo_weights(trajectory: Trajectory) -> dict[str, int]:
    """Return the size that the scripted model counted for each reply. Its echo of the context counts as short."""
    return {
        part.text: max(call.tokens.output_tokens - _SCRIPTED_OVERHEAD_TOKENS, 1) * BYTES_PER_TOKEN
        for call in trajectory.model_calls or ()
        for part in call.output
        if part.kind == "text" and call.tokens.output_tokens
    }


def _find_prompt_at_end(text: str, prompts: list[_RecordedText]) -> Iterator[Span]:
    """Yield the spans of the prompt that ends `text` on lines of its own, and of the context before it."""
    for source in ("prompt", "context"):
        text = text.rstrip()
        matches = [item.text for item in prompts if item.source == source and text.endswith(item.text)]
        start = len(text) - max(map(len, matches), default=0)
        if not matches or text[start - 1 : start] not in ("", "\n"):
            return
        yield Span(source, "", start, len(text))
        text = text[:start]


def _find_recorded_text(text: str, recorded: _RecordedText) -> Iterator[Span]:
    """Yield each occurrence of `recorded` in `text`. A short one must fill a line, as it can occur by chance."""
    end = 0
    while (start := text.find(recorded.text, end)) >= 0:
        end = start + len(recorded.text)
        if end - start >= _ANCHOR_LENGTH or not (text[start - 1 : start] + text[end : end + 1]).strip("\n"):
            yield Span(recorded.source, recorded.name, start, end)


def _resolve_overlaps(spans: Iterable[Span], default: Span) -> list[Span]:
    """Return disjoint spans that cover `default`, in order. Each offset goes to the first of `spans` that has it."""
    is_assigned = bytearray(default.end)
    resolved = []
    for span in (*spans, default):
        end = span.start
        while (start := is_assigned.find(0, end, span.end)) >= 0:
            if (end := is_assigned.find(1, start, span.end)) < 0:
                end = span.end
            is_assigned[start:end] = b"\1" * (end - start)
            resolved.append(Span(span.source, span.name, start, end))
    return sorted(resolved, key=attrgetter("start"))


def _select_measure(part: Part) -> Callable[[str], int]:
    """Return the function that gives the size in `part.data` of a range of `part.text`."""
    text = part.text
    if text.startswith(("{", "[")) and (text.encode() in part.data or _measure_escaped(text) > len(part.data)):
        return _measure_raw  # The request has it as a JSON value, not as a string.
    if part.data.isascii() and not text.isascii():
        return lambda content: len(json.dumps(content)) - 2
    return _measure_escaped


def _measure_raw(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


def _measure_escaped(text: str) -> int:
    return len(msgspec.json.encode(text)) - 2


def _count_opaque_bytes(part: Part, text_bytes: int) -> int:
    """Return the size of what `part` has besides `text_bytes` of text, or 0 if that is only a JSON envelope."""
    size = len(part.data) - text_bytes
    if size <= _MAX_ENVELOPE_BYTES or part.kind == "text":
        return 0
    return len(_CACHE_CONTROL.sub(b"", part.data)) - text_bytes
