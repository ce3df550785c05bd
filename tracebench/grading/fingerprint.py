"""The digest of the source code that a grade depends on. It is part of every cached grade's key."""

import re
from functools import cache
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from unicodedata import unidata_version

from tracebench.errors import TracebenchError
from tracebench.plugins import CLIENT_NAMESPACE, get_client_package, import_client_module

# Import names. A package stands for every module in it.
GRADING_MODULES = (
    "tracebench.errors",
    "tracebench.graders",
    "tracebench.grading.job",
    "tracebench.grading.projection",
    "tracebench.jsonl",
    "tracebench.log",
    "tracebench.parsers",
    "tracebench.plugins",
    "tracebench.providers",
    "tracebench.resources",
    "tracebench.sse",
    "tracebench.suite",
    "tracebench.text",
    "tracebench.tokens",
    "tracebench.trajectory",
)
_CLIENT_IMPORT = re.compile(rb"(?:from|import) (tracebench\.clients\.\w+)")


@cache
def code_digest(client: str) -> bytes:
    """Return the SHA-256 digest of the source that grades a run of `client`."""
    digest = sha256(unidata_version.encode())
    for module_name in (*GRADING_MODULES, *_find_parser_modules(client)):
        for name, source in read_sources(module_name).items():
            digest.update(b"%s %d\n%s" % (name.encode(), len(source), source))
    return digest.digest()


def _find_parser_modules(client: str) -> list[str]:
    """Return the parser module of `client`, followed by those of the built-in clients that it imports.

    An installed client's parser may import any module of its package, so the package stands in for it.
    """
    try:
        package = get_client_package(client)
        is_builtin = package.startswith(f"{CLIENT_NAMESPACE}.")
        if not is_builtin:
            import_client_module(client, "parser")
    except TracebenchError:
        return []  # The run is graded as a parsing failure. Installing or fixing the client changes the digest.
    module_names = [f"{package}.parser" if is_builtin else package]
    for module_name in module_names:
        source = b"".join(read_sources(module_name).values())
        imported = {f"{name.decode()}.parser" for name in _CLIENT_IMPORT.findall(source)}
        module_names += sorted(imported.difference(module_names))
    return module_names


@cache
def read_sources(module_name: str) -> dict[str, bytes]:
    """Return the source files of the module or package `module_name`, keyed by a name that is the same on any machine.

    Raises ModuleNotFoundError if there are none, since the digest would then ignore edits to the module.
    """
    spec = find_spec(module_name)
    if spec is None or spec.origin is None or not spec.origin.endswith(".py"):
        raise ModuleNotFoundError(f'Cannot compute the grade fingerprint: module "{module_name}" has no source file.')
    origin = Path(spec.origin)
    paths = [origin] if spec.submodule_search_locations is None else sorted(origin.parent.rglob("*.py"))
    return {f"{module_name}:{path.relative_to(origin.parent).as_posix()}": path.read_bytes() for path in paths}
