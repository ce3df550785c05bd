from tests.clients.codex.samples import Codex
from tests.parsers.streams import ALL_SAMPLE_LINES
from tracebench.testing.parser_contract import ParserContract


class TestCodexParser(ParserContract):
    client = "codex"
    create_turn = Codex.create_turn
    create_session = Codex.create_session
    expected_counts = (10, 20, 30, 40, 100)
    call_id_key = "id"
    foreign_lines = ALL_SAMPLE_LINES
