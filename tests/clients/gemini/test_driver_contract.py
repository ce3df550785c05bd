from tests.clients.support import BuiltinDriverContract
from tests.support import get_node_program


class TestGeminiDriver(BuiltinDriverContract):
    client = "gemini"
    rejected_keys = {"command", "host_profile"}
    key_variable = "GEMINI_API_KEY"
    stored_login_files = {".gemini/oauth_creds.json": {"access_token": "access", "refresh_token": "refresh"}}
    user_hook_files = (".gemini/settings.json",)

    @classmethod
    def create_arm(cls, directory):
        return {"executable": str(get_node_program("gemini"))}

    @classmethod
    def create_hooks_file(cls, command):
        return {"hooks": {"BeforeAgent": [{"hooks": [{"type": "command", "command": command}]}]}}
