"""Chooses the model endpoint of a run from its tier, and starts the proxy and the server behind it."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tracebench.drivers.base import Driver, load_driver
from tracebench.drivers.config import read_arm_config
from tracebench.errors import ConfigError, TracebenchError
from tracebench.log.records import CallerRole, ModelRecording
from tracebench.model_server.budget import RunBudget
from tracebench.model_server.certificates import CertificateAuthority
from tracebench.model_server.hosts import PROVIDER_HOSTS, Origin
from tracebench.model_server.playback import PlaybackModel
from tracebench.model_server.proxy import ModelProxy
from tracebench.model_server.scripted import ScriptedModel
from tracebench.model_server.upstream import Network
from tracebench.model_server.vault import CredentialVault
from tracebench.parsers.phase import get_parser
from tracebench.record.client import inline_settings, load_credentials
from tracebench.record.isolation import is_listening
from tracebench.record.plan import RunSpec
from tracebench.runtime.credentials import Credentials, ModelEndpoint
from tracebench.runtime.environ import create_proxy_environ, select_environment_variables
from tracebench.runtime.process import ProcessLauncher
from tracebench.runtime.sandbox import Sandbox
from tracebench.suite.bench import Arm
from tracebench.suite.placeholders import expand_placeholders

REHEARSAL_KEY = "made-up-key-for-the-scripted-model"

_BASE_URL_VARIABLE = re.compile(r"(ANTHROPIC|OPENAI|GOOGLE_GEMINI|GOOGLE_VERTEX)_(\w+_)?(BASE_URL|API_BASE)")


class ModelAccess(NamedTuple):
    endpoint: ModelEndpoint
    server: ScriptedModel | None
    proxy: ModelProxy | None


@contextmanager
def open_model_endpoint(
    spec: RunSpec, expanded_arm: Arm, launcher: ProcessLauncher, placeholders: Mapping[str, str], directory: Path
) -> Iterator[ModelAccess]:
    """Yield the endpoint for `spec.tier` and its local servers. The credentials are added to the run's masker.

    Files that the run needs are written to `directory`, a subdirectory of the run's.
    """
    driver = load_driver(expanded_arm.client)
    expanded_arm = inline_settings(expanded_arm, placeholders)
    recorder = launcher.recorder
    sandbox = launcher.sandbox if expanded_arm.network != "host" else None
    with ExitStack() as resources:
        server = playback = None
        if spec.tier not in ("rehearsal", "playback"):
            credentials = load_credentials(expanded_arm)
        elif driver.can_rehearse:
            credentials = driver.create_rehearsal_credentials(expanded_arm, REHEARSAL_KEY)
            server = _start_scripted_model(spec, expanded_arm, launcher, placeholders, directory, resources)
            playback = _start_playback_model(spec, driver, launcher, placeholders["workspace"], resources)
        else:
            raise ConfigError("client", f"{driver.name} cannot rehearse: its model URL is not configurable.")
        recorder.masker.add_credentials(credentials)
        upstream_hosts = _list_upstream_hosts(driver, expanded_arm, credentials)
        origins = _list_model_origins(driver, expanded_arm, [*credentials.hosts, *upstream_hosts])
        if not driver.records_model(expanded_arm):
            if server:
                credentials = Credentials(kind="rehearsal", secrets=[REHEARSAL_KEY])
                endpoint = ModelEndpoint(credentials=credentials, base_url=server.url, api_key=REHEARSAL_KEY)
                origins = [Origin.from_url(server.url)]
            else:
                endpoint = ModelEndpoint(credentials=replace(credentials, hosts=[]))
            if sandbox:
                proxy = resources.enter_context(_create_tunnel(spec, launcher, sandbox, expanded_arm, origins))
                endpoint = replace(endpoint, proxy_environ=create_proxy_environ(proxy.url))
            yield ModelAccess(endpoint, server, None)
            return
        user_environ = _merge_user_environ(expanded_arm)
        authority = CertificateAuthority(user_environ)
        vault = CredentialVault(credentials, upstream_hosts)
        proxy = ModelProxy(
            directory.parent,
            recorder,
            origins,
            authority=authority,
            network=Network(user_environ),
            vault=vault,
            budget=RunBudget(
                expanded_arm.prices,
                spec.task.scenario.limits.max_budget_usd,
                requires_prices=not driver.enforces_budget,
            ),
            upstream_url=upstream.url if (upstream := server or playback) else None,
            sandbox=sandbox,
            allowed_origins=[] if sandbox and expanded_arm.network == "model" else None,
            offline_roles=_list_offline_roles(spec, driver, credentials),
        )
        resources.enter_context(proxy)
        recorder.flush_queue()
        recorder.write_record(ModelRecording(hosts=[origin.address for origin in origins]), "model")
        endpoint = ModelEndpoint(
            credentials=vault.run_credentials,
            proxy_environ=create_proxy_environ(proxy.url) | authority.write_bundles(directory),
            replacements=vault.replacements | {old.url: new.url for old, new in proxy.listener_origins.items()},
        )
        yield ModelAccess(endpoint, server, proxy)


def _list_offline_roles(spec: RunSpec, driver: Driver, credentials: Credentials) -> list[CallerRole]:
    """Return the callers that act for the agent, if the scenario of `spec` is `offline`."""
    if not spec.task.scenario.offline:
        return []
    # Under safe permissions a client has no web tools, and may download a plugin. One that signs needs a token service.
    has_web_tools = spec.arm.permissions == "bypass" or not driver.restricts_commands
    return ["tool", "unknown", "client"] if has_web_tools and not credentials.signing_secrets else ["tool", "unknown"]


def _create_tunnel(
    spec: RunSpec, launcher: ProcessLauncher, sandbox: Sandbox, arm: Arm, model_origins: list[Origin]
) -> ModelProxy:
    """Return a proxy that records nothing, as the only route out of `sandbox`, and forward each loopback model."""
    for origin in model_origins:
        if origin.is_loopback and is_listening(origin.port):
            sandbox.forward_port(origin.port)
    return ModelProxy(
        sandbox.run_directory,
        launcher.recorder,
        [],
        authority=CertificateAuthority({}),
        network=Network(_merge_user_environ(arm)),
        vault=CredentialVault(Credentials(kind="none")),
        budget=RunBudget({}),
        sandbox=sandbox,
        allowed_origins=model_origins if arm.network == "model" else None,
        offline_roles=["tool", "unknown"] if spec.task.scenario.offline else [],
    )


def _merge_user_environ(arm: Arm) -> dict[str, str]:
    """Return the user's environment with the `env` of `arm`, whose HTTPS_PROXY also overrides https_proxy."""
    arm_names = {name.upper() for name in arm.env}
    return {name: value for name, value in os.environ.items() if name.upper() not in arm_names} | arm.env


