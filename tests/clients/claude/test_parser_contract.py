from tests.clients.claude.samples import Claude
from tests.parsers.streams import ALL_SAMPLE_LINES
from tracebench.testing.parser_contract import ParserContract


class TestClaudeParser(ParserContract):
    client = "claude"
    create_turn = Claude.create_turn
    create_session = Claude.create_session
    expected_counts = (10, 20, 30, 40, 100)
    call_id_key = "id"
    foreign_lines = ALL_SAMPLE_LINES
