"""Reversible rewrites of configuration files, so that taps never appear in a patch."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracebench.drivers.config import decode_config, encode_config
from tracebench.errors import TracebenchError
from tracebench.suite.placeholders import map_strings


class ConfigRewrites:
    """Writes instrumented configuration files, and can restore the ones in the work tree.

    `translate_paths` is applied to everything that is written.
    """

    def __init__(self, workspace: Path, run_directory: Path, translate_paths: Callable[[str], str]) -> None:
        self._translate_paths = translate_paths
        self._workspace = workspace
        self._run_directory = run_directory
        self._original_contents: dict[Path, bytes | None] = {}
        self._instrumented_contents: dict[Path, bytes] = {}
        self._substitutions: list[tuple[Any, Any]] = []

    @property
    def paths(self) -> list[Path]:
        """The rewritten files that are in the work tree."""
        return list(self._original_contents)

    def replace_file(self, path: Path, content: bytes) -> None:
        """Write `content` to `path`, saving the original of a work tree file. Never write outside the run directory."""
        content = os.fsencode(self._translate_paths(os.fsdecode(content)))
        target = path.resolve()
        if target.is_relative_to(self._workspace):
            self._original_contents.setdefault(target, target.read_bytes() if target.exists() else None)
            self._instrumented_contents[target] = content
        elif not target.is_relative_to(self._run_directory):
            # An installer may create a symlink to the add-on's source files. Replace the link, never its target.
            if not path.parent.resolve().is_relative_to(self._run_directory):
                raise TracebenchError(
                    f"{path} is under a symlink to {target.parent}, outside the run directory. Install a copy instead."
                )
            path.unlink()
            self.replace_file(path, content)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)

    def register_substitution(self, original: Any, tapped: Any) -> Any:
        """Record that the entry `tapped` replaces `original`, to restore it if the agent edits the file. Return it."""
        self._substitutions.append((map_strings(tapped, self._translate_paths), original))
        return tapped

    def is_tapped(self, entry: Any) -> bool:
        """Return whether `entry`, as read from a file, is the result of a substitution."""
        return any(entry == tapped != original for tapped, original in self._substitutions)

    def restore_originals(self) -> dict[Path, bytes]:
        """Remove the taps from the work tree. Return the content of each file from before the removal."""
        contents = {path: path.read_bytes() for path in self.paths if path.is_file() and path.resolve() == path}
        for path, content in contents.items():
            original = self._original_contents[path]
            if content != self._instrumented_contents[path]:
                path.write_bytes(self._remove_taps(content))
            elif original is None:
                path.unlink()
            else:
                path.write_bytes(original)
        return contents

    @contextmanager
    def suspend_instrumentation(self) -> Iterator[None]:
        """Remove the taps from the work tree for the duration of the `with` block."""
        contents = self.restore_originals()
        yield
        for path, content in contents.items():
            path.write_bytes(content)

    def _remove_taps(self, content: bytes) -> bytes:
        """Return the agent-edited `content` with each tapped entry restored, or unchanged if it is not JSON."""

        def restore_entry(entry: dict[str, Any]) -> Any:
            return next((original for tapped, original in self._substitutions if tapped == entry), entry)

        try:
            restored = decode_config(content, object_hook=restore_entry)
            return content if restored == decode_config(content) else encode_config(restored)
        except ValueError:
            return content
