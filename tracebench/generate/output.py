"""The output directory: scenario files, and the result of each examined commit, from which `generate` resumes."""

from pathlib import Path

import msgspec
from msgspec import Struct

from tracebench.errors import TracebenchError
from tracebench.log.atomic import write_atomically
from tracebench.suite.files import read_text
from tracebench.suite.scenario import Task
from tracebench.suite.scenario_loader import GENERATION_RESULTS_FILE


class CommitResult(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One line of the results file. It has a `scenario` id, or the `reason` for a rejection."""

    commit: str
    scenario: str | None = None
    flags: list[str] = []
    reason: str | None = None
    detail: str = ""
    settings_digest: str = ""


class OutputDirectory:
    """Reads and writes the existing directory `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.results_path = path / GENERATION_RESULTS_FILE
        self.results: dict[str, CommitResult] = {}
        """By commit id."""
        lines = read_text(self.results_path).split("\n") if self.results_path.exists() else []
        for line_number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    result = msgspec.json.decode(line, type=CommitResult)
                    self.results[result.commit] = result
            except msgspec.DecodeError as error:
                raise TracebenchError(f"{self.results_path}: line {line_number}: {error}. Delete that line.") from error

    def get_scenario_path(self, scenario_id: str) -> Path:
        return self.path / f"{scenario_id}.json"

    def list_accepted(self) -> list[CommitResult]:
        """Return the results with a scenario, except those whose file the user has deleted."""
        results = self.results.values()
        return [result for result in results if result.scenario and self.get_scenario_path(result.scenario).exists()]

    def write_task(self, task: Task) -> None:
        """Write the files of `task`. The scenario is last, so that it never references a missing file."""
        scenario = task.scenario
        files = {name: task.hidden[path] for path, name in scenario.hidden_files.items()}
        files[str(scenario.solution)] = task.solution or b""
        files[Path(task.file).name] = msgspec.json.format(msgspec.json.encode(scenario)) + b"\n"
        for name, content in files.items():
            path = self.path / name
            if not path.exists():  # Scenarios share hidden files, which the user may have edited.
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, content)

    def write_results(self) -> None:
        if self.results:
            write_atomically(self.results_path, msgspec.json.Encoder().encode_lines(self.results.values()))
