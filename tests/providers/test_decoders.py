import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.providers.wire import (
    ANTHROPIC_REQUEST,
    ANTHROPIC_URL,
    CHAT_EVENTS,
    CHAT_URL,
    EXCHANGES,
    RESPONSES_EVENTS,
    RESPONSES_REQUEST,
    create_anthropic_events,
    encode_lines,
    encode_sse,
)
from tracebench.log.request_deltas import split_body
from tracebench.providers import base
from tracebench.providers.exchange import ExchangeDecoder, find_protocol
from tracebench.providers.prices import compute_charge
from tracebench.suite.bench import ModelPrice
from tracebench.trajectory import Tokens

EACH_EXCHANGE = pytest.mark.parametrize("exchange", EXCHANGES.values(), ids=list(EXCHANGES))
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(st.sampled_from(["type", "text"]), values),
    max_leaves=3,
)


def decode(url, request, response, decoder=None):
    body = request if isinstance(request, bytes) else json.dumps(request).encode()
    return (decoder or ExchangeDecoder()).decode_exchange(find_protocol(url), url, split_body(body), response)


def iter_mutations(value, replacement):
    """Yield a copy of `value` for each of its nodes, with that node replaced."""
    yield replacement
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: mutation} for mutation in iter_mutations(child, replacement))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from ([*value[:index], item, *value[index + 1 :]] for item in iter_mutations(child, replacement))


@EACH_EXCHANGE
def test_every_protocol_decodes_to_the_same_parts(exchange):
    request, response = decode(*exchange[:3])
    parts = [part for part in request.parts if part.kind != "parameter"]
    assert [(part.role, part.kind, part.name or part.text) for part in parts] == [
        ("system", "tool_definition", "read"),
        ("system", "text", "Rules"),
        ("user", "text", "Question"),
        ("assistant", "tool_call", "list"),
        ("user", "tool_result", "list"),
    ]
    assert parts[-1].text == "Result"
    assert all(part.data and part.data in json.dumps(exchange.request).encode() for part in request.parts)
    assert [(part.kind, part.name, part.text) for part in response.parts] == [
        ("text", "", "Hello"),
        ("tool_call", "read", '{"path":"a"}'),
    ]
    assert (request.model, response.model, response.tokens) == ("the-model", "the-model", exchange.tokens)


@EACH_EXCHANGE
def test_response_cut_at_any_byte_has_exact_or_null_output(exchange):
    outputs = set()
    for length in range(len(exchange.response)):
        tokens = decode(exchange.url, b"", exchange.response[:length])[1].tokens
        outputs.add((tokens.output_tokens, tokens.total))
    assert {(None, None)} <= outputs <= {(None, None), (9, 104)}


@pytest.mark.parametrize("replacement", [None, True, -1, 1.5, "", "x", [], [[]], [1], {}, {"type": []}], ids=repr)
def test_any_value_may_have_another_type(replacement):
    for url, request, response, _ in EXCHANGES.values():
        for mutation in iter_mutations(request, replacement):
            decode(url, mutation, b"")
        for events in iter_mutations(base.split_events(response), replacement):
            tokens = decode(url, b"", encode_sse(*events) if isinstance(events, list) else b"")[1].tokens
            assert tokens.total is None or 0 <= tokens.total <= 200


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(list(EXCHANGES.values())), st.integers(0, 900), st.binary(max_size=20), JSON_VALUES)
def test_garbage_never_raises(exchange, offset, garbage, value):
    request = json.dumps(exchange.request).encode()
    for insertion in (garbage, json.dumps(value).encode(), b"[" * 50_000):
        bodies = [body[:offset] + insertion + body[offset:] for body in (request, exchange.response)]
        assert decode(exchange.url, *bodies)[1].tokens.output_tokens != 0
        compute_charge(exchange.url, *bodies, {"the-model": ModelPrice(input=1, output=1)})


def test_body_over_the_limit_has_unknown_usage(monkeypatch):
    monkeypatch.setattr(base, "MAX_BODY_BYTES", 100)
    assert decode(*EXCHANGES["anthropic"][:3])[1].tokens == Tokens()


def test_lone_surrogate_loses_only_its_character():
    request, _ = decode(ANTHROPIC_URL, {"messages": [{"role": "user", "content": "a\ud83d 😀"}]}, b"")
    assert [part.text for part in request.parts] == ["a\ufffd 😀"]


def test_websocket_message_continues_the_previous_response():
    decoder = ExchangeDecoder()
    url = EXCHANGES["websocket"].url
    first, _ = decode(url, RESPONSES_REQUEST, encode_lines(*RESPONSES_EVENTS), decoder)
    output = {"type": "function_call_output", "call_id": "call_2", "output": "Contents"}
    second, _ = decode(url, RESPONSES_REQUEST | {"input": [output], "previous_response_id": "resp_1"}, b"", decoder)
    texts = [part.text for part in second.parts if part.role != "system"]
    assert texts == ["Question", "{}", "Result", "Hello", '{"path":"a"}', "Contents"]
    assert second.parts[-1].name == "read"
    assert second.parts[-4] is first.parts[-1]


