"""A minimal client plugin, in a distribution of its own."""
