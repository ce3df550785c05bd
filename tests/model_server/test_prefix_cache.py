"""The simulated prompt caches follow each provider's documented rules. Expected counts are computed by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracebench.model_server.prefix_cache import CachePolicy, PrefixCache, PromptBlock
from tracebench.model_server.protocols import anthropic, gemini, openai_chat, openai_responses

EXPLICIT = CachePolicy(min_tokens=1024, reports_writes=True)
AUTOMATIC = CachePolicy(min_tokens=1024, automatic_ttl_seconds=300, reports_writes=False)
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


class Provider:
    """A cache with a manual clock. Its methods return the uncached, written and read tokens."""

    def __init__(self):
        self.now = 0
        self.cache = PrefixCache(lambda: self.now)

    def send_blocks(self, *blocks, policy=EXPLICIT, model="m"):
        usage = self.cache.process_prompt(model, blocks, policy)
        return usage.input_tokens, usage.cache_creation_input_tokens, usage.cache_read_input_tokens

    def send_body(self, protocol, body, path=""):
        request = protocol.decode_request(path, body)
        return self.send_blocks(*request.blocks, policy=request.cache_policy, model=request.model)


def create_block(letter, token_count, ttl_seconds=None):
    return PromptBlock("", letter * (4 * token_count - 2), ttl_seconds)


def test_explicit_cache_reads_up_to_last_unchanged_breakpoint():
    provider = Provider()
    system = create_block("s", 2000, 300)
    assert provider.send_blocks(system, create_block("a", 100, 300), create_block("t", 7)) == (7, 2100, 0)
    assert provider.send_blocks(system, create_block("a", 100), create_block("b", 50, 300)) == (0, 50, 2100)
    assert provider.send_blocks(system, create_block("x", 100), create_block("b", 50, 300)) == (0, 150, 2000)
    assert provider.send_blocks(system, model="other") == (0, 2000, 0)


def test_explicit_cache_needs_breakpoint_and_minimum_length():
    provider = Provider()
    for _ in range(2):
        assert provider.send_blocks(create_block("a", 5000)) == (5000, 0, 0)
        assert provider.send_blocks(create_block("b", 1023, 300)) == (1023, 0, 0)


@pytest.mark.parametrize(("block_count", "expected"), [(19, (0, 19, 2000)), (20, (0, 2020, 0))])
def test_breakpoint_looks_back_over_20_positions(block_count, expected):
    provider = Provider()
    provider.send_blocks(create_block("s", 2000, 300))
    new_blocks = [create_block("a", 1)] * (block_count - 1) + [create_block("a", 1, 300)]
    assert provider.send_blocks(create_block("s", 2000), *new_blocks) == expected


@pytest.mark.parametrize("policy", [EXPLICIT, AUTOMATIC])
def test_entry_expires_unless_read(policy):
    provider = Provider()
    read_counts = []
    for provider.now in (0, 299, 598, 899):
        read_counts.append(provider.send_blocks(create_block("s", 2048, 300), policy=policy)[2])
    assert read_counts == [0, 2048, 2048, 0]


def test_automatic_cache_reads_common_prefix_in_increments_of_128():
    provider = Provider()
    assert provider.send_blocks(PromptBlock("", "a" * 7998), policy=AUTOMATIC) == (2000, 0, 0)
    assert provider.send_blocks(PromptBlock("", "a" * 6000 + "b" * 1998), policy=AUTOMATIC) == (592, 0, 1408)
    assert provider.send_blocks(PromptBlock("", "a" * 4000 + "c" * 3998), policy=AUTOMATIC) == (2000, 0, 0)


@given(
    st.lists(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([1, 700]), st.sampled_from([None, 300])))),
    st.sampled_from([EXPLICIT, AUTOMATIC]),
)
def test_counts_are_non_negative_and_sum_to_prompt(prompts, policy):
    provider = Provider()
    for prompt in prompts:
        counts = provider.send_blocks(*(create_block(*arguments) for arguments in prompt), policy=policy)
        assert min(counts) >= 0
        assert sum(counts) == sum(token_count for _, token_count, _ in prompt)


def create_anthropic_body(content, billing="1", tools=(), model="claude-sonnet-4-5", **keys):
    system = [{"type": "text", "text": f"x-anthropic-billing-header: {billing}"}, {"type": "text", "text": "s" * 8000}]
    messages = [{"role": "user", "content": content}]
    return {"model": model, "tools": [{"name": "a"}, *tools], "system": system, "messages": messages, **keys}


@pytest.mark.parametrize(
    ("changes", "is_read"),
    [
        ({"billing": "2"}, True),
        ({"tools": [{"name": "b", "defer_loading": True}]}, True),
        ({"tools": [{"name": "b"}]}, False),
        ({"thinking": {"type": "adaptive"}}, False),
    ],
)
def test_anthropic_prefix_ignores_only_what_is_not_in_prompt(changes, is_read):
    provider = Provider()
    _, written, _ = provider.send_body(anthropic, create_anthropic_body([{"type": "text", "text": "q", **BREAKPOINT}]))
    assert written > 2000
    _, _, read = provider.send_body(anthropic, create_anthropic_body("q", **BREAKPOINT, **changes))
    assert read == (written if is_read else 0)


@pytest.mark.parametrize(
    ("protocol", "model", "is_cached", "reports_writes"),
    [
        (anthropic, "claude-sonnet-4-5", True, True),
        (anthropic, "claude-haiku-4-5", False, False),
        (openai_responses, "gpt-5.5", True, False),
        (openai_responses, "gpt-6.3-astra", True, True),
        (openai_chat, "gpt-4o", True, False),
        (gemini, "gemini-2.5-pro", True, False),
        (gemini, "gemini-3.8-flash", False, False),
    ],
)
def test_prompt_of_3000_tokens_is_cached_by_rules_of_model(protocol, model, is_cached, reports_writes):
    text = "x" * 12_000
    body = {"model": model, "messages": [{"role": "user", "content": text}], "input": text, **BREAKPOINT}
    body["contents"] = [{"role": "user", "parts": [{"text": text}]}]
    provider = Provider()
    first, second = (provider.send_body(protocol, body, f"/models/{model}:generateContent") for _ in range(2))
    assert (first[1] > 2900, first[2]) == (reports_writes, 0)
    assert (second[1], second[2] > 2900) == (0, is_cached)
