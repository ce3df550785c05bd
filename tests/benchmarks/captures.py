"""The workload as each client would print it."""

import json
import random
import uuid

from tests.benchmarks.workload import CALLS

REQUESTS = CALLS + 1
DELTA_CHARS = 8


def iter_claude_lines(workload, partial=False):
    rng = random.Random(workload.reads[0][0])

    def generate_id():
        return str(uuid.UUID(int=rng.getrandbits(128)))

    def create_usage(requests=1):
        counts = {"input_tokens": workload.input_tokens * requests, "output_tokens": workload.output_tokens * requests}
        return counts | {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}

    def create_line(kind, **fields):
        return {"type": kind, **fields, "parent_tool_use_id": None, "session_id": session, "uuid": generate_id()}

    def iter_reply_lines(block, stop, delta, key, text):
        message = {"id": f"msg_{generate_id()[:18]}", "role": "assistant", "model": model, "usage": create_usage()}
        deltas = [{"type": delta, key: text[at : at + DELTA_CHARS]} for at in range(0, len(text), DELTA_CHARS)]
        start_events = [
            {"type": "message_start", "message": message | {"content": []}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": block["type"]}},
            *({"type": "content_block_delta", "index": 0, "delta": fragment} for fragment in deltas),
        ]
        stop_events = [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": create_usage()},
            {"type": "message_stop"},
        ]
        yield from (
            create_line("stream_event", event=event, api_message_id=message["id"]) for event in start_events if partial
        )
        yield create_line("assistant", message=message | {"content": [block]})
        yield from (
            create_line("stream_event", event=event, api_message_id=message["id"]) for event in stop_events if partial
        )

    session, model = generate_id(), "claude-sonnet-4-5"
    yield create_line("system", subtype="init", cwd="/repo", model=model, tools=["Read"], mcp_servers=[])
    for path, text in workload.reads:
        call = {"type": "tool_use", "id": f"toolu_{generate_id()[:18]}", "name": "Read", "input": {"file_path": path}}
        yield from iter_reply_lines(call, "tool_use", "input_json_delta", "partial_json", json.dumps(call["input"]))
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": text}
        yield create_line("user", message={"role": "user", "content": [result]})
    yield from iter_reply_lines(
        {"type": "text", "text": workload.answer}, "end_turn", "text_delta", "text", workload.answer
    )
    total = create_usage(REQUESTS)
    cost = (3 * total["input_tokens"] + 15 * total["output_tokens"]) / 1e6
    counts = {"inputTokens": total["input_tokens"], "outputTokens": total["output_tokens"], "costUSD": cost}
    by_model = {model: counts | {"cacheReadInputTokens": 0, "cacheCreationInputTokens": 0}}
    status = {"subtype": "success", "is_error": False, "terminal_reason": "completed", "result": workload.answer}
    totals = {"num_turns": REQUESTS, "duration_ms": 20 * workload.input_tokens, "total_cost_usd": cost, "usage": total}
    yield create_line("result", **status, **totals, modelUsage=by_model, model_usage_since_last_result=by_model)


def iter_codex_lines(workload):
    yield {"type": "thread.started", "thread_id": f"thread-{workload.number}"}
    yield {"type": "turn.started"}
    for step, (path, text) in enumerate(workload.reads):
        item = {"id": f"item_{step}", "type": "command_execution", "command": f"/bin/bash -lc 'cat {path}'"}
        yield {"type": "item.started", "item": item | {"aggregated_output": "", "status": "in_progress"}}
        yield {"type": "item.completed", "item": item | {"aggregated_output": text, "status": "completed"}}
    yield {"type": "item.completed", "item": {"id": "item_last", "type": "agent_message", "text": workload.answer}}
    cached = {"cached_input_tokens": 0, "cache_write_input_tokens": 0}
    yield {"type": "turn.completed", "usage": _sum_usage(workload, "input_tokens", "output_tokens") | cached}


def iter_gemini_lines(workload):
    at = {"timestamp": "2027-01-05T10:00:00.000Z"}
    yield {"type": "init", **at, "session_id": f"session-{workload.number}", "model": "gemini-2.5-pro"}
    for step, (path, text) in enumerate(workload.reads):
        call = {**at, "tool_id": f"read_{step}"}
        yield {"type": "tool_use", **call, "tool_name": "read_file", "parameters": {"file_path": path}}
        yield {"type": "tool_result", **call, "status": "success", "output": text}
    yield {"type": "message", **at, "role": "assistant", "content": workload.answer, "delta": True}
    stats = _sum_usage(workload, "input_tokens", "output_tokens")
    stats |= {"total_tokens": sum(stats.values()), "cached": 0, "tool_calls": CALLS}
    yield {"type": "result", **at, "status": "success", "stats": stats}


def iter_agy_lines(workload):
    def create_step(index, kind, **fields):
        return {
            "event": "step_update",
            "step_update": {"step_index": index, "step_type": kind, "state": "DONE"} | fields,
        }

    yield {"event": "init", "conversation_id": f"conversation-{workload.number}", "init": {}}
    yield create_step(0, "user_input")
    for index, (path, text) in enumerate(workload.reads, 1):
        yield create_step(
            index, "tool", tool_name="view_file", tool_info={"parameters": {"AbsolutePath": path}, "output": text}
        )
    usage = _sum_usage(workload, "input_tokens", "output_tokens") | {"cache_read_tokens": 0}
    yield create_step(REQUESTS, "agent_response", text_delta=workload.answer, usage=usage)
    yield {
        "event": "result",
        "result": {"status": "SUCCESS", "response": workload.answer, "num_turns": 1, "usage": usage},
    }


def iter_cursor_lines(workload):
    yield {"type": "system", "subtype": "init", "apiKeySource": "env", "session_id": f"session-{workload.number}"}
    for step, (path, text) in enumerate(workload.reads):
        call, read = {"type": "tool_call", "call_id": f"call_{step}"}, {"args": {"path": path}}
        yield call | {"subtype": "started", "tool_call": {"readToolCall": read}}
        result = {"result": {"success": {"content": text}}}
        yield call | {"subtype": "completed", "tool_call": {"readToolCall": read | result}}
    yield {"type": "assistant", "message": {"content": [{"type": "text", "text": workload.answer}]}}
    usage = _sum_usage(workload, "inputTokens", "outputTokens") | {"cacheReadTokens": 0, "cacheWriteTokens": 0}
    yield {"type": "result", "subtype": "success", "is_error": False, "result": workload.answer, "usage": usage}


def _sum_usage(workload, input_key, output_key):
    return {input_key: workload.input_tokens * REQUESTS, output_key: workload.output_tokens * REQUESTS}


STREAMS = {
    "claude": iter_claude_lines,
    "claude-partial": lambda workload: iter_claude_lines(workload, partial=True),
    "codex": iter_codex_lines,
    "gemini": iter_gemini_lines,
    "agy": iter_agy_lines,
    "cursor": iter_cursor_lines,
}


def create_capture(kind, workload):
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in STREAMS[kind](workload))
