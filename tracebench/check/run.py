"""The `check` command: validates and lints benches and scenarios, and runs the preflight of each bench."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from tracebench.check.finding import Finding
from tracebench.check.lint import lint_scenarios
from tracebench.check.preflight import check_logins, run_preflight, validate_arms
from tracebench.compare.metrics import validate_primary_metrics
from tracebench.grading.custom import load_graders
from tracebench.log.records import ComparisonSettings
from tracebench.record.plan import Job, RunSpec
from tracebench.record.repository import resolve_repository
from tracebench.suite.bench import Bench, is_bench_path
from tracebench.suite.bench_loader import load_bench
from tracebench.suite.scenario_loader import load_tasks
from tracebench.suite.selection import Selection, select_runs
from tracebench.text import format_count


def check_specs(paths: Sequence[str], arms: Sequence[str] = ()) -> Iterator[Finding]:
    """Yield the findings for `paths`, which are benches or scenarios. `arms` selects arms, and defaults to all.

    Every file is loaded before any command runs.
    """
    benches = [load_bench(path) for path in paths if is_bench_path(path)]
    suites = [
        (path, [RunSpec.from_task(task, resolve_repository(task)) for task in load_tasks([path])])
        for path in paths
        if not is_bench_path(path)
    ]
    for bench in benches:
        yield from _check_bench(bench, arms)
    for path, specs in suites:
        yield Finding("ok", path, format_count(len(specs), "scenario"))
        yield from lint_scenarios(specs)


def _check_bench(bench: Bench, arms: Sequence[str]) -> Iterator[Finding]:
    validate_primary_metrics(bench.file.primary, f"{bench.path}: primary")
    graders = load_graders(bench.file.graders)
    runs = select_runs(bench, Selection(arms=arms, repetitions=1))
    job = Job.from_bench(bench, runs, tier="rehearsal", comparison_settings=ComparisonSettings())
    validate_arms(job.bench, rehearse=False)
    specs_by_scenario = {(spec.task.file, spec.task.scenario.id): spec for spec in job.list_specs()}
    counts = f"{format_count(len(job.bench.arms), 'arm')}, {format_count(len(specs_by_scenario), 'scenario')}"
    yield Finding("ok", "bench", f"{bench.path}: {counts}")
    if not arms:
        for name in bench.arms:
            if name not in job.bench.arms:
                yield Finding("warning", name, "the arm never runs: no scenario's `clients` allow its client")
    login_findings = check_logins(job.bench, required=False)
    for finding in login_findings:
        # An arm with credentials is set up as for a live run, and any other as for a rehearsal.
        if finding.status == "ok":
            arm_specs = job.specs[finding.subject]
            job.specs[finding.subject] = {scenario: replace(spec, tier="live") for scenario, spec in arm_specs.items()}
    subjects = ["bench", *bench.arms]
    yield from sorted([*run_preflight(job), *login_findings], key=lambda finding: subjects.index(finding.subject))
    yield from lint_scenarios(list(specs_by_scenario.values()), custom_graders=bool(graders))
