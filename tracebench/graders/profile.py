"""The profile of a phase: the bytes and estimated tokens of each request by source, and its cache breaks."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate, takewhile

import msgspec
from msgspec import Struct

from tracebench.graders.cache_breaks import CacheBreak, Prompt, count_input_tokens, find_cache_break
from tracebench.graders.replay import Replay
from tracebench.graders.sources import Content, SourceKey, SourceSplitter
from tracebench.log.events import Phase
from tracebench.log.price import Price
from tracebench.trajectory import ModelCall

FRAMING: SourceKey = ("client", "framing")
"""The JSON syntax, ids and parameters of a request, which have no tokens."""

# Outside this range, the growth of the usage is not due to the new content alone: a provider may drop old reasoning.
_MIN_BYTES_PER_TOKEN = 0.5
_MAX_BYTES_PER_TOKEN = 16


class RequestProfile(Struct, kw_only=True):
    index: int
    """The index of `call` in `Trajectory.model_calls`."""
    call: ModelCall
    contents: list[Content]
    """The input in the order in which the model reads it."""
    bytes: dict[SourceKey, int]
    """They sum to `call.request_bytes` plus `call.referenced_bytes`."""
    tokens: dict[SourceKey, int] | None
    """Estimates that sum to the provider's input usage. None if that is unknown."""
    weights: dict[SourceKey, int]
    previous_index: int | None = None
    """The index of the last accepted request of the same conversation."""
    cache_break: CacheBreak | None = None


def profile_requests(run: Replay, phase: Phase) -> list[RequestProfile]:
    """Return the profile of each recorded request in `phase` of `run`."""
    trajectory = run.phases.get(phase)
    if trajectory is None or not trajectory.model_calls:
        return []
    splitter = SourceSplitter(run, trajectory)
    prices = {event.origin: event.data for event in run.events if event.kind == "price" and event.phase == phase}
    profiles: list[RequestProfile] = []
    last_profiles: dict[Hashable, RequestProfile] = {}
    for index, call in enumerate(trajectory.model_calls):
        contents = splitter.split_request(call)
        conversation = _identify_conversation(call, contents)
        previous = last_profiles.get(conversation)
        profile = _profile_request(index, call, contents, previous)
        if previous and call.is_conversation and call.is_accepted:
            side_calls = [item.call for item in profiles[previous.index + 1 :] if item.call.thread == "side"]
            price = msgspec.json.decode(prices[call.origin], type=Price) if call.origin in prices else None
            prompts = Prompt(previous.call, previous.contents), Prompt(call, contents)
            profile.cache_break = find_cache_break(*prompts, side_calls, price)
        if call.is_accepted and profile.tokens:
            last_profiles[conversation] = profile
        profiles.append(profile)
    return profiles


def _identify_conversation(call: ModelCall, contents: list[Content]) -> Hashable:
    if call.thread == "main" or call.agent:
        return call.thread, call.agent
    return call.thread, *takewhile(lambda content: content.part.role != "assistant", contents)


def _profile_request(
    index: int, call: ModelCall, contents: list[Content], previous: RequestProfile | None
) -> RequestProfile:
    """Return the profile of `call`. If it extends `previous`, only its new `contents` are counted."""
    base = previous if previous and contents[: len(previous.contents)] == previous.contents else None
    sizes = Counter(base.bytes if base else ())
    new_weights: Counter[SourceKey] = Counter()
    for content in contents[len(base.contents) if base else 0 :]:
        for segment in content.segments:
            sizes[segment.source, segment.name] += segment.bytes
            new_weights[segment.source, segment.name] += segment.weight
    weights = _add_counts(base.weights if base else {}, new_weights.items())
    remainder_key: SourceKey = FRAMING if contents else ("unknown", "")
    sizes[remainder_key] += call.request_bytes + call.referenced_bytes - sizes.total()

    tokens = None
    if (total := count_input_tokens(call)) is not None:
        known_tokens = (base and base.tokens) or {}
        growth = total - sum(known_tokens.values())
        if known_tokens and _MIN_BYTES_PER_TOKEN * growth <= new_weights.total() <= _MAX_BYTES_PER_TOKEN * growth:
            tokens = _add_counts(known_tokens, _apportion_tokens(growth, new_weights).items() if growth else ())
        else:
            tokens = _apportion_tokens(total, weights)
    previous_index = previous.index if previous else None
    return RequestProfile(
        index=index,
        call=call,
        contents=contents,
        bytes=sizes,
        tokens=tokens,
        weights=weights,
        previous_index=previous_index,
    )


def _add_counts(counts: Mapping[SourceKey, int], addends: Iterable[tuple[SourceKey, int]]) -> dict[SourceKey, int]:
    result = dict(counts)
    for key, count in addends:
        result[key] = result.get(key, 0) + count
    return result


def _apportion_tokens(total: int, weights: Mapping[SourceKey, int]) -> dict[SourceKey, int]:
    """Return integers that are proportional to `weights` and sum to `total`."""
    if not (total_weight := sum(weights.values())):
        return {("unknown", ""): total} if total else {}
    bounds = [0, *(round(total * weight / total_weight) for weight in accumulate(weights.values()))]
    return {key: bounds[index + 1] - bounds[index] for index, key in enumerate(weights)}
