"""Selects the price of a response while it is recorded, and computes its cost from the recorded price."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from math import ceil
from typing import Any, NamedTuple

lazy import genai_prices

from tracebench.log.price import Price
from tracebench.log.request_deltas import split_body
from tracebench.providers.base import Response
from tracebench.providers.exchange import ExchangeDecoder, Request, decode_response, find_protocol, get_requested_model
from tracebench.suite.bench import ModelPrice
from tracebench.tokens import BYTES_PER_TOKEN, create_tokens
from tracebench.trajectory import Part, Tokens

# Behind a gateway, only a model that nobody else can serve is known to have its vendor's price.
_CLOSED_MODEL = re.compile(r"claude|gemini|gpt-\d|o\d|codex|text-embedding")


class Charge(NamedTuple):
    total_tokens: int | None
    cost_usd: float | None
    price: Price | None
    """The record to store with the exchange."""
    estimated_tokens: int = 0
    """If `total_tokens` is None, an estimate for budgets. It is never reported."""
    estimated_usd: float | None = 0


def compute_charge(
    url: str,
    request_body: bytes,
    response_body: bytes,
    prices: Mapping[str, ModelPrice],
    served_model: str | None = None,
) -> Charge | None:
    """Return the charge of an exchange that the provider did not reject, or None if it is not a model request.

    `prices` is the arm's, and `served_model` is the response's `openai-model` header.
    """
    members = split_body(request_body)
    protocol = find_protocol(url, names_model=any(member.key == "model" for member in members))
    if protocol is None:
        return None
    response = decode_response(protocol, response_body)
    requested_model = get_requested_model(protocol, url, members)
    model = served_model or response.model or requested_model or ""
    price = find_bench_price(prices, model) or find_bench_price(prices, requested_model)
    price = price or _find_bundled_price(url, model, requested_model, response)
    if response.tokens.total is not None:
        return Charge(response.tokens.total, compute_cost(price, response), price)
    request, _ = ExchangeDecoder().decode_exchange(protocol, url, members, b"")
    tokens = _estimate_tokens(request, response)
    return Charge(None, None, price, tokens.total or 0, compute_cost(price, Response(tokens=tokens)))


def _estimate_tokens(request: Request, response: Response) -> Tokens:
    """Return the counts that `response` has, and for the others an estimate from the length of the text."""

    def estimate_count(parts: list[Part]) -> int:
        size = sum(len(part.data if part.kind == "parameter" else part.text.encode()) for part in parts)
        return ceil(size / BYTES_PER_TOKEN)

    known = response.tokens
    return create_tokens(
        estimate_count(request.parts) if known.input_tokens is None else known.input_tokens,
        known.cache_creation_input_tokens or 0,
        known.cache_read_input_tokens or 0,
        known.output_tokens or estimate_count(response.parts),
    )


def has_price(model: str, prices: Mapping[str, ModelPrice]) -> bool:
    """Return whether `prices`, the arm's table, or the bundled table has `model` from its own vendor."""
    return model in prices or _find_bundled_price("", model, None, Response()) is not None


def find_bench_price(prices: Mapping[str, ModelPrice], model: str | None) -> Price | None:
    """Return the price of `model` in `prices`, the arm's table."""
    if model is None or model not in prices:
        return None
    price = prices[model]
    return Price(
        model=model,
        table="bench",
        input=price.input,
        cache_write=price.cache_write,
        cache_read=price.cache_read,
        output=price.output,
        web_search=0,
    )


def _find_bundled_price(url: str, model: str, requested_model: str | None, response: Response) -> Price | None:
    """Return today's price of `model` at `url` in genai-prices, for the size and service tier of `response`."""
    url = re.sub(r"^ws", "http", url)
    # Bedrock's price depends on the region prefix, which only the request has.
    lookups: list[tuple[str, str | None]] = [(requested_model, url)] if requested_model and "/model/" in url else []
    if url:
        lookups.append((model, url))
    if _CLOSED_MODEL.match(unprefixed_model := model.rpartition("/")[2].rpartition("anthropic.")[2]):
        lookups.append((unprefixed_model, None))
    now = datetime.now(UTC)
    input_count = (response.tokens.total or 0) - (response.tokens.output_tokens or 0)
    for name, api_url in lookups:
        with suppress(LookupError):
            result = genai_prices.calc_price(
                genai_prices.Usage(),
                name,
                provider_api_url=api_url,
                genai_request_timestamp=now,
                price_context=response.price_context,
            )
            rates = {key: _select_tier(rate, input_count) for key, rate in vars(result.model_price).items()}
            return Price(
                model=f"{result.provider.id}/{result.model.id}",
                table=f"genai-prices {genai_prices.__version__}",
                date=now.date().isoformat(),
                input=rates.get("input_mtok"),
                cache_write=rates.get("cache_write_mtok", rates.get("input_mtok")),
                long_cache_write=rates.get("cache_write_1h_mtok"),
                cache_read=rates.get("cache_read_mtok", rates.get("input_mtok")),
                output=rates.get("output_mtok"),
                web_search=rates.get("web_searches_kcount"),
            )
    return None


def _select_tier(rate: Any, input_count: int) -> float | None:
    """Return the value of `rate`, a number or tiers, for a request of `input_count` input tokens."""
    if isinstance(rate, genai_prices.types.TieredPrices):
        rate = next((tier.price for tier in reversed(rate.tiers) if input_count > tier.start), rate.base)
    return None if rate is None else float(rate)


def compute_cost(price: Price | None, response: Response) -> float | None:
    """Return the cost of `response` in dollars, or None if its usage or a rate that it needs is unknown."""
    tokens = response.tokens
    if tokens.total == 0:
        return 0
    if price is None or tokens.total is None or response.has_several_models:
        return None
    cache_write_count = tokens.cache_creation_input_tokens or 0
    long_count = 0 if price.long_cache_write is None else min(response.long_cache_write_tokens, cache_write_count)
    microdollars = 0.0
    for count, rate in (
        (tokens.input_tokens, price.input),
        (cache_write_count - long_count, price.cache_write),
        (long_count, price.long_cache_write),
        (tokens.cache_read_input_tokens, price.cache_read),
        (tokens.output_tokens, price.output),
        (response.web_search_count * 1000, price.web_search),
    ):
        if count:
            if rate is None:
                return None
            microdollars += count * rate
    return round(microdollars / 1e6, 10)
