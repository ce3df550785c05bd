"""The file system of a sandbox: the host's, read-only, with paths hidden and exposed in layers."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_MAX_SYMLINK_COUNT = 40


@dataclass
class MountTable:
    """Paths are resolved. The nearest listed ancestor of a path decides whether it is visible."""

    hidden: set[Path] = field(default_factory=set)
    """Replaced by an empty directory or file."""
    exposed: set[Path] = field(default_factory=set)
    """Visible, also if listed in `hidden`. Writes to a directory go to a temporary overlay."""
    traversed: set[Path] = field(default_factory=set)
    """Symbolic links and directories on the way to an exposed path, which are recreated where they are hidden."""

    def is_visible(self, path: Path) -> bool:
        while path not in self.exposed and path not in self.hidden and path.name:
            path = path.parent
        return path in self.exposed or path not in self.hidden

    def build_arguments(self, empty_file: Path) -> list[str | Path]:
        """Return the bubblewrap options that apply this table. `empty_file` replaces each hidden file."""
        arguments: list[str | Path] = []
        overlays: set[Path] = set()
        mount_points = _list_mount_points()
        for path in sorted(self.hidden | self.exposed):
            is_parent_visible = self.is_visible(path.parent)
            if path not in self.exposed:
                if is_parent_visible and path.exists():
                    arguments += ["--tmpfs", path] if path.is_dir() else ["--ro-bind-try", empty_file, path]
            elif is_parent_visible and not overlays.isdisjoint(path.parents):
                continue
            # In a user namespace, the kernel refuses an overlay of a directory that contains a mount point.
            elif (
                path.is_dir()
                and os.access(path, os.W_OK)
                and not any(name.startswith(f"{path}/") for name in mount_points)
            ):
                overlays.add(path)
                arguments += ["--overlay-src", path, "--tmp-overlay", path]
            elif not is_parent_visible:
                arguments += ["--ro-bind-try", path, path]
        for path in sorted(self.traversed):
            if not self.is_visible(path):
                arguments += ["--symlink", path.readlink(), path] if path.is_symlink() else ["--dir", path]
        return arguments


def iter_traversed_paths(path: Path) -> Iterator[Path]:
    """Yield each symbolic link followed to resolve the absolute `path`, and each directory left by `..`."""
    resolved = "/"
    remaining = list(reversed(path.parts))
    link_count = 0
    while remaining and link_count < _MAX_SYMLINK_COUNT:
        name = remaining.pop()
        if name == "..":
            yield Path(resolved)
        candidate = os.path.normpath(os.path.join(resolved, name))
        if os.path.islink(candidate):
            link_count += 1
            remaining += reversed(Path(os.readlink(candidate)).parts)
            yield Path(candidate)
        else:
            resolved = candidate


def _list_mount_points() -> list[str]:
    fields = (line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda match: bytes([int(match[1], 8)]), name)) for name in fields]
