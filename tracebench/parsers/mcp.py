"""Parses MCP servers and calls from their taps. In every revision, responses match requests by connection and id."""

import json
import re
from collections.abc import Iterator

import msgspec

from tracebench.jsonl import (
    JsonStruct,
    Unvalidated,
    as_list,
    as_string,
    decode_json,
    extract_text,
    get_nested,
    limit_depth,
    to_json_text,
)
from tracebench.log.processes import Process
from tracebench.log.records import Instrumentation
from tracebench.sse import strip_data_field
from tracebench.text import iter_strings
from tracebench.tokens import sum_if_known
from tracebench.trajectory import McpCall, McpServer, ToolCall, Trajectory

HANDSHAKE_METHODS = ("initialize", "server/discover")
# An older server rejects or ignores server/discover, and a subscription stays open.
_METHODS_WITH_OPTIONAL_RESPONSE = ("server/discover", "subscriptions/listen")
_CALL_ID_KEYS = ("claudecode/toolUseId", "callId")


class _Message(JsonStruct):
    id: int | float | str | None = None
    method: str | None = None
    params: Unvalidated = None
    result: Unvalidated = None
    error: Unvalidated = None


def add_mcp_calls(trajectory: Trajectory, wiring: Instrumentation, processes: list[Process]) -> None:
    """Set the `servers` and `mcp_calls` of `trajectory` from `wiring` and the MCP connections in `processes`."""
    reported_servers = {server.name: server for server in trajectory.servers}
    servers = dict(reported_servers)
    for configured in wiring.servers:
        name = configured.name
        if configured.tapped:
            servers[name] = McpServer(name=name, connected=False, tapped=True)
        else:
            servers[name] = reported_servers.get(name) or McpServer(name=name)
    calls = []
    for connection in processes:
        if connection.start_event.source == "mcp":
            name = connection.start.name
            calls += parse_connection(connection, servers.setdefault(name, McpServer(name=name, tapped=True)))
    for name, server in reported_servers.items():
        if server.connected is False and not any(call.server == name and call.tool for call in calls):
            servers[name].connected = False  # The server may have responded, but the client marked it as failed.
    trajectory.servers = list(servers.values())
    trajectory.mcp_calls = sorted(calls, key=lambda call: call.start or 0)
    resolve_server_names(trajectory)
    _link_tool_calls(trajectory.mcp_calls, [call for call in trajectory.tool_calls or () if call.kind == "mcp"])


def normalize_mcp_name(name: str) -> str:
    """Return the server or tool `name` in a form that compares equal to its spelling in a client's tool names."""
    return re.sub(r"[^A-Za-z0-9]", "_", name)


def resolve_server_names(trajectory: Trajectory) -> None:
    """Set the `server` of each MCP tool call in `trajectory` to the server's configured name."""
    names = {normalize_mcp_name(server.name): server.name for server in trajectory.servers}
    for call in trajectory.tool_calls or ():
        if call.server and call.server not in names.values():
            call.server = names.get(normalize_mcp_name(call.server), call.server)


def extract_result_text(result: Unvalidated) -> str:
    """Return the text of a tool's `result`: its text and resource blocks, and any structured content that they lack."""
    content = get_nested(result, "content")
    if type(content) is list:
        content = [get_nested(block, "resource") or block for block in content]
    text = extract_text(content)
    structured_content = get_nested(result, "structuredContent") or get_nested(result, "structured_content")
    if not structured_content:
        return text
    if not text:
        return to_json_text(structured_content)
    # A server should repeat its structured content as text, in any format.
    repeated_strings = set(iter_strings(decode_json(text, Unvalidated)))
    strings = (string for string in iter_strings(structured_content) if string not in repeated_strings)
    return "\n".join([text, *(string for string in strings if string not in text and json.dumps(string) not in text)])


