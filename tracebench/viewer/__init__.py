"""The local, read-only web viewer of a store."""
