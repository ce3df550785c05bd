"""The Requests tab: the input of each model request by source, and the content or the diff of one request."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, get_args

from tracebench.graders.grade import Provenance
from tracebench.graders.matching import find
from tracebench.graders.profile import RequestProfile, profile_requests
from tracebench.graders.replay import Replay
from tracebench.graders.sources import Content
from tracebench.log.events import Phase
from tracebench.log.request_deltas import is_request_event
from tracebench.parsers.spans import InputSource
from tracebench.report.html.charts import Axis, Segment
from tracebench.report.timeline import Timeline
from tracebench.trajectory import Part
from tracebench.viewer.formatting import format_event_data
from tracebench.viewer.request_diff import PartText

SOURCES: tuple[InputSource, ...] = get_args(InputSource)


class Request(NamedTuple):
    run_id: str
    phase: Phase
    profile: RequestProfile
    event_index: int

    @property
    def key(self) -> str:
        """The key of its span in the timeline."""
        return f"{self.phase}-request-{self.profile.index}"

    @property
    def title(self) -> str:
        return f"{self.phase.capitalize()} {self.profile.index + 1}"

    @property
    def input_tokens(self) -> int | None:
        return None if self.profile.tokens is None else sum(self.profile.tokens.values())


class Share(NamedTuple):
    """The input of a request from one file, skill, server, hook event or tool."""

    name: str
    byte_count: int
    token_count: int
    """0 if the request's usage is unknown."""


def list_requests(run: Replay) -> list[Request]:
    event_indices = {event.origin: index for index, event in enumerate(run.events) if is_request_event(event)}
    return [
        Request(run.id, phase, profile, event_indices[profile.call.origin])
        for phase in run.phases
        for profile in profile_requests(run, phase)
    ]


def group_by_source(request: Request) -> dict[InputSource, list[Share]]:
    """Return the shares of each source that `request` has, in the order of `SOURCES` and then largest first."""
    tokens = request.profile.tokens or {}
    shares_by_source: dict[InputSource, list[Share]] = {source: [] for source in SOURCES}
    for (source, name), byte_count in Counter(dict.fromkeys(tokens, 0) | request.profile.bytes).most_common():
        if byte_count or tokens.get((source, name)):
            shares_by_source[source].append(Share(name, byte_count, tokens.get((source, name), 0)))
    return {source: shares for source, shares in shares_by_source.items() if shares}


def stack_sources(request: Request, axis: Axis) -> list[Segment]:
    """Return the estimated tokens of each source of `request`, as consecutive segments on `axis`."""
    segments = []
    position = 0.0
    for source, shares in group_by_source(request).items():
        if token_count := sum(share.token_count for share in shares):
            segments.append(Segment(source, token_count, position, axis.get_position(token_count)))
            position += segments[-1].width
    return segments


def find_default_request(requests: Sequence[Request]) -> Request | None:
    """Return the first request of the last phase's main conversation, or else the first of `requests`."""
    candidates = (item for item in requests if item.phase == requests[-1].phase and item.profile.call.thread == "main")
    return next(candidates, next(iter(requests), None))


def find_previous_request(requests: Sequence[Request], request: Request) -> Request | None:
    """Return the predecessor of `request` in its conversation, or else the last earlier request of its thread."""
    if request.profile.previous_index is not None:
        return [other for other in requests if other.phase == request.phase][request.profile.previous_index]
    earlier = list(takewhile(lambda other: other is not request, requests))
    return next(
        (other for other in reversed(earlier) if other.profile.call.thread == request.profile.call.thread), None
    )


def find_counterpart(requests: Sequence[Request], request: Request, others: Sequence[Request]) -> Request | None:
    """Return the one of `others` with the phase, thread and ordinal that `request` has in `requests`, or the last."""
    thread = _get_thread(request)
    ordinal = [other.key for other in requests if _get_thread(other) == thread].index(request.key)
    candidates = [other for other in others if _get_thread(other) == thread]
    return candidates[min(ordinal, len(candidates) - 1)] if candidates else None


def _get_thread(request: Request) -> tuple[Phase, str]:
    return request.phase, request.profile.call.thread


def list_fact_patterns(run: Replay, fact_id: str | None) -> list[str]:
    facts = (*run.scenario.expected_facts, *run.scenario.forbidden_facts)
    return [pattern for fact in facts if fact.id == fact_id for pattern in fact.match_any]


def find_fact_request(run: Replay, provenance: Provenance) -> str | None:
    """Return the key of the first request of the continuation that has the fact of `provenance`, or None."""
    if not (provenance.delivered and run.continuation):
        return None
    calls = run.continuation.model_calls or []
    patterns = list_fact_patterns(run, provenance.fact)
    for index, call in enumerate(calls):
        if any(part.role != "assistant" and find(part.text, patterns) for part in call.new_parts):
            return f"continuation-request-{index}"
    return None


def format_part_title(part: Part) -> str:
    if part.kind == "text":
        return f"{part.role.capitalize()} text"
    return f"{part.kind.replace('_', ' ').capitalize()} {part.name or part.label}".rstrip()


def format_part_text(part: Part) -> str:
    """Return the text of `part`, with JSON indented. A part without text, such as an image, is shown as its JSON."""
    if part.kind in ("tool_definition", "tool_call"):
        return format_event_data(part.text.encode(errors="backslashreplace"))
    return part.text or format_event_data(part.data)


def list_content_sources(content: Content) -> list[tuple[InputSource, str]]:
    """Return the distinct sources and names of `content`. The client is listed only if it is the only source."""
    keys = list(dict.fromkeys((segment.source, segment.name) for segment in content.segments))
    return [key for key in keys if key[0] != "client"] or keys[:1]


def list_part_texts(request: Request, timeline: Timeline) -> list[PartText]:
    """Return the input of `request` and then its parameters, with the canaries of `timeline` redacted."""
    parts = [content.part for content in request.profile.contents]
    parts += (part for part in request.profile.call.parts if part.kind == "parameter")
    return [PartText(format_part_title(part), timeline.redact_text(format_part_text(part))) for part in parts]
