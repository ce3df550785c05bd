"""The `Parser` interface that each client implements, its input, and helpers for building a trajectory."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from msgspec import Struct, field

from tracebench.jsonl import ParseCounts, Unvalidated, limit_depth
from tracebench.log.events import Event
from tracebench.log.processes import Process
from tracebench.log.records import Instrumentation, InstrumentedHook
from tracebench.parsers.spans import Span
from tracebench.trajectory import (
    Failure,
    HookCall,
    Injection,
    Message,
    ModelCall,
    Part,
    Thread,
    ToolCall,
    ToolKind,
    Trajectory,
)

ToolTable = dict[str, tuple[ToolKind, str]]
"""Maps a tool name to its kind and to the input key that holds its path, query or command."""
SourceChannel = Literal["instructions", "skill", "memory", "hook"]

_MAX_DETAIL_LENGTH = 500
# The first matching pattern wins.
_FAILURE_PATTERNS: dict[Failure, str] = {
    "error": r"\bMCP\b",  # An MCP server's 401 is not an authentication failure of the client.
    "quota": (
        r"quota|(usage|spend|spending|budget).(limit|cap)|credit.balance|billing|hit your .{0,30}(limit|budget)"
        r"|out of (extra )?usage|(out.of|insufficient|no|more).(\w+ ){0,2}(credits?|funds|balance)\b"
        r"|credits? (are|is) (depleted|exhausted)|budget (has been )?exceeded|payment.required|\b402\b"
    ),
    "authentication": r"\b401\b|authenticat|unauthori[sz]ed|api.?key|auth method|not (logged|signed) in|/login",
}


class ParserInput(Struct, kw_only=True):
    """The events of one phase that a client's parser reads."""

    stream: list[Event]
    """The stdout lines of all client processes, in order."""
    session_files: list[Event]
    ancestor_files: list[Event] = []
    """For an imported fork, the session file of the session whose history it copied."""
    client_processes: list[Process]
    """The client processes, without their stdout. Empty for an imported capture."""
    instrumentation: Instrumentation | None
    counts: ParseCounts = field(default_factory=ParseCounts)
    """An output: the parser counts here the lines that it could not decode."""


class CaptureFormat(Struct, kw_only=True):
    """Which client wrote a capture file, and for which session."""

    client: str
    is_session_file: bool = False
    """False for a stream."""
    session_id: str | None = None
    is_subagent: bool = False
    parent_session_id: str | None = None
    """The session that started the subagent, if the file names it."""
    forked_from_id: str | None = None
    """The session whose history the file starts with, if the file names it."""
    is_tentative: bool = False
    """Other clients write such a line too, so this result applies only if no line of the file is conclusive."""


class History(Struct):
    """What identifies the main conversation in a session file, by which a fork is matched to its parent."""

    session_id: str | None = None
    """The id of the session that wrote the file. Copied lines can have another."""
    records: list[tuple[str | None, int | None]] = []
    """The id and the time of each line. A copy keeps both."""


class Source(NamedTuple):
    """Text that a client added to a request, with the file, skill or hook event that it came from."""

    channel: SourceChannel
    origin: str
    text: str


