import json

import pytest
from click.testing import CliRunner

from tests.graders.runs import build_scenario_data
from tracebench.cli.main import main
from tracebench.log.store import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Store(tmp_path / "traces.db", create=True) as store:
        yield store


@pytest.fixture
def invoke(store):
    def invoke_cli(*arguments, exit_code=0):
        result = CliRunner().invoke(main, [*map(str, arguments), "--store", str(store.path)], catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke_cli


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        (tmp_path / name).write_text(
            content if isinstance(content, str) else json.dumps(build_scenario_data(**content))
        )
        return tmp_path / name

    return write_file
