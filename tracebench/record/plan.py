"""What to record. These types contain no credentials, so they can be sent to another machine."""

from collections.abc import Iterable
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from tracebench.drivers.base import load_driver
from tracebench.log.events import PHASES
from tracebench.log.records import ComparisonSettings, PlannedRun, RunHeader, Tier
from tracebench.record.repository import RepositoryRef, get_unresolved_ref, resolve_repository
from tracebench.suite.bench import Arm, Bench, Command, SandboxMode
from tracebench.suite.placeholders import map_strings
from tracebench.suite.scenario import Task
from tracebench.suite.script import Script


def list_prepare_commands(task: Task, bench_commands: Iterable[Command] = ()) -> list[Command]:
    """Return `bench_commands`, then the scenario's own. Only a bench can read the user's variables as `${VAR}`."""
    return [*bench_commands, *map_strings(task.scenario.prepare, lambda argument: argument.replace("${", "$${"))]


class RunSpec(Struct, frozen=True, kw_only=True):
    """One arm on one task: everything that its repetitions have in common."""

    arm_name: str
    arm: Arm
    """With its placeholders unexpanded."""
    task: Task
    repository: RepositoryRef
    bench_path: str
    tier: Tier
    prepare: list[Command] = []
    comparison_settings: ComparisonSettings
    script: Script | None = None
    """The scripted model's replies in a rehearsal."""
    timeout_scale: float = 1
    sandbox: SandboxMode = "off"
    suite_files: list[str] = []
    """The files of all scenarios of the bench, which a sandbox hides."""

    @classmethod
    def from_task(cls, task: Task, repository: RepositoryRef) -> Self:
        """Return a spec with the default arm, for a `task` that belongs to no bench."""
        return cls(
            arm_name="",
            tier="rehearsal",
            task=task,
            arm=Arm(),
            comparison_settings=ComparisonSettings(),
            bench_path=task.file,
            repository=repository,
            prepare=list_prepare_commands(task),
            sandbox="auto",
        )

    def replace_client(self) -> Self:
        """Return a spec for running `prepare` and the validators alone, with the same variables and sandbox."""
        keys = ("env", "pass_env", "network", "host_ports", "mounts")
        arm = Arm(client="generic", command=["true"], **{key: getattr(self.arm, key) for key in keys})
        # The generic client needs no credentials, and the live tier gives `prepare` the user's proxy.
        return replace(self, arm=arm, tier="live")


class RunPlan(Struct, frozen=True):
    """One run."""

    spec: RunSpec
    header: RunHeader
    budget_usd: float | None = None
    """The limit for the whole run. The scenario's `max_budget_usd` also applies to each phase."""
    budget_tokens: float | None = None
    store_path: str | None = None
    """The absolute path of the store, if it is on the recording machine."""


class Job(Struct, kw_only=True):
    """The specs of a batch: what a machine needs to record any of its runs."""

    bench: Bench
    """With only the selected arms, and without `tasks`, which are in `specs`."""
    tier: Tier
    specs: dict[str, dict[str, RunSpec]]
    """By arm name, then scenario id."""

    @classmethod
    def from_bench(
        cls,
        bench: Bench,
        runs: Iterable[PlannedRun],
        *,
        tier: Tier,
        comparison_settings: ComparisonSettings,
        script: Script | None = None,
        timeout_scale: float = 1,
    ) -> Self:
        """Return the job for `runs`. Each revision is resolved once, so later commits do not affect the batch."""
        selected = {(run.arm, run.scenario) for run in runs}
        repositories: dict[RepositoryRef, RepositoryRef] = {}
        specs: dict[str, dict[str, RunSpec]] = {}
        suite_files = sorted({task.file for tasks in bench.tasks.values() for task in tasks})
        for arm_name, arm in bench.arms.items():
            for task in bench.tasks[arm_name]:
                if (arm_name, task.scenario.id) not in selected:
                    continue
                unresolved_ref = get_unresolved_ref(task)
                if unresolved_ref not in repositories:
                    repositories[unresolved_ref] = resolve_repository(task)
                specs.setdefault(arm_name, {})[task.scenario.id] = RunSpec(
                    arm_name=arm_name,
                    arm=arm,
                    task=task,
                    repository=repositories[unresolved_ref],
                    bench_path=bench.path,
                    tier=tier,
                    prepare=list_prepare_commands(task, bench.file.prepare),
                    comparison_settings=comparison_settings,
                    script=script,
                    timeout_scale=timeout_scale,
                    sandbox=bench.file.sandbox,
                    suite_files=suite_files,
                )
        arms = {name: bench.arms[name] for name in specs}
        return cls(bench=replace(bench, arms=arms, tasks={}), tier=tier, specs=specs)

    def list_specs(self) -> list[RunSpec]:
        return [spec for arm_specs in self.specs.values() for spec in arm_specs.values()]

    def plan_run(
        self,
        header: RunHeader,
        budget_usd: float | None = None,
        budget_tokens: float | None = None,
        store_path: str | None = None,
    ) -> RunPlan:
        return RunPlan(self.specs[header.arm][header.scenario], header, budget_usd, budget_tokens, store_path)

    def get_revisions(self) -> dict[str, str]:
        """Return each scenario's revision. The keys are part of `bench_digest`, so they must not be reworded."""
        return {
            f'repository of "{spec.task.scenario.id}"': spec.repository.revision or "" for spec in self.list_specs()
        }

    def get_max_costs_usd(self, runs: Iterable[PlannedRun]) -> dict[PlannedRun, float]:
        """Return the maximum cost of those `runs` that have a `max_budget_usd` which is enforced."""
        max_costs = {}
        for run in runs:
            spec = self.specs[run.arm][run.scenario]
            scenario = spec.task.scenario
            if scenario.limits.max_budget_usd and load_driver(spec.arm.client).enforces_phase_budget(spec.arm):
                phase_count = sum(1 for phase in PHASES if scenario.get_prompts(phase))
                max_costs[run] = scenario.limits.max_budget_usd * phase_count
        return max_costs
