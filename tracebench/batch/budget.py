"""A cap on the total spend of a batch, in dollars or in tokens."""

from collections.abc import Mapping
from typing import Literal

from tracebench.log.records import PlannedRun
from tracebench.text import format_count

Unit = Literal["usd", "tokens"]

# A run that exceeds its reservation is aborted and its cost is wasted, so reserve twice the arm's maximum spend so far.
_RESERVATION_FACTOR = 2


def format_amount(value: float, unit: Unit) -> str:
    """Format `value` with its `unit`. An amount below $1 that is not a whole number of cents gets four decimals."""
    if unit == "tokens":
        return f"{value:,.0f} tokens"
    return f"${value:,.2f}" if value >= 1 or round(value, 2) == value else f"${value:.4f}"


class Budget:
    """Enforces `cap`. A run's spend is unknown until it ends, so each running run reserves part of the remainder.

    `spend_limits` has the maximum spend of each run whose scenario limits define one.
    """

    def __init__(self, unit: Unit, cap: float, spend_limits: Mapping[PlannedRun, float]) -> None:
        self.unit = unit
        self.cap = cap
        self._spend_limits = spend_limits
        self._known_spend = 0.0
        self._max_spend_by_arm: dict[str, float] = {}
        self._unknown_spend_runs: list[PlannedRun] = []
        self._reservations: dict[PlannedRun, float] = {}
        self._is_unenforceable = False

    def compute_reservation(self, run: PlannedRun, free_slot_count: int) -> float | None:
        """Return the amount that `run` may spend if it starts now, or None if it must not start now."""
        estimated_spend = sum(map(self._estimate_max_spend, self._unknown_spend_runs))
        available = self.cap - self._known_spend - estimated_spend - sum(self._reservations.values())
        if self._is_unenforceable or available <= 0 or available < self._estimate_spend(run):
            return None
        if run in self._spend_limits:
            requested = self._estimate_max_spend(run)
        elif run.arm in self._max_spend_by_arm:
            requested = max(_RESERVATION_FACTOR * self._estimate_spend(run), available / free_slot_count)
        else:
            requested = self.cap  # There is no estimate for this arm, so its first run runs alone.
        if self._reservations and requested > available:
            return None
        return min(requested, available)

    def reserve_amount(self, run: PlannedRun, amount: float) -> None:
        self._reservations[run] = amount

    def record_spend(self, run: PlannedRun, spend: float | None) -> None:
        """Replace the reservation of `run` with its `spend`. None counts as the run's estimated maximum spend."""
        reservation = self._reservations.pop(run, None)
        if spend is None:
            self._unknown_spend_runs.append(run)
        elif spend:
            self._known_spend += spend
            self._max_spend_by_arm[run.arm] = max(spend, self._max_spend_by_arm.get(run.arm, 0))
        # Without an estimate, runs of unknown spend would never exhaust the budget. An attempt from an earlier
        # invocation has no reservation, so a resumed batch may start one more run.
        self._is_unenforceable = spend is None and reservation is not None and not self._estimate_max_spend(run)

    def describe_exhaustion(self, subject: str = "run") -> str:
        """Return the reason why no further `subject` may start."""
        option = f"--budget-{self.unit}"
        if self._is_unenforceable:
            return f"cannot enforce {option}: the client did not report the spend of a run."
        spend = format_amount(self._known_spend, self.unit)
        if self._unknown_spend_runs:
            spend += f", plus an unknown amount in {format_count(len(self._unknown_spend_runs), 'run')}"
        return (
            f"the budget of {format_amount(self.cap, self.unit)} does not cover another {subject}: the batch has "
            f"spent {spend}. Raise {option} to continue."
        )

    def _estimate_spend(self, run: PlannedRun) -> float:
        """Return the maximum spend so far of the arm of `run`, else of any arm, else 0."""
        return self._max_spend_by_arm.get(run.arm) or max(self._max_spend_by_arm.values(), default=0)

    def _estimate_max_spend(self, run: PlannedRun) -> float:
        # A client checks its limit only between requests, so a run can exceed its spend limit.
        return max(self._spend_limits.get(run, 0), self._estimate_spend(run))
