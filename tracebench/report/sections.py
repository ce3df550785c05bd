"""Build the sections of the full report from blocks."""

from collections.abc import Iterator, Sequence

from tracebench.compare.analysis import BREAKDOWN_SCOPES
from tracebench.compare.comparability import STAMP_ITEMS
from tracebench.compare.metrics import HEADLINE_METRICS, METRICS
from tracebench.compare.result import ActivationTotal, ArmResult, Cell, Comparison, Proportion, Rate, Report
from tracebench.compare.series import count_occurrences
from tracebench.report import blocks, effects
from tracebench.report.blocks import Block, Bullets, Section, Table, truncate_table
from tracebench.report.judges import build_trial_tables, describe_judge
from tracebench.report.playback import build_playback_tables
from tracebench.report.profile import build_profile_blocks
from tracebench.text import format_count

MARKS = {"pass": "✓", "fail": "✗", "cut_short": "⧖", "left_out": "?"}
_MARK_LEGEND = "{pass} passed, {fail} failed, {cut_short} cut short by a timeout or limit, {left_out} left out."
_MAX_MARKS = 20
_MAX_STAMP_VALUES = 3

_TIME_METRICS = (
    *("duration_ms", "api_duration_ms", "first_response_ms", "hook_latency_ms", "hook_retrieval_ms", "hook_capture_ms"),
    *("mcp_start_ms", "mcp_query_ms", "context_command_ms", "setup_duration_ms", "validator_ms"),
)
_COST_METRICS = ("cost_usd", "setup_cost_usd", "run_cost_usd")
_TOKEN_METRICS = (
    *("total_tokens", "total_input_tokens", "input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"),
    *("output_tokens", "parent_tokens", "subagent_tokens", "addon_tokens", "setup_total_tokens", "run_total_tokens"),
    "model_requests",
)
_TOOL_METRICS = (
    *("tool_calls", "repeated_tool_calls", "refused_tool_calls", "redundant_reads", "duplicate_searches"),
    "delegations",
)
_ADDON_METRICS = (
    *("hook_events", "injected_context_bytes", "truncated_context_bytes", "retrieved_documents"),
    "addon_peak_memory_bytes",
)
_FACT_STATUS_TITLES = {
    "hook": "Recalled, from a hook",
    "mcp": "Recalled, from an MCP result",
    "context": "Recalled, from the context command",
    "memory": "Recalled, from native memory",
    "instructions": "Recalled, from instructions",
    "skill": "Recalled, from a skill",
    "read": "Recalled, from a file or command",
    "prompt": "Recalled, from the prompt",
    "unknown": "Recalled, source unknown",
    "ignored": "Missed, though delivered",
    "undelivered": "Missed, never delivered",
    "missed": "Missed, delivery unknown",
}


def build_headline_blocks(report: Report) -> Iterator[Block]:
    """Yield the blocks that follow `report.answer`: the headline metrics and the gates."""
    comparisons = [comparison for comparison in report.comparisons if comparison.headline]
    if comparisons:
        yield from effects.build_primary_tables(report)
        yield from blocks.build_comparison_tables(report, comparisons)
        yield from effects.build_generalization_tables(report)
        yield from blocks.build_verdict_notes(comparisons)
    else:
        yield from blocks.build_statistics_blocks(report, HEADLINE_METRICS)
    yield from map(describe_judge, report.judges)
    yield from build_playback_tables(report)
    yield from blocks.build_gate_blocks(report)


def build_sections(report: Report, *, with_outcome_table: bool = True) -> list[Section]:
    """Return the sections of `report`. A format that draws the outcome grid passes `with_outcome_table=False`."""
    outcome_blocks = list(_build_outcome_blocks(report))
    if with_outcome_table:
        outcome_blocks = [build_outcome_table(report), _MARK_LEGEND.format(**MARKS), *outcome_blocks]
    return [
        Section("Validity", [*_build_validity_blocks(report), *build_trial_tables(report.judges)]),
        Section("Scenario Outcomes", outcome_blocks),
        Section("Activation", [*_build_activation_tables(report), *_build_metric_blocks(report, _ADDON_METRICS)]),
        Section("Time", [*_build_metric_blocks(report, _TIME_METRICS), *blocks.describe_tap_overhead(report)]),
        Section("Cost", [*_build_metric_blocks(report, _COST_METRICS), *_build_pareto_table(report)]),
        Section("Tokens", list(_build_metric_blocks(report, _TOKEN_METRICS))),
        Section("Profile", list(build_profile_blocks(report.profile))),
        Section("Tool Totals", [*_build_metric_blocks(report, _TOOL_METRICS), *_build_tool_table(report)]),
        Section("Reproducibility", list(_build_reproducibility_blocks(report))),
    ]


def _build_validity_blocks(report: Report) -> Iterator[Block]:
    yield Bullets([f"Validity: {report.validity.verdict}.", *report.validity.notes])
    if report.validity.warnings:
        yield Bullets(report.validity.warnings, warning=True)
    rows = [
        [arm.name, arm.tier, *map(str, (arm.runs, arm.passed, arm.failed, arm.cut_short, arm.left_out, arm.replaced))]
        for arm in report.arms
    ]
    yield Table(["Arm", "Tier", "Runs", "Passed", "Failed", "Cut short", "Left out", "Replaced"], rows, range(2, 8))


