"""The CA of one run, and the trust settings of the run's processes and of the proxy."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
lazy import ssl

lazy import certifi
lazy import trustme

# A file in one of these variables replaces the program's roots. In one of the next, it is added to them.
_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")
_EXTRA_VARIABLES = ("NODE_EXTRA_CA_CERTS", "CODEX_CA_CERTIFICATE", "DENO_CERT")


class CertificateAuthority:
    """Issues the certificates of intercepted hosts. Its key exists only in memory.

    `environ` has the user's CA variables, whose certificates stay trusted.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._ca = trustme.CA(organization_name="tracebench", organization_unit_name="Model proxy of one run")
        self._user_files = _select_user_files(environ)
        self._server_contexts: dict[str, ssl.SSLContext] = {}

    def write_bundles(self, directory: Path) -> dict[str, str]:
        """Write certificate files to `directory`, and return the variables that make a process trust this CA."""
        environ = {}
        for name in (*_BUNDLE_VARIABLES, *_EXTRA_VARIABLES):
            source = self._user_files.get(name) or self._user_files.get("SSL_CERT_FILE")
            if not source and name in _BUNDLE_VARIABLES:
                source = _find_system_bundle()
            path = directory / f"{name.lower()}.pem"
            path.write_bytes((Path(source).read_bytes() + b"\n" if source else b"") + self._ca.cert_pem.bytes())
            environ[name] = str(path)
        return environ

    def get_server_context(self, host: str) -> ssl.SSLContext:
        """Return the TLS context with which the proxy answers as `host`."""
        if host not in self._server_contexts:
            context = self._server_contexts[host] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.set_alpn_protocols(["http/1.1"])
            self._ca.issue_cert(host).configure_cert(context)
        return self._server_contexts[host]


def get_client_context(environ: Mapping[str, str]) -> ssl.SSLContext:
    """Return the TLS context of upstream connections. It trusts the system's roots and the CA files of `environ`."""
    paths = (_find_system_bundle(), *_select_user_files(environ).values())
    identity = tuple(environ.get(f"CLAUDE_CODE_CLIENT_{name}") for name in ("CERT", "KEY", "KEY_PASSPHRASE"))
    return _create_client_context(frozenset(paths), environ.get("SSL_CERT_DIR"), *identity)


@cache
def _create_client_context(
    paths: frozenset[str], directory: str | None, certificate: str | None, key: str | None, passphrase: str | None
) -> ssl.SSLContext:
    # Unlike `create_default_context`, this has no VERIFY_X509_STRICT, which rejects many company CAs.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    for path in paths:
        with suppress(ssl.SSLError):  # The clients also ignore a file that has no certificate.
            context.load_verify_locations(path)
    if directory:
        context.load_verify_locations(capath=directory)
    if certificate:  # For a gateway that requires mutual TLS.
        context.load_cert_chain(certificate, key, passphrase or "")
    return context


def _select_user_files(environ: Mapping[str, str]) -> dict[str, str]:
    names = (*_BUNDLE_VARIABLES, *_EXTRA_VARIABLES)
    return {name: environ[name] for name in names if os.path.isfile(environ.get(name, ""))}


def _find_system_bundle() -> str:
    return ssl.get_default_verify_paths().cafile or certifi.where()
