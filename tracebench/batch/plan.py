"""Plans one invocation of `run` from the bench, the options and the batch's stored runs. It logs no event."""

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from tracebench.batch.attempts import Attempt, load_attempts, read_spend
from tracebench.batch.bench_digest import compute_digest, digest_config_parts, digest_file_parts, find_changed_parts
from tracebench.batch.budget import Budget, Unit
from tracebench.batch.design import select_primary_metrics, validate_sequential_plan
from tracebench.batch.playback import Recordings, find_recordings, select_recordings
from tracebench.check.finding import Finding
from tracebench.check.preflight import validate_arms
from tracebench.drivers.base import load_driver
from tracebench.errors import TracebenchError, suggest_name
from tracebench.graders.grade import Grader
from tracebench.grading.custom import load_graders
from tracebench.log.records import BatchHeader, ComparisonSettings, PlannedRun, RunHeader, Tier
from tracebench.log.store import Chain, Store
from tracebench.providers.prices import has_price
from tracebench.record.plan import Job
from tracebench.suite.bench import Bench
from tracebench.suite.placeholders import expand_placeholders
from tracebench.suite.scenario import Scenario
from tracebench.suite.script import load_script
from tracebench.suite.selection import Selection, interleave_runs, select_resumed_runs, select_runs
from tracebench.text import format_count, format_one_line


class BatchRequest(Struct, kw_only=True):
    """The options of `run`. With `resume`, an option that is None is inherited from the stored batch."""

    selection: Selection = field(default_factory=Selection)
    batch: str | None = None
    tier: Tier | None = None
    resume: bool = False
    script: Path | None = None
    playback: str | None = None
    timeout_scale: float | None = None
    budget_usd: float | None = None
    budget_tokens: int | None = None
    primary: Sequence[str] = ()
    until_verdict: bool = False


class Batch(Struct, kw_only=True):
    """The plan of one invocation. `attempts` and `earlier_invocations` are the store's contents at planning time."""

    header: BatchHeader
    bench: Bench
    job: Job
    graders: list[Grader]
    remaining_runs: list[PlannedRun]
    """The planned runs without a finished attempt, in start order."""
    budgets: list[Budget]
    attempts: list[Attempt]
    earlier_invocations: list[Chain[BatchHeader]]
    recordings: Recordings | None = None

    @property
    def uses_judge(self) -> bool:
        """Whether this invocation asks the bench's judge. Only the live tier does, since the others cost nothing."""
        return self.bench.file.judge is not None and self.header.tier == "live"

    def list_scenarios(self) -> list[Scenario]:
        """Return the scenarios of the whole batch, which for a shard are all those of the bench."""
        headers = (self.header, *(chain.header for chain in self.earlier_invocations))
        planned_ids = {run.scenario for header in headers for run in header.plan}
        scenarios = {task.scenario.id: task.scenario for tasks in self.bench.tasks.values() for task in tasks}
        return [scenario for scenario in scenarios.values() if self.header.shard or scenario.id in planned_ids]

    @property
    def paid_arms(self) -> list[str]:
        """The arms with remaining runs that may call a real model, as a generic client does even in a rehearsal."""
        names = sorted({run.arm for run in self.remaining_runs})
        if self.header.tier == "live":
            return names
        if self.header.tier in ("rehearsal", "playback"):
            return [name for name in names if not load_driver(self.job.bench.arms[name].client).needs_model]
        return []

    def update_file_digests(self) -> list[Finding]:
        """Digest the bench's files again after `build`. Return warnings only, as a build need not be reproducible."""
        if self.bench.file.build:
            self.header.parts |= digest_file_parts(self.bench)
        changed = find_changed_parts(_merge_part_digests(self.earlier_invocations), self.header.parts)
        return [Finding("warning", "bench", f"build changed {name} since the batch's earlier runs") for name in changed]

    def create_run_header(self, run: PlannedRun, replaces: list[str]) -> RunHeader:
        """Return the header of a new attempt at `run`. `replaces` has the ids of its earlier attempts."""
        return RunHeader(
            batch=self.header.batch,
            scenario=run.scenario,
            arm=run.arm,
            repetition=run.repetition,
            tier=self.header.tier,
            client=self.job.bench.arms[run.arm].client,
            replaces=replaces,
            playback_of=self.recordings.chains[run].id if self.recordings else None,
        )


