"""Origins, and the patterns that select those whose traffic the proxy records."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from ipaddress import ip_address
from typing import NamedTuple, Self
from urllib.parse import urlsplit

PROVIDER_HOSTS = (
    "api.anthropic.com", "api.openai.com", "chatgpt.com", "generativelanguage.googleapis.com",
    "aiplatform.googleapis.com", "*-aiplatform.googleapis.com", "aiplatform.*.rep.googleapis.com",
    "cloudcode-pa.googleapis.com", "bedrock-runtime.*.amazonaws.com", "bedrock-mantle.*.api.aws",
    "*.openai.azure.com", "*.services.ai.azure.com", "openrouter.ai", "api.mistral.ai", "api.deepseek.com",
    "api.groq.com", "api.x.ai", "api.together.xyz", "api.fireworks.ai",
)  # fmt: skip
"""Recorded in every run, because an add-on may call another provider than the client does."""

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HTTP_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}


class Origin(NamedTuple):
    """A scheme, host and port. In a pattern, `host` may contain `*`."""

    scheme: str
    host: str
    port: int

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Return the origin of `url`, whose scheme defaults to https. Raise ValueError if it has none."""
        parts = urlsplit(url.strip() if "://" in url else f"https://{url.strip()}")
        scheme = _HTTP_SCHEMES.get(parts.scheme)
        if not scheme or not parts.hostname or " " in parts.hostname:
            raise ValueError("expected a host name or an http or https URL")
        return cls(scheme, parts.hostname, parts.port or _DEFAULT_PORTS[scheme])

    @property
    def address(self) -> str:
        """The host and port, as in a CONNECT request."""
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def authority(self) -> str:
        """`address` without a default port, as in a Host header."""
        return self.address.removesuffix(f":{_DEFAULT_PORTS[self.scheme]}")

    @property
    def url(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def is_loopback(self) -> bool:
        try:
            address = ip_address(self.host)
        except ValueError:
            return self.host == "localhost" or self.host.endswith(".localhost")
        return address.is_loopback or address.is_unspecified

    def matches_any(self, patterns: Iterable[Origin]) -> bool:
        return any(
            (self.scheme, self.port) == (pattern.scheme, pattern.port) and fnmatchcase(self.host, pattern.host)
            for pattern in patterns
        )
