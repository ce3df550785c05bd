"""Render reports, diffs, run details and query results, and write them to files."""
