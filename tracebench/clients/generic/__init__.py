"""The generic client."""
