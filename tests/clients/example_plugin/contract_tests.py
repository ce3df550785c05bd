"""The plugin's own tests. They need the plugin to be installed: `pytest contract_tests.py`."""

import json

from tracebench.drivers.base import OPTIONAL_ARM_KEYS
from tracebench.testing.driver_contract import DriverContract
from tracebench.testing.parser_contract import ParserContract


class TestEchoDriver(DriverContract):
    client = "echo"
    rejected_keys = set(OPTIONAL_ARM_KEYS)
    expected_tokens = [200, 0, 0, 14]

    @classmethod
    def read_prompts(cls, run):
        start_lines = (process.get_text("stdout").splitlines()[0] for process in run.get_processes("client"))
        return [json.loads(line)["prompt"] for line in start_lines]


class TestEchoParser(ParserContract):
    client = "echo"
    expected_counts = (100, 0, 0, 7, 107)
    call_id_key = "id"

    @staticmethod
    def create_turn(answer):
        return [
            {"type": "start", "session_id": "session"},
            {"type": "shell", "id": "call", "command": "ls", "output": "ok"},
            {"type": "result", "answer": answer, "usage": {"input_tokens": 100, "output_tokens": 7}},
        ]
