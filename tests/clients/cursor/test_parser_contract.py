from tests.clients.cursor.samples import Cursor
from tests.parsers.streams import ALL_SAMPLE_LINES
from tracebench.testing.parser_contract import ParserContract


class TestCursorParser(ParserContract):
    client = "cursor"
    create_turn = Cursor.create_turn
    expected_counts = (10, 20, 30, 40, 100)
    call_id_key = "call_id"
    foreign_lines = ALL_SAMPLE_LINES
