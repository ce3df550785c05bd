import json
import sys

from tests.clients.support import BuiltinDriverContract
from tracebench.drivers.base import OPTIONAL_ARM_KEYS

AGENT = "import json, sys; open('made.txt', 'w').write('made'); print(json.dumps({'prompt': sys.argv[1], 'fact': 1}))"


class TestGenericDriver(BuiltinDriverContract):
    client = "generic"
    # `model` is supported, but is rejected for a command that has no {model} placeholder.
    rejected_keys = set(OPTIONAL_ARM_KEYS) - {"command"}

    @classmethod
    def create_arm(cls, directory):
        return {"command": [sys.executable, "-c", AGENT, "{prompt}"]}

    @classmethod
    def read_prompts(cls, run):
        return [json.loads(process.get_text("stdout"))["prompt"] for process in run.get_processes("client")]
