"""The settings with which Codex offers its model no tool."""

import subprocess
from pathlib import Path

import msgspec

from tracebench.drivers.config import Table
from tracebench.errors import ConfigError
from tracebench.runtime.environ import create_base_environ

_TIMEOUT_SECONDS = 60
_TOOL_FEATURES = ("shell_tool", "unified_exec", "multi_agent", "view_image", "image_generation", "goals", "sleep_tool")
# The model catalog enables these tools, and no setting overrides it.
_CATALOG_OVERRIDES: Table = {
    "tool_mode": None,
    "apply_patch_tool_type": None,
    "multi_agent_version": None,
    "experimental_supported_tools": [],
    "supports_search_tool": False,
}


def build_no_tool_settings(executable: str, directory: Path) -> Table:
    """Write the model catalog of `executable` without its tools to `directory`. Return settings that use it."""
    argv = [executable, "debug", "models", "--bundled"]
    try:
        result = subprocess.run(
            argv, env=create_base_environ(directory), capture_output=True, timeout=_TIMEOUT_SECONDS, check=True
        )
        models = [model | _CATALOG_OVERRIDES for model in msgspec.json.decode(result.stdout)["models"]]
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError) as error:
        raise ConfigError("client", f"cannot disable the tools of this version of Codex: {error}") from error
    catalog_path = directory / "models.json"
    catalog_path.write_bytes(msgspec.json.encode({"models": models}))
    return {
        "model_catalog_json": str(catalog_path),
        "web_search": "disabled",
        "features": dict.fromkeys(_TOOL_FEATURES, False),
        "tools": {"experimental_request_user_input": {"enabled": False}, "update_plan": {"enabled": False}},
        "agents": {"enabled": False},
        "skills": {"include_instructions": False, "bundled": {"enabled": False}},
    }
