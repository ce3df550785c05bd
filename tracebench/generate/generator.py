"""Examines commits in parallel, newest first, until enough of them have become scenarios."""

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from hashlib import sha256
from pathlib import PurePosixPath

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tracebench.errors import TracebenchError
from tracebench.generate.commands import create_validator, list_programs, parse_command
from tracebench.generate.git_history import Commit, FileChange, History
from tracebench.generate.interface import FileDiff, find_interface
from tracebench.generate.output import CommitResult, OutputDirectory
from tracebench.generate.prompt import clean_message, create_prompt, iter_flags
from tracebench.generate.validation import RejectionError, require_passing_test, run_suite, select_required_tests
from tracebench.record.git import GitError
from tracebench.record.plan import RunSpec
from tracebench.record.repository import get_unresolved_ref, remove_template
from tracebench.suite.files import MAX_FILE_BYTES
from tracebench.suite.scenario import Repository, Scenario, Task
from tracebench.suite.scenario_loader import validate_scenario
from tracebench.text import format_count

# The tests of a commit are abandoned after this multiple of their duration at HEAD, or the minimum if that is longer.
_TIMEOUT_FACTOR = 10
_MIN_TIMEOUT_SECONDS = 60
_MAX_SLUG_WORD_COUNT = 6
_MAX_LEXED_BYTES = 1 << 20


class Settings(Struct, frozen=True, kw_only=True):
    """The options that decide whether a commit is rejected."""

    test_command: str
    junit: str | None
    prepare: Sequence[str]
    test_paths: Sequence[str]
    repetitions: int
    max_line_count: int
    timeout_seconds: float


