"""Resolves a scenario's repository to one revision, and builds the template from which work trees are copied."""

import atexit
import os
import shlex
import shutil
import tempfile
import threading
from contextlib import ExitStack, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from tracebench.errors import TracebenchError
from tracebench.record.git import (
    EXCLUDE_PATTERNS,
    DirectoryTracker,
    GitError,
    decode_git_output,
    get_object_format,
    run_git,
)
from tracebench.runtime.tempdir import open_temp_directory, remove_path
from tracebench.suite.scenario import Task
from tracebench.text import format_count

_WORK_TREE_CONFIG = "[user]\n\tname = agent\n\temail = agent@localhost\n[gc]\n\tauto = 0\n"


class RepositoryRef(Struct, frozen=True, kw_only=True):
    """The initial content of a work tree."""

    path: str | None = None
    """None for an empty work tree."""
    revision: str | None = None
    """Once resolved, a commit id, or the tree id of an unversioned directory."""
    dirty_digest: str | None = None
    """The digest of the checkout's uncommitted changes, which work trees do not include."""
    excluded: tuple[str, ...] = ()
    """Git pathspecs."""


class RepositoryTemplate(Struct, frozen=True):
    """A git directory with one branch and only the objects that are reachable from it."""

    git_dir: Path
    tree: str

    def create_tracker(self, git_dir: Path, directory: Path) -> DirectoryTracker:
        """Return a tracker of `directory` in the new `git_dir` that can read this template's objects."""
        return DirectoryTracker(git_dir, directory, self.git_dir / "objects", get_object_format(self.tree))

    def check_out(self, tracker: DirectoryTracker) -> None:
        """Write the files and a `.git` of their own to the directory of `tracker`, which then tracks them."""
        shutil.copytree(self.git_dir, tracker.directory / ".git")
        tracker.run_git("read-tree", "--reset", "-u", self.tree)
        shutil.copy2(tracker.git_dir / "index", tracker.directory / ".git/index")

    def list_paths(self) -> list[str]:
        return os.fsdecode(run_git(self.git_dir, "ls-tree", "-r", "-z", "--name-only", self.tree)).split("\0")[:-1]


class Checkout(Struct, frozen=True):
    """The git directories of a user's repository, and one of its commits."""

    git_dir: Path
    common_dir: Path
    commit: str

    def create_tracker(self, git_dir: Path, directory: Path) -> DirectoryTracker:
        """Return a tracker of `directory` in the new `git_dir` that can read this repository's objects."""
        return DirectoryTracker(git_dir, directory, self.common_dir / "objects", get_object_format(self.commit))


_templates: dict[RepositoryRef, RepositoryTemplate] = {}
_templates_lock = threading.Lock()


def get_unresolved_ref(task: Task) -> RepositoryRef:
    """Return the repository as `task` specifies it. Tasks with equal results resolve to the same reference."""
    repository = task.scenario.repository
    if task.repository is None or repository is None:
        return RepositoryRef()
    excluded = {pathspec.lstrip("/") for pathspec in repository.exclude}
    for path in map(Path, task.answer_key):
        if path.is_relative_to(task.repository):
            excluded.add(f":(literal){path.relative_to(task.repository)}")
    return RepositoryRef(path=task.repository, revision=repository.revision, excluded=tuple(sorted(excluded)))


def resolve_repository(task: Task, revision: str | None = None) -> RepositoryRef:
    """Resolve the repository of `task` to an object id. `revision`, from a stored run, overrides the scenario's."""
    ref = get_unresolved_ref(task)
    if ref.path is None:
        return ref
    directory = Path(ref.path)
    if not directory.is_dir():
        raise TracebenchError(f"{task.file}: repository.path: {directory}: no such directory.")
    name = revision or ref.revision or "HEAD"
    try:
        if checkout := find_checkout(directory, name):
            return replace(ref, revision=checkout.commit, dirty_digest=_compute_dirty_digest(directory))
        if not revision and name != "HEAD":
            raise TracebenchError(f'{directory} is not the root of a git repository, so it has no revision "{name}".')
        ref = replace(ref, revision=revision)
        return replace(ref, revision=get_template(ref).tree)
    except TracebenchError as error:
        raise TracebenchError(f"{task.file}: repository.revision: {error}") from error


