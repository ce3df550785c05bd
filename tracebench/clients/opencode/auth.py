"""OpenCode's authentication: the provider of the arm's model, with the URL and the key that OpenCode would use."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

lazy import json5

from tracebench.drivers.cloud_logins import get_home, select_variables
from tracebench.drivers.config import Table, merge_configs, read_arm_config, read_config, require_table
from tracebench.errors import ConfigError, TracebenchError
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm
from tracebench.suite.placeholders import map_strings

CONFIG_NAMES = ("opencode.json", "opencode.jsonc")
# The key variable, host and API path of each provider that needs no `settings`.
PROVIDERS = {
    "anthropic": ("ANTHROPIC_API_KEY", "api.anthropic.com", "/v1"),
    "openai": ("OPENAI_API_KEY", "api.openai.com", "/v1"),
    "google": ("GOOGLE_GENERATIVE_AI_API_KEY", "generativelanguage.googleapis.com", "/v1beta"),
    "openrouter": ("OPENROUTER_API_KEY", "openrouter.ai", "/api/v1"),
    "deepseek": ("DEEPSEEK_API_KEY", "api.deepseek.com", "/v1"),
    "groq": ("GROQ_API_KEY", "api.groq.com", "/v1"),
    "mistral": ("MISTRAL_API_KEY", "api.mistral.ai", "/v1"),
    "xai": ("XAI_API_KEY", "api.x.ai", "/v1"),
}

_DEFAULT_PROVIDER = "anthropic"
_KEY_VARIABLE = "OPENCODE_PROVIDER_API_KEY"
_GATEWAY_VARIABLES = {"anthropic": "ANTHROPIC_BASE_URL", "openai": "OPENAI_BASE_URL"}
_REFERENCE = re.compile(r"\{(env|file):([^}]+)\}")


def find_credentials(arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
    """Return the credentials of the provider of `arm`, as its settings and the user's opencode.json define it."""
    name = get_provider_name(arm)
    directory = Path(environ.get("XDG_CONFIG_HOME") or get_home(environ) / ".config", "opencode")
    provider: Table = {}
    for path in filter(Path.is_file, (directory / file_name for file_name in CONFIG_NAMES)):
        provider = merge_configs(provider, _select_provider(decode_config(path, path.read_bytes()), name))
    provider = merge_configs(provider, _select_provider(read_arm_config(arm, "settings"), name))
    provider = _resolve_references(provider, environ, directory)
    options = require_table(provider.get("options", {}), f"provider.{name}.options")

    variable, host, _ = PROVIDERS.get(name, ("", "", ""))
    data_directory = environ.get("XDG_DATA_HOME") or get_home(environ) / ".local/share"
    login = read_config(Path(data_directory, "opencode/auth.json")).get(name)
    variables = select_variables(environ, *provider.get("env", [variable]))
    # OpenCode prefers a stored login to the environment. A subscription's has no `key`.
    key = options.get("apiKey") or (login.get("key") if isinstance(login, dict) else next(iter(variables.values()), ""))
    if variable and not key:
        return None
    gateway = {} if options.get("baseURL") else select_variables(environ, _GATEWAY_VARIABLES.get(name, ""))
    host = options.get("baseURL") or next(iter(gateway.values()), provider.get("api") or host)
    credentials = Credentials(kind="api-key" if variable else "provider", settings=gateway)
    credentials.hosts = [host] if host else list(arm.model_hosts)
    credentials.add_header_secrets(require_table(options.get("headers", {}), f"provider.{name}.options.headers"))
    if (key or credentials.secrets) and not credentials.hosts and arm.record_model:
        message = f'the host of provider "{name}" is unknown, so its key cannot be kept out of the run. List it here.'
        raise ConfigError("model_hosts", message)
    if key:
        variable = variable or _KEY_VARIABLE
        credentials.env = {variable: key}
        provider = merge_configs(provider, {"options": {"apiKey": f"{{env:{variable}}}"}})
    credentials.config = {"provider": {name: provider}} if provider else {}
    return credentials


def list_base_urls(arm: Arm) -> list[str]:
    """Return the `baseURL` that the settings of `arm` give its provider, in a list that is empty if there is none."""
    name = get_provider_name(arm)
    options = _select_provider(read_arm_config(arm, "settings"), name).get("options", {})
    url = require_table(options, f"provider.{name}.options").get("baseURL")
    return [_resolve_references(url, os.environ | arm.env, Path())] if url else []


def get_provider_name(arm: Arm) -> str:
    model = arm.model or read_arm_config(arm, "settings").get("model")
    return str(model or _DEFAULT_PROVIDER).partition("/")[0]


def decode_config(path: Path, content: bytes) -> Table:
    """Return the table in `content`, that of the configuration file `path`."""
    try:
        return require_table(json5.loads(content.decode("utf-8-sig").strip() or "{}"), str(path))
    except ValueError as error:
        raise TracebenchError(f"{path}: not valid JSON with comments: {error}") from error


def _select_provider(config: Table, name: str) -> Table:
    return require_table(require_table(config.get("provider", {}), "provider").get(name, {}), f"provider.{name}")


def _resolve_references[T](value: T, environ: Mapping[str, str], directory: Path) -> T:
    """Return `value` with each `{env:NAME}` and `{file:PATH}` replaced. A path is relative to `directory`."""

    def read_reference(match: re.Match[str]) -> str:
        if match[1] == "env":
            return environ.get(match[2], "")
        path = get_home(environ) / match[2][2:] if match[2].startswith("~/") else directory / match[2]
        try:
            return path.read_text("utf-8-sig").strip()
        except (OSError, ValueError) as error:
            raise ConfigError("settings", f"cannot read {match[0]}: {error}") from None

    return map_strings(value, lambda text: _REFERENCE.sub(read_reference, text))
