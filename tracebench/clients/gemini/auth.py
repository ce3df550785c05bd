"""Gemini CLI's authentication: the login that the client itself would use. A refresh token is never used."""

import time
from collections.abc import Mapping
from contextlib import suppress
from io import StringIO
from pathlib import Path

lazy import dotenv

from tracebench.drivers.cloud_logins import (
    GOOGLE_FILE_VARIABLE,
    MIN_TOKEN_LIFETIME_SECONDS,
    VERTEX_HOSTS,
    add_service_account,
    get_home,
    select_variables,
)
from tracebench.drivers.config import Table, read_arm_config, read_config_or_empty
from tracebench.errors import ConfigError
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm

API_HOST = "generativelanguage.googleapis.com"
KEY_VARIABLE = "GEMINI_API_KEY"
GATEWAY_VARIABLE = "GOOGLE_GEMINI_BASE_URL"

_TOKEN_VARIABLE = "GOOGLE_CLOUD_ACCESS_TOKEN"
_PROJECT_VARIABLES = ("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_PROJECT_ID", "GOOGLE_CLOUD_LOCATION")


def find_credentials(arm: Arm, environ: Mapping[str, str]) -> Credentials | None:
    """Return the credentials of the type that the settings of `arm`, else the user's, else `environ` select."""
    gemini_home = Path(environ.get("GEMINI_CLI_HOME") or get_home(environ)) / ".gemini"
    env_file = next(filter(Path.is_file, (gemini_home / ".env", gemini_home.parent / ".env")), None)
    if env_file:
        variables = dotenv.dotenv_values(stream=StringIO(env_file.read_text("utf-8-sig", "replace")), interpolate=False)
        environ = {**select_variables(variables, *variables), **environ}
    auth_type = _get_auth_type(read_arm_config(arm, "settings"))
    auth_type = auth_type or _get_auth_type(read_config_or_empty(gemini_home / "settings.json"))
    if not auth_type and environ.get("GOOGLE_GENAI_USE_GCA") == "true":
        auth_type = "oauth-personal"
    if not auth_type and environ.get("GOOGLE_GENAI_USE_VERTEXAI") == "true":
        auth_type = "vertex-ai"
    match auth_type:
        case "oauth-personal":
            credentials = _find_google_login(gemini_home, environ)
        case "vertex-ai":
            credentials = _find_vertex_login(environ)
        case "" | "gemini-api-key" | "gateway":
            if not (env := select_variables(environ, KEY_VARIABLE)):
                return None
            gateway = select_variables(environ, GATEWAY_VARIABLE)
            hosts = list(gateway.values()) or [API_HOST]
            return Credentials(kind="gateway" if gateway else "api-key", env=env, settings=gateway, hosts=hosts)
        case _:
            raise ConfigError("client", f'security.auth.selectedType is "{auth_type}", which a run cannot use.')
    credentials.config = build_auth_config(auth_type)
    return credentials


def build_auth_config(auth_type: str = "gemini-api-key") -> Table:
    return {"security": {"auth": {"selectedType": auth_type}}}


def _find_google_login(gemini_home: Path, environ: Mapping[str, str]) -> Credentials:
    token = environ.get(_TOKEN_VARIABLE)
    stored = read_config_or_empty(gemini_home / "oauth_creds.json")
    if not token and stored.get("expiry_date", 0) / 1000 > time.time() + MIN_TOKEN_LIFETIME_SECONDS:
        token = stored.get("access_token")
    if not token:
        raise ConfigError(
            "client",
            "the Google sign-in of Gemini CLI has no current access token, and tracebench never refreshes it. Run "
            f'`gemini` once, or set {KEY_VARIABLE} and security.auth.selectedType = "gemini-api-key" in `settings`.',
        )
    return Credentials(
        kind="google",
        env={_TOKEN_VARIABLE: token},
        settings={"GOOGLE_GENAI_USE_GCA": "true"} | select_variables(environ, *_PROJECT_VARIABLES),
        hosts=["cloudcode-pa.googleapis.com", "www.googleapis.com"],
    )


def _find_vertex_login(environ: Mapping[str, str]) -> Credentials:
    gateway = select_variables(environ, "GOOGLE_VERTEX_BASE_URL")
    credentials = Credentials(
        kind="vertex-ai",
        env=select_variables(environ, "GOOGLE_API_KEY"),
        settings=select_variables(environ, *_PROJECT_VARIABLES) | gateway,
        hosts=list(gateway.values() or VERTEX_HOSTS),
    )
    if not credentials.env and not add_service_account(credentials, environ):
        raise ConfigError(
            "client",
            f"Vertex AI has no credential that a run can use: set GOOGLE_API_KEY, or set {GOOGLE_FILE_VARIABLE} to a "
            "service account's key file. A user's own login is a refresh token, which never enters a run.",
        )
    return credentials


def _get_auth_type(settings: Table) -> str:
    with suppress(LookupError, TypeError):
        return str(settings["security"]["auth"]["selectedType"])
    return ""