def _list_upstream_hosts(driver: Driver, arm: Arm, credentials: Credentials) -> list[str]:
    """Return where the client would send its requests without a loopback gateway, which may be the add-on's proxy."""
    if not any(origin.is_loopback for origin in _parse_origins("client", credentials.hosts)):
        return []
    hosts = []
    if credentials.kind != "rehearsal":
        with suppress(TracebenchError):
            if login := driver.find_credentials(Arm(client=arm.client, model=arm.model), os.environ):
                hosts = [host for host in login.hosts if host not in credentials.hosts]
    return hosts or list(driver.model_hosts)


def _list_model_origins(driver: Driver, arm: Arm, login_hosts: list[str]) -> list[Origin]:
    """Return the origins whose traffic is recorded: the providers', the gateways of `arm`, and its `model_hosts`."""
    mcp_config = expand_placeholders(read_arm_config(arm, "mcp"), {}, os.environ)
    base_urls = _iter_base_urls([select_environment_variables(*arm.pass_env) | arm.env, arm.settings, mcp_config])
    origins = [
        *_parse_origins("client", (*driver.model_hosts, *login_hosts, *PROVIDER_HOSTS)),
        *_parse_origins("env", base_urls),
        *_parse_origins("model_hosts", arm.model_hosts),
    ]
    return list(dict.fromkeys(origins))


def _iter_base_urls(config: object) -> Iterator[str]:
    """Yield the value of each base URL variable at any depth of `config`, such as in the `env` of an MCP server."""
    if isinstance(config, list):
        for item in config:
            yield from _iter_base_urls(item)
    elif isinstance(config, dict):
        for name, value in config.items():
            # The client or the shell expands a remaining reference.
            if isinstance(value, str) and value and "$" not in value and _BASE_URL_VARIABLE.fullmatch(name):
                yield value
            yield from _iter_base_urls(value)


def _parse_origins(key: str, urls: Iterable[str]) -> Iterator[Origin]:
    for url in urls:
        try:
            yield Origin.from_url(url)
        except ValueError as error:
            raise ConfigError(key, f'the model URL "{url}" is invalid: {error}') from None


def _start_playback_model(
    spec: RunSpec, driver: Driver, launcher: ProcessLauncher, workspace: str, resources: ExitStack
) -> PlaybackModel | None:
    """Start and return the model of a playback, or return None in another tier."""
    if spec.tier != "playback":
        return None
    if driver.dialect is None or not driver.records_model(spec.arm):
        raise ConfigError("record_model", "a playback needs the model proxy.")
    workspace = launcher.translate_paths(workspace)
    server = PlaybackModel(get_parser(driver.name), driver.dialect, launcher.recorder, workspace)
    launcher.recorder.observers.append(server.on_event)
    return resources.enter_context(server)


def _start_scripted_model(
    spec: RunSpec,
    arm: Arm,
    launcher: ProcessLauncher,
    placeholders: Mapping[str, str],
    directory: Path,
    resources: ExitStack,
) -> ScriptedModel | None:
    """Start and return the scripted model, or return None in a playback or if the client has its own model."""
    dialect = load_driver(arm.client).dialect
    if dialect is None or spec.tier != "rehearsal":
        return None
    if spec.task.solution is not None and b"{solution}" in msgspec.json.encode(spec.script):
        solution_path = directory / "solution.patch"
        solution_path.write_bytes(spec.task.solution)
        placeholders = {**placeholders, "solution": str(solution_path)}
    server = ScriptedModel(
        dialect,
        launcher.recorder.write_event,
        script=spec.script,
        scenario_id=spec.task.scenario.id,
        mcp_calls=arm.rehearse,
        turn_counts={phase: len(spec.task.scenario.get_prompts(phase)) for phase in ("setup", "continuation")},
        placeholders={name: launcher.translate_paths(value) for name, value in placeholders.items()},
    )
    launcher.recorder.observers.append(server.on_event)
    return resources.enter_context(server)
