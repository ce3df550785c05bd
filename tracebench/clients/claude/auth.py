"""Claude Code's authentication. The stored login is never read: using a copied refresh token can sign the user out."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from tracebench.drivers.cloud_logins import (
    VERTEX_HOSTS,
    add_service_account,
    fetch_google_token,
    find_aws_keys,
    find_aws_region,
    get_home,
    select_variables,
)
from tracebench.drivers.config import Table, read_arm_config, read_config_or_empty
from tracebench.drivers.context import RunContext
from tracebench.errors import ConfigError
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm

API_HOST = "api.anthropic.com"


class _Cloud(NamedTuple):
    kind: str
    key_names: tuple[str, ...]
    """The variables that hold a key or bearer token."""
    setting_names: tuple[str, ...]
    base_url_name: str
    hosts: tuple[str, ...]
    login: Literal["aws", "google", ""] = ""
    """The cloud login that the client uses without a key."""


# By NAME in CLAUDE_CODE_USE_NAME. This table and the next are in the client's order of precedence.
_CLOUDS = {
    "BEDROCK": _Cloud(
        "bedrock", ("AWS_BEARER_TOKEN_BEDROCK",),
        ("ANTHROPIC_BEDROCK_REGION_PREFIX", "ANTHROPIC_BEDROCK_SERVICE_TIER", "CLAUDE_CODE_USE_MANTLE"),
        "ANTHROPIC_BEDROCK_BASE_URL",
        ("bedrock-runtime.*.amazonaws.com", "bedrock.*.amazonaws.com", "bedrock-mantle.*.api.aws"), "aws",
    ),
    "MANTLE": _Cloud(
        "mantle", ("AWS_BEARER_TOKEN_BEDROCK",), (), "ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
        ("bedrock-mantle.*.api.aws",), "aws",
    ),
    "VERTEX": _Cloud(
        "vertex", (), ("ANTHROPIC_VERTEX_PROJECT_ID", "CLOUD_ML_REGION", "GOOGLE_CLOUD_PROJECT"),
        "ANTHROPIC_VERTEX_BASE_URL", VERTEX_HOSTS, "google",
    ),
    "FOUNDRY": _Cloud(
        "foundry", ("ANTHROPIC_FOUNDRY_API_KEY", "ANTHROPIC_FOUNDRY_AUTH_TOKEN"), ("ANTHROPIC_FOUNDRY_RESOURCE",),
        "ANTHROPIC_FOUNDRY_BASE_URL", (),
    ),
    "ANTHROPIC_AWS": _Cloud(
        "anthropic-aws", ("ANTHROPIC_AWS_API_KEY",), ("ANTHROPIC_AWS_WORKSPACE_ID",), "ANTHROPIC_AWS_BASE_URL",
        ("aws-external-anthropic.*.api.aws",), "aws",
    ),
}  # fmt: skip
_UNSUPPORTED_FLAGS = ("CLAUDE_CODE_USE_ANTHROPIC_GOOGLE_CLOUD", "CLAUDE_CODE_USE_GATEWAY")
# A cloud or a gateway has its own names and regions for the models, without which the client selects others.
_MODEL_PIN = re.compile(r"ANTHROPIC_DEFAULT_\w+_MODEL\w*|ANTHROPIC_SMALL_FAST_MODEL\w*|VERTEX_REGION_\w+")
_KIND_BY_KEY_VARIABLE = {
    "ANTHROPIC_AUTH_TOKEN": "auth-token",
    "ANTHROPIC_API_KEY": "api-key",
    "CLAUDE_CODE_OAUTH_TOKEN": "subscription",
}
_HEADERS_VARIABLE = "ANTHROPIC_CUSTOM_HEADERS"
_AUTH_VARIABLES = (
    *_KIND_BY_KEY_VARIABLE,
    *(f"CLAUDE_CODE_USE_{name}" for name in _CLOUDS),
    *_UNSUPPORTED_FLAGS,
    _HEADERS_VARIABLE,
)


def find_credentials(arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
    """Return the credentials from `environ`, the user's settings and `arm`, in rising precedence."""
    directory = Path(environ.get("CLAUDE_CONFIG_DIR") or get_home(environ) / ".claude")
    user_settings = read_config_or_empty(directory / "settings.json")
    arm_settings = read_arm_config(arm, "settings")
    variables = {**environ, **user_settings.get("env", {}), **arm.env, **arm_settings.get("env", {})}

    for flag in _UNSUPPORTED_FLAGS:
        if _is_enabled(variables, flag):
            raise ConfigError("client", f"{flag} is set, and a run cannot use that login. Unset it to use another.")
    model_pins = select_variables(variables, *filter(_MODEL_PIN.fullmatch, variables))
    for name, cloud in _CLOUDS.items():
        if _is_enabled(variables, f"CLAUDE_CODE_USE_{name}"):
            credentials = _find_cloud_login(name, cloud, {key: str(value) for key, value in variables.items()})
            credentials.settings |= model_pins
            return credentials
    secrets = select_variables(variables, *_KIND_BY_KEY_VARIABLE, _HEADERS_VARIABLE)
    kind = next((kind for name, kind in _KIND_BY_KEY_VARIABLE.items() if name in secrets), "")
    helper = arm_settings.get("apiKeyHelper")
    if not helper and not kind:
        helper = user_settings.get("apiKeyHelper")
    if helper:
        kind = "key-helper"
    if not kind:
        return None
    gateway = select_variables(variables, "ANTHROPIC_BASE_URL")
    credentials = Credentials(
        kind=f"{kind} via gateway" if gateway else kind,
        env=secrets,
        settings=gateway | model_pins | select_variables(variables, "CLAUDE_CODE_SUBSCRIPTION_TYPE"),
        hosts=list(gateway.values()) or [API_HOST],
    )
    if helper:
        credentials.helper = helper
        credentials.helper_variable = "ANTHROPIC_API_KEY"
    return credentials


