from types import ModuleType

import pytest

from tracebench.errors import TracebenchError
from tracebench.parsers import phase


def test_unknown_client_error_suggests_similar_name():
    with pytest.raises(TracebenchError, match='Did you mean "claude"'):
        phase.parse_phase("claud", [])


def test_parser_module_without_parser_object_is_rejected(monkeypatch):
    monkeypatch.setattr(phase, "import_client_module", lambda *_: ModuleType("example.parser"))
    with pytest.raises(TracebenchError, match=r'"example": expected example\.parser\.PARSER to be a'):
        phase.get_parser("example")
