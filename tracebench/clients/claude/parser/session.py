"""The reader of Claude Code's session files: one for the main conversation, and one per subagent."""

from collections.abc import Iterable

from tracebench.clients.claude.parser.conversation import SYNTHETIC_MODEL, Conversation
from tracebench.clients.claude.parser.history import iter_session_lines
from tracebench.clients.claude.parser.hooks import TEXT_CONTEXT_EVENTS
from tracebench.clients.claude.parser.schema import (
    AnySessionLine,
    Attachment,
    CostState,
    SessionAssistant,
    SessionAttachment,
    SessionUser,
    ToolUseResult,
    sum_model_usage,
)
from tracebench.clients.claude.parser.usage import discard_zero_usage
from tracebench.jsonl import ParseCounts, as_list, as_string, get_nested, parse_timestamp, to_json_text
from tracebench.log.events import Event
from tracebench.parsers.base import create_hook_injection, find_last_reply, set_failure
from tracebench.parsers.hooks import get_background_context
from tracebench.tokens import (
    UNKNOWN_TOKENS,
    as_amount,
    drop_zero_or_unknown,
    subtract_tokens,
    sum_if_known,
    sum_tokens,
)
from tracebench.trajectory import Injection, Tokens, ToolCall, Trajectory

_STOP_FEEDBACK_PREFIX = "Stop hook feedback:\n"
_LOCAL_COMMAND_PREFIXES = ("<command-", "<local-command-", "<bash-", "<user-memory-input>")
_FILLER_REPLY = "No response requested."
_INTERRUPTION_PREFIX = "[Request interrupted"
# Some versions start subagents with this prompt, only to fill the prompt cache.
_WARMUP_PROMPT = "Warmup"