class Parser(Struct, kw_only=True):
    """The reading side of one client: how to parse and detect its output, and how it treats an add-on."""

    parse_phase: Callable[[ParserInput], Trajectory]
    """Return the trajectory, with `injections` from the session files and `hooks` from the stream."""

    detect: Callable[[dict[str, Unvalidated]], CaptureFormat | None] | None = None
    """Return the format of a file that contains this JSON line, or None if the line does not identify the client.

    If the field is None, users must name the client, and any file is accepted as its stream.
    """
    read_history: Callable[[bytes], History] | None = None
    """Return the history in a session file. Only for a client whose forks do not name their parent."""
    unrecorded_session_files: tuple[str, ...] = ()
    """Globs, relative to HOME, of files that hold the text of sessions but are not stored in the log."""
    has_cumulative_usage: bool = False
    """The stream of a resumed session includes earlier turns in its usage, and only a session file separates them."""

    get_hook_context: Callable[[HookCall], Iterable[str]] = lambda _: ()
    """Return the texts from a hook call that the client sends to the model."""
    get_hook_timeout_seconds: Callable[[str, float | None], float] = lambda _event, timeout: timeout or math.inf
    """Return the effective timeout of a hook, from its event and its configured timeout."""
    hook_events: tuple[str, ...] = ()
    """Every hook event of the client, or none if they are not known."""
    start_events: tuple[str, ...] = ()
    """The hook events that fire when a session or a prompt starts."""
    every_turn_events: tuple[str, ...] = ("UserPromptSubmit", "Stop", "BeforeAgent", "AfterAgent")
    """The hook events that take no matcher, so that their hooks are expected to fire in every completed turn.

    The default has the names of several clients, to detect a hooks file that was written for a different one.
    """
    non_blocking_events: tuple[str, ...] = ("SessionStart", "SessionEnd")
    """The hook events on which exit code 2 is a failure, because there is nothing to block."""
    max_context_bytes: int | None = None
    """The size up to which hook context reaches the model untruncated."""
    truncate_context: Callable[[HookCall, str], str | None] = lambda _call, _text: None
    """Return the part of a longer context that reaches the model, or None if the hook call does not determine it."""
    is_hook_in_stream: Callable[[InstrumentedHook], bool] = lambda _: False
    """Return whether the stream can report every call of the hook."""
    load_memory: Callable[[str, str], str | None] = lambda _filename, _text: None
    """Return the part of a native memory file that the client loads at session start, from its name and text."""
    tool_search_name: str | None = None
    """The tool with which the model loads deferred tool definitions."""
    subagent_report: re.Pattern[str] | None = None
    """Matches the start of a message or tool result that relays a subagent's answer, other than a delegation's."""

    tools: ToolTable = {}
    """Classifies the tool calls in the recorded traffic, which are used if `parse_phase` leaves `tool_calls` None."""
    refusal_prefixes: tuple[str, ...] = ()
    """The result of a tool call in the traffic starts with one of these if the client's permissions refused it."""
    has_provider_call_ids: bool = False
    """The ids of its tool calls are those in the traffic, so the calls that the client omits can be added."""
    session_header: str = ""
    """The request header that has the id of the client's session."""
    id_patterns: tuple[str, ...] = ()
    """Regular expressions whose one group matches an id that the client generates, and that the model may repeat."""
    volatile_patterns: tuple[str, ...] = ()
    """Likewise for the client's other values that differ between runs, which a playback does not compare."""
    get_thread: Callable[[ModelCall], tuple[Thread, str | None]] = lambda _: ("main", None)
    """Return the thread of one of the client's requests and, for a subagent, its id if that is known."""
    iter_sources: Callable[[Part], Iterable[Source]] = lambda _: ()
    """Return the texts in a part of a request whose source the client marked."""
    iter_spans: Callable[[Part], Iterable[Span]] = lambda _: ()
    """Return the exact ranges of such texts and of the client's marks, for the profile. The first of two applies."""


def create_tool_call(
    tools: ToolTable,
    call_id: str,
    name: str,
    arguments: Unvalidated,
    order: int,
    time: int | None,
    agent: str | None = None,
) -> ToolCall:
    """Return a call of the tool `name`, with its kind and target from `tools` or from an `mcp__SERVER__TOOL` name."""
    kind, target_key = tools.get(name) or ("other", "")
    target = arguments.get(target_key) if type(arguments) is dict else None
    call = ToolCall(
        id=call_id, name=name, kind=kind, input=limit_depth(arguments), agent=agent, start=time, order=order
    )
    if type(target) is str:
        call.target = target
    elif name.startswith("mcp__"):
        call.kind = "mcp"
        call.server, _, call.tool = name.removeprefix("mcp__").partition("__")
    return call


def create_hook_injection(text: str, event: str, time: int | None) -> Injection:
    """Return hook context that a session file contains. `event` is "" if the file does not name the hook event."""
    return Injection(channel="hook", origin=event, text=text, time=time)


def set_failure(trajectory: Trajectory, detail: str, failure: Failure | None = None) -> None:
    """Record why the last turn did not complete. If `failure` is None, classify it from the message `detail`."""
    detail = detail.strip()[:_MAX_DETAIL_LENGTH]
    matches = (name for name, pattern in _FAILURE_PATTERNS.items() if re.search(pattern, detail, re.IGNORECASE))
    trajectory.failure = failure or next(matches, "error")
    trajectory.failure_detail = detail


def set_no_reply_failure(trajectory: Trajectory) -> None:
    detail = "The turn ended with no reply from the model, as it does when a hook blocks the prompt."
    set_failure(trajectory, detail, "blocked")


def find_last_reply(messages: list[Message], after_order: int = -1) -> str | None:
    """Return the main conversation's last non-blank reply after its last prompt and `after_order`, or None."""
    for message in reversed(messages):
        if message.agent is not None:
            continue
        if message.role == "user" or message.order <= after_order:
            break
        if message.text.strip():
            return message.text
    return None


def sort_by_time(trajectory: Trajectory) -> None:
    """Sort and renumber the injections, messages and tool calls of `trajectory` by time, unless one has no time."""
    timed_items: list[tuple[int | None, Message | ToolCall | Injection]] = [
        *((injection.time, injection) for injection in trajectory.injections or ()),
        *((message.time, message) for message in trajectory.messages),
        *((call.start, call) for call in trajectory.tool_calls or ()),
    ]
    if any(time is None for time, _ in timed_items):
        return
    for order, (_, item) in enumerate(sorted(timed_items, key=lambda pair: (pair[0], pair[1].order))):
        item.order = order
    for items in (trajectory.injections, trajectory.messages, trajectory.tool_calls):
        if items:
            items.sort(key=lambda item: item.order)
