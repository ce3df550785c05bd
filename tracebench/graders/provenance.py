"""Traces where each fact first reached the model, which tells an ignored fact from one that was never delivered."""

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import compress
from operator import attrgetter
from sys import maxsize

from msgspec import Struct

from tracebench.graders.grade import Channel, FactSource, Provenance
from tracebench.graders.matching import SearchableText
from tracebench.graders.replay import Replay
from tracebench.graders.skills import list_invoked_skills, parse_listed_names
from tracebench.parsers.base import Parser, Source
from tracebench.parsers.phase import get_parser
from tracebench.suite.scenario import Fact
from tracebench.trajectory import Part, ToolCall, ToolKind, Trajectory

_SYSTEM_PROMPT = "system prompt"
# Their text is mostly the same in every run. Text with no known source is the client's own.
_SHARED_CHANNELS = ("instructions", "skill", "unknown")
_MAX_CACHED_LENGTH = 1 << 16

type _Query = tuple[tuple[str, ...], bool]
"""A fact's patterns, and whether they ignore spacing."""


class _Delivery(Struct, gc=False):
    """A text that reached the model, at index `order` of the conversation."""

    order: int
    channel: Channel
    origin: str
    text: str


def trace_provenance(run: Replay, expected_ids: Collection[str], forbidden_ids: Collection[str]) -> list[Provenance]:
    """Return the provenance of every expected fact, and of each forbidden fact in the answer.

    `expected_ids` and `forbidden_ids` identify the facts that the answer contains.
    """
    trajectory = run.continuation
    facts = [(fact, False) for fact in run.scenario.expected_facts]
    facts += [(fact, True) for fact in run.scenario.forbidden_facts if fact.id in forbidden_ids]
    if trajectory is None or run.answer is None or not facts:
        return []
    untruncated_texts = [injection.text for injection in trajectory.injections or () if injection.delivered is not None]
    untruncated_texts += trajectory.tapped_results
    sources = find_fact_sources(run, [fact for fact, _ in facts])
    results = []
    for (fact, is_forbidden), source in zip(facts, sources, strict=True):
        is_in_answer = is_forbidden or fact.id in expected_ids
        provenance = Provenance(
            fact=fact.id,
            found=is_in_answer,
            forbidden=is_forbidden,
            delivered=None,
            channel="unknown" if is_in_answer else None,
        )
        if source:
            provenance.delivered = True
            provenance.channel, provenance.origin = source
        else:
            provenance.truncated = any(_contains_fact(SearchableText(text), fact) for text in untruncated_texts)
            if trajectory.has_all_requests or _is_fully_observed(run, trajectory, fact, is_in_answer):
                provenance.delivered = False
        results.append(provenance)
    return results


def find_fact_sources(run: Replay, facts: list[Fact]) -> list[FactSource | None]:
    """Return where each of `facts` first reached the model, or None, and add the results to `run.fact_sources`."""
    keys = [repr(_get_query(fact)) for fact in facts]
    new_facts = {key: fact for key, fact in zip(keys, facts, strict=True) if key not in run.fact_sources}
    if new_facts and run.continuation:
        deliveries = _trace_first_deliveries(run, run.continuation, list(new_facts.values()))
        for (key, fact), delivery in zip(new_facts.items(), deliveries, strict=True):
            run.fact_sources[key] = (delivery.channel, _get_origin(run, delivery, fact)) if delivery else None
    return list(map(run.fact_sources.get, keys))


def _get_query(fact: Fact) -> _Query:
    return tuple(fact.match_any), fact.match != "substring"


