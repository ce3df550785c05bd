"""How Claude Code uses the Anthropic Messages protocol."""

import re
from collections.abc import Mapping

from tracebench.model_server.dialect import SIDE_REQUEST_STEP, Dialect, RequestInfo
from tracebench.model_server.protocols import anthropic
from tracebench.model_server.protocols.base import (
    Json,
    Request,
    get_content_text,
)
from tracebench.suite.script import Call, Step

_QUOTED_MEMORY = re.compile(r"auto-memory, persists across conversations\):\n\n.*\n\n((?:>.*\n?)+)")


class ClaudeDialect(Dialect):
    protocol = anthropic

    def inspect_request(self, request: Request, headers: Mapping[str, str]) -> RequestInfo:
        info = RequestInfo(
            agent_id=headers.get("x-claude-code-agent-id", ""),
            forced_step=_get_side_request_step(request),
            mcp_results=[
                # The client appends system reminders to the last result.
                result.text.partition("<system-reminder>")[0]
                for result in request.tool_results
                if result.tool.startswith("mcp__") and not result.is_error
            ],
            memory_texts=[re.sub(r"(?m)^> ?", "", quoted) for quoted in _QUOTED_MEMORY.findall(request.text)],
        )
        if info.forced_step:
            info.thread = "side"
        elif info.agent_id:
            info.thread = "subagent"
        return info

    def create_shell_call(self, request: Request, command: str) -> Call:
        return Call(tool="Bash", input={"command": command})

    def create_mcp_call(self, request: Request, server: str, tool: str, arguments: Json) -> Call:
        return Call(tool=re.sub(r"[^\w-]", "_", f"mcp__{server}__{tool}"), input=arguments)

    def create_delegate_call(self, request: Request, prompt: str) -> Call:
        options = {"description": "Scripted task", "subagent_type": "general-purpose", "run_in_background": False}
        return Call(tool="Agent", input={"prompt": prompt, **options})


def _get_side_request_step(request: Request) -> Step | None:
    """Return the reply if `request` is a side request, else None. Its prompt shows which reply it needs."""
    user_messages = [message for message in request.body["messages"] if message["role"] == "user"]
    last_prompt = get_content_text(user_messages[-1]["content"])
    if "You are verifying a stop condition" in request.system_prompt:
        return Step(calls=[Call(tool="StructuredOutput", input={"ok": True})])
    if "You are evaluating a hook" in request.system_prompt:
        return Step(text='{"ok":true}')
    if "CRITICAL: Respond with TEXT ONLY" in last_prompt:
        # The client repeats a compaction whose reply lacks these tags.
        return Step(text=f"<summary>{SIDE_REQUEST_STEP.text}</summary>")
    if "SUGGESTION MODE" in last_prompt or not request.tools:
        return SIDE_REQUEST_STEP
    return None
