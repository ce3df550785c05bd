"""Records one run, from its plan to its seal."""

import errno
import os
import platform
import threading
from collections.abc import Iterable, Mapping
from hashlib import sha256

import msgspec
import psutil

import tracebench
from tracebench.drivers.config import read_arm_config
from tracebench.errors import TracebenchError
from tracebench.log.events import PHASES, Event, Sink, synchronize_clock
from tracebench.log.recordings import embed_recording
from tracebench.log.records import HooksChanged, Seal, Stamp
from tracebench.record.boundary import create_boundary
from tracebench.record.client import get_client_version
from tracebench.record.environment import RunEnvironment, create_recorder, open_run_environment
from tracebench.record.phase import ClientHome, PhaseRecorder
from tracebench.record.plan import RunPlan
from tracebench.record.pytest_overrides import read_pytest_configs
from tracebench.record.validators import iter_file_events, run_environment_validators
from tracebench.runtime.process import describe_failure
from tracebench.runtime.recorder import FatalRunError, RunAbortedError
from tracebench.suite.events import create_header_events
from tracebench.taps.launcher import measure_tap_overhead_ms


@synchronize_clock()
def record_run(plan: RunPlan, sink: Sink, stop: threading.Event | None = None, recording: Iterable[Event] = ()) -> Seal:
    """Write the complete chain of `plan` to `sink` and return its seal. No process or directory remains.

    A failure of the run is reported in the seal; only a `StoreError` from `sink` is raised. Any thread may call this,
    and another may set `stop` to end the run as `interrupted`. `recording` has the events of the run that a playback
    serves.
    """
    spec = plan.spec
    recorder = create_recorder(spec, sink, stop, plan.header)
    recorder.queue_events(create_header_events(plan.header, spec.task, spec.arm, spec.comparison_settings))
    recorder.queue_events(embed_recording(recording))
    seal = Seal(ending="interrupted")
    try:
        with open_run_environment(spec, recorder) as environment:
            if proxy := environment.model_proxy:
                proxy.budget.max_run_usd, proxy.budget.max_run_tokens = plan.budget_usd, plan.budget_tokens
            recorder.write_record(environment.instrumentation)
            recorder.write_record(_create_stamp(environment))
            recorder.write_record(create_boundary(spec.task, plan.store_path))
            _record_patch(environment, "install")
            pytest_configs = read_pytest_configs(spec.task, environment.work_tree.root)
            final_patch = _record_phases(environment, plan.budget_usd)
            _record_end_state(environment, final_patch, pytest_configs)
        seal = Seal()
    except Exception as error:  # An unexpected error in one run must not stop the batch.
        seal = _create_failure_seal(error)
    finally:
        recorder.phase = recorder.turn = None
        recorder.flush_queue()
        seal.detail = recorder.masker.mask_text(seal.detail)
        recorder.write_record(seal)
    if recorder.store_error:
        raise recorder.store_error
    return seal


def record_rehearsal(environment: RunEnvironment) -> None:
    """Record the phases in `environment` and a seal, for the preflight, which needs no end state."""
    recorder = environment.recorder
    recorder.write_record(environment.instrumentation)
    recorder.write_record(Stamp(sandbox="bubblewrap" if environment.launcher.sandbox else "none"))
    seal = Seal()
    try:
        _record_phases(environment, None)
    except RunAbortedError as error:
        seal = _create_failure_seal(error)
    recorder.phase = recorder.turn = None
    recorder.write_record(seal)


def _create_failure_seal(error: Exception) -> Seal:
    """Return the seal of a run that raised `error`."""
    if isinstance(error, RunAbortedError):
        seal = Seal(ending=error.reason, detail=error.detail, fatal=isinstance(error, FatalRunError))
    elif isinstance(error, TracebenchError):
        seal = Seal(ending="infrastructure", detail=str(error))
    else:
        seal = Seal(ending="infrastructure", detail=f"{type(error).__name__}: {error}")
    if isinstance(error, OSError) and error.errno:
        seal.disk_full = error.errno == errno.ENOSPC
    elif seal.ending == "infrastructure":
        # A subprocess has no errno to return: it reports ENOSPC only as the C library's message in its output.
        seal.disk_full = os.strerror(errno.ENOSPC) in seal.detail
    return seal


