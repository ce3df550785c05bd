"""A run uses the login that the client itself would use, or fails with an error that says what is missing."""

import json
from base64 import urlsafe_b64encode

import pytest

from tests.recording import write_files
from tracebench.drivers.base import load_driver
from tracebench.errors import ConfigError
from tracebench.model_server.hosts import Origin
from tracebench.model_server.vault import CredentialVault
from tracebench.suite.bench import Arm

EXPIRED_TOKEN = f"a.{urlsafe_b64encode(b'{"exp": 1}').decode()}.c"
BEDROCK = {"CLAUDE_CODE_USE_BEDROCK": "1"}
VERTEX = {"CLAUDE_CODE_USE_VERTEX": "1"}
GEMINI_VERTEX = {"GOOGLE_GENAI_USE_VERTEXAI": "true"}
OTHER_KEYS = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), "other-payer")
ADC_PATH = ".config/gcloud/application_default_credentials.json"
USER_ADC = {ADC_PATH: {"type": "authorized_user", "refresh_token": "refresh-secret"}}
SERVICE_ACCOUNT = {ADC_PATH: {"type": "service_account", "private_key": "the-secret"}}
GOOGLE_SIGN_IN = {".gemini/settings.json": {"security": {"auth": {"selectedType": "oauth-personal"}}}}
GOOGLE_TOKENS = {"access_token": "the-secret", "refresh_token": "refresh-secret", "expiry_date": 1e14}
CUSTOM_PROVIDER = 'model_provider = "a"\n[model_providers.a]\nbase_url = "https://a.test/v1"\nenv_key = "A_KEY"\n'
HEADER_PROVIDER = CUSTOM_PROVIDER.replace('env_key = "A_KEY"', 'http_headers = { Authorization = "the-secret" }')
CLAUDE_GATEWAY = {"ANTHROPIC_BASE_URL": "https://a.test", "ANTHROPIC_API_KEY": "the-secret"}


def create_chatgpt_files(access_token):
    tokens = {"access_token": access_token, "refresh_token": "refresh-secret", "account_id": "account"}
    return {".codex/auth.json": {"auth_mode": "chatgpt", "OPENAI_API_KEY": "other-payer", "tokens": tokens}}


def find_credentials(home, client, environ, files, settings=()):
    write_files(home, files)
    for program in home.glob("bin/*"):
        program.chmod(0o755)
    environ = {"HOME": str(home), "PATH": str(home / "bin"), **OTHER_KEYS, **environ}
    return load_driver(client).find_credentials(Arm(client=client, settings=dict(settings)), environ)


@pytest.mark.parametrize(
    ("client", "environ", "files", "kind", "host"),
    [
        ("codex", {}, create_chatgpt_files("the-secret"), "chatgpt", "chatgpt.com"),
        ("codex", {"CODEX_ACCESS_TOKEN": "at-the-secret"}, create_chatgpt_files("x"), "access-token", "chatgpt.com"),
        ("codex", {"CODEX_API_KEY": "the-secret"}, create_chatgpt_files("x"), "api-key", "api.openai.com"),
        ("codex", {}, {".codex/auth.json": {"OPENAI_API_KEY": "the-secret"}}, "api-key", "api.openai.com"),
        ("codex", {"A_KEY": "the-secret"}, {".codex/config.toml": CUSTOM_PROVIDER}, "provider", "a.test"),
        (
            "claude",
            {"CLAUDE_CODE_USE_MANTLE": "1", "AWS_BEARER_TOKEN_BEDROCK": "the-secret"},
            {},
            "mantle",
            "bedrock-mantle.us-east-1.api.aws",
        ),
        (
            "claude",
            VERTEX,
            USER_ADC | {"bin/gcloud": "#!/bin/sh\necho the-secret"},
            "vertex",
            "aiplatform.googleapis.com",
        ),
        ("codex", {}, {".codex/config.toml": HEADER_PROVIDER}, "provider", "a.test"),
        ("claude", {}, {".claude/settings.json": {"env": CLAUDE_GATEWAY}}, "api-key via gateway", "a.test"),
        (
            "gemini",
            {"GEMINI_API_KEY": "the-secret"},
            {".gemini/.env": "\ufeffGOOGLE_GEMINI_BASE_URL='https://a.test'\r\nGEMINI_API_KEY=other-payer\r\n"},
            "gateway",
            "a.test",
        ),
        ("gemini", {}, GOOGLE_SIGN_IN | {".gemini/oauth_creds.json": GOOGLE_TOKENS}, "google", "www.googleapis.com"),
        ("gemini", GEMINI_VERTEX | {"GOOGLE_API_KEY": "the-secret"}, {}, "vertex-ai", "eu-aiplatform.googleapis.com"),
    ],
)
def test_run_gets_placeholder_of_clients_own_login(tmp_path, client, environ, files, kind, host):
    credentials = find_credentials(tmp_path, client, environ, files)
    assert (credentials.kind, credentials.exposure) == (kind, "placeholder")
    assert "other-payer" not in repr(credentials)
    assert "refresh-secret" not in repr(credentials)
    vault = CredentialVault(credentials)
    (placeholder,) = (*vault.run_credentials.env.values(), *vault.run_credentials.secrets)
    assert "the-secret" not in placeholder
    for target, has_secret in ((host, True), ("example.test", False)):
        header = vault.insert_secrets(Origin.from_url(target), b"authorization", placeholder.encode())
        assert (b"the-secret" in header) == has_secret


