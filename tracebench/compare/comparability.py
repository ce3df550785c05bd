"""Compare the stamps of runs: the reproducibility checklist, and whether two arms are comparable."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, get_args

from tracebench.compare.series import Series, is_counted
from tracebench.graders.grade import Grade
from tracebench.suite.bench import Variable

_ItemValues = dict[str, dict[str, set[str | None]]]
"""The distinct values of each stamp item, by item name and then by scenario."""


class StampItem(NamedTuple):
    title: str
    read: Callable[[Grade], str | None]


def _format_names(names: Iterable[str] | None) -> str | None:
    if names is None:
        return None
    return ", ".join(sorted(names)) or "none"


def _format_revision(run: Grade) -> str | None:
    stamp = run.stamp
    if stamp.revision and stamp.dirty_digest:
        return f"{stamp.revision}+{stamp.dirty_digest[:12]}"
    if stamp.revision is None and stamp.sandbox and stamp.limits is not None:
        return "an empty work tree"  # The recorder's complete stamp has the revision of any repository.
    return stamp.revision


def _format_limits(run: Grade) -> str | None:
    if run.stamp.limits is None:
        return None
    return _format_names(f"{name}={value:.12g}" for name, value in run.stamp.limits.items())


def _format_unenforced_limits(run: Grade) -> str | None:
    return None if run.stamp.limits is None else _format_names(run.stamp.unenforced_limits)


def _format_machine(run: Grade) -> str | None:
    return " ".join(filter(None, (run.stamp.os, run.stamp.architecture, run.stamp.machine))) or None


STAMP_ITEMS = {
    "client": StampItem("Client", lambda run: run.client),
    "client_version": StampItem("Client version", lambda run: run.stamp.client_version),
    "model": StampItem("Model", lambda run: run.stamp.model),
    "settings_digest": StampItem("Settings digest", lambda run: run.stamp.settings_digest),
    "addon_version": StampItem("Add-on version", lambda run: run.stamp.addon_version),
    "revision": StampItem("Revision", _format_revision),
    "scenario": StampItem("Scenario text", lambda run: run.scenario_digest or None),
    "machine": StampItem("Machine", _format_machine),
    "authentication": StampItem("Authentication", lambda run: run.stamp.authentication),
    "permissions": StampItem("Permissions", lambda run: run.stamp.permissions),
    "sandbox": StampItem("Sandbox", lambda run: run.stamp.sandbox),
    "limits": StampItem("Limits", _format_limits),
    "unenforced_limits": StampItem("Unenforced limits", _format_unenforced_limits),
    "hooks": StampItem("Hooks", lambda run: _format_names(run.stamp.hooks)),
    "servers": StampItem("MCP servers", lambda run: _format_names(run.stamp.servers)),
    "skills": StampItem("Skills", lambda run: _format_names(run.stamp.skills)),
    "plugins": StampItem("Plugins", lambda run: _format_names(run.stamp.plugins)),
    "network_policy": StampItem("Network policy, as declared", lambda run: run.terms.network_policy),
    "cache_state": StampItem("Cache state, as declared", lambda run: run.terms.cache_state),
    "tracebench_version": StampItem("Recorded by tracebench", lambda run: run.stamp.tracebench_version),
}
COMPARABILITY_ITEMS: tuple[str, ...] = get_args(Variable)
"""The stamp items that must be equal in two compared arms, unless they are listed under `vary`."""


def format_item_titles(names: Iterable[str]) -> str:
    """Return the lowercase titles of the stamp items `names`. Any other name, such as `tier`, is its own title."""
    return ", ".join(STAMP_ITEMS[name].title.lower() if name in STAMP_ITEMS else name for name in names)


class SeriesStamps:
    """The stamp values of the counted runs of a series. An excluded run may have failed before it was stamped."""

    def __init__(self, series: Series) -> None:
        self._values = _collect_item_values(series.counted or series.attempts)
        self._excluded_values = _collect_item_values(run for run in series.attempts if not is_counted(run))

    def build_checklist(self) -> dict[str, list[str] | None]:
        """Return the distinct values of each item, or None for an item that no run has."""
        return {name: _sort_known(set().union(*values.values())) or None for name, values in self._values.items()}

    def list_unverified_items(self) -> list[str]:
        """Return the comparability items that are missing from at least one run."""
        # Imported runs and those of format 1 have no `sandbox` item. A warning about it would have no remedy.
        names = (name for name in COMPARABILITY_ITEMS if name != "sandbox")
        return [name for name in names if any(None in values for values in self._values[name].values())]

    def list_inconsistent_items(self) -> list[str]:
        """Return the items that differ between repetitions of one scenario."""
        return [
            name
            for name in (*COMPARABILITY_ITEMS, "addon_version")
            if any(len(_sort_known(values)) > 1 for values in self._values[name].values())
        ]

    def find_differences(self, other: SeriesStamps) -> dict[str, str]:
        """Describe the first difference from `other` in each comparability item, over the scenarios that both ran."""
        differences: dict[str, str] = {}
        for name in COMPARABILITY_ITEMS:
            for scenario in self._values[name]:
                values = _sort_known(self._values[name][scenario])
                other_values = _sort_known(other._values[name].get(scenario, ()))
                if not values or not other_values:
                    continue
                if other._has_values(name, scenario, values) and self._has_values(name, scenario, other_values):
                    continue
                if name == "scenario":
                    differences[name] = f"in {scenario}"
                else:
                    differences[name] = f"{' and '.join(values)} against {' and '.join(other_values)}"
                break
        return differences

    def _has_values(self, name: str, scenario: str, values: Iterable[str]) -> bool:
        """Return whether item `name` had each of `values` in some attempt at `scenario`.

        Excluded attempts count: two arms that ran on the same two machines remain comparable if one arm's only run on
        the second machine is excluded.
        """
        return self._values[name][scenario].union(self._excluded_values[name].get(scenario, ())).issuperset(values)


def _collect_item_values(runs: Iterable[Grade]) -> _ItemValues:
    values: _ItemValues = {name: {} for name in STAMP_ITEMS}
    previous = None
    for run in runs:
        # Consecutive repetitions usually have equal stamps, and comparing a stamp is cheaper than formatting it.
        current = (run.scenario, run.client, run.scenario_digest, run.stamp, run.terms)
        if current != previous:
            for name, item in STAMP_ITEMS.items():
                values[name].setdefault(run.scenario, set()).add(item.read(run))
        previous = current
    return values


def _sort_known(values: Iterable[str | None]) -> list[str]:
    return sorted(value for value in values if value is not None)