def plan_batch(bench: Bench, request: BatchRequest, store: Store | None) -> Batch:
    """Return the plan for `request`, or raise if it conflicts with the stored batch. `store` is None if absent."""
    invocations = _list_earlier_invocations(store, request)
    if request.resume:
        request = _inherit_options(request, invocations[-1].header)
    tier = request.tier or "live"
    timeout_scale = request.timeout_scale or 1
    if request.script and tier != "rehearsal":
        raise TracebenchError("--script configures the scripted model: add --rehearse.")
    selection = request.selection
    is_default_selection = not (request.resume or request.until_verdict or selection.scenarios or selection.repetitions)
    if tier == "rehearsal" and bench.file.smoke_rehearsal and is_default_selection and not request.script:
        request = replace(request, selection=replace(selection, smoke=True))
    graders = load_graders(bench.file.graders)
    terms = _create_comparison_settings(bench, graders)
    config_parts = digest_config_parts(bench, terms, timeout_scale)
    earlier_headers = [chain.header for chain in invocations]
    primary = select_primary_metrics(bench, request.primary, earlier_headers)
    header = BatchHeader(
        batch=request.batch or generate_batch_name(tier),
        tier=tier,
        bench_digest=compute_digest(config_parts),
        parts=config_parts | digest_file_parts(bench),
        timeout_scale=timeout_scale,
        budget_usd=request.budget_usd,
        budget_tokens=request.budget_tokens,
        shard=request.selection.shard,
        scripted=request.script is not None,
        playback_of=request.playback,
        primary=primary,
        until_verdict=request.until_verdict,
    )
    if bench.file.primary:
        header.parts["primary"] = compute_digest(sorted(bench.file.primary))
    recordings = None
    if request.playback is not None:
        header.parts["--playback"] = compute_digest(request.playback)
        recordings = find_recordings(store, request.playback)
        if not (request.resume or request.selection.repetitions or request.selection.smoke):
            repetitions = max(run.repetition for run in recordings.chains)
            request = replace(request, selection=replace(request.selection, repetitions=repetitions))
    _raise_if_incompatible(bench, header, invocations)

    if request.resume:
        same_shard = (chain.header for chain in invocations if header.shard in (None, chain.header.shard))
        runs = select_resumed_runs(bench, {run for earlier in same_shard for run in earlier.plan}, request.selection)
    else:
        runs = select_runs(bench, request.selection)
    if store and recordings:
        recordings = select_recordings(store, recordings, bench, runs)
        runs = set(recordings.chains)
    if header.shard and not request.resume:
        unsharded_runs = select_runs(bench, replace(request.selection, shard=None))
        header.selected_run_count = len(unsharded_runs)
        header.repetitions = max(run.repetition for run in unsharded_runs)
    elif header.shard:
        header.repetitions = (
            request.selection.repetitions or max(earlier.repetitions or 0 for earlier in earlier_headers) or None
        )
    header.plan = interleave_runs(runs, seed=str(header.bench_digest))
    raise_if_overlapping(header, [chain for chain in invocations if chain.is_recording])
    if header.until_verdict:
        validate_sequential_plan(header, earlier_headers)

    scenario_ids = {task.scenario.id for tasks in bench.tasks.values() for task in tasks}
    script = load_script(request.script, scenario_ids) if request.script else None
    job = Job.from_bench(
        bench,
        header.plan,
        tier=tier,
        comparison_settings=replace(terms, primary=primary),
        script=script,
        timeout_scale=timeout_scale,
    )
    if tier != "simulated":
        validate_arms(job.bench, rehearse=tier == "rehearsal")
    header.parts |= job.get_revisions()
    _raise_if_incompatible(bench, header, invocations)  # Again, now that the parts include the revisions.

    attempts = _load_earlier_attempts(store, header, invocations, graders) if store else []
    finished_runs = {attempt.run for attempt in attempts if not attempt.is_unfinished}
    if runs <= finished_runs and not request.resume:
        raise TracebenchError(
            f'batch "{header.batch}" already contains the selected {format_count(len(runs), "run")}. '
            "Choose another --batch, or add repetitions with a larger -n."
        )
    budgets = list(_create_budgets(header, job))
    if store and budgets:
        for attempt in attempts:
            spend = read_spend(store, attempt)
            for budget in budgets:
                budget.record_spend(attempt.run, spend[budget.unit])
    return Batch(
        header=header,
        bench=bench,
        job=job,
        graders=graders,
        remaining_runs=[run for run in header.plan if run not in finished_runs],
        attempts=attempts,
        budgets=budgets,
        earlier_invocations=invocations,
        recordings=recordings,
    )


def generate_batch_name(prefix: str) -> str:
    """Return a name that consists of `prefix`, the UTC time and a random suffix."""
    return f"{prefix}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"


def raise_if_overlapping(header: BatchHeader, invocations: Sequence[Chain[BatchHeader]]) -> None:
    """Raise unless each of the concurrent `invocations` records the same bench and tier as `header`, but other runs."""
    for other in invocations:
        is_same_bench = (other.header.tier, other.header.bench_digest) == (header.tier, header.bench_digest)
        if not is_same_bench or set(other.header.plan) & set(header.plan):
            state = "is still being" if other.is_recording else "has meanwhile been"
            pid = str(other.writer).partition("@")[0]
            raise TracebenchError(f'batch "{header.batch}" {state} recorded by another invocation (process {pid}).')


