"""Records the runs of a job on this machine, and bundles a job for a Dask worker, without credentials.

The functions that a Dask worker runs take and return only bytes and primitive values. `token` identifies the
invocation that sent the job.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tracebench.batch.bench_digest import find_referenced_paths, iter_files
from tracebench.batch.budget import Unit
from tracebench.check.preflight import run_preflight
from tracebench.drivers.base import load_driver
from tracebench.errors import TracebenchError
from tracebench.log.events import Event, Sink
from tracebench.log.records import RunHeader
from tracebench.log.store import Store, get_reports_directory
from tracebench.log.writer import ChainQuota
from tracebench.record.plan import Job, RunPlan
from tracebench.record.repository import RepositoryRef, RepositoryTemplate, get_template, register_template
from tracebench.record.run import record_run
from tracebench.record.secrets import collect_secrets
from tracebench.runtime.masking import Masker
from tracebench.runtime.tempdir import TEMP_DIRECTORY_PREFIX, get_temp_root, open_temp_directory
from tracebench.suite.bench_loader import expand_bench_placeholders
lazy from tracebench.batch.simulation import simulate_run

MAX_BUNDLE_BYTES = 1 << 30
_CREDENTIAL_FILE_PATTERNS = (
    ".env", ".env.*", "*.env", ".envrc", ".netrc", ".npmrc", ".pypirc", ".git-credentials", "*credentials*.json",
    "credentials", "auth.json", "oauth_creds.json", "id_rsa", "id_ecdsa", "id_ed25519", "*.key", "*.pem", "*.p12",
)  # fmt: skip


class BundledFile(Struct, array_like=True):
    path: bytes
    """The absolute source path. The worker recreates it under its own root, so that `..` resolves correctly."""
    mode: int
    content: bytes


class JobBundle(Struct):
    job: Job
    files: list[BundledFile]
    templates: list[tuple[RepositoryRef, str, str]]
    """Each repository with its template's git directory and tree. Templates have no remote, and so no access token."""


class WorkerRestartedError(Exception):
    """The worker at this address is not the process that received the job."""


class _WorkerSession(NamedTuple):
    job: Job
    stop: threading.Event
    resources: ExitStack


_sessions: dict[str, _WorkerSession] = {}


def record_plan(plan: RunPlan, sink: Sink, stop: threading.Event) -> None:
    """Write the chain of `plan` to `sink`: a recording, or generated events in the simulated tier."""
    spec = plan.spec
    if spec.tier != "simulated":
        recording = []
        if plan.header.playback_of:
            with Store(plan.store_path, read_only=True) as store:
                recording = store.read_events(plan.header.playback_of)
        record_run(plan, sink, stop, recording)
        return
    fixture_path = Path(expand_bench_placeholders(spec.arm.canned, Path(spec.bench_path))) if spec.arm.canned else None
    for event in simulate_run(plan.header, spec.task, spec.arm, spec.comparison_settings, fixture_path):
        sink(event)


def pack_job(job: Job, store_path: Path) -> tuple[bytes, list[Path]]:
    """Return the encoded bundle of `job`, and the paths that were omitted from it because they contain credentials."""
    masker = _create_masker(job)
    encoded_job = msgspec.json.encode(job)
    if masker(encoded_job) != encoded_job:
        raise TracebenchError(
            f"{job.bench.path}: the bench or a scenario contains a credential, and credentials are never sent to "
            "workers. Replace it with ${NAME}, and set that variable on each worker."
        )
    directory = Path(job.bench.path).parent
    referenced_paths = find_referenced_paths(job.bench)
    roots = directory, *referenced_paths
    paths = sorted({path for root in roots for path in _iter_bundled_paths(root, store_path.resolve())})
    templates = {spec.repository: get_template(spec.repository) for spec in job.list_specs() if spec.repository.path}
    git_paths = [path for template in templates.values() for path in template.git_dir.rglob("*") if path.is_file()]
    if sum(path.stat().st_size for path in (*paths, *git_paths)) > MAX_BUNDLE_BYTES:
        raise TracebenchError(
            f"{directory}: the files and repositories exceed the cluster limit of {MAX_BUNDLE_BYTES >> 20} MiB. "
            "Move the bench to a separate directory, or add the files that workers do not need to .gitignore."
        )
    files = []
    omitted_paths = []
    for path in paths:
        file = _read_file(path)
        has_credential_name = any(fnmatch(path.name.lower(), pattern) for pattern in _CREDENTIAL_FILE_PATTERNS)
        if not has_credential_name and masker(file.content) == file.content:
            files.append(file)
        elif path in referenced_paths:
            raise TracebenchError(
                f"{path}: the bench needs this file, but it contains a credential, and credentials are never sent to "
                "workers. Use ${NAME} or `pass_env`, and set that variable on each worker."
            )
        else:
            omitted_paths.append(path)
    files += map(_read_file, git_paths)
    entries = [(repository, str(template.git_dir), template.tree) for repository, template in templates.items()]
    return msgspec.msgpack.encode(JobBundle(job, files, entries)), omitted_paths


