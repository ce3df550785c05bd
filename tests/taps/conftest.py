import pytest

from tracebench.taps.launcher import TapLauncher


@pytest.fixture
def taps(tmp_path):
    with TapLauncher(tmp_path / "a run's directory") as taps:
        yield taps
