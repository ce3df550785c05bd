"""The `tracebench` command: loads subcommands by module name, and prints errors without a traceback."""

import gc
import pkgutil
from importlib import import_module
from typing import Any

import click

from tracebench import __version__
from tracebench.cli import commands
from tracebench.cli.options import store_option
from tracebench.errors import TracebenchError
from tracebench.text import escape_controls
lazy from tracebench.record.recovery import remove_abandoned_runs


class _InputError(click.ClickException):
    exit_code = 2


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name.rstrip("_") for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and cmd_name in self.list_commands(ctx):
            module_name = "import_" if cmd_name == "import" else cmd_name
            module = import_module(f"{commands.__name__}.{module_name}")
            self.add_command(store_option(module.command), cmd_name)
        return self.commands.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Click exits silently when stdout is closed.
        except TracebenchError as error:
            raise _InputError(escape_controls(str(error))) from error
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            raise _InputError(escape_controls(f"{prefix}{error.strerror or error}")) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="tracebench")
@store_option
def main() -> None:
    """Record a coding agent's run once, grade it forever, and compare an add-on against its absence.

    \b
    Example:
      tracebench demo
    """
    gc.set_threshold(50_000)  # Imports and decoding create many objects and few cycles.
    remove_abandoned_runs()
