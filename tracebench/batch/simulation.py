"""Simulates a run by copying the events of a fixture, without a client."""

from functools import cache
from pathlib import Path

from msgspec.structs import replace

from tracebench.errors import TracebenchError
from tracebench.exchange.fixture import EVENTS_FILE, find_fixtures, read_events
from tracebench.log.events import Event
from tracebench.log.records import ComparisonSettings, RunHeader, find_last_record
from tracebench.resources import RESOURCE_DIRECTORY
from tracebench.suite.bench import Arm
from tracebench.suite.events import create_header_events
from tracebench.suite.scenario import Task

_HEADER_KINDS = ("run", "scenario", "arm", "terms")
_FALLBACK_ARM = "native"


def simulate_run(
    header: RunHeader, task: Task, arm: Arm, terms: ComparisonSettings, fixture_directory: Path | None = None
) -> list[Event]:
    """Return the events of a simulated run, copied from the fixture that best matches `header`.

    Fixtures come from `fixture_directory`, by default the built-in ones. Repetitions cycle through equally good
    matches. No validator runs, so a check without evidence in the fixture is unknown.
    """
    fixtures = _load_fixtures(fixture_directory or RESOURCE_DIRECTORY / "fixtures/trajectories")

    def score_match(candidate: RunHeader) -> tuple[bool, ...]:
        is_same_scenario = candidate.scenario == header.scenario
        return (
            candidate.client == header.client,
            is_same_scenario,
            is_same_scenario and candidate.arm == header.arm,
            candidate.arm == _FALLBACK_ARM,
        )

    best_score = max(score_match(candidate) for candidate, _ in fixtures)
    best_matches = [(candidate, events) for candidate, events in fixtures if score_match(candidate) == best_score]
    fixture_header, fixture_events = best_matches[(header.repetition - 1) % len(best_matches)]
    copied_events = [
        event
        for event in fixture_events
        if not (event.source == "harness" and event.kind in _HEADER_KINDS)
        and (event.phase != "setup" or task.scenario.setup_messages)
    ]
    if fixture_header.arm != header.arm:  # Another arm's fixture cannot contain any trace of this arm's add-on.
        arm = replace(arm, require_hooks=[], require_calls=[], passive=True)
    return create_header_events(replace(header, client=fixture_header.client), task, arm, terms) + copied_events


@cache
def _load_fixtures(directory: Path) -> list[tuple[RunHeader, list[Event]]]:
    runs = map(read_events, find_fixtures(directory))
    fixtures = [(header, events) for events in runs if (header := find_last_record(events[:1], RunHeader))]
    if not fixtures:
        raise TracebenchError(
            f"{directory}: contains no {EVENTS_FILE}. Create fixtures with `tracebench export --format fixture`."
        )
    return fixtures
