from tests.clients.support import FAKE_CLIENT_TOKENS, BuiltinDriverContract, create_fake_client


class TestAgyDriver(BuiltinDriverContract):
    client = "agy"
    rejected_keys = {"command", "plugins", "native_memory"}
    key_variable = "GEMINI_API_KEY"
    stored_login_files = {".gemini/oauth_creds.json": {"access_token": "access", "refresh_token": "refresh"}}
    user_hook_files = (".gemini/config/hooks.json",)
    expected_tokens = FAKE_CLIENT_TOKENS

    @classmethod
    def create_arm(cls, directory):
        return {"executable": create_fake_client(directory, "agy")}

    @classmethod
    def create_hooks_file(cls, command):
        return {"group": {"PreInvocation": [{"type": "command", "command": command}]}}