def test_anthropic_usage_includes_server_side_iterations():
    message = {"input_tokens": 5, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 70, "output_tokens": 9}
    iterations = [{"type": "compaction", "input_tokens": 100, "output_tokens": 10}, {"type": "message", **message}]
    response = encode_sse(*create_anthropic_events(usage={"iterations": iterations}))
    assert decode(ANTHROPIC_URL, b"", response)[1].tokens == Tokens(105, 20, 70, 19, 214)


def test_web_search_is_counted_with_and_without_a_stream():
    search = {"type": "web_search_call", "id": "ws_1"}
    stream = encode_sse({"type": "response.output_item.done", "item": search}, *RESPONSES_EVENTS)
    for response in (stream, encode_lines({"output": [search]})):
        assert decode(EXCHANGES["responses"].url, b"", response)[1].web_search_count == 1


def test_chat_stream_without_usage_is_unknown_and_embeddings_have_no_output():
    assert decode(CHAT_URL, b"", encode_sse(*CHAT_EVENTS[:-1]))[1].tokens == Tokens()
    embeddings = encode_lines({"data": [], "usage": {"prompt_tokens": 8, "total_tokens": 8}})
    assert decode("https://api.openai.com/v1/embeddings", b"", embeddings)[1].tokens.total == 8


def test_running_count_of_a_cut_chat_stream_is_not_its_output():
    chunk = {"choices": [{"delta": {"content": "Hel"}}], "usage": {"prompt_tokens": 95, "completion_tokens": 1}}
    assert decode(CHAT_URL, b"", encode_sse(chunk))[1].tokens == Tokens(95, None, 0, None, None)


def test_openai_prompt_count_includes_cache_reads_and_writes():
    details = {"cached_tokens": 70, "cache_write_tokens": 20}
    usage = {"input_tokens": 95, "input_tokens_details": details, "output_tokens": 9}
    response = encode_lines({"output": [], "usage": usage})
    assert decode(EXCHANGES["responses"].url, b"", response)[1].tokens == Tokens(5, 20, 70, 9, 104)


@pytest.mark.parametrize(
    "path", ["/v1/messages/count_tokens", "/v1beta/models/m:countTokens", "/v1/responses/input_tokens"]
)
def test_token_count_is_not_a_model_request(path):
    assert compute_charge(f"https://host{path}", b'{"model":"m"}', b"{}", {}) is None


def compute_anthropic_cost(model, usage=(), prices={}, url=ANTHROPIC_URL):  # noqa: B006
    request = json.dumps(ANTHROPIC_REQUEST | {"model": model}).encode()
    return compute_charge(url, request, encode_sse(*create_anthropic_events(model, usage)), prices).cost_usd


@pytest.mark.parametrize(
    ("usage", "microdollars"),
    [
        # Anthropic's published prices for this model.
        ({}, 5 * 3 + 20 * 3.75 + 70 * 0.3 + 9 * 15),
        ({"cache_creation": {"ephemeral_1h_input_tokens": 8}}, 5 * 3 + 12 * 3.75 + 8 * 6 + 70 * 0.3 + 9 * 15),
        ({"input_tokens": 300_000}, 300_000 * 6 + 20 * 7.5 + 70 * 0.6 + 9 * 22.5),
        ({"input_tokens": 199_910}, 199_910 * 3 + 20 * 3.75 + 70 * 0.3 + 9 * 15),  # The higher tier is over 200,000.
        ({"server_tool_use": {"web_search_requests": 2}}, 5 * 3 + 20 * 3.75 + 70 * 0.3 + 9 * 15 + 20_000),
    ],
)
@pytest.mark.parametrize("url", [ANTHROPIC_URL, "http://gateway.example/v1/messages"])
def test_bundled_price_follows_cache_lifetime_tier_and_searches(usage, microdollars, url):
    assert compute_anthropic_cost("claude-sonnet-4-5", usage, url=url) == pytest.approx(microdollars / 1e6)


@pytest.mark.parametrize("model", ["qwen2.5-coder:7b", "deepseek-chat", "gpt-oss-20b", "claude-unreleased-99"])
def test_local_or_unknown_model_has_only_the_bench_price(model):
    url = "http://127.0.0.1:11434/v1/messages"
    assert compute_anthropic_cost(model, url=url) is None
    prices = {model: ModelPrice(input=1, cache_write=2, cache_read=3, output=4)}
    assert compute_anthropic_cost(model, prices=prices, url=url) == pytest.approx((5 + 40 + 210 + 36) / 1e6)
    assert compute_anthropic_cost(model, prices={model: ModelPrice(input=1, output=4)}, url=url) is None


def test_response_with_an_advisor_of_another_model_has_no_single_price():
    iterations = [{"input_tokens": 5, "output_tokens": 9, "model": model} for model in (None, "claude-opus-4-5")]
    assert compute_anthropic_cost("claude-sonnet-4-5", {"iterations": iterations}) is None
