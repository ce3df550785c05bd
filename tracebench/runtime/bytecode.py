"""Compiles the standalone scripts that run in an interpreter of their own."""

import marshal
import os
import sys
from functools import cache
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import ModuleType


def install_script(module: ModuleType, path: Path) -> list[str]:
    """Write `module` to `path` as a .pyc file, and return the argv that runs it.

    Python recompiles a source script at every start, which would add a third to it.
    """
    path.write_bytes(_compile_module(module))
    return [os.path.realpath(sys.executable), "-I", "-S", str(path)]


@cache
def _compile_module(module: ModuleType) -> bytes:
    source_path = Path(str(module.__file__))
    code = compile(source_path.read_bytes(), source_path.name, "exec", optimize=2)
    return MAGIC_NUMBER + bytes(12) + marshal.dumps(code)
