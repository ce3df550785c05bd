"""Loaders for the eval formats of other tools. Each converts a format to ordinary scenarios."""
