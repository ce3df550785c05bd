"""Computes the result of an MCP probe from its chain. Times come from the tap, so they exclude the SDK's overhead."""

from statistics import median

from msgspec import Struct

from tracebench.jsonl import Unvalidated, as_string, decode_json, get_nested
from tracebench.log.events import Event
from tracebench.log.processes import Process, group_processes
from tracebench.log.records import ProbeHeader, Seal, decode_records, find_last_record
from tracebench.parsers.mcp import HANDSHAKE_METHODS, parse_connection
from tracebench.parsers.metrics import count_documents
from tracebench.trajectory import McpCall, McpServer

_ID_KEYS = ("id", "uri", "name", "path")
_SOURCE_PREFIX = "- Source:"


class Probe(Struct, kw_only=True):
    """The result of a probe. A field is None if it is unknown or its step did not run."""

    id: str | None = None
    """The chain id, if the probe was stored."""
    server: str
    problem: str | None = None
    """None if the server started, listed a tool, and no call failed."""
    handshake: str | None = None
    protocol_version: str | None = None
    tools: list[str] | None = None
    startup_ms: float | None = None
    """From the start of the process to its first reply. None over HTTP, and if it ignores the first request."""
    handshake_ms: float | None = None
    """One handshake with the running server. None if the only handshake also waited for the startup."""
    list_tools_ms: float | None = None
    tool: str | None = None
    first_call_ms: float | None = None
    """It includes any index that the server builds on demand."""
    query_ms: float | None = None
    """The median of `repeated_calls_ms`."""
    repeated_calls_ms: list[float] = []
    results: int | None = None
    """The number of items in the first list of a JSON `result`, else of its `- Source:` lines."""
    documents: int | None = None
    ids: list[str] | None = None
    """The `id`, `uri`, `name` or `path` of each of `results`."""
    result: str | None = None
    peak_memory_bytes: int | None = None
    """Of the server's largest process. None over HTTP, if it had to be killed, and under about 10 MB on Linux."""


def read_probe(events: list[Event], chain_id: str | None = None) -> Probe:
    """Return the result of the probe recorded in `events`. `chain_id` is None if it was not stored."""
    header = decode_records(events, ProbeHeader)[0]
    seal = find_last_record(events, Seal) or Seal(ending="interrupted")
    problem = seal.detail or (None if seal.ending == "finished" else seal.ending)
    probe = Probe(id=chain_id, server=header.server, problem=problem)
    if connections := group_processes(events):
        # A server that exits on server/discover is restarted, so only the last connection counts.
        _add_connection(probe, connections[-1], header.document_pattern)
    return probe


def _add_connection(probe: Probe, connection: Process, document_pattern: str | None) -> None:
    server = McpServer(name=probe.server)
    calls = parse_connection(connection, server)
    probe.tools = server.tools
    probe.peak_memory_bytes = connection.exit.peak_memory_bytes
    startup_calls = []
    if calls and not connection.start.command[0].startswith(("http://", "https://")):
        first_call = calls[0]
        if first_call.start and first_call.duration_ms is not None:
            probe.startup_ms = round(
                (first_call.start - connection.start_event.time) / 1000 + first_call.duration_ms, 3
            )
            startup_calls = [first_call]
        else:
            startup_calls = calls
    _add_handshake(probe, calls, startup_calls)
    if list_calls := _select_successful_calls(calls, "tools/list"):
        probe.list_tools_ms = round(sum(call.duration_ms or 0 for call in list_calls), 3)
    if tool_calls := _select_successful_calls(calls, "tools/call"):
        _add_tool_calls(probe, tool_calls, document_pattern)


def _select_successful_calls(calls: list[McpCall], *methods: str) -> list[McpCall]:
    return [call for call in calls if call.method in methods and call.duration_ms is not None and not call.failed]


def _add_handshake(probe: Probe, calls: list[McpCall], startup_calls: list[McpCall]) -> None:
    """Set the handshake fields of `probe`. The durations of `startup_calls` may include the server's startup."""
    for call in _select_successful_calls(calls, *HANDSHAKE_METHODS):
        result = decode_json(call.result or "", dict[str, Unvalidated])
        version = as_string(get_nested(result, "protocolVersion"))
        supported_versions = get_nested(result, "supportedVersions")
        if not version and isinstance(supported_versions, list):
            version = max(map(str, supported_versions), default=None)
        if version:
            probe.handshake = call.method
            probe.protocol_version = version
            probe.handshake_ms = None if call in startup_calls else call.duration_ms


def _add_tool_calls(probe: Probe, calls: list[McpCall], document_pattern: str | None) -> None:
    first_call, *repeated_calls = calls
    probe.tool = first_call.tool
    probe.first_call_ms = first_call.duration_ms
    probe.result = first_call.result
    probe.repeated_calls_ms = [call.duration_ms for call in repeated_calls if call.duration_ms is not None]
    probe.query_ms = round(median(probe.repeated_calls_ms), 3) if repeated_calls else None
    text = first_call.result or ""
    probe.documents = count_documents([text], document_pattern)
    if (items := _find_result_list(text)) is not None:
        probe.results = len(items)
        probe.ids = [item_id for item in items if (item_id := _get_item_id(item)) is not None]
    elif source_lines := [line.strip() for line in text.splitlines() if line.strip().startswith(_SOURCE_PREFIX)]:
        probe.results = len(source_lines)
        probe.ids = [line.removeprefix(_SOURCE_PREFIX).strip() for line in source_lines]


def _find_result_list(text: str) -> list[Unvalidated] | None:
    """Return `text` decoded if it is a JSON array, its first array value if it is a JSON object, else None."""
    values = [decode_json(text, list[Unvalidated]), *(decode_json(text, dict[str, Unvalidated]) or {}).values()]
    return next((value for value in values if isinstance(value, list)), None)


def _get_item_id(item: Unvalidated) -> str | None:
    values = (item, *(get_nested(item, key) for key in _ID_KEYS))
    return next((str(value) for value in values if isinstance(value, str | int)), None)