def find_checkout(directory: Path, revision: str) -> Checkout | None:
    """Return the repository whose root is `directory`, at `revision`, or None if `directory` is unversioned."""
    if (directory / "HEAD").is_file() and (directory / "objects").is_dir():
        git_path = directory
    elif (directory / ".git").exists():
        git_path = directory / ".git"
    else:
        return None
    arguments = ("--absolute-git-dir", "--git-common-dir", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    try:
        output = run_git(git_path, "rev-parse", *arguments, cwd=directory)
    except GitError as error:
        if "Needed a single revision" in str(error):
            raise TracebenchError(f'{directory} has no commit "{revision}".') from error
        raise
    git_dir, common_dir, commit = decode_git_output(output).split("\n")
    return Checkout(Path(git_dir), directory / common_dir, commit)


def get_template(ref: RepositoryRef) -> RepositoryTemplate:
    """Return the template of `ref`, built once per process. An unversioned directory with no revision is read anew."""
    key = replace(ref, dirty_digest=None)
    with _templates_lock:
        if key in _templates and _templates[key].git_dir.exists():
            return _templates[key]
        template = _build_template(ref, Path(tempfile.mkdtemp(dir=get_templates_directory())))
        if key.path and not key.revision:
            key = replace(key, revision=template.tree)
        _templates[key] = template
        return template


def list_repository_paths(ref: RepositoryRef) -> list[str]:
    """Return the path of each file in a new work tree of `ref`."""
    return get_template(ref).list_paths()


def register_template(ref: RepositoryRef, template: RepositoryTemplate) -> None:
    """Use `template`, which was built on the machine that has the repository, for `ref`."""
    with _templates_lock:
        _templates[replace(ref, dirty_digest=None)] = template


def remove_template(ref: RepositoryRef) -> None:
    """Delete the template that this process built for `ref`, if any. No work tree of it may be in use."""
    with _templates_lock:
        if template := _templates.pop(replace(ref, dirty_digest=None), None):
            remove_path(template.git_dir.parent)


def _compute_dirty_digest(directory: Path) -> str | None:
    # The digest is unknown if the index cannot be read outside its repository.
    with suppress(TracebenchError), open_temp_directory() as git_dir:
        head = find_checkout(directory, "HEAD")
        if head and head.git_dir != directory:
            tracker = head.create_tracker(git_dir, directory)
            tracker.copy_index(head.git_dir)
            return sha256(tracker.diff_trees(head.commit, tracker.write_snapshot(untracked=False))).hexdigest()
    return None


@cache
def get_templates_directory() -> Path:
    """Return the temporary directory for what the runs of this process share. It is removed at exit."""
    cleanup = ExitStack()
    atexit.register(cleanup.close)
    return cleanup.enter_context(open_temp_directory())


def _build_template(ref: RepositoryRef, output_directory: Path) -> RepositoryTemplate:
    source_directory = Path(ref.path or output_directory)
    excluded = list(ref.excluded)
    checkout = find_checkout(source_directory, ref.revision) if ref.revision else None
    if checkout:
        staging = checkout.create_tracker(output_directory / "staging", output_directory)
        _require_objects(staging, checkout.commit, source_directory)
        tree = decode_git_output(staging.run_git("rev-parse", f"{checkout.commit}^{{tree}}"))
    else:
        staging = DirectoryTracker(output_directory / "staging", source_directory)
        tree = staging.write_snapshot() if ref.path else decode_git_output(staging.run_git("write-tree"))
    tree = staging.exclude_paths(tree, excluded)
    if not checkout and ref.revision not in (None, tree):
        raise TracebenchError(f"the files in {source_directory} no longer match revision {ref.revision}.")
    if checkout and _can_keep_history(checkout, staging, excluded):
        commit = checkout.commit
    else:
        commit = decode_git_output(staging.run_git("commit-tree", "-m", "Initial commit", tree))
    git_dir = output_directory / ".git"
    _export_commit(staging, commit, git_dir)
    remove_path(staging.git_dir)
    return RepositoryTemplate(git_dir, tree)


def _require_objects(staging: DirectoryTracker, commit: str, directory: Path) -> None:
    """Raise if the repository in `directory`, such as a partial clone, lacks an object in the tree of `commit`."""
    objects = staging.run_git("rev-list", "--objects", "--no-walk", "--missing=print", commit).decode(errors="replace")
    missing_ids = {line[1:] for line in objects.splitlines() if line.startswith("?")}
    if not missing_ids:
        return
    names = sorted(missing_ids)
    with suppress(GitError):  # The paths are unknown if trees are missing too.
        entries = os.fsdecode(staging.run_git("ls-tree", "-r", "--format=%(objectname) %(path)", commit)).splitlines()
        names = [path for object_id, path in (entry.split(" ", 1) for entry in entries) if object_id in missing_ids]
    raise TracebenchError(
        f"{directory} lacks {format_count(len(missing_ids), 'object')} of commit {commit[:12]}, such as "
        f"{', '.join(names[:3])}, as a partial or sparse clone does. "
        f"Download them with `git -C {shlex.quote(str(directory))} fetch --refetch --no-filter`."
    )


def _export_commit(staging: DirectoryTracker, commit: str, git_dir: Path) -> None:
    """Create `git_dir` with `commit` as its only branch."""
    format_option = f"--object-format={get_object_format(commit)}"
    run_git(git_dir, "init", "--template=", "--initial-branch=main", format_option, cwd=git_dir.parent)
    # `--window=0` reuses the deltas of the source and searches for no new ones.
    pack_prefix = git_dir / "objects/pack/pack"
    staging.run_git("pack-objects", "--revs", "--quiet", "--window=0", pack_prefix, stdin=f"{commit}\n".encode())
    (git_dir / "refs/heads/main").write_text(f"{commit}\n")
    (git_dir / "info").mkdir(exist_ok=True)
    (git_dir / "info/exclude").write_text(EXCLUDE_PATTERNS)
    with (git_dir / "config").open("a") as config_file:
        config_file.write(_WORK_TREE_CONFIG)


def _can_keep_history(checkout: Checkout, staging: DirectoryTracker, excluded: list[str]) -> bool:
    """Return whether the history of `checkout` is complete, and never contained a path in `excluded`."""
    if (checkout.common_dir / "shallow").exists() or any(checkout.common_dir.glob("objects/pack/*.promisor")):
        return False
    return not excluded or not staging.run_git("rev-list", "-1", "--full-history", checkout.commit, "--", *excluded)
