"""The transports and endpoints of the scripted model. The tests of each client's driver run the real client on them."""

import asyncio
import gzip
import json

import aiohttp
import pytest

from tracebench.clients.codex.dialect import CodexDialect
from tracebench.log.records import ServedResponse, decode_records
from tracebench.model_server.dialect import Dialect
from tracebench.model_server.scripted import ScriptedModel
from tracebench.suite.script import Script, Step


def create_message(kind, items, **keys):
    metadata = {"x-codex-turn-metadata": json.dumps({"request_kind": kind})}
    return {"type": "response.create", "model": "gpt-5.5", "input": items, "client_metadata": metadata, **keys}


def test_websocket_has_prewarm_incremental_input_compaction_and_errors():
    async def converse(url):
        headers = {"x-codex-turn-metadata": '{"request_kind": "prewarm"}'}
        async with aiohttp.ClientSession() as session, session.ws_connect(url, headers=headers) as websocket:
            replies = []
            for message in (
                create_message("prewarm", [{"role": "developer", "content": "x" * 8000}], generate=False),
                create_message("turn", [{"role": "user", "content": "Hello"}]),
                create_message("compaction", [{"type": "compaction_trigger"}]),
                create_message("turn", [{"role": "user", "content": "Again"}]),
                create_message("turn", [], previous_response_id="unknown"),
            ):
                previous_id = next((reply["id"] for reply in reversed(replies) if "id" in reply), None)
                await websocket.send_json({"previous_response_id": previous_id} | message)
                while (event := await websocket.receive_json())["type"] not in ("response.completed", "error"):
                    pass
                replies.append(event.get("response", event))
            return replies

    events = []
    script = Script(continuation=[Step(text="First."), Step(error=429)])
    with ScriptedModel(CodexDialect(), events.append, script=script) as model:
        prewarm, turn, compaction, failure, unknown = asyncio.run(converse(f"{model.url}/v1/responses"))
    assert (prewarm["output"], prewarm["usage"]["total_tokens"]) == ([], 0)
    assert turn["output"][0]["content"][0]["text"] == "First."
    assert turn["usage"]["input_tokens"] > 2000
    assert [item["type"] for item in compaction["output"]] == ["compaction"]
    assert compaction["usage"]["input_tokens_details"]["cached_tokens"] == 1920
    assert (failure["status"], unknown["error"]["code"]) == (429, "previous_response_not_found")
    served = decode_records(events, ServedResponse)
    assert [(response.thread, response.status) for response in served] == [("main", 200), ("side", 200), ("main", 429)]


def send_request(method, path, script=None, **options):
    async def read_response(url):
        async with aiohttp.request(method, url, **options) as response:
            return response.status, await response.text()

    with ScriptedModel(Dialect(), lambda event: None, script=script) as model:
        return asyncio.run(read_response(model.url + path))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "path", ["/v1/messages", "/v1/responses", "/api/v1/chat/completions", "/models/m:generateContent"]
)
def test_path_selects_protocol_of_compressed_request(path, streams):
    body = {"model": "m", "stream": streams, "messages": [{"role": "user", "content": "Hello"}], "input": "Hello"}
    body["contents"] = [{"parts": [{"text": "Hello"}]}]
    if streams:
        path = path.replace(":generate", ":streamGenerate")
    data = gzip.compress(json.dumps(body).encode())
    script = Script(continuation=[Step(text="Scripted.")])
    status, text = send_request("POST", path, script, data=data, headers={"content-encoding": "gzip"})
    assert (status, '"Scripted."' in text, "data: " in text) == (200, True, streams)


@pytest.mark.parametrize("step", [Step(shell="ls"), Step(delegate="Look.")])
def test_step_that_needs_unknown_tool_is_rejected(step):
    body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}
    status, text = send_request("POST", "/chat/completions", Script(continuation=[step]), json=body)
    assert (status, "Use `calls`." in text) == (400, True)


def test_account_check_names_account_of_request():
    _, text = send_request("GET", "/backend-api/wham/accounts/check", headers={"chatgpt-account-id": "mine"})
    assert [account["id"] for account in json.loads(text)["accounts"]] == ["mine"]
    assert send_request("GET", "/unknown")[0] == 404
