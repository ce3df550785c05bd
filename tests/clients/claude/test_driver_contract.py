from tests.clients.support import BuiltinDriverContract
from tracebench.clients.claude.driver import DRIVER


class TestClaudeDriver(BuiltinDriverContract):
    client = "claude"
    rejected_keys = {"command", "host_profile"}
    key_variable = "ANTHROPIC_API_KEY"
    stored_login_files = {".claude/.credentials.json": {"claudeAiOauth": {"refreshToken": "refresh"}}}
    user_hook_files = (".claude/settings.json",)

    @classmethod
    def create_arm(cls, directory):
        return {"executable": str(DRIVER.find_bundled_executable())}

    @classmethod
    def create_hooks_file(cls, command):
        return {"hooks": {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": command}]}]}}
