"""Runs each test that takes `canned_run` once per fixture. Pytest loads this in every project, so it imports little."""

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:  # Pytest reads every name of a plugin, which would load a lazy import.
    from tracebench.exchange.fixture import FixtureRun


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--tracebench-update", action="store_true", help="Rewrite the expected results of fixtures.")
    parser.addini("tracebench_fixtures", "The directory of fixtures, relative to rootdir.", default="fixtures")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "canned_run" not in metafunc.fixturenames:
        return
    from tracebench.exchange.fixture import find_fixtures

    root = metafunc.config.rootpath / metafunc.config.getini("tracebench_fixtures")
    if not (directories := find_fixtures(root)):
        pytest.fail(f"{root}: contains no fixture. `tracebench export --format fixture` writes them.", pytrace=False)
    metafunc.parametrize(
        "canned_run", directories, indirect=True, ids=[str(path.relative_to(root)) for path in directories]
    )


@pytest.fixture
def canned_run(request: pytest.FixtureRequest) -> FixtureRun:
    from tracebench.exchange.fixture import FixtureRun

    return FixtureRun(request.param, update=request.config.getoption("--tracebench-update"))
