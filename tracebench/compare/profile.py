"""Averages the profiles of runs by arm, and splits the difference in tokens between an arm and its baseline."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import isclose
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from tracebench.graders.calls import RESULT_WRAPPERS, CacheBreakRow, ProfileRows
from tracebench.graders.grade import Grade
from tracebench.trajectory import Thread

DifferenceGroup = Literal["addon", "client", "addon_requests", "behavior"]
_Key = tuple[str, str]
_DifferenceKey = tuple[DifferenceGroup, str, str]

_DECIMALS = 2


class SourceMean(Struct, kw_only=True):
    """The input from one source, as a mean per run of the continuation, over all requests."""

    arm: str
    source: str
    name: str
    bytes: float
    estimated_tokens: float


class ArmProfile(Struct, kw_only=True):
    arm: str
    runs: int
    """The counted runs whose requests were all recorded, with their usage."""
    unprofiled_runs: int
    requests: float | None
    input_tokens: float | None
    """The provider's count, to which the arm's `estimated_tokens` sum."""


class DifferencePart(Struct, kw_only=True):
    group: DifferenceGroup
    source: str
    """A source, or `requests` for a changed number of requests, or `output` for output tokens."""
    name: str
    estimated_tokens: float
    """Per run."""
    tokens_per_request: float | None
    """Per request of the main conversation. Null outside the groups `addon` and `client`."""


class Difference(Struct, kw_only=True):
    """The total tokens of an arm less those of its baseline, over the scenarios that have profiles in both."""

    arm: str
    baseline: str
    scenarios: int
    tokens: float
    """Per run, from the provider's counts. The parts sum to it."""
    tokens_per_request: float
    parts: list[DifferencePart]


class RunCacheBreak(CacheBreakRow, kw_only=True, array_like=False):
    run: str
    arm: str


class Profile(Struct, kw_only=True):
    """Where the tokens of each arm go. Means give each scenario equal weight."""

    arms: list[ArmProfile] = []
    differences: list[Difference] = []
    sources: list[SourceMean] = []
    cache_breaks: list[RunCacheBreak] = []


class _ThreadMean(Struct):
    request_count: float
    output_tokens: float
    bytes: defaultdict[_Key, float]
    tokens: defaultdict[_Key, float]

    def get_tokens_per_request(self, key: _Key) -> float:
        return self.tokens.get(key, 0) / self.request_count if self.request_count else 0


class _Cell(NamedTuple):
    """The means over the runs of one arm in one scenario."""

    run_count: int
    threads: defaultdict[Thread, _ThreadMean]


def build_profile(
    runs_by_arm: Mapping[str, Sequence[Grade]], pairs: Iterable[tuple[str, str]], rows_by_run: Mapping[str, ProfileRows]
) -> Profile:
    """Return the profile of `runs_by_arm`, which are sorted by scenario. `pairs` holds each arm with its baseline."""
    profile = Profile()
    cells_by_arm: dict[str, dict[str, _Cell]] = {}
    for arm, runs in runs_by_arm.items():
        cells = cells_by_arm[arm] = {}
        for scenario, cell_runs in groupby(runs, attrgetter("scenario")):
            if (cell := _average_runs([rows_by_run[run.run] for run in cell_runs])).run_count:
                cells[scenario] = cell
        _add_arm(profile, arm, list(cells.values()), len(runs))
        profile.cache_breaks += (
            RunCacheBreak(run=run.run, arm=arm, **asdict(row))
            for run in runs
            for row in rows_by_run[run.run].cache_breaks
        )
    for arm, baseline in pairs:
        baseline_cells = cells_by_arm[baseline]
        shared = [(cell, baseline_cells[name]) for name, cell in cells_by_arm[arm].items() if name in baseline_cells]
        if shared:
            profile.differences.append(_build_difference(arm, baseline, shared))
    return profile


def _average_runs(runs: Sequence[ProfileRows]) -> _Cell:
    run_count = sum(rows.totals is not None for rows in runs)
    threads = defaultdict[Thread, _ThreadMean](lambda: _ThreadMean(0, 0, defaultdict(float), defaultdict(float)))
    for rows in runs:
        for thread, total in (rows.totals or {}).items():
            mean = threads[thread]
            mean.request_count += total.request_count / run_count
            mean.output_tokens += total.output_tokens / run_count
            for key, size, tokens in zip(rows.source_keys, total.bytes, total.tokens, strict=False):
                if size or tokens:
                    mean.bytes[key] += size / run_count
                    mean.tokens[key] += tokens / run_count
    return _Cell(run_count, threads)


