"""The reader of the stream of one or more `codex exec --json` processes."""

import re

from tracebench.clients.codex.parser.schema import (
    STREAM_DECODER,
    Error,
    Item,
    ItemCompleted,
    ItemStarted,
    ThreadStarted,
    TurnCompleted,
    TurnStarted,
    convert_item,
    set_result,
)
from tracebench.jsonl import ParseCounts, as_string, get_nested
from tracebench.log.events import Event
from tracebench.trajectory import Message, Tokens, ToolCall

_REROUTE_WARNING = re.compile(r"model rerouted: (\S+) -> (\S+)")


class Stream:
    def __init__(self, events: list[Event], counts: ParseCounts) -> None:
        self.totals_by_thread: dict[str, list[Tokens | None]] = {}
        """The thread's usage after each turn, cumulative also across `exec resume`. None for an unfinished turn."""
        self.thread_id = ""
        self.messages: list[Message] = []
        self.calls: list[ToolCall] = []
        self.unfinished_calls: dict[str, ToolCall] = {}
        self.has_subagents = False
        """Can be true without a `spawn_agent` call: some versions print only the `wait` call."""
        self.is_completed = False
        self.answer: str | None = None
        self.error: str | None = None
        """The last error, or None if model output followed it."""
        self.has_model_output = False
        """The last turn has an item from the model."""
        self.rerouted_models: list[str] = []
        """The requested model and the one that answered instead, if the provider rerouted a request."""
        self._call_by_item_id: dict[str, ToolCall | None] = {}
        self._is_in_turn = False
        for order, time, line in STREAM_DECODER.decode_stream(events, counts):
            if isinstance(line, ItemStarted):
                self._handle_item(line.item, order, time, is_final=isinstance(line, ItemCompleted))
            elif isinstance(line, ThreadStarted):
                self.thread_id = line.thread_id
                self._call_by_item_id = {}  # Item ids restart in every process.
                self.is_completed = self._is_in_turn = False
                self.error = None
            elif isinstance(line, TurnStarted):
                self._start_turn()
            elif isinstance(line, TurnCompleted):
                self._complete_turn(line.usage.to_tokens())
            elif isinstance(line, Error):
                self.error = as_string(line.message)
            else:
                self.error = as_string(get_nested(line.error, "message")) or self.error or "The turn failed."
                self.is_completed = self._is_in_turn = False

    def _start_turn(self) -> None:
        if not self._is_in_turn:
            self.totals_by_thread.setdefault(self.thread_id, []).append(None)
            self._is_in_turn = True
            self.is_completed = self.has_model_output = False
            self.answer = None

    def _complete_turn(self, cumulative_tokens: Tokens) -> None:
        if not self.is_completed:
            self._start_turn()
        totals = self.totals_by_thread[self.thread_id]
        # After a blocked prompt, Codex prints zeros instead of the thread's cumulative usage.
        is_blocked = cumulative_tokens.total == 0 and not self.has_model_output and len(totals) > 1
        totals[-1] = totals[-2] if is_blocked else cumulative_tokens
        self.is_completed = True
        self._is_in_turn = False

    def _handle_item(self, item: Item, order: int, time: int | None, *, is_final: bool) -> None:
        if item.type == "error":  # A warning, which can precede the turn.
            if match := _REROUTE_WARNING.match(as_string(item.message) or ""):
                self.rerouted_models = list(match.groups())
            return
        if not self.is_completed:
            self._start_turn()
        self.has_model_output = True
        self.error = None
        item_id = item.id or f"line-{order}"
        if item.type == "agent_message":
            if is_final and item_id not in self._call_by_item_id and (text := as_string(item.text)) is not None:
                self._call_by_item_id[item_id] = None
                self.messages.append(Message(role="assistant", text=text, time=time, order=order))
                if item.phase != "commentary" and (text.strip() or self.answer is None):
                    self.answer = text
            return
        call = self._call_by_item_id.get(item_id)
        if call is None and (call := convert_item(item, order, time)):
            call.id = f"{len(self.calls) + 1}:{item_id}"
            self._call_by_item_id[item_id] = self.unfinished_calls[call.id] = call
            self.calls.append(call)
        if call:
            call.line_indices += (order,)
        if call and is_final:
            if item.query:  # A web search starts before its query is known.
                call.target = as_string(item.query)
                call.input = {"query": call.target}
            set_result(call, item, time)
            self.unfinished_calls.pop(call.id, None)
            self.has_subagents |= item.type == "collab_tool_call" and item.status != "failed"
