"""Preflight of hooks: checks that each script exists and parses."""

import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from string import Template

from tracebench.check.finding import Finding, create_finding
from tracebench.drivers.instrumentation import Endpoint
from tracebench.record.environment import RunEnvironment
from tracebench.runtime.process import describe_failure

_TIMEOUT_SECONDS = 60
_PYTHON_SYNTAX_CHECK = "import sys; compile(open(sys.argv[1], 'rb').read(), sys.argv[1], 'exec')"
# By interpreter, the arguments that parse a script without executing it.
_SYNTAX_CHECK_ARGUMENTS = {
    "python": ["-I", "-S", "-c", _PYTHON_SYNTAX_CHECK],
    "node": ["--check"],
    "ruby": ["-c"],
    **{shell: ["-n"] for shell in ("sh", "bash", "dash", "zsh")},
}


def check_hooks(environment: RunEnvironment, arm: str) -> Iterator[Finding]:
    """Yield one finding with the subject `arm` for each command hook in `environment`."""
    errors_by_command: dict[str, str | None] = {}
    for hook in environment.hooks:
        if not hook.argv:
            continue
        command = shlex.join(hook.argv)
        if command not in errors_by_command:
            errors_by_command[command] = _find_static_error(environment, hook)
        yield create_finding(arm, f"hook {hook.name}, syntax", errors_by_command[command])


def _find_static_error(environment: RunEnvironment, hook: Endpoint) -> str | None:
    """Return the first error that can be found without executing `hook`, or None."""
    argv = hook.argv
    # Clients run a hook in the user's shell, so bash-only syntax is valid.
    shell = shutil.which("bash") or "sh"
    if argv[:2] == ["sh", "-c"]:
        if error := _run_check(environment, [shell, "-n", "-c", argv[2]]):
            return error
        env = environment.context.env | hook.env
        argv = [Template(token).safe_substitute(env) for token in _parse_first_command(argv[2])]
    if not argv or any(character in token for token in argv[:2] for character in "$`*~"):
        return None
    if "/" in argv[0]:
        path = environment.context.cwd / argv[0]
        program = environment.launcher.get_host_path(path)
        if not shutil.which(program):
            return f"{argv[0]} is not executable" if program.exists() else f"{argv[0]}: no such file"
        argv = [str(path), *argv[1:]]
        if interpreter := _read_shebang_interpreter(program):
            argv.insert(0, interpreter)
    elif _run_check(environment, [shell, "-c", 'command -v "$0"', argv[0]]):
        return f"{argv[0]}: no such program on PATH"
    return _check_script_syntax(environment, argv)


def _check_script_syntax(environment: RunEnvironment, argv: list[str]) -> str | None:
    """If `argv` is a known interpreter and a script, return an error if the script is missing or does not parse."""
    language = Path(argv[0]).name.rstrip("0123456789.")
    if language not in _SYNTAX_CHECK_ARGUMENTS or len(argv) < 2 or argv[1].startswith("-"):
        return None
    interpreter, script = argv[:2]
    script_path = environment.launcher.get_host_path(environment.context.cwd / script)
    if not script_path.exists():
        return f"{script}: no such file"
    if not script_path.is_file():
        return None
    return _run_check(environment, [interpreter, *_SYNTAX_CHECK_ARGUMENTS[language], script])


def _parse_first_command(line: str) -> list[str]:
    """Return the argv of the first command in the shell `line`, without variable assignments, or [] if unknown.

    Later commands are not checked, because they may use files that an earlier one creates.
    """
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    argv: list[str] = []
    try:
        for token in lexer:
            if token and token[0] in lexer.punctuation_chars:
                return [] if "(" in token else argv  # A name before "(" defines a function.
            is_assignment = "=" in token and token.partition("=")[0].isidentifier()
            if argv or not is_assignment:
                argv.append(token)
    except ValueError:  # The shell accepts some quoting that shlex rejects.
        return []
    return argv


def _read_shebang_interpreter(program: Path) -> str | None:
    with program.open("rb") as file:
        line = file.readline(256).decode(errors="replace")
    if not line.startswith("#!"):
        return None
    tokens = line.removeprefix("#!").split()
    return next((token for token in tokens if Path(token).name != "env" and not token.startswith("-")), None)


def _run_check(environment: RunEnvironment, argv: list[str]) -> str | None:
    """Run `argv` in `environment`. Return a description of its failure, or None."""
    return describe_failure(environment.run_command(argv, "preflight", timeout_seconds=_TIMEOUT_SECONDS))
