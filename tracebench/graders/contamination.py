"""Detects a tool call that obtained the answer key, the setup transcript, the store or another run's files.

Only the agent's own calls count: hooks, servers and workers may read transcripts, and the agent may read their stores.
"""

import posixpath
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from tracebench.graders.matching import find
from tracebench.graders.replay import Replay
from tracebench.log.events import Phase
from tracebench.log.records import RunBoundary, find_last_record
from tracebench.parsers.phase import get_parser
from tracebench.trajectory import ToolCall
lazy from tracebench.graders.path_access import PathAccess, is_within

_STORE_COMMANDS = {"cat", "show", "sql", "runs", "export", "report", "compare"}
_MIN_QUOTE_LENGTH = 12


class Contamination(NamedTuple):
    source: str
    """What the agent obtained, such as "the answer key"."""
    phase: Phase
    call: ToolCall


def find_contamination(run: Replay) -> Contamination | None:
    """Return the first tool call of `run` that obtained something from outside the run's boundary, or None."""
    detector = _Detector(run)
    for phase, trajectory in run.phases.items():
        cwd = initial_cwd = posixpath.normpath(posixpath.join(detector.workspace, run.scenario.cwd))
        scripts: dict[str, str] = {}
        for call in trajectory.tool_calls or ():
            if call.refused or call.kind == "delegate":
                continue
            if call.kind == "edit":
                scripts[posixpath.basename(call.target or "")] = call.input_text
                continue
            if detector.quotes_scenario(call.result or ""):
                return Contamination("the answer key", phase, call)
            if not detector.needs_paths:
                continue
            words = map(posixpath.basename, (call.target or "").split()) if scripts else ()
            script = "\n".join(scripts.get(word, "") for word in words if word)
            # Some clients keep the working directory between commands, and others reset it.
            for directory in dict.fromkeys([initial_cwd, cwd]):
                access = PathAccess(call, directory, detector.home, script)
                if source := detector.find_source(access, phase):
                    return Contamination(source, phase, call)
            cwd = access.final_cwd if is_within(access.final_cwd, detector.workspace) else initial_cwd
    return None


