"""Codex's authentication: the provider and the login that Codex itself would use. A refresh token is never used."""

import time
import tomllib
from argparse import ArgumentError, ArgumentParser, Namespace
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from tracebench.clients.codex.config import read_toml_config
from tracebench.drivers.cloud_logins import (
    MIN_TOKEN_LIFETIME_SECONDS,
    find_aws_keys,
    find_aws_region,
    get_home,
    select_variables,
)
from tracebench.drivers.config import (
    Table,
    merge_configs,
    read_arm_config,
    read_config_or_empty,
    require_table,
)
from tracebench.errors import ConfigError, TracebenchError
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm

KEY_VARIABLE = "CODEX_API_KEY"
TOKEN_VARIABLE = "CODEX_ACCESS_TOKEN"
OPENAI_HOSTS = ("api.openai.com", "chatgpt.com", "auth.openai.com")

_GATEWAY_VARIABLE = "OPENAI_BASE_URL"
_LOCAL_URL_VARIABLE = "CODEX_OSS_BASE_URL"
_LOCAL_PORTS = {"ollama": 11434, "lmstudio": 1234}
_PROVIDER_KEYS = ("model_provider", "model_providers", "openai_base_url", "cli_auth_credentials_store")
_ACCOUNT_CLAIM = "https://api.openai.com/auth"


