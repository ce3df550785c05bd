"""Parses the recorded model traffic, and takes a trajectory's usage, cost, models and missing tool calls from it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, filterfalse

from msgspec.structs import replace

from tracebench.jsonl import Unvalidated, decode_json
from tracebench.log.events import Event
from tracebench.log.price import Price
from tracebench.log.records import InstrumentedServer, RequestStart, ResponseEnd, find_last_record
from tracebench.log.request_deltas import DeltaDecoder, Member
from tracebench.parsers.base import Parser, ParserInput, create_tool_call
from tracebench.parsers.mcp import normalize_mcp_name
from tracebench.providers.exchange import ExchangeDecoder, find_protocol
from tracebench.providers.prices import compute_cost
from tracebench.tokens import UNKNOWN_TOKENS, ZERO_TOKENS, sum_if_known, sum_tokens
from tracebench.trajectory import ModelCall, Part, Thread, Tokens, ToolCall, Trajectory

_THREAD_BY_CALLER: dict[str, Thread] = {"client": "main", "tool": "side", "unknown": "unknown"}


def parse_model_calls(events: Iterable[Event]) -> list[ModelCall]:
    """Return the model requests in `events` that left the proxy, in order. All of the client's have thread `main`."""
    exchanges: dict[str, dict[str, Event]] = defaultdict(dict)
    members_by_origin: dict[str, list[Member]] = {}
    deltas = DeltaDecoder()
    for event in events:
        if event.source == "model":
            exchanges[event.origin][event.kind] = event
            if event.kind == "request":
                members_by_origin[event.origin] = deltas.decode_event(event)
    decoder = ExchangeDecoder()
    calls = (_parse_exchange(decoder, exchanges[origin], members) for origin, members in members_by_origin.items())
    return sorted(filter(None, calls), key=lambda call: call.start or 0)


def _parse_exchange(decoder: ExchangeDecoder, events: dict[str, Event], members: list[Member]) -> ModelCall | None:
    start = find_last_record(events.values(), RequestStart)
    end = find_last_record(events.values(), ResponseEnd) or ResponseEnd()
    if start is None or not end.forwarded:
        return None
    protocol = find_protocol(start.url, names_model=any(member.key == "model" for member in members))
    if protocol is None:
        return None
    response_body = events["response"].data if "response" in events else b""
    request, response = decoder.decode_exchange(protocol, start.url, members, response_body)
    if end.status is not None and end.status >= 300:
        response.tokens = ZERO_TOKENS
    is_prewarm = any(member.key == "generate" and member.values == [b"false"] for member in members)
    if is_prewarm and not response.tokens.total:
        return None  # It only sends input ahead, which the next request has through `previous_response_id`.
    call = ModelCall(
        origin=events["request"].origin,
        thread=_THREAD_BY_CALLER.get(start.caller, "addon"),
        caller=start.caller,
        headers=start.headers,
        requested_model=request.model,
        model=end.headers.get("openai-model") or end.headers.get("x-openai-model") or response.model or request.model,
        status=end.status,
        start=events["request.start"].time,
        first_byte_ms=end.first_byte_ms,
        duration_ms=end.duration_ms,
        tokens=response.tokens,
        cost_usd=compute_cost(find_last_record(events.values(), Price), response),
        request_bytes=sum(len(member.prefix) + sum(map(len, member.values)) for member in members),
        referenced_bytes=request.referenced_bytes,
        is_decoded=bool(request.parts),
        response_id=response.id,
        output=response.parts,
    )
    call.parts = request.parts
    return call