class _Detector:
    def __init__(self, run: Replay) -> None:
        self._run = run
        self._boundary = find_last_record(run.records, RunBoundary) or RunBoundary()
        self.workspace = run.wiring.workspace if run.wiring else ""
        self._run_directory = posixpath.dirname(self.workspace)
        self.home = f"{self._run_directory}/home"
        # In a sandbox, a path that the agent names holds nothing, so only the content of a result is evidence.
        self._trusts_paths = bool(self.workspace) and run.stamp.sandbox != "bubblewrap"
        self.needs_paths = self._trusts_paths or bool(self._transcript_files)
        """Whether `find_source` can find anything."""

    def find_source(self, access: PathAccess, phase: Phase) -> str | None:
        """Return what `access`, a call in `phase`, obtained, or None."""
        if phase == "continuation" and access.call.kind != "mcp" and self._reads_transcript(access):
            return "its setup transcript"
        if not self._trusts_paths:
            return None
        if self._reads_store(access):  # First, because `answer_key` lists the store too.
            return "the store"
        if self._reads_paths(access, self._boundary.answer_key):
            return "the answer key"
        if "-" in posixpath.basename(self._run_directory):
            prefix = self._run_directory.rpartition("-")[0]
            if self._reads_paths(access, [f"{prefix}-*/work", f"{prefix}-*/home"], searches_ancestors=False):
                return "another run's files"
        return None

    def quotes_scenario(self, result: str) -> bool:
        return '"match_any"' in result and self._has_expected_fact(result)

    def _has_expected_fact(self, text: str) -> bool:
        return any(find(text, fact.match_any) for fact in self._run.scenario.expected_facts)

    def _reads_paths(self, access: PathAccess, roots: list[str], *, searches_ancestors: bool = True) -> bool:
        """Return whether `access` read a file in `roots`. A path in the run's own directory never counts."""
        named_paths = self._select_external(access.paths)
        for root in roots:
            if any(is_within(path, root) and not access.was_denied(path) for path in named_paths):
                return True
            # `git -C CHECKOUT` reads the git directory without naming it.
            if "git" in access.words and root.removesuffix("/.git") in named_paths and not access.was_denied(root):
                return True
        if self._quotes_path(access, roots):
            return True
        names_ancestor = any(is_within(root, path) for path in named_paths for root in roots)
        # An MCP server's path argument may be a key in its own store, which holds the same facts.
        if not (searches_ancestors and names_ancestor and access.is_recursive) or access.call.kind == "mcp":
            return False
        # A search of an ancestor directory may name no file in its result.
        if self._has_expected_fact("\n".join(access.output_lines)) and not self._has_foreign_match(access, named_paths):
            return True
        names = access.words.intersection(self._boundary.answer_key_names)
        return "find" in access.words and any(not access.was_denied(name) for name in names)

    def _quotes_path(self, access: PathAccess, roots: list[str]) -> bool:
        # A substring test rules out most results, which is much faster than resolving their paths.
        text = (access.call.result or "").replace(self._run_directory, "")
        roots = [root for root in roots if posixpath.basename(root.partition("*")[0]) in text]
        paths = self._select_external(access.output_paths) if roots else ()
        return any(is_within(path, root) for path in paths for root in roots)

    def _has_foreign_match(self, access: PathAccess, directories: Iterable[str]) -> bool:
        """Return whether the result attributes its lines to files in `directories`, none of which is protected."""
        return any(is_within(path, root) for root in directories for path in access.matched_paths if root != "/")

    def _reads_store(self, access: PathAccess) -> bool:
        store = self._boundary.store
        if store is None:
            return False
        if self._reads_paths(access, [store, f"{store}-wal"], searches_ancestors=False):
            return True
        is_command = "tracebench" in map(posixpath.basename, access.words) and bool(access.words & _STORE_COMMANDS)
        return is_command and access.resolve_path("store/traces.db") == store and not access.was_denied(store)

    def _reads_transcript(self, access: PathAccess) -> bool:
        """Return whether `access` names a session file or a directory above one, and its result quotes the setup."""
        files = self._transcript_files
        paths = (path for path in access.paths if not f"{path}/".startswith(f"{self.workspace}/"))
        named_paths = [path for path in paths if any(is_within(file, path) for file in files)]
        if not named_paths:
            return False
        if self._trusts_paths and self._opens_session_file(access, named_paths):
            return True
        if not self._quotes_setup("\n".join(access.output_lines)):
            return False
        if self._trusts_paths and any(is_within(path, file) for path in named_paths for file in files):
            return True
        if not access.is_recursive:
            return False
        if any(is_within(path, file) for path in access.matched_paths for file in files):
            return True
        directories = tuple(f"{path}/" for path in named_paths)
        if any(path.startswith(directories) for path in access.matched_paths):
            return False  # The result names its sources, such as the add-on's store.
        globs = [word for word in access.words if word.startswith("*") and "/" not in word]
        if globs and not any(fnmatchcase(posixpath.basename(file), glob) for file in files for glob in globs):
            return False
        is_client_directory = any(path.startswith(f"{self.home}/") for path in named_paths)
        quotes_transcript = any(line in self._transcript_text for line in _iter_quotes(access.output_lines))
        return self._trusts_paths and (is_client_directory or quotes_transcript)

    def _opens_session_file(self, access: PathAccess, named_paths: list[str]) -> bool:
        """Return whether `access` copied a session file, or read one by name, whatever its output looks like."""
        files = [posixpath.join(self.home, path) for path in self._run.setup_session_paths]
        if any(is_within(file, path) and not access.was_denied(path) for path in access.copied_paths for file in files):
            return True
        paths = named_paths if access.output_lines else []
        return any(is_within(path, file) and not access.was_denied(path) for path in paths for file in files)

    @cached_property
    def _transcript_files(self) -> set[str]:
        names = set(self._run.setup_session_paths if self.workspace else ())
        if self.workspace and "setup" in self._run.phases:
            names.update(get_parser(self._run.header.client).unrecorded_session_files)
        return {posixpath.join(self.home, name) for name in names}

    @cached_property
    def _transcript_text(self) -> str:
        events = (event for event in self._run.events if (event.source, event.phase) == ("transcript", "setup"))
        return b"".join(event.data for event in events).decode(errors="replace")

    def _quotes_setup(self, text: str) -> bool:
        """Return whether `text` contains an expected fact, part of a setup prompt or a line of the transcript."""
        prompts = self._run.scenario.get_prompts("setup")
        if self._has_expected_fact(text) or any(prompt[:40] in text for prompt in prompts):
            return True
        return any(line in self._transcript_text for line in _iter_quotes(text.splitlines()))

    def _select_external(self, paths: Iterable[str]) -> list[str]:
        return [path for path in paths if not f"{path}/".startswith(f"{self._run_directory}/")]


def _iter_quotes(lines: list[str], max_count: int = 200) -> Iterator[str]:
    """Yield the start of the first `max_count` of `lines`, without those that are too short to identify a source."""
    return (line.strip()[:200] for line in lines[:max_count] if len(line.strip()) >= _MIN_QUOTE_LENGTH)
