"""Reading, merging and writing the JSON configuration files of clients."""

import json
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tracebench.errors import ConfigError, TracebenchError
from tracebench.suite.bench import Arm
from tracebench.suite.files import read_json, read_toml, strip_json_comments

Table = dict[str, Any]

# In any other file a comment is an error, as it is for the client.
_COMMENTED_FILE_PATTERN = ".gemini/settings.json"


def read_config(path: Path) -> Table:
    """Return the JSON object in `path`, or an empty table if the file is missing or empty."""
    if not path.is_file() or not path.stat().st_size:
        return {}
    return require_table(read_json(path, allow_comments=path.match(_COMMENTED_FILE_PATTERN)), str(path))


def read_config_or_empty(path: Path) -> Table:
    """Like `read_config`, for a file of the user's that the client too ignores if it is malformed."""
    with suppress(TracebenchError):
        return read_config(path)
    return {}


def decode_config(content: bytes, **options: Any) -> Any:
    """Return the JSON value in `content`, ignoring comments. `options` go to `json.loads`. Raise `ValueError`."""
    return json.loads(strip_json_comments(content.decode("utf-8-sig")), **options)


def read_arm_config(arm: Arm, key: str) -> Table:
    """Return the table that `arm` sets for `key` (`hooks`, `mcp` or `settings`), inline or as a JSON or TOML file."""
    value = getattr(arm, key)
    if not isinstance(value, str):
        return value or {}
    path = Path(value)
    return require_table(
        read_toml(path) if path.suffix.lower() == ".toml" else read_json(path, allow_comments=True), value
    )


def require_table(value: object, location: str) -> Table:
    """Return `value` if it is a dict, else raise an error that names `location`."""
    if not isinstance(value, dict):
        raise TracebenchError(f"{location}: expected a JSON object.")
    return value


def encode_config(config: Table) -> bytes:
    """Return `config` as indented JSON."""
    try:
        return (json.dumps(config, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()
    except (TypeError, ValueError) as error:
        raise ConfigError(
            "settings", "the client's configuration is JSON, which has no date, nan or inf. Put the value in quotes."
        ) from error


def write_config(path: Path, config: Table) -> None:
    """Write `config` to `path` as JSON, creating parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_config(config))


def merge_configs(base: Table, override: Table) -> Table:
    """Return `base` updated by `override`. Tables are merged and lists are joined, as clients do with settings."""
    result = dict(base)
    for key, value in override.items():
        match result.get(key), value:
            case dict() as base_table, dict():
                result[key] = merge_configs(base_table, value)
            case list() as base_items, list():
                result[key] = [*base_items, *(item for item in value if item not in base_items)]
            case _:
                result[key] = value
    return result


def find_package_file(package: str, relative_path: str) -> Path | None:
    """Return the file `relative_path` of the installed `package`, or None if it is missing. Imports nothing."""
    spec = find_spec(package)
    if spec is None:
        return None
    paths = (Path(directory, relative_path) for directory in spec.submodule_search_locations or ())
    return next((path for path in paths if path.is_file()), None)
