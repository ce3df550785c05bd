"""Turns the commits of a git repository into coding scenarios."""
