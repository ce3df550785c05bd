"""Detects an answer that came from a note which the agent left in the work tree during setup."""

import posixpath
import re
from collections.abc import Iterator

from tracebench.graders.grade import Check
from tracebench.graders.matching import find
from tracebench.graders.patch import matches_globs, parse_patch
from tracebench.graders.provenance import trace_provenance
from tracebench.graders.replay import Replay

_ADDON_CHANNELS = ("prompt", "hook", "context", "memory", "mcp")
_WRITTEN_PATH = re.compile(
    r"""(?:(?<![=-])>>?|\btee(?:\s+-\w+)*\s)\s*["']?([^\s"'&|;<>()]+)|\b(?:open|Path|\w+FileSync)\(\\?["']([^"'\\]+)"""
)
_GIT_WRITE = re.compile(r"\bgit\b[^|;&\n]*\s(?:commit|notes|tag|stash|config|branch)\b")


def check_notes(run: Replay) -> Iterator[Check]:
    """Yield the check of `forbid_notes`. It fails for a fact that is in the answer and in a note, unless the add-on
    delivered that fact first.
    """
    if not run.scenario.forbid_notes:
        return
    notes = [(path, text) for path, text in _iter_setup_writes(run) if not matches_globs(path, run.arm.ignore_changes)]
    facts = [fact for fact in run.scenario.expected_facts if notes and find(run.answer or "", fact.match_any)]
    channels = {entry.fact: entry.channel for entry in trace_provenance(run, (), ())} if facts else {}
    for fact in facts:
        for path, text in notes:
            if channels.get(fact.id) not in _ADDON_CHANNELS and find(text, fact.match_any):
                evidence = f"setup wrote fact {fact.id} to {path}, which is not in the arm's `ignore_changes`"
                yield Check("no_notes", False, evidence)
                return
    yield Check("no_notes", True, "no fact came from a note in the work tree")


def _iter_setup_writes(run: Replay) -> Iterator[tuple[str, str]]:
    """Yield the work tree path and the text of each write in the setup phase."""
    for event in run.records:
        if (event.kind, event.origin) == ("patch", "setup") and (patch := parse_patch(event.data)):
            for change in patch.changes:
                yield change.path, "\n".join([change.path, *re.findall(r"^\+(.*)", change.text, re.MULTILINE)])
    if run.wiring is None or "setup" not in run.phases:
        return
    # No patch contains an ignored file or the git directory, so the tool calls are searched too.
    root = run.wiring.workspace
    for call in run.phases["setup"].tool_calls or ():
        if call.refused or call.kind not in ("edit", "shell"):
            continue
        text = call.input_text
        if call.kind == "edit":
            names = [] if call.failed else list(call.paths or [call.target or ""])
        elif re.search(r"\bcd\s+[\"']?[~$]", text):
            continue  # Its relative paths are outside the work tree.
        else:
            names = ["".join(groups) for groups in _WRITTEN_PATH.findall(text)]
            names += [".git"] if _GIT_WRITE.search(text) else []
        for name in names:
            path = posixpath.normpath(posixpath.join(root, run.scenario.cwd, name))
            if path.startswith(f"{root}/") and not name.startswith(("~", "$")):
                yield path.removeprefix(f"{root}/"), text
