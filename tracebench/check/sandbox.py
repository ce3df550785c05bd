"""Preflight of the sandbox: whether an arm has one, and which path or port it keeps from the add-on."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from tracebench.check.finding import Finding
from tracebench.errors import ConfigError
from tracebench.record.isolation import (
    find_sandbox_problem,
    list_configured_texts,
    uses_sandbox,
)
from tracebench.record.plan import RunSpec
from tracebench.record.sandbox_hints import explain_failure, iter_blocked_resources
from tracebench.record.visibility import find_absolute_paths, read_scripts
from tracebench.runtime.sandbox import Sandbox
from tracebench.suite.bench_loader import expand_bench_placeholders


def check_sandbox(spec: RunSpec) -> Finding:
    """Return whether the runs of `spec` are sandboxed, with the fix if they cannot be. Raises `ConfigError`."""
    for path in expand_bench_placeholders(spec.arm.mounts, Path(spec.bench_path)):
        if not os.path.exists(path):
            raise ConfigError("mounts", f"{path}: no such file or directory.")
    if uses_sandbox(spec):
        return Finding("ok", spec.arm_name, "sandbox: bubblewrap")
    if spec.sandbox == "off":
        return Finding("ok", spec.arm_name, "sandbox: off")
    return Finding("warning", spec.arm_name, f"sandbox: none, because {find_sandbox_problem(spec)}")


def explain_failures(findings: Iterable[Finding], spec: RunSpec, sandbox: Sandbox) -> Iterator[Finding]:
    """Yield `findings`. A failure also names the key that exposes whatever `sandbox` probably blocked."""
    for finding in findings:
        if finding.status == "failed":
            finding = replace(finding, message=explain_failure(finding.message, spec, sandbox))
        yield finding


def check_scripts(spec: RunSpec, sandbox: Sandbox) -> Iterator[Finding]:
    """Yield a warning for each host path or port that a script of `spec` names and that `sandbox` blocks."""
    for path, text in read_scripts(find_absolute_paths(list_configured_texts(spec))).items():
        for hint in iter_blocked_resources(text, sandbox):
            yield Finding("warning", spec.arm_name, f"{path}: {hint}")
