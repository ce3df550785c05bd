from tests.clients.support import FAKE_CLIENT_TOKENS, BuiltinDriverContract, create_fake_client


class TestCursorDriver(BuiltinDriverContract):
    client = "cursor"
    rejected_keys = {"command", "plugins", "native_memory", "host_profile"}
    key_variable = "CURSOR_API_KEY"
    user_hook_files = (".cursor/hooks.json", ".claude/settings.json")
    expected_tokens = FAKE_CLIENT_TOKENS

    @classmethod
    def create_arm(cls, directory):
        return {"executable": create_fake_client(directory, "cursor")}

    @classmethod
    def create_hooks_file(cls, command):
        return {"version": 1, "hooks": {"sessionStart": [{"command": command}]}}
