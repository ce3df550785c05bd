"""Runs git on git directories that tracebench creates, ignoring all configuration by the user or the agent."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tracebench.errors import TracebenchError

EXCLUDE_PATTERNS = "__pycache__/\n**/store/traces.db*\n**/store/traces-reports/\n"

# HOME is absent, so git finds no global configuration.
_GIT_ENVIRON = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_ATTR_NOSYSTEM": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "LC_ALL": "C",
    # With a fixed author and date, the same files give the same commit on any machine.
    **{f"GIT_{role}_NAME": "tracebench" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "tracebench@localhost" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_DATE": "2020-01-01T00:00:00Z" for role in ("AUTHOR", "COMMITTER")},
}
# `info/attributes` overrides every .gitattributes, so files are stored and compared byte for byte.
_ATTRIBUTES = "* -text -ident !eol !filter !diff !working-tree-encoding\n"
_MAX_MASKED_FILE_BYTES = 256 << 20


class GitError(TracebenchError):
    """A git command failed or could not start."""


def run_git(
    git_dir: Path | str, *arguments: str | Path, stdin: bytes = b"", cwd: Path | None = None, **env: str
) -> bytes:
    """Run git with `arguments` on `git_dir`, with the extra variables `env`, and return its stdout."""
    try:
        result = subprocess.run(
            ["git", f"--git-dir={git_dir}", *arguments],
            input=stdin,
            capture_output=True,
            cwd=cwd,
            env={"PATH": os.environ.get("PATH", os.defpath), **_GIT_ENVIRON, **env},
            start_new_session=True,
        )
    except OSError as error:
        raise GitError(f"git could not start: {error.filename}: {error.strerror}.") from error
    if result.returncode:
        raise GitError(f"git {arguments[0]}: {' '.join(result.stderr.decode(errors='replace').split())}")
    return result.stdout


def decode_git_output(output: bytes) -> str:
    return os.fsdecode(output).strip()


def get_object_format(object_id: str) -> str:
    return "sha256" if len(object_id) == 64 else "sha1"


def list_patched_paths(patch: bytes) -> list[str]:
    """Return the path of each file that `patch` changes."""
    if not patch:
        return []
    numstat = run_git(os.devnull, "apply", "--numstat", "-z", stdin=patch)
    return [os.fsdecode(line.split(b"\t", 2)[2]) for line in _split_paths(numstat)]


class DirectoryTracker:
    """Tracks the files of `directory` in a new `git_dir`, which can also read the objects in `alternate_objects`."""

    def __init__(
        self, git_dir: Path, directory: Path, alternate_objects: Path | None = None, object_format: str = "sha1"
    ) -> None:
        self.git_dir = git_dir
        self.directory = directory
        self.masked = False
        """Whether a secret was masked in the last snapshot."""
        self._tree = ""
        config = "[core]\nquotepath = false\n"
        if object_format != "sha1":
            config += f"repositoryformatversion = 1\n[extensions]\nobjectformat = {object_format}\n"
        files = {
            "HEAD": "ref: refs/heads/main\n",
            "config": config,
            "info/attributes": _ATTRIBUTES,
            "info/exclude": EXCLUDE_PATTERNS,
            "objects/info/alternates": f"{alternate_objects}\n" if alternate_objects else "",
        }
        for name in ("refs", "info", "objects/info", "objects/pack"):
            (git_dir / name).mkdir(parents=True)
        for name, text in files.items():
            (git_dir / name).write_bytes(os.fsencode(text))

    def run_git(self, *arguments: str | Path, stdin: bytes = b"", **env: str) -> bytes:
        return run_git(self.git_dir, *arguments, stdin=stdin, cwd=self.directory, GIT_WORK_TREE=".", **env)

    def copy_index(self, source_git_dir: Path, tree: str = "") -> None:
        """Start from the index in `source_git_dir`, whose cached file metadata avoids reading unchanged files.

        `tree` is the id of its content, if that is known.
        """
        self._tree = tree
        for index_path in (*source_git_dir.glob("index"), *source_git_dir.glob("sharedindex.*")):
            shutil.copy2(index_path, self.git_dir)

    def write_snapshot(
        self, *, untracked: bool = True, extra_paths: Iterable[bytes] = (), mask: Callable[[bytes], bytes] | None = None
    ) -> str:
        """Write a tree of the files that are not ignored, plus `extra_paths`, and return its id.

        `mask` is applied to the content of each changed file.
        """
        options = ["--others", "--exclude-standard"] if untracked else []
        changed_paths = _split_paths(self.run_git("ls-files", "-z", "--modified", *options))
        paths = list(dict.fromkeys([*self._expand_nested_repositories(changed_paths), *extra_paths]))
        existing_paths = [path for path in paths if self._is_trackable(path)]
        if deleted_paths := set(paths).difference(existing_paths):
            self.run_git("update-index", "--force-remove", "-z", "--stdin", stdin=join_paths(deleted_paths))
        if existing_paths:
            stdin = join_paths(existing_paths)
            self.run_git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=stdin)
        self.masked = False
        if mask:
            for path in existing_paths:
                with suppress(FileNotFoundError):  # An add-on's daemon may have deleted it since.
                    self._mask_file(path, mask)
        if paths or not self._tree:
            self._tree = decode_git_output(self.run_git("write-tree"))
        return self._tree

    def exclude_paths(self, tree: str, pathspecs: list[str]) -> str:
        """Return the id of `tree` without the files that match `pathspecs`."""
        if not pathspecs:
            return tree
        self.run_git("read-tree", tree)
        excluded_paths = self.run_git("ls-files", "-z", "--", *pathspecs)
        self.run_git("update-index", "--force-remove", "-z", "--stdin", stdin=excluded_paths)
        return decode_git_output(self.run_git("write-tree"))

    def expand_submodules(self, tree: str) -> str:
        """Return `tree` with each non-empty submodule replaced by the files of its commit, and do so in the index.

        Git tracks a submodule as one commit id, which no edit of its files changes.
        """
        for entry in _split_paths(self.run_git("ls-tree", "-r", "-d", "-z", tree)):
            metadata, _, name = entry.partition(b"\t")
            _, object_type, commit = metadata.decode().split()
            path = self.directory / os.fsdecode(name)
            if object_type != "commit" or path.resolve() != path or not any(path.glob("*")):
                continue
            entries = [b"0 %s\t%s" % (commit.encode(), name)]
            with suppress(GitError):  # If the commit is unavailable, all of the files count as added.
                for file_entry in self._import_commit(path, commit):
                    entries.append(file_entry.replace(b"\t", b"\t" + name + b"/", 1))
            base_index = str(self.git_dir / "base-index")
            self.run_git("read-tree", tree, GIT_INDEX_FILE=base_index)
            for index in (base_index, str(self.git_dir / "index")):
                self.run_git("update-index", "-z", "--index-info", stdin=join_paths(entries), GIT_INDEX_FILE=index)
            self._tree = ""
            return self.expand_submodules(decode_git_output(self.run_git("write-tree", GIT_INDEX_FILE=base_index)))
        return tree

    def diff_trees(self, old_tree: str, new_tree: str) -> bytes:
        if old_tree == new_tree:
            return b""
        return self.run_git("diff-tree", "-p", "--binary", "--full-index", "--no-renames", old_tree, new_tree)

    def list_force_added_paths(self, index_path: Path) -> list[bytes]:
        """Return the ignored files that the index at `index_path` tracks, and this tracker does not."""
        env = {"GIT_INDEX_FILE": str(index_path)}
        listing, own_listing = self.run_git("ls-files", "-z", stdin=b"", **env), self.run_git("ls-files", "-z")
        # Matching every path against the ignore patterns takes several times as long as listing both indexes.
        if listing == own_listing or not (added_paths := set(_split_paths(listing)) - set(_split_paths(own_listing))):
            return []
        ignored_paths = _split_paths(self.run_git("ls-files", "-z", "-c", "-i", "--exclude-standard", stdin=b"", **env))
        return [path for path in ignored_paths if path in added_paths]

    def _import_commit(self, checkout: Path, commit: str) -> list[bytes]:
        """Copy the files of `commit` from the repository of `checkout`, and return their `ls-tree` entries."""
        git_dir = decode_git_output(self.run_git("rev-parse", "--resolve-git-dir", checkout / ".git"))
        env = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": f"{git_dir}/objects"}
        pack_prefix = self.git_dir / "objects/pack/pack"
        revision = f"{commit}^{{tree}}\n".encode()
        self.run_git("pack-objects", "--revs", "--quiet", "--window=0", pack_prefix, stdin=revision, **env)
        return _split_paths(self.run_git("ls-tree", "-r", "-z", commit, stdin=b"", **env))

    def _expand_nested_repositories(self, paths: list[bytes]) -> Iterator[bytes]:
        """Yield `paths`, replacing each nested repository, which git lists with a trailing slash, by its files."""
        for path in paths:
            if not path.endswith(b"/"):
                yield path
                continue
            output = run_git(
                self.git_dir,
                *("ls-files", "-z", "--others", "--exclude-standard"),
                cwd=self.directory / os.fsdecode(path),
                GIT_WORK_TREE=".",
                GIT_INDEX_FILE=str(self.git_dir / "no-index"),
            )
            yield from self._expand_nested_repositories([path + name for name in _split_paths(output)])

    def _is_trackable(self, name: bytes) -> bool:
        """Return whether `name` is a readable file or a symbolic link, with no symbolic link among its parents."""
        path = self.directory / os.fsdecode(name)
        is_readable = os.path.islink(path) or (os.path.isfile(path) and os.access(path, os.R_OK))
        return is_readable and path.parent.resolve() == path.parent

    def _mask_file(self, name: bytes, mask: Callable[[bytes], bytes]) -> None:
        """Mask the indexed content of `name`. A binary patch is compressed, so it cannot be masked afterwards."""
        path = self.directory / os.fsdecode(name)
        if path.is_symlink() or path.stat().st_size > _MAX_MASKED_FILE_BYTES:
            return
        content = path.read_bytes()
        masked_content = mask(content)
        if masked_content != content:
            blob_id = decode_git_output(self.run_git("hash-object", "-w", "--stdin", stdin=masked_content))
            mode = "100755" if path.stat().st_mode & 0o100 else "100644"
            self.run_git("update-index", "--cacheinfo", mode, blob_id, os.fsdecode(name))
            self.masked = True


def _split_paths(output: bytes) -> list[bytes]:
    return output.split(b"\0")[:-1]


def join_paths(paths: Iterable[bytes]) -> bytes:
    return b"".join(path + b"\0" for path in paths)
