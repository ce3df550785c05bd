"""Runs one session with an MCP server, using the official SDK."""

import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Literal

import anyio
import httpx2
from mcp import Client
from mcp.client.sse import sse_client
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from msgspec import Struct

from tracebench.drivers.instrumentation import Endpoint
from tracebench.errors import suggest_name
from tracebench.parsers.mcp import extract_result_text
from tracebench.suite.bench import McpRequest

Handshake = Literal["auto", "initialize", "discover", "sse"]
"""`sse` is `initialize` over the HTTP transport of 2024-11-05."""

# The SDK logs a traceback for each non-JSON line that a server prints. The tap already records those lines.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class SessionResult(Struct, kw_only=True):
    """The progress of a session. The tap records its messages."""

    step: str = "the handshake"
    """The step in progress, or "" once only shutdown remains."""
    connected: bool = False
    error: str | None = None
    timed_out: bool = False


def run_mcp_session(
    server: Endpoint, call: McpRequest | None, repeats: int, handshake: Handshake, timeout: float
) -> SessionResult:
    """Connect to `server`, list its tools, and make `call` once plus `repeats` times.

    `timeout` applies to each step, in seconds. A server failure is returned as `SessionResult.error`, not raised.
    """
    result = SessionResult()
    calls = [call] * (1 + repeats) if call else []
    try:
        anyio.run(_run_session, result, server, calls, handshake, timeout)
    except Exception as error:  # The SDK raises its own, pydantic, httpx and OS errors, in exception groups.
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if result.step:
            result.error = f"{result.step} failed: {str(error) or type(error).__name__}"
    if result.timed_out:
        result.error = f"{result.step} timed out after {timeout:g} s"
    return result


async def _run_session(
    result: SessionResult, server: Endpoint, calls: list[McpRequest], handshake: Handshake, timeout: float
) -> None:
    with anyio.move_on_after(timeout) as cancel_scope:

        def start_step(step: str) -> None:
            result.step = step
            cancel_scope.deadline = anyio.current_time() + timeout

        async with _open_client(server, handshake) as client:
            result.connected = True
            result.error = await _send_requests(client, calls, handshake, start_step)
            start_step("")  # A timeout or an error during shutdown does not fail the session.
    result.timed_out = cancel_scope.cancelled_caught and bool(result.step)


async def _send_requests(
    client: Client, calls: list[McpRequest], handshake: Handshake, start_step: Callable[[str], None]
) -> str | None:
    """List the tools and make `calls`. Return a message for the first error, or None."""
    if client.session.discover_result:
        # The first server/discover includes the server's startup time. The second measures the request alone.
        await client.session.send_discover(client.protocol_version)
    elif handshake == "discover":
        return "the server does not support server/discover"
    start_step("tools/list")
    tools = await _list_tool_names(client)
    if not tools:
        return "the server lists no tools"
    for call in calls:
        if call.tool not in tools:
            return f'the server has no tool "{call.tool}". {suggest_name(call.tool, tools)}'
        start_step(f'the call to "{call.tool}"')
        result = await client.call_tool(call.tool, call.arguments)
        if result.is_error:
            return f'"{call.tool}" returned an error: {extract_result_text(result.model_dump(by_alias=True))}'
    return None


async def _list_tool_names(client: Client) -> list[str]:
    if client.server_capabilities.tools is None:
        return []
    pages = [await client.list_tools()]
    while cursor := pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=cursor))
    return [tool.name for page in pages for tool in page.tools]


@asynccontextmanager
async def _open_client(server: Endpoint, handshake: Handshake) -> AsyncIterator[Client]:
    async with AsyncExitStack() as stack:
        if server.url is None:
            parameters = StdioServerParameters(
                command=server.argv[0], args=server.argv[1:], env=server.env, cwd=server.cwd
            )
            transport = stdio_client(parameters, errlog=stack.enter_context(open(os.devnull, "w")))  # noqa: SIM115
        elif handshake == "sse":
            transport = sse_client(server.url, httpx_client_factory=lambda *_, **__: _create_http_client(server))
        else:
            http_client = await stack.enter_async_context(_create_http_client(server))
            transport = streamable_http_client(server.url, http_client=http_client)
        mode = "auto" if handshake in ("auto", "discover") else "legacy"
        yield await stack.enter_async_context(Client(transport, mode=mode))


def _create_http_client(server: Endpoint) -> httpx2.AsyncClient:
    # `server.url` is the loopback relay, which a proxy cannot reach. The relay applies the user's proxy settings.
    return httpx2.AsyncClient(headers=server.headers, timeout=None, trust_env=False)
