"""What the taps add, beside the start of a bare interpreter and beside agent-vcr."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import ExitStack
from statistics import median

from tests.benchmarks.timing import measure_seconds, print_heading, print_ratio
from tracebench.taps.launcher import TapLauncher

SERVER = """
import json, sys
for line in sys.stdin:
    print(json.dumps({"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": {"text": "x" * 3000}}), flush=True)
"""
# agent-vcr waits until it has 4 KB of input.
REQUEST = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {}}).ljust(4095).encode() + b"\n"


def create_start_action(argv):
    return lambda: subprocess.run(argv, input=REQUEST, capture_output=True, check=True)


def create_call_action(argv, stack):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    server = stack.enter_context(subprocess.Popen(argv, **pipes))
    stack.callback(server.terminate)

    def call_server():
        os.write(server.stdin.fileno(), REQUEST)
        while not (line := server.stdout.readline()).startswith(b"{"):
            assert line, f"{argv[0]} has ended"

    return call_server


def measure_taps(directory, agent_vcr):
    python = os.path.realpath(sys.executable)
    (empty := directory / "empty.py").touch()
    (script := directory / "server.py").write_text(SERVER)
    (spool := directory / "spool").mkdir()
    server = [python, "-I", "-S", str(script)]
    rival = [
        agent_vcr,
        "record",
        "--transport",
        "stdio",
        "--server-command",
        shlex.join(server),
        "-o",
        directory / "vcr",
    ]
    with TapLauncher(spool) as taps, ExitStack() as stack:
        commands = {
            "bare": [python, "-I", "-S", empty],
            "hook": ["/bin/sh", "-c", "cat"],
            "tapped hook": ["/bin/sh", "-c", taps.wrap_shell_hook("name", "cat")],
            "server": server,
            "tapped server": taps.wrap_stdio_server("name", server),
        }
        starts = measure_seconds({name: create_start_action(argv) for name, argv in commands.items()}, 200, median)
        servers = {"direct": server, "tapped": commands["tapped server"], "rival": rival}
        calls = measure_seconds({name: create_call_action(argv, stack) for name, argv in servers.items()}, 5000, median)

    def compute_added_ms(times, name, without):
        return 1000 * (times[name] - times[without])

    print_heading("What a tap adds")
    bare = 1000 * starts["bare"]
    print_ratio("a hook call, beside a bare start", compute_added_ms(starts, "tapped hook", "hook"), bare, 1.1, "ms")
    print_ratio(
        "a server's start, beside a bare start", compute_added_ms(starts, "tapped server", "server"), bare, 1.3, "ms"
    )
    print_ratio(
        "a 3 KB call, beside agent-vcr",
        compute_added_ms(calls, "tapped", "direct"),
        compute_added_ms(calls, "rival", "direct"),
        0.5,
        "ms",
    )