def _add_arm(profile: Profile, arm: str, cells: Sequence[_Cell], counted_count: int) -> None:
    means = [mean for cell in cells for mean in cell.threads.values()]
    sources = [
        SourceMean(
            arm=arm,
            source=key[0],
            name=key[1],
            bytes=_compute_mean((mean.bytes.get(key, 0) for mean in means), len(cells)),
            estimated_tokens=_compute_mean((mean.tokens.get(key, 0) for mean in means), len(cells)),
        )
        for key in sorted({key for mean in means for key in mean.bytes})
    ]
    profile.sources += sorted(sources, key=lambda source: -source.estimated_tokens)
    run_count = sum(cell.run_count for cell in cells)
    result = ArmProfile(
        arm=arm, runs=run_count, unprofiled_runs=counted_count - run_count, requests=None, input_tokens=None
    )
    if cells:
        result.requests = _compute_mean((mean.request_count for mean in means), len(cells))
        result.input_tokens = _compute_mean((sum(mean.tokens.values()) for mean in means), len(cells))
    profile.arms.append(result)


def _compute_mean(values: Iterable[float], count: int) -> float:
    return round(sum(values) / count, _DECIMALS) + 0.0  # Adding zero removes the sign of -0.0.


def _build_difference(arm: str, baseline: str, cell_pairs: Sequence[tuple[_Cell, _Cell]]) -> Difference:
    per_run: dict[_DifferenceKey, list[float]] = defaultdict(list)
    per_request: dict[_DifferenceKey, list[float]] = defaultdict(list)
    for cell, baseline_cell in cell_pairs:
        baseline_keys = {key for mean in baseline_cell.threads.values() for key in mean.tokens}
        for thread in sorted(cell.threads.keys() | baseline_cell.threads.keys()):
            mean = cell.threads[thread]
            for key, tokens in _split_difference(thread, mean, baseline_cell.threads[thread], baseline_keys):
                per_run[key].append(tokens)
                if thread == "main" and key[0] != "behavior" and mean.request_count:
                    per_request[key].append(tokens / mean.request_count)
    count = len(cell_pairs)
    parts = [
        DifferencePart(
            group=key[0],
            source=key[1],
            name=key[2],
            estimated_tokens=_compute_mean(values, count),
            tokens_per_request=_compute_mean(per_request[key], count) if key[0] in ("addon", "client") else None,
        )
        for key, values in sorted(per_run.items())
    ]
    return Difference(
        arm=arm,
        baseline=baseline,
        scenarios=count,
        tokens=_compute_mean(map(sum, per_run.values()), count),
        tokens_per_request=_compute_mean(map(sum, per_request.values()), count),
        parts=sorted((part for part in parts if part.estimated_tokens), key=lambda part: -abs(part.estimated_tokens)),
    )


def _split_difference(
    thread: Thread, mean: _ThreadMean, baseline: _ThreadMean, baseline_keys: set[_Key]
) -> Iterator[tuple[_DifferenceKey, float]]:
    """Yield amounts that sum to the tokens of `mean` less those of `baseline`, whose threads have `baseline_keys`."""
    output_difference = mean.output_tokens - baseline.output_tokens
    if thread in ("addon", "unknown"):
        input_difference = sum(mean.tokens.values()) - sum(baseline.tokens.values())
        yield ("addon_requests", "requests", thread), input_difference + output_difference
        return
    yield ("behavior", "output", ""), output_difference
    for key in sorted(mean.tokens.keys() | baseline.tokens.keys()):
        source, name = key
        difference = mean.tokens.get(key, 0) - baseline.tokens.get(key, 0)
        if source in ("tool_result", "model_output") or key == ("client", RESULT_WRAPPERS):
            yield ("behavior", source, name), difference
            continue
        # Every request resends this source, so further requests would cost the baseline its own size for each.
        baseline_size = baseline.get_tokens_per_request(key)
        if not baseline.request_count and key in baseline_keys:
            baseline_size = mean.get_tokens_per_request(key)
        due_to_requests = baseline_size * (mean.request_count - baseline.request_count)
        yield ("behavior", "requests", thread), due_to_requests
        # The estimate for a source that both arms send alike still differs a little, which is not the add-on's text.
        is_unchanged = isclose(
            mean.bytes.get(key, 0) * baseline.request_count, baseline.bytes.get(key, 0) * mean.request_count
        )
        is_client = source in ("client", "prompt") or (key in baseline.bytes and key in mean.bytes and is_unchanged)
        yield ("client" if is_client else "addon", source, name), difference - due_to_requests
