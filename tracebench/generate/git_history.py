"""Reads commits from a repository, and splits each one into its tests and its solution."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from io import BytesIO
from itertools import batched
from pathlib import Path, PurePosixPath

from msgspec import Struct

from tracebench.errors import TracebenchError
from tracebench.record.git import GitError, decode_git_output, run_git
from tracebench.record.repository import Checkout, find_checkout

_TEST_PATH = re.compile(
    r"(^|/)((?i:tests?|specs?|testdata)|__(tests|snapshots|mocks|fixtures)__)/|^testing/"
    r"|(^|/)(conftest|tests?|test[_-][^/]*|[^/]*[._-](test|spec|tst|test-d)|[^/]*[a-z]Tests?)\.\w+$"
)
_METADATA_PATH = re.compile(
    r"(^|/)\.|^(docs?|examples?|benchmarks?)/|\.(md|rst|adoc|txt|lock|toml|ini|cfg)$|(^|/)package(-lock)?\.json$"
    r"|(^|/)(LICEN[CS]E|CHANGE(LOG|S)|AUTHORS|NEWS|README|MANIFEST\.in)$"
)
_CODE_PATH = re.compile(r"\.(py|[cm]?[jt]sx?|go|rs|rb|java|kt|scala|php|cs|swift|exs?|c|cc|cpp|h|hpp|sh)$")
_REGULAR_FILE_MODES = ("100644", "100755")
_COMMITS_PER_PROCESS = 100


class FileChange(Struct, frozen=True):
    """One changed path. A blob id is None if that side has no regular file."""

    path: str
    old_blob: str | None
    new_blob: str | None


class Commit(Struct, frozen=True, kw_only=True):
    id: str
    parent: str | None
    message: str
    tests: list[FileChange]
    """The test files that were added or modified."""
    sources: list[FileChange]
    solution_paths: list[str]
    """Every changed path that is not in `tests`."""

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]


class History:
    """The repository whose root is `directory`. The globs `test_paths` replace the default rule for test files."""

    def __init__(self, directory: Path, test_paths: Sequence[str] = ()) -> None:
        if not all(PurePosixPath(glob).name for glob in test_paths):
            raise TracebenchError("--test-paths: expected a directory or a glob, such as tests or **/*_test.go.")
        self.directory = directory.resolve()
        self._test_paths = test_paths
        self._checkout = self._resolve_revision("HEAD")
        self.head = self._checkout.commit

    def list_commit_ids(self, since: str | None = None) -> list[str]:
        """Return the commits of HEAD after `since`, an ISO date or a revision, newest first and without merges."""
        limits = [self._parse_since(since)] if since else []
        return decode_git_output(self._run_git("rev-list", "--no-merges", self.head, *limits, "--")).split()

    def iter_commits(self, commit_ids: Iterable[str]) -> Iterator[Commit]:
        """Yield the commits with `commit_ids`, none of which may be a merge."""
        options = ("--stdin", "--always", "-r", "-z", "--no-renames", "--encoding=UTF-8", "--format=%H%n%P%n%B")
        for batch in batched(commit_ids, _COMMITS_PER_PROCESS, strict=False):
            fields = deque(self._run_git("diff-tree", *options, input_lines=batch).split(b"\0")[:-1])
            while fields:
                commit_id, parent, message = fields.popleft().decode(errors="replace").split("\n", 2)
                changes = []
                while fields and fields[0].startswith((b":", b"\n:")):
                    changes.append(_parse_change(fields.popleft(), fields.popleft()))
                yield self._create_commit(commit_id, parent, message, changes)

    def create_patch(self, commit: Commit, paths: Sequence[str]) -> bytes:
        """Return the changes of `commit` to `paths`."""
        options = ("-p", "--binary", "--full-index", "--no-renames")
        return self._run_git("diff-tree", *options, str(commit.parent), commit.id, "--", *paths)

    def list_test_blobs(self, commit: Commit) -> dict[str, str]:
        """Return the blob id of each test file that `commit` changes, and of all other test code in it, by path."""
        blobs = {change.path: str(change.new_blob) for change in commit.tests}
        for entry in os.fsdecode(self._run_git("ls-tree", "-r", "-z", commit.id)).split("\0")[:-1]:
            metadata, _, path = entry.partition("\t")
            mode, _, blob = metadata.split()
            if mode in _REGULAR_FILE_MODES and _CODE_PATH.search(path) and self._is_test_path(path):
                blobs[path] = blob
        return dict(sorted(blobs.items()))

    def read_blobs(self, blobs: Iterable[str]) -> dict[str, bytes]:
        """Return the content of each of `blobs`, by id."""
        output = BytesIO(self._run_git("cat-file", "--batch", input_lines=blobs))
        contents = {}
        while header := output.readline().decode().split():
            if header[1] != "blob":
                raise GitError(f"git cat-file: the blob {header[0]} is {header[1]}.")
            contents[header[0]] = output.read(int(header[2]))
            output.readline()
        return contents

    def _create_commit(self, commit_id: str, parent: str, message: str, changes: list[FileChange]) -> Commit:
        tests = [change for change in changes if change.new_blob and self._is_test_path(change.path)]
        test_paths = {change.path for change in tests}
        return Commit(
            id=commit_id,
            parent=parent or None,
            message="\n".join(message.strip().splitlines()),
            tests=tests,
            sources=[change for change in changes if self._is_source_path(change.path)],
            solution_paths=[change.path for change in changes if change.path not in test_paths],
        )

    def _is_test_path(self, path: str) -> bool:
        if not self._test_paths:
            return bool(_TEST_PATH.search(path))
        file = PurePosixPath(path)
        return any(candidate.full_match(glob) for glob in self._test_paths for candidate in (file, *file.parents))

    def _is_source_path(self, path: str) -> bool:
        return not (self._is_test_path(path) or _METADATA_PATH.search(path))

    def _parse_since(self, since: str) -> str:
        if "-" in since:  # Eight digits are an abbreviated commit id.
            with suppress(ValueError):
                return f"--since-as-filter={date.fromisoformat(since)}T00:00:00Z"
        try:
            return f"^{self._resolve_revision(since).commit}"
        except TracebenchError as error:
            raise TracebenchError(f"--since: {error} Expected a revision, or a date such as 2026-01-31.") from error

    def _resolve_revision(self, revision: str) -> Checkout:
        checkout = find_checkout(self.directory, revision)
        if checkout is None:
            raise TracebenchError(f"{self.directory}: not the root of a git repository.")
        return checkout

    def _run_git(self, *arguments: str, input_lines: Iterable[str] = ()) -> bytes:
        stdin = "".join(f"{line}\n" for line in input_lines).encode()
        git_dir = self._checkout.git_dir
        return run_git(git_dir, *arguments, stdin=stdin, GIT_LITERAL_PATHSPECS="1", GIT_NO_LAZY_FETCH="1")


def _parse_change(metadata: bytes, path: bytes) -> FileChange:
    """Return the change that one entry of git's raw diff format describes."""
    old_mode, new_mode, old_blob, new_blob, _ = metadata.decode().lstrip("\n:").split()
    return FileChange(
        os.fsdecode(path),
        old_blob if old_mode in _REGULAR_FILE_MODES else None,
        new_blob if new_mode in _REGULAR_FILE_MODES else None,
    )
