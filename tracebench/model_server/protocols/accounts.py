"""The endpoints of the providers that produce no model reply: accounts, policies, catalogues and token counts.

Each answers as for an account with no managed settings, so the client keeps its defaults and its bundled catalogue.
"""

from collections.abc import Mapping

from tracebench.model_server.protocols.base import Json, Response, create_error_response, create_json_response
from tracebench.tokens import BYTES_PER_TOKEN

_ACCOUNT_ID = "rehearsal"


def create_account_response(path: str, headers: Mapping[str, str], body: bytes) -> Response:
    """Return the response of the endpoint `path`, or status 404 if it is unknown."""
    account = {
        "id": headers.get("chatgpt-account-id", _ACCOUNT_ID),
        "workspace_backend_origin": "https://chatgpt.com",
        "account_routing_override": "NO_CONSTRAINT",
    }
    responses: dict[str, Json] = {
        "/messages/count_tokens": {"input_tokens": len(body) // BYTES_PER_TOKEN},
        ":countTokens": {"totalTokens": len(body) // BYTES_PER_TOKEN},
        "/api/claude_code/settings": {"uuid": _ACCOUNT_ID, "checksum": "", "settings": {}},
        "/api/claude_code/policy_limits": {"restrictions": {}},
        "/codex/models": {"models": []},
        "/v1/models": {"object": "list", "data": [], "models": []},
        "/wham/accounts/check": {"accounts": [account]},
        "/wham/config/bundle": {},
        "/wham/settings/user": {},
        "/user-auth-credential/whoami": {
            "chatgpt_user_id": _ACCOUNT_ID,
            "chatgpt_account_id": _ACCOUNT_ID,
            "chatgpt_plan_type": "business",
            "chatgpt_account_is_fedramp": False,
        },
    }
    for suffix, value in responses.items():
        if path.endswith(suffix):
            return create_json_response(value)
    return create_error_response(404, f"The scripted model does not serve {path}.")
