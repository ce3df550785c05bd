"""The scripted model over HTTP. The tests of each client's driver run the real client against it."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import msgspec
import pytest

from tracebench.clients.claude.dialect import ClaudeDialect
from tracebench.log.events import Event, create_event
from tracebench.log.records import (
    Instrumentation,
    InstrumentedServer,
    PhaseStart,
    ServedResponse,
    Start,
    decode_records,
)
from tracebench.model_server.context_answer import NO_CONTEXT_ANSWER
from tracebench.model_server.provider_server import CALLER_HEADER
from tracebench.model_server.scripted import ScriptedModel
from tracebench.suite.bench import McpRequest
from tracebench.suite.script import Script


class ModelClient:
    """A client that uses Anthropic Messages without streaming."""

    def __init__(self, model, events):
        self.model = model
        self.events = events

    def start_turn(self, prompt, phase="continuation", turn=1):
        if turn == 1:
            self.model.on_event(create_event(PhaseStart(), phase=phase))
        self.model.on_event(Event(0, "harness", "prompt", prompt.encode(), phase, turn))

    def set_servers(self, *servers):
        self.model.on_event(create_event(Instrumentation(servers=list(servers))))

    def post_body(self, body, path="/v1/messages?beta=true", **headers):
        with closing(HTTPConnection(self.model.url.removeprefix("http://"), timeout=30)) as connection:
            connection.request("POST", path, body, {"x-api-key": self.model.key} | headers)
            response = connection.getresponse()
            return response.status, json.load(response)

    def send_message(self, text="Hello", **headers):
        return self.send_conversation([{"role": "user", "content": text}], **headers)

    def send_conversation(self, messages, **headers):
        body = {"model": "m", "tools": [{"name": "Bash"}], "messages": messages}
        return self.post_body(json.dumps(body), **headers)

    def get_reply(self, text="Hello", **headers):
        """Return the text of the reply to `text`, or the name and input of its tool call."""
        (block,) = self.send_message(text, **headers)[1]["content"]
        return block.get("text") or (block["name"], block["input"])

    @property
    def served(self):
        return decode_records(self.events, ServedResponse)


@contextmanager
def serve_model(script=None, **options):
    events = []
    script = script and msgspec.convert(script, Script)
    with ScriptedModel(ClaudeDialect(), events.append, key="made-up-key", script=script, **options) as model:
        yield ModelClient(model, events)


def test_each_turn_makes_mcp_calls_of_its_phase_and_then_answers():
    mcp_calls = {"setup": [McpRequest(tool="remember", arguments={"text": ["{prompt}"]})]}
    with serve_model(mcp_calls=mcp_calls) as client:
        client.set_servers(InstrumentedServer(name="other", declared=False), InstrumentedServer(name="plugin:p:notes"))
        for turn, prompt in enumerate(["one {home}", 'two "${X}"'], 1):
            client.start_turn(prompt, "setup", turn)
            assert client.get_reply() == ("mcp__plugin_p_notes__remember", {"text": [prompt]})
            assert client.get_reply() == NO_CONTEXT_ANSWER
        client.start_turn("three")
        assert client.get_reply() == NO_CONTEXT_ANSWER
    assert [(event.source, event.phase, event.turn) for event in client.events] == [
        *[("model", "setup", 1)] * 2,
        *[("model", "setup", 2)] * 2,
        ("model", "continuation", 1),
    ]


def test_call_without_server_is_skipped_with_no_servers_and_rejected_with_two():
    with serve_model(mcp_calls={"continuation": [McpRequest(tool="search")]}) as client:
        client.start_turn("First")
        assert client.get_reply() == NO_CONTEXT_ANSWER
        client.set_servers(InstrumentedServer(name="a"), InstrumentedServer(name="b"))
        client.start_turn("Second")
        for status, reply in (client.send_message(), client.send_message()):
            assert status == 400
            assert "must name its `server`" in reply["error"]["message"]


def test_answer_includes_pending_hook_events_of_current_phase_only():
    def emit_stdout(source, role, text):
        client.model.on_event(create_event(Start(role=role), source, origin=text))
        client.model.on_event(Event(0, source, "stdout", text.encode(), origin=text))

    with serve_model(flush_hook_events=lambda: emit_stdout("hook", "hook", "late-hook")) as client:
        client.start_turn("Earlier", "setup")
        emit_stdout("hook", "hook", "setup-hook")
        client.start_turn("Now")
        emit_stdout("harness", "context", "from-context")
        emit_stdout("harness", "state", "from-state")
        assert client.get_reply("setup-hook from-context from-state late-hook Now") == "from-context\n\nlate-hook"


@pytest.mark.parametrize(("scenario_id", "expected"), [("listed", "specific"), ("other", "default")])
def test_scenario_steps_replace_default_steps(scenario_id, expected):
    script = {"continuation": [{"text": "default"}], "scenarios": {"listed": {"continuation": [{"text": "specific"}]}}}
    with serve_model(script, scenario_id=scenario_id) as client:
        assert [client.get_reply(), client.get_reply()] == [expected, NO_CONTEXT_ANSWER]


def test_each_subagent_starts_at_first_step():
    with serve_model({"continuation": [{"text": "main"}], "subagent": [{"shell": "ls"}, {"text": "done"}]}) as client:
        replies = [client.get_reply(**{"X-Claude-Code-Agent-Id": agent_id}) for agent_id in ("a", "b", "a", "", "a")]
    shell_call = "Bash", {"command": "ls"}
    assert replies == [shell_call, shell_call, "done", "main", shell_call]
    assert [served.thread for served in client.served] == ["subagent"] * 3 + ["main", "subagent"]


def test_side_request_consumes_no_step():
    with serve_model({"continuation": [{"text": "first"}]}) as client:
        client.send_message("CRITICAL: Respond with TEXT ONLY")
        assert client.get_reply() == "first"
    assert [served.thread for served in client.served] == ["side", "main"]


def test_error_step_repeats_and_has_no_usage():
    with serve_model({"continuation": [{"error": 529}, {"text": "never"}]}) as client:
        assert [client.send_message()[0] for _ in range(3)] == [529] * 3
    assert client.served == [ServedResponse(thread="main", status=529)] * 3


def test_context_answer_has_constant_size_as_output_and_as_later_input():
    def measure_usage(hook_text):
        with serve_model() as client:
            client.start_turn("Hello")
            client.model.on_event(create_event(Start(role="hook"), "hook", origin="hook"))
            client.model.on_event(Event(0, "hook", "stdout", hook_text.encode(), origin="hook"))
            assert client.get_reply(hook_text) == hook_text
            roles = "user", "assistant", "user"
            client.send_conversation([{"role": role, "content": hook_text} for role in roles])
        return [(served.input_tokens, served.output_tokens) for served in client.served]

    small, large = measure_usage("x" * 40), measure_usage("x" * 4040)
    assert large == [(small[0][0] + 1000, small[0][1]), (small[1][0] + 2000, small[1][1])]


def create_tool_exchange(tool, result):
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": tool, "name": tool, "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": tool, "content": result}]},
    ]


def test_later_steps_use_values_captured_from_tool_results():
    search = {"server": "s", "tool": "search", "capture": {"id": r"#(\d+)", "title": r'"[^"]+"'}}
    read = {"server": "s", "tool": "read", "arguments": {"ids": ["{id:json}"], "name": "{id} {title} {word}"}}
    steps = [{"mcp": search}, {"shell": "ls", "capture": {"word": r"^\w+$"}}, {"mcp": read}]
    first_exchange = create_tool_exchange("mcp__s__search", 'other\n#42 "A {prompt}"\n#43')
    with serve_model({"continuation": steps}) as client:
        client.get_reply()
        client.send_conversation(first_exchange)
        _, reply = client.send_conversation(first_exchange + create_tool_exchange("Bash", "a b\nword"))
    assert reply["content"][0]["input"] == {"ids": [42], "name": '42 "A {prompt}" word'}


@pytest.mark.parametrize(
    ("result", "expected"),
    [("none", 'capture.id: "#(.+)" does not match the tool result "none".'), ("#4 x", "{NAME:json} is not valid")],
)
def test_failed_capture_is_reported_also_on_retry(result, expected):
    steps = [{"shell": "ls", "capture": {"id": "#(.+)"}}, {"calls": [{"tool": "t", "input": {"id": "{id:json}"}}]}]
    with serve_model({"continuation": steps}) as client:
        client.get_reply()
        for _ in range(2):
            status, reply = client.send_conversation(create_tool_exchange("Bash", result))
            assert status == 400
            assert expected in reply["error"]["message"]


@pytest.mark.parametrize("capture", [{"Id": "."}, {"prompt": "."}, {"id": "("}])
def test_invalid_capture_is_rejected_on_load(capture):
    for step in ({"capture": capture}, {"mcp": {"tool": "t", "capture": capture}}):
        with pytest.raises(msgspec.ValidationError, match=r"capture.*continuation\[0\]"):
            msgspec.convert({"continuation": [step]}, Script)


def test_addon_requests_have_their_own_steps_in_any_protocol():
    chat_body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "Hello"}]})
    with serve_model({"continuation": [{"text": "main"}], "addon": [{"text": "one"}, {"text": "two"}]}) as client:
        client.start_turn("Hello")
        assert client.get_reply(**{CALLER_HEADER: "hook"}) == "one"
        assert client.post_body(chat_body, "/v1/chat/completions")[1]["choices"][0]["message"]["content"] == "two"
        assert client.get_reply(**{CALLER_HEADER: "client"}) == "main"
        assert client.get_reply(**{CALLER_HEADER: "addon"}) == "Nothing to add."
    assert [served.thread for served in client.served] == ["addon", "addon", "main", "addon"]


def test_addon_gets_only_steps_left_after_last_turn():
    script = {"continuation": [{"text": "one"}, {"text": "two"}, {"text": "left"}]}
    replies = []
    with serve_model(script, turn_counts={"continuation": 2}) as client:
        for turn in (1, 2):
            client.start_turn("Hello", turn=turn)
            replies += [client.get_reply(**{CALLER_HEADER: caller}) for caller in ("hook", "client", "hook")]
    assert replies == ["Nothing to add.", "one", "Nothing to add.", "Nothing to add.", "two", "left"]


def test_conversation_relayed_by_addon_proxy_gets_main_steps():
    with serve_model({"continuation": [{"text": "main"}]}) as client:
        client.start_turn("Hello")
        replies = [client.get_reply(text, **{CALLER_HEADER: "addon"}) for text in ("Its own call", "Hello")]
    assert replies == ["Nothing to add.", "main"]


def test_usage_is_scripted_or_proportional_to_request():
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 2, "cache_read_input_tokens": 3, "output_tokens": 4}
    with serve_model({"continuation": [{"text": "x", "usage": usage}]}) as client:
        scripted, small, large = (client.send_message("x" * size)[1]["usage"] for size in (1, 4_000, 4_000_000))
    assert scripted == usage
    assert sum(large.values()) - sum(small.values()) == (4_000_000 - 4_000) // 4
    assert [{key: getattr(served, key) for key in usage} for served in client.served] == [scripted, small, large]


@pytest.mark.parametrize("step", [{"hang": True}, {"delay_seconds": 1000}])
def test_pending_request_is_dropped_without_usage_on_exit(step):
    with ThreadPoolExecutor() as pool:
        with serve_model({"continuation": [step]}) as client:
            future = pool.submit(client.send_message)
            with pytest.raises(TimeoutError):
                future.result(0.1)
        with pytest.raises(ConnectionError):
            future.result(30)
    assert client.served == []


def test_exit_leaves_no_thread():
    initial_threads = set(threading.enumerate())
    with serve_model() as client:
        assert client.model.url.startswith("http://127.0.0.1:")
    assert set(threading.enumerate()) <= initial_threads


def test_invalid_request_is_rejected_and_not_logged():
    invalid_bodies = ["", "[]", "{}", '{"messages": [5]}', '{"messages": []}']
    with serve_model({"continuation": [{"text": "first"}]}) as client:
        assert client.send_message(**{"x-api-key": "another"})[0] == 401
        assert [client.post_body(body)[0] for body in invalid_bodies] == [400] * 5
        assert client.post_body("{}", "/v1/other")[0] == 404
        assert client.post_body("{}", "/v1/messages/count_tokens")[0] == 200
        assert client.get_reply() == "first"
    assert len(client.served) == 1
