"""Read from the headers of a batch how its repetitions were collected, which decides the valid significance level."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import ceil

from tracebench.graders.grade import Grade
from tracebench.log.records import BatchHeader, Stage
from tracebench.log.store import Store


def attach_stages(store: Store, batch: str, grades: Iterable[Grade]) -> Iterator[Grade]:
    """Yield `grades` with `terms.stages` set, if their arm was grown or recorded sequentially in `batch`."""
    stages_by_arm = list_stages([chain.header for chain in store.list_chains(BatchHeader, batch)])
    for grade in grades:
        stages = stages_by_arm.get(grade.arm, [])
        if len(stages) > 1 or (stages and stages[0].sequential):
            grade.terms.stages = stages
        yield grade


def list_stages(headers: Sequence[BatchHeader]) -> dict[str, list[Stage]]:
    """Return the stages of each arm in `headers`, in ascending order: those of its scenario that has the most."""
    stages_by_cell: defaultdict[tuple[str, str], dict[int, Stage]] = defaultdict(dict)
    # Of the chains of one import, only the last has its full size.
    for header in {header.first_imported_run or index: header for index, header in enumerate(headers)}.values():
        size = header.repetitions or _infer_repetitions(header, headers)
        for cell in dict.fromkeys((run.arm, run.scenario) for run in (*header.plan, header.first_imported_run) if run):
            stages = stages_by_cell[cell]
            # A sequential stage already has a look at every smaller size.
            if not any(stage.sequential and size <= stage.repetitions for stage in stages.values()):
                stages.setdefault(size, Stage(size, header.until_verdict))
    cells = sorted(stages_by_cell.items(), key=lambda item: (len(item[1]), max(item[1])))
    return {arm: sorted(stages.values()) for (arm, _), stages in cells}


def _infer_repetitions(header: BatchHeader, headers: Sequence[BatchHeader]) -> int:
    """Return the repetitions of the plan of `header`. A format 1 shard may lack the last ones, which others have."""
    size = max((run.repetition for run in header.plan), default=0)
    if not (header.shard and header.plan):
        return size
    plans = [other.plan for other in headers if other.shard and other.plan]
    # Shards take the scenarios' repetitions in turn, so less than one turn can follow the last of this shard.
    limit = size + ceil((header.shard[1] - 1) / len({run.scenario for plan in plans for run in plan}))
    sizes = (max(run.repetition for run in plan) for plan in plans)
    return max(other_size for other_size in sizes if other_size <= limit)
