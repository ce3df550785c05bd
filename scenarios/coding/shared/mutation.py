"""Judges a test module by running it on a copy of the service, with one fault planted at a time."""

import ast
import shutil
import subprocess
import sys
from importlib.util import cache_from_source
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 30


def assert_catches(case, tests, source, faults):
    """`faults` maps a description to the (right, wrong) texts of the file `source`."""
    case.assertTrue((ROOT / tests).is_file(), f"{tests} was not written")
    copy = case.folder()
    for folder in ("stockroom", "tests"):
        shutil.copytree(ROOT / folder, copy / folder)
    original = (ROOT / source).read_text(encoding="utf-8")

    def passes(code):
        # Every version is rewritten, the right one too, so that a test of the source's text gains nothing.
        (copy / source).write_text(ast.unparse(ast.parse(code)), encoding="utf-8")
        Path(cache_from_source(copy / source)).unlink(missing_ok=True)
        command = [sys.executable, "-m", "unittest", "--failfast", tests]
        try:
            return subprocess.run(command, cwd=copy, capture_output=True, timeout=SECONDS).returncode == 0
        except subprocess.TimeoutExpired:
            return False

    case.assertTrue(passes(original), f"{tests} fails on the real code")
    missed = []
    for description, (right, wrong) in faults.items():
        case.assertEqual(original.count(right), 1, f"{source} was changed")
        if passes(original.replace(right, wrong)):
            missed.append(description)
    case.assertEqual(missed, [], "these faults went unnoticed")
