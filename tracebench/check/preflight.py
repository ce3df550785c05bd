"""The preflight: builds, checks clients, sandboxes and logins, and tests each arm without a real model."""

from tracebench.check.arms import check_arms
from tracebench.check.build import run_build
from tracebench.check.finding import Finding
from tracebench.check.sandbox import check_sandbox
from tracebench.drivers.base import load_driver
from tracebench.errors import ConfigError, TracebenchError
from tracebench.parsers.phase import get_parser
from tracebench.record.client import find_client_executable, get_client_version, load_arm_credentials
from tracebench.record.plan import Job
from tracebench.record.recovery import recover_killed_runs
from tracebench.suite.bench import Bench
from tracebench.suite.bench_loader import require_variables
from tracebench.suite.files import raise_if_errors


def run_preflight(job: Job, *, checks: bool = True) -> list[Finding]:
    """Run the `build` commands of `job`, check its clients and credentials and, with `checks`, test each arm.

    A missing variable, client or credential raises `TracebenchError`. A command that fails is a "failed" finding.
    """
    recover_killed_runs()
    if job.tier == "simulated":
        return []
    require_variables(job.bench, job.bench.arms)
    findings = list(run_build(job.bench))  # First, because the build may create the client.
    if any(finding.status == "failed" for finding in findings):
        return findings
    findings += _check_clients(job.bench)
    findings += _check_sandboxes(job)
    if job.tier == "live":
        findings += check_logins(job.bench, required=True)
    if checks:
        findings += check_arms(job)
    return list(dict.fromkeys(findings))


def validate_arms(bench: Bench, *, rehearse: bool) -> None:
    """Raise an error if an arm of `bench` uses a key that its client does not support. No client need be installed."""
    errors: list[ConfigError] = []
    for name, arm in bench.arms.items():
        driver = load_driver(arm.client)
        get_parser(arm.client)  # Reject a plugin with a broken parser before any paid run.
        errors += (_qualify_error(name, error) for error in driver.validate_arm(arm))
        if rehearse and not driver.can_rehearse:
            message = f"{arm.client} cannot rehearse, because its model endpoint is not configurable."
            errors.append(ConfigError(f"arms.{name}.client", message))
    raise_if_errors(bench.path, errors)


def check_logins(bench: Bench, *, required: bool) -> list[Finding]:
    """Return a finding on each arm's credentials. Missing ones raise if `required`, and are otherwise a warning."""
    findings = []
    for name, arm in bench.arms.items():
        try:
            findings.append(Finding("ok", name, f"login: {load_arm_credentials(arm, bench.path).kind}"))
        except TracebenchError as error:
            arm_error = _qualify_error(name, error)
            if required:
                raise_if_errors(bench.path, [arm_error])
            findings.append(Finding("warning", name, f"login: {arm_error.message}"))
    return findings


def _check_clients(bench: Bench) -> list[Finding]:
    """Return a finding with the version and path of each arm's client. Raise an error if one cannot be run."""
    findings = []
    errors = []
    for name, arm in bench.arms.items():
        try:
            client = " ".join(filter(None, [arm.client, get_client_version(arm, bench.path)]))
            findings.append(Finding("ok", name, f"client: {client} at {find_client_executable(arm, bench.path)}"))
        except TracebenchError as error:
            errors.append(_qualify_error(name, error))
    raise_if_errors(bench.path, errors)
    return findings


def _check_sandboxes(job: Job) -> list[Finding]:
    """Return a finding on each arm's sandbox. Raise an error if a required one cannot run, or a mount is missing."""
    findings = []
    errors = []
    for name, specs in job.specs.items():
        try:
            findings.append(check_sandbox(next(iter(specs.values()))))
        except ConfigError as error:
            errors.append(error if error.key == "sandbox" else _qualify_error(name, error))
    raise_if_errors(job.bench.path, errors)
    return findings


def _qualify_error(arm: str, error: TracebenchError) -> ConfigError:
    """Return `error` with its key path prefixed by that of `arm`."""
    if isinstance(error, ConfigError) and error.key:
        return ConfigError(f"arms.{arm}.{error.key}", error.message)
    return ConfigError(f"arms.{arm}", str(error))
