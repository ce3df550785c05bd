"""Compares a playback with its recording: the first request that differs, and what the add-on delivered in each."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher, unified_diff
from itertools import islice
from typing import NamedTuple

from tracebench.graders.canaries import redact_canaries
from tracebench.graders.grade import Divergence, Grade, Playback, PlaybackValues
from tracebench.graders.replay import Replay
from tracebench.graders.sources import SourceSplitter
from tracebench.log.events import PHASES, Phase
from tracebench.parsers.pairing import Item, ItemCache, RequestPairer, list_answered_calls
from tracebench.parsers.phase import get_parser
from tracebench.parsers.volatile import is_mcp_part
from tracebench.text import count_common_prefix
from tracebench.tokens import sum_if_known
from tracebench.trajectory import ModelCall, Part

_MAX_DIFF_LINES = 40
_MAX_DIFFED_LINES = 2000
_EXCERPT_LENGTH = 200
_EXCERPT_MARGIN = 60
_WORD = re.compile(r"\w+|\S")


class _Request(NamedTuple):
    """The request `call` of `run`, and the `parts` of it that the paired request lacks, with their text normalized."""

    run: Replay
    phase: Phase
    call: ModelCall
    items: ItemCache
    parts: dict[Part, Item]


def compare_playback(
    run: Replay, recording: Replay, grade: Grade, recorded_grade: Grade
) -> tuple[Divergence | None, Playback]:
    """Return where the playback `run` first differs from `recording`, and the values in the grades of both."""
    divergence, diff = next(_iter_divergences(run, recording), (None, ""))
    return divergence, Playback(
        recorded_run=recording.id,
        complete=run.seal is not None and run.seal.ending == "finished",
        same_patch=run.patch.text == recording.patch.text if run.patch and recording.patch else None,
        recorded=_extract_values(recorded_grade),
        current=_extract_values(grade),
        diff=diff,
    )


def _extract_values(grade: Grade) -> PlaybackValues:
    deliveries = [fact.delivered for fact in grade.provenance if not fact.forbidden]
    return PlaybackValues(
        delivered_facts=sum_if_known(deliveries) if deliveries else None,
        injected_context_bytes=sum_if_known(metrics.injected_context_bytes for metrics in grade.metrics.values()),
        hook_latency_ms=sum_if_known(metrics.hook_latency_ms for metrics in grade.metrics.values()),
    )


def _iter_divergences(run: Replay, recording: Replay) -> Iterator[tuple[Divergence, str]]:
    parser = get_parser(run.header.client)
    workspaces = (replay.wiring.workspace if replay.wiring else "" for replay in (recording, run))
    recorded_items, items = (ItemCache(parser, workspace) for workspace in workspaces)
    recorded_calls, calls = (
        [timed for timed in list_answered_calls(replay.events) if timed.call.has_input] for replay in (recording, run)
    )
    pairer = RequestPairer(parser, recorded_calls, recorded_items, items)
    for phase in PHASES:
        origins = [call.origin for call in _list_calls(run, phase)]
        for timed in calls:
            if timed.phase != phase:
                continue
            index = origins.index(timed.call.origin) if timed.call.origin in origins else len(origins)
            recorded_call = pairer.take_call(timed)
            if recorded_call is None:
                yield Divergence(phase, index, "unknown", "extra request"), "The recording has no such request."
                continue
            old_counts, new_counts = recorded_items.count_items(recorded_call), items.count_items(timed.call)
            old = _select_parts(_Request(recording, phase, recorded_call, recorded_items, {}), old_counts - new_counts)
            new = _select_parts(_Request(run, phase, timed.call, items, {}), new_counts - old_counts)
            if (old.parts or new.parts) and not _is_reordering(old, new):
                source, name, diff = _describe_difference(old, new)
                yield Divergence(phase, index, source, name), diff
        is_missing = any(timed.phase == phase for timed in pairer.list_remaining_calls())
        if is_missing and run.seal and run.seal.ending == "finished":
            yield Divergence(phase, len(origins), "unknown", "missing request"), "The recording has further requests."


def _list_calls(run: Replay, phase: Phase) -> list[ModelCall]:
    return (run.phases[phase].model_calls if phase in run.phases else None) or []


def _select_parts(request: _Request, surplus: Counter[Item]) -> _Request:
    """Return `request` with its parts that are in `surplus`. The model's own output is the same by construction."""
    parts = {part: item for part in request.call.parts if (item := request.items[part]) and item in surplus}
    return request._replace(parts={part: item for part, item in parts.items() if part.role != "assistant"})


