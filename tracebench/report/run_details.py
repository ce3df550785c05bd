"""The output of `show`: the outcome, activation, checks and timeline of one run."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from textwrap import wrap

from msgspec import Struct

from tracebench.errors import CorruptChainError
from tracebench.graders.canaries import redact_canaries
from tracebench.graders.grade import Activation, Grade, Provenance
from tracebench.graders.judgements import list_reasons
from tracebench.grading.cache import load_grade, replay_run
from tracebench.grading.custom import GraderSource
from tracebench.log.store import Store
from tracebench.report.playback import describe_playback
from tracebench.report.timeline import Step, Timeline
from tracebench.text import format_count, format_one_line
from tracebench.trajectory import Metrics

_MAX_CHECKS = 8
_MAX_STEPS = 12
_MAX_REFUSED_CALLS = 4
_TITLE_WIDTH = 12
_CHANNEL_NAMES = {
    "hook": "a hook",
    "mcp": "an MCP result",
    "context": "the context command",
    "memory": "native memory",
    "read": "a file or command that the agent read",
    "prompt": "the prompt",
    "instructions": "instructions",
    "skill": "a skill",
}


class RunDetails(Struct, kw_only=True):
    grade: Grade
    answer: str | None = None
    timeline: list[Step] = []
    notes: list[str] = []


def load_run_details(
    store: Store, run_id: str, grading: int | None = None, graders: Iterable[GraderSource] = ()
) -> RunDetails:
    """Return the details of the run whose id starts with `run_id`, under `grading` or else the current grading."""
    grade, notes = load_grade(store, run_id, grading, graders)
    details = RunDetails(grade=grade, notes=notes)
    with suppress(CorruptChainError):  # The grade already reports the corruption.
        run = replay_run(store, grade.run)
        details.answer = run.answer and redact_canaries(run.answer, run.scenario.canaries)
        details.timeline = Timeline(run).list_steps()
    if store.get_run(grade.run).is_recording:
        details.notes.append("This run is still recording, so its grade is not final.")
    return details


def format_run_details(details: RunDetails, width: int = 120, *, show_all: bool = False) -> str:
    """Return `details` as text of at most `width` columns. Lists and long rows are truncated unless `show_all`."""
    grade = details.grade
    client = " ".join(filter(None, (grade.client, grade.stamp.client_version, grade.stamp.model)))
    reason = f": {grade.invalid_reason}" if grade.invalid_reason else ""
    lines = [
        format_one_line(f"Run {grade.run}: scenario {grade.scenario}, arm {grade.arm}, repetition {grade.repetition}"),
        format_one_line(f"Batch {grade.batch}, tier {grade.tier}, {client}"),
        "",
        *wrap(format_one_line(f"{grade.outcome.upper()}{reason}. {grade.explanation}"), width),
        "",
    ]
    warnings = list(grade.warnings)
    if grade.replaced:
        warnings.append("Another attempt replaced this one.")
    provenance = [describe_provenance(fact) for fact in grade.provenance]
    refused_calls = [f"{step.name}  {step.text}" for step in details.timeline if step.status == "refused"]
    sections = {
        "Detail": [grade.detail] if grade.detail else [],
        "Warnings": warnings,
        "Playback": list(describe_playback(grade)),
        "Activation": list(describe_activation(grade.activation, grade.explanation)),
        "Checks": list(_format_checks(grade, show_all)),
        "Provenance": provenance if show_all else _truncate_rows(provenance, _MAX_CHECKS),
        "Refused": refused_calls if show_all else _truncate_rows(refused_calls, _MAX_REFUSED_CALLS),
        "Answer": [details.answer] if details.answer else [],
        "Judge": [f"{check.state} {check.name}: {reason}" for check, reason in list_reasons(grade.checks)],
        "Metrics": [f"{phase}: {_format_metrics(metrics)}" for phase, metrics in grade.metrics.items()],
        "Timeline": _format_steps(details.timeline, show_all),
    }
    row_width = width - _TITLE_WIDTH
    for title, rows in sections.items():
        if show_all or title in ("Detail", "Warnings", "Judge", "Activation", "Playback"):
            rows = [line for row in rows for line in wrap(row, row_width, subsequent_indent="  ")]
        for index, row in enumerate(rows):
            label = title if index == 0 else ""
            text = row if len(row) <= row_width else row[: row_width - 1] + "…"
            lines.append(label.ljust(_TITLE_WIDTH) + " ".join(text.splitlines()))
    return "\n".join(lines)


def describe_activation(activation: Activation, explanation: str) -> Iterator[str]:
    """Yield the lines that describe `activation`, omitting a problem that equals the grade's `explanation`."""
    if activation.valid is not None:
        yield "valid" if activation.valid else "invalid"
    yield from (problem for problem in activation.problems if problem != explanation)
    for hook in activation.hooks:
        if hook.fired is None:
            yield f"hook {hook.name}: not watched"
            continue
        line = f"hook {hook.name}: fired {hook.fired}"
        if hook.failed:
            line += f", failed {hook.failed}"
        if hook.timed_out:
            line += f", timed out {hook.timed_out}"
        if hook.undelivered_reason:
            line += f"; delivered nothing: {hook.undelivered_reason}"
        yield line
    labels = {True: "yes", False: "no", None: "unknown"}
    for server in activation.servers:
        states = (f"{key} {labels[getattr(server, key)]}" for key in ("connected", "called", "searched", "functional"))
        yield f"server {server.name}: {', '.join(states)}"
    for file in activation.instructions:
        yield f"instructions {file.name}: reached the model {labels[file.delivered]}"
    for skill in activation.skills:
        yield f"skill {skill.name}: reached the model {labels[skill.delivered]}, invoked {labels[skill.invoked]}"
    if activation.drift:
        yield "drift: the agent searched for tools before it used one of the arm's"


