import json
import os
import tempfile

import pytest
from click.testing import CliRunner
from hypothesis import settings

from tests.support import Cli
from tracebench.cli.main import main

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


class InProcessCli:
    """Runs commands in the test process, which avoids repeating the slow imports in every call."""

    def __init__(self, cli):
        self.directory = cli.directory
        self.store = cli.store

    def __call__(self, *arguments, exit_code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    def json(self, command, *arguments, **options):
        return json.loads(self(command, "--json", *arguments, **options).stdout)


@pytest.fixture
def runner(cli, monkeypatch):
    """An `InProcessCli` with the directory, environment and store of `cli`."""
    for name in [name for name in os.environ if not name.startswith("PYTEST")]:
        monkeypatch.delenv(name)
    for name, value in cli.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", cli.env["TMPDIR"])
    monkeypatch.chdir(cli.directory)
    return InProcessCli(cli)
