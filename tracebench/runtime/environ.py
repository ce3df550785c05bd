"""The allow-listed environment variables that a run's processes inherit from the user."""

import os
from pathlib import Path

_INHERITED_VARIABLES = (
    "PATH", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "USER", "LOGNAME", "SHELL",
    "SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE",
    "CODEX_CA_CERTIFICATE", "AWS_CA_BUNDLE",
)  # fmt: skip
# A version manager's shims look for its toolchains under HOME, which is empty in a run. Values are the defaults.
_TOOLCHAIN_VARIABLES = {
    "RUSTUP_HOME": "~/.rustup",
    "PYENV_ROOT": "~/.pyenv",
    "RBENV_ROOT": "~/.rbenv",
    "NVM_DIR": "~/.nvm",
    "VOLTA_HOME": "~/.volta",
    "ASDF_DATA_DIR": "~/.asdf",
    "MISE_DATA_DIR": "~/.local/share/mise",
    "MISE_GLOBAL_CONFIG_FILE": "~/.config/mise/config.toml",
}
_VERSION_VARIABLES = ("RUSTUP_TOOLCHAIN", "PYENV_VERSION", "RBENV_VERSION", "JAVA_HOME", "GOROOT")
PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy")
_NO_PROXY_VARIABLES = ("NO_PROXY", "no_proxy")
_LOOPBACK_HOSTS = "127.0.0.1,localhost,::1"


def create_base_environ(run_directory: Path) -> dict[str, str]:
    """Create an empty HOME and TMPDIR in `run_directory`, and return them with the inherited variables."""
    environ = get_inherited_variables()
    for name, directory in (("HOME", run_directory / "home"), ("TMPDIR", run_directory / "tmp")):
        directory.mkdir(exist_ok=True)
        environ[name] = str(directory)
    return environ


def get_inherited_variables() -> dict[str, str]:
    """Return the user's variables that a run inherits, and the location of each installed version manager."""
    default_paths = {name: os.path.expanduser(path) for name, path in _TOOLCHAIN_VARIABLES.items()}
    environ = {"PATH": os.defpath} | {name: path for name, path in default_paths.items() if os.path.exists(path)}
    return environ | select_environment_variables(*_INHERITED_VARIABLES, *_TOOLCHAIN_VARIABLES, *_VERSION_VARIABLES)


def get_proxy_variables() -> dict[str, str]:
    """Return the user's proxy variables, with loopback in NO_PROXY: relays and the scripted model listen there."""
    hosts = [*filter(None, select_environment_variables(*_NO_PROXY_VARIABLES).values()), _LOOPBACK_HOSTS]
    no_proxy = "*" if "*" in hosts else ",".join(dict.fromkeys(hosts))
    return select_environment_variables(*PROXY_VARIABLES) | dict.fromkeys(_NO_PROXY_VARIABLES, no_proxy)


def create_proxy_environ(url: str) -> dict[str, str]:
    """Return the variables that send all traffic except loopback to the proxy at `url`."""
    environ = dict.fromkeys(PROXY_VARIABLES, url) | dict.fromkeys(_NO_PROXY_VARIABLES, _LOOPBACK_HOSTS)
    return environ | {"NODE_USE_ENV_PROXY": "1"}  # Without it, Node.js ignores the others.


def select_environment_variables(*names: str) -> dict[str, str]:
    """Return the variables among `names` that are set in this process."""
    return {name: os.environ[name] for name in names if name in os.environ}
