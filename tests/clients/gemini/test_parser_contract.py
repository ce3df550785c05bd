from tests.clients.gemini.samples import Gemini
from tests.parsers.streams import ALL_SAMPLE_LINES
from tracebench.testing.parser_contract import ParserContract


class TestGeminiParser(ParserContract):
    client = "gemini"
    create_turn = Gemini.create_turn
    create_session = Gemini.create_session
    expected_counts = (10, None, 30, 40, 80)
    usage_keys = ("stats", "tokens")
    call_id_key = "tool_id"
    foreign_lines = ALL_SAMPLE_LINES
