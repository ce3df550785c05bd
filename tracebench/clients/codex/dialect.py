"""How Codex uses the OpenAI Responses protocol.

Most models run in code mode: the only tool is `exec`, which runs JavaScript that calls the other tools as functions.
"""

import re
from collections.abc import Mapping

import msgspec

from tracebench.model_server.dialect import SIDE_REQUEST_STEP, Dialect, RequestInfo
from tracebench.model_server.protocols import openai_responses
from tracebench.model_server.protocols.base import (
    Json,
    Request,
    ToolResult,
    generate_id,
    to_json,
)
from tracebench.suite.script import Call, Step

_MEMORY = re.compile(r"=+ MEMORY_SUMMARY BEGINS =+\n(.*?)=+ MEMORY_SUMMARY ENDS =+", re.DOTALL)
_TOOL_OUTPUT = re.compile(r"(?:Script completed\n)?Wall time[^\n]*\nOutput:(.*)", re.DOTALL)
_SPAWNED_AGENT_ID = re.compile(r'"agent_id":\s*"([^"]+)"')
_TOOL_TIMEOUT_MS = 600_000


class CodexDialect(Dialect):
    protocol = openai_responses

    def inspect_request(self, request: Request, headers: Mapping[str, str]) -> RequestInfo:
        results = request.tool_results
        matches = (_TOOL_OUTPUT.match(result.text) for result in results if _is_mcp_result(result))
        info = RequestInfo(
            mcp_results=[match[1] for match in matches if match], memory_texts=_MEMORY.findall(request.text)
        )
        request_kind = msgspec.json.decode(headers.get("x-codex-turn-metadata", "{}")).get("request_kind", "turn")
        subagent_kind = headers.get("x-openai-subagent")
        if subagent_kind == "collab_spawn":
            info.thread = "subagent"
            info.agent_id = headers["thread-id"]
        if request_kind != "turn" or subagent_kind not in (None, "collab_spawn"):
            info.thread = "side"
            info.forced_step = SIDE_REQUEST_STEP
        elif "output" in request.body["input"][-1] and results[-1].tool.rpartition(".")[2] == "spawn_agent":
            # Codex waits for a subagent only if the model calls `wait_agent`.
            info.forced_step = Step(calls=[_create_wait_call(request, results[-1].text)])
        return info

    def create_shell_call(self, request: Request, command: str) -> Call:
        arguments = {"cmd": command, "yield_time_ms": 30_000}
        if _is_code_mode(request):
            return _create_exec_call(f"text(await tools.exec_command({to_json(arguments)}))")
        return Call(tool="exec_command", input=arguments)

    def create_mcp_call(self, request: Request, server: str, tool: str, arguments: Json) -> Call:
        namespace = re.sub(r"\W", "_", f"mcp__{server}")
        name = re.sub(r"\W", "_", tool)
        if _is_code_mode(request):
            return _create_exec_call(
                f"const result = await tools.{namespace}__{name}({to_json(arguments)});\n"
                "if (!result.isError) for (const part of result.content) text(part.text ?? '');"
            )
        return Call(tool=f"{namespace}.{name}", input=arguments)

    def create_delegate_call(self, request: Request, prompt: str) -> Call:
        if _is_code_mode(request):
            arguments = {"task_name": generate_id("task"), "message": prompt, "fork_turns": "none"}
            return Call(tool="collaboration.spawn_agent", input=arguments)
        return Call(tool="multi_agent_v1.spawn_agent", input={"message": prompt})


def _is_mcp_result(result: ToolResult) -> bool:
    return result.tool.startswith("mcp__") or "tools.mcp__" in result.raw_input


def _is_code_mode(request: Request) -> bool:
    return "tools" not in request.body


def _create_exec_call(javascript: str) -> Call:
    return Call(tool="exec", input=f'// @exec: {{"yield_time_ms": {_TOOL_TIMEOUT_MS}}}\n{javascript}')


def _create_wait_call(request: Request, spawn_output: str) -> Call:
    if _is_code_mode(request):
        return Call(tool="collaboration.wait_agent", input={"timeout_ms": _TOOL_TIMEOUT_MS})
    arguments = {"targets": _SPAWNED_AGENT_ID.findall(spawn_output), "timeout_ms": _TOOL_TIMEOUT_MS}
    return Call(tool="multi_agent_v1.wait_agent", input=arguments)
