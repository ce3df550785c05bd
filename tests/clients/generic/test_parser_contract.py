from tests.parsers.streams import ALL_SAMPLE_LINES
from tracebench.testing.parser_contract import ParserContract


class TestGenericParser(ParserContract):
    client = "generic"
    foreign_lines = ALL_SAMPLE_LINES
