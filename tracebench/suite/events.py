"""Encodes scenarios and arms as log events."""

import msgspec

from tracebench.log.events import Event, create_event
from tracebench.log.records import ArmRecord, ComparisonSettings, RunHeader, ScenarioRecord
from tracebench.suite.bench import Arm
from tracebench.suite.scenario import Scenario, Task


def create_scenario_event(scenario: Scenario, hidden_digest: str) -> Event:
    """Return the event that stores `scenario` and the digest of its hidden files."""
    encoded = msgspec.Raw(msgspec.json.encode(scenario))
    return create_event(ScenarioRecord(scenario=encoded, hidden_digest=hidden_digest))


def create_task_event(task: Task) -> Event:
    """Return the scenario event of `task`."""
    return create_scenario_event(task.scenario, task.hidden_digest)


def create_header_events(header: RunHeader, task: Task, arm: Arm, terms: ComparisonSettings) -> list[Event]:
    """Return the events that start a run's chain, in every tier."""
    arm_record = ArmRecord(arm=msgspec.Raw(msgspec.json.encode(arm)))
    return [create_event(header), create_task_event(task), create_event(arm_record), create_event(terms)]
