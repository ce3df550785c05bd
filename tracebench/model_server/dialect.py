"""The conventions of a client that the scripted model must know: its headers, prompt markers and tool names."""

import re
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from tracebench.errors import TracebenchError
from tracebench.model_server.protocols.base import Json, ModelProtocol, Reply, Request
from tracebench.suite.script import Call, Step

SIDE_REQUEST_STEP = Step(text="Nothing to add.")
"""The reply to a side request, such as a summary or a title, whose content does not matter."""

_SHELL_TOOL = re.compile(r"bash|shell|terminal|command|exec", re.IGNORECASE)


class ScriptError(TracebenchError):
    """A step of the script cannot be served."""


class RequestInfo(Struct, kw_only=True):
    """The properties of a request that depend on the client's conventions."""

    thread: Literal["main", "subagent", "side", "addon"] = "main"
    agent_id: str = ""
    """Distinguishes concurrent subagents."""
    forced_step: Step | None = None
    """A reply that the client itself requires, such as a summary. It does not consume a step of the script."""
    mcp_results: list[str] = []
    memory_texts: list[str] = []


class Dialect:
    """How one client talks to its model. The defaults suit a client of which nothing is known."""

    protocol: ModelProtocol | None = None
    """The only protocol that the client uses, so that a request in another is the add-on's. None if it uses any."""

    def inspect_request(self, request: Request, headers: Mapping[str, str]) -> RequestInfo:
        """Return the client-specific properties of `request`. The names in `headers` are in lower case."""
        return RequestInfo()

    def create_shell_call(self, request: Request, command: str) -> Call:
        """Return a call that runs `command` in the client's shell tool."""
        for tool, schema in request.tools.items():
            for parameter in ("command", "cmd"):
                if _SHELL_TOOL.search(tool) and schema.get("properties", {}).get(parameter, {}).get("type") == "string":
                    return Call(tool=tool, input={parameter: command})
        raise ScriptError("The script has a `shell` step, but the request offers no shell tool. Use `calls`.")

    def create_mcp_call(self, request: Request, server: str, tool: str, arguments: Json) -> Call:
        """Return a call to `tool` of the MCP server `server`."""
        raise ScriptError("The script has an `mcp` step, but this client's tool names are unknown. Use `calls`.")

    def create_delegate_call(self, request: Request, prompt: str) -> Call:
        """Return a call that starts a subagent with `prompt`."""
        raise ScriptError("The script has a `delegate` step, but this client's tool names are unknown. Use `calls`.")

    def adapt_subagent_answer(self, reply: Reply) -> Reply:
        """Return a subagent's final `reply` in the form that the client requires."""
        return reply
