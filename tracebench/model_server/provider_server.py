"""An HTTP and WebSocket server that answers for every provider. The path of each request selects its protocol."""

import re
from collections.abc import Awaitable, Callable, Mapping

import msgspec
lazy from aiohttp import WSMsgType, web

from tracebench.loopback import read_body
from tracebench.model_server.bodies import BodyBuffer
from tracebench.model_server.protocols import anthropic, gemini, openai_chat, openai_responses
from tracebench.model_server.protocols.accounts import create_account_response
from tracebench.model_server.protocols.base import (
    ModelProtocol,
    Reply,
    Request,
    Response,
    create_error_response,
    to_json,
)
from tracebench.suite.script import Usage

CALLER_HEADER = "x-tracebench-caller"
"""The proxy sets it to `RequestStart.caller`."""

type Responder = Callable[[ModelProtocol, Request, Mapping[str, str]], Awaitable[Response]]

_PROTOCOLS: tuple[ModelProtocol, ...] = (anthropic, openai_responses, openai_chat, gemini)
_KEY_HEADERS = ("x-api-key", "authorization", "x-goog-api-key")


class ProviderServer:
    """Calls `respond` with each request for a model reply. If `key` is set, a request without it gets status 401.

    `respond_to_other` receives the path and body of any other request, and returns None to get the default response.
    """

    def __init__(
        self, key: str, respond: Responder, respond_to_other: Callable[[str, bytes], Response | None] = lambda *_: None
    ) -> None:
        self._respond_to_other = respond_to_other
        self._key = key
        self._respond = respond
        self._history = openai_responses.ResponseHistory()

    async def handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in request.headers.items()}
        protocol = _find_protocol(request.path)
        if not any(headers.get(name, "").endswith(self._key) for name in _KEY_HEADERS):
            response = create_error_response(401, "The request does not have the scripted model's API key.")
        elif protocol is openai_responses and headers.get("upgrade", "").lower() == "websocket":
            return await self._serve_websocket(request, headers)
        elif protocol and request.method == "POST":
            response = await self._create_response(protocol, request.path, headers, await _read_decoded_body(request))
        else:
            body = await _read_decoded_body(request)
            stored_response = self._respond_to_other(request.path, body)
            response = stored_response or create_account_response(request.path, headers, body)
        return web.Response(status=response.status, body=response.body, content_type=response.content_type)

    async def _serve_websocket(self, request: web.BaseRequest, headers: Mapping[str, str]) -> web.WebSocketResponse:
        """Answer each `response.create` message with the events of a stream, one per message."""
        websocket = web.WebSocketResponse(max_msg_size=0)
        await websocket.prepare(request)
        async for message in websocket:
            if message.type is WSMsgType.TEXT:
                response = await self._create_response(openai_responses, request.path, headers, message.data, True)
                for event in response.events:
                    await websocket.send_str(to_json(event))
        return websocket

    async def _create_response(
        self, protocol: ModelProtocol, path: str, headers: Mapping[str, str], data: bytes | str, streams: bool = False
    ) -> Response:
        try:
            body = msgspec.json.decode(data, type=dict)
            if streams:
                body["stream"] = True
            if protocol is openai_responses and not self._history.expand_request(body):
                return create_error_response(400, "The previous response is unknown.", "previous_response_not_found")
            request = protocol.decode_request(path, body)
            if body.get("generate") is False:
                # A prewarm only opens the conversation.
                response = protocol.encode_reply(request, Reply(text="", calls=[], usage=Usage()))
            else:
                # The headers of a WebSocket are those of its first message. Later messages have their own in the body.
                response = await self._respond(protocol, request, {**headers, **body.get("client_metadata", {})})
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            return create_error_response(400, f"The scripted model cannot decode this request: {error!r}")
        if protocol is openai_responses and response.status == 200:
            self._history.add_response(body, response)
        return response


async def _read_decoded_body(request: web.BaseRequest) -> bytes:
    body = BodyBuffer(request.headers.get("content-encoding", ""))
    body.append_chunk(await read_body(request))
    return body.decode_body().data


def _find_protocol(path: str) -> ModelProtocol | None:
    return next((protocol for protocol in _PROTOCOLS if re.search(f"{protocol.PATH_PATTERN}$", path)), None)
