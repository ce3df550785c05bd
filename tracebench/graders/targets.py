"""The texts of a run that patterns and rubrics apply to."""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from tracebench.graders.checks import NO_ANSWER, NO_FILE, NO_PATCH, NO_TOOL_CALLS
from tracebench.graders.replay import Replay
from tracebench.suite.scenario import Target, TargetFile
from tracebench.trajectory import Trajectory


class MissingText(NamedTuple):
    """The result and evidence of a check whose target has no text."""

    passed: bool | None
    evidence: str


def get_target_text(run: Replay, target: Target) -> str | MissingText:
    """Return the text of `target` in `run`."""
    if isinstance(target, TargetFile):
        if target.file not in run.files:
            return MissingText(None, NO_FILE)
        content = run.files[target.file]
        if content is None:
            return MissingText(False, f"{target.file} does not exist")
        return content.decode(errors="replace")
    if target == "created_files":
        if run.patch is None:
            return MissingText(None, NO_PATCH)
        return "\n".join(run.patch.exclude_paths(run.arm.ignore_changes).created_files)
    if run.answer is None:
        return MissingText(None, NO_ANSWER)
    if target == "answer":
        return run.answer
    trajectory = run.phases["continuation"]
    if not trajectory.has_all_tool_calls:
        return MissingText(None, NO_TOOL_CALLS)
    blocks = [block for _, block in sorted(_iter_blocks(trajectory), key=itemgetter(0))]
    return msgspec.json.Encoder().encode_lines([*blocks, {"type": "result", "result": run.answer}]).decode()


def _iter_blocks(trajectory: Trajectory) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the sort key and content block of each reply and tool call. Without ids, equal runs have equal traces."""
    for message in trajectory.messages:
        if message.role == "assistant" and message.agent is None:
            yield message.order, {"type": "text", "text": message.text}
    for call in trajectory.tool_calls or ():
        yield call.order, {"type": "tool_use", "name": call.name, "input": call.input or call.target}
        yield call.order, {"type": "tool_result", "content": call.result, "is_error": call.failed or call.refused}
