"""Record a coding agent's run once, grade it forever. The Python API is `tracebench.api`."""

__version__ = "0.1.0"
