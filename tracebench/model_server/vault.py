"""Keeps a credential outside the run: processes get placeholders, which the proxy replaces for its own hosts."""

import os
import re
import secrets
from collections.abc import Iterable
from urllib.parse import quote

from msgspec.structs import replace

from tracebench.model_server.hosts import Origin
from tracebench.runtime.credentials import Credentials

# A server may echo any other header in an error message, which would disclose the secret to the run.
_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
# Clients select the authentication method by these prefixes.
_TYPE_PREFIX = re.compile(r"sk-ant-[a-z]{3}\d\d-|sk-|at-|")
# A key such as `ollama` is no secret, and replacing it everywhere would corrupt the configuration.
_DISTINCTIVE_SECRET = re.compile(r"(?=.*[^A-Za-z]).{8,}", re.DOTALL)
_HEADER_LINE = re.compile(r"^(?!anthropic-)([\w-]+)(:[ \t]*)(\S.*?)(?=\s*$)", re.MULTILINE | re.IGNORECASE)


class CredentialVault:
    """Holds the secrets of `credentials` if it lists its hosts. `run_credentials` has placeholders in their place.

    `upstream_hosts` accept the secrets too once one of the credential's hosts turns out to be a server of the run.
    """

    def __init__(self, credentials: Credentials, upstream_hosts: Iterable[str] = ()) -> None:
        self._upstream_origins = [Origin.from_url(host) for host in upstream_hosts]
        self._placeholders: dict[str, str] = {}
        """By secret."""
        self.run_credentials = credentials
        self._origins = [Origin.from_url(host) for host in credentials.hosts]
        self._origins_by_secret: dict[str, list[Origin]] = {}
        for name, hosts in credentials.hosts_by_variable.items():
            self._origins_by_secret.setdefault(credentials.env[name].strip(), []).extend(map(Origin.from_url, hosts))
        self._header_names = {name.lower().encode() for name in (*_CREDENTIAL_HEADERS, *credentials.header_names)}
        if credentials.hosts:
            env = {name: self._conceal_variable(credentials, name) for name in credentials.env}
            self.run_credentials = replace(
                credentials, env=env, secrets=[*map(self._conceal_secret, credentials.secrets)]
            )

    @property
    def replacements(self) -> dict[str, str]:
        """The placeholder of each secret that can be replaced wherever the run's configuration contains it."""
        return {key: value for key, value in self._placeholders.items() if _DISTINCTIVE_SECRET.fullmatch(key)}

    def allow_upstream_hosts(self, server_origin: Origin) -> None:
        """Let the add-on's proxy at `server_origin` forward its placeholders, if it stands for a credential's host."""
        if server_origin.matches_any(self._origins):
            self._origins = list({*self._origins, *self._upstream_origins})

    def insert_secrets(self, origin: Origin, name: bytes, value: bytes) -> bytes:
        """Return the `value` of the header `name`, or of the request target if `name` is empty, for `origin`."""
        if (name and name not in self._header_names) or not origin.matches_any(self._origins):
            return value
        for secret, placeholder in self._placeholders.items():
            if not origin.matches_any(self._origins_by_secret.get(secret, self._origins)):
                continue
            if name:
                value = value.replace(placeholder.encode(), os.fsencode(secret))
            else:
                for prefix in ("?key=", "&key="):
                    value = value.replace(f"{prefix}{placeholder}".encode(), f"{prefix}{quote(secret, '')}".encode())
        return value

    def _conceal_variable(self, credentials: Credentials, name: str) -> str:
        value = credentials.env[name]
        if value in credentials.signing_secrets:
            return value
        if not name.endswith("_HEADERS"):
            return self._conceal_secret(value)
        self._header_names |= {match[1].lower().encode() for match in _HEADER_LINE.finditer(value)}
        return _HEADER_LINE.sub(lambda match: match[1] + match[2] + self._conceal_secret(match[3]), value)

    def _conceal_secret(self, secret: str) -> str:
        secret = secret.strip()
        prefix = _TYPE_PREFIX.findall(secret)[0]
        return self._placeholders.setdefault(secret, f"{prefix}placeholder-{secrets.token_hex(16)}")
