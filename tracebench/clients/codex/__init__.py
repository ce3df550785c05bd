"""The Codex client."""