def add_model_calls(trajectory: Trajectory, parser: Parser, phase: ParserInput, events: list[Event]) -> None:
    """Update `trajectory`, which holds the client's report of `phase`, from the traffic in `events`."""
    stream = phase.stream
    calls = parse_model_calls(events)
    client_calls = [call for call in calls if call.caller == "client"]
    if not client_calls:
        client_calls = _find_client_calls([call for call in calls if call.caller != "tool"], parser, trajectory, stream)
    elif unknown_calls := [call for call in calls if call.thread == "unknown"]:
        client_calls += _find_client_calls(unknown_calls, parser, trajectory, stream)
    if not any(call.has_input for call in client_calls):
        # The client bypassed the proxy or uses an unknown protocol, so only its own report covers its requests.
        _add_to_client_report(trajectory, [call for call in calls if call.thread != "main"])
        return
    _assign_threads(client_calls, parser, trajectory)
    _set_new_parts(calls)
    trajectory.model_calls = calls
    _set_usage(trajectory, calls)
    answered_calls = [call for call in calls if call.thread == "main" and call.is_accepted]
    trajectory.answering_models = list(dict.fromkeys(call.model for call in answered_calls if call.model))
    trajectory.model = trajectory.model or next(iter(trajectory.answering_models), None)
    if trajectory.tool_calls is None or parser.has_provider_call_ids:
        new_calls = _add_tool_calls(trajectory, parser, calls)
        _classify_mcp_calls(new_calls, phase.instrumentation.servers if phase.instrumentation else [])


def _find_client_calls(
    calls: list[ModelCall], parser: Parser, trajectory: Trajectory, stream: list[Event]
) -> list[ModelCall]:
    """Return the `calls` that the client made through another process, such as an add-on's own proxy.

    These are the calls whose response the client reported, and those with the same session id or tools.
    """
    output = b"".join(event.data for event in stream)
    replies = "\n".join(message.text for message in trajectory.messages if message.role == "assistant")
    call_ids = {call.id for call in trajectory.tool_calls or ()}

    def get_session_key(call: ModelCall) -> str | Part | None:
        return call.headers.get(parser.session_header) or call.find_part("tool_definition")

    def has_reported_content(call: ModelCall) -> bool:
        if any(part.call_id in call_ids for part in call.output):
            return True
        texts = [part.text.strip() for part in call.output if part.kind == "text" and part.text.strip()]
        return bool(texts) and all(text in replies for text in texts)

    # Content can be equal by chance, so it decides only if the client prints no response ids.
    reported_origins = {call.origin for call in calls if call.response_id and call.response_id.encode() in output}
    reported_origins = reported_origins or {call.origin for call in calls if has_reported_content(call)}
    keys = {get_session_key(call) for call in calls if call.origin in reported_origins} - {None}
    return [call for call in calls if call.origin in reported_origins or get_session_key(call) in keys]


def _assign_threads(calls: list[ModelCall], parser: Parser, trajectory: Trajectory) -> None:
    for call in calls:
        call.thread, call.agent = parser.get_thread(call)
    if trajectory.answer and all(call.thread != "main" for call in calls):
        # An agent without tools sends requests that look like side requests.
        for call in calls:
            if call.thread == "side" and any(part.text and part.text in trajectory.answer for part in call.output):
                call.thread = "main"


def sum_call_tokens(calls: Iterable[ModelCall]) -> Tokens:
    return sum_provider_tokens(call.tokens for call in calls)


def sum_provider_tokens(usages: Iterable[Tokens]) -> Tokens:
    """Return the sum of `usages`. If only some providers count cache writes, the others have none."""
    addends = [usage for usage in usages if usage.total != 0]
    if any(usage.cache_creation_input_tokens is not None for usage in addends):
        addends = [
            replace(usage, cache_creation_input_tokens=0)
            if usage.cache_creation_input_tokens is None and usage.input_tokens is not None
            else usage
            for usage in addends
        ]
    return sum_tokens(addends)


def _set_usage(trajectory: Trajectory, calls: list[ModelCall]) -> None:
    calls_by_thread: dict[Thread, list[ModelCall]] = defaultdict(list)
    for call in calls:
        calls_by_thread[call.thread].append(call)
    trajectory.client_tokens = trajectory.all_model_tokens
    trajectory.all_model_tokens = sum_call_tokens(calls)
    trajectory.parent_tokens = sum_call_tokens(calls_by_thread["main"])
    subagent_calls = calls_by_thread["subagent"]
    trajectory.subagent_tokens = sum_call_tokens(subagent_calls) if subagent_calls else None
    trajectory.addon_tokens = (
        UNKNOWN_TOKENS if calls_by_thread["unknown"] else sum_call_tokens(calls_by_thread["addon"])
    )
    cost_usd = sum_if_known(call.cost_usd for call in calls)
    total = trajectory.all_model_tokens.total
    # The client may know a price that the table lacks, but its cost applies only if it counted the same tokens.
    if cost_usd is not None or total is None or total != trajectory.client_tokens.total:
        trajectory.cost_usd = cost_usd
        trajectory.cost_basis = "price_table"


