"""Reads the code blocks and the prose of the manual."""

import re
from typing import NamedTuple

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/*.md")]
FENCE = re.compile(r'^ *```(\w*)(?: title="(.+)")?\n((?s:.*?))^ *```$', re.MULTILINE)


class Block(NamedTuple):
    language: str
    file: str
    text: str


def find_code_blocks(page, *languages):
    blocks = map(Block._make, FENCE.findall((ROOT / page).read_text()))
    return [block for block in blocks if not languages or block.language in languages]


def read_prose(page):
    return FENCE.sub("", page.read_text())
