"""The metrics of a report: their names, units and formatting, and how to read each from a grade."""

from collections.abc import Callable, Iterable
from math import floor, log10
from operator import attrgetter
from typing import Literal, NamedTuple

from tracebench.errors import TracebenchError, suggest_name
from tracebench.graders.grade import Grade
from tracebench.trajectory import Metrics

Unit = Literal["rate", "tokens", "count", "ms", "usd", "bytes"]
Role = Literal["headline", "compared", "shown"]
"""A `headline` or `compared` metric is tested against the baseline. A `shown` metric is only displayed."""
Reader = Callable[[Grade, Metrics], float | None]

_UNKNOWN_METRICS = Metrics(provider="")


class Metric(NamedTuple):
    name: str
    title: str
    unit: Unit
    role: Role
    read: Reader
    """Returns the value, given a grade and the metrics of its continuation."""

    @property
    def is_rate(self) -> bool:
        """Higher is better for a rate, and lower for every other metric."""
        return self.unit == "rate"

    @property
    def resolution(self) -> float:
        """The smallest meaningful difference between two runs."""
        return 0.0001 if self.unit == "usd" else 1.0

    def format_value(self, value: float | None) -> str:
        return "unknown" if value is None else _format_with_unit(value, self.unit)

    def format_change(self, change: float) -> str:
        """Return `change` with its sign. The change of a rate is in percentage points."""
        if self.is_rate:
            return f"{_format_sign(change)}{_format_percentage(abs(change) * 100)} pts"
        return _format_sign(change) + _format_with_unit(abs(change), self.unit)


def format_percent(percent: float) -> str:
    return f"{_format_sign(percent)}{_format_percentage(abs(percent))}%"


def _format_percentage(number: float) -> str:
    """Return `number` with at most one decimal, and none from 100 on. Only 0 is formatted as "0"."""
    if 0 < number < 0.05:
        return "0.0"
    return f"{number:,.{int(number < 100)}f}".removesuffix(".0")


def _format_sign(number: float) -> str:
    if number > 0:
        return "+"
    return "-" if number < 0 else ""


def _format_magnitude(number: float, extra_decimals: int = 0) -> str:
    """Return `number` with about three significant digits, or all integer digits. Only 0 is formatted as "0"."""
    if number >= 100:
        decimals = 0
    elif number >= 10:
        decimals = 1
    elif 0 < number < 0.01:
        decimals = 1 - floor(log10(number))
    else:
        decimals = 2
    text = f"{number:,.{decimals + extra_decimals}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _format_with_unit(value: float, unit: Unit) -> str:
    match unit:
        case "rate":
            # A rate just below 1 must not be rounded to 100%.
            return f"{_format_magnitude(value * 100, 2 if 0.999 < value < 1 else 0)}%"
        case "usd":
            decimals = 2
            if value and value < 1:
                decimals = 4 if value >= 0.0001 else 6
            return f"${value:,.{decimals}f}"
        case "ms" if value >= 1000:
            return f"{_format_magnitude(value / 1000)} s"
        case "ms":
            return f"{_format_magnitude(value)} ms"
        case "bytes" if value >= 1e6:
            return f"{_format_magnitude(value / 1e6)} MB"
        case "bytes":
            return f"{_format_magnitude(value)} B"
    return _format_magnitude(value)


def _define_metric(name: str, title: str, unit: Unit, role: Role, path: str = "") -> Metric:
    """Return the metric at the attribute `path` of the continuation's `Metrics`. `path` defaults to `name`."""
    get_value = attrgetter(path or name)
    return Metric(name, title, unit, role, lambda _, continuation: get_value(continuation))


def _define_token_metric(name: str, title: str) -> Metric:
    return _define_metric(name, title, "tokens", "compared", f"all_model_tokens.{name}")


def _define_setup_metric(name: str, title: str, unit: Unit, path: str = "") -> Metric:
    get_value = attrgetter(path or name)
    return Metric(
        f"setup_{name}", title, unit, "shown", lambda run, _: get_value(run.metrics.get("setup", _UNKNOWN_METRICS))
    )


def _define_tap_metric(kind: str, title: str) -> Metric:
    return Metric(f"{kind}_tap_ms", title, "ms", "shown", lambda run, _: run.stamp.tap_overhead_ms.get(kind))


def _get_total_input_tokens(_: Grade, continuation: Metrics) -> int | None:
    # Subtract from the total, because a component is None both if it is unknown and if the provider does not have it.
    tokens = continuation.all_model_tokens
    return None if tokens.total is None or tokens.output_tokens is None else tokens.total - tokens.output_tokens


