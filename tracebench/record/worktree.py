"""A disposable work tree, and the patches of the changes in it."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracebench.errors import TracebenchError
from tracebench.record.git import GitError
from tracebench.record.repository import RepositoryRef, find_checkout, get_template
from tracebench.runtime.tempdir import open_temp_directory


class WorkTree:
    """A checkout of `repository` in `run_directory`/work.

    The agent may modify its `.git`, so patches are computed with a second git directory outside the work tree. With
    `index_directory`, from `borrow_checkout`, the files already exist.
    """

    def __init__(self, repository: RepositoryRef, run_directory: Path, index_directory: Path | None = None) -> None:
        template = get_template(repository)
        self.root = run_directory / "work"
        self._agent_index = self.root / ".git/index"
        self._base_tree = template.tree
        self._tracker = template.create_tracker(run_directory / "tracker", self.root)
        if index_directory:
            self._tracker.copy_index(index_directory, template.tree)
        else:
            template.check_out(self._tracker)

    @property
    def masked(self) -> bool:
        """Whether a secret was masked in the last patch."""
        return self._tracker.masked

    def apply_patch(self, patch: bytes) -> None:
        """Apply `patch`. Git rejects a path outside the work tree, inside `.git` or through a symbolic link."""
        if patch.strip():
            self._tracker.run_git("apply", "--whitespace=nowarn", stdin=patch)

    def reset_files(self, tracked_paths: Iterable[str] = ()) -> None:
        """Restore the base revision. Ignored files are kept, except for `tracked_paths`."""
        self._base_tree = self._tracker.expand_submodules(self._base_tree)
        self._tracker.write_snapshot(extra_paths=map(os.fsencode, tracked_paths))
        self._tracker.run_git("read-tree", "--reset", "-u", self._base_tree)

    def create_patch(
        self, mask: Callable[[bytes], bytes] | None = None, *, rebase: bool = False, tracked_paths: Iterable[str] = ()
    ) -> bytes:
        """Return the changes since the base, with `mask` applied. With `rebase`, this state becomes the base.

        Ignored files are omitted, except for `tracked_paths` and those that the agent added to its index.
        """
        self.root.mkdir(exist_ok=True)
        self._base_tree = self._tracker.expand_submodules(self._base_tree)
        extra_paths = list(map(os.fsencode, tracked_paths))
        if self._agent_index.is_file():
            with suppress(GitError):  # The agent may have corrupted its index.
                extra_paths += self._tracker.list_force_added_paths(self._agent_index)
        tree = self._tracker.write_snapshot(extra_paths=extra_paths, mask=mask)
        patch = self._tracker.diff_trees(self._base_tree, tree)
        if rebase:
            self._base_tree = tree
        return patch

    def set_skip_worktree(self, paths: Iterable[Path]) -> None:
        """Hide the changes to `paths` from the agent's `git status`, commits and resets."""
        pathspecs = [f":(literal){path.relative_to(self.root)}" for path in paths]
        if not pathspecs:
            return
        index = os.fspath(self._agent_index)
        tracked = self._tracker.run_git("ls-files", "-z", "--", *pathspecs, GIT_INDEX_FILE=index)
        self._tracker.run_git("update-index", "--skip-worktree", "-z", "--stdin", stdin=tracked, GIT_INDEX_FILE=index)


@contextmanager
def open_work_tree(repository: RepositoryRef) -> Iterator[WorkTree]:
    """Yield a work tree of `repository` in a temporary directory."""
    with open_temp_directory() as directory:
        yield WorkTree(repository, directory)


def diff_directory(
    directory: Path, repository: RepositoryRef | None = None, tracked_paths: Iterable[str] = ()
) -> bytes:
    """Return the patch from `repository`, or else from the HEAD of `directory`, to its files. It is not modified.

    Ignored files are omitted, except for `tracked_paths`.
    """
    extra_paths = map(os.fsencode, tracked_paths)
    directory = directory.resolve()
    with open_temp_directory() as git_dir:
        if repository and repository.path:
            template = get_template(repository)
            tracker = template.create_tracker(git_dir, directory)
            tracker.run_git("read-tree", template.tree)
            base_tree = tracker.expand_submodules(template.tree)
            tree = tracker.exclude_paths(tracker.write_snapshot(extra_paths=extra_paths), list(repository.excluded))
            return tracker.diff_trees(base_tree, tree)
        head = find_checkout(directory, "HEAD")
        if head is None:
            raise TracebenchError(
                f"{directory}: not the root of a git checkout, so it has no revision to diff against."
            )
        tracker = head.create_tracker(git_dir, directory)
        tracker.copy_index(head.git_dir)
        base_tree = tracker.expand_submodules(head.commit)
        return tracker.diff_trees(base_tree, tracker.write_snapshot(extra_paths=extra_paths))