class Generator:
    """Writes scenarios from `history` to `output`. Setting `stop` ends the running tests."""

    def __init__(self, history: History, settings: Settings, output: OutputDirectory, stop: threading.Event) -> None:
        self._history = history
        self._settings = settings
        self._output = output
        self._stop = stop
        self._settings_digest = sha256(msgspec.json.encode(settings)).hexdigest()[:12]
        self._timeout_scale: float | None = None
        self._base_scenario = Scenario(
            id="HEAD",
            prepare=[parse_command("--prepare", command_line) for command_line in settings.prepare],
            validators=[create_validator(settings.test_command, settings.junit, settings.timeout_seconds)],
            allow=list_programs(settings.test_command),
            offline=True,  # The solution may be public, in a later commit or release.
        )

    def generate_scenarios(
        self, commit_ids: Sequence[str], count: int, job_count: int, report: Callable[[Commit, CommitResult], None]
    ) -> None:
        """Examine `commit_ids` until the output has `count` scenarios, and `report` each new result.

        No more commits are in progress than scenarios are missing, so the output does not depend on `job_count`.
        """
        pending_ids = (commit_id for commit_id in commit_ids if self._is_pending(commit_id))
        candidates = self._iter_candidates(pending_ids, report)
        running: dict[Future[CommitResult], Commit] = {}
        threads = ThreadPoolExecutor(job_count)
        try:
            while True:
                capacity = min(job_count, count - len(self._output.list_accepted()))
                while len(running) < capacity and (commit := next(candidates, None)):
                    self._timeout_scale = self._timeout_scale or self._measure_timeout_scale()
                    running[threads.submit(self._examine_commit, commit)] = commit
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    commit = running.pop(future)
                    self._output.results[commit.id] = future.result()
                    self._output.write_results()
                    report(commit, future.result())
                    if all(other.parent != commit.parent for other in running.values()):
                        remove_template(get_unresolved_ref(self._create_base_task(str(commit.parent))))
        finally:
            self._stop.set()
            threads.shutdown()
            self._output.write_results()

    def _is_pending(self, commit_id: str) -> bool:
        result = self._output.results.get(commit_id)
        return result is None or not (result.scenario or result.settings_digest == self._settings_digest)

    def _iter_candidates(
        self, commit_ids: Iterator[str], report: Callable[[Commit, CommitResult], None]
    ) -> Iterator[Commit]:
        """Yield the commits that change both source and tests, and reject the others."""
        for commit in self._history.iter_commits(commit_ids):
            if reason := _find_exclusion_reason(commit):
                result = CommitResult(commit=commit.id, reason=reason, settings_digest=self._settings_digest)
                self._output.results[commit.id] = result
                report(commit, result)
            else:
                yield commit

    def _measure_timeout_scale(self) -> float:
        """Run the tests at HEAD, and return the fraction of the timeout that applies to other commits."""
        try:
            result = run_suite(self._create_spec(self._create_base_task(self._history.head)), b"", self._stop)
            require_passing_test(result)
        except RejectionError as error:
            raise TracebenchError(
                f"--test-command at HEAD: {error}\nIt runs in a new checkout with an empty home and no ignored files. "
                "Put its programs on PATH, or install them with --prepare."
            ) from error
        duration_seconds = (result.process.exit.duration_ms or 0) / 1000
        return min(1, max(_MIN_TIMEOUT_SECONDS, _TIMEOUT_FACTOR * duration_seconds) / self._settings.timeout_seconds)

    def _examine_commit(self, commit: Commit) -> CommitResult:
        """Validate `commit`, and write its scenario unless it is rejected."""
        result = CommitResult(commit=commit.id, settings_digest=self._settings_digest)
        try:
            task, flags = self._create_task(commit)
            tests = select_required_tests(self._create_spec(task), self._settings.repetitions, self._stop)
        except RejectionError as error:
            return replace(result, reason=error.reason, detail=error.detail)
        except GitError as error:
            return replace(result, reason="git error", detail=str(error))
        scenario = task.scenario
        required_tests = [*tests.fixed, *tests.preserved]
        scenario.validators = [replace(scenario.validators[0], required_tests=required_tests, ignore_exit_code=True)]
        detail = f"{format_count(len(tests.fixed), 'test')} to fix, {len(tests.preserved):,} to keep passing"
        scenario.description = " ".join([f"Commit {commit.id}: {detail}.", *(f"Flagged: {flag}." for flag in flags)])
        scenario.category = "history-flagged" if flags else "history"
        self._output.write_task(task)
        return replace(result, scenario=scenario.id, flags=flags, detail=detail)

    def _create_task(self, commit: Commit) -> tuple[Task, list[str]]:
        """Return the unvalidated task of `commit`, and the flags of its message."""
        source_patch = self._history.create_patch(commit, [change.path for change in commit.sources])
        line_count = len(re.findall(rb"^[+-](?!\+\+ |-- )", source_patch, re.MULTILINE))
        if line_count > self._settings.max_line_count:
            raise RejectionError("too large", f"{line_count:,} changed source lines exceed --max-lines")
        sources, tests = self._read_diffs(commit.sources), self._read_diffs(commit.tests)
        interface = find_interface(sources, tests)
        description = clean_message(commit.message)
        slug_words = re.findall(r"[a-z0-9]{1,20}", description.partition("\n")[0].lower())[:_MAX_SLUG_WORD_COUNT]
        scenario_id = "-".join([*slug_words, commit.id[:8]])
        blobs = self._history.list_test_blobs(commit)
        task = self._create_base_task(str(commit.parent), scenario_id)
        contents = self._history.read_blobs(blobs.values())
        task.hidden = {path: contents[blob] for path, blob in blobs.items()}
        task.solution = self._history.create_patch(commit, commit.solution_paths)
        scenario = task.scenario
        scenario.continuation_prompt = create_prompt(description, interface, self._settings.test_command)
        scenario.solution = f"solutions/{scenario_id}.patch"
        # The suffix keeps test runners from collecting these files, and contamination checks from matching real names.
        scenario.hidden_files = {path: f"hidden/{PurePosixPath(path).name}.{blob[:12]}" for path, blob in blobs.items()}
        _require_loadable(task)
        return task, list(iter_flags(description, interface, sources))

    def _read_diffs(self, changes: Sequence[FileChange]) -> list[FileDiff]:
        blobs = (blob for change in changes for blob in (change.old_blob, change.new_blob) if blob)
        texts: dict[str | None, str] = {None: ""}
        for blob, content in self._history.read_blobs(blobs).items():
            texts[blob] = content[:_MAX_LEXED_BYTES].decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
        return [FileDiff(change.path, texts[change.old_blob], texts[change.new_blob]) for change in changes]

    def _create_base_task(self, revision: str, scenario_id: str = "HEAD") -> Task:
        repository = Repository(path=os.path.relpath(self._history.directory, self._output.path), revision=revision)
        return Task(
            scenario=replace(self._base_scenario, id=scenario_id, repository=repository),
            file=str(self._output.get_scenario_path(scenario_id)),
            repository=str(self._history.directory),
        )

    def _create_spec(self, task: Task) -> RunSpec:
        return replace(RunSpec.from_task(task, get_unresolved_ref(task)), timeout_scale=self._timeout_scale or 1)


def _find_exclusion_reason(commit: Commit) -> str | None:
    if commit.parent is None:
        return "no parent"
    if not commit.sources:
        return "no source change"
    if not commit.tests:
        return "no test change"
    if re.match(r"(?i)(revert|reapply)\b", commit.subject) or "This reverts commit" in commit.message:
        return "a revert, whose solution is in the history"
    return None


def _require_loadable(task: Task) -> None:
    """Raise `RejectionError` if the files of `task` would not load once they are written."""
    if error := next(validate_scenario(task.scenario), None):
        raise RejectionError("unsupported file", str(error))
    for name, content in {**task.hidden, "the solution": task.solution or b""}.items():
        if not name.isprintable():
            raise RejectionError("unsupported file", f"the path {name!a} is not printable UTF-8")
        if len(content) > MAX_FILE_BYTES:
            raise RejectionError("too large", f"{name} exceeds {MAX_FILE_BYTES >> 20} MiB")
