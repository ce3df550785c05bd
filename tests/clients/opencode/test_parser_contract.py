from tracebench.testing.parser_contract import ParserContract


class TestOpenCodeParser(ParserContract):
    client = "opencode"