def describe_provenance(provenance: Provenance) -> str:
    """Return one line that says whether the fact of `provenance` is in the answer, and which channel delivered it."""
    channel = _CHANNEL_NAMES.get(provenance.channel or "")
    if provenance.channel in ("instructions", "skill") and provenance.origin:
        channel = f"{channel} ({provenance.origin})"
    if provenance.found:
        status = "forbidden, and present" if provenance.forbidden else "recalled"
        source = f"it came from {channel}" if channel else "its source is unknown"
        return f"{provenance.fact}: {status}; {source}"
    if provenance.delivered:
        cause = f"{channel or 'a request'} delivered it, and it was ignored"
    elif provenance.truncated:
        cause = "the add-on provided it, and the client truncated it"
    elif provenance.delivered is False:
        cause = "never delivered"
    else:
        cause = "no delivery was observed"
    return f"{provenance.fact}: missed; {cause}"


def _format_checks(grade: Grade, show_all: bool) -> Iterator[str]:
    """Yield a row per check of `grade`. Checks that did not pass come first and are never omitted."""
    checks = sorted(grade.checks, key=lambda check: check.passed is True)
    row_count = len(checks) if show_all else max(_MAX_CHECKS, sum(check.passed is not True for check in checks))
    for check in checks[:row_count]:
        evidence = check.evidence.splitlines()
        if len(evidence) > 2 and not show_all:
            evidence = [evidence[0], evidence[-1]]
        yield f"{check.state:7} {check.name}  {' … '.join(evidence)}"
    if len(checks) > row_count:
        yield f"and {len(checks) - row_count} more that pass"


def _format_metrics(metrics: Metrics) -> str:
    values_with_templates = (
        (metrics.all_model_tokens.total, "{:,} tokens"),
        (metrics.tool_calls, format_count(metrics.tool_calls or 0, "tool call")),
        (metrics.duration_ms and metrics.duration_ms / 1000, "{:,.1f} s"),
        (metrics.cost_usd, "${:.4f}"),
        (metrics.injected_context_bytes, "{:,} bytes injected"),
    )
    texts = [template.format(value) for value, template in values_with_templates if value is not None]
    return ", ".join(texts) or "unknown"


def _format_steps(steps: list[Step], show_all: bool) -> list[str]:
    """Return a row per displayed step, and one for each gap between them."""
    indices = range(len(steps)) if show_all else _select_step_indices(steps)
    rows = []
    previous_index = -1
    for index in indices:
        step = steps[index]
        if omitted_count := index - previous_index - 1:
            rows.append(f"… {format_count(omitted_count, 'step')}")
        offset = "" if step.at_ms is None else f"{step.at_ms / 1000:6.1f}s "
        description = " ".join(filter(None, (step.name, step.status and f"[{step.status}]", step.text)))
        rows.append(f"{step.phase or 'end':12} {offset}{step.kind:9} {description}")
        previous_index = index
    return rows


def _select_step_indices(steps: list[Step]) -> list[int]:
    """Return up to `_MAX_STEPS` sorted indices. Failed steps have priority, then the continuation's end and start."""
    failed_indices = [index for index, step in enumerate(steps) if step.status][: _MAX_STEPS // 2]
    continuation_indices = [index for index, step in enumerate(steps) if step.phase != "setup"]
    ranking = dict.fromkeys([*failed_indices, *continuation_indices[-3:], *continuation_indices, *range(len(steps))])
    return sorted(list(ranking)[:_MAX_STEPS])


def _truncate_rows(rows: list[str], max_count: int) -> list[str]:
    if len(rows) <= max_count:
        return rows
    return [*rows[: max_count - 1], f"and {len(rows) - max_count + 1} more"]