def find_credentials(arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
    """Return the credentials of the provider that the settings of `arm`, else the user's config.toml, select."""
    codex_home = Path(environ.get("CODEX_HOME") or get_home(environ) / ".codex")
    user_config: Table = {}
    with suppress(TracebenchError):
        user_config = read_toml_config(codex_home / "config.toml")
    user_config = {key: user_config[key] for key in _PROVIDER_KEYS if key in user_config}
    config = merge_configs(user_config, _read_arm_settings(arm))
    name, provider = _select_provider(config)
    if name in _LOCAL_PORTS:
        url = f"http://localhost:{environ.get('CODEX_OSS_PORT') or _LOCAL_PORTS[name]}/v1"
        url = environ.get(_LOCAL_URL_VARIABLE) or url
        credentials = Credentials(kind=name, settings={_LOCAL_URL_VARIABLE: url}, hosts=[url])
    elif name.startswith("amazon-bedrock"):
        credentials = _find_bedrock_login(provider, environ)
        provider = {"aws": {key: value for key, value in provider.get("aws", {}).items() if key != "profile"}}
    elif name != "openai" and not provider.get("requires_openai_auth"):
        credentials = _find_provider_login(name, provider, environ)
    elif login := _find_openai_login(codex_home, config, environ):
        credentials = login
        credentials.hosts += _list_gateways(config, provider)
    else:
        return None
    credentials.add_header_secrets(require_table(provider.get("http_headers", {}), "http_headers"))
    if name != "openai":
        credentials.config |= {"model_provider": name, "model_providers": {name: provider} if provider else {}}
    elif "openai_base_url" in config:
        credentials.config["openai_base_url"] = config["openai_base_url"]
    return credentials


def create_rehearsal_credentials(arm: Arm, key: str) -> Credentials:
    """Return credentials with `key` for the custom provider or gateway of `arm` itself, else for OpenAI."""
    settings = _read_arm_settings(arm)
    name, provider = _select_provider(settings)
    credentials = Credentials(kind="rehearsal", env={KEY_VARIABLE: key}, hosts=list(OPENAI_HOSTS))
    credentials.hosts += _list_gateways(settings, provider)
    # The selection is explicit, so that an installer cannot send a rehearsal to a real model.
    credentials.config = {"model_provider": name if "base_url" in provider else "openai"}
    if "env_key" in provider:
        credentials.env[provider["env_key"]] = key
    return credentials


def build_provider_config(base_url: str) -> Table:
    """Return the settings that send every request to `base_url`, over HTTP."""
    provider = {"name": "tracebench", "base_url": base_url, "env_key": KEY_VARIABLE, "wire_api": "responses"}
    return {"model_provider": "tracebench", "model_providers": {"tracebench": provider}}


def parse_arm_args(arm: Arm) -> Namespace:
    """Return those options in the `args` of `arm` that can select a provider."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--oss", action="store_true")
    parser.add_argument("--local-provider")
    parser.add_argument("-p", "--profile")
    try:
        return parser.parse_known_args(arm.args)[0]
    except ArgumentError as error:
        raise ConfigError("args", str(error)) from None


def _read_arm_settings(arm: Arm) -> Table:
    """Return the `settings` of `arm` with the overrides in its `args`: `-c KEY=VALUE`, `--oss` and its provider."""
    options = parse_arm_args(arm)
    settings = read_arm_config(arm, "settings")
    for override in options.config:
        path, _, text = override.partition("=")
        value = text.strip()
        with suppress(ValueError):  # Codex reads a value that is not TOML as a string.
            value = tomllib.loads(f"value = {text}")["value"]
        *parents, key = path.strip().split(".")
        table: Table = {key: value}
        for parent in reversed(parents):
            table = {parent: table}
        settings = merge_configs(settings, table)
    if options.oss and (name := options.local_provider or settings.get("oss_provider")):
        return settings | {"model_provider": name}
    return settings


def _list_gateways(config: Table, provider: Table) -> list[str]:
    urls = provider.get("base_url") or config.get("openai_base_url"), config.get("chatgpt_base_url")
    return list(filter(None, urls))


def _select_provider(config: Table) -> tuple[str, Table]:
    name = str(config.get("model_provider", "openai"))
    providers = require_table(config.get("model_providers", {}), "model_providers")
    return name, require_table(providers.get(name, {}), f"model_providers.{name}")


def _find_provider_login(name: str, provider: Table, environ: Mapping[str, str]) -> Credentials:
    if not provider:
        raise ConfigError("settings", f'model_provider is "{name}", which model_providers does not define.')
    key_names = [provider["env_key"]] if "env_key" in provider else []
    if key_names and not environ.get(key_names[0]):
        raise ConfigError("settings", f"the model provider's env_key is {key_names[0]}, which is not set.")
    header_variables = provider.get("env_http_headers", {})
    return Credentials(
        kind="provider",
        env=select_variables(environ, *key_names, *header_variables.values()),
        secrets=list(filter(None, [provider.get("experimental_bearer_token")])),
        hosts=[provider.get("base_url", OPENAI_HOSTS[0])],
        header_names=list(header_variables),
    )


def _find_bedrock_login(provider: Table, environ: Mapping[str, str]) -> Credentials:
    credentials = Credentials(kind="bedrock", hosts=["bedrock-mantle.*.api.aws", "bedrock-runtime.*.amazonaws.com"])
    if profile := provider.get("aws", {}).get("profile"):
        environ = {**environ, "AWS_PROFILE": profile}
    credentials.settings = find_aws_region(environ)
    credentials.env = select_variables(environ, "AWS_BEARER_TOKEN_BEDROCK")
    if not credentials.env:
        credentials.env = find_aws_keys(environ)
        credentials.signing_secrets = list(credentials.env.values())
    return credentials


def _find_openai_login(codex_home: Path, config: Table, environ: Mapping[str, str]) -> Credentials | None:
    """Return the first login in Codex's order. OPENAI_API_KEY, which Codex itself ignores, is the last resort."""
    stored = read_config_or_empty(codex_home / "auth.json")
    # A ChatGPT sign-in also stores an API key, which Codex does not use and another account pays for.
    is_chatgpt = stored.get("auth_mode", "apikey" if stored.get("OPENAI_API_KEY") else "chatgpt") != "apikey"
    stored_key = None if is_chatgpt else stored.get("OPENAI_API_KEY")
    key = environ.get(KEY_VARIABLE)
    gateway = environ.get(_GATEWAY_VARIABLE)
    if gateway and (gateway_key := key or environ.get("OPENAI_API_KEY") or stored_key):
        config = build_provider_config(gateway)
        return Credentials(kind="gateway", env={KEY_VARIABLE: gateway_key}, hosts=[gateway], config=config)
    if not key:
        if token := environ.get(TOKEN_VARIABLE):
            # Any other kind of token contains a key, with which Codex signs its requests.
            signing_secrets = [] if token.startswith("at-") else [token]
            env = {TOKEN_VARIABLE: token}
            return Credentials(kind="access-token", env=env, hosts=list(OPENAI_HOSTS), signing_secrets=signing_secrets)
        if is_chatgpt and stored.get("tokens"):
            return _create_chatgpt_login(stored["tokens"])
        if not stored and config.get("cli_auth_credentials_store") in ("keyring", "auto"):
            raise ConfigError("client", f"Codex keeps its login in the keyring, which is not read. Set {KEY_VARIABLE}.")
    if key := key or stored_key or environ.get("OPENAI_API_KEY"):
        settings = select_variables(environ, "OPENAI_ORGANIZATION", "OPENAI_PROJECT")
        return Credentials(kind="api-key", env={KEY_VARIABLE: key}, settings=settings, hosts=list(OPENAI_HOSTS))
    return None


def _create_chatgpt_login(tokens: Table) -> Credentials:
    """Return credentials whose auth.json has the current access token, the account and its plan, and nothing else."""
    access_token = tokens.get("access_token")
    claims = _decode_claims(tokens.get("id_token")).get(_ACCOUNT_CLAIM, {})
    account_id = tokens.get("account_id") or claims.get("chatgpt_account_id")
    expiry_time = _decode_claims(access_token).get("exp", float("inf"))
    if not access_token or not account_id or expiry_time < time.time() + MIN_TOKEN_LIFETIME_SECONDS:
        raise ConfigError(
            "client",
            "the ChatGPT sign-in of Codex has no current access token, and tracebench never refreshes it. "
            f"Run `codex login`, or set {KEY_VARIABLE}.",
        )
    account = {"chatgpt_account_id": account_id}
    account |= {name: value for name, value in claims.items() if name.startswith("chatgpt_")}
    id_token = ".".join(map(_encode_token_part, ({"alg": "none"}, {_ACCOUNT_CLAIM: account}, "unsigned")))
    login = {
        "auth_mode": "chatgpt",
        "tokens": {"id_token": id_token, "access_token": access_token, "refresh_token": "", "account_id": account_id},
        "last_refresh": datetime.now(UTC),
    }
    files = {".codex/auth.json": msgspec.json.encode(login).decode()}
    return Credentials(kind="chatgpt", secrets=[access_token], files=files, hosts=list(OPENAI_HOSTS))


def _decode_claims(token: object) -> Table:
    """Return the claims of the JSON Web Token `token`, or an empty table if it is not one."""
    with suppress(ValueError, IndexError):
        return msgspec.json.decode(urlsafe_b64decode(str(token).split(".")[1] + "=="), type=dict)
    return {}


def _encode_token_part(value: object) -> str:
    return urlsafe_b64encode(msgspec.json.encode(value)).decode().rstrip("=")
