"""The location of the bundled suites, sample repositories, examples and schemas."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

# A wheel carries them inside the package, in the layout that a checkout has beside it.
RESOURCE_DIRECTORY = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent
