"""How Gemini CLI uses the generateContent protocol."""

import re
from collections.abc import Mapping

from tracebench.model_server.dialect import SIDE_REQUEST_STEP, Dialect, RequestInfo
from tracebench.model_server.protocols import gemini
from tracebench.model_server.protocols.base import (
    Json,
    Reply,
    Request,
    get_content_text,
)
from tracebench.suite.script import Call, Step

_MEMORY = re.compile(r"--- Context from: [^\n]*/memory/MEMORY\.md ---\n(.*?)--- End of Context from", re.DOTALL)
_RESULT_MARKUP = re.compile(r"</?untrusted_context>\n?|<hook_context>.*", re.DOTALL)
_SUBAGENT_ANSWER_TOOL = "complete_task"
# The reply to the router, which selects a model if none is configured.
_ROUTER_STEP = Step(text='{"complexity_reasoning": "Scripted.", "complexity_score": 11}')


class GeminiDialect(Dialect):
    protocol = gemini

    def inspect_request(self, request: Request, headers: Mapping[str, str]) -> RequestInfo:
        body = request.body
        info = RequestInfo(
            mcp_results=[
                _RESULT_MARKUP.sub("", result.text) for result in request.tool_results if result.tool.startswith("mcp_")
            ],
            memory_texts=_MEMORY.findall(f"{request.system_prompt}\n{request.text}"),
        )
        if not request.tools:
            expects_json = body.get("generationConfig", {}).get("responseMimeType") == "application/json"
            info.thread = "side"
            info.forced_step = _ROUTER_STEP if expects_json else SIDE_REQUEST_STEP
        elif _SUBAGENT_ANSWER_TOOL in request.tools:
            info.thread = "subagent"
            # No header identifies a subagent, so its prompt serves as its id.
            info.agent_id = get_content_text(body["contents"][0]["parts"])
        return info

    def create_shell_call(self, request: Request, command: str) -> Call:
        return Call(tool="run_shell_command", input={"command": command})

    def create_mcp_call(self, request: Request, server: str, tool: str, arguments: Json) -> Call:
        return Call(tool=re.sub(r"[^\w.:-]", "_", f"mcp_{server}_{tool}"), input=arguments)

    def create_delegate_call(self, request: Request, prompt: str) -> Call:
        return Call(tool="invoke_agent", input={"agent_name": "generalist", "prompt": prompt})

    def adapt_subagent_answer(self, reply: Reply) -> Reply:
        call = Call(tool=_SUBAGENT_ANSWER_TOOL, input={"result": {"response": reply.text}})
        return Reply(text="", calls=[call], usage=reply.usage)
