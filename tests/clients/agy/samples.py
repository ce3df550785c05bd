"""Builders of sample lines in the format of Antigravity CLI."""


class Agy:
    @staticmethod
    def create_usage(factor=1):
        return {"input_tokens": 10 * factor, "cache_read_tokens": 30 * factor, "output_tokens": 40 * factor}

    @staticmethod
    def create_step(index, kind, **fields):
        return {
            "event": "step_update",
            "step_update": {"step_index": index, "step_type": kind, "state": "DONE", **fields},
        }

    @classmethod
    def create_turn(cls, answer="Seven.", number=1, **result):
        first, info = 3 * (number - 1), {"parameters": {"CommandLine": "ls"}, "output": "ok"}
        outcome = {"status": "SUCCESS", "response": answer, "num_turns": number, "usage": cls.create_usage(number)}
        return [
            {"event": "init", "conversation_id": "c", "init": {}},
            cls.create_step(first, "user_input"),
            cls.create_step(first + 1, "tool", tool_name="run_command", tool_info=info),
            cls.create_step(first + 2, "agent_response", text_delta=answer, usage=cls.create_usage()),
            {"event": "result", "result": {**outcome, "duration_seconds": 2 * number, **result}},
        ]