def unpack_job(data: bytes, root: Path) -> Job:
    """Write the files of the bundle `data` under `root`, and return its job with the paths updated to match."""

    def get_local_path(source_path: str) -> Path:
        return root / os.path.abspath(source_path).lstrip("/")

    bundle = msgspec.msgpack.decode(data, type=JobBundle)
    job = bundle.job
    job.bench.path = str(get_local_path(job.bench.path))
    Path(job.bench.path).parent.mkdir(parents=True)
    for file in bundle.files:
        path = get_local_path(os.fsdecode(file.path))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.content)
        path.chmod(file.mode)
    local_repositories = {}
    for repository, git_dir, tree in bundle.templates:
        local_git_dir = get_local_path(git_dir)
        local_repositories[repository] = replace(repository, path=str(local_git_dir))
        register_template(local_repositories[repository], RepositoryTemplate(local_git_dir, tree))
    for arm_specs in job.specs.values():
        for scenario_id, spec in arm_specs.items():
            repository = local_repositories.get(spec.repository, spec.repository)
            # The bundle contains the scenario files of the bench's directory, so a sandbox must hide those copies.
            answer_key = [*spec.task.answer_key, *(str(get_local_path(path)) for path in spec.task.answer_key)]
            arm_specs[scenario_id] = replace(
                spec,
                bench_path=job.bench.path,
                repository=repository,
                task=replace(spec.task, answer_key=answer_key),
                suite_files=[str(get_local_path(path)) for path in spec.suite_files],
            )
    return job


def _iter_bundled_paths(root: Path, store_path: Path) -> Iterator[Path]:
    """Yield the files under `root`, except the store, its reports, temporary directories and the user's dotfiles."""
    local_prefixes = (
        str(store_path),
        f"{get_reports_directory(store_path)}/",
        f"{get_temp_root()}/{TEMP_DIRECTORY_PREFIX}",
        f"{Path.home().resolve()}/.",
    )
    excluded_prefixes = tuple(prefix for prefix in local_prefixes if prefix.startswith(f"{root}/"))
    return (path for path in iter_files(root) if not str(path).startswith(excluded_prefixes))


def _read_file(path: Path) -> BundledFile:
    return BundledFile(os.fsencode(path), path.stat().st_mode & 0o777, path.read_bytes())


def _create_masker(job: Job) -> Masker:
    """Return a masker for every credential that a local run of `job` would receive."""
    masker = Masker(protected_text=msgspec.json.encode([spec.task.scenario for spec in job.list_specs()]).decode())
    placeholders = {"bench": str(Path(job.bench.path).parent)}
    for arm in job.bench.arms.values():
        collect_secrets(arm, os.environ, masker, placeholders=placeholders, prepare=job.bench.file.prepare)
        if credentials := load_driver(arm.client).find_credentials(arm, os.environ):
            masker.add_credentials(credentials)
    return masker


def receive_job(token: str, bundle: bytes, checks: bool) -> bytes:
    """Unpack `bundle` and run its preflight with this worker's client and credentials. Return the encoded findings."""
    with ExitStack() as resources:
        job = unpack_job(bundle, resources.enter_context(open_temp_directory()))
        findings = run_preflight(job, checks=checks)
        _sessions[token] = _WorkerSession(job, threading.Event(), resources.pop_all())
    return msgspec.msgpack.encode(findings)


def record_remote_run(token: str, header: bytes, budgets: dict[Unit, float]) -> bytes:
    """Record the run with the JSON-encoded `header` within `budgets`, and return its encoded events."""
    if token not in _sessions:
        raise WorkerRestartedError
    session = _sessions[token]
    quota = ChainQuota()
    events: list[Event] = []

    def collect_event(event: Event) -> None:
        quota.reserve_event(event)
        events.append(event)

    plan = session.job.plan_run(msgspec.json.decode(header, type=RunHeader), budgets.get("usd"), budgets.get("tokens"))
    record_plan(plan, collect_event, session.stop)
    return msgspec.msgpack.encode(events)


def interrupt_job(token: str) -> None:
    """Interrupt the job's active runs."""
    if session := _sessions.get(token):
        session.stop.set()


def release_job(token: str) -> None:
    """Interrupt the job's active runs and delete its files."""
    if session := _sessions.pop(token, None):
        session.stop.set()
        session.resources.close()
