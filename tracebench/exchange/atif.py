"""Converts one phase of a run to the Agent Trajectory Interchange Format, v1.8."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from tracebench.graders.replay import Replay
from tracebench.log.events import Phase
from tracebench.parsers.metrics import compute_metrics
from tracebench.trajectory import Injection, Message, ToolCall, Trajectory

Json = dict[str, Any]
Entry = Message | ToolCall | Injection

_EPOCH = datetime.fromtimestamp(0, UTC)


def to_atif(run: Replay, phase: Phase) -> Json:
    """Return `phase` of `run` as an ATIF document.

    Unknown values are omitted. Hooks and the metric contract have no ATIF field, so they go in `extra`.
    """
    trajectory = run.phases.get(phase) or Trajectory(provider=run.header.client)
    name = f"{run.id}-{phase}"
    entries: list[Entry] = [*trajectory.messages, *(trajectory.tool_calls or []), *(trajectory.injections or [])]
    threads: dict[str | None, list[Entry]] = {None: []}
    for entry in sorted(entries, key=lambda entry: entry.order):
        threads.setdefault(getattr(entry, "agent", None), []).append(entry)
    subagents = {agent: f"{name}-{index}" for index, agent in enumerate(threads) if agent is not None}

    def create_document(thread: str | None) -> Json:
        steps = [_create_step(entry, subagents) for entry in threads[thread]]
        steps = steps or [{"source": "system", "message": "The run holds no conversation."}]
        model = run.stamp.model if thread is None else None
        return {
            "schema_version": "ATIF-v1.8",
            "session_id": trajectory.session_id or name,
            "trajectory_id": name if thread is None else subagents[thread],
            "agent": _omit_none(
                name=run.header.client, version=run.stamp.client_version or "unknown", model_name=model
            ),
            "steps": [{"step_id": index, **step} for index, step in enumerate(steps, 1)],
        }

    extra = {
        "run": run.id,
        "phase": phase,
        **{key: getattr(run.header, key) for key in ("batch", "scenario", "arm", "repetition", "tier")},
        "completed": trajectory.completed,
        "metrics": compute_metrics(trajectory, run.arm.document_pattern),
        "hooks": trajectory.hooks,
    }
    return create_document(None) | _omit_none(
        final_metrics=dict(_iter_final_metrics(trajectory)) or None,
        subagent_trajectories=list(map(create_document, subagents)) or None,
        extra={"tracebench": msgspec.to_builtins(extra)},
    )


def _create_step(entry: Entry, subagents: dict[str, str]) -> Json:
    """Return the ATIF step for `entry`. `subagents` maps each subagent to its trajectory id."""
    match entry:
        case Message():
            source = "user" if entry.role == "user" else "agent"
            return _omit_none(source=source, message=entry.text, timestamp=_format_timestamp(entry.time))
        case Injection():
            text = entry.delivered_text
            extra = {"injected_by": entry.channel}
            return _omit_none(source="system", message=text, timestamp=_format_timestamp(entry.time), extra=extra)
    arguments = entry.input if isinstance(entry.input, dict) else _omit_none(input=entry.input)
    # A client that gives a subagent no id identifies it by the call that started it.
    trajectory_id = subagents.get(entry.subagent or "") or subagents.get(entry.id)
    delegated = [{"trajectory_id": trajectory_id}] if trajectory_id else None
    result = _omit_none(content=entry.result, subagent_trajectory_ref=delegated)
    return _omit_none(
        source="agent",
        message="",
        timestamp=_format_timestamp(entry.start),
        tool_calls=[{"tool_call_id": entry.id, "function_name": entry.name, "arguments": arguments}],
        observation={"results": [{"source_call_id": entry.id, **result}]} if result else None,
        extra={"kind": entry.kind, "failed": entry.failed, "refused": entry.refused},
    )


def _iter_final_metrics(trajectory: Trajectory) -> Iterator[tuple[str, float]]:
    tokens = trajectory.all_model_tokens
    if tokens.total is not None and tokens.output_tokens is not None:
        yield "total_prompt_tokens", tokens.total - tokens.output_tokens  # ATIF counts cached input inside it.
    yield from _omit_none(
        total_completion_tokens=tokens.output_tokens,
        total_cached_tokens=tokens.cache_read_input_tokens,
        total_cost_usd=trajectory.cost_usd,
    ).items()


def _format_timestamp(time: int | None) -> str | None:
    try:
        return (_EPOCH + timedelta(microseconds=time)).isoformat() if time else None
    except OverflowError:
        return None


def _omit_none(**values: Any) -> Json:
    return {key: value for key, value in values.items() if value is not None}
