"""The OpenCode client."""
