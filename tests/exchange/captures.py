import json

SCENARIO = {
    "id": "engine",
    "continuation_prompt": "Which engine?",
    "expected_facts": [{"id": "engine", "match_any": ["write-ahead log"]}],
}


def create_stream(session="s1", answer="The write-ahead log.", tool_result="text"):
    """Return a Claude stream with 30 uncached, 500 cached and 7 output tokens."""
    usage = {"input_tokens": 30, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 500, "output_tokens": 7}
    by_model = {"m": {"inputTokens": 30, "cacheCreationInputTokens": 0, "cacheReadInputTokens": 500, "outputTokens": 7}}
    call = {"type": "tool_use", "id": "t1", "name": "Read", "input": {"file_path": "a.py"}}
    lines = [
        {"type": "system", "subtype": "init", "model": "m", "claude_code_version": "2.1.358", "mcp_servers": []},
        {"type": "assistant", "message": {"id": "m1", "content": [call], "usage": usage}},
        {
            "type": "user",
            "message": {"content": [{"type": "tool_result", "tool_use_id": "t1", "content": tool_result}]},
        },
        {"type": "result", "subtype": "success", "is_error": False, "terminal_reason": "completed", "result": answer}
        | {"usage": usage, "modelUsage": by_model, "model_usage_since_last_result": by_model, "duration_ms": 1200},
    ]
    return "".join(json.dumps(line | {"session_id": session}) + "\n" for line in lines).encode()


def write_file(cli, name, content):
    path = cli.directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(json.dumps(content).encode() if isinstance(content, dict) else content)
    return path


def create_target_options(cli, **keys):
    return "--scenario", write_file(cli, "scenario.json", SCENARIO | keys), "--arm", "notes"
