from tests.clients.support import BuiltinDriverContract
from tests.recording import find_real_client
from tracebench.drivers.base import OPTIONAL_ARM_KEYS
from tracebench.parsers.model_calls import parse_model_calls


class TestOpenCodeDriver(BuiltinDriverContract):
    client = "opencode"
    # `model` is supported, but is rejected without a provider.
    rejected_keys = set(OPTIONAL_ARM_KEYS) - {"mcp", "skills", "settings", "require_calls"}
    key_variable = "ANTHROPIC_API_KEY"
    stored_login_files = {".local/share/opencode/auth.json": {"openai": {"type": "oauth", "refresh": "refresh"}}}

    @classmethod
    def create_arm(cls, directory):
        return {"executable": find_real_client("opencode"), "model": "openai/gpt-5.5"}

    @classmethod
    def read_prompts(cls, run):
        last_call = parse_model_calls(run.replay.events)[-1]
        return [part.text for part in last_call.parts if (part.role, part.kind) == ("user", "text")]