def _build_metric_blocks(report: Report, metrics: Sequence[str]) -> Iterator[Block]:
    yield from blocks.build_statistics_blocks(report, metrics)
    comparisons = [comparison for name in metrics for comparison in report.comparisons if comparison.metric == name]
    yield from blocks.build_comparison_tables(report, comparisons, collapsed=len(comparisons) > len(report.pairs))
    yield from _build_additional_notes(report, comparisons)


def _build_additional_notes(report: Report, comparisons: Sequence[Comparison]) -> Iterator[Block]:
    """Yield the verdict notes of `comparisons`, unless the headline blocks already have all their reasons."""
    displayed = [comparison for comparison in comparisons if comparison.value is not None]
    headline_reasons = {comparison.reason for comparison in report.comparisons if comparison.headline}
    if any(not comparison.verdict and comparison.reason not in headline_reasons for comparison in displayed):
        yield from blocks.build_verdict_notes(displayed)


def build_outcome_table(report: Report) -> Table:
    """Return the table of scenarios by arms, with one mark per run."""
    cells = {(cell.scenario, cell.arm): _format_marks(cell) for cell in report.cells}
    rows = []
    for scenario in report.scenarios:
        name = f"{scenario.id} (negative control)" if scenario.negative_control else scenario.id
        rows.append([name, *(cells.get((scenario.id, arm.name), "not run") for arm in report.arms)])
    return Table(["Scenario", *(arm.name for arm in report.arms)], rows)


def _format_marks(cell: Cell) -> str:
    marks = [MARKS.get(run.standing) or MARKS[run.outcome] for run in cell.runs if run.standing != "replaced"]
    score = f"{marks.count(MARKS['pass'])}/{cell.figures['pass_rate'].n}"
    if len(marks) <= _MAX_MARKS:
        return f"{''.join(marks)} {score}"
    return f"{score} ({', '.join(f'{count} {mark}' for mark, count in count_occurrences(marks).items())})"


def build_reliability_table(report: Report) -> Table:
    k = report.arms[0].reliability.k
    format_rate = METRICS["pass_rate"].format_value
    rows = [
        [
            arm.name,
            *map(format_rate, (arm.reliability.pass_at_1, arm.reliability.pass_at_k, arm.reliability.pass_all_k)),
            blocks.format_statistic("recall", arm.figures["recall"]),
        ]
        for arm in report.arms
    ]
    return Table(["Arm", "pass@1", f"pass@k (k={k})", f"pass^k (k={k})", "Recall"], rows, range(1, 5))


def _build_outcome_blocks(report: Report) -> Iterator[Block]:
    yield build_reliability_table(report)
    rows = []
    for cell in report.cells:
        explanations = (run.explanation for run in cell.runs if run.outcome != "pass" and run.standing != "replaced")
        for explanation, run_count in count_occurrences(explanations).items():
            rows.append([cell.scenario, cell.arm, str(run_count), explanation])
    headings = ["Scenario", "Arm", "Runs", "Why"]
    yield from truncate_table(Table(headings, rows, range(2, 3), "Runs that did not pass", collapsed=True))

    comparisons_by_scope = [
        [comparison for comparison in report.breakdowns if comparison.scope == scope] for scope in BREAKDOWN_SCOPES
    ]
    comparisons_by_scope.append(
        [comparison for comparison in report.scenario_comparisons if comparison.metric in ("pass_rate", "total_tokens")]
    )
    displayed = []
    for comparisons in comparisons_by_scope:
        if len({comparison.group for comparison in comparisons}) > 1:
            displayed += comparisons
            for table in blocks.build_comparison_tables(report, comparisons, collapsed=True):
                yield from truncate_table(table, 2 * blocks.MAX_ROWS)
    yield from _build_additional_notes(report, displayed)


def _format_drift(total: ActivationTotal) -> str:
    return "no MCP server" if total.valid and not total.servers else total.drift.format_counts()


