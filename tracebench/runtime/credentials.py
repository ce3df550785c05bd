"""A client's credentials, and the endpoint at which a run uses them."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from tracebench.errors import ConfigError
from tracebench.runtime.environ import PROXY_VARIABLES, get_proxy_variables
from tracebench.suite.placeholders import map_strings

_COMMAND_TIMEOUT_SECONDS = 60
_SECRET_HEADER = re.compile(r"auth|key|token|secret", re.IGNORECASE)


class Credentials(Struct, kw_only=True):
    """The authentication of a run. It never includes a refresh token."""

    kind: str
    """The authentication method, for the stamp, such as `api-key`."""
    env: dict[str, str] = {}
    """Secret variables for the client's environment. Their values are masked in the log."""
    settings: dict[str, str] = {}
    """Related variables that are not secret, such as a gateway's URL."""
    secrets: list[str] = []
    """Further secrets, which the driver passes to the client in another way."""
    hosts: list[str] = []
    """The host patterns or URLs that accept the secrets. If there are any, the run gets placeholders instead."""
    hosts_by_variable: dict[str, list[str]] = {}
    """For a variable of `env` that only some of `hosts` may receive, those hosts."""
    header_names: list[str] = []
    """The headers that carry a secret, other than the providers' usual ones."""
    signing_secrets: list[str] = []
    """The secrets with which the client signs requests itself. They enter the run, and are masked in the log."""
    files: dict[str, str] = {}
    """The content of login files, by path relative to the run's home."""
    config: dict[str, Any] = {}
    """The client's own settings that select this login. The driver applies them."""
    helper: str | None = None
    """A shell command that prints a key. It runs as the user; its output is masked and stored in `helper_variable`."""
    helper_variable: str = ""

    @property
    def exposure(self) -> Literal["placeholder", "masked"] | None:
        """What these credentials give a run that has them, for the stamp. None if there is no secret."""
        if not (self.env or self.secrets or self.signing_secrets) or self.kind == "rehearsal":
            return None
        return "placeholder" if self.hosts and not self.signing_secrets else "masked"

    def add_header_secrets(self, headers: Mapping[str, str]) -> None:
        """Add the values of those `headers`, from a provider's configuration, that are named like a secret."""
        for name, value in headers.items():
            if value and _SECRET_HEADER.search(name):
                self.secrets.append(str(value))
                self.header_names.append(name)


class ModelEndpoint(Struct, frozen=True, kw_only=True):
    """How a run reaches its model, and with which credential."""

    credentials: Credentials
    """As the run sees them: with placeholders, if the proxy holds the secrets."""
    base_url: str | None = None
    """The URL that the driver must configure in place of the provider's, in a rehearsal without the proxy."""
    api_key: str = ""
    """The key that `base_url` accepts."""
    proxy_environ: dict[str, str] = {}
    """The variables that send a process's traffic through the proxy. Empty if the run has none."""
    replacements: dict[str, str] = {}
    """The placeholder of each secret, and the proxy's URL for each loopback model URL."""

    @property
    def is_rehearsal(self) -> bool:
        return self.credentials.kind == "rehearsal"

    def build_environ(self, arm_environ: Mapping[str, str]) -> dict[str, str]:
        """Return `arm_environ` combined with the proxy and credential variables of this endpoint."""
        environ = get_proxy_variables() | dict(arm_environ)
        if self.is_rehearsal or self.proxy_environ:
            environ = {name: value for name, value in environ.items() if name not in PROXY_VARIABLES}
        return self.apply_replacements(environ | self.credentials.settings) | self.credentials.env | self.proxy_environ

    def apply_replacements[T](self, value: T) -> T:
        """Return a copy of the configuration `value` with `replacements` applied to every string."""
        if not self.replacements:
            return value
        # The lookahead keeps the URL of port 80 from matching that of port 8080.
        pattern = re.compile(f"(?:{'|'.join(map(re.escape, sorted(self.replacements, reverse=True)))})(?!:?[0-9])")
        return map_strings(value, lambda text: pattern.sub(lambda match: self.replacements[match[0]], text))


def run_credential_command(command: str | Sequence[str], environ: Mapping[str, str] | None = None) -> str:
    """Return what `command`, a shell command or an argv, prints. Errors omit its output, which may contain a key."""
    is_shell = isinstance(command, str)
    name = "the credential helper command"
    if not is_shell:
        name = f"`{' '.join([os.path.basename(command[0]), *command[1:]])}`"
    try:
        result = subprocess.run(
            command, shell=is_shell, input=b"", capture_output=True, env=environ, timeout=_COMMAND_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ConfigError("client", f"{name} timed out after {_COMMAND_TIMEOUT_SECONDS} s.") from None
    if result.returncode or not result.stdout.strip():
        raise ConfigError("client", f"{name} exited {result.returncode} without a key. Run it to see its output.")
    return os.fsdecode(result.stdout).strip()
