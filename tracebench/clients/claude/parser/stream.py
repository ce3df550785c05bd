"""The reader of Claude Code's stream."""

from msgspec.structs import asdict

from tracebench.clients.claude.parser.conversation import SYNTHETIC_MODEL, Conversation, Request
from tracebench.clients.claude.parser.schema import (
    STREAM_DECODER,
    Assistant,
    PartialMessage,
    Result,
    System,
    Usage,
    User,
)
from tracebench.jsonl import ParseCounts, as_list, as_string, get_nested, parse_timestamp
from tracebench.log.events import Event
from tracebench.trajectory import HookCall

# Most lines of a stream with partial messages. They are skipped undecoded: an `assistant` line repeats their content.
_CONTENT_BLOCK_PREFIX = b'{"type":"stream_event","event":{"type":"content_block_'
_MAX_TOOL_USE_COUNT = 1_000_000


class Stream(Conversation):
    def __init__(self, events: list[Event], counts: ParseCounts) -> None:
        super().__init__()
        self.inits: list[System] = []
        self.results: list[Result] = []
        self.hooks: dict[str, HookCall] = {}
        self.call_id_by_subagent: dict[str, str | None] = {}
        """The id of the tool call that started each subagent."""
        self.tool_use_counts: dict[str, int] = {}
        """The number of tool calls that the client reported for each subagent."""
        self.last_result_order = self.last_init_order = self.last_suggestion_order = self.last_compaction_order = -1
        self.previous_result_order = -1
        self.error: str | None = None
        """The last API error, or None if a response followed it."""
        self.is_resumed: bool | None = None
        """Whether the first turn continued an earlier session. None if nothing shows it."""
        self.answering_models: dict[str, None] = {}
        """The models that answered the main conversation, as an ordered set."""
        self._hook_start_times: dict[str, int | None] = {}
        self._result_ids: set[str | None] = set()
        self._last_message_order = -1
        self._current_request: Request | None = None
        events = [event for event in events if not event.data.startswith(_CONTENT_BLOCK_PREFIX)]
        for order, time, line in STREAM_DECODER.decode_stream(events, counts):
            if type(line) is Assistant:
                self._handle_assistant(line, order, time or parse_timestamp(line.timestamp))
            elif type(line) is User:
                self._handle_user(line, order, time or parse_timestamp(line.timestamp))
            elif type(line) is PartialMessage:
                self._handle_partial_message(line, order)
            elif type(line) is System:
                self._handle_system(line, order, time)
            elif type(line) is Result:
                if not self._is_extra_result(line, events[order], events[self.last_result_order]):
                    self._handle_result(line, order)
            else:
                self.last_suggestion_order = order

    def _handle_assistant(self, line: Assistant, order: int, time: int | None) -> None:
        self._last_message_order = order
        if line.message.model == SYNTHETIC_MODEL:
            self.error = as_string(line.error)
            return
        self.error = None
        request = self.add_assistant_message(line.message, line.agent_id or line.parent_tool_use_id, order, time)
        if request.agent is None and (model := as_string(line.message.model)):
            self.answering_models[model] = None
        if line.aborted:
            request.is_aborted = True

    def _handle_user(self, line: User, order: int, time: int | None) -> None:
        self._last_message_order = order
        agent = line.agent_id or line.parent_tool_use_id
        self.add_user_message(line.message, agent, order, time, is_synthetic=bool(line.is_synthetic))
        for metadata in as_list(line.tool_result_meta):
            if get_nested(metadata, "refused_by"):
                self.mark_refused(get_nested(metadata, "id"))

    def _handle_partial_message(self, line: PartialMessage, order: int) -> None:
        if line.parent_tool_use_id:
            return
        event = line.event
        request = self._current_request
        if event.type == "message_start" and event.message:
            self._current_request = self.find_request(event.message, None) or self.add_request(
                event.message.id, Request(event.message.usage, None, order, is_streamed=True)
            )
        elif event.type == "message_delta" and event.usage and request and request.usage:
            updates = {key: value for key, value in asdict(event.usage).items() if value is not None}
            request.usage = Usage(**asdict(request.usage) | updates)
            request.has_stop_reason = True

    def _is_extra_result(self, line: Result, event: Event, last_result_event: Event) -> bool:
        """Return whether `line` follows a turn's result but ends no turn, as for a queued item that is no prompt."""
        return (
            line.num_turns == 0
            and not line.local_command
            and self.last_result_order > max(self.last_init_order, self._last_message_order)
            and line.session_id == self.results[-1].session_id
            and (event.turn, event.origin) == (last_result_event.turn, last_result_event.origin)
        )

    def _handle_result(self, line: Result, order: int) -> None:
        if line.uuid and line.uuid in self._result_ids:
            return
        self._result_ids.add(line.uuid)
        self.results.append(line)
        self.previous_result_order, self.last_result_order = self.last_result_order, order
        for denial in as_list(line.permission_denials):
            self.mark_refused(get_nested(denial, "tool_use_id"))

    def _handle_system(self, line: System, order: int, time: int | None) -> None:
        if line.subtype == "init":
            self.inits.append(line)
            self.last_init_order = order
        elif line.subtype in ("hook_started", "hook_response"):
            self._handle_hook(line, time)
        elif line.subtype == "compact_boundary":
            self.last_compaction_order = order
        elif line.subtype == "api_retry":
            self.error = f"API status {line.error_status!s:.20}: {as_string(line.error) or 'error'}"
        elif line.subtype == "permission_denied":
            self.mark_refused(line.tool_use_id)
        elif task_id := as_string(line.task_id):
            if line.task_type in ("local_agent", "local_workflow"):
                self.call_id_by_subagent.setdefault(task_id, as_string(line.tool_use_id))
            use_count = get_nested(line.usage, "tool_uses")
            if type(use_count) is int and use_count < _MAX_TOOL_USE_COUNT:
                self.tool_use_counts[task_id] = max(use_count, self.tool_use_counts.get(task_id, 0))

    def _handle_hook(self, line: System, time: int | None) -> None:
        hook_id = as_string(line.hook_id) or ""
        name = as_string(line.hook_name) or ""
        event = as_string(line.hook_event) or ""
        line_time = parse_timestamp(line.written_at)
        if name == "SessionStart:resume" and not self.results:
            self.is_resumed = True
        call = self.hooks.setdefault(hook_id, HookCall(origin=hook_id, name=name, event=event, start=time))
        start_time = self._hook_start_times.setdefault(hook_id, line_time if line.subtype == "hook_started" else None)
        if line.subtype != "hook_response":
            return
        call.duration_ms = (line_time - start_time) / 1000 if line_time and start_time else None
        # For an HTTP hook, `exit_code` is the HTTP status.
        exit_code = line.exit_code if type(line.exit_code) is int and abs(line.exit_code) < 1000 else None
        call.exit_code = 0 if line.outcome == "success" else exit_code
        call.timed_out = line.outcome == "cancelled"
        call.output = as_string(line.stdout) or ""
        call.stderr = as_string(line.stderr) or ""
