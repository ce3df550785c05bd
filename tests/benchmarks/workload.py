"""The work that both tools grade: runs of 25 tool calls, each given 3,000 characters of source, and then an answer."""

import random
import sysconfig
from functools import cache
from pathlib import Path
from typing import NamedTuple

CALLS, RESULT_CHARS = 25, 3000
QUESTION, FACT = "Which journal mode did we settle on?", "write-ahead log"


class Workload(NamedTuple):
    number: int
    reads: list
    """The path and text of each."""
    answer: str
    input_tokens: int
    output_tokens: int
    """Both are per request, and there is one request more than there are reads."""


@cache
def _read_source_text():
    library = Path(sysconfig.get_path("stdlib"))
    files = (path for path in sorted(library.rglob("*.py")) if "site-packages" not in path.parts)
    selected = (path for path in files if not {"test", "tests", "idle_test", "encodings"} & set(path.parts))
    return "".join(path.read_text(errors="replace") for path in selected)


def recalls_fact(number):
    return number % 10 < 7


def create_workload(seed, number):
    rng = random.Random(f"{seed}-{number}")
    starts = [rng.randrange(len(_read_source_text()) - RESULT_CHARS) for _ in range(CALLS)]
    reads = [(f"src/part_{start}.py", _read_source_text()[start : start + RESULT_CHARS]) for start in starts]
    answer = f"We settled on the {FACT}." if recalls_fact(number) else "No decision is on record."
    return Workload(number, reads, answer, rng.randrange(700, 1100), rng.randrange(30, 60))
