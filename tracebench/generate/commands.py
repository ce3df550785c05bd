"""Converts the user's command lines to argument lists, and makes a known test runner write JUnit XML."""

import re
import shlex
from pathlib import PurePosixPath

from tracebench.errors import TracebenchError
from tracebench.suite.scenario import Validator

_DEFAULT_REPORT = "tracebench-junit.xml"
_REPORT_OPTION = re.compile(r"--(?:junit-?xml|test-reporter-destination)=(.+)")
_SHELL_SYNTAX = re.compile(r"[|&;<>$`*?~()\n]|^\s*\w+=")
# The greedy prefix selects the last match, as `uv run --with pytest pytest` needs.
_PYTEST = re.compile(r"""(?s).*(?<![^\s/])py\.?test(?=\s|$)""")
_NODE_TEST = re.compile(r"(?s).*\b(?:node|tsx)\b.*\s--test(?=\s|$)")


def parse_command(option: str, command_line: str) -> list[str]:
    """Return the arguments of `command_line`, the value of `option`. It runs in a shell only if it needs one."""
    arguments = _split_arguments(option, command_line)
    return ["sh", "-c", command_line] if _SHELL_SYNTAX.search(command_line) else arguments


def create_validator(command_line: str, junit: str | None, timeout_seconds: float) -> Validator:
    """Return a validator that runs `command_line` and reads `junit`, or else the report that its runner writes."""
    junit = junit or _find_report_path(command_line)
    if match := _PYTEST.match(command_line):
        # Otherwise one test file that imports a name from the solution prevents all other tests from running.
        options = ["--continue-on-collection-errors", *([] if junit else [f"--junitxml={_DEFAULT_REPORT}"])]
    elif not junit and "--test-reporter" not in command_line and (match := _NODE_TEST.match(command_line)):
        options = ["--test-reporter=junit", f"--test-reporter-destination={_DEFAULT_REPORT}"]
    elif not junit:
        raise TracebenchError(
            f"--test-command: cannot tell where `{command_line}` writes JUnit XML. "
            "Add the runner's option for it to the command, and name the file with --junit."
        )
    if match:
        command_line = " ".join([match[0], *options]) + command_line[match.end() :]
    path = PurePosixPath(junit or _DEFAULT_REPORT)
    if path.is_absolute() or ".." in path.parts:
        raise TracebenchError(f'The JUnit report "{path}" is outside the work tree. Use a relative path inside it.')
    command = parse_command("--test-command", command_line)
    return Validator(name="tests", command=command, junit=str(path), timeout_seconds=timeout_seconds)


def list_programs(command_line: str) -> list[str]:
    """Return the program of each simple command in `command_line`, quoted as an entry of `allow`."""
    lexer = shlex.shlex(command_line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    programs = []
    expects_program = True
    for argument in lexer:
        if argument in ("&&", "||", ";", "|", "("):
            expects_program = True
        elif expects_program and not re.match(r"\w+=", argument):
            programs.append(shlex.quote(argument))
            expects_program = False
    return list(dict.fromkeys(programs))


def _find_report_path(command_line: str) -> str | None:
    arguments = _split_arguments("--test-command", command_line)
    for argument, next_argument in zip(arguments, [*arguments[1:], ""], strict=True):
        match = _REPORT_OPTION.fullmatch(argument if "=" in argument else f"{argument}={next_argument}")
        if match and match[1] not in ("stdout", "stderr"):
            return match[1]
    return None


def _split_arguments(option: str, command_line: str) -> list[str]:
    try:
        arguments = shlex.split(command_line)
    except ValueError as error:
        raise TracebenchError(f"{option}: `{command_line}` is not a valid command: {error}.") from error
    if not arguments:
        raise TracebenchError(f"{option}: must not be empty.")
    return arguments