def parse_connection(connection: Process, server: McpServer) -> list[McpCall]:
    """Return the client's calls on `connection`, and update `connected`, `tools` and `start_ms` of `server`."""
    calls = []
    pending_calls = {}
    start_ms = None
    for stream, time, message in _iter_messages(connection):
        if message.id is None:
            continue
        if stream == "stdin" and message.method:
            call = _create_call(connection, message.method, message.params, time)
            pending_calls[message.id] = call
            calls.append(call)
        elif stream == "stdout" and not message.method and message.id in pending_calls:
            call = pending_calls.pop(message.id)
            _apply_response(call, message, time)
            if message.error is not None:
                continue
            server.connected = True
            if call.method in HANDSHAKE_METHODS:
                start_ms = (time - connection.start_event.time) / 1000
            elif call.method == "tools/list":
                names = (as_string(get_nested(tool, "name")) for tool in as_list(get_nested(message.result, "tools")))
                server.tools = list(dict.fromkeys([*(server.tools or ()), *filter(None, names)]))
    if start_ms is not None:
        server.start_ms = sum_if_known((server.start_ms or 0, start_ms))
    return calls


def _iter_messages(connection: Process) -> Iterator[tuple[str, int, _Message]]:
    """Yield the stream name, time and content of each JSON-RPC message on `connection`.

    Over HTTP, a message may be a server-sent event or span several lines.
    """
    buffers: dict[str, list[bytes]] = {"stdin": [], "stdout": []}
    for event in sorted(connection.traffic, key=lambda event: event.time):
        if (buffer := buffers.get(event.kind)) is None:
            continue
        line = strip_data_field(event.data)
        body = None
        if not buffer or line.startswith(b'{"'):
            body = decode_json(line, _Message) or decode_json(line, list[msgspec.Raw])
        if body is None and (buffer or line.strip() == b"{"):
            buffer.append(line)
            if not line.startswith(b"}"):
                continue
            body = decode_json(b"".join(buffer), _Message)
        buffer.clear()
        messages = [decode_json(bytes(item), _Message) for item in body] if isinstance(body, list) else [body]
        for message in messages:
            if message:
                yield event.kind, event.time, message


def _create_call(connection: Process, method: str, params: Unvalidated, time: int) -> McpCall:
    """Return the call for a request. It counts as failed until `_apply_response`, unless a response is optional."""
    call = McpCall(origin=connection.start_event.origin, server=connection.start.name, method=method, start=time)
    call.failed = method not in _METHODS_WITH_OPTIONAL_RESPONSE
    if method == "tools/call":
        call.tool = as_string(get_nested(params, "name"))
        call.arguments = limit_depth(get_nested(params, "arguments"))
        call_ids = (as_string(get_nested(params, "_meta", key)) for key in _CALL_ID_KEYS)
        call.tool_call_id = next(filter(None, call_ids), None)
    return call


def _apply_response(call: McpCall, response: _Message, time: int) -> None:
    call.duration_ms = (time - (call.start or time)) / 1000
    if response.error is not None:
        call.result = as_string(get_nested(response.error, "message")) or to_json_text(response.error)
        return
    call.failed = get_nested(response.result, "isError") is True
    call.result = extract_result_text(response.result) if call.method == "tools/call" else to_json_text(response.result)


def _link_tool_calls(mcp_calls: list[McpCall], tool_calls: list[ToolCall]) -> None:
    """Set `tool_call_id` on each of `mcp_calls` whose request has no id from `tool_calls`.

    The match is the first unlinked call to the same tool, preferring one with equal arguments.
    """
    tool_call_ids = {call.id for call in tool_calls}
    linked_ids = {mcp_call.tool_call_id for mcp_call in mcp_calls}
    unlinked_calls = [call for call in tool_calls if call.id not in linked_ids and not call.refused]
    for mcp_call in mcp_calls:
        if mcp_call.tool is None or mcp_call.tool_call_id in tool_call_ids:
            continue
        tool_name = normalize_mcp_name(mcp_call.tool)
        candidates = [
            call
            for call in unlinked_calls
            if call.server == mcp_call.server and normalize_mcp_name(call.tool or "") == tool_name
        ]
        if candidates:
            match = next((call for call in candidates if call.input == mcp_call.arguments), candidates[0])
            mcp_call.tool_call_id = match.id
            unlinked_calls.remove(match)
