"""Checks that need no model call: the preflight, the scenario lint and the MCP probe."""
