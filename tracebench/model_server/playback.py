"""The model of a playback. It answers each request with the stored response of the request that it is paired with."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Self
from urllib.parse import urlsplit

import msgspec

from tracebench.jsonl import Unvalidated, as_string, decode_json, get_nested
from tracebench.log.events import Event
from tracebench.log.recordings import extract_recording
from tracebench.log.records import Instrumentation, RequestStart, ResponseEnd, find_last_record
from tracebench.log.request_deltas import restore_requests, split_body
from tracebench.loopback import LoopbackServer
from tracebench.model_server.dialect import Dialect
from tracebench.model_server.protocols.base import ModelProtocol, Reply, Request, Response, create_error_response
from tracebench.model_server.provider_server import CALLER_HEADER, ProviderServer
from tracebench.model_server.stored_responses import create_stored_response
from tracebench.parsers.base import Parser
from tracebench.parsers.pairing import ItemCache, RequestPairer, TimedCall, list_answered_calls
from tracebench.parsers.volatile import list_directory_forms
from tracebench.providers.exchange import ExchangeDecoder, find_protocol
from tracebench.runtime.recorder import EventRecorder
from tracebench.suite.script import Usage
from tracebench.trajectory import ModelCall, Part

EXHAUSTED_ANSWER = "The recording has no response to this request."


class PlaybackModel:
    """Inside `with`, serves at `url` the recording that `recorder` is about to write into the run's chain.

    `workspace` is the work tree as the run's processes see it. No request leaves this machine.
    """

    def __init__(self, parser: Parser, dialect: Dialect, recorder: EventRecorder, workspace: str) -> None:
        self._parser = parser
        self._dialect = dialect
        self._recorder = recorder
        self._workspace = workspace
        self._decoder = ExchangeDecoder()
        self._recorded_events: list[Event] = []
        self._paired_parts: set[Part] = set()
        self._load_recording()

    def __enter__(self) -> Self:
        provider = ProviderServer("", self._respond, self._respond_to_other_request)
        self._server = LoopbackServer(provider.handle_request).__enter__()
        self.url = self._server.url
        return self

    def __exit__(self, *_: object) -> None:
        self._server.__exit__()

    def on_event(self, event: Event) -> None:
        """Collect the recording, which precedes the run's `recording` record and so its first request."""
        self._recorded_events += extract_recording([event])
        if (event.source, event.kind) == ("model", "recording"):
            self._load_recording()

    def _load_recording(self) -> None:
        events = self._recorded_events
        workspace = (find_last_record(events, Instrumentation) or Instrumentation()).workspace
        forms = list_directory_forms(workspace), list_directory_forms(self._workspace)
        self._replacements = {old: new for old, new in zip(*forms, strict=False) if old != new}
        self._exchanges: dict[str, dict[str, Event]] = defaultdict(dict)
        for event in events:
            if event.source == "model":
                self._exchanges[event.origin][event.kind] = event
        calls = [recorded for recorded in list_answered_calls(events) if recorded.call.has_input]
        caches = ItemCache(self._parser, workspace), ItemCache(self._parser, self._workspace)
        self._pairer = RequestPairer(self._parser, calls, *caches)
        self._other_responses = self._index_other_responses({recorded.call.origin for recorded in calls})

    def _index_other_responses(self, reply_origins: set[str]) -> dict[str, list[tuple[bytes, bytes]]]:
        """Return by URL path the request and response bodies of the POST requests that are not in `reply_origins`."""
        responses = defaultdict(list)
        for event in restore_requests(self._recorded_events):
            if (event.source, event.kind) != ("model", "request") or event.origin in reply_origins:
                continue
            exchange = self._exchanges[event.origin]
            start = find_last_record(exchange.values(), RequestStart)
            end = find_last_record(exchange.values(), ResponseEnd)
            if start and end and (start.method, end.status) == ("POST", 200) and "response" in exchange:
                responses[urlsplit(start.url).path].append((event.data, exchange["response"].data))
        return responses

    def _respond_to_other_request(self, path: str, body: bytes) -> Response | None:
        """Return the stored response for a token count or an embedding: that of an equal `body`, else the next."""
        exchanges = self._other_responses.get(path)
        if not exchanges:
            return None
        index = next((index for index, (request, _) in enumerate(exchanges) if request == body), 0)
        return Response(exchanges.pop(index)[1])

    async def _respond(self, protocol: ModelProtocol, request: Request, headers: Mapping[str, str]) -> Response:
        call = self._decode_call(request, headers)
        recorded = self._pairer.take_call(TimedCall(self._recorder.phase, self._recorder.turn, call))
        if recorded is None:
            reply = Reply(text=EXHAUSTED_ANSWER, calls=[], usage=Usage())
            if call.caller == "client" and self._parser.get_thread(call)[0] == "subagent":
                reply = self._dialect.adapt_subagent_answer(reply)
            return protocol.encode_reply(request, reply)
        self._map_ids(recorded, call)
        response_event = self._exchanges[recorded.origin].get("response")
        body = response_event.data if response_event else b""
        if not recorded.is_accepted:
            # A client acts on some errors, as when it compacts a prompt that is too long.
            error = get_nested(decode_json(body, Unvalidated), "error")
            message, code = (as_string(get_nested(error, key)) for key in ("message", "code"))
            return create_error_response(recorded.status or 400, message or "", code)
        streams = bool(request.body.get("stream")) or ":stream" in request.path
        return create_stored_response(body, self._replacements, streams=streams)

    def _decode_call(self, request: Request, headers: Mapping[str, str]) -> ModelCall:
        call = ModelCall(origin="", caller=headers.get(CALLER_HEADER, "client"), headers=dict(headers))
        if protocol := find_protocol(request.path):
            members = split_body(msgspec.json.encode(request.body))
            call.parts = self._decoder.decode_exchange(protocol, request.path, members, b"")[0].parts
        return call

    def _map_ids(self, recorded: ModelCall, call: ModelCall) -> None:
        """Map each id in the new input of `recorded` to the one at its position in `call`."""
        recorded_parts: dict[object, list[Part]] = defaultdict(list)
        for part in recorded.parts:
            if part.role != "assistant" and part.text:
                recorded_parts[self._pairer.recorded_items[part]].append(part)
        for part in call.parts:
            candidates = recorded_parts.get(self._pairer.items[part], [])
            if not candidates and part.call_id:  # A changed result can still have the ids that the model will use.
                candidates = [
                    other for other in recorded.parts if (other.kind, other.call_id) == (part.kind, part.call_id)
                ]
            if part.role == "assistant" or not candidates:
                continue
            # Results of parallel calls can be equal but for their ids.
            other = next((other for other in candidates if other.call_id == part.call_id), candidates[0])
            candidates.remove(other)
            if part not in self._paired_parts:
                self._paired_parts.add(part)
                old_ids, new_ids = map(self._pairer.items.normalizer.find_ids, (other.text, part.text))
                if len(old_ids) == len(new_ids):
                    self._replacements |= {old: new for old, new in zip(old_ids, new_ids, strict=True) if old != new}
