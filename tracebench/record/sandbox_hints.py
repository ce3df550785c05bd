"""Names the path or port that a sandbox blocked, and the key that exposes it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from tracebench.record.isolation import find_loopback_ports, is_listening
from tracebench.record.plan import RunSpec
from tracebench.record.visibility import find_absolute_paths
from tracebench.runtime.sandbox import Sandbox

_NETWORK_ERROR = re.compile(
    r"not resolve|name resolution|ENOTFOUND|EAI_AGAIN|ENETUNREACH|UnknownHost|network is unreachable"
    r"|`network` does not allow|tunnel.{0,30}403",
    re.IGNORECASE,
)
_REFUSED_ERROR = re.compile(r"connection refused|ECONNREFUSED|(failed|couldn't|could not) (to )?connect", re.IGNORECASE)


def explain_failure(message: str, spec: RunSpec, sandbox: Sandbox) -> str:
    """Return the error `message`, followed by the key that exposes whatever `sandbox` probably blocked."""
    hints = list(iter_blocked_resources(message, sandbox))
    if "Read-only file system" in message:
        hints.append("In the sandbox, a directory is writable only if it is in the arm's `mounts`.")
    if not hints and not sandbox.shares_network:
        if _NETWORK_ERROR.search(message):
            hints.append(
                f'With network = "{spec.arm.network}", only programs that use HTTP_PROXY reach the hosts that it '
                'allows. Set the arm\'s `network` to "host".'
            )
        elif _REFUSED_ERROR.search(message):
            hints.append("The sandbox has its own loopback. For a server on the host, add its port to `host_ports`.")
    return " ".join([message, *hints])


def iter_blocked_resources(text: str, sandbox: Sandbox) -> Iterator[str]:
    """Yield a sentence for each path and loopback port in `text` that exists on the host but not in `sandbox`."""
    for path in find_absolute_paths([text]):
        resolved = Path(os.path.realpath(path))
        is_replaced = resolved in sandbox.mounts.hidden or resolved.is_relative_to(sandbox.run_directory)
        if os.path.exists(resolved) and not is_replaced and not sandbox.mounts.is_visible(resolved):
            yield f"The sandbox hides {path}. To expose it, add it to the arm's `mounts`."
    if not sandbox.shares_network:
        for port in find_loopback_ports([text]):
            if port not in sandbox.forwarded_ports and is_listening(port):
                yield f"The sandbox blocks the host's port {port}. To forward it, add it to the arm's `host_ports`."
