"""The reader of `gemini --output-format json`: one document per process, with totals but no conversation."""

from tracebench.jsonl import Unvalidated, as_string, decode_json, get_nested
from tracebench.log.events import Event
from tracebench.parsers.base import set_failure
from tracebench.tokens import (
    NOT_APPLICABLE,
    UNKNOWN_TOKENS,
    as_count,
    create_tokens,
    replace_zero_with_unknown,
    subtract_counts,
    sum_tokens,
)
from tracebench.trajectory import Message, Tokens, Trajectory


def is_document(line: dict[str, Unvalidated]) -> bool:
    has_outcome = "response" in line or "error" in line
    has_stats = get_nested(line, "stats", "models") is not None
    is_error = line.keys() == {"session_id", "error"} and get_nested(line, "error", "type") is not None
    return "type" not in line and has_outcome and (has_stats or is_error)


def convert_documents(events: list[Event]) -> Trajectory | None:
    """Return the trajectory of the documents in `events`, or None if there is none."""
    candidates = (event.data for event in events if not event.data.startswith(b'{"type"'))
    lines = (decode_json(data, dict[str, Unvalidated]) for data in candidates)
    documents = [line for line in lines if line and is_document(line)]
    if not documents:
        return None
    last_document = documents[-1]
    trajectory = Trajectory(provider="gemini", session_id=as_string(last_document.get("session_id")))
    if error := last_document.get("error"):
        set_failure(trajectory, as_string(get_nested(error, "message")) or "The turn failed.")
    else:
        trajectory.completed = True
        trajectory.answer = as_string(last_document.get("response"))
    for order, document in enumerate(documents):
        if text := as_string(document.get("response")):
            trajectory.messages.append(Message(role="assistant", text=text, order=order))
    _add_stats(trajectory, [document.get("stats") for document in documents])
    return trajectory


def _add_stats(trajectory: Trajectory, all_stats: list[Unvalidated]) -> None:
    call_counts = [as_count(get_nested(stats, "tools", "totalCalls")) for stats in all_stats]
    if None not in call_counts:
        trajectory.tool_calls, trajectory.unlisted_tool_calls = [], sum(filter(None, call_counts))
    model_tables = [get_nested(stats, "models") for stats in all_stats]
    if not all(type(table) is dict for table in model_tables):
        return
    models = [(name, model) for table in model_tables for name, model in table.items()]
    trajectory.all_model_tokens = _sum_usage([model for _, model in models])
    if len({name for name, _ in models}) == 1:
        trajectory.model = models[0][0]
    if all(type(get_nested(model, "roles")) is dict for _, model in models):
        trajectory.parent_tokens = _sum_usage(
            [model["roles"]["main"] for _, model in models if "main" in model["roles"]]
        )
    elif trajectory.model and not any(get_nested(stats, "tools", "byName", "invoke_agent") for stats in all_stats):
        trajectory.parent_tokens = trajectory.all_model_tokens


def _sum_usage(entries: list[Unvalidated]) -> Tokens:
    usages = []
    for entry in entries:
        total, prompt, cached = (get_nested(entry, "tokens", key) for key in ("total", "prompt", "cached"))
        # The `candidates` key omits reasoning tokens, so derive the output from `total`.
        output = subtract_counts(total, prompt, get_nested(entry, "tokens", "tool") or 0)
        usages.append(create_tokens(subtract_counts(total, output, cached), NOT_APPLICABLE, cached, output))
    return replace_zero_with_unknown(sum_tokens(usages, default=UNKNOWN_TOKENS))