def _add_to_client_report(trajectory: Trajectory, calls: list[ModelCall]) -> None:
    """Add `calls`, which other processes made, to the usage that the client reported."""
    if calls:
        trajectory.addon_tokens = sum_call_tokens(call for call in calls if call.thread == "addon")
        trajectory.all_model_tokens = sum_provider_tokens((trajectory.all_model_tokens, sum_call_tokens(calls)))
        trajectory.cost_usd = sum_if_known((trajectory.cost_usd, *(call.cost_usd for call in calls)))


def _set_new_parts(calls: list[ModelCall]) -> None:
    sent_parts: set[Part] = set()
    contents: set[Part] = set()  # A client sends a part again when it moves a cache marker.
    for call in calls:
        if call.is_conversation and call.is_accepted:
            for part in filterfalse(sent_parts.__contains__, call.parts):
                sent_parts.add(part)
                if _is_input_part(part) and (content := replace(part, data=b"")) not in contents:
                    contents.add(content)
                    call.new_parts.append(content)


def _is_input_part(part: Part) -> bool:
    """Return whether `part` of a request is content that the model did not write."""
    return part.kind == "tool_result" or (part.role != "assistant" and part.kind != "parameter")


def _add_tool_calls(trajectory: Trajectory, parser: Parser, calls: list[ModelCall]) -> list[ToolCall]:
    """Add to `trajectory` each tool call in the responses of `calls` whose id it lacks, and return those."""
    tool_calls = trajectory.tool_calls or []
    known_ids = {call.id for call in tool_calls}
    new_calls = [call for call in _iter_tool_calls(parser, calls) if call.id not in known_ids]
    if new_calls:
        _add_results(new_calls, calls)
    for call in new_calls:
        call.refused = (call.result or "").startswith(parser.refusal_prefixes)
        call.failed |= call.refused
    trajectory.tool_calls = tool_calls + new_calls
    trajectory.unlisted_tool_calls = 0
    return new_calls


def _iter_tool_calls(parser: Parser, calls: list[ModelCall]) -> Iterator[ToolCall]:
    for call in calls:
        # A client discards a response that was cut off, and sends the request again.
        if not call.is_conversation or (call.tokens.output_tokens is None and call.tokens.input_tokens is not None):
            continue
        for index, part in enumerate(call.output):
            if part.kind == "tool_call":
                arguments = decode_json(part.text, Unvalidated)
                arguments = part.text if arguments is None else arguments
                call_id = part.call_id or f"{call.origin}-{index}"
                yield create_tool_call(parser.tools, call_id, part.name, arguments, index, call.end, call.agent)


def _add_results(tool_calls: Sequence[ToolCall], calls: list[ModelCall]) -> None:
    """Set the result of each of `tool_calls`, from the request that returned it or the response that included it."""
    pending_calls = {call.id: call for call in tool_calls}
    provider_ids = {part.call_id for call in calls for part in call.output}
    inputs = ((part, call.start) for call in calls for part in call.new_parts)
    outputs = ((part, call.end) for call in calls for part in call.output)
    for part, time in chain(inputs, outputs):
        if part.kind != "tool_result":
            continue
        call_id = part.call_id
        if not call_id or call_id not in provider_ids:  # Gemini's calls may have no id, so the client invents one.
            provider_ids.add(call_id)
            earlier_calls = (call for call in pending_calls.values() if (call.start or 0) <= (time or 0) + 1000)
            call_id = next((call.id for call in earlier_calls if call.name == part.name), "")
        if tool_call := pending_calls.pop(call_id, None):
            tool_call.result, tool_call.failed, tool_call.end = part.text, part.is_error, time


def _classify_mcp_calls(calls: list[ToolCall], servers: list[InstrumentedServer]) -> None:
    """Mark as an MCP call each unclassified one of `calls` that is named `SERVER_TOOL` after one of `servers`."""
    for server in sorted((server.name for server in servers), key=len, reverse=True):
        for call in calls:
            name = call.name.removeprefix("mcp_")
            if call.kind == "other" and normalize_mcp_name(name).startswith(normalize_mcp_name(f"{server}_")):
                call.kind, call.server, call.tool = "mcp", server, name[len(server) + 1 :]