def _find_cloud_login(name: str, cloud: _Cloud, variables: Mapping[str, str]) -> Credentials:
    """Return the credentials for CLAUDE_CODE_USE_`name`, or raise a `ConfigError` that names what is missing."""
    skip_flag = f"CLAUDE_CODE_SKIP_{name}_AUTH"
    keys = select_variables(variables, *cloud.key_names)
    credentials = Credentials(
        kind=cloud.kind,
        env=keys | select_variables(variables, _HEADERS_VARIABLE),
        settings=select_variables(
            variables, f"CLAUDE_CODE_USE_{name}", skip_flag, cloud.base_url_name, *cloud.setting_names
        ),
        hosts=[*cloud.hosts, *select_variables(variables, cloud.base_url_name).values()],
    )
    if resource := credentials.settings.get("ANTHROPIC_FOUNDRY_RESOURCE"):
        credentials.hosts.append(f"{resource}.services.ai.azure.com")
    if cloud.login == "aws":
        credentials.settings |= find_aws_region(variables)
    if _is_enabled(variables, skip_flag):  # A gateway authenticates, perhaps with this token.
        credentials.env |= select_variables(variables, "ANTHROPIC_AUTH_TOKEN")
    elif keys:
        pass
    elif cloud.login == "aws":
        aws_keys = find_aws_keys(variables)
        credentials.env |= aws_keys
        credentials.signing_secrets = list(aws_keys.values())
    elif cloud.login != "google":
        raise ConfigError("client", f"CLAUDE_CODE_USE_{name} is set, but not {' or '.join(cloud.key_names)}.")
    elif not add_service_account(credentials, variables):
        headers = credentials.env.get(_HEADERS_VARIABLE), f"Authorization: Bearer {fetch_google_token(variables)}"
        credentials.env[_HEADERS_VARIABLE] = "\n".join(filter(None, headers))
        credentials.settings[skip_flag] = "1"
    return credentials


def _is_enabled(variables: Mapping[str, object], flag: str) -> bool:
    return str(variables.get(flag, "")).lower() in ("1", "true", "yes", "on")


def add_arm_gateway(credentials: Credentials, arm: Arm) -> Credentials:
    """Return `credentials` with the gateway that `arm` itself sets, if any: it may be a part of the add-on."""
    variables = arm.env | read_arm_config(arm, "settings").get("env", {})
    if url := variables.get("ANTHROPIC_BASE_URL"):
        return replace(credentials, settings={"ANTHROPIC_BASE_URL": url}, hosts=[*credentials.hosts, url])
    return credentials


def set_auth_variables(context: RunContext) -> None:
    """Update `context.env` to authenticate with the scripted model, or with the key from a credential helper."""
    endpoint = context.model_endpoint
    if endpoint.is_rehearsal:
        for name in set(_AUTH_VARIABLES) - endpoint.credentials.env.keys():
            context.env.pop(name, None)
    if endpoint.base_url:
        context.env.update(ANTHROPIC_BASE_URL=endpoint.base_url, ANTHROPIC_API_KEY=endpoint.api_key)
    elif endpoint.credentials.helper:
        # The client sends a helper's key in both headers, and a gateway may depend on either.
        context.env["ANTHROPIC_AUTH_TOKEN"] = context.env["ANTHROPIC_API_KEY"]


def build_endpoint_settings(context: RunContext) -> Table:
    """Return the settings that bind a run to the proxy, and a rehearsal to the scripted model.

    Settings override the environment, so without these a repository or an installer could redirect the requests.
    """
    endpoint = context.model_endpoint
    if not endpoint.is_rehearsal:
        return {"env": endpoint.proxy_environ} if endpoint.proxy_environ else {}
    env = {name: context.env.get(name, "") for name in (*_AUTH_VARIABLES, "NO_PROXY", "no_proxy")}
    # Hooks inherit this variable, and an SDK fails on an empty one.
    env["ANTHROPIC_BASE_URL"] = context.env.get("ANTHROPIC_BASE_URL") or f"https://{API_HOST}"
    return {"apiKeyHelper": "", "env": env | endpoint.proxy_environ}
