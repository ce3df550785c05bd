"""Records the traffic of hooks and MCP servers: the stdio tap, the HTTP relay, and the spool that both write."""
