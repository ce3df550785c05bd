"""The blocks of a report that show where each arm's tokens go."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tracebench.compare.metrics import METRICS
from tracebench.compare.profile import Difference, DifferenceGroup, DifferencePart, Profile, RunCacheBreak
from tracebench.report.blocks import Block, Bullets, Table, truncate_table
from tracebench.text import format_count
from tracebench.tokens import sum_if_known

GROUP_TITLES: dict[DifferenceGroup, str] = {
    "addon": "Put in by the add-on",
    "client": "The client's own prompt",
    "addon_requests": "The add-on's model requests",
    "behavior": "The agent's behavior",
}
_SOURCE_FORMATS = {
    "client": "client {}",
    "instructions": "{}",
    "skill": "skill {}",
    "mcp_definition": "tool definitions of {}",
    "mcp_result": "results of {}",
    "hook": "{} hook",
    "context": "context command",
    "memory": "memory {}",
    "tool_result": "results of {}",
    "model_output": "resent model output",
    "requests": "number of {} requests",
    "output": "output tokens",
}
_CAUSE_TITLES = {"changed": "prefix changed", "expired": "expired", "miss": "provider miss", "compaction": "compaction"}
_MAX_HEADLINE_PARTS = 4
_MAX_GROUP_PARTS = 6
# A part below this share of its group, or as small as a rounding error, is merged into "other".
_MIN_SHARE = 0.01
_MIN_TOKENS = 2


class DifferenceRow(NamedTuple):
    group: DifferenceGroup
    source: str
    label: str
    tokens: int


def build_profile_blocks(profile: Profile, *, is_brief: bool = False) -> Iterator[Block]:
    """Yield the differences and cache breaks of `profile`, and its sources unless it `is_brief` and has differences."""
    if not any(arm.runs for arm in profile.arms):
        yield "No counted run has recorded model requests with their usage, so there is no profile."
        return
    for difference in profile.differences:
        yield describe_difference(difference)
        if rows := list_difference_rows(difference):
            cells = [[GROUP_TITLES[row.group], row.label, f"{row.tokens:+,}"] for row in rows]
            cells.append(["Total", "", f"{round(difference.tokens):+,}"])
            yield Table(["Cause", "Source", "Est. tokens a run"], cells, range(2, 3))
    if not (is_brief and profile.differences):
        yield _build_source_table(profile)
    if not is_brief:
        yield from _build_name_table(profile)
    yield from _build_cache_break_blocks(profile)
    notes = ["Tokens by source are estimates that sum to the provider's exact counts. Bytes are exact."]
    notes += (
        f"{arm.arm}: {format_count(arm.unprofiled_runs, 'run')} without recorded requests or usage, not in the profile."
        for arm in profile.arms
        if arm.unprofiled_runs
    )
    yield Bullets(notes)


def format_source(source: str, name: str) -> str:
    return _SOURCE_FORMATS.get(source, source).format(name).strip()


def _format_part(part: DifferencePart) -> str:
    if part.group == "addon_requests":
        return "input and output" if part.name == "addon" else "of unidentified processes"
    return format_source(part.source, part.name)


def describe_difference(difference: Difference) -> str:
    """Return the headline of `difference`: its tokens per request with their largest sources, and per run."""
    parts = sorted(difference.parts, key=lambda part: -abs(part.tokens_per_request or 0))
    amounts = [(round(part.tokens_per_request or 0), _format_part(part)) for part in parts[:_MAX_HEADLINE_PARTS]]
    amounts = [(amount, label) for amount, label in amounts if abs(amount) >= _MIN_TOKENS]
    total = round(difference.tokens_per_request)
    amounts.append((total - sum(amount for amount, _ in amounts), "other"))
    details = ", ".join(f"{amount:+,} {label}" for amount, label in amounts if amount)
    return (
        f"{difference.arm} against {difference.baseline}: {total:+,} tokens a request{details and f': {details}'}. "
        f"In all, {round(difference.tokens):+,} tokens a run."
    )


def list_difference_rows(difference: Difference) -> list[DifferenceRow]:
    """Return the largest parts of each group of `difference` and the sum of its others, rounded to sum to the total."""
    rows: list[DifferenceRow] = []
    for group in GROUP_TITLES:
        parts = [part for part in difference.parts if part.group == group]
        min_tokens = max(_MIN_SHARE * sum(abs(part.estimated_tokens) for part in parts), _MIN_TOKENS)
        listed = [part for part in parts[:_MAX_GROUP_PARTS] if abs(part.estimated_tokens) >= min_tokens]
        if len(parts) == len(listed) + 1:
            listed = parts
        rows += (DifferenceRow(group, part.source, _format_part(part), round(part.estimated_tokens)) for part in listed)
        other_tokens = sum(part.estimated_tokens for part in parts[len(listed) :])
        rows.append(DifferenceRow(group, "unknown", "other", round(other_tokens)))
    largest = max(range(len(rows)), key=lambda index: abs(rows[index].tokens))
    rounding_error = round(difference.tokens) - sum(row.tokens for row in rows)
    rows[largest] = rows[largest]._replace(tokens=rows[largest].tokens + rounding_error)
    return [row for row in rows if row.tokens]


def _build_source_table(profile: Profile) -> Table:
    tokens: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in profile.sources:
        tokens[row.source][row.arm] += row.estimated_tokens
    rows = [
        [source, *(f"{tokens[source][arm.arm]:,.0f}" if arm.runs else "unknown" for arm in profile.arms)]
        for source in dict.fromkeys([*tokens, "unknown"])
    ]
    rows.append(["Total", *(METRICS["total_input_tokens"].format_value(arm.input_tokens) for arm in profile.arms)])
    rows.append(["Requests", *(METRICS["model_requests"].format_value(arm.requests) for arm in profile.arms)])
    headings = ["Source", *(arm.arm for arm in profile.arms)]
    return Table(headings, rows, range(1, len(headings)), "Estimated input tokens a run")


def _build_name_table(profile: Profile) -> Iterator[Table]:
    """Yield the largest rows of `profile.sources`, in which those that every arm has alike come last."""
    sizes: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for row in profile.sources:
        sizes[row.source, row.name][row.arm] = row.bytes
    arms = [arm.arm for arm in profile.arms if arm.runs]
    keys = sorted(sizes, key=lambda key: (len(sizes[key]) == len(arms), -max(sizes[key].values()), key))
    rows = [[*key, *(f"{sizes[key].get(arm, 0):,.0f}" for arm in arms)] for key in keys]
    title = "Input bytes a run"
    yield from truncate_table(Table(["Source", "Name", *arms], rows, range(2, 2 + len(arms)), title, collapsed=True))


def _build_cache_break_blocks(profile: Profile) -> Iterator[Block]:
    groups: dict[tuple[str, str, str], list[RunCacheBreak]] = defaultdict(list)
    for row in profile.cache_breaks:
        source = format_source(row.source, row.name or "") if row.source and row.cause == "changed" else ""
        groups[row.arm, _CAUSE_TITLES[row.cause], source].append(row)
    rows = []
    for key, breaks in sorted(groups.items(), key=lambda item: -sum(row.rewritten_tokens for row in item[1])):
        cost = sum_if_known(row.extra_cost_usd for row in breaks)
        counts = len(breaks), len({row.run for row in breaks}), sum(row.rewritten_tokens for row in breaks)
        rows.append([*key, *(f"{count:,}" for count in counts), METRICS["cost_usd"].format_value(cost)])
    headings = ["Arm", "Cause", "First change", "Requests", "Runs", "Tokens rewritten", "Extra cost"]
    yield from truncate_table(Table(headings, rows, range(3, 7), "Cache breaks, summed over all runs and both phases"))
    if not rows:
        yield "No request lost its cached prefix."
