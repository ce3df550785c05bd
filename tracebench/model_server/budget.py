"""The spend of one run, counted from the provider's usage, and its limits."""

from collections import defaultdict
from collections.abc import Mapping

from tracebench.log.events import Phase
from tracebench.log.price import Price
from tracebench.log.records import RequestStart, ResponseEnd
from tracebench.providers.exchange import find_protocol
from tracebench.providers.prices import compute_charge
from tracebench.runtime.recorder import FatalRunError, RunAbortedError
from tracebench.suite.bench import ModelPrice


class RunBudget:
    """Prices each response with `prices`, the arm's table, and decides whether another request may be sent.

    Usage is known only when a response ends, so the requests in flight can exceed a limit. A response that is cut
    off or has no usage is charged an estimate. With `requires_prices`, a response to the client that has no price ends
    a run that has `max_run_usd`.
    """

    def __init__(
        self, prices: Mapping[str, ModelPrice], max_phase_usd: float | None = None, *, requires_prices: bool = False
    ) -> None:
        self.max_run_usd: float | None = None
        self.max_run_tokens: float | None = None
        self._max_phase_usd = max_phase_usd
        self._prices = prices
        self._requires_prices = requires_prices
        self._cost_by_phase: defaultdict[Phase | None, float] = defaultdict(float)
        self._estimated_cost_by_phase: defaultdict[Phase | None, float] = defaultdict(float)
        self._token_count = 0
        self._has_unpriced_response = False

    def limits_request(self, start: RequestStart) -> bool:
        """Return whether there is a limit, and `start` is a request for a model's reply."""
        if not (self.max_run_usd or self.max_run_tokens or self._max_phase_usd):
            return False
        return _can_cost(start) and find_protocol(start.url) is not None

    def charge_exchange(
        self, start: RequestStart, request: bytes, response: bytes, end: ResponseEnd, phase: Phase | None
    ) -> Price | None:
        """Add the spend of an exchange in `phase`, and return the price to store with it."""
        if not _can_cost(start) or not end.forwarded or (end.status or 0) >= 300:
            return None
        served_model = end.headers.get("openai-model") or end.headers.get("x-openai-model")
        charge = compute_charge(start.url, request, response, self._prices, served_model)
        if charge is None:
            return None
        self._token_count += charge.total_tokens or charge.estimated_tokens
        self._cost_by_phase[phase] += charge.cost_usd or 0
        self._estimated_cost_by_phase[phase] += charge.estimated_usd or 0
        cost_usd = charge.estimated_usd if charge.total_tokens is None else charge.cost_usd
        if cost_usd is None and end.status and start.caller == "client":
            self._has_unpriced_response = True
        return charge.price

    def find_exceeded_limit(self, phase: Phase | None) -> RunAbortedError | None:
        """Return the error that ends the run if a request in `phase` must be refused, else None."""
        if phase and self._max_phase_usd:
            message = f"the {phase} phase spent its max_budget_usd of {self._max_phase_usd:g}"
            if self._cost_by_phase[phase] >= self._max_phase_usd:
                return RunAbortedError("limit", message)
            if self._cost_by_phase[phase] + self._estimated_cost_by_phase[phase] >= self._max_phase_usd:
                # An estimate stops the spending, but must not fail the arm.
                return RunAbortedError("infrastructure", f"{message}, by an estimate for responses with no usage")
        for limit, spend in (
            (self.max_run_usd, sum(self._cost_by_phase.values()) + sum(self._estimated_cost_by_phase.values())),
            (self.max_run_tokens, self._token_count),
        ):
            if limit and spend >= limit:
                return RunAbortedError("interrupted", "the batch's budget ran out")
        if self.max_run_usd and self._requires_prices and self._has_unpriced_response:
            return FatalRunError(
                "cannot enforce --budget-usd: the model has no price. Add it to `prices`, or use --budget-tokens"
            )
        return None


def _can_cost(start: RequestStart) -> bool:
    return start.method != "GET" or start.transport == "websocket"
