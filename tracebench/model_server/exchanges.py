"""Writes the proxy's exchanges to the log, in a thread of their own so that recording never delays a request."""

import re
import time
from collections.abc import Callable, Iterable
from fnmatch import translate
from itertools import count
lazy import asyncio
lazy from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from tracebench.log.events import Event, create_event, get_timestamp
from tracebench.log.records import Record, RequestStart, ResponseEnd
from tracebench.model_server.bodies import BodyBuffer
from tracebench.model_server.budget import RunBudget
from tracebench.runtime.masking import mask_stream_body
from tracebench.runtime.recorder import EventRecorder, RunAbortedError

type Headers = Iterable[tuple[bytes, bytes]]

_STORED_HEADERS = (
    "content-type", "content-encoding", "user-agent", "retry-after", "request-id", "x-request-id", "originator",
    "anthropic-beta", "anthropic-version", "x-app", "x-claude-code-*-id", "x-claude-code-request-class",
    "x-claude-code-agent-type", "x-stainless-retry-count", "openai-beta", "openai-model", "x-openai-model",
    "x-openai-subagent", "session-id", "thread-id", "x-codex-*-id", "x-codex-turn-metadata", "x-session-id",
    "x-parent-session-id", "x-session-affinity", "x-amzn-bedrock-*-token-count",
)  # fmt: skip
_STORED_HEADER_PATTERN = re.compile("|".join(map(translate, _STORED_HEADERS)).encode())


class ExchangeLog:
    """Writes exchanges to `recorder` and charges them to `budget`. An error in either is passed to `on_error`."""

    def __init__(self, recorder: EventRecorder, budget: RunBudget, on_error: Callable[[Exception], object]) -> None:
        self.recorder = recorder
        self.budget = budget
        self._on_error = on_error
        self._numbers = count(1)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="model-log")

    def allocate_origin(self) -> str:
        return f"request-{next(self._numbers)}"

    def submit_write(self, write: Callable[[], object]) -> None:
        """Call `write` in the log's thread, after the earlier writes."""

        def call_write() -> None:
            try:
                write()
            except Exception as error:
                self._on_error(error)

        self._executor.submit(call_write)

    async def check_budget(self, start: RequestStart) -> RunAbortedError | None:
        """Return the reason why `start` must not be forwarded, or None. Every response that has ended is counted."""
        if not self.budget.limits_request(start):
            return None
        return await asyncio.wrap_future(self._executor.submit(self.budget.find_exceeded_limit, self.recorder.phase))

    def flush_writes(self) -> None:
        self._executor.submit(int).result()

    def close(self) -> None:
        self._executor.shutdown()


class Exchange:
    """One request and its response. With `log` None, nothing is stored."""

    def __init__(self, log: ExchangeLog | None, start: RequestStart) -> None:
        self.start = start
        self.end = ResponseEnd()
        self.request_body = BodyBuffer(start.headers.get("content-encoding", ""))
        self.response_body = BodyBuffer()
        self._log = log
        self._start_time = time.monotonic()
        self._request_data = b""
        self._has_request_ended = self._has_ended = False
        if log:
            phase, turn = log.recorder.phase, log.recorder.turn
            self._event = Event(get_timestamp(), "model", "request", b"", phase, turn, log.allocate_origin())

    def add_request_chunk(self, chunk: bytes) -> None:
        if self._log and not self._has_request_ended:
            self.request_body.append_chunk(chunk)

    def end_request(self) -> None:
        """Store the request, unless it is already stored."""
        if self._log and not self._has_request_ended:
            self._has_request_ended = True
            log = self._log
            log.submit_write(lambda: self._write_request(log))

    def start_response(self, status: int, headers: Headers = ()) -> None:
        self.end.status = status
        self.end.headers = select_headers(headers)
        self.response_body.encoding = self.end.headers.get("content-encoding", "")

    def add_response_chunk(self, chunk: bytes) -> None:
        if self._log and not self._has_ended:
            if self.end.first_byte_ms is None:
                self.end.first_byte_ms = self._measure_elapsed_ms()
            self.response_body.append_chunk(chunk)

    def end_response(self, error: str | None = None) -> None:
        """Store the response, unless it is already stored. With `error`, it is incomplete."""
        self.end_request()
        if self._log and not self._has_ended:
            self._has_ended = True
            end = replace(
                self.end, duration_ms=self._measure_elapsed_ms(), complete=not error, error=error or self.end.error
            )
            log, end_time = self._log, get_timestamp()
            log.submit_write(lambda: self._write_response(log, end, end_time))

    def end_with_rejection(self, status: int, message: str) -> None:
        """Store that the proxy answered the request itself, without forwarding it."""
        self.end = ResponseEnd(status=status, error=message, forwarded=False)
        self.end_response()

    def _measure_elapsed_ms(self) -> float:
        return round((time.monotonic() - self._start_time) * 1000, 3)

    def _write_request(self, log: ExchangeLog) -> None:
        self._request_data, encoding, truncated = self.request_body.decode_body()
        self._write_record(log, replace(self.start, encoding=encoding, truncated=truncated), self._event.time)
        if self._request_data:
            log.recorder(replace(self._event, data=self._request_data))

    def _write_response(self, log: ExchangeLog, end: ResponseEnd, end_time: int) -> None:
        data, end.encoding, end.truncated = self.response_body.decode_body()
        if data:
            event = replace(self._event, time=end_time, kind="response", data=data)
            log.recorder(mask_stream_body(log.recorder.masker, event))
        try:
            if price := log.budget.charge_exchange(self.start, self._request_data, data, end, self._event.phase):
                self._write_record(log, price, end_time)
        finally:
            self._write_record(log, end, end_time)

    def _write_record(self, log: ExchangeLog, record: Record, timestamp: int) -> None:
        event = self._event
        log.recorder(
            create_event(record, "model", phase=event.phase, turn=event.turn, origin=event.origin, time=timestamp)
        )


def select_headers(headers: Headers) -> dict[str, str]:
    """Return the allow-listed `headers`, whose names must be in lower case. Repeated ones are joined with commas."""
    selected: dict[str, str] = {}
    for name, value in headers:
        if _STORED_HEADER_PATTERN.match(name):
            key, text = name.decode(), value.decode("latin-1")
            selected[key] = f"{selected[key]}, {text}" if key in selected else text
    return selected
