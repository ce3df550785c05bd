"""Reads an ln-840 suite: prompts in goals.md, paired by index with the checks in expectations.json."""

import re
from pathlib import Path

from tracebench.errors import TracebenchError
from tracebench.suite.files import convert_config, read_json, read_text
from tracebench.suite.scenario import ConfigStruct, Expectations, Repository, Scenario, Text

GOALS_FILE = "goals.md"
EXPECTATIONS_FILE = "expectations.json"
_INSTRUCTIONS = "Do this scenario alone, change nothing that it does not call for, and show your work."


class _Entry(Expectations, kw_only=True):
    id: Text
    title: str = ""


class _ExpectationsFile(ConfigStruct, kw_only=True):
    suite: str | None = None
    description: str = ""
    scenarios: list[_Entry]


def read_goals(goals_path: Path, expectations_path: Path) -> list[Scenario]:
    """Return one scenario per "## " section of `goals_path`, with its checks from `expectations_path`."""
    entries = convert_config(read_json(expectations_path), _ExpectationsFile, expectations_path)
    sections = re.split(r"^## ", read_text(goals_path), flags=re.MULTILINE)[1:]
    if not sections or len(sections) != len(entries.scenarios):
        raise TracebenchError(
            f'{goals_path}: has {len(sections)} sections that start with "## ", but {expectations_path.name} has '
            f"{len(entries.scenarios)} scenarios. They are paired in order, so the counts must be equal and at least 1."
        )
    scenarios = []
    for section, entry in zip(sections, entries.scenarios, strict=True):
        heading, _, body = section.partition("\n")
        checks = {name: getattr(entry, name) for name in Expectations.__struct_fields__}
        scenarios.append(
            Scenario(
                id=entry.id,
                category=entries.suite,
                description=entry.title,
                repository=Repository(path="."),
                continuation_prompt=f"# {heading.strip()}\n\n{_INSTRUCTIONS}\n\n{body.strip()}",
                expectations=Expectations(**checks),
            )
        )
    return scenarios
