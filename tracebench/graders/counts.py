"""The checks that count matches: of a pattern in a text, and of a filter in the tool calls."""

from collections.abc import Iterator

import msgspec

from tracebench.graders.checks import NO_TOOL_CALLS, format_excerpt
from tracebench.graders.grade import Check
from tracebench.graders.replay import Replay
from tracebench.graders.targets import MissingText, get_target_text
from tracebench.suite.patterns import count_matches, search_pattern
from tracebench.suite.scenario import TextPattern, ToolFilter, ToolUse
from tracebench.text import format_count
from tracebench.trajectory import ToolCall


def check_text_patterns(run: Replay) -> Iterator[Check]:
    """Yield one check per entry of `patterns`: whether its number of matches is within its bounds."""
    for rule in run.scenario.patterns:
        name = f"pattern:{rule.id}"
        text = get_target_text(run, rule.target)
        if isinstance(text, MissingText):
            yield Check(name, *text)
            continue
        count = count_matches(rule.pattern, text)
        evidence = f"/{rule.pattern}/ matches {format_count(count, 'time')}, {_describe_bounds(rule)}"
        if match := search_pattern(rule.pattern, text):
            evidence += f": {format_excerpt(text, *match.span())}"
        yield Check(name, _is_within_bounds(count, rule), evidence)


def check_tool_uses(run: Replay) -> Iterator[Check]:
    """Yield one check per entry of `tool_uses`. Failed and refused calls count, and so do those of subagents."""
    for rule in run.scenario.tool_uses:
        count = len(_find_call_indexes(run, rule))
        is_decided = count >= rule.min if rule.max is None else count > rule.max
        if is_decided or _has_all_calls(run):
            evidence = f"{format_count(count, 'matching call')} of {rule.tool}, {_describe_bounds(rule)}"
            yield Check(f"tool:{rule.id}", _is_within_bounds(count, rule), evidence)
        else:
            yield Check(f"tool:{rule.id}", None, NO_TOOL_CALLS)


def check_tool_order(run: Replay) -> Iterator[Check]:
    """Yield one check per entry of `tool_order`: whether the first `before` call precedes the first `after` call."""
    for rule in run.scenario.tool_order:
        name = f"order:{rule.id}"
        before, after = _find_call_indexes(run, rule.before), _find_call_indexes(run, rule.after)
        if not _has_all_calls(run):
            yield Check(name, None, NO_TOOL_CALLS)
        elif before and after:
            evidence = f"{rule.before.tool} is call {before[0] + 1}, and {rule.after.tool} is call {after[0] + 1}"
            yield Check(name, before[0] < after[0], evidence)
        else:
            yield Check(name, False, f"no matching call of {(rule.after if before else rule.before).tool}")


def _has_all_calls(run: Replay) -> bool:
    return run.answer is not None and run.phases["continuation"].has_all_tool_calls


def _find_call_indexes(run: Replay, tool_filter: ToolFilter) -> list[int]:
    calls = sorted((run.continuation and run.continuation.tool_calls) or (), key=lambda call: call.order)
    return [index for index, call in enumerate(calls) if _matches_call(tool_filter, call)]


def _matches_call(tool_filter: ToolFilter, call: ToolCall) -> bool:
    if tool_filter.tool not in (call.name, call.kind, call.tool):
        return False
    if tool_filter.input_match is None:
        return True
    encoded_input = msgspec.json.encode(call.target if call.input is None else call.input).decode()
    return search_pattern(tool_filter.input_match, encoded_input) is not None


def _is_within_bounds(count: int, rule: TextPattern | ToolUse) -> bool:
    return rule.min <= count and (rule.max is None or count <= rule.max)


def _describe_bounds(rule: TextPattern | ToolUse) -> str:
    if rule.max is None:
        return f"expected at least {rule.min}"
    return f"expected {rule.min}" if rule.min == rule.max else f"expected {rule.min} to {rule.max}"
