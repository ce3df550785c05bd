"""Resolves the user's logins outside the run, whose home has none: variables, AWS and Google Cloud."""

import configparser
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from tracebench.drivers.config import read_config
from tracebench.errors import ConfigError
from tracebench.runtime.credentials import Credentials, run_credential_command

VERTEX_HOSTS = ("aiplatform.googleapis.com", "*-aiplatform.googleapis.com", "aiplatform.*.rep.googleapis.com")
GOOGLE_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"

MIN_TOKEN_LIFETIME_SECONDS = 600
_GCLOUD_DIRECTORY = ".config/gcloud"
_GCLOUD_FILE = "application_default_credentials.json"
# By environment variable: its key in a profile, and in the output of the AWS CLI.
_AWS_KEYS = {
    "AWS_ACCESS_KEY_ID": ("aws_access_key_id", "AccessKeyId"),
    "AWS_SECRET_ACCESS_KEY": ("aws_secret_access_key", "SecretAccessKey"),
    "AWS_SESSION_TOKEN": ("aws_session_token", "SessionToken"),
}


def get_home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or Path.home())


def select_variables(environ: Mapping[str, object], *names: str) -> dict[str, str]:
    """Return the variables among `names` that are not empty in `environ`."""
    return {name: str(environ[name]) for name in names if environ.get(name)}


def find_aws_keys(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the access key variables of `environ` or of its profile. Raise `ConfigError` if there are none."""
    # The AWS SDK for JavaScript prefers a selected profile to the key variables.
    if environ.get("AWS_ACCESS_KEY_ID") and environ.get("AWS_SECRET_ACCESS_KEY") and not environ.get("AWS_PROFILE"):
        return select_variables(environ, *_AWS_KEYS)
    profile = environ.get("AWS_PROFILE") or "default"
    if aws := shutil.which("aws", path=environ.get("PATH", "")):
        profile_args = ["--profile", profile] if environ.get("AWS_PROFILE") else []
        output = run_credential_command([aws, "configure", "export-credentials", *profile_args], environ)
        values = msgspec.json.decode(output)
        return {name: values[key] for name, (_, key) in _AWS_KEYS.items() if values.get(key)}
    values = _read_aws_section(environ, "AWS_SHARED_CREDENTIALS_FILE", "credentials", profile)
    if "aws_secret_access_key" not in values:
        raise ConfigError(
            "client",
            f'the AWS profile "{profile}" has no access key, and `aws` is not on PATH to resolve it. '
            "Install the AWS CLI, or set AWS_BEARER_TOKEN_BEDROCK, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )
    return {name: values[key] for name, (key, _) in _AWS_KEYS.items() if values.get(key)}


def find_aws_region(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the region variables of `environ`, else AWS_REGION with the region of its profile, if that has one."""
    profile = environ.get("AWS_PROFILE") or "default"
    section = profile if profile == "default" else f"profile {profile}"
    region = _read_aws_section(environ, "AWS_CONFIG_FILE", "config", section).get("region")
    return select_variables(environ, "AWS_REGION", "AWS_DEFAULT_REGION") or ({"AWS_REGION": region} if region else {})


def _read_aws_section(environ: Mapping[str, str], variable: str, file_name: str, section: str) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error, UnicodeDecodeError):
        parser.read(environ.get(variable) or get_home(environ) / ".aws" / file_name, "utf-8-sig")
    return dict(parser[section]) if parser.has_section(section) else {}


def add_service_account(credentials: Credentials, environ: Mapping[str, str]) -> bool:
    """Add the user's Google service account to `credentials`, and return whether they have one."""
    default_path = Path(environ.get("CLOUDSDK_CONFIG") or get_home(environ) / _GCLOUD_DIRECTORY) / _GCLOUD_FILE
    path = Path(environ.get(GOOGLE_FILE_VARIABLE) or default_path)
    if path != default_path and not path.is_file():
        raise ConfigError("client", f'{GOOGLE_FILE_VARIABLE} is "{path}", which does not exist.')
    login = read_config(path)
    if login.get("type") != "service_account":
        return False
    credentials.files[f"{_GCLOUD_DIRECTORY}/{_GCLOUD_FILE}"] = msgspec.json.encode(login).decode()
    credentials.signing_secrets.append(str(login.get("private_key", "")))
    return True


def fetch_google_token(environ: Mapping[str, str]) -> str:
    """Return an access token of the user's own Google Cloud login, from `gcloud`."""
    if gcloud := shutil.which("gcloud", path=environ.get("PATH", "")):
        return run_credential_command([gcloud, "auth", "application-default", "print-access-token"], environ)
    raise ConfigError(
        "client",
        f"Vertex AI has no credential: set {GOOGLE_FILE_VARIABLE} to a service account's key file, "
        "or put `gcloud` on PATH and run `gcloud auth application-default login`.",
    )
