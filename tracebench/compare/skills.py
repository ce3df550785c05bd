"""Totals of an arm's instruction files and skills, with each skill's trigger precision and recall."""

from collections import Counter
from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist

from tracebench.compare.result import InstructionTotal, Proportion, Rate, SkillTotal
from tracebench.graders.grade import Grade

_Z = NormalDist().inv_cdf(0.975)


def summarize_instructions(runs: Sequence[Grade]) -> list[InstructionTotal]:
    files = [file for run in runs for file in run.activation.instructions]
    return [
        InstructionTotal(
            name=name, delivered=Proportion.from_values(file.delivered for file in files if file.name == name)
        )
        for name in sorted({file.name for file in files})
    ]


def summarize_skills(runs: Sequence[Grade]) -> list[SkillTotal]:
    """Return the totals of each skill that `runs` installed or checked."""
    skills = [skill for run in runs for skill in run.activation.skills]
    installed_names = {skill.name for skill in skills}
    # A scenario may omit the plugin from the name of a plugin's skill.
    full_names = {name.rpartition(":")[2]: name for name in sorted(installed_names)}
    counts: Counter[tuple[str, str, bool | None]] = Counter()
    for check in (check for run in runs for check in run.checks):
        prefix, _, name = check.name.partition(":")
        if prefix in ("skill", "no_skill"):
            counts[name if name in installed_names else full_names.get(name, name), prefix, check.passed] += 1
    totals = []
    for name in sorted(installed_names | {name for name, _, _ in counts}):
        true_positives = counts[name, "skill", True]
        has_negatives = counts[name, "no_skill", True] or counts[name, "no_skill", False]
        total = SkillTotal(
            name=name,
            delivered=Proportion.from_values(skill.delivered for skill in skills if skill.name == name),
            invoked=Proportion.from_values(skill.invoked for skill in skills if skill.name == name),
            precision=None,
            recall=estimate_rate(true_positives, true_positives + counts[name, "skill", False]),
        )
        # With only one kind of scenario, precision would be 1 or 0 whatever the agent does.
        if total.recall and has_negatives:
            total.precision = estimate_rate(true_positives, true_positives + counts[name, "no_skill", False])
        totals.append(total)
    return totals


def estimate_rate(count: int, total: int) -> Rate | None:
    """Return `count` of `total` with its 95% Wilson score interval, or None if `total` is 0."""
    if not total:
        return None
    center = (count + _Z**2 / 2) / (total + _Z**2)
    radius = _Z * sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    low, high = (round(abs(bound), 6) for bound in (center - radius, center + radius))
    return Rate(value=count / total, low=low, high=high, count=count, total=total)
