"""Whether instruction files and skills reached the model, and whether the agent invoked the skills."""

import re
from collections.abc import Iterable, Iterator
from heapq import nlargest

from tracebench.graders.checks import NO_TOOL_CALLS
from tracebench.graders.grade import Check, InstructionActivation, SkillActivation
from tracebench.graders.replay import Replay
from tracebench.parsers.phase import get_parser
from tracebench.trajectory import Part, ToolCall, Trajectory

# A client may drop comments and front matter, expand imports and truncate, so a file is identified by some lines.
_SAMPLE_LINE_COUNT = 8
_HIDDEN_TEXT = re.compile(r"\A---\n.*?\n---\n|<!--.*?-->", re.DOTALL)
_SKILL_PATH = re.compile(r"([^/\s\"']+)/SKILL\.md")
_LISTED_NAME = re.compile(r"^- (\S+?)(?: \(\S+\))?(?::\s|:?$)|<name>([^<]*)</name>", re.MULTILINE)
# Codex adds the body of a skill that the prompt mentions as `$NAME`, and Claude Code that of `/NAME`.
_INSERTED_BODY = re.compile(r"\A<skill>\s*<name>([^<]*)</name>|^Base directory for this skill: .*/(.+)$", re.MULTILINE)


def evaluate_instructions(run: Replay) -> list[InstructionActivation]:
    """Return, for each of the arm's `instructions`, whether a request of `run` contained it."""
    files = run.wiring.instructions if run.wiring else []
    texts = [part.text for part in _iter_input_parts(run.phases.values())] if files else []
    activations = []
    for file in files:
        lines = nlargest(_SAMPLE_LINE_COUNT, map(str.strip, _HIDDEN_TEXT.sub("", file.text).splitlines()), key=len)
        lines = [line for line in lines if 2 * len(line) >= len(lines[0]) and line and not line.startswith("@")]
        is_found = any(line in text for line in lines for text in texts)
        delivered = is_found or (False if lines and _has_all_requests(run) else None)
        activations.append(InstructionActivation(name=file.name, delivered=delivered))
    return activations


def evaluate_skills(run: Replay) -> list[SkillActivation]:
    """Return, for each installed skill, whether a request of `run` listed it and whether the agent invoked it."""
    if not (run.wiring and run.wiring.skills):
        return []
    parser = get_parser(run.header.client)
    sources = (source for part in _iter_input_parts(run.phases.values()) for source in parser.iter_sources(part))
    listed_names = {
        name
        for source in sources
        if source.channel == "skill"
        for name in (source.origin, *parse_listed_names(source.text))
    }
    return [
        SkillActivation(
            name=name,
            delivered=_contains_skill(run, listed_names, name) or (False if _has_all_requests(run) else None),
            invoked=is_skill_invoked(run, name, run.phases.values()),
        )
        for name in dict.fromkeys(run.wiring.skills)
    ]


def check_skills(run: Replay) -> Iterator[Check]:
    """Yield a check for each expected and forbidden skill that the arm has: whether the continuation invoked it."""
    for prefix, names, is_expected in (
        ("skill", run.scenario.expected_skills, True),
        ("no_skill", run.scenario.forbidden_skills, False),
    ):
        for name in names:
            invoked = is_skill_invoked(run, name, [run.continuation] if run.continuation else [])
            if not (invoked or has_skill(run, name)):
                continue
            if invoked is None or not (invoked or run.completed):
                yield Check(f"{prefix}:{name}", None, NO_TOOL_CALLS)
            else:
                yield Check(f"{prefix}:{name}", invoked == is_expected, "invoked" if invoked else "never invoked")


def iter_skill_warnings(run: Replay) -> Iterator[str]:
    """Yield a warning for each skill of the scenario that an arm with other skills lacks, as after a misspelling."""
    if run.wiring and run.wiring.skills:
        for name in (*run.scenario.expected_skills, *run.scenario.forbidden_skills):
            if not has_skill(run, name):
                yield f"The arm has no skill {name}, so its check was skipped."


def has_skill(run: Replay, name: str) -> bool:
    """Return whether the skill `name` was installed in `run`, or its client reported it as loaded."""
    names = [skill for phase in run.phases.values() for skill in phase.loaded.skills or ()]
    return _contains_skill(run, [*names, *(run.wiring.skills if run.wiring else ())], name)


def is_skill_invoked(run: Replay, name: str, phases: Iterable[Trajectory]) -> bool | None:
    """Return whether the agent loaded the skill `name` in `phases`, or None if their tool calls are incomplete."""
    phases = list(phases)
    names = [skill for phase in phases for call in phase.tool_calls or () for skill in list_invoked_skills(call)]
    for part in _iter_input_parts(phases):
        if part.kind == "text" and part.role == "user":
            names += map("".join, _INSERTED_BODY.findall(part.text))
    if _contains_skill(run, names, name):
        return True
    return False if phases and all(phase.has_all_tool_calls for phase in phases) else None


def list_invoked_skills(call: ToolCall) -> list[str]:
    """Return the skills that `call` loaded: with the client's skill tool or, as Codex does, by reading SKILL.md."""
    if call.failed or call.refused:
        return []
    if call.kind in ("read", "shell"):
        text = call.input_text
        return _SKILL_PATH.findall(text) if "/SKILL.md" in text else []
    if call.kind == "other" and call.name.lower().endswith("skill") and isinstance(call.input, dict):
        return [str(call.input.get("skill") or call.input.get("name") or "").removeprefix("/")]
    return []


def parse_listed_names(listing: str) -> list[str]:
    """Return the names in a client's `listing` of skills, in order."""
    return list(map("".join, _LISTED_NAME.findall(listing)))


def _contains_skill(run: Replay, names: Iterable[str], name: str) -> bool:
    """Return whether one of `names` is the skill `name`, with or without its plugin, by directory or declared name."""
    directory_names = {declared: key for key, declared in (run.wiring.skill_names if run.wiring else {}).items()}

    def split_name(full_name: str) -> tuple[str, str]:
        plugin, _, skill = full_name.rpartition(":")
        return plugin, directory_names.get(skill, skill)

    plugin, skill = split_name(name)
    return any(
        skill == other_skill and (plugin == other_plugin or not (plugin and other_plugin))
        for other_plugin, other_skill in map(split_name, names)
    )


def _iter_input_parts(phases: Iterable[Trajectory]) -> Iterator[Part]:
    for phase in phases:
        yield from (part for call in phase.model_calls or () for part in call.new_parts if part.role != "assistant")


def _has_all_requests(run: Replay) -> bool:
    return run.completed and all(phase.has_all_requests for phase in run.phases.values())
