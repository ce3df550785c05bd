"""How OpenCode talks to its model. It uses the protocol of the model's provider."""

import re
from collections.abc import Mapping

from tracebench.model_server.dialect import SIDE_REQUEST_STEP, Dialect, RequestInfo
from tracebench.model_server.protocols.base import Json, Request
from tracebench.suite.script import Call

# The name of an MCP tool is SERVER_TOOL. Of the built-in tools, only these have an underscore.
_BUILTIN_TOOLS = ("apply_patch", "plan_enter", "plan_exit")


class OpenCodeDialect(Dialect):
    def inspect_request(self, request: Request, headers: Mapping[str, str]) -> RequestInfo:
        results = (result for result in request.tool_results if "_" in result.tool and not result.is_error)
        info = RequestInfo(mcp_results=[result.text for result in results if result.tool not in _BUILTIN_TOOLS])
        if not request.tools:
            info.thread = "side"
            info.forced_step = SIDE_REQUEST_STEP
        elif "x-parent-session-id" in headers:
            info.thread = "subagent"
            info.agent_id = headers["x-opencode-session-id"]
        return info

    def create_shell_call(self, request: Request, command: str) -> Call:
        return Call(tool="bash", input={"command": command})

    def create_mcp_call(self, request: Request, server: str, tool: str, arguments: Json) -> Call:
        return Call(tool=re.sub(r"[^\w-]", "_", f"{server}_{tool}", flags=re.ASCII), input=arguments)

    def create_delegate_call(self, request: Request, prompt: str) -> Call:
        return Call(tool="task", input={"description": "Scripted task", "prompt": prompt, "subagent_type": "general"})