def _list_earlier_invocations(store: Store | None, request: BatchRequest) -> list[Chain[BatchHeader]]:
    """Return the stored invocations of the requested batch. `resume` defaults to the batch that started last."""
    name = request.batch
    if name is not None and (not name or format_one_line(name) != name):
        raise TracebenchError(f"--batch: invalid name {name!r}: expected printable text on one line.")
    chains = store.list_chains(BatchHeader) if store else []
    if request.resume:
        chains = [chain for chain in chains if chain.header.plan]  # An imported batch has no plan.
        if not chains:
            raise TracebenchError("no batch to resume: the store contains none that `run` recorded.")
        name = name or chains[-1].header.batch
        names = {chain.header.batch for chain in chains}
        if name not in names:
            raise TracebenchError(f'no batch "{name}" to resume. {suggest_name(name, names)}')
    return [chain for chain in chains if chain.header.batch == name]


def _load_earlier_attempts(
    store: Store, header: BatchHeader, invocations: Sequence[Chain[BatchHeader]], graders: Sequence[Grader]
) -> list[Attempt]:
    chains = store.list_chains(RunHeader, header.batch)
    if chains and (not invocations or any(chain.header.tier != header.tier for chain in chains)):
        raise TracebenchError(f'batch "{header.batch}" contains runs from another source. Choose another --batch.')
    return load_attempts(store, header.batch, chains, graders)


def _inherit_options(request: BatchRequest, last_header: BatchHeader) -> BatchRequest:
    # A script makes the client run commands, so it is never loaded from a store, which may be untrusted.
    if last_header.scripted and request.script is None:
        raise TracebenchError(f'batch "{last_header.batch}" was rehearsed with a script: pass --script again.')
    return replace(
        request,
        batch=last_header.batch,
        tier=request.tier or last_header.tier,
        playback=request.playback or last_header.playback_of,
        timeout_scale=request.timeout_scale or last_header.timeout_scale,
        budget_usd=request.budget_usd or last_header.budget_usd,
        budget_tokens=request.budget_tokens or last_header.budget_tokens,
        until_verdict=request.until_verdict or last_header.until_verdict,
    )


def _create_comparison_settings(bench: Bench, graders: Sequence[Grader]) -> ComparisonSettings:
    return ComparisonSettings(
        margin=bench.file.margin,
        vary=list(bench.file.vary),
        graders=[grader.name for grader in graders],
        network_policy=bench.file.network_policy,
        cache_state=bench.file.cache_state,
    )


def _raise_if_incompatible(bench: Bench, header: BatchHeader, invocations: Sequence[Chain[BatchHeader]]) -> None:
    """Raise an error if the tier or a part digest of `header` differs from those of the earlier `invocations`.

    A bench may gain arms.
    """
    changed = find_changed_parts(_merge_part_digests(invocations), header.parts)
    for invocation in invocations:
        earlier = invocation.header
        if earlier.tier != header.tier:
            raise TracebenchError(
                f'batch "{earlier.batch}" has tier {earlier.tier}, but these runs would have tier {header.tier}. '
                "A batch cannot mix tiers: choose another --batch."
            )
        if earlier.bench_digest != header.bench_digest and not header.adds_arms_to(earlier):
            unshared_names = earlier.parts.keys() ^ header.parts.keys()
            added_or_removed = sorted(name for name in unshared_names if name.startswith(("arm", "scenario")))
            changed = [*added_or_removed, *find_changed_parts(earlier.parts, header.parts)] or ["its digest"]
    if changed:
        raise TracebenchError(
            f'{bench.path}: the bench has changed since batch "{header.batch}" started: {", ".join(changed[:8])}. '
            "Revert the change, or record a new batch."
        )


def _merge_part_digests(invocations: Sequence[Chain[BatchHeader]]) -> dict[str, str]:
    """Return the most recent digest of each part in `invocations`."""
    return {name: digest for chain in invocations for name, digest in chain.header.parts.items()}


def _create_budgets(header: BatchHeader, job: Job) -> Iterator[Budget]:
    """Yield a budget for each cap in `header`."""
    caps: dict[Unit, float | None] = {"usd": header.budget_usd, "tokens": header.budget_tokens}
    for unit, cap in caps.items():
        if cap is None:
            continue
        _require_spend_reporting(job, unit)
        yield Budget(unit, cap, job.get_max_costs_usd(header.plan) if unit == "usd" else {})


def _require_spend_reporting(job: Job, unit: Unit) -> None:
    metric = "cost_usd" if unit == "usd" else "tokens"
    for name, arm in job.bench.arms.items():
        driver = load_driver(arm.client)
        if driver.reports_cost if unit == "usd" else driver.reports_tokens:
            continue
        if not driver.records_model(arm):
            hint = " Use --budget-tokens." if driver.reports_tokens else ""
            raise TracebenchError(
                f'Cannot enforce --budget-{unit}: arm "{name}" has client = "{arm.client}", which does not report '
                f"{metric}.{hint}"
            )
        model = expand_placeholders(arm.model, {}, os.environ)
        if unit == "usd" and model and not has_price(model, arm.prices):
            raise TracebenchError(
                f'Cannot enforce --budget-usd: arm "{name}" has model = "{model}", which has no price. '
                f'Add a table [prices."{model}"], or use --budget-tokens.'
            )
