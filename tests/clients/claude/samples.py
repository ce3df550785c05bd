"""Builders of sample lines in the format of Claude Code."""


class Claude:
    INIT = {"type": "system", "subtype": "init", "session_id": "s", "cwd": "/w", "tools": [], "mcp_servers": []}

    @staticmethod
    def create_usage(uncached=10, write=20, cached=30, output=40):
        keys = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
        return dict(zip(keys, (uncached, write, cached, output), strict=True))

    @staticmethod
    def create_model_usage(uncached=10, write=20, cached=30, output=40, cost=0.5):
        keys = ("inputTokens", "cacheCreationInputTokens", "cacheReadInputTokens", "outputTokens", "costUSD")
        return {"model": dict(zip(keys, (uncached, write, cached, output, cost), strict=True))}

    @staticmethod
    def create_tool_use(call_id, name="Bash", **arguments):
        return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}

    @classmethod
    def create_reply(cls, message_id, block, usage=None, stop=None, **fields):
        content = [{"type": "text", "text": block} if isinstance(block, str) else block]
        message = {
            "id": message_id,
            "content": content,
            "usage": usage or cls.create_usage(output=1),
            "stop_reason": stop,
        }
        return {"type": "assistant", "message": message, **fields}

    @staticmethod
    def create_tool_result(call_id, text="ok", **fields):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        return {"type": "user", "message": {"content": [block]}, **fields}

    @classmethod
    def create_result(cls, answer="Seven.", **fields):
        return {
            "type": "result",
            "uuid": answer,
            "session_id": "s",
            "subtype": "success",
            "is_error": False,
            "terminal_reason": "completed",
            "num_turns": 1,
            "result": answer,
            "duration_ms": 100,
            "duration_api_ms": 80,
            "total_cost_usd": 0.5,
            "usage": cls.create_usage(),
            "modelUsage": cls.create_model_usage(),
            "model_usage_since_last_result": cls.create_model_usage(),
            **fields,
        }

    @classmethod
    def create_turn(cls, answer="Seven."):
        call = [cls.create_reply("m1", cls.create_tool_use("c1", command="ls")), cls.create_tool_result("c1")]
        return [cls.INIT, *call, cls.create_reply("m1", answer), cls.create_result(answer)]

    @staticmethod
    def to_session_lines(lines, **fields):
        return [{**line, "sessionId": "s", "timestamp": "2027-01-05T10:00:00Z", **fields} for line in lines]

    @classmethod
    def create_session(cls):
        prompt = {"type": "user", "message": {"content": "How many?"}}
        call = [
            cls.create_reply("m1", cls.create_tool_use("c1", command="ls"), cls.create_usage(4, 8, 12, 16), "tool_use"),
            cls.create_tool_result("c1"),
        ]
        return cls.to_session_lines(
            [prompt, *call, cls.create_reply("m2", "Seven.", cls.create_usage(6, 12, 18, 24), "end_turn")]
        )