def _trace_first_deliveries(run: Replay, trajectory: Trajectory, facts: list[Fact]) -> list[_Delivery | None]:
    if not trajectory.has_all_requests:
        return _find_first_deliveries(_iter_deliveries(run, trajectory), facts)
    # The requests decide whether a fact was delivered. The client's report has the more exact origin.
    sent = _find_first_deliveries(_iter_request_deliveries(run, trajectory), facts)
    sent_facts = list(compress(facts, sent))
    reported = iter(_find_first_deliveries(_iter_deliveries(run, trajectory), sent_facts) if sent_facts else ())
    return [delivery and _select_delivery(next(reported), delivery) for delivery in sent]


def _get_origin(run: Replay, delivery: _Delivery, fact: Fact) -> str:
    """Return the origin of `delivery`, narrowed to the file or skill with `fact` if the client joined several."""
    if delivery.channel == "instructions" and run.wiring:
        names = (file.name for file in run.wiring.instructions if _contains_fact(SearchableText(file.text), fact))
        return next(names, delivery.origin)
    if delivery.channel == "skill" and not delivery.origin:
        name = ""
        for line in delivery.text.splitlines():
            name = next(iter(parse_listed_names(line)), name)
            if _contains_fact(SearchableText(line), fact):
                return name
    return delivery.origin


def _is_fully_observed(run: Replay, trajectory: Trajectory, fact: Fact, is_in_answer: bool) -> bool:
    """Return whether, without recorded requests, every source that may have held `fact` was recorded.

    Instruction files, skills and the system prompt never are, so there must be no sign that one held it.
    """
    if not (trajectory.has_all_injections and trajectory.has_all_tool_calls):
        return False
    arm = run.arm
    if is_in_answer or arm.install or arm.args or arm.settings or arm.skills or arm.plugins or arm.instructions:
        return False
    files = (event.data for event in run.events if event.source == "transcript" and event.phase == "continuation")
    return not any(_contains_fact(SearchableText(data.decode(errors="replace")), fact) for data in files)


def _select_delivery(reported: _Delivery | None, sent: _Delivery) -> _Delivery:
    """Return the delivery to show for a fact that the client `reported` and that a request `sent`."""
    if reported is None:
        return sent
    is_earlier_file = sent.origin != _SYSTEM_PROMPT and sent.channel in ("instructions", "skill")
    return sent if is_earlier_file and reported.channel != "prompt" else reported


def _iter_request_deliveries(run: Replay, trajectory: Trajectory) -> Iterator[_Delivery]:
    """Yield the text of the recorded requests. Text with no known source comes last, as it may match by chance."""
    client = run.header.client
    parser = get_parser(client)
    calls = trajectory.model_calls or []
    tool_calls = {call.id: call for call in trajectory.tool_calls or ()}
    memory_paths = _list_memory_paths(run)
    # The result of a tool that the provider runs is in a response.
    provider_results = (
        part for call in calls if call.is_conversation for part in call.output if part.kind == "tool_result"
    )
    input_parts = [part for call in calls for part in call.new_parts]
    for order, part in enumerate([*input_parts, *provider_results]):
        is_shared = part.kind == "text" and len(part.text) <= _MAX_CACHED_LENGTH
        for channel, origin, text in _list_sources(client, part) if is_shared else parser.iter_sources(part):
            if channel != "hook":  # The injections have its exact extent.
                yield _Delivery(order, channel, origin.rpartition("/")[2], text)
        if part.kind == "tool_result":
            call = tool_calls.get(part.call_id)
            kind = call.kind if call else parser.tools.get(part.name, ("other", ""))[0]
            if _is_echo(parser, kind, part.text):
                continue  # Its only news is hook context, which is an injection.
            source = _get_source(call, memory_paths) if call else ("read", part.call_id)
            yield _Delivery(order, *source, part.text)
        elif part.kind == "tool_definition" and part.name.startswith("mcp_"):
            yield _Delivery(order, "mcp", part.name, part.text)
        elif part.kind in ("text", "other") and part.role == "system":
            yield _Delivery(maxsize, "instructions", _SYSTEM_PROMPT, part.text)
        elif part.kind in ("text", "other") and part.role == "user" and not _is_subagent_report(parser, part.text):
            yield _Delivery(maxsize, "unknown", "", part.text)
    for injection in trajectory.injections or ():  # These were found in the requests, possibly escaped or quoted.
        yield _Delivery(maxsize - 1, injection.channel, injection.origin, injection.delivered_text)