@pytest.mark.parametrize(
    ("client", "environ", "files"),
    [
        ("claude", BEDROCK | {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "the-secret"}, {}),
        ("claude", BEDROCK | {"AWS_PROFILE": "a"}, {".aws/credentials": "[a]\naws_secret_access_key = the-secret"}),
        ("claude", BEDROCK, {"bin/aws": f"#!/bin/sh\necho '{json.dumps({'SecretAccessKey': 'the-secret'})}'"}),
        ("claude", VERTEX, SERVICE_ACCOUNT),
        ("gemini", GEMINI_VERTEX, SERVICE_ACCOUNT),
    ],
)
def test_signing_login_enters_masked(tmp_path, client, environ, files):
    credentials = CredentialVault(find_credentials(tmp_path, client, environ, files)).run_credentials
    assert credentials.exposure == "masked"
    assert "the-secret" in credentials.signing_secrets
    assert "the-secret" in repr((credentials.env, credentials.files))


@pytest.mark.parametrize(
    ("client", "environ", "files", "message"),
    [
        ("codex", {}, create_chatgpt_files(EXPIRED_TOKEN), "no current access token"),
        ("codex", {}, {".codex/config.toml": 'cli_auth_credentials_store = "keyring"'}, "keyring"),
        ("codex", {}, {".codex/config.toml": 'model_provider = "absent"'}, "does not define"),
        ("claude", BEDROCK | {"AWS_PROFILE": "work"}, {}, 'profile "work" has no access key'),
        ("claude", BEDROCK, {"bin/aws": "#!/bin/sh\nexit 2"}, "export-credentials` exited 2"),
        ("claude", VERTEX, USER_ADC, "Vertex AI has no credential"),
        ("claude", {"CLAUDE_CODE_USE_FOUNDRY": "1"}, {}, "ANTHROPIC_FOUNDRY_API_KEY"),
        ("claude", {"CLAUDE_CODE_USE_GATEWAY": "1"}, {}, "CLAUDE_CODE_USE_GATEWAY is set"),
        ("gemini", {}, GOOGLE_SIGN_IN, "no current access token"),
        ("gemini", GEMINI_VERTEX, USER_ADC, "service account"),
        ("gemini", GEMINI_VERTEX | {"GOOGLE_APPLICATION_CREDENTIALS": "/absent.json"}, {}, "does not exist"),
    ],
)
def test_unusable_login_never_falls_back_to_another_payer(tmp_path, client, environ, files, message):
    with pytest.raises(ConfigError, match=message):
        find_credentials(tmp_path, client, environ, files)


def test_local_provider_needs_no_key(tmp_path):
    credentials = find_credentials(tmp_path, "codex", {}, {}, {"model_provider": "ollama"})
    assert (credentials.env, credentials.hosts) == ({}, ["http://localhost:11434/v1"])


@pytest.mark.parametrize(
    ("client", "environ", "settings"),
    [
        ("codex", {}, {"OPENAI_PROJECT": "a", "OPENAI_ORGANIZATION": "b"}),
        ("claude", {"AWS_BEARER_TOKEN_BEDROCK": "a"}, BEDROCK | {"ANTHROPIC_DEFAULT_OPUS_MODEL": "us.a"}),
    ],
)
def test_project_and_model_pins_enter_run(tmp_path, client, environ, settings):
    assert find_credentials(tmp_path, client, environ | settings, {}).settings == settings


@pytest.mark.parametrize(
    ("keys", "expected_url"),
    [
        ({"settings": {"openai_base_url": "https://a.test/v1"}}, "https://a.test/v1"),
        ({"settings": {"chatgpt_base_url": "https://a.test/api"}}, "https://a.test/api"),
        ({"args": ["--color", "never", "-c", 'openai_base_url="https://a.test/v1"']}, "https://a.test/v1"),
        ({"args": ["--config=model_provider=a", "-cmodel_providers.a.base_url=https://a.test"]}, "https://a.test"),
    ],
)
def test_codex_gateway_of_arm_is_a_credential_host(tmp_path, keys, expected_url):
    driver, arm = load_driver("codex"), Arm(client="codex", **keys)
    assert expected_url in driver.find_credentials(arm, {"HOME": str(tmp_path), "CODEX_API_KEY": "key"}).hosts
    assert expected_url in driver.create_rehearsal_credentials(arm, "key").hosts


def test_codex_oss_option_needs_no_key(tmp_path):
    arm = Arm(client="codex", args=["--oss", "--local-provider", "lmstudio"])
    credentials = load_driver("codex").find_credentials(arm, {"HOME": str(tmp_path), **OTHER_KEYS})
    assert (credentials.env, credentials.hosts) == ({}, ["http://localhost:1234/v1"])
