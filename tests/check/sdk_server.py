"""An MCP server on the official SDK, which supports both handshakes. Usage: sdk_server.py [PORT]"""

import json
import sys
import time

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("sample")
index = []


@server.tool(structured_output=False)
def search() -> str:
    if not index:
        time.sleep(0.2)
        index.extend([{"id": 7, "text": "DOC one"}, {"id": "b", "text": "DOC two"}])
    return json.dumps({"total": 2, "hits": index})


@server.tool()
def whoami(context: Context) -> str:
    return context.request_context.request.headers["authorization"]


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