def _format_integer(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def _build_activation_tables(report: Report) -> Iterator[Table]:
    totals = {arm.name: arm.activation for arm in report.arms}
    labels = {True: "valid", False: "failed", None: "unverified"}
    rows = [[arm, labels[total.valid], str(total.failures), _format_drift(total)] for arm, total in totals.items()]
    yield Table(["Arm", "Activation", "Failed runs", "Runs that searched for a tool first"], rows, range(2, 4))

    rows = [[arm, str(count), problem] for arm, total in totals.items() for problem, count in total.problems.items()]
    yield from truncate_table(Table(["Arm", "Runs", "Problem"], rows, range(1, 2), "Problems"))

    rows = []
    for arm, total in totals.items():
        for hook in total.hooks:
            fired_in = "not tapped" if hook.fired_in is None else f"{hook.fired_in}/{hook.runs}"
            counts = map(_format_integer, (hook.fired, hook.failed, hook.timed_out))
            rows.append([arm, hook.name, hook.event, fired_in, *counts])
    if rows:
        headings = ["Arm", "Hook", "Event", "Fired in runs", "Calls", "Failed", "Timed out"]
        yield Table(headings, rows, range(3, 7), "Hooks, over both phases")

    rows = []
    for arm, total in totals.items():
        for server in total.servers:
            proportions = (server.connected, server.called, server.searched, server.functional)
            rows.append([arm, server.name, *map(Proportion.format_counts, proportions)])
    if rows:
        headings = ["Arm", "MCP server", "Connected", "Called", "Searched", "Functional"]
        yield Table(headings, rows, range(2, 6), "MCP servers, in runs")
    yield from _build_skill_tables(report)

    rows = [
        [title, *(str(total.facts.get(status, 0)) for total in totals.values())]
        for status, title in _FACT_STATUS_TITLES.items()
        if any(status in total.facts for total in totals.values())
    ]
    if rows:
        yield Table(["Expected facts", *totals], rows, range(1, len(totals) + 1))


def _build_pareto_table(report: Report) -> Iterator[Table]:
    pareto = report.pareto
    if len(pareto.points) < 2 or not pareto.scenarios:
        return
    cost = METRICS[pareto.cost_metric]
    format_rate = METRICS["pass_rate"].format_value
    labels = {True: "yes", False: "no", None: "unknown"}
    rows = [
        [point.arm, cost.format_value(point.cost), format_rate(point.pass_rate), labels[point.on_front]]
        for point in pareto.points
    ]
    title = f"{cost.title} against accuracy, over {format_count(pareto.scenarios, 'shared scenario')}"
    yield Table(["Arm", cost.title, "Pass rate", "On the Pareto front"], rows, range(1, 3), title)


def _build_skill_tables(report: Report) -> Iterator[Table]:
    rows = [
        [arm.name, file.name, file.delivered.format_counts()]
        for arm in report.arms
        for file in arm.activation.instructions
    ]
    if rows:
        yield Table(["Arm", "File", "Reached the model"], rows, range(2, 3), "Instruction files, in runs")
    rows = [
        [
            arm.name,
            skill.name,
            skill.delivered.format_counts(),
            skill.invoked.format_counts(),
            _format_rate(skill.precision),
            _format_rate(skill.recall),
        ]
        for arm in report.arms
        for skill in arm.activation.skills
    ]
    if rows:
        headings = ["Arm", "Skill", "Reached the model", "Invoked", "Trigger precision", "Trigger recall"]
        yield Table(headings, rows, range(2, 6), "Skills, in runs")


def _format_rate(rate: Rate | None) -> str:
    if rate is None:
        return "not measured"
    return f"{rate.value:.0%} [{rate.low:.0%}, {rate.high:.0%}] ({rate.count}/{rate.total})"


def _build_tool_table(report: Report) -> Iterator[Table]:
    calls_by_arm = [{(tool.kind, tool.name): tool.calls for tool in arm.tools} for arm in report.arms]
    tools = sorted(
        set().union(*calls_by_arm), key=lambda tool: (-sum(calls.get(tool, 0) for calls in calls_by_arm), tool)
    )
    # `repeated_tool_calls` is known for exactly the runs that have individual calls, and not only a total.
    run_counts = [arm.figures["repeated_tool_calls"].n for arm in report.arms]
    rows = []
    for kind, name in tools:
        cells = [
            _format_integer(calls.get((kind, name), 0) if run_count else None)
            for calls, run_count in zip(calls_by_arm, run_counts, strict=True)
        ]
        rows.append([name, kind, *cells])
    headings = ["Tool", "Kind", *(f"{arm.name} (n={n})" for arm, n in zip(report.arms, run_counts, strict=True))]
    yield from truncate_table(Table(headings, rows, range(2, len(headings)), "Calls in all counted continuations"))


def _format_stamp_item(arm: ArmResult, item: str) -> str:
    values = arm.stamp[item]
    if values is None:
        return "not declared" if item in ("network_policy", "cache_state") else "unverified"
    if item in ("scenario", "settings_digest"):
        values = [value[:12] for value in values]
    text = "; ".join(values) if len(values) <= _MAX_STAMP_VALUES else f"{len(values)} values"
    return f"{text} (unverified in some runs)" if item in arm.unverified else text


def _build_reproducibility_blocks(report: Report) -> Iterator[Block]:
    rows = [[item.title, *(_format_stamp_item(arm, name) for arm in report.arms)] for name, item in STAMP_ITEMS.items()]
    rows.append(["Repetitions", *(str(arm.repetitions) for arm in report.arms)])
    yield Table(["Item", *(arm.name for arm in report.arms)], rows)
    yield (
        "Values are means per run, with equal weight per scenario, and cover the continuation unless labeled setup. "
        "Intervals are 95%, and verdicts are adjusted by Holm's method."
    )
    yield f"Compared by tracebench {report.tracebench_version}. Log digest: {report.log_digest or 'unknown'}"