@lru_cache(maxsize=128)
def _list_sources(client: str, part: Part) -> list[Source]:
    """Return the sources that `client` marked in the text `part`. Most such parts are the same in every run."""
    return list(get_parser(client).iter_sources(part))


def _is_echo(parser: Parser, kind: ToolKind, result: str) -> bool:
    """Return whether `result` only repeats what the agent or a subagent wrote. A subagent's reads are other calls."""
    return kind in ("edit", "delegate") or (kind == "other" and _is_subagent_report(parser, result))


def _is_subagent_report(parser: Parser, text: str) -> bool:
    return bool(parser.subagent_report and parser.subagent_report.match(text))


def _list_memory_paths(run: Replay) -> tuple[str, ...]:
    return tuple(event.origin for event in run.records if event.kind == "memory")


def _find_first_deliveries(deliveries: Iterable[_Delivery], facts: list[Fact]) -> list[_Delivery | None]:
    """Return, for each of `facts`, the earliest of `deliveries` that contains it, or None."""
    first_deliveries: list[_Delivery | None] = [None] * len(facts)
    queries = tuple(map(_get_query, facts))
    for delivery in sorted(deliveries, key=attrgetter("order")):
        is_shared = delivery.channel in _SHARED_CHANNELS and len(delivery.text) <= _MAX_CACHED_LENGTH
        for index in (_find_in_shared_text if is_shared else _find_in_text)(delivery.text, queries):
            first_deliveries[index] = first_deliveries[index] or delivery
        if all(first_deliveries):
            break
    return first_deliveries


def _find_in_text(text: str, queries: tuple[_Query, ...]) -> list[int]:
    """Return the indices of the `queries` that `text` matches."""
    find_pattern = SearchableText(text).find_pattern
    return [
        index
        for index, (patterns, ignore_spacing) in enumerate(queries)
        if find_pattern(patterns, ignore_spacing=ignore_spacing) is not None
    ]


_find_in_shared_text = lru_cache(maxsize=128)(_find_in_text)


def _contains_fact(text: SearchableText, fact: Fact) -> bool:
    return text.find_pattern(fact.match_any, ignore_spacing=fact.match != "substring") is not None


def _iter_deliveries(run: Replay, trajectory: Trajectory) -> Iterator[_Delivery]:
    # Prompts come from the scenario, because the client's message also contains the context command's output.
    first_prompt, *later_prompts = run.scenario.get_prompts("continuation") or [""]
    yield _Delivery(-maxsize, "prompt", "", first_prompt)
    if later_prompts:
        orders = [message.order for message in trajectory.messages if message.role == "user" and not message.agent]
        for index, prompt in enumerate(later_prompts, 1):
            yield _Delivery(orders[index] if index < len(orders) else maxsize, "prompt", "", prompt)
    for injection in trajectory.injections or ():
        yield _Delivery(injection.order, injection.channel, injection.origin, injection.delivered_text)
    memory_paths = _list_memory_paths(run)
    parser = get_parser(run.header.client)
    for call in trajectory.tool_calls or ():
        if call.result and not _is_echo(parser, call.kind, call.result):
            yield _Delivery(call.order, *_get_source(call, memory_paths), call.result)


def _get_source(call: ToolCall, memory_paths: tuple[str, ...]) -> tuple[Channel, str]:
    """Return the channel and the origin of the result of `call`."""
    if call.kind == "mcp":
        return "mcp", call.id
    if skills := list_invoked_skills(call):
        return "skill", ", ".join(dict.fromkeys(skills))
    return "memory" if memory_paths and (call.target or "").endswith(memory_paths) else "read", call.id
