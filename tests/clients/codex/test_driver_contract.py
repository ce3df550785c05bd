from tests.clients.support import BuiltinDriverContract
from tracebench.clients.codex.driver import DRIVER


class TestCodexDriver(BuiltinDriverContract):
    client = "codex"
    rejected_keys = {"command", "host_profile"}
    key_variable = "OPENAI_API_KEY"
    user_hook_files = (".codex/hooks.json",)

    @classmethod
    def create_arm(cls, directory):
        return {"executable": str(DRIVER.find_bundled_executable())}

    @classmethod
    def create_hooks_file(cls, command):
        return {"hooks": {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": command}]}]}}
