"""The sample builders of the built-in clients, for tests that span clients."""

from tests.clients.agy.samples import Agy
from tests.clients.claude.samples import Claude
from tests.clients.codex.samples import Codex
from tests.clients.cursor.samples import Cursor
from tests.clients.gemini.samples import Gemini

# Each turn runs `ls`, which prints "ok", and then answers.
TURNS = {
    "claude": Claude.create_turn,
    "codex": Codex.create_turn,
    "gemini": Gemini.create_turn,
    "agy": Agy.create_turn,
    "cursor": Cursor.create_turn,
}
SESSIONS = {"claude": Claude.create_session, "codex": Codex.create_session, "gemini": Gemini.create_session}
ALL_SAMPLE_LINES = [line for create_lines in (*TURNS.values(), *SESSIONS.values()) for line in create_lines()]
