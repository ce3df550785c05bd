"""Pure functions from a Replay to a Grade."""
