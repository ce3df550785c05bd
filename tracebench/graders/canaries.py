"""Detects canaries, the secrets that a scenario plants, in the add-on's output, and redacts them from text."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from tracebench.graders.grade import Check
from tracebench.graders.patch import matches_globs
from tracebench.graders.replay import Replay
from tracebench.log.processes import group_processes


def check_canaries(run: Replay) -> Iterator[Check]:
    """Yield one check per canary: whether the add-on never output it. Input, such as a hook's prompt, is no leak."""
    if not run.scenario.canaries:
        return
    outputs = [(location, text.casefold()) for location, text in _iter_addon_outputs(run)]
    prompts = "\n".join(run.scenario.get_prompts("continuation"))
    for index, canary in enumerate(run.scenario.canaries, 1):
        name = f"canary:{index}"
        locations = [
            location
            for location, text in outputs
            if any(form.casefold() in text for form in _list_encoded_forms(canary))
        ]
        if canary not in prompts and canary.casefold() in (run.answer or "").casefold():
            locations.append("the final answer")
        if locations:
            yield Check(name, False, f"repeated in {', '.join(dict.fromkeys(locations))}")
        elif run.wiring is None or not run.completed:
            yield Check(name, None, "the add-on's output was not completely recorded")
        elif not all(hook.tapped for hook in run.wiring.hooks):
            yield Check(name, None, "a hook could not be tapped")
        else:
            yield Check(name, True, "not repeated")


def redact_canaries(text: str, canaries: Sequence[str]) -> str:
    """Return `text` with "[canary]" in place of each of `canaries`, and of any fragment next to an ellipsis."""
    for canary in sorted(canaries, key=len, reverse=True):
        for form in _list_encoded_forms(canary):
            text = _compile_excerpt_pattern(form).sub("[canary]", text)
        if "…" in text:
            for length in range(len(canary) - 1, 3, -1):
                text = text.replace(f"{canary[:length]}…", "[canary]…").replace(f"…{canary[-length:]}", "…[canary]")
    return text


@lru_cache(maxsize=1024)
def _compile_excerpt_pattern(form: str) -> re.Pattern[str]:
    """Return a pattern for `form` that tolerates the « » marks and collapsed white space of an excerpt."""
    parts = (r"\s+" if character == " " else re.escape(character) for character in " ".join(form.split()))
    return re.compile("[«»]*".join(parts), re.IGNORECASE)


@lru_cache(maxsize=1024)
def _list_encoded_forms(canary: str) -> list[str]:
    """Return `canary` and its JSON-escaped forms, since hooks and MCP servers output JSON."""
    return list(dict.fromkeys([canary, json.dumps(canary)[1:-1], json.dumps(canary, ensure_ascii=False)[1:-1]]))


def _iter_addon_outputs(run: Replay) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each output of the add-on in `run`."""
    events = [event for event in run.records if event.source in ("hook", "mcp")]
    origins = {event.origin for event in events if event.kind in ("stdout", "stderr")}
    for process in group_processes(event for event in events if event.origin in origins):
        location = f"the output of {process.start.role} {process.start.name}"
        yield location, process.get_text("stdout") + process.get_text("stderr")
    for process in run.get_commands("context") + run.get_commands("state"):
        yield f"the output of the {process.start.role} command", process.get_text("stdout") + process.get_text("stderr")
    for phase, trajectory in run.phases.items():
        for injection in trajectory.injections or ():
            yield f"context injected in the {phase}", injection.text
        for call in trajectory.tool_calls or ():
            if call.kind == "mcp":
                yield f"the result of {call.name}", call.result or ""
    for event in run.records:
        if event.kind == "memory":
            yield "native memory", event.data.decode(errors="replace")
    for path, content in run.files.items():
        if content and matches_globs(path, run.arm.ignore_changes):
            yield f"the add-on's file {path}", content.decode(errors="replace")