def _record_phases(environment: RunEnvironment, budget_usd: float | None) -> bytes:
    """Record each phase that has prompts, within `budget_usd`, and return the patch after the last one."""
    home = ClientHome(environment)
    patch = b""
    for phase in PHASES:
        if not environment.spec.task.scenario.get_prompts(phase):
            continue
        environment.recorder.raise_if_aborted()
        phase_recorder = PhaseRecorder(environment, home, phase, budget_usd)
        try:
            phase_recorder.record_phase()
        finally:
            patch = _record_patch(environment, phase)
        if phase == "setup":
            home.hide_transcripts()
        if budget_usd:
            budget_usd -= phase_recorder.cost_usd
    environment.recorder.phase = None
    has_unprimed_servers = environment.servers and not environment.spec.arm.prime_servers
    if has_unprimed_servers and (paths := environment.hook_tables.list_changed_files()):
        environment.recorder.write_record(HooksChanged(names=[f"{path.parent.name}/{path.name}" for path in paths]))
    return patch


def _record_end_state(environment: RunEnvironment, final_patch: bytes, pytest_configs: Mapping[str, bytes]) -> None:
    """Record the final files, the output of the arm's `state` command, and the validators."""
    spec = environment.spec
    environment.instrumenter.rewrites.restore_originals()
    for event in iter_file_events(environment.work_tree.root, final_patch, spec.task.scenario):
        environment.recorder(event)
    if spec.arm.state:
        environment.run_command(spec.arm.state, "state")
    environment.launcher.terminate_run_processes()
    run_environment_validators(environment, pytest_configs)
    environment.recorder.raise_if_write_failed()


def _record_patch(environment: RunEnvironment, origin: str) -> bytes:
    """Record and return the work tree's patch after `origin`, which is `install` or a phase."""
    paths = environment.spec.task.scenario.list_checked_paths()
    with environment.instrumenter.rewrites.suspend_instrumentation():
        patch = environment.work_tree.create_patch(environment.masker, rebase=origin == "install", tracked_paths=paths)
    environment.recorder.write_bytes("workspace", "patch", patch, origin, masked=environment.work_tree.masked)
    return patch


def _create_stamp(environment: RunEnvironment) -> Stamp:
    """Return the versions, settings and limits that are needed to reproduce the run."""
    spec = environment.spec
    arm = environment.context.arm
    instrumentation = environment.instrumentation
    limits = {
        key: value for key, value in msgspec.structs.asdict(spec.task.scenario.limits).items() if value is not None
    }
    for key in ("timeout_seconds", "idle_seconds"):
        limits[key] *= spec.timeout_scale
    is_enforced = {
        "max_budget_usd": "max_budget_usd" in limits and environment.driver.enforces_phase_budget(arm),
        "idle_seconds": environment.driver.streams_output,
    }
    # The unexpanded settings are digested, because placeholder values differ between runs.
    settings = read_arm_config(arm, "settings") if isinstance(arm.settings, str) else spec.arm.settings
    memory_gib = psutil.virtual_memory().total >> 30
    has_taps = instrumentation.hooks or instrumentation.servers
    return Stamp(
        tracebench_version=tracebench.__version__,
        client_version=get_client_version(spec.arm, spec.bench_path),
        model=arm.model,
        settings_digest=_compute_digest([settings, spec.arm.args]),
        addon_version=_query_addon_version(environment),
        revision=spec.repository.revision,
        dirty_digest=spec.repository.dirty_digest,
        os=platform.system(),
        architecture=platform.machine(),
        machine=_compute_digest([platform.system(), platform.machine(), os.cpu_count(), memory_gib]),
        authentication=environment.context.model_endpoint.credentials.kind,
        credential_exposure=environment.context.model_endpoint.credentials.exposure,
        permissions=arm.permissions,
        sandbox="bubblewrap" if environment.launcher.sandbox else "none",
        limits=limits,
        unenforced_limits=[key for key in limits if not is_enforced.get(key, True)],
        hooks=[hook.name for hook in instrumentation.hooks],
        servers=[server.name for server in instrumentation.servers],
        skills=instrumentation.skills,
        plugins=instrumentation.plugins,
        tap_overhead_ms=measure_tap_overhead_ms(environment.directory, environment.launcher.sandbox)
        if has_taps
        else {},
    )


def _query_addon_version(environment: RunEnvironment) -> str | None:
    """Return the output of the arm's `version` command, or None if it has none or the command fails."""
    command = environment.spec.arm.version
    if not command:
        return None
    process = environment.run_command(command, "version")
    if describe_failure(process):
        return None
    return " ".join(process.get_text("stdout").split())[:200] or None


def _compute_digest(value: object) -> str:
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