def _is_reordering(old: _Request, new: _Request) -> bool:
    """Return whether the requests differ only in an order that the add-on does not control.

    Clients join the output of parallel hooks, list skills and return search results in any order.
    """
    if any(map(is_mcp_part, new.parts)) or _count_lines(old.parts.values()) != _count_lines(new.parts.values()):
        return False
    parser = get_parser(new.run.header.client)
    trajectory = new.run.phases.get(new.phase)
    texts = [injection.text for injection in (trajectory and trajectory.injections) or ()]
    texts += (source.text for part in new.parts for source in parser.iter_sources(part) if source.channel != "hook")
    old_text, new_text = ("\n".join(item.text for item in request.parts.values()) for request in (old, new))
    normalized_texts = (new.items.normalizer.normalize_text(text.strip()) for text in texts)
    return all(text in old_text for text in normalized_texts if text in new_text)


def _count_lines(items: Iterable[Item]) -> Counter[str]:
    """Return the multiset of the lines in `items`. A tool definition is one line, so its words are counted."""
    splits = (_WORD.findall(item.text) if item.kind == "tool_definition" else item.text.split("\n") for item in items)
    return Counter(line.strip() for lines in splits for line in lines if line.strip())


def _describe_difference(old: _Request, new: _Request) -> tuple[str, str, str]:
    """Return the source and the name of the first text that differs between the requests, and a diff."""
    old_sections, new_sections = _split_by_source(old), _split_by_source(new)
    changed_keys = [
        key
        for key in new_sections | old_sections
        if old_sections.get(key, "").split() != new_sections.get(key, "").split()
    ]
    # The client's own text changes with an add-on too, as in the label of a new hook, but is not the cause.
    key = min(changed_keys, key=lambda key: key[0] in ("client", "unknown"), default=None)
    if key is None:
        key = next((key for key in new_sections if old_sections.get(key) != new_sections[key]), ("unknown", ""))
    texts = (sections.get(key, "") for sections in (old_sections, new_sections))
    # The diff cuts lines, after which a canary could no longer be recognized.
    return *key, _format_diff(*(redact_canaries(text, new.run.scenario.canaries) for text in texts))


def _split_by_source(request: _Request) -> dict[tuple[str, str], str]:
    """Return the normalized text of the `parts` of `request`, by source and name."""
    segments_by_part = {}
    if trajectory := request.run.phases.get(request.phase):
        splitter = SourceSplitter(request.run, trajectory)
        for call in trajectory.model_calls or ():
            splitter.split_request(call)
            if call.origin == request.call.origin:
                segments_by_part = {part: content.segments for part in request.parts if (content := splitter[part])}
                break
    sections: dict[tuple[str, str], list[str]] = {}
    for part, item in request.parts.items():
        segments = segments_by_part.get(part, [])
        if len(segments) <= 1:
            key = (segments[0].source, segments[0].name) if segments else ("client", part.name)
            sections.setdefault(key, []).append(item.text)
            continue
        for segment in segments:
            text = request.items.normalizer.normalize_text(part.text[segment.start : segment.end])
            sections.setdefault((segment.source, segment.name), []).append(text)
    return {key: "\n".join(texts) for key, texts in sections.items()}


def _format_diff(old: str, new: str) -> str:
    """Return a bounded unified diff, in which a long line is cut to the surroundings of its first change."""
    old_lines, new_lines = old.splitlines(), new.splitlines()
    # `difflib` is quadratic, so it gets only a window that starts before the first change.
    start = max(count_common_prefix(old_lines, new_lines) - 1, 0)
    old_lines, new_lines = (lines[start : start + _MAX_DIFFED_LINES] for lines in (old_lines, new_lines))
    for tag, old_index, _, new_index, _ in SequenceMatcher(None, old_lines, new_lines).get_opcodes():
        if tag == "replace":
            offset = count_common_prefix(old_lines[old_index], new_lines[new_index]) - _EXCERPT_MARGIN
            if offset > _EXCERPT_MARGIN:
                old_lines[old_index], new_lines[new_index] = (
                    f"…{line[offset:]}" for line in (old_lines[old_index], new_lines[new_index])
                )
    lines = unified_diff(old_lines, new_lines, "recorded", "playback", n=1, lineterm="")
    return "\n".join(
        line if len(line) <= _EXCERPT_LENGTH else f"{line[:_EXCERPT_LENGTH]}…"
        for line in islice(lines, _MAX_DIFF_LINES)
    )
