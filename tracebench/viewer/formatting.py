"""Prepares recorded data for the templates: headline metrics, fact highlights, patch lines and search hits."""

import re
from collections.abc import Iterator
from contextlib import suppress
from operator import itemgetter
from typing import NamedTuple

import msgspec

from tracebench.compare.metrics import HEADLINE_METRICS, METRICS, Metric, get_continuation_metrics
from tracebench.compare.series import expects_facts
from tracebench.graders.checks import format_excerpt
from tracebench.graders.grade import Grade
from tracebench.graders.matching import SearchableText, find_span
from tracebench.jsonl import DECODE_ERRORS
from tracebench.report.timeline import Timeline
from tracebench.suite.scenario import Fact, Scenario

_RUN_METRICS = [METRICS[name] for name in (*HEADLINE_METRICS, "injected_context_bytes") if name != "pass_rate"]
_SETUP_METRICS = [METRICS[name] for name in ("setup_total_tokens", "setup_duration_ms", "setup_cost_usd")]
_MAX_TEXT_LENGTH = 20_000
_FACT_CONTEXT_LENGTH = 400
_LINE_CLASSES = {"+": "added", "-": "removed", "@": "plain"}


class TextFragment(NamedTuple):
    text: str
    fact: Fact | None = None
    forbidden: bool = False
    omitted_count: int = 0
    """The number of characters that were omitted after `text`."""


class PatchLine(NamedTuple):
    path: str
    css_class: str
    text: str

    @property
    def is_change(self) -> bool:
        return self.css_class in ("added", "removed")


class SearchHit(NamedTuple):
    location: str
    excerpt: str
    query: dict[str, str]
    """The query parameters that open the hit on the run page."""


def list_headline_metrics(grade: Grade, *, include_setup: bool = False) -> list[tuple[Metric, float | None]]:
    """Return the headline metrics of the continuation of `grade` with their values, then those of its setup if any."""
    continuation = get_continuation_metrics(grade)
    metrics = _RUN_METRICS + _SETUP_METRICS if include_setup and "setup" in grade.metrics else _RUN_METRICS
    return [(metric, metric.read(grade, continuation)) for metric in metrics]


def has_metric(grade: Grade, metric: Metric) -> bool:
    """Return whether `metric` applies to `grade`. Without expected facts, recall is undefined and not unknown."""
    return metric.name != "recall" or expects_facts(grade)


def split_on_facts(text: str, scenario: Scenario) -> list[TextFragment]:
    """Split `text` at the matches of the facts of `scenario`. An overlap belongs to the match that starts first."""
    searchable = SearchableText(text)
    matches = []
    for forbidden, facts in ((True, scenario.forbidden_facts), (False, scenario.expected_facts)):
        for fact in facts:
            if (pattern := searchable.find_pattern(fact.match_any, ignore_spacing=not forbidden)) and (
                bounds := find_span(text, pattern)
            ):
                matches.append((*bounds, fact, forbidden))
    fragments = []
    offset = 0
    for start, end, fact, forbidden in sorted(matches, key=itemgetter(0)):
        if end > offset:
            fragments.append(TextFragment(text[offset:start]))
            fragments.append(TextFragment(text[max(start, offset) : end], fact, forbidden))
            offset = end
    return [*fragments, TextFragment(text[offset:])]


def excerpt_with_facts(text: str, scenario: Scenario) -> list[TextFragment]:
    """Return `split_on_facts` of `text`. Past `_MAX_TEXT_LENGTH`, only the facts and their context remain."""
    fragments = split_on_facts(text, scenario)
    excerpt = []
    offset = 0
    for index, fragment in enumerate(fragments):
        length = len(fragment.text)
        head_length = max(_MAX_TEXT_LENGTH - offset, _FACT_CONTEXT_LENGTH)
        tail_length = _FACT_CONTEXT_LENGTH if index + 1 < len(fragments) else 0
        offset += length
        if fragment.fact or length <= head_length + tail_length:
            excerpt.append(fragment)
        else:
            excerpt.append(TextFragment(fragment.text[:head_length], omitted_count=length - head_length - tail_length))
            excerpt.append(TextFragment(fragment.text[length - tail_length :]))
    return excerpt


def iter_patch_lines(timeline: Timeline) -> Iterator[PatchLine]:
    """Yield the lines of the run's patch, with canaries redacted."""
    if timeline.run.patch is None:
        return
    for change in timeline.run.patch.changes:
        path = timeline.redact_text(change.path)
        in_hunks = False
        for line in timeline.redact_text(change.text).removesuffix("\n").split("\n"):
            in_hunks |= line.startswith("@@")
            yield PatchLine(path, _LINE_CLASSES.get(line[:1], "") if in_hunks else "plain", line)


def format_json_value(value: object) -> str:
    """Return `value` as indented JSON, or unchanged if it is a string."""
    return value if isinstance(value, str) else format_event_data(msgspec.json.encode(value))


def format_event_data(data: bytes) -> str:
    """Decode `data`. If it is JSON, indent it without changing its values."""
    with suppress(*DECODE_ERRORS):
        data = msgspec.json.format(data)
    return data.decode(errors="backslashreplace")


def search_run(timeline: Timeline, search_text: str) -> SearchHit | None:
    """Return the first match of `search_text` in the run, ignoring case and the amount of whitespace, or None."""
    pattern = re.compile(r"\s+".join(map(re.escape, search_text.split())), re.IGNORECASE)
    for location, raw_text, query in _iter_searchable_texts(timeline):
        text = timeline.redact_text(raw_text)
        if match := pattern.search(text):
            return SearchHit(location, format_excerpt(text, *match.span()), query)
    return None


def _iter_searchable_texts(timeline: Timeline) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Yield (location, text, query parameters) for the answer, spans, patch and validators of the run."""
    run = timeline.run
    yield "Answer", run.answer or "", {"tab": "answer"}
    for span in timeline.spans:
        yield from ((span.name, text, {"step": span.key}) for text in span.list_searchable_texts() if text)
    if run.patch:
        for change in run.patch.changes:
            yield "Patch", f"{change.path}\n{change.text}", {"tab": "patch"}
    for process in run.get_commands("validator"):
        output = process.get_text("stdout") + process.get_text("stderr")
        yield f"Validator {process.start.name}", output, {"tab": "validators"}
