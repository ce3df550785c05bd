"""Finds an arm's client on this machine: its executable, its version and the user's credentials."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from tracebench.drivers.base import load_driver
from tracebench.drivers.config import read_arm_config
from tracebench.errors import ConfigError
from tracebench.log.records import Start
from tracebench.record.secrets import select_expandable_variables
from tracebench.runtime.credentials import Credentials, run_credential_command
from tracebench.runtime.environ import create_base_environ
from tracebench.runtime.process import ProcessLauncher, describe_failure
from tracebench.runtime.recorder import EventRecorder
from tracebench.runtime.tempdir import open_temp_directory
from tracebench.suite.bench import Arm
from tracebench.suite.placeholders import expand_placeholders

_TIMEOUT_SECONDS = 60


def find_client_executable(arm: Arm, bench_path: str = "") -> str:
    """Return the absolute path of the client of the unexpanded `arm`."""
    return load_driver(arm.client).find_executable(_expand_arm(arm, bench_path))


def get_client_version(arm: Arm, bench_path: str = "") -> str | None:
    """Return the version of the client of the unexpanded `arm`, or None if the client cannot report one."""
    version_args = load_driver(arm.client).version_args
    if version_args is None:
        return None
    executable = find_client_executable(arm, bench_path)
    stat_result = os.stat(executable)
    return _query_version((executable, *version_args), (stat_result.st_ino, stat_result.st_mtime_ns))


def load_arm_credentials(arm: Arm, bench_path: str = "") -> Credentials:
    """Like `load_credentials`, for an unexpanded `arm`."""
    return load_credentials(inline_settings(_expand_arm(arm, bench_path), {"bench": str(Path(bench_path).parent)}))


def inline_settings(expanded_arm: Arm, placeholders: Mapping[str, str]) -> Arm:
    """Return `expanded_arm` with the content of its `settings` file, whose `${VAR}` may be a key or a gateway."""
    if not isinstance(expanded_arm.settings, str):
        return expanded_arm
    variables = select_expandable_variables(expanded_arm, os.environ)
    settings = expand_placeholders(read_arm_config(expanded_arm, "settings"), placeholders, variables)
    return replace(expanded_arm, settings=settings)


def load_credentials(expanded_arm: Arm) -> Credentials:
    """Return the user's credentials for the client of `expanded_arm`, running their helper command if they have one."""
    driver = load_driver(expanded_arm.client)
    credentials = driver.find_credentials(expanded_arm, {**os.environ, **expanded_arm.env})
    if credentials is None:
        raise ConfigError("client", f"{driver.name} has no credentials. {driver.login_hint}".strip())
    if credentials.helper:
        credentials.env[credentials.helper_variable] = run_credential_command(credentials.helper)
    return credentials


def _expand_arm(arm: Arm, bench_path: str) -> Arm:
    return expand_placeholders(arm, {"bench": str(Path(bench_path).parent)}, os.environ)


@cache
def _query_version(argv: tuple[str, ...], file_identity: object) -> str | None:
    """Run `argv` and parse its version. `file_identity` is in the cache key because clients update themselves."""
    with open_temp_directory() as directory, ProcessLauncher(directory, EventRecorder()) as launcher:
        env = create_base_environ(directory)
        process = launcher.run_command(Start(role="version"), argv, directory, env, timeout_seconds=_TIMEOUT_SECONDS)
    if failure := describe_failure(process):
        raise ConfigError("executable", f"`{' '.join(argv)}` {failure}")
    tokens = process.get_text("stdout").split()
    for token in tokens:
        if token.lstrip("v")[:1].isdigit():
            return token
    return " ".join(tokens)[:80] or None
