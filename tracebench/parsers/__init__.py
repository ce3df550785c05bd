"""The `Parser` interface and client-independent parsing: JSON lines, hooks, MCP, tokens and metrics."""
