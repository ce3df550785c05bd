"""Builders of sample lines in the format of Gemini CLI."""


class Gemini:
    STATS = {"total_tokens": 80, "input_tokens": 40, "cached": 30, "output_tokens": 25, "tool_calls": 1}

    @classmethod
    def create_turn(cls, answer="Seven.", tool="run_shell_command", model="gemini-pro", second=0, **stats):
        time = f"2027-01-05T10:00:{second:02}"
        return [
            {"type": "init", "session_id": "s", "model": model, "timestamp": f"{time}.000Z"},
            {"type": "message", "role": "assistant", "content": "Looking."},
            {"type": "tool_use", "tool_id": f"c{second}", "tool_name": tool, "parameters": {"command": "ls"}},
            {"type": "tool_result", "tool_id": f"c{second}", "status": "success", "output": "ok"},
            *({"type": "message", "role": "assistant", "content": delta} for delta in (answer[:2], answer[2:])),
            {"type": "result", "status": "success", "stats": cls.STATS | stats, "timestamp": f"{time}.900Z"},
        ]

    @staticmethod
    def create_session_turn(tool="run_shell_command", second=0, **call):
        common = {"timestamp": f"2027-01-05T10:00:{second:02}.500Z", "type": "gemini"}
        tokens = {"input": 20, "cached": 15, "output": 12, "thoughts": 8, "total": 40}
        result = [{"functionResponse": {"response": {"output": "ok"}}}]
        calls = [{"id": f"c{second}", "name": tool, "args": {"command": "ls"}, "result": result, **call}]
        return [
            {**common, "id": f"a{second}", "content": "", "tokens": tokens},
            {"$set": {"lastUpdated": common["timestamp"]}},
            {**common, "id": f"a{second}", "content": "", "tokens": tokens, "toolCalls": calls},
            {**common, "id": f"b{second}", "content": "Seven.", "tokens": tokens},
        ]

    @classmethod
    def create_session(cls, session="s", kind="main", **turn):
        return [{"sessionId": session, "projectHash": "p", "kind": kind}, *cls.create_session_turn(**turn)]
