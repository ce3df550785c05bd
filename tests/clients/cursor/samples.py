"""Builders of sample lines in the format of Cursor CLI."""


class Cursor:
    @staticmethod
    def create_reply(text, **fields):
        return {"type": "assistant", "message": {"content": [{"type": "text", "text": text}]}, **fields}

    @staticmethod
    def create_tool_call(call_id, name, args, result):
        event = {"type": "tool_call", "call_id": call_id}
        return [
            {**event, "subtype": "started", "tool_call": {"startedAtMs": "1", name: {"args": args}}},
            {**event, "subtype": "completed", "tool_call": {name: {"result": result}}},
        ]

    @classmethod
    def create_turn(cls, answer="Seven.", call_id="c\n1"):
        usage = {"inputTokens": 10, "cacheWriteTokens": 20, "cacheReadTokens": 30, "outputTokens": 40}
        args = {"command": "ls", "toolCallId": call_id}
        return [
            {"type": "system", "subtype": "init", "apiKeySource": "env", "session_id": "s"},
            cls.create_reply("Looking."),
            *cls.create_tool_call(call_id, "shellToolCall", args, {"success": {"stdout": "ok"}}),
            cls.create_reply(answer),
            {"type": "result", "subtype": "success", "is_error": False, "result": f"Looking.{answer}", "usage": usage},
        ]