def _get_subagent_tokens(_: Grade, continuation: Metrics) -> int | None:
    return None if continuation.subagent_tokens is None else continuation.subagent_tokens.total


def _get_addon_tokens(_: Grade, continuation: Metrics) -> int | None:
    return None if continuation.addon_tokens is None else continuation.addon_tokens.total


METRICS = {
    metric.name: metric
    for metric in (
        Metric("pass_rate", "Pass rate", "rate", "headline", lambda run, _: float(run.outcome == "pass")),
        Metric("recall", "Recall", "rate", "headline", lambda run, _: run.recall),
        _define_metric("total_tokens", "Total tokens", "tokens", "headline", "all_model_tokens.total"),
        _define_metric("tool_calls", "Tool calls", "count", "headline"),
        _define_metric("duration_ms", "Time", "ms", "headline"),
        _define_metric("cost_usd", "Cost", "usd", "headline"),
        Metric("run_total_tokens", "Tokens, both phases", "tokens", "compared", lambda run, _: run.run_total_tokens),
        Metric("run_cost_usd", "Cost, both phases", "usd", "compared", lambda run, _: run.run_cost_usd),
        _define_token_metric("input_tokens", "Uncached input"),
        _define_token_metric("cache_creation_input_tokens", "Cache writes"),
        _define_token_metric("cache_read_input_tokens", "Cache reads"),
        _define_token_metric("output_tokens", "Output"),
        Metric("total_input_tokens", "All input", "tokens", "compared", _get_total_input_tokens),
        _define_metric("api_duration_ms", "API time", "ms", "compared"),
        _define_metric("hook_latency_ms", "Hook time", "ms", "compared"),
        _define_metric("injected_context_bytes", "Injected context", "bytes", "compared"),
        _define_metric("redundant_reads", "Redundant reads", "count", "compared"),
        _define_metric("duplicate_searches", "Duplicate searches", "count", "compared"),
        _define_metric("repeated_tool_calls", "Repeated calls", "count", "compared"),
        _define_metric("refused_tool_calls", "Refused calls", "count", "compared"),
        _define_metric("parent_tokens", "Main conversation", "tokens", "shown", "parent_tokens.total"),
        Metric("subagent_tokens", "Subagents, where used", "tokens", "shown", _get_subagent_tokens),
        Metric("addon_tokens", "Add-on's own requests", "tokens", "shown", _get_addon_tokens),
        _define_metric("model_requests", "Model requests", "count", "shown"),
        _define_metric("delegations", "Delegations", "count", "shown"),
        _define_metric("retrieved_documents", "Retrieved documents", "count", "shown"),
        _define_metric("truncated_context_bytes", "Context cut by the client", "bytes", "shown"),
        _define_metric("hook_events", "Hook calls", "count", "shown"),
        _define_metric("first_response_ms", "First response", "ms", "shown"),
        _define_metric("hook_retrieval_ms", "Retrieval hooks", "ms", "shown"),
        _define_metric("hook_capture_ms", "Capture hooks", "ms", "shown"),
        _define_metric("mcp_start_ms", "MCP start", "ms", "shown"),
        _define_metric("mcp_query_ms", "MCP queries", "ms", "shown"),
        _define_metric("context_command_ms", "Context command", "ms", "shown"),
        _define_metric("addon_peak_memory_bytes", "Add-on peak memory", "bytes", "shown"),
        Metric("validator_ms", "Validators", "ms", "shown", lambda run, _: run.validator_ms),
        _define_tap_metric("hook", "Tap overhead per hook call"),
        _define_tap_metric("mcp", "Tap overhead per MCP start"),
        _define_setup_metric("duration_ms", "Setup time", "ms"),
        _define_setup_metric("total_tokens", "Setup tokens", "tokens", "all_model_tokens.total"),
        _define_setup_metric("cost_usd", "Setup cost", "usd"),
    )
}
HEADLINE_METRICS = [name for name, metric in METRICS.items() if metric.role == "headline"]
COMPARED_METRICS = [name for name, metric in METRICS.items() if metric.role != "shown"]


def validate_primary_metrics(names: Iterable[str], source: str) -> None:
    """Raise an error for the option or key `source` unless each of `names` is a compared metric."""
    for name in names:
        if name not in COMPARED_METRICS:
            hint = suggest_name(name, COMPARED_METRICS)
            raise TracebenchError(f'{source}: "{name}" is not a compared metric. {hint}')


def get_continuation_metrics(run: Grade) -> Metrics:
    return run.metrics.get("continuation", _UNKNOWN_METRICS)
