"""The built-in clients: one plugin package each, with a `driver` and a `parser` module."""
