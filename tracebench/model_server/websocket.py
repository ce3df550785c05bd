"""Reads a copy of a WebSocket's frames, and divides its messages into exchanges."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec
lazy from wsproto.extensions import Extension, PerMessageDeflate
lazy from wsproto.frame_protocol import FrameProtocol, Opcode, ParseFailed

from tracebench.model_server.bodies import MAX_BODY_BYTES
from tracebench.model_server.exchanges import Exchange

RAW_FRAMES_ENCODING = "websocket-frames"
_FINAL_TYPES = ("response.completed", "response.done", "response.failed", "response.incomplete", "error")


class _Message(msgspec.Struct):
    type: str = ""
    status: object = None


class _MessageReader:
    """Reassembles the messages of one direction. After a frame that it cannot parse, it returns its input unchanged."""

    def __init__(self, extension_header: str, *, from_server: bool) -> None:
        extensions: list[Extension] = []
        if extension_header.startswith(PerMessageDeflate.name):
            extensions.append(PerMessageDeflate())
            with suppress(ValueError):  # With invalid parameters it stays disabled, and the frames are stored raw.
                extensions[0].finalize(extension_header)
        self._protocol = FrameProtocol(client=from_server, extensions=extensions)
        self._message = bytearray()
        self.has_failed = False

    def read_messages(self, data: bytes) -> list[bytes]:
        if self.has_failed:
            return [data]
        messages = []
        self._protocol.receive_bytes(data)
        try:
            for frame in self._protocol.received_frames():
                if frame.opcode in (Opcode.TEXT, Opcode.BINARY) and not isinstance(frame.payload, tuple):
                    payload = frame.payload.encode() if isinstance(frame.payload, str) else frame.payload
                    self._message += bytes(payload)[: MAX_BODY_BYTES + 1 - len(self._message)]
                    if frame.message_finished:
                        messages.append(self.take_partial_message())
        except ParseFailed:
            self.has_failed = True
            return [*messages, data]
        return messages

    def take_partial_message(self) -> bytes:
        message = bytes(self._message)
        self._message.clear()
        return message


class WebSocketObserver:
    """Records each client message as a request. Its response is the server's messages up to a final one.

    `extension_header` is the server's Sec-WebSocket-Extensions. `create_exchange` starts an exchange.
    """

    def __init__(self, extension_header: str, create_exchange: Callable[[], Exchange]) -> None:
        self._client_reader = _MessageReader(extension_header, from_server=False)
        self._server_reader = _MessageReader(extension_header, from_server=True)
        self._create_exchange = create_exchange
        self._pending: deque[Exchange] = deque()
        self._unrequested = bytearray()
        """Server messages that arrived between exchanges. They are stored with the next response."""

    def read_requests(self, data: bytes) -> list[tuple[Exchange, bool]]:
        """Return an exchange for each message that `data` from the client ends, and whether a response will follow."""
        requests = []
        for message in self._client_reader.read_messages(data):
            exchange = self._create_exchange()
            exchange.add_request_chunk(message)
            if self._client_reader.has_failed:
                exchange.request_body.encoding = RAW_FRAMES_ENCODING
            exchange.end_request()
            requests.append((exchange, _decode_message(message).type == "response.create"))
        return requests

    def on_client_data(self, data: bytes) -> None:
        for exchange, starts_response in self.read_requests(data):
            if starts_response or not self._pending:
                self._add_pending(exchange)
            else:  # Such as a cancellation: what follows still belongs to the pending request.
                exchange.end_response()

    def on_server_data(self, data: bytes) -> None:
        for message in self._server_reader.read_messages(data):
            line = message if self._server_reader.has_failed else message + b"\n"
            if not self._pending:
                self._unrequested += line[: MAX_BODY_BYTES + 1 - len(self._unrequested)]
                continue
            exchange = self._pending[0]
            exchange.add_response_chunk(line)
            decoded = _decode_message(message)
            status = decoded.status if decoded.type == "error" else None
            exchange.end.status = status if isinstance(status, int) else 200
            if decoded.type in _FINAL_TYPES:
                self._pending.popleft().end_response()

    def end_exchanges(self, error: str) -> None:
        """Store what is pending when the connection has closed because of `error`."""
        if self._unrequested and not self._pending:
            self._add_pending(self._create_exchange())
            self._pending.pop().end_response()
        for exchange in self._pending:
            if partial_message := self._server_reader.take_partial_message():
                exchange.add_response_chunk(partial_message)
            if self._server_reader.has_failed:
                exchange.response_body.encoding = RAW_FRAMES_ENCODING
            exchange.end_response(error)

    def _add_pending(self, exchange: Exchange) -> None:
        exchange.response_body.append_chunk(bytes(self._unrequested))
        self._unrequested.clear()
        self._pending.append(exchange)


def encode_server_message(text: str) -> bytes:
    """Return the frame that sends `text` to a client."""
    return bytes(FrameProtocol(client=False, extensions=[]).send_data(text))


def _decode_message(message: bytes) -> _Message:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(message, type=_Message)
    return _Message()
