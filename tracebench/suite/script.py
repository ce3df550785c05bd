"""The schema of a rehearsal script, which specifies the scripted model's responses."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from tracebench.errors import ConfigError, suggest_name
from tracebench.suite.bench import Captures, McpRequest
from tracebench.suite.files import convert_config, raise_if_errors, read_json
from tracebench.suite.patterns import validate_captures
from tracebench.suite.scenario import ConfigStruct, Count, Seconds, Text


class Usage(ConfigStruct, kw_only=True):
    """Token counts, as in the metric contract: `input_tokens` is uncached, and `output_tokens` includes reasoning."""

    input_tokens: Count = 0
    cache_creation_input_tokens: Count = 0
    cache_read_input_tokens: Count = 0
    output_tokens: Count = 0


class Call(ConfigStruct, kw_only=True):
    """A tool call. `tool` is the client's name for the tool."""

    tool: Text
    """For Codex, write a namespace as NAMESPACE.TOOL."""
    input: dict[str, Any] | str = {}
    """Text for Codex's apply_patch and exec."""


class Step(ConfigStruct, kw_only=True):
    """One model response. A step without a tool call ends the turn."""

    text: str | None = None
    """Default, if no tool is called: the delivered context."""
    shell: Text | None = None
    """A command for the client's shell tool. The arm's permissions apply."""
    mcp: McpRequest | None = None
    delegate: Text | None = None
    """A prompt for a subagent, which the model waits for."""
    calls: list[Call] = []
    capture: Captures = {}
    usage: Usage | None = None
    """Default: computed from the request and the simulated cache. Gemini counts cache writes as input."""
    error: Annotated[int, Meta(ge=400, le=599)] | None = None
    """An HTTP status. It is served for the rest of the phase, since clients retry."""
    delay_seconds: Seconds | None = None
    hang: bool = False
    """Never send a response."""

    def __post_init__(self) -> None:
        validate_captures(self.capture)


class Steps(ConfigStruct, kw_only=True):
    """The steps of a phase continue across its turns. Each subagent starts at the first step of `subagent`."""

    setup: list[Step] = []
    continuation: list[Step] = []
    subagent: list[Step] = []
    addon: list[Step] = []
    """The replies to the add-on's own model requests, in order over the whole run. After them, it gets the steps that
    the phase's last answer left over, or else a fixed reply."""


class Script(Steps, kw_only=True):
    """A rehearsal script. After its last step, the scripted model uses its default behaviour."""

    scenarios: dict[str, Steps] = {}
    """Steps by scenario id, which replace the top-level steps."""


def load_script(path: Path, scenario_ids: Collection[str] | None = None) -> Script:
    """Load the script at `path`. With `scenario_ids`, reject steps for other scenarios, which would never be used."""
    script = convert_config(read_json(path), Script, path)
    if scenario_ids is not None:
        errors = [
            ConfigError("scenarios", f'unknown id "{scenario_id}". {suggest_name(scenario_id, scenario_ids)}')
            for scenario_id in script.scenarios
            if scenario_id not in scenario_ids
        ]
        raise_if_errors(path, errors)
    return script
