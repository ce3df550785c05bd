import sys
from pathlib import Path

from tracebench.drivers.base import ClientCommand, Driver, create_line_matcher
from tracebench.runtime.credentials import Credentials


class EchoDriver(Driver):
    name = "echo"
    needs_model = False

    def find_bundled_executable(self):
        return Path(sys.executable)

    def find_credentials(self, arm, environ):
        return Credentials(kind="none")

    def build_command(self, context, turn):
        argv = [context.executable, str(Path(__file__).with_name("agent.py"))]
        if turn.session_id:
            argv.append(turn.session_id)
        return ClientCommand(argv=argv, stdin=turn.prompt.encode())

    def create_turn_end_detector(self):
        return create_line_matcher("result")


DRIVER = EchoDriver()
