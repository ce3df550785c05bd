"""Finds the secrets that an arm's configuration contains or refers to."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from tracebench.drivers.base import load_driver
from tracebench.drivers.config import read_arm_config
from tracebench.errors import TracebenchError
from tracebench.runtime.environ import PROXY_VARIABLES
from tracebench.runtime.masking import Masker
from tracebench.suite.bench import Arm, Command
from tracebench.suite.placeholders import expand_placeholders, find_variable_names


def collect_secrets(
    arm: Arm,
    environ: Mapping[str, str],
    masker: Masker,
    *,
    placeholders: Mapping[str, str],
    prepare: Sequence[Command] = (),
) -> None:
    """Add to `masker` every secret that the unexpanded `arm` and `prepare` contain or take from `environ`.

    The client's credentials are not included, because a rehearsal must not read them.
    """
    variables = select_expandable_variables(arm, environ)
    expanded_arm = expand_and_mask(arm, placeholders, variables, masker)
    masker.add_config_secrets(_select_variables(expanded_arm.pass_env, environ), from_environ=True)
    masker.add_url_secrets(_select_variables(PROXY_VARIABLES, environ).values())
    masker.add_variable_secrets(expanded_arm.env)
    for argv in expanded_arm.list_command_lines(expand_and_mask(list(prepare), placeholders, variables, masker)):
        masker.add_argv_secrets(argv)
    masker.add_nested_secrets(arm.settings)
    for key in ("hooks", "mcp", "settings"):
        # A file that `build` generates may not exist yet. A run reports an unreadable file when it loads it.
        with suppress(TracebenchError):
            config = read_arm_config(expanded_arm, key)
            masker.add_nested_secrets(expand_and_mask(config, placeholders, variables, masker))


def select_expandable_variables(arm: Arm, environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` without the variables that the client of `arm` expands itself."""
    client_variables = load_driver(arm.client).client_variables
    return {name: value for name, value in environ.items() if name not in client_variables}


def expand_and_mask[T](value: T, placeholders: Mapping[str, str], environ: Mapping[str, str], masker: Masker) -> T:
    """Return `value` with its placeholders and `${NAME}` references expanded. Add the variables used to `masker`."""
    variables = _select_variables(list(find_variable_names(value)), environ)
    masker.add_config_secrets(variables, from_environ=True)
    return expand_placeholders(value, placeholders, variables)


def _select_variables(names: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in names if name in environ}
