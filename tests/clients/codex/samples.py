"""Builders of sample lines in the format of Codex."""


class Codex:
    @staticmethod
    def create_usage(factor=1):
        counts = {"input_tokens": 60, "cached_input_tokens": 30, "cache_write_input_tokens": 20, "output_tokens": 40}
        return {key: value * factor for key, value in counts.items()}

    @staticmethod
    def create_item(number, kind, state="completed", **fields):
        return {"type": f"item.{state}", "item": {"id": f"item_{number}", "type": kind, **fields}}

    @classmethod
    def create_turn(cls, answer="Seven.", turn_count=1, thread="t"):
        return [
            {"type": "thread.started", "thread_id": thread},
            {"type": "turn.started"},
            cls.create_item(0, "command_execution", "started", command="/bin/bash -lc ls"),
            cls.create_item(
                0, "command_execution", command="/bin/bash -lc ls", aggregated_output="ok", status="completed"
            ),
            cls.create_item(1, "agent_message", text=answer),
            {"type": "turn.completed", "usage": cls.create_usage(turn_count)},
        ]

    @staticmethod
    def create_rollout_line(kind, **payload):
        return {"timestamp": "2027-01-05T10:00:00Z", "type": kind, "payload": payload}

    @classmethod
    def create_token_count(cls, turn_count):
        info = {"total_token_usage": cls.create_usage(turn_count), "last_token_usage": cls.create_usage()}
        return cls.create_rollout_line("event_msg", type="token_count", info=info)

    @classmethod
    def create_rollout_turn(cls, number=1, thread="t", name="exec_command", root=None):
        call, turn = f"{thread}-call-{number}", f"{thread}-{number}"
        return [
            cls.create_rollout_line("event_msg", type="task_started", turn_id=turn, root_turn_id=root or turn),
            cls.create_rollout_line(
                "response_item", type="function_call", call_id=call, name=name, arguments='{"cmd": "ls"}'
            ),
            cls.create_rollout_line(
                "token_usage_record", thread_id=thread, response_id=f"r-{turn}", usage=cls.create_usage()
            ),
            cls.create_rollout_line("response_item", type="function_call_output", call_id=call, output="ok"),
            cls.create_token_count(number),
            cls.create_rollout_line("event_msg", type="task_complete", last_agent_message="Seven.", duration_ms=100),
        ]

    @classmethod
    def create_session(cls, thread="t", name="exec_command", **meta):
        return [
            cls.create_rollout_line("session_meta", id=thread, **meta),
            *cls.create_rollout_turn(thread=thread, name=name),
        ]