class Session(Conversation):
    def __init__(self, files: Iterable[Event], counts: ParseCounts, ancestor_files: Iterable[Event] = ()) -> None:
        super().__init__()
        self.injections: list[Injection] = []
        self._is_compacted = self.has_copied_lines = False
        self._agent_by_line_id: dict[str | None, str] = {}
        self._inline_agent = "subagent"
        self._prompt_by_agent: dict[str, str] = {}
        self._last_line: SessionAssistant | SessionUser | None = None
        self._last_reply: SessionAssistant | None = None
        self._cost_by_session: dict[str | None, CostState | None] = {}
        """None for a session that has a response after its last `cost-state` line."""
        for order, (line, is_copy) in enumerate(iter_session_lines(files, ancestor_files, counts)):
            if is_copy:
                self.has_copied_lines = True
                continue
            time = parse_timestamp(line.timestamp)
            agent = line.agent_id or (self._identify_inline_agent(line) if line.is_sidechain is True else None)
            if isinstance(line, SessionAssistant):
                self._handle_assistant(line, agent, order, time)
            elif isinstance(line, SessionUser):
                self._handle_user(line, agent, order, time)
            elif isinstance(line, SessionAttachment):
                event = as_string(line.attachment.hook_event) or ""
                for text in _extract_hook_context(line.attachment):
                    self.injections.append(create_hook_injection(text, event, time))
            elif isinstance(line, CostState):
                self._cost_by_session[line.session_id] = line
            elif line.subtype == "compact_boundary":
                self._is_compacted = True
        self._link_subagents_by_prompt()

    def _identify_inline_agent(self, line: AnySessionLine) -> str:
        """Return an id for the subagent of `line`. Older versions give it none, but chain its lines to its prompt."""
        if line.uuid and line.parent_uuid is None:
            self._inline_agent = line.uuid
        agent = self._agent_by_line_id.get(line.parent_uuid or "", self._inline_agent)
        self._agent_by_line_id[line.uuid] = agent
        return agent

    def _link_subagents_by_prompt(self) -> None:
        linked_agents = {call.subagent for call in self.calls.values()}
        agents_by_prompt: dict[str | None, list[str]] = {}
        for agent, prompt in self._prompt_by_agent.items():
            if agent not in linked_agents:
                agents_by_prompt.setdefault(prompt, []).append(agent)
        for call in filter(_starts_subagent, self.calls.values()):
            if call.subagent is None and (agents := agents_by_prompt.get(as_string(get_nested(call.input, "prompt")))):
                call.subagent = agents.pop(0)

    def _handle_assistant(self, line: SessionAssistant, agent: str | None, order: int, time: int | None) -> None:
        if line.message.model != SYNTHETIC_MODEL:
            self.add_assistant_message(line.message, agent, order, time)
        elif line.message.text == _FILLER_REPLY:
            return
        if agent is None:
            self._last_line = self._last_reply = line
            self._cost_by_session[line.session_id] = None

    def _handle_user(self, line: SessionUser, agent: str | None, order: int, time: int | None) -> None:
        text = line.message.text
        is_synthetic = (
            line.is_meta is True or line.is_compact_summary is True or text.startswith(_LOCAL_COMMAND_PREFIXES)
        )
        self.add_user_message(line.message, agent, order, time, is_synthetic=is_synthetic)
        if agent:
            self._prompt_by_agent.setdefault(agent, text)
        for call in self._list_answered_calls(line):
            call.refused |= bool(line.tool_denial_kind)
            if call.kind == "delegate" and isinstance(line.tool_use_result, ToolUseResult):
                call.subagent = as_string(line.tool_use_result.agent_id)
        is_feedback = text.startswith(_STOP_FEEDBACK_PREFIX)
        if is_feedback:
            self.injections.append(create_hook_injection(text.removeprefix(_STOP_FEEDBACK_PREFIX), "Stop", time))
        if agent is None and (is_feedback or not is_synthetic):
            self._last_line = line

    def _list_answered_calls(self, line: SessionUser) -> list[ToolCall]:
        return [call for block in line.message.blocks if (call := self.find_call(block.tool_use_id))]

    def sum_subagent_tokens(self, agents: set[str]) -> Tokens:
        """Return the usage of `agents`. It is unknown unless each of them has a session file."""
        requests = [request for request in self.requests.values() if request.agent in agents]
        if agents != {request.agent for request in requests}:
            return UNKNOWN_TOKENS
        return sum_tokens(request.to_all_model_tokens() for request in requests)

    def to_trajectory(self) -> Trajectory:
        """Return the trajectory from the session files alone, for a capture without a stream."""
        trajectory = Trajectory(
            provider="claude", messages=self.messages, tool_calls=list(self.calls.values()), injections=self.injections
        )
        last_line = self._last_line
        if last_line is None:
            trajectory.tool_calls = trajectory.tool_calls or None
            return trajectory
        trajectory.session_id = last_line.session_id
        trajectory.cwd = as_string(last_line.cwd)
        trajectory.client_version = as_string(last_line.version)
        if self._last_reply and self._last_reply.message.model != SYNTHETIC_MODEL:
            trajectory.model = as_string(self._last_reply.message.model)
        if isinstance(last_line, SessionAssistant):
            self._add_outcome(trajectory, last_line)
        elif output_call := self._find_structured_output(last_line):
            trajectory.completed = True
            trajectory.answer = to_json_text(output_call.input)
        else:
            # After a final prompt or tool result, a request may have been in flight, so the usage stays unknown.
            return trajectory
        self._add_usage(trajectory)
        return trajectory

    def _find_structured_output(self, line: SessionUser) -> ToolCall | None:
        """Return the accepted StructuredOutput call that `line` answers. The turn ends there, with no further reply."""
        calls = self._list_answered_calls(line)
        return next((call for call in calls if call.name == "StructuredOutput" and not call.failed), None)

    def _add_outcome(self, trajectory: Trajectory, last_line: SessionAssistant) -> None:
        message = last_line.message
        if message.model == SYNTHETIC_MODEL:
            set_failure(trajectory, f"{as_string(last_line.error) or 'error'}: {message.text}")
            return
        # Many versions write a reply before its stop reason arrives.
        is_final_text = message.stop_reason is None and bool(message.text) and message.blocks[-1].type == "text"
        if is_final_text or message.stop_reason in ("end_turn", "stop_sequence"):
            trajectory.completed = True
            trajectory.answer = message.text if message.text.strip() else find_last_reply(self.messages) or ""

    def _has_all_subagents(self, agents: set[str]) -> bool:
        """Return whether every subagent that a call started has finished and is one of `agents`."""
        delegations = list(filter(_starts_subagent, self.calls.values()))
        linked_agents = {call.subagent for call in delegations if call.subagent}
        unlinked_call_count = sum(call.subagent is None for call in delegations)
        has_files = linked_agents <= agents and len(agents - linked_agents) >= unlinked_call_count
        return has_files and all(call.result is not None for call in delegations)

    def _add_usage(self, trajectory: Trajectory) -> None:
        requests = self.requests.values()
        agents = {request.agent for request in requests if request.agent}
        agents -= {agent for agent, prompt in self._prompt_by_agent.items() if prompt == _WARMUP_PROMPT}
        trajectory.parent_tokens = sum_tokens(request.to_final_tokens() for request in requests if not request.agent)
        if self._has_all_subagents(agents):
            trajectory.subagent_tokens = drop_zero_or_unknown(self.sum_subagent_tokens(agents))
            if not self._is_compacted and not self.has_tool_model_requests:
                trajectory.all_model_tokens = sum_tokens(request.to_all_model_tokens() for request in requests)

        cost_states = [state for state in self._cost_by_session.values() if state]
        reported_tokens = sum_tokens(sum_model_usage(state.model_usage) for state in cost_states)
        request_tokens = sum_tokens(request.to_tokens() for request in requests)
        # The client's cumulative totals restart at zero after a kill, and are then less than the sum of the requests.
        covers_requests = subtract_tokens(reported_tokens, request_tokens).total is not None
        # The totals of a fork include its parent's.
        if covers_requests and len(cost_states) == len(self._cost_by_session) and not self.has_copied_lines:
            trajectory.all_model_tokens = reported_tokens
            costs = (None if state.has_unknown_cost else as_amount(state.cost_usd) for state in cost_states)
            trajectory.cost_usd = sum_if_known(costs)
            trajectory.api_duration_ms = sum_if_known(as_amount(state.api_duration_ms) for state in cost_states)
        if requests:
            discard_zero_usage(trajectory)


def _starts_subagent(call: ToolCall) -> bool:
    """Return whether `call` is a delegation that ran. One that failed was rejected, unless the user interrupted it."""
    return call.kind == "delegate" and (not call.failed or (call.result or "").startswith(_INTERRUPTION_PREFIX))


def _extract_hook_context(attachment: Attachment) -> list[str]:
    if attachment.type == "hook_additional_context":
        return [text for text in map(as_string, as_list(attachment.content)) if text]
    if attachment.type == "async_hook_response":
        return get_background_context(attachment.response)
    text = as_string(attachment.content)
    if text and attachment.type == "hook_success" and attachment.hook_event in TEXT_CONTEXT_EVENTS:
        return [text]
    return []
