"""The Claude Code client."""
