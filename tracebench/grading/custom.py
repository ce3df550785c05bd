"""Loads custom graders from files, entry points and functions. A path recorded in a store is never loaded."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import ModuleType
lazy import ast
lazy import inspect
lazy from annotationlib import Format
lazy from importlib.machinery import ModuleSpec, SourceFileLoader
lazy from importlib.util import find_spec, module_from_spec
lazy from traceback import extract_tb

from tracebench.errors import TracebenchError
from tracebench.graders.grade import Grader, GraderFunction
from tracebench.plugins import find_entry_points

ENTRY_POINT_GROUP = "tracebench.graders"

GraderSource = str | Path | GraderFunction | Grader


class CallerGrader(Grader, frozen=True):
    """A function that the Python API was given. It may share state with its caller, so it runs in that process."""


def load_graders(sources: Iterable[GraderSource] = ()) -> list[Grader]:
    """Return the validated graders of `sources` and of installed entry points, sorted by name."""
    requested = [grader for source in sources for grader in _load_source(source)]
    graders: dict[str, Grader] = {}
    for grader in (*requested, *_load_installed_graders()):
        if graders.setdefault(grader.name, grader).digest != grader.digest:
            raise TracebenchError(f'Two custom graders are named "{grader.name}". Rename one.')
    return [graders[name] for name in sorted(graders)]


def _load_source(source: GraderSource) -> list[Grader]:
    if isinstance(source, Grader):
        return [source]
    if isinstance(source, str | Path):
        return _load_file(Path(source).expanduser())
    name = getattr(source, "__name__", "")
    _validate_grader(source, f"grader {name or source!r}")
    # No source file covers a function's closure or globals, so a random digest prevents cache hits.
    return [CallerGrader(name, source, os.urandom(16).hex())]


def _load_file(path: Path) -> list[Grader]:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise TracebenchError(f"{path}: {error.strerror}.") from error
    name = f"_tracebench_graders_{sha256(source).hexdigest()[:16]}"
    module = module_from_spec(ModuleSpec(name, SourceFileLoader(name, str(path.resolve()))))
    module.__file__ = str(path.resolve())
    if (directory := str(path.resolve().parent)) not in sys.path:
        sys.path.append(directory)  # Lets the file import sibling modules.
    sys.modules[module.__name__] = module  # Dataclasses and annotations are resolved through sys.modules.
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        line_numbers = [frame.lineno for frame in extract_tb(error.__traceback__) if frame.filename == module.__file__]
        line_prefix = f"line {line_numbers[-1]}: " if line_numbers else ""
        raise TracebenchError(f"{path}: {line_prefix}{type(error).__name__}: {error}") from error
    return _collect_module_graders(module, str(path))


def _collect_module_graders(module: ModuleType, location: str) -> list[Grader]:
    """Return a grader per public function defined in `module`. `location` prefixes error messages."""
    functions = {
        name: value
        for name, value in vars(module).items()
        if inspect.isroutine(value)
        and getattr(value, "__module__", None) == module.__name__
        and not name.startswith("_")
    }
    if not functions:
        raise TracebenchError(
            f"{location}: defines no grader. Write a function such as `def short(run: Replay) -> bool`."
        )
    for name, function in functions.items():
        _validate_grader(function, f"{location}: {name}")
    digest = _compute_source_digest(module)
    return [Grader(name, function, digest) for name, function in functions.items()]


@cache
def _load_installed_graders() -> list[Grader]:
    graders = []
    for entry in find_entry_points(ENTRY_POINT_GROUP):
        location = f"entry point {entry.name} = {entry.value}"
        try:
            loaded = entry.load()
        except Exception as error:
            raise TracebenchError(f"{location}: {type(error).__name__}: {error}") from error
        if isinstance(loaded, ModuleType):
            graders += _collect_module_graders(loaded, location)
        else:
            _validate_grader(loaded, location)
            graders.append(Grader(entry.name, loaded, _compute_source_digest(sys.modules[entry.module])))
    return graders


def _validate_grader(function: object, location: str) -> None:
    """Raise TracebenchError, prefixed with `location`, unless `function` has the signature of a grader."""
    if not callable(function) or not getattr(function, "__name__", "").isidentifier():
        raise TracebenchError(f"{location}: a grader must be a named function.")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TracebenchError(f"{location}: a grader must be a synchronous function, not an async one.")
    hint = "A grader takes one argument, `run: Replay`; start a helper's name with an underscore."
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    try:
        (name,) = signature.bind(None).arguments
    except TypeError as error:
        raise TracebenchError(f"{location}: {error}. {hint}") from error
    annotation = signature.parameters[name].annotation
    if annotation is not signature.empty and "Replay" not in str(annotation):
        raise TracebenchError(f"{location}: {name} is not a Replay. {hint}")


def _compute_source_digest(module: ModuleType) -> str:
    """Return the digest of `module`, the user modules that it imports transitively, and their data files."""
    package = module.__name__.partition(".")[0]
    sources = {}
    pending = [(str(module.__file__), module.__spec__ and module.__spec__.parent)]
    while pending:
        file, parent = pending.pop()
        sources[file] = Path(file).read_bytes()
        for path in _iter_data_files(sources[file], Path(file).parent):
            sources[str(path)] = os.fsencode(path.name) + path.read_bytes()  # Two files may exchange their contents.
        for spec in _iter_imported_modules(sources[file], parent or ""):
            top_package = spec.name.partition(".")[0]
            origin = str(spec.origin)
            is_external = top_package in (*sys.stdlib_module_names, "tracebench") or "site-packages" in origin
            if origin.endswith(".py") and origin not in sources and (top_package == package or not is_external):
                pending.append((origin, spec.parent))
    return sha256(b"".join(sorted(sha256(source).digest() for source in sources.values()))).hexdigest()


def _iter_data_files(source: bytes, directory: Path) -> Iterator[Path]:
    """Yield each file, other than a module, whose path from `directory` is a string literal in `source`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(value=str(name)) if not name.endswith(".py"):
                if os.path.isfile(path := directory / name) and os.access(path, os.R_OK):
                    yield path


def _iter_imported_modules(source: bytes, package: str) -> Iterator[ModuleSpec]:
    """Yield the modules that `source` imports. Static analysis also finds constant-only and deferred imports."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            prefix = f"{base}." if node.module else base
            names = [base, *(prefix + name for name in names)]
        for name in names:
            with suppress(Exception):  # Most names are not modules, and find_spec executes parent packages.
                if spec := find_spec(name, package):
                    yield spec
