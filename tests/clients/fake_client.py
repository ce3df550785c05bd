"""A fake agy or Cursor: loads hooks and MCP servers from the real client's paths, then prints a captured stream.

It writes its arguments and the configuration that it loaded to stderr, as one JSON line.
"""

import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path
from string import Template

client, *argv = sys.argv[1:]
home = Path.home()


def get_option(name):
    return argv[argv.index(name) + 1] if name in argv else None


def read_config(path):
    return json.loads(path.read_text()) if path.exists() else {}


if argv == ["--version"]:
    print("1.5.4")
    sys.exit()

hooks = []
if client == "agy":
    prompt = get_option("-p")
    session_id = get_option("--conversation")
    settings = read_config(home / ".gemini/antigravity-cli/settings.json")
    directories = [home / ".gemini/config", Path(get_option("--add-dir"), ".agents")]
    for directory in directories:
        for group in read_config(directory / "hooks.json").values():
            if group.get("enabled", True):
                hooks += group.get("PreInvocation", [])
    server_files = [directory / "mcp_config.json" for directory in directories]
else:
    prompt = get_option("--")
    session_id = get_option("--resume")
    settings = read_config(home / ".cursor/cli-config.json")
    directories = [home / ".cursor", Path(get_option("--workspace"), ".cursor")]
    for directory in directories:
        hooks += read_config(directory / "hooks.json").get("hooks", {}).get("sessionStart", [])
    server_files = [directory / "mcp.json" for directory in directories]
servers = {name: server for path in server_files for name, server in read_config(path).get("mcpServers", {}).items()}
print(json.dumps({"argv": argv, "home": str(home), "settings": settings, "servers": servers}), file=sys.stderr)

for hook in hooks:
    subprocess.run(hook["command"], shell=True, input=json.dumps({"prompt": prompt}), text=True, capture_output=True)
params = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": client, "version": "1"}}
requests = [{"id": 0, "method": "initialize", "params": params}, {"id": 1, "method": "tools/list"}]
request_lines = "".join(json.dumps({"jsonrpc": "2.0", **request}) + "\n" for request in requests)
for server in servers.values():
    if "command" in server:
        env = os.environ | server.get("env", {})
        command = [server["command"], *server["args"]]
        subprocess.run(command, input=request_lines, text=True, capture_output=True, env=env)
Path("made.txt").write_text("made\n")

capture = Path(__file__).parent / client / "captures" / ("resumed.jsonl" if session_id else "first.jsonl")
print(Template(capture.read_text()).substitute(session=session_id or uuid.uuid4()), end="", flush=True)
time.sleep(float(os.environ.get("EXIT_DELAY_SECONDS", 0)))
