"""The driver of any command that receives a prompt and prints an answer."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from tracebench.drivers.base import ClientCommand, Driver, Turn
from tracebench.drivers.context import RunContext
from tracebench.errors import ConfigError
from tracebench.model_server.dialect import Dialect
from tracebench.runtime.credentials import Credentials
from tracebench.suite.bench import Arm, CommandWithStdin, normalize_command
from tracebench.suite.placeholders import expand_placeholders

# The host of each well-known API key variable, and the variables that name a gateway for it.
_KEY_VARIABLES = {
    "ANTHROPIC_API_KEY": ("api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
    "OPENAI_API_KEY": ("api.openai.com", "OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "GEMINI_API_KEY": ("generativelanguage.googleapis.com", "GOOGLE_GEMINI_BASE_URL"),
    "OPENROUTER_API_KEY": ("openrouter.ai",),
}
_MISSING_COMMAND = 'the generic client requires this key, such as ["my-agent", "{prompt}"]'


class GenericDriver(Driver):
    name = "generic"
    version_args = None
    supported_keys = frozenset({"command", "model"})
    model_hosts = tuple(host for host, *_ in _KEY_VARIABLES.values())
    key_variables = tuple(_KEY_VARIABLES)
    dialect = Dialect()
    needs_model = False
    reports_tokens = False
    restricts_commands = False
    streams_output = False
    resumes_sessions = False

    def validate_arm(self, arm: Arm) -> list[ConfigError]:
        errors = super().validate_arm(arm)
        if arm.command is None:
            errors.append(ConfigError("command", _MISSING_COMMAND))
        elif arm.model and not _uses_placeholder(arm, "{model}"):
            errors.append(
                ConfigError("model", "the generic client's `command` and `args` contain no {model} placeholder")
            )
        return errors

    def find_executable(self, arm: Arm) -> str:
        program = arm.executable or _get_command(arm).command[0]
        # A program in the run's directories cannot be checked: it does not exist until the run is set up.
        if program.startswith(("{workspace}", "{home}", "./")):
            return program
        try:
            return super().find_executable(msgspec.structs.replace(arm, executable=program))
        except ConfigError as error:
            raise ConfigError("command", f'"{program}" does not exist or is not executable') from error

    def disable_tools(self, arm: Arm, executable: str, directory: Path) -> Arm:
        return arm  # tracebench gives a command no tools.

    def find_credentials(self, arm: Arm, environ: Mapping[str, str]) -> Credentials:
        """Return the well-known API keys among the variables that the arm's `env` and `pass_env` give the command."""
        variables = {name: environ[name] for name in (*arm.pass_env, *arm.env) if environ.get(name)}
        credentials = Credentials(kind="none")
        for name, (host, *url_names) in _KEY_VARIABLES.items():
            if name in variables:
                hosts = [host, *(variables[url] for url in url_names if url in variables), *arm.model_hosts]
                credentials.kind = "api-key"
                credentials.env[name] = variables[name]
                credentials.hosts_by_variable[name] = hosts
                credentials.hosts += hosts
        return credentials

    def build_command(self, context: RunContext, turn: Turn) -> ClientCommand:
        arm = context.arm
        placeholders = {"prompt": turn.prompt, "model": arm.model or ""}
        command = expand_placeholders(_get_command(arm), placeholders, {})
        program, *args = command.command
        argv = [arm.executable or program, *args, *expand_placeholders(arm.args, placeholders, {})]
        stdin = command.stdin if _uses_placeholder(arm, "{prompt}") else command.stdin + turn.prompt
        return ClientCommand(argv=argv, stdin=stdin.encode())


DRIVER = GenericDriver()


def _get_command(arm: Arm) -> CommandWithStdin:
    if arm.command is None:
        raise ConfigError("command", _MISSING_COMMAND)
    return normalize_command(arm.command)


def _uses_placeholder(arm: Arm, placeholder: str) -> bool:
    command = _get_command(arm)
    return any(placeholder in text for text in (*command.command, command.stdin, *arm.args))
