from tests.clients.agy.samples import Agy
from tests.parsers.streams import ALL_SAMPLE_LINES
from tracebench.testing.parser_contract import ParserContract


class TestAgyParser(ParserContract):
    client = "agy"
    create_turn = Agy.create_turn
    expected_counts = (10, None, 30, 40, 80)
    call_id_key = "step_index"
    foreign_lines = ALL_SAMPLE_LINES
